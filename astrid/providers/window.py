"""Asking a self-hosted server for the context window that it really runs a model with."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from astrid.providers.presets import Endpoint

if TYPE_CHECKING:
    from astrid.providers.direct import Direct

_ANSWER_SECONDS = 2
_LOAD_SECONDS = 120


async def served_window(server: Direct, endpoint: Endpoint, model_id: str) -> int | None:
    """None where the server does not say. Raises `Unreachable`."""
    root = endpoint.base_url.removesuffix("/v1")
    ways = {"vllm": _vllm, "llamacpp": _llamacpp, "ollama": _ollama, "lmstudio": _lmstudio}
    for way in [ways[endpoint.name]] if endpoint.name in ways else ways.values():
        with contextlib.suppress(LookupError, TypeError, AttributeError):  # it is another kind of server
            window = await way(server, root, model_id)
            if isinstance(window, int) and window > 0:
                return window
    return None


async def _vllm(server: Direct, root: str, model_id: str) -> Any:
    listed = await server.ask(f"{root}/v1/models", _ANSWER_SECONDS)
    return {model["id"]: model for model in listed["data"]}[model_id]["max_model_len"]


async def _llamacpp(server: Direct, root: str, model_id: str) -> Any:
    # A server that routes among several models answers only for a named one.
    properties = await server.ask(f"{root}/props?model={quote(model_id)}", _ANSWER_SECONDS)
    return properties["default_generation_settings"]["n_ctx"]


async def _lmstudio(server: Direct, root: str, model_id: str) -> Any:
    listed = await server.ask(f"{root}/api/v0/models", _ANSWER_SECONDS)
    return {model["id"]: model for model in listed["data"]}[model_id]["loaded_context_length"]


async def _ollama(server: Direct, root: str, model_id: str) -> Any:
    """Only a loaded model has a window, and that is often far below the model's maximum."""

    async def loaded() -> Any:
        running = await server.ask(f"{root}/api/ps", _ANSWER_SECONDS)
        windows = {model["name"].removesuffix(":latest"): model["context_length"] for model in running["models"]}
        return windows.get(model_id.removesuffix(":latest"))

    if window := await loaded():
        return window
    only_load = {"model": model_id, "stream": False}  # as it has no prompt
    await server.ask(f"{root}/api/generate", _LOAD_SECONDS, only_load)
    return await loaded()
