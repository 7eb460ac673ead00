"""OpenAI's Responses API, used without server-side state."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import msgspec

from astrid.protocol.events import Delta
from astrid.protocol.messages import (
    Effort,
    Finish,
    Image,
    Prefix,
    Reasoning,
    Reply,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
    Usage,
    UserMessage,
)
from astrid.protocol.text import valid
from astrid.providers.failures import RequestFailure
from astrid.providers.wire import (
    Block,
    Item,
    Json,
    ReplyReader,
    SearchWire,
    Wire,
    data_url,
    default_effort,
    encode,
    is_claude,
    result_text,
    sendable_arguments,
    sendable_name,
    token_count,
)

if TYPE_CHECKING:
    from openai.types.responses import (
        CustomToolParam,
        FunctionToolParam,
        ResponseCustomToolCallParam,
        ResponseFunctionToolCallParam,
        WebSearchToolParam,
    )


_CALLS = ("function_call", "custom_tool_call")
_TAKES_CUSTOM_TOOLS = re.compile("gpt-[5-9]")
_REJECTIONS = {
    "prompt_cache_key": "prompt_cache_key",
    "cache_control": "cache_control",
    "custom": r"\bcustom\b|custom_tool",
    "summary": r"reasoning[. ]summar",
    "reasoning": r"reasoning\.effort|parameter: 'reasoning'",
    "max_output_tokens": "max_output_tokens",
}


class ResponsesReader(ReplyReader):
    def __init__(self, provider: str, show: Callable[[Delta], None], used_ids: set[str]) -> None:
        super().__init__(provider, show, used_ids)
        self._items: dict[int, Json] = {}
        self._unfinished: defaultdict[int, list[str]] = defaultdict(list)  # the deltas of items not yet done

    def read(self, event: Json) -> None:
        index = event.get("output_index", 0)
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                self._unfinished[index].append(event["delta"])
                self.show(Delta("text", valid(event["delta"])))
            case "response.function_call_arguments.delta" | "response.custom_tool_call_input.delta":
                self._unfinished[index].append(event["delta"])
                self.count_output(event["delta"])
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self.show(Delta("reasoning", valid(event["delta"])))
            case "response.reasoning_summary_part.added" if event.get("summary_index"):
                self.show(Delta("reasoning", "\n\n"))
            case "response.output_item.added":
                item = self._items[index] = event["item"]
                self._unfinished[index] = []
                if item["type"] in _CALLS:
                    self.show(Delta("tool_name", valid(item["name"])))
            case "response.output_item.done":
                self._items[event.get("output_index", len(self._items))] = item = event["item"]
                self._unfinished.pop(index, None)
                if item["type"] in _CALLS:
                    self.call_completed(item.get("call_id"), item["name"], _arguments(item))
            case "response.completed" | "response.incomplete":
                self._end(event["response"], event["type"] == "response.completed")
            case "response.failed":
                self._count(event["response"])
                raise RequestFailure.from_body(event["response"])
            case "error":
                raise RequestFailure.from_body(event)

    def _end(self, response: Json, completed: bool) -> None:
        output = response.get("output") or ()
        if output and completed and (self._unfinished or len(output) > len(self._items)):  # some events were lost
            self._items = dict(enumerate(output))
            self._unfinished.clear()
        sealed = {item.get("id"): item["encrypted_content"] for item in output if item.get("encrypted_content")}
        for item in self._items.values():  # LiteLLM gives Claude's signature only at the end
            if item.get("id") in sealed and not item.get("encrypted_content"):
                item["encrypted_content"] = sealed[item.get("id")]
        refused = any(
            part.get("type") == "refusal" for item in self._items.values() for part in item.get("content") or ()
        )
        self._count(response)
        filtered = (response.get("incomplete_details") or {}).get("reason") == "content_filter"
        finish: Finish = "end" if completed else "output_limit"
        self.finish = "refusal" if refused or filtered else finish
        self.closed = True

    def _count(self, response: Json) -> None:
        counts = response.get("usage") or {}
        details = counts.get("input_tokens_details") or {}
        read, written = token_count(details.get("cached_tokens")), token_count(details.get("cache_write_tokens"))
        self.usage = Usage(
            token_count(counts.get("input_tokens")), token_count(counts.get("output_tokens")), read, written, None
        )
        self.usage_is_final = bool(counts)

    def content(self) -> tuple[list[Block], Sequence[Item]]:
        blocks: list[Block] = []
        replayed: list[Json] = []
        thoughts: list[Json] = []  # a reasoning item is accepted only with the item that followed it
        for index, item in self._items.items():
            streamed = "".join(self._unfinished.get(index, ()))
            if item["type"] == "reasoning":
                blocks.append(Reasoning(_text_of(item.get("summary") or item.get("content"), "\n\n")))
                if index not in self._unfinished and (item.get("encrypted_content") or item.get("content")):
                    thoughts.append(item)
                continue
            if item["type"] in _CALLS:
                blocks.append(call := self.call(item.get("call_id"), item["name"], _arguments(item, streamed)))
                item |= _function_call(call) if item["type"] == "function_call" else _custom_call(call)
            elif item["type"] == "message":
                if not item.get("content"):
                    item["content"] = [{"type": "output_text", "text": streamed, "annotations": []}]
                blocks.append(Text(text := _text_of(item["content"], "")))
                if not text.strip():
                    thoughts = []
                    continue
            replayed += [*thoughts, item]
            thoughts = []
        return blocks, replayed


def _text_of(parts: list[Json] | None, separator: str) -> str:
    return valid(separator.join(part.get("text") or part.get("refusal") or "" for part in parts or ()))


def _arguments(item: Json, streamed: str = "") -> str:
    """A custom tool's text becomes the argument `input`, so that the rest of astrid sees one kind of call."""
    if item["type"] == "function_call":
        return item.get("arguments") or streamed
    return encode({"input": item.get("input") or streamed}).decode()


