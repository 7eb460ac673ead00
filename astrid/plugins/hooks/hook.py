"""The formats of hooks, as in Claude Code: how one is configured, and how it replies."""

import contextlib
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, get_args

import msgspec
from msgspec import Struct

from astrid.config.settings import Seconds
from astrid.guard.mcp_names import is_mcp, means
from astrid.guard.permissions import abbreviated
from astrid.plugins.hooks.verdict import NO_VERDICT, HookVerdict, Permission
from astrid.plugins.interfaces import Wrapper
from astrid.protocol.wording import did_you_mean

HookEvent = Literal[
    "SessionStart",
    "SessionEnd",
    "UserPromptSubmit",
    "PreToolUse",
    "PostToolUse",
    "PostToolUseFailure",
    "PermissionRequest",
    "Notification",
    "PreCompact",
    "PostCompact",
    "SubagentStart",
    "SubagentStop",
    "Stop",
]
_EVENTS: dict[str, HookEvent] = {event.lower(): event for event in get_args(HookEvent)}
CALL_EVENTS = ("PreToolUse", "PostToolUse", "PostToolUseFailure", "PermissionRequest")
STOP_EVENTS = ("Stop", "SubagentStop")
# Claude Code, too, ignores `once` in settings. `powershell` is the same command for Windows.
_COSMETIC = ("statusMessage", "description", "once", "powershell")
_SPELLINGS = {"failClosed": "fail_closed", "allowedEnvVars": "allowed_env_vars", "onFailure": "on_failure"}
_NOT_RUN = 126  # from here up, a shell's codes for a program that is not executable, is missing or was killed
# Interpreters and task runners exit with 1 when the script, or a part of it, is missing or cannot be parsed.
_NOT_STARTED = (
    r"(?i)no such file|command not found|cannot find module|module.?not.?found|no module named|ImportError|LoadError"
    r"|SyntaxError|could not open input file|missing script|could not determine executable"
)
_TEXT_IS_CONTEXT = ("SessionStart", "UserPromptSubmit")
_DECISIONS: dict[str | None, Permission] = {"approve": "allow", "allow": "allow", "block": "deny", "deny": "deny"}


class HookHandler(
    msgspec.Struct, frozen=True, forbid_unknown_fields=True, rename={"background": "async", "condition": "if"}
):
    type: Literal["command", "http"] | None = None
    command: str = ""
    args: tuple[str, ...] | None = None  # if given, `command` is a program, and no shell is used
    shell: Literal["bash", "powershell"] = "bash"
    url: str = ""
    headers: dict[str, str] = {}
    allowed_env_vars: tuple[str, ...] = ()  # those that `headers` may name
    timeout: Seconds | None = None
    fail_closed: bool | None = None
    on_failure: Literal["continue", "block"] | None = None
    background: bool = False
    condition: str = ""  # a permission rule of Claude Code's

    def __post_init__(self) -> None:
        if bool(self.command.strip()) == bool(self.url) or self.type == ("command" if self.url else "http"):
            raise ValueError("give a `command`, or a `url` for the type http")
        if self.url and not self.url.startswith(("http://", "https://")):
            raise ValueError("`url` must start with http:// or https://")
        if self.background and self.fail_closed:
            raise ValueError("nothing waits for an `async` hook, so it cannot fail closed")

    @property
    def text(self) -> str:
        """Its command line or URL."""
        return self.url or (self.command if self.args is None else shlex.join([self.command, *self.args]))

    def argv(self, environment: Mapping[str, str]) -> list[str]:
        if self.args is not None:
            placeholder = re.compile(r"\$\{(CLAUDE_(?:PROJECT_DIR|PLUGIN_ROOT|PLUGIN_DATA))\}")
            return [
                placeholder.sub(lambda it: environment.get(it[1], it[0]), word) for word in (self.command, *self.args)
            ]
        if self.shell == "powershell":
            return ["pwsh", "-NoProfile", "-NonInteractive", "-Command", self.command]
        return ["bash", "-c", self.command]


