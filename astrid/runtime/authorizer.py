"""Whether a call may run: what the policy says, what the user says, and the audit entry for it."""

import asyncio
import contextlib
import hashlib
import os
import shlex
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NoReturn, get_args

from msgspec.structs import replace

from astrid.guard.policy import Decision
from astrid.protocol.effects import Effect, Input, Mode, Reach, Read, Run, Scope, Use, Write, authority, stricter
from astrid.protocol.errors import ToolError
from astrid.protocol.events import MAIN, Answer, Approval, Remark
from astrid.protocol.messages import Diff
from astrid.protocol.text import valid
from astrid.runtime.asking import AnswersAhead, heading
from astrid.runtime.context import AgentContext, SessionContext
from astrid.runtime.plugin import Call

Later = Callable[[], Awaitable[list[Call]]]  # resolves the calls that come after one in its reply
STOPPED_ASKING = "the user's choice to stop asking in this workspace"


class DeniedError(ToolError):
    """A rule, the mode or the user said no."""

    def __init__(self, message: str, user_reason: str | None = None) -> None:
        super().__init__(message)
        self.user_reason = user_reason  # set if it was the user, and empty if they gave no reason


class Authorizer:
    def __init__(self, agent: AgentContext) -> None:
        self._agent, self._session, self._workspace = agent, agent.session, agent.workspace
        self._ahead = AnswersAhead()

    def begin_reply(self) -> None:
        self._ahead = AnswersAhead()

    async def decide(self, call: Call) -> Decision:
        """What the policy says, given the rules, the grants and the mode."""
        decision = await self._decide(call.tool, call.action.effects, self._agent.mode)
        if decision.verdict == "ask" and await asyncio.to_thread(self._session.grants.stopped_asking):
            return await self._as_routine(call) or decision
        return decision

    async def authorize(self, call: Call, decision: Decision | None = None, later: Later | None = None) -> Decision:
        """Return only if the call may run, and that is in the audit log. If it asks, so do the `later` calls."""
        if denial := self._ahead.denial(call):  # it stands even if the call would no longer ask
            await self._deny_for_user(call, denial)
        decision = await self._with_verdict(call, decision or await self.decide(call))
        while decision.verdict == "run" and not await self._session.grants.spend(decision):
            decision = await self._with_verdict(call, await self.decide(call))
        if decision.verdict == "ask":
            with self._agent.asking():
                return await self._ask_in_turn(call, later)
        if decision.verdict == "refuse":
            await self._deny(call, decision.by, _refusal(decision, self._agent.mode, self._workspace.root))
        if decision.by == STOPPED_ASKING:
            self._session.state(_tell_of_stopped_asking)
        await self._audit(call, "allowed", decision.by)
        return decision

    async def _as_routine(self, call: Call) -> Decision | None:
        """The decision to run it, if the choice to stop asking would cover it.

        That choice rests on the sandbox and on rewind, so both are checked for each call.
        """
        agent, options, workspace, effects = self._agent, self._session.options, self._workspace, call.action.effects
        told_to_ask = options.flags.get("mode") == "safe" or any(config.mode == "safe" for config in agent.configs)
        at_terminal = options.interactive and options.attended and self._session.driven_by_terminal
        if agent.mode != "safe" or told_to_ask or not at_terminal:
            return None
        decision = await self._decide(call.tool, effects, "guided")
        if decision.verdict != "run" or await workspace.sandbox.start() not in ("full", "monitored"):
            return None
        written = [effect.path for effect in effects if isinstance(effect, Write)]
        if not await asyncio.to_thread(lambda: all(map(workspace.policy.can_restore, written))):
            return None
        return replace(decision, by=STOPPED_ASKING)

    async def _decide(self, tool: str, effects: tuple[Effect, ...], mode: Mode) -> Decision:
        grants, workspace = self._session.grants, self._workspace
        # Only a decision on a command depends on the sandbox, so nothing else waits for that to start.
        confinement = await workspace.sandbox.start() if any(isinstance(e, Run) for e in effects) else "full"

        def decide() -> Decision:
            grants.refresh()
            if workspace.checkout and any(isinstance(effect, Write) for effect in effects):
                workspace.boundary.protect_for_git(workspace.checkout.configured_paths())
            return workspace.policy.decide(tool, effects, mode, confinement)

        decision = await asyncio.to_thread(decide)
        self._session.warn(*grants.problems)
        return decision

    async def _with_verdict(self, call: Call, decision: Decision) -> Decision:
        said = call.verdict
        match said.permission, decision.verdict:
            case "deny", "run" | "ask":
                return replace(decision, verdict="refuse", by=said.by, reasons=(said.reason,))
            case "ask", "run" if not self._session.options.unrestricted:
                return replace(decision, verdict="ask", by=said.by, reasons=(said.reason,))
            case "ask", "ask":  # no grant would answer the hook
                return replace(decision, reasons=(said.reason, *decision.reasons), rules=())
            case "allow", "ask" if (await self._decide(call.tool, call.action.effects, "autonomous")).verdict == "run":
                return replace(decision, verdict="run", by=said.by)
        return decision

    async def _judge(self, call: Call) -> Decision:
        return await self._with_verdict(call, await self.decide(call))

    async def _ask_in_turn(self, call: Call, later: Later | None) -> Decision:
        """After each wait the call is judged again, as a grant or the mode may have changed."""
        grants = self._session.grants
        async with self._session.approvals.queue:
            if denial := self._ahead.denial(call):  # given while it queued
                await self._deny_for_user(call, denial)
            decision = await self._judge(call)
            if decision.verdict == "ask" and (answer := await self._ask(call, decision, later)):
                if answer.scope is None:
                    await self._deny_for_user(call, answer)
                by = f"user ({answer.scope})"
                if answer.scope != "once":
                    await grants.add(decision.rules, answer.scope)
                    by += f": {', '.join(decision.rules)}"
                if answer.stop_asking:
                    await asyncio.to_thread(grants.set_stopped_asking, True)
                    self._session.state(_tell_of_stopped_asking)
                    by += ", who chose to stop asking"
                if (await self.decide(call)).verdict != "refuse":
                    await grants.spend(decision)
                    await self._audit(call, "allowed", by)
                    return decision
        return await self.authorize(call, None, later)

    async def _ask(self, call: Call, decision: Decision, later: Later | None) -> Answer | None:
        """None if the mode changed meanwhile, and the call no longer asks."""
        session, mode = self._session, self._agent.mode
        if not session.options.attended:
            decide, reasons = partial(self._decide, call.tool), tuple(map(session.clean, decision.reasons))
            effects = () if call.verdict.permission == "ask" else call.action.effects  # a hook asks in every mode
            message = await _unattended_refusal(reasons, self._grants_for(decision), effects, mode, decide)
            await self._deny(call, f"{decision.by}, unattended", message)
        approval = await self._approval(call, decision)
        if answer := self._ahead.take(call, approval):
            return answer
        following = await self._following(await later()) if later else []
        calls = [call, *(it for it, _ in following)]
        offers = not call.verdict.permission and not await asyncio.to_thread(session.grants.stopped_asking)
        offers = offers and any([await self._as_routine(it) for it in calls])
        approval = replace(approval, following=tuple(it for _, it in following), offers_to_stop_asking=offers)
        watching = asyncio.create_task(self._withdraw_once_decided(call, approval, mode))
        try:
            answer = await session.approvals.ask(self._agent.id, approval)
        finally:
            watching.cancel()
        for (later_call, shown), given in zip(following, answer.following if answer else (), strict=False):
            self._ahead.keep(later_call, shown, given)
        return answer

    async def _withdraw_once_decided(self, call: Call, approval: Approval, mode: Mode) -> None:
        def mode_changed() -> bool:
            return self._agent.mode != mode

        while True:
            await self._session.until(mode_changed)
            mode = self._agent.mode
            if (await self._judge(call)).verdict != "ask":
                return self._session.approvals.withdraw(approval)

    async def _following(self, calls: list[Call]) -> list[tuple[Call, Approval]]:
        """Those that would ask as things stand. One whose change cannot be shown yet asks in its turn."""
        following = []
        for call in filter(self._ahead.is_open, calls):
            with contextlib.suppress(Exception):  # the call meets it again when it runs, and tells the model
                if (decision := await self.decide(call)).verdict == "ask":
                    following.append((call, await self._approval(call, decision)))
        return following

    async def _approval(self, call: Call, decision: Decision) -> Approval:
        rules, diff = self._grants_for(decision), await self._preview(call)
        reasons = tuple(self._session.clean(reason) for reason in decision.reasons if reason not in decision.obvious)
        scopes: tuple[Scope, ...] = get_args(Scope) if rules else ("once",)
        # The user judges the real command, so this title is not redacted. It is shown and never stored.
        title, asked_id, asker = valid(call.action.title), os.urandom(6).hex(), self._agent.label
        approval = Approval(asked_id, call.id, call.tool, title, reasons, decision.risk, scopes, rules, diff, asker)
        match call.tool, call.action.effects:
            case "bash", (Reach(host=host, port=port),):
                approval = replace(approval, host=authority(host, None if port == 443 else port))
        return replace(approval, heading=await asyncio.to_thread(heading, call, approval.host, self._workspace.root))

    def _grants_for(self, decision: Decision) -> tuple[str, ...]:
        """A grant is stored, and must not hold a secret."""
        return decision.rules if all(self._session.clean(rule) == rule for rule in decision.rules) else ()

    async def _deny_for_user(self, call: Call, answer: Answer) -> NoReturn:
        reason = f"Their reason: {answer.reason}" if answer.reason else "Do not try it another way."
        await self._deny(call, "user", f"The user denied this call. {reason}", self._session.clean(answer.reason))

    async def _preview(self, call: Call) -> Diff | None:
        try:
            diff = await call.action.preview() if call.action.preview else None
            return diff and Diff(diff.path, valid(diff.hunks))
        except ToolError:
            reads = tuple(effect for effect in call.action.effects if isinstance(effect, Read))
            if (await self._decide(call.tool, reads, self._agent.mode)).verdict == "run":
                raise
            # The error may quote a file that the model may not read.
            raise ToolError("This change does not apply to the file as it is. Read the file first.") from None

    async def _deny(self, call: Call, by: str, message: str, user_reason: str | None = None) -> NoReturn:
        await self._audit(call, "denied", by)
        raise DeniedError(message, user_reason)

    async def _audit(self, call: Call, verdict: Literal["allowed", "denied"], by: str) -> None:
        clean = self._session.clean
        effects = tuple(_redacted(effect, clean) for effect in call.action.effects)
        digest = hashlib.sha256(call.arguments.encode(errors="replace")).hexdigest()
        about = {"agent": self._agent.id, "call_id": call.id, "tool": call.tool, "title": call.title}
        await self._session.audit_now(
            "decision", effects, verdict=verdict, by=clean(by), arguments_digest=digest, **about
        )


