"""Accepts connections and relays their bytes.

Connections are accepted on the event loop and served in threads, so that a download never blocks the loop.
"""

import asyncio
import contextlib
import os
import resource
import socket
import threading
from collections.abc import Callable
from typing import ClassVar

CHUNK_BYTES = 256 * 1024
_MAX_CONNECTIONS = 512  # package managers open about 50
_RETRY_SECONDS = 0.1
_PROBE_SECONDS = 15
_TCP_KEEPIDLE = getattr(socket, "TCP_KEEPIDLE", 0x10)  # macOS calls it TCP_KEEPALIVE

Handler = Callable[[socket.socket], None]
Copier = Callable[[socket.socket, socket.socket], None]  # from a source to a target, until the source ends


class ThreadedServer:
    """Calls `handle` in a new thread for each connection, which is closed when it returns or raises `OSError`."""

    _open: ClassVar[dict[socket.socket, "ThreadedServer"]] = {}  # of all servers, which share the process's limits

    def __init__(self, listener: socket.socket, handle: Handler, refuse: Handler = lambda _: None) -> None:
        """Beyond `connection_limit`, `refuse` gets the connection instead. It runs on the loop, and must not block."""
        self._listener, self._handle, self._refuse = listener, handle, refuse
        self._loop = asyncio.get_running_loop()
        self.inode = os.fstat(listener.fileno()).st_ino
        listener.setblocking(False)
        self._watch()

    def stop_listening(self) -> None:
        """Established connections stay open, including those that were still waiting to be accepted."""
        if self._listener.fileno() >= 0:
            self._accept()
            self._loop.remove_reader(self._listener)
            self._listener.close()

    def close(self) -> None:
        self.stop_listening()
        hang_up(*(connection for connection, server in self._open.copy().items() if server is self))

    def _watch(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        try:
            for _ in range(socket.SOMAXCONN):  # a full backlog, so that a flood cannot keep the event loop here
                connection = self._listener.accept()[0]
                if len(self._open) < connection_limit():
                    self._open[connection] = self
                    threading.Thread(target=self._serve, args=[connection], daemon=True).start()
                else:
                    with connection, contextlib.suppress(OSError):
                        self._refuse(connection)
        except BlockingIOError:
            pass
        except OSError:  # most likely out of descriptors, and the listener stays readable meanwhile
            self._loop.remove_reader(self._listener)
            self._loop.call_later(_RETRY_SECONDS, self._watch)

    def _serve(self, connection: socket.socket) -> None:
        try:
            with connection, contextlib.suppress(OSError):
                connection.setblocking(True)
                self._handle(connection)
        finally:
            del self._open[connection]


def connection_limit() -> int:
    """A connection takes two threads and two descriptors. A third of the descriptors is left for the rest of astrid."""
    return min(_MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 3)


def hang_up(*connections: socket.socket) -> None:
    """Unlike `close`, this wakes the threads that wait on them."""
    for connection in connections:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def copy(source: socket.socket, target: socket.socket) -> None:
    try:
        while chunk := source.recv(CHUNK_BYTES):
            target.sendall(chunk)
        target.shutdown(socket.SHUT_WR)
    except OSError:
        hang_up(source, target)


def join(client: socket.socket, server: socket.socket, send: Copier = copy, receive: Copier = copy) -> None:
    """Relay both ways until both have finished. Either may finish sending and still receive."""
    for connection in (client, server):
        connection.settimeout(None)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    (receiver := threading.Thread(target=receive, args=[server, client], daemon=True)).start()
    send(client, server)
    # A client that has gone looks like one that has only finished sending, until a probe resets its connection.
    # Without this check, a server that never answers would use up a connection for good.
    try:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        client.setsockopt(socket.IPPROTO_TCP, _TCP_KEEPIDLE, _PROBE_SECONDS)
        while receiver.is_alive() and client.getpeername():
            receiver.join(1)
    except OSError:
        hang_up(client, server)
    receiver.join()
