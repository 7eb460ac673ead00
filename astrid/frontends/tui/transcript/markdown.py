"""Markdown, whole or still arriving, cut into small blocks so that only the last is ever drawn again."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from copy import copy
from functools import cache
from itertools import zip_longest
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace
from rich.segment import Segment
from rich.style import Style

from astrid.frontends.tui.lines import (
    START,
    Line,
    ViewBlock,
    cells,
    clean,
    fill,
    fold,
    make_style,
    plain,
    prefix_lines,
    wrap,
    wrap_text,
)
from astrid.frontends.tui.transcript.blocks import GAP, MARGIN
from astrid.frontends.tui.transcript.code import highlight
from astrid.protocol.dialogs import Palette
from astrid.util.patterns import lazy_pattern

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.tree import SyntaxTreeNode as Node


_LINE = lazy_pattern(r"(.{0,4000})\n|(.{4000})(?=.)")  # an endless line is taken in pieces
_FENCE = lazy_pattern(r" *(?:[-+*] +|\d{1,9}[.)] +)?(`{3,}(?=[^`]*$)|~{3,}) *([\w+#.-]*)")
_ITEM = lazy_pattern(r" *(?:[-+*]|\d{1,9}[.)])(?: |$)")
_HEADING = lazy_pattern(r" {0,3}#{1,6} ")
_TABLE_HEAD = lazy_pattern(r".*\|.*\n[ |:]*-[ |:-]*\n")
_MARKUP = lazy_pattern(r"[\\`*_\[<&|~]|^(?:[ #>+=-]|\d+[.)])", re.MULTILINE)
_UNBREAKABLE = lazy_pattern(r"[^ \u2e80-\u9fff\uff00-\uffef]+")  # Chinese and Japanese may break at any character

_CODE_RUN = 24  # lines lexed together, unless a string or comment is open
_LONGEST_RUN = 120
_LONGEST_BLOCK = 8000  # characters
_EMPHASIS = {"strong": Style(bold=True), "em": Style(italic=True), "s": Style(strike=True)}
_LINK = Style(underline=True)
_GUTTER = 3
_NARROWEST_COLUMN = 6


class ProseBlock(Struct, frozen=True):
    source: str
    indent: int

    def lines(self, width: int, palette: Palette) -> list[Line]:
        indent = min(MARGIN + self.indent, width // 2)
        if _MARKUP.search(self.source):
            lines = draw_prose(self.source, width - indent, palette)
        else:  # plain text needs no parser, which is slow to import
            lines = wrap_text(self.source, make_style(), width - indent)
        return prefix_lines(Segment(" " * indent), lines)


class CodeBlock(Struct, frozen=True):
    source: str
    indent: int
    language: str

    def lines(self, width: int, palette: Palette) -> list[Line]:
        indent = min(MARGIN + self.indent, width // 2)
        return prefix_lines(Segment(" " * indent), draw_code(self.source, self.language, width - indent, palette))

    def is_balanced(self) -> bool:
        """Whether no string or comment seems to be open, so that the next lines can be lexed separately."""
        count = self.source.count
        return not (count('"""') % 2 or count("'''") % 2 or count("`") % 2 or count("/*") > count("*/"))


class MarkdownStream:
    """Splits text into blocks as it arrives. The result does not depend on how the stream was chunked."""

    def __init__(self) -> None:
        self._unread: list[str] = []
        self._closed: list[ViewBlock] = []
        self._open: ProseBlock | CodeBlock | None = None
        self._fence: re.Match[str] | None = None
        self._gap = False  # whether a blank line is due before the next block
        self._in_list = False
        self._blocks: list[ViewBlock] | None = None

    def write(self, text: str) -> None:
        self._unread.append(text)
        self._blocks = None

    def blocks(self) -> list[ViewBlock]:
        if self._blocks is None:
            text, position = "".join(self._unread), 0
            while line := _LINE.match(text, position):
                self._take(line[2] or line[1].removesuffix("\r"))
                position = line.end()
            self._unread = [text[position:]]
            # More text can change what the unfinished line means, so parse it in a throwaway copy.
            draft = copy(self)
            draft._closed = self._closed.copy()
            if text[position:]:
                draft._take(text[position:].removesuffix("\r"))
            draft._close()
            self._blocks = draft._closed
        return self._blocks

    def _take(self, line: str) -> None:
        line = clean(line)
        if self._fence:
            self._take_code(line, self._fence)
        elif not line.strip():
            self._close(gap=True)
        elif fence := _FENCE.match(line):
            if _ITEM.match(line):  # the fence opens on an item's own line
                self._take_prose(line[: fence.start(1)])
            self._close(gap=True)
            self._fence = fence
        else:
            self._take_prose(line)

    def _take_code(self, line: str, fence: re.Match[str]) -> None:
        indent, mark = fence.start(1), line.strip()
        if mark.startswith(fence[1]) and not mark.strip(fence[1]) and _indent(line) < indent + 4:
            self._close(gap=True)
            self._fence = None
            return
        if (
            isinstance(self._open, CodeBlock)
            and self._open.source.count("\n") >= _CODE_RUN
            and self._open.is_balanced()
        ):
            self._close()
        self._add(line, CodeBlock("", indent, fence[2]))

    def _take_prose(self, line: str) -> None:
        indent, item, heading = _indent(line), _ITEM.match(line), _HEADING.match(line)
        if heading:
            self._close(gap=True)
        elif item and (self._in_list or indent < 4):
            self._close()
            self._in_list = True
        if not self._open and not item and not indent:
            self._in_list = False
        self._add(line, ProseBlock("", indent if self._in_list else 0))
        if heading:
            self._close(gap=True)

    def _add(self, line: str, fresh: ProseBlock | CodeBlock) -> None:
        """Put the line in the open block, or else in `fresh`."""
        block, before = self._open or fresh, f"{self._open.source}\n" if self._open else ""
        if before.count("\n") >= _LONGEST_RUN or len(before) > _LONGEST_BLOCK:
            head = _TABLE_HEAD.match(before) if isinstance(block, ProseBlock) else None
            self._close(gap=bool(head))
            before = head[0] if head else ""
        self._open = replace(block, source=before + line[min(block.indent, _indent(line)) :])

    def _close(self, *, gap: bool = False) -> None:
        if self._open:
            self._closed += [GAP, self._open] if self._gap and self._closed else [self._open]
            self._open, self._gap = None, False
        self._gap |= gap


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip(" "))


@cache
def _parser() -> MarkdownIt:
    from markdown_it import MarkdownIt

    # Blocks are parsed separately, so link references cannot be resolved. They are shown as written.
    return MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable("reference")


def draw_prose(source: str, width: int, palette: Palette) -> list[Line]:
    from markdown_it.tree import SyntaxTreeNode

    try:
        return _children(SyntaxTreeNode(_parser().parse(source)), width, palette)
    except RecursionError:  # emphasis nests without limit
        return [row for line in source.split("\n") for row in wrap([Segment(line)], width)]


def draw_code(source: str, language: str, width: int, palette: Palette) -> list[Line]:
    rows = [row for line in highlight(source, language, palette) for row in fold(line, width - 2)]
    return [fill([Segment(" "), START, *row], width, make_style(on=palette.surface)) for row in rows]


def _children(parent: Node, width: int, palette: Palette) -> list[Line]:
    lines: list[Line] = []
    for node in parent.children:
        if lines and not node.type.endswith(("list", "item")):
            lines.append([])
        lines += _block(node, width, palette)
    return lines or [[]]


def _block(node: Node, width: int, palette: Palette) -> list[Line]:
    match node.type:
        case "paragraph":
            return _paragraph(node, make_style(), width, palette)
        case "heading":
            return _paragraph(node, make_style(palette.accent if node.tag <= "h2" else None, bold=True), width, palette)
        case "list_item":
            marker = f"{node.info}{node.markup} " if node.info else "• "
            lines = _children(node, width - len(marker), palette)
            return prefix_lines(Segment(marker, make_style(palette.muted)), lines, gutter=False)
        case "blockquote":
            bar = Segment("▎ ", make_style(palette.border))
            quoted = [fill(line, width - 2, make_style(palette.muted)) for line in _children(node, width - 2, palette)]
            return prefix_lines(bar, quoted, bar)
        case "fence" | "code_block":
            return draw_code(node.content.removesuffix("\n"), node.info.strip(), width, palette)
        case "hr":
            return [[Segment("─" * width, make_style(palette.border))]]
        case "table":
            rows = [row.children for section in node.children for row in section.children]
            texts = [[list(_inline(cell, make_style(bold=cell.type == "th"), palette)) for cell in row] for row in rows]
            aligns = [str(cell.attrs.get("style", "")).removeprefix("text-align:") for cell in rows[0]]
            return draw_table(texts, aligns, width, palette)
        case _:
            return _children(node, width, palette)


def _paragraph(node: Node, style: Style, width: int, palette: Palette) -> list[Line]:
    lines = Segment.split_lines(_inline(node, style, palette))
    return [row for line in lines for row in wrap(line, width)] or [[]]


def _inline(parent: Node, style: Style, palette: Palette) -> Iterator[Segment]:
    for node in parent.children:
        match node.type:
            case "text" | "text_special":
                yield Segment(_decoded(node.content), style)
            case "code_inline":
                yield Segment(node.content, style + make_style(palette.function))
            case "softbreak" | "hardbreak":
                yield Segment("\n")
            case "link" | "image":
                label = list(_inline(node, style + make_style(palette.accent) + _LINK, palette))
                target = _decoded(_parser().normalizeLinkText(str(node.attrs.get("href") or node.attrs.get("src", ""))))
                yield from label
                if target and target.removeprefix("mailto:") != plain(label):  # always show a link's target
                    yield Segment(f" ({target})", make_style(palette.muted))
            case kind:
                yield from _inline(node, style + _EMPHASIS.get(kind), palette)


def _decoded(text: str) -> str:
    """Entities and percent escapes can spell control characters that the source did not hold."""
    return text if text.isprintable() else clean(text).replace("\n", " ")


def draw_table(rows: list[list[Line]], aligns: list[str], width: int, palette: Palette) -> list[Line]:
    """`rows` starts with the head. `aligns` says "right", "center" or anything else for each column."""
    wanted = [max(1, *(cells(plain(cell)) for cell in column)) for column in zip(*rows, strict=True)]
    room = width - _GUTTER * (len(wanted) - 1)
    needed = [min(want, _narrowest(column)) for want, column in zip(wanted, zip(*rows, strict=True), strict=True)]
    if room < sum(needed):
        return _records(rows, width)
    extra = _share([want - need for want, need in zip(wanted, needed, strict=True)], room - sum(needed))
    widths = [need + more for need, more in zip(needed, extra, strict=True)]
    rule: Line = [Segment((" " * _GUTTER).join("─" * size for size in widths), make_style(palette.border))]
    head, *body = (_row(row, widths, aligns) for row in rows)
    lines = [*head, rule]
    spaced = any(len(row) > 1 for row in body)  # wrapped rows would run together
    for index, row in enumerate(body):
        lines += [[], *row] if spaced and index else row
    return lines


def _narrowest(column: Sequence[Line]) -> int:
    """The width at which none of the column's words is cut."""
    return max([_NARROWEST_COLUMN, *(cells(word) for cell in column for word in _UNBREAKABLE.findall(plain(cell)))])


def _share(wanted: list[int], room: int) -> list[int]:
    """Narrow columns get what they want, and the wide ones share the rest."""
    widths = wanted.copy()
    for served, column in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        widths[column] = min(wanted[column], room // (len(wanted) - served))
        room -= widths[column]
    return widths


def _row(row: list[Line], widths: list[int], aligns: list[str]) -> list[Line]:
    lines = []
    for pieces in zip_longest(*map(wrap, row, widths)):
        line: Line = []
        for piece, width, align in zip(pieces, widths, aligns, strict=True):
            spare = width - cells(plain(piece or []))
            left = {"right": spare, "center": spare // 2}.get(align, 0)
            line += [Segment(" " * left), *(piece or []), Segment(" " * (spare - left + _GUTTER))]
        lines.append([part for part in line[:-1] if part.text])  # drop the cells' wrap markers
    return lines


def _records(rows: list[list[Line]], width: int) -> list[Line]:
    """For columns that cannot stand side by side: each row becomes `head: value` lines."""
    head, *body = rows
    lines: list[Line] = []
    for row in body or [[[] for _ in head]]:
        for name, value in zip(head, row, strict=True):
            lines += wrap([*name, Segment(": "), *value], width)
        lines.append([])
    return lines[:-1]
