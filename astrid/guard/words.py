"""A shell word after quoting, with whatever cannot be known beforehand marked as such."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import TYPE_CHECKING

from msgspec import Struct

from astrid.guard.patterns import UNKNOWN

if TYPE_CHECKING:
    from tree_sitter import Node

MAX_MATCHES = 1000  # of one glob; more count as unknown
MAX_CHOICES = 32  # between one pair of braces
Folders = frozenset[str]  # where a command may be running; UNKNOWN among them if that cannot be told


class Word(Struct, frozen=True):
    text: str  # without quotes; an expansion stays as it was written
    shape: str  # the same with UNKNOWN for each expansion and wildcard
    glob: str = ""  # set if wildcards are all that is unknown

    @classmethod
    def of(cls, text: str) -> Word:
        return cls(text, text)

    @property
    def known(self) -> bool:
        return UNKNOWN not in self.shape


ANYTHING = Word("...", UNKNOWN)
_Piece = tuple[str, str]  # text, and whether it is "quoted", "bare" or "unknown"


def source(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def read_words(nodes: Iterable[Node]) -> list[Word]:
    """The grammar sometimes splits one word in two, so nodes that touch are joined again."""
    groups: list[list[_Piece]] = []
    end = -1
    for node in nodes:
        if node.start_byte != end:
            groups.append([])
        groups[-1] += _pieces(node)
        end = node.end_byte
    return [_join(choice) for group in groups for choice in _choices(group)]


def expand(word: Word, folders: Folders) -> list[Word]:
    """What a glob stands for on the disk as it is now."""
    if not word.glob:
        return [word]
    if UNKNOWN in folders or sum(glob.has_magic(name) for name in word.glob.split("/")) > 2:
        return [Word(word.text, word.shape)]
    matches = (match for folder in folders for match in glob.iglob(word.glob, root_dir=folder))
    found = sorted(islice(matches, MAX_MATCHES + 1))
    if len(found) > MAX_MATCHES:
        return [Word(word.text, word.shape)]
    return [Word.of(match) for match in found or [word.text]]


def resolve(word: Word, folder: str, *, follow: bool = True) -> str:
    """The real path that the word names, or UNKNOWN. Without `follow`, a link at its end is the thing meant."""
    path = os.path.join(folder, word.shape)
    if UNKNOWN in path:
        return UNKNOWN
    if len(path) > 4096:  # too long to name a file, so it is text
        return folder
    parent, name = os.path.split(path)
    return os.path.realpath(path) if follow or name in ("", ".", "..") else os.path.join(os.path.realpath(parent), name)


def has_flag(words: Sequence[Word], flags: str) -> bool:
    """Whether any of `flags` is given: `-f` also within `-rf`, and `--force` also cut short or with a value."""
    given = [word.text.partition("=")[0] for word in words if word.text.startswith("-") and word.text != "--"]
    return any(
        flag.startswith(text) if text.startswith("--") else flag == text or (len(flag) == 2 and flag[1] in text)
        for text in given
        for flag in flags.split()
    )


def operands(words: Sequence[Word]) -> list[Word]:
    end = next((index for index, word in enumerate(words) if word.text == "--"), len(words))
    return [word for word in words[:end] if not word.text.startswith("-")] + list(words[end + 1 :])


def _pieces(node: Node) -> Iterator[_Piece]:
    kind, text = node.type, source(node)
    if kind in ("concatenation", "command_name", "variable_assignment"):
        for child in node.children:
            yield from _pieces(child)
    elif kind == "string":
        yield from _string_pieces(node)
    elif kind == "raw_string" or (kind == "ansi_c_string" and "\\" not in text):
        yield text.removeprefix("$")[1:-1], "quoted"
    elif kind == "process_substitution":
        yield "/dev/stdin", "quoted"  # a pipe, like it
    elif text in ("$HOME", "${HOME}"):
        yield os.path.expanduser("~"), "quoted"
    elif node.child_count or kind in ("ansi_c_string", "$"):
        yield text, "unknown"
    else:
        yield from _unescape(text, quoted=False)


def _string_pieces(node: Node) -> Iterator[_Piece]:
    text, position = node.text or b"", 1
    for child in node.named_children:
        if child.type != "string_content":
            # The grammar counts blanks before an expansion as a part of it.
            start = child.end_byte - node.start_byte - len((child.text or b"").lstrip())
            yield from _unescape(text[position:start].decode(errors="replace"), quoted=True)
            yield from _pieces(child)
            position = child.end_byte - node.start_byte
    yield from _unescape(text[position:-1].decode(errors="replace"), quoted=True)


def _unescape(text: str, *, quoted: bool) -> Iterator[_Piece]:
    kind, position = "quoted" if quoted else "bare", 0
    while (slash := text.find("\\", position)) >= 0:
        char = text[slash + 1 : slash + 2]
        yield text[position:slash], kind
        yield "\\" + char if quoted and char not in '$`"\\\n' else char.strip("\n"), "quoted"
        position = slash + 2
    yield text[position:], kind


def _choices(pieces: list[_Piece]) -> list[list[_Piece]]:
    """Expand `a{b,c}`, where the choices are plain text. `_join` marks any other use of braces as unknown."""
    merged = [("".join(text for text, _ in run), kind) for kind, run in groupby(pieces, key=lambda piece: piece[1])]
    for index, (text, kind) in enumerate(merged):
        before, _, rest = text.partition("{")
        inside, closed, after = rest.partition("}")
        if kind == "bare" and closed and "{" not in rest and 0 < inside.count(",") < MAX_CHOICES:
            choices = [[*merged[:index], (before + it + after, kind), *merged[index + 1 :]] for it in inside.split(",")]
            return [choice for choice in choices if choice != [("", "bare")]]
        if kind == "bare" and "{" in text:
            break
    return [merged]


def _join(pieces: list[_Piece]) -> Word:
    first, kind = pieces[0]
    if kind == "bare" and first.startswith("~") and ("/" in first or len(pieces) == 1):
        user, slash, rest = first.partition("/")
        home = os.path.expanduser(user)
        pieces = [(home, "unknown" if home == user else "quoted"), (slash + rest, "bare"), *pieces[1:]]
    text = "".join(piece for piece, _ in pieces)
    bare = "".join(piece for piece, kind in pieces if kind == "bare")
    shape = "".join(UNKNOWN if kind == "unknown" else piece for piece, kind in pieces)
    if "{" in bare and ("," in bare or ".." in bare):
        return Word(text, shape.partition("{")[0] + UNKNOWN)
    if not ("*" in bare or "?" in bare or ("[" in bare and "]" in bare)):
        return Word(text, shape)
    pattern = "".join(piece if kind == "bare" else glob.escape(piece) for piece, kind in pieces).replace("[^", "[!")
    head, bracket, _ = shape.replace("*", UNKNOWN).replace("?", UNKNOWN).partition("[")
    expandable = UNKNOWN not in shape and "[:" not in pattern
    return Word(text, head + (UNKNOWN if bracket else ""), pattern if expandable else "")
