"""Reads as much of a session's log as it takes to go on with it, however long the log is.

Every so often the log gets a bookmark, which lists the entries up to there that still matter. A resume reads those and
all that came later. A bookmark is worked out from the log alone, so without one the whole log is read.
"""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from astrid import __version__
from astrid.protocol.errors import AstridError
from astrid.protocol.events import MAIN, Choices, Entry, Event, Granted, Revoked, Spent
from astrid.protocol.messages import Exit, Reply, ToolResult, UserMessage
from astrid.runtime.conversation import start_of_history
from astrid.runtime.plugin import Plugin
from astrid.runtime.recent import recent_start
from astrid.runtime.timeline import current_timeline, latest
from astrid.storage.protocols import Bookmark, EventStore, Totals

BOOKMARK_EVERY = 1000  # entries


class Past(Struct, frozen=True):
    """A session's stored entries, less the old ones that no longer matter."""

    entries: list[Entry]
    timeline: list[Entry]  # those of them that no rewind has undone
    totals: Totals  # of the whole log
    whole_from: int = 0  # the id from which the timeline has no gaps
    bookmarked: int = 0  # the id of the last entry that the bookmark covers

    @property
    def own(self) -> list[Entry]:
        """The main agent's part of the timeline."""
        return [entry for entry in self.timeline if entry.agent == MAIN]

    @property
    def recent(self) -> list[Entry]:
        return [entry for entry in self.timeline if (entry.id or 0) >= self.whole_from]


class Bookmarks:
    """Reads a log from its bookmark, and moves the bookmark on as the log grows."""

    def __init__(self, log: EventStore, plugins: Sequence[type[Plugin]]) -> None:
        self._log, self._plugins = log, plugins
        # Other code may need other entries, so it does not trust this code's bookmark.
        self._made_by = " ".join([__version__, *(plugin.__name__ for plugin in plugins)])
        self._bookmarked = 0
        self._moving: asyncio.Task[None] | None = None

    async def read(self) -> Past:
        bookmark, entries = await self._log.read_from_bookmark(self._made_by)
        if bookmark:
            kept = entries[: len(bookmark.entries)]
            timeline = [entry for entry in kept if entry.id not in bookmark.undone]
            past = Past(kept, timeline, bookmark.totals, bookmark.whole_from, bookmark.entries[-1])
            if _goes_on_from(past, later := entries[len(kept) :]):
                return _extended(past, later)
            entries = await self._log.read()
        return _extended(Past([], [], Totals()), entries)

    def restored(self, past: Past, live_agents: Collection[str]) -> None:
        """The session has been restored from `past`."""
        self._bookmarked = past.bookmarked
        if past.entries:
            self.stored(past.entries[-1], live_agents, past)

    def stored(self, last: Entry, live_agents: Collection[str], past: Past | None = None) -> None:
        """The log now ends with this entry. `past` spares reading it again."""
        if (last.id or 0) - self._bookmarked >= BOOKMARK_EVERY and (not self._moving or self._moving.done()):
            self._bookmarked = last.id or 0
            self._moving = asyncio.create_task(self._move(past, set(live_agents)))

    async def close(self) -> None:
        if self._moving:
            await self._moving

    async def _move(self, past: Past | None, live_agents: set[str]) -> None:
        with contextlib.suppress(AstridError):  # the old bookmark still holds, and the next append reports the fault
            bookmark = await asyncio.to_thread(self._bookmark, past or await self.read(), live_agents)
            await self._log.set_bookmark(bookmark)

    def _bookmark(self, past: Past, live_agents: set[str]) -> Bookmark:
        recent = past.recent
        start = recent_start(recent, live_agents) - 1  # a client is also told the id of the entry before them
        whole_from = (recent[start].id or 0) if start > 0 else past.whole_from
        needed = [*recent[max(start, 0) :], *_runtime_needs(past)]
        needed += (entry for plugin in self._plugins for entry in plugin.still_needs(past.entries, past.timeline))
        ids = {entry.id or 0 for entry in needed}
        undone = ids.difference(entry.id for entry in past.timeline)
        return Bookmark(self._made_by, tuple(sorted(ids)), frozenset(undone), whole_from, past.totals)


def _runtime_needs(past: Past) -> Iterator[Entry]:
    """What the session and its main agent are restored from."""
    own = past.own
    yield from own[start_of_history([entry.event for entry in own]) :]
    yield from latest(own, _is(UserMessage))
    yield from latest(own, _is(Choices))
    yield from latest(own, _changes_folder)
    yield from latest(past.entries, _is(Choices))
    yield past.entries[-1]
    grants = ((entry, entry.event) for entry in past.entries if isinstance(entry.event, Granted | Revoked))
    yield from {rule: entry for entry, event in grants for rule in event.rules}.values()


def _is(kind: type[Event]) -> Callable[[Event], bool]:
    return lambda event: isinstance(event, kind)


def _changes_folder(event: Event) -> bool:
    return isinstance(event, ToolResult) and isinstance(event.details, Exit) and bool(event.details.folder)


def _goes_on_from(past: Past, later: Iterable[Entry]) -> bool:
    """False if a later entry goes back to a place that the bookmark has passed, as a rewind does."""
    head = {entry.id for entry in past.own[-1:]}
    in_force = {entry.id for entry in past.timeline}
    joins = (entry for entry in later if (entry.parent or 0) <= past.bookmarked)
    return all(entry.parent in (head if entry.agent == MAIN else in_force) for entry in joins)


def _extended(past: Past, later: list[Entry]) -> Past:
    """Spending and the messages' keys count on every branch. Files count as seen only on the timeline."""
    extended = replace(past, entries=past.entries + later, timeline=current_timeline(later, past.timeline))
    priced, unpriced, keys = past.totals.priced, past.totals.unpriced, set(past.totals.message_keys)
    for entry in later:
        match entry.event:
            case Reply(usage=usage) | Spent(usage=usage) if usage.cost_usd is None:
                unpriced += usage
            case Reply(usage=usage) | Spent(usage=usage):
                priced += usage
            case UserMessage(key=key) if key:
                keys.add(key)
    # The model has seen what a call read only once it has replied to the result.
    seen, own = dict(past.totals.seen), extended.own
    before, now = _last_reply(past.own), _last_reply(own)
    for entry in own:
        if isinstance(entry.event, ToolResult) and before < (entry.id or 0) < now:
            seen.update((version.path, version.stamp) for version in entry.event.seen)
    return replace(extended, totals=Totals(priced, unpriced, frozenset(keys), seen))


def _last_reply(entries: Sequence[Entry]) -> int:
    return next((entry.id or 0 for entry in latest(entries, _is(Reply))), 0)
