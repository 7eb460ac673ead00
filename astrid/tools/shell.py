"""The `bash` tool."""

import asyncio
import codecs
import contextlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from astrid.core.effects import Access, Run, Write
from astrid.core.errors import ToolError
from astrid.core.messages import Exit
from astrid.core.text import valid
from astrid.core.tools import Action, Arguments, Output, Running
from astrid.guard.sandbox import Launch
from astrid.tools.desk import Desk
from astrid.tools.shells import BASH, Shell

_NOTE_BYTES = 2000
_FRAME_SECONDS, _FRAME_BYTES = 0.05, 16_384
_NAMES_SHOWN = 10


class Bash(Arguments, frozen=True):
    """Run a bash command and get its output. The current folder persists between calls; variables do not. There is no
    terminal, input or editor, so pass flags that avoid prompts. Prefer the other tools to read, search and edit.
    It runs in a sandbox that writes only to the workspace and $TMPDIR. Set access only when needed: git to write to
    .git, network to go online, full to leave the sandbox."""

    command: str
    timeout: Annotated[int, Meta(ge=1, description="Milliseconds, for a slow command")] | None = None
    access: Access | None = None


def bash(desk: Desk, call: Bash) -> Action:
    if not call.command.strip() or "\0" in call.command:
        raise ToolError("The command is empty or holds a NUL character.")
    asked = call.timeout or desk.limits.command_seconds * 1000
    seconds = min(asked, desk.limits.command_max_seconds * 1000) / 1000
    access = call.access or "workspace"
    cwd, place, notes = desk.cwd, desk.sandbox.on_host(desk.cwd, access), []
    if not (place and os.path.isdir(place) and os.path.realpath(place) == str(place)):
        why = "no longer exists" if place and access != "full" else "is not there with this access"
        notes = [f"[{desk.label(cwd)} {why}, so this ran in the workspace root.]"]
        cwd = place = desk.root

    async def run(running: Running) -> Output:
        desk.confirm(place)
        for earlier in list(desk.leftovers.values()):
            await asyncio.shield(_set_aside(desk, earlier, running))
        read_only = running.read_only
        launch = await desk.sandbox.wrap(BASH, Path("/"), access, read_only=read_only, reveals=running.reveals)
        capture = _Capture(max(desk.limits.spill_bytes - _NOTE_BYTES, desk.limits.result_bytes), running.show)
        shell = desk.shells.take(launch, read_only, again=access == "workspace" and not running.reveals)
        try:
            code, desk.cwd = await _execute(shell, call.command, cwd, seconds, capture)
        finally:
            aside = await asyncio.shield(_set_aside(desk, launch, running))
            if not (shell.process.gone or read_only):
                await running.outlive(_watch_leftovers(desk, shell, launch, running))
        await desk.sandbox.adopt_secrets(launch)
        text = capture.text().removesuffix("\n")
        rows = [*notes, text or "[No output.]"]
        if desk.cwd != cwd:
            rows.append(f"[The current folder is now {desk.label(desk.cwd)}]")
        if code is None:
            most = desk.limits.command_max_seconds * 1000
            rows.append(f"[Timed out after {seconds:g} s and was killed. timeout may be up to {most:.0f} ms.]")
        elif code:
            rows += [f"[Exit code {code}.]", *_obstacles(desk, launch, call.command, text)]
        rows += [
            f"[{desk.label(path)} is protected, so it was set aside in {to.parent}.]" for path, to in aside.items()
        ]
        details = Exit(code, "" if desk.cwd == cwd else valid(str(desk.cwd)))
        return Output("\n".join(rows), code != 0, details, then=_put_back(desk, aside) if aside else None)

    may_move = any(word in call.command for word in ("cd", "pushd", "popd"))
    return Action(call.command, (Run(call.command, cwd, access),), run, ordered=may_move)


async def _execute(
    shell: Shell, command: str, cwd: Path, seconds: float, capture: "_Capture"
) -> tuple[int | None, Path]:
    """The exit code, or None at the time limit, and the folder in which the command ended."""
    with contextlib.closing(capture):
        async with shell.run(command, cwd) as process:
            try:
                async with asyncio.timeout(seconds):
                    async for chunk in process.output():
                        capture.add(chunk)
            except TimeoutError:
                return None, cwd
            return process.code, shell.last_folder() or cwd


async def _set_aside(desk: Desk, launch: Launch, running: Running) -> dict[Path, Path]:
    """The user is told directly: the files may be theirs, and the call may be cancelled or long over."""
    aside = await desk.sandbox.set_aside(launch)
    for path, place in aside.items():
        running.warn(f"{desk.label(path)} is protected and appeared while a command ran, so it was moved to {place}")
    return aside


def _watch_leftovers(desk: Desk, shell: Shell, launch: Launch, running: Running) -> asyncio.Task[None]:
    async def watch() -> None:
        await shell.process.released.wait()
        await _set_aside(desk, launch, running)

    desk.leftovers[task := asyncio.create_task(watch())] = launch
    task.add_done_callback(desk.leftovers.pop)
    return task


def _obstacles(desk: Desk, launch: Launch, command: str, output: str) -> list[str]:
    notes = [desk.sandbox.explain(command, output, launch)]
    if launch.masked:
        names = [desk.label(Path(path)) for path in launch.masked[:_NAMES_SHOWN]]
        rest = f" and {len(launch.masked) - len(names)} more" * (len(launch.masked) > len(names))
        notes.append(
            f"The sandbox masked these secret files: {', '.join(names)}{rest}. "
            "If the command needs one, name the file in the command, and the user is asked."
        )
    return [f"[{note}]" for note in notes if note]


def _put_back(desk: Desk, aside: dict[Path, Path]) -> Action:
    names = ", ".join(map(desk.label, aside))

    async def run(_: Running) -> Output:
        for path, place in aside.items():
            desk.confirm(path)
            if os.path.lexists(path):
                raise ToolError(f"{desk.label(path)} exists again, so the command's version stays in {place.parent}.")
            await asyncio.to_thread(shutil.move, place, path)
        return Output(f"[Put back: {names}.]")

    return Action(f"keep {names}, which the command created", tuple(map(Write, aside)), run)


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
        self._unshown += chunk
        if len(self._unshown) > _FRAME_BYTES:  # skip whole lines, as redaction would not know half a secret
            self._unshown = b"".join(
                [*self._unshown[:_FRAME_BYTES].partition(b"\n")[:2], _from_a_line(self._unshown[-_FRAME_BYTES:])]
            )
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
        if not dropped:
            return (self._head + self._tail).decode(errors="replace")
        head, tail = self._head[: self._head.rfind(b"\n") + 1] or self._head, _from_a_line(bytes(self._tail))
        note = f"\n[{self._total - len(head) - len(tail):,} bytes of output were not kept.]\n"
        return b"".join([head, note.encode(), tail]).decode(errors="replace")


def _from_a_line(data: bytes) -> bytes:
    return data.partition(b"\n")[2] or data
