"""Handles the requests that `session.py` sends to the recorder, and reopens the store after a failure."""

import contextlib
import itertools
import math
import os
import stat
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from astrid.guard.sandbox.monitor import WriteCall
from astrid.plugins.checkpoints.batch import TreeChange, write_changes
from astrid.plugins.checkpoints.change_log import ChangeLog, CheckpointPruner, sweep_large
from astrid.plugins.checkpoints.classifier import PathClassifier
from astrid.plugins.checkpoints.loss_guard import LossGuard
from astrid.plugins.checkpoints.observer import OUTSIDE, EditRecorder, WriteObserver, is_being_edited
from astrid.plugins.checkpoints.open_files import OpenFiles
from astrid.plugins.checkpoints.recorder import ChangeRecorder
from astrid.plugins.checkpoints.rewind import PendingRewind
from astrid.plugins.checkpoints.scanner import GIT_DELETED, TreeScanner
from astrid.plugins.checkpoints.store import CheckpointStore, explain
from astrid.plugins.checkpoints.types import (
    ChangedPaths,
    FileChange,
    OpenStep,
    RecorderSetup,
    RestoreResult,
    RewindPlan,
    RunningJob,
    StepOutcome,
    StepSummary,
    Versions,
    WriteCursor,
    entries_below,
    lstat_or_none,
)
from astrid.plugins.checkpoints.undo import ChangeSummary
from astrid.protocol.errors import AstridError

_PREDECESSOR_SECONDS = 10
_PLANS_KEPT = 4
_plan_ids = itertools.count(1)


