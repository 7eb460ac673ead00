"""`ToolContext`, the state that one agent's tools share, and the helpers with which they open files."""

import asyncio
import contextlib
import hashlib
import os
import stat
import unicodedata
from collections.abc import Awaitable, Callable, Iterable, Iterator
from io import BufferedReader
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from astrid.config.settings import Limits
from astrid.guard.redaction import Redactor
from astrid.guard.sandbox.sandbox import Sandbox
from astrid.protocol.effects import Effect, Read, Write
from astrid.protocol.errors import ToolError
from astrid.protocol.messages import FileVersion
from astrid.protocol.text import Encoding, valid
from astrid.tools.jobs import Jobs
from astrid.tools.processes import Processes, ShellPool

_LONGEST_PATH = 4096
# Models type the plain forms of these characters. macOS, for one, puts a narrow space in screenshots' names.
_LOOKALIKES = str.maketrans("‘’“”\u00a0\u202f", "''\"\"  ")
SNIFF_BYTES = 8192


class EditChecker(Protocol):
    async def after(self, writes: Iterable[tuple[Path, bytes | None, bytes | None]]) -> str:
        """Lines to add to an edit's result, given each file's contents before and after. None stands for no file."""

    async def close(self) -> None: ...


class ToolContext:
    def __init__(
        self,
        root: Path,
        spill: Path,
        limits: Limits,
        may_read: Callable[[Path], bool],
        sandbox: Sandbox,
        notify: Callable[[str, str], None] = lambda source, text: None,
        *,
        redactor: Redactor | None = None,
    ) -> None:
        self.root = _real(root)
        self.spill = _real(spill)
        self.limits, self._most_result_bytes = limits, limits.result_bytes
        self.sandbox = sandbox
        self.redactor = redactor or Redactor(())  # for tools that cut a text before the gate sees it
        self.environment = sandbox.environment
        self.cwd = self.root
        self.model = ""  # the name of the model in use, which the agent sets before each step
        self.seen: dict[str, str] = {}  # by path, the stamp of the file as the model last saw it
        self.processes = Processes()
        self.shells = ShellPool(self.processes)
        self.jobs = Jobs(self.spill.parent / "jobs", limits.jobs, notify)
        # For each command whose children still run: the task that waits for them, and a check for protected files.
        self.leftovers: dict[asyncio.Task[None], Callable[[], Awaitable[object]]] = {}
        self.edit_checkers: list[EditChecker] = []
        self.viewers: dict[str, Callable[[str], str]] = {}  # by suffix, from a file's text to what `read_file` shows
        self._may_read = may_read
        self._attached: set[Path] = set()

    def fit_window(self, tokens: int | None) -> None:
        """Limit a tool result to about a sixth of the model's context window."""
        share = max(1000, tokens // 2) if tokens else self._most_result_bytes
        self.limits = replace(self.limits, result_bytes=min(share, self._most_result_bytes))

    def resolve(self, path_text: str, *, creates: bool = False) -> Path:
        """The real path that the model means, whether or not it exists. /tmp means the sandbox's private /tmp."""
        named, temp = self.as_named(path_text), self.sandbox.temp
        real = _real(named)
        if not (temp and (place := temp.place_of(named))) or real in self._attached:
            return real
        # A file that exists only in the real /tmp is the user's. The gate treats it as outside the workspace.
        is_users_file = (
            not os.path.lexists(place) and os.path.exists(real) and (not creates or valid(str(real)) in self.seen)
        )
        return real if is_users_file or temp.is_granted(real) else temp.follow(place)

    def resolve_attachment(self, path_text: str) -> Path:
        """Resolve a path that the user typed. /tmp is the real one here, and later tool calls get the same file."""
        if os.path.isfile(path := _real(self.as_named(path_text))):
            self._attached.add(path)
        return path

    def is_temporary(self, path: Path) -> bool:
        return bool((temp := self.sandbox.temp) and temp.holds(path))

    def as_named(self, path_text: str) -> Path:
        """The absolute path, without following symlinks."""
        if "\0" in path_text or len(path_text) > _LONGEST_PATH:
            raise ToolError(f"That is not a path: it holds a NUL or is over {_LONGEST_PATH} characters long.")
        if (home := self.environment.get("HOME")) and path_text.partition("/")[0] == "~":
            path_text = home + path_text[1:]
        path = self.root / os.path.expanduser(path_text)
        return path if os.path.lexists(path) else _as_on_disk(path)

    def label(self, path: Path) -> str:
        """The path as the model and the user are shown it."""
        if (temp := self.sandbox.temp) and temp.holds(path):
            return shown_name(temp.name_for_commands(path))
        return shown_name(path.relative_to(self.root) if path.is_relative_to(self.root) else path)

    def may_read(self, path: Path) -> bool:
        if (temp := self.sandbox.temp) and temp.holds(path):
            return not temp.is_limited(path, write=False)
        return path.is_relative_to(self.spill) or self._may_read(path)

    def reading(self, path: Path) -> tuple[Effect, ...]:
        """The effects of reading `path`: none for a spill or temporary file, which holds what was already allowed."""
        if (temp := self.sandbox.temp) and temp.holds(path):
            return (Read(temp.usual_name(path)),) if temp.is_limited(path, write=False) else ()
        return () if path.is_relative_to(self.spill) else (Read(path),)

    def changing(self, path: Path) -> tuple[Effect, ...]:
        if (temp := self.sandbox.temp) and temp.holds(path):
            return *self.reading(path), *([Write(temp.usual_name(path))] if temp.is_limited(path, write=True) else ())
        return Read(path), Write(path)

    def refuse_new_symlink(self, path: Path) -> None:
        """Refuse if a symlink has appeared in this resolved path, because the gate never checked its target."""
        if _real(path) != path:
            raise ToolError(f"{self.label(path)} now leads elsewhere through a link. Nothing was done; call again.")

    @contextlib.contextmanager
    def open(self, path: Path) -> Iterator[BufferedReader]:
        """Open the file that the gate allowed. An I/O error inside the block becomes a `ToolError`."""
        with explained("read", self.label(path)), self.open_regular(path) as file:
            yield file

    def open_regular(self, path: Path) -> BufferedReader:
        self.refuse_new_symlink(path)
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise ToolError(f"{self.label(path)} is a folder. Name a file; list_directory shows them.")
        if not stat.S_ISREG(mode):
            raise ToolError(f"{self.label(path)} is a pipe, socket or device, not a regular file.")
        return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK))

    def wait_seconds(self, milliseconds: int | None) -> float:
        """The seconds for which a call waits on a command, given the timeout that it asked for."""
        return min(milliseconds or self.limits.command_seconds * 1000, self.limits.command_max_seconds * 1000) / 1000

    async def close(self) -> None:
        await self.shells.close()
        for checker in self.edit_checkers:
            await checker.close()
        await self.jobs.close()
        await self.processes.close()
        await asyncio.gather(*self.leftovers, return_exceptions=True)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _as_on_disk(path: Path) -> Path:
    """Replace each missing part of the path by the entry of its folder that looks the same, if there is just one."""
    found = Path(path.anchor)
    for name in path.parts[1:]:
        alike = []
        if not os.path.lexists(found / name):
            normalized = _normalized(name)
            with contextlib.suppress(OSError):
                alike = [entry for entry in os.listdir(found) if _normalized(entry) == normalized]
        found /= alike[0] if len(alike) == 1 else _encodable(name)
    return found


