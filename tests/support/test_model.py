"""The model server is only worth testing against while it refuses what the real services refuse."""

import json
import threading

import httpx2
import pytest

from tests.support.model import Call, Fail, ModelServer, Raw, Say
from tests.support.model_anthropic import BINDING_BETA

MESSAGES, RESPONSES, CHAT = PATHS = "/v1/messages", "/v1/responses", "/v1/chat/completions"
CLOSING = {MESSAGES: "message_stop", RESPONSES: "response.completed", CHAT: "[DONE]"}
SCHEMA = {"type": "object", "properties": {}}
PICTURE = "data:image/png;base64,aGk="
MARK = {"cache_control": {"type": "ephemeral"}}


def user(*content):
    return {"role": "user", "content": list(content) if isinstance(content[0], dict) else content[0]}


def assistant(*content):
    return user(*content) | {"role": "assistant"}


def text(words):
    return {"type": "text", "text": words}


HELLO = user("hello")
USE = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "seen"}
FUNCTION = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "seen"}
CALLING = {
    "role": "assistant",
    "tool_calls": [{"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}],
}
TOOL = {"role": "tool", "tool_call_id": "a", "content": "seen"}
CHAT_IMAGE = {"type": "image_url", "image_url": {"url": PICTURE}}


@pytest.fixture
def server():
    with ModelServer() as server:
        server.respond = lambda request: Say("fine")
        yield server


@pytest.fixture
def client(server):
    headers = {"authorization": f"Bearer {server.key}", "content-type": "application/json"}
    with httpx2.Client(base_url=server.url, headers=headers, trust_env=False, verify=False) as client:
        yield client


def build(client, path, *messages, **fields):
    required = {MESSAGES: {"max_tokens": 100}, RESPONSES: {"store": False}, CHAT: {}}[path]
    body = {"model": "m", "stream": True, "input" if path == RESPONSES else "messages": messages or [HELLO]}
    headers = {"anthropic-version": "2026-10-21"} if path == MESSAGES else {}
    return client.build_request("POST", path, content=json.dumps(body | required | fields), headers=headers)


def post(client, path, *messages, **fields):
    return client.send(build(client, path, *messages, **fields))


def events(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


@pytest.mark.parametrize(
    ("path", "messages", "fields", "reason"),
    [
        (MESSAGES, [HELLO, assistant(USE), HELLO], {}, "without results"),
        (MESSAGES, [HELLO, assistant(USE), user(text("first"), RESULT)], {}, "without results"),
        (MESSAGES, [user(RESULT)], {}, "no call"),
        (MESSAGES, [HELLO, assistant(USE), user(RESULT, RESULT)], {}, "no call"),
        (MESSAGES, [HELLO, assistant(USE, USE), user(RESULT)], {}, "unique"),
        (MESSAGES, [HELLO, assistant(USE | {"id": "a.b"}), HELLO], {}, "call id"),
        (MESSAGES, [HELLO, assistant(USE | {"input": "{}"}), user(RESULT)], {}, "dictionary"),
        (MESSAGES, [HELLO, assistant("Well,")], {}, "prefill"),
        (MESSAGES, [user(text(" \n"))], {}, "non-whitespace"),
        (MESSAGES, [user("")], {}, "non-empty"),
        (MESSAGES, [user(*[text("x") | MARK] * 4)], MARK, "Found 5"),
        (MESSAGES, [], {"temperature": 0}, "temperature"),
        (MESSAGES, [], {"thinking": {"type": "enabled", "budget_tokens": 2000}}, "not supported"),
        (MESSAGES, [], {"thinking": {"type": "adaptive", "block_binding": {}}}, "block_binding"),
        (MESSAGES, [], {"tools": [{"name": "a.b", "input_schema": SCHEMA}]}, "tool name"),
        (MESSAGES, [], {"tools": [{"name": "a", "input_schema": SCHEMA}] * 2}, "unique"),
        (MESSAGES, [], {"tools": [{"name": "a", "input_schema": SCHEMA | {"oneOf": []}}]}, "union"),
        (RESPONSES, [], {"store": True}, "store"),
        (RESPONSES, [HELLO, FUNCTION], {}, "without results"),
        (RESPONSES, [HELLO, OUTPUT], {}, "no call"),
        (RESPONSES, [user(text("x"))], {}, "Invalid value"),
        (RESPONSES, [], {"tools": [{"type": "function", "name": "a", "parameters": SCHEMA}]}, "strict"),
        (CHAT, [HELLO, CALLING, HELLO, TOOL], {}, "without results"),
        (CHAT, [HELLO, CALLING, TOOL | {"content": [CHAT_IMAGE]}], {}, "not allowed"),
        (CHAT, [HELLO, {"role": "assistant"}, HELLO], {}, "needs content"),
        (CHAT, [], {"tools": []}, "empty array"),
        (CHAT, [], {"store": False}, "store"),
        *[(path, [user("\ud800")], {}, "surrogates") for path in PATHS],
    ],
)
def test_a_broken_rule_is_rejected(server, client, path, messages, fields, reason):
    response = post(client, path, *messages, **fields)
    assert response.status_code == 400
    assert server.rejected == [response.json()["error"]["message"]]
    assert reason in server.rejected[0]


def test_bytes_that_are_not_utf8_are_rejected(server, client):
    assert client.post(CHAT, content=b'{"model": "\xff"}').status_code == 400
    assert "utf-8" in server.rejected[0]


def test_a_request_reads_the_same_on_every_wire(server, client):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "aGk="}}
    result = RESULT | {"content": [text("seen"), image]}
    tools = [{"name": "look", "input_schema": SCHEMA}]
    post(client, MESSAGES, HELLO, assistant(USE), user(result, text("news")), system="rules", tools=tools)
    output = OUTPUT | {
        "output": [{"type": "input_text", "text": "seen"}, {"type": "input_image", "image_url": PICTURE}]
    }
    tools = [{"type": "function", "name": "look", "parameters": SCHEMA, "strict": False}]
    post(client, RESPONSES, HELLO, FUNCTION, output, user("news"), instructions="rules", tools=tools)
    tools = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]
    system = {"role": "system", "content": "rules"}
    post(client, CHAT, system, HELLO, CALLING, TOOL, user(text("news"), CHAT_IMAGE), tools=tools)
    assert server.rejected == []
    views = [(each.system, each.tools, each.results, each.user_text, each.images) for each in server.requests]
    assert views == [("rules", ["look"], ["seen"], "hello\nnews", [PICTURE])] * 3


