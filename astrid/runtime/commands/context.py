"""`/context`: what fills the model's window."""

from collections import Counter
from collections.abc import Iterator

import msgspec

from astrid.context.briefing import INSTRUCTIONS
from astrid.core.messages import History, Message, Notice, Reply, ToolCall, ToolResult, UserMessage
from astrid.runtime.commands.base import Command, Response, Show
from astrid.runtime.session import Session

CHARACTERS_PER_TOKEN = 4
IMAGE_CHARACTERS = 1500 * CHARACTERS_PER_TOKEN
WINDOW_CELLS, PART_CELLS = 36, 20


async def _context(session: Session, argument: str) -> Response:
    conversation, window = session.main.conversation, session.status.context_window
    if not conversation.history.prefix.model:
        return Show("The window is empty until your first message.")
    sizes: Counter[str] = Counter()
    for part, size in _sizes(conversation.history):
        sizes[part] += size
    used = conversation.context_tokens or sizes.total() // CHARACTERS_PER_TOKEN
    head = f"**Context** {used:,} tokens"
    if window:
        filled = min(WINDOW_CELLS, max(1, round(WINDOW_CELLS * used / window)))
        head += f" of {window:,} ({used / window:.0%})\n`{'█' * filled}`{'░' * (WINDOW_CELLS - filled)}"
    shares = [(part, size / sizes.total()) for part, size in sizes.most_common() if size]
    rows = (f"| {part} | {round(share * used):,} | {share:.0%} | `{_bar(share)}` |" for part, share in shares)
    source = "The total is the provider's; the split is" if conversation.context_tokens else "These figures are"
    table = "\n".join(["| part | tokens | share | |", "|---|--:|--:|---|", *rows])
    return Show(f"{head}\n\n{table}\n\n*{source} estimated.*")


def _bar(share: float) -> str:
    return "■" * round(share * PART_CELLS) or "·"


def _sizes(history: History) -> Iterator[tuple[str, int]]:
    prefix = history.prefix
    instructions = sum(len(text) for source, text in prefix.briefed.items() if source.startswith(INSTRUCTIONS))
    yield "system prompt", len(prefix.system) - instructions
    yield "instructions", instructions
    yield "tool definitions", len(msgspec.json.encode(prefix.tools))
    yield from map(_size, history.messages)


def _size(message: Message) -> tuple[str, int]:
    match message:
        case UserMessage():
            return "your messages", len(message.text) + IMAGE_CHARACTERS * len(message.images)
        case ToolResult():
            return "tool results", len(message.content) + IMAGE_CHARACTERS * len(message.images)
        case Reply():
            return "replies", sum(len(b.arguments if isinstance(b, ToolCall) else b.text) for b in message.blocks)
        case Notice():
            return "instructions" if message.source.startswith(INSTRUCTIONS) else "notices", len(message.text)


COMMANDS = (Command("context", "", "Show what fills the context window", _context),)
