"""The official SDKs vouch for the local model server, and for the requests that astrid makes without them."""

import json
from contextlib import aclosing
from importlib import import_module

import pytest

from astrid.config.settings import ProviderSettings, Settings
from astrid.protocol.messages import History, Prefix, UserMessage
from astrid.providers.connect import connect
from tests.support.model import Call, Fail, ModelServer, Say

HELLO = [{"role": "user", "content": "hello"}]
TEXT, THOUGHT, ARGUMENTS = "Let me look at café.py first.", "The file will tell me more.", {"file_path": "café.py"}
FULL = Say(
    TEXT, Call("read_file", **ARGUMENTS), Call("list"), reasoning=THOUGHT, input_tokens=100, cached_tokens=60, chunk=5
)
STRICT = {"max_retries": 0, "_strict_response_validation": True}


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server
    assert server.rejected == []


@pytest.fixture
def anthropic():
    """The SDKs take seconds to import, which every worker would spend if they were at the top."""
    return import_module("anthropic")


@pytest.fixture
def openai():
    return import_module("openai")


@pytest.fixture
def claude(server, anthropic):
    with anthropic.Anthropic(base_url=server.url, api_key=server.key, **STRICT) as client:
        yield client


@pytest.fixture
def gpt(server, openai):
    with openai.OpenAI(base_url=server.url + "/v1", api_key=server.key, **STRICT) as client:
        yield client


def ask_messages(client, model="claude-opus-5-6", messages=HELLO):
    with client.messages.stream(model=model, max_tokens=100, messages=messages) as stream:
        return stream.get_final_message()


def ask_responses(client, model="gpt-6.2-sol", messages=HELLO):
    with client.responses.stream(model=model, input=messages, store=False) as stream:
        return list(stream)


def ask_chat(client, model="local", messages=HELLO):
    with client.chat.completions.stream(model=model, messages=messages, stream_options={"include_usage": True}) as chat:
        return chat.until_done().current_completion_snapshot


@pytest.fixture(params=["anthropic", "openai-responses", "openai-chat"])
def wire(request):
    return request.param


@pytest.fixture
def sdk(wire, anthropic, openai):
    return anthropic if wire == "anthropic" else openai


@pytest.fixture
def client(request, wire):
    return request.getfixturevalue("claude" if wire == "anthropic" else "gpt")


@pytest.fixture
def ask(wire):
    return {"anthropic": ask_messages, "openai-responses": ask_responses, "openai-chat": ask_chat}[wire]


def test_the_sdk_reads_and_replays_a_message(server, claude):
    server.script(FULL, Say("Done."))
    message = ask_messages(claude)
    thinking, text, *calls = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == (THOUGHT, TEXT, "tool_use")
    assert [(call.name, call.input) for call in calls] == [("read_file", ARGUMENTS), ("list", {})]
    usage = message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (40, 60, 20)
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "ok"} for call in calls]
    later = [*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    assert ask_messages(claude, messages=later).stop_reason == "end_turn"


def test_the_sdk_reads_and_replays_a_response(server, gpt):
    server.script(FULL, Say("Done."))
    events = ask_responses(gpt)
    for kind, whole in ("output_text", TEXT), ("reasoning_summary_text", THOUGHT):
        assert "".join(event.delta for event in events if event.type == f"response.{kind}.delta") == whole
    reasoning, message, *calls = items = [event.item for event in events if event.type == "response.output_item.done"]
    assert (reasoning.summary[0].text, message.content[0].text, message.phase) == (THOUGHT, TEXT, "commentary")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("read_file", ARGUMENTS), ("list", {})]
    usage = events[-1].response.usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens) == (100, 60, 20)
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "ok"} for call in calls]
    assert ask_responses(gpt, messages=[*HELLO, *items, *results])[-1].response.output_text == "Done."


def test_the_sdk_reads_a_chat_completion(server, gpt):
    server.script(FULL)
    completion = ask_chat(gpt)
    (choice,), usage = completion.choices, completion.usage
    message = choice.message
    assert (message.reasoning_content, message.content, choice.finish_reason) == (THOUGHT, TEXT, "tool_calls")
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
    assert calls == [("read_file", ARGUMENTS), ("list", {})]
    assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens) == (100, 60, 20)


def test_the_sdks_read_an_output_limit(server, claude, gpt):
    server.respond = lambda request: Say("Half a", finish="output_limit")
    assert ask_messages(claude).stop_reason == "max_tokens"
    assert ask_responses(gpt)[-1].response.incomplete_details.reason == "max_output_tokens"
    assert ask_chat(gpt).choices[0].finish_reason == "length"


def test_the_sdks_read_a_refusal(server, claude, gpt):
    server.respond = lambda request: Say("No.", finish="refusal")
    assert ask_messages(claude).stop_reason == "refusal"
    assert ask_responses(gpt)[-1].response.output[0].content[0].refusal == "No."
    assert ask_chat(gpt).choices[0].finish_reason == "content_filter"


def test_the_sdks_read_an_error_inside_a_stream(server, claude, gpt, anthropic, openai):
    server.respond = lambda request: Say("Half a", error_midstream=True)
    with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
        ask_messages(claude)
    events = gpt.responses.create(model="gpt-6.2-sol", input=HELLO, store=False, stream=True)
    assert list(events)[-1].code == "server_error"
    with pytest.raises(openai.APIError, match="had an error"):
        ask_chat(gpt)


def test_the_sdk_reads_errors(server, sdk, client, ask, anthropic):
    with pytest.raises(sdk.AuthenticationError):
        ask(client.with_options(api_key="wrong"))
    with pytest.raises(sdk.NotFoundError, match="nonesuch"):
        ask(client, model="nonesuch")
    server.script(Fail(429, "Slow down.", retry_after=7))
    with pytest.raises(sdk.RateLimitError, match="Slow down") as caught:
        ask(client)
    assert caught.value.response.headers["retry-after"] == "7"
    server.context_window = 5
    with pytest.raises(sdk.BadRequestError) as caught:
        ask(client)
    assert ("prompt is too long" if sdk is anthropic else "context_length_exceeded") in caught.value.response.text


def test_the_sdks_list_and_retrieve_models(server, claude, gpt):
    server.context_window = 12345
    assert "claude-opus-5-6" in [model.id for model in claude.models.list()]
    model = claude.models.retrieve("claude-opus-5-6")
    assert (model.max_input_tokens, model.capabilities.thinking.types.adaptive.supported) == (12345, True)
    assert "gpt-6.2-sol" in [model.id for model in gpt.models.list()]
    assert gpt.models.retrieve("org/model").id == "org/model"


async def test_astrid_addresses_the_server_as_the_sdk_does(server, wire, client, ask, tmp_path, monkeypatch):
    monkeypatch.setenv("CONTRACT_KEY", server.key)
    provider = ProviderSettings(api=wire, base_url=str(client.base_url), api_key_env="CONTRACT_KEY")
    model = connect("contract/some-model", Settings(providers={"contract": provider}), tmp_path)
    history = History(Prefix("contract/some-model", "Be brief.", (), (UserMessage("hello"),)))
    server.respond = lambda request: Say("Hi.")
    ask(client)
    async with aclosing(model):
        assert (await model.reply(history, lambda event: None)).text == "Hi."
    official, ours = server.requests
    assert ours.path == official.path
    for name in "authorization", "x-api-key", "anthropic-version", "anthropic-beta", "content-type":
        assert ours.headers.get_all(name) == official.headers.get_all(name), name
