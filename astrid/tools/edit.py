"""The `write_file` and `edit_file` tools.

The model is shown neither carriage returns nor bytes that are not UTF-8, so the functions that put its text into a
file take care to keep both.
"""

import bisect
import functools
import re
from pathlib import Path

from astrid.guard.action import Action
from astrid.guard.redaction import unmasked
from astrid.protocol.errors import ToolError
from astrid.protocol.text import valid
from astrid.tools.change import EditStep, change
from astrid.tools.context import ToolContext, shown_name
from astrid.tools.diff import SHOWN_COLUMNS, excerpt, line_changes, split_lines
from astrid.tools.tool import Arguments, Tool
from astrid.util.patterns import lazy_pattern

_UNDECODABLE = lazy_pattern("[\udc80-\udcff]")  # a byte that is not UTF-8
_NON_ASCII = lazy_pattern("[^\0-\x7f]")
TAB_WIDTHS = (8, 4, 3, 2)
_LINE_END_REACH = 1000  # characters in which to look for the end of an edited line
_SHOWN_LINES = 30


class WriteFile(Arguments, frozen=True):
    """Create a file, with its folders, or replace all of it."""

    file_path: str
    content: str


class Replacement(Arguments, frozen=True):
    old_string: str
    new_string: str
    replace_all: bool = False


class EditFile(Arguments, frozen=True):
    """Replace text in a file. Copy old_string exactly, without line numbers, and with just enough context to match
    once; or set replace_all. For several changes give edits: they apply in order, all or none."""

    file_path: str
    old_string: str | None = None
    new_string: str | None = None
    replace_all: bool = False
    edits: tuple[Replacement, ...] = ()

    def __post_init__(self) -> None:
        if self.edits and (self.old_string or self.new_string or self.replace_all):
            raise ValueError("with `edits`, put `old_string`, `new_string` and `replace_all` inside each edit")
        if not self.edits and None in (self.old_string, self.new_string):
            raise ValueError("give `old_string` and `new_string`, or `edits`")


def write_file(context: ToolContext, call: WriteFile) -> Action:
    if call.file_path.endswith("/"):
        raise ToolError("file_path ends in a slash, so it names a folder. Name a file; its folders are made for it.")
    return change(context, write_step(context, context.resolve(call.file_path, creates=True), call.content))


def write_step(context: ToolContext, path: Path, content: str) -> EditStep:
    def rewrite(text: str | None) -> tuple[str, str]:
        real = unmasked(content, text or "")
        if text is None:
            label = context.label(path)
            is_elsewhere = context.is_temporary(path) and label != shown_name(path)
            where = f" Outside the sandbox, the user finds it at {shown_name(path)}." if is_elsewhere else ""
            return real, f"Created {label}.{where}"
        return overwrite(text, real), f"Replaced all of {context.label(path)}."

    return EditStep(path, rewrite, needs_fresh_read=True, echo=False)


def edit_file(context: ToolContext, call: EditFile) -> Action:
    edits = call.edits or (Replacement(call.old_string or "", call.new_string or "", call.replace_all),)

    def failure(number: int, problem: object) -> ToolError:
        which = f"Nothing was written. Edit {number} of {len(edits)}: " if len(edits) > 1 else ""
        return ToolError(f"{which}{problem}")

    for number, edit in enumerate(edits, 1):
        if not edit.old_string:
            raise failure(number, "old_string is empty. Give the text to replace, or use write_file for a new file.")
        if edit.old_string == edit.new_string:
            raise failure(number, "old_string and new_string are the same, so there is nothing to change.")
    path = context.resolve(call.file_path)

    def rewrite(original: str | None) -> tuple[str, str]:
        if original is None:
            raise FileNotFoundError
        text, places = original, 0
        for number, edit in enumerate(edits, 1):
            try:
                old, new = unmasked(edit.old_string, original), unmasked(edit.new_string, original)
                text, count = replace_text(text, old, new, edit.replace_all)
            except ToolError as error:
                raise failure(number, error) from None
            places += count
        return text, f"Edited {context.label(path)}" + (f" in {places} places." if places > 1 else ".")

    return change(context, EditStep(path, rewrite, needs_fresh_read=any(edit.replace_all for edit in edits)))


def overwrite(text: str, content: str) -> str:
    """`content` as the new text of a file, with the line ends and undecodable bytes of its old `text`."""
    crlf = text.count("\r\n") * 2 > text.count("\n")
    return _in_file_format(text, content, crlf, bool(_UNDECODABLE.search(text)))


