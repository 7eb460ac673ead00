"""Moves away the protected files that a command was seen to create, and never those of anyone else."""

import asyncio
import os
import shutil
from pathlib import Path

from astrid.config.home import workspace_folder
from astrid.core.effects import Write
from astrid.core.errors import ToolError
from astrid.core.text import valid
from astrid.core.tools import Action, Output, Running
from astrid.guard.sandbox.part import Context, Execution


class SetAside:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._folder = workspace_folder(context.home, context.workspace) / "aside"

    async def check(self, execution: Execution) -> None:
        """The user is told directly, as the call may be cancelled or long over."""
        context, launch, running = self._context, execution.launch, execution.running
        if (before := launch.guarded) is None:
            return

        def newly_protected() -> list[Path]:
            context.view.refresh()
            guarded = context.view.guarded(launch.access)
            return [Path(path) for path, target in sorted(guarded.items()) if before.get(path) != target]

        if not (new := await context.off_loop(newly_protected)):
            return
        created = await running.checkpoint.take_created(new)
        if created is None:
            for name in map(self._label, new):
                running.warn(f"{name} is protected and appeared while a command ran. Check it if it is not yours.")
            return
        aside = await context.off_loop(lambda: {path: self._move(path) for path in created if os.path.lexists(path)})
        for path, place in aside.items():
            running.warn(f"{self._label(path)} is protected and a command created it, so it was moved to {place}")
            execution.note(f"{self._label(path)} is protected, so it was set aside in {place.parent}.")
        if aside:
            execution.follow_up = self._put_back(aside)

    def _move(self, path: Path) -> Path:
        place = self._folder / os.urandom(4).hex() / path.name
        place.parent.mkdir(parents=True)
        if not os.access(path.parent, os.W_OK):
            os.chmod(path.parent, os.stat(path.parent).st_mode | 0o700)
        return Path(shutil.move(path, place))

    def _put_back(self, aside: dict[Path, Path]) -> Action:
        names = ", ".join(map(self._label, aside))

        async def run(_: Running) -> Output:
            for path, place in aside.items():
                if os.path.lexists(path) or os.path.realpath(path) != str(path):
                    why = "exists again" if os.path.lexists(path) else "now leads elsewhere through a link"
                    raise ToolError(f"{self._label(path)} {why}, so the command's version stays in {place.parent}.")
                await asyncio.to_thread(shutil.move, place, path)
            return Output(f"[Put back: {names}.]")

        return Action(f"keep {names}, which the command created", tuple(map(Write, aside)), run)

    def _label(self, path: Path) -> str:
        return valid(str(path).removeprefix(f"{self._context.boundary.root}/"))
