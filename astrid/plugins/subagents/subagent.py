"""Starts and runs sub-agents. It is imported only once a task is handed out."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from astrid.guard.action import Action, Output, Running
from astrid.plugins.interfaces import Assignment, IsolatedCopy, Isolation, named_agents
from astrid.plugins.subagents.tree import AGENTS, AgentTree, Task, may_delegate, result_source
from astrid.protocol.effects import Mode, stricter
from astrid.protocol.errors import AstridError, ToolError, UsageError
from astrid.protocol.events import MAIN, Activity, AgentState, Outcome, Remark, Spawned
from astrid.protocol.messages import Notice, UserMessage
from astrid.protocol.text import valid
from astrid.protocol.wording import did_you_mean, excerpt
from astrid.providers.model import Model
from astrid.runtime.agent import Agent
from astrid.runtime.context import AgentContext, SessionContext
from astrid.runtime.kernel import Ending
from astrid.runtime.options import AgentConfig

UNAPPLIED = "The changes of {} reach your files only when their worktree is applied (/worktrees)."
CANCELLED = Ending("cancelled", "It was cancelled.")


class Subagent(Agent):
    def __init__(
        self, agent_id: str, parent: AgentContext, model: Model, config: AgentConfig | None, copy: IsolatedCopy | None
    ) -> None:
        self._parent, self._copy, self._tree = parent, copy, parent.session.state(AgentTree)
        super().__init__(agent_id, parent.session, copy.workspace if copy else parent.workspace, model, config, parent)
        self.has_slot = False  # only so many agents run at once
        self.queued = True
        self.paused = False
        self.finishing = False  # past the point where it can be cancelled
        self._waits = 0  # for its own sub-agents
        self._ending: Ending | None = None
        self._timer: asyncio.TimerHandle | None = None

    @property
    def mode(self) -> Mode:  # type: ignore[override]
        """Never looser than its parent's, as that is now."""
        if self.config and self.config.discards and not self._copy:
            return "plan"
        own = self.config and self.config.mode
        return stricter(own, self._parent.mode) if own else self._parent.mode

    @property
    def label(self) -> str:
        return self._tree.records[self.id].label + (" in its worktree" if self._copy else "")

    @property
    def activity(self) -> Activity:
        if any(isinstance(agent, Subagent) and agent.paused for agent in self.lineage):
            return "paused"
        if self.open_questions:
            return "asking"
        return "waiting" if self._waits else "queued" if self.queued else "running"

    @property
    def uses_time(self) -> bool:
        """Its timeout runs while it, or an agent that it waits for, is neither queued nor waiting for the user."""
        below = subagents(self.children) if self.activity == "waiting" else []
        return not self.finishing and (self.activity == "running" or any(child.uses_time for child in below))

    def start(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._timeout = self._seconds_left = assignment.seconds
        self.task = asyncio.create_task(self._run())
        self.session.agents[self.id] = self
        for mail in assignment.mail:
            self.post(mail)

    def run_timer(self, running: bool) -> None:
        """Start or pause its timeout."""
        loop = asyncio.get_running_loop()
        if running and not self._timer:
            reason = f"It ran out of its {self._timeout:g} s. Give it less to do, or a higher timeout_secs."
            self._timer = loop.call_later(self._seconds_left, self.cancel, Ending("timeout", reason))
        elif self._timer and not running:
            self._seconds_left = self._timer.when() - loop.time()
            self._timer.cancel()
            self._timer = None

    def cancel(self, ending: Ending = CANCELLED) -> None:
        self._ending = self._ending or ending
        for child in self.children:
            child.cancel()
        asyncio.get_running_loop().call_soon(self._cancel_turn)

    async def wait_for_slot(self) -> None:
        if self.has_slot and self.activity != "paused":
            return
        self.has_slot, self.queued = False, True
        self._tree.queue.append(self)
        try:
            self.session.changed()
            await self.session.until(lambda: self.has_slot)
        finally:
            self._tree.queue.remove(self)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Around a wait for its own sub-agents. It gives up its slot, or nested agents could deadlock."""
        self._waits += 1
        self.has_slot = False
        self.session.changed()
        try:
            yield
        finally:
            self._waits -= 1
            self.session.changed()

    async def _run(self) -> str:
        outcome = await self.take_turn()
        self.finishing, self.has_slot = True, False
        if self._ending and outcome.stop == "cancelled":
            outcome = replace(outcome, stop=self._ending.stop, reason=self._ending.reason)
        try:
            report = await self._finish(outcome)
            if self._tree.records[self.id].spawned.background:
                notice = Notice(result_source(self.id), await self.fit(report))
                self._parent.post(notice, wake=outcome.stop != "cancelled")
            return report
        finally:
            self.run_timer(False)
            del self.session.agents[self.id]
            self._tree.ended(self.id)
            self.session.changed()

    async def _finish(self, outcome: Outcome) -> str:
        record, changes = self._tree.records[self.id], ""
        for child in self.children:
            child.cancel()
        await self.session.until(lambda: not self.children)
        try:
            await self.tool_context.close()
            if self._assignment.assess:
                outcome = await self._assignment.assess(outcome)
            changes = await self._copy.finish() if self._copy else ""
            await self.record(outcome)
            if self._copy and not self._assignment.copy and self.workspace.root.exists():
                await self.session.events.record(MAIN, Remark(UNAPPLIED.format(record.label), "warning"))
        except (AstridError, OSError) as error:
            record.outcome = replace(outcome, stop="error", reason=str(error))
            self.emit(record.outcome)
        return f"{record.report()}\n\n{changes}".strip()

    async def _may_end(self) -> bool:
        """Not while a background agent of its own may still report."""
        if self.children and not self.mailbox:
            with self.waiting():
                await self.session.until(lambda: bool(self.mailbox) or not self.children)
        return await super()._may_end()

    def _cancel_turn(self) -> None:
        if not self.finishing:
            self.finishing = True
            self.task.cancel()


def subagents(agents: Iterable[AgentContext]) -> list[Subagent]:
    return [agent for agent in agents if isinstance(agent, Subagent)]


def task_action(parent: AgentContext, task: Task) -> Action:
    if not task.prompt.strip():
        raise ToolError("The prompt is empty. Say what the sub-agent should do.")
    tree = parent.session.state(AgentTree)
    agent_id = tree.new_id(parent)  # now, so that ids follow the order of the calls

    limits = parent.session.settings.get(AGENTS)
    mail, seconds = (UserMessage(valid(task.prompt)),), task.timeout_secs or limits.timeout_seconds
    assignment = Assignment(task.agent or "agent", task.description, mail, seconds, named=bool(task.agent))

    async def run(running: Running) -> Output:
        if not may_delegate(parent):
            raise ToolError(
                f"Sub-agents go {limits.depth} levels deep at most, and you are the last. Do this yourself."
            )
        report = await run_subagent(agent_id, parent, assignment, running.call_id, task.background)
        return Output(report, failed=not task.background and tree.records[agent_id].state != "done")

    return Action(excerpt(task.description, 200), (), run, delegates=True)


async def run_subagent(
    agent_id: str, parent: AgentContext, assignment: Assignment, call_id: str, background: bool = False
) -> str:
    """Returns what to tell the parent."""
    tree = parent.session.state(AgentTree)

    async def start() -> Subagent:
        tree.starting += 1
        try:
            return await _start(agent_id, parent, assignment, call_id, background)
        finally:
            tree.starting -= 1

    # Starting is not cancellable half way, so that every agent that is in the log gets an outcome.
    starting = asyncio.create_task(start())
    try:
        child = await asyncio.shield(starting)
        if background:
            return f"Started agent {child.id}. Its answer will come as a notice; do not poll for it."
        with parent.waiting() if isinstance(parent, Subagent) else contextlib.nullcontext():
            return await asyncio.shield(child.task)
    except asyncio.CancelledError:
        child = await starting
        child.cancel()
        await asyncio.shield(child.task)
        raise


async def _start(agent_id: str, parent: AgentContext, work: Assignment, call_id: str, background: bool) -> Subagent:
    session, limits, copy = parent.session, parent.session.settings.get(AGENTS), work.copy
    if len(session.agents) - 1 + session.state(AgentTree).starting > limits.live:
        raise ToolError(f"{limits.live} sub-agents are at work already. Wait for some to end.")
    config = await _find_named(parent, work.name) if work.named else None
    model = work.model or parent.model
    if config and config.model:
        model = await session.models.get(config.model, config.own_key or parent.own_key)
    try:
        await session.spending.require_price(model, [*parent.configs, config])
    except UsageError as error:
        raise ToolError(str(error)) from error
    if config and config.isolated:
        if not (isolations := session.plugins(Isolation)):
            raise ToolError(f"`{config.name}` must work in a worktree, and this astrid has no plugin for those.")
        copy = await isolations[0].isolate(parent.workspace, config.name)
    elif config and config.discards and parent.mode != "plan" and (isolations := session.plugins(Isolation)):
        with contextlib.suppress(ToolError):  # without a copy, it only reads
            copy = await isolations[0].isolate(parent.workspace, config.name, discard=True)
    try:
        child = Subagent(agent_id, parent, model, config, copy)
        name, summary = config.name if config else work.name, session.clean(excerpt(work.summary, 200))
        worktree = copy.name if copy and not (config and config.discards) else ""
        spawned = Spawned(parent.id, call_id, name, summary, model.name, background, worktree)
        await session.events.record_under(agent_id, session.events.head(parent.id), spawned)
    except Exception:
        if copy and not work.copy:
            await copy.finish()
        raise
    child.start(work)
    return child


async def _find_named(parent: AgentContext, name: str) -> AgentConfig:
    known = await asyncio.to_thread(named_agents, parent.session)  # the step has warned already
    found = known.get(name) or known.get(name.strip().lower())
    if not found:
        hint = did_you_mean(name, known) or f" There are: {', '.join(known)}."
        raise ToolError(f"There is no agent named `{name}`.{hint} Leave `agent` out for a general one.")
    chain = [above.name for above in parent.configs]
    if found.name in chain:
        raise ToolError(f"Refused: that would be a cycle ({' -> '.join([*chain, found.name])}). Do this yourself.")
    return found


def assign_slots(session: SessionContext) -> None:
    """Hand out the free slots, start or stop the timeouts, and announce what each sub-agent is doing."""
    live, tree = subagents(session.agents.values()), session.state(AgentTree)
    free = session.settings.get(AGENTS).parallel - sum(child.has_slot for child in live)
    waiting = [child for child in subagents(tree.queue) if not child.has_slot and child.activity != "paused"]
    for child in waiting[: max(free, 0)]:
        child.has_slot, child.queued = True, False
    for child in live:
        child.run_timer(child.uses_time)
        record = tree.records[child.id]
        if not child.finishing and record.activity != child.activity:
            record.activity = child.activity
            child.emit(AgentState(child.activity))
