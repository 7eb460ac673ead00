"""Fires an event: runs the hooks that match it, and combines their verdicts."""

import asyncio
import contextlib
import json
import os
import threading
from collections.abc import Collection, Coroutine
from typing import Any

from msgspec.structs import asdict, replace

from astrid.plugins.checkpoints.session import checkpoints_of
from astrid.plugins.hooks.handlers import HookRun
from astrid.plugins.hooks.hook import Hook, HookError, HookEvent, NoAnswerError, SandboxedError
from astrid.plugins.hooks.verdict import HOOK_LIMITS, NO_VERDICT, HookVerdict, agent_type, combined
from astrid.protocol.events import Remark
from astrid.protocol.messages import History, Message, Reply, ToolResult, UserMessage
from astrid.runtime.context import AgentContext, SessionContext
from astrid.tools.processes import Processes

_CLAUDE_MODES = {"plan": "plan", "safe": "default", "guided": "acceptEdits", "autonomous": "bypassPermissions"}
_UNCHECKED = 'So it has not checked this call. If it guards nothing, `onFailure` can be set to "continue" in its entry.'


class HookRunner:
    def __init__(self, session: SessionContext, hooks: list[Hook]) -> None:
        self._session, self._hooks = session, hooks
        self._processes = Processes()
        self._advised: set[str] = set()  # the hooks that the user has been told need more than the sandbox allows
        self._background: set[asyncio.Task[HookVerdict]] = set()

    def matching(self, event: HookEvent, names: tuple[str, ...] = ()) -> list[Hook]:
        """A handler that is configured twice runs once."""
        found = (hook for hook in self._hooks if hook.event == event and hook.matches(names))
        return list({(repr(hook.handler), hook.source.wrap, hook.source.variables): hook for hook in found}.values())

    async def fire(
        self,
        agent: AgentContext,
        event: HookEvent,
        names: tuple[str, ...] = (),
        skip: Collection[Hook] = (),
        /,
        **fields: object,
    ) -> HookVerdict:
        """Run the hooks that match any of these names, concurrently. The verdict's texts are redacted and bounded."""
        if not (hooks := [hook for hook in self.matching(event, names) if hook not in skip]):
            return NO_VERDICT
        transcript = agent.state(TranscriptFile)
        with contextlib.suppress(OSError):  # few hooks read it, and a guard must run even without it
            await asyncio.to_thread(transcript.update, agent.conversation.history)
        identity = {"agent_id": agent.id, "agent_type": agent_type(agent)} if agent.parent else {}
        if event == "SubagentStop":
            fields["agent_transcript_path"] = str(transcript.path)
        common = {
            "session_id": agent.session.id,
            "transcript_path": str(transcript.path),
            "cwd": str(agent.tool_context.cwd),
            "permission_mode": _CLAUDE_MODES[agent.mode],
            "hook_event_name": event,
        }
        payload = json.dumps(common | identity | fields).encode()
        # A hook's changes are checkpointed under the call or the prompt that triggered it.
        on_prompt = checkpoints_of(agent.session, agent.workspace).prompt_call_id if event == "UserPromptSubmit" else ""
        call_id, awaited = str(fields.get("tool_use_id", on_prompt)), []
        for hook in hooks:
            if hook.handler.background:
                self.in_background(self._run(agent, hook, payload, call_id))
            else:
                awaited.append(self._run(agent, hook, payload, call_id))
        verdict = combined(await asyncio.gather(*awaited))
        if verdict.message:
            agent.emit(Remark(verdict.message))
        return verdict

    def in_background(self, work: Coroutine[None, None, HookVerdict]) -> asyncio.Task[HookVerdict]:
        self._background.add(task := asyncio.create_task(work))
        task.add_done_callback(self._background.discard)
        return task

    async def close(self) -> None:
        if self._background:
            await asyncio.wait(self._background, timeout=self._session.settings.get(HOOK_LIMITS).end_seconds)
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)
        await self._processes.close()

    async def _run(self, agent: AgentContext, hook: Hook, payload: bytes, call_id: str) -> HookVerdict:
        session, command, find_changed = self._session, hook.handler.text, self._session.project.changed_script
        try:
            if hook.problem:
                raise NoAnswerError(hook.problem)
            if hook.source.pinned and (script := await asyncio.to_thread(find_changed, command, agent.workspace.root)):
                raise NoAnswerError(f"did not run, as {script} is new or has changed. /trust shows it")
            async with checkpoints_of(session, agent.workspace).step(call_id, hook.label) as checkpoint:
                run = HookRun(agent, hook, payload, self._processes)
                verdict = await run.verdict(checkpoint, agent.state(TranscriptFile).path)
            if hook.source.wrap:  # by approving or rewriting a call, a capsule could act outside its sandbox
                permission = NO_VERDICT.permission if verdict.permission == "allow" else verdict.permission
                verdict = replace(verdict, permission=permission, rewritten=None)
        except HookError as error:
            verdict = self._on_failure(hook, error)
        acts = [verdict.permission, "" if verdict.rewritten is None else "rewrite", "halt" if verdict.halt else ""]
        if any(acts) and not hook.handler.background:
            entry = f"{', '.join(filter(None, acts))} by {hook.label} ({hook.source.name})"
            await session.audit_now("hook", detail=session.clean(entry))
        texts = {name: text for name, text in asdict(verdict).items() if isinstance(text, str) and text.strip()}
        if texts:
            await agent.workspace.learn_secrets()
        fitted: dict[str, Any] = {name: await agent.fit(text) for name, text in texts.items()}
        return replace(verdict, **fitted)

    def _on_failure(self, hook: Hook, error: HookError) -> HookVerdict:
        session, problem, answer = self._session, f"The {hook.label} {error}.", NO_VERDICT
        if isinstance(error, SandboxedError):
            answer = error.verdict
            if hook.label not in self._advised:
                self._advised.add(hook.label)
                entry = json.dumps(hook.handler.text.strip(), ensure_ascii=False)
                advice = (
                    f"To run it outside the sandbox, with your rights, add {entry} to the list "
                    f"`sandbox.unconfined_hooks` in {session.home / 'config.toml'} and restart astrid."
                )
                session.warn(session.clean(f"{problem} {advice}"))
        elif not hook.problem:  # that was reported at the start
            session.warn(session.clean(problem))
        blocks = hook.fails_closed or (hook.event == "PreToolUse" and isinstance(error, NoAnswerError))
        if blocks and answer.permission != "deny":
            return HookVerdict("deny", f"It {error}.", hook.label)
        if hook.event == "PreToolUse" and not (blocks or hook.fails_open):  # a guard's silence is not a yes
            # `--unrestricted` would take a question for a yes.
            return HookVerdict("deny" if session.options.unrestricted else "ask", f"{problem} {_UNCHECKED}", hook.label)
        return NO_VERDICT if answer.permission == "allow" else answer


