"""Downloads a page, following redirects. Slow to import.

Each host passes the gate before its name is looked up, and each private address before it is connected to.
"""

import asyncio
import json
import re
import socket
import ssl
import sys
import time
from subprocess import DEVNULL, PIPE
from urllib.request import getproxies, proxy_bypass

import anyio
import httpx2
from msgspec.structs import replace

from astrid import __version__
from astrid.guard.action import Running
from astrid.plugins.web.types import Link, PageCache, WebPage, WebSettings
from astrid.protocol.effects import Reach, authority, canonical, known_addresses
from astrid.protocol.errors import ToolError
from astrid.protocol.text import readable, valid
from astrid.providers.httpx_client import proxy_url

_HEADERS = {"user-agent": f"astrid/{__version__}", "accept": "text/markdown, text/html;q=0.9, */*;q=0.5"}


def _require_text(content_type: str) -> None:
    if content_type and not re.search(r"^text/|[/+-](json|xml|javascript|yaml|toml|sh)$|octet-stream$", content_type):
        raise ToolError(f"That is {content_type[:80]}, and only text can be fetched.")


async def _as_text(body: bytes, content_type: str, charset: str | None, url: str, max_bytes: int) -> str:
    if "html" in content_type or (
        not content_type and body.lstrip()[:14].lower().startswith((b"<!doctype html", b"<html"))
    ):
        return await _html_to_markdown(body, charset, url, max_bytes)
    return await asyncio.to_thread(_decoded, body, charset)


def _decoded(body: bytes, charset: str | None) -> str:
    try:
        text = body.decode(charset, "replace").removeprefix("\ufeff") if charset else readable(body)
    except (LookupError, UnicodeError):
        text = readable(body)
    if "\0" in text:
        raise ToolError("That is a binary file, and only text can be fetched.")
    return valid(text).replace("\r\n", "\n")


async def _html_to_markdown(html: bytes, charset: str | None, url: str, max_bytes: int) -> str:
    """Convert in a subprocess, so that a timeout can stop it. -P keeps it from importing the workspace's files."""
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-Pm", "astrid.plugins.web.markdown", cwd="/", stdin=PIPE, stdout=PIPE, stderr=DEVNULL
    )
    try:
        markdown, _ = await process.communicate(json.dumps([url, charset, max_bytes]).encode() + b"\n" + html)
    finally:
        if process.returncode is None:
            process.kill()
            await process.communicate()
    if process.returncode:
        raise ToolError("The page could not be turned into Markdown. It may be too complex.")
    if len(markdown) > max_bytes:
        raise ToolError(f"As Markdown the page is larger than {max_bytes:,} bytes (the setting web.page_bytes).")
    return markdown.decode()


class NoConnectionError(ToolError):
    """Another address of the same host may still work."""


async def _request(link: Link, reach: Reach, max_bytes: int, connect_seconds: float) -> WebPage:
    """One request to one address. It follows no redirect, looks up no name and keeps no cookie."""
    url = f"{link.scheme}://{authority(reach.address, link.port)}{link.target}"
    headers, extensions = _HEADERS | {"host": link.authority}, {"sni_hostname": link.host}
    body = bytearray()
    try:
        async with (
            await asyncio.to_thread(_client, link, reach, connect_seconds) as client,
            client.stream("GET", url, headers=headers, extensions=extensions) as response,
        ):
            if response.has_redirect_location:
                return WebPage(response.status_code, redirect=response.headers["location"])
            content_type = response.headers.get("content-type", "").partition(";")[0].strip().lower()
            _require_text(content_type)
            async for chunk in response.aiter_bytes():  # decompressed, a bounded piece at a time
                body += chunk
                if len(body) > max_bytes:
                    raise ToolError(f"The page is larger than {max_bytes:,} bytes (the setting web.page_bytes).")
    except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
        raise NoConnectionError(f"Cannot connect to {link.authority}: {str(error) or 'no answer'}.") from error
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise ToolError(f"{link.authority} sent a broken answer: {str(error) or type(error).__name__}.") from error
    text = await _as_text(bytes(body), content_type, response.charset_encoding, str(link), max_bytes)
    return WebPage(response.status_code, text)


