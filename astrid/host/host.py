"""The host: it opens, switches and closes a session, runs its schedules, and serves any number of clients."""

import asyncio
import ctypes
import gc
import socket
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

from msgspec.structs import asdict, replace

from astrid import plugins
from astrid.config.home import astrid_home
from astrid.host.address import listening
from astrid.host.cluster_upkeep import Upkeep
from astrid.host.connection import DEMO, LOCAL, ClientConnection, ask_attach_or_fork, ask_key, ask_trust, open_asking
from astrid.host.hosted_session import HostedSession, last_id
from astrid.host.listener import Listener
from astrid.host.programs import ScriptedModel, checked_schema, function_tools
from astrid.protocol import requests
from astrid.protocol.dialogs import AttachTo, Quit, Reload, ShowText, View
from astrid.protocol.errors import DisconnectedError, UsageError
from astrid.protocol.events import MAIN, Delta, Entry, Outcome, Remark
from astrid.protocol.messages import History, Reply
from astrid.protocol.requests import ClientInfo, Leaving, Request, SavedSession
from astrid.protocol.text import valid, valid_throughout
from astrid.protocol.updates import (
    CommandStarted,
    Cursor,
    Detached,
    Snapshot,
    TranscriptReplaced,
    Update,
    UpdateListener,
)
from astrid.runtime.commands import CommandContext, is_slow, run_command
from astrid.runtime.options import Options
from astrid.runtime.session import Session
from astrid.runtime.startup import saved_sessions
from astrid.storage.sessions import is_open
from astrid.util.tasks import cancel_all

_COLLECT_AFTER_SECONDS = 1  # a turn's end, by when the clients have had it
_NEEDS_TERMINAL = "That command needs a terminal. Use `astrid login`, --resume ID or --fork instead."


