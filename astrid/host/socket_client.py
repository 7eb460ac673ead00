"""The client for a session that is open in another process."""

import asyncio
import contextlib
import itertools
import socket
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from msgspec import Raw

from astrid.host import wire
from astrid.host.address import Address
from astrid.host.notify import notify
from astrid.protocol.errors import AstridError, DisconnectedError
from astrid.protocol.requests import ClientInfo, Request
from astrid.protocol.updates import Cursor, Disconnected, Snapshot, UpdateListener

T = TypeVar("T")
ANSWER_SECONDS = 5
_LOST = "The connection to the session has ended. `astrid attach` shows whether it still runs."


class SocketClient:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[wire.Response]] = {}
        self._listener: UpdateListener = lambda _: None
        self._notes: list[str] = []
        self._reading = asyncio.create_task(self._read())

    @classmethod
    async def connect(
        cls, home: Path, session_id: str, info: ClientInfo, seconds: float = ANSWER_SECONDS
    ) -> Self | None:
        """None if the session is not open."""
        try:
            connection, token = Address(home, session_id).connect()
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        try:
            async with asyncio.timeout(seconds):
                return await cls.greet(connection, token, info)
        except TimeoutError:
            raise AstridError(f"Session {session_id} does not answer. If it is suspended, run `fg` there.") from None

    @classmethod
    async def over(cls, connection: socket.socket) -> Self:
        """For a host that knows who is at this end."""
        return cls(*await asyncio.open_unix_connection(sock=connection, limit=wire.RESPONSE_BYTES))

    @classmethod
    async def greet(cls, connection: socket.socket, token: str, info: ClientInfo) -> Self | None:
        """None if the other end hangs up, as a session does that has closed just now."""
        client = await cls.over(connection)
        try:
            await client._exchange(next(client._numbers), wire.hello(token, info))
        except BaseException as error:
            await client._hang_up()
            if isinstance(error, DisconnectedError):
                return None
            raise
        return client

    async def attach(self, after: Cursor | None, listener: UpdateListener) -> Snapshot:
        self._listener = listener
        return await self.request(wire.Attach(after))

    async def request(self, message: Request[T]) -> T:
        number = next(self._numbers)
        try:
            value = await self._exchange(number, wire.encode(wire.Call(number, Raw(wire.encode(message)))))
        except asyncio.CancelledError:
            self._write(wire.encode(wire.Cancel(number)))
            raise
        return cast(T, wire.decode(value, wire.response_type(type(message))))

    async def close(self) -> list[str]:
        try:
            with contextlib.suppress(DisconnectedError):
                self._notes += await self.request(wire.Close())
        finally:
            await self._hang_up()
        return self._notes

    async def wait_closed(self) -> None:
        await asyncio.wait([self._reading])

    async def _hang_up(self) -> None:
        self._listener = lambda _: None
        self._writer.transport.abort()
        await self.wait_closed()

    async def _exchange(self, number: int, line: bytes) -> Raw:
        if self._reading.done():
            raise DisconnectedError(_LOST)
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        try:
            self._write(line)
            response: wire.Response = await answer
        finally:
            del self._waiting[number]
        if response.failure:
            raise response.failure.error()
        return response.value

    def _write(self, line: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(line + b"\n")

    async def _read(self) -> None:
        try:
            with contextlib.suppress(OSError, EOFError):
                while True:
                    await self._receive(wire.decode(await self._reader.readuntil(), wire.FromHost))
        finally:
            self._writer.close()
            for answer in self._waiting.values():
                if not answer.done():
                    answer.set_exception(DisconnectedError(_LOST))
            notify(self._listener, Disconnected(_LOST))

    async def _receive(self, message: Any) -> None:
        if not isinstance(message, wire.Response):
            notify(self._listener, message)
        elif (answer := self._waiting.get(message.id)) and not answer.done():
            answer.set_result(message)
            await asyncio.sleep(0)  # so that the caller has a snapshot before the updates that follow it
