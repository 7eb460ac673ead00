"""The rows that record steps and their changes: writing them, reading them back, and pruning old ones."""

import os
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from astrid.plugins.checkpoints.store import STORE_ERRORS, CheckpointStore, abandoned, explain, is_running, store_path
from astrid.plugins.checkpoints.types import (
    ChangeSource,
    CheckpointSettings,
    FileState,
    OpenStep,
    StepKind,
    is_folder,
    lstat_or_none,
    pack,
    stamp,
    unpack,
    unsaved,
)
from astrid.protocol.text import valid
from astrid.util.files import Lock, remove_drafts

SMALL_BYTES = 1_000_000


class StoredStep(NamedTuple):
    """An unfinished step in the store, which may be another process's."""

    id: int
    session: str
    turn: int
    kind: StepKind
    scope: list[str]
    time: float
    own: bool
    alive: bool


class RecordedChange(NamedTuple):
    id: int
    step: int
    turn: int
    call_id: str
    label: str
    by_rewind: bool
    path: str
    source: ChangeSource
    old: FileState | None
    new: FileState | None
    output_folder: str  # the folder of build output that it lies in, if any


class ChangeLog:
    """Writes and reads one session's steps and changes, and notes what could not be recorded."""

    def __init__(self, store: CheckpointStore, session: str, turn: int, settings: CheckpointSettings) -> None:
        self.store, self.session, self.turn, self.settings = store, session, turn, settings
        self._added_before_turn = 0
        self.has_kept_large = False  # since unused ones were last deleted
        self._noted: set[str] = set()
        self._owner = f"astrid-{os.urandom(8).hex()}.alive"
        store.begin()  # or another recorder could find the file before it is locked, and delete it
        self._lock = Lock(store.path.with_name(self._owner))

    def begin_turn(self, turn: int) -> None:
        self.turn = turn
        self.reset_turn_budget()
        self._noted.clear()
        self.store.write("UPDATE steps SET turn = ? WHERE owner = ?", (turn, self._owner))

    def reset_turn_budget(self) -> None:
        """Restart the count of bytes that `save` has added."""
        self._added_before_turn = self.store.added_bytes

    def open_step(self, step: OpenStep) -> None:
        step.first_turn = step.first_turn or self.turn
        row = (self.session, self.turn, valid(step.call_id), valid(step.label), step.kind, time.time())
        values = (*row, os.fsencode("\0".join(step.scope)), self._owner)
        step.id = self.store.write("INSERT INTO steps VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", values).lastrowid or 0

    def close_step(self, step: int) -> None:
        self.store.write("UPDATE steps SET owner = NULL, scope = x'', time = ? WHERE id = ?", (time.time(), step))
        is_empty = "NOT EXISTS (SELECT 1 FROM changes WHERE step = ?1)"
        self.store.write(f"DELETE FROM steps WHERE id = ?1 AND {is_empty}", (step,))

    def add_change(
        self,
        step: int,
        path: str,
        source: ChangeSource,
        old: FileState | None,
        new: FileState | None,
        old_stamp: bytes | None = None,
        output_folder: str = "",
        is_open: bool = False,
        turn: int | None = None,
    ) -> int:
        depth = _depth(path, output_folder) if output_folder else None
        turn = self.turn if turn is None else turn
        row = (step, turn, os.fsencode(path), source, pack(old), pack(new), old_stamp, is_open, depth)
        cursor = self.store.write("INSERT INTO changes VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, NULL, ?, ?)", row)
        return cursor.lastrowid or 0

    def add_created(self, step: int, entries: list[tuple[str, str, FileState | None]]) -> None:
        """New build output in bulk: each path with its top folder and its state."""
        rows = ((step, self.turn, os.fsencode(path), pack(new), _depth(path, top)) for path, top, new in entries)
        self.store.write_many("INSERT INTO changes VALUES (NULL, ?, ?, ?, 'command', NULL, ?, NULL, NULL, 0, ?)", rows)

    def update_change(self, change: int, source: ChangeSource, new: FileState | None, is_open: bool = False) -> None:
        row = (source, pack(new), is_open, change)
        self.store.write("UPDATE changes SET source = ?, new = ?, open = ? WHERE id = ?", row)

    def drop_change(self, change: int) -> None:
        self.store.write("DELETE FROM changes WHERE id = ?", (change,))

    def note_unrecorded(self, name: str, reason: str, step: StoredStep | None = None) -> None:
        """The agent changed this, and no rewind can take that back. It is filed under `step`, or the current turn."""
        if step or name not in self._noted:
            self._noted.update(() if step else (name,))
            row = (step.session if step else self.session, step.turn if step else self.turn, os.fsencode(name), reason)
            self.store.write("INSERT OR IGNORE INTO unrecorded VALUES (?, ?, ?, ?)", row)

    def forget_unrecorded(self, name: str) -> None:
        self._noted.discard(name)
        row = (self.session, self.turn, os.fsencode(name))
        self.store.write("DELETE FROM unrecorded WHERE (session, turn, name) = (?, ?, ?)", row)

    def save(self, path: str, found: os.stat_result | None, is_output: bool = False) -> FileState | None:
        """Save what is at a path, within one turn's budget. As that runs out, only small source files are saved."""
        used = (self.store.added_bytes - self._added_before_turn) / self.settings.store_bytes
        limit = self.settings.file_bytes
        if used >= (0.5 if is_output else 0.75):
            limit = 0 if is_output or used >= 1 else min(limit, SMALL_BYTES)
        return self.store.save_path(path, found, limit, compress=not is_output)  # compressing would slow a build

    def keep_large(self, path: str, found: os.stat_result, by_link: bool) -> bool:
        """Keep a file that `save` would not copy. A row must hold its stamp when the transaction ends."""
        store = self.store
        size = found.st_size if store.large.size_of(stamp(found)) is None else 0
        if size and store.added_bytes - self._added_before_turn + size > largest_kept(self.settings):
            return False
        store.begin()
        if not ((by_link and store.large.link(path, found)) or store.large.clone(path, found)):
            return False
        store.added_bytes += size
        self.has_kept_large = True
        return True

    def open_steps(self) -> list[StoredStep]:
        steps = []
        query = "SELECT id, session, turn, kind, scope, time, owner FROM steps WHERE owner IS NOT NULL"
        for step, session, turn, kind, scope, began, owner in sorted(self.store.query(query)):
            own = owner == self._owner
            alive = own or is_running(self.store.path.with_name(owner))
            steps.append(StoredStep(step, session, turn, kind, os.fsdecode(scope).split("\0"), began, own, alive))
        return steps

    def close_killed(self, steps: list[StoredStep]) -> None:
        """Close the steps of a recorder that was killed. Anyone may have written to their open files since."""
        for step in steps:
            query = "SELECT id, path, source, old, new FROM changes WHERE step = ? AND open"
            for change, name, source, old, packed in self.store.query(query, (step.id,)).fetchall():
                path, expected = os.fsdecode(name), unpack(packed)
                remove_drafts(Path(path))
                found = lstat_or_none(path)
                new = expected if found and expected == unsaved(found) else self.save(path, found)
                if new == unpack(old):
                    self.drop_change(change)
                else:
                    self.update_change(change, source if same_content(new, expected) else "uncertain", new)
            self.close_step(step.id)
        self.store.begin()
        for file in abandoned(self.store.path):
            file.unlink(missing_ok=True)

    def active_changes(self, since_turn: int) -> list[RecordedChange]:
        """Oldest first. A change is active unless a rewind undid it, and that rewind was not undone itself."""
        query = (
            "SELECT changes.id, step, changes.turn, call_id, label, kind = 'restore', path, source, old, new,"
            " old_stamp, depth, undone_by FROM steps JOIN changes ON step = steps.id"
            " WHERE session = ? AND changes.turn >= ? ORDER BY changes.id DESC"
        )
        changes: dict[int, RecordedChange] = {}
        # By stamp, the digest of a version that is kept as a link, or that a later change saved.
        saved = {version: version for version in self.store.large.sizes()}

        def completed(state: FileState | None) -> FileState | None:
            return FileState(state.mode, True, saved[state.digest]) if state and state.digest in saved else state

        rows = self.store.query(query, (self.session, since_turn))
        for number, *about_step, name, source, packed, new, old_stamp, depth, undone_by in rows:
            if (old := unpack(packed)) and old.saved and old.digest and old_stamp:
                saved[old_stamp] = old.digest
            if undone_by not in changes:
                path, states = os.fsdecode(name), (completed(old), completed(unpack(new)))
                folder = path.rsplit("/", depth)[0] if depth else ""
                changes[number] = RecordedChange._make((number, *about_step, path, source, *states, folder))
        return list(reversed(changes.values()))

    def unrecorded(self, since_turn: int) -> dict[str, str]:
        query = "SELECT name, reason FROM unrecorded WHERE session = ? AND turn >= ?"
        return {os.fsdecode(name): reason for name, reason in self.store.query(query, (self.session, since_turn))}

    def copy_from(self, session: str) -> None:
        """Shifting every id by the same amount keeps the order and the links between rows."""
        self.store.begin()
        shifts = dict(self.store.query("SELECT name, seq FROM sqlite_sequence"))
        values = {"source": session, "target": self.session, "steps": 0, "changes": 0} | shifts
        for statement in (
            "INSERT INTO steps SELECT id + :steps, :target, turn, call_id, label, kind, time, x'', NULL"
            " FROM steps WHERE session = :source",
            "INSERT INTO changes SELECT id + :changes, step + :steps, turn, path, source, old, new, old_stamp,"
            " undone_by + :changes, 0, depth FROM changes WHERE step IN (SELECT id FROM steps WHERE session = :source)",
            "INSERT INTO unrecorded SELECT :target, turn, name, reason FROM unrecorded WHERE session = :source",
        ):
            self.store.write(statement, values)

    def release(self) -> None:
        self.store.path.with_name(self._owner).unlink(missing_ok=True)
        self._lock.close()


