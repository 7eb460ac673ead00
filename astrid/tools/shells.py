"""Starts each bash ahead of its command, so that the sandbox is built while the model thinks."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO

from astrid.core.errors import ToolError
from astrid.guard.sandbox import Launch
from astrid.tools.processes import Process, Processes

# It waits for a line on standard input. The folder and the command then lie in the file whose descriptor is $1, which
# has no size limit, and the last folder is appended to it. It is one line, so that bash numbers the command's from 1.
_WRAPPER = (
    'read -r _ || exit; eval "exec 99<&$1 </dev/null; [ $1 = 99 ] || exec $1<&-"; shift; '
    "IFS= read -rd '' -u 99 __command; builtin cd -- \"$__command\" || exit; unset OLDPWD; "
    "IFS= read -rd '' -u 99 __command; trap '{ builtin pwd -P >&99 || :; } 2>/dev/null' EXIT; "
    'eval -- "$__command"'
)
BASH = ("bash", "--norc", "-c", _WRAPPER, "bash")
_UNATTENDED = {
    **dict.fromkeys(["EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR"], "false"),
    **dict.fromkeys(["PAGER", "GIT_PAGER", "MANPAGER", "GH_PAGER"], "cat"),
    "GIT_ASKPASS": "",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_MERGE_AUTOEDIT": "no",
    "SSH_ASKPASS": "",
    "SSH_ASKPASS_REQUIRE": "never",
    "TERM": "dumb",
    "PYTHONUNBUFFERED": "1",
}


class Shell:
    """One bash, good for one command."""

    def __init__(self, processes: Processes, launch: Launch) -> None:
        self.launch = launch
        self._processes = processes
        self._length = 0
        waiting, self._go = os.pipe()
        with open(waiting, "rb", buffering=0), contextlib.ExitStack() as files:
            files.callback(os.close, self._go)
            self._exchange = files.enter_context(_scratch_file())
            number = self._exchange.fileno()
            environment = {**launch.environment, **_UNATTENDED}
            self.process = processes.spawn([*launch.argv, str(number)], Path("/"), environment, waiting, [number])
            self._files = files.pop_all()

    @contextlib.asynccontextmanager
    async def run(self, command: str, cwd: Path) -> AsyncIterator[Process]:
        with self._files:
            async with self._processes.attend(self.process):
                # With a closing slash, as bash's `read` loses a NUL that follows a byte that is not UTF-8.
                self._length = self._exchange.write(os.path.join(bytes(cwd), b"") + b"\0" + command.encode() + b"\0")
                self._exchange.seek(0)
                with contextlib.suppress(BrokenPipeError):  # its output says why it ended
                    os.write(self._go, b"\n")
                yield self.process

    def last_folder(self) -> Path | None:
        last = os.fsdecode(os.pread(self._exchange.fileno(), 8192, self._length)).removesuffix("\n")
        return Path(os.path.normpath(last)) if last.startswith("/") and "\0" not in last else None

    def dismiss(self) -> None:
        self._files.close()
        self._processes.retire(self.process)


class Shells:
    """Holds up to two that wait: one for a command that only reads, and one for any other."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._waiting: dict[bool, Shell] = {}
        self._closed = False

    def take(self, launch: Launch, read_only: bool, again: bool) -> Shell:
        """With `again`, the next command is likely to be launched in the same way."""
        waiting = self._waiting.get(read_only)
        fits = waiting and waiting.launch == launch and waiting.process.code is None
        shell = self._waiting.pop(read_only) if fits else Shell(self._processes, launch)
        if again:
            asyncio.get_running_loop().call_soon(self._prepare, launch, read_only)
        return shell

    def close(self) -> None:
        self._closed = True
        while self._waiting:
            self._waiting.popitem()[1].dismiss()

    def _prepare(self, launch: Launch, read_only: bool) -> None:
        if stale := self._waiting.pop(read_only, None):
            stale.dismiss()
        if not self._closed:
            with contextlib.suppress(ToolError):  # the next command will meet the same trouble, and report it
                self._waiting[read_only] = Shell(self._processes, launch)


def _scratch_file() -> IO[bytes]:
    """In memory where that can be, so that a command can still clean up a full disk."""
    if memfd_create := getattr(os, "memfd_create", None):
        return open(memfd_create("command"), "w+b")
    import tempfile

    return tempfile.TemporaryFile()
