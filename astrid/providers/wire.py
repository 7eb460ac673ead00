"""What the three wire formats share: how a history becomes a request, and how a stream becomes a reply."""

import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import msgspec
from msgspec.structs import replace

from astrid.protocol.events import Delta
from astrid.protocol.messages import (
    Effort,
    Finish,
    History,
    Image,
    Message,
    Notice,
    Prefix,
    Reasoning,
    Reply,
    Text,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
)
from astrid.protocol.text import valid, valid_throughout
from astrid.providers.presets import Endpoint

Json = dict[str, Any]
Item = Mapping[str, object]
Block = Text | Reasoning | ToolCall


def encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return msgspec.json.encode(valid_throughout(value))


def sendable_arguments(arguments: str) -> str:
    """Servers parse the calls in a history, so broken arguments go back as none. The call's result says why."""
    try:
        msgspec.json.decode(arguments, type=dict)
    except (msgspec.DecodeError, RecursionError):
        return "{}"
    return arguments


def sendable_name(name: str) -> str:
    return re.sub(r"[^a-zA-Z0-9_-]", "_", name)[:64] or "unnamed"


def result_text(result: ToolResult) -> str:
    """A result's text, for the formats that have no field to mark an error with."""
    return result.content if result.status == "ok" else f"Error: {result.content}"


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{image.base64}"


def token_count(given: object) -> int:
    """A server's count, or 0 if it is invalid. Storing an invalid one would keep the session from loading."""
    return int(given) if isinstance(given, int | float) and 0 <= given < 2**40 else 0


def is_claude(model_id: str) -> bool:
    """Behind a gateway too, Claude caches and thinks only when it is asked to."""
    return bool(re.search(r"(^|[/.~])(claude|anthropic/)", model_id, re.IGNORECASE))


def default_effort(model_id: str) -> Effort | None:
    """From GPT-5.1 on, a model may not reason at all unless it is asked to. The pro and chat models have no choice."""
    return "medium" if re.search(r"gpt-(5\.\d|[6-9])(?!.*-(pro|chat))", model_id) else None


class ReplyReader(ABC):
    """Turns the events of one response into a reply."""

    def __init__(self, provider: str, show: Callable[[Delta], None], used_ids: set[str]) -> None:
        self.provider, self._show = provider, show
        self.finish: Finish | None = None  # None until the server has said that the reply is whole
        self.closed = False  # whether the stream's last event has come
        self.usage = Usage(cost_usd=None)
        self.usage_is_final = False  # whether the server has counted all of the output
        self.written_bytes = 0  # of text, reasoning and calls so far
        self.completed_calls: list[ToolCall] = []  # calls whose arguments are complete; the caller pops them
        self._used_ids = used_ids
        self._new_ids: set[str] = set()

    @abstractmethod
    def read(self, event: Json) -> None:
        """Raises `RequestFailure` for an error that arrives as data."""

    @abstractmethod
    def content(self) -> tuple[list[Block], Sequence[Item]]:
        """The reply's blocks, and the items that send it back to the API in later requests."""

    def show(self, delta: Delta) -> None:
        self.count_output(delta.text)
        self._show(delta)

    def count_output(self, piece: str) -> None:
        self.written_bytes += len(piece.encode(errors="replace"))

    def reply(self, finish: Finish, usage: Usage, seconds: float) -> Reply:
        blocks, items = self.content()
        shown = tuple(block for block in blocks if isinstance(block, ToolCall) or block.text.strip())
        return Reply(shown, finish, usage, seconds, encode(items).decode())

    def call_completed(self, call_id: str | None, name: str, arguments: str) -> None:
        if call_id and call_id not in self._used_ids:
            self.completed_calls.append(ToolCall(valid(call_id), valid(name), valid(arguments)))

    def call(self, call_id: str | None, name: str | None, arguments: str) -> ToolCall:
        """A call with an id that no other in the history has."""
        if not call_id or call_id in self._used_ids or call_id in self._new_ids:
            call_id = f"call_{os.urandom(12).hex()}"
        self._new_ids.add(call_id)
        return ToolCall(valid(call_id), valid(name or ""), valid(arguments))


