"""Serves a command's connection to astrid's proxy, in CONNECT, plain HTTP or SOCKS 5."""

import contextlib
import re
import socket
import threading
from collections.abc import Callable
from urllib.parse import urlsplit

from astrid.plugins.network.relay import CHUNK_BYTES, copy, hang_up, join
from astrid.plugins.network.upstream import UpstreamProxy
from astrid.plugins.network.wire import HttpHead, copy_body, read_exactly, read_socks_address
from astrid.protocol.effects import canonical
from astrid.protocol.errors import ToolError

_HOP_BY_HOP_HEADERS = ("connection", "proxy-connection", "keep-alive", "proxy-authorization")
_SOCKS_DONE, _SOCKS_FORBIDDEN, _SOCKS_UNREACHABLE, _SOCKS_UNSUPPORTED = 0, 2, 4, 7

# Connects to a canonical host and a port. The flag is set for a plain http:// request. If a proxy is returned, the
# socket leads to that proxy, which expects the whole URL. Raises `ToolError` for a refusal and `OSError` for a failure.
Dial = Callable[[str, int, bool], tuple[socket.socket, UpstreamProxy | None]]


def serve_socks(client: socket.socket, dial: Dial) -> None:
    def reply(status: int) -> None:
        client.sendall(bytes([5, status, 0, 1, *bytes(6)]))

    read_exactly(client, read_exactly(client, 2)[1])
    client.sendall(b"\5\0")
    command, host, port = read_socks_address(client)
    if command != 1:
        reply(_SOCKS_UNSUPPORTED)
        return
    try:
        server, _ = dial(canonical(host), port, False)
    except (ToolError, OSError, ValueError) as error:
        reply(_SOCKS_FORBIDDEN if isinstance(error, ToolError) else _SOCKS_UNREACHABLE)
        return
    with server:
        reply(_SOCKS_DONE)
        join(client, server)


def serve_http(client: socket.socket, head: HttpHead, dial: Dial) -> None:
    try:
        if not _is_well_formed(head):
            raise ValueError("the request line or a header is malformed")
        method, target, version = head.start.split(" ")
        plain = method != "CONNECT"
        url = urlsplit(target if plain else f"//{target}")
        if plain and url.scheme not in ("http", "ws"):
            raise ValueError("use CONNECT for all but http://")
        server, upstream = dial(canonical(url.hostname or ""), url.port or (80 if plain else 443), plain)
    except ToolError as error:
        respond(client, "403 Refused by astrid's sandbox", f"{error}\n".encode())
        return
    except OSError as error:
        respond(client, "502 Bad Gateway", f"{error.strerror or error}\n".encode())
        return
    except ValueError as error:
        respond(client, "400 Bad Request", f"This is astrid's proxy, which cannot read that: {error}.\n".encode())
        return
    with server:
        if not plain:
            client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
            join(client, server)
            return
        place, path = url.netloc.rpartition("@")[2], "/" + target.partition(f"//{url.netloc}")[2].removeprefix("/")
        # The body is relayed by its chunks, so the next hop must not get a length to go by instead.
        dropped = ("host", *_HOP_BY_HOP_HEADERS, *(["content-length"] if head.is_chunked else []))
        fields = [("Host", place), *head.without(*dropped), *(upstream.login if upstream else ())]
        fields.append(("Connection", "Upgrade" if head.get("upgrade") else "close"))
        _exchange(client, server, HttpHead(f"{method} {f'http://{place}' if upstream else ''}{path} {version}", fields))


def _is_well_formed(head: HttpHead) -> bool:
    """The user's proxy might read a malformed request differently, and send it to a host that was not authorized."""
    fields_ok = all(re.fullmatch(r"[!-~]+", name) and "\r" not in value for name, value in head.fields)
    return fields_ok and not re.search(r"[\x00-\x1f]", head.start)


def _exchange(client: socket.socket, server: socket.socket, request: HttpHead) -> None:
    """Relay one request and its response. The connection is not reused, so each request's host is authorized."""
    switched = threading.Event()

    def send(client: socket.socket, server: socket.socket) -> None:
        try:
            server.sendall(bytes(request))
            copy_body(request, client, server)
            while chunk := client.recv(CHUNK_BYTES):
                if switched.is_set():
                    server.sendall(chunk)
            server.shutdown(socket.SHUT_WR)  # the client may still be waiting for the response
        except (OSError, ValueError):
            hang_up(server)

    def receive(server: socket.socket, client: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while (response := HttpHead.read(server)).status.startswith("1") and response.status != "101":
                client.sendall(bytes(response))
            if response.status == "101":
                switched.set()
            else:
                response = HttpHead(response.start, [*response.without(*_HOP_BY_HOP_HEADERS), ("Connection", "close")])
            client.sendall(bytes(response))
            copy(server, client)
        hang_up(client, server)

    join(client, server, send, receive)


def http_response(status: str, body: bytes) -> bytes:
    fields = [("Content-Type", "text/plain; charset=utf-8"), ("Content-Length", str(len(body)))]
    return bytes(HttpHead(f"HTTP/1.1 {status}", [*fields, ("Connection", "close")])) + body


def respond(client: socket.socket, status: str, body: bytes) -> None:
    client.sendall(http_response(status, body))
    # Closing with some of the request unread would reset the connection, and the answer could be lost.
    client.shutdown(socket.SHUT_WR)
    client.settimeout(1)
    while client.recv(CHUNK_BYTES):
        pass
