"""Gets ready in the background what a session's first turn will need: the model, the sandbox and the plugins."""

import asyncio
import contextlib
from collections.abc import Awaitable

from astrid.protocol.effects import Confinement
from astrid.runtime.context import SessionContext
from astrid.runtime.main_agent import MainAgent
from astrid.runtime.plugin import Plugin

IDLE_SECONDS = 0.2


class WarmUp:
    def __init__(self, session: SessionContext) -> None:
        self.context_window: int | None = None  # None until it is known, as is the confinement
        self.confinement: Confinement | None = None
        self.called_a_tool = asyncio.Event()
        self._session = session
        self._task: asyncio.Task[None] | None = None

    def start(self, main: MainAgent) -> None:
        """At the start, and again for each new model."""
        self.cancel()
        if not self._session.options.offline:
            self._task = asyncio.create_task(self._run(main))

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    async def _run(self, main: MainAgent) -> None:
        session = self._session
        await _when_needed_or_idle(session.until(lambda: main.busy))
        facts = await main.model.prepare()
        self.context_window = facts.context_window
        session.warn(*filter(None, [facts.note]))
        session.changed()
        # In a large repository the first prompt takes a while to put together, and the sandbox would slow that down.
        await session.until(lambda: not main.busy or bool(main.conversation.history.messages))
        await _when_needed_or_idle(self.called_a_tool.wait())
        self.confinement = await session.workspace.sandbox.start()
        session.warn(*filter(None, [session.workspace.sandbox.advice]))
        session.changed()
        for plugin in session.plugins(Plugin):
            await plugin.warm_up()


async def _when_needed_or_idle(need: Awaitable[object]) -> None:
    """Getting ready any sooner would hold up the first paint, or a short run that never has the need."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(IDLE_SECONDS):
            await need
