"""Starts programs and shells, each in its own process session, and makes sure that none outlives astrid."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from msgspec import Struct

from astrid.guard.action import NO_CHECKPOINT, Checkpoint, ChildProcess
from astrid.guard.sandbox.plan import Launch
from astrid.protocol.errors import AstridError, ToolError
from astrid.tools import reaper
from astrid.tools.terminal import Terminal, in_foreground
from astrid.util.files import scratch_file
from astrid.util.tasks import any_readable

_PIPE_BYTES = 1024 * 1024  # the most that a pipe holds, so one read empties it
_TERMINAL_READS = 64  # enough to empty a terminal, which gives 4 kB at a time
_GRACE_SECONDS = 0.3  # between SIGTERM and SIGKILL, so that programs such as git can remove their lock files
_EXIT_SECONDS = 0.05  # the sandbox's own processes may end just after the command
_POLL_SECONDS = 0.25
# The watchdog reads lines that list the running sessions. Its input closes however astrid ends, even by SIGKILL, and it
# then runs reaper.py on the last line.
_WATCHDOG = 'while read -r line; do live=$line; done; [ -z "$live" ] || exec "$0" -I -S "$1" $live'
# This script writes a line to its standard input, a socket, to say that the sandbox is ready, and waits for a reply.
# It then reads the folder and the command from the file whose descriptor is $1 (unlike an argument, a file has no size
# limit), and appends the final folder on exit. It is a single line so that bash numbers the command's lines from 1.
_WRAPPER = (
    'echo >&0; read -r _ || exit; eval "exec 99<&$1 </dev/null; [ $1 = 99 ] || exec $1<&-"; shift; '
    "IFS= read -rd '' -u 99 __command; builtin cd -- \"$__command\" || exit; unset OLDPWD; "
    "IFS= read -rd '' -u 99 __command; trap '{ builtin pwd -P >&99 || :; } 2>/dev/null' EXIT; "
    'eval -- "$__command"'
)
BASH = ("bash", "--norc", "-c", _WRAPPER, "bash")
_PREPARE_SECONDS = 0.04  # before a spare shell starts: longer than most commands, and shorter than a model's answer
_NON_INTERACTIVE = {
    **dict.fromkeys(["EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR"], "false"),
    **dict.fromkeys(["PAGER", "GIT_PAGER", "MANPAGER", "GH_PAGER"], "cat"),
    "GIT_ASKPASS": "",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_MERGE_AUTOEDIT": "no",
    "SSH_ASKPASS": "",
    "SSH_ASKPASS_REQUIRE": "never",
    "TERM": "dumb",
    "PYTHONUNBUFFERED": "1",
    "PYTHON_BASIC_REPL": "1",
    "npm_config_update_notifier": "false",  # or even `npm test` contacts the registry, and the user is asked about it
}


class _UnobservedChild(subprocess.Popen[bytes]):
    """A program started without the checkpoint recorder, so its writes are not observed."""

    def __init__(self, argv: Sequence[str], cwd: Path, env: Mapping[str, str], files: Mapping[int, int]) -> None:
        more = [number for number in files if number > 2]
        super().__init__(
            argv,
            cwd=cwd,
            env=env,
            stdin=files[0],
            stdout=files[1],
            stderr=files[2],
            pass_fds=more,
            start_new_session=True,
        )
        self.exited = _exit_descriptor(self)

    def close(self) -> None:
        os.close(self.exited)


class Process:
    """A program whose stdout and stderr share one pipe or terminal, unless it was given a `stdout`."""

    def __init__(self, child: ChildProcess, output: int, terminal: Terminal | None) -> None:
        self.child, self.terminal = child, terminal
        self.pipe = open(output, "rb", buffering=0)  # noqa: SIM115 - closed by `Processes._forget`
        os.set_blocking(output, False)
        self.session = child.pid
        self.gone = False  # whether its whole session was seen to have ended
        self.released = asyncio.Event()

    @property
    def code(self) -> int | None:
        """The exit status as a shell gives it, or None while it runs."""
        code = self.child.poll()
        return 128 - code if code and code < 0 else code

    async def output(self) -> AsyncIterator[bytes]:
        """Ends when the program does, even if a child of it still holds the pipe."""
        watched = [self.child.exited, self.pipe.fileno()]
        running = True
        while running:
            await any_readable(watched)
            running = self.code is None
            if chunk := self.pipe.read(_PIPE_BYTES):  # None if nothing is waiting
                yield chunk
            elif chunk is not None:
                watched = [self.child.exited]
        for _ in range(_TERMINAL_READS if self.terminal else 0):
            if not (chunk := self.pipe.read(_PIPE_BYTES)):
                break
            yield chunk

    async def end(self) -> None:
        try:
            await self._send(signal.SIGTERM)
            await self.wait_until_gone(_GRACE_SECONDS)
        finally:
            await asyncio.shield(self._send(signal.SIGKILL))
        await self.wait_until_gone(_GRACE_SECONDS)

    async def wait_until_gone(self, seconds: float) -> None:
        """Wait up to `seconds` for the whole session to end, and set `gone` if it does."""
        deadline = time.monotonic() + seconds
        while not self.gone:
            last = time.monotonic() >= deadline
            if self.code is not None and not await asyncio.to_thread(reaper.groups, self.session):
                self.gone = True
            elif last:
                return
            else:
                await asyncio.sleep(0.005)

    async def _send(self, number: signal.Signals) -> None:
        if not self.gone:
            await asyncio.to_thread(reaper.send, self.session, number)


class Processes:
    """All the programs that one agent has started."""

    def __init__(self) -> None:
        self._live: set[Process] = set()
        self._drainers: set[asyncio.Task[None]] = set()
        self._watchdog: subprocess.Popen[bytes] | None = None

    async def spawn(
        self,
        argv: Sequence[str],
        cwd: Path,
        environment: Mapping[str, str],
        stdin: int | None = None,
        files: Sequence[int] = (),
        stdout: int | None = None,
        checkpoint: Checkpoint = NO_CHECKPOINT,
        syscalls: frozenset[str] = frozenset(),
        tty: bool = False,
    ) -> Process:
        """The caller must `supervise` or `abandon` it. With a `checkpoint`, its writes are observed if possible."""
        try:
            self._update_watchdog()
            with contextlib.ExitStack() as close_after, contextlib.ExitStack() as on_failure:
                terminal = Terminal() if tty else None
                output, writing = (terminal.ours, terminal.its) if terminal else os.pipe()
                on_failure.callback(os.close, output)
                (on_failure if terminal else close_after).callback(os.close, writing)
                argv = terminal.attached(argv) if terminal else argv
                if stdin is None:
                    close_after.callback(os.close, stdin := os.open(os.devnull, os.O_RDWR))
                numbered = {0: stdin, 1: writing if stdout is None else stdout, 2: writing} | {it: it for it in files}
                child = await checkpoint.spawn(argv, cwd, environment, numbered, syscalls)
                process = Process(child or _UnobservedChild(argv, cwd, environment, numbered), output, terminal)
                on_failure.pop_all()
        except OSError as error:
            raise ToolError(f"Could not start {argv[0]} in {cwd}: {error.strerror}.") from error
        self._live.add(process)
        self._update_watchdog()
        return process

    @contextlib.asynccontextmanager
    async def supervise(self, process: Process, may_write: bool = True) -> AsyncIterator[Process]:
        """Leaving the block while the program runs kills its session. If it exited, its children run until `close`.

        Only if it `may_write` does anyone need to know at once whether it has left children behind.
        """
        try:
            yield process
        finally:
            try:
                if process.code is None:
                    await process.end()
                elif may_write:
                    await process.wait_until_gone(_EXIT_SECONDS)
            finally:
                self.abandon(process)

    async def close(self) -> None:
        await asyncio.gather(*(process.end() for process in self._live))
        for drainer in self._drainers:
            drainer.cancel()
        await asyncio.gather(*self._drainers, return_exceptions=True)
        if watchdog := self._watchdog:
            self._watchdog = None
            await asyncio.to_thread(watchdog.communicate, b"\n")

    def abandon(self, process: Process) -> None:
        """Release it once its whole session has ended."""
        if process.gone:
            self._forget(process)
            return
        drainer = asyncio.create_task(_drain(process))
        self._drainers.add(drainer)
        drainer.add_done_callback(self._drainers.discard)
        drainer.add_done_callback(lambda _: self._forget(process))

    def _forget(self, process: Process) -> None:
        if not process.gone:  # its `_drain` task was cancelled
            reaper.send(process.session, signal.SIGKILL)
        process.pipe.close()
        if process.terminal:
            os.close(process.terminal.its)
        process.child.close()
        process.released.set()
        self._live.discard(process)
        if self._watchdog:
            self._update_watchdog()

    def _update_watchdog(self) -> None:
        if not self._watchdog or self._watchdog.poll() is not None:
            self._watchdog = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG, sys.executable, reaper.__file__],
                bufsize=0,
                cwd="/",
                env={},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        assert self._watchdog.stdin
        self._watchdog.stdin.write(" ".join(str(process.session) for process in self._live).encode() + b"\n")


async def _drain(process: Process) -> None:
    """Keep a background child's pipe from filling, and notice its end before the system reuses its id."""
    while not process.gone:
        process.pipe.read(_PIPE_BYTES)
        await asyncio.sleep(_POLL_SECONDS)
        await process.wait_until_gone(0)


