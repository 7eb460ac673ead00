"""Several clients on one host, each through JSON."""

import asyncio

import pytest

from astrid.host.client import LocalHost
from astrid.protocol.dialogs import ChecklistDialog, PickDialog, Reload
from astrid.protocol.errors import MissingKeyError, UsageError
from astrid.protocol.events import Answer, Approval, CallOutput, Entry, Picked, Settled
from astrid.protocol.messages import Reply, UserMessage
from astrid.protocol.requests import (
    CancelTurn,
    OpenSession,
    Respond,
    RunCommand,
    SendMessage,
    SessionOptions,
    TakeBack,
    WaitForTurn,
)
from astrid.protocol.updates import Cursor, SessionClosed, Snapshot, TakenBack, ToolInfo, TranscriptReplaced
from tests.support.json_client import JsonClient
from tests.support.model import Call, Say


class Watcher(JsonClient):
    """Keeps the updates, with each entry's event in its place."""

    async def watch(self, after=None):
        self.updates, self._news = [], asyncio.Event()
        self.snapshot = await self.attach(after, self._keep)
        return self

    def _keep(self, update):
        self.updates.append(update.event if isinstance(update, Entry) else update)
        self._news.set()

    def got(self, kind):
        return [update for update in self.updates if isinstance(update, kind)]

    async def until(self, kind):
        async with asyncio.timeout(60):
            while not self.got(kind):
                self._news.clear()
                await self._news.wait()
        return self.got(kind)[0]

    async def turn(self, text):
        await self.request(SendMessage(text))
        return (await self.request(WaitForTurn())).outcome


def said(snapshot):
    return [entry.event.text for entry in snapshot.entries if isinstance(entry.event, UserMessage | Reply)]


@pytest.fixture
async def join(project):
    host, clients = LocalHost(), []

    async def join(after=None):
        clients.append(Watcher(host.connect("test")))
        return await clients[-1].watch(after)

    yield join
    for client in clients:
        await client.close()


@pytest.fixture
async def first(join, project):
    client = await join()
    await client.request(OpenSession(SessionOptions(project)))
    return client


async def test_the_first_answer_wins_and_a_late_client_sees_the_open_approval(first, join, server, project):
    server.script(Say("", Call("write_file", file_path="a.txt", content="a")), Say("Written."))
    await first.request(SendMessage("write it"))
    approval = await first.until(Approval)
    second = await join()
    assert [entry.event for entry in second.snapshot.asked] == [approval] and second.snapshot.session.status.busy
    await second.request(Respond(approval.id, Answer("once")))
    await first.request(Respond(approval.id, Answer(None)))
    assert (await first.request(WaitForTurn())).outcome.stop == "done"
    assert (project / "a.txt").read_text() == "a"
    assert first.got(Settled) == second.got(Settled) == [Settled(approval.id)]
    assert [reply.text for reply in second.got(Reply)] == ["Written."]
    assert (await join()).snapshot.asked == ()


async def test_the_choice_to_stop_asking_holds_only_for_what_a_terminal_asks_for(server, project):
    host = LocalHost()
    terminal, chat = [await Watcher(host.connect(name)).watch() for name in ("terminal", "telegram")]
    try:
        await terminal.request(OpenSession(SessionOptions(project, interactive=True)))
        for name in "abc":
            server.script(Say("", Call("write_file", file_path=name, content="")), Say("Done."))
        await terminal.request(SendMessage("a"))
        if not (first := await terminal.until(Approval)).offers_to_stop_asking:
            pytest.skip("needs the full sandbox")
        await terminal.request(Respond(first.id, Answer("once", stop_asking=True)))
        await terminal.request(WaitForTurn())
        chat.updates.clear()
        await chat.request(SendMessage("b"))
        await chat.request(Respond((await chat.until(Approval)).id, Answer(None)))
        await chat.request(WaitForTurn())
        await terminal.turn("c")
        assert [(project / name).exists() for name in "abc"] == [True, False, True]
    finally:
        await chat.close()
        await terminal.close()


async def test_a_cursor_skips_what_the_client_has(first, join, server):
    server.script(Say("One."), Say("Two."))
    await first.turn("one")
    snapshot = (await join()).snapshot
    cursor = Cursor(snapshot.session.id, snapshot.entries[-1].id)
    await first.turn("two")
    snapshot = (await join(cursor)).snapshot
    assert snapshot.continues and said(snapshot) == ["two", "Two."]


async def test_a_cursor_of_another_session_skips_nothing(first, join, server):
    server.script(Say("One."), Say("Two."))
    await first.turn("one")
    snapshot = (await join()).snapshot
    cursor = Cursor(snapshot.session.id, snapshot.entries[-1].id)
    await first.request(RunCommand("/clear"))
    await first.turn("two")
    snapshot = (await join(cursor)).snapshot
    assert not snapshot.continues and said(snapshot) == ["two", "Two."]


