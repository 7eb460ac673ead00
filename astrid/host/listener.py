"""Listens on the open session's socket. What serves a connection is loaded only when the first one comes."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

from astrid.host.address import Address


class Listener:
    def __init__(self, serve: Callable[[socket.socket, str], Awaitable[None]]) -> None:
        """`serve` gets each connection, and the token that it must show."""
        self._serve = serve
        self._listening: tuple[Address, socket.socket] | None = None
        self._started = asyncio.Event()
        self._connections: set[asyncio.Future[None]] = set()

    def start(self, home: Path, session_id: str) -> None:
        address = Address(home, session_id)
        listener, token = address.listen()
        self._listening = address, listener
        self._started.set()
        asyncio.get_running_loop().add_reader(listener, self._accept, listener, token)

    def stop(self) -> None:
        """Those that are connected stay, and follow a switch to another session."""
        if self._listening:
            (address, listener), self._listening = self._listening, None
            self._started.clear()
            asyncio.get_running_loop().remove_reader(listener)
            listener.close()
            with contextlib.suppress(OSError):
                address.remove()

    async def until_unreachable(self) -> None:
        """Returns once someone else has deleted the socket, as with the whole home."""
        while await self._started.wait():
            if listening := self._listening:
                await listening[0].until_removed()
                if listening is self._listening:
                    return

    async def disconnect_all(self) -> None:
        for connection in self._connections:
            connection.cancel()
        if self._connections:
            await asyncio.wait(self._connections)

    def _accept(self, listener: socket.socket, token: str) -> None:
        with contextlib.suppress(OSError):  # the client has given up
            self._connections.add(serving := asyncio.ensure_future(self._serve(listener.accept()[0], token)))
            serving.add_done_callback(self._connections.discard)