def _exit_descriptor(child: subprocess.Popen[bytes]) -> int:
    """Becomes readable when the child exits. Only where there is no pidfd does that take a thread."""
    if pidfd_open := getattr(os, "pidfd_open", None):
        with contextlib.suppress(OSError):
            return int(pidfd_open(child.pid))
    exited, running = os.pipe()

    def wait() -> None:
        child.wait()
        os.close(running)

    threading.Thread(target=wait, daemon=True).start()
    return exited


class Shell(Struct):
    """A bash that is started in advance and then runs a single command."""

    launch: Launch
    process: Process
    _processes: Processes
    _socket: socket.socket  # see `_WRAPPER` for this and the next
    _command_file: IO[bytes]
    _files: contextlib.ExitStack
    _command_length: int = 0

    @classmethod
    async def start(cls, processes: Processes, launch: Launch, checkpoint: Checkpoint, tty: bool = False) -> "Shell":
        its_end, our_end = socket.socketpair()
        with its_end, contextlib.ExitStack() as files:
            files.enter_context(our_end)
            command_file = files.enter_context(scratch_file())
            number = command_file.fileno()
            argv, environment = [*launch.argv, str(number)], {**launch.environment, **_NON_INTERACTIVE}
            process = await processes.spawn(
                argv, Path("/"), environment, its_end.fileno(), [number], None, checkpoint, launch.syscalls, tty
            )
            return cls(launch, process, processes, our_end, command_file, files.pop_all())

    @contextlib.asynccontextmanager
    async def run(
        self, command: str, cwd: Path, around: contextlib.AbstractAsyncContextManager[None], may_write: bool
    ) -> AsyncIterator[Process]:
        """`around` is entered once the sandbox is built, and left once the process has ended."""
        async with contextlib.AsyncExitStack() as outer:
            outer.enter_context(self._files)
            async with self._processes.supervise(self.process, may_write):
                self._socket.setblocking(False)
                await asyncio.get_running_loop().sock_recv(self._socket, 1)
                await outer.enter_async_context(around)
                if self.process.terminal:
                    command = in_foreground(command)
                # In a UTF-8 locale, bash would take the NUL for part of a name that ends in an incomplete character.
                request = bytes(cwd).rstrip(b"/") + b"/\0" + command.encode() + b"\0"
                self._command_length = self._command_file.write(request)
                self._command_file.seek(0)
                with contextlib.suppress(ConnectionError):  # its output says why it ended
                    self._socket.send(b"\n")
                yield self.process

    def last_folder(self) -> Path | None:
        last = os.fsdecode(os.pread(self._command_file.fileno(), 8192, self._command_length)).removesuffix("\n")
        return Path(os.path.normpath(last)) if last.startswith("/") and "\0" not in last else None

    def discard(self) -> None:
        self._files.close()
        self._processes.abandon(self.process)