def _freeform_input(call: ToolCall) -> str | None:
    try:
        return msgspec.json.decode(call.arguments, type=dict[str, str]).get("input")
    except (msgspec.DecodeError, RecursionError):
        return None


def _custom_call(call: ToolCall) -> ResponseCustomToolCallParam:
    name, text = sendable_name(call.name), _freeform_input(call) or ""
    return {"type": "custom_tool_call", "call_id": call.id, "name": name, "input": text}


def _function_call(call: ToolCall) -> ResponseFunctionToolCallParam:
    name, arguments = sendable_name(call.name), sendable_arguments(call.arguments)
    return {"type": "function_call", "call_id": call.id, "name": name, "arguments": arguments}


def _parts(text: str, images: tuple[Image, ...]) -> list[Json]:
    parts = [{"type": "input_image", "image_url": data_url(image), "detail": "auto"} for image in images]
    return [{"type": "input_text", "text": text}, *parts] if text else parts


def _call_output(result: ToolResult, freeform: bool) -> Item:
    text = result_text(result)
    output = _parts(text, result.images) if result.images else text
    kind = "custom_tool_call_output" if freeform else "function_call_output"
    return {"type": kind, "call_id": result.call_id, "output": output}


class ResponsesWire(Wire):
    path = "/responses"
    reader = ResponsesReader
    rejections = _REJECTIONS

    def fixed_fields(self, prefix: Prefix) -> Item:
        fields: Json = {"model": self.model_id, "stream": True, "store": False, "instructions": prefix.system}
        if prefix.tools:
            fields["tools"] = [*map(self._tool, prefix.tools)]
        if "prompt_cache_key" in self.rejected:
            return fields
        # Derived from the prefix, so that a resumed session finds its cache again.
        return fields | {"prompt_cache_key": hashlib.sha256(encode(fields)).hexdigest()[:32]}

    def _is_custom(self, tool: ToolSpec) -> bool:
        return tool.freeform and "custom" not in self.rejected and bool(_TAKES_CUSTOM_TOOLS.search(self.model_id))

    def _tool(self, tool: ToolSpec) -> FunctionToolParam | CustomToolParam:
        name, description = tool.name, tool.description
        if self._is_custom(tool):
            return {"type": "custom", "name": name, "description": f"{description} Write it as plain text, not JSON."}
        # Strict mode would make every optional argument required.
        return {
            "type": "function",
            "name": name,
            "description": description,
            "parameters": tool.schema,
            "strict": False,
        }

    def freeform_calls(self, reply: Reply, prefix: Prefix) -> set[str]:
        if reply.native:
            items = msgspec.json.decode(reply.native) if "custom_tool_call" in reply.native else ()
            return {item["call_id"] for item in items if item["type"] == "custom_tool_call"}
        names = {tool.name for tool in prefix.tools if self._is_custom(tool)}
        return {call.id for call in reply.calls if call.name in names and _freeform_input(call) is not None}

    def request(self, items: msgspec.Raw, effort: Effort | None) -> Item:
        fields: Json = {}
        claude = is_claude(self.model_id)
        effort = effort or ("medium" if claude else default_effort(self.model_id))
        if claude and "cache_control" not in self.rejected:
            fields["cache_control"] = {"type": "ephemeral"}
        if "max_output_tokens" not in self.rejected:
            fields["max_output_tokens"] = self.output_tokens
        if "reasoning" not in self.rejected:
            summary = {} if "summary" in self.rejected else {"summary": "auto"}
            fields["reasoning"] = summary | ({"effort": effort} if effort else {})
            if self.endpoint.name != "openai":  # OpenAI itself includes it by default
                fields["include"] = ["reasoning.encrypted_content"]
        return fields | {"input": items}

    def user_turn(self, results: list[ToolResult], messages: list[UserMessage], freeform: set[str]) -> Sequence[Item]:
        items = ({"type": "message", "role": "user", "content": _parts(m.text, m.images)} for m in messages)
        return [*(_call_output(result, result.call_id in freeform) for result in results), *items]

    def foreign_reply(self, text: str, calls: list[ToolCall], freeform: set[str]) -> Sequence[Item]:
        message = [{"type": "message", "role": "assistant", "content": text}] if text else []
        return [*message, *(_custom_call(call) if call.id in freeform else _function_call(call) for call in calls)]


