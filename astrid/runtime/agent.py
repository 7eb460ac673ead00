"""One agent: its conversation, mailbox and tools, and the turns that the kernel runs for it."""

import asyncio
from collections.abc import Callable
from functools import partial

from astrid.context.briefing import news
from astrid.context.spark_tool import spark_tool
from astrid.core.effects import Mode
from astrid.core.events import Delta, Event, ModeChanged, Outcome, Retrying, Stored
from astrid.core.messages import History, Notice, Reply, ToolResult, UserMessage
from astrid.kernel.turn import Ending, Turn, run_turn
from astrid.providers.connect import Model
from astrid.runtime.conversation import Conversation
from astrid.runtime.gate import Gate
from astrid.runtime.services import Services
from astrid.runtime.toolbox import Toolbox
from astrid.tools.builtin import builtin_tools
from astrid.tools.desk import Desk


class Agent:
    def __init__(self, name: str, services: Services, model: Model, mode: Mode, changed: Callable[[], None]) -> None:
        self.id = name
        self.model = self._serving = model  # a newly chosen model serves from the next step on
        self.mode = mode
        self.mailbox: list[UserMessage | Notice] = []
        self.conversation = Conversation()
        self.recorded_mode: Mode | None = None
        self._services = services
        self._changed = changed
        self._desk = Desk(
            services.workspace, services.spill, services.settings.limits, services.policy.may_read, services.environment
        )
        self._toolbox = Toolbox([*builtin_tools(self._desk), spark_tool(services.briefing.spark, self._desk)])
        self._gate = Gate(name, services, self._toolbox, lambda: self.mode)
        self._record = partial(services.journal.record, name)
        self._catching_up = asyncio.Lock()

    def apply(self, event: Event) -> None:
        self.conversation.apply(event)
        match event:
            case ToolResult():
                self._desk.seen.update((version.path, version.stamp) for version in event.seen)
            case ModeChanged():
                self.recorded_mode = event.mode
            case UserMessage() | Notice() if event in self.mailbox:
                self.mailbox.remove(event)

    async def take_turn(self) -> Outcome:
        self._services.briefing.instructions.rescan()
        show = partial(self._services.journal.show, self.id)
        limits = self._services.settings.limits
        return await run_turn(
            Turn(self, limits, self._gate.prepare, self._record, show, self._before_step, lambda: not self.mailbox)
        )

    async def reply(self, history: History, show: Callable[[Delta | Retrying], None]) -> Reply:
        return await self._serving.reply(history, show)

    async def catch_up(self, *, read_mail: bool = False) -> None:
        """Between steps, store all that has changed since the last one."""
        async with self._catching_up:
            if missing := self.conversation.missing_results():
                await self._record(*missing)
            if self._serving is not self.model:
                retired, self._serving = self._serving, self.model
                await retired.aclose()
            warnings: list[str] = []
            events = await asyncio.to_thread(self._news, warnings.append)
            self._services.journal.warn_once(*warnings)
            if events := [*events, *(self.mailbox if read_mail else ())]:
                await self._record(*events)
            self._changed()

    async def close(self) -> None:
        await self._desk.close()
        for model in {self.model, self._serving}:
            await model.aclose()

    def _news(self, warn: Callable[[str], None]) -> list[Stored]:
        briefing, conversation = self._services.briefing, self.conversation
        parts = briefing.parts(self.mode, warn)
        mode = [] if self.mode == self.recorded_mode else [ModeChanged(self.mode)]
        if conversation.history.prefix.model == self._serving.name:
            return [*mode, *news(conversation.told, parts)]
        return [briefing.prefix(self._serving.name, self._toolbox.listed, parts, conversation.portable()), *mode]

    async def _before_step(self) -> History | Ending:
        await self.catch_up(read_mail=True)
        spent, cap = self._services.usage.cost_usd or 0, self._services.settings.budget.session_usd
        if spent >= cap:
            return Ending(
                "budget", f"Stopped at the budget of ${cap:g}. Resume with a higher --max-budget-usd to go on."
            )
        return self.conversation.history
