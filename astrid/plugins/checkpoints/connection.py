"""astrid's side of the recorder: starting the process, sending it requests, and reporting writes that it cannot see.

It is imported late, so that a session that writes nothing never loads it.
"""

import asyncio
import contextlib
import errno
import functools
import os
import pickle
import re
import socket
import stat
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import astrid
from astrid.guard.sandbox.monitor import Operation, WriteCall
from astrid.guard.sandbox.seccomp import WRITING_FLAGS
from astrid.plugins.checkpoints.types import resolve_parent
from astrid.protocol.errors import AstridError
from astrid.util.files import scratch_file, trusted_path

# The standard library comes first, so that no file in a folder on astrid's path can stand in for it.
_START = "import sys; sys.path += sys.argv[1:]; from astrid.plugins.checkpoints.service import main; main()"
_EXIT_SECONDS = 0.5
_ENDED = "The process that records checkpoints has ended, so nothing more was changed. Try again."


class RecorderConnection:
    """A request is cancelled by closing its socket. Requests are handled in the order in which they were sent."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._tasks: set[asyncio.Task[None]] = set()
        self._control, theirs = socket.socketpair()
        path = [str(Path(astrid.__file__).parent.parent), *filter(os.path.isabs, sys.path)]
        environment = {name: value for name, value in os.environ.items() if name.startswith(("LANG", "LC_", "LD_"))}
        environment["PATH"] = os.pathsep.join(trusted_path())
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-X", f"utf8={sys.flags.utf8_mode}", "-c", _START, *path],
                cwd="/",
                env=environment,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def notify(self, name: str, *arguments: object, files: Sequence[int] = ()) -> None:
        """Send a request without waiting. A failure comes as a warning with the next reply."""
        with contextlib.suppress(AstridError):
            self._send(name, arguments, files, is_awaited=False).close()

    async def request(self, name: str, *arguments: object, files: Sequence[int] = ()) -> Any:
        loop, chunks = asyncio.get_running_loop(), []
        with self._send(name, arguments, files) as reply, contextlib.suppress(ConnectionError):
            reply.setblocking(False)
            while chunk := await loop.sock_recv(reply, 1 << 20):
                chunks.append(chunk)
        data = b"".join(chunks)
        return await asyncio.to_thread(self._unpack, data) if len(chunks) > 1 else self._unpack(data)

    def request_blocking(self, name: str, *arguments: object) -> Any:
        with self._send(name, arguments, ()) as reply, reply.makefile("rb") as stream:
            return self._unpack(stream.read())

    def answering(self, answer: Callable[[object], Awaitable[int]]) -> socket.socket:
        """A socket on which monitors can ask, until it is closed. `answer` gives 0 to let a call go on, or an errno."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._tasks.add(task := asyncio.create_task(_answer_questions(ours, answer)))
        task.add_done_callback(self._tasks.discard)
        return theirs

    async def spawn(self, *arguments: object, files: Iterable[int]) -> "RecordedChild":
        exited, exiting = os.pipe()
        try:
            return RecordedChild(self, await self.request("spawn", *arguments, files=[exiting, *files]), exited)
        except BaseException:
            os.close(exited)
            raise
        finally:
            os.close(exiting)

    @contextlib.contextmanager
    def announcing(self, step: int) -> Iterator[None]:
        """Report each write of the current task beforehand, and of the tasks and `to_thread` calls that it starts."""
        _install()
        token = _announce.set(functools.partial(self.request_blocking, "announce", step))
        try:
            yield
        finally:
            _announce.reset(token)

    async def close(self) -> None:
        """If the recorder is still saving, it is left to finish by itself, so that an exit is never held up."""
        for task in self._tasks:
            task.cancel()
        try:
            with contextlib.suppress(TimeoutError, AstridError):
                async with asyncio.timeout(_EXIT_SECONDS):
                    is_ending = await self.request("finish")
                    self._control.close()
                    while is_ending and self.alive:
                        await asyncio.sleep(0.002)
        finally:
            self._control.close()

    def _send(
        self, name: str, arguments: Sequence[object], files: Sequence[int], is_awaited: bool = True
    ) -> socket.socket:
        """The request travels in a file, so that sending never waits for a busy recorder."""
        reply, theirs = socket.socketpair()
        try:
            with theirs, scratch_file() as request:
                pickle.dump((name, arguments, is_awaited), request)
                request.flush()
                socket.send_fds(self._control, [b"?"], [theirs.fileno(), request.fileno(), *files])
        except OSError as error:
            reply.close()
            raise AstridError(_ENDED) from error
        return reply

    def _unpack(self, data: bytes) -> Any:
        if not data:
            raise AstridError(_ENDED)
        result, error, warnings = pickle.loads(data)
        for warning in warnings:
            self._warn(warning)
        if error:
            raise error
        return result


