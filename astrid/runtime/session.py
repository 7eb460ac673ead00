"""A session: its log, its plugins and its agents, wired together."""

import asyncio
import base64
import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from astrid.config.home import astrid_home
from astrid.config.layers import Config
from astrid.config.trust import Project
from astrid.guard.boundary import Boundary
from astrid.guard.policy import Policy
from astrid.guard.repository import repository_root
from astrid.guard.sandbox.checkouts import Checkout
from astrid.guard.sandbox.sandbox import Sandbox
from astrid.protocol.effects import Effect, Mode, stricter
from astrid.protocol.errors import UsageError
from astrid.protocol.events import (
    MAIN,
    Answer,
    Choices,
    Entry,
    Granted,
    Outcome,
    Picked,
    Revoked,
    Spent,
    Status,
    Stored,
)
from astrid.protocol.messages import Image, Notice, Reply, UserMessage
from astrid.protocol.requests import checked_prompt
from astrid.protocol.text import valid
from astrid.providers.keys import environment_without_keys
from astrid.runtime.agent import Agent
from astrid.runtime.context import AgentContext, SessionContext
from astrid.runtime.event_bus import Listener
from astrid.runtime.grants import Grants
from astrid.runtime.main_agent import MainAgent
from astrid.runtime.options import Options
from astrid.runtime.past import Bookmarks, Past
from astrid.runtime.plugin import Plugin, Warn
from astrid.runtime.recent import RecentEntries
from astrid.runtime.startup import PluginList, configure, make_main_agent, open_log
from astrid.runtime.timeline import current_timeline
from astrid.runtime.tool_registry import FIND_TOOLS, USE_TOOL
from astrid.runtime.user_commands import run_user_command
from astrid.runtime.warm_up import WarmUp
from astrid.runtime.workspace import Rules, Workspace, added_folders, parse_rules
from astrid.storage.database import Database
from astrid.storage.protocols import EventStore
from astrid.storage.sessions import SqliteEventStore, new_id
from astrid.tools.tool import Tool, built_in_tools

T = TypeVar("T")
_INSTALLED_INSIDE = (
    "astrid is installed inside this workspace, so the agent can change the code that confines it. "
    "Install it elsewhere, as with pipx, before you leave it alone here."
)
_BUILT_IN: list[Tool[AgentContext]] = [tool.adapted(lambda agent: agent.tool_context) for tool in built_in_tools()]


def known_tools(plugins: PluginList, own: Sequence[Tool[Any]] = ()) -> dict[str, Tool[AgentContext]]:
    tools = (*_BUILT_IN, *own, *(tool for plugin in plugins for tool in plugin.tools), FIND_TOOLS, USE_TOOL)
    return {tool.name: tool for tool in tools}


