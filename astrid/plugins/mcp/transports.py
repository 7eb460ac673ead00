"""The stdio, streamable HTTP and SSE transports, and OAuth logins. Only this module uses the MCP SDK's private API."""

import asyncio
import contextlib
import math
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import partial
from pathlib import Path

import anyio
import httpx2
from mcp.client import oauth
from mcp.client._transport import TransportStreams
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter

from astrid.guard.action import Checkpoint, ChildProcess
from astrid.plugins.mcp.settings import McpServerSettings
from astrid.providers.httpx_client import HttpClient, limit_body
from astrid.tools.processes import Processes

MESSAGE_BYTES = 64 * 1024 * 1024
_STDERR_BYTES = 64_000
_SECRET = re.compile(r'"(?:access_token|refresh_token|id_token|client_secret)":\s*"([^"]+)"')
OpenUrl = Callable[[str], Awaitable[object]]  # in the user's browser
OnLost = Callable[[str, str], None]  # gets the reason, and the end of the server's stderr


@contextlib.asynccontextmanager
async def stdio(
    processes: Processes,
    argv: list[str],
    cwd: Path,
    environment: dict[str, str],
    checkpoint: Checkpoint,
    log: Callable[[str], None],
    on_lost: OnLost,
) -> AsyncIterator[tuple[ChildProcess, TransportStreams]]:
    """Unlike the SDK's stdio transport, this one's process ends with astrid, however astrid ends."""
    lines = asyncio.StreamReader(MESSAGE_BYTES)
    received, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, to_send = anyio.create_memory_object_stream[SessionMessage](math.inf)

    async def read_stderr() -> None:
        stderr = b""
        async for chunk in process.output():
            stderr = (stderr + chunk)[-_STDERR_BYTES:]
            log(chunk.decode(errors="replace"))
        on_lost(f"it exited with code {process.code}", stderr.decode(errors="replace"))

    async def write_stdin() -> None:
        async for sent in to_send:
            if not writer.is_closing():
                writer.write(sent.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")

    async def read_stdout() -> None:
        try:
            async for line in lines:
                text = line.decode("utf-8-sig", "replace")
                try:
                    message = jsonrpc_message_adapter.validate_json(text, by_name=False)
                except ValueError:  # such as a banner
                    log(text)
                else:
                    await received.send(SessionMessage(message))
        except ValueError:
            on_lost(f"it sent a message of over {MESSAGE_BYTES:,} bytes", "")
        await asyncio.wait([until_exit], timeout=1)  # an exit code is a more useful reason
        on_lost("it closed its output", "")

    loop = asyncio.get_running_loop()
    async with received, incoming, outgoing, to_send, contextlib.AsyncExitStack() as stack:
        (its_input, our_output), (our_input, its_output) = os.pipe(), os.pipe()
        source = stack.enter_context(os.fdopen(our_input, "rb", 0))
        sink = stack.enter_context(os.fdopen(our_output, "wb", 0))
        with os.fdopen(its_input, "rb"), os.fdopen(its_output, "wb"):
            process = await processes.spawn(argv, cwd, environment, its_input, (), its_output, checkpoint)
        stack.callback(processes.abandon, process)
        stack.push_async_callback(process.end)
        await checkpoint.claim(process.child, compare=False)
        reader, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), source)
        stack.callback(reader.close)
        writer, _ = await loop.connect_write_pipe(asyncio.Protocol, sink)
        stack.callback(lambda: None if writer.is_closing() else writer.abort())
        until_exit = asyncio.create_task(read_stderr())
        tasks = [until_exit, asyncio.create_task(write_stdin()), asyncio.create_task(read_stdout())]
        try:
            yield process.child, (incoming, outgoing)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


@contextlib.asynccontextmanager
async def http(
    settings: McpServerSettings, auth: oauth.UserAuth | None, on_status: Callable[[int], None]
) -> AsyncIterator[TransportStreams]:
    def on_response(response: httpx2.Response) -> None:
        if response.request.method == "POST":  # the SDK's errors do not include the status
            on_status(response.status_code)

    async with (
        _client(settings, auth, on_response) as client,
        streamable_http_client(settings.url, http_client=client, max_sse_event_size=MESSAGE_BYTES) as streams,
    ):
        yield streams


