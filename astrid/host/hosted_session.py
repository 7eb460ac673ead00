"""An open session as the host keeps it: its events go to the clients, and a late client can catch up."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, cast

import msgspec
from msgspec.structs import asdict

from astrid.host.connection import ClientConnection
from astrid.host.idling import IdleWatch
from astrid.host.listener import Listener
from astrid.host.live_state import ACTIVITY_LENGTH, DETACHED_FILE, LiveState
from astrid.host.programs import AnswerSchema, checked_schema
from astrid.host.prompt import PromptService
from astrid.host.unread import UnreadMessages
from astrid.plugins.interfaces import ChangeBrowser
from astrid.protocol import requests
from astrid.protocol.errors import DisconnectedError
from astrid.protocol.events import MAIN, Answer, Approval, Entry, Outcome, Picked, Spent, Status
from astrid.protocol.messages import Plan, Reply, ToolResult
from astrid.protocol.requests import TurnResult
from astrid.protocol.text import valid, valid_throughout
from astrid.protocol.updates import AgentFolder, Alerts, Cursor, SessionClosed, SessionState, Snapshot, ToolInfo, Update
from astrid.protocol.wording import cost_of, excerpt
from astrid.runtime.session import Session
from astrid.util.files import write_atomically

_TERMINALS = ("terminal", "dashboard")  # the clients that the user types into themselves
_NOT_KEPT = ("sandbox", "model", "mode", "effort", "budget")  # nothing may store a waiver, and the log has the rest


class HostedSession:
    def __init__(
        self,
        session: Session,
        broadcast: Callable[[Update], None],
        listener: Listener,
        is_kept_open: Callable[[], bool],
    ) -> None:
        self._listener, self._is_kept_open, self._listening = listener, is_kept_open, False
        self.session, self._prompts = session, PromptService(session)
        self._closing: asyncio.Task[None] | None = None
        self._broadcast = broadcast
        self._subscribed = False
        self._live = LiveState()
        self.unread = UnreadMessages(session, broadcast)
        self.idle = IdleWatch(session, self._live, lambda: self.closed)
        self._folders: dict[str, AgentFolder] = {}
        self._status, self._answer = session.status, ""
        self._scheduler: asyncio.Task[None] | None = None
        self._enforcing: asyncio.Task[tuple[Outcome, Any]] | None = None

    @property
    def closed(self) -> bool:
        return self._closing is not None

    @property
    def open_session(self) -> Session:
        if self.closed:
            raise DisconnectedError("This session is closed. Start or load one.")
        return self.session

    @property
    def was_detached(self) -> bool:
        return (self.session.log.folder / DETACHED_FILE).exists()

    def begin(self) -> None:
        """Once the session before it has given up the socket."""
        if self.session.saved:
            self._listen()

    async def mark_detached(self) -> None:
        flags = {name: value for name, value in self.session.options.flags.items() if name not in _NOT_KEPT}
        with contextlib.suppress(OSError):  # a full disk stops the session itself, with a better message
            path = self.session.log.folder / DETACHED_FILE
            await asyncio.to_thread(write_atomically, path, msgspec.json.encode(flags), 0o600)

    async def stop(self) -> None:
        session = self.open_session
        session.cancel()
        jobs = (job for agent in session.agents.values() for job in agent.tool_context.jobs.all.values())
        await asyncio.gather(*(job.stop("the user") for job in jobs if job.running))
        await session.until(lambda: not session.status.working)

    def subscribe(self, schedules: bool) -> None:
        """Send the session's events to the clients from now on, and perhaps run its schedules."""
        session = self.open_session
        if not self._subscribed:
            self._subscribed = True
            session.subscribe(self._forward)
        if schedules and not self._scheduler:
            self._scheduler = asyncio.create_task(self._serve())

    async def handle(self, client: ClientConnection, request: requests.Request[Any]) -> object:
        match request:
            case requests.SendMessage():
                await self._send(client, request)
            case requests.AttachDocuments(documents):
                await self.open_session.attach(documents)
            case requests.WaitForTurn():
                return await self._wait()
            case requests.CancelTurn():
                self.session.cancel()
            case requests.TakeBack():
                return self.unread.take_back(client)
            case requests.Respond():
                return self._respond(client, request)
            case requests.Describe():
                return await self._describe()
            case requests.GetTranscript():
                return await self.open_session.transcript()
            case _ if isinstance(request, requests.ChangesRequest) and (found := self.session.plugins(ChangeBrowser)):
                return await found[0].browse(self.open_session, request)
            case requests.OpenDraft(restore):
                client.release_draft()
                client.draft = await self._prompts.open_draft(restore)
                return await asyncio.to_thread(client.draft.read) if client.draft else requests.SavedDraft()
            case requests.SaveDraft(draft):
                await self._prompts.save_draft(client.draft, draft)
            case _:
                return await self._prompts.handle(request)
        return None

    async def history(self, wanted: str) -> tuple[list[Entry], int]:
        """The stored entries for a client that attaches, and the id of the last one that is left out."""
        if wanted == "none":
            return [], 0
        session = self.session
        if wanted == "recent" and (tail := session.recent.tail(session.agents)):
            return tail
        entries = [] if session.recent.is_whole else await session.transcript()
        last = last_id(entries)  # more may have been stored while that was read
        return entries + [entry for entry in session.recent.entries if (entry.id or 0) > last], 0

    def snapshot(self, entries: Sequence[Entry], after: Cursor | None = None) -> Snapshot:
        session, settings = self.session, self.session.settings
        alerts = Alerts(**asdict(settings.attention))
        tools = {name: ToolInfo(tool.label, tool.kind) for name, tool in session.tools.items()}
        workspace, limit = session.options.workspace, settings.limits.prompt_bytes
        state = SessionState(session.id, workspace, session.saved, session.status, alerts, limit, tools)
        # A cursor is no use once the session was switched, or rewound to before it.
        known = after.entry if after and after.session == session.id else 0
        if continues := any(entry.id == known for entry in reversed(entries)):
            entries = [entry for entry in entries if (entry.id or 0) > known]
        live, folders = self._live, self._folders.values()
        warnings, asked = tuple(live.warnings.values()), tuple(live.asked.values())
        return Snapshot(state, tuple(entries), warnings, asked, (), (*folders, *live.in_progress), continues)

    def send_status(self) -> None:
        """So that a client's status is up to date when it gets a response."""
        if not self.closed:
            self._forward(Entry(self.session.status, MAIN))

    def enforce(self, schema: AnswerSchema | None) -> None:
        """Hold the answer of the turn that has just started to a schema, or to none."""
        if self._enforcing:
            self._enforcing.cancel()
        self._answer = ""
        self._enforcing = asyncio.create_task(schema.enforce(self.session, lambda: self._answer)) if schema else None

    def note_driver(self, client: ClientConnection) -> None:
        """Call before a message or command. Work that a chat or a script has steered stays theirs until it ends."""
        session = self.open_session
        at_terminal = client.info.name in _TERMINALS
        session.driven_by_terminal = at_terminal and (session.driven_by_terminal or not session.status.working)

    async def close(self) -> None:
        """It goes on even if its caller is cancelled, and every caller waits for the end."""
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def _serve(self) -> None:
        try:
            await self.session.serve()
        except Exception as error:
            self.session.warn(f"Schedules have stopped in this session: {error!r}. Resume it to start them again.")

    async def _close(self) -> None:
        session = self.session
        self._listener.stop()  # before the lease is given up, or this could remove the next holder's socket
        session.changed()
        self.idle.news.set()
        if self._scheduler:
            self._scheduler.cancel()
            await asyncio.wait([self._scheduler])
        await session.close()
        if session.saved and not session.options.scripted:
            usage = session.status.usage
            farewell = f"{usage.tokens:,} tokens, {cost_of(usage)}. To go on: astrid --resume {session.id}"
            self._broadcast(SessionClosed(farewell))
        self._broadcast = lambda _: None

    async def _send(self, client: ClientConnection, request: requests.SendMessage) -> None:
        schema = await checked_schema(request.schema)
        steering = self.open_session.status.working
        self.subscribe(schedules=False)  # or an approval of this turn would reach nobody
        self.note_driver(client)
        self.session.send(request.text, request.images, request.key, request.queue, request.relayed)
        self.unread.note_sender(client)
        self.unread.sent += 1
        if schema or not steering:
            self.enforce(schema)
        self.send_status()

    def _respond(self, client: ClientConnection, request: requests.Respond) -> bool:
        asked, answer = self._live.asked.get(request.id), cast(Answer, request.answer)
        if not self.session.answer(request.id, answer):  # it refuses None, like any answer of the wrong kind
            return False
        assert asked
        given: Answer | Picked = answer
        if isinstance(given, Answer):
            detail = f"allow ({given.scope})" if given.scope else "deny"
        else:
            detail = f"options {[index + 1 for index in given.options]}"
        by = self.session.clean(f"{request.by[:200]} through {client.info.name}" if request.by else client.info.name)
        call_id = asked.event.call_id if isinstance(asked.event, Approval) else ""
        self.session.audit("answer", agent=asked.agent, call_id=call_id, by=by, detail=f"{detail} from {by}")
        return True

    async def _describe(self) -> requests.LiveSummary:
        will_wake = await self.idle.will_wake()
        state: requests.State = (
            "needs_you" if self._live.asked else "working" if self.session.status.working else "idle"
        )
        activity = excerpt(self.session.clean(self._live.activity), ACTIVITY_LENGTH)
        return requests.LiveSummary("closed" if self.closed else state, activity, will_wake)

    def _listen(self) -> None:
        if not (self._listening or self.closed):
            self._listening = True
            try:
                self._listener.start(self.session.home, self.session.id)
            except OSError as error:
                self.session.warn(f"Other terminals cannot reach this session, as it has no socket: {error}.")

    async def _wait(self) -> TurnResult:
        while enforcing := self._enforcing:
            await asyncio.wait([enforcing])
            if not enforcing.cancelled():  # or else a later message has replaced it
                break
        outcome, data = enforcing.result() if enforcing else (await self.session.wait(), None)
        self.send_status()
        return TurnResult(valid_throughout(outcome), data)

    def _forward(self, entry: Entry) -> None:
        if isinstance(event := entry.event, Status):
            if event == self._status:
                return
            if event.busy and not self._status.busy and self._enforcing and self._enforcing.done():
                self._enforcing = None  # its result is that of an earlier turn
            self._status = event
        self._remember(entry)
        self._broadcast(entry)
        if isinstance(event, Reply | Spent):
            self.send_status()  # a program that reads the usage when it sees a reply finds that reply counted
        elif isinstance(event, Outcome) and event.stop != "done" and entry.agent == MAIN and not self.closed:
            if self._is_kept_open():
                self.unread.give_back()
            elif event.stop != "cancelled":
                self.unread.try_again()

    def _remember(self, entry: Entry) -> None:
        self.idle.news.set()
        if entry.id:
            self._listen()
        self._live.apply(entry)
        match event := entry.event:
            case Reply() if entry.agent == MAIN:
                self._answer = event.text
            case Reply():
                self._send_folder(entry.agent)
            case ToolResult(details=Plan(text)):
                self._answer = text
            case Outcome():
                self._folders.pop(entry.agent, None)

    def _send_folder(self, agent_id: str) -> None:
        if agent_id not in self._folders and (agent := self.session.agents.get(agent_id)):
            self._folders[agent_id] = AgentFolder(agent_id, valid(str(agent.tool_context.root)))
            self._broadcast(self._folders[agent_id])


def last_id(entries: Sequence[Entry]) -> int:
    return (entries[-1].id or 0) if entries else 0
