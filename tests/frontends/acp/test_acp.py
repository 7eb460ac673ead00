import asyncio
import base64
import io
import json
import random
import subprocess
from pathlib import Path

import pytest
from acp import RequestError, schema
from PIL import Image

from astrid.frontends.acp.updates import shown_diff
from astrid.protocol.messages import Diff
from astrid.tools.diff import unified
from tests.support.model import Call, Fail, Say


async def test_a_turn_is_streamed_and_loads_the_same(editor, server, project):
    (project / "a.txt").write_text("one\ntwo\n")
    todo = Call("todo", items=[{"text": "Fix it", "status": "done"}])
    edit = Call("edit_file", file_path="a.txt", old_string="two", new_string="2")
    server.script(
        Say("Looking.", Call("read_file", file_path="a.txt"), todo, reasoning="Read first."),
        Say("", edit, Call.raw("grep", "{oops"), Call("write_file", file_path="b.txt", content="new\n")),
        Say("", Call("task", description="look", prompt="Look.")),
        Say("", Call("read_file", file_path="README.md")),
        Say("Seen."),
        Say("All is done now, at last."),
    )
    editor.answers = ["once", "no"]
    assert await editor.say("Fix it") == "end_turn"

    diff = {"type": "diff", "path": str(project / "a.txt"), "oldText": "one\ntwo\n", "newText": "one\n2\n"}
    asked, options = editor.asked[0]
    assert (asked.content[0].new_text, options) == ("one\n2\n", ["once", "session", "workspace", "always", "no"])
    calls, text = editor.calls(), editor.text()
    assert [(call["kind"], call["status"]) for call in calls] == [
        *[("read", "completed"), ("think", "completed"), ("edit", "completed")],
        *[("search", "failed"), ("edit", "failed"), ("think", "completed"), ("read", "completed")],
    ]
    assert calls[2]["content"] == [diff] and calls[0]["locations"] == [{"path": diff["path"]}]
    assert not (project / "b.txt").exists()
    assert text.startswith("Looking.All is done now, at last.") and editor.text("agent_thought_chunk") == "Read first."
    assert editor.updates("plan")[0]["entries"] == [{"content": "Fix it", "priority": "medium", "status": "completed"}]
    assert editor.updates("usage_update")[-1]["used"] > 0

    (listed,) = (await editor.agent.list_sessions(cwd=str(project))).sessions
    assert (listed.session_id, listed.title) == (editor.id, "Fix it")
    editor.messages.clear()
    await editor.agent.load_session(cwd=str(project), session_id=editor.id, mcp_servers=[])
    assert (editor.calls(), editor.text(), editor.text("user_message_chunk")) == (calls, text, "Fix it")


async def test_every_kind_of_block_reaches_the_model(editor, server, project):
    (project / "a b.txt").write_text("linked words")
    (project / "private.txt").write_text("never named")
    Image.new("RGB", (4, 4)).save(picture := io.BytesIO(), "PNG")
    selection = schema.TextResourceContents(uri="file:///x.py#L1", text="selected @private.txt")
    seen = []
    server.script(lambda request: seen.append(request) or Say("Yes."))
    await editor.say(
        "Compare",
        schema.ResourceContentBlock(name="a", uri=(project / "a b.txt").as_uri()),
        schema.EmbeddedResourceContentBlock(resource=selection),
        schema.ImageContentBlock(data=base64.b64encode(picture.getvalue()).decode(), mime_type="image/png"),
    )
    body = json.dumps(seen[0].body)
    assert "linked words" in body and "selected @private.txt" in body and "never named" not in body
    assert len(seen[0].images) == 1

    for block in ("", schema.ImageContentBlock(data="a", mime_type="image/png")):
        with pytest.raises(RequestError, match=r"empty|cannot be read"):
            await editor.say(block)
    with pytest.raises(RequestError, match="not open"):
        await editor.say("Hi", session="gone")
    with pytest.raises(RequestError, match="absolute"):
        await editor.open("here")


async def test_retries_stops_and_cancels(editor, server):
    server.script(Say("Half", cut=True), Say("Whole"), Say("No", finish="refusal"), Fail(400, "bad request"))
    assert await editor.say("Go") == "end_turn"
    assert "Half\n\n> The reply above broke off" in editor.text() and editor.text().endswith("\n\nWhole")
    assert await editor.say("Go") == "refusal"
    with pytest.raises(RequestError, match="bad request"):
        await editor.say("Go")

    server.script(
        Say("", Call("write_file", file_path="a", content="a"), Call("write_file", file_path="b", content="b"))
    )
    turn = asyncio.create_task(editor.say("Go"))
    await editor.asking.wait()
    await editor.agent.cancel(session_id=editor.id)
    assert await turn == "cancelled"

    turn = asyncio.create_task(editor.say("!echo ear''ly; sleep 60"))
    while not any("early" in json.dumps(update) for update in editor.updates("tool_call_update")):
        await asyncio.sleep(0.01)
    await editor.agent.cancel(session_id=editor.id)
    assert await turn == "cancelled"
    assert [call["status"] for call in editor.calls()] == ["failed"] * 3

    editor.asking.clear()
    server.script(Say("", Call("write_file", file_path="a", content="a")))
    turn = asyncio.create_task(editor.say("Go"))
    await editor.asking.wait()
    editor.writer.close()  # in the middle of a question; the fixture checks that the exit is clean
    with pytest.raises(ConnectionError):
        await turn


