"""Says after a command how the sandbox may have stopped it."""

import contextlib
import os
from collections.abc import AsyncIterator

from astrid.core.text import first_few
from astrid.guard.sandbox.part import Execution, Part
from astrid.guard.sandbox.withheld.hints import hint

_NAMES_SHOWN = 10


class Withheld(Part):
    @contextlib.asynccontextmanager
    async def around(self, execution: Execution) -> AsyncIterator[None]:
        yield
        if not execution.exit_code():
            return
        context, launch = self.context, execution.launch
        if text := hint(launch.request.command, execution.output(), launch, context.user_home, str(context.workspace)):
            execution.note(text)
        if launch.masked:
            names = first_few([os.path.relpath(path, context.workspace) for path in launch.masked], _NAMES_SHOWN)
            execution.note(
                f"The sandbox masked these secret files: {names}. "
                "If the command needs one, name the file in the command, and the user is asked."
            )
