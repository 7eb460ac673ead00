"""The screen's connection to the host. It does not import Textual, so that a turn can start while that loads."""

import asyncio
import contextvars
from typing import NamedTuple, Self

from astrid.frontends.common import follow
from astrid.host.client import ScreenSettings, screen_settings
from astrid.protocol.errors import AstridError
from astrid.protocol.requests import Client, OpenSession, SendMessage, SessionOptions
from astrid.protocol.updates import Detached, SessionClosed, Snapshot, Update, UpdateListener


class Opened(NamedTuple):
    trusted_now: bool
    refused_message: str | None


class HostLink:
    """Buffers the host's updates until the controller listens."""

    settings: ScreenSettings

    def __init__(self, client: Client, options: SessionOptions) -> None:
        self.client, self.options = client, options
        self._has_session = False
        self.detaching = False
        self.next_session = ""  # the id of the session to show once this screen has closed
        self.farewell = ""  # printed on exit: how to resume the last session that had messages
        self._opening: asyncio.Task[Opened] | None = None
        self._buffered: list[Update] = []
        self._listener: UpdateListener = self._buffered.append

    async def load_settings(self) -> Self:
        self.settings = await asyncio.to_thread(screen_settings, self.options)
        return self

    def open(self, message: str | None = None) -> asyncio.Task[Opened]:
        """Attach, open a session if the host has none, and send the message. Only the first call does so."""
        self._opening = self._opening or asyncio.create_task(self._open(message))
        return self._opening

    async def close(self) -> None:
        if self._opening:
            self._opening.cancel()
            await asyncio.gather(self._opening, return_exceptions=True)
        await self.client.close()

    async def _open(self, message: str | None) -> Opened:
        await follow(self.client, self._on_update)
        trusted = not self._has_session and await self.client.request(OpenSession(self.options, "ask"))
        try:
            if message:
                await self.client.request(SendMessage(message))
        except AstridError:
            return Opened(trusted, message)
        return Opened(trusted, None)

    def listen(self, listener: UpdateListener) -> None:
        """It runs in the caller's context, where Textual finds its app, whichever task an update comes from."""
        context = contextvars.copy_context()
        self._listener = lambda update: context.copy().run(listener, update)
        for update in self._buffered:
            listener(update)
        self._buffered.clear()

    def _on_update(self, update: Update) -> None:
        if isinstance(update, SessionClosed | Detached):
            self.farewell = update.farewell
        elif isinstance(update, Snapshot):
            self._has_session = bool(update.session)
        self._listener(update)
