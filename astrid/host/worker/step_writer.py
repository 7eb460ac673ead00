"""Writes a session's steps to the bucket while a worker owns it, and waits out the servers' outages."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from pathlib import Path
from time import time
from typing import Any, TypeVar

from msgspec.structs import replace

from astrid.host.cluster.connection import Cluster
from astrid.host.cluster.log import SupersededError, append_step, next_step
from astrid.host.cluster.queue import note_step
from astrid.host.cluster.records import ChangedFile, Step, step_key
from astrid.protocol.errors import UnreachableError
from astrid.protocol.events import Entry, Spent, Stored
from astrid.protocol.messages import Prefix, Reply
from astrid.storage.protocols import BlobStore, Bookmark, EventStore

T = TypeVar("T")
RETRY_SECONDS = 0.5
CHANGES_IN_A_STEP = 20_000  # more get steps of their own, which keeps each well within `STEP_BYTES`


async def retry_until_reachable(work: Callable[[], Awaitable[T]]) -> T:
    """Tries until the servers can be reached."""
    while True:
        try:
            return await work()
        except UnreachableError:
            await asyncio.sleep(RETRY_SECONDS)


class StepWriter:
    """Once `ended` is set, it writes nothing more."""

    def __init__(self, cluster: Cluster, blank: Step, secrets: Collection[bytes]) -> None:
        """`blank` is the next step, with the token and the worker's name."""
        self._cluster, self._next, self._secrets = cluster, blank, secrets
        self._writing = asyncio.Lock()
        self.worker, self.last_kind = blank.worker, ""
        self.ended = asyncio.Event()
        self.connected = asyncio.Event()  # cleared while the lease cannot be renewed
        self.connected.set()
        self.audit: list[dict[str, Any]] = []  # for the next step
        self.collect: Callable[[], Awaitable[tuple[ChangedFile, ...]]] | None = None

    @property
    def written(self) -> int:
        return self._next.number - 1

    async def write(self, *, with_files: bool = False, is_last: bool = False, **fields: Any) -> None:
        """Takes a step's fields. Raises `SupersededError` if the session is not this worker's any more."""
        async with self._writing:
            collect = self.collect if with_files else None
            changes = await self._while_owned(collect) if collect else ()
            while len(changes) > CHANGES_IN_A_STEP:
                await self._append(replace(self._next, changes=changes[:CHANGES_IN_A_STEP]))
                changes = changes[CHANGES_IN_A_STEP:]
            step, self.audit = replace(self._next, changes=changes, audit=tuple(self.audit), **fields), []
            await self._append(step)
            if is_last:
                self.ended.set()

    async def _append(self, step: Step) -> None:
        stored = await self._while_owned(lambda: append_step(self._cluster, step, self._secrets))
        self._next = replace(next_step(step.session, stored), token=step.token, worker=step.worker)
        self.last_kind = step.kind
        await note_step(self._cluster, step.session, step.number)

    async def check(self) -> None:
        """Finds out whether another worker has taken over, without waiting for the next write to fail."""
        step = self._next
        taken = await self._cluster.bucket.has(step_key(step.session, step.number))
        if taken and step is self._next and not self._writing.locked():
            self.ended.set()

    async def _while_owned(self, work: Callable[[], Awaitable[T]]) -> T:
        while not self.ended.is_set():
            try:
                if self.connected.is_set():
                    return await work()
            except SupersededError:
                self.ended.set()
                raise
            except UnreachableError:
                pass
            await asyncio.sleep(RETRY_SECONDS)
        raise SupersededError(f"Session {self._next.session} goes on elsewhere.")


class ReplicatedEventStore(EventStore):
    """Each append is a step in the bucket before it is in the local store."""

    def __init__(self, local: EventStore, writer: StepWriter, count: int, closing: asyncio.Event) -> None:
        """`count` is that of the entries so far. `closing` is set once no client can hear of the session any more."""
        self.id, self.folder, self.title = local.id, local.folder, local.title
        self._local, self._writer, self._count, self._closing = local, writer, count, closing

    async def read(self) -> list[Entry]:
        entries = await self._local.read()
        self.title = self._local.title
        return entries

    async def read_from_bookmark(self, made_by: str) -> tuple[Bookmark | None, list[Entry]]:
        return await self._local.read_from_bookmark(made_by)

    async def set_bookmark(self, bookmark: Bookmark) -> None:
        await self._local.set_bookmark(bookmark)

    async def append(
        self, agent: str, parent: int | None, events: Sequence[Stored], branch: str, at: float | None
    ) -> list[Entry]:
        at, ids = at or time(), range(self._count + 1, self._count + 1 + len(events))
        entries = tuple(Entry(it, agent, n, up, at) for it, n, up in zip(events, ids, [parent, *ids], strict=False))
        with_files = not all(isinstance(event, Reply | Prefix | Spent) for event in events)
        try:
            await self._writer.write(entries=entries, with_files=with_files)
        except SupersededError:
            await self._closing.wait()  # or a client would take this error for the end of the turn
            raise
        self._count += len(events)
        try:
            stored = await self._local.append(agent, parent, events, branch, at)
        except Exception:
            self._writer.ended.set()  # the two stores differ now, so the session must be opened afresh
            raise
        self.title = self._local.title
        return stored

    async def rename(self, text: str) -> str:
        self.title = await self._local.rename(text)
        return self.title

    async def workspace_total(self) -> tuple[float, int]:
        return await self._local.workspace_total()

    def blobs(self, folder: Path) -> BlobStore:
        return self._local.blobs(folder)

    def release(self) -> None:
        self._local.release()
