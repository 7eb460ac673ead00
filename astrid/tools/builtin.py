"""The tools that every agent has."""

import re
from functools import partial

from astrid.core.tools import Tool
from astrid.tools import edit, patch, read, search, shell
from astrid.tools.desk import Desk


def spare_editor(model: str) -> str:
    """The editor that is not listed for this model, though it can still be called."""
    return "edit_file" if re.search(r"\b(gpt|codex)", model.partition("/")[2].lower()) else "apply_patch"


def builtin_tools(desk: Desk) -> list[Tool]:
    return [
        Tool.define("read_file", read.ReadFile, partial(read.read_file, desk)),
        Tool.define("write_file", edit.WriteFile, partial(edit.write_file, desk)),
        Tool.define("edit_file", edit.EditFile, partial(edit.edit_file, desk)),
        Tool.define("apply_patch", patch.ApplyPatch, partial(patch.apply_patch, desk)),
        Tool.define("glob", search.Glob, partial(search.glob, desk)),
        Tool.define("grep", search.Grep, partial(search.grep, desk)),
        Tool.define("list_directory", search.ListDirectory, partial(search.list_directory, desk)),
        Tool.define("bash", shell.Bash, partial(shell.bash, desk)),
    ]
