"""One Markdown file of notes. A change leaves every other byte as it was."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from astrid.core.text import Encoding, valid

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_BULLET = re.compile(r"\A(?:[-*+•]|\d{1,9}[.)])(?:\s+|\Z)")
_HEADING = re.compile(r"#{1,6}(?:\s|\Z)|[-=*_]{3,}\Z")
_SOURCE = re.compile(r"<!-- from ([^<>#]{1,200}?)(?: #([0-9a-f]{6}))? -->", re.IGNORECASE)


@dataclass(frozen=True)
class Note:
    text: str  # on one line
    source: str = ""
    by_model: bool = False  # and no person has changed it since
    lines: range = range(0)

    @cached_property
    def id(self) -> str:
        """Duplicates share it: they differ only in case, spacing or a closing full stop."""
        return _checksum(unicodedata.normalize("NFC", self.text).casefold().rstrip(". "), 10)

    def written(self) -> str:
        """A model's note is sealed with a checksum, which any edit by a person breaks."""
        seal = f" #{_checksum(self.text, 6)}" * self.by_model
        return f"- {self.text}" + f" <!-- from {self.source}{seal} -->" * bool(self.source)


class Page:
    def __init__(self, data: bytes) -> None:
        self._encoding = Encoding.of(data)
        self._lines: list[str] = _LINE.findall(self._encoding.decode(data))
        self._newline = next((end for line in self._lines if (end := line[len(line.rstrip("\r\n")) :])), "\n")
        self.notes = [note for span in _spans(self._lines) if (note := _note(self._lines, span)).text]

    def changed(self, add: Iterable[Note] = (), drop: Iterable[Note] = ()) -> bytes:
        gone = {number for note in drop for number in note.lines}
        kept = "".join(line for number, line in enumerate(self._lines) if number not in gone)
        added = "".join(note.written() + self._newline for note in add)
        gap = self._newline if added and kept and not kept.endswith(("\r", "\n")) else ""
        return self._encoding.encode(kept + gap + added)


def one_line(text: str) -> str:
    """A note's text, which can forge neither a second note nor a source."""
    return " ".join(valid(text).replace("\0", " ").replace("<!--", "<! --").split())


def _spans(lines: list[str]) -> Iterator[range]:
    """A note is a line, with the lines indented below it."""
    start, end, depth = 0, 0, 0
    for number, line in enumerate(lines):
        if not (text := line.strip()):
            continue
        indent = len(line) - len(line.lstrip())
        if end > start and indent > depth:
            end = number + 1
            continue
        yield range(start, end)
        start, end, depth = number, number + (not _HEADING.match(text)), indent
    yield range(start, end)


def _note(lines: list[str], span: range) -> Note:
    whole = _BULLET.sub("", " ".join(valid("".join(lines[span.start : span.stop])).split()))
    found = _SOURCE.search(whole)
    text = " ".join(_SOURCE.sub("", whole, count=1).split())
    return Note(text, found[1] if found else "", bool(found and found[2] == _checksum(text, 6)), span)


def _checksum(text: str, digits: int) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:digits]