def largest_kept(settings: CheckpointSettings) -> int:
    """What one turn may keep as links. The rest of the store is left for small files."""
    return settings.store_bytes * 9 // 10


def _depth(path: str, output_folder: str) -> int:
    return path.count("/") - output_folder.count("/")


def same_content(one: FileState | None, other: FileState | None) -> bool:
    return one is other if not (one and other) else (is_folder(one), one.digest) == (is_folder(other), other.digest)


DAY = 24 * 3600
_DROPPED_FOR_SPACE = "the checkpoint was dropped to make room (checkpoints.store_bytes)"
_EXPIRED = "the checkpoint has expired (checkpoints.keep_days)"
_HAS_OLD_CONTENT = "length(old) > 3"  # a packed state is 3 bytes and then a digest
_IS_OUTPUT = "depth IS NOT NULL AND kind != 'restore' AND NOT instr(path, CAST('/.git/' AS BLOB))"
# What is dropped first: the saved contents of build output, then the agent's changes, and last what rewinds
# overwrote, which may be the user's own work.
_PRUNING_ORDER = (
    ("build output or dependencies", f"{_IS_OUTPUT} AND {_HAS_OLD_CONTENT}"),
    ("some files", "kind != 'restore'"),
    ("some files", "kind = 'restore'"),
)
_JOINED = "changes JOIN steps ON step = steps.id"


