"""Fires the user's hooks around a session's start and end, its prompts, its compactions and its tool calls."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from astrid.config.trust import claude_settings
from astrid.guard.policy import Decision
from astrid.plugins.hooks.verdict import HOOK_LIMITS, HOOKS, NO_VERDICT, HookVerdict, agent_type, notices, pass_on
from astrid.plugins.interfaces import (
    NEEDS_NETWORK,
    Bundle,
    BundleUser,
    HookTool,
    HookToolSource,
    bundles,
    untrusted_files,
)
from astrid.protocol.dialogs import ShowText
from astrid.protocol.errors import AstridError, ProviderError
from astrid.protocol.events import MAIN, Approval, Entry, Outcome, Question, Remark
from astrid.protocol.messages import Notice, Reply, ToolResult, UserMessage
from astrid.protocol.text import literal, table
from astrid.runtime.context import AgentContext, SessionContext
from astrid.runtime.plugin import Call, Command, Finding, Plugin, findings

if TYPE_CHECKING:  # a session without hooks loads none of these
    from astrid.plugins.hooks.calls import CallHooks
    from astrid.plugins.hooks.hook import Hook, HookEvent
    from astrid.plugins.hooks.runner import HookRunner

OBJECTION = "objection to ending the turn"  # a notice's source


class HooksPlugin(Plugin, BundleUser):
    settings = (HOOKS, HOOK_LIMITS)

    def __init__(self, session: SessionContext) -> None:
        super().__init__(session)
        self._limits = session.settings.get(HOOK_LIMITS)
        self._hooks, self._problems = _configured(session)
        self._runner: HookRunner | None = None
        self._calls: CallHooks | None = None
        self._session_start: asyncio.Task[HookVerdict] | None = None
        self._started: set[str] = set()  # the agents whose start event has been fired
        self._objections = 0
        if self._hooks:
            from astrid.plugins.hooks import calls, runner

            self._runner = runner.HookRunner(session, self._hooks)
            self._calls = calls.CallHooks(self._runner)

    @staticmethod
    def describe_bundle(bundle: Bundle, home: Path) -> Iterable[str]:
        return (f"Hook, told of each {hook.event}: {hook.handler.text}" for hook in _bundled(bundle))

    @staticmethod
    def check_bundle(bundle: Bundle) -> None:
        for hook in _bundled(bundle):
            if hook.handler.allowed_env_vars:
                raise ValueError("a capsule gets none of the user's variables. Remove `allowed_env_vars`.")
            if hook.handler.url and not bundle.online:
                raise ValueError(NEEDS_NETWORK)

    def commands(self) -> list[Command]:
        return [Command("hooks", "", "List the hooks, and those set aside", self._list, group="Setup")]

    def checks(self) -> list[Finding]:
        names = dict.fromkeys(f"{hook.event} ({hook.source.name})" for hook in self._hooks)
        return findings("hooks", names, [*self._problems, *untrusted_files(self.session.project, "hooks")])

    async def restore(self, past: list[Entry], timeline: list[Entry]) -> None:
        """SessionStart fires here, where a resumed history is ready for its hooks. Only the first step waits for it."""
        session, source = self.session, "resume" if past else "startup"
        if session.options.offline or MAIN in self._started:
            return
        self._started.add(MAIN)
        session.warn(*self._problems)
        self._objections = sum(_is_objection(entry.event) for entry in past)
        if runner := self._runner:
            main = session.agents[MAIN]
            self._session_start = runner.in_background(
                self._fire(main, "SessionStart", source, source=source, model=main.model.name)
            )
            if runner.matching("Notification") and session.options.attended:
                session.events.subscribe(partial(self._notify, runner))

    @staticmethod
    def still_needs(past: list[Entry], timeline: list[Entry]) -> list[Entry]:
        return [entry for entry in past if _is_objection(entry.event)]

    async def before_close(self) -> None:
        if MAIN in self._started:
            self._started.remove(MAIN)
            with contextlib.suppress(AstridError):  # closing the audit log reports the same error
                await self._fire(self.session.agents[MAIN], "SessionEnd", "other", reason="other")

    async def close(self) -> None:
        if self._runner:
            await self._runner.close()

    async def before_step(self, agent: AgentContext) -> bool:
        if agent.parent and agent.id not in self._started:
            self._started.add(agent.id)
            pass_on(agent, "SubagentStart", await self._fire(agent, "SubagentStart", agent_type(agent)))
        return True

    async def before_mail(self, agent: AgentContext) -> None:
        """On return, each of the user's messages in the mailbox has passed the hooks, however late it came."""
        if agent.parent or not self._runner:
            return
        if starting := self._session_start:
            self._session_start = None
            verdict = await starting
            agent.halt = verdict.halt
            agent.mailbox[:0] = notices("SessionStart", verdict.context)
        passed: list[UserMessage] = []
        while prompt := next((it for it in agent.mailbox if isinstance(it, UserMessage) and it not in passed), None):
            verdict = await self._fire(agent, "UserPromptSubmit", prompt=prompt.text)
            if verdict.permission == "deny" or verdict.halt:
                agent.mailbox = [mail for mail in agent.mailbox if mail is not prompt]
                agent.halt = verdict.halt or f"The {verdict.by} kept your message back. {verdict.reason}".strip()
            else:
                passed.append(prompt)
                agent.mailbox += notices("UserPromptSubmit", verdict.context)

    async def before_end(self, agent: AgentContext) -> None:
        """The hooks run at every end. They may object only a few times, and not twice with no tool call between."""
        messages = reversed(agent.conversation.history.messages)
        turn = list(takewhile(lambda message: not isinstance(message, UserMessage), messages))
        latest = next((message for message in turn if isinstance(message, ToolResult) or _is_objection(message)), None)
        reply = next((message.text for message in turn if isinstance(message, Reply)), "")
        fields = {"stop_hook_active": any(map(_is_objection, turn)), "last_assistant_message": reply}
        if agent.parent:
            verdict = await self._fire(agent, "SubagentStop", agent_type(agent), **fields)
        else:
            verdict = await self._fire(agent, "Stop", **fields)
        if verdict.halt:
            agent.emit(Remark(verdict.halt))
        elif not _is_objection(latest) and self._objections < self._limits.objections:
            own = [Notice(verdict.by, verdict.reason or "It gave no reason.")] if verdict.permission == "deny" else []
            objections = own + await self._call_hook_tools(agent, "_Stop")
            if objections and self._objections < self._limits.objections:  # another agent may have reached the limit
                self._objections += 1
                text = "\n\n".join(f"The {it.source} objects to ending here: {it.text}" for it in objections)
                agent.mailbox.append(Notice(OBJECTION, text))
                agent.emit(Remark(text))

    async def before_compaction(self, agent: AgentContext, trigger: str, focus: str) -> None:
        verdict = await self._fire(agent, "PreCompact", trigger, trigger=trigger, custom_instructions=focus)
        if verdict.permission == "deny" or verdict.halt:
            raise ProviderError(verdict.halt or f"The {verdict.by} forbids compacting. {verdict.reason}".strip())

    async def after_compaction(self, agent: AgentContext, trigger: str, summary: str) -> None:
        verdict = await self._fire(agent, "PostCompact", trigger, trigger=trigger, compact_summary=summary)
        added = notices("PostCompact", verdict.context) + await self._call_hook_tools(agent, "_PostCompact")
        if not agent.parent:
            verdict = await self._fire(agent, "SessionStart", "compact", source="compact", model=agent.model.name)
            added += notices("SessionStart", verdict.context)
        if added:
            await agent.record(*added)

    def watches(self, tool: str) -> bool:
        events: tuple[HookEvent, ...] = ("PreToolUse", "PostToolUse", "PostToolUseFailure")
        return any(self._calls and self._calls.exist(event, tool) for event in events)

    async def before_call(self, agent: AgentContext, call: Call, decide: Callable[[Call], Awaitable[Decision]]) -> Call:
        return await self._calls.before_call(agent, call, decide) if self._calls else call

    async def after_call(self, agent: AgentContext, call: Call, result: ToolResult) -> None:
        if self._calls:
            await self._calls.after_call(agent, call, result)

    async def _fire(self, agent: AgentContext, event: HookEvent, /, *names: str, **fields: object) -> HookVerdict:
        return await self._runner.fire(agent, event, names, **fields) if self._runner else NO_VERDICT

    async def _call_hook_tools(self, agent: AgentContext, tool: HookTool) -> list[Notice]:
        sources, seconds = self.session.plugins(HookToolSource), self._limits.mcp_seconds
        return [notice for source in sources for notice in await source.call_hook_tools(agent, tool, seconds)]

    def _notify(self, runner: HookRunner, entry: Entry) -> None:
        match entry.event:
            case Approval(tool=tool):
                kind, message = "permission_prompt", f"astrid needs your permission to use {tool}"
            case Question():
                kind, message = "elicitation_dialog", "astrid has a question for you"
            case Outcome(stop=stop) if entry.agent == MAIN and stop != "cancelled":
                kind, message = "idle_prompt", "astrid is waiting for your input"
            case _:
                return
        fields = {"notification_type": kind, "title": "astrid", "message": message}
        runner.in_background(self._fire(self.session.agents[MAIN], "Notification", kind, **fields))

    async def _list(self, _: object, argument: str) -> ShowText:
        rows = [
            (hook.event, hook.matcher or "*", self.session.clean(hook.handler.text), hook.source.name)
            for hook in self._hooks
            if not hook.problem
        ]
        listing = table(("Event", "Matcher", "Runs", "From"), rows) if rows else "No hooks are in force."
        return ShowText("\n\n".join([listing, *map(literal, self._problems)]))