class Wire(ABC):
    """One API's request format. It remembers which optional fields this model has rejected."""

    path: ClassVar[str]
    reader: ClassVar[type[ReplyReader]]
    rejections: ClassVar[Mapping[str, str]]  # for each optional field, a pattern for the error that rejects it
    never_sent: ClassVar[frozenset[str]] = frozenset()  # optional fields that are known to be rejected

    def __init__(self, endpoint: Endpoint, model_id: str, output_tokens: int) -> None:
        self.endpoint, self.model_id, self.output_tokens = endpoint, model_id, output_tokens
        self.context_window: int | None = None
        self.rejected = set(self.never_sent)

    @abstractmethod
    def fixed_fields(self, prefix: Prefix) -> Item:
        """The fields of a request that depend on the prefix alone."""

    def opening(self, prefix: Prefix) -> Sequence[Item]:
        """The items that come before the first message."""
        return ()

    @abstractmethod
    def request(self, items: msgspec.Raw, effort: Effort | None) -> Item:
        """The fields that can change from one request to the next."""

    def headers(self) -> dict[str, str]:
        return {}

    def freeform_calls(self, reply: Reply, prefix: Prefix) -> set[str]:
        """The ids of the reply's calls that are sent as plain text. The two methods below get them as `freeform`."""
        return set()

    @abstractmethod
    def user_turn(self, results: list[ToolResult], messages: list[UserMessage], freeform: set[str]) -> Sequence[Item]:
        """The tool results and user messages between two replies. No text in it is blank, except beside an image."""

    @abstractmethod
    def foreign_reply(self, text: str, calls: list[ToolCall], freeform: set[str]) -> Sequence[Item]:
        """A reply that another model wrote, already made valid. It has text, calls or both."""

    def adapt(self, error: str) -> bool:
        """Stop sending the optional field that a 400 error names. True if there was one, so that a retry may work."""
        for option, pattern in self.rejections.items():
            pattern = pattern.format(output_tokens=self.output_tokens)
            if option not in self.rejected and re.search(pattern, error, re.IGNORECASE):
                self.rejected.add(option)
                return True
        return False


class SearchWire(Wire):
    """The format of a request whose only tool is the provider's own web search."""

    def __init__(self, endpoint: Endpoint, model_id: str, output_tokens: int, max_searches: int) -> None:
        super().__init__(endpoint, model_id, output_tokens)
        self.max_searches = max_searches

    @abstractmethod
    def findings(self, items: list[Json]) -> tuple[int, list[Json]]:
        """From a reply's own items: how many searches are billed, and the sources, each with a `url`."""


_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_IMAGE_LEFT_OUT = "\n[An image was left out: this model does not accept it.]"
_BAD_SIGNATURE = r"invalid\W+signature|encrypted.content"
_BYTES_PER_TOKEN = 5  # more than real text has, so that `min_tokens` errs low


