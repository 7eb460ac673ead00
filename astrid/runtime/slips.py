"""Recognises a reply that looks like the end of a turn but is no answer. Local models often write these."""

import re

import msgspec

from astrid.protocol.messages import Notice, Prefix, Reply
from astrid.util.patterns import lazy_pattern

_WRITTEN_CALL = lazy_pattern(
    r"""
      <(tool_calls?|function_calls?|tool_use)> \s* ( [{\[<] | [\w.-]+ \s* [<({] )  # Qwen, Hermes, GLM
    | <function=[\w.-]+>                                                         # Qwen Coder, Llama
    | <invoke \s+ name="                                                         # MiniMax
    | \[TOOL_(CALLS|REQUEST)\] \s* ( [{\[] | \w+ [{\[] )                         # Mistral, LM Studio
    | <[|\uff5c] ( python_tag | tool[_\u2581]call )                              # Llama, DeepSeek, Kimi
    | <\|channel\|>commentary \s+ to=                                            # gpt-oss
    """,
    re.VERBOSE,
)
# Markdown's ways to quote: a fenced block, an indented or quoted line, and a code span.
_QUOTED = lazy_pattern(
    r"^[ \t]*(`{3,}|~{3,})[^`\n]*\n(?s:.*?)(?:^[ \t]*\1|\Z)|^(?: {4}|\t|>).*|(?<!`)(`{1,3})(?!`).+?\2", re.MULTILINE
)
_AS_TEXT = (
    "You wrote a tool call as text, so nothing ran. Make it again through the tool-calling interface. "
    "If you only meant to quote it, put it in a code block within your answer."
)
_NO_ANSWER = "Your reply held no tool call and no answer. Call a tool, or give your answer."


class _JsonCall(msgspec.Struct):
    name: str
    arguments: object = None
    parameters: object = None


def correction(reply: Reply, prefix: Prefix) -> Notice | None:
    """What to tell the model so that it tries again. None if the reply is usable."""
    if reply.finish != "end" or reply.calls:
        return None
    if not reply.text.strip():
        return Notice("unusable reply", _NO_ANSWER, authority=True)
    if _has_written_call(reply.text) or _is_json_call(reply.text, prefix):
        return Notice("unusable reply", _AS_TEXT, authority=True)
    return None


def _has_written_call(text: str) -> bool:
    has_mark = "<" in text or "[TOOL_" in text  # most replies have neither, and need no search
    return has_mark and bool(_WRITTEN_CALL.search(_QUOTED.sub(_unquoted_opening, text)))


def _unquoted_opening(quote: re.Match[str]) -> str:
    """Keeps an opening bracket, because the indented body of a call looks like a quotation."""
    first = quote[0].lstrip()[:1]
    return f"{first} " if first in "{[<" else "`"


def _is_json_call(text: str, prefix: Prefix) -> bool:
    """Whether the whole reply is the JSON of a call to one of the model's tools."""
    bare = text.strip().removeprefix("```json").strip("`")
    try:
        call = msgspec.json.decode(bare, type=_JsonCall)
    except (msgspec.DecodeError, RecursionError):
        return False
    return (call.arguments, call.parameters) != (None, None) and any(tool.name == call.name for tool in prefix.tools)