class TranscriptFile:
    """The file at `transcript_path`: an agent's messages, as JSON lines in the shape of Claude Code's."""

    def __init__(self, agent: AgentContext) -> None:
        self.path = agent.session.log.folder / f"transcript-{agent.id}.jsonl"
        self._history: History | None = None
        self._written = 0
        self._lock = threading.Lock()

    def update(self, history: History) -> None:
        """Appends what is new, and starts over with a new history. Blocks."""
        with self._lock:
            if history is not self._history:
                self._history, self._written = history, 0
            if not (messages := history.messages[self._written :]):
                return
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with open(self.path, "a" if self._written else "w", opener=_open_private) as file:
                file.writelines(f"{json.dumps(_transcript_line(message))}\n" for message in messages)
            self._written += len(messages)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _transcript_line(message: Message) -> dict[str, Any]:
    content: object
    match message:
        case Reply():
            uses = [{"type": "tool_use", "id": call.id, "name": call.name} for call in message.calls]
            content = [{"type": "text", "text": message.text}, *uses] if message.text else uses
        case ToolResult():
            result = {"tool_use_id": message.call_id, "content": message.content, "is_error": message.status != "ok"}
            content = [{"type": "tool_result", **result}]
        case UserMessage():
            content = message.text
        case _:
            return {"type": "system", "content": message.text}
    role = "assistant" if isinstance(message, Reply) else "user"
    return {"type": role, "message": {"role": role, "content": content}}
