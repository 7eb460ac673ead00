"""A short form of benchmarks/faults/streams.py, and the spoiled streams that are easiest to take for whole."""

import pytest

from astrid.protocol.messages import Reply
from tests.support.model import WIRES, Raw, Say
from tests.support.model_script import AFTER_TEXT
from tests.support.storm import KINDS, SETTINGS, Storm


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr("random.uniform", lambda low, high: 0)


async def test_no_turn_hangs_runs_a_command_twice_or_keeps_a_partial_answer(server, project, start, model):
    storm = Storm(await start(model=model, **SETTINGS), server, project, seed=model)
    while not all(storm.counts[kind] for kind in KINDS):
        assert await storm.turn() == []


async def test_a_stream_that_is_closed_neatly_but_early_is_no_answer(server, start, model):
    def lose_the_second_half(request):
        frames = list(WIRES[request.path].stream(Say("The whole answer.", chunk=2), request, 10))
        return Raw([*frames[: frames.index(AFTER_TEXT) - 7], frames[-1]])

    server.script(lose_the_second_half, Say("The whole answer."))
    driver = await start(model=model)
    await driver.turn()
    assert [reply.text for reply in driver.events(Reply)] == ["The whole answer."]


async def test_a_call_whose_chunk_comes_twice_runs_once(server, project, start):
    function = {"name": "bash", "arguments": '{"command": "echo ran >> ledger"}'}
    chunk = {"choices": [{"delta": {"tool_calls": [{"id": "a", "index": 0, "function": function}]}}]}
    server.script(Raw([chunk, chunk, {"choices": [], "usage": {"prompt_tokens": 9}}, "data: [DONE]"]), Say("Done."))
    await (await start(model="local/test", mode="guided")).turn()
    assert (project / "ledger").read_text() == "ran\n"


@pytest.mark.parametrize(("given", "estimated"), [(12.0, False), (-1, True)])
async def test_an_odd_token_count_leaves_the_session_readable(server, start, model, given, estimated):
    server.script(Say("Hi.", input_tokens=given))
    driver = await start(model=model)
    await driver.turn()
    (reply,) = (entry.event for entry in await driver.session.transcript() if isinstance(entry.event, Reply))
    assert reply.usage.estimated == estimated
    assert reply.usage.input_tokens > 1000 if estimated else repr(reply.usage.input_tokens) == "12"
