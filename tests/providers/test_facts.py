"""Prices and context windows."""

import subprocess
import sys
from datetime import UTC, datetime

import genai_prices
import pytest

from astrid.protocol.errors import ContextOverflowError
from astrid.protocol.messages import Usage
from astrid.providers.catalogue import look_up_model
from astrid.providers.presets import DEFAULT_MODELS, PRESETS
from tests.support.model import Say

UNSET = {"context_window": None}


async def test_usage_is_the_providers_and_an_unknown_price_is_not_zero(server, talk_to, name):
    server.script(Say("Hi", input_tokens=1000, cached_tokens=600, output_tokens=50))
    talk = await talk_to(name)
    usage = (await talk.ask("Hi")).usage
    assert (usage.input_tokens, usage.cache_read_tokens, usage.output_tokens) == (1000, 600, 50)
    assert (await talk.model.prepare()).priced == (name != "local/scripted")
    assert usage.cost_usd is None if name == "local/scripted" else usage.cost_usd > 0


@pytest.mark.parametrize(
    ("provider", "model"),
    [
        *(it for it in DEFAULT_MODELS.items() if it[0] != "chatgpt"),
        ("deepseek", "deepseek-chat"),
        ("gemini", "gemini-2.5-pro"),
    ],
)
def test_cached_prices_agree_with_the_library(tmp_path, provider, model):
    look_up_model(PRESETS[provider], model, tmp_path)
    listing = look_up_model(PRESETS[provider], model, tmp_path)
    for when in [(2025, 6, 1, 0), (2025, 6, 1, 9), (2026, 12, 2, 2), (2027, 2, 1, 20)]:
        for tokens in (5000, 200_000, 200_001, 900_000):
            now = datetime(*when, tzinfo=UTC)
            theirs = genai_prices.Usage(
                input_tokens=tokens, output_tokens=70, cache_read_tokens=900, cache_write_tokens=300
            )
            price = genai_prices.calc_price(
                theirs, model, provider_id=PRESETS[provider].vendor, genai_request_timestamp=now
            )
            assert listing.cost(Usage(tokens, 70, 900, 300), now) == pytest.approx(float(price.total_price))


def test_a_damaged_cache_is_rebuilt(tmp_path):
    whole = look_up_model(PRESETS["openai"], "gpt-6.2-sol", tmp_path)
    (file,) = tmp_path.glob("cache/models/*")
    file.write_text("{")
    assert look_up_model(PRESETS["openai"], "gpt-6.2-sol", tmp_path) == whole


PROGRAM = """
import asyncio, pathlib, sys
from astrid.config.settings import Settings
from astrid.providers.connect import connect

def loaded():
    print([name for name in ("httpx2", "anthropic", "openai", "genai_prices", "keyring") if name in sys.modules])

for name in sys.argv[2:]:
    model = connect(name, Settings(), pathlib.Path(sys.argv[1]))
    if name == sys.argv[2]:
        loaded()
    asyncio.run(model.prepare())
loaded()
"""


def test_a_warm_launch_imports_nothing_heavy(server, tmp_path):
    models = ("claude-opus-5-6", "claude-unlisted")
    for model in models:
        look_up_model(PRESETS["anthropic"], model, tmp_path)
    environment = {"ANTHROPIC_API_KEY": server.key, "ANTHROPIC_BASE_URL": server.url, "HOME": str(tmp_path)}
    command = [sys.executable, "-c", PROGRAM, tmp_path, *(f"anthropic/{model}" for model in models)]
    assert subprocess.check_output(command, env=environment, text=True).splitlines() == ["[]", "[]"]


@pytest.mark.parametrize(
    ("provider", "path", "answer"),
    [
        ("vllm", "/v1/models", {"data": [{"id": "other", "max_model_len": 1}, {"id": "m", "max_model_len": 4096}]}),
        ("llamacpp", "/props", {"default_generation_settings": {"n_ctx": 4096}}),
        ("lmstudio", "/api/v0/models", {"data": [{"id": "m", "max_context_length": 9, "loaded_context_length": 4096}]}),
        ("ollama", "/api/ps", {"models": [{"name": "m:latest", "context_length": 4096}]}),
    ],
)
async def test_a_local_server_is_asked_for_its_window(server, talk_to, provider, path, answer):
    server.routes["GET", path] = answer
    for name in (provider, "custom"):
        talk = await talk_to(f"{name}/m", UNSET)
        facts = await talk.model.prepare()
        assert facts.context_window == 4096
        assert "did not say" not in facts.note
        with pytest.raises(ContextOverflowError, match="holds 4,096"):
            await talk.ask("word " * 5000)
    assert not server.requests


async def test_ollama_loads_the_model_to_learn_its_window(server, talk_to):
    class LoadedOnRequest(dict):
        def __getitem__(self, route):
            loaded = ("POST", "/api/generate") in server.lookups
            return {"models": [{"name": "m:8b", "context_length": 2048}] if loaded else []}

    server.routes = LoadedOnRequest.fromkeys([("GET", "/api/ps"), ("POST", "/api/generate")])
    assert (await (await talk_to("ollama/m:8b", UNSET)).model.prepare()).context_window == 2048


async def test_a_window_that_cannot_be_learnt_is_assumed_small_but_stops_nothing(server, talk_to):
    server.script(Say("Ok."))
    talk = await talk_to("local/m", UNSET)
    facts = await talk.model.prepare()
    asked = len(server.lookups)
    assert facts.context_window == 8192 and "providers.local.context_window" in facts.note
    assert (await talk.ask("word " * 20_000)).text == "Ok."
    assert len(server.lookups) == asked


async def test_a_known_window_needs_no_request(server, talk_to):
    assert (await (await talk_to("anthropic/claude-opus-5-6", UNSET)).model.prepare()).context_window == 1_000_000
    assert (await (await talk_to("local/m", {"context_window": 777})).model.prepare()).context_window == 777
    assert not server.lookups
