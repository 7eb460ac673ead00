"""Peers that send as many bytes as they are told to: over HTTP, or as `flood.py mcp|lsp SIZE` on stdio."""

import contextlib
import json
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PIECE = b"some words here " * 4096


def filled(template, size):
    """The template in pieces, with `size` bytes in place of its FILL."""
    head, _, tail = (template if isinstance(template, str) else json.dumps(template)).encode().partition(b"FILL")
    yield head
    for start in range(0, size, len(PIECE)):
        yield PIECE[: size - start]
    yield tail


def gzipped(pieces):
    packer = zlib.compressobj(1, wbits=31)
    yield from map(packer.compress, pieces)
    yield packer.flush()


@contextlib.contextmanager
def serving(answer):
    """Gives the loopback URL of `answer`, a function from a request's body to a status, headers and pieces."""

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_POST(self):
            status, headers, pieces = answer(self.rfile.read(int(self.headers.get("content-length", 0))))
            with contextlib.suppress(ConnectionError):  # astrid has had enough
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.writelines(pieces)

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def mcp_answer(request, size, frame="{}\n"):
    about = {"name": "flood", "version": "1"}
    results = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about},
        "tools/list": {"tools": [{"name": "pour", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": "FILL"}]},
    }
    result = results.get(request["method"])
    outcome = {"result": result} if result else {"error": {"code": -32601, "message": "Unknown method"}}
    text = frame.format(json.dumps({"jsonrpc": "2.0", "id": request["id"], **outcome}))
    return filled(text, size * ("FILL" in text))


def _mcp(size):
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            yield mcp_answer(request, size)


def _lsp(size):
    while header := sys.stdin.buffer.readline():
        while sys.stdin.buffer.readline().strip():
            pass
        request = json.loads(sys.stdin.buffer.read(int(header.split()[1])))
        if "id" in request:
            problem = {"range": {"start": {"line": 0}}, "message": "a finding", "data": "FILL"}
            greets = request["method"] == "initialize"
            result = {"capabilities": {"diagnosticProvider": {}}} if greets else {"items": [problem]}
            text = json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result})
            yield [b"Content-Length: %d\r\n\r\n" % (len(text) + (0 if greets else size - len("FILL")))]
            yield filled(text, 0 if greets else size)


if __name__ == "__main__":
    for pieces in {"mcp": _mcp, "lsp": _lsp}[sys.argv[1]](int(sys.argv[2])):
        sys.stdout.buffer.writelines(pieces)
        sys.stdout.buffer.flush()
