"""Turns the writes that programs are about to make into recorded changes.

Before a write goes ahead, the path's old state is saved. The change is then open until the system call has run and
nobody has the file open for writing. Its new state is noted at once, so that a later save is known to be someone
else's. If someone else writes while it is open, the two cannot be told apart, and it is marked uncertain.
"""

import os
import stat
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from astrid.guard.sandbox.seccomp import Syscall
from astrid.plugins.checkpoints.change_log import ChangeLog
from astrid.plugins.checkpoints.classifier import PathCategory, PathClassifier
from astrid.plugins.checkpoints.open_files import ExpectedEvents, OpenFiles, WriteCount
from astrid.plugins.checkpoints.types import ChangeSource, FileState, OpenStep, is_saved, lstat_or_none, stamp, unsaved


@dataclass
class NewOutput:
    """The folders of build output that one step has created, and the new entries in them that have no row yet.

    This is a fast path for installs and builds, which create tens of thousands of files. In such a folder a new file
    has nothing to save and no link to resolve, so only its name is noted, and the rows are written in batches.
    """

    folders: dict[str, PathCategory] = field(default_factory=dict)  # by real path
    paths: dict[str, tuple[PathCategory, Syscall]] = field(default_factory=dict)


MERGED_BYTES = 4_000_000  # the new content of a larger file is not saved, as it is only needed for a diff or a merge
# How long after a write its change is checked again. Nobody edits build output, so that can wait for a batch.
SOON, LATER, SELDOM = 0.001, 0.1, 1.0


@dataclass(eq=False, slots=True)
class OpenChange:
    path: str
    category: PathCategory
    steps: list[OpenStep]  # those that have written to it, of which the first owns the row
    old: FileState | None
    old_stamp: bytes | None
    new: FileState | None
    row: int = 0  # 0 while it has none
    source: ChangeSource = "command"
    syscalls: list[Syscall] = field(default_factory=list)
    due: float | None = None  # when it is next checked
    count: WriteCount | None = None
    renamed_from: "OpenChange | None" = None
    checks_while_open: int = 0  # in a row, at which the file was open although all announced writes had ended
    folder_moved: bool = False

    def lstat(self) -> os.stat_result | None:
        """A symlink may have taken the place of its folder. The file behind that link is not at this path any more."""
        if self.folder_moved and os.path.realpath(folder := os.path.dirname(self.path)) != folder:
            return None
        return lstat_or_none(self.path)


