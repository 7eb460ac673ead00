"""A session: the small API that every front end drives."""

import asyncio
import contextlib

from msgspec.structs import replace

from astrid.config.home import astrid_home
from astrid.core.effects import Confinement, Mode
from astrid.core.errors import AstridError, UsageError
from astrid.core.events import MAIN, Answer, Choices, Entry, Event, Granted, Outcome, Revoked, Status, Stored
from astrid.core.messages import Reply, ToolResult, UserMessage
from astrid.core.text import valid
from astrid.guard.repository import current_branch
from astrid.providers.connect import Model, connect
from astrid.runtime.agent import Agent
from astrid.runtime.journal import Listener
from astrid.runtime.opening import choose_model, configure, open_log
from astrid.runtime.options import Options
from astrid.runtime.receipt import make_receipt
from astrid.runtime.services import Services
from astrid.runtime.timeline import in_force
from astrid.store.database import Database


class Session:
    def __init__(self, options: Options, services: Services, model: Model, mode: Mode) -> None:
        self.options = options
        self.services = services
        self.main = Agent(MAIN, services, model, mode, self.announce)
        self._journal = services.journal
        self._journal.build = self._apply
        self._turn: asyncio.Task[Outcome] | None = None
        self._busy = self._cancellable = False
        self._window: int | None = None
        self._confinement: Confinement | None = None
        self._results: list[ToolResult] = []  # of the running turn
        self._announced: Status | None = None
        self._preparing = asyncio.create_task(self._prepare(model))

    @classmethod
    async def open(cls, options: Options) -> "Session":
        home = astrid_home()
        project, config = await asyncio.to_thread(configure, options, home)
        async with contextlib.AsyncExitStack() as on_failure:
            database = Database(home)
            on_failure.push_async_callback(database.close)
            log, origin = await open_log(options, database)
            on_failure.callback(log.release)
            past = await log.read()
            services = await asyncio.to_thread(Services, options, project, config, log)
            if origin:
                await services.checkpoints.copy_from(origin)
            last = next((e.event for e in reversed(past) if isinstance(e.event, Choices) and e.agent == MAIN), None)
            services.spending.chosen_usd = options.flags.get("budget", {}).get("session_usd", last and last.budget_usd)
            model = await asyncio.to_thread(choose_model, options, last, config.settings, home)
            session = cls(options, services, model, options.flags.get("mode") or (last or config.settings).mode)
            warnings = [*config.warnings, *database.warnings]
            await asyncio.to_thread(services.briefing.spark.refresh, warnings.append)
            services.journal.warn_once(*warnings)
            await session._restore(past)
            on_failure.pop_all()
        return session

    @property
    def id(self) -> str:
        return self._journal.log.id

    @property
    def saved(self) -> bool:
        """Whether there is anything to resume."""
        return self._journal.saved

    @property
    def status(self) -> Status:
        spark = self.services.briefing.spark.current
        return Status(
            model=self.main.model.name,
            mode=self.main.mode,
            workspace=valid(str(self.options.workspace)),
            branch=self._journal.branch,
            callsign=spark.callsign,
            role=spark.role,
            busy=self._busy,
            usage=self.services.spending.usage,
            context_tokens=self.main.conversation.context_tokens,
            context_window=self._window,
            pending=tuple(mail.text for mail in self.main.mailbox if isinstance(mail, UserMessage)),
            sandbox=self.services.sandbox.name if self._confinement else "",
            confinement=self._confinement,
        )

    def subscribe(self, listener: Listener) -> None:
        """Hear every event from now on, and the warnings so far."""
        self._journal.subscribe(listener)

    async def transcript(self) -> list[Entry]:
        return in_force(await self._journal.log.read())

    def send(self, text: str) -> None:
        """Start a turn, or steer the one that is running."""
        text, limit = valid(text), self.services.settings.limits.prompt_bytes
        if not text.strip():
            raise UsageError("The prompt is empty. Say what astrid should do.")
        if len(text.encode()) > limit:
            raise UsageError(f"The prompt is over the limit of {limit:,} bytes. Save it as a file and name the file.")
        self.main.mailbox.append(UserMessage(text))
        self._start()

    def take_back(self) -> list[str]:
        """Withdraw the messages that the model has not read."""
        texts = list(self.status.pending)
        self.main.mailbox[:] = [mail for mail in self.main.mailbox if not isinstance(mail, UserMessage)]
        self.announce()
        return texts

    def answer(self, approval_id: str, answer: Answer) -> None:
        self.services.approvals.answer(approval_id, answer)

    def cancel(self) -> None:
        # Deferred, so that a turn which was only just created has begun, and can report its outcome.
        asyncio.get_running_loop().call_soon(self._cancel_turn)

    async def wait(self) -> Outcome:
        """The outcome of the latest turn."""
        if self._turn is None:
            raise UsageError("There is no turn to wait for. Send a message first.")
        outcome = await asyncio.shield(self._turn)
        return await self.wait() if self._busy else outcome

    async def set_mode(self, mode: Mode) -> None:
        self.main.mode = mode
        await self._keep_choices()

    async def set_model(self, name: str) -> None:
        self.main.model = await asyncio.to_thread(connect, name, self.services.settings, self.services.home)
        self._preparing.cancel()
        self._preparing = asyncio.create_task(self._prepare(self.main.model))
        await self._keep_choices()

    async def record(self, *events: Stored) -> None:
        await self._journal.record(MAIN, *events)

    async def move_head(self, parent: int | None, *events: Stored) -> None:
        """Take the conversation back to `parent`, and go on from there with these events."""
        await self._journal.record_under(parent, *events)
        await self._enter(await self.transcript())

    async def close(self) -> None:
        self._preparing.cancel()
        if self._busy:
            self.main.mailbox.clear()
            self.cancel()
            await self.wait()
        await self.main.close()
        await self.services.close()

    async def _restore(self, past: list[Entry]) -> None:
        self._journal.resume(past)
        for entry in past:
            self._count(entry.event)
        await self._enter(in_force(past))

    async def _enter(self, timeline: list[Entry]) -> None:
        own = [entry for entry in timeline if entry.agent == MAIN]
        self.main.restore(entry.event for entry in own)
        self.services.turn = max((entry.id or 0 for entry in own if isinstance(entry.event, UserMessage)), default=0)
        await self.main.answer_open_calls()
        self.announce()

    async def _keep_choices(self) -> None:
        self.announce()
        if self.saved:
            await self._journal.record(MAIN, self.main.choices)

    def _start(self) -> None:
        if not self._busy:
            self._busy = True
            self._turn = asyncio.create_task(self._take_turn())
        self.announce()

    async def _take_turn(self) -> Outcome:
        self._cancellable, self._results = True, []
        turn = self.services.turn + 1 if self.status.pending else self.services.turn
        try:
            outcome = await self.main.take_turn()
            self._cancellable = False
            self._journal.branch = await asyncio.to_thread(current_branch, self.options.workspace)
            outcome = await self._conclude(outcome, turn)
        finally:
            self._busy = self._cancellable = False
            self.announce()
        if self.main.mailbox and outcome.stop == "done":  # it came while the outcome was being stored
            self._start()
        return outcome

    async def _conclude(self, outcome: Outcome, since: int) -> Outcome:
        try:
            receipt = await make_receipt(self.services.checkpoints, since, self._results, self.options.workspace)
            outcome = replace(outcome, receipt=receipt)
            if self.saved:
                await self._journal.record(MAIN, outcome)
                return outcome
        except AstridError as error:
            outcome = replace(outcome, stop="error", reason=str(error), exit_code=error.exit_code)
        self._journal.show(MAIN, outcome)
        return outcome

    def _cancel_turn(self) -> None:
        if self._turn and self._cancellable:
            self._cancellable = False
            self._turn.cancel()

    async def _prepare(self, model: Model) -> None:
        if self.options.offline:
            return
        facts = await model.prepare()
        self._window = facts.context_window
        if facts.note:
            self._journal.warn_once(facts.note)
        self.announce()
        self._confinement = await self.services.sandbox.start()
        if self._confinement in ("partial", "none"):
            self._journal.warn_once(self.services.sandbox.advice)
        self.announce()
        with contextlib.suppress(AstridError):  # the first call meets it again, and is refused with it
            await self.services.audit.prepare()

    def _apply(self, entry: Entry) -> None:
        self._count(entry.event)
        if entry.agent == MAIN:
            self.main.apply(entry.event)
        match entry.event:
            case UserMessage() if entry.agent == MAIN and entry.id:
                self.services.turn = entry.id
            case ToolResult() as result:
                self._results.append(replace(result, content="", images=()))

    def _count(self, event: Event) -> None:
        """Spending and grants hold for the whole session, whichever events are in force."""
        match event:
            case Reply(usage=usage):
                self.services.spending.add(usage)
            case Granted() | Revoked():
                self.services.grants.apply(event)

    def announce(self) -> None:
        if (status := self.status) != self._announced:
            self._announced = status
            self._journal.show(MAIN, status)
