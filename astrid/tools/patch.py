"""The `apply_patch` tool: parses and applies OpenAI's "*** Begin Patch" format, which GPT models are trained on."""

import os
import re
from functools import partial

from msgspec import Struct, field
from msgspec.structs import replace

from astrid.guard.action import Action
from astrid.guard.redaction import unmasked
from astrid.protocol.errors import ToolError
from astrid.tools.change import EditStep, change
from astrid.tools.context import ToolContext
from astrid.tools.edit import TAB_WIDTHS, as_shown, nearest, overwrite, prefers_patches, tabbed, write_step
from astrid.tools.tool import Arguments, Tool
from astrid.util.patterns import lazy_pattern

_BEGIN, _END, _END_OF_FILE, _MOVE = "*** Begin Patch", "*** End Patch", "*** End of File", "*** Move to:"
_HEADER = lazy_pattern(r"\*\*\* (Add|Delete|Update) File:(.*)")
_OUT_OF_ORDER = "the line after @@ lies before the previous hunk. Give hunks in file order, with context."
_LINE_NUMBERS = lazy_pattern(r"^-\d+(,\d+)? \+\d+(,\d+)? @@")  # models add these out of habit from unified diffs


class PatchHunk(Struct):
    anchors: list[str] = field(default_factory=list)  # the @@ lines that enclose the place, outermost first
    rows: list[tuple[str, str]] = field(default_factory=list)  # a sign (space, - or +) and a line
    at_end: bool = False

    @property
    def old(self) -> list[str]:
        return [line for sign, line in self.rows if sign != "+"]


class PatchSection(Struct):
    verb: str  # Add, Delete or Update
    path: str
    move_to: str | None = None
    hunks: list[PatchHunk] = field(default_factory=list)


class ApplyPatch(Arguments, frozen=True):
    """Change files, all or none. input is the lines `*** Begin Patch`, sections, `*** End Patch`. A section is
    `*** Add File: path` with +lines, `*** Delete File: path`, or `*** Update File: path`, optionally
    `*** Move to: path`, then hunks in file order: `@@` or `@@ enclosing line`, then lines that start with
    a space (3 of context), - or +."""

    input: str


def apply_patch(context: ToolContext, call: ApplyPatch) -> Action:
    sections = parse_patch(call.input)
    # To delete a file and add it again is to replace it, which keeps its line ends and encoding.
    kept = (
        section
        for section, following in zip(sections, [*sections[1:], None], strict=True)
        if not (section.verb == "Delete" and following and (following.verb, following.path) == ("Add", section.path))
    )
    return change(context, *(_step(context, section) for section in kept))


def _step(context: ToolContext, section: PatchSection) -> EditStep:
    path = context.resolve(section.path, creates=section.verb == "Add")
    label = context.label(path)
    if section.verb == "Add":
        return write_step(context, path, "".join(f"{line}\n" for hunk in section.hunks for _, line in hunk.rows))
    if (section.verb == "Delete" or section.move_to) and os.path.islink(context.as_named(section.path)):
        raise ToolError(f"{section.path} is a symbolic link. Nothing was written; delete or move a link with bash.")
    target = context.resolve(section.move_to, creates=True) if section.move_to else path

    def rewrite(text: str | None) -> tuple[str | None, str]:
        if text is None:
            raise FileNotFoundError
        if section.verb == "Delete":
            return None, f"Deleted {label}."
        summary = f"Edited {label}." if target == path else f"Moved {label} to {context.label(target)}."
        return _patched(text, section.hunks, label), summary

    return EditStep(path, rewrite, needs_fresh_read=section.verb == "Delete", move_to=target)


