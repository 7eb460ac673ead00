"""The `write_file` and `edit_file` tools."""

from astrid.core.errors import ToolError
from astrid.core.tools import Action, Arguments
from astrid.guard.masks import unmasked
from astrid.tools import splice
from astrid.tools.change import change
from astrid.tools.desk import Desk


class WriteFile(Arguments, frozen=True):
    """Create a file, with its folders, or replace all of it. To change part of a file, use edit_file."""

    file_path: str
    content: str


class EditFile(Arguments, frozen=True):
    """Replace text in a file. Copy old_string exactly, without line numbers, and with just enough context to match
    once; or set replace_all. Several edits in one reply apply in order. Line ends and encoding are kept."""

    file_path: str
    old_string: str
    new_string: str
    replace_all: bool = False


def write_file(desk: Desk, call: WriteFile) -> Action:
    if call.file_path.endswith("/"):
        raise ToolError("file_path ends in a slash, so it names a folder. Name a file; its folders are made for it.")
    path = desk.resolve(call.file_path)

    def rewrite(text: str | None) -> tuple[str, str]:
        content = unmasked(call.content, text or "")
        if text is None:
            return content, f"Created {desk.label(path)}."
        return splice.overwrite(text, content), f"Replaced all of {desk.label(path)}."

    return change(desk, path, rewrite, sweeping=True)


def edit_file(desk: Desk, call: EditFile) -> Action:
    if not call.old_string:
        raise ToolError("old_string is empty. Give the text to replace, or use write_file for a new file.")
    if call.old_string == call.new_string:
        raise ToolError("old_string and new_string are the same, so there is nothing to change.")
    path = desk.resolve(call.file_path)

    def rewrite(text: str | None) -> tuple[str, str]:
        if text is None:
            raise FileNotFoundError
        old, new = unmasked(call.old_string, text), unmasked(call.new_string, text)
        text, count = splice.replace(text, old, new, call.replace_all)
        return text, f"Edited {desk.label(path)}" + (f" in {count} places." if count > 1 else ".")

    return change(desk, path, rewrite, sweeping=call.replace_all)