class ShellPool:
    """Starts shells ahead of their commands, so that the sandbox is built while the model thinks.

    At most two are waiting: one whose writes are observed, and one for a command that only reads.
    """

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._waiting: dict[bool, Shell] = {}
        self._starting: dict[bool, asyncio.Task[None]] = {}
        self._delayed: asyncio.TimerHandle | None = None
        self._closed = False

    async def take(self, launch: Launch, checkpoint: Checkpoint) -> Shell:
        observed = checkpoint is not NO_CHECKPOINT
        if observed and self._delayed:
            self._delayed.cancel()
        if (starting := self._starting.get(observed)) and not starting.done():
            await asyncio.wait([starting])
        waiting = self._waiting.get(observed)
        fits = waiting and waiting.launch.matches(launch) and waiting.process.code is None
        return self._waiting.pop(observed) if fits else await Shell.start(self._processes, launch, checkpoint)

    def prepare(self, launch: Launch, checkpoint: Checkpoint) -> None:
        """Start one for the next command, which is likely to be launched in the same way."""
        if checkpoint is NO_CHECKPOINT:
            self._prepare(launch, checkpoint)
        else:  # the checkpoint recorder starts this shell, and should serve the current command first
            self._delayed = asyncio.get_running_loop().call_later(_PREPARE_SECONDS, self._prepare, launch, checkpoint)

    def _prepare(self, launch: Launch, checkpoint: Checkpoint) -> None:
        observed = checkpoint is not NO_CHECKPOINT

        async def start() -> None:
            if stale := self._waiting.pop(observed, None):
                stale.discard()
            with contextlib.suppress(ToolError, AstridError):  # the next command will hit the same error and report it
                self._waiting[observed] = await Shell.start(self._processes, launch, checkpoint)

        if not self._closed and ((starting := self._starting.get(observed)) is None or starting.done()):
            self._starting[observed] = asyncio.create_task(start())

    async def close(self) -> None:
        self._closed = True
        await asyncio.gather(*self._starting.values(), return_exceptions=True)
        while self._waiting:
            self._waiting.popitem()[1].discard()
