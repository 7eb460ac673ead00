"""Picks entries out of a session's log, which is a tree: a rewind starts a new branch."""

from collections.abc import Callable, Sequence

from astrid.protocol.events import MAIN, Entry, Event


def current_timeline(entries: list[Entry], earlier: Sequence[Entry] = ()) -> list[Entry]:
    """The entries that no rewind has undone: the main agent's latest chain, and the sub-agents started along it.

    `earlier` is the timeline that they go on from, and the result begins with it.
    """
    kept = {entry.id for entry in earlier}
    wanted = next((entry.id for entry in reversed(entries) if entry.agent == MAIN), None)
    for entry in reversed(entries):
        if entry.id == wanted:
            kept.add(entry.id)
            wanted = entry.parent
    for entry in entries:
        if entry.agent != MAIN and entry.parent in kept:
            kept.add(entry.id)
    return [*earlier, *(entry for entry in entries if entry.id in kept)]


def latest(entries: Sequence[Entry], matches: Callable[[Event], bool]) -> list[Entry]:
    """The main agent's last entry whose event matches, or none."""
    return next(([entry] for entry in reversed(entries) if entry.agent == MAIN and matches(entry.event)), [])
