"""The one way that a model acts: resolve a call to effects, decide on those, run that same call, and record it."""

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import dropwhile

from msgspec.structs import replace

from astrid.guard.action import Action, Output, Running
from astrid.guard.policy import Decision
from astrid.guard.redaction import Redactor
from astrid.protocol.effects import Effect, Mode, Read, Run, Write
from astrid.protocol.errors import AstridError, ToolError
from astrid.protocol.events import CallOutput, CallStarted, Event, Remark
from astrid.protocol.messages import CallStatus, Exit, Reply, ToolCall, ToolResult
from astrid.protocol.text import valid
from astrid.runtime.authorizer import STOPPED_ASKING, Authorizer, DeniedError, Later
from astrid.runtime.context import AgentContext
from astrid.runtime.kernel import Prepared
from astrid.runtime.plugin import Call, CallRun, CallVerdict, Plugin
from astrid.runtime.tool_registry import InvalidCallError

Emit = Callable[[Event], None]


def resolve_call(agent: AgentContext, asked: ToolCall) -> Call:
    tool, arguments, action = agent.tools.resolve(asked.name, asked.arguments)
    return Call(asked.id, tool, arguments, action, agent.session.clean(action.title))


async def _with_discovered(call: Call) -> Call:
    found = await call.action.discover() if call.action.discover else ()
    return replace(call, action=replace(call.action, effects=call.action.effects + found)) if found else call


