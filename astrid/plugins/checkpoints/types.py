"""The data that passes between astrid and the recorder, and the state of a file as the recorder stores it.

In a result, a path is relative to the workspace, or absolute if outside it. One that ends in a slash stands for all
the changes in a folder of build output or dependencies. A text is "" where there is no file, and None for what cannot
be shown: a folder, a link, or a binary, huge or secret file. Then `note` says which.
"""

import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct, field

from astrid.config.settings import Count, PluginSetting, Section

# From the most certain to the least.
# "compared" is a change that the store's first format put down to a command, only because it happened meanwhile.
ChangeSource = Literal["edit", "command", "compared", "uncertain"]
UndoAction = Literal["restore", "delete", "merge", "conflict"]
StepKind = Literal["edit", "restore", "command", "scan"]
StepOutcome = Literal["done", "failed", "cancelled", "killed"]
SHOWN_BYTES = 1_000_000
HOLDS_OTHER_FILES = "it holds files that stay"
EMPTY_STAT = os.stat_result((0,) * 10, {"st_mtime_ns": 0, "st_ctime_ns": 0})


class CheckpointSettings(Section, frozen=True):
    store_bytes: Count = 2 * 1024**3  # The size of a workspace's store, past which the oldest changes go.
    keep_days: Count = 30  # How long a change can be rewound.
    file_bytes: Count = 512 * 1024**2  # The largest file that is copied. A larger one is kept as a link.
    # These two only limit the scan that is made where writes cannot be observed.
    files: Count = 200_000  # The most files that a scan of the workspace covers.
    ignored_file_bytes: Count = 16 * 1024**2  # The largest ignored file that a scan saves.


CHECKPOINTS = PluginSetting("checkpoints", CheckpointSettings)


class RecorderSetup(Struct, frozen=True):
    store: Path
    home: Path
    roots: tuple[Path, ...]  # the workspace, then the added folders
    session: str
    settings: CheckpointSettings


class OpenStep(Struct, eq=False):
    """A call, a hook or an MCP server, for as long as it can change files."""

    call_id: str
    label: str
    kind: StepKind = "command"
    scope: list[str] = field(default_factory=list)
    id: int = 0  # its row in the store
    first_turn: int = 0
    ended: bool = False  # its call is over, though a program that it started may live on
    sandboxed: bool = False
    outside: dict[str, bytes] | None = None  # changed paths outside the workspace, with their old signatures


class StepSummary(Struct, frozen=True):
    turn: int
    call_id: str
    label: str
    paths: tuple[str, ...]


class FileChange(Struct, frozen=True):
    path: str
    kind: Literal["created", "modified", "deleted"]
    before: str | None
    after: str | None
    note: str = ""


class FileVersion(NamedTuple):
    mode: int  # with the file's type
    data: bytes | None  # None unless it is a regular file that is small enough to show


Versions = tuple[FileVersion | None, FileVersion | None]  # old and new, with None where there is no file


class ChangedPaths(Struct, frozen=True):
    certain: tuple[str, ...] = ()
    uncertain: tuple[str, ...] = ()
    outside: tuple[str, ...] = ()  # changed outside the workspace, beyond the reach of a rewind
    unsaved: tuple[str, ...] = ()  # changed in the workspace, with no checkpoint of the old content


class WriteCursor(Struct, frozen=True):
    """How far a reader of the written paths has come."""

    last_change: int = 0
    unsettled: dict[str, str] = {}  # the paths whose rows may still be changed or dropped
    running: bool = False  # some step is still open


class FileUndo(Struct, frozen=True):
    """`before` is the file as it is now, and `after` as the rewind would leave it.

    For a conflict, `after` is the file from before the agent changed it, which is only written on request.
    """

    path: str
    action: UndoAction
    source: ChangeSource
    chosen: bool
    before: str | None
    after: str | None
    note: str = ""


class RunningJob(Struct, frozen=True):
    """A program of the agent's that still runs, and that has changed a plan's files or began in a rewound turn."""

    step: int
    label: str
    paths: tuple[str, ...]


class RewindPlan(Struct, frozen=True):
    items: list[FileUndo] = []
    id: int = 0  # the recorder keeps the details under this number
    unrecorded: dict[str, str] = {}  # what the agent changed that no checkpoint holds, and why
    gone: tuple[str, ...] = ()  # files that the agent created, and someone else has since moved or deleted
    jobs: tuple[RunningJob, ...] = ()


class RestoreResult(Struct, frozen=True):
    id: int
    done: tuple[str, ...]
    left: dict[str, str]  # each chosen path that was skipped, and why


class FileState(NamedTuple):
    """What is at a path. Where a state is None, the path does not exist."""

    mode: int  # with the file's type
    saved: bool = True  # whether the store can bring it back
    digest: bytes = b""  # of a file's bytes or a link's target; for a file that is not saved, its stamp


def pack(state: FileState | None) -> bytes | None:
    return state and state.mode.to_bytes(2) + bytes([state.saved]) + state.digest


def unpack(data: bytes | None) -> FileState | None:
    return FileState(int.from_bytes(data[:2]), bool(data[2]), data[3:]) if data else None


def is_folder(state: FileState | None) -> bool:
    return state is not None and stat.S_ISDIR(state.mode)


def is_file(state: FileState | None) -> bool:
    return state is not None and stat.S_ISREG(state.mode)


def is_saved(state: FileState | None) -> bool:
    return state is None or state.saved


def stamp(found: os.stat_result) -> bytes:
    """Identifies one version of a file without reading it. It survives a rename."""
    return b"%d %d %d" % (found.st_ino, found.st_size, found.st_mtime_ns)


def signature(found: os.stat_result | None) -> bytes:
    """Stricter than `stamp`: it also differs after a change of mode, or a write that puts the old time back."""
    return b"%b %d" % (stamp(found), found.st_ctime_ns) if found else b""


def unsaved(found: os.stat_result) -> FileState:
    """The state of something whose content is not in the store."""
    return FileState(found.st_mode, False, stamp(found) if stat.S_ISREG(found.st_mode) else b"")


def lstat_or_none(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:
        return EMPTY_STAT  # it may exist, but is unreadable


def resolve_parent(path: str | os.PathLike[str]) -> str:
    """Resolve the symlinks in a path's folder, but not in its last part."""
    folder, name = os.path.split(path)
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def entries_below(folder: str) -> Iterator[os.DirEntry[str]]:
    """Everything in a folder, at any depth. It lists a `.git` folder but does not enter it, and follows no link."""
    folders = [folder]
    while folders:
        try:
            entries = list(os.scandir(folders.pop()))
        except OSError:
            continue
        yield from entries
        folders += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False) and entry.name != ".git"]
