"""One rewind: its preview, and writing the part that the user chose.

It never writes through a symlink, nor over a file that has changed since the preview.
"""

import os
import stat
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from astrid.plugins.checkpoints.change_log import ChangeLog
from astrid.plugins.checkpoints.recorder import ChangeRecorder
from astrid.plugins.checkpoints.store import CHUNK_BYTES, CheckpointStore
from astrid.plugins.checkpoints.types import (
    HOLDS_OTHER_FILES,
    FileUndo,
    OpenStep,
    RestoreResult,
    UndoAction,
    is_file,
    is_folder,
    is_saved,
    lstat_or_none,
    stamp,
    unsaved,
)
from astrid.plugins.checkpoints.undo import HIDDEN, ChangeSummary, PathRestore, count_files, plan_restores, source_of
from astrid.util.files import FileWriter, open_folder

CHANGED_SINCE = "it changed after the preview"
STILL_OPEN = "a running program has it open"
NO_ROOM = "there is no room to keep a copy of it (checkpoints.store_bytes)"
_WRITING_THREADS, _FILES_IN_MEMORY = 8, 256


class PendingRewind:
    def __init__(self, log: ChangeLog, recorder: ChangeRecorder, select: Callable[[], ChangeSummary]) -> None:
        """`select` gives the changes to take back, as they are when it is called."""
        self._log, self._recorder, self._select = log, recorder, select
        self._plan(select())

    def _plan(self, summary: ChangeSummary) -> None:
        self._summary = summary
        self._restores = plan_restores(summary, self._recorder.open, self._log.settings)
        self._needed = [path for path, restore in self._restores.items() if restore.is_needed]

    def items(self) -> list[FileUndo]:
        groups = self._summary.grouped(self._needed).items()
        return [self._folder(name, own) if name.endswith("/") else self._file(name, own[0]) for name, own in groups]

    def gone(self) -> tuple[str, ...]:
        created = (it for it in self._restores.values() if is_file(it.changes[-1].new) and not it.changes[0].old)
        names = (self._summary.name(restore.path) for restore in created if not restore.current)
        return tuple(name for name in names if name and not name.endswith("/"))

    def names_changed_by(self, step: OpenStep) -> tuple[str, ...]:
        def is_from_step(path: str) -> bool:
            recorded = any(change.step == step.id for change in self._restores[path].changes)
            return recorded or (path in self._recorder.open and step in self._recorder.open[path].steps)

        return tuple(self._summary.grouped(filter(is_from_step, self._needed)))

    def apply(self, chosen: Collection[str], overwrite: Collection[str]) -> RestoreResult:
        """The conflicts in `overwrite` get their old content back, whatever has happened to them since."""
        shown = set(map(self._summary.name, self._needed))
        self._refresh()
        wanted, unchanged, skipped = [], [], {}
        for path, restore in self._restores.items():
            name = self._summary.name(path)
            if not restore.is_needed:
                unchanged.append(restore)
            elif name not in chosen and name not in overwrite and name != HIDDEN:
                if name not in shown:
                    skipped[path] = "a job changed it after the preview"
            elif path in self._recorder.open:
                skipped[path] = STILL_OPEN
            elif restore.conflict and not (name in overwrite and is_saved(restore.target)):
                skipped[path] = restore.conflict
            else:
                wanted.append(restore)
        step, failed = self._write(wanted, unchanged)
        done = self._summary.grouped(restore.path for restore in wanted if restore.path not in failed)
        return RestoreResult(step, tuple(done), self._reasons_by_name(skipped | failed))

    def _refresh(self) -> None:
        """Include what jobs wrote since the preview. A file that someone else saved since then is still skipped."""
        previewed, before, summary = self._restores, self._summary.by_path, self._select()
        if summary.by_path == before:
            return
        self._plan(summary)
        for path, restore in self._restores.items():
            if path in previewed and before[path] == summary.by_path[path] and not is_folder(restore.current):
                self._restores[path] = previewed[path]

    def _write(self, wanted: list[PathRestore], unchanged: list[PathRestore]) -> tuple[int, dict[str, str]]:
        """What is about to be replaced is saved and committed before anything is written."""
        log, step = self._log, OpenStep("", "rewind", "restore")
        self._recorder.release(restore.path for restore in wanted)
        latest = "SELECT max(changes.turn) FROM steps JOIN changes ON step = steps.id WHERE session = ?"
        turn = max(log.turn, log.store.query(latest, (log.session,)).fetchone()[0] or 0)
        log.open_step(step)
        log.reset_turn_budget()
        rows, failed, linked = {}, {}, {}
        for restore in wanted + unchanged:
            path, old, new, folder = restore.path, restore.current, restore.target, restore.changes[-1].output_folder
            if restore.is_needed and restore.found and not is_folder(old):
                old = log.save(path, restore.found, bool(folder))
                if not restore.is_current():
                    failed[path] = CHANGED_SINCE
                    continue
                if is_file(old) and not is_saved(old):
                    if not log.keep_large(path, restore.found, by_link=True):
                        failed[path] = NO_ROOM
                        continue
                    linked[path] = replace(restore, found=lstat_or_none(path))  # the link has changed its ctime
            old_stamp = stamp(restore.found) if restore.found else None
            rows[path] = log.add_change(step.id, path, "command", old, new, old_stamp, folder, restore.is_needed, turn)
            log.store.commit_if_long()
        log.store.commit()
        failed |= _apply(log.store, [linked.get(it.path, it) for it in wanted if it.path not in failed])
        for path in failed.keys() & rows.keys():
            log.drop_change(rows.pop(path))
        large = log.store.large.sizes()
        for path, row in rows.items():  # the copy of a large file is known by its own stamp from now on
            if (target := self._restores[path].target) and target.digest in large and (found := lstat_or_none(path)):
                log.update_change(row, "command", unsaved(found))
        undone = ((row, change.id) for path, row in rows.items() for change in self._restores[path].changes)
        log.store.write_many("UPDATE changes SET undone_by = ? WHERE id = ?", undone)
        log.store.write("UPDATE changes SET open = 0 WHERE step = ?", (step.id,))
        log.close_step(step.id)
        return step.id, failed

    def _reasons_by_name(self, skipped: dict[str, str]) -> dict[str, str]:
        named = {}
        for name, paths in self._summary.grouped(skipped).items():
            reasons = [skipped[path] for path in paths if skipped[path] != HOLDS_OTHER_FILES] or [HOLDS_OTHER_FILES]
            summed = name.endswith("/") and reasons[0] != HOLDS_OTHER_FILES
            first = next((os.path.basename(path) for path in paths if skipped[path] == reasons[0]), "")
            named[name] = f"{len(reasons):,} of its files, such as {first}: {reasons[0]}" if summed else reasons[0]
        return named

    def _file(self, name: str, path: str) -> FileUndo:
        restore = self._restores[path]
        before, after, notes = self._summary.describe(restore.current, restore.target)
        source = source_of(restore.changes)
        action: UndoAction = "restore" if restore.target == restore.changes[0].old else "merge"
        if restore.conflict:
            action, notes = "conflict", list(dict.fromkeys([restore.conflict, *notes]))
        elif restore.target is None:
            action = "delete"
        chosen = not restore.conflict and source != "uncertain"
        return FileUndo(name, action, source, chosen, before, after, "; ".join(notes))

    def _folder(self, name: str, paths: list[str]) -> FileUndo:
        restores = [self._restores[path] for path in paths]
        possible = [restore for restore in restores if not restore.conflict]
        source = source_of(change for restore in restores for change in restore.changes)
        notes = list(self._reasons_by_name({it.path: it.conflict for it in restores if it.conflict}).values())
        if not possible:
            return FileUndo(name, "conflict", source, False, None, None, notes[0])
        skipped = [f"left alone: {note}" for note in notes if note != HOLDS_OTHER_FILES]
        notes = [count_files(name, ((restore.current, restore.target) for restore in possible)), *skipped]
        goes_whole = paths[0] in self._summary.output_folders and not (restores[0].conflict or restores[0].target)
        action: UndoAction = "delete" if goes_whole else "restore"
        return FileUndo(name, action, source, source != "uncertain", None, None, "; ".join(notes))


