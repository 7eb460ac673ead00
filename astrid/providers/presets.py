"""The providers that astrid knows by name, and how settings and the environment complete them."""

import os
import re
from typing import Literal
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from astrid.config.settings import Api, ProviderSettings, Settings
from astrid.protocol.errors import UsageError
from astrid.protocol.wording import did_you_mean


class OwnKey(Struct, frozen=True):
    """A named agent's own key for one provider."""

    agent: str
    provider: str
    variable: str


class Endpoint(Struct, frozen=True):
    name: str
    api: Api
    base_url: str = ""  # empty where an SDK client works it out
    url_variable: str = ""
    key_variables: tuple[str, ...] = ()
    needs_key: bool = False
    vendor: str = ""  # its id in genai-prices; empty for a server that someone runs themselves
    sdk: Literal["bedrock", "vertex", "azure", "profile"] | None = None
    context_window: int | None = None
    owner: str = ""  # the named agent whose own key is in `key_variables`. No other key stands in for that one
    account: str = ""  # one of several at this provider. Only its stored key is used
    sign_in_url: str = ""

    @property
    def full_name(self) -> str:
        return f"{self.name}@{self.account}" if self.account else self.name

    @property
    def address(self) -> str:
        """Where it is, without any password that the URL holds."""
        return urlsplit(self.base_url).netloc.rpartition("@")[2] or "its usual address"

    @property
    def may_tell_window(self) -> bool:
        """Whether it is somebody's own server, or a gateway that stands in for a vendor."""
        return not self.vendor or (bool(self.url_variable) and self.base_url != PRESETS[self.name].base_url)

    @property
    def on_this_machine(self) -> bool:
        return urlsplit(self.base_url).hostname in ("localhost", "127.0.0.1", "::1")


def _hosted(name: str, api: Api, url: str, *keys: str, vendor: str = "") -> Endpoint:
    url_variable = _URL_VARIABLES.get(name, "")
    return Endpoint(
        name,
        api,
        url,
        url_variable,
        keys,
        needs_key=True,
        vendor=vendor or name,
        sign_in_url=_SIGN_IN_URLS.get(name, ""),
    )


_URL_VARIABLES = {"anthropic": "ANTHROPIC_BASE_URL", "openai": "OPENAI_BASE_URL"}
_SIGN_IN_URLS = {"chatgpt": "https://auth.openai.com", "openrouter": "https://openrouter.ai"}
_PLAN_WINDOW = 272_000  # the smallest reported for a ChatGPT plan's models, and less than the API gives them
_GEMINI_URL = "https://generativelanguage.googleapis.com/v1beta/openai"
_PRESETS = (
    _hosted("anthropic", "anthropic", "https://api.anthropic.com", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    _hosted("openai", "openai-responses", "https://api.openai.com/v1", "OPENAI_API_KEY"),
    _hosted("openrouter", "openai-chat", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    _hosted("deepseek", "openai-chat", "https://api.deepseek.com", "DEEPSEEK_API_KEY"),
    _hosted("gemini", "openai-chat", _GEMINI_URL, "GEMINI_API_KEY", vendor="google"),
    replace(_hosted("chatgpt", "openai-responses", "https://api.openai.com/v1"), context_window=_PLAN_WINDOW),
    Endpoint("ollama", "openai-chat", "http://127.0.0.1:11434/v1"),
    Endpoint("llamacpp", "openai-chat", "http://127.0.0.1:8080/v1"),
    Endpoint("lmstudio", "openai-chat", "http://127.0.0.1:1234/v1"),
    Endpoint("vllm", "openai-chat", "http://127.0.0.1:8000/v1"),
    Endpoint("bedrock", "anthropic", key_variables=("AWS_BEARER_TOKEN_BEDROCK",), vendor="aws", sdk="bedrock"),
    Endpoint("vertex", "anthropic", vendor="google", sdk="vertex"),
    Endpoint("azure", "openai-responses", key_variables=("AZURE_OPENAI_API_KEY",), vendor="azure", sdk="azure"),
)
PRESETS = {preset.name: preset for preset in _PRESETS}

DEFAULT_MODELS = {
    "anthropic": "claude-opus-5-6",
    "openai": "gpt-6.2-sol",
    "openrouter": "anthropic/claude-opus-5.6",
    "deepseek": "deepseek-v4-pro",
    "gemini": "gemini-3.8-flash",
    "chatgpt": "gpt-6.2-sol",
}
ALIASES = {"opus": DEFAULT_MODELS["anthropic"], "sonnet": "claude-sonnet-5-6", "haiku": "claude-haiku-5-5"}


def expand_alias(name: str, provider: str = "anthropic") -> str:
    """The PROVIDER/ID that an alias stands for: at this provider if it has Claude, else at Anthropic."""
    if not (model_id := ALIASES.get(name.strip().lower())):
        return name
    match provider.partition("@")[0]:
        case "anthropic":
            return f"{provider}/{model_id}"
        case "openrouter":  # it writes a version with a dot
            return f"{provider}/anthropic/{'.'.join(model_id.rsplit('-', 1))}"
    return f"anthropic/{model_id}"


def find_endpoint(name: str, settings: Settings) -> Endpoint:
    """The preset of that name, overridden by `[providers.NAME]` and then by the preset's URL variable.

    `PROVIDER@ACCOUNT` is the same endpoint with another stored key.
    """
    account = ""
    if "@" in name and name not in settings.providers:
        name, _, account = name.partition("@")
        if not re.fullmatch(r"[a-z0-9_.-]{1,40}", account):
            raise UsageError(f"Name an account with up to 40 small letters, digits or dashes, as in {name}@work.")
    if name not in PRESETS and name not in settings.providers:
        known = [*PRESETS, *settings.providers]
        advice = f" Use one of {', '.join(known)}, or add it under [providers] in config.toml."
        raise UsageError(f"There is no provider `{name}`.{did_you_mean(name, known) or advice}")
    chosen = settings.providers.get(name, ProviderSettings())
    preset = PRESETS.get(name) or Endpoint(name, "openai-chat")
    from_environment = os.environ.get(preset.url_variable, "").strip()
    url = (from_environment or chosen.base_url or preset.base_url).rstrip("/")
    if (url or not preset.sdk) and not _is_web_address(url):
        source = preset.url_variable if from_environment else f"providers.{name}.base_url"
        path = "" if (chosen.api or preset.api) == "anthropic" else "/v1"
        raise UsageError(f"Set {source} to the server's address, such as http://127.0.0.1:8080{path}.")
    return replace(
        preset,
        api=chosen.api or preset.api,
        base_url=url,
        key_variables=() if account else (chosen.api_key_env,) if chosen.api_key_env else preset.key_variables,
        needs_key=preset.needs_key or bool(chosen.api_key_env or account),
        context_window=chosen.context_window or preset.context_window,
        account=account,
        sign_in_url=(chosen.sign_in_url or preset.sign_in_url).rstrip("/"),
    )


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and url.isprintable()
    except ValueError:
        return False