def parse_patch(patch: str) -> list[PatchSection]:
    text = patch.removeprefix("\ufeff").replace("\r\n", "\n")
    lines = text.strip().split("\n")
    if lines[0].rstrip() != _BEGIN or lines[-1].strip() != _END:
        raise ToolError(f"A patch starts with the line `{_BEGIN}` and ends with `{_END}`. Nothing was written.")
    sections: list[PatchSection] = []
    blanks = 0  # empty lines are lines of the file only where more of the hunk follows
    for number, line in enumerate(lines[1:-1], 2):
        if not line:
            blanks += 1
            continue
        try:
            if header := _HEADER.fullmatch(line):
                sections.append(PatchSection(header[1], _path(header[2])))
            elif sections:
                _parse_line(sections[-1], line, blanks)
            else:
                raise ValueError("expected `*** Add File: path`, `*** Update File: path` or `*** Delete File: path`")
        except ValueError as error:
            raise ToolError(f"Line {number} of the patch: {error}. Nothing was written.") from None
        blanks = 0
    if not sections:
        raise ToolError("The patch names no file, so there is nothing to change.")
    for section in sections:
        changes = any(sign != " " for hunk in section.hunks for sign, _ in hunk.rows)
        if section.verb == "Update" and not (changes or section.move_to):
            raise ToolError(f"The update of {section.path} has no + or - line. Nothing was written.")
    return sections


def _path(text: str) -> str:
    if not text.strip() or text.rstrip().endswith("/"):
        raise ValueError("a file's path must follow the colon")
    return text.strip()


def _parse_line(section: PatchSection, line: str, blanks: int) -> None:
    hunks, adding = section.hunks, section.verb == "Add"
    if section.verb == "Delete":
        raise ValueError("no lines follow `*** Delete File`")
    if line.rstrip() == _END_OF_FILE and hunks:
        hunks[-1].at_end = True
    elif adding and line[0] != "+":
        raise ValueError("each line of a new file starts with +")
    elif line.startswith(_MOVE) and not (hunks or section.move_to):
        section.move_to = _path(line.removeprefix(_MOVE))
    elif line.startswith("@@"):
        if not hunks or hunks[-1].rows:
            hunks.append(PatchHunk())
        if anchor := _LINE_NUMBERS.sub("", line[2:].strip()).strip():
            hunks[-1].anchors.append(anchor)
    elif line[0] in " -+":
        if not hunks:
            hunks.append(PatchHunk())
        if hunks[-1].at_end:
            raise ValueError(f"`{_END_OF_FILE}` must be the last line of its hunk")
        rows = hunks[-1].rows
        rows += [("+" if adding else " ", "")] * (blanks if rows else 0)
        rows.append((line[0], line[1:]))
    else:
        raise ValueError("each line of a hunk starts with a space, - or +, and a hunk starts with @@")


def _anchor_lines(lines: list[str], done: int, anchors: list[str]) -> list[int]:
    """The lines that the last anchor may mean. One before line `done` counts only if its block reaches past that."""
    found: list[int] = []
    for anchor in anchors:
        usable = [at for at in _lines_matching(lines, anchor) if at >= done or _block_end(lines, at) > done]
        if not usable:
            raise ToolError(_OUT_OF_ORDER)
        found = sorted({at for outer in found for at in _within_block(lines, outer, usable)}) if found else usable
        if not found:
            raise ToolError(f"`{anchor}` was not found inside the @@ line above it. Give hunks in file order.")
    return found


def _block_end(lines: list[str], head: int) -> int:
    """The first later line that is indented no deeper than `head` and does not start with a continuing bracket."""
    depth = _indent(lines[head])
    for at in range(head + 1, len(lines)):
        text = lines[at].strip()
        if text and _indent(lines[at]) <= depth and text[0] not in ")]{":
            return at
    return len(lines)


def _within_block(lines: list[str], outer: int, candidates: list[int]) -> list[int]:
    """The candidates in the block of `outer`. If nothing is indented under it, as under a heading, the next one."""
    end, later = _block_end(lines, outer), [at for at in candidates if at > outer]
    return [at for at in later if at < end] if any(map(str.strip, lines[outer + 1 : end])) else later[:1]


