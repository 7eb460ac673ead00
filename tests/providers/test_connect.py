"""Choosing a model, and finding, storing and checking its key."""

import keyring
import keyring.backend
import keyring.backends.fail
import keyring.backends.null
import pytest

from astrid.config.settings import ProviderSettings, Settings
from astrid.protocol.errors import MissingKeyError, ProviderError, ProviderSetupError, UsageError
from astrid.providers.connect import check_key, connect, default_model, list_models
from astrid.providers.keys import secret_variables, store_key
from tests.support.model import Fail, Say
from tests.support.providers import settings_for, talking


class MemoryKeyring(keyring.backend.KeyringBackend):
    priority = 1

    def __init__(self):
        super().__init__()
        self.entries = {}

    def set_password(self, service, username, password):
        self.entries[service, username] = password

    def get_password(self, service, username):
        return self.entries.get((service, username))


@pytest.fixture(autouse=True)
def no_real_keyring():
    keyring.set_keyring(keyring.backends.fail.Keyring())


def test_the_default_model_follows_the_keys_at_hand(tmp_path, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", " ")
    with pytest.raises(MissingKeyError, match="astrid login"):
        default_model(Settings(), tmp_path)
    store_key("openai", "made-up", tmp_path)
    assert default_model(Settings(), tmp_path) == "openai/gpt-6.2-sol"
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up")
    assert default_model(Settings(), tmp_path) == "anthropic/claude-opus-5-6"
    assert default_model(Settings(model="ollama/m"), tmp_path) == "ollama/m"


@pytest.mark.parametrize(
    ("model", "advice"),
    [
        ("antropic/claude", "Did you mean `anthropic`"),
        ("zzz/m", "Use one of anthropic"),
        ("gpt-6-luna", "'openai/gpt-6-luna'"),
        ("ollama/", "'ollama/MODEL'"),
        ("openai/gpt-6-luna", "set OPENAI_API_KEY"),
        ("bare/m", "Set providers.bare.base_url"),
        ("odd/m", "Set providers.odd.base_url"),
    ],
)
def test_a_bad_name_says_what_to_do(tmp_path, model, advice):
    providers = {"bare": ProviderSettings(), "odd": ProviderSettings(base_url="localhost:8080")}
    with pytest.raises(UsageError, match=advice):
        connect(model, Settings(providers=providers), tmp_path)


@pytest.mark.parametrize("backend", [MemoryKeyring, keyring.backends.fail.Keyring, keyring.backends.null.Keyring])
async def test_a_stored_key_is_used(server, tmp_path, monkeypatch, backend):
    store_key("anthropic", "an-old-key", tmp_path)
    keyring.set_keyring(backend())
    where = store_key("anthropic", f" {server.key}\r\n", tmp_path)
    (file,) = tmp_path.glob("keys/*")
    assert file.stat().st_mode & 0o777 == 0o600
    assert (where, server.key in file.read_text()) == (
        ("the system keyring", False) if backend is MemoryKeyring else (str(file), True)
    )
    monkeypatch.setenv("ANTHROPIC_BASE_URL", f"{server.url}/")
    server.script(Say("In."))
    async with talking("anthropic/claude-opus-5-6", Settings(), tmp_path) as talk:
        assert (await talk.ask("Hi")).text == "In."


async def test_a_locked_keyring_is_asked_again(server, tmp_path, monkeypatch):
    keyring.set_keyring(unlocked := MemoryKeyring())
    store_key("openai", server.key, tmp_path)
    keyring.set_keyring(keyring.backends.fail.Keyring())
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    server.script(Say("In."))
    async with talking("openai/gpt-6.2-sol", Settings(), tmp_path) as talk:
        assert (await talk.model.prepare()).priced
        with pytest.raises(MissingKeyError, match="Unlock"):
            await talk.ask("Hi")
        keyring.set_keyring(unlocked)
        assert (await talk.ask("Hi")).text == "In."


@pytest.mark.parametrize("key", ["", "sk-“secret”", "sk-secret\nmore"])
def test_a_mangled_key_is_refused_unseen(tmp_path, key):
    with pytest.raises(UsageError, match="Copy it again") as caught:
        store_key("openai", key, tmp_path)
    assert "secret" not in str(caught.value)


async def test_a_keyless_server_is_sent_nobody_elses_key(server, talk_to, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", server.key)
    with pytest.raises(ProviderSetupError, match=r"providers\.local\.api_key_env"):
        await (await talk_to("local/m", {"api_key_env": None})).ask("Hi")
    with pytest.raises(ProviderSetupError):
        await list_models("local", settings_for(server, "local", {"api_key_env": None}), tmp_path)
    assert "authorization" not in server.requests[0].headers


def test_secret_variables_include_configured_ones():
    names = secret_variables(Settings(providers={"mine": ProviderSettings(api_key_env="MINE")}))
    assert {"MINE", "ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"} <= names


@pytest.mark.parametrize(("provider", "model"), [("anthropic", "claude-opus-5-6"), ("openai", "gpt-6.2-sol")])
async def test_models_are_listed_and_keys_checked(server, tmp_path, provider, model):
    settings = settings_for(server, provider)
    assert model in await list_models(provider, settings, tmp_path)
    await check_key(provider, server.key, settings)
    with pytest.raises(ProviderSetupError, match=r"refused the key.*Copy it again"):
        await check_key(provider, "a-wrong-key", settings)


async def test_an_answer_that_lists_no_models_is_a_plain_error(server, tmp_path):
    server.routes["GET", "/v1/models"] = {"status": "ok"}
    with pytest.raises(ProviderError, match="not a list of models"):
        await list_models("openai", settings_for(server, "openai"), tmp_path)


async def test_an_openrouter_key_is_checked_where_one_is_needed(server):
    server.routes["GET", "/v1/key"] = Fail(401, "User not found")
    with pytest.raises(ProviderSetupError):
        await check_key("openrouter", server.key, settings_for(server, "openrouter"))
