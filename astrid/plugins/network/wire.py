"""Reads HTTP and SOCKS 5 messages. A reader consumes no more than it returns, so the rest can be relayed as it is."""

import socket
from typing import NamedTuple

from astrid.plugins.network.relay import CHUNK_BYTES

_MAX_HEAD_BYTES = 64 * 1024


class HttpHead(NamedTuple):
    """The start line and headers of an HTTP message. They are decoded as Latin-1, which preserves any bytes."""

    start: str
    fields: list[tuple[str, str]]

    @classmethod
    def read(cls, connection: socket.socket) -> "HttpHead":
        start, lines = read_line(connection), list[bytes]()
        while line := read_line(connection):
            lines.append(line)
            if sum(map(len, lines)) > _MAX_HEAD_BYTES:
                raise ConnectionError("the headers are too long")
        pairs = (line.decode("latin-1").partition(":") for line in lines)
        return cls(start.decode("latin-1"), [(name, value.strip(" \t")) for name, _, value in pairs])

    @property
    def status(self) -> str:
        return self.start.partition(" ")[2][:3]

    @property
    def is_chunked(self) -> bool:
        return "chunked" in self.get("transfer-encoding").lower()

    def get(self, name: str) -> str:
        return next((value for key, value in self.fields if key.lower() == name), "")

    def without(self, *names: str) -> list[tuple[str, str]]:
        return [(name, value) for name, value in self.fields if name.lower() not in names]

    def __bytes__(self) -> bytes:
        lines = [self.start, *(f"{name}: {value}" for name, value in self.fields), "", ""]
        return "\r\n".join(lines).encode("latin-1")


def read_line(connection: socket.socket) -> bytes:
    line = b""
    while not line.endswith(b"\n"):
        if len(line) > _MAX_HEAD_BYTES or not (ahead := connection.recv(1024, socket.MSG_PEEK)):
            raise ConnectionError("a line did not end")
        line += connection.recv(ahead.find(b"\n") + 1 or len(ahead))
    return line.rstrip(b"\r\n")


def read_exactly(connection: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := connection.recv(count - len(data))):
            raise ConnectionError("the connection ended early")
        data += more
    return data


def copy_body(head: HttpHead, source: socket.socket, target: socket.socket) -> None:
    """Copy exactly one request's body, since the next request may be for another host. May raise `ValueError`."""
    if not head.is_chunked:
        _copy_exactly(source, target, int(head.get("content-length") or 0))
        return
    while size := int(read_line(source).partition(b";")[0], 16):
        target.sendall(b"%x\r\n" % size)
        _copy_exactly(source, target, size + 2)
    target.sendall(b"0\r\n")
    while trailer := read_line(source):
        target.sendall(trailer + b"\r\n")
    target.sendall(b"\r\n")


def _copy_exactly(source: socket.socket, target: socket.socket, count: int) -> None:
    while count > 0:
        target.sendall(chunk := read_exactly(source, min(count, CHUNK_BYTES)))
        count -= len(chunk)


def read_socks_address(connection: socket.socket) -> tuple[int, str, int]:
    """Read a SOCKS request or reply (RFC 1928), and return its command or status, its host and its port."""
    _, code, _, kind = read_exactly(connection, 4)
    if kind == 3:
        host = read_exactly(connection, read_exactly(connection, 1)[0]).decode("latin-1")
    elif kind == 4:
        host = socket.inet_ntop(socket.AF_INET6, read_exactly(connection, 16))
    else:
        host = socket.inet_ntoa(read_exactly(connection, 4))
    return code, host, int.from_bytes(read_exactly(connection, 2))
