"""The fallback where writes cannot be observed: compare the tree with how it last was.

It cannot tell who wrote a file. What changed while a scanned step was open is recorded for that step as uncertain.
"""

import os
import stat
import time
from collections.abc import Callable, Collection, Container, Iterator

from astrid.guard.sandbox.paths import within
from astrid.plugins.checkpoints.change_log import SMALL_BYTES, ChangeLog, StoredStep
from astrid.plugins.checkpoints.classifier import PathClassifier
from astrid.plugins.checkpoints.observer import IN_GIT
from astrid.plugins.checkpoints.types import (
    EMPTY_STAT,
    FileState,
    entries_below,
    is_folder,
    lstat_or_none,
    pack,
    signature,
    stamp,
    unpack,
    unsaved,
)
from astrid.protocol.text import printable
from astrid.util.files import Lock

_SECOND = 1_000_000_000
_OUTPUT = "build output and dependencies are only saved where writes can be observed"
GIT_DELETED = "a deleted repository is only saved where writes can be observed"
Warn = Callable[[str], None]
Row = tuple[bytes, bytes | None]  # a signature and a packed state
UNKNOWN: Row = (b"", None)


class TreeScanner:
    def __init__(self, log: ChangeLog, classifier: PathClassifier, busy: Container[str], warn: Warn) -> None:
        """`busy` holds the paths that an observed program is writing at the moment. They are skipped."""
        self._log, self._store, self._classifier, self._busy, self._warn = log, log.store, classifier, busy, warn
        self._too_large: dict[str, str] = {}  # roots, each with the limit that it is past
        self._steps: list[StoredStep] = []  # the open ones that differences are recorded for
        self._recorded: dict[str, FileState | None] = {}  # since the last scan, so not to be recorded again
        self.has_scanned = False

    def scan(self) -> None:
        """Bring the manifest up to date, and record the differences for the open steps."""
        self._store.commit()
        with Lock(self._store.path.with_suffix(".scan")):
            self._load_steps()
            for root in self._classifier.roots:
                if root not in self._too_large:
                    self._scan_root(root)
                if root in self._too_large and any(step.own for step in self._steps):
                    self._log.note_unrecorded(f"commands' changes in {root}", self._too_large[root])
            self._store.write("UPDATE scanned SET last_change = (SELECT coalesce(max(id), 0) FROM changes)")
            self._store.commit()
        self.has_scanned = True

    def scan_files(self, paths: Collection[str]) -> None:
        """Before an edit, so that what a running job did to these files is recorded ahead of it."""
        self._load_steps()
        for path in paths:
            if self._steps and self._classifier.of(path).kind == "source" and not os.path.isdir(path):
                self._compare(path, self._row(path), lstat_or_none(path), SMALL_BYTES)

    def will_save(self, path: str, found: os.stat_result) -> bool:
        """Whether the scan before the next command will have this file's content."""
        if within(path, self._too_large) or self._classifier.of(path).kind != "source":
            return False
        old_signature, packed = self._row(path)
        is_saved = bool((state := unpack(packed)) and state.saved)
        return found.st_size <= SMALL_BYTES or (is_saved and old_signature in (b"", signature(found)))

    def _load_steps(self) -> None:
        self._steps = [step for step in self._log.open_steps() if step.kind == "scan"]
        query = "SELECT path, new FROM changes WHERE id > (SELECT last_change FROM scanned) ORDER BY id"
        rows = self._store.query(query) if self._steps else ()
        self._recorded = {os.fsdecode(path): unpack(new) for path, new in rows}

    def _scan_root(self, root: str) -> None:
        settings, prefix = self._log.settings, os.fsencode(root.rstrip("/"))
        below = "SELECT path, stamp, state FROM manifest WHERE path > ? AND path < ?"
        known = self._store.query(below, (prefix + b"/", prefix + b"0"))  # "0" follows "/"
        rows: dict[str, Row] = {os.fsdecode(path): (old_signature, state) for path, old_signature, state in known}
        changed: list[tuple[str, Row, os.stat_result]] = []
        small = large = 0
        for count, (path, found) in enumerate(self._walk(root), 1):
            small += found.st_size if found.st_size <= SMALL_BYTES else 0
            if count > settings.files or small > settings.store_bytes // 2:
                too_big = f"{settings.store_bytes // 2:,} bytes (half of checkpoints.store_bytes)"
                too_many = f"{settings.files:,} files (checkpoints.files)"
                self._skip_root(root, too_many if count > settings.files else too_big)
                return
            if (row := rows.pop(path, UNKNOWN))[0] != signature(found):
                changed.append((path, row, found))
            elif found.st_size > SMALL_BYTES and (state := unpack(row[1])) and state.saved:
                large += found.st_size
        for path, row in rows.items():
            self._compare(path, row, None, 0)
        # Smallest first, so that large assets never crowd out source files.
        for path, row, found in sorted(changed, key=lambda entry: entry[2].st_size):
            limit = SMALL_BYTES
            if found.st_size > SMALL_BYTES and large + found.st_size <= settings.store_bytes // 16:
                large += found.st_size
                limit = settings.ignored_file_bytes if self._classifier.is_ignored(path, False) else settings.file_bytes
            self._compare(path, row, found, min(limit, settings.file_bytes))
            self._store.commit_if_long()
            self._store.between_chunks()

    def _walk(self, root: str) -> Iterator[tuple[str, os.stat_result]]:
        folders = [root]
        while folders:
            self._store.between_chunks()
            try:
                names = os.listdir(folder := folders.pop())
            except OSError:
                continue
            for name in names:
                if not (found := lstat_or_none(path := f"{folder}/{name}")):
                    continue
                if name == ".git":  # its reflog shows when a commit is made or a branch is switched
                    yield path, lstat_or_none(f"{path}/logs/HEAD") or EMPTY_STAT
                elif not stat.S_ISDIR(found.st_mode):
                    yield path, found
                elif (category := self._classifier.inside(path)).kind == "source":
                    yield path, found
                    folders.append(path)
                elif category.kind == "output" and not category.is_cache:
                    yield path, self._with_latest_change(path, found)

    def _with_latest_change(self, folder: str, found: os.stat_result) -> os.stat_result:
        """Build output is not saved, but a change anywhere in it must show, so that it can be named."""
        latest = found.st_ctime_ns
        for entry in entries_below(folder):
            self._store.between_chunks()
            if "__pycache__" not in entry.path and (inner := lstat_or_none(entry.path)):
                latest = max(latest, inner.st_ctime_ns)
        return os.stat_result(found, {"st_mtime_ns": latest, "st_ctime_ns": latest})

    def _compare(self, path: str, row: Row, found: os.stat_result | None, limit: int) -> None:
        if path in self._busy:
            return
        old = self._recorded.get(path, unpack(row[1]))
        is_directory = stat.S_ISDIR(found.st_mode) if found else is_folder(old)
        unentered = path.endswith("/.git") or (is_directory and self._classifier.inside(path).kind != "source")
        if found and unentered:
            new: FileState | None = FileState(found.st_mode, False, stamp(found))
        else:
            new = self._store.save_path(path, found, limit)
        if found and new:
            values = (os.fsencode(path), _reliable_signature(found), pack(new))
            self._store.write("REPLACE INTO manifest VALUES (?, ?, ?)", values)
        else:
            self._store.write("DELETE FROM manifest WHERE path = ?", (os.fsencode(path),))
        if old == new or (found and old == unsaved(found)):
            return
        # A command is likelier to have done it than a job, which began earlier and so has a lower id.
        for step in {step.session: step for step in self._steps if within(path, step.scope)}.values():
            if unentered and not found and path.endswith("/.git"):
                self._log.note_unrecorded(path, GIT_DELETED, step)
            elif unentered:
                self._log.note_unrecorded(path, IN_GIT if path.endswith("/.git") else _OUTPUT, step)
            else:
                self._log.add_change(step.id, path, "uncertain", old, new, turn=step.turn)

    def _row(self, path: str) -> Row:
        query = "SELECT stamp, state FROM manifest WHERE path = ?"
        return self._store.query(query, (os.fsencode(path),)).fetchone() or UNKNOWN

    def _skip_root(self, root: str, limit: str) -> None:
        self._too_large[root] = f"it holds over {limit}"
        self._warn(
            f"A rewind will cover file edits in {printable(root)} but not commands: {self._too_large[root]}."
            " Start in a smaller folder, or raise that setting."
        )


def _reliable_signature(found: os.stat_result) -> bytes:
    """A file written within the clock's current tick can change again and keep its signature, so it gets none."""
    tick = _SECOND // 20 if found.st_ctime_ns % (_SECOND // 100) else 2 * _SECOND
    return signature(found) if found.st_ctime_ns + tick < time.time_ns() else b""