def _tell_of_stopped_asking(session: SessionContext) -> None:
    text = "Edits and sandboxed commands run unasked in this workspace. /permissions revoke takes that back."
    session.events.emit(MAIN, Remark(text))


def _redacted(effect: Effect, clean: Callable[[str], str]) -> Effect:
    match effect:
        case Input():  # what came earlier has its own entries
            return replace(effect, command=clean(effect.command), earlier="")
        case Run():
            return replace(effect, command=clean(effect.command))
        case Reach():
            return replace(effect, host=clean(effect.host))
        case Use():
            return replace(effect, reason=clean(effect.reason))
    return effect


ISOLATION = "the worktree's isolation"  # the source of the rule that keeps writes out of the user's checkout
Decide = Callable[[tuple[Effect, ...], Mode], Awaitable[Decision]]


def _refusal(decision: Decision, mode: Mode, workspace: Path) -> str:
    """Tells the model the cause, and what would be allowed."""
    if decision.by == f"{mode} mode":
        way = "Reading, searching and read-only commands run now. This can run once the user leaves plan mode."
    elif ISOLATION in decision.by:
        way = f"Change the copy in {workspace} instead."
    elif decision.denying:
        sources = ", ".join(dict.fromkeys(rule.source for rule in decision.denying))
        way = f"Only the user can lift it ({sources}). A call without the part that it covers is not affected."
    else:  # a hook or a guard, which gives its own advice
        way = ""
    return " ".join(filter(None, ["Refused.", *decision.reasons, way]))


