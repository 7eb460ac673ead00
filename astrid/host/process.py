"""The second process of a terminal's astrid. It hosts the sessions, while the first one draws.

The two load side by side, and neither ever waits for the other's work. A session can also outlive the command that
started it, with no daemon: the first process exits, and this one stays.
"""

import asyncio
import contextlib
import gc
import os
import signal
import socket
from typing import TYPE_CHECKING

from astrid import plugins
from astrid.host.socket_client import SocketClient
from astrid.protocol.errors import AstridError, as_astrid_error
from astrid.protocol.requests import Client, ClientInfo

if TYPE_CHECKING:
    from astrid.host.host import Host

# The front end sends `_CONNECT` with a socket for each host that it wants, and `_DONE` before it exits. The answer to
# that is `_STAYING`, or the end of the process. A process that fails sends the error's text before it ends.
_CONNECT, _DONE, _STAYING = b"c", b"d", b"s"
_ERROR_BYTES = 4096


class HostProcess:
    """Making one forks, so do that before any thread starts. Only the parent returns."""

    def __init__(self, client: ClientInfo) -> None:
        self._control, theirs = socket.socketpair()
        gc.freeze()  # a collection would touch, and so copy, the pages that the two share
        self._pid = os.fork()
        if not self._pid:
            try:
                self._control.close()
                asyncio.run(_Child(theirs, client).run())
            except Exception as error:  # it has no terminal to print on
                theirs.sendall(str(as_astrid_error(error)).encode(errors="replace"))
            finally:
                os._exit(0)
        theirs.close()

    async def connect(self) -> Client:
        """To a new host, which has no session yet."""
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._control, [_CONNECT], [theirs.fileno()])
            except OSError as error:
                ours.close()
                raise AstridError("The process that runs astrid's sessions has ended. Start astrid again.") from error
        return await SocketClient.over(ours)

    async def close(self) -> None:
        """Returns once the process has ended, or has let go of the terminal because a session goes on."""
        loop = asyncio.get_running_loop()
        with self._control, contextlib.suppress(ConnectionError):
            self._control.setblocking(False)
            with contextlib.suppress(ConnectionError):  # it has ended already, and may have said why
                await loop.sock_sendall(self._control, _DONE)
            if (answer := await loop.sock_recv(self._control, _ERROR_BYTES)) != _STAYING:
                os.waitpid(self._pid, 0)  # it is exiting, so this is quick
                if answer:
                    raise AstridError(answer.decode(errors="replace"))


class _Child:
    def __init__(self, control: socket.socket, client: ClientInfo) -> None:
        self._control, self._client, self._parent = control, client, os.getppid()
        self._hosts: dict[Host, asyncio.Task[None]] = {}  # each with the task that serves the front end

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        with open(os.devnull, "r+b") as null:  # the terminal is the front end's
            for stream in (0, 1, 2):
                os.dup2(null.fileno(), stream)
        for number in (signal.SIGHUP, signal.SIGINT):  # the terminal sends these to both, and the front end acts
            loop.add_signal_handler(number, lambda: None)
        loop.add_signal_handler(signal.SIGTERM, os.kill, self._parent, signal.SIGTERM)
        while descriptor := await self._next_connection():
            self._add_host(socket.socket(fileno=descriptor))
        await asyncio.gather(*self._hosts.values(), return_exceptions=True)
        if any(host.in_use for host in self._hosts):
            await self._go_on_alone()
        for host in self._hosts:  # one that was left for another session still has its worktrees to tidy
            await host.close()

    async def _next_connection(self) -> int | None:
        """Its descriptor, or None once the front end is done."""
        from astrid.util.tasks import any_readable

        await any_readable([self._control.fileno()])
        message, descriptors, _, _ = socket.recv_fds(self._control, 1, 1)
        if not message:  # whoever kills the command means to kill astrid
            os.kill(os.getpid(), signal.SIGKILL)
        return descriptors[0] if message == _CONNECT else None

    def _add_host(self, connection: socket.socket) -> None:
        from astrid.host.host import Host
        from astrid.host.socket_server import serve_own_client

        if not self._hosts:
            plugins.load()
            gc.freeze()  # what is loaded stays, so the collection after each turn can skip it
        connection.set_inheritable(False)  # a received descriptor would otherwise pass to every command
        host = Host((), None, outlives_clients=True)
        self._hosts[host] = asyncio.create_task(serve_own_client(host, connection, self._client))

    async def _go_on_alone(self) -> None:
        finished = asyncio.gather(*(host.finished() for host in self._hosts))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, finished.cancel)
        os.setsid()
        with self._control, contextlib.suppress(OSError):
            self._control.send(_STAYING)
        await asyncio.wait([finished])
