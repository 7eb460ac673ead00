"""Source code and unified diffs, in syntax colours."""

from __future__ import annotations

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from functools import cache, lru_cache
from itertools import groupby
from pathlib import PurePath
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace
from rich.segment import Segment
from rich.style import Style
from textual.strip import Strip

from astrid.frontends.tui.lines import (
    Line,
    clean,
    divide,
    fill,
    fold,
    folded_hint,
    make_style,
    plain,
    prefix_lines,
    strips,
)
from astrid.protocol.dialogs import Palette
from astrid.protocol.messages import Diff

if TYPE_CHECKING:
    from pygments.lexer import Lexer


# Lexers are regular expressions, some of them quadratic in a line's length.
_LONGEST_COLOURED_LINE = 1000
_LONGEST_COMPARED_LINE = 400  # comparing words is quadratic too
_COLOURED_ROWS = 1000  # the rest of a huge diff is only red and green, so that it opens quickly
_HUNK = re.compile(r"@@ -(\d{1,18})(?:,\d+)? \+(\d{1,18})")
_TOKEN = re.compile(r"\w+|\s+|.")

# Pygments token types and their colours in the palette. The first matching prefix wins.
_COLOURS = (
    ("Token.Comment.Preproc", "keyword"),
    ("Token.Comment", "comment"),
    ("Token.Keyword.Constant", "number"),
    ("Token.Keyword", "keyword"),
    ("Token.Operator.Word", "keyword"),
    ("Token.Literal.String", "string"),
    ("Token.Literal.Number", "number"),
    ("Token.Name.Builtin", "function"),
    ("Token.Name.Class", "function"),
    ("Token.Name.Decorator", "function"),
    ("Token.Name.Function", "function"),
    ("Token.Name.Tag", "function"),
    ("Token.Generic.Inserted", "success"),
    ("Token.Generic.Deleted", "error"),
    ("Token.Generic.Heading", "accent"),
    ("Token.Generic.Subheading", "accent"),
    ("Token.Generic.Prompt", "muted"),
)


def without_syntax(palette: Palette) -> Palette:
    """For drawing code plainly, with no lexer."""
    return replace(palette, string="")


def highlight(text: str, language: str, palette: Palette) -> list[Line]:
    """Colour each line of text that has been through `clean`. `language` is a name, or a suffix with its dot."""
    sources = text.split("\n")
    wanted = language and palette.string and max(map(len, sources)) <= _LONGEST_COLOURED_LINE
    lexer = _lexer(language.lower()) if wanted else None
    if lexer is None:
        return [[Segment(source)] for source in sources]
    tokens = lexer.get_tokens_unprocessed(text + "\n")
    segments = (Segment(value, _token_style(token, palette)) for _, token, value in tokens)
    lines = [list(Segment.simplify(line)) for line in Segment.split_lines(segments)]
    # Some lexers drop or rewrite text, and what is shown must be what was written.
    lines += [[]] * (len(sources) - len(lines))
    return [line if plain(line) == source else [Segment(source)] for line, source in zip(lines, sources, strict=False)]


def _token_style(token: object, palette: Palette) -> Style | None:
    colour = _token_colour(token)
    return make_style(getattr(palette, colour)) if colour else None


@cache
def _token_colour(token: object) -> str | None:
    return next((colour for prefix, colour in _COLOURS if str(token).startswith(prefix)), None)


@lru_cache(maxsize=64)
def _lexer(language: str) -> Lexer | None:
    from pygments.lexers import get_lexer_by_name

    # Asked for a name that it lacks, pygments would scan every installed package for plug-ins.
    alias = _aliases().get(language) or _aliases().get(f".{language}")
    return get_lexer_by_name(alias) if alias else None


@cache
def _aliases() -> dict[str, str]:
    """The alias of a built-in lexer for each language name, file name and suffix."""
    from pygments.lexers import get_all_lexers

    known: dict[str, str] = {}
    for _, aliases, patterns, _ in get_all_lexers(plugins=False):
        for pattern in patterns if aliases else ():
            suffix = pattern.removeprefix("*").lower()
            if suffix not in known or suffix[1:] in aliases:  # of the lexers that claim ".sql", prefer "sql"
                known[suffix] = aliases[0]
        known |= {alias: alias for alias in aliases}
    return known


class _DiffRow(Struct):
    sign: str  # "+", "-", " ", or "" for what is not a line of the file
    number: int
    text: str
    line: Line
    heading: str = ""  # the heading of its file, in a diff of several files


