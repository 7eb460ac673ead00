"""From a provider's name and key to a `Model`, a list of its models, or a verdict on the key."""

import asyncio
import os
from collections.abc import Callable
from contextlib import aclosing
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import quote

from msgspec.structs import replace

from astrid.config.settings import Settings
from astrid.protocol.errors import MissingKeyError, ProviderSetupError, UsageError
from astrid.providers.failures import RequestFailure
from astrid.providers.keys import custom_headers, has_key, missing_key, read_key, stored_accounts, tidy_key
from astrid.providers.model import Model
from astrid.providers.presets import DEFAULT_MODELS, PRESETS, Endpoint, OwnKey, expand_alias, find_endpoint


def default_model(settings: Settings, home: Path) -> str:
    """The configured model, else the default of the first provider that has a key."""
    if settings.model:
        return expand_alias(settings.model)
    for provider, model in DEFAULT_MODELS.items():
        try:
            usable_endpoint(provider, settings, home)
        except MissingKeyError:
            continue
        return f"{provider}/{model}"
    for account in stored_accounts(home):
        if model_id := DEFAULT_MODELS.get(account.partition("@")[0]):
            return f"{account}/{model_id}"
    raise MissingKeyError.with_ways(
        "No API key found.",
        "set ANTHROPIC_API_KEY or OPENAI_API_KEY, or name a local model, as in --model ollama/qwen3.",
    )


def connect(model: str, settings: Settings, home: Path, own_key: OwnKey | None = None) -> Model:
    """Quick: it does not touch the network or import anything heavy."""
    provider, _, model_id = expand_alias(model).strip().partition("/")
    if not (provider and model_id and model_id.isprintable()):
        raise UsageError(f"Name the model as PROVIDER/ID, such as {_example(provider, settings)!r}, not {model!r}.")
    return Model(usable_endpoint(provider, settings, home, own_key), model_id, settings, home)


def usable_endpoint(provider: str, settings: Settings, home: Path, own_key: OwnKey | None = None) -> Endpoint:
    """The provider's endpoint, provided that there is a way to sign in to it."""
    endpoint = find_endpoint(provider, settings)
    if own_key and own_key.provider == provider:  # it never goes to another provider
        if not os.environ.get(own_key.variable, "").strip():
            raise UsageError(f"The agent {own_key.agent} has its own key, in {own_key.variable}. Set that variable.")
        return replace(endpoint, key_variables=(own_key.variable,), needs_key=True, owner=own_key.agent)
    if not endpoint.needs_key or has_key(endpoint, home):
        return endpoint
    if provider == "anthropic" and (
        os.environ.get("ANTHROPIC_PROFILE") or os.environ.get("ANTHROPIC_FEDERATION_RULE_ID")
    ):
        # A profile may name its own address, which only an explicit one overrides.
        url = "" if endpoint.base_url == PRESETS[provider].base_url else endpoint.base_url
        return replace(endpoint, sdk="profile", base_url=url)
    raise missing_key(endpoint)


def _example(word: str, settings: Settings) -> str:
    """The likeliest meaning of a name that lacks one of its halves."""
    if word in PRESETS or word in settings.providers:
        return f"{word}/{DEFAULT_MODELS.get(word, 'MODEL')}"
    families = {"claude": "anthropic", "gpt": "openai", "gemini": "gemini", "deepseek": "deepseek"}
    provider = families.get(word.partition("-")[0])
    return f"{provider}/{word}" if provider else f"anthropic/{DEFAULT_MODELS['anthropic']}"


_ANSWER_SECONDS = 20


async def list_models(provider: str, settings: Settings, home: Path, own_key: OwnKey | None = None) -> list[str]:
    """The ids that may follow `PROVIDER/`."""
    endpoint = usable_endpoint(provider, settings, home, own_key)
    if endpoint.name == "chatgpt":
        return await _plan_models(endpoint, home)
    key = await asyncio.to_thread(read_key, endpoint, home)
    try:
        ids = await _model_ids(endpoint, key, settings)
    except RequestFailure as failure:
        raise failure.explain(endpoint, key) from failure
    return [id_.removeprefix("models/") if endpoint.name == "gemini" else id_ for id_ in ids]


async def _model_ids(endpoint: Endpoint, key: str, settings: Settings) -> list[str]:
    """Anthropic's list comes in pages, of which one of the largest size holds it all."""
    listed = await _get(endpoint, key, settings, "/models?limit=1000" if endpoint.api == "anthropic" else "/models")
    try:
        return [str(model["id"]) for model in listed["data"] or ()]  # Ollama says null when it has none
    except (LookupError, TypeError) as error:
        raise RequestFailure("the answer is not a list of models") from error


