"""The one way that a model acts: resolve a call to effects, decide on those, and run that same call."""

import asyncio
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from astrid.core.effects import Mode, Read, Scope, Write
from astrid.core.errors import AstridError, ToolError
from astrid.core.events import Approval, CallOutput, CallStarted, Granted
from astrid.core.messages import CallStatus, Diff, ToolCall, ToolResult
from astrid.core.text import valid
from astrid.core.tools import Action, Output, Running
from astrid.guard.policy import Decision
from astrid.kernel.batch import Prepared
from astrid.runtime.services import Services
from astrid.runtime.toolbox import InvalidCallError, Toolbox
from astrid.tools.spill import clip


class DeniedError(ToolError):
    """A rule, the mode or the user said no."""


@dataclass(frozen=True)
class Resolved:
    id: str
    tool: str
    action: Action

    @property
    def title(self) -> str:
        return valid(self.action.title)


class Gate:
    def __init__(self, agent: str, services: Services, toolbox: Toolbox, mode: Callable[[], Mode]) -> None:
        self._agent, self._services, self._toolbox, self._mode = agent, services, toolbox, mode

    async def prepare(self, call: ToolCall) -> Prepared:
        try:
            resolved = Resolved(call.id, *self._toolbox.resolve(call.name, call.arguments))
            mode, decision = self._mode(), await self._decide(resolved)
        except Exception as error:
            return Prepared.answered(await self._result(call.id, "", *_failure(error)))
        together = decision.read_only and not resolved.action.ordered
        return Prepared(together, partial(self._settle, resolved, decision, mode))

    async def _settle(self, call: Resolved, decision: Decision, mode: Mode) -> ToolResult:
        show = partial(self._services.journal.show, self._agent)
        show(CallStarted(call.id, call.tool, call.title))
        try:
            await self._clear(call, decision if mode == self._mode() else await self._decide(call))
            output = await call.action.run(Running(call.id, lambda text: show(CallOutput(call.id, valid(text)))))
        except Exception as error:
            return await self._result(call.id, call.title, *_failure(error))
        for effect in call.action.effects:
            self._services.briefing.instructions.reach(effect.path if isinstance(effect, Read | Write) else effect.cwd)
        return await self._result(call.id, call.title, "failed" if output.failed else "ok", output)

    async def _decide(self, call: Resolved) -> Decision:
        return await asyncio.to_thread(self._services.policy.decide, call.tool, call.action.effects, self._mode())

    async def _clear(self, call: Resolved, decision: Decision) -> None:
        """Return if the call may run. After each wait it is judged again, as a grant or the mode may have changed."""
        if decision.verdict == "ask":
            async with self._services.approvals.queue:
                decision = await self._decide(call)
                if decision.verdict == "ask":
                    await self._ask(call, decision)
                    decision = await self._decide(call)
        if decision.verdict == "refuse":
            raise DeniedError(f"Refused. {' '.join(decision.reasons)}")

    async def _ask(self, call: Resolved, decision: Decision) -> None:
        rules, reasons = tuple(map(valid, decision.rules)), tuple(map(valid, decision.reasons))
        if not self._services.approvals.attended:
            flags = " ".join(f"--allow {shlex.quote(rule)}" for rule in rules)
            way_out = f"The user can let it run with {flags}" if flags else "It can only run in an attended session."
            raise DeniedError(f"Refused: this needs approval, and nobody can be asked. {' '.join(reasons)} {way_out}")
        scopes: tuple[Scope, ...] = ("once", "session") if rules else ("once",)
        diff = await self._preview(call)
        approval = Approval(
            os.urandom(6).hex(), call.id, call.tool, call.title, reasons, decision.risk, scopes, rules, diff
        )
        answer = await self._services.approvals.ask(self._agent, approval)
        if answer.scope is None:
            reason = f"Their reason: {answer.reason}" if answer.reason else "Do not try it another way."
            raise DeniedError(f"The user denied this call. {reason}")
        if answer.scope == "session":
            await self._services.journal.record(self._agent, Granted(rules))

    async def _preview(self, call: Resolved) -> Diff | None:
        try:
            return _valid_diff(await call.action.preview()) if call.action.preview else None
        except ToolError:
            reads = tuple(effect for effect in call.action.effects if isinstance(effect, Read))
            if self._services.policy.decide(call.tool, reads, self._mode()).verdict == "run":
                raise
            # The error may quote a file that the model has no leave to read.
            raise ToolError("This change does not apply to the file as it is. Read the file first.") from None

    async def _result(self, call_id: str, title: str, status: CallStatus, output: Output) -> ToolResult:
        content, limits = valid(output.content), self._services.settings.limits
        if len(content.encode()) > limits.result_bytes:
            content = await asyncio.to_thread(clip, content, self._services.spill, limits)
        details = _valid_diff(output.details) if isinstance(output.details, Diff) else output.details
        return ToolResult(
            call_id, status, content if content.strip() else "(empty)", title, details, output.images, output.seen
        )


def _valid_diff(diff: Diff) -> Diff:
    return Diff(valid(diff.path), valid(diff.hunks))


def _failure(error: Exception) -> tuple[CallStatus, Output]:
    match error:
        case DeniedError():
            return "denied", Output(str(error))
        case InvalidCallError():
            return "invalid", Output(str(error))
        case ToolError() | AstridError():
            return "failed", Output(str(error))
    return "failed", Output(f"{type(error).__name__}: {error}")
