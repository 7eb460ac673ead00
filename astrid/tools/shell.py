"""The `bash` tool."""

import asyncio
import codecs
import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO, Annotated

from msgspec import Meta

from astrid.core.effects import Run
from astrid.core.errors import ToolError
from astrid.core.messages import Exit
from astrid.core.text import valid
from astrid.core.tools import Action, Arguments, Output, Running
from astrid.tools.desk import Desk

# The command arrives in a file on standard input, which has no size limit, and the last folder is appended to it.
# It is one line, so that bash numbers the command's lines from 1.
_WRAPPER = (
    "IFS= read -rd '' __command; exec 99<&0 </dev/null; "
    "trap '{ builtin pwd -P >&99 || :; } 2>/dev/null' EXIT; "
    'eval -- "$__command"'
)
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
_NOTE_BYTES = 1000
_FRAME_SECONDS, _FRAME_BYTES = 0.05, 16_384


class Bash(Arguments, frozen=True):
    """Run a bash command and get its output. The current folder persists between calls; variables do not. There is no
    terminal, input or editor, so pass flags that avoid prompts. Prefer the other tools to read, search and edit."""

    command: str
    timeout: Annotated[int, Meta(ge=1, description="Milliseconds, for a slow command")] | None = None


def bash(desk: Desk, call: Bash) -> Action:
    if not call.command.strip() or "\0" in call.command:
        raise ToolError("The command is empty or holds a NUL character.")
    asked = call.timeout or desk.limits.command_seconds * 1000
    seconds = min(asked, desk.limits.command_max_seconds * 1000) / 1000
    lost = None if os.path.isdir(desk.cwd) else desk.cwd
    cwd = desk.root if lost else desk.cwd

    async def run(running: Running) -> Output:
        desk.confirm(cwd)
        capture = _Capture(max(desk.limits.spill_bytes - _NOTE_BYTES, desk.limits.result_bytes), running.show)
        code, desk.cwd = await _execute(desk, call.command, cwd, seconds, capture)
        rows = [f"[{desk.label(lost)} no longer exists, so this ran in the workspace root.]"] if lost else []
        rows.append(capture.text().removesuffix("\n") or "[No output.]")
        if desk.cwd != cwd:
            rows.append(f"[The current folder is now {desk.label(desk.cwd)}]")
        if code is None:
            most = desk.limits.command_max_seconds * 1000
            rows.append(f"[Timed out after {seconds:g} s and was killed. timeout may be up to {most:.0f} ms.]")
        elif code:
            rows.append(f"[Exit code {code}.]")
        return Output(
            "\n".join(rows), failed=code != 0, details=Exit(code, "" if desk.cwd == cwd else valid(str(desk.cwd)))
        )

    may_move = any(word in call.command for word in ("cd", "pushd", "popd"))
    return Action(call.command, (Run(call.command, cwd),), run, ordered=may_move)


async def _execute(desk: Desk, command: str, cwd: Path, seconds: float, capture: "_Capture") -> tuple[int | None, Path]:
    """The exit code, or None at the time limit, and the folder in which the command ended."""
    environment = {**desk.environment, **_UNATTENDED, "PWD": str(cwd)}
    with _scratch_file() as exchange, contextlib.closing(capture):
        length = exchange.write(command.encode() + b"\0")
        exchange.seek(0)
        argv = ["bash", "--norc", "-c", _WRAPPER]
        async with desk.processes.start(argv, cwd, environment, exchange.fileno()) as process:
            try:
                async with asyncio.timeout(seconds):
                    async for chunk in process.output():
                        capture.add(chunk)
            except TimeoutError:
                return None, cwd
        last = os.fsdecode(os.pread(exchange.fileno(), 8192, length)).removesuffix("\n")
    return process.code, Path(os.path.realpath(last)) if last.startswith("/") and "\0" not in last else cwd


def _scratch_file() -> IO[bytes]:
    """In memory where that can be, so that a command can still clean up a full disk."""
    if memfd_create := getattr(os, "memfd_create", None):
        return open(memfd_create("command"), "w+b")
    import tempfile

    return tempfile.TemporaryFile()


class _Capture:
    """Keeps the first and last `size / 2` bytes of a stream, and shows it at a pace that a screen can follow."""

    def __init__(self, size: int, show: Callable[[str], None]) -> None:
        self._half = size // 2
        self._head, self._tail = bytearray(), bytearray()
        self._total = 0
        self._show = show
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unshown = b""
        self._frame: asyncio.TimerHandle | None = None

    def add(self, chunk: bytes) -> None:
        self._total += len(chunk)
        room = self._half - len(self._head)
        self._head += chunk[:room]
        self._tail += chunk[room:]
        del self._tail[: -self._half]
        self._unshown = (self._unshown + chunk)[-_FRAME_BYTES:]
        self._frame = self._frame or asyncio.get_running_loop().call_later(_FRAME_SECONDS, self._flush)

    def _flush(self) -> None:
        self._show(self._decoder.decode(self._unshown))
        self._unshown, self._frame = b"", None

    def close(self) -> None:
        if self._frame:
            self._frame.cancel()
            self._flush()

    def text(self) -> str:
        dropped = self._total - len(self._head) - len(self._tail)
        note = f"\n[{dropped:,} bytes of output were not kept.]\n" if dropped else ""
        return b"".join([self._head, note.encode(), self._tail]).decode(errors="replace")