class Session(SessionContext):
    main: MainAgent

    def __init__(
        self,
        options: Options,
        plugins: PluginList,
        project: Project,
        config: Config,
        log: EventStore,
        database: Database,
    ) -> None:
        """Blocks. Use `open` or `inspect`."""
        super().__init__(options, project, config, log, database)
        self.tools = known_tools(plugins, options.tools)
        self.grants = Grants(self.home, options.workspace, self.record, self.tools)
        self._plugins: list[Plugin] = []
        self._user_commands: set[asyncio.Task[None]] = set()
        self._message_keys: set[str] = set()
        self._last_status: Status | None = None
        self.recent = RecentEntries()
        self._bookmarks = Bookmarks(log, plugins)
        self._warm_up = WarmUp(self)
        root = options.workspace
        boundary = Boundary(root, added_folders(self.settings, root), (log.folder / "spill",), self.home)
        if self.settings.sandbox.enabled and boundary.contains(os.path.realpath(__file__)):
            config.warnings.append(_INSTALLED_INSIDE)
        self.workspace = self.open_workspace(root, boundary, parse_rules(config, self.tools), log.folder)
        self.warn(*config.warnings)
        for plugin in plugins:  # one by one, as each may use those before it
            self._plugins.append(plugin(self))
        if options.worker:
            self._plugins.append(options.worker.plugin(self))

    @classmethod
    def inspect(cls, options: Options, plugins: PluginList) -> Self:
        """A session with no agent, for looking at the settings and what the plugins found. Blocks."""
        home = astrid_home()
        log = SqliteEventStore(Database(home), new_id(), options.workspace)
        return cls(options, plugins, *configure(options, plugins), log, log.database)

    @classmethod
    async def open(cls, options: Options, plugins: PluginList, new_id: str = "") -> Self:
        """`new_id` is for a new session whose id a front end has already given out."""
        news: list[str] = []
        project, config = await asyncio.to_thread(configure, options, plugins, news.append)
        async with contextlib.AsyncExitStack() as on_failure:
            database = Database(astrid_home(), news.append)
            on_failure.push_async_callback(database.close)
            try:
                log, origin = await open_log(options, database, new_id)
            except UsageError as error:  # a move or damage may be why there is no such session
                raise (UsageError(" ".join([*news, str(error)])) if news else error) from None
            on_failure.callback(log.release)
            past = await Bookmarks(log, plugins).read()
            options = replace(options, resume=origin) if origin else options
            store = options.worker.wrap_log(log) if options.worker else log
            session = await asyncio.to_thread(cls, options, plugins, project, config, store, database)
            session.warn(*news)
            database.warn = session.warn
            await session._start(past)
            on_failure.pop_all()
        return session

    @property
    def saved(self) -> bool:
        """Whether there is anything to resume."""
        return self.events.saved

    @property
    def status(self) -> Status:
        main = self.main
        status = Status(
            model=main.model.name,
            mode=main.mode,
            workspace=valid(str(self.workspace.root)),
            branch=self.events.branch,
            callsign="",
            role=main.config.name if main.config else "",
            busy=main.busy or bool(self._user_commands),
            busy_since=main.busy_since if main.busy else 0,
            usage=self.spending.usage,
            context_tokens=main.conversation.context_tokens,
            context_window=self._warm_up.context_window,
            pending=tuple(message.text for message in main.mailbox if isinstance(message, UserMessage)),
            queued=tuple(message.text for message in main.follow_ups),
            sandbox=self.workspace.sandbox.name if self._warm_up.confinement else "",
            confinement=self._warm_up.confinement,
            agents=len(self.agents) - 1,
            jobs=sum(agent.tool_context.jobs.running for agent in self.agents.values()),
            unrestricted=self.options.unrestricted,
            effort=main.model.effort,
            title=self.log.title,
        )
        for plugin in self._plugins:
            status = plugin.status(status)
        return status

    def plugins(self, kind: type[T]) -> list[T]:
        return [plugin for plugin in self._plugins if isinstance(plugin, kind)]

    def open_workspace(self, root: Path, boundary: Boundary, rules: Rules, folder: Path) -> Workspace:
        def can_restore(path: Path) -> bool:
            return any(plugin.can_restore(workspace, path) for plugin in self._plugins)

        settings = self.settings
        policy = Policy(boundary, *rules, can_restore, self.options.unrestricted, bool(self.options.worker))
        self.grants.attach(policy)
        sandbox = Sandbox(
            root,
            boundary,
            self.home,
            folder,
            settings.sandbox,
            environment_without_keys(settings),
            policy.rulebook,
            lambda: [part for plugin in self._plugins for part in plugin.sandbox_parts()],
        )
        checkout = Checkout(str(top)) if (top := repository_root(boundary.root)) else None
        spill = folder / "spill"
        workspace = Workspace(
            root,
            spill,
            self.log.blobs(spill),
            boundary,
            rules,
            policy,
            sandbox,
            checkout,
            self.redactor,
            settings.limits,
        )
        return workspace

    def audit(self, kind: str, effects: tuple[Effect, ...] = (), **fields: str) -> None:
        for plugin in self._plugins:
            plugin.audit(kind, effects, fields)

    async def audit_now(self, kind: str, effects: tuple[Effect, ...] = (), **fields: str) -> None:
        self.audit(kind, effects, **fields)
        for plugin in self._plugins:
            await plugin.flush_audit()

    def changed(self) -> None:
        self.main.start_follow_up()
        for plugin in self._plugins:
            plugin.changed()
        super().changed()
        if (status := self.status) != self._last_status:
            self._last_status = status
            self.events.emit(MAIN, status)

    def refresh(self, warn: Warn) -> None:
        """Have the plugins read their files again. Blocks."""
        for plugin in self._plugins:
            plugin.refresh(warn)

    def subscribe(self, listener: Listener) -> None:
        """For a client, which gets the warnings so far and every event from now on."""
        self.events.subscribe(listener)
        for plugin in self._plugins:
            plugin.client_attached()

    def answer(self, asked_id: str, answer: Answer | Picked) -> bool:
        return self.approvals.answer(asked_id, answer)

    async def serve(self) -> None:
        """Run the plugins' background work, such as schedules, until cancelled."""
        await asyncio.gather(*(plugin.serve() for plugin in self._plugins))

    async def transcript(self) -> list[Entry]:
        """The whole timeline, which takes longer to read the longer the session is."""
        return current_timeline(await self.log.read())

    def message(self, text: str) -> UserMessage:
        return UserMessage(checked_prompt(text, self.settings.limits.prompt_bytes))

    def send(
        self, text: str, images: Sequence[bytes] = (), key: str = "", queue: bool = False, relayed: bool = False
    ) -> None:
        """Start a turn, or steer the running one, or with `queue` wait for it. Each `@path` attaches that file."""
        if key and key in self._message_keys:
            return
        attached = tuple(Image("", base64.b64encode(image).decode()) for image in images)
        message = self.message("See the image." if images and not text else text)
        self._message_keys.add(key)
        message = replace(message, images=attached, key=key, relayed=relayed)
        if queue:
            self.main.follow_ups.append(message)
            self.changed()
        else:
            self.main.post(message)

    async def attach(self, documents: Sequence[tuple[str, str]]) -> None:
        """Named texts, such as an editor's selection, for the model to get with the next message."""
        await self.workspace.learn_secrets(everywhere=True)
        for name, text in documents:
            label = self.clean(name)
            await self.audit_now("attachment", detail=label)
            notice = Notice(f"attachment {label}", await self.main.fit(text), verbatim=True, kind="attachment")
            self.main.post(notice, wake=False)

    def run_shell(self, command: str) -> asyncio.Task[None]:
        """Run a command of the user's own."""
        if not command.strip():
            raise UsageError("Put a command after the `!`.")
        task = asyncio.create_task(run_user_command(self.main, valid(command.strip())))
        self._user_commands.add(task)
        task.add_done_callback(self._user_commands.discard)
        task.add_done_callback(lambda _: self.changed())
        self.changed()
        return task

    @property
    def unread(self) -> list[UserMessage]:
        return [mail for mail in (*self.main.mailbox, *self.main.follow_ups) if isinstance(mail, UserMessage)]

    def take_back(self, only: Sequence[UserMessage] | None = None) -> list[str]:
        """Withdraw the messages that the model has not read, or only these of them."""
        messages = self.unread if only is None else only
        self._message_keys -= {message.key for message in messages}
        self.main.mailbox = [mail for mail in self.main.mailbox if not any(mail is it for it in messages)]
        self.main.follow_ups = [mail for mail in self.main.follow_ups if not any(mail is it for it in messages)]
        self.changed()
        return [message.text for message in messages]

    def withdraw(self, notice: Notice) -> None:
        """Take back a notice, unless the model has read it."""
        self.main.mailbox = [mail for mail in self.main.mailbox if mail is not notice]

    def cancel(self) -> None:
        """Stop the turn, every sub-agent and the user's own commands."""
        for task in self._user_commands:
            if not task.cancelling():
                asyncio.get_running_loop().call_soon(task.cancel)
        self.main.cancel()

    async def wait(self) -> Outcome:
        return await self.main.wait()

    async def set_mode(self, mode: Mode) -> None:
        if stricter(mode, loosest := self.options.loosest_mode) != mode:
            raise UsageError(f"This worker accepts no mode looser than {loosest}. Its --mode sets that.")
        self.main.mode = mode
        await self._save_choices()

    async def set_model(self, name: str) -> None:
        self.main.model = await self.models.get(name)
        self._warm_up.start(self.main)
        await self._save_choices()

    async def record(self, *events: Stored) -> None:
        await self.events.record(MAIN, *events)

    async def move_head(self, parent: int | None, *events: Stored) -> None:
        """Take the conversation back to `parent`, and go on from there with these events."""
        await self.events.record_under(MAIN, parent, *events)
        await self._restore(await self._bookmarks.read())

    async def close(self) -> None:
        async with contextlib.AsyncExitStack() as closing:  # each of them, whatever the others raise
            closing.callback(self.log.release)
            for close in (self.database.close, self._bookmarks.close, self.models.close, self.workspace.close):
                closing.push_async_callback(close)
            for plugin in self._plugins:
                closing.push_async_callback(plugin.close)
            self._warm_up.cancel()
            if self.agents:
                self.cancel()
                await asyncio.gather(*self._user_commands, return_exceptions=True)
                await self.main.close()
                for plugin in self._plugins:
                    await plugin.before_close()

    async def _start(self, past: Past) -> None:
        await self.events.in_thread(self.refresh)
        last = next((entry.event for entry in reversed(past.entries) if isinstance(entry.event, Choices)), None)
        self.main = self.agents[MAIN] = await make_main_agent(self, last)
        self.events.on_stored = self._apply
        self.events.resume(past.entries)
        # Spending, grants and the messages' keys hold for the whole session. No rewind takes them back.
        self.spending.add(MAIN, past.totals.priced)
        self.spending.add(MAIN, past.totals.unpriced)
        self._message_keys |= past.totals.message_keys
        for entry in past.entries:
            if isinstance(entry.event, Granted | Revoked):
                self.grants.apply(entry.event)
        for plugin in self._plugins:
            await plugin.start(past.entries)
        await self._restore(past)
        self._warm_up.start(self.main)

    async def _restore(self, past: Past) -> None:
        own, self.recent = past.own, RecentEntries(past.recent, is_whole=not past.whole_from)
        self._bookmarks.restored(past, self.agents)
        self.main.restore([entry.event for entry in own])
        self.main.tool_context.seen |= past.totals.seen
        self.main.mailbox = [mail for mail in self.main.mailbox if isinstance(mail, UserMessage)]
        self.turn = max((entry.id or 0 for entry in own if isinstance(entry.event, UserMessage)), default=0)
        for plugin in self._plugins:
            await plugin.restore(past.entries, past.timeline)
        await self.main.answer_open_calls()
        self.changed()

    def _apply(self, entry: Entry) -> None:
        self.recent.add(entry)
        self._bookmarks.stored(entry, self.agents)
        match event := entry.event:
            case Reply() | Spent():
                self.spending.add(entry.agent, event.usage)
            case Granted() | Revoked():
                self.grants.apply(event)
            case UserMessage() if entry.agent == MAIN:
                self._message_keys.add(event.key)
                self.turn = entry.id or 0
            case Outcome() if entry.agent == MAIN:
                self.recent.trim(self.agents)
        if isinstance(agent := self.agents.get(entry.agent), Agent):
            agent.apply(event)
        if isinstance(event, Reply) and event.calls:
            self._warm_up.called_a_tool.set()
        for plugin in self._plugins:
            plugin.apply(entry)

    async def _save_choices(self) -> None:
        self.changed()
        if self.saved:
            await self.record(self.main.choices)
