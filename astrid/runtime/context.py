"""What plugins and their tools see of a session and of an agent. `Session` and `Agent` add the machinery."""

import asyncio
import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from astrid.config.layers import Config
from astrid.config.trust import Project
from astrid.guard.action import Action, Output
from astrid.guard.boundary import Boundary
from astrid.guard.redaction import Redactor, secret_values
from astrid.guard.repository import current_branch
from astrid.protocol.effects import Effect, Mode
from astrid.protocol.errors import UsageError
from astrid.protocol.events import Labels, Option, Picked, Question
from astrid.protocol.messages import History, Notice, UserMessage
from astrid.protocol.text import valid
from astrid.providers.connect import ModelPool
from astrid.providers.keys import secret_headers, secret_variables
from astrid.providers.model import Model
from astrid.providers.presets import OwnKey
from astrid.runtime.budget import RequestMeter, Spending
from astrid.runtime.conversation import Conversation
from astrid.runtime.event_bus import Approvals, EventBus
from astrid.runtime.grants import Grants
from astrid.runtime.instructions import Instructions
from astrid.runtime.options import AgentConfig, Options
from astrid.runtime.tool_registry import ToolRegistry
from astrid.runtime.workspace import Rules, Workspace
from astrid.storage.database import Database
from astrid.storage.protocols import EventStore
from astrid.tools.context import ToolContext
from astrid.tools.tool import Tool

T = TypeVar("T")
Mail = UserMessage | Notice  # waits in an agent's mailbox until its next step


class HasState:
    def __init__(self) -> None:
        self._state: dict[object, Any] = {}

    def state(self, kind: Callable[[Self], T]) -> T:
        """The one `kind(self)`, made on first use. A plugin shares state with its tools and commands this way."""
        if kind not in self._state:
            self._state[kind] = kind(self)
        state: T = self._state[kind]
        return state


class SessionContext(HasState, ABC):
    """What all the agents of a session share."""

    workspace: Workspace  # the main agent's
    grants: Grants
    tools: dict[str, Tool["AgentContext"]]  # all that are known before the session starts

    def __init__(self, options: Options, project: Project, config: Config, log: EventStore, database: Database) -> None:
        super().__init__()
        self.options, self.project, self.config, self.settings = options, project, config, config.settings
        self.id, self.home, self.log, self.database = log.id, database.home, log, database
        self.events = EventBus(log, current_branch(options.workspace))
        self.warn = self.events.warn_once
        self.approvals = Approvals(self.events)
        self.spending = Spending(config, self.home, self.events)
        self.models = ModelPool(self.settings, self.home, options.scripted)
        keys = [os.environ[name] for name in secret_variables(self.settings) if name in os.environ]
        keys += secret_headers(self.settings)
        self.redactor = Redactor([*keys, *secret_values(os.environ)], self.settings.redact)
        database.redact = self.redactor.redact
        self.models.on_secrets = self.redactor.add_known
        self.agents: dict[str, AgentContext] = {}  # the main agent, and the sub-agents at work
        self.turn = 0  # the id of the user's latest message
        self.worktree: str | None = None  # the name of the one that it works in
        self.driven_by_terminal = True  # false while it works for a chat or a script that has joined it
        self.has_goal: bool = False  # with one, an outage or a rate limit is waited out however long it takes
        # By any key, work for when the user leaves astrid. Each may block, and returns a note for them or nothing.
        self.on_exit: dict[object, Callable[[], str]] = {}
        self._change = asyncio.Event()

    @abstractmethod
    def plugins(self, kind: type[T]) -> list[T]:
        """The plugins that implement this class, in order."""

    @abstractmethod
    def open_workspace(self, root: Path, boundary: Boundary, rules: Rules, folder: Path) -> Workspace:
        """Set up the guards for another tree of files, such as a worktree. Blocks."""

    @abstractmethod
    def audit(self, kind: str, effects: tuple[Effect, ...] = (), **fields: str) -> None:
        """Queue an entry for the audit log."""

    @abstractmethod
    async def audit_now(self, kind: str, effects: tuple[Effect, ...] = (), **fields: str) -> None:
        """The same, but the entry is on the disk when this returns."""

    def clean(self, text: str) -> str:
        """The text with valid Unicode and no secrets."""
        return self.redactor.redact(valid(text))

    def changed(self) -> None:
        """Call this after changing anything that the status shows, or that `until` may be waiting for."""
        self._change.set()
        self._change.clear()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._change.wait()


