"""What a model is sent and what it answers. Once made, none of it changes."""

from __future__ import annotations

import re
from typing import Any, Literal

from msgspec import DecodeError, Struct, json

Effort = Literal["low", "medium", "high", "xhigh", "max"]


class Tagged(Struct, frozen=True, omit_defaults=True, tag_field="type"):
    """Base of everything that is stored or printed as JSON. Tags and field names are a stored format."""


class Text(Tagged, frozen=True, tag="text"):
    text: str


class Reasoning(Tagged, frozen=True, tag="reasoning"):
    text: str


class ToolCall(Tagged, frozen=True, tag="tool_call"):
    id: str
    name: str
    arguments: str  # JSON exactly as the model wrote it, so possibly not JSON at all

    @property
    def meant(self) -> str:
        """The name of the tool that is really called, with `use_tool` unwrapped."""
        try:
            return json.decode(self.arguments, type=_Named).name if self.name == "use_tool" else self.name
        except (DecodeError, RecursionError):
            return self.name


class _Named(Struct):
    name: str


class Image(Struct, frozen=True):
    media_type: str
    base64: str


class Usage(Struct, frozen=True):
    input_tokens: int = 0  # includes both cache counts
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cost_usd: float | None = 0.0  # None where a price is unknown
    estimated: bool = False  # some of it is astrid's estimate, as the provider gave no final count

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            None if self.cost_usd is None or other.cost_usd is None else self.cost_usd + other.cost_usd,
            self.estimated or other.estimated,
        )


class UserMessage(Tagged, frozen=True, tag="user"):
    text: str
    images: tuple[Image, ...] = ()
    key: str = ""  # from a sender that may have to send it again
    relayed: bool = False  # it came through a chat or a cluster, and was not typed on this machine


NoticeKind = Literal["news", "attachment", "interruption", "plan_approval", "shown_elsewhere"]


class Notice(Tagged, frozen=True, tag="notice"):
    """News for the model from anyone but the user. It is appended, so that nothing already sent changes."""

    source: str
    text: str
    authority: bool = False  # whether the model should obey it, or only know of it
    verbatim: bool = False  # it is code, so only what could pass for a notice's tag is escaped
    kind: NoticeKind = "news"  # how a front end shows it

    @property
    def attachment_name(self) -> str:
        return self.source.removeprefix("attachment ")

    @property
    def interrupted_reply(self) -> str:
        """An interruption holds the reply that was cut short from its second line on."""
        return self.text.partition("\n")[2]

    def render(self) -> str:
        """The text as a model gets it. Neither the source nor the body can close the wrapper or forge another."""
        source = self.source.replace("<", "&lt;").replace('"', "&quot;")
        body = re.sub(r"(?i)<(?=[\W_]{0,20}notice)" if self.verbatim else "<", "&lt;", self.text)
        return f'<notice source="{source}" authority="{"yes" if self.authority else "no"}">\n{body}\n</notice>'


# "paused": ask again to let it go on. "malformed": the provider says that its calls must not run.
Finish = Literal["end", "paused", "output_limit", "refusal", "malformed"]


class Reply(Tagged, frozen=True, tag="reply"):
    blocks: tuple[Text | Reasoning | ToolCall, ...]
    finish: Finish
    usage: Usage
    seconds: float = 0.0
    native: str = ""  # the provider's own JSON for exact replay; good only under the prefix that it answered

    @property
    def text(self) -> str:
        return "\n\n".join(block.text for block in self.blocks if isinstance(block, Text))

    @property
    def calls(self) -> list[ToolCall]:
        return [block for block in self.blocks if isinstance(block, ToolCall)]


class Diff(Tagged, frozen=True, tag="diff"):
    path: str  # relative to the workspace where it lies inside
    hunks: str  # a unified diff from its first @@ line on; of several files, each under a line such as `Add a.py`


class Exit(Tagged, frozen=True, tag="exit"):
    code: int | None  # None where the command was killed at its time limit
    folder: str = ""  # the shell's new current folder, if that changed


class Todo(Struct, frozen=True):
    text: str
    status: Literal["pending", "in_progress", "done"] = "pending"


class Todos(Tagged, frozen=True, tag="todos"):
    items: tuple[Todo, ...]


class Plan(Tagged, frozen=True, tag="plan"):
    text: str  # Markdown


Details = Diff | Exit | Todos | Plan


class FileVersion(Struct, frozen=True):
    """The state of a file as the model last knew it."""

    path: str
    stamp: str


CallStatus = Literal["ok", "failed", "invalid", "denied", "skipped", "cancelled"]


class ToolResult(Tagged, frozen=True, tag="tool_result"):
    call_id: str
    status: CallStatus
    content: str  # for the model
    title: str = ""  # for the screen, as are the details: the path, pattern or command
    details: Details | None = None
    images: tuple[Image, ...] = ()
    seen: tuple[FileVersion, ...] = ()
    advice_length: int = 0  # of the end of `content` that only tells the model what to do next
    user_reason: str | None = None  # set if the user denied the call: their reason, which may be empty

    @property
    def output(self) -> str:
        """The content as a user is shown it."""
        return self.content[: len(self.content) - self.advice_length]


Message = UserMessage | Notice | Reply | ToolResult


ToolKind = Literal["read", "edit", "search", "execute", "think", "fetch", "switch_mode", "other"]


class ToolSpec(Struct, frozen=True, omit_defaults=True):
    name: str
    description: str
    schema: dict[str, Any]
    freeform: bool = False  # its one argument, `input`, is written as plain text where the API allows that


class Prefix(Tagged, frozen=True, tag="prefix"):
    """The start of a history. `carried` is what it keeps of the one before, without reasoning or `native`."""

    model: str
    system: str
    tools: tuple[ToolSpec, ...]
    carried: tuple[Message, ...] = ()
    briefed: dict[str, str] = {}  # by source, the parts of `system` that a later notice can supersede


class History:
    """All that a model is sent. It only grows, so a provider can encode each message once."""

    def __init__(self, prefix: Prefix) -> None:
        self.prefix = prefix
        self.messages: list[Message] = list(prefix.carried)