def _encodable(name: str) -> str:
    """A name that the locale's encoding cannot hold is spelled in UTF-8."""
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        return os.fsdecode(valid(name).encode())
    return name


def shown_name(name: str | Path) -> str:
    """A name that is UTF-8 on disk is read as that, whatever the locale's encoding."""
    try:
        return os.fsencode(name).decode()
    except UnicodeError:
        return valid(str(name))


def _normalized(name: str) -> str:
    return name if name.isascii() else unicodedata.normalize("NFC", shown_name(name)).translate(_LOOKALIKES)


@contextlib.contextmanager
def explained(verb: str, label: str) -> Iterator[None]:
    """Turn a file error into a `ToolError` that the model can act on."""
    try:
        yield
    except FileNotFoundError as error:
        raise ToolError(f"{label} does not exist. Paths start at the workspace root; glob finds files.") from error
    except OSError as error:
        raise ToolError(f"Could not {verb} {label}: {error.strerror}.") from error
    except UnicodeError as error:
        raise ToolError(f"Could not {verb} {label}: it is not the {error.args[0]} that its mark says.") from error


def text_encoding(data: bytes, label: str) -> Encoding:
    encoding = Encoding.of(data)
    if "\0" in data[:SNIFF_BYTES].decode(encoding.name, "replace"):
        raise ToolError(f"{label} is a binary file. Use bash with a program that knows its format.")
    return encoding


def file_version(path: Path, data: bytes | None) -> FileVersion:
    """Known by a hash of its contents, so that a file which was only touched does not count as changed."""
    return FileVersion(valid(str(path)), "too large to edit" if data is None else hashlib.sha256(data).hexdigest()[:16])
