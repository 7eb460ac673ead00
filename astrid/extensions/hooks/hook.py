"""A hook, and reading hooks from the tables that configure them."""

import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import msgspec
from msgspec import Struct

from astrid.core.limits import Seconds
from astrid.core.mcp_names import is_mcp, means
from astrid.core.spelling import did_you_mean
from astrid.guard.modes import brief

if TYPE_CHECKING:
    from astrid.extensions.mcp.sources import Wrapper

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
_OF_CALLS = ("PreToolUse", "PostToolUse", "PostToolUseFailure", "PermissionRequest")
_COSMETIC = ("statusMessage", "description", "once")  # Claude Code, too, ignores `once` in settings
_SPELLINGS = {"failClosed": "fail_closed", "allowedEnvVars": "allowed_env_vars"}


class Handler(
    msgspec.Struct, frozen=True, forbid_unknown_fields=True, rename={"background": "async", "condition": "if"}
):
    type: Literal["command", "http"] | None = None
    command: str = ""
    url: str = ""
    headers: dict[str, str] = {}
    allowed_env_vars: tuple[str, ...] = ()  # those that `headers` may name
    timeout: Seconds | None = None
    fail_closed: bool = False
    background: bool = False
    condition: str = ""  # a permission rule of Claude Code's

    def __post_init__(self) -> None:
        if bool(self.command.strip()) == bool(self.url) or self.type == ("command" if self.url else "http"):
            raise ValueError("give a `command`, or a `url` for the type http")
        if self.url and not self.url.startswith(("http://", "https://")):
            raise ValueError("`url` must start with http:// or https://")
        if self.background and self.fail_closed:
            raise ValueError("nothing waits for an `async` hook, so it cannot fail closed")


class Source(NamedTuple):
    name: str
    table: object  # by event, a list of entries
    pinned: bool = False  # the project's scripts that it names need trust
    wrap: "Wrapper | None" = None  # a capsule's sandbox


class Hook(Struct, frozen=True):
    event: HookEvent
    matcher: str
    pattern: re.Pattern[str]
    handler: Handler
    source: Source

    @property
    def label(self) -> str:
        label = f"{self.event} hook `{brief(self.handler.command or self.handler.url.partition('?')[0])}`"
        return f"{label} of the {self.source.name}" if self.source.wrap else label

    def matches(self, names: tuple[str, ...]) -> bool:
        """An event that has no subject has no names, and ignores the matcher."""
        return not names or any(map(self.pattern.search, names)) or (is_mcp(names[0]) and self._means(names[0]))

    def _means(self, tool: str) -> bool:
        """A matcher may spell an MCP tool as its server does."""
        parts = re.split("[|,]", self.matcher.replace(".*", "*").replace("\\", ""))
        return any(means(part.strip(" ^$()"), tool) for part in parts)


def read_hooks(sources: Iterable[Source]) -> tuple[list[Hook], list[str]]:
    """The usable hooks, and a line for each that is set aside."""
    hooks, problems = [], []
    for source in sources:
        for place, event, entry in _entries(source.table):
            try:
                hooks.append(_hook(event, entry, source))
            except (ValueError, re.error, msgspec.ValidationError) as error:
                cause = str(error) if str(error).endswith((".", "?")) else f"{error}."
                problems.append(f"{source.name}: `{place}` is set aside: {cause}")
    return hooks, problems


def _entries(table: object) -> Iterator[tuple[str, str, object]]:
    """Each handler with its matcher, whether it stands in the entry itself or in a list below that."""
    if not isinstance(table, dict):
        yield "hooks", "", None
        return
    for event, groups in table.items():
        for index, group in enumerate(groups if isinstance(groups, list | tuple) else [groups]):
            place = f"hooks.{event}[{index}]"
            if not (isinstance(group, dict) and isinstance(group.get("hooks"), list)):
                yield place, event, group
                continue
            for number, handler in enumerate(group["hooks"]):
                entry = handler | {"matcher": group.get("matcher")} if isinstance(handler, dict) else handler
                yield f"{place}.hooks[{number}]", event, entry


def _hook(event: str, entry: object, source: Source) -> Hook:
    if not isinstance(entry, dict):
        raise ValueError("expected a table")
    if event.lower() not in _EVENTS:
        raise ValueError(f"astrid has no such event.{did_you_mean(event, _EVENTS.values())}")
    fields: dict[str, Any] = {_SPELLINGS.get(key) or key: value for key, value in entry.items() if key not in _COSMETIC}
    if not isinstance(matcher := fields.pop("matcher", None) or "", str):
        raise ValueError("`matcher` must be a string")
    if fields.get("type") not in (None, "command", "http"):
        raise ValueError(f"astrid runs hooks of the types command and http, not {fields['type']}")
    if fields.get("if") and _EVENTS[event.lower()] not in _OF_CALLS:
        raise ValueError("`if` needs an event about a tool call")
    return Hook(_EVENTS[event.lower()], matcher, _pattern(matcher.strip()), msgspec.convert(fields, Handler), source)


def _pattern(matcher: str) -> re.Pattern[str]:
    """Plain names must match whole. Anything else is a regular expression, which may match a part."""
    if re.fullmatch(r"[\w|, -]+", matcher):
        names = "|".join(name.strip() for name in re.split("[|,]", matcher))
        return re.compile(rf"\A(?:{names})\Z", re.IGNORECASE)
    return re.compile("" if matcher == "*" else matcher)
