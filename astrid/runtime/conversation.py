"""What one agent's stored events add up to, and how much of a model's window that takes."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from astrid.protocol.events import Choices, Event
from astrid.protocol.messages import (
    History,
    Message,
    Notice,
    Prefix,
    Reasoning,
    Reply,
    ToolCall,
    ToolResult,
    UserMessage,
)

INSTRUCTIONS = "instructions in "  # starts the source of an instruction file's text
BYTES_PER_TOKEN = 3  # fewer than most text has, so that an estimate errs high
IMAGE_TOKENS = 1600
WRAPPER_TOKENS = 12  # a role, an id, a tag


def text_tokens(text: str) -> int:
    return (len(text) if text.isascii() else len(text.encode())) // BYTES_PER_TOKEN


def tokens(*messages: Message) -> int:
    return sum(WRAPPER_TOKENS + _content_tokens(message) for message in messages)


def fixed_tokens(prefix: Prefix) -> int:
    """Of the system prompt and the tools."""
    return text_tokens(prefix.system) + len(msgspec.json.encode(prefix.tools)) // BYTES_PER_TOKEN


def _content_tokens(message: Message) -> int:
    match message:
        case UserMessage(text, images) | ToolResult(content=text, images=images):
            return text_tokens(text) + IMAGE_TOKENS * len(images)
        case Reply(blocks):
            return sum(text_tokens(block.arguments if isinstance(block, ToolCall) else block.text) for block in blocks)
        case Notice(source, text):
            return text_tokens(source + text) + WRAPPER_TOKENS


INTERRUPTED = "Interrupted: astrid stopped before this call's result was saved. Check whether it took effect."


class Conversation:
    def __init__(self) -> None:
        self.history = History(Prefix("", "", ()))
        self.prompt_parts: dict[str, str] = {}  # the system prompt's changeable parts, as last sent
        self.choices: Choices | None = None
        self.context_tokens = 0  # the provider's last count, and an estimate of what came since
        self._unanswered: dict[str, ToolCall] = {}

    def apply(self, event: Event) -> None:
        match event:
            case Choices():
                self.choices = event
            case Prefix():
                self.history, self.prompt_parts = History(event), dict(event.briefed)
                self.context_tokens = fixed_tokens(event) + tokens(*event.carried)
            case Notice() if _is_prompt_part(event):
                self.prompt_parts[event.source] = event.text
            case Reply():
                self._unanswered = {call.id: call for call in event.calls}
            case ToolResult():
                del self._unanswered[event.call_id]
        if isinstance(event, UserMessage | Notice | Reply | ToolResult):
            self._append(event)

    def _append(self, message: Message) -> None:
        self.history.messages.append(message)
        if isinstance(message, Reply) and message.usage.input_tokens:
            self.context_tokens = message.usage.tokens
        else:
            self.context_tokens += tokens(message)

    def missing_results(self, title: Callable[[ToolCall], str]) -> list[ToolResult]:
        """For the calls that a crash or a full disk left open. They are never run again."""
        return [ToolResult(call.id, "cancelled", INTERRUPTED, title(call)) for call in self._unanswered.values()]

    def portable(self) -> tuple[Message, ...]:
        """The history as a new prefix can carry it. Reasoning is valid only under the old prefix, so it is dropped."""
        return tuple(_without_reasoning(message) for message in self.history.messages if not _is_prompt_part(message))


def start_of_history(events: Sequence[Event]) -> int:
    """The last prefix replaces the messages before it. The reply before it still tells which calls are open."""
    prefix = next((place for place in reversed(range(len(events))) if isinstance(events[place], Prefix)), 0)
    return next((place for place in reversed(range(prefix)) if isinstance(events[place], Reply)), 0)


def instruction_files(sources: Iterable[str]) -> list[Path]:
    return [Path(source.removeprefix(INSTRUCTIONS)) for source in sources if source.startswith(INSTRUCTIONS)]


def _is_prompt_part(message: Message) -> bool:
    """Of the notices that the model must obey, those with a one-word source update the system prompt."""
    if not (isinstance(message, Notice) and message.authority):
        return False
    return message.source.startswith(INSTRUCTIONS) or message.source.isalpha()


def _without_reasoning(message: Message) -> Message:
    if not isinstance(message, Reply):
        return message
    blocks = tuple(block for block in message.blocks if not isinstance(block, Reasoning))
    return Reply(blocks, message.finish, message.usage)


UNCHANGED = "[Unchanged since you read these lines above. If that copy is gone from your context, read it again.]"


def abridged(result: ToolResult, history: Sequence[Message]) -> ToolResult:
    """Replace a page that the model already has by a short note.

    Only the history is consulted, so there is nothing to reset on a compaction, a rewind or a resume."""
    if result.status != "ok" or len(result.seen) != 1 or result.details or len(result.content) <= len(UNCHANGED):
        return result
    (version,) = result.seen
    for earlier in reversed(history):
        if isinstance(earlier, ToolResult) and earlier.seen:
            if any(other.path == version.path and other != version for other in earlier.seen):
                break  # the model has since seen another version, even if the file has changed back
            if (earlier.seen, earlier.title, earlier.content) == (result.seen, result.title, UNCHANGED):
                break  # it got this note last time and asked again, so it needs the text
            if earlier.seen == result.seen and earlier.content == result.content:
                return replace(result, content=UNCHANGED)
    return result