class EncodedHistory:
    """A history as the bytes of one wire format, with each message encoded only once.

    All that lies between two replies is one user turn. Only the last turn, which has no reply yet, can still grow.
    """

    def __init__(self, wire: Wire, prefix: Prefix) -> None:
        self._wire, self._prefix = wire, prefix
        self._rejected_images: set[Image] = set()
        self._unsigned = 0  # how many of the first messages go without their reasoning
        self._start_over()

    def _start_over(self) -> None:
        wire, prefix = self._wire, self._prefix
        self._rejected_options = set(wire.rejected)
        self._replays_reasoning = False
        self._freeform: set[str] = set()
        self._fixed = encode(wire.fixed_fields(prefix))
        self._encoded = bytearray(_comma_prefixed(wire.opening(prefix)))
        self._results: list[ToolResult] = []
        self._messages: list[UserMessage] = []
        self._last_turn: bytes | None = None
        self._history_length = 0
        self._renamed: dict[str, str] = {}  # other providers' call ids that had to be replaced
        self._images: set[Image] = set()
        self.call_ids: set[str] = set()
        self.min_tokens = (len(self._fixed) + len(self._encoded)) // _BYTES_PER_TOKEN

    def body(self, history: History, effort: Effort | None) -> bytes:
        if self._rejected_options != self._wire.rejected:
            self._start_over()
        for place, message in enumerate(history.messages[self._history_length :], self._history_length):
            self._add(replace(message, native="") if place < self._unsigned and isinstance(message, Reply) else message)
        self._history_length = len(history.messages)
        # The items can be megabytes, so they are copied only once. No JSON holds a NUL, which marks their place.
        before, after = encode(self._wire.request(msgspec.Raw(b"\0"), effort)).split(b"\0")
        first, *rest = [memoryview(part) for part in (self._encoded, self._turn()) if part] or [memoryview(b"")]
        return b"".join((self._fixed[:-1], b",", before[1:], b"[", first[1:], *rest, b"]", after))  # less one comma

    def adapt(self, error: str) -> bool:
        """Leave out the reasoning or the images that a 400 error names. True if there were any, so a retry may work."""
        if self._replays_reasoning and re.search(_BAD_SIGNATURE, error, re.IGNORECASE):
            self._unsigned = self._history_length  # all of it, as each signature depends on those before
        elif self._images and re.search("image|multimodal", error, re.IGNORECASE):
            newest = {image for result in self._results for image in result.images}
            newest |= {image for message in self._messages for image in message.images}
            self._rejected_images |= newest or self._images
        else:
            return False
        self._start_over()
        return True

    def _add(self, message: Message) -> None:
        if isinstance(message, Reply):
            self._add_reply(message)
            return
        self._last_turn = None
        if isinstance(message, ToolResult):
            text, images = self._sendable(message.content, message.images, "(no output)")
            call_id = self._renamed.get(message.call_id, message.call_id)
            self._results.append(replace(message, call_id=call_id, content=text, images=images))
        else:
            user = UserMessage(message.render()) if isinstance(message, Notice) else message
            text, images = self._sendable(user.text, user.images, "" if user.images else "(empty message)")
            self._messages.append(UserMessage(text, images))
        self.min_tokens += len(text) // _BYTES_PER_TOKEN

    def _sendable(self, text: str, images: tuple[Image, ...], if_blank: str) -> tuple[str, tuple[Image, ...]]:
        kept = tuple(
            image for image in images if image.media_type in _IMAGE_TYPES and image not in self._rejected_images
        )
        self._images.update(kept)
        text += _IMAGE_LEFT_OUT * (len(images) - len(kept))
        return text if text.strip() else if_blank, kept

    def _add_reply(self, reply: Reply) -> None:
        calls = reply.calls
        self.call_ids.update(call.id for call in calls)
        text = reply.text if reply.text.strip() else ""
        freeform = self._wire.freeform_calls(reply, self._prefix)
        if reply.native:
            self._replays_reasoning = True
            items = b"" if reply.native == "[]" else b"," + reply.native[1:-1].encode()
            if not reply.usage.estimated:  # an estimate errs high
                self.min_tokens = max(self.min_tokens, reply.usage.input_tokens)
        else:
            portable = [*map(self._portable_call, calls)]
            freeform = {self._renamed.get(call_id, call_id) for call_id in freeform}
            items = _comma_prefixed(self._wire.foreign_reply(text, portable, freeform) if text or calls else ())
        self.min_tokens += (len(text) + sum(len(call.arguments) for call in calls)) // _BYTES_PER_TOKEN
        if items:  # an empty reply is left out, and the turn before it goes on
            self._encoded += self._turn() + items
            self._results, self._messages, self._last_turn = [], [], None
            self._freeform = freeform

    def _portable_call(self, call: ToolCall) -> ToolCall:
        """Another provider's call, in a form that every provider takes."""
        if not re.fullmatch(r"[a-zA-Z0-9_-]{1,40}", call.id):
            self._renamed[call.id] = f"call_{hashlib.sha256(encode(call.id)).hexdigest()[:24]}"
        return ToolCall(
            self._renamed.get(call.id, call.id), sendable_name(call.name), sendable_arguments(call.arguments)
        )

    def _turn(self) -> bytes:
        if self._last_turn is None:
            waiting = self._results or self._messages
            items = self._wire.user_turn(self._results, self._messages, self._freeform) if waiting else ()
            self._last_turn = _comma_prefixed(items)
        return self._last_turn


def _comma_prefixed(items: Sequence[Item]) -> bytes:
    """The items as JSON, each after a comma."""
    return b"".join(b"," + encode(item) for item in items)
