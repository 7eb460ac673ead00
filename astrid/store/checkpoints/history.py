"""A session's recorded changes, and which of them are in force."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from astrid.store.checkpoints.states import State, unpack
from astrid.store.checkpoints.store import Store
from astrid.store.checkpoints.types import Source


class Change(NamedTuple):
    id: int
    step: int
    turn: int
    call_id: str
    label: str
    by_rewind: bool
    path: str
    source: Source
    old: State | None
    new: State | None


def in_force(store: Store, session: str, since_turn: int = 0) -> list[Change]:
    """Oldest first. A change is in force unless a rewind that is itself in force took it back."""
    rows = store.run(
        "SELECT changes.id, step, changes.turn, call_id, label, kind = 'restore', path, source, old, new, undone_by"
        " FROM steps JOIN changes ON step = steps.id WHERE session = ? AND changes.turn >= ? ORDER BY changes.id DESC",
        (session, since_turn),
    )
    changes: dict[int, Change] = {}
    for number, step, turn, call_id, label, by_rewind, path, source, old, new, undone_by in rows:
        if undone_by not in changes:
            facts = (os.fsdecode(path), source, unpack(old), unpack(new))
            changes[number] = Change(number, step, turn, call_id, label, by_rewind, *facts)
    return list(reversed(changes.values()))


def by_agent(store: Store, session: str, since_turn: int) -> list[Change]:
    changes = (change for change in in_force(store, session, since_turn) if change.source != "ignored")
    return [change for change in changes if not change.by_rewind and change.old != change.new]


def by_path(changes: Iterable[Change]) -> dict[str, list[Change]]:
    grouped: dict[str, list[Change]] = {}
    for change in changes:
        grouped.setdefault(change.path, []).append(change)
    return dict(sorted(grouped.items()))


def only_copies(changes: Iterable[Change]) -> set[str]:
    """The paths that hold what came from a place not held, however it was edited or renamed afterwards."""
    paths: set[str] = set()
    digests: set[bytes] = set()
    for change in changes:
        new = change.new
        if new and new.digest and (change.source == "moved" or change.path in paths or new.digest in digests):
            paths.add(change.path)
            digests.add(new.digest)
    return paths


def copy_session(store: Store, source: str, target: str) -> None:
    """Shifting every id by the same amount keeps the order and the links between rows."""
    shifts = dict(store.run("SELECT name, seq FROM sqlite_sequence"))
    values = {"source": source, "target": target, "steps": 0, "changes": 0} | shifts
    store.run(
        "INSERT INTO steps SELECT id + :steps, :target, turn, call_id, label, kind, time, x'', NULL"
        " FROM steps WHERE session = :source",
        values,
    )
    store.run(
        "INSERT INTO changes SELECT id + :changes, step + :steps, turn, path, source, old, new, NULL,"
        " undone_by + :changes FROM changes WHERE step IN (SELECT id FROM steps WHERE session = :source)",
        values,
    )
