"""One session's checkpoints. A thread of their own does the work in order, so the event loop never waits on a disk."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from astrid.config.settings import CheckpointSettings
from astrid.core.errors import AstridError
from astrid.core.tools import Intend
from astrid.store.checkpoints import history
from astrid.store.checkpoints.owners import abandoned
from astrid.store.checkpoints.states import locate, look
from astrid.store.checkpoints.store import Store, explained, store_path
from astrid.store.checkpoints.types import FileChange, Plan, Restored, Step

if TYPE_CHECKING:
    from astrid.store.checkpoints.journal import Kind
    from astrid.store.checkpoints.rewind import Rewinder

T = TypeVar("T")
TURN_SECONDS = 30  # how long an edit waits for another of the same file, whose astrid may be suspended


class Checkpoints:
    """`since_turn` always includes that turn."""

    def __init__(
        self,
        home: Path,
        workspace: Path,
        session_id: str,
        settings: CheckpointSettings,
        is_secret: Callable[[Path], bool],
        extra: tuple[Path, ...],
        warn: Callable[[str], None],
    ) -> None:
        self._home = home
        self._workspace = workspace
        self._session = session_id
        self._settings = settings
        self._is_secret = is_secret
        self._extra = extra
        self._warn = warn
        self._path = store_path(home, workspace)
        self._thread = ThreadPoolExecutor(1, "astrid-checkpoints")
        self._opened: Rewinder | None = None
        self._warnings: list[str] = []
        self._closed = False

    def step(
        self, turn: int, call_id: str, label: str, paths: tuple[Path, ...] | None
    ) -> AbstractAsyncContextManager[Intend]:
        """Around one action that can write: a file tool with its `paths`, or a command with None."""
        return self._around("command" if paths is None else "edit", turn, call_id, label, paths or ())

    def job(self, turn: int, call_id: str, label: str) -> AbstractAsyncContextManager[Intend]:
        """Around a background job's whole life."""
        return self._around("job", turn, call_id, label, ())

    def holds(self, path: Path) -> bool:
        """Whether a rewind could bring back everything at or under a path. Blocks, so call it from a thread."""
        place = locate(self._workspace / path)
        if look(place) is None:
            return True
        try:
            return self._thread.submit(lambda: self._transact(lambda rewinder: rewinder.journal.holds(place))).result()
        except AstridError:
            return False

    async def recover(self) -> None:
        """Tidy up after any astrid that was killed in this workspace."""
        if await asyncio.to_thread(abandoned, self._path) and not self._closed:
            await self._query(lambda rewinder: rewinder.journal.recover(), None)

    async def steps(self, since_turn: int = 0) -> list[Step]:
        """Those that changed something which has not been rewound."""
        return await self._query(lambda rewinder: rewinder.steps(since_turn), [])

    async def changes(self, since_turn: int = 0) -> list[FileChange]:
        return await self._query(lambda rewinder: rewinder.changes(since_turn), [])

    async def files(self, since_turn: int) -> list[str]:
        """The names of the files that the agent surely left changed. Reads no contents."""
        return await self._query(lambda rewinder: rewinder.files(since_turn), [])

    async def plan(self, since_turn: int) -> Plan:
        return await self._query(lambda rewinder: rewinder.plan(since_turn), Plan([]))

    async def plan_undo(self, restored_id: int) -> Plan:
        return await self._query(lambda rewinder: rewinder.plan_undo(restored_id), Plan([]))

    async def restore(self, plan: Plan, chosen: set[str]) -> Restored:
        def work() -> Restored:
            with explained(self._path):
                return self._open().restore(plan, chosen)

        return await self._wait(self._thread.submit(work))

    async def copy_from(self, other_session_id: str) -> None:
        def copy(rewinder: Rewinder) -> None:
            rewinder.journal.settle()
            history.copy_session(rewinder.journal.store, other_session_id, self._session)

        await self._query(copy, None)

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            closing = self._thread.submit(self._close)
            self._thread.shutdown(wait=False)
            await asyncio.shield(self._wait(closing))

    @asynccontextmanager
    async def _around(
        self, kind: Kind, turn: int, call_id: str, label: str, paths: tuple[Path, ...]
    ) -> AsyncIterator[Intend]:
        opened: list[tuple[Rewinder, int]] = []
        deadline = time.monotonic() + TURN_SECONDS

        def begin(rewinder: Rewinder) -> tuple[Rewinder, int] | None:
            # A file tool may replace a link or write through it.
            named = {place(self._workspace / path) for path in paths for place in (locate, os.path.realpath)}
            # Edits that overlapped could overwrite each other, and each would be taken for the other's.
            if named and rewinder.journal.is_being_edited(named) and time.monotonic() < deadline:
                return None
            return rewinder, rewinder.journal.begin(kind, turn, call_id, label, named)

        def try_to_begin() -> bool:
            if begun := self._transact(begin):
                opened.append(begun)
            return bool(begun)

        def intend(contents: Mapping[Path, bytes | None]) -> None:
            rewinder, step = opened[0]
            if self._is_current(rewinder):
                with explained(self._path), rewinder.journal.transaction():
                    rewinder.journal.intend(step, contents)

        def end(ended: int) -> None:
            if opened:
                self._end(*opened[0], ended)
            if self._warnings and not loop.is_closed():
                loop.call_soon_threadsafe(self._pass_on_warnings)

        loop = asyncio.get_running_loop()
        try:
            while not await self._wait(self._thread.submit(try_to_begin)):
                await asyncio.sleep(0.01)
            yield lambda contents: self._wait(self._thread.submit(intend, contents))
        finally:
            if not self._closed:
                self._thread.submit(end, time.time_ns())

    async def _query(self, work: Callable[[Rewinder], T], nothing: T) -> T:
        """A workspace where nothing was ever written gets no store."""
        return await self._wait(
            self._thread.submit(lambda: self._transact(work) if os.path.exists(self._path) else nothing)
        )

    async def _wait(self, work: Future[T]) -> T:
        try:
            return await asyncio.wrap_future(work)
        finally:
            self._pass_on_warnings()

    def _pass_on_warnings(self) -> None:
        while self._warnings:
            self._warn(self._warnings.pop(0))

    # The rest runs on the thread.

    def _open(self) -> Rewinder:
        if self._opened and not self._is_current(self._opened):
            self._opened.journal.close()
            self._opened = None
        if not self._opened:
            # Imported here, off the launch path.
            from astrid.store.checkpoints.journal import Journal
            from astrid.store.checkpoints.rewind import Rewinder

            roots = (self._workspace, *self._extra)
            store = Store(self._path, self._warnings.append)
            journal = Journal(store, self._home, roots, self._session, self._settings, self._warnings.append)
            self._opened = Rewinder(journal, self._workspace, self._settings.file_bytes, self._is_secret)
        return self._opened

    def _is_current(self, rewinder: Rewinder) -> bool:
        """A store that was set aside takes its open steps with it."""
        return rewinder is self._opened and not rewinder.journal.store.gone

    def _transact(self, work: Callable[[Rewinder], T]) -> T:
        def attempt() -> T:
            with explained(self._path), (rewinder := self._open()).journal.transaction():
                return work(rewinder)

        existed = os.path.exists(self._path)
        try:
            return attempt()
        except AstridError:
            if existed and not os.path.exists(self._path):  # it has just been set aside
                return attempt()
            raise

    def _end(self, rewinder: Rewinder, step: int, ended: int) -> None:
        """A step that cannot be closed is treated as a killed one at the next use."""
        if not self._is_current(rewinder):
            return
        journal = rewinder.journal
        journal.ended[step] = ended
        try:
            with explained(self._path), journal.transaction():
                journal.end(step)
        except AstridError as error:
            self._warnings.append(str(error))
        finally:
            journal.running.discard(step)
            del journal.ended[step]

    def _close(self) -> None:
        if self._opened:
            for step in sorted(self._opened.journal.running):
                self._end(self._opened, step, time.time_ns())
            self._opened.journal.close()