def replace_text(text: str, old: str, new: str, everywhere: bool) -> tuple[str, int]:
    """The text with `old` replaced, and how often it was."""
    shown = as_shown(text)
    if "\r\n" in old:
        old, new = as_shown(old), as_shown(new)
    if old not in shown:
        old, new = _with_tabs(shown, old, new)
    starts = [match.start() for match in re.finditer(re.escape(old), shown)]
    if not everywhere and shown.find(old, starts[0] + 1) >= 0:
        lines = ", ".join(str(shown.count("\n", 0, start) + 1) for start in starts[:10])
        raise ToolError(
            f"old_string matches in {max(2, len(starts))} places, starting at lines {lines}. "
            "Add neighbouring lines to make it unique, or set replace_all."
        )

    hidden = [match.start() - n for n, match in enumerate(re.finditer("\r\n", text))]  # where `shown` lacks a CR
    mostly_crlf, not_utf8 = len(hidden) * 2 > text.count("\n"), bool(_UNDECODABLE.search(text))
    in_file_format = functools.cache(_in_file_format)
    pieces, done = [], 0
    for at in starts:
        start, end = (offset + bisect.bisect_left(hidden, offset) for offset in (at, at + len(old)))
        line_end = text.find("\n", start, end + _LINE_END_REACH)
        crlf = text[line_end - 1] == "\r" if line_end > 0 else mostly_crlf
        pieces += [text[done:start], in_file_format(text[start:end], new, crlf, not_utf8)]
        done = end
    return "".join([*pieces, text[done:]]), len(starts)


def as_shown(text: str) -> str:
    """The text as `read_file` shows it to the model."""
    return valid(text).replace("\r\n", "\n")


def _in_file_format(text: str, content: str, crlf: bool, not_utf8: bool) -> str:
    """`content`, where lines that are also in `text` keep their bytes, and new lines get the file's line ends."""
    if not (crlf or not_utf8 or "\r\n" in text):
        return content
    old, new = split_lines(text), split_lines(content)
    pieces, done = [], 0
    for changed in line_changes(split_lines(as_shown(text)), new):
        added = "".join(new[changed.new_start : changed.new_end])
        if not_utf8:
            added = _with_undecodable_bytes("".join(old[changed.old_start : changed.old_end]), added)
        pieces += [*old[done : changed.old_start], re.sub("\r?\n", "\r\n", added) if crlf else added]
        done = changed.old_end
    return "".join(pieces + old[done:])


def _with_undecodable_bytes(old: str, new: str) -> str:
    """The file's encoding is unknown, so only non-ASCII characters that were there can be written."""
    had, wanted = _NON_ASCII.findall(old), _NON_ASCII.findall(new)
    if wanted and wanted != [valid(character) for character in had]:
        raise ToolError(
            "The file is not UTF-8, so the new non-ASCII text cannot be encoded. Nothing was written. "
            "Add only ASCII and keep each \ufffd as it is, or convert the file first (iconv)."
        )
    originals = iter(had)
    return _NON_ASCII.sub(lambda _: next(originals), new)


def _with_tabs(shown: str, old: str, new: str) -> tuple[str, str]:
    """Both texts indented with tabs, at the tab width that makes `old` match in just one place."""
    fits = [width for width in TAB_WIDTHS if tabbed(old, width) in shown]
    # One tab also matches the last of two, so the narrowest width that fits is the one that covers the indentation.
    ends = {match.end() for width in fits for match in re.finditer(re.escape(tabbed(old, width)), shown)}
    if len(ends) != 1:
        raise ToolError(f"old_string was not found. {nearest(shown, old)}")
    return tabbed(old, fits[-1]), tabbed(new, fits[-1])


def tabbed(text: str, width: int) -> str:
    return re.sub(f"(?m)^(?: {{{width}}})+", lambda indent: "\t" * (len(indent[0]) // width), text)


def nearest(shown: str, old: str) -> str:
    """For an error message: the lines of the file that are most like `old`."""
    from rapidfuzz import fuzz, process

    lines, wanted = shown.split("\n"), [line.strip()[:SHOWN_COLUMNS] for line in old.split("\n")]
    anchor = max(wanted, key=len)
    best = process.extractOne(anchor, [line.strip()[:SHOWN_COLUMNS] for line in lines], scorer=fuzz.ratio)
    if not best or best[1] < 40:
        return "Nothing in the file is like it; read the file again."
    start = max(0, best[2] - min(wanted.index(anchor), _SHOWN_LINES // 2) - 1)
    near = lines[start : start + min(len(wanted) + 2, _SHOWN_LINES)]
    rows = (excerpt(number, line) for number, line in enumerate(near, start + 1))
    return "\n".join(["Copy it exactly, without line numbers. The nearest lines are:", *rows])


def prefers_patches(model: str) -> bool:
    """GPT models are trained to edit with `apply_patch`. Only one editor is listed, but either can be called."""
    return bool(re.search(r"\b(gpt|codex)", model.partition("/")[2].lower()))


TOOLS: tuple[Tool[ToolContext], ...] = (
    Tool(
        "write_file",
        WriteFile,
        write_file,
        label="Write",
        kind="edit",
        purpose="Create or replace a file",
        aliases="write create create_file write_to_file",
        listed=True,
    ),
    Tool(
        "edit_file",
        EditFile,
        edit_file,
        label="Edit",
        kind="edit",
        purpose="Change part of a file",
        aliases="edit multi_edit str_replace str_replace_editor str_replace_based_edit_tool replace search_replace "
        "replace_in_file",
        listed=lambda context: not prefers_patches(context.model),
    ),
)
