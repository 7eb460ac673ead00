"""Changes as people see them: lists, previews, and the rewind of those that they choose."""

import os
import stat
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from astrid.core.text import readable
from astrid.store.checkpoints import history
from astrid.store.checkpoints.history import Change
from astrid.store.checkpoints.journal import Journal
from astrid.store.checkpoints.restore import apply_moves
from astrid.store.checkpoints.states import State, is_folder, is_held
from astrid.store.checkpoints.types import Action, FileChange, Plan, Restored, Source, Step, Undo
from astrid.store.checkpoints.undo import NOT_HELD, ConflictError, Move, plan_moves, take_back

SHOWN_BYTES = 1_000_000


class Rewinder:
    def __init__(self, journal: Journal, workspace: Path, file_bytes: int, is_secret: Callable[[Path], bool]) -> None:
        self.journal = journal
        self._store = journal.store
        self._workspace = workspace
        self._prefix = os.path.join(os.path.realpath(workspace), "")
        self._file_bytes = file_bytes
        self._is_secret = is_secret

    def steps(self, since_turn: int) -> list[Step]:
        grouped: dict[tuple[int, int, str, str], dict[str, None]] = {}
        for change in self._by_agent(since_turn):
            key = (change.turn, change.step, change.call_id, change.label)
            grouped.setdefault(key, {})[self._name(change.path)] = None
        return [Step(turn, call, label, tuple(paths)) for (turn, _, call, label), paths in sorted(grouped.items())]

    def changes(self, since_turn: int) -> list[FileChange]:
        net = (self._net(path, changes) for path, changes in history.by_path(self._by_agent(since_turn)).items())
        return [change for change in net if change]

    def files(self, since_turn: int) -> list[str]:
        sure = history.by_path(change for change in self._by_agent(since_turn) if change.source != "uncertain")
        ends = ((path, changes[0].old, changes[-1].new) for path, changes in sure.items())
        return [
            self._name(path)
            for path, old, new in ends
            if old != new and any(state and not is_folder(state) for state in (old, new))
        ]

    def plan(self, since_turn: int) -> Plan:
        plan = self._plan(self._by_agent(since_turn))
        changes = history.in_force(self._store, self.journal.session, since_turn)
        made = {change.path for change in changes if change.source == "ignored"}
        return replace(plan, staying=tuple(map(self._name, sorted(filter(os.path.isdir, made)))))

    def plan_undo(self, restored: int) -> Plan:
        self.journal.settle()
        changes = history.in_force(self._store, self.journal.session)
        return self._plan([change for change in changes if change.step == restored])

    def restore(self, plan: Plan, chosen: set[str]) -> Restored:
        journal, moves = self.journal, plan.moves
        left = {name: move.conflict for name, move in moves.items() if move.conflict and name in chosen}
        idle = [move for move in moves.values() if not move.conflict and move.current == move.target]
        wanted = [moves[item.path] for item in plan.items if item.path in chosen and item.path not in left]
        with journal.transaction():  # what is about to be replaced is safe before anything is written
            paths = [move.path for move in wanted + idle]
            step = journal.begin("restore", journal.latest_turn(journal.session), "", "rewind", paths)
        try:
            with journal.transaction():
                failed = apply_moves(self._store, wanted)
                done = [move for move in wanted if move.path not in failed]
                self._mark_undone(step, done + idle)
                journal.end(step)
        finally:
            journal.running.discard(step)
        left |= {self._name(path): reason for path, reason in failed.items()}
        return Restored(step, tuple(self._name(move.path) for move in done), left)

    def _mark_undone(self, step: int, moves: list[Move]) -> None:
        own = dict(self._store.run("SELECT path, id FROM changes WHERE step = ?", (step,)))
        rows = [(own[os.fsencode(move.path)], change.id) for move in moves for change in move.changes]
        self._store.run_many("UPDATE changes SET undone_by = ? WHERE id = ?", rows)

    def _by_agent(self, since_turn: int) -> list[Change]:
        self.journal.settle()
        return history.by_agent(self._store, self.journal.session, since_turn)

    def _net(self, path: str, changes: list[Change]) -> FileChange | None:
        new = changes[-1].new
        try:
            old = take_back(self._store, changes, new, self._workspace)  # without what the user did between steps
        except ConflictError:
            old = changes[0].old
        if old == new:
            return None
        before, after, notes = self._describe(path, old, new)
        if _source(changes) == "uncertain":
            notes.append("perhaps not the agent's")
        if old and new:
            return FileChange(self._name(path), "modified", before, after, "; ".join(notes))
        return FileChange(self._name(path), "created" if new else "deleted", before, after, "; ".join(notes))

    def _plan(self, changes: list[Change]) -> Plan:
        moves = plan_moves(self._store, changes, self._file_bytes, self._workspace).values()
        precious = history.only_copies(changes)
        around = {str(folder) for path in precious for folder in Path(path).parents}
        precious |= {move.path for move in moves if move.path in around and not move.target}
        items = [
            self._undo(move, move.path in precious) for move in moves if move.conflict or move.current != move.target
        ]
        return Plan(items, {self._name(move.path): move for move in moves})

    def _undo(self, move: Move, precious: bool) -> Undo:
        before, after, notes = self._describe(move.path, move.current, move.target)
        source = _source(move.changes)
        action: Action = "restore" if move.target == move.changes[0].old else "merge"
        if move.conflict:
            action, notes = "conflict", list(dict.fromkeys([move.conflict, *notes]))
        elif move.target is None:
            action = "delete"
        if move.partial:
            notes.append("its uncertain changes stay; rewind again to choose them")
        precious = precious and move.current is not None
        if precious:
            notes.append("may be the only copy of something moved here")
        chosen = not (move.conflict or precious) and source != "uncertain"
        return Undo(self._name(move.path), action, source, chosen, before, after, "; ".join(notes))

    def _describe(self, path: str, old: State | None, new: State | None) -> tuple[str | None, str | None, list[str]]:
        secret = self._is_secret(Path(path))
        (before, old_note), (after, new_note) = self._text(old, secret), self._text(new, secret)
        notes = [note for note in dict.fromkeys((old_note, new_note)) if note]
        if old and new and old.mode != new.mode and stat.S_IFMT(old.mode) == stat.S_IFMT(new.mode):
            notes.append(f"mode {stat.S_IMODE(old.mode):o} to {stat.S_IMODE(new.mode):o}")
        if old and new and old.digest != new.digest and before is not None and before == after:
            notes.append("line ends or encoding")
        return (None, None, notes) if secret else (before, after, notes)

    def _text(self, state: State | None, secret: bool) -> tuple[str | None, str]:
        """A file's text, or why there is none to show."""
        if state is None:
            return "", ""
        if not is_held(state):
            return None, NOT_HELD
        if is_folder(state):
            return None, "folder"
        if secret:
            return None, "secret"
        if (self._store.size_of(state.digest) or 0) > SHOWN_BYTES:
            return None, "too large to show"
        text = readable(self._store.get(state.digest))
        if stat.S_ISLNK(state.mode):
            return None, f"link to {text}"
        return (None, "binary") if "\0" in text else (text, "")

    def _name(self, path: str) -> str:
        return path.removeprefix(self._prefix)


def _source(changes: list[Change]) -> Source:
    """The least sure of them."""
    sources = {change.source for change in changes}
    return "uncertain" if "uncertain" in sources else "edit" if sources == {"edit"} else "command"
