"""Where a session's events go: to the disk first, and only then to the listeners. Approvals go the same way.

Each event is made valid Unicode here, whatever file names it holds, so that any front end can write it out.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, overload

from astrid.protocol.errors import UsageError
from astrid.protocol.events import MAIN, Answer, Approval, Entry, Event, Picked, Question, Remark, Settled, Stored
from astrid.protocol.text import valid_throughout
from astrid.storage.protocols import EventStore

Listener = Callable[[Entry], None]
T = TypeVar("T")


class EventBus:
    def __init__(self, log: EventStore, branch: str) -> None:
        self.log = log
        self.branch = branch
        self.on_stored: Listener = lambda _: None  # updates the runtime's own state, before any listener is called
        self._listeners: list[Listener] = []
        self._heads: dict[str, int | None] = {}
        self._writing = asyncio.Lock()
        self._warnings: dict[str, Entry] = {}

    @property
    def saved(self) -> bool:
        return bool(self._heads)

    def subscribe(self, listener: Listener) -> None:
        self._listeners.append(listener)
        for warning in self._warnings.values():
            asyncio.get_running_loop().call_soon(listener, warning)

    def resume(self, entries: list[Entry]) -> None:
        self._heads |= {entry.agent: entry.id for entry in entries}

    def head(self, agent: str) -> int | None:
        return self._heads.get(agent)

    async def record(self, agent: str, *events: Stored, at: float | None = None) -> None:
        """`at` is when they happened, if not now."""
        await self._uninterrupted(self._write(agent, events, self._heads, at))

    async def record_under(self, agent: str, parent: int | None, *events: Stored) -> None:
        """Go on with an agent's history from another place than its head."""
        await self._uninterrupted(self._write(agent, events, {agent: parent}, None))

    async def _uninterrupted(self, write: Coroutine[None, None, None]) -> None:
        """Completes even if the caller is cancelled meanwhile, so that memory and disk agree."""
        writing = asyncio.create_task(write)
        try:
            await asyncio.shield(writing)
        except asyncio.CancelledError:
            await asyncio.shield(writing)
            raise

    def emit(self, agent: str, event: Event) -> None:
        """Send an event to the listeners without storing it."""
        self._publish(Entry(valid_throughout(event), agent))

    def warn_once(self, *texts: str) -> None:
        for text in texts:
            if text not in self._warnings:
                self._warnings[text] = Entry(Remark(valid_throughout(text), "warning"), MAIN)
                self._publish(self._warnings[text])

    async def in_thread(self, work: Callable[[Callable[[str], None]], T]) -> T:
        """Run blocking work, which is given a function to warn with. The warnings are sent when it is done."""
        warnings: list[str] = []
        result = await asyncio.to_thread(work, warnings.append)
        self.warn_once(*warnings)
        return result

    async def _write(
        self, agent: str, events: tuple[Stored, ...], heads: dict[str, int | None], at: float | None
    ) -> None:
        async with self._writing:
            entries = await self.log.append(agent, heads.get(agent), valid_throughout(events), self.branch, at)
            self.resume(entries)
            for entry in entries:
                self.on_stored(entry)
        for entry in entries:
            self._publish(entry)

    def _publish(self, entry: Entry) -> None:
        for listener in self._listeners:
            try:
                listener(entry)
            except Exception as error:  # a front end's fault must not break the session
                asyncio.get_running_loop().call_exception_handler({"message": "A listener failed", "exception": error})


class Approvals:
    """The open approvals and questions. Whoever asks awaits the answer."""

    def __init__(self, events: EventBus) -> None:
        self.queue = asyncio.Lock()  # one question at a time, since an answer may settle those behind it
        self._events = events
        self._open: dict[str, tuple[Approval | Question, asyncio.Future[Any]]] = {}

    @overload
    async def ask(self, agent: str, asked: Approval) -> Answer | None: ...
    @overload
    async def ask(self, agent: str, asked: Question) -> Picked: ...
    async def ask(self, agent: str, asked: Approval | Question) -> Answer | Picked | None:
        """None if it was withdrawn."""
        answer: asyncio.Future[Answer | Picked | None] = asyncio.get_running_loop().create_future()
        self._open[asked.id] = (asked, answer)
        try:
            self._events.emit(agent, asked)
            return await answer
        finally:
            del self._open[asked.id]
            self._events.emit(agent, Settled(asked.id))

    def withdraw(self, approval: Approval) -> None:
        """An answer that came first stands."""
        if approval.id in self._open and not (waiting := self._open[approval.id][1]).done():
            waiting.set_result(None)

    def answer(self, asked_id: str, answer: Answer | Picked) -> bool:
        """False if it comes too late, and is dropped."""
        if asked_id not in self._open:
            return False
        asked, waiting = self._open[asked_id]
        _check(asked, answer)
        if is_first := not waiting.done():
            waiting.set_result(answer)
        return is_first


def _check(asked: Approval | Question, answer: Answer | Picked) -> None:
    if isinstance(asked, Approval):
        if not isinstance(answer, Answer) or answer.scope not in (None, *asked.scopes):
            raise UsageError(f"This approval takes {', '.join(asked.scopes)} or a denial.")
        if answer.stop_asking and not (asked.offers_to_stop_asking and answer.scope):
            raise UsageError("Only a yes to an approval that offers it can stop the asking.")
        if len(answer.following) not in (0, len(asked.following)):
            raise UsageError(f"{len(asked.following)} calls follow this one. Answer all of them, or none.")
        for later, given in zip(asked.following, answer.following, strict=False):
            _check(later, given)
    elif not isinstance(answer, Picked) or not set(answer.options) <= set(range(len(asked.options))):
        raise UsageError(f"This question takes one of its {len(asked.options)} options, or your own words.")
    elif len(answer.options) > 1 and not asked.several:
        raise UsageError("This question takes a single option.")