def _configured(session: SessionContext) -> tuple[list[Hook], list[str]]:
    """The hooks in trusted files, and a line for each that is set aside. Blocks."""
    project, config = session.project, session.config
    tables: list[tuple[str, object]] = [
        (source, {key[1]: entries for key, entries in values.items() if key[0] == "hooks"})
        for source, values in config.layers.items()
    ]
    claude = claude_settings(project)
    off = [file for file in claude if file.values.get("disableAllHooks") is True]
    all_off = not all(file.from_project for file in off)
    if not all_off:  # a project turns off only its own
        tables += [(str(it.path), it.values.get("hooks") or {}) for it in claude if not (off and it.from_project)]
    bundled = [it for it in bundles(session) if it.hooks and not (it.claude and all_off)]
    if not any(table for _, table in tables) and not bundled:
        return [], []
    from astrid.plugins.hooks.hook import HookSource, read_hooks

    sources = [HookSource(name, table, name in project.commands) for name, table in tables]
    others = (HookSource(it.label, it.hooks, wrap=it.wrap, variables=tuple(it.variables.items())) for it in bundled)
    return read_hooks([*others, *sources])


def _bundled(bundle: Bundle) -> list[Hook]:
    from astrid.plugins.hooks.hook import HookSource, read_hooks

    hooks, problems = read_hooks([HookSource("", bundle.hooks)])
    if problems:
        raise ValueError(problems[0].removeprefix(": ").replace(" is set aside", "").partition(" Until it")[0])
    return hooks


def _is_objection(event: object) -> bool:
    return isinstance(event, Notice) and event.source == OBJECTION