def _lines_matching(lines: list[str], anchor: str) -> list[int]:
    pattern = re.compile(re.escape(anchor) + r"(?!(?<=\w)\w)")  # `def get` is not `def get_all`
    for fits in (pattern.fullmatch, pattern.match):
        if found := [at for at, line in enumerate(lines) if fits(line.strip())]:
            return found
    raise ToolError("the line after @@ was not found. " + nearest("\n".join(lines), anchor))


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _patched(text: str, hunks: list[PatchHunk], label: str) -> str:
    shown = as_shown(text)
    lines = shown.removesuffix("\n").split("\n") if shown else []
    hunks = [_unmasked(hunk, text) for hunk in hunks if hunk.rows]
    result: list[str] = []
    done = 0
    for index, hunk in enumerate(hunks):
        try:
            at, rows = _place(lines, done, hunk, hunks[index:])
        except ToolError as error:
            raise ToolError(f"Nothing was written. Hunk {index + 1} of {label}: {error}") from None
        result += lines[done:at]
        for sign, line in rows:
            if sign != "-":
                result.append(line if sign == "+" else lines[at])
            if sign != "+":
                at += 1
        done = at
    patched = "".join(f"{line}\n" for line in result + lines[done:])
    return overwrite(text, patched if shown.endswith("\n") or not shown else patched.removesuffix("\n"))


def _unmasked(hunk: PatchHunk, text: str) -> PatchHunk:
    real = partial(unmasked, original=text)
    rows = [(sign, part) for sign, line in hunk.rows for part in as_shown(real(line)).split("\n")]
    return replace(hunk, anchors=list(map(real, hunk.anchors)), rows=rows)


def _place(
    lines: list[str], done: int, hunk: PatchHunk, remaining: list[PatchHunk]
) -> tuple[int, list[tuple[str, str]]]:
    """Where the hunk begins, and its rows in the file's own indentation."""
    heads = _anchor_lines(lines, done, hunk.anchors)
    if not hunk.old:
        if not heads or hunk.at_end:
            return len(lines), hunk.rows
        if heads[0] < done:
            raise ToolError(_OUT_OF_ORDER)
        return _only_place([head + 1 for head in heads], hunk, remaining), hunk.rows
    start = max([done, *heads[:1]])  # the context may repeat the anchor
    with_tabs = ([(sign, tabbed(line, width)) for sign, line in hunk.rows] for width in TAB_WIDTHS)
    for rows in (hunk.rows, *with_tabs):
        places = _places(lines, start, replace(hunk, rows=rows))
        if heads:
            places = sorted({place for head in heads for place in _places_under_anchor(lines, done, head, places)})
        if places:
            return _only_place(places, hunk, remaining), rows
    where = "at the end of the file" if hunk.at_end else f"from line {start + 1} on"
    where += " in the block of the @@ line" if heads and heads[-1] < done else ""
    raise ToolError(f"its lines were not found {where}. " + nearest("\n".join(lines), "\n".join(hunk.old)))


def _places_under_anchor(lines: list[str], done: int, head: int, places: list[int]) -> list[int]:
    """The first place after an anchor, or all in its block if an earlier hunk has already led into that."""
    if head >= done:
        return [place for place in places if place >= head][:1]
    end = _block_end(lines, head)
    return [place for place in places if place < end]


def _only_place(places: list[int], hunk: PatchHunk, remaining: list[PatchHunk]) -> int:
    """Identical hunks take the matching places in order. Any other choice among several would be a guess."""
    if len(places) > sum(other.old == hunk.old and other.anchors in ([], hunk.anchors) for other in remaining):
        numbers = ", ".join(str(place + 1) for place in places[:10])
        raise ToolError(f"it fits at lines {numbers}. Add context, or name each enclosing line after an @@.")
    return places[0]


def _places(lines: list[str], start: int, hunk: PatchHunk) -> list[int]:
    """Where the hunk's old lines match: exactly, or failing that, ignoring trailing spaces."""
    size = len(hunk.old)
    last = len(lines) - size
    starts = range(max(start, last) if hunk.at_end else start, last + 1)
    for tidy in (str, str.rstrip):
        have, want = list(map(tidy, lines)), list(map(tidy, hunk.old))
        if places := [at for at in starts if have[at] == want[0] and have[at : at + size] == want]:
            return places
    return []


TOOLS: tuple[Tool[ToolContext], ...] = (
    Tool(
        "apply_patch",
        ApplyPatch,
        apply_patch,
        label="Patch",
        kind="edit",
        purpose="Change, add, move or delete files",
        aliases="patch",
        freeform=True,
        listed=lambda context: prefers_patches(context.model),
    ),
)
