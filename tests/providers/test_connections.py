"""Headers, proxies, and what gateways say of themselves and of failures."""

import asyncio
import contextlib
import json
import time
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from astrid.protocol.errors import ProviderError, ProviderSetupError, UsageError
from astrid.providers.connect import list_models
from astrid.providers.failures import RequestFailure, UnreachableServer
from astrid.providers.httpx_client import HttpClient
from astrid.providers.presets import PRESETS
from tests.support.model import Fail, Handler, Raw, Say
from tests.support.providers import settings_for

CLAUDE = "anthropic/claude-opus-5-6"


async def test_headers_are_sent_and_the_variable_is_for_anthropic_alone(server, talk_to, name, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Team: red\r\n\nX-Url: a:b")
    server.script(Say("Hi"))
    await (await talk_to(name, {"headers": {"x-team": "blue", "X-Cost": "7"}})).ask("Hi")
    sent = [server.requests[0].headers.get_all(header) for header in ("x-team", "x-url", "x-cost")]
    assert sent == ([["red"], ["a:b"], ["7"]] if name == CLAUDE else [["blue"], None, ["7"]])


async def test_the_sdk_keeps_the_variable_from_other_servers(server, tmp_path, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Secret: s\nX-Team: red")
    seen, look_up = [], Handler.look_up
    monkeypatch.setattr(Handler, "look_up", lambda self, path: seen.append(self.headers) or look_up(self, path))
    options = {"api": "anthropic", "base_url": server.url, "headers": {"x-team": "blue"}}
    await list_models("other", settings_for(server, "other", options), tmp_path)
    assert (seen[0]["x-secret"], seen[0].get_all("x-team")) == (None, ["blue"])


@pytest.mark.parametrize(
    "headers", [{"x": "secret\r\nHost: b"}, {"x y": "secret"}, {"x": "secreté"}, {"Content-Length": "1"}]
)
def test_a_header_stays_one_header(server, headers):
    with pytest.raises(msgspec.ValidationError, match="header") as error:
        settings_for(server, "local", {"headers": headers})
    assert "secret" not in str(error.value)


async def test_a_bad_variable_is_named(talk_to, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "a b: c")
    with pytest.raises(UsageError, match="ANTHROPIC_CUSTOM_HEADERS"):
        await (await talk_to(CLAUDE)).ask("Hi")


async def test_a_key_that_needs_a_workspace(server, talk_to):
    server.script(Fail(400, "anthropic-workspace-id is required for this key"))
    with pytest.raises(ProviderSetupError, match=r"headers = \{ anthropic-workspace-id"):
        await (await talk_to(CLAUDE)).ask("Hi")


def test_a_certificate_error_names_the_variable():
    failure = UnreachableServer("[SSL: CERTIFICATE_VERIFY_FAILED] certificate verify failed")
    assert "SSL_CERT_FILE" in str(failure.explain(PRESETS["openai"], ""))


async def test_a_missing_certificate_file_is_named_as_the_cause(server, talk_to, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "missing.pem")
    with pytest.raises(ProviderSetupError, match=r"certificates .*No such file.* Check SSL_CERT_FILE"):
        await (await talk_to(CLAUDE, {"base_url": server.url.replace("http", "https")})).ask("Hi")


@pytest.mark.parametrize(("model", "example"), [(CLAUDE, r"8080\.$"), ("local/m", r"8080/v1\.$")])
async def test_the_example_of_an_address_suits_the_api(talk_to, model, example):
    with pytest.raises(UsageError, match=example):
        await talk_to(model, {"base_url": "localhost:8080"})


@pytest.mark.parametrize("scheme", ["socks", "socks5", "socks5h"])
async def test_a_socks_proxy(server, talk_to, monkeypatch, scheme):
    asked = []

    async def copy(source, target):
        with contextlib.closing(target), contextlib.suppress(ConnectionError):
            while data := await source.read(65536):
                target.write(data)

    async def serve(reader, writer):
        await reader.readexactly((await reader.readexactly(2))[1])
        writer.write(b"\5\0")
        asked.append((await reader.readexactly((await reader.readexactly(5))[4] + 2))[:-2])
        from_server, to_server = await asyncio.open_connection(*server.server_address)
        writer.write(b"\5\0\0\1" + bytes(6))
        await asyncio.gather(copy(reader, to_server), copy(from_server, writer))

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as proxy:
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        server.script(Say("Through"))
        talk = await talk_to("local/m", {"base_url": "http://model.localhost/v1"})
        assert (await talk.ask("Hi")).text == "Through"
        await talk.model.aclose()
        async with HttpClient() as client:  # as MCP servers and hooks use it
            assert (await client.get("http://tools.localhost/")).status_code == 404
    assert asked == [b"model.localhost", b"tools.localhost"]


@pytest.mark.parametrize("frame", [b": alive\n\n", b'data: {"type": "ping"}\n\n'])
async def test_keep_alives_alone_do_not_hold_a_request(server, talk_to, frame):
    def for_ever():
        while not server.closing.wait(0.005):
            yield frame

    server.script(Raw(for_ever()))
    talk = await talk_to(CLAUDE, limits={"stall_seconds": 0.15, "retries": 0})
    with pytest.raises(ProviderError, match="only keep-alives"):
        await talk.ask("Hi")


async def test_a_small_ollama_window_is_warned_of(server, talk_to):
    server.routes["GET", "/api/ps"] = {"models": [{"name": "m:latest", "context_length": 4096}]}
    facts = await (await talk_to("ollama/m", {"context_window": None})).model.prepare()
    assert "OLLAMA_CONTEXT_LENGTH" in facts.note


async def test_litellm_gives_the_smallest_window_of_its_deployments(server, talk_to):
    listed = [("m", 200_000), ("m", 128_000), ("m", None), ("other", 1000)]
    data = [{"model_name": name, "model_info": {"max_input_tokens": size}} for name, size in listed]
    server.routes["GET", "/model/info"] = {"data": data}
    assert (await (await talk_to("gateway/m", {"context_window": None})).model.prepare()).context_window == 128_000


@pytest.mark.parametrize(("model_id", "window"), [("team", 64_000), ("claude-opus-5-6", 1_000_000), ("other", None)])
async def test_a_gateway_in_a_vendors_place_is_asked_about_unknown_models(
    server, talk_to, monkeypatch, model_id, window
):
    data = [{"model_name": name, "model_info": {"max_input_tokens": 64_000}} for name in ("team", "claude-opus-5-6")]
    server.routes["GET", "/model/info"] = {"data": data}
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    talk = await talk_to(f"anthropic/{model_id}", {"context_window": None, "base_url": ""})
    assert (await talk.model.prepare()).context_window == window


async def test_a_smaller_reply_is_asked_for_when_credit_is_short(server, talk_to):
    server.script(Fail(402, "You requested up to 64000 tokens, but can only afford 8000."), Say("Short"))
    talk = await talk_to("openrouter/a/b")
    assert (await talk.ask("Hi")).text == "Short"
    assert server.requests[-1].body["max_tokens"] == 6000
    server.script(Fail(402, "You requested up to 6000 tokens, but can only afford 90."))
    with pytest.raises(ProviderError, match="reached a limit"):
        await talk.ask("Hi")


def test_openrouter_passes_on_the_cause():
    raw = json.dumps({"error": {"message": "prompt is too long"}})
    body = {"error": {"message": "Provider returned error", "code": 400, "metadata": {"raw": raw}}}
    assert RequestFailure.from_body(body).overflowed


@pytest.mark.parametrize("code", ["bio_policy", "misalignment_policy_violation", "content_filter"])
async def test_a_policy_error_in_a_stream_stops(server, talk_to, code):
    server.script(Raw([{"type": "response.failed", "response": {"error": {"code": code, "message": "Flagged"}}}]))
    with pytest.raises(ProviderError, match="rejected the request: Flagged"):
        await (await talk_to("openai/gpt-6.2-sol")).ask("Hi")
    assert len(server.requests) == 1


def test_each_vendors_reset_time():
    def wait(headers=None, body="limit"):
        return RequestFailure.from_body(body, 429, headers).asked_seconds

    openai = {"x-ratelimit-remaining-tokens": "0", "x-ratelimit-reset-tokens": "1h6m0.5s"}
    assert wait(openai | {"x-ratelimit-remaining-requests": "3", "x-ratelimit-reset-requests": "9h"}) == 3960.5
    assert wait(openai | {"retry-after": "2"}) == 2
    assert wait(openai | {"x-ratelimit-reset-tokens": "soon"}) is None
    at = f"{datetime.now(UTC) + timedelta(hours=1):%Y-%m-%dT%H:%M:%SZ}"
    assert 3500 < wait({"anthropic-ratelimit-tokens-remaining": "0", "anthropic-ratelimit-tokens-reset": at}) <= 3600
    echoed = {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": str(int(time.time() + 3600) * 1000)}
    assert 3500 < wait(body={"error": {"message": "limit", "metadata": {"headers": echoed}}}) <= 3600
