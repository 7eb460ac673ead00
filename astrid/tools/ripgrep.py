"""Runs ripgrep the same way for every search tool."""

import asyncio
import os
import shutil
import sysconfig
from collections.abc import Callable
from pathlib import Path

from astrid.core.errors import ToolError
from astrid.tools.desk import Desk

# A name with a line break in it could pass for another file's in the output.
_ALWAYS = ("--no-config", "--no-messages", "--color=never", "--hidden", "--glob=!.git", "--glob=!*\n*")
_LINES_BETWEEN_PAUSES = 200


async def ripgrep(desk: Desk, folder: Path, arguments: list[str], take: Callable[[bytes], bool]) -> int | None:
    """Hand each line of output to `take` until it returns False. Gives the exit code, or None if cut short."""
    # Inside a repository the flag would also apply the ignore files of folders above it.
    in_git = any(os.path.lexists(above / ".git") for above in (folder, *folder.parents))
    argv = [_program(desk), *_ALWAYS, *([] if in_git else ["--no-require-git"]), *arguments]
    seconds, rest = desk.limits.command_seconds, b""
    try:
        async with asyncio.timeout(seconds), desk.processes.start(argv, folder, desk.environment) as process:
            async for chunk in process.output():
                *lines, rest = (rest + chunk).split(b"\n")
                for count, line in enumerate(lines, 1):
                    if not take(line):
                        return None
                    if count % _LINES_BETWEEN_PAUSES == 0:
                        await asyncio.sleep(0)
    except TimeoutError:
        raise ToolError(f"The search took over {seconds:g} s. Give a narrower path.") from None
    return process.code


def _program(desk: Desk) -> str:
    # An `rg` inside the project must not be the one that runs, since searching is never asked about.
    folders = [folder for folder in os.get_exec_path(desk.environment) if os.path.isabs(folder)]
    outside = [folder for folder in folders if not Path(folder).is_relative_to(desk.root)]
    if program := shutil.which("rg", path=os.pathsep.join([*outside, sysconfig.get_path("scripts")])):
        return program
    raise ToolError("ripgrep (rg) was not found. Ask the user to install it; until then search with bash.")
