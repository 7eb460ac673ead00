"""At each start, checks that what is stored under a folder's path belongs to the folder that is there now.

If the project has moved, its stored state follows it. The functions here block.
"""

import contextlib
import ctypes
import hashlib
import os
import re
import struct
import sys
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from astrid.config.home import astrid_home, workspace_folder
from astrid.guard.repository import git
from astrid.protocol.errors import AstridError, SessionBusyError, UsageError
from astrid.protocol.events import MAIN, Entry
from astrid.protocol.messages import Notice, Prefix
from astrid.protocol.text import valid
from astrid.runtime.plugin import Plugin, Warn
from astrid.storage.sessions import adopt_command
from astrid.util.console import complain
from astrid.util.console import workspace as current_folder
from astrid.util.files import Lock, write_atomically
from astrid.util.patterns import lazy_pattern

RECORD = "project.json"
_AT_FDCWD, _STATX_BTIME, _STATX_BYTES, _BTIME_OFFSET = -100, 0x800, 256, 80
_ORIGIN = lazy_pattern(rb'^\[remote "origin"\][^[]*?^\s*url\s*=\s*(?:\w+://)?(?:[^@/\s]*@)?(.+?)(?:\.git)?/?\s*$', re.M)


class Inode(Struct, frozen=True):
    """A disk reuses an inode's number, but not with the same birth time. A device's number changes at a reboot."""

    number: int
    born: int  # in nanoseconds; 0 where the disk does not say

    @classmethod
    def of(cls, path: Path) -> "Inode":
        found = os.stat(path)
        return cls(found.st_ino, int(getattr(found, "st_birthtime", 0) * 1e9) or _linux_birth_time(path))


class FolderIdentity(Struct, frozen=True):
    """Tells a folder from another that has had the same path."""

    folder: Inode
    git: Inode | None  # of the folder's own .git
    origin: str  # a digest of the address that its repository was cloned from, or empty

    @classmethod
    def of(cls, workspace: Path) -> "FolderIdentity":
        git = workspace / ".git"
        return cls(Inode.of(workspace), Inode.of(git) if os.path.exists(git) else None, _origin(workspace))

    def is_folder_of(self, earlier: "FolderIdentity") -> bool:
        """The same inode is another folder if it was emptied and another repository was cloned into it."""
        other_origin = self.origin not in ("", earlier.origin)
        return self.folder == earlier.folder and not (other_origin and earlier.git not in (None, self.git))


def _fix_birth_time(workspace: Path) -> None:
    """An overlay file system gives a folder a new birth time at its first change, so make that change now."""
    for path in (workspace, workspace / ".git"):
        with contextlib.suppress(OSError):
            os.chown(path, -1, -1)


def _linux_birth_time(path: Path) -> int:
    """Python has no call for it. See statx(2)."""
    statx = getattr(ctypes.CDLL(None), "statx", None) if sys.platform == "linux" else None
    result = ctypes.create_string_buffer(_STATX_BYTES)
    if not statx or statx(_AT_FDCWD, bytes(path), 0, _STATX_BTIME, result):
        return 0
    (filled,), (seconds, nanoseconds) = struct.unpack_from("I", result), struct.unpack_from("qI", result, _BTIME_OFFSET)
    return int(seconds * 1_000_000_000 + nanoseconds) if filled & _STATX_BTIME else 0


def _origin(workspace: Path) -> str:
    """Read without git, which would slow every launch."""
    for folder in (workspace, *workspace.parents):
        if os.path.isfile(config := folder / ".git/config") and os.access(config, os.R_OK):
            found = _ORIGIN.search(config.read_bytes())
            return hashlib.sha256(found[1].replace(b":", b"/")).hexdigest()[:16] if found else ""
    return ""


class ProjectRecord(Struct, frozen=True):
    path: bytes
    identity: FolderIdentity
    news: tuple[str, ...] = ()  # messages that the user has not seen yet

    @property
    def workspace(self) -> Path:
        return Path(os.fsdecode(self.path))


def follow(home: Path, workspace: Path) -> None:
    """Call this before reading anything that is stored about a workspace."""
    record = _read(_record_path(home, workspace))
    if record and record.identity == FolderIdentity.of(workspace):
        return
    try:
        with Lock(home / "projects.lock"):
            _reconcile(home, workspace)
    except OSError as error:
        if record:  # without one nothing is inherited wrongly, and the next write reports the fault
            raise AstridError(
                f"Cannot record in {home} that {workspace} has changed: {error.strerror}. "
                "Free some disk space, check its permissions or set ASTRID_HOME to another folder."
            ) from error


def take_news(home: Path, workspace: Path) -> tuple[str, ...]:
    """Returns what `follow` has done or suggests, and clears it so that it is shown once."""
    if not (record := _read(_record_path(home, workspace))) or not record.news:
        return ()
    with contextlib.suppress(OSError):
        _write(home, replace(record, news=()))
    return record.news


def adopt(home: Path, old: Path, workspace: Path) -> list[str]:
    """The user says that the project which was at `old` is here now. Returns what to tell them."""
    with Lock(home / "projects.lock"):
        return _take_over(home, old, workspace)


