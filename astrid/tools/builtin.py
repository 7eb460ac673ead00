"""The tools that every agent has."""

from functools import partial

from astrid.core.tools import Tool
from astrid.tools import edit, read, search, shell
from astrid.tools.desk import Desk


def builtin_tools(desk: Desk) -> list[Tool]:
    return [
        Tool.define("read_file", read.ReadFile, partial(read.read_file, desk)),
        Tool.define("write_file", edit.WriteFile, partial(edit.write_file, desk)),
        Tool.define("edit_file", edit.EditFile, partial(edit.edit_file, desk)),
        Tool.define("glob", search.Glob, partial(search.glob, desk)),
        Tool.define("grep", search.Grep, partial(search.grep, desk)),
        Tool.define("list_directory", search.ListDirectory, partial(search.list_directory, desk)),
        Tool.define("bash", shell.Bash, partial(shell.bash, desk)),
    ]