class Gate:
    def __init__(self, agent: AgentContext) -> None:
        self._agent, self._session, self._workspace = agent, agent.session, agent.workspace
        self._plugins = agent.session.plugins(Plugin)
        self._authorizer = Authorizer(agent)
        self._reply: Reply | None = None  # the one whose calls are being run
        self._begun: set[str] = set()

    async def prepare(self, asked: ToolCall) -> Prepared:
        agent, mode = self._agent, self._agent.mode
        try:
            call = await self._resolve(asked)
            for plugin in self._plugins:
                call = await plugin.before_call(agent, call, self._authorizer.decide)
            decision = await self._authorizer.decide(call)
        except Exception as error:
            result = await self._workspace.result(asked.id, "", *_failure(error))
            self._audit_outcome(asked.id, result.status, self._session.clean(asked.name))
            return Prepared.answered(result)
        return self._prepared(call, decision, mode, agent.emit, None)

    async def prepare_speculative(self, asked: ToolCall, emit: Emit, claimed: asyncio.Event) -> Prepared | None:
        """Only a call that asks nobody. If it changes nothing either, it can start before the reply has finished.

        `claimed` is set once the finished reply is known to hold the call.
        """
        tool = self._session.tools.get(asked.name)
        if not (tool and tool.speculative) or any(plugin.watches(asked.name) for plugin in self._plugins):
            return None
        try:
            call, mode = await self._resolve(asked), self._agent.mode
            decision = await self._authorizer.decide(call)
        except Exception:  # `prepare` meets it again, and tells the model
            return None
        if decision.verdict != "run" or decision.single_use:  # a plugin may have a say, as a skill's allowed tools do
            return None
        prepared = self._prepared(call, decision, mode, emit, claimed)
        # Any other call waits for the end of the reply, and until then the user may revoke what allowed it.
        revocable = self._session.grants.active or decision.by == STOPPED_ASKING
        return prepared if prepared.read_only or not revocable else None

    def title(self, asked: ToolCall) -> str:
        """For a call that will not run. Empty if its tool has gone or its arguments do not fit."""
        tool = self._session.tools.get(asked.meant)
        with contextlib.suppress(Exception):
            return "" if tool and tool.stateful else resolve_call(self._agent, asked).title
        return ""

    async def act(self, tool: str, action: Action, allowed_by: str, arguments: str) -> Output:
        verdict = CallVerdict("allow", by=allowed_by) if allowed_by else CallVerdict()
        title = self._session.clean(action.title)
        call = Call(f"own_{os.urandom(6).hex()}", tool, arguments, action, title, verdict, from_model=False)
        status: CallStatus = "cancelled"
        try:
            for plugin in self._plugins if arguments else ():
                call = await plugin.before_call(self._agent, call, self._authorizer.decide)
            output = await self._run(call, None, self._agent.emit, None)
            status = "failed" if output.failed else "ok"
        except Exception as error:
            status, output = _failure(error)
            # A denial is worded for a model, and the user reads this.
            raise ToolError("You denied it." if _user_reason(error) is not None else output.content) from error
        finally:
            self._audit_outcome(call.id, status, "")
        return output

    async def _resolve(self, asked: ToolCall) -> Call:
        if "/tmp" in asked.arguments:  # which folder that means depends on whether there is a sandbox
            await self._workspace.sandbox.start()
        return resolve_call(self._agent, asked)

    def _prepared(
        self, call: Call, decision: Decision, mode: Mode, emit: Emit, claimed: asyncio.Event | None
    ) -> Prepared:
        async def run() -> ToolResult:
            agent, workspace = self._agent, self._workspace
            emit(CallStarted(call.id, call.tool, call.title))
            later = partial(self._resolve_ahead, self._calls_after(call))
            status: CallStatus = "cancelled"
            detail, user_reason = "", None
            try:
                if not decision.read_only:
                    await agent.wait_for_slot()
                output = await self._run(call, decision if mode == agent.mode else None, emit, claimed, later)
                status = "failed" if output.failed else "skipped" if output.skipped else "ok"
                detail = f"exit code {output.details.code}" if isinstance(output.details, Exit) else ""
            except Exception as error:
                status, output = _failure(error)
                user_reason = _user_reason(error)
            finally:
                self._audit_outcome(call.id, status, detail)
            of_secret = status != "denied" and bool(workspace.secrets_in(call.action.effects))
            result = await workspace.result(call.id, call.title, status, output, of_secret, agent.tool_context.limits)
            result = replace(result, user_reason=user_reason)
            for plugin in self._plugins:
                await plugin.after_call(agent, call, result)
            return result

        together = decision.read_only and not (call.action.ordered or decision.ordered)
        return Prepared(together, run, call.action.delegates, call.title)

    def _calls_after(self, call: Call) -> list[ToolCall]:
        """In the latest reply. Answers that were given ahead for an earlier reply are dropped here."""
        messages = self._agent.conversation.history.messages
        reply = next((message for message in reversed(messages) if isinstance(message, Reply)), None)
        if reply is not self._reply or call.id in self._begun:  # some servers use the same ids in each reply
            self._reply, self._begun = reply, set()
            self._authorizer.begin_reply()
        self._begun.add(call.id)
        calls = reply.calls[: self._session.settings.limits.calls_per_reply] if reply else ()
        return list(dropwhile(lambda it: it.id != call.id, calls))[1:]

    async def _resolve_ahead(self, asked: list[ToolCall]) -> list[Call]:
        """Only to show them. Each is resolved again when its turn comes."""
        calls = []
        for one in asked:
            if not ((tool := self._session.tools.get(one.meant)) and tool.stateful):
                with contextlib.suppress(Exception):  # `prepare` meets it again, and tells the model
                    calls.append(await _with_discovered(await self._resolve(one)))
        return calls

    async def _run(
        self,
        call: Call,
        decision: Decision | None,
        emit: Emit,
        claimed: asyncio.Event | None,
        later: Later | None = None,
    ) -> Output:
        """Authorize the call and run it. Without a `decision`, one is made now."""
        if (complete := await _with_discovered(call)) is not call:
            call, decision = complete, None
        decision = await self._authorizer.authorize(call, decision, later)
        await self._learn_secrets(call, decision)
        output = await self._run_allowed(call, decision, emit)
        for effect in call.action.effects:
            if isinstance(effect, Read | Write | Run):
                self._agent.instructions.reach(effect.cwd if isinstance(effect, Run) else effect.path)
        if output.then:
            if claimed:  # nobody is asked about a call that the reply may yet drop
                await claimed.wait()
            try:
                sequel = await self._run(self._follow_up(call, output.then), None, emit, claimed)
            except Exception as error:
                _, sequel = _failure(error)
            output = replace(output, content=f"{output.content}\n{sequel.content}")
        return output

    async def _run_allowed(self, call: Call, decision: Decision, emit: Emit) -> Output:
        agent, session, run = self._agent, self._session, CallRun(decision.read_only)

        async def authorize_more(title: str, effect: Effect) -> None:
            await self._authorizer.authorize(
                self._follow_up(call, Action(title, (effect,), call.action.run, call.action.preview))
            )

        async with contextlib.AsyncExitStack() as stack:
            for plugin in self._plugins:
                if around := plugin.around_call(agent, call, run):
                    await stack.enter_async_context(around)
            running = Running(
                call.id,
                stack.enter_context(live_output(session.redactor, call.id, emit)),
                read_only=decision.read_only,
                reveals=decision.reveals,
                warn=lambda text: agent.emit(Remark(session.clean(text), "warning")),
                inform=lambda text: agent.emit(Remark(session.clean(text))),
                authorize=authorize_more,
                checkpoint=run.checkpoint,
                job_ended=run.job_ended,
                attended=session.options.attended,
                conceal=session.redactor.add_known,
            )
            output = await call.action.run(running)
        return replace(output, content="\n".join([output.content, *(f"[{note}]" for note in run.notes)]))

    def _follow_up(self, call: Call, action: Action) -> Call:
        """A further action of the same call. No plugin has seen it, so no verdict covers it."""
        return replace(call, action=action, title=self._session.clean(action.title), verdict=CallVerdict())

    async def _learn_secrets(self, call: Call, decision: Decision) -> None:
        """The redactor must know whatever the call may see of a secret file."""
        files = [*decision.reveals, *self._workspace.secrets_in(call.action.effects)]
        runs = any(isinstance(effect, Run) for effect in call.action.effects)
        if files or runs:
            await self._workspace.learn_secrets(files, everywhere=runs)

    def _audit_outcome(self, call_id: str, status: CallStatus, detail: str) -> None:
        self._session.audit("outcome", agent=self._agent.id, call_id=call_id, status=status, detail=detail)


