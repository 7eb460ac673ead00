"""What the screen asks of other programs: the clipboard, the user's editor and the terminal's notifications."""

import asyncio
import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
from base64 import b64encode
from collections.abc import Callable
from pathlib import Path, PurePath
from urllib.parse import unquote

from astrid.frontends.tui.textual_internals import LoopDriver, TerminalApp
from astrid.protocol.errors import UsageError
from astrid.protocol.events import MAIN, Approval, Entry, Outcome, Question, Settled, Status
from astrid.protocol.text import printable, readable
from astrid.protocol.updates import Alerts
from astrid.protocol.wording import counted, excerpt
from astrid.util.files import find_program

SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp")
DROP_CHARACTERS = 4096
_PNG = b"\x89PNG"
_IMAGE_READERS = {
    "wl-paste": ("--no-newline", "--type", "image/png"),
    "xclip": ("-selection", "clipboard", "-target", "image/png", "-out"),
    "osascript": ("-e", "the clipboard as «class PNGf»"),
}
# Each command with the environment variable that shows its display server is running.
_COPY_COMMANDS = (
    ("WAYLAND_DISPLAY", ("wl-copy",)),
    ("DISPLAY", ("xclip", "-selection", "clipboard")),
    ("DISPLAY", ("xsel", "--clipboard", "--input")),
)
_COPY_SECONDS, _PASTE_SECONDS = 2, 5
_EDITORS_WITH_LINE_FLAG = ("vi", "vim", "nvim", "nano", "emacs", "emacsclient", "micro", "kak")  # these accept `+12`
_EDITOR_HINT = "$VISUAL or $EDITOR chooses the editor."
_LONGEST = 120  # characters of a title or a notification
_LONGEST_TASK = 48


async def copy(text: str, workspace: Path, write: Callable[[str], None]) -> str:
    """Copy the text and describe the result. Terminals never confirm a copy, so only a program counts as success."""
    data, amount = text.encode(errors="replace"), counted(text.count("\n") + 1, "line")
    for command in _copy_commands():
        if await asyncio.to_thread(_pipe_to, command, data, workspace):
            return f"Copied {amount}"
    # By default tmux ignores OSC 52 from programs, but it forwards what is loaded into its buffer.
    if "TMUX" in os.environ and await asyncio.to_thread(_pipe_to, ("tmux", "load-buffer", "-w", "-"), data, workspace):
        return f"Put {amount} in tmux's buffer, and asked the terminal to copy"
    write(f"\x1b]52;c;{b64encode(data).decode()}\a")
    return f"Asked the terminal to copy {amount}"


def _copy_commands() -> list[tuple[str, ...]]:
    if os.environ.get("SSH_CONNECTION") or os.environ.get("SSH_TTY"):  # the programs would copy on the remote machine
        return []
    if sys.platform == "darwin":
        return [("pbcopy",)]
    return [command for display, command in _COPY_COMMANDS if os.environ.get(display)]


