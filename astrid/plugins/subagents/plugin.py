"""Adds sub-agents and named agents, with the tools and the command that start, show and steer them."""

import asyncio
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta

from astrid.config import toml
from astrid.config.files import markdown_files
from astrid.config.settings import Settings
from astrid.guard.action import Action, Output, Running
from astrid.plugins.interfaces import (
    AgentSource,
    Assignment,
    Bundle,
    BundleUser,
    Delegation,
    IgnoresSome,
    Report,
    server_of,
)
from astrid.plugins.markdown_files import parse_front_matter
from astrid.plugins.subagents.registry import AgentRegistry, describe, key_variables
from astrid.plugins.subagents.tree import AGENTS, AgentTree, Task, may_delegate, needed_entries
from astrid.protocol.dialogs import ShowText
from astrid.protocol.errors import ToolError, UsageError
from astrid.protocol.events import MAIN, Entry, Outcome
from astrid.protocol.messages import Notice, Reply
from astrid.protocol.text import literal
from astrid.protocol.wording import did_you_mean
from astrid.runtime.commands import CommandContext, one_of
from astrid.runtime.context import AgentContext, SessionContext
from astrid.runtime.kernel import Ending
from astrid.runtime.options import AgentConfig
from astrid.runtime.plugin import Command, Finding, Plugin, Warn, findings
from astrid.runtime.system_prompt import read_prompt
from astrid.tools.tool import Arguments, Tool

if TYPE_CHECKING:
    from astrid.plugins.subagents.residents import Residents

VERBS = ("cancel", "pause", "resume", "send")
USAGE = "[cancel|pause|resume ID | send ID TEXT]"
AgentId = Annotated[str | int | float, Meta(description="An id such as 1.2, main or parent, or a peer's name")]


class MessageAgent(Arguments, frozen=True):
    """Send a message to your parent, a sub-agent or a resident peer agent. It is read before their next step."""

    to: AgentId
    message: str


class ListAgents(Arguments, frozen=True):
    """List this session's sub-agents as a tree, each with its id, task, state, time, tokens and cost.
    A resident agent also sees its peers, with their heartbeat and last result."""


class AgentStatus(Arguments, frozen=True):
    """Show one sub-agent's state and spending, with its answer or its progress so far.
    For a resident agent, show its heartbeat and last result."""

    id: AgentId


def _residents(session: SessionContext) -> "Residents | None":
    if not (server := server_of(session)):
        return None
    from astrid.plugins.subagents.residents import Residents

    return Residents(session, server)


def _is_resident(name: str, residents: "Residents", session: SessionContext) -> bool:
    """An agent at work in this session comes before a resident of the same name."""
    at_work = {it.config.name for it in session.agents.values() if it.parent and it.config}
    return name in residents.by_name and name not in {"parent", *session.agents, *at_work}


def _send(agent: AgentContext, call: MessageAgent) -> Action:
    name = str(call.to).strip().lower()
    if (residents := _residents(agent.session)) and _is_resident(name, residents, agent.session):
        return residents.send(agent, name, call.message)
    tree = agent.session.state(AgentTree)
    if (to := tree.resolve_id(str(call.to), agent)) == agent.id:
        raise ToolError("That is your own id.")

    async def run(_: Running) -> Output:
        (await tree.live_agent(to)).post(Notice(f"agent {agent.id}", await agent.fit(call.message)))
        return Output(f"Sent to agent {to}.")

    return Action(f"to agent {to}", (), run, ordered=True)


def _status(agent: AgentContext, call: AgentStatus) -> Action:
    name = str(call.id).strip().lower()
    if (residents := _residents(agent.session)) and _is_resident(name, residents, agent.session):
        return residents.status(name)
    tree = agent.session.state(AgentTree)
    name = tree.resolve_id(str(call.id), agent)

    async def run(_: Running) -> Output:
        if name == MAIN:
            return Output(await _listing(agent))
        record = await tree.find(name)
        return Output(f"{record.summary()}\n\n{record.report()}")

    return Action(f"agent {name}", (), run)


async def _listing(agent: AgentContext) -> str:
    rows = [indent + summary for indent, summary in await agent.session.state(AgentTree).outline()]
    return "\n".join([f"You are agent {agent.id}.", *rows])


def _list(agent: AgentContext, _: ListAgents) -> Action:
    residents = _residents(agent.session)

    async def run(_: Running) -> Output:
        peers = await asyncio.to_thread(residents.listing) if residents else []
        return Output("\n".join([await _listing(agent), *peers]))

    return Action("agents", (), run, ordered=bool(residents))


def _task(parent: AgentContext, task: Task) -> Action:
    from astrid.plugins.subagents.subagent import task_action

    return task_action(parent, task)


