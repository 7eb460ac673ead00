"""Opens and closes steps, and decides whose each change is."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from astrid.config.settings import CheckpointSettings
from astrid.core.files import remove_drafts
from astrid.core.locks import Lock
from astrid.core.text import printable, valid
from astrid.store.checkpoints.owners import abandoned, is_running, new_owner
from astrid.store.checkpoints.states import SECOND, State, is_file, is_folder, is_held, is_within, look, pack, tick
from astrid.store.checkpoints.store import Store
from astrid.store.checkpoints.tree import Differences, TooBigError, Tree
from astrid.store.checkpoints.types import Source

Kind = Literal["edit", "restore", "command", "job"]
NAMES_ITS_PATHS = ("edit", "restore")


class OpenStep(NamedTuple):
    id: int
    session: str
    turn: int
    kind: Kind
    scope: list[str]  # an edit's paths, or a command's roots
    alive: bool
    began: int  # in nanoseconds


class Journal:
    """Every method but `transaction` and `close` is for use inside a transaction."""

    def __init__(
        self,
        store: Store,
        home: Path,
        roots: Iterable[Path],
        session: str,
        settings: CheckpointSettings,
        warn: Callable[[str], None],
    ) -> None:
        self.store = store
        self.session = session
        self.running: set[int] = set()
        self.ended: dict[int, int] = {}  # when each step that awaits its closing snapshot ended, in nanoseconds
        self._settings = settings
        self._warn = warn
        private = {os.path.realpath(home), os.path.realpath(store.path.parent)}
        self._trees = [Tree(root, store, settings, private) for root in dict.fromkeys(map(os.path.realpath, roots))]
        self._owner = new_owner()
        with store.transaction():  # or `recover` could find the file before it is locked
            self._lock = Lock(store.path.with_name(self._owner))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        running = set(self.running)
        try:
            with self.store.transaction():
                yield
        except BaseException:
            self.running &= running
            for tree in self._trees:
                tree.stale = True  # the watcher's news is spent, and what came of it is rolled back
            raise

    def begin(self, kind: Kind, turn: int, call_id: str, label: str, paths: Iterable[str] = ()) -> int:
        self.settle(snapshot=kind not in NAMES_ITS_PATHS)
        named = sorted(_with_missing_folders(paths))
        scope = named if kind in NAMES_ITS_PATHS else [tree.root for tree in self._trees]
        row = (self.session, turn, valid(call_id), valid(label), kind, time.time(), os.fsencode("\0".join(scope)))
        step = self.store.run("INSERT INTO steps VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", (*row, self._owner)).lastrowid
        assert step is not None
        for path in named:
            state = pack(self.store.capture(path))
            self._add_change(step, turn, path, "edit", state, state)
        self.running.add(step)
        return step

    def is_being_edited(self, paths: set[str]) -> bool:
        return not paths.isdisjoint(_named(step for step in self._open_steps() if step.alive))

    def intend(self, step: int, contents: Mapping[Path, bytes | None]) -> None:
        """What an edit is about to write, by which its work is known if it is killed."""
        for path, data in contents.items():
            row = (b"" if data is None else hashlib.sha256(data).digest(), step, os.fsencode(os.path.realpath(path)))
            self.store.run("UPDATE changes SET intended = ? WHERE step = ? AND path = ?", row)

    def recover(self) -> None:
        """Close what killed astrids left open, before the user's later work can be taken for theirs."""
        self.settle()
        for file in abandoned(self.store.path):
            file.unlink(missing_ok=True)

    def end(self, step: int) -> None:
        self.settle(ending=step)
        if self.store.prune(self._settings):
            self._warn("The oldest checkpoints were dropped to make room. Raise checkpoints.store_bytes to keep more.")

    def settle(self, snapshot: bool = False, ending: int | None = None) -> None:
        """Give the open commands what has changed, then close `ending` and the steps that a kill left open."""
        steps = self._open_steps()
        for path in _named(step for step in steps if not step.alive) - _named(step for step in steps if step.alive):
            remove_drafts(Path(path))
        if snapshot or any(step.kind not in NAMES_ITS_PATHS for step in steps):
            self._attribute(self._refresh(), steps)
        for step in steps:
            if step.id == ending or not step.alive:
                self._close_step(step)

    def holds(self, path: str) -> bool:
        self.settle(snapshot=True)
        return any(tree.holds(path) for tree in self._trees)

    def latest_turn(self, session: str) -> int:
        return int(self.store.run("SELECT max(turn) FROM steps WHERE session = ?", (session,)).fetchone()[0] or 0)

    def close(self) -> None:
        for tree in self._trees:
            tree.close()
        self.store.close()
        self.store.path.with_name(self._owner).unlink(missing_ok=True)
        self._lock.close()

    def _refresh(self) -> Differences:
        differences: Differences = {}
        for tree in list(self._trees):
            try:
                differences |= tree.refresh()
            except TooBigError as cap:
                self._trees.remove(tree)
                tree.close()
                self._warn(
                    f"{printable(tree.root)} holds {cap}, so a rewind will cover file edits there but not commands."
                    " Start in a smaller folder, add large folders to .gitignore, or raise that setting."
                )
        return differences

    def _attribute(self, differences: Differences, steps: list[OpenStep]) -> None:
        edited = _named(steps)
        commands = sorted((step for step in steps if step.kind not in NAMES_ITS_PATHS), key=lambda s: s.kind != "job")
        # A job outlives its turn, and what it changes belongs to the turn that is under way.
        turns = {step.id: self.latest_turn(step.session) if step.kind == "job" else step.turn for step in commands}
        known = {old.digest for old, _ in differences.values() if old and old.held}
        lost = any(not is_held(old) and not new for old, new in differences.values())
        for path in sorted(differences.keys() - edited) if commands else ():
            suspects = [step for step in commands if any(is_within(path, root) for root in step.scope)]
            by_session = {step.session: step for step in suspects}
            certain = len(by_session) == 1 and all(step.alive and step.kind == "command" for step in suspects)
            old, new = differences[path]
            found = look(path) if is_file(new) else None
            for step in by_session.values():
                source: Source = "command"
                if not old and is_folder(new) and not is_held(new):
                    source = "ignored"
                elif not certain or (found and found.st_ctime_ns > self.ended.get(step.id, found.st_ctime_ns)):
                    source = "uncertain"
                elif found and new and found.st_size and new.digest not in known:
                    older = found.st_mtime_ns + tick(found) < step.began
                    source = "moved" if older or (lost and not old) else "command"
                self._add_change(step.id, turns[step.id], path, source, pack(old), pack(new))

    def _add_change(self, step: int, turn: int, path: str, source: str, old: bytes | None, new: bytes | None) -> None:
        row = (step, turn, os.fsencode(path), source, old, new)
        self.store.run("INSERT INTO changes VALUES (NULL, ?, ?, ?, ?, ?, ?, NULL, NULL)", row)

    def _close_step(self, step: OpenStep) -> None:
        if step.kind in NAMES_ITS_PATHS:
            rows = self.store.run("SELECT id, path, intended FROM changes WHERE step = ?", (step.id,)).fetchall()
            files = [os.fsdecode(path) for _, path, intended in rows if intended]
            for change, path, intended in rows:
                new = self.store.capture(path := os.fsdecode(path))
                certain = step.alive or _as_intended(path, new, intended, files)
                row = (pack(new), "edit" if certain else "uncertain", change)
                self.store.run("UPDATE changes SET new = ?, source = ? WHERE id = ?", row)
        self.store.run("UPDATE steps SET owner = NULL, scope = x'' WHERE id = ?", (step.id,))

    def _open_steps(self) -> list[OpenStep]:
        rows = self.store.run("SELECT id, session, turn, kind, scope, owner, time FROM steps WHERE owner IS NOT NULL")
        return [
            OpenStep(step, session, turn, kind, _split(scope), self._is_alive(step, owner), int(began * SECOND))
            for step, session, turn, kind, scope, owner, began in sorted(rows)
        ]

    def _is_alive(self, step: int, owner: str) -> bool:
        if owner == self._owner:
            return step in self.running
        return is_running(self.store.path.with_name(owner))


def _named(steps: Iterable[OpenStep]) -> set[str]:
    return {path for step in steps if step.kind in NAMES_ITS_PATHS for path in step.scope}


def _as_intended(path: str, state: State | None, digest: bytes | None, files: list[str]) -> bool:
    if is_folder(state):
        return any(file != path and is_within(file, path) for file in files)
    return digest == (state.digest if state else b"")


def _with_missing_folders(paths: Iterable[str]) -> set[str]:
    named = set(paths)
    for path in list(named):
        while (path := os.path.dirname(path)) not in named and not os.path.lexists(path):
            named.add(path)
    return named


def _split(scope: bytes) -> list[str]:
    return os.fsdecode(scope).split("\0") if scope else []