def sse(
    settings: McpServerSettings, auth: oauth.UserAuth | None, on_status: Callable[[int], None], on_lost: OnLost
) -> contextlib.AbstractAsyncContextManager[TransportStreams]:
    """The older transport: one GET whose stream has every answer, and a POST for each message."""

    def on_response(response: httpx2.Response) -> None:
        status = response.status_code
        if response.request.method == "GET" and (response.is_success or status == 401):
            on_status(status)  # any other is less telling than the status that led here
        elif response.request.method == "POST" and response.is_error and not (auth and status == 401):
            on_lost(f"it refused a message (HTTP {status})", "")  # the SDK sends no more, and tells nobody

    return sse_client(
        settings.url,
        httpx_client_factory=lambda *_, **__: _client(settings, auth, on_response),
        max_sse_event_size=MESSAGE_BYTES,
    )


def _client(
    settings: McpServerSettings, auth: oauth.UserAuth | None, on_response: Callable[[httpx2.Response], None]
) -> httpx2.AsyncClient:
    async def inspect(response: httpx2.Response) -> None:
        on_response(response)
        streams = response.is_success and response.headers.get("content-type", "").startswith("text/event-stream")
        if not streams:  # a stream has no end, so its events are limited one by one
            limit_body(response, MESSAGE_BYTES)

    timeout = httpx2.Timeout(settings.start_seconds, read=None)  # each request has its own limit
    return HttpClient(headers=settings.headers, auth=auth, timeout=timeout, event_hooks={"response": [inspect]})


class TokenStore(oauth.FileOAuthStore):
    """A private file in astrid's home. Each secret that is read or written is passed to `redact`."""

    def __init__(self, home: Path, redact: Callable[[Iterable[str]], None]) -> None:
        super().__init__(home / "mcp", encryption_key=None)
        self._redact = redact

    async def get(self, key: oauth.StoreKey) -> str | None:
        self._redact(_SECRET.findall((value := await super().get(key)) or ""))
        return value

    async def compare_and_set(
        self, key: oauth.StoreKey, expected: str | None, value: str | None, ttl: int | None
    ) -> bool:
        self._redact(_SECRET.findall(value or ""))
        return await super().compare_and_set(key, expected, value, ttl)


async def authorization(
    settings: McpServerSettings, tokens: TokenStore, open_url: OpenUrl | None
) -> oauth.UserAuth | None:
    """None if a header authorizes the requests, or the user has not logged in and is not about to."""
    if "authorization" in map(str.lower, settings.headers):
        return None
    stored = oauth.OAuthApp("astrid", store=tokens).auth(settings.url, user_id="local")
    if not open_url and not await stored.get_tokens():
        return None
    client = None
    if settings.client_id:
        issuer = (await stored.discover()).authorization_server.issuer
        secret = settings.client_secret or None
        client = oauth.RegisteredClient(issuer=issuer, client_id=settings.client_id, client_secret=secret)
    redirect = f"http://localhost:{settings.callback_port}/callback" if settings.callback_port else None
    given = oauth.ServerSettings(client=client, redirect_uri=redirect, allow_fixed_redirect_uri=bool(redirect))
    handler = partial(oauth.authorize_in_browser, open_url=open_url) if open_url else None
    app = oauth.OAuthApp("astrid", store=tokens, authorization_handler=handler, server_settings={settings.url: given})
    return app.auth(settings.url, user_id="local")


async def forget_login(url: str, home: Path) -> None:
    app = oauth.OAuthApp("astrid", store=TokenStore(home, lambda _: None))
    with contextlib.suppress(oauth.OAuthError, ValueError):  # nobody can have logged in to such a URL
        await app.auth(url, user_id="local").delete_tokens(revoke=False)