class ResponsesSearchWire(ResponsesWire, SearchWire):
    def fixed_fields(self, prefix: Prefix) -> Item:
        tool: WebSearchToolParam = {"type": "web_search"}
        return {**super().fixed_fields(prefix), "tools": [tool], "max_tool_calls": self.max_searches}

    def findings(self, items: list[Json]) -> tuple[int, list[Json]]:
        actions = [(item.get("action") or {}).get("type") for item in items if item["type"] == "web_search_call"]
        parts = (part for item in items if item["type"] == "message" for part in item["content"])
        notes = (note for part in parts for note in part.get("annotations") or ())
        return actions.count("search"), [note for note in notes if note["type"] == "url_citation"]


class PlanWire(ResponsesWire):
    """A ChatGPT plan takes no output limit, and takes tools only inside a namespace."""

    never_sent = frozenset({"max_output_tokens"})

    def fixed_fields(self, prefix: Prefix) -> Item:
        fields: Json = {**super().fixed_fields(prefix)}
        if tools := fields.get("tools"):
            fields["tools"] = [{"type": "namespace", "name": "astrid", "description": "Your tools.", "tools": tools}]
        return fields

    def foreign_reply(self, text: str, calls: list[ToolCall], freeform: set[str]) -> Sequence[Item]:
        items = super().foreign_reply(text, calls, freeform)
        return [{**item, "namespace": "astrid"} if "call_id" in item else item for item in items]
