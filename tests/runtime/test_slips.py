"""Local models' usual slips are understood or sent back, and never taken for an answer."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from astrid.protocol.messages import Prefix, Reasoning, Reply, Text, Usage
from astrid.providers.openai_chat import ChatReader
from astrid.runtime.slips import correction
from tests.providers.test_chat_quirks import chunk
from tests.support.model import Call, Say
from tests.support.providers import TOOLS

JSON = '{"name": "read_file", "arguments": {"file_path": "a"}}'
TAGGED = f"<tool_call>\n{JSON}\n</tool_call>"
WRITTEN = [
    TAGGED,
    f"<tool_call>\n    {JSON}",
    "I will look. <tool_call>read_file<arg_key>file_path</arg_key>",
    "<function=read_file>\n<parameter=file_path>a</parameter>",
    '<invoke name="read_file">',
    f"[TOOL_CALLS][{JSON}]",
    '[TOOL_CALLS]read_file[ARGS]{"file_path": "a"}',
    f"<|python_tag|>{JSON}",
    "<\uff5ctool\u2581calls\u2581begin\uff5c>",
    "<|channel|>commentary to=functions.read_file",
]


def is_sent_back(text):
    return bool(correction(Reply((Text(text),), "end", Usage()), Prefix("", "", TOOLS)))


@pytest.mark.parametrize("text", WRITTEN)
def test_a_written_call_is_a_slip_unless_it_is_quoted(text):
    assert is_sent_back(text) and is_sent_back(f"```\ncode\n```\n{text}")
    lines = text.split("\n")
    for quoted in (f"```xml\n{text}\n```", f"~~~\n{text}\n~~~", f"`{lines[0]}`", "    " + "\n    ".join(lines)):
        assert not is_sent_back(f"It looks like this:\n\n{quoted}\n\nThat is all.")


def test_json_is_a_slip_only_if_it_is_all_of_the_reply_and_names_a_tool():
    assert is_sent_back(JSON) and is_sent_back(f"```json\n{JSON}\n```")
    for answer in (
        f"Send:\n```json\n{JSON}\n```",
        JSON.replace("read_file", "other"),
        "The <tool_call> tag is parsed.",
    ):
        assert not is_sent_back(answer)


@pytest.mark.parametrize("slip", [Say(TAGGED), Say("", reasoning="Hmm."), Say("")])
async def test_the_model_tries_again_and_else_the_turn_fails(start, server, model, slip):
    server.script(slip, Say("", Call("list_directory")), Say("Done."))
    agent = await start(model=model)
    assert ((await agent.turn()).exit_code, agent.statuses) == (0, ["ok"])
    assert "unusable reply" in server.requests[1].user_text
    server.respond = lambda _: slip
    outcome = await agent.turn()
    assert (outcome.stop, outcome.steps, outcome.exit_code) == ("stuck", 3, 3)


async def test_arrays_and_objects_may_come_as_json_strings(start, server, project):
    edits = json.dumps([{"old_string": "sample", "new_string": "[1]"}])
    read = Call("use_tool", name="read_file", arguments='{"file_path": "README.md"}')
    write = Call("write_file", file_path="a.json", content="[1,2]")
    server.script(Say("", read), Say("", Call("edit_file", file_path="README.md", edits=edits), write))
    server.respond = lambda _: Say("Done.")
    await (await start(mode="guided")).turn()
    assert [(project / name).read_text() for name in ("README.md", "a.json")] == ["# [1]\n", "[1,2]"]


def read(*contents):
    shown = []
    reader = ChatReader("local", shown.append, set())
    for event in (*(chunk(content=content) for content in contents), chunk("stop")):
        reader.read(event)
    return reader.reply("end", Usage(), 0).blocks, "".join(delta.text for delta in shown if delta.kind == "text")


@settings(max_examples=60, derandomize=True)
@given(st.sets(st.integers(0, 50)))
def test_think_tags_are_reasoning_however_the_stream_is_cut(cuts):
    text, edges = "\n<think>a < b</th</think>\n\nUse <think> tags.", [0, *sorted(cuts), None]
    blocks, shown = read(*(text[start:end] for start, end in pairwise(edges)))
    assert (blocks, shown) == ((Reasoning("a < b</th"), Text("Use <think> tags.")), "Use <think> tags.")


@pytest.mark.parametrize(
    ("content", "blocks"),
    [
        ("<think>Never closed <", [Reasoning("Never closed <")]),
        ("Hmm.\n</think>\n\nYes.", [Reasoning("Hmm.\n"), Text("Yes.")]),
        ("```\n</think>\n```", [Text("```\n</think>\n```")]),
        ("<", [Text("<")]),
        (
            [{"type": "thinking", "thinking": [{"type": "text", "text": "Hmm."}]}, {"type": "text", "text": "Yes."}],
            [Reasoning("Hmm."), Text("Yes.")],
        ),
    ],
)
def test_other_shapes_of_content(content, blocks):
    assert list(read(content)[0]) == blocks
