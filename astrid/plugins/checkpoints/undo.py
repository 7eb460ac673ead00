"""Works out what each path becomes when some changes are undone and the rest are kept, and summarizes changes."""

import functools
import os
import stat
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import get_args

from msgspec import Struct
from msgspec.structs import replace

from astrid.plugins.checkpoints.change_log import RecordedChange, largest_kept
from astrid.plugins.checkpoints.store import CheckpointStore
from astrid.plugins.checkpoints.types import (
    HOLDS_OTHER_FILES,
    SHOWN_BYTES,
    ChangedPaths,
    ChangeSource,
    CheckpointSettings,
    FileChange,
    FileState,
    FileVersion,
    StepSummary,
    Versions,
    is_file,
    is_folder,
    is_saved,
    lstat_or_none,
    signature,
    stamp,
    unsaved,
)
from astrid.protocol.text import readable
from astrid.util.files import CACHES, find_program


class GitMissingError(FileNotFoundError):
    """The merge needs git, which is not installed."""


def merge_contents(
    base: bytes, ours: bytes, theirs: bytes, workspace: Path, scratch: Path | None = None
) -> bytes | None:
    """Both sides' changes to `base`, or None if they conflict. Temporary copies go in the folder `scratch`.

    The recorder's process calls this, so it runs git without loading GitPython.
    """
    if theirs in (base, ours):
        return ours
    if ours == base:
        return theirs
    if not (program := find_program("git", workspace)):
        raise GitMissingError("git is not installed.")
    import subprocess  # here, because the recorder starts before the first command and seldom merges
    import tempfile

    sides = {"ours": ours, "base": base, "theirs": theirs}
    no_settings = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_DIR": os.devnull}  # and no repository
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        for name, data in sides.items():
            Path(folder, name).write_bytes(data)
        command = [program, "merge-file", "-p", *sides]
        done = subprocess.run(command, cwd=folder, env=no_settings, stdin=subprocess.DEVNULL, capture_output=True)
    return None if done.returncode else done.stdout


NOT_SAVED = "its old content was too large to save, or could not be read"
TOO_LARGE = "it is too large to keep a copy of (checkpoints.file_bytes)"
HIDDEN = ""  # the name of all changes in caches


class UndoConflictError(Exception):
    """The message says why the path is left alone."""


