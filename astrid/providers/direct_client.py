"""HTTP/1.1 straight to a model's server, on asyncio's connections and llhttp's parser.

Importing httpx2 takes a quarter of a short run, and it adds 2 ms to every step. So it is left for what needs it:
proxies, passwords in URLs, and certificates that OpenSSL does not hold.
"""

import asyncio
import os
import re
import ssl
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import cast
from urllib.parse import urlsplit

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from astrid.protocol.errors import ProviderSetupError
from astrid.providers.failures import OversizedResponse, RequestFailure, UnreachableServer
from astrid.providers.http import CONNECT_SECONDS, IDLE_SECONDS, RESPONSE_BYTES, Response
from astrid.providers.presets import Endpoint

_PROXY_VARIABLES = {"http_proxy", "https_proxy", "all_proxy"}
_NEXT_ADDRESS_SECONDS = 0.25  # RFC 8305: a host's next address is tried after this long
_HEAD_BYTES = 1024 * 1024


class DirectClient:
    @staticmethod
    def can_reach(endpoint: Endpoint) -> bool:
        url = endpoint.base_url
        if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./~-]*)?", url, re.ASCII):
            return False
        if url.startswith("http:") and endpoint.on_this_machine:  # no proxy can reach our loopback
            return True
        # macOS keeps both its proxies and its certificates in the system's settings.
        has_proxy = any(value and name.lower() in _PROXY_VARIABLES for name, value in os.environ.items())
        return sys.platform == "linux" and not has_proxy and bool(ssl.get_default_verify_paths().cafile)

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self._tls = _tls_context() if parts.scheme == "https" else None
        self._host, self._port = parts.hostname or "", parts.port or (443 if self._tls else 80)
        self._idle: list[_Connection] = []

    @asynccontextmanager
    async def send(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes, stall_seconds: float
    ) -> AsyncIterator[Response]:
        parts = urlsplit(url)
        fields = {"host": parts.netloc, "accept-encoding": "identity", **headers, "content-length": str(len(body))}
        target = f"{parts.path}?{parts.query}" if parts.query else parts.path
        lines = [f"{method} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
        if not all(line.isascii() and line.replace("\t", " ").isprintable() for line in lines):
            raise ProviderSetupError("A key or a header holds a character that cannot be sent. Copy it again.")
        connection = self._reusable() or await self._connect()
        try:
            reply = await connection.request("\r\n".join([*lines, "", ""]).encode(), body, stall_seconds)
            async with aclosing(connection.body(reply, stall_seconds)) as chunks:
                yield Response(reply.status, reply.headers, chunks)
        finally:
            if connection.release():
                self._idle.append(connection)

    async def aclose(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _reusable(self) -> "_Connection | None":
        while self._idle:
            if (connection := self._idle.pop()).is_reusable:
                return connection
            connection.close()
        return None

    async def _connect(self) -> "_Connection":
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                _, connection = await asyncio.get_running_loop().create_connection(
                    _Connection, self._host, self._port, ssl=self._tls, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS
                )
        except (OSError, UnicodeError) as error:
            raise UnreachableServer(_cause(error) or "no answer") from error
        return connection


def _tls_context() -> ssl.SSLContext:
    """As in httpx2, either variable replaces the system's certificates, and the file comes first."""
    file, folder = os.environ.get("SSL_CERT_FILE") or None, os.environ.get("SSL_CERT_DIR") or None
    try:
        context = ssl.create_default_context(cafile=file, capath=None if file else folder)
    except OSError as error:
        raise ProviderSetupError(f"Cannot load the certificates ({error}). Check SSL_CERT_FILE.") from error
    context.set_alpn_protocols(["http/1.1"])
    return context


def _cause(error: Exception) -> str:
    return os.strerror(error.errno) if isinstance(error, ConnectionError) and error.errno else str(error)


class _Reply:
    """One response as it arrives. The parser calls the methods that begin with `on_`."""

    def __init__(self) -> None:
        self.parser = HttpResponseParser(self)
        self.parser.set_dangerous_leniencies(lenient_optional_cr_before_lf=True)  # RFC 9112 allows a bare LF
        self.status, self.headers, self.chunks = 0, dict[str, str](), list[bytes]()
        self.size, self.is_complete, self.keeps_alive = 0, False, False

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        if (status := self.parser.get_status_code()) < 200:  # an interim response: the real one follows
            self.headers.clear()
        elif not self.status:
            self.status = status

    def on_body(self, chunk: bytes) -> None:
        if not self.is_complete:
            self.chunks.append(chunk)

    def on_message_complete(self) -> None:
        self.is_complete, self.keeps_alive = bool(self.status), self.parser.should_keep_alive()

    @property
    def ends_with_connection(self) -> bool:
        return bool(self.status) and not self.headers.keys() & {"content-length", "transfer-encoding"}


class _Connection(asyncio.Protocol):
    """It reads only while someone waits, so that a quick stream gathers in the system's buffer and wakes nobody."""

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self._reply: _Reply | None = None
        self._failure: RequestFailure | None = None
        self._changed = asyncio.Event()
        self._idle_since = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if not (reply := self._reply):  # such as a 408 that comes before the server hangs up
            self.close()
            return
        self._transport.pause_reading()
        self._changed.set()
        reply.size += len(data)
        if reply.size > (limit := RESPONSE_BYTES if reply.status else _HEAD_BYTES):
            self._failure = OversizedResponse(f"the response is too large, at over {limit:,} bytes")
            return
        try:
            reply.parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade) as error:
            self._failure = RequestFailure(f"the connection broke: the answer is not HTTP ({error})")

    def connection_lost(self, error: Exception | None) -> None:
        if self._reply and self._reply.ends_with_connection and not error:
            self._reply.is_complete = True
        reason = _cause(error) if error else "the server hung up"
        self._failure = self._failure or RequestFailure(f"the connection broke: {reason}")
        self._changed.set()

    async def request(self, head: bytes, body: bytes, stall_seconds: float) -> _Reply:
        reply = self._reply = _Reply()
        self._transport.write(head)
        self._transport.write(memoryview(body))
        while not reply.status:
            await self._receive(stall_seconds)
        if (encoding := reply.headers.get("content-encoding", "identity")).lower() != "identity":
            raise ProviderSetupError(f"The server sent {encoding!r} though a plain answer was asked for.")
        return reply

    async def body(self, reply: _Reply, stall_seconds: float) -> AsyncGenerator[bytes]:
        while reply.chunks or not reply.is_complete:
            if chunks := reply.chunks:
                reply.chunks = []
                yield b"".join(chunks)
            else:
                await self._receive(stall_seconds)

    @property
    def is_reusable(self) -> bool:
        return not self._transport.is_closing() and time.monotonic() - self._idle_since < IDLE_SECONDS

    def release(self) -> bool:
        """Whether it can carry another request. If not, it is closed."""
        reply, self._reply, self._idle_since = self._reply, None, time.monotonic()
        if self._failure or not (reply and reply.is_complete and reply.keeps_alive) or self._is_sending:
            self.close()
            return False
        self._transport.resume_reading()  # to learn when the server hangs up
        return True

    def close(self) -> None:
        self._transport.abort()

    @property
    def _is_sending(self) -> bool:
        return bool(self._transport.get_write_buffer_size())

    async def _receive(self, stall_seconds: float) -> None:
        if self._failure:
            raise self._failure
        self._changed.clear()
        self._transport.resume_reading()
        try:
            async with asyncio.timeout(stall_seconds):
                await self._changed.wait()
        except TimeoutError:
            raise RequestFailure("the server went silent") from None