def _pipe_to(command: tuple[str, ...], data: bytes, workspace: Path) -> bool:
    if not (program := find_program(command[0], workspace)):
        return False
    quiet = subprocess.DEVNULL  # not a pipe: the X programs leave a child behind that would hold it open
    try:
        subprocess.run(
            [program, *command[1:]], input=data, stdout=quiet, stderr=quiet, timeout=_COPY_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return False
    return True


def dropped_images(text: str) -> list[str]:
    """The paths of images dragged onto the terminal, which pastes them as quoted paths or `file://` URLs."""
    text = text.strip()
    if len(text) > DROP_CHARACTERS or not text.rstrip("'\"").lower().endswith(SUFFIXES):
        return []
    candidates = [[text]]
    with contextlib.suppress(ValueError):
        candidates.append(shlex.split(text))
    for words in candidates:
        paths = [unquote(word[7:]) if word.startswith("file://") else word for word in words]
        if all(map(_is_image, paths)):
            return paths
    return []


def _is_image(path: str) -> bool:
    named = path.startswith(("/", "~/")) and path.lower().endswith(SUFFIXES) and '"' not in path
    return named and os.path.isfile(os.path.expanduser(path))


def clipboard_image(workspace: Path) -> bytes:
    name = "osascript" if sys.platform == "darwin" else "wl-paste" if os.environ.get("WAYLAND_DISPLAY") else "xclip"
    if not (program := find_program(name, workspace)):
        raise UsageError(f"Pasting an image needs {name}. Install it, or paste the image's path.")
    try:
        argv = [program, *_IMAGE_READERS[name]]
        data = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PASTE_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        raise UsageError(f"{name} did not answer. Paste the image's path.") from None
    if name == "osascript":  # it prints «data PNGf89504E47…»
        data = bytes.fromhex(data.partition(b"PNGf")[2].decode("ascii", "ignore"))
    if not data.startswith(_PNG):
        raise UsageError("The clipboard holds no image. For text, use the terminal's own paste.")
    return data


async def edit_externally(app: TerminalApp, text: str) -> str:
    """The text as the user saved it. Agents keep working while the editor is open."""
    editor = _editor()
    try:
        with tempfile.TemporaryDirectory(prefix="astrid-") as folder:
            path = Path(folder, "message.md")
            await asyncio.to_thread(path.write_text, text, "utf-8")
            if not (problem := await _run_editor(app, editor, path)):
                return readable(await asyncio.to_thread(path.read_bytes)).removesuffix("\n")
    except OSError as error:
        problem = f"failed: {error.strerror}"
    raise UsageError(f"The editor ({editor}) {problem}, so the text is unchanged. {_EDITOR_HINT}")


async def open_file(app: TerminalApp, path: Path, line: int) -> None:
    editor = _editor()
    jumps = Path(editor.partition(" ")[0]).name in _EDITORS_WITH_LINE_FLAG
    if problem := await _run_editor(app, f"{editor} +{line}" if jumps else editor, path):
        raise UsageError(f"The editor ({editor}) {problem}. {_EDITOR_HINT}")


def _editor() -> str:
    return os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"


async def _run_editor(app: TerminalApp, editor: str, path: Path) -> str | None:
    """Returns what went wrong, if anything. Raising inside `app.suspend()` would leave the screen suspended."""
    with app.batch_update(), contextlib.nullcontext() if app.is_headless else app.suspend():
        try:
            process = await asyncio.create_subprocess_exec("/bin/sh", "-c", f'exec {editor} "$1"', "sh", path)
        except OSError as error:
            return f"did not start: {error.strerror}"
        try:
            code = await process.wait()
        finally:
            if process.returncode is None:
                process.terminate()
    if code == 127:
        return "was not found"
    return f"exited with code {code}" if code else None


class TerminalNotifier:
    """Sets the terminal's title, and notifies the user when astrid needs an answer or has finished."""

    def __init__(self, terminal: LoopDriver, settings: Alerts, status: Status) -> None:
        self._terminal, self._settings, self._status = terminal, settings, status
        self._asking: set[str] = set()
        self._retitle()

    def on_entry(self, entry: Entry) -> None:
        match event := entry.event:
            case Status():
                self._status = event
            case Approval() | Question():
                if not self._asking:
                    self._notify(f"allow {event.subject}?" if isinstance(event, Approval) else event.title)
                self._asking.add(event.id)
            case Settled():
                self._asking.discard(event.id)
            case Outcome() if entry.agent == MAIN and event.stop != "cancelled":
                self._notify("finished" if event.stop == "done" else "stopped")
            case _:
                return
        self._retitle()

    def _retitle(self) -> None:
        if self._settings.title:
            state = "? needs you · " if self._asking else "● working · " if self._status.busy else ""
            task = excerpt(self._status.title, _LONGEST_TASK) or "astrid"
            self._terminal.set_title(_one_line(f"{state}{task} · {PurePath(self._status.workspace).name}"))

    def _notify(self, message: str) -> None:
        if self._terminal.focused and not self._settings.when_focused:
            return
        if self._settings.notify == "desktop":
            # The text starts with a word, as some terminals read a number after OSC 9 as a subcommand.
            notice = f"\x1b]9;{_one_line(f'astrid in {PurePath(self._status.workspace).name}: {message}')}\a"
            # tmux forwards it only with `allow-passthrough` on, so ring the bell there too.
            self._terminal.write(f"\x1bPtmux;\x1b{notice}\x1b\\\a" if os.environ.get("TMUX") else notice)
        elif self._settings.notify == "bell":
            self._terminal.write("\a")


def _one_line(text: str) -> str:
    return " ".join(printable(text[:_LONGEST]).split())