class AgentContext(HasState, ABC):
    """One agent: the main one, or a sub-agent."""

    mode: Mode
    tools: ToolRegistry["AgentContext"]

    def __init__(
        self,
        agent_id: str,
        session: SessionContext,
        workspace: Workspace,
        model: Model,
        config: AgentConfig | None,
        parent: "AgentContext | None",
    ) -> None:
        super().__init__()
        self.id, self.session, self.workspace, self.config, self.parent = agent_id, session, workspace, config, parent
        self.lineage: tuple[AgentContext, ...] = (*(parent.lineage if parent else ()), self)  # from the main one down
        self.model = model
        self.serving = model  # a newly chosen model takes over at the next step
        self.turn_model: Model | None = None  # takes its place until the turn ends, as for a skill
        self.mailbox: list[Mail] = []
        self.conversation = Conversation()
        self.halt = ""  # if set, the turn ends before its next step, for this reason
        self.open_questions = 0
        self.record = partial(session.events.record, agent_id)  # stores events, then sends them to the clients
        self.emit = partial(session.events.emit, agent_id)  # only sends one
        root, limits, may_read = self._root(), session.settings.limits, workspace.policy.may_read
        self.tool_context = ToolContext(
            root, workspace.spill, limits, may_read, workspace.sandbox, self._notify, redactor=session.redactor
        )
        self.instructions = Instructions(session.home, root, may_read, limits.instruction_bytes, limits.import_depth)

    @abstractmethod
    async def act(self, tool: str, action: Action, allowed_by: str = "", arguments: str = "") -> Output:
        """Run an action that no model asked for, judged and audited as if one had. Raises `ToolError`.

        `allowed_by` names the user's earlier consent, which spares the questions that autonomous mode would not ask.
        With the tool's `arguments`, as JSON, plugins such as hooks have their say first.
        """

    @abstractmethod
    def cancel(self) -> None:
        """Stop its turn, and the agents below it."""

    async def wait_for_slot(self) -> None:
        """Return when it may act. Only sub-agents have to queue."""

    @property
    def label(self) -> str:
        """How an approval names it."""
        return ""

    @property
    def configs(self) -> list[AgentConfig]:
        """Of the named agents from the main one down to this one."""
        return [agent.config for agent in self.lineage if agent.config]

    @property
    def own_key(self) -> OwnKey | None:
        """That of the nearest named agent that has one, as the sub-agents below it do its work."""
        return next((config.own_key for config in reversed(self.configs) if config.own_key), None)

    @property
    def children(self) -> list["AgentContext"]:
        return [agent for agent in self.session.agents.values() if agent.parent is self]

    def may_use(self, tool: str) -> bool:
        """No agent has a tool that one above it lacks."""
        return all(config.allows(tool) for config in self.configs)

    def post(self, mail: Mail, wake: bool = True) -> None:
        """Add to what the model reads at its next step. With `wake`, an idle main agent starts a turn for it."""
        self.mailbox.append(mail)
        self.session.changed()

    async def ask(
        self,
        title: str,
        options: Sequence[Option],
        document: str = "",
        several: bool = False,
        labels: Labels | None = None,
        verbatim: bool = False,
        notes: Sequence[str] = (),
    ) -> Picked:
        """Put a multiple-choice question to the user, who may also edit `document`."""
        question = Question(
            os.urandom(8).hex(),
            title,
            tuple(options),
            document,
            bool(document),
            several,
            labels=labels or Labels(),
            verbatim=verbatim,
            notes=tuple(notes),
        )
        with self.asking():
            async with self.session.approvals.queue:
                picked = await self.session.approvals.ask(self.id, question)
        return Picked(picked.options, valid(picked.words).strip(), valid(picked.document or "").strip() or None)

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        """Around a wait for the user."""
        self.open_questions += 1
        self.session.changed()
        try:
            yield
        finally:
            self.open_questions -= 1
            self.session.changed()

    async def fit(self, text: str) -> str:
        """The text as a model may get it: valid, redacted and no longer than a tool's result."""
        return (await self.workspace.result("", "", "ok", Output(text))).content

    async def over_budget(self) -> str | None:
        """Why a budget allows no further model call, if that is so. A named agent's covers the agents below it."""
        spending = self.session.spending
        for agent in self.lineage:
            if (named := agent.config) and named.budget_usd and spending.usd_of(agent.id) >= named.budget_usd:
                return (
                    f"Stopped: {named.name}'s budget of ${named.budget_usd:g} is used up. Raise it in {named.source}."
                )
        return await spending.over_budget(self.serving.paid)

    def meter(self, history: History, purpose: str = "", fee_usd: float = 0) -> RequestMeter:
        """For a model request of this agent's, so that it counts against the budgets."""
        session = self.session
        return RequestMeter(session.spending, self.id, self.over_budget, session.changed, history, purpose, fee_usd)

    def _notify(self, source: str, text: str) -> None:
        self.post(Notice(source, self.session.clean(text)), wake=self.session.options.attended)

    def _root(self) -> Path:
        """Where its relative paths start: the folder that its file names, or else its parent's."""
        workspace, parent, named = self.workspace, self.parent, self.config and self.config.workspace
        if not named:
            return parent.tool_context.root if parent and parent.workspace is workspace else workspace.root
        project = self.session.project.root
        folder = workspace.root / named.relative_to(project) if named.is_relative_to(project) else named
        if not workspace.boundary.contains(str(folder)):
            raise UsageError(f"That agent works in {folder}, which is outside the workspace. Add it with --add-dir.")
        return folder
