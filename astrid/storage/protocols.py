"""What a running session needs from storage. `sessions.py` implements it with SQLite, files and file locks.

tests/storage/test_contracts.py checks these promises against every implementation.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from astrid.protocol.events import Entry, Stored
from astrid.protocol.messages import Usage


class Totals(Struct, frozen=True):
    """What a log adds up to, where nearly every entry counts."""

    priced: Usage = Usage()
    unpriced: Usage = Usage()
    message_keys: frozenset[str] = frozenset()
    seen: dict[str, str] = {}  # by path, the stamp of each file as the main agent last saw it


class Bookmark(Struct, frozen=True):
    """What still matters of a log up to some entry. Stored entries never change, so it stays true."""

    made_by: str
    entries: tuple[int, ...]  # the ids of those that matter, in order. The last is where the bookmark lies
    undone: frozenset[int]  # those of them that a rewind has undone
    whole_from: int  # from this id on, they include every entry that is not undone
    totals: Totals


class Lease(Protocol):
    """The exclusive right to write to something. If its holder dies, another can acquire it."""

    def acquire(self) -> bool:
        """Returns False if another holds it, and does not wait. The holder may call it again. Blocks on I/O."""

    def release(self) -> None:
        """Does nothing unless this object holds the lease."""


class BlobStore(Protocol):
    """Content that is too big for an event, such as the whole of a long tool result."""

    def put(self, name: str, data: bytes) -> Path:
        """Stores all of it or raises `OSError`. Returns a private local file from which tools can read it. Blocks."""


class EventStore(Protocol):
    """One session's append-only log. A new session leaves no trace until its first event."""

    id: str
    title: str  # as of the last read or write
    folder: Path  # local space for the session's files, which is deleted with the session

    async def read(self) -> list[Entry]:
        """Every entry, in the order of their ids, which count from 1."""

    async def read_from_bookmark(self, made_by: str) -> tuple[Bookmark | None, list[Entry]]:
        """The bookmark, with the entries that it lists and all later ones. Without one by this maker, every entry."""

    async def set_bookmark(self, bookmark: Bookmark) -> None:
        """Replaces the log's bookmark. The store drops it if it ever replaces the entries, as a salvage does."""

    async def append(
        self, agent: str, parent: int | None, events: Sequence[Stored], branch: str, at: float | None
    ) -> list[Entry]:
        """Durably stores all of the events or none, each as the child of the one before.

        `branch` is the git branch, and `at` is when the events happened, if not now. This acquires the session's
        lease, and raises `SessionBusyError` if another holds it.
        """

    async def rename(self, text: str) -> str:
        """Sets the session's title, and returns it as it was stored: one short line."""

    async def workspace_total(self) -> tuple[float, int]:
        """The dollars and tokens spent by all of this workspace's sessions, deleted ones included."""

    def blobs(self, folder: Path) -> BlobStore:
        """The store whose blobs can be read in `folder`, which is inside the session's own."""

    def release(self) -> None:
        """Gives up the session's lease, so that another process can go on with it."""
