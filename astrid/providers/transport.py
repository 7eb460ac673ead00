"""Sends requests to a provider that takes a plain key: encoded bytes out, server-sent events in."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncGenerator
from typing import Any
from urllib.parse import quote

import msgspec

from astrid import __version__
from astrid.protocol.errors import ProviderSetupError
from astrid.providers.anthropic_messages import VERSION
from astrid.providers.direct_client import DirectClient
from astrid.providers.event_stream import EventStream
from astrid.providers.failures import RequestFailure, UnreachableServer
from astrid.providers.http import Response, ServerClient
from astrid.providers.presets import Endpoint
from astrid.providers.wire import Json

_SHORT_REPLY_SECONDS = 0.5
_BUFFERED_SECONDS = 0.001  # a chunk that comes sooner than this had already arrived
_GATHER_SECONDS = 0.04
_PROBE_SECONDS = 2
_LOAD_SECONDS = 120
_decode = msgspec.json.Decoder(dict).decode


def _client_for(endpoint: Endpoint) -> ServerClient:
    if DirectClient.can_reach(endpoint):
        return DirectClient(endpoint.base_url)
    from astrid.providers.httpx_client import HttpxClient

    return HttpxClient(endpoint)


class HttpTransport:
    """Creating one may load certificates: do it off the event loop."""

    def __init__(self, endpoint: Endpoint, key: str, stall_seconds: float, headers: dict[str, str]) -> None:
        self._client, self._endpoint, self._stall_seconds = _client_for(endpoint), endpoint, stall_seconds
        self._headers = {"content-type": "application/json", "user-agent": f"astrid/{__version__}"}
        if key:
            self._headers["authorization"] = f"Bearer {key}"
        if endpoint.api == "anthropic":
            self._headers["anthropic-version"] = VERSION
        self._headers |= headers

    async def events(self, path: str, body: bytes, headers: dict[str, str]) -> AsyncGenerator[Json]:
        url = self._endpoint.base_url + path
        headers = {"accept": "text/event-stream", "cache-control": "no-store"} | joined_headers(self._headers, headers)
        async with self._client.send("POST", url, headers, body, self._stall_seconds) as response:
            await self._require_stream(response)
            stream = EventStream()
            started = asked = time.monotonic()
            async for chunk in response.chunks:
                waited = time.monotonic() - asked
                for data in stream.feed(chunk):
                    yield _decoded(data)
                # Waking for each token of a quick stream costs more than handling it, so let some gather. Short
                # replies, and chunks that have already arrived, are never held up.
                if asked - started > _SHORT_REPLY_SECONDS and _BUFFERED_SECONDS < waited < _GATHER_SECONDS:
                    await asyncio.sleep(_GATHER_SECONDS)
                asked = time.monotonic()

    async def _require_stream(self, response: Response) -> None:
        if not response.is_success:
            raise RequestFailure.from_body(await response.read(), response.status, response.headers)
        usual = "text/event-stream" if self._endpoint.name == "chatgpt" else ""  # it is reported to send no type
        if "text/event-stream" not in response.headers.get("content-type", usual).lower():
            if b'"error"' in (body := await response.read()):
                raise RequestFailure.from_body(body)
            raise ProviderSetupError(
                f"{self._endpoint.address} answered, but not with a model's stream. "
                "Check the provider's base URL and api."
            )

    async def served_window(self, model_id: str) -> int | None:
        """The context window that a self-hosted server gives the model, if it says. Raises `UnreachableServer`."""
        servers = ("vllm", "llamacpp", "ollama", "lmstudio", "litellm")
        for server in [self._endpoint.name] if self._endpoint.name in servers else servers:
            with contextlib.suppress(LookupError, TypeError, AttributeError):  # it is another kind of server
                window = await self._window(server, model_id)
                if isinstance(window, int) and window > 0:
                    return window
        return None

    async def _window(self, server: str, model_id: str) -> Any:
        if server == "llamacpp":  # when it routes among several models, it answers only for a named one
            return (await self._probe(f"/props?model={quote(model_id)}"))["default_generation_settings"]["n_ctx"]
        if server == "ollama":  # only a loaded model has a window, which is often far below the model's maximum
            if window := await self._ollama_window(model_id):
                return window
            await self._probe("/api/generate", _LOAD_SECONDS, {"model": model_id, "stream": False})  # only loads it
            return await self._ollama_window(model_id)
        if server == "litellm":  # one name may stand for several deployments, and any of them may get a request
            listed = (await self._probe("/model/info"))["data"]
            windows = (it["model_info"].get("max_input_tokens") for it in listed if it["model_name"] == model_id)
            return min(filter(None, windows), default=None)
        path, key = ("/v1/models", "max_model_len") if server == "vllm" else ("/api/v0/models", "loaded_context_length")
        return {model["id"]: model for model in (await self._probe(path))["data"]}[model_id][key]

    async def _ollama_window(self, model_id: str) -> Any:
        loaded = (await self._probe("/api/ps"))["models"]
        windows = {model["name"].removesuffix(":latest"): model["context_length"] for model in loaded}
        return windows.get(model_id.removesuffix(":latest"))

    async def _probe(self, path: str, seconds: float = _PROBE_SECONDS, body: Json | None = None) -> Any:
        """The JSON at a path below the server's root, or None if there is none. Raises `UnreachableServer`."""
        method, url = "POST" if body else "GET", self._endpoint.base_url.removesuffix("/v1") + path
        content = msgspec.json.encode(body) if body else b""
        try:
            async with self._client.send(method, url, self._headers, content, seconds) as response:
                answer = await response.read()
            return json.loads(answer) if response.is_success else None
        except UnreachableServer:
            raise
        except (RequestFailure, ValueError):
            return None

    async def aclose(self) -> None:
        await self._client.aclose()


def joined_headers(usual: dict[str, str], added: dict[str, str]) -> dict[str, str]:
    """The betas that a request needs are added to those that the user asked for."""
    betas = ",".join(filter(None, (usual.get("anthropic-beta"), added.get("anthropic-beta"))))
    return usual | added | ({"anthropic-beta": betas} if betas else {})


def _decoded(data: str) -> Json:
    try:
        return _decode(data)
    except msgspec.DecodeError:
        # The standard library also takes half of a surrogate pair, whose other half may be in the next event.
        return {"type": "done"} if data.strip() == "[DONE]" else {**json.loads(data)}