class SubagentsPlugin(Plugin, AgentSource, BundleUser, Delegation, IgnoresSome):
    settings = (AGENTS,)
    tools = (
        Tool("task", Task, _task, "Task", "think", "Hand work to a sub-agent", listed=may_delegate, stateful=True),
        Tool("send_message", MessageAgent, _send),
        Tool("list_agents", ListAgents, _list),
        Tool("agent_status", AgentStatus, _status),
    )
    subcommands = {"agents": "astrid.plugins.subagents.cli:app"}

    def __init__(self, session: SessionContext) -> None:
        super().__init__(session)
        self._tree, self._registry = session.state(AgentTree), session.state(AgentRegistry)
        self._answer = ""

    @staticmethod
    def describe_bundle(bundle: Bundle, home: Path) -> Iterator[str]:
        for path in markdown_files(bundle.folder / "agents"):
            fields, _ = parse_front_matter(toml.read_text(path), file := path.relative_to(bundle.folder), home)
            yield f"Adds {file}"
            yield from (f"  {key}: {value}" for key, value in fields.items())
            if "heartbeat" in fields:
                yield "  Its heartbeat runs unasked, and at your cost, in every folder that has a scheduler running."

    @staticmethod
    def secret_variables(settings: Settings, home: Path) -> Iterator[str]:
        return key_variables(home)

    def commands(self) -> list[Command]:
        summary = "Show the tree of sub-agents, or steer one"
        return [Command("agents", USAGE, summary, self._agents, complete=one_of(*VERBS))]

    def checks(self) -> list[Finding]:
        names = sorted(self._registry.refresh(lambda _: None))
        waiting = (f"{path} waits for your trust." for path in self._registry.waiting)
        ignored = (f"{path}: no effect here: {', '.join(keys)}." for path, keys in self._registry.ignored().items())
        return findings("agents", names, [*self._registry.problems, *waiting, *ignored])

    def ignored(self) -> Iterator[str]:
        return (f"{key} in agents" for keys in self._registry.ignored().values() for key in keys)

    def named_agents(self, warn: Warn) -> dict[str, AgentConfig]:
        return self._registry.refresh(warn)

    def agent_faults(self) -> list[str]:
        return self._registry.problems

    def refresh(self, warn: Warn) -> None:
        self._registry.refresh(warn)

    async def delegate(self, parent: AgentContext, assignment: Assignment) -> Report:
        from astrid.plugins.subagents.subagent import run_subagent

        agent_id = self._tree.new_id(parent)
        await run_subagent(agent_id, parent, assignment, f"own_{agent_id}")
        record = self._tree.records[agent_id]
        assert record.outcome
        return Report(agent_id, record.outcome, record.last_text)

    def find_agent(self, name: str) -> AgentConfig:
        if name not in (known := self._registry.current):
            if problems := self._registry.problems:
                raise UsageError(f"No agent named `{name}` could be loaded. {problems[0]}")
            hint = did_you_mean(name, known) or " `astrid agents` lists and checks them."
            raise UsageError(f"There is no agent named `{name}`.{hint}")
        return known[name]

    def prompt(self, agent: AgentContext, parts: dict[str, str], warn: Warn) -> None:
        known = self._registry.refresh(warn)
        agent.config = agent.config and known.get(agent.config.name, agent.config)
        if agent.parent:
            role = read_prompt("subagent", __file__).format(id=agent.id, parent=agent.parent.id)
            parts["role"] = f"{role}\n\n{agent.config.prompt}".strip() if agent.config else role
        elif agent.config:
            parts["role"] = f"# Your role\n{agent.config.prompt}"
        if may_delegate(agent):
            above = {config.name for config in agent.configs}
            parts["agents"] = describe({name: config for name, config in known.items() if name not in above})

    async def restore(self, past: list[Entry], timeline: list[Entry]) -> None:
        await self._tree.restore(past, timeline)

    still_needs = staticmethod(needed_entries)

    def apply(self, entry: Entry) -> None:
        self._tree.apply(entry)
        if isinstance(entry.event, Reply) and entry.agent == MAIN:
            self._answer = entry.event.text

    async def serve(self) -> None:
        if self.session.options.offline and (server := server_of(self.session)):  # its own session for a workspace
            from astrid.plugins.subagents.delivery import Deliveries

            await server.state(Deliveries).recover(self.session)

    async def after_turn(self, agent: AgentContext, outcome: Outcome) -> Outcome:
        # What an agent says in a chat is for that chat alone, so only its unattended runs count.
        if not self.session.options.attended and (residents := _residents(self.session)):
            await residents.record(outcome, self._answer)
        return outcome

    def changed(self) -> None:
        if len(self.session.agents) > 1:
            from astrid.plugins.subagents.subagent import assign_slots

            assign_slots(self.session)

    async def _agents(self, context: CommandContext, argument: str) -> ShowText | None:
        from astrid.plugins.subagents.subagent import Subagent

        session, tree = context.session, self._tree
        if not argument:
            rows = [f"{indent}- {literal(summary)}" for indent, summary in await tree.outline()]
            names = ", ".join(f"`{name}`" for name in self._registry.current)
            return ShowText("\n".join(rows) or f"No sub-agent has run yet. Named agents: {names}.")
        verb, name, text = [*argument.split(maxsplit=2), "", ""][:3]
        if verb not in VERBS or not name:
            raise UsageError(f"Write it as /agents {USAGE}.")
        if not isinstance(child := await tree.live_agent(tree.resolve_id(name, session.main)), Subagent):
            raise UsageError("That is the main agent. Type to steer it, or press Esc to stop it.")
        if verb == "send":
            child.post(session.message(text))
        elif verb == "cancel":
            child.cancel(Ending("cancelled", "The user cancelled it."))
        else:
            child.paused = verb == "pause"
            session.changed()
        return None
