"""Tells when a session has nothing left to do, so that one with no client can be closed."""

import asyncio
import contextlib
from collections.abc import Callable

from astrid.host.live_state import LiveState
from astrid.protocol.errors import AstridError
from astrid.runtime.plugin import Plugin
from astrid.runtime.session import Session

IDLE_SECONDS = 1  # a script's next message often follows at once
PENDING_SECONDS = 60  # between two looks at pending work, as another process can call it off


class IdleWatch:
    def __init__(self, session: Session, live: LiveState, is_closed: Callable[[], bool]) -> None:
        self.news = asyncio.Event()  # set it when the session has had an event, or has closed
        self._session, self._live, self._is_closed = session, live, is_closed

    @property
    def is_busy(self) -> bool:
        status = self._session.status
        return bool(status.working or status.jobs or self._live.asked)

    async def will_wake(self) -> bool:
        """Whether something will start a turn later."""
        if self._is_closed():
            return False
        try:
            return any([await plugin.has_pending_work() for plugin in self._session.plugins(Plugin)])
        except AstridError:  # what cannot be read will not fire either, and must not keep the process for ever
            return False

    async def until_idle(self) -> None:
        """Return once it has closed, or has had nothing to do for a moment."""
        while not self._is_closed():
            await self._session.until(lambda: self._is_closed() or not self.is_busy)
            self.news.clear()
            await asyncio.sleep(IDLE_SECONDS)
            if await self.will_wake():
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self.news.wait(), PENDING_SECONDS)
            elif not (self.is_busy or self.news.is_set()):
                return