def _client(link: Link, reach: Reach, connect_seconds: float) -> httpx2.AsyncClient:
    """A proxy is also given the IP address, because it might resolve the name to a private one."""
    anyio.get_available_backends()  # imports the asyncio backend, or the first request would do so on the event loop
    proxies = {} if reach.private or proxy_bypass(link.authority) else getproxies()
    proxy = proxies.get(link.scheme) or proxies.get("all")
    try:
        transport = httpx2.AsyncHTTPTransport(
            verify=link.scheme == "https" or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            proxy=proxy and proxy_url(proxy),
        )
    except (OSError, ValueError, ImportError, httpx2.InvalidURL) as error:
        raise ToolError("Cannot set up a connection. Check HTTPS_PROXY, ALL_PROXY and SSL_CERT_FILE.") from error
    timeout = httpx2.Timeout(None, connect=connect_seconds)
    return httpx2.AsyncClient(transport=transport, trust_env=False, timeout=timeout)


async def look_up(host: str) -> list[str]:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError as error:
        raise ToolError(f"Cannot find {host}: {error.strerror}.") from error
    return [str(address[0]) for *_, address in found]


class PageDownload:
    def __init__(self, settings: WebSettings, cache: PageCache, running: Running, continues: bool) -> None:
        """`continues` asks for a later part of a page, which must come from the same copy as the earlier parts."""
        self._settings, self._cache, self._running, self._continues = settings, cache, running, continues
        self._allowed: set[Reach] = set()
        self._origin = ""  # the authority that last redirected
        self._timeout = asyncio.timeout(settings.seconds)

    async def follow(self, link: Link) -> tuple[Link, WebPage]:
        """The gate has already allowed `link.reach`. Redirects and private addresses are checked here."""
        self._allowed.add(link.reach)
        try:
            async with self._timeout:
                for _ in range(self._settings.redirects + 1):
                    await self._authorize(link, link.reach)
                    page = await self._cached(link) or await self._download(link)
                    if not page.redirect:
                        return link, page
                    self._origin, link = link.authority, Link.parse(page.redirect, link)
        except TimeoutError:
            raise ToolError(f"{link.authority} took longer than {self._settings.seconds:g} s.") from None
        raise ToolError(f"It redirects more than {self._settings.redirects} times (the setting web.redirects).")

    async def _authorize(self, link: Link, reach: Reach) -> None:
        """Ask the gate. The timeout is paused meanwhile, as the user may have to approve."""
        if reach not in self._allowed:
            now = asyncio.get_running_loop().time
            left = (self._timeout.when() or 0) - now()
            self._timeout.reschedule(None)
            title = f"{link} (redirected from {self._origin})" if self._origin else str(link)
            await self._running.authorize(title, reach)
            self._timeout.reschedule(now() + left)
            self._allowed.add(reach)

    async def _cached(self, link: Link) -> WebPage | None:
        if link not in self._cache:
            return None
        expires, reach, page = self._cache[link]
        # A page at a private address is probably under development, so it is fetched again.
        if time.monotonic() >= expires or (reach.private and not self._continues):
            return None
        if reach.private:
            await self._authorize(link, reach)
        return page

    async def _download(self, link: Link) -> WebPage:
        settings = self._settings
        addresses = dict.fromkeys(known_addresses(link.host) or map(canonical, await look_up(link.host)))
        failure = NoConnectionError(f"{link.host} has no address.")
        for address in addresses:
            reach = replace(link.reach, address=address)
            if reach.private:
                await self._authorize(link, reach)
            try:
                page = await _request(link, reach, settings.page_bytes, settings.seconds / min(len(addresses), 4))
            except NoConnectionError as error:
                failure = error
                continue
            self._cache.pop(link, None)
            if page.status < 400:
                self._cache[link] = (time.monotonic() + settings.cache_seconds, reach, page)
                if len(self._cache) > settings.cache_pages:
                    del self._cache[next(iter(self._cache))]
            return page
        raise failure
