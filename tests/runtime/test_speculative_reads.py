import asyncio
import os
import threading

import pytest

from astrid.protocol.events import Approval, CallStarted
from astrid.protocol.messages import Reply, ToolResult
from astrid.runtime.gate import SpeculativeReads
from tests.support.model import Call, Say


async def feed(pipe, text):
    """Returns only once a command has opened the pipe to read it."""
    await asyncio.wait_for(asyncio.to_thread(pipe.write_text, text), 30)


@pytest.fixture
def pipe(project):
    os.mkfifo(project / "pipe")
    return project / "pipe"


@pytest.fixture
def attempts(monkeypatch):
    """For each call that a model streams, the tasks that try to start it early."""
    attempts, start = asyncio.Queue(), SpeculativeReads.start

    def watched(reads, call):
        before = asyncio.all_tasks()
        start(reads, call)
        attempts.put_nowait(asyncio.all_tasks() - before)

    monkeypatch.setattr(SpeculativeReads, "start", watched)
    return attempts


async def test_a_read_runs_while_the_model_still_writes_and_is_shown_after(start, server, model, pipe):
    hold = threading.Event()
    server.script(Say("", Call("bash", command="cat pipe"), hold_end=hold), Say("Done."))
    driver = await start(model=model)
    driver.session.send("go")
    await feed(pipe, "early")
    assert not driver.events(Reply | CallStarted)
    hold.set()
    await driver.session.wait()
    assert server.requests[-1].results == ["early"] and len(driver.events(CallStarted)) == 1


async def test_nothing_starts_early_behind_a_change_or_an_approval(start, server, model, project, attempts):
    hold = threading.Event()
    write, read = Call("write_file", file_path="README.md", content="new"), Call("read_file", file_path="README.md")
    server.script(Say("", Call("read_file", file_path="../outside"), write, read, hold_end=hold), Say("Done."))
    driver = await start(model=model, mode="guided")
    driver.answers = [None]
    driver.session.send("go")
    async with asyncio.timeout(30):
        for _ in range(3):
            await asyncio.wait(await attempts.get())
    assert not driver.events(Approval) and (project / "README.md").read_text() != "new"
    hold.set()
    await driver.session.wait()
    assert driver.statuses == ["denied", "ok", "ok"] and "new" in server.requests[-1].results[-1]


@pytest.mark.parametrize(("fault", "statuses"), [({"cut": True}, []), ({"finish": "output_limit"}, ["skipped"])])
async def test_an_early_read_of_a_void_reply_leaves_no_trace(start, server, pipe, fault, statuses):
    hold = threading.Event()
    server.script(Say("", Call("bash", command="cat pipe"), hold_end=hold, **fault), Say("Done."))
    driver = await start()
    driver.session.send("go")
    await feed(pipe, "early")
    hold.set()
    assert (await driver.session.wait()).stop == "done"
    assert driver.statuses == statuses and not driver.events(CallStarted)
    assert "early" not in str(driver.events(ToolResult))


async def test_cancelling_ends_a_command_that_started_early(start, server, pipe):
    server.script(Say("", Call("bash", command="cat pipe"), hold_end=threading.Event()))
    driver = await start()
    driver.session.send("go")
    with await asyncio.to_thread(open, pipe, "wb", 0) as writer:
        driver.session.cancel()
        assert (await driver.session.wait()).stop == "cancelled"
        with pytest.raises(BrokenPipeError):
            writer.write(b"anybody?")


async def test_a_grant_that_is_revoked_while_the_reply_streams_no_longer_counts(start, server, project, attempts):
    hold = threading.Event()
    server.script(Say("", Call("bash", command="touch made"), hold_end=hold), Say("Done."))
    driver = await start(mode="safe")
    driver.answers = [None]
    await driver.session.grants.add(["bash(touch *)"], "workspace")
    driver.session.send("go")
    await asyncio.wait(await asyncio.wait_for(attempts.get(), 30))
    await driver.session.grants.revoke("bash(touch *)", "workspace")
    hold.set()
    await driver.session.wait()
    assert driver.statuses == ["denied"] and not (project / "made").exists()
