"""One agent: its conversation, mailbox and tools, and the turns that the kernel runs for it."""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from astrid.context.briefing import instruction_files, news
from astrid.context.spark_tool import spark_tool
from astrid.core.effects import Mode
from astrid.core.errors import AstridError
from astrid.core.events import Choices, Delta, Event, Outcome, Remark, Retrying, Stored
from astrid.core.messages import Exit, FileVersion, History, Notice, Reply, ToolResult, UserMessage
from astrid.core.text import valid
from astrid.kernel.turn import Ending, Turn, run_turn
from astrid.providers.connect import Model
from astrid.runtime.checkpoint_tools import checkpoint_tools
from astrid.runtime.conversation import Conversation
from astrid.runtime.gate import Gate
from astrid.runtime.services import Services
from astrid.runtime.toolbox import Toolbox
from astrid.tools.builtin import builtin_tools
from astrid.tools.desk import Desk

INTERRUPTED = "The user interrupted your reply. You had written:"


class Agent:
    def __init__(self, name: str, services: Services, model: Model, mode: Mode, changed: Callable[[], None]) -> None:
        self.id = name
        self.model = self._serving = model  # a newly chosen model serves from the next step on
        self.mode = mode
        self.mailbox: list[UserMessage | Notice] = []
        self.conversation = Conversation()
        self._services = services
        self._changed = changed
        self._desk = Desk(
            services.workspace, services.spill, services.settings.limits, services.policy.may_read, services.sandbox
        )
        self._toolbox = Toolbox(
            [*builtin_tools(self._desk), spark_tool(services.briefing.spark, self._desk)],
            rare=checkpoint_tools(services),
        )
        self._gate = Gate(name, services, self._toolbox, lambda: self.mode)
        self._record = partial(services.journal.record, name)
        self._unread: list[FileVersion] = []

    @property
    def choices(self) -> Choices:
        return Choices(self.model.name, self.mode, self._services.spending.chosen_usd)

    def restore(self, events: Iterable[Event]) -> None:
        """Become the agent that these stored events describe."""
        self.conversation = Conversation()
        self._desk.seen.clear()
        self._unread = []
        self._desk.cwd = self._desk.root
        for event in events:
            self.apply(event)
        for file in instruction_files(self.conversation.told):
            self._services.briefing.instructions.reach(file)

    def apply(self, event: Event) -> None:
        self.conversation.apply(event)
        match event:
            case ToolResult(details=details):
                self._unread += event.seen
                if isinstance(details, Exit) and details.folder:
                    self._desk.cwd = Path(details.folder)
            case Reply():  # only now has the model seen what its earlier calls read
                self._desk.seen.update((version.path, version.stamp) for version in self._unread)
                self._unread = []

    async def take_turn(self) -> Outcome:
        self._services.briefing.instructions.rescan()
        show = partial(self._services.journal.show, self.id)
        limits = self._services.settings.limits
        return await run_turn(
            Turn(self, limits, self._gate.prepare, self._record, show, self._before_step, lambda: not self.mailbox)
        )

    async def reply(self, history: History, show: Callable[[Delta | Retrying], None]) -> Reply:
        written: list[str] = []

        def watch(event: Delta | Retrying) -> None:
            if isinstance(event, Retrying):
                written.clear()
            elif event.kind == "text":
                written.append(event.text)
            show(event)

        try:
            reply = await self._serving.reply(history, watch)
        except asyncio.CancelledError:
            if written:
                await self._record(Notice("interruption", valid(f"{INTERRUPTED}\n{''.join(written)}")))
            raise
        if reply.finish == "end" and not reply.calls and not reply.text.strip():
            self._services.journal.show(self.id, Remark("The model ended its turn without a word.", "warning"))
        return reply

    async def answer_open_calls(self) -> None:
        if missing := self.conversation.missing_results():
            await self._record(*missing)

    async def close(self) -> None:
        await self._desk.close()
        for model in {self.model, self._serving}:
            await model.aclose()

    async def _before_step(self) -> History | Ending:
        await self.answer_open_calls()
        if self._serving is not self.model:
            retired, self._serving = self._serving, self.model
            await retired.aclose()
        warnings: list[str] = []
        events = await asyncio.to_thread(self._news, warnings.append)
        self._services.journal.warn_once(*warnings)
        await self._deliver(events)
        self._changed()
        if objection := await self._services.spending.objection(self._serving.paid):
            return Ending("budget", objection)
        return self.conversation.history

    def _news(self, warn: Callable[[str], None]) -> list[Stored]:
        """All that has changed since the last step."""
        briefing, conversation = self._services.briefing, self.conversation
        parts = briefing.parts(self.mode, warn)
        choices = [] if self.choices == conversation.choices else [self.choices]
        if conversation.history.prefix.model == self._serving.name:
            return [*choices, *news(conversation.told, parts)]
        return [*choices, briefing.prefix(self._serving.name, self._toolbox.listed, parts, conversation.portable())]

    async def _deliver(self, events: list[Stored]) -> None:
        mail, self.mailbox = self.mailbox, []
        try:
            if events or mail:
                await self._record(*events, *mail)
        except AstridError:
            self.mailbox[:0] = mail
            raise