class ChangeRecorder:
    def __init__(self, log: ChangeLog, classifier: PathClassifier, open_files: OpenFiles | None) -> None:
        self.open: dict[str, OpenChange] = {}
        # The source files that could not be saved in this turn: by device and inode, the stamp of that version.
        self.at_risk: dict[tuple[int, int], bytes] = {}
        self._log, self._classifier, self._open_files = log, classifier, open_files
        self._new_output: dict[OpenStep, NewOutput] = {}
        self._batch_due: float | None = None  # when the rows of that new output are next written
        self._closed: dict[str, OpenChange] = {}  # the latest of each path in this turn
        self._queues: dict[float, deque[tuple[float, OpenChange]]] = {SOON: deque(), LATER: deque(), SELDOM: deque()}

    def before_write(
        self, step: OpenStep, path: str, category: PathCategory, call: Syscall | None, events: ExpectedEvents | None
    ) -> None:
        """Without a `call`, nothing says when the write is over, so the change stays open until its step ends.

        `events` is None if the write's inotify events cannot be predicted, because a folder above it is being moved.
        """
        for new in self._new_output.values():
            new.folders.pop(path, None)  # it may be about to be removed. A rename announces each folder below it too
        if (change := self.open.get(path)) and step not in change.steps and change.syscalls:
            self._check(change)
            change = self.open.get(path)
        change = change or self._begin(step, path, category, counted=events is not None)
        change.folder_moved |= events is None
        if step not in change.steps:
            change.steps.append(step)
        if step.ended and not step.sandboxed:  # a daemon that it started may be the user's editor, or serve the user
            change.source = "uncertain"
        if change.count:
            self._count(change)
            if events is not None:
                change.count.expect(events)
            else:
                self._stop_counting(change)
        if call:
            change.syscalls = [*(other for other in change.syscalls if not other.finished), call]
            self._queue(change, SOON if category.kind == "source" else LATER)

    def note_output_folder(self, step: OpenStep, path: str, category: PathCategory) -> None:
        self._new_output.setdefault(step, NewOutput()).folders[path] = category

    def try_fast_path(self, step: OpenStep, call: Syscall, path: str, is_folder: bool) -> bool:
        """Whether nothing more needs doing before this path is created or opened. The path is not resolved."""
        if not (new := self._new_output.get(step)):
            return False
        if is_folder and path in new.folders:
            return True  # it exists, so the call is going to fail
        if not (category := new.folders.get(path.rpartition("/")[0])) or path in self.open or path in self._closed:
            return False
        if path.endswith("/") or os.access(path, os.F_OK, follow_symlinks=False):
            return False
        new.paths[path] = category, call
        if is_folder:
            new.folders[path] = category
        self._batch_due = self._batch_due or time.monotonic() + LATER
        return True

    def note_rename(self, source: str, target: str) -> None:
        """If someone else writes to the source just before the rename, their work ends up at the target."""
        if source in self.open and target in self.open:
            self.open[target].renamed_from = self.open[source]

    def open_count(self, path: str) -> int:
        """How many times the agent has the file open. If it is renamed, they are closed under the new name."""
        if not ((change := self.open.get(path)) and change.count and self._open_files):
            return 0
        self._open_files.update_counts()
        return max(0, change.count.closes)

    def knows(self, path: str) -> bool:
        """Whether the agent has changed it in this turn."""
        return path in self.open or path in self._closed or any(path in new.paths for new in self._new_output.values())

    def next_due(self) -> float | None:
        dues = [queue[0][0] for queue in self._queues.values() if queue]
        return min(filter(None, [*dues, self._batch_due]), default=None)

    def check_due(self) -> None:
        now = time.monotonic()
        if self._batch_due and self._batch_due <= now:
            self._record_new_output()
        for queue in self._queues.values():
            while queue and queue[0][0] <= now:
                due, change = queue.popleft()
                if change.due == due and self.open.get(change.path) is change:
                    change.due = None
                    self._check(change)

    def close_finished(self) -> None:
        """Call it before a paused program continues, as it may then tell someone else that a source file is ready."""
        for _, change in self._queues[SOON]:
            if self.open.get(change.path) is change and all(call.finished for call in change.syscalls):
                found = change.lstat()
                if not self._has_writer(change.path, found, change.syscalls):
                    self._close(change, found)

    def flush(self) -> None:
        """Bring every row up to date, for a reader."""
        self._record_new_output()
        for change in list(self.open.values()):
            if change.due:
                self._check(change)
            if change.path in self.open:
                self._count(change)
                self._write_row(change, self._new_state(change, change.lstat()), is_open=True)
            self._log.store.commit_if_long()

    def end_step(self, step: OpenStep) -> None:
        self._record_new_output()
        self._new_output.pop(step, None)
        for change in [change for change in self.open.values() if step in change.steps]:
            if change.steps == [step]:
                self._close(change, change.lstat())
            else:
                change.steps.remove(step)
            self._log.store.commit_if_long()

    def release(self, paths: Iterable[str]) -> None:
        """Close the changes of these paths, because astrid itself is about to replace them."""
        self._record_new_output()
        for path in paths:
            if change := self.open.get(path):
                self._close(change, change.lstat())
            self._closed.pop(path, None)

    def forget_closed(self) -> None:
        self._closed.clear()

    def begin_turn(self, turn: int) -> None:
        """A file that a job keeps open gets one change for each turn, split at its present content."""
        self._record_new_output()
        self.forget_closed()
        self.at_risk.clear()
        for change in self.open.values():
            found = change.lstat()
            state = self._log.save(change.path, found, change.category.kind == "output")
            self._write_row(change, state)
            change.old, change.old_stamp, change.row = state, stamp(found) if found else None, 0
            self._write_row(change, state, is_open=True, turn=turn)

    def _begin(self, step: OpenStep, path: str, category: PathCategory, counted: bool) -> OpenChange:
        counted = counted and category.kind == "source"
        count = self._open_files.start_counting(path) if self._open_files and counted else None
        found, last = lstat_or_none(path), self._closed.pop(path, None)
        is_new = False
        for new in self._new_output.values():
            is_new |= new.paths.pop(path, None) is not None
        # A rewind goes back by whole turns, so it never needs a version that the agent made earlier in this one.
        if is_new:
            old: FileState | None = None
        elif last and found and last.new == unsaved(found):
            old = last.new
        else:
            old = self._log.save(path, found, category.kind == "output")
            if found and old and not old.saved and category.kind == "source" and stat.S_ISREG(found.st_mode):
                self.at_risk.setdefault((found.st_dev, found.st_ino), old.digest)
        if last and last.new == old and last.steps == [step] and last.source == "command":
            change = last
        else:
            change = OpenChange(path, category, [step], old, stamp(found) if found and old else None, old)
        change.count, change.checks_while_open = count, 0
        if found is None:
            self._classifier.note_created(path)
        elif category.kind == "source" and self._has_writer(change.path, found, change.syscalls):
            change.source = "uncertain"  # someone else is writing to it too
        if category.kind == "source" or (old and not change.row):
            self._write_row(change, change.new, is_open=True)
        if category.kind == "source" and old and change is not last:
            self._log.store.commit()  # so that the old content outlasts even a kill of this process
        self.open[path] = change
        return change

    def _record_new_output(self) -> None:
        """A file that is still being written becomes an open change like any other."""
        self._batch_due = None
        for step, new in self._new_output.items():
            paths, new.paths, finished = new.paths, {}, []
            for path, (category, call) in paths.items():
                found = lstat_or_none(path) if call.has_finished() else None
                is_regular = found is not None and stat.S_ISREG(found.st_mode)
                if not call.finished or self._has_writer(path, found, [call]):
                    self.open[path] = change = OpenChange(path, category, [step], None, None, None, syscalls=[call])
                    self._queue(change, LATER)
                elif found:
                    finished.append((path, category.top, unsaved(found) if is_regular else self._log.save(path, found)))
            if finished:
                self._log.add_created(step.id, finished)

    def _check(self, change: OpenChange) -> None:
        """Close the change if its writes are over, or else schedule another check."""
        if not all(call.has_finished() for call in change.syscalls):
            self._queue(change, SOON if change.category.kind == "source" else LATER)
            return
        found = change.lstat()
        if not self._has_writer(change.path, found, change.syscalls):
            self._close(change, found)
            return
        if count := self._count(change):
            # The kernel reports a close slightly before it takes effect, so a single check proves nothing.
            change.checks_while_open = change.checks_while_open + 1 if count.closes <= 0 else 0
            if change.checks_while_open > 2 and not count.modifies:
                change.source = "uncertain"
        self._queue(change, LATER if change.category.kind == "source" else SELDOM)

    def _count(self, change: OpenChange) -> WriteCount | None:
        if change.count and self._open_files:
            self._open_files.update_counts()
            if change.count.by_others:
                change.source = "uncertain"
        return change.count

    def _stop_counting(self, change: OpenChange) -> None:
        if change.count and self._open_files:
            self._open_files.stop_counting(change.count)
            change.count = None

    def _has_writer(self, path: str, found: os.stat_result | None, calls: list[Syscall]) -> bool:
        if not (self._open_files and found and stat.S_ISREG(found.st_mode)):
            return False
        return self._open_files.has_writer(path, found, (call.thread for call in calls))

    def _queue(self, change: OpenChange, delay: float) -> None:
        due = time.monotonic() + delay
        if change.due is None or due < change.due:
            change.due = due
            self._queues[delay].append((due, change))

    def _close(self, change: OpenChange, found: os.stat_result | None) -> None:
        new = self._new_state(change, found)
        self._count(change)  # after reading `new`, so that the count covers every write in it
        if origin := change.renamed_from:
            self._count(origin)
            change.source = "uncertain" if origin.source == "uncertain" else change.source
            change.renamed_from = None
        self._stop_counting(change)
        self._write_row(change, new)
        del self.open[change.path]
        change.syscalls, change.due = [], None
        if change.row:
            self._closed[change.path] = change

    def _new_state(self, change: OpenChange, found: os.stat_result | None) -> FileState | None:
        if not found or not stat.S_ISREG(found.st_mode):
            return self._log.save(change.path, found)
        if change.category.kind == "source" and found.st_size <= MERGED_BYTES and is_saved(change.old):
            return self._log.save(change.path, found)
        if change.old and change.old_stamp == stamp(found):
            return change.old._replace(mode=found.st_mode)
        return unsaved(found)

    def _write_row(
        self, change: OpenChange, new: FileState | None, is_open: bool = False, turn: int | None = None
    ) -> None:
        log, change.new = self._log, new
        if new == change.old and not is_open:
            if change.row:
                log.drop_change(change.row)
            change.row = 0
        elif change.row:
            log.update_change(change.row, change.source, new, is_open)
        else:
            step, path, old, top = change.steps[0].id, change.path, change.old, change.category.top
            change.row = log.add_change(step, path, change.source, old, new, change.old_stamp, top, is_open, turn)
