"""The main agent, which takes a turn whenever mail wakes it."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator

from msgspec.structs import replace

from astrid.guard.repository import current_branch
from astrid.protocol.effects import Mode
from astrid.protocol.errors import AstridError, ProviderError, UsageError
from astrid.protocol.events import MAIN, Choices, Outcome, Remark, Stored
from astrid.protocol.messages import History, UserMessage
from astrid.providers.model import Model
from astrid.runtime.agent import Agent
from astrid.runtime.attachments import with_attachments
from astrid.runtime.context import Mail, SessionContext
from astrid.runtime.kernel import Ending, out_of_steps
from astrid.runtime.options import AgentConfig
from astrid.runtime.plugin import Warn

Work = Callable[[], Awaitable[None]]


class MainAgent(Agent):
    def __init__(self, session: SessionContext, model: Model, config: AgentConfig | None, mode: Mode) -> None:
        self.mode = mode
        super().__init__(MAIN, session, session.workspace, model, config, None)
        self.busy = False
        self.busy_since = 0.0
        self.follow_ups: list[UserMessage] = []  # each gets a turn of its own once the work before it is done
        self.steps = 0  # since the user last spoke, so that being woken does not renew the step limit
        self.first_turn = 0  # of the work that the user last asked for, however many turns that takes
        self._turn: asyncio.Task[Outcome] | None = None
        self._cancellable = self._cancelled = self._closed = self._suspended = False
        self._queued: list[Work] = []  # see `between_steps`
        self._only_queued = False  # the turn was started for that work, and ends with it

    @property
    def choices(self) -> Choices:
        role, caps = self.config.name if self.config else None, self.session.spending
        return Choices(self.model.name, self.mode, caps.chosen_usd, role, self.model.effort, caps.chosen_by_default)

    @property
    def has_user_mail(self) -> bool:
        return any(isinstance(mail, UserMessage) for mail in self.mailbox)

    def post(self, mail: Mail, wake: bool = True) -> None:
        self.mailbox.append(mail)
        if wake:
            self._only_queued = False
            self._start()
        self.session.changed()

    def start_follow_up(self) -> None:
        """Start the next queued message's turn, if all work has ended."""
        if self.follow_ups and not (self.busy or self.children or self._closed or self._suspended):
            self.mailbox.append(self.follow_ups.pop(0))
            self._start()

    def _release_follow_ups(self) -> None:
        """The work that they waited for has stopped short, so they go the way of other unread messages."""
        self.mailbox, self.follow_ups = [*self.mailbox, *self.follow_ups], []

    def wake(self) -> None:
        """Start a turn, unless one is running."""
        self._start()
        self.session.changed()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """No turn starts meanwhile. A message of the user's starts one afterwards."""
        self._suspended = True
        try:
            yield
        finally:
            self._suspended = False
            if self.has_user_mail:
                self.wake()

    def between_steps(self, work: Work) -> None:
        """Do something to the history when no call is open: now if idle, else before the next step."""
        self._queued.append(work)
        self._start(only_queued=True)
        self.session.changed()

    def cancel(self) -> None:
        self._cancelled = self.busy or bool(self.children)
        self._queued.clear()
        self._release_follow_ups()
        for child in self.children:
            child.cancel()
        # Deferred, so that a turn which was only just created has begun, and can report its outcome.
        asyncio.get_running_loop().call_soon(self._cancel_turn)

    async def wait(self) -> Outcome:
        """The latest turn's outcome, once no sub-agent is left whose result would start another."""
        if self._turn is None:
            raise UsageError("There is no turn to wait for. Send a message first.")

        def settled() -> bool:
            stopped = self._turn and self._turn.done() and self._turn.result().stop != "done"
            return not self.busy and bool(stopped or not self.children)

        await self.session.until(settled)
        outcome = self._turn.result()
        if self._cancelled and outcome.stop == "done":  # between turns, with sub-agents at work
            return replace(outcome, stop="cancelled", reason="Interrupted.", exit_code=130)
        return outcome

    async def close(self) -> None:
        self._closed = True
        self.cancel()
        await self.session.until(lambda: not self.busy and not self.children)
        await self.tool_context.close()

    async def _before_step(self) -> History | Ending:
        while self._queued:
            self.serving = self.model
            await self.answer_open_calls()
            try:
                await self._queued.pop(0)()
            except ProviderError as error:
                if self._only_queued:
                    raise
                self.emit(Remark(str(error), "warning"))
        return await (self._end_early() if self._only_queued else super()._before_step())

    def _count_step(self) -> Ending | None:
        if self.has_user_mail:
            self.steps = 0
        if self.steps >= self.session.settings.limits.steps:
            return out_of_steps(self.steps)
        self.steps += 1
        return None

    def _updates(self, warn: Warn) -> list[Stored]:
        return [*([] if self.choices == self.conversation.choices else [self.choices]), *super()._updates(warn)]

    async def _expand(self, mail: Mail) -> list[Mail]:
        return await with_attachments(self, mail) if isinstance(mail, UserMessage) else [mail]

    async def _delivered(self, mail: list[Mail]) -> None:
        for text in (item.text for item in mail if isinstance(item, UserMessage)):
            for plugin in self._plugins:
                await plugin.after_message(self, text)

    def _start(self, only_queued: bool = False) -> None:
        if not (self.busy or self._closed or self._suspended):
            self.busy, self._cancelled, self._only_queued = True, False, only_queued
            self.busy_since = time.time()
            self._turn = asyncio.create_task(self._run())
            self._turn.add_done_callback(self._turn_done)

    async def _run(self) -> Outcome:
        if self._only_queued or self.has_user_mail:
            self.first_turn = self.session.turn + 1
        self._cancellable = True
        outcome = await self.take_turn()
        self._cancellable = False
        events = self.session.events
        try:
            events.branch = await asyncio.to_thread(current_branch, self.workspace.root)
            for plugin in self._plugins:
                outcome = await plugin.after_turn(self, outcome)
            if outcome.stop != "done":
                self._release_follow_ups()
            if events.saved:
                await self.record(outcome)
                return outcome
        except AstridError as error:
            outcome = replace(outcome, stop="error", reason=str(error), exit_code=error.exit_code)
            self._release_follow_ups()
        self.emit(outcome)
        return outcome

    def _turn_done(self, turn: asyncio.Task[Outcome]) -> None:
        self.busy = False
        # Mail may have come while the outcome was being stored.
        if self.mailbox and not self._cancelled and not turn.cancelled() and turn.result().stop == "done":
            self._start()
        elif self._queued:
            self._start(only_queued=True)
        self.session.changed()

    def _cancel_turn(self) -> None:
        if self._turn and self._cancellable:
            self._cancellable = False
            self._turn.cancel()