class CheckpointPruner:
    """Keeps a store within its age and size limits. It notes what it drops, so that a rewind can say so."""

    def __init__(self, store: CheckpointStore, settings: CheckpointSettings) -> None:
        self._store, self._settings = store, settings
        self._tolerated = 0

    def is_due(self) -> bool:
        (swept,) = self._store.query("SELECT time FROM swept").fetchone()
        return time.time() - swept > DAY or self._store.size() > max(self._settings.store_bytes, self._tolerated)

    def prune(self) -> bool:
        """Returns whether lack of space made it drop more than build output."""
        store, most = self._store, self._settings.store_bytes
        expired = time.time() - self._settings.keep_days * DAY
        self._drop("some files", _EXPIRED, f"owner IS NULL AND time < {expired}")
        sweep(store)
        dropped = [self._free_space(name, condition, most * 9 // 10) for name, condition in _PRUNING_ORDER]
        self._tolerated = store.size() * 11 // 10  # if it cannot shrink, don't try again at every step
        return any(dropped[1:])

    def _free_space(self, name: str, condition: str, wanted: int) -> bool:
        """Drops whole turns, oldest first, but never the latest one's source files."""
        store = self._store
        if store.size() <= wanted:
            return False
        latest = f"(SELECT session, changes.turn FROM {_JOINED} ORDER BY changes.id DESC LIMIT 1)"
        condition += f" AND NOT open AND ({_IS_OUTPUT} OR (session, changes.turn) != {latest})"
        grouped = f"SELECT max(changes.id) FROM {_JOINED} WHERE {condition} GROUP BY session, changes.turn ORDER BY 1"
        ends = [last for (last,) in store.query(grouped)]
        batch, dropped = len(ends) // 8 + 1, 0
        while dropped < len(ends) and store.size() > wanted:
            dropped = min(dropped + batch, len(ends))
            self._drop(name, _DROPPED_FOR_SPACE, f"{condition} AND changes.id <= {ends[dropped - 1]}")
            sweep(store)
        return dropped > 0

    def _drop(self, name: str, reason: str, condition: str) -> None:
        self._store.write(
            f"INSERT OR IGNORE INTO unrecorded SELECT DISTINCT session, changes.turn, ?, ? FROM {_JOINED}"
            f" WHERE {condition} AND kind != 'restore' AND undone_by IS NULL",
            (name.encode(), reason),
        )
        self._store.write(f"DELETE FROM changes WHERE id IN (SELECT changes.id FROM {_JOINED} WHERE {condition})")
        self._store.write("DELETE FROM steps WHERE owner IS NULL AND id NOT IN (SELECT step FROM changes)")


def sweep(store: CheckpointStore) -> None:
    """Delete the contents that nothing refers to."""
    unused = (
        "EXCEPT SELECT substr(state, 4) FROM manifest"
        " EXCEPT SELECT substr(old, 4) FROM changes EXCEPT SELECT substr(new, 4) FROM changes"
    )
    store.write(f"DELETE FROM chunks WHERE digest IN (SELECT digest FROM chunks {unused})")
    unused += " EXCEPT SELECT chunk FROM chunks"
    store.write(f"DELETE FROM blobs WHERE digest IN (SELECT digest FROM blobs {unused})")
    store.write("UPDATE swept SET time = ?", (time.time(),))
    sweep_large(store)


def sweep_large(store: CheckpointStore) -> None:
    store.begin()
    if store.large.names():
        store.large.keep_only({version for (version,) in store.query("SELECT substr(old, 4) FROM changes")})


def forget_sessions(home: Path, workspace: Path, *session_ids: str) -> None:
    """Drop the sessions' checkpoints and the contents that only they use. Blocks, so call it from a thread."""
    path = store_path(home, workspace)
    if not path.exists():
        return
    try:
        with closing(CheckpointStore(path)) as store:
            store.begin()
            dropped = 0
            for session_id in session_ids:
                store.write("DELETE FROM unrecorded WHERE session = ?", (session_id,))
                dropped += store.write("DELETE FROM steps WHERE session = ?", (session_id,)).rowcount
            if not store.query("SELECT 1 FROM steps").fetchone():
                dropped += store.write("DELETE FROM manifest").rowcount
            if dropped:
                sweep(store)
            store.commit()
    except STORE_ERRORS as error:
        raise explain(path, error) from error
