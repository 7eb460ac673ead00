"""httpx2 as astrid sets it up, with proxies and a limit on size.

httpx2 is slow to import, so this module is imported late. It holds every use of that library's internals, which is why
the library has an upper bound.
"""

import asyncio
import importlib
import re
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any

import httpx2
import msgspec
import socksio
from httpx2._utils import get_environment_proxies

from astrid import __version__
from astrid.protocol.errors import ProviderSetupError
from astrid.providers.failures import OversizedResponse, RequestFailure, UnreachableServer
from astrid.providers.http import CONNECT_SECONDS, IDLE_SECONDS, RESPONSE_BYTES, Response
from astrid.providers.presets import Endpoint
from astrid.providers.wire import Json

CONNECTION_ERRORS = (httpx2.RequestError, socksio.SOCKSError)


class TooLargeError(httpx2.RequestError, httpx2.StreamError):
    """As a `StreamError` it fails one MCP call with its message, and leaves the connection open."""


def limit_body(response: httpx2.Response, most_bytes: int) -> None:
    """Cap the size of a response that a library reads. Every read goes through `aiter_bytes`, after decompression."""
    unlimited = response.aiter_bytes

    async def limited(chunk_size: int | None = None) -> AsyncGenerator[bytes]:
        total = 0
        async with aclosing(unlimited(chunk_size)) as chunks:
            async for chunk in chunks:
                if (total := total + len(chunk)) > most_bytes:
                    raise TooLargeError(f"the response is too large, at over {most_bytes:,} bytes")
                yield chunk

    response.aiter_bytes = limited  # type: ignore[method-assign]


def proxy_url(address: str) -> str:
    """A proxy's address as httpx2 takes it. Desktop settings write `socks://` for SOCKS 5."""
    return re.sub("(?i)^socks://", "socks5://", address) if "://" in address else f"http://{address}"


class HttpClient(httpx2.AsyncClient):
    """httpx2's own client refuses to start if any proxy variable says `socks://`."""

    def _get_proxy_map(self, proxy: Any, allow_env_proxies: bool) -> dict[str, httpx2.Proxy | None]:
        proxies = get_environment_proxies() if allow_env_proxies else {}
        return {pattern: httpx2.Proxy(proxy_url(url)) if url else None for pattern, url in proxies.items()}


def open_client(endpoint: Endpoint, stall_seconds: float) -> httpx2.AsyncClient:
    """Slow, since it may load certificates: call it off the event loop."""
    importlib.import_module("anyio._backends._asyncio")  # or the first request would import it on the loop
    plain = endpoint.base_url.startswith("http:")
    try:
        return HttpClient(
            verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if plain else True,
            trust_env=not (plain and endpoint.on_this_machine),  # no proxy can reach our loopback
            timeout=httpx2.Timeout(stall_seconds, connect=CONNECT_SECONDS),
            limits=httpx2.Limits(keepalive_expiry=IDLE_SECONDS),
            event_hooks={"response": [_limit]},
        )
    except OSError as error:
        raise ProviderSetupError(f"Cannot load the certificates ({error}). Check SSL_CERT_FILE.") from error
    except (ValueError, ImportError, httpx2.InvalidURL) as error:  # its text could hold the proxy's password
        raise ProviderSetupError(
            f"Cannot set up a connection ({type(error).__name__}). Check HTTPS_PROXY and ALL_PROXY."
        ) from error


async def _limit(response: httpx2.Response) -> None:
    limit_body(response, RESPONSE_BYTES)


def connection_failure(error: BaseException) -> RequestFailure:
    if isinstance(error, TooLargeError):
        return OversizedResponse(str(error))
    if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError | socksio.SOCKSError):
        return UnreachableServer(str(error) or "no answer")
    if isinstance(error, httpx2.TimeoutException):
        return RequestFailure("the server went silent")
    return RequestFailure(f"the connection broke: {str(error) or type(error).__name__}")


async def fetch_json(method: str, url: str, seconds: float = 20, **options: Any) -> Json:
    """One request outside a conversation. An empty answer is an empty object. Raises `RequestFailure`."""
    try:
        async with await asyncio.to_thread(open_client, Endpoint("", "openai-chat", url), seconds) as client:
            client.headers["user-agent"] = f"astrid/{__version__}"
            response = await asyncio.wait_for(client.request(method, url, **options), seconds)
        if not response.is_success:
            raise RequestFailure.from_body(response.content, response.status_code, response.headers)
        return msgspec.json.decode(response.content or b"{}", type=dict)
    except (*CONNECTION_ERRORS, httpx2.InvalidURL, TimeoutError) as error:
        raise connection_failure(error) from error
    except ValueError as error:
        raise RequestFailure("the answer is not a JSON object") from error


class HttpxClient:
    def __init__(self, endpoint: Endpoint) -> None:
        self._client = open_client(endpoint, CONNECT_SECONDS)

    @asynccontextmanager
    async def send(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes, stall_seconds: float
    ) -> AsyncIterator[Response]:
        timeout = httpx2.Timeout(stall_seconds, connect=CONNECT_SECONDS)
        try:
            async with (
                self._client.stream(method, url, content=body, headers=headers, timeout=timeout) as response,
                aclosing(response.aiter_bytes()) as chunks,
            ):
                yield Response(response.status_code, response.headers, chunks)
        except CONNECTION_ERRORS as error:
            raise connection_failure(error) from error

    async def aclose(self) -> None:
        await self._client.aclose()
