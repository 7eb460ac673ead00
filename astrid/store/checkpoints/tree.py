"""Keeps the manifest of one folder tree true, and reports what differed from it."""

import hashlib
import os
import stat
import time
from typing import NamedTuple

from msgspec import Struct, field

from astrid.config.settings import CheckpointSettings
from astrid.core.caches import CACHES
from astrid.store.checkpoints.ignore import IGNORE_FILE, Rules
from astrid.store.checkpoints.states import State, is_folder, is_held, look, pack, stamp, tick, unpack
from astrid.store.checkpoints.store import Store
from astrid.store.watch import Watcher

Differences = dict[str, tuple[State | None, State | None]]
Row = tuple[bytes, bytes | None]  # a stamp and a packed state
UNKNOWN: Row = (b"", None)
BELOW = "tree = ?1 AND folder >= ?2 AND folder < ?3"


class TooBigError(Exception):
    """The message names the cap."""


class Visit(NamedTuple):
    path: str
    row: Row
    rules: Rules
    compared: bool  # false inside a folder seen for the first time, whose entries are not new


class Walk(Struct):
    """Contents are read only after the whole walk, when it is known to be within the caps."""

    queue: list[Visit]
    touched: set[str]
    started: int = field(default_factory=time.time_ns)
    seen: int = 0
    size: int = 0
    found: list[tuple[Visit, os.stat_result | None, int]] = field(default_factory=list)  # each with its size limit
    closed: set[str] = field(default_factory=set)  # entries that are not looked into