async def _plan_models(endpoint: Endpoint, home: Path) -> list[str]:
    """A ChatGPT plan lists its models in a shape of its own."""
    from astrid.providers.chatgpt import current_tokens
    from astrid.providers.httpx_client import fetch_json

    token = (await asyncio.to_thread(current_tokens, endpoint, home)).access
    try:
        listed = await fetch_json("GET", f"{endpoint.base_url}/models", headers={"authorization": f"Bearer {token}"})
    except RequestFailure as failure:
        raise failure.explain(endpoint, token) from failure
    return [model["slug"] for model in listed.get("models", ()) if model.get("visibility") == "list"]


async def is_unknown(provider: str, model_id: str, settings: Settings, home: Path) -> bool:
    """Whether the provider denies having this model. It may know an alias that it does not list."""
    endpoint = usable_endpoint(provider, settings, home)
    if endpoint.name == "chatgpt":  # a plan offers only what it lists
        return model_id not in await _plan_models(endpoint, home)
    key = await asyncio.to_thread(read_key, endpoint, home)
    try:
        await _get(endpoint, key, settings, f"/models/{quote(model_id, safe=':@')}")
    except RequestFailure as failure:
        return failure.status == 404
    return False


async def check_key(provider: str, key: str, settings: Settings) -> None:
    """Raises `ProviderSetupError` for a key that is refused, and `ProviderError` where nobody answered."""
    endpoint = find_endpoint(provider, settings)
    if endpoint.name == "chatgpt":
        raise UsageError("chatgpt takes no key. For an API key, log in to openai.")
    key = tidy_key(provider, key)
    try:
        if endpoint.name == "openrouter":  # it lists its models to anyone
            await _get(endpoint, key, settings, "/key")
        else:
            await _model_ids(endpoint, key, settings)
    except RequestFailure as failure:
        if failure.refuses_key:  # the usual advice is about a variable, which this key did not come from
            detail = failure.summary(key)
            raise ProviderSetupError(f"{provider} refused the key: {detail}. Copy it again, whole.") from failure
        raise failure.explain(endpoint, key) from failure


async def _get(endpoint: Endpoint, key: str, settings: Settings, path: str) -> Any:
    """The JSON at a path of the provider's API. Only a profile needs the SDK, which takes a second to import."""
    if endpoint.sdk not in (None, "profile"):
        raise UsageError(f"{endpoint.name} cannot list its models here. Look them up in its console.")
    path, headers = f"/v1{path}" if endpoint.api == "anthropic" else path, custom_headers(endpoint, settings)
    if endpoint.sdk:
        from astrid.providers.sdk_transport import SdkTransport

        async with aclosing(await asyncio.to_thread(SdkTransport, endpoint, key, _ANSWER_SECONDS, headers)) as client:
            return await client.get(path)
    from astrid.providers.anthropic_messages import VERSION

    http = await asyncio.to_thread(import_module, "astrid.providers.httpx_client")
    usual = {"authorization": f"Bearer {key}"} if key else {}
    usual |= {"anthropic-version": VERSION} if endpoint.api == "anthropic" else {}
    return await http.fetch_json("GET", endpoint.base_url + path, _ANSWER_SECONDS, headers=usual | headers)


class ModelPool:
    """A session's models. Agents that use the same one with the same key share its connections."""

    def __init__(self, settings: Settings, home: Path, scripted: Model | None = None) -> None:
        self._settings, self._home = settings, home
        self.on_secrets: Callable[[list[str]], None] = lambda _: None  # told of the keys and tokens that they use
        self._known: dict[tuple[str, OwnKey | None], Model] = {(scripted.name, None): scripted} if scripted else {}
        self.own_key: OwnKey | None = None  # the main agent's
        self.listed: dict[str, list[str]] = {}  # by provider, the names that it gave when asked

    async def get(self, name: str, own_key: OwnKey | None = None) -> Model:
        """With this agent's own key, or else the main agent's, if that is for the model's provider."""
        name = expand_alias(name)
        provider = name.strip().partition("/")[0]
        key = next((it for it in (own_key, self.own_key) if it and it.provider == provider), None)
        if (name, key) not in self._known:
            model = await asyncio.to_thread(connect, name, self._settings, self._home, key)
            model.on_secrets = self.on_secrets
            self._known.setdefault((name, key), model)
        return self._known[name, key]

    async def names(self, provider: str) -> list[str]:
        if provider not in self.listed:
            ids = await list_models(provider, self._settings, self._home, self.own_key)
            self.listed[provider] = [f"{provider}/{id_}" for id_ in ids]
        return self.listed[provider]

    async def close(self) -> None:
        """A model that is used again connects anew, with whatever key is then at hand."""
        self.listed.clear()
        for model in self._known.values():
            await model.aclose()
