"""The client for a session in the cluster, whether it is queued, on a worker, between two, or finished.

While a worker has the session, requests go through the tunnel. At other times the stored log is shown, and a message
becomes a task. Its listener sees one unbroken session.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from astrid.host import wire
from astrid.host.cluster import queue, sending, tunnel
from astrid.host.cluster.connection import Cluster
from astrid.host.cluster.listing import current_summary, stored_entries, stored_state
from astrid.host.cluster.tunnel_rules import COMMANDS, ShownDigests, as_offered, permitted
from astrid.host.socket_client import SocketClient
from astrid.protocol import requests
from astrid.protocol.dialogs import Quit, ShowDashboard
from astrid.protocol.errors import AstridError, DisconnectedError, UnreachableError, UsageError
from astrid.protocol.events import MAIN, Approval, Entry, Question, Remark, Settled
from astrid.protocol.requests import ClientInfo, Request, SessionSummary
from astrid.protocol.updates import (
    Cursor,
    Detached,
    Disconnected,
    Ending,
    SessionClosed,
    Snapshot,
    TranscriptReplaced,
    Update,
    UpdateListener,
)
from astrid.runtime.session import Session
from astrid.util.tasks import cancel_all

T = TypeVar("T")
LOOK_SECONDS = 0.5  # between two looks for a worker
_IDLE_SECONDS = 5  # a worker may keep a session open after its turn, as for a job
_OWN_COMMANDS = {"exit": Quit(), "quit": Quit(), "detach": Quit(), "dashboard": ShowDashboard()}
# Drafts and earlier prompts are kept in a home, and the worker's is not the user's.
_OWN_ANSWERS: dict[type, object] = {
    **dict.fromkeys([requests.Activate, requests.SaveDraft, requests.AddToHistory]),
    **dict.fromkeys([requests.GetHistory, requests.ListModels], ()),
    requests.OpenDraft: requests.SavedDraft(),
}
_EMPTY_WITHOUT_WORKER = (requests.ListCommands, requests.CompleteMention, requests.CompleteArgument, requests.TakeBack)


class RemoteClient:
    def __init__(
        self, cluster: Cluster, summary: SessionSummary, info: ClientInfo, stays: bool, unsent: Session | None = None
    ) -> None:
        """It takes over `cluster`. If it `stays`, it outlasts the session's end, and a message starts that again.

        For a new session, `unsent` has the workspace that goes with the first message.
        """
        self._cluster, self._summary, self._info, self._stays, self._unsent = cluster, summary, info, stays, unsent
        self._id, self._shown = summary.id, ShownDigests()
        self._link: SocketClient | None = None
        self._listener: UpdateListener | None = None
        self._cursor, self._asked = 0, set[str]()  # what the listener has: its last stored entry, and open questions
        self._changed = asyncio.Condition()  # held while the link is replaced
        self._following: asyncio.Task[None] | None = None
        self._ended = False
        self._furthest = 0  # the last stored entry that it has ever seen

    async def start(self) -> None:
        await self._reconnect()
        self._following = asyncio.create_task(self._follow())

    async def attach(self, after: Cursor | None, listener: UpdateListener) -> Snapshot:
        async with self._changed:
            self._cursor, snapshot = after.entry if after and after.session == self._id else 0, None
            with contextlib.suppress(DisconnectedError):
                snapshot = await self._link.attach(after, self._on_update) if self._link else None
            snapshot = snapshot or await self._stored_snapshot()
            self._listener = listener
            self._note(snapshot)
        if self._ended:
            asyncio.get_running_loop().call_soon(self._tell_of_end)
        return replace(snapshot, asked=tuple(map(as_offered, snapshot.asked)))

    async def request(self, message: Request[T]) -> T:
        return cast(T, await self._answer(message))

    async def close(self) -> list[str]:
        self._listener = None
        if self._following:
            await cancel_all([self._following])
        if link := self._link:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(link.close(), tunnel.BEAT_SECONDS)
        await self._cluster.close()
        return []

    async def _answer(self, request: Request[Any]) -> object:
        match request:
            case _ if type(request) in _OWN_ANSWERS:
                return _OWN_ANSWERS[type(request)]
            case requests.RunCommand(text) if view := _OWN_COMMANDS.get(text.strip().lower().removeprefix("/")):
                return view
            case requests.CompleteArgument(command) if command not in COMMANDS:
                return []
            case requests.Leave():
                self._tell(Detached(f"The session is in the cluster. To come back: astrid attach {self._id}"))
                return []
            case requests.WaitForTurn():
                return await self._wait()
            case requests.StopSession() | requests.CancelTurn():
                await self._until_served_or_unowned()
        request = permitted(request)  # a message gets its key here, so that sending it again does no harm
        if len(wire.encode(request)) > tunnel.LINE_BYTES:
            raise UsageError(f"That is over the limit of {tunnel.LINE_BYTES:,} bytes for a session on a worker.")
        with contextlib.suppress(DisconnectedError):
            if self._link:
                found = await self._link.request(request)
                if isinstance(request, requests.ListCommands):
                    return [command for command in found if command.name in COMMANDS | _OWN_COMMANDS.keys()]
                return found
        return await self._answer_without_worker(request)

    async def _answer_without_worker(self, request: Request[Any]) -> object:
        match request:
            case requests.SendMessage(images=(), schema=None):
                await self._queue(request)
            case requests.StopSession() | requests.CancelTurn():
                if not self._unsent and (await current_summary(self._cluster, self._id)).state != "closed":
                    await queue.cancel(self._cluster, self._id)
            case requests.Describe():
                return requests.LiveSummary(self._summary.state, self._summary.activity)
            case requests.GetTranscript():
                return await stored_entries(self._cluster, self._summary)
            case requests.Respond():
                return False
            case _ if isinstance(request, _EMPTY_WITHOUT_WORKER):
                return []
            case _:
                raise UsageError("No worker has this session just now, so it can only be sent a message, as text.")
        return None

    async def _queue(self, request: requests.SendMessage) -> None:
        task = sending.message(self._id, requests.checked_prompt(request.text, tunnel.LINE_BYTES), request.key)
        if self._unsent:
            first = await sending.with_workspace(self._cluster, self._unsent, lambda *_: None)
            task = replace(first, session=task.session, key=task.key, text=task.text)
        async with self._changed:
            await queue.submit(self._cluster, replace(task, after=self._furthest))
            self._unsent, self._summary = None, replace(self._summary, state="queued")
        self._tell(Entry(Remark("Queued for a worker."), MAIN))

    async def _until_served_or_unowned(self) -> None:
        """A worker that is still opening the session would not notice that its task was called off."""
        while not (self._link or self._ended) and await queue.owner(self._cluster, self._id):
            await asyncio.sleep(LOOK_SECONDS)

    async def _wait(self) -> requests.TurnResult:
        """A turn outlasts its worker, and its files are stored only once the worker lets go, so it waits for that."""
        while self._link or self._summary.state != "closed":
            try:
                async with asyncio.timeout(_IDLE_SECONDS), self._changed:
                    await self._changed.wait_for(lambda: not self._link and self._summary.state == "closed")
            except TimeoutError:
                with contextlib.suppress(UsageError):  # the link broke, or this worker has had no turn
                    if (link := self._link) and (await link.request(requests.Describe())).state == "idle":
                        return await link.request(requests.WaitForTurn())
        raise DisconnectedError(f"Session {self._id} has finished.")

    async def _follow(self) -> None:
        warned = False
        while not self._ended:
            await (self._link.wait_closed() if self._link else asyncio.sleep(LOOK_SECONDS))
            try:
                await self._reconnect()
                warned = False
            except UnreachableError as error:
                if not warned:
                    self._tell(Entry(Remark(f"{error} Trying again.", "warning"), MAIN))
                warned = True
            except AstridError as error:
                self._ended, self._summary = True, replace(self._summary, state="closed")
                self._tell(Disconnected(str(error)))
                return
        self._tell_of_end()

    async def _reconnect(self) -> None:
        async with self._changed:
            self._link, before = None, self._summary
            for asked in list(self._asked):  # the next snapshot has those that are still open
                self._tell(Entry(Settled(asked), MAIN))
            if self._unsent:
                return
            if link := await tunnel.connect(self._cluster, self._id, self._info, self._shown):
                self._link, self._summary = link, replace(before, state="working")
                with contextlib.suppress(DisconnectedError):
                    if self._listener:
                        self._catch_up(await link.attach(Cursor(self._id, self._cursor), self._on_update))
                return
            self._summary = await current_summary(self._cluster, self._id)
            try:
                if self._listener and self._summary != before:
                    self._catch_up(await self._stored_snapshot())
            except AstridError:
                self._summary = before  # so that it is tried again
                raise
            self._ended = self._summary.state == "closed" and not self._stays
            self._changed.notify_all()

    async def _stored_snapshot(self) -> Snapshot:
        entries = [] if self._info.history == "none" else await stored_entries(self._cluster, self._summary)
        state = await asyncio.to_thread(stored_state, self._summary, entries)
        if continues := any(entry.id == self._cursor for entry in entries):
            entries = [entry for entry in entries if (entry.id or self._cursor + 1) > self._cursor]
        waits = self._summary.state == "queued" and not self._listener
        notes = (Entry(Remark("Queued for a worker."), MAIN),) * waits
        return Snapshot(state, tuple(entries), notes, continues=continues)

    def _catch_up(self, snapshot: Snapshot) -> None:
        if self._cursor and not snapshot.continues and snapshot.entries:  # its last worker died with steps unstored
            self._tell(TranscriptReplaced(snapshot.entries))
            snapshot = replace(snapshot, entries=())
        status: Sequence[Update] = [Entry(snapshot.session.status, MAIN)] if snapshot.session else []
        for update in (*snapshot.entries, *status, *snapshot.in_progress, *snapshot.asked):
            self._tell(update)

    def _on_update(self, update: Update) -> None:
        if not isinstance(update, Ending):  # to a worker, a handover is an end too
            self._tell(update)

    def _tell(self, update: Update) -> None:
        if self._listener:
            self._note(update)
            self._listener(as_offered(update) if isinstance(update, Entry) else update)

    def _note(self, update: Update) -> None:
        match update:
            case Snapshot(entries=entries) | TranscriptReplaced(entries):
                for entry in (*entries[-1:], *getattr(update, "asked", ())):
                    self._note(entry)
            case Entry(Approval(id=asked) | Question(id=asked)):
                self._asked.add(asked)
            case Entry(Settled(asked)):
                self._asked.discard(asked)
            case Entry(id=int(number)):
                self._cursor, self._furthest = number, max(number, self._furthest)

    def _tell_of_end(self) -> None:
        self._tell(SessionClosed(f"To bring it home: astrid sessions pull {self._id}"))
        self._tell(Disconnected(f"Session {self._id} has finished."))
