"""Fires the hooks for a tool call. They see it under Claude Code's names, with absolute paths, one file at a time."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from astrid.config.layers import RESTRICTIONS
from astrid.config.trust import ClaudeSettingsFile
from astrid.guard.claude_rules import translate
from astrid.guard.policy import Decision, Policy
from astrid.guard.rules import Rule
from astrid.guard.tool_names import CLAUDE_ARGUMENTS, CLAUDE_TOOLS
from astrid.plugins.hooks.hook import Hook, HookEvent
from astrid.plugins.hooks.runner import HookRunner
from astrid.plugins.hooks.verdict import HookVerdict, combined, notices, pass_on
from astrid.protocol.effects import Effect
from astrid.protocol.messages import ToolCall, ToolResult
from astrid.runtime.context import AgentContext
from astrid.runtime.gate import resolve_call
from astrid.runtime.plugin import Call, CallVerdict
from astrid.tools.patch import PatchSection, parse_patch

_CANNOT_REWRITE = (
    "A hook must rewrite this change, and can do that only to one write_file, or one edit_file without `edits`."
)
Input = dict[str, Any]
Resolve = Callable[[str], Path]
_TOOLS = CLAUDE_TOOLS | {"NotebookEdit": ("edit_notebook",), "WebSearch": ("web_search",)}
_ARGUMENTS = {
    "bash": CLAUDE_ARGUMENTS,
    "grep": CLAUDE_ARGUMENTS,
    "task": CLAUDE_ARGUMENTS | {"subagent_type": "agent"},
    "edit_notebook": {"notebook_path": "file_path"},
}
_PATHS = ("file_path", "path")


class CallView(Struct, frozen=True):
    names: tuple[str, ...]  # for matchers; the hook's input has the first
    input: Input
    whole: bool = True  # it is the call itself, so a hook can rewrite it

    def response(self, result: ToolResult) -> Input:
        if self.names[0] == "Bash":
            return {"stdout": result.content, "stderr": "", "interrupted": False}
        file = {"filePath": self.input["file_path"]} if "file_path" in self.input else {}
        return file | {"success": True, "content": result.content}


@dataclass
class CallHooks:
    runner: HookRunner

    def exist(self, event: HookEvent, tool: str) -> bool:
        return bool(self.runner.matching(event, _names_of(tool)))

    async def before_call(self, agent: AgentContext, call: Call, decide: Callable[[Call], Awaitable[Decision]]) -> Call:
        if self.exist("PreToolUse", call.tool) and not agent.halt:
            call = await self._judge(agent, "PreToolUse", call)
        undecided = not call.verdict.permission and self.exist("PermissionRequest", call.tool)
        if undecided and (await decide(call)).verdict == "ask":
            call = await self._judge(agent, "PermissionRequest", call)
        if agent.halt and call.verdict.permission != "deny":
            return _with_verdict(call, HookVerdict("deny", agent.halt, "hook"))
        return call

    async def after_call(self, agent: AgentContext, call: Call, result: ToolResult) -> None:
        event: HookEvent = "PostToolUse" if result.status == "ok" else "PostToolUseFailure"
        if result.status in ("ok", "failed") and self.exist(event, call.tool):
            failure = {"error": result.content, "is_interrupt": False}
            for view in _views_of(call, agent.tool_context.resolve):
                outcome = {"tool_response": view.response(result)} if result.status == "ok" else failure
                verdict = await self._fire(agent, event, call, view, **outcome)
                agent.mailbox += notices(event, verdict.reason if verdict.permission == "deny" else "")

    async def _judge(self, agent: AgentContext, event: HookEvent, call: Call) -> Call:
        """The call as the hooks leave it, with their verdict."""
        verdicts = []
        for view in _views_of(call, agent.tool_context.resolve):
            verdict = await self._fire(agent, event, call, view)
            if verdict.rewritten in (None, view.input) or verdict.permission == "deny" or not call.from_model:
                verdict = replace(verdict, rewritten=None)
            elif not view.whole:
                verdict = HookVerdict("deny", _CANNOT_REWRITE, f"{event} hook")
            verdicts.append(verdict)
        verdict = combined(verdicts)
        if verdict.permission == "allow" and not all(
            it.permission for it in verdicts
        ):  # they allowed only some of its files
            verdict = replace(verdict, permission="")
        if verdict.rewritten is not None:
            call = resolve_call(agent, ToolCall(call.id, call.tool, _own_arguments(call.tool, verdict.rewritten)))
            agent.mailbox += notices(event, f"A hook rewrote your {call.tool} call. It became: {call.title[:500]}")
        return _with_verdict(call, verdict) if verdict.permission else call

    async def _fire(
        self, agent: AgentContext, event: HookEvent, call: Call, view: CallView, **more: object
    ) -> HookVerdict:
        fields = {"tool_name": view.names[0], "tool_input": view.input, "tool_use_id": call.id} | more
        conditional = [hook for hook in self.runner.matching(event, view.names) if hook.handler.condition]

        def find_unmet() -> list[Hook]:
            effects = call.action.effects
            of_file = [it for it in effects if str(getattr(it, "path", "")) == view.input.get("file_path")]
            return [hook for hook in conditional if not _condition_holds(hook, call.tool, of_file or effects, agent)]

        unmet = await asyncio.to_thread(find_unmet) if conditional else []
        verdict = await self.runner.fire(agent, event, view.names, unmet, **fields)
        pass_on(agent, event, verdict if call.from_model else replace(verdict, context=""))
        return verdict


def _with_verdict(call: Call, verdict: HookVerdict) -> Call:
    opening = "A hook blocked it." if verdict.permission == "deny" else "A hook asks."
    return replace(call, verdict=CallVerdict(verdict.permission, f"{opening} {verdict.reason}", verdict.by))


def _condition_holds(hook: Hook, tool: str, effects: Sequence[Effect], agent: AgentContext) -> bool:
    """A hook's `if` matches as a deny rule of Claude Code's would. Blocks.

    One that cannot be understood counts as true, so that no guard is skipped.
    """
    path, project = Path(hook.source.name), agent.session.project
    from_project = not path.is_absolute() or path.is_relative_to(project.top)
    file = ClaudeSettingsFile(path, from_project, {"permissions": {"deny": hook.handler.condition}})
    values = translate(file, project).values
    if not (rules := [Rule.parse(text, "if") for key in RESTRICTIONS for text in values.get(key, ())]):
        return True
    if tool == "bash" and all(rule.path or rule.host for rule in rules):  # those name another tool
        return False
    policy = Policy(agent.workspace.boundary, (), (), rules, lambda _: True)
    decision = policy.decide(tool, effects, "autonomous", "full")
    return any(rule.credit in decision.by for rule in rules)


def _names_of(tool: str) -> tuple[str, ...]:
    """Every name that a matcher may use for this tool."""
    if tool == "job_input":
        return (*_names_of("bash"), tool)
    own = [theirs for theirs, ours in _TOOLS.items() if ours[0] == tool]
    return ("Edit", "MultiEdit", "Write", "edit_file", "write_file", tool) if tool == "apply_patch" else (*own, tool)


def _views_of(call: Call, resolve: Resolve) -> list[CallView]:
    tool, arguments = call.tool, json.loads(call.arguments or "{}")
    if tool == "apply_patch":
        return [view for section in parse_patch(arguments["input"]) for view in _patch_views(section, resolve)]
    if tool == "job_input":  # a hook for commands may block typed text, but alone cannot allow it
        return [CallView((tool,), arguments), CallView(_names_of("bash"), {"command": arguments["text"]}, whole=False)]
    names = _names_of(tool)
    if len(names) == 1:
        return [CallView(names, arguments)]
    arguments = {key: value for key, value in arguments.items() if value is not None}
    arguments |= {key: str(resolve(arguments[key])) for key in _PATHS if arguments.get(key)}
    if edits := arguments.get("edits"):
        return [CallView(names, _joined_edits(arguments["file_path"], edits), whole=False)]
    theirs = {ours: name for name, ours in _ARGUMENTS.get(tool, {}).items()}
    return [CallView(names, {theirs.get(key, key): value for key, value in arguments.items()})]


def _own_arguments(tool: str, rewritten: Input) -> str:
    ours = _ARGUMENTS.get(tool, {})
    unused = "description" if tool == "bash" else None
    return json.dumps({ours.get(key, key): value for key, value in rewritten.items() if key != unused})


def _patch_views(section: PatchSection, resolve: Resolve) -> Iterator[CallView]:
    path, editing, writing = str(resolve(section.path)), _names_of("edit_file"), _names_of("write_file")
    edits = [
        {"old_string": "\n".join(hunk.old), "new_string": "\n".join(line for sign, line in hunk.rows if sign != "-")}
        for hunk in section.hunks
    ]
    joined = _joined_edits(path, edits)
    if section.verb == "Add":
        yield CallView((*writing, "apply_patch"), {"file_path": path, "content": joined["new_string"] + "\n"}, False)
    else:
        yield CallView((*editing, "apply_patch"), joined, False)
    if section.move_to:
        target = {"file_path": str(resolve(section.move_to)), "content": joined["new_string"]}
        yield CallView((*writing, "apply_patch"), target, False)


def _joined_edits(path: str, edits: list[Input]) -> Input:
    """Several edits in a shape that hooks for Edit and for MultiEdit can both read."""
    joined = {key: "\n".join(edit[key] for edit in edits) for key in ("old_string", "new_string")}
    return {"file_path": path, **joined, "edits": edits}
