"""An agent's turns. The kernel runs the loop, and this supplies what happens around each step."""

import asyncio
import contextlib
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from astrid.guard.action import Action, Output
from astrid.protocol.errors import AstridError, BudgetError, ContextOverflowError, ProviderError
from astrid.protocol.events import Choices, Delta, Event, Outcome, Retrying, Spent, Stored
from astrid.protocol.messages import Exit, FileVersion, History, Notice, Reply, ToolResult, Usage
from astrid.protocol.text import valid
from astrid.providers.failures import UnavailableError
from astrid.providers.model import Model
from astrid.runtime.compaction import WAY_OUT, Compactor
from astrid.runtime.context import AgentContext, Mail, SessionContext
from astrid.runtime.conversation import Conversation, abridged, instruction_files, start_of_history
from astrid.runtime.failover import Failover
from astrid.runtime.gate import Gate, SpeculativeReads
from astrid.runtime.kernel import Ending, Turn, run_turn
from astrid.runtime.options import AgentConfig
from astrid.runtime.plugin import Plugin, Warn
from astrid.runtime.system_prompt import SystemPrompt
from astrid.runtime.tool_registry import ToolRegistry
from astrid.runtime.workspace import Workspace

INTERRUPTED = "The user interrupted your reply. You had written:"
OVER_BUDGET = "A cap on spending stopped your reply. You had written:"