class Host:
    def __init__(
        self,
        functions: Sequence[Callable[..., object]],
        script: Callable[[History, Callable[[Delta], None]], Awaitable[Reply]] | None,
        outlives_clients: bool,
    ) -> None:
        self._functions, self._script, self._outlives_clients = functions, script, outlives_clients
        self._listener = Listener(self._serve_connection)
        self._detached = False  # it has been left to run with nobody attached
        self._closing_when_idle: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()  # a client has gone, or the session has closed
        self._clients: dict[str, ClientConnection] = {}
        self._hosted: HostedSession | None = None
        self._on_exit: dict[object, Callable[[], str]] = {}  # of all its sessions
        self._changing = asyncio.Lock()  # held while a session is opened or replaced
        self._active = False

    async def attach(self, info: ClientInfo, after: Cursor | None, listener: UpdateListener) -> Snapshot:
        if self._hosted and self._hosted.closed and info.remote:
            raise DisconnectedError("That session has just closed. Resume it.")
        client, hosted, entries, omitted = self._connection(info), None, list[Entry](), 0
        while hosted is not self._hosted and (hosted := self._hosted):  # again, if it was switched meanwhile
            entries, omitted = await hosted.history(info.history)
        client.listener, client.cursor = listener, last_id(entries)
        snapshot = hosted.snapshot(entries, after) if hosted else Snapshot()
        dialogs = tuple(dialog.shown for dialog in client.dialogs.values())
        return replace(snapshot, dialogs=dialogs, omitted_up_to=omitted)

    async def handle(self, info: ClientInfo, request: Request[Any]) -> object:
        client = self._connection(info)
        match request:
            case requests.ListSessions(workspace):
                found = await saved_sessions(workspace, plugins.load())
                return [SavedSession(one.id, valid(one.workspace), one.title, one.updated) for one in found]
            case requests.OpenSession():
                return await self._open(client, request)
            case requests.AskTrust(flags):
                return await self._ask_trust(client, flags)
            case requests.Activate():
                self._active = True
                self._current.subscribe(schedules=True)
            case requests.Leave(how):
                return await self._leave(client, how)
            case requests.StopSession():
                await (self._current.stop() if self._is_kept_open else self._close_session())
            case requests.RunCommand():
                return await self._run_command(client, request)
            case requests.Respond(asked, answer) if asked in client.dialogs:
                client.answer(asked, answer)
                return True
            case requests.Respond() if not self._hosted:
                return False  # a late answer to a dialog that was about opening one
            case requests.SearchChoices(dialog, query):
                return await client.search(dialog, query)
            case requests.PreviewChoice(dialog, value):
                return await client.preview(dialog, value)
            case _:
                return await self._current.handle(client, request)
        return None

    async def disconnect(self, info: ClientInfo, how: Leaving) -> list[str]:
        if not (client := self._clients.get(info.id)):
            return []
        try:
            await self._leave(client, how)
        finally:
            self._clients.pop(info.id, None)
            client.close()
            self._changed.set()
        if info.observer or self.in_use:
            return []
        if not info.remote:
            await self._listener.disconnect_all()
        return await self._clean_up()

    @property
    def session(self) -> Session | None:
        """The latest one, which may have closed."""
        return self._hosted.session if self._hosted else None

    @property
    def is_open(self) -> bool:
        return bool(self._hosted and not self._hosted.closed)

    @property
    def in_use(self) -> bool:
        """Whether the session is open, or a terminal that has left it may still save its draft."""
        terminals = any(client.info.remote and not client.info.observer for client in self._clients.values())
        return self.is_open or (terminals and self._outlives_clients)

    async def finished(self) -> None:
        while self.in_use:
            self._changed.clear()
            await self._changed.wait()

    async def close(self) -> None:
        await self._close_session()
        await self._clean_up()
        await self._listener.disconnect_all()

    async def _clean_up(self) -> list[str]:
        notes = []
        while self._on_exit:
            notes.append(valid(await asyncio.to_thread(self._on_exit.popitem()[1])))
        return [note for note in notes if note]

    async def _serve_connection(self, connection: socket.socket, token: str) -> None:
        module = await asyncio.to_thread(import_module, "astrid.host.socket_server")
        await module.serve_connection(self, connection, token)

    @property
    def _is_kept_open(self) -> bool:
        """Another process's terminal counts only if this process can stay for it."""
        clients = self._clients.values()
        return any(client.keeps_open and (self._outlives_clients or not client.info.remote) for client in clients)

    @property
    def _current(self) -> HostedSession:
        if not self._hosted:
            raise UsageError("No session is open. Open one first.")
        return self._hosted

    def _connection(self, info: ClientInfo) -> ClientConnection:
        return self._clients.get(info.id) or self._clients.setdefault(info.id, ClientConnection(info))

    def _broadcast(self, update: Update) -> None:
        for client in list(self._clients.values()):
            client.send(update)
        ends_turn = isinstance(update, Entry) and isinstance(update.event, Outcome) and update.agent == MAIN
        if ends_turn and self._outlives_clients:
            asyncio.get_running_loop().call_later(_COLLECT_AFTER_SECONDS, _release_memory)

    async def _send_history(self, as_update: Callable[[list[Entry], int], Update]) -> None:
        """Start every client afresh, with as much of the history as it asked for."""
        hosted = self._current
        for client in list(self._clients.values()):
            entries, omitted = await hosted.history(client.info.history)
            client.cursor = last_id(entries)
            client.send(as_update(entries, omitted))

    async def _open(self, client: ClientConnection, request: requests.OpenSession) -> bool:
        async with self._changing:
            if self._hosted and not self._hosted.closed:
                raise UsageError("A session is open already. Attach to it, or switch with /resume.")
            tools = await asyncio.to_thread(function_tools, self._functions) if self._functions else ()
            scripted = ScriptedModel(astrid_home(), self._script) if self._script else None
            options = Options(**asdict(request.options), tools=tools, scripted=scripted, cluster=Upkeep())
            trusted = False
            if request.mode == "ask":
                trusted = await ask_trust(client, options)
                session = await open_asking(client, options, (DEMO, LOCAL))
            else:
                session = await Session.open(options, plugins.load())
            await self._replace_session(session, subscribe=request.mode != "deferred")
            if not self._is_kept_open:  # they left while it opened
                await self._close_session()
            return trusted

    async def _replace_session(self, session: Session, subscribe: bool = True) -> None:
        self._on_exit |= session.on_exit
        new = HostedSession(session, self._broadcast, self._listener, lambda: self._is_kept_open)
        try:
            if self._hosted:
                for client in self._clients.values():
                    client.dismiss_dialogs()  # their commands would go on with a closed session
                self._hosted.unread.give_back()
                await self._hosted.close()
        finally:
            self._hosted = new  # so that it is closed in the end, whatever has failed
        new.begin()
        await self._send_history(lambda entries, omitted: replace(new.snapshot(entries), omitted_up_to=omitted))
        if subscribe or self._active:
            new.subscribe(schedules=self._active)

    async def _ask_trust(self, client: ClientConnection, flags: dict[str, Any]) -> bool:
        async with self._changing:
            old = self._current.open_session
            if not await ask_trust(client, old.options):
                return False
            options = replace(old.options, flags=old.options.flags | flags, resume=old.id if old.saved else None)
            await self._current.close()  # first, as both would claim the same id
            await self._replace_session(await Session.open(options, plugins.load(), old.id), subscribe=False)
            return True

    async def _leave(self, client: ClientConnection, how: Leaving) -> list[str]:
        if not client.keeps_open:
            return []
        client.has_left = True
        client.dismiss_dialogs()
        if not (hosted := self._hosted):
            return []
        if not (self._is_kept_open or hosted.closed) and self._goes_on(hosted, how):
            self._detached = True
            self._closing_when_idle = self._closing_when_idle or asyncio.create_task(self._close_when_idle())
            await hosted.mark_detached()
        elif not self._is_kept_open:
            await self._close_session()
            return hosted.session.take_back()
        session_id = hosted.session.id
        way_back = f"To come back: astrid attach {session_id}\nTo end it: astrid sessions stop {session_id}"
        client.send(Detached(f"The session goes on. {way_back}"))
        return []

    def _goes_on(self, hosted: HostedSession, how: Leaving) -> bool:
        """Whether the session stays open when its last client leaves in this way."""
        session = hosted.session
        if not (self._outlives_clients and (session.saved or session.status.working)):
            return False
        if how == "hangup":  # people close a terminal to stop an agent
            return self._detached or hosted.was_detached or session.has_goal or session.settings.detach_on_close
        return how == "detach" or (self._detached and hosted.idle.is_busy)

    async def _close_when_idle(self) -> None:
        """Also once nobody can attach any more, as it could then neither be answered nor stopped."""
        try:
            while not self._is_kept_open and not self._current.closed:
                hosted = self._current
                waits = [asyncio.create_task(hosted.idle.until_idle())]
                if not hosted.session.options.worker:  # there, the lease says how long it stays open
                    waits.append(asyncio.create_task(self._listener.until_unreachable()))
                try:
                    await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    await cancel_all(waits)
                if hosted is self._hosted and not self._is_kept_open:
                    await self._close_session()
        finally:
            self._closing_when_idle = None

    async def _close_session(self) -> None:
        try:
            if self._hosted:
                await self._hosted.close()
        finally:
            self._changed.set()

    async def _run_command(self, client: ClientConnection, request: requests.RunCommand) -> View | None:
        async def run(text: str) -> View | None:
            session = self._current.open_session
            client.send(CommandStarted(valid(text), is_slow(session, text)))
            switch, log_in = partial(self._switch, client), partial(self._log_in, client)
            context = CommandContext(
                session, client.info, client.ask, run, switch, log_in, has_screen=request.has_screen
            )
            return await run_command(context, text)

        schema = await checked_schema(request.schema)
        hosted = self._current
        steering, sent = hosted.open_session.status.working, hosted.unread.sent
        hosted.subscribe(schedules=False)
        hosted.note_driver(client)
        view = await run(request.text)
        if isinstance(view, Quit) and view.remote:
            await asyncio.to_thread(import_module, "astrid.host.cluster.detaching")  # too slow for the event loop
            from astrid.host.cluster.detaching import send_to_workers

            farewell = await send_to_workers(hosted.open_session, self._close_session, client.send)
            for other in list(self._clients.values()):
                other.send(Detached(farewell))
            return Quit()
        if view == Quit(detach=True) and not (self._outlives_clients or client.info.remote):
            raise UsageError("This session cannot go on in the background. Only one that `astrid` started can.")
        if isinstance(view, Reload):
            await self._send_history(lambda entries, omitted: TranscriptReplaced(tuple(entries), omitted))
        started_by_another = self._current is hosted and hosted.unread.sent != sent
        if self._current.session.status.busy and (schema or not steering) and not started_by_another:
            self._current.unread.note_sender(client)
            self._current.enforce(schema)
        self._current.send_status()
        return valid_throughout(view)

    async def _switch(self, client: ClientConnection, options: Options, note: str) -> View | None:
        options = replace(options, until=(), attempts=0)  # those were meant for the first session
        if client.info.editor:
            if not options.fork:
                return ShowText("Start or open another thread from the editor. This one stays as it is.")
            fork = await Session.open(options, plugins.load())
            await fork.close()
            return ShowText(f"The fork is saved as `{fork.id}`. Open it from the editor's list of threads.")
        if not self._current.open_session.options.attended:
            raise UsageError(_NEEDS_TERMINAL)
        can_attach = self._outlives_clients or client.info.remote
        reopens = options.resume == self._current.session.id and not options.fork
        other = None if options.fork or reopens else options.resume
        if can_attach and other and await asyncio.to_thread(_is_live, other):
            if (choice := await ask_attach_or_fork(client)) != "fork":
                return AttachTo(other) if choice else None
            options = replace(options, fork=True)
        if self._changing.locked():
            raise UsageError("Another client is switching sessions. Try again when it is done.")
        async with self._changing:
            if options.workspace != self._current.open_session.options.workspace:
                await ask_trust(client, options)
            if reopens:
                await self._current.close()  # first, as both would claim the same id
            await self._replace_session(await open_asking(client, options))
        if note:
            self._broadcast(Entry(Remark(valid(note)), MAIN))
        return None

    async def _log_in(self, client: ClientConnection) -> View | None:
        session, editor = self._current.open_session, client.info.editor
        if not session.options.attended:
            raise UsageError(_NEEDS_TERMINAL)
        if editor or await ask_key(client, session.options):
            await session.models.close()  # they connect again with whatever key is stored then
        return ShowText("Run `astrid login` in a terminal. Your next message uses the new key.") if editor else None


def _release_memory() -> None:
    gc.collect()  # finished sub-agents and jobs are in cycles, and the command makes the collector run only rarely
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps what each thread has freed
        trim(0)


def _is_live(session_id: str) -> bool:
    """A killed astrid leaves its socket behind, so the lease is checked too."""
    return session_id in listening(astrid_home()) and is_open(astrid_home(), session_id)