@contextlib.contextmanager
def live_output(redactor: Redactor, call_id: str, emit: Emit) -> Iterator[Callable[[str], None]]:
    """A way to show a call's output as it comes, redacted."""
    stream = redactor.stream()

    def show(text: str) -> None:
        if text:
            emit(CallOutput(call_id, text))

    yield lambda text: show(stream.feed(valid(text)))
    show(stream.flush())


def _user_reason(error: Exception) -> str | None:
    return error.user_reason if isinstance(error, DeniedError) else None


def _failure(error: Exception) -> tuple[CallStatus, Output]:
    match error:
        case DeniedError():
            return "denied", Output(str(error))
        case InvalidCallError():
            return "invalid", Output(str(error))
        case ToolError() | AstridError():
            return "failed", Output(str(error))
    return "failed", Output(f"{type(error).__name__}: {error}")


class _SpeculativeCall:
    """Nothing of it is shown until a finished reply claims it, since the request may yet fail."""

    def __init__(self, asked: ToolCall, gate: Gate, show: Emit, before: "_SpeculativeCall | None") -> None:
        self.asked = asked
        self._show, self._held = show, list[Event]()
        self._claimed = asyncio.Event()
        self.preparing = asyncio.create_task(self._prepare(gate, before))
        self.running = asyncio.create_task(self._run())

    async def claim(self) -> ToolResult:
        self._claimed.set()
        for event in self._held:
            self._show(event)
        prepared = await self.preparing
        assert prepared
        return await self.running or await prepared.run()

    async def _prepare(self, gate: Gate, before: "_SpeculativeCall | None") -> Prepared | None:
        """After a call that may change something, no other can be judged yet."""
        if before and not ((earlier := await before.preparing) and earlier.read_only):
            return None
        return await gate.prepare_speculative(self.asked, self._emit, self._claimed)

    async def _run(self) -> ToolResult | None:
        prepared = await self.preparing
        return await prepared.run() if prepared and prepared.read_only else None

    def _emit(self, event: Event) -> None:
        if self._claimed.is_set():
            self._show(event)
        elif isinstance(event, CallStarted):
            self._held.append(event)


class SpeculativeReads:
    """Runs a reply's first calls while the model is still writing the rest, as long as they only read."""

    def __init__(self, gate: Gate, show: Emit, most: int) -> None:
        self._gate, self._show, self._most = gate, show, most
        self._waiting: deque[_SpeculativeCall] = deque()
        self._tasks: set[asyncio.Task[ToolResult | None]] = set()

    def start(self, asked: ToolCall) -> None:
        if len(self._waiting) < self._most:
            self._waiting.append(
                call := _SpeculativeCall(asked, self._gate, self._show, next(reversed(self._waiting), None))
            )
            self._tasks.add(call.running)
            call.running.add_done_callback(self._tasks.discard)

    async def prepare(self, asked: ToolCall) -> Prepared:
        """What was started counts only while the finished reply has the very same calls, in the same order."""
        if self._waiting and self._waiting[0].asked == asked and (prepared := await self._waiting[0].preparing):
            return replace(prepared, run=self._waiting.popleft().claim)
        self.discard()
        return await self._gate.prepare(asked)

    def discard(self) -> None:
        while self._waiting:
            call = self._waiting.pop()
            call.preparing.cancel()
            call.running.cancel()

    async def close(self, seconds: float) -> None:
        self.discard()
        for task in self._tasks:
            if not task.cancelling():
                task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=seconds)