class Agent(AgentContext):
    def __init__(
        self,
        agent_id: str,
        session: SessionContext,
        workspace: Workspace,
        model: Model,
        config: AgentConfig | None,
        parent: AgentContext | None,
    ) -> None:
        super().__init__(agent_id, session, workspace, model, config, parent)
        self._plugins = session.plugins(Plugin)
        tools = (tool for tool in session.tools.values() if not (tool.main_only and parent))
        sources = [plugin.tool_source for plugin in self._plugins if plugin.tool_source]
        self.tools = ToolRegistry[AgentContext](self, tools, sources, self.may_use)
        self.gate = Gate(self)
        self._system_prompt = SystemPrompt(self)
        self.compactor = Compactor(self, self._system_prompt)
        self._failover = Failover(self)
        self._reads = SpeculativeReads(self.gate, self.emit, session.settings.limits.parallel_calls)
        self._unread: list[FileVersion] = []  # files in results that the model has not answered yet
        self._spent = Usage()  # in this turn, on requests that left no reply in the history
        for plugin in self._plugins:
            plugin.agent_created(self)

    async def act(self, tool: str, action: Action, allowed_by: str = "", arguments: str = "") -> Output:
        return await self.gate.act(tool, action, allowed_by, arguments)

    def restore(self, events: Sequence[Event]) -> None:
        """Become the agent that these stored events describe."""
        self.conversation, self._unread = Conversation(), []
        self.tool_context.seen.clear()
        self.tool_context.cwd = self.tool_context.root
        start = start_of_history(events)
        for place, event in enumerate(events):
            if place >= start or isinstance(event, Choices):
                self.conversation.apply(event)
            self._track(event)
        for file in instruction_files(self.conversation.prompt_parts):
            self.instructions.reach(file)

    def apply(self, event: Event) -> None:
        self.conversation.apply(event)
        self._track(event)

    def _track(self, event: Event) -> None:
        """What outlasts a compaction: the files that the model has seen, its current folder and what it spent."""
        context = self.tool_context
        if isinstance(event, ToolResult):
            self._unread += event.seen
            if isinstance(end := event.details, Exit) and end.folder and end.folder != valid(str(context.cwd)):
                context.cwd = Path(end.folder)
        elif isinstance(event, Reply) and self._unread:  # only now has the model seen what its earlier calls read
            context.seen.update((version.path, version.stamp) for version in self._unread)
            self._unread = []
        elif isinstance(event, Spent):
            self._spent += event.usage

    async def take_turn(self) -> Outcome:
        self.instructions.rescan()
        self.compactor.failed, self.halt, self._spent = False, "", Usage()
        limits = self.session.settings.limits
        outcome = await run_turn(
            Turn(limits, self._before_step, self._reply, self._reads.prepare, self._record_step, self._may_end)
        )
        with contextlib.suppress(asyncio.CancelledError):  # the turn is over already
            await self._reads.close(limits.cancel_seconds)
        return replace(outcome, usage=outcome.usage + self._spent)

    async def answer_open_calls(self) -> None:
        if missing := self.conversation.missing_results(self.gate.title):
            await self.record(*missing)

    async def _before_step(self) -> History | Ending:
        await self.wait_for_slot()
        for plugin in self._plugins:
            if not await plugin.before_step(self):
                return await self._end_early()
        if ending := self._count_step():
            return ending
        await self.answer_open_calls()
        self.serving = await self._failover.choose()
        await self._deliver(await self.session.events.in_thread(self._updates))
        self.session.changed()
        if self.halt:
            return Ending("refusal", self.halt)
        await self.session.spending.require_price(
            self.serving, self.configs
        )  # an agent's file may have gained a budget
        await self._fit_window()
        if reason := await self.over_budget():
            return Ending("budget", reason)
        return self.conversation.history

    async def _fit_window(self) -> None:
        self.tool_context.fit_window((await self.serving.prepare()).context_window)
        await self.compactor.compact_if_full()

    async def _end_early(self) -> Ending:
        await self._deliver([])  # or unread mail would start the next turn at once
        return Ending("done")

    def _count_step(self) -> Ending | None:
        """For a limit that spans turns. The kernel limits the steps of each one."""
        return None

    def _updates(self, warn: Warn) -> list[Stored]:
        """What has changed since the last step. Blocks."""
        return [*self._system_prompt.updates(warn)]

    async def _deliver(self, events: list[Stored]) -> None:
        """Store these events and the mailbox's contents. If that fails, the mail stays."""
        for plugin in self._plugins:
            await plugin.before_mail(self)
        mail, self.mailbox = self.mailbox, []
        try:
            for item in mail:
                events += await self._expand(item)
        except (AstridError, asyncio.CancelledError):
            self.mailbox[:0] = mail
            raise
        try:
            if events:
                await self.record(*events)  # a cancellation does not stop this
        except AstridError:
            self.mailbox[:0] = mail
            raise
        await self._delivered(mail)

    async def _expand(self, mail: Mail) -> list[Mail]:
        """A piece of mail as it enters the history."""
        return [mail]

    async def _delivered(self, mail: list[Mail]) -> None:
        """It has been stored."""

    async def _reply(self, history: History) -> Reply:
        while True:
            try:
                reply = await self._reply_that_fits(history)
            except ProviderError as error:
                self._reads.discard()
                await self._go_on_with(await self._failover.recover(error, self.emit))
                history = self.conversation.history
            else:
                self._failover.answered()
                return reply

    async def _go_on_with(self, model: Model) -> None:
        """Another model gets a new prefix, as it does when the user chooses it."""
        self.compactor.failed = False  # the same outage may have been the cause
        if model is self.serving:
            return
        self.serving = model
        await self.record(*await self.session.events.in_thread(self._system_prompt.updates))
        self.session.changed()
        await self._fit_window()
        if reason := await self.over_budget():
            raise BudgetError(reason)

    async def _reply_that_fits(self, history: History) -> Reply:
        try:
            return await self._request(history)
        except ContextOverflowError as overflow:
            try:
                await self.compactor.recover(overflow)
            except ContextOverflowError as failed:
                if isinstance(outage := failed.__cause__, UnavailableError) and outage.temporary:
                    raise outage from None
                raise
        try:
            return await self._request(self.conversation.history)
        except ContextOverflowError as overflow:
            raise ContextOverflowError(f"{overflow} {WAY_OUT}") from overflow

    async def _request(self, history: History) -> Reply:
        written: list[str] = []
        self._reads.discard()

        def watch(event: Delta | Retrying) -> None:
            if isinstance(event, Retrying):
                written.clear()
                self._reads.discard()
            elif event.kind == "text":
                written.append(event.text)
            self.emit(event)

        try:
            with self.meter(history) as meter:
                reply = await self.serving.reply(history, watch, self._reads.start, meter, self._failover.retries)
                meter.finish(reply.usage)
        except (asyncio.CancelledError, BudgetError) as cause:
            if written:
                opening = OVER_BUDGET if isinstance(cause, BudgetError) else INTERRUPTED
                await self.record(Notice("interruption", f"{opening}\n{''.join(written)}", kind="interruption"))
            raise
        return reply

    async def _record_step(self, event: Reply | ToolResult | Notice) -> None:
        """Results come here in call order, so even the second of two reads in one reply finds the first."""
        history = self.conversation.history.messages
        await self.record(abridged(event, history) if isinstance(event, ToolResult) else event)

    async def _may_end(self) -> bool:
        for plugin in self._plugins:
            if not self.mailbox:
                await plugin.before_end(self)
        return not self.mailbox
