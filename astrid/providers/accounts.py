"""Signing in and out, and finding the servers on this machine that need neither."""

import asyncio
from pathlib import Path

from astrid.config.settings import Settings
from astrid.protocol.errors import UsageError
from astrid.providers import chatgpt
from astrid.providers.failures import RequestFailure
from astrid.providers.keys import forget_key, has_key, key_lock, stored_accounts
from astrid.providers.oauth import SignIn
from astrid.providers.openrouter import OpenRouterSignIn
from astrid.providers.presets import find_endpoint

SIGN_INS: dict[str, type[SignIn]] = {"chatgpt": chatgpt.ChatGptSignIn, "openrouter": OpenRouterSignIn}
_LOCAL_SERVERS = ("ollama", "lmstudio", "llamacpp")
_LOCAL_SECONDS = 2


def new_sign_in(account: str, settings: Settings, home: Path) -> SignIn:
    endpoint = find_endpoint(account, settings)
    if endpoint.name not in SIGN_INS:
        raise UsageError(f"{endpoint.name} takes an API key. Only {' and '.join(SIGN_INS)} sign in with a browser.")
    return SIGN_INS[endpoint.name](endpoint, home)


def log_out(account: str, settings: Settings, home: Path) -> str:
    """Blocks. Returns what was done, and what is left for the user to do."""
    if account not in (stored := stored_accounts(home)):
        raise UsageError(f"Nothing is stored for `{account}`. Stored: {', '.join(stored) or 'nothing'}.")
    provider, notes = account.partition("@")[0], [f"Logged out of {account}."]
    with key_lock(account, home):
        if provider != "chatgpt":
            notes.append(f"The key itself works until you delete it at {provider}.")
        elif not chatgpt.revoke(find_endpoint(account, settings), home):
            notes.append("OpenAI did not confirm it, so disconnect astrid in ChatGPT's settings too.")
        forget_key(account, home)
    try:
        endpoint = find_endpoint(account, settings)
    except UsageError:  # it has been taken out of config.toml since
        return " ".join(notes)
    if has_key(endpoint, home):
        notes.append(f"astrid still uses the key in {' or '.join(endpoint.key_variables)}.")
    return " ".join(notes)


async def local_models(settings: Settings) -> list[str]:
    """The chat models of whichever of Ollama, LM Studio and llama.cpp are running, as PROVIDER/ID."""
    from astrid.providers.httpx_client import fetch_json

    async def ask(name: str) -> list[str]:
        try:
            listed = await fetch_json("GET", f"{find_endpoint(name, settings).base_url}/models", _LOCAL_SECONDS)
            ids = [model["id"] for model in listed["data"]]
            return [f"{name}/{id_}" for id_ in ids if id_.isprintable() and "embed" not in id_.lower()]
        except (RequestFailure, LookupError, TypeError, AttributeError):  # nothing is there, or some other program
            return []

    return [name for names in await asyncio.gather(*map(ask, _LOCAL_SERVERS)) for name in names]