class HookSource(NamedTuple):
    name: str
    table: object  # by event, a list of entries
    pinned: bool = False  # the project's scripts that it names need trust
    wrap: Wrapper | None = None  # a capsule's sandbox
    variables: tuple[tuple[str, str], ...] = ()  # a Claude Code plugin's


class Hook(Struct, frozen=True):
    event: HookEvent
    matcher: str
    pattern: re.Pattern[str]
    handler: HookHandler
    source: HookSource
    problem: str = ""  # why astrid cannot run this guard, which then blocks all that it matches

    @property
    def fails_closed(self) -> bool:
        """In Claude Code, `onFailure` never keeps a turn from ending."""
        return self.handler.fail_closed or (self.handler.on_failure == "block" and self.event not in STOP_EVENTS)

    @property
    def fails_open(self) -> bool:
        """Whether its entry says that a failure does not matter."""
        return self.handler.fail_closed is False or self.handler.on_failure == "continue"

    @property
    def label(self) -> str:
        label = f"{self.event} hook `{abbreviated(self.handler.url.partition('?')[0] or self.handler.text)}`"
        return f"{label} of the {self.source.name}" if self.source.wrap or self.source.variables else label

    def matches(self, names: tuple[str, ...]) -> bool:
        """An event that has no subject has no names, and matches any matcher."""
        return (
            not names or any(map(self.pattern.search, names)) or (is_mcp(names[0]) and self._names_mcp_tool(names[0]))
        )

    def _names_mcp_tool(self, tool: str) -> bool:
        """A matcher may spell an MCP tool as its server does."""
        parts = re.split("[|,]", self.matcher.replace(".*", "*").replace("\\", ""))
        return any(means(part.strip(" ^$()"), tool) for part in parts)


def read_hooks(sources: Iterable[HookSource]) -> tuple[list[Hook], list[str]]:
    """The usable hooks, and a line for each entry that astrid cannot run."""
    hooks, problems = [], []
    for source in sources:
        for place, event, entry in _entries(source.table):
            try:
                hooks.append(_hook(event, entry, source))
            except (ValueError, re.error, msgspec.ValidationError) as error:
                cause = str(error) if str(error).endswith((".", "?")) else f"{error}."
                guard = _blocker(place, event, entry, source, cause)
                hooks += [guard] if guard else []
                outcome = " Until it is fixed or removed, the calls that it would guard are refused." if guard else ""
                problems.append(f"{source.name}: `{place}` is set aside: {cause}{outcome}")
    return hooks, problems


def _entries(table: object) -> Iterator[tuple[str, str, object]]:
    """Each handler with its matcher, whether it is written in the entry itself or in the entry's `hooks` list."""
    if not isinstance(table, dict):
        yield "hooks", "PreToolUse" if "pretooluse" in str(table).lower() else "", None
        return
    for event, groups in table.items():
        for index, group in enumerate(groups if isinstance(groups, list | tuple) else [groups]):
            place = f"hooks.{event}[{index}]"
            if not (isinstance(group, dict) and isinstance(group.get("hooks"), list)):
                yield place, event, group
                continue
            for number, handler in enumerate(group["hooks"]):
                entry = (handler if isinstance(handler, dict) else {}) | {"matcher": group.get("matcher")}
                yield f"{place}.hooks[{number}]", event, entry


def _hook(event: str, entry: object, source: HookSource) -> Hook:
    if not isinstance(entry, dict):
        raise ValueError("expected a table")
    if not (known := _EVENTS.get(event.lower())):
        raise ValueError(f"astrid has no such event.{did_you_mean(event, _EVENTS.values())}")
    fields: dict[str, Any] = {_SPELLINGS.get(key) or key: value for key, value in entry.items() if key not in _COSMETIC}
    if fields.pop("asyncRewake", False) is True:
        fields["async"] = True
    if not isinstance(matcher := fields.pop("matcher", None) or "", str):
        raise ValueError("`matcher` must be a string")
    if fields.get("type") not in (None, "command", "http"):
        raise ValueError(f"astrid runs hooks of the types command and http, not {fields['type']}")
    if fields.get("if") and known not in CALL_EVENTS:
        raise ValueError("`if` needs an event about a tool call")
    return Hook(known, matcher, _pattern(matcher.strip()), msgspec.convert(fields, HookHandler), source)