class SessionTracker:
    """Has a method for each request. After a failure of the store, a new tracker takes over the open steps."""

    def __init__(
        self,
        setup: RecorderSetup,
        turn: int,
        steps: dict[int, OpenStep],
        open_files: OpenFiles | None,
        warn: Callable[[str], None],
        while_waiting: Callable[[], None],
    ) -> None:
        self.store = store = CheckpointStore(setup.store, warn, while_waiting)
        try:
            self.log = log = ChangeLog(store, setup.session, turn, setup.settings)
        except BaseException as error:
            store.abandon(error)
            raise
        private = map(os.path.realpath, (setup.home, setup.store.parent))
        roots = map(os.path.realpath, setup.roots)
        self._classifier = classifier = PathClassifier(roots, private, _repository(setup.roots[0]))
        self.recorder = ChangeRecorder(log, classifier, open_files)
        self.observer = WriteObserver(log, classifier, self.recorder)
        self.guard = LossGuard(log, self.recorder.at_risk)
        self._scanner = TreeScanner(log, classifier, self.recorder.open, warn)
        self._pruner = CheckpointPruner(store, setup.settings)
        self._workspace, self._steps, self._observes, self._warn = setup.roots[0], steps, open_files is not None, warn
        self._edits: dict[int, EditRecorder] = {}
        self._plans: dict[int, PendingRewind] = {}

    def take_over(self) -> None:
        """Wait for this session's previous recorder to finish, and close what killed ones left open."""
        log, deadline = self.log, time.monotonic() + _PREDECESSOR_SECONDS
        self.store.commit()
        while time.monotonic() < deadline and any(
            step.session == log.session and step.alive and not step.own for step in log.open_steps()
        ):
            time.sleep(0.01)
        self.recover()
        for step in self._steps.values():
            log.open_step(step)
            log.note_unrecorded(f"some changes of `{step.label}`", "the checkpoint store failed while it ran")

    def recover(self) -> None:
        killed = [step for step in self.log.open_steps() if not step.alive]
        self.log.close_killed([step for step in killed if step.kind != "scan"])
        if scanned := [step for step in killed if step.kind == "scan"]:
            self._scanner.scan()
            self.log.close_killed(scanned)

    def begin_turn(self, turn: int, prompt_hooks: str) -> None:
        """Hooks on a prompt run before its turn has an id, so the steps with that call id are moved into it."""
        self._flush()
        self.recorder.begin_turn(turn)
        self.log.begin_turn(turn)
        self.observer.begin_turn()
        self._classifier.clear_cache()
        hooks = "SELECT id FROM steps WHERE session = ? AND call_id = ?"
        self.store.write(f"UPDATE changes SET turn = ? WHERE step IN ({hooks})", (turn, self.log.session, prompt_hooks))

    def begin(self, key: int, step: OpenStep) -> bool:
        """False if it is an edit that must wait for another of the same file."""
        if step.kind == "edit":
            self.store.begin()
            if is_being_edited(self.log, step.scope):
                return False
            self.recorder.release(step.scope)
            self._scanner.scan_files(step.scope)
        elif step.kind == "scan":
            step.scope = self._classifier.roots
            self.recorder.flush()
            self._scanner.scan()
        self.log.open_step(step)
        self._steps[key] = step
        if step.kind == "edit":
            self._edits[key] = EditRecorder(self.log, step)
        return True

    def intend(self, key: int, contents: Mapping[str, bytes | None]) -> None:
        edit = self._edit(key)
        self.recorder.release(contents)
        edit.intend(contents)

    def write_changes(self, key: int, changes: list[TreeChange], top: Path) -> None:
        edit = self._edit(key)
        edit.save_whatever_the_size()
        write_changes(changes, top)
        edit.is_written = True

    def announce(self, key: int, write: WriteCall) -> None:
        """A write that astrid's own process is about to make."""
        if step := self._steps.get(key):
            self.observer.before(step, write, None)
            self.guard.allows(step, write, None)  # it keeps what it can, and refuses nothing outside the sandbox

    def approve_loss(self, call_id: str, paths: list[str]) -> None:
        self.guard.approved[call_id] = paths

    def take_refused(self, call_id: str) -> list[str]:
        """At the end of a call. It includes what jobs were refused since the last one."""
        self.guard.approved.pop(call_id, None)
        refused, self.guard.refused = self.guard.refused, set()
        return sorted(map(self._name, refused))

    def take_created(self, key: int, paths: Iterable[str]) -> list[str]:
        return self.observer.take_created(self._steps[key], paths) if key in self._steps else []

    def close_step(self, key: int, outcome: StepOutcome) -> None:
        step = self._steps[key]
        self.recorder.end_step(step)
        self.observer.note_outside(step)
        if edit := self._edits.pop(key, None):
            edit.end(outcome)
        if step.kind == "scan":
            self.recorder.flush()
            self._scanner.scan()
        del self._steps[key]
        self.log.close_step(step.id)
        self._prune()

    def can_restore(self, path: str) -> bool:
        """Whether a rewind could bring back all that is at or under a path, if the next command destroyed it."""
        if not (self._observes or self._scanner.has_scanned):
            self._scanner.scan()
        settings, total = self.log.settings, 0
        below = (entry.path for entry in entries_below(path)) if not os.path.islink(path) else ()
        for entry in itertools.chain([path], below):
            category, found = self._classifier.of(entry), lstat_or_none(entry)
            if not found or category.is_cache:
                continue
            total += 0 if stat.S_ISDIR(found.st_mode) else found.st_size
            fits = found.st_size <= settings.file_bytes and total <= settings.store_bytes // 2
            kind = stat.S_IFMT(found.st_mode)
            readable = kind == stat.S_IFLNK or (kind in (stat.S_IFREG, stat.S_IFDIR) and os.access(entry, os.R_OK))
            if not (fits and readable and category.kind in ("source", "output")):
                return False
            if not (self._observes or self._scanner.will_save(entry, found)):
                return False
        return True

    def steps(self, since_turn: int) -> list[StepSummary]:
        return self._summary(since_turn).steps()

    def changes(self, since_turn: int) -> list[FileChange]:
        return self._summary(since_turn).changes()

    def versions(self, since_turn: int, names: list[str]) -> list[Versions]:
        return self._summary(since_turn).versions(names)

    def step_of(self, call_id: str) -> int | None:
        """None if the call changed nothing."""
        query = "SELECT max(id) FROM steps WHERE session = ? AND call_id = ?"
        step: int | None = self.store.query(query, (self.log.session, call_id)).fetchone()[0]
        return step

    def files(self, since_turn: int) -> ChangedPaths:
        files = self._summary(since_turn).files()
        unrecorded = self.log.unrecorded(since_turn).items()
        outside = (name for name, reason in unrecorded if reason == OUTSIDE)
        repositories = (self._name(name) for name, reason in unrecorded if reason == GIT_DELETED)
        return replace(files, outside=tuple(outside), unsaved=(*files.unsaved, *repositories))

    def written(self, cursor: WriteCursor) -> tuple[dict[str, str], WriteCursor]:
        self._flush()
        query = (
            "SELECT changes.id, path, source, open OR owner IS NOT NULL FROM changes CROSS JOIN steps"
            " ON step = steps.id WHERE changes.id > ? AND session = ? ORDER BY changes.id"
        )
        paths, last = dict(cursor.unsettled), cursor.last_change
        unsettled = dict(paths) if self._steps else {}
        for number, name, source, is_open in self.store.query(query, (last, self.log.session)).fetchall():
            path, last = os.fsdecode(name), number
            if source != "edit" and "/.git/" in path and self._classifier.of(path).kind == "git":
                continue
            paths[path] = "" if source == "edit" else self._classifier.installed_in(path)
            if is_open:
                unsettled[path] = paths[path]
        return paths, WriteCursor(last, unsettled, bool(self._steps))

    def plan(self, since_turn: int) -> RewindPlan:
        rewind = PendingRewind(self.log, self.recorder, lambda: self._summary(since_turn))
        unrecorded = {self._name(name): reason for name, reason in self.log.unrecorded(since_turn).items()}
        return self._preview(rewind, unrecorded, since_turn)

    def plan_undo(self, restored: int) -> RewindPlan:
        rewind = PendingRewind(self.log, self.recorder, lambda: self._summary(0, rewind_step=restored))
        dropped = not self.store.query("SELECT 1 FROM steps WHERE id = ?", (restored,)).fetchone()
        unrecorded = {"what that rewind overwrote": "its checkpoint has expired or was dropped"} if dropped else {}
        return self._preview(rewind, unrecorded)

    def restore(self, plan: int, chosen: Collection[str], overwrite: Collection[str]) -> RestoreResult:
        if plan not in self._plans:
            raise AstridError("That preview is out of date, so nothing was changed. Start the rewind again.")
        restored = self._plans.pop(plan).apply(chosen, overwrite)
        self._prune()
        return restored

    def copy_from(self, other_session: str) -> None:
        self.recover()
        self.log.copy_from(other_session)

    def _name(self, path: str) -> str:
        return path.removeprefix(os.path.join(self._classifier.roots[0], ""))

    def _edit(self, key: int) -> EditRecorder:
        if key not in self._edits:
            raise AstridError("The checkpoint of this edit was lost, so nothing was written. Try again.")
        return self._edits[key]

    def _preview(self, rewind: PendingRewind, unrecorded: dict[str, str], since_turn: float = math.inf) -> RewindPlan:
        self._plans = {**dict(list(self._plans.items())[1 - _PLANS_KEPT :]), (number := next(_plan_ids)): rewind}
        jobs = []
        for key, step in self._steps.items():
            if (names := rewind.names_changed_by(step)) or step.first_turn >= since_turn:
                jobs.append(RunningJob(key, step.label, names))
        return RewindPlan(rewind.items(), number, unrecorded, rewind.gone(), tuple(jobs))

    def _summary(self, since_turn: int, rewind_step: int | None = None) -> ChangeSummary:
        """The agent's changes, or else those that one rewind made."""
        self._flush()
        changes = (it for it in self.log.active_changes(since_turn) if it.old != it.new)
        wanted = [it for it in changes if (not it.by_rewind if rewind_step is None else it.step == rewind_step)]
        return ChangeSummary(self.store, self._workspace, wanted)

    def _flush(self) -> None:
        """Record all that running programs have done so far."""
        self.recorder.flush()
        for step in self._steps.values():
            self.observer.note_outside(step)
        if any(step.kind == "scan" for step in self._steps.values()):
            self._scanner.scan()

    def _prune(self) -> None:
        if self.log.has_kept_large:  # the call that it was kept for may have failed, or changed nothing
            self.log.has_kept_large = False
            sweep_large(self.store)
        if self._pruner.is_due():
            self.recorder.forget_closed()  # pruning may delete their rows
            if self._pruner.prune():
                self._warn("The oldest checkpoints were dropped to make room. Raise checkpoints.store_bytes for more.")


