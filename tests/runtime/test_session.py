import pytest

from astrid import plugins
from astrid.frontends.common import is_command
from astrid.protocol.dialogs import Quit
from astrid.protocol.errors import SessionBusyError, UsageError
from astrid.protocol.events import Delta
from astrid.protocol.messages import Prefix
from astrid.runtime.session import Session
from tests.conftest import MODELS
from tests.support.model import Call, Say


async def test_a_resumed_session_is_whole(start, server, model):
    server.script(Say("looking", Call("list_directory"), reasoning="hmm"), Say("done", reasoning="so"), Say("again"))
    first = await start(model=model)
    await first.turn("the task")
    await first.command("/mode guided")
    before, stored = first.session.status, [entry for entry in first.entries if entry.id]
    await first.session.close()

    resumed = await start(latest=True)
    after = resumed.session.status
    assert (after.model, after.mode, after.usage) == (model, "guided", before.usage)
    assert await resumed.session.transcript() == stored
    assert (await resumed.turn()).stop == "done"
    assert server.requests[-1].system == server.requests[0].system


@pytest.mark.parametrize("other", [*MODELS.values(), "anthropic/claude-sonnet-5-6"])
async def test_the_model_can_change_after_a_reasoning_turn(start, server, model, other):
    server.script(Say("looking", Call("list_directory"), reasoning="private"), Say("done"), Say("again"))
    agent = await start(model=model)
    await agent.turn("the task")
    await agent.command(f"/model {other}")
    assert (await agent.turn()).stop == "done"
    last = server.requests[-1]
    assert other.endswith(last.model) and "the task" in last.user_text and "README.md" in last.results[0]
    assert len(agent.events(Prefix)) == len({model, other})
    assert other == model or "private" not in str(last.body)


async def test_a_session_that_is_open_can_only_be_forked(start, server):
    server.script(Say("one"), Say("two"))
    first = await start()
    await first.turn("the task")
    with pytest.raises(SessionBusyError, match="--fork"):
        await start(latest=True)
    fork = await start(latest=True, fork=True)
    await fork.turn("a second try")
    assert fork.session.id != first.session.id and "the task" in server.requests[-1].user_text
    assert "a second try" not in str(await first.session.transcript())


async def test_the_users_change_is_guarded_across_a_resume(start, server, project):
    overwrite = Call("write_file", file_path="README.md", content="mine")
    server.script(Say("", Call("read_file", file_path="README.md")), Say("read"), Say("", overwrite), Say("done"))
    first = await start(mode="guided")
    await first.turn()
    await first.session.close()
    (project / "README.md").write_text("the user's\n")
    await (await start(latest=True)).turn()
    assert (project / "README.md").read_text() == "the user's\n"


async def test_an_empty_reply_and_a_lone_surrogate_poison_nothing(start, server, model):
    server.script(Say(""), Say("fine"), Say("fine"))
    agent = await start(model=model)
    await agent.turn("caf\udce9")
    assert (await agent.turn()).stop == "done"


async def test_clear_and_resume_switch_sessions(start, server):
    server.script(Say("done"))
    agent = await start(mode="guided")
    await agent.turn("fix the parser")
    cleared = await Session.open((await agent.command("/clear")).options, plugins.load())
    assert (cleared.saved, cleared.status.mode) == (False, "guided")
    await cleared.close()
    await agent.session.close()

    fresh = await start()
    (choice,) = (await fresh.command("/resume")).choices
    assert choice.label == "fix the parser"
    assert (await fresh.command(choice.value)).options.resume == agent.session.id


async def test_commands_explain_themselves(start):
    agent = await start()
    assert "/resume" in (await agent.command("/help")).markdown
    assert "/model anthropic/claude-opus-5-6" in [choice.value for choice in (await agent.command("/model")).choices]
    assert await agent.command("/exit") == Quit()
    assert not is_command("/usr/bin/env is missing")
    with pytest.raises(UsageError, match="Did you mean `/resume`"):
        await agent.command("/resum")
    with pytest.raises(UsageError, match="plan, safe"):
        await agent.command("/mode yolo")


async def test_a_read_in_the_same_reply_does_not_excuse_overwriting_the_users_change(start, server, project):
    read = Call("read_file", file_path="README.md")
    server.script(
        Say("", read), Say("read"), Say("", read, Call("write_file", file_path="README.md", content="")), Say(".")
    )
    agent = await start(mode="guided")
    await agent.turn()
    (project / "README.md").write_text("the user's\n")
    await agent.turn()
    assert (project / "README.md").read_text() == "the user's\n"


async def test_the_shells_folder_survives_a_resume(start, server, project):
    (project / "lib").mkdir()
    server.script(Say("", Call("bash", command="cd lib")), Say("ok"), Say("", Call("bash", command="pwd")), Say("ok"))
    first = await start()
    await first.turn()
    await first.session.close()
    await (await start(latest=True)).turn()
    assert server.requests[-1].results[1] == str(project / "lib")


async def test_the_model_learns_how_far_an_interrupted_reply_got(start, server, model):
    server.script(Say("half a thought", stall=True), Say("done"))
    agent = await start(model=model)
    agent.session.send("go")
    await agent.until(Delta)
    agent.session.cancel()
    await agent.session.wait()
    await agent.turn()
    assert "interrupted your reply. You had written:\nhalf" in str(server.requests[-1].user_text)


async def test_an_unpriced_reply_does_not_lift_the_budget(start, server):
    server.respond = lambda _: Say("done")
    agent = await start(model="local/test", budget={"session_usd": 1e-9})
    await agent.turn()
    await agent.command("/model anthropic/claude-opus-5-6")
    assert [(await agent.turn()).stop for _ in range(2)] == ["done", "budget"]