def test_thinking_is_bound_to_all_that_came_before_it(server, client):
    def think(*messages):
        server.script(Say("so", reasoning="hmm"))
        deltas = [event.get("delta", {}) for event in events(post(client, MESSAGES, *messages))]
        (signature,) = [delta["signature"] for delta in deltas if "signature" in delta]
        return assistant({"type": "thinking", "thinking": "hmm", "signature": signature}, text("so"))

    def accepted(*messages, **fields):
        return post(client, MESSAGES, *messages, HELLO, **fields).is_success

    first = think(HELLO)
    second = think(HELLO, first, HELLO)
    third = think(HELLO, first, HELLO, second, HELLO)
    assert accepted(user(text("hello") | MARK), first, HELLO, second, HELLO, third)
    assert accepted(HELLO, assistant("so"), HELLO, second, HELLO, third)
    assert not accepted(HELLO, first, HELLO, assistant("so"), HELLO, third)
    assert not accepted(user("edited"), first)
    assert not accepted(HELLO, first, system="new")
    assert not accepted(HELLO, first, tools=[{"name": "late", "input_schema": SCHEMA}])
    assert all("bound to a different conversation" in reason for reason in server.rejected)
    client.headers["anthropic-beta"] = BINDING_BETA
    recovery = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    assert accepted(user("edited"), first, thinking=recovery)


def test_a_reasoning_item_needs_its_content_and_its_follower(server, client):
    server.script(Say("so", reasoning="hmm"))
    reasoning, message = events(post(client, RESPONSES))[-1]["response"]["output"]
    assert post(client, RESPONSES, HELLO, reasoning, message, HELLO).is_success
    assert "following item" in post(client, RESPONSES, HELLO, reasoning, HELLO).text
    assert "encrypted_content" in post(client, RESPONSES, HELLO, reasoning | {"encrypted_content": None}, message).text


@pytest.mark.parametrize("path", PATHS)
def test_a_cut_stream_looks_whole_but_for_its_closing_event(server, client, path):
    server.script(Say("partial", cut=True))
    cut = post(client, path).text
    assert "partial" in cut and CLOSING[path] not in cut
    assert CLOSING[path] in post(client, path).text


@pytest.mark.parametrize("path", PATHS)
def test_a_held_reply_goes_on_once_released(server, client, path):
    hold = threading.Event()
    server.script(Say("early", Call("later"), hold=hold))
    lines = client.send(build(client, path), stream=True).iter_lines()
    assert any("early" in line for line in lines)
    hold.set()
    assert "later" in "".join(lines)


def test_closing_the_server_ends_a_stalled_stream(client):
    with ModelServer(require_key=False) as stalled:
        stalled.script(Say("early", stall=True))
        client.base_url = stalled.url
        lines = client.send(build(client, CHAT), stream=True).iter_lines()
        assert any("early" in line for line in lines)
    with pytest.raises(httpx2.TransportError):
        list(lines)


def test_steps_are_played_in_order_until_the_script_runs_out(client):
    with ModelServer() as server:
        client.base_url = server.url
        server.script(Fail(429, "slow down", retry_after=3), lambda request: Raw([f": {request.user_text}", {"a": 1}]))
        assert post(client, CHAT).headers["retry-after"] == "3"
        assert post(client, CHAT).text == ': hello\n\ndata: {"a": 1}\n\n'
        assert "script ran out" in post(client, CHAT).text


def test_a_crash_in_a_step_reaches_the_test(client):
    with pytest.raises(IndexError), ModelServer() as server:
        client.base_url = server.url
        server.script(lambda request: Say(request.results[0]))
        post(client, CHAT)


def test_extra_routes(server, client):
    server.routes["GET", "/props"] = {"n_ctx": 4096}
    assert client.get("/props?model=m").json() == {"n_ctx": 4096}
    assert client.post("/props").status_code == 404
    assert server.lookups == [("GET", "/props"), ("POST", "/props")]
