"""Reads and edits a Markdown file of notes. An edit leaves every other byte as it was."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cached_property

from msgspec import Struct

from astrid.protocol.text import Encoding, valid
from astrid.util.patterns import lazy_pattern

_OTHER_NOTES = "# Other notes"  # a heading that ends the section before it, and adds nothing to the notes below
_BULLET = lazy_pattern(r"\A(?:[-*+•]|\d{1,9}[.)])(?:\s+|\Z)")
_FENCE = lazy_pattern(r"`{3,}(?=[^`]*\Z)|~{3,}")
_HEADING = lazy_pattern(r"#{1,6}(?=\s|\Z)")
_RULE = lazy_pattern(r"[-=*_]{3,}\Z")
_HEADING_LENGTH = 200  # each note below repeats it


def _blocks(lines: list[str]) -> Iterator[tuple[list[str], range]]:
    """The headings above each note, and its line numbers."""
    texts, start = [line.strip() for line in lines], 0
    headings: dict[int, str] = {}  # by level
    while start < len(lines):
        text, end, level = texts[start], start + 1, 0
        if marks := _HEADING.match(text):
            level, text = marks.end(), "" if text == _OTHER_NOTES else text[marks.end() :].rstrip("#")
        elif text and not _RULE.match(text):
            end = _block_end(lines, texts, start)
            below = "".join(texts[end : end + 1])
            if end == start + 1 and not _BULLET.match(text) and _RULE.match(below) and below[0] in "=-":
                level = 1 if below[0] == "=" else 2
            else:
                yield list(filter(None, headings.values())), range(start, end)
        if level:
            headings = {above: title for above, title in headings.items() if above < level}
            headings[level] = text.strip(" \t:")[:_HEADING_LENGTH]
        start = end


def _block_end(lines: list[str], texts: list[str], start: int) -> int:
    """A note includes its wrapped lines, what is indented below it, and a list or code that follows its colon."""
    end, depth, fence, listing = start, _indent(lines[start]), "", False
    for number in range(start, len(lines)):
        if not (text := texts[number]):
            continue
        if text == _OTHER_NOTES:
            break
        if fence:
            fence = "" if text.startswith(fence) and not text.strip(fence[0]) else fence
        else:
            opening, last = _FENCE.match(_BULLET.sub("", text)), texts[end - 1]
            if number == start or _indent(lines[number]) > depth:
                belongs = True
            elif _BULLET.match(text):
                belongs = listing = listing or (last.endswith(":") and not _BULLET.match(texts[start]))
            else:
                wrapped = number == end and not (last.endswith("-->") or _HEADING.match(text) or _RULE.match(text))
                belongs = wrapped or bool(opening and last.endswith(":"))
            if not belongs:
                break
            fence = opening[0] if opening else ""
        end = number + 1
    return end


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


_LINE = lazy_pattern(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_SOURCE = lazy_pattern(r"<!-- from ([^<>#]{1,200}?)(?: #([0-9a-f]{6}))? -->", re.IGNORECASE)


class Note(Struct, frozen=True, dict=True):
    text: str  # on one line, after its headings
    source: str = ""
    by_model: bool = False  # and no person has changed it since
    lines: range = range(0)

    @cached_property
    def id(self) -> str:
        """Duplicates share it: they differ only in an opening capital, spacing or a closing full stop."""
        text = unicodedata.normalize("NFC", self.text).rstrip(". ")
        return _checksum(text[:1].lower() + text[1:], 10)

    def as_markdown(self) -> str:
        """A model's note carries a checksum of its text, so that a person's edit can be detected."""
        checksum = f" #{_checksum(self.text, 6)}" if self.by_model else ""
        return f"- {self.text} <!-- from {self.source}{checksum} -->" if self.source else f"- {self.text}"


class NoteFile:
    def __init__(self, data: bytes) -> None:
        self._encoding = Encoding.of(data)
        self._lines: list[str] = _LINE.findall(self._encoding.decode(data))
        self._newline = next((end for line in self._lines if (end := line[len(line.rstrip("\r\n")) :])), "\n")
        self.notes = _notes(self._lines)

    def edited(self, add: Iterable[Note] = (), drop: Iterable[Note] = ()) -> bytes:
        gone = {number for note in drop for number in note.lines}
        kept = [line for number, line in enumerate(self._lines) if number not in gone]
        if added := [note.as_markdown() + self._newline for note in add]:
            if kept and not kept[-1].endswith(("\r", "\n")):
                kept[-1] += self._newline
            if [note.text for note in _notes(kept + added)[-len(added) :]] != [note.text for note in _notes(added)]:
                kept += [self._newline, _OTHER_NOTES + self._newline]  # or they would fall under a person's heading
        return self._encoding.encode("".join(kept + added))


def one_line(text: str) -> str:
    """The text made safe to store: it cannot pass for two notes, or fake its source."""
    return " ".join(valid(text).replace("\0", " ").replace("<!--", "<! --").split())


def _notes(lines: list[str]) -> list[Note]:
    notes = []
    for headings, span in _blocks(lines):
        rows = list(filter(None, (line.strip() for line in lines[span.start : span.stop])))
        gap = " ⏎ " if any(map(_FENCE.match, rows)) else " "  # in code, a line's end has meaning
        whole = _BULLET.sub("", " ".join(valid(gap.join(rows)).split()))
        found = _SOURCE.search(whole)
        if text := " ".join(_SOURCE.sub("", whole, count=1).split()):
            by_model = bool(found and found[2] == _checksum(text, 6))
            notes.append(Note(": ".join([*map(one_line, headings), text]), found[1] if found else "", by_model, span))
    return notes


def _checksum(text: str, digits: int) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:digits]
