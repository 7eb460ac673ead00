"""One server on loopback that is every registry and git host of the campaign."""

import contextlib
import hashlib
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from benchmarks.toolchains import packages

TOKEN = "made-up-token-for-the-campaign"
DEBIAN_MAVEN = Path("/usr/share/maven-repo")


class Registry(ThreadingHTTPServer):
    """Use it in a `with`. It is also the home's HTTPS proxy, and refuses, so that no tool strays to a public host."""

    request_queue_size = 128

    def __init__(self, repositories, *, java):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repositories = repositories
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = url = f"http://{self.host}"
        self.strays = []  # the hosts that it was asked to reach as a proxy
        self.files = packages.pypi() | packages.conda() | packages.crates(url) | packages.go()
        self.files |= packages.npm(url, "npm", "greet") | packages.npm(url, "private", "@corp/greet")
        self.files |= packages.maven() if java else {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def find(self, path):
        if path.endswith(".sha1"):
            data = self.find(path.removesuffix(".sha1"))
            return data and hashlib.sha1(data).hexdigest().encode()
        if data := self.files.get(path):
            return data.encode() if isinstance(data, str) else data
        debian = DEBIAN_MAVEN / path.removeprefix("/maven/")
        return debian.read_bytes() if debian.is_relative_to(DEBIAN_MAVEN) and debian.is_file() else None


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):  # some clients just hang up
            super().handle()

    def do_CONNECT(self):
        self.server.strays.append(self.path)
        self.send(403)

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        parts = urlsplit(self.path)
        path = os.path.normpath(unquote(parts.path)) + ("/index.html" if parts.path.endswith("/") else "")
        if path.startswith("/git/"):
            self.git(path.removeprefix("/git"), parts.query, body)
        elif path.startswith("/private/") and self.headers["authorization"] != f"Bearer {TOKEN}":
            self.send(401)
        elif data := self.server.find(path):
            self.send(200, data, "text/html" if path.endswith(".html") else "application/octet-stream")
        else:
            self.send(404)

    do_HEAD = do_POST = do_GET

    def git(self, path, query, body):
        environment = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.server.repositories),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "ada",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("content-type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("content-encoding", ""),
        }
        output = subprocess.run(["git", "http-backend"], input=body, env=environment, capture_output=True).stdout
        head, _, data = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        self.send(int(headers.get("Status", "200")[:3]), data, headers.get("Content-Type", "text/plain"))

    def send(self, status, data=b"", kind="text/plain"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)
