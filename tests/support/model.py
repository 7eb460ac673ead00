"""A strict, scripted model server on loopback. It speaks all three wire formats and rejects what the real ones do."""

import contextlib
import json
import socket
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from urllib.parse import unquote, urlsplit

from tests.support import model_anthropic, model_chat, model_openai, model_responses
from tests.support.model_rules import require
from tests.support.model_script import AFTER_TEXT, BEFORE_CLOSE, Broken, Call, Fail, Raw, Request, Say

__all__ = ["Call", "Fail", "ModelServer", "Raw", "Request", "Say"]

WIRES = {"/v1/messages": model_anthropic, "/v1/responses": model_responses, "/v1/chat/completions": model_chat}


class ModelServer(ThreadingTCPServer):
    """Use it in a `with`. Anthropic's base URL is `url`, and OpenAI's is `url + "/v1"`."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, *, require_key=True, context_window=1_000_000):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.key = "test-key-for-the-local-server"
        self.require_key = require_key
        self.context_window = context_window
        self.respond = lambda request: Fail(400, "script ran out")  # answers once the script is empty
        self.routes = {}  # (method, path) to JSON or a Fail; these come first and need no key
        self.requests = []  # every readable request for a reply, refused ones too
        self.lookups = []  # (method, path) of all the others
        self.rejected = []  # why requests broke a wire rule; a wrong key, an unknown model or an overflow breaks none
        self.steps = deque()
        self.closing = threading.Event()
        self.connections = set()
        self.crashes = []
        self.thread = threading.Thread(target=self.accept_until_closed, daemon=True)

    def script(self, *steps):
        """Queue answers: each a Say, a Fail, a Raw, or a function from the request to one of them."""
        self.steps.extend(steps)

    def next_step(self, request):
        try:
            step = self.steps.popleft()
        except IndexError:
            step = self.respond
        try:
            return step(request) if callable(step) else step
        except Exception as crash:  # such as a failed assert, which must reach the test
            self.crashes.append(crash)
            return Fail(400, f"the script crashed: {crash!r}")

    def accept_until_closed(self):
        while not self.closing.is_set():
            self.handle_request()

    def process_request(self, request, client_address):
        self.connections.add(request)
        super().process_request(request, client_address)

    def close_request(self, request):
        self.connections.discard(request)
        super().close_request(request)

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        socket.create_connection(self.server_address).close()  # wakes the accepting thread
        self.thread.join()
        self.server_close()
        for connection in self.connections.copy():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        if self.crashes:
            raise self.crashes[0]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):  # a client that cancels just hangs up
            super().handle()

    def do_POST(self):
        size = int(self.headers.get("content-length", 0))
        data, path = self.rfile.read(size), unquote(urlsplit(self.path).path)
        if len(data) < size:
            raise ConnectionResetError
        anthropic = path == "/v1/messages" or "anthropic-version" in self.headers
        self.vendor = model_anthropic if anthropic else model_openai
        try:
            if self.command == "POST" and path in WIRES:
                self.reply(WIRES[path], data)
            else:
                self.send_json(200, self.look_up(path))
        except Fail as fail:
            if isinstance(fail, Broken):
                self.server.rejected.append(fail.message)
            self.send_json(fail.status, self.vendor.error(fail), fail.retry_after)

    do_GET = do_POST

    def look_up(self, path):
        route = self.command, path
        self.server.lookups.append(route)
        if route in self.server.routes:
            return unless_fail(self.server.routes[route])
        if route == ("GET", "/v1/models"):
            self.admit()
            return self.vendor.model_list(self.server.context_window)
        if self.command == "GET" and path.startswith("/v1/models/"):
            model = path.removeprefix("/v1/models/")
            self.admit(model)
            return self.vendor.model_info(model, self.server.context_window)
        raise Fail(404, f"Not found: {self.command} {path}")

    def admit(self, model=""):
        key = self.server.key
        old_style = self.vendor is model_anthropic and self.headers["x-api-key"] == key
        if self.server.require_key and self.headers["authorization"] != f"Bearer {key}" and not old_style:
            raise self.vendor.wrong_key()
        if "nonesuch" in model:
            raise self.vendor.unknown_model(model)

    def reply(self, wire, data):
        request = self.checked(wire, data)
        if request.tokens > self.server.context_window:
            raise wire.overflow(request.tokens, self.server.context_window)
        step = unless_fail(self.server.next_step(request))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream; charset=utf-8")
        self.send_header("transfer-encoding", "chunked")
        if isinstance(step, Say) and step.cut:
            self.send_header("connection", "close")
        self.end_headers()
        for frame in step.frames if isinstance(step, Raw) else self.perform(step, wire, request):
            if data := encode(frame):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    def checked(self, wire, data):
        try:
            body = json.loads(data.decode())
            json.dumps(body, ensure_ascii=False, allow_nan=False).encode()  # raises on a lone surrogate
            request = Request(wire.WIRE, self.path, self.headers, body, len(data))
            wire.read(request)
            self.server.requests.append(request)
            self.admit(request.model)
            require(self.headers.get_content_type() == "application/json", "content-type must be application/json")
            require(body.get("stream") is True, "this server only streams")
            wire.check(request)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Broken(400, f"The request body is not valid: {type(error).__name__}: {error}") from error
        return request

    def perform(self, say, wire, request):
        """The frames of a reply, with its faults acted out."""
        tokens = max(request.tokens, say.cached_tokens) if say.input_tokens is None else say.input_tokens
        for frame in wire.stream(say, request, tokens):
            if frame is AFTER_TEXT:
                while say.hold and not say.hold.wait(0.05):
                    self.sleep(0)
                if say.stall:
                    self.sleep(None)
                if say.error_midstream:
                    yield wire.stream_error()
                    return
            elif frame is not BEFORE_CLOSE:
                yield frame
                self.sleep(say.pace)
            else:
                while say.hold_end and not say.hold_end.wait(0.01):
                    self.sleep(0)
                if say.cut:
                    return

    def sleep(self, seconds):
        if self.server.closing.wait(seconds):
            raise ConnectionAbortedError

    def send_json(self, status, body, retry_after=None):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        if retry_after is not None:
            self.send_header("retry-after", str(retry_after))
        self.end_headers()
        self.wfile.write(data)


def unless_fail(answer):
    if isinstance(answer, Fail):
        raise answer
    return answer


def encode(frame):
    if isinstance(frame, dict):
        name = f"event: {frame['type']}\n" if "type" in frame else ""
        frame = f"{name}data: {json.dumps(frame)}"
    return frame if isinstance(frame, bytes) else (frame.rstrip("\n") + "\n\n").encode()