async def test_a_late_client_sees_the_running_call(join, server, project):
    first = await join()
    await first.request(OpenSession(SessionOptions(project, {"mode": "autonomous"})))
    server.script(Say("", Call("bash", command="echo begun; sleep 600")))
    await first.request(SendMessage("run it"))
    await first.until(CallOutput)
    started, output = (entry.event for entry in (await join()).snapshot.in_progress)
    assert (started.title, output.text) == ("echo begun; sleep 600", "begun\n")
    await first.request(CancelTurn())
    await first.request(WaitForTurn())
    assert (await join()).snapshot.in_progress == ()


async def test_a_switch_closes_the_dialogs_of_other_clients(first, join):
    second = await join()
    command = asyncio.create_task(first.request(RunCommand("/mode")))
    await first.until(PickDialog)
    await second.request(RunCommand("/clear"))
    assert await command is None


async def test_a_closed_client_cannot_keep_the_session_open(first, join, server):
    server.script(Say("One."))
    await first.turn("one")
    second = await join()
    await second.close()
    with pytest.raises(UsageError, match="closed"):
        await second.request(CancelTurn())
    await first.close()
    assert first.got(SessionClosed)


async def test_a_late_client_gets_the_warnings_so_far(join, project):
    await (await join()).request(OpenSession(SessionOptions(project, unrestricted=True)))
    assert any("Unrestricted" in entry.event.text for entry in (await join()).snapshot.warnings)


async def test_a_dialog_is_for_the_client_that_ran_the_command(first, join):
    second = await join()
    command = asyncio.create_task(first.request(RunCommand("/mode")))
    dialog = await first.until(PickDialog)
    await second.request(Respond(dialog.id, Picked(words="/mode autonomous")))
    with pytest.raises(UsageError, match="one of its choices"):
        await first.request(Respond(dialog.id, Picked(words="/exit")))
    assert (await first.watch()).snapshot.dialogs == (dialog,) and (await join()).snapshot.dialogs == ()
    await first.request(Respond(dialog.id, Picked(words="/mode plan")))
    await command
    assert (await join()).snapshot.session.status.mode == "plan" and not second.got(PickDialog)


async def test_a_switch_takes_every_client_along_and_the_last_one_closes(first, join, server):
    server.script(Say("One."), Say("Two."))
    await first.turn("one")
    second = await join()
    old = second.snapshot.session.id
    await first.request(RunCommand("/clear"))
    assert (await second.until(Snapshot)).session.id != old and old in second.got(SessionClosed)[0].farewell
    await first.close()
    assert (await second.turn("two")).stop == "done" and second.got(Reply)[0].text == "Two."
    await second.close()
    assert len(second.got(SessionClosed)) == 2


async def test_an_error_keeps_its_class_and_exit_code(join, project, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    with pytest.raises(MissingKeyError) as raised:
        await (await join()).request(OpenSession(SessionOptions(project, {"model": "anthropic/claude-opus-5-6"})))
    assert raised.value.exit_code == 2


async def test_every_client_gets_the_transcript_that_a_rewind_leaves(first, join, server):
    server.script(Say("One."), Say("Two."))
    await first.turn("one")
    await first.turn("two")
    second = await join()
    command = asyncio.create_task(first.request(RunCommand("/rewind 2 both")))
    await first.request(Respond((await first.until(ChecklistDialog)).id, Picked()))
    assert await command == Reload("two")
    replaced = await second.until(TranscriptReplaced)
    assert [entry.event.text for entry in replaced.entries if isinstance(entry.event, UserMessage)] == ["one"]
    assert first.got(TranscriptReplaced) == [replaced]


async def test_the_snapshot_describes_each_tool(first, join):
    assert (await join()).snapshot.session.tools["bash"] == ToolInfo("Run", "execute")


async def test_unread_messages_go_back_to_whoever_sent_each(join, project, server):
    one, two = await join(), await join()
    await one.request(OpenSession(SessionOptions(project)))
    server.script(Say("", Call("write_file", file_path="a.txt", content="a")))
    await one.request(SendMessage("go"))
    await one.until(Approval)
    for client, text in ((one, "first"), (two, "second")):
        await client.request(SendMessage(text))
    assert await one.request(TakeBack()) == ["first"]
    await one.request(SendMessage("third"))
    await one.request(CancelTurn())
    await one.request(WaitForTurn())
    assert [one.got(TakenBack), two.got(TakenBack)] == [[TakenBack(("third",))], [TakenBack(("second",))]]