def diff_lines(diff: Diff, width: int, palette: Palette) -> list[Strip]:
    """All of the diff, wrapped."""
    return strips(draw_diff(diff, width, palette), width, make_style(palette.text))


def diff_stats(diff: Diff) -> tuple[int, int]:
    """How many lines were added and removed."""
    return diff.hunks.count("\n+"), diff.hunks.count("\n-")


def draw_diff(diff: Diff, width: int, palette: Palette, limit: int | None = None) -> list[Line]:
    """The diff, folded after `limit` rows of the screen."""
    sources = diff.hunks.replace("\r\n", "\n").removesuffix("\n").split("\n") if diff.hunks else []
    rows = list(_parse(sources[: limit and limit + 2], palette))
    for heading, group in groupby(rows[:_COLOURED_ROWS], lambda row: row.heading):
        _highlight_rows(list(group), heading.rpartition(" ")[2] or diff.path, palette)
    for old, new in _replacements(rows[:_COLOURED_ROWS]):
        _mark_words(old, new, palette)
    digits = len(str(max((row.number for row in rows), default=0)))
    lines: list[Line] = []
    for index, row in enumerate(rows):
        lines += _draw(row, digits, width, palette)
        if limit and len(lines) > limit:
            return [*lines[:limit], folded_hint(len(sources) - 1 - index, palette)]
    return lines


def _highlight_rows(rows: list[_DiffRow], path: str, palette: Palette) -> None:
    for side in ("- ", "+ "):  # lex the old and the new version separately
        own = [row for row in rows if row.sign and row.sign in side]
        coloured = highlight("\n".join(row.text for row in own), PurePath(path).suffix or PurePath(path).name, palette)
        for row, line in zip(own, coloured, strict=False):
            row.line = line


def _parse(sources: list[str], palette: Palette) -> Iterator[_DiffRow]:
    old = new = 1
    heading = ""
    for index, source in enumerate(sources):
        sign, text = source[:1] or " ", clean(source[1:])
        if hunk := _HUNK.match(source):
            old, new = int(hunk[1]), int(hunk[2])
            if index and sources[index - 1] != heading:
                yield _DiffRow("", 0, "", [Segment("⋮", make_style(palette.muted))], heading)
        elif sign.isalpha():
            heading = source
            yield _DiffRow("", 0, "", [Segment(clean(source), make_style(palette.text, bold=True))], heading)
        elif sign in "+- ":
            yield _DiffRow(sign, old if sign == "-" else new, text, [Segment(text)], heading)
            old += sign != "+"
            new += sign != "-"
        else:
            yield _DiffRow("", 0, "", [Segment(clean(source), make_style(palette.muted))], heading)


def _replacements(rows: list[_DiffRow]) -> Iterator[tuple[_DiffRow, _DiffRow]]:
    """Each removed line with the added one that took its place."""
    for _, group in groupby(rows, lambda row: (row.heading, row.sign == " ")):
        run = list(group)
        yield from zip((r for r in run if r.sign == "-"), (r for r in run if r.sign == "+"), strict=False)


def _mark_words(old: _DiffRow, new: _DiffRow, palette: Palette) -> None:
    if max(len(old.text), len(new.text)) > _LONGEST_COMPARED_LINE:
        return
    before, after = _TOKEN.findall(old.text), _TOKEN.findall(new.text)
    matcher = SequenceMatcher(None, before, after, autojunk=False)
    if matcher.ratio() < 0.6:  # a new line, not an edited one
        return
    steps = matcher.get_opcodes()
    for row, spans, colour in (
        (old, [before[start:end] for _, start, end, _, _ in steps], palette.removed_word),
        (new, [after[start:end] for _, _, _, start, end in steps], palette.added_word),
    ):
        pieces = divide(row.line, (sum(map(len, span)) for span in spans))
        row.line = [
            segment if step[0] == "equal" else Segment(segment.text, make_style(palette.text, colour))
            for step, piece in zip(steps, pieces, strict=True)
            for segment in piece
        ]


def _draw(row: _DiffRow, digits: int, width: int, palette: Palette) -> list[Line]:
    tones = {"+": (palette.success, palette.added), "-": (palette.error, palette.removed)}
    colour, background = tones.get(row.sign, (palette.muted, None))
    gutter = f" {row.number if row.sign else '':>{digits}} {row.sign:1} "
    if len(gutter) + 2 > width:
        gutter = row.sign
    lines = prefix_lines(Segment(gutter, make_style(colour)), fold(row.line, width - len(gutter)))
    return [fill(line, width, make_style(on=background)) for line in lines]