async def test_modes_plans_and_commands(editor, server, project):
    await editor.agent.set_session_mode(session_id=editor.id, mode_id="plan")
    plan = Call("use_tool", name="present_plan", arguments={"plan": "# Write a"})
    server.script(Say("", plan), Say("", Call("write_file", file_path="a", content="a\n")), Say("Done."))
    editor.answers = ["2"]
    await editor.say("Plan it")
    assert editor.asked[0][0].content[0].content.text == "# Write a" and (project / "a").exists()
    assert editor.updates("current_mode_update")[-1]["currentModeId"] == "autonomous"

    order = [json.dumps(message) for message in editor.messages if editor.id in json.dumps(message)]
    assert '"result"' in order[0]
    names = {one["name"] for one in editor.updates("available_commands_update")[0]["availableCommands"]}
    assert "rewind" in names and "exit" not in names
    for command, shown in {
        "/diff": "+a",
        "/copy": "```\nDone.",
        "/fork": "The fork is saved",
        "/clear": "another thread",
        "/login": "astrid login",
        "/exit": "close this thread",
        "/nonsense": "There is no command",
    }.items():
        assert await editor.say(command) == "end_turn" and shown in editor.text()
    editor.answers = ["0", "0", "yes"]
    await editor.say("/rewind")
    assert not (project / "a").exists() and "Your message was" in editor.text() and editor.calls()

    model = "openai/gpt-6.2-sol"
    chosen = await editor.agent.set_config_option(config_id="model", session_id=editor.id, value=model)
    assert chosen.config_options[1].current_value == model


async def test_a_question_is_a_form_where_there_are_forms(connect, server, project):
    editor = await connect(elicitation=schema.ElicitationCapabilities(form=schema.ElicitationFormCapabilities()))
    await editor.open(project)
    question = {"question": "Which?", "options": ["red", "green", "blue"], "several": True}
    server.script(Say("", Call("use_tool", name="ask_user", arguments=question)), lambda got: Say(got.results[-1]))
    editor.answers = [{"choice": ["0", "2"], "words": "dark"}]
    await editor.say("Ask")
    assert editor.text() == "The user chose: red\nThe user chose: blue\nThe user wrote: dark"


async def test_sessions_share_no_folder_trust_or_mode(connect, server, tmp_path, configure):
    configure('mode = "guided"')
    editor, ids = await connect(), {}
    for name, answer in (("trusted", "yes"), ("declined", "no")):
        (tmp_path / name / ".astrid").mkdir(parents=True)
        (tmp_path / name / ".astrid/config.toml").write_text('mode = "plan"\n')
        ids[name] = await editor.open(tmp_path / name)
        editor.answers = [answer]
        await editor.say("/cost")
        assert 'mode = "plan"' in editor.asked[-1][0].content[0].content.text
    server.respond = lambda got: (
        Say("Done.") if got.results else Say("", Call("write_file", file_path="a", content="a"))
    )
    await asyncio.gather(*(editor.say("Write", session=session) for session in ids.values()))
    assert [(tmp_path / name / "a").exists() for name in ids] == [False, True]
    assert {one.session_id for one in (await editor.agent.list_sessions()).sessions} == set(ids.values())


async def test_a_missing_key_asks_for_a_log_in(connect, project, monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("ASTRID_MODEL", "local/test")
    editor = await connect(auth=schema.AuthCapabilities(terminal=True))
    assert editor.hello.auth_methods[0].args == ["--login"]
    with pytest.raises(RequestError) as refused:
        await editor.open(project)
    assert refused.value.code == RequestError.auth_required().code


def test_hunks_give_back_both_texts():
    chance = random.Random(7)
    for _ in range(300):
        old, new = ("".join(chance.choices(["a", "@@ b", "-", "\\", "+ c", "\n", "\n"], k=4)) for _ in "12")
        for hunk in shown_diff(Diff("x, y", f"Move x to y\n{unified(old, new)}"), Path("/w")).get("content", ()):
            assert (hunk.path, hunk.old_text, hunk.new_text) == ("/w/y", old, new)


def test_acpx_drives_a_turn(node_program, server, project):
    server.script(Say("", Call("write_file", file_path="a.txt", content="hello\n")), Say("Written."))
    command = [node_program("acpx"), "--agent", "astrid acp", "--approve-all", "exec", "Write it"]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True, timeout=60, stdin=subprocess.DEVNULL)
    assert done.returncode == 0 and "Written." in done.stdout, done
    assert (project / "a.txt").read_text() == "hello\n"


async def test_the_editors_mcp_server_is_called_through_the_gate(connect, node_program, server, project):
    editor = await connect()
    env = [schema.EnvVariable(name="GREETING", value="from the editor")]
    everything = schema.McpServerStdio(name="all", command=node_program("mcp-server-everything"), args=[], env=env)
    await editor.open(project, mcp_servers=[everything, schema.AcpMcpServer(name="inner", server_id="1")])
    server.script(Say("", Call("use_tool", name="mcp__all__get-env", arguments={})), Say("Done."))
    editor.answers = ["once"]
    await editor.say("Look")
    assert "from the editor" in editor.calls()[0]["content"][0]["content"]["text"]
    assert len(editor.asked) == 1 and "inner is left out" in editor.text()


async def test_a_dollar_cap_needs_a_price_and_an_estimate_is_marked(connect, server, project, configure):
    configure("budget.session_usd = 5")
    editor = await connect()
    await editor.open(project)
    with pytest.raises(RequestError, match=r"\[prices\]"):
        await editor.agent.set_config_option(session_id=editor.id, config_id="model", value="openai/brand-new")
    server.script(Say("lost", error_midstream=True), Say("done"))
    await editor.say("go")
    assert editor.updates("usage_update")[-1]["cost"]["_meta"] == {"estimated": True}
    configure('model = "openai/brand-new"')
    with pytest.raises(RequestError, match=r"\[prices\]"):
        await editor.open(project)
