"""A merge that is made outside any session gets a session of its own, so that `astrid rewind` can take it back."""

import asyncio
from pathlib import Path

from astrid import plugins
from astrid.plugins.checkpoints.batch import TreeChange
from astrid.plugins.checkpoints.session import checkpoints_of
from astrid.protocol.messages import UserMessage
from astrid.protocol.wording import MERGE_JOB
from astrid.runtime.options import Options
from astrid.runtime.session import Session


def write_in_own_session(workspace: Path, command: str, changes: list[TreeChange], top: Path) -> None:
    """Blocks. `command` is what the user ran, and becomes the session's one turn."""

    async def write() -> None:
        options = Options(workspace, attended=False, offline=True, schedule=MERGE_JOB)
        session = await Session.open(options, plugins.load())
        try:
            await session.record(UserMessage(command))
            async with checkpoints_of(session).step(MERGE_JOB, command, [top / it.path for it in changes]) as step:
                await asyncio.to_thread(step.write_changes, changes, top)
        finally:
            await session.close()

    asyncio.run(write())
