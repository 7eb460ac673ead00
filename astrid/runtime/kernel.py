"""One turn: ask the model, run its calls, and repeat until something says stop. It keeps nothing between turns."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from astrid.config.settings import Limits
from astrid.protocol.errors import AstridError, BudgetError, ContextOverflowError
from astrid.protocol.events import Outcome, Stop
from astrid.protocol.messages import Finish, History, Notice, Reply, ToolCall, ToolResult, Usage
from astrid.runtime.slips import correction

NUDGE = "\n\nFind the cause before you try again."  # ends a failed call's content
CANCELLED = "Cancelled by the user. If it had begun, it may have taken effect in part."
UNUSABLE: dict[Finish, str] = {
    "output_limit": "Not run: your reply hit the output limit, so its calls may be cut short. Use smaller pieces.",
    "malformed": "Not run: the provider found the reply's calls malformed. Write them again.",
    "refusal": "Not run: the reply ended in a refusal.",
}


class Prepared(Struct, frozen=True):
    """A call that is ready to run. `run` turns every failure into a result."""

    read_only: bool
    run: Callable[[], Awaitable[ToolResult]]
    queues_itself: bool = False  # it has a queue of its own, so it takes none of the slots for parallel calls
    title: str = ""  # for its result, should it be cancelled

    @classmethod
    def answered(cls, result: ToolResult) -> "Prepared":
        return cls(True, lambda: asyncio.sleep(0, result))


Prepare = Callable[[ToolCall], Awaitable[Prepared]]
Record = Callable[[Reply | ToolResult | Notice], Awaitable[None]]  # completes even if its caller is cancelled


class Batch:
    """The tool calls of one reply. Each gets exactly one result, in call order, whatever happens."""

    def __init__(self, reply: Reply, prepare: Prepare, record: Record, limits: Limits) -> None:
        self._reply, self._prepare, self._record, self._limits = reply, prepare, record, limits
        self._slots = asyncio.Semaphore(limits.parallel_calls)
        self._running: deque[asyncio.Task[ToolResult]] = deque()
        self._results: list[ToolResult] = []
        self._titles: dict[str, str] = {}

    async def run(self) -> list[ToolResult]:
        """Record the reply, then run its calls: read-only neighbours together, any other alone."""
        try:
            await self._record(self._reply)
            for position, call in enumerate(self._reply.calls):
                prepared = await self._ready(position, call)
                self._titles[call.id] = prepared.title
                if not prepared.read_only:
                    await self._collect()
                self._running.append(asyncio.create_task(self._run_one(prepared)))
                if not prepared.read_only:
                    await self._collect()
            await self._collect()
        except asyncio.CancelledError:
            await self._stop()
            await self._answer_the_rest()
            raise
        except Exception:
            await self._stop()  # nothing more can be recorded, so nothing may go on acting
            raise
        return self._results

    async def _ready(self, position: int, call: ToolCall) -> Prepared:
        reason = UNUSABLE.get(self._reply.finish)
        if position >= self._limits.calls_per_reply:
            reason = f"Not run: one reply may hold {self._limits.calls_per_reply} calls at most. Send it again."
        return Prepared.answered(ToolResult(call.id, "skipped", reason)) if reason else await self._prepare(call)

    async def _run_one(self, prepared: Prepared) -> ToolResult:
        async with contextlib.nullcontext() if prepared.queues_itself else self._slots:
            result = await prepared.run()
        return (
            replace(result, content=result.content + NUDGE, advice_length=len(NUDGE))
            if result.status == "failed"
            else result
        )

    async def _collect(self) -> None:
        while self._running:
            await asyncio.shield(self._running[0])
            await self._keep(self._running.popleft().result())

    async def _keep(self, result: ToolResult) -> None:
        self._results.append(result)
        await self._record(result)

    async def _stop(self) -> None:
        for task in self._running:
            task.cancel()
        if self._running:
            await asyncio.wait(self._running, timeout=self._limits.cancel_seconds)

    async def _answer_the_rest(self) -> None:
        for call in self._reply.calls[len(self._results) :]:
            task = self._running.popleft() if self._running else None
            if task and task.done() and not task.cancelled() and not task.exception():
                await self._keep(task.result())
            else:
                await self._keep(ToolResult(call.id, "cancelled", CANCELLED, self._titles.get(call.id, "")))


EXIT_CODES: dict[Stop, int] = {"done": 0, "cancelled": 130}
EXIT_AT_A_LIMIT = 3


class Ending(NamedTuple):
    stop: Stop
    reason: str = ""


OUT_OF_ROOM = Ending("output_limit", "The reply hit the output limit. Ask for the rest, or raise limits.output_tokens.")
MALFORMED = Ending("stuck", "Stopped: the model keeps writing malformed calls. Try another model.")
SLIPPING = Ending(
    "stuck",
    "Stopped: the model keeps giving no answer, or writing its calls as text. "
    "Check that its server parses tool calls, or try another model.",
)


class Turn(Struct, frozen=True):
    limits: Limits
    before_step: Callable[[], Awaitable[History | Ending]]  # delivers mail, and checks the budgets
    reply: Callable[[History], Awaitable[Reply]]  # one whole reply, after any retries; else `ProviderError`
    prepare: Prepare
    record: Record
    may_end: Callable[[], Awaitable[bool]]  # not while mail is waiting


async def run_turn(turn: Turn) -> Outcome:
    """Cancel the task that runs this to cancel the turn: it still returns an outcome."""
    progress = _Progress(turn.limits)
    try:
        return progress.outcome(await _take_steps(turn, progress))
    except asyncio.CancelledError:
        return progress.outcome(Ending("cancelled", "Interrupted."))
    except BudgetError as error:
        return progress.outcome(Ending("budget", str(error)))
    except ContextOverflowError as error:
        return progress.outcome(Ending("context_full", str(error)))
    except AstridError as error:
        return progress.outcome(Ending("error", str(error)), error.exit_code)
    except Exception as error:  # a fault of our own must not cost the user their session
        return progress.outcome(Ending("error", f"Internal error: {error!r}. Send a message to try again."), 1)


async def _take_steps(turn: Turn, progress: "_Progress") -> Ending:
    while progress.steps < turn.limits.steps:
        history = await turn.before_step()
        if isinstance(history, Ending):
            return history
        reply = await turn.reply(history)
        progress.count(reply)
        results = await Batch(reply, turn.prepare, turn.record, turn.limits).run()
        slip = correction(reply, history.prefix)
        if ending := _cut_short(reply) or progress.stuck(reply, results, bool(slip)):
            return ending
        if slip:
            await turn.record(slip)
        elif reply.finish == "end" and not results and await turn.may_end():
            return Ending("done")
    return out_of_steps(progress.steps)


def out_of_steps(steps: int) -> Ending:
    return Ending("step_limit", f"Stopped at the limit of {steps} model calls. Send a message to go on.")


def _cut_short(reply: Reply) -> Ending | None:
    if reply.finish == "refusal":
        return Ending("refusal", "The model declined to go on. Rephrase the request, or try another model.")
    return OUT_OF_ROOM if reply.finish == "output_limit" and not reply.calls else None


class _Progress(Struct):
    limits: Limits
    steps: int = 0
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0
    started: float = field(default_factory=time.monotonic)
    unusable_replies: int = 0
    failures: list[tuple[str, str]] = field(default_factory=list)  # the latest run of one failing call

    def count(self, reply: Reply) -> None:
        self.steps += 1
        self.usage += reply.usage
        self.seconds += reply.seconds

    def stuck(self, reply: Reply, results: list[ToolResult], slipped: bool) -> Ending | None:
        # A call that is repeated within one reply counts once: the model had not yet seen it fail.
        attempts = {
            (call.name, call.arguments): result.status for call, result in zip(reply.calls, results, strict=True)
        }
        for attempt, status in attempts.items():
            if status != "skipped":
                repeats = self.failures if attempt in self.failures else []
                self.failures = [] if status == "ok" else [*repeats, attempt]
        unusable = slipped or reply.finish in ("output_limit", "malformed")
        self.unusable_replies = self.unusable_replies + 1 if unusable else 0
        if len(self.failures) >= self.limits.stuck_calls:
            name, times = self.failures[0][0], len(self.failures)
            return Ending(
                "stuck", f"Stopped: the same {name} call failed {times} times in a row. Send a hint to go on."
            )
        if self.unusable_replies >= self.limits.stuck_calls:
            return OUT_OF_ROOM if reply.finish == "output_limit" else SLIPPING if slipped else MALFORMED
        return None

    def outcome(self, ending: Ending, exit_code: int | None = None) -> Outcome:
        code = exit_code or EXIT_CODES.get(ending.stop, EXIT_AT_A_LIMIT)
        elapsed = time.monotonic() - self.started
        return Outcome(ending.stop, self.usage, self.seconds, self.steps, ending.reason, code, seconds=elapsed)