async def _unattended_refusal(
    reasons: Sequence[str], rules: Sequence[str], effects: tuple[Effect, ...], mode: Mode, decide: Decide
) -> str:
    """For a call that would ask, where nobody can answer."""
    ways = []
    if (await decide(effects, mode)).verdict == "ask":  # or else it is a hook that asks
        confined = tuple(replace(it, access="workspace") if isinstance(it, Run) else it for it in effects)
        may_work = confined != effects and not any(_writes_git(it) for it in effects if isinstance(it, Run))
        if may_work and (await decide(confined, mode)).verdict == "run":
            ways.append("Without `access` it may work in the sandbox, unless it has already failed there.")
        for looser in (it for it in get_args(Mode) if stricter(it, mode) != it):
            if (await decide(effects, looser)).verdict == "run":
                ways.append(f"It would run under --mode {looser}.")
                break
    if rules:  # last, so that the flags can be copied
        ways.append("The user can let it run with " + " ".join(f"--allow {shlex.quote(rule)}" for rule in rules))
    ways = ways or ["It can only run in an attended session."]
    return " ".join(["Refused: this needs approval, and nobody can be asked.", *reasons, *ways])


def _writes_git(run: Run) -> bool:
    """Such a command is sure to fail in the plain sandbox, so that is not suggested."""
    from astrid.guard import shell

    if run.access == "git":
        return True
    try:
        commands = shell.analyse(run.command, run.cwd).commands
    except shell.TooComplex:
        return False
    return any(Path(it.words[0].text).name == "git" and not it.read_only for it in commands)
