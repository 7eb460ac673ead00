"""What the browser sign-ins share: PKCE, the loopback callback, and requests to the vendor."""

import asyncio
import base64
import contextlib
import hashlib
import os
import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from astrid.protocol.errors import ProviderSetupError, UsageError
from astrid.providers.failures import RequestFailure
from astrid.providers.presets import Endpoint
from astrid.providers.wire import Json

_REQUEST_SECONDS = 5  # a browser may open a connection in advance, and never use it


class SignIn(ABC):
    """One attempt. Its answer is the address that the browser is sent back to, received here or pasted by the user."""

    what_to_paste = "the address that the browser ends at, even if that page does not load"

    def __init__(self, endpoint: Endpoint, home: Path) -> None:
        self.endpoint, self.home = endpoint, home
        self.state, self.verifier = secrets.token_urlsafe(32), secrets.token_urlsafe(48)
        digest = hashlib.sha256(self.verifier.encode()).digest()
        challenge = base64.urlsafe_b64encode(digest).decode().rstrip("=")
        self.challenge = {"code_challenge": challenge, "code_challenge_method": "S256"}
        self.callback: asyncio.Future[str] = asyncio.Future()

    @abstractmethod
    async def authorization_url(self, port: int) -> str: ...

    @abstractmethod
    async def finish(self, answer: str) -> str:
        """Exchange the code, and store what comes back. Returns a sentence that says so."""

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[str]:
        """Opens the browser, and gives the address for the user to open if that did not work."""
        with contextlib.closing(await asyncio.start_server(self._receive, "127.0.0.1", 0)) as server:
            url = await self.authorization_url(server.sockets[0].getsockname()[1])
            threading.Thread(target=launch_browser, args=[url], daemon=True).start()
            yield url

    def offer(self, answer: str) -> None:
        """The first answer counts."""
        if not self.callback.done():
            self.callback.set_result(answer)

    def fields(self, address: str) -> dict[str, str]:
        """The query of a callback that belongs to this attempt and has a code."""
        fields = _query(address)
        if fields.get("state") != self.state:
            raise UsageError("That is not the address from this sign-in. Start again, and paste the whole of it.")
        if "error" in fields or not fields.get("code"):
            reason = RequestFailure(fields.get("error_description") or fields.get("error") or "no code").summary("")
            raise UsageError(f"{self.endpoint.name} did not sign you in: {reason}. Nothing was stored.")
        return fields

    async def _receive(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError):
            async with asyncio.timeout(_REQUEST_SECONDS):
                head = await reader.readuntil(b"\r\n\r\n")
            target = head.decode("latin-1").partition(" ")[2].partition(" ")[0]
            # Any web page can call this port, so a request with another state does not end the attempt.
            if _query(target).get("state") == self.state:
                self.offer(target)
                status, text = "200 OK", "You can close this tab, and go back to astrid."
            else:
                status, text = "400 Bad Request", "This is not the answer that astrid is waiting for."
            writer.write(f"HTTP/1.0 {status}\r\nContent-Type: text/plain\r\n\r\n{text}\n".encode())


def _query(address: str) -> dict[str, str]:
    try:
        return dict(parse_qsl(urlsplit(address.strip()).query))
    except ValueError:
        return {}


def launch_browser(url: str) -> None:
    """Blocks. A text browser would take over the terminal, so one is used only if the user chose it."""
    import webbrowser

    with contextlib.suppress(webbrowser.Error):
        if type(browser := webbrowser.get()) is not webbrowser.GenericBrowser or "BROWSER" in os.environ:
            browser.open(url)


class Refused(ProviderSetupError):
    """The vendor answered, and the same request would fail again."""


async def request(name: str, method: str, url: str, hidden: str = "", **options: Any) -> Json:
    """`hidden` is a secret in the request, which an error must not repeat."""
    from astrid.providers.httpx_client import fetch_json

    try:
        return await fetch_json(method, url, **options)
    except RequestFailure as failure:
        if failure.is_transient:
            raise ProviderSetupError(f"Cannot reach {name}'s sign-in: {failure.summary(hidden)}. Try again.") from None
        raise Refused(f"{name} refused the sign-in: {failure.summary(hidden)}. Run `astrid login {name}`.") from None
