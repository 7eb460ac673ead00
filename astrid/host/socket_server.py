"""Serves one client over a socket."""

import asyncio
import contextlib
import hmac
import os
import socket
import struct
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, Protocol

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from astrid.host import wire
from astrid.protocol.errors import UsageError, as_astrid_error
from astrid.protocol.requests import ClientInfo, Describe, Leaving, Request, RequestFailed
from astrid.protocol.updates import Cursor, Snapshot, UpdateListener

BACKLOG_BYTES = 16 * 1024 * 1024  # of updates that a client has not read. Beyond that it is dropped
HELLO_SECONDS = 10
FLUSH_SECONDS = 2


class Served(Protocol):
    async def attach(self, info: ClientInfo, after: Cursor | None, listener: UpdateListener) -> Snapshot: ...
    async def handle(self, info: ClientInfo, request: Request[Any]) -> object: ...
    async def disconnect(self, info: ClientInfo, how: Leaving) -> list[str]: ...


async def serve_connection(host: Served, connection: socket.socket, token: str) -> None:
    """For whoever has connected to a session's socket."""
    async with _peer(host, connection, BACKLOG_BYTES) as peer:
        if info := await peer.admit(connection, token):
            await peer.serve(info)


async def serve_own_client(host: Served, connection: socket.socket, info: ClientInfo) -> None:
    """For the front end that started this process. It needs no token, and is never dropped for falling behind."""
    async with _peer(host, connection, sys.maxsize) as peer:
        await peer.serve(info)


@contextlib.asynccontextmanager
async def _peer(host: Served, connection: socket.socket, backlog_bytes: int) -> AsyncIterator["_Peer"]:
    reader, writer = await asyncio.open_unix_connection(sock=connection, limit=wire.REQUEST_BYTES)
    try:
        with contextlib.suppress(OSError, EOFError, ValueError, msgspec.DecodeError, asyncio.LimitOverrunError):
            yield _Peer(host, reader, writer, backlog_bytes)
    finally:
        writer.close()
        try:
            await asyncio.wait_for(writer.wait_closed(), FLUSH_SECONDS)
        except OSError:  # a timeout too
            writer.transport.abort()


class _Peer:
    def __init__(
        self, host: Served, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, backlog_bytes: int
    ) -> None:
        self._host, self._reader, self._writer, self._backlog_bytes = host, reader, writer, backlog_bytes
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._longest_line = 0
        self._is_own_command = False

    async def admit(self, connection: socket.socket, token: str) -> ClientInfo | None:
        try:
            info = await self._greet(connection, token)
        except UsageError as error:
            self._send(wire.Response(0, failure=RequestFailed.of(error)))
            return None
        self._send(wire.Response(0))
        return info

    async def serve(self, info: ClientInfo) -> None:
        try:
            while True:
                match wire.decode(await self._reader.readuntil(), wire.FromClient):
                    case wire.Call(number, request):
                        self._calls[number] = asyncio.create_task(self._answer(info, number, request))
                    case wire.Cancel(number) if number in self._calls:
                        self._calls.pop(number).cancel()
        finally:
            for call in self._calls.values():
                call.cancel()
            await self._host.disconnect(info, "hangup")

    async def _greet(self, connection: socket.socket, token: str) -> ClientInfo:
        pid = _peer_pid(connection)
        hello = wire.decode(await asyncio.wait_for(self._reader.readuntil(), HELLO_SECONDS), wire.Hello)
        if not hmac.compare_digest(hello.token.encode(), token.encode()):
            raise UsageError("That is not this session's token.")
        if hello.version != wire.VERSION:
            raise UsageError(
                f"That session runs in astrid {wire.VERSION}, and this is {hello.version}. Use the same version, "
                f"or end it with `kill {os.getpid()}` and resume it with this one."
            )
        self._is_own_command = await asyncio.to_thread(_is_own_command, pid)
        info: ClientInfo = wire.decode(hello.client, ClientInfo)
        name = f"{info.name[:100]} (process {pid})" if pid else info.name[:100]
        return replace(info, name=name, id=os.urandom(6).hex(), remote=True)

    async def _answer(self, info: ClientInfo, number: int, raw: Raw) -> None:
        try:
            response = wire.Response(number, Raw(wire.encode(await self._handle(info, raw))))
        except Exception as error:
            response = wire.Response(number, failure=RequestFailed.of(as_astrid_error(error)))
        self._calls.pop(number, None)
        self._send(response)

    async def _handle(self, info: ClientInfo, raw: Raw) -> object:
        request = wire.decode(raw, wire.AnyRequest)
        if self._is_own_command and not isinstance(request, Describe | wire.Close):
            raise UsageError("A command that a session has started cannot control that session.")
        match request:
            case wire.Attach(after):
                return await self._host.attach(info, after, self._send)
            case wire.Close():
                return await self._host.disconnect(info, "quit")
        return await self._host.handle(info, request)

    def _send(self, message: object) -> None:
        """It never waits, so that no client can hold up the agent."""
        transport = self._writer.transport
        if transport.is_closing():
            return
        line = wire.encode(message) + b"\n"
        self._longest_line = max(self._longest_line, len(line))
        if transport.get_write_buffer_size() > self._backlog_bytes + self._longest_line:
            transport.abort()
        else:
            transport.write(line)


def _peer_pid(connection: socket.socket) -> int:
    """0 where the system does not tell. Raises `UsageError` for another user's process."""
    if sys.platform != "linux":
        return 0
    pid, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user != os.getuid():
        raise UsageError("That session belongs to another user.")
    return int(pid)


def _is_own_command(pid: int) -> bool:
    """Outside the sandbox a command can read the token. It descends from this process, in a session of its own."""
    with contextlib.suppress(OSError):
        if pid and os.getsid(pid) != os.getsid(0):
            while pid > 1:
                pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
                if pid == os.getpid():
                    return True
    return False