class Tree:
    def __init__(self, root: str, store: Store, settings: CheckpointSettings, private: set[str]) -> None:
        self.root = root
        self.stale = True  # the manifest may be behind in ways that the watcher will not report
        self._id = int.from_bytes(hashlib.sha256(os.fsencode(root)).digest()[:4], signed=True)
        self._store = store
        self._settings = settings
        self._private = private
        self._watcher = Watcher(root)
        self._rules: dict[str, Rules] = {}

    def refresh(self) -> Differences:
        touched = self._watcher.changes()
        root = self._row(self.root)
        queue = None if touched is None or self.stale or root == UNKNOWN else self._visits(touched)
        if queue is None:
            queue = [Visit(self.root, root, Rules.above(self.root), root != UNKNOWN)]
        walk = Walk(queue, touched or set())
        while walk.queue:
            self._visit(walk.queue.pop(), walk)
        self._check_caps(walk)
        self.stale = False
        return self._record(walk)

    def holds(self, path: str) -> bool:
        state = unpack(self._row(path)[1])
        gaps = self._store.run(
            f"SELECT name FROM manifest WHERE {BELOW} AND substr(state, 3, 1) = x'00'", self._below(path)
        )
        return state is not None and state.held and all(os.fsdecode(name) in CACHES for (name,) in gaps)

    def close(self) -> None:
        self._watcher.close()

    def _visits(self, touched: set[str]) -> list[Visit] | None:
        """The topmost touched paths, or None if the whole tree must be walked."""
        paths = {os.path.dirname(path) if path.endswith((f"/{IGNORE_FILE}", "/.git")) else path for path in touched}
        if self.root in paths:
            return None
        visits = []
        for path in paths:
            folder = above = os.path.dirname(path)
            while len(above) > len(self.root) and above not in paths:
                above = os.path.dirname(above)
            if above in paths or folder not in self._rules or not _is_open(unpack(self._row(folder)[1])):
                continue
            row, found = self._row(path), look(path)
            if found and stat.S_ISREG(found.st_mode) and found.st_nlink > 1 and row == UNKNOWN:
                return None  # the file's other name may have no watch of its own yet
            visits.append(Visit(path, row, self._rules[folder], True))
        return visits

    def _is_unchanged(self, path: str, old_stamp: bytes, walk: Walk) -> bool:
        """Nearly every entry of a walk ends here, so it is kept short."""
        found = look(path)
        if not found or stamp(found) != old_stamp or path in walk.touched:
            return False
        self._watcher.watch_file(path, found.st_nlink)
        return True

    def _visit(self, visit: Visit, walk: Walk) -> None:
        path = visit.path
        found = look(path)
        if found and (path.endswith("/.git") or path in self._private):
            walk.closed.add(path)
            walk.found.append((visit, found, 0))
        elif found and stat.S_ISDIR(found.st_mode):
            self._enter(visit, walk)
            walk.found.append((visit, found, 0))
        else:
            if found:
                self._watcher.watch_file(path, found.st_nlink)
            self._replace(visit, found, walk)

    def _replace(self, visit: Visit, found: os.stat_result | None, walk: Walk) -> None:
        if is_folder(unpack(visit.row[1])):
            walk.found += [(Visit(*entry, visit.rules, True), None, 0) for entry in self._rows_below(visit.path)]
        limit = self._limit(visit, found.st_size) if found else 0
        walk.size += found.st_size if found and found.st_size <= limit else 0
        walk.found.append((visit, found, limit))

    def _enter(self, visit: Visit, walk: Walk) -> None:
        folder, before = visit.path, unpack(visit.row[1])
        if folder != self.root and (folder.endswith("/__pycache__") or visit.rules.ignores(folder, is_folder=True)):
            walk.closed.add(folder)
            if not _is_open(before):  # else it has only now become ignored, and is compared one last time
                return
        self._watcher.watch(folder)
        try:
            names = os.listdir(os.path.join(folder, "."))  # the dot needs the right to enter, too
        except (FileNotFoundError, NotADirectoryError):
            names = []
        except OSError:
            walk.closed.add(folder)
            return
        rules = self._rules[folder] = visit.rules.inside(folder, names)
        if IGNORE_FILE in names and folder != self.root and rules.ignores_itself(folder):
            walk.closed.add(folder)
            if not _is_open(before):
                return
        compared = visit.compared and (_is_open(before) or not is_folder(before))
        prefix = os.path.join(folder, "")
        query = "SELECT name, stamp, state FROM manifest WHERE tree = ? AND folder = ?"
        rows = {os.fsdecode(row[0]): row[1:] for row in self._store.run(query, (self._id, os.fsencode(prefix)))}
        walk.seen += len(names)
        self._check_caps(walk)
        for name in names:
            row = rows.pop(name, UNKNOWN)
            if not (row[0] and self._is_unchanged(prefix + name, row[0], walk)):
                walk.queue.append(Visit(prefix + name, row, rules, compared))
        for name, row in rows.items():
            self._replace(Visit(prefix + name, row, rules, compared), None, walk)

    def _limit(self, visit: Visit, size: int) -> int:
        """An ignored file that was held stays so as it grows, or the step that grew it could not be undone."""
        small = self._settings.ignored_file_bytes - 1
        before = unpack(visit.row[1])
        if size > small and not (before and before.held) and visit.rules.ignores(visit.path, is_folder=False):
            return small
        return self._settings.file_bytes

    def _check_caps(self, walk: Walk) -> None:
        if walk.seen > self._settings.files:
            raise TooBigError(f"more than {self._settings.files:,} files (checkpoints.files)")
        if walk.size > self._settings.store_bytes // 2:
            raise TooBigError(f"more than {self._settings.store_bytes // 2:,} bytes (half of checkpoints.store_bytes)")

    def _record(self, walk: Walk) -> Differences:
        differences: Differences = {}
        for (path, row, _, compared), found, limit in walk.found:
            if found and path in walk.closed:
                new: State | None = State(found.st_mode, held=False)
            else:
                new = found and self._store.hold(path, found, limit)
            if found and new:
                fresh = (_settled_stamp(found, walk.started), pack(new))
                if fresh != row:
                    self._store.run("REPLACE INTO manifest VALUES (?, ?, ?, ?, ?)", (*self._key(path), *fresh))
            elif row != UNKNOWN:
                self._store.run("DELETE FROM manifest WHERE (tree, folder, name) = (?, ?, ?)", self._key(path))
            old = unpack(row[1])
            if old and new and is_folder(old) and is_folder(new):
                old, new = State(old.mode), State(new.mode)  # becoming ignored is no change
            cache = os.path.basename(path) in CACHES and not (is_held(old) and is_held(new))
            hidden = not old and path in walk.closed and (path.endswith("/.git") or path in self._private)
            if compared and old != new and not (cache or hidden):
                differences[path] = old, new
        self._store.run_many(f"DELETE FROM manifest WHERE {BELOW}", map(self._below, walk.closed))
        return differences

    def _row(self, path: str) -> Row:
        query = "SELECT stamp, state FROM manifest WHERE (tree, folder, name) = (?, ?, ?)"
        return self._store.run(query, self._key(path)).fetchone() or UNKNOWN

    def _rows_below(self, path: str) -> list[tuple[str, Row]]:
        rows = self._store.run(f"SELECT folder, name, stamp, state FROM manifest WHERE {BELOW}", self._below(path))
        return [(os.fsdecode(folder + name), (old_stamp, old)) for folder, name, old_stamp, old in rows]

    def _key(self, path: str) -> tuple[int, bytes, bytes]:
        folder, slash, name = os.fsencode(path).rpartition(b"/")
        return self._id, folder + slash, name

    def _below(self, path: str) -> tuple[int, bytes, bytes]:
        folder = os.fsencode(path).rstrip(b"/")
        return self._id, folder + b"/", folder + b"0"  # "0" follows "/"


def _is_open(state: State | None) -> bool:
    return is_folder(state) and is_held(state)


def _settled_stamp(found: os.stat_result, now: int) -> bytes:
    """A file written within the clock's current tick can change again and keep its stamp, so it gets none."""
    return stamp(found) if found.st_ctime_ns + tick(found) < now and not stat.S_ISDIR(found.st_mode) else b""