def _blocker(place: str, event: str, entry: object, source: HookSource, cause: str) -> Hook | None:
    """Stands in for a faulty PreToolUse entry, and blocks what that would match: every call, if its matcher is bad."""
    fields = entry if isinstance(entry, dict) else {}
    misspelt = event.lower() not in _EVENTS and re.search("(?i)(pre|before).?tool", event)
    if not (misspelt or event.lower() == "pretooluse") or True in (fields.get("async"), fields.get("asyncRewake")):
        return None
    matcher, condition = (it if isinstance(it := fields.get(key), str) else "" for key in ("matcher", "if"))
    pattern = _pattern("")
    with contextlib.suppress(re.error):
        pattern = _pattern(matcher.strip())
    problem = f"in {source.name} cannot be understood: {cause.removesuffix('.')}"
    return Hook("PreToolUse", matcher, pattern, HookHandler(command=place, condition=condition), source, problem)


def _pattern(matcher: str) -> re.Pattern[str]:
    """Plain names must match whole. Anything else is a regular expression, which may match a part."""
    if re.fullmatch(r"[\w|, -]+", matcher):
        names = "|".join(name.strip() for name in re.split("[|,]", matcher))
        return re.compile(rf"\A(?:{names})\Z", re.IGNORECASE)
    return re.compile("" if matcher == "*" else matcher)


class HookError(Exception):
    """The hook gave no answer. The message completes a sentence that begins with its name."""


class NoAnswerError(HookError):
    """It could not run, or its answer could not be read whole. If it guards a call, the call is blocked."""


class SandboxedError(NoAnswerError):
    """The sandbox denied it something that it needs."""

    verdict = NO_VERDICT  # what it answered nevertheless


class _PermissionDecision(msgspec.Struct, rename="camel"):
    behavior: Literal["allow", "deny"] | None = None
    message: str | None = None
    updated_input: dict[str, Any] | None = None
    interrupt: bool = False


class _SpecificOutput(msgspec.Struct, rename="camel"):
    permission_decision: Literal["allow", "ask", "deny"] | None = None
    permission_decision_reason: str | None = None
    updated_input: dict[str, Any] | None = None
    additional_context: str | None = None
    decision: _PermissionDecision | None = None


class _HookReply(msgspec.Struct, rename="camel"):
    proceed: bool = msgspec.field(default=True, name="continue")
    stop_reason: str | None = None
    system_message: str | None = None
    decision: Literal["approve", "allow", "block", "deny"] | None = None
    reason: str | None = None
    hook_specific_output: _SpecificOutput | None = None


def read_verdict(hook: Hook, code: int, output: str, errors: str) -> HookVerdict:
    output, errors = output.strip(), errors.strip()
    if code == 2:
        return HookVerdict("deny", errors, hook.label)
    if code:
        failure = NoAnswerError if code >= _NOT_RUN or re.search(_NOT_STARTED, errors) else HookError
        raise failure(f"failed with exit code {code}: {errors[-500:]}".removesuffix(": "))
    try:
        if output.startswith("{"):
            return _from_reply(hook, msgspec.json.decode(output, type=_HookReply))
    except (msgspec.DecodeError, RecursionError) as error:
        raise HookError(f"gave a reply that cannot be read: {error}") from error
    return HookVerdict(context=output) if hook.event in _TEXT_IS_CONTEXT else NO_VERDICT


def _from_reply(hook: Hook, reply: _HookReply) -> HookVerdict:
    specific = reply.hook_specific_output or _SpecificOutput()
    decision = specific.decision or _PermissionDecision()
    halts = not reply.proceed or decision.interrupt
    return HookVerdict(
        specific.permission_decision or decision.behavior or _DECISIONS.get(reply.decision, ""),
        specific.permission_decision_reason or decision.message or reply.reason or "",
        hook.label,
        decision.updated_input if specific.updated_input is None else specific.updated_input,
        specific.additional_context or "",
        reply.system_message or "",
        f"The {hook.label} ended the turn. {reply.stop_reason or decision.message or ''}".strip() if halts else "",
    )