class RecordedChild:
    """A program that the recorder started. Its exit status comes through a pipe."""

    def __init__(self, connection: RecorderConnection, pid: int, exited: int) -> None:
        self.connection, self.pid, self.exited = connection, pid, exited
        self._status: int | None = None
        os.set_blocking(exited, False)

    def poll(self) -> int | None:
        if self._status is None and self.exited >= 0:
            with contextlib.suppress(BlockingIOError):
                # Without a status, the recorder has died. The program can write nothing more, and counts as killed.
                self._status = int(os.read(self.exited, 16) or -9)
        return self._status

    def close(self) -> None:
        self.poll()
        os.close(self.exited)
        self.exited = -1


async def _answer_questions(channel: socket.socket, answer: Callable[[object], Awaitable[int]]) -> None:
    loop, answering = asyncio.get_running_loop(), set[asyncio.Task[None]]()

    async def reply(call: int, question: object) -> None:
        error = errno.EIO
        try:
            error = await answer(question)
        finally:
            with contextlib.suppress(OSError):
                channel.send(pickle.dumps((call, error)))

    with channel, contextlib.suppress(ConnectionError):
        channel.setblocking(False)
        try:
            while message := await loop.sock_recv(channel, 65536):
                answering.add(task := asyncio.create_task(reply(*pickle.loads(message))))
                task.add_done_callback(answering.discard)
        finally:
            for task in answering:
                task.cancel()


# A function tool runs inside astrid's process, which has no seccomp filter. Python's audit events show the writes that
# go through Python, and the scanner finds the rest, such as a subprocess's.
_announce: ContextVar[Callable[[WriteCall], None] | None] = ContextVar("announce", default=None)
# For each event: the operation, and the positions of the path and of its folder's descriptor among the arguments.
_AUDIT_EVENTS: dict[str, tuple[Operation, int, int | None]] = {
    "open": ("open", 0, None),
    "sqlite3.connect": ("open", 0, None),
    "os.truncate": ("modify", 0, None),
    "os.chmod": ("modify", 0, 2),
    "os.mkdir": ("create", 0, 2),
    "os.symlink": ("create", 1, 2),
    "os.link": ("create", 1, 3),
    "os.remove": ("remove", 0, 1),
    "os.rmdir": ("remove", 0, 1),
    "os.rename": ("rename", 1, 3),
}


@functools.cache
def _install() -> None:
    sys.addaudithook(_audit_hook)  # permanently: Python has no way to remove one


def _audit_hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _AUDIT_EVENTS or not (announce := _announce.get()):
        return
    operation, position, folder = _AUDIT_EVENTS[event]
    if isinstance(arguments[position], int) or (event == "open" and not arguments[2] & WRITING_FLAGS):
        return
    token = _announce.set(None)  # announcing opens a file too
    try:
        path = _absolute(arguments[position], -1 if folder is None else arguments[folder])
        source = _absolute(arguments[0], arguments[2]) if operation == "rename" else ""
        announce(WriteCall(operation, os.path.realpath(path) if operation in ("open", "modify") else path, source))
    finally:
        _announce.reset(token)


def _absolute(name: Any, folder: int) -> str:
    return resolve_parent(os.path.join(f"/proc/self/fd/{folder}" if folder >= 0 else ".", os.fsdecode(name)))


# A daemon writes on behalf of these programs, and the recorder cannot observe it.
_CONTAINERS = frozenset({"docker", "docker-compose", "podman", "podman-compose", "buildah", "nerdctl", "systemd-run"})
_FIRST_WORDS = re.compile(
    r"""(?:^|[;&|(`{\n]|\b(?:if|then|else|do|while|time|exec|env|nohup|xargs|command|-c)\s)"""
    r"""[\s"']*(?:\w+=\S*\s+)*([\w./-]+)"""
)


def is_observable(command: str) -> bool:
    """Whether an unsandboxed command can run under the seccomp filter. Blocks briefly the first time."""
    names = {os.path.basename(word) for word in _FIRST_WORDS.findall(command)}
    return names.isdisjoint(_CONTAINERS) and names.isdisjoint(_privileged())


@functools.cache
def _privileged() -> frozenset[str]:
    """Linux lets no filtered program gain privileges, which sudo, other setuid programs and snaps must."""
    names = set()
    for folder in ("/usr/bin", "/bin", "/usr/local/bin", "/run/wrappers/bin", "/snap/bin") if os.geteuid() else ():
        with contextlib.suppress(OSError):
            for entry in os.scandir(folder):
                with contextlib.suppress(OSError):
                    if folder == "/snap/bin" or entry.stat().st_mode & (stat.S_ISUID | stat.S_ISGID):
                        names.add(entry.name)
    return frozenset(names)
