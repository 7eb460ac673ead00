"""Connects the sandbox's loopback with the host's: forwarded ports lead out, and published ports lead in."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Coroutine, Mapping, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakSet

from astrid.guard.sandbox.part import Execution
from astrid.plugins.network.namespace import (
    PROXY_PORT,
    Address,
    NetworkNamespace,
    TcpSocket,
    session_connecting_from,
    session_holding,
)
from astrid.plugins.network.proxy import http_response
from astrid.plugins.network.relay import Handler, ThreadedServer, connection_limit, join

_MAX_EXPECTED = 4096
_POLL_DELAYS = (0.005, 0.05, 0.25, 1, 3)  # in seconds. A monitor reports `listen` just before it takes effect
_UNMONITORED_POLL_DELAYS = (0.5, 0.5, 1, 1, 2, 2, 4, 4, 8, 8, 30, 60)
_ANNOUNCE_SECONDS = 1  # a test's server is gone sooner, so the user is not told about it
_PORTS_TO_TRY = 20
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(eq=False)
class _PublishedPort:
    execution: Execution
    sockets: list[TcpSocket]
    note: str = ""
    servers: list[ThreadedServer] = field(default_factory=list)  # none where the command is on the host's network
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


class NamespacePorts:
    """The ports on which astrid listens for one network namespace, and which command each connection comes from."""

    def __init__(
        self,
        namespace: NetworkNamespace,
        host: NetworkNamespace,
        unmonitored: Mapping[int, Execution],
        running: Set[Execution],
    ) -> None:
        """`unmonitored` commands are listed by process session."""
        self.namespace, self.is_host = namespace, namespace is host
        self._host, self._unmonitored, self._running = host, unmonitored, running
        self._expected: dict[int, tuple[Execution, int]] = {}  # command and port, by the client socket's inode
        self._reported: dict[int, tuple[Execution, int]] = {}  # by inode, with the thread that called `listen`
        self._proxy: ThreadedServer | None = None
        self.forwarded: dict[Address, tuple[ThreadedServer, set[Execution]]] = {}  # each with its users
        self._published: dict[int, _PublishedPort] = {}  # by the server's own port
        self._servers = WeakSet[ThreadedServer]()  # each lives while it listens or has a connection
        self._tasks: set[asyncio.Task[object]] = set()
        self._loop, self._lock = asyncio.get_running_loop(), asyncio.Lock()
        self._closed = False

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for port in list(self._published):
            self._withdraw(port)
        for server in list(self._servers):
            server.close()
        await asyncio.to_thread(self.namespace.close)

    def _serve(self, listener: socket.socket, handle: Handler, *, is_proxy: bool = False) -> ThreadedServer:
        def refuse(client: socket.socket) -> None:
            text = f"The sandbox relays at most {connection_limit()} connections at once, and refused more."
            for execution in self._running:
                execution.note(f'{text} Open fewer, or use access "network".')
            if is_proxy:
                client.sendall(http_response("503 Too many connections for astrid's sandbox", f"{text}\n".encode()))

        self._servers.add(server := ThreadedServer(listener, handle, refuse))
        return server

    # Connections out of the namespace.

    async def open_proxy(self, listener: socket.socket | None, handle: Handler) -> None:
        """`listener` is the proxy's socket, if that is on the host. Raises `OSError`."""
        if not self._proxy:
            async with self._lock:
                if not self._proxy:
                    listener = listener or await asyncio.to_thread(self.namespace.listen, "127.0.0.1", PROXY_PORT)
                    self._proxy = self._serve(listener, handle, is_proxy=True)

    def expect(self, inode: int, execution: Execution, port: int) -> None:
        """Record that this command is about to connect with this socket."""
        self._expected[inode] = execution, port
        if len(self._expected) > _MAX_EXPECTED:
            self._expected.pop(next(iter(list(self._expected))), None)

    def owner(self, connection: socket.socket) -> Execution | None:
        """The command that opened a connection, or None for other programs and for read-only commands. Blocks."""
        ours, theirs = connection.getsockname()[:2], connection.getpeername()[:2]
        sessions = set(self._unmonitored)
        if not (found := self.namespace.find(theirs, ours)):
            is_linux = hasattr(socket, "AF_NETLINK")
            return None if is_linux else self._unmonitored.get(session_connecting_from(theirs, sessions) or 0)
        inode = found.inode
        if not inode and not self.is_host:  # the client has already closed its socket
            inode = next((it for it, (_, port) in reversed(list(self._expected.items())) if port == ours[1]), 0)
        if expected := self._expected.pop(inode, None):
            return expected[0]
        return self._unmonitored.get(session_holding(inode, sessions) or 0) if sessions else None

    async def forward(self, place: Address, execution: Execution, handle: Handler) -> None:
        """Listen at `place` on behalf of a server on the host's loopback, until every user has called `release`."""
        async with self._lock:
            with contextlib.suppress(OSError):  # a server inside the sandbox already has the port
                if place not in self.forwarded:
                    listener = await asyncio.to_thread(self.namespace.listen, *place)
                    self.forwarded[place] = self._serve(listener, handle), set()
                self.forwarded[place][1].add(execution)

    def release(self, execution: Execution) -> None:
        """Close the forwarded ports that no other command uses, so that a server in the sandbox can take them."""
        for place, (server, users) in list(self.forwarded.items()):
            users.discard(execution)
            if not users:
                server.stop_listening()
                del self.forwarded[place]

    # Servers in the namespace, which are published on the host's loopback for as long as they run.

    def has_own_server(self, place: Address) -> bool:
        """Whether a program inside the sandbox listens there. Blocks."""
        return not self.is_host and place not in self.forwarded and bool(self.namespace.find(place))

    def is_ours(self, inode: int) -> bool:
        """Whether this listening socket belongs to a command, or is one that publishes a command's server."""
        return inode in self._reported or any(
            inode in (*(it.inode for it in published.sockets), *(server.inode for server in published.servers))
            for published in self._published.values()
        )

    def expect_server(self, execution: Execution, inode: int, thread: int) -> None:
        """A command is about to listen on this socket. Poll until it does, and publish it."""

        async def poll() -> None:
            for pause in _POLL_DELAYS:
                await asyncio.sleep(pause)
                if inode in await self.refresh():
                    break
            self._reported.pop(inode, None)

        self._reported[inode] = execution, thread
        self._start(poll())

    def watch(self, execution: Execution) -> asyncio.Task[object]:
        """Poll for the servers of an unmonitored command during its first two minutes."""

        async def poll() -> None:
            for pause in _UNMONITORED_POLL_DELAYS:
                await asyncio.sleep(pause)
                await self.refresh(execution)

        return self._start(poll())

    async def ended(self, execution: Execution) -> None:
        unmonitored = not execution.launch.request.monitored
        if unmonitored or self._reported or self._published:
            await self.refresh(execution if unmonitored else None)

    async def refresh(self, unmonitored: Execution | None = None) -> set[int]:
        """Publish new servers, withdraw closed ones, and return the inodes of all listening sockets.

        A socket that no monitor has reported is attributed to `unmonitored`.
        """
        async with self._lock:
            try:
                listeners = await asyncio.to_thread(self.namespace.listeners)
            except OSError:
                listeners = []
            by_port: dict[int, list[TcpSocket]] = {}
            for it in listeners:
                if self.is_ours(it.inode) or (unmonitored and self._may_belong_to_command(it)):
                    by_port.setdefault(it.port, []).append(it)
            for port in self._published.keys() - by_port.keys():
                self._withdraw(port)
            for port, sockets in by_port.items() if not self._closed else ():
                reported = [self._reported[it.inode] for it in sockets if it.inode in self._reported]
                if port not in self._published and (execution := reported[0][0] if reported else unmonitored):
                    self._publish(port, execution)
                if published := self._published.get(port):
                    known, published.sockets = published.sockets, sockets
                    for inode in ({it.inode for it in sockets} - {it.inode for it in known}) & self._reported.keys():
                        self._refresh_on_exit(published, self._reported[inode][1])
            return {it.inode for it in listeners}

    def _may_belong_to_command(self, listener: TcpSocket) -> bool:
        is_astrids = listener.port == PROXY_PORT or (listener.address, listener.port) in self.forwarded
        return not (self.is_host or is_astrids)

    def _publish(self, port: int, execution: Execution) -> None:
        published, outer = _PublishedPort(execution, []), port
        if not self.is_host:
            if not (listeners := self._listen_on_host(port)):
                return
            outer = listeners[0].getsockname()[1]
            published.servers = [self._serve(it, partial(self._relay, published)) for it in listeners]
        link = f"http://localhost:{outer}/"
        published.note = f"The user can open the server on port {port} at {link}"
        if outer != port:
            published.note += f' as {port} is taken outside the sandbox. With access "network" or "full", use {outer}.'
        execution.note(published.note)
        timer = self._loop.call_later(_ANNOUNCE_SECONDS, lambda: self._start(self._announce(port, published, link)))
        published.cleanup.callback(timer.cancel)
        self._published[port] = published

    async def _announce(self, port: int, published: _PublishedPort, link: str) -> None:
        await self.refresh()
        if self._published.get(port) is published:
            published.execution.running.inform(f"A command's server on port {port} is at {link}")

    def _listen_on_host(self, wanted: int) -> list[socket.socket]:
        """A browser may try either of localhost's addresses, so both must be free."""
        for port in (*range(wanted, min(wanted + _PORTS_TO_TRY, 65536)), 0):
            listeners: list[socket.socket] = []
            with contextlib.suppress(OSError):
                listeners.append(self._host.listen("127.0.0.1", port))
                listeners.append(self._host.listen("::1", listeners[0].getsockname()[1]))
            if len(listeners) == 2 or (listeners and not self._host.find(("::1", listeners[0].getsockname()[1]))):
                return listeners
            for listener in listeners:
                listener.close()
        return []

    def _relay(self, published: _PublishedPort, client: socket.socket) -> None:
        for it in published.sockets:
            try:
                server = self.namespace.connect(_LOOPBACK.get(it.address, it.address), it.port)
            except OSError:
                continue
            with server:
                join(client, server)
            return
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            self._loop.call_soon_threadsafe(self._refresh_soon)

    def _refresh_on_exit(self, published: _PublishedPort, thread: int) -> None:
        """The kernel reports no closed socket, but it does report the end of a process."""

        def gone() -> None:
            self._loop.remove_reader(descriptor)
            self._refresh_soon()

        if pidfd_open := getattr(os, "pidfd_open", None):
            with contextlib.suppress(OSError), open(f"/proc/{thread}/status", "rb") as status:
                descriptor = pidfd_open(int(status.read().partition(b"\nTgid:")[2].split()[0]))
                self._loop.add_reader(descriptor, gone)
                published.cleanup.callback(os.close, descriptor)
                published.cleanup.callback(self._loop.remove_reader, descriptor)

    def _refresh_soon(self) -> None:
        if not self._closed:
            self._start(self.refresh())

    def _withdraw(self, port: int) -> None:
        published = self._published.pop(port)
        published.cleanup.close()
        for server in published.servers:
            server.stop_listening()
        with contextlib.suppress(ValueError):
            published.execution.notes.remove(published.note)

    def _start(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[object]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task