def _reconcile(home: Path, workspace: Path) -> None:
    """Decides whether this folder is new, has moved here, or has replaced another, and moves the stored state."""
    _fix_birth_time(workspace)
    record, now = _read(_record_path(home, workspace)), FolderIdentity.of(workspace)
    news = list(record.news if record else ())
    if not (record and now.is_folder_of(record.identity)):
        others = filter(None, map(_read, home.glob(f"workspaces/*/{RECORD}")))
        gone = [other for other in others if other.workspace != workspace and _may_match(other, workspace, now)]
        gone = [other for other in gone if not _is_in_place(other)]
        moved = next((other for other in gone if now.folder.born and now.is_folder_of(other.identity)), None)
        if record and (moved or not _is_new_clone(workspace, now, record.identity)):
            news = [_archive(home, record)]
        elif record:  # any folder can claim the same origin, so that must not earn trust
            for name in ("trusted.json", "grants.json"):
                (workspace_folder(home, workspace) / name).unlink(missing_ok=True)
            news = ["This is a new clone. It keeps the old one's sessions and memory, but not its trust and grants."]
        if moved:
            try:
                news = _take_over(home, moved.workspace, workspace)
            except SessionBusyError as error:
                raise UsageError(f"This project has moved from {moved.workspace}. {error}") from None
        elif gone and not record:
            command = adopt_command(gone[0].workspace)
            news += [f"If this is the project that was in {gone[0].workspace}, {command} brings its sessions here."]
        if valid(str(workspace)) != str(workspace):
            from astrid.plugins.relocation.move import migrate_non_utf8_path

            migrate_non_utf8_path(home, workspace)
    _write(home, ProjectRecord(bytes(workspace), now, tuple(map(valid, news))))


def _may_match(other: ProjectRecord, workspace: Path, now: FolderIdentity) -> bool:
    same_origin = bool(now.origin) and now.origin == other.identity.origin
    return other.identity.folder == now.folder or other.workspace.name == workspace.name or same_origin


def _is_in_place(record: ProjectRecord) -> bool:
    """A bind mount shows one folder at two paths. A link that was left at the old path does not count."""
    with contextlib.suppress(OSError):
        return record.workspace.resolve() == record.workspace and Inode.of(record.workspace) == record.identity.folder
    return False


def _is_new_clone(workspace: Path, now: FolderIdentity, earlier: FolderIdentity) -> bool:
    return bool(now.origin and now.origin == earlier.origin and git(workspace, "ls-tree", "--name-only", "HEAD"))


def _archive(home: Path, record: ProjectRecord) -> str:
    """Stores a project whose path another folder has taken under a made-up path, until it turns up again."""
    from astrid.plugins.relocation.move import move

    mark = hashlib.sha256(msgspec.json.encode(record.identity)).hexdigest()[:6]
    archived = Path(f"{record.workspace}.replaced-{mark}")
    _write(home, ProjectRecord(bytes(archived), record.identity))
    try:
        move(home, record.workspace, archived, RECORD)
    except SessionBusyError as error:
        raise UsageError(f"Another folder has taken the place of {record.workspace}. {error}") from None
    return (
        f"This is not the folder that astrid knew as {record.workspace}, so it starts without that one's sessions, "
        f"memory, trust and grants. If it is the same project, {adopt_command(archived)} brings them back."
    )


def _take_over(home: Path, old: Path, workspace: Path) -> list[str]:
    from astrid.plugins.relocation.move import move

    problems = move(home, old, workspace, RECORD)
    return [
        f"The sessions, checkpoints, memory, trust, grants and schedules of {old} are now this folder's.",
        *problems,
    ]


def _record_path(home: Path, workspace: Path) -> Path:
    return workspace_folder(home, workspace) / RECORD


def _read(file: Path) -> ProjectRecord | None:
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
        return msgspec.json.decode(file.read_bytes(), type=ProjectRecord)
    return None


def _write(home: Path, record: ProjectRecord) -> None:
    write_atomically(_record_path(home, record.workspace), msgspec.json.encode(record), 0o600)


def known_workspace() -> Path:
    """The current folder, for a subcommand that reads what is stored about it and opens no session."""
    home, folder = astrid_home(), current_folder()
    follow(home, folder)
    for text in take_news(home, folder):
        complain(text)
    return folder


_SOURCE = "moved workspace"
_ROOT = lazy_pattern(r"^Root: (/.*)$", re.MULTILINE)


def _roots(timeline: list[Entry]) -> dict[str, Entry]:
    """Each root that the main agent was told of, with the last entry that did so, and in the order of those."""
    roots: dict[str, Entry] = {}
    for entry in timeline:
        match entry.event if entry.agent == MAIN else None:
            case Prefix(system=text):
                found = _ROOT.search(text)
            case Notice(source, text) if source == _SOURCE:
                found = _ROOT.search(text)
            case _:
                found = None
        if found:
            roots.pop(found[1], None)
            roots[found[1]] = entry
    return roots


class RelocationPlugin(Plugin):
    @classmethod
    def before_open(cls, home: Path, folder: Path, warn: Warn | None) -> None:
        follow(home, folder)
        if warn:
            for text in take_news(home, folder):
                warn(text)

    @staticmethod
    def still_needs(past: list[Entry], timeline: list[Entry]) -> list[Entry]:
        return list(_roots(timeline).values())

    async def restore(self, past: list[Entry], timeline: list[Entry]) -> None:
        """Old events name the old folder. Tell the model the new one, and move the shell's current folder there."""
        agent, roots = self.session.agents[MAIN], list(_roots(timeline))
        context = agent.tool_context
        here = valid(str(context.root))
        if not context.cwd.is_relative_to(context.root) and not context.cwd.is_relative_to(here):
            for root in reversed(roots):
                if context.cwd.is_relative_to(root):
                    context.cwd = context.root / context.cwd.relative_to(Path(root))
                    break
        if "\ufffd" in str(context.cwd):  # events store each byte that is not UTF-8 as this character
            context.cwd = context.as_named(str(context.cwd))
        if roots and roots[-1] != here.partition("\n")[0]:
            text = f"The project has moved from {roots[-1]}. Use the new path from now on.\nRoot: {here}"
            agent.post(Notice(_SOURCE, text, authority=True, verbatim=True), wake=False)