class ChangeSummary:
    """Changes as people see them: net, by name, with build output summed up and tools' caches left out."""

    def __init__(self, store: CheckpointStore, workspace: Path, changes: list[RecordedChange]) -> None:
        self.store, self._workspace, self._changes = store, workspace, changes
        self._prefix = os.path.join(os.path.realpath(workspace), "")
        self.output_folders = {change.output_folder for change in changes}
        self._names: dict[str, str] = {}
        self.by_path: dict[str, list[RecordedChange]] = {}
        for change in sorted(changes, key=lambda change: change.path):
            self.by_path.setdefault(change.path, []).append(change)

    def undo(self, path: str, state: FileState | None) -> FileState | None:
        """`state` with the path's changes taken out of it. Raises `UndoConflictError`."""
        runs: list[tuple[FileState | None, FileState | None]] = []
        for change in self.by_path[path]:  # join consecutive changes, unless someone else wrote between them
            old = runs.pop()[0] if runs and runs[-1][1] == change.old else change.old
            runs.append((old, change.new))
        for old, new in reversed(runs):
            if old in (new, state):
                continue
            if not is_saved(old):
                raise UndoConflictError(NOT_SAVED)
            state = old if state == new else self._merge(state, new, old)
        return state

    def name(self, path: str) -> str:
        """What a path is listed under. A file that a file tool edited is always listed by itself."""
        if path not in self._names:
            self._names[path] = self._find_name(path)
        return self._names[path]

    def _find_name(self, path: str) -> str:
        changes = self.by_path.get(path, [])
        folder = next((change.output_folder for change in changes), "") or self._folder_around(path)
        if any(change.source == "edit" for change in changes):
            folder = ""
        if os.path.basename(folder or path) in CACHES:
            return HIDDEN
        return f"{folder.removeprefix(self._prefix)}/" if folder else path.removeprefix(self._prefix)

    def grouped(self, paths: Iterable[str]) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for path in paths:
            groups.setdefault(self.name(path), []).append(path)
        groups.pop(HIDDEN, None)
        return groups

    def steps(self) -> list[StepSummary]:
        """Each step, with those of its files that are still changed."""
        names = {path: name for name, paths in self._net_paths().items() for path in paths}
        steps: dict[tuple[int, int, str, str], dict[str, None]] = defaultdict(dict)
        for change in self._changes:
            if change.path in names:
                steps[change.turn, change.step, change.call_id, change.label][names[change.path]] = None
        return [StepSummary(turn, call, label, tuple(paths)) for (turn, _, call, label), paths in sorted(steps.items())]

    def files(self) -> ChangedPaths:
        """Reads no contents."""
        certain: list[str] = []
        uncertain: list[str] = []
        lost: list[str] = []
        for name, paths in self._net_paths().items():
            if any(is_file(old := self.by_path[path][0].old) and not is_saved(old) for path in paths):
                lost.append(name)
            changes = [change for path in paths for change in self.by_path[path]]
            if any(state and not is_folder(state) for change in changes for state in (change.old, change.new)):
                (uncertain if all(change.source == "uncertain" for change in changes) else certain).append(name)
        return ChangedPaths(tuple(certain), tuple(uncertain), unsaved=tuple(lost))

    def changes(self) -> list[FileChange]:
        net = (self._net(name, paths) for name, paths in self._net_paths().items())
        return [change for change in net if change]

    def versions(self, names: list[str]) -> list[Versions]:
        """The exact contents behind some of `changes`."""

        def version(state: FileState | None) -> FileVersion | None:
            small = state and is_file(state) and state.saved and (self.store.size_of(state.digest) or 0) <= SHOWN_BYTES
            return state and FileVersion(state.mode, self.store.get(state.digest) if small else None)

        def both(name: str) -> Versions:
            if name.endswith("/"):
                return FileVersion(stat.S_IFDIR, None), FileVersion(stat.S_IFDIR, None)
            if (path := os.path.join(self._prefix, name)) not in self.by_path:
                return None, None
            return version(self._net_old(path)), version(self.by_path[path][-1].new)

        return [both(name) for name in names]

    def describe(self, old: FileState | None, new: FileState | None) -> tuple[str | None, str | None, list[str]]:
        """The two texts, and notes on what a diff of them would not show."""
        (before, old_note), (after, new_note) = self._text(old), self._text(new)
        notes = [note for note in dict.fromkeys((old_note, new_note)) if note]
        if old and new and old.mode != new.mode and stat.S_IFMT(old.mode) == stat.S_IFMT(new.mode):
            notes.append(f"mode {stat.S_IMODE(old.mode):o} to {stat.S_IMODE(new.mode):o}")
        if old and new and old.digest != new.digest and before is not None and before == after:
            notes.append("line ends or encoding")
        return before, after, notes

    def _merge(self, current: FileState | None, base: FileState | None, old: FileState | None) -> FileState:
        if not current:
            raise UndoConflictError("someone else has moved or deleted it")
        if not (base and old and all(is_file(state) and state.saved for state in (current, base, old))):
            raise UndoConflictError("someone else has changed it since")
        mode = old.mode if current.mode == base.mode else current.mode
        if current.digest == base.digest:  # comparing digests avoids reading large files
            return FileState(mode, digest=old.digest)
        if old.digest in (base.digest, current.digest):
            return FileState(mode, digest=current.digest)
        if any(self.store.large.size_of(state.digest) for state in (current, base, old)):
            raise UndoConflictError("someone else has changed it since")
        texts = (self.store.get(base.digest), self.store.get(current.digest), self.store.get(old.digest))
        try:
            merged = merge_contents(*texts, self._workspace, self.store.path.parent)
        except GitMissingError:
            raise UndoConflictError("someone else has changed it since, and merging needs git") from None
        if merged is None:
            raise UndoConflictError("later changes overlap the ones to undo")
        return FileState(mode, digest=self.store.put(merged))

    def _folder_around(self, path: str) -> str:
        """The folder of build output that contains this path, or an empty string."""
        while path and path not in self.output_folders:
            path = path.rpartition("/")[0]
        return path

    def _net_paths(self) -> dict[str, list[str]]:
        return self.grouped(path for path, changes in self.by_path.items() if changes[0].old != changes[-1].new)

    def _net(self, name: str, paths: list[str]) -> FileChange | None:
        changes = self.by_path[paths[0]]
        old, new = changes[0].old, changes[-1].new
        if name.endswith("/"):
            ends = [(self.by_path[path][0].old, self.by_path[path][-1].new) for path in paths]
            old, new = (next(filter(None, states), None) for states in zip(*ends, strict=True))
            before, after, notes = None, None, [count_files(name, ends)]
        else:
            if (old := self._net_old(paths[0])) == new:
                return None
            before, after, notes = self.describe(old, new)
        if source_of(changes) == "uncertain":
            notes.append("perhaps not the agent's")
        if old and new:
            return FileChange(name, "modified", before, after, "; ".join(notes))
        return FileChange(name, "created" if new else "deleted", before, after, "; ".join(notes))

    def _net_old(self, path: str) -> FileState | None:
        changes = self.by_path[path]
        try:
            return self.undo(path, changes[-1].new)  # so that what the user did between steps is left out
        except UndoConflictError:
            return changes[0].old

    def _text(self, state: FileState | None) -> tuple[str | None, str]:
        """A file's text, or why there is none to show."""
        if state is None:
            return "", ""
        if is_folder(state):
            return None, "folder"
        if not is_saved(state):
            return None, "too large to show" if is_file(state) else "not a regular file"
        if (self.store.size_of(state.digest) or 0) > SHOWN_BYTES:
            return None, "too large to show"
        text = readable(self.store.get(state.digest))
        if stat.S_ISLNK(state.mode):
            return None, f"link to {text}"
        return (None, "binary") if "\0" in text else (text, "")


