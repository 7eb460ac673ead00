"""Gives a worktree its own copy of the ignored dependency folders, so that it can run the project's checks.

They are real copies. Through links, an install in the worktree would change the user's packages wherever there is no
sandbox, and Node, which resolves links, would load the user's code. Copying takes time, so it waits for the first need.

One that is itself a link stays a link. A command may have made it, so copying its target could reveal any folder.
"""

import asyncio
import contextlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from subprocess import DEVNULL, PIPE

from astrid.guard.sandbox.plan import last_line
from astrid.plugins.worktrees.repoint import repoint
from astrid.plugins.worktrees.store import Worktree, delete_in_background
from astrid.util.files import find_program
from astrid.util.tasks import run_to_completion

# Both keep links and times, and share the data with the original where the file system can.
_COPY_OPTIONS = ("-RPpc",) if sys.platform == "darwin" else ("-RP", "--preserve=mode,timestamps", "--reflink=auto")


class Dependencies:
    def __init__(self, tree: Worktree, origin: Path, may_read: Callable[[Path], bool]) -> None:
        """`origin` is the top of the checkout that the worktree was made from."""
        self._tree, self._origin, self._may_read = tree, origin, may_read
        self._missing = tree.dependencies
        self._lock = asyncio.Lock()

    def named_in(self, text: str) -> bool:
        return any(os.path.basename(name) in text for name in self._missing)

    async def provide(self) -> list[str]:
        """Copy those that are not there yet. Returns a sentence for each that could not be copied."""
        problems = []
        async with self._lock:
            while self._missing:
                try:
                    await self._copy(name := self._missing[0])
                except OSError as error:
                    problems.append(f"{name} could not be copied to the worktree, so install it there: {error}")
                del self._missing[0]
        return problems

    async def _copy(self, name: str) -> None:
        """It is prepared out of the commands' reach, and arrives whole or not at all."""
        source, target = self._origin / name, self._tree.top / name
        if not await asyncio.to_thread(self._is_wanted, source, target):
            return
        if source.is_symlink():
            real = Path(os.path.realpath(source))
            inside = real.is_relative_to(self._origin)
            target.symlink_to(self._tree.top / real.relative_to(self._origin) if inside else real)
            return
        staging = Path(tempfile.mkdtemp(prefix="copying-", dir=self._tree.folder))
        try:
            await _copy_files(source, copy := staging / source.name, self._origin)
            await run_to_completion(lambda: repoint(copy, name, self._origin, self._tree.top))
            if _has_no_link(target):
                copy.rename(target)
        finally:
            try:
                staging.rmdir()
            except OSError:
                await run_to_completion(lambda: delete_in_background([staging], self._tree.home / "trash"))

    def _is_wanted(self, source: Path, target: Path) -> bool:
        has_place = target.parent.is_dir() and _has_no_link(target.parent) and not os.path.lexists(target)
        return has_place and source.exists() and _has_no_link(source.parent) and self._may_read(source)


def _has_no_link(path: Path) -> bool:
    """A command may have left one that leads anywhere."""
    return os.path.realpath(path) == str(path)


async def _copy_files(source: Path, target: Path, workspace: Path) -> None:
    argv = [find_program("cp", workspace) or "/bin/cp", *_COPY_OPTIONS, str(source), str(target)]
    process = await asyncio.create_subprocess_exec(*argv, stdin=DEVNULL, stdout=DEVNULL, stderr=PIPE)
    try:
        _, errors = await process.communicate()
    except asyncio.CancelledError:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        raise
    if process.returncode:
        raise OSError(last_line(errors))