def _apply(store: CheckpointStore, restores: list[PathRestore]) -> dict[str, str]:
    """Returns the paths that were skipped, each with the reason. One failure does not stop the others."""
    writer = FileWriter(backups=False)
    skipped: dict[str, str] = {}

    def each(action: Callable[[PathRestore], None], wanted: list[PathRestore]) -> None:
        for restore in wanted:
            try:
                if restore.path not in skipped:
                    _with_writable_parent(action, restore)
            except OSError as error:
                skipped[restore.path] = error.strerror or str(error)

    restores = sorted(restores, key=lambda restore: restore.path)
    folders = [restore for restore in restores if is_folder(restore.current)]
    each(_make_writable, folders)
    made_writable = [restore for restore in folders if restore.path not in skipped]
    each(partial(_remove, writer), [restore for restore in reversed(restores) if _needs_removal(restore)])
    done = _replace_in_parallel(writer, store, [restore for restore in restores if restore.path not in skipped])
    rest = [restore for restore in restores if restore.target and restore.path not in done]
    each(partial(_write, writer, store.read), rest)
    each(_set_mode, [restore for restore in reversed(restores) if is_folder(restore.target)])
    for restore in reversed(made_writable):
        if restore.path in skipped and restore.current:
            with suppress(OSError):
                _chmod_folder(Path(restore.path), restore.current.mode)
    return skipped