def source_of(changes: Iterable[RecordedChange]) -> ChangeSource:
    """The least certain of their sources."""
    sources = {change.source for change in changes}
    return max(sources, key=get_args(ChangeSource).index, default="command")


def count_files(name: str, ends: Iterable[tuple[FileState | None, FileState | None]]) -> str:
    count = sum(not is_folder(old or new) for old, new in ends)
    kind = "git's own data" if f"/{name}".endswith("/.git/") else "build output or dependencies"
    return f"{count:,} file{'' if count == 1 else 's'} of {kind}" if count else "only folders"


class PathRestore(Struct, frozen=True):
    """What a rewind would do to one path. `found` is its `lstat` at the time of the preview."""

    path: str
    changes: list[RecordedChange]
    current: FileState | None
    target: FileState | None
    found: os.stat_result | None
    conflict: str = ""

    @property
    def is_needed(self) -> bool:
        return bool(self.conflict) or self.current != self.target

    def is_current(self) -> bool:
        found = lstat_or_none(self.path)
        if found and self.found and is_folder(self.current):  # a folder's times change with its entries
            return (found.st_ino, found.st_mode) == (self.found.st_ino, self.found.st_mode)
        if found and self.found and self.found.st_nlink > 1:  # so does a file's when another of its names is replaced
            return unsaved(found) == unsaved(self.found)
        return signature(found) == signature(self.found)


def plan_restores(
    summary: ChangeSummary, being_written: Collection[str], settings: CheckpointSettings
) -> dict[str, PathRestore]:
    """Sorted by path. A restore whose target is its current state has nothing to write."""
    is_real = functools.cache(lambda folder: os.path.realpath(folder) == folder)
    device = summary.store.path.parent.stat().st_dev

    def can_keep(found: os.stat_result) -> bool:
        return found.st_size <= max(settings.file_bytes, largest_kept(settings) if found.st_dev == device else 0)

    restores = {}
    for path, changes in summary.by_path.items():
        found = lstat_or_none(path) if is_real(os.path.dirname(path)) else None  # behind a symlink is another path
        current = changes[-1].new
        if not (path in being_written or (found and current == unsaved(found))):
            current = summary.store.save_path(path, found, settings.file_bytes, not changes[-1].output_folder)
        try:
            target = summary.undo(path, current)
            conflict = TOO_LARGE if target != current and found and not can_keep(found) else ""
        except UndoConflictError as error:
            target, conflict = changes[0].old, str(error)
        restores[path] = PathRestore(path, changes, current, target, found, conflict)
        summary.store.commit_if_long()
    for path in _case_only_renames(restores.values()):
        restores[path] = replace(restores[path], conflict="only the case of its name changed")
    lost = {it.target.digest for it in restores.values() if it.conflict and it.target and not it.target.saved}
    for path, restore in reversed(restores.items()):  # a folder's entries are decided before the folder
        if restore.is_needed and not restore.conflict:
            only_copy = restore.found and not is_folder(restore.current) and stamp(restore.found) in lost
            conflict = "it is the only copy of a file that was moved here" if only_copy else ""
            if conflict := conflict or _obstacle(restore, restores, is_real):
                restores[path] = replace(restore, conflict=conflict)
    return restores


def _case_only_renames(restores: Iterable[PathRestore]) -> list[str]:
    """Where a disk ignores case, deleting a file's new name would delete it under its old name too."""
    spellings: dict[tuple[str, int], list[str]] = {}
    for restore in restores:
        if restore.found:
            spellings.setdefault((restore.path.casefold(), restore.found.st_ino), []).append(restore.path)
    return [path for group in spellings.values() if len(group) > 1 for path in group]


def _obstacle(restore: PathRestore, restores: dict[str, PathRestore], is_real: Callable[[str], bool]) -> str:
    def planned_for(path: str) -> PathRestore | None:
        return restores[path] if path in restores and not restores[path].conflict else None

    if is_folder(restore.current) and not is_folder(restore.target):
        try:
            entries = [planned_for(os.path.join(restore.path, name)) for name in os.listdir(restore.path)]
        except OSError:
            return "it cannot be read"
        if not all(entry and entry.target is None for entry in entries):
            return "it is now a folder with files that stay" if restore.target else HOLDS_OTHER_FILES
    folder = restore.path
    while not restore.found and folder != (folder := os.path.dirname(folder)):
        if (planned := planned_for(folder)) and is_folder(planned.target):
            continue
        if is_real(os.path.dirname(folder)) and os.path.lexists(folder):
            return "" if os.path.isdir(folder) and not os.path.islink(folder) else "a link or a file is in its way"
    return ""
