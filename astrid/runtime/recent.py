"""The end of a session's timeline, kept in memory so that a screen can be filled without reading the disk."""

from collections import deque
from collections.abc import Iterable, Sequence

from astrid.protocol.events import MAIN, Entry, Spawned
from astrid.protocol.messages import Reply, UserMessage

RECENT_ENTRIES = 600  # several screens
KEPT_ENTRIES = 3000


class RecentEntries:
    def __init__(self, entries: Sequence[Entry] = (), is_whole: bool = True) -> None:
        """`is_whole` is whether the timeline begins with these entries."""
        self.entries = deque(entries[-KEPT_ENTRIES:], KEPT_ENTRIES)
        self.is_whole = is_whole and len(entries) <= KEPT_ENTRIES

    def add(self, entry: Entry) -> None:
        self.is_whole &= len(self.entries) < KEPT_ENTRIES
        self.entries.append(entry)

    def tail(self, live_agents: Iterable[str]) -> tuple[list[Entry], int] | None:
        """The recent entries and the id of the one before them, if there is a place to cut."""
        entries = list(self.entries)
        start = recent_start(entries, live_agents)
        return (entries[start:], entries[start - 1].id or 0) if start else None

    def trim(self, live_agents: Iterable[str]) -> None:
        """Keep only what `tail` needs."""
        for _ in range(recent_start(list(self.entries), live_agents) - 1):
            self.entries.popleft()
            self.is_whole = False


def recent_start(entries: Sequence[Entry], live_agents: Iterable[str]) -> int:
    """Where the recent entries begin, so that no call and no sub-agent is cut in two. 0 if there is no such place."""
    unspawned = set(live_agents) - {MAIN}
    for at in range(len(entries) - 1, 0, -1):
        entry = entries[at]
        if isinstance(entry.event, Spawned):
            unspawned.discard(entry.agent)
        elif entry.agent != MAIN:
            unspawned.add(entry.agent)
        elif len(entries) - at >= RECENT_ENTRIES and not unspawned and isinstance(entry.event, UserMessage | Reply):
            return at
    return 0
