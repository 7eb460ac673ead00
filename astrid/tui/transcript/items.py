"""What a feed lists. An item changes as events arrive, and says which blocks show it now."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from astrid.core.messages import Exit, Notice, UserMessage
from astrid.tui.transcript.blocks import Murmur, Note, Said, Thought
from astrid.tui.transcript.card import Card
from astrid.tui.transcript.lines import Block
from astrid.tui.transcript.markdown import Markdown

# Whole lines where they fit. A long text is many blocks, so that it is drawn only where it is seen.
_RUN = re.compile(r"(.{1,4000})(?:\n|\Z)|(.{4000})", re.DOTALL)
_SHORT_THOUGHT = 500  # characters
_SHORT_THOUGHT_LINES = 6
_GLIMPSE = 600  # characters


class Item:
    folds = False  # whether `expanded` makes a difference
    expanded = False
    close = False  # whether it stands without a gap below another such item

    def blocks(self) -> Sequence[Block]:
        raise NotImplementedError

    def glimpse(self) -> Block:
        """What stands for it in the tail of a panel."""
        return self.blocks()[-1]


class Fixed(Item):
    def __init__(self, block: Block) -> None:
        self._block = block

    def blocks(self) -> Sequence[Block]:
        return [self._block]


class Request(Item):
    def __init__(self, message: UserMessage) -> None:
        self._message = message

    def blocks(self) -> Sequence[Block]:
        return self._blocks

    def glimpse(self) -> Block:
        return Note(self._message.text, brief=True)

    @cached_property
    def _blocks(self) -> list[Block]:
        text = self._message.text.strip("\r\n") + "\n[image]" * len(self._message.images)
        return [Said(run, first=not index) for index, run in enumerate(_runs(text))]


class News(Item):
    folds = True

    def __init__(self, notice: Notice) -> None:
        self._text = f"{notice.source}: {notice.text.strip()}"

    def blocks(self) -> Sequence[Block]:
        return [Note(self._text, brief=not self.expanded)]


class Answer(Item):
    def __init__(self, text: str) -> None:
        self._markdown = Markdown()
        self._end = ""
        self.write(text)

    def write(self, text: str) -> None:
        self._markdown.write(text)
        self._end = _end_of(self._end + text)

    def glimpse(self) -> Block:
        return Murmur(self._end)

    def blocks(self) -> Sequence[Block]:
        return self._markdown.blocks()


class Thinking(Item):
    folds = True

    def __init__(self, text: str) -> None:
        self._pieces = [text]
        self._end = _end_of(text)

    def write(self, text: str) -> None:
        self._pieces.append(text)
        self._end = _end_of(self._end + text)

    def glimpse(self) -> Block:
        return Murmur(self._end, italic=True)

    def blocks(self) -> Sequence[Block]:
        self._pieces = ["".join(self._pieces)]
        text = self._pieces[0].strip()
        if self.expanded or (len(text) <= _SHORT_THOUGHT and text.count("\n") < _SHORT_THOUGHT_LINES):
            return [Thought(run) for run in _runs(text)]
        # The cut moves in whole steps, so that the rows do not wrap anew with every word.
        return [Thought(text[max(len(text) // 4000 - 1, 0) * 4000 :], folded=True)]


class Call(Item):
    folds = close = True

    def __init__(self, card: Card) -> None:
        self.card = card

    def blocks(self) -> Sequence[Block]:
        return [replace(self.card, expanded=True) if self.expanded else self.card]

    def glimpse(self) -> Block:
        card = self.card
        return Card(card.tool, card.title, card.state, details=card.details if isinstance(card.details, Exit) else None)


def _end_of(text: str) -> str:
    """Cut seldom, so that the rows do not wrap anew with every word."""
    return text[-_GLIMPSE:] if len(text) > 2 * _GLIMPSE else text


def _runs(text: str) -> list[str]:
    return [lines or piece for lines, piece in _RUN.findall(text.replace("\r\n", "\n"))]