def _repository(workspace: Path) -> str:
    """Git changes its whole work tree, wherever in it astrid was started. A home folder is too large to record."""
    real = workspace.resolve()
    top = next((folder for folder in (real, *real.parents) if os.path.exists(folder / ".git")), real)
    return "" if top == real or Path.home().resolve().is_relative_to(top) else str(top)


T = TypeVar("T")


class AbandonedError(Exception):
    """The request or the program that was waiting for a long save has ended."""


class TrackerSupervisor:
    """Opens a `SessionTracker` when one is first needed, and replaces it if its store fails."""

    setup: RecorderSetup  # astrid's first request gives it

    def __init__(self, while_waiting: Callable[[], None], during_long_save: Callable[[], None]) -> None:
        self.current: SessionTracker | None = None
        self.turn = 0
        self.steps: dict[int, OpenStep] = {}  # these outlast any one tracker
        self.open_files: OpenFiles | None = None  # None where writes cannot be observed
        self.warnings: list[str] = []  # to go out with the next reply
        self._while_waiting, self._during_long_save = while_waiting, during_long_save

    def use(self, work: Callable[[SessionTracker], T], commit: bool = True) -> T:
        """Raises `AstridError` or `AbandonedError`, and nothing else: every running command depends on this process."""
        try:
            if commit and self.current and self.current.store.gone:
                self._drop(AstridError())
            tracker = self.current or self._open()
            result = work(tracker)
            if commit:
                tracker.store.commit()
            else:
                tracker.store.commit_if_long()
            return result
        except (AbandonedError, AstridError):
            raise
        except Exception as error:
            with contextlib.suppress(OSError):
                self._drop(error)
            raise explain(self.setup.store, error) from error

    def use_for_request(self, work: Callable[[SessionTracker], T]) -> T:
        """If the store turns out to be damaged, it is set aside and the work is tried on a new one."""
        existed = self.setup.store.exists()
        try:
            return self.use(work)
        except AstridError:
            if existed and not self.setup.store.exists():
                return self.use(work)
            raise

    def try_or_warn(self, work: Callable[[SessionTracker], object], commit: bool = True) -> bool:
        """For work that nobody waits for."""
        try:
            self.use(work, commit)
        except AbandonedError:
            return False
        except AstridError as error:
            if str(error) not in self.warnings:
                self.warnings.append(str(error))
            return False
        return True

    def close(self) -> None:
        if (tracker := self.current) and self.try_or_warn(lambda _: None) and tracker is self.current:
            tracker.log.release()
            tracker.store.close()
            self.current = None

    def _open(self) -> SessionTracker:
        warn, wait = self.warnings.append, self._while_waiting
        self.current = tracker = SessionTracker(self.setup, self.turn, self.steps, self.open_files, warn, wait)
        tracker.take_over()
        tracker.store.between_chunks = self._during_long_save
        return tracker

    def _drop(self, error: BaseException) -> None:
        tracker, self.current = self.current, None
        if tracker:
            tracker.log.release()
            tracker.store.abandon(error)