def _replace_in_parallel(writer: FileWriter, store: CheckpointStore, restores: list[PathRestore]) -> set[str]:
    """Replacing a file waits for the disk, so small ones wait together. Returns the paths that were written.

    The caller tries a failed one again by itself, as it may have to change its folder's permissions.
    """
    from concurrent.futures import ThreadPoolExecutor  # slow to import, and the recorder starts with every session

    def attempt(restore: PathRestore, content: bytes) -> str | None:
        with suppress(OSError):
            _write(writer, lambda _: [content], restore)
            return restore.path
        return None

    small = [
        (restore, restore.target.digest)
        for restore in restores
        if is_file(restore.current) and restore.target and is_file(restore.target)
        if 0 < (store.size_of(restore.target.digest) or 0) <= CHUNK_BYTES
    ]
    done: set[str] = set()
    with ThreadPoolExecutor(_WRITING_THREADS) as pool:
        for start in range(0, len(small), _FILES_IN_MEMORY):
            writes = []
            for restore, digest in small[start : start + _FILES_IN_MEMORY]:
                with suppress(FileNotFoundError):  # another recorder has just dropped it
                    writes.append(pool.submit(attempt, restore, store.get(digest)))
            done.update(filter(None, (write.result() for write in writes)))
    return done


def _remove(writer: FileWriter, restore: PathRestore) -> None:
    if not is_folder(restore.current):
        _require_unchanged(restore)
    elif (found := lstat_or_none(restore.path)) and not stat.S_ISDIR(found.st_mode):
        raise OSError(CHANGED_SINCE)
    writer.remove(Path(restore.path))


def _write(writer: FileWriter, read: Callable[[bytes], Iterable[bytes]], restore: PathRestore) -> None:
    assert restore.target
    if not is_folder(restore.target):
        expected = replace(restore, found=None) if _needs_removal(restore) or not restore.current else restore
        chunks, check = read(restore.target.digest), partial(_require_unchanged, expected)
        writer.write(Path(restore.path), chunks, restore.target.mode, exact_mode=True, check=check)
    elif not is_folder(restore.current):
        writer.make_folder(Path(restore.path), stat.S_IRWXU)


def _with_writable_parent(action: Callable[[PathRestore], None], restore: PathRestore) -> None:
    """If a read-only folder refuses the action, make the folder writable for a second try."""
    try:
        action(restore)
    except PermissionError:
        with open_folder(Path(restore.path).parent) as folder:
            if (mode := stat.S_IMODE(os.fstat(folder).st_mode)) & stat.S_IWUSR:
                raise
            os.chmod(".", mode | stat.S_IWUSR, dir_fd=folder)
            try:
                action(restore)
            finally:
                os.chmod(".", mode, dir_fd=folder)


def _needs_removal(restore: PathRestore) -> bool:
    """A file or a link that replaces another needs none, as the rename does it."""
    current, target = restore.current, restore.target
    return current is not None and (target is None or is_folder(current) != is_folder(target))


def _require_unchanged(restore: PathRestore) -> None:
    if not restore.is_current():
        raise OSError(CHANGED_SINCE)


def _make_writable(restore: PathRestore) -> None:
    _require_unchanged(restore)
    if restore.current and ~restore.current.mode & stat.S_IRWXU:
        _chmod_folder(Path(restore.path), restore.current.mode | stat.S_IRWXU)


def _set_mode(restore: PathRestore) -> None:
    assert restore.target
    _chmod_folder(Path(restore.path), restore.target.mode)


def _chmod_folder(path: Path, mode: int) -> None:
    with open_folder(path), open_folder(path.parent) as parent:  # the first fails unless it is still a real folder
        os.chmod(path.name, stat.S_IMODE(mode), dir_fd=parent)
