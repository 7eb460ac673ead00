"""Retries, and the one line that ends them."""

import asyncio
import socket

import pytest

from astrid.protocol.errors import ContextOverflowError, ProviderError, ProviderSetupError
from astrid.protocol.messages import UserMessage
from astrid.providers.failures import RequestFailure
from tests.support.model import Fail, ModelServer, Raw, Say


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr("random.uniform", lambda low, high: 0)


@pytest.mark.parametrize(
    "fault",
    [
        Say("Half", cut=True),
        Say("Half", stall=True),
        Say("Half", error_midstream=True),
        Raw([]),
        Raw(["data: <html>"]),
        Fail(529, "Overloaded"),
    ],
)
async def test_a_broken_attempt_is_retried_and_never_taken_as_an_answer(server, talk_to, name, fault, no_backoff):
    server.script(fault)
    server.respond = Say("Whole")
    talk = await talk_to(name, limits={"stall_seconds": 0.3})
    assert (await talk.ask("Hi")).text == "Whole"
    assert (talk.retries[0].attempt, talk.retries[0].attempts) == (1, 8)
    assert server.requests[0].body == server.requests[1].body


async def test_retries_run_out(server, talk_to, name):
    server.respond = Fail(503, "Down\nfor \x1b[31mnow", retry_after=0)
    with pytest.raises(ProviderError, match=r"Down for ␛\[31mnow \(HTTP 503\). Try again"):
        await (await talk_to(name, limits={"retries": 2})).ask("Hi")
    assert len(server.requests) == 3


async def test_retry_after_is_honoured_and_the_wait_can_be_cancelled(server, talk_to, name):
    server.script(Fail(429, "Slow down", retry_after=50), Say("Later."))
    talk = await talk_to(name)
    asking = asyncio.create_task(talk.ask("Hi"))
    while not (talk.retries or asking.done()):
        await asyncio.sleep(0.01)
    asking.cancel()
    with pytest.raises(asyncio.CancelledError):
        await asking
    assert talk.retries[0].delay_seconds == 50
    assert (await talk.ask("Now?")).text == "Later."


@pytest.mark.parametrize(
    ("headers", "low", "high"),
    [
        ({"retry-after-ms": "1500", "retry-after": "9"}, 1.5, 1.5),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0, 0),
        ({"retry-after": "soon"}, 0.3, 0.5),
        ({"retry-after": "nan"}, 0.3, 0.5),
    ],
)
def test_the_forms_of_retry_after(headers, low, high):
    assert low <= RequestFailure("Busy", 429, headers=headers).delay(1) <= high


@pytest.mark.parametrize(
    ("fail", "kind", "advice"),
    [
        (Fail(429, "You exceeded your quota", code="insufficient_quota"), ProviderError, "reached a limit"),
        (Fail(429, "You have reached your spend limit"), ProviderError, "reached a limit"),
        (Fail(429, "Come back tomorrow", retry_after=86400), ProviderError, "Try again later"),
        (Fail(413, "Too big"), ContextOverflowError, "no longer fits"),
        (Fail(500, "the request exceeds the available context size"), ContextOverflowError, "no longer fits"),
    ],
)
async def test_what_waiting_cannot_mend_is_not_retried(server, talk_to, name, fail, kind, advice):
    server.respond = fail
    with pytest.raises(kind, match=advice):
        await (await talk_to(name)).ask("Hi")
    assert len(server.requests) == 1


async def test_overflow(server, talk_to, name):
    server.context_window = 100
    with pytest.raises(ContextOverflowError):
        await (await talk_to(name)).ask("word " * 200)


async def test_a_wrong_key_is_named_but_not_echoed(server, talk_to, name):
    server.respond = Fail(401, f"Bad key {server.key}")
    with pytest.raises(ProviderSetupError, match=r"Bad key \[key\].*TEST_KEY.*astrid login"):
        await (await talk_to(name)).ask("Hi")


async def test_an_unknown_model(talk_to, name):
    with pytest.raises(ProviderSetupError, match="does not know that model"):
        await (await talk_to(f"{name}-nonesuch")).ask("Hi")


async def test_an_unreachable_server_fails_soon(talk_to):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        talk = await talk_to("ollama/m", {"base_url": f"http://me:secret@{address}/v1", "context_window": None})
        assert (await talk.model.prepare()).context_window is None
        with pytest.raises(ProviderError, match=f"Cannot reach ollama at {address}: .*is running"):
            await talk.ask("Hi")
    assert len(talk.retries) == 2


async def test_a_server_that_goes_away_during_its_first_reply_gets_every_retry(talk_to, no_backoff):
    with ModelServer() as server:
        server.script(Say("Half", stall=True))
        talk = await talk_to("local/m", {"base_url": f"{server.url}/v1"}, limits={"retries": 4})
        began = asyncio.Event()
        talk.history.messages.append(UserMessage("Hi"))
        reply = asyncio.create_task(talk.model.reply(talk.history, lambda it: (talk.shown.append(it), began.set())))
        await began.wait()
    with pytest.raises(ProviderError, match="Cannot reach") as error:
        await reply
    assert (len(talk.retries), error.value.temporary) == (4, True)


async def test_a_web_page_is_not_a_model(server, talk_to):
    server.routes["POST", "/chat/completions"] = {"hello": "world"}
    with pytest.raises(ProviderSetupError, match="base URL"):
        await (await talk_to("local/m", {"base_url": server.url})).ask("Hi")


async def test_a_proxy_carries_requests_but_not_those_to_this_machine(server, talk_to, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", server.url)
    server.respond = Say("Hi.")
    await (await talk_to("openai/gpt-6.2-sol", {"base_url": "http://model.invalid/v1"})).ask("Hi")
    await (await talk_to("openai/gpt-6.2-sol")).ask("Hi")
    assert [request.path for request in server.requests] == ["http://model.invalid/v1/responses", "/v1/responses"]
