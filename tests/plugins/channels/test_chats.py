"""Chats, from a channel's messages to real sessions and back."""

import asyncio
import io
import json
import re
import threading
import time

import pytest
from PIL import Image

from astrid.host.client import LocalHost
from astrid.plugins.channels import inbox, outbox, pairing, prompts
from astrid.plugins.channels.channel import PermanentError, TemporaryError
from astrid.protocol import requests
from astrid.protocol.errors import UsageError
from astrid.protocol.events import Option, Picked, Question
from astrid.protocol.messages import Diff
from tests.support.model import Call, Say

WRITE = Call("write_file", file_path="new.txt", content="fresh line\n")
PLAN = Call("use_tool", name="present_plan", arguments={"plan": "# Tidy up\nStep one."})


async def all_closed(phone):
    async with asyncio.timeout(30):
        while await phone.sessions.live():
            await asyncio.sleep(0.02)


async def test_strangers_get_few_codes_and_reach_nothing(phone, server):
    await phone.write("in a group", "eve", chat="team", group=True)
    for sender in ("a", "a", "b", "c", "d"):
        await phone.write("private words", sender, images=("photo",))
    codes = [re.search("approve (.*)`", (await phone.hear("not paired", sender)).text)[1] for sender in "abc"]
    assert all(re.fullmatch("[A-Z0-9]{8}", code) for code in codes) and len(set(codes)) == 3
    assert await phone.database.run(outbox.waiting_chats) in ([], ["c"])
    assert sorted(it.chat for it in phone.channel.sent) == ["a", "b", "c"]
    assert (phone.sessions.opened, phone.channel.downloads, server.requests) == ([], [], [])
    assert not any(b"private words" in file.read_bytes() for file in phone.folder.glob("channel.db*"))


async def test_a_code_lasts_an_hour(phone, monkeypatch):
    code = re.search("`(.{8})`", (await phone.ask("hello", "not paired")).text)[1]
    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    assert await phone.database.run(pairing.approve, code, False) is None
    assert code not in (await phone.ask("hello", "not paired")).text


async def test_the_pair_command(phone, astrid):
    code = re.search("`(.{8})`", (await phone.ask("hi", "not paired", sender_name="Ada\nroot")).text)[1]

    async def pair(*words):
        return await asyncio.to_thread(astrid, "pair", *words)

    assert re.search(rf"phone +ada +code {code}, 60 min left +Ada root", (await pair("list")).stdout)
    assert (await pair("approve", "WRONG234")).returncode == 2
    assert "as an owner" in (await pair("approve", code.lower(), "--owner")).stdout
    await phone.hear("You are paired")
    await phone.ask("/help", "/follow")
    assert (await pair("revoke", "ada")).stdout == "Revoked ada on phone.\n"
    await phone.ask("/help", "not paired")


async def test_a_chat_is_one_session_across_restarts_and_idle_times(phone, server):
    await phone.pair()
    Image.new("RGB", (4, 4)).save(picture := io.BytesIO(), "PNG")
    phone.channel.images["photo"] = picture.getvalue()
    server.script(Say("Looking.", Call("read_file", file_path="README.md")), Say("One."), Say("Two."), Say("Three."))
    await phone.ask("kumquat", "One.", images=("photo",))
    assert phone.texts()[-2:] == ["Looking.", "One."] and len(server.requests[0].images) == 1
    await phone.stop()
    phone.start(idle_seconds=0.05)
    await phone.write("kumquat", id="1")  # the service delivers it again
    await phone.ask("second", "Two.")
    await all_closed(phone)
    await phone.ask("third", "Three.")
    assert len(server.requests) == 4 and str(server.requests[-1].body).count("kumquat") == 1
    assert not phone.sessions.opened[0].resume and all(it.resume for it in phone.sessions.opened[1:])
    assert [phone.texts().count(text) for text in ("One.", "Two.")] == [1, 1]


async def test_an_approval_is_redacted_bound_audited_and_used_once(phone, server, project, home):
    await phone.pair()
    await phone.pair("bob")
    (project / ".env").write_text("DATABASE_PASSWORD=plum-orchard-2291\n")
    (project / "new.txt").write_text("old\nplum-orchard-2291\n")
    edit = Call("edit_file", file_path="new.txt", old_string="old", new_string="fresh line")
    server.script(
        Say("", Call("read_file", file_path="new.txt")), Say("", edit), Say("", Call("bash", command="touch b"))
    )
    server.script(Say("Over."))
    asked = await phone.ask("go", "Allow")
    assert "+fresh line" in asked.text and "plum" not in asked.text and "masked" in asked.text
    assert [button.label for button in asked.buttons] == ["Allow once", "Deny"]
    allow = asked.buttons[0].command
    await phone.ask(allow, "no longer", "bob")  # it was not asked in his chat
    await phone.ask(allow, "Allowed once")
    second = await phone.hear("touch b")
    await phone.ask(allow, "no longer")
    await phone.ask("yes", "no longer", reply_to=asked.key)
    await phone.ask("not now", "Denied", reply_to=second.key)
    await phone.hear("Over.")
    assert (project / "new.txt").read_text().startswith("fresh") and not (project / "b").exists()
    assert "not now" in server.requests[-1].results[-1]
    audit = (home / ".astrid/audit/log.jsonl").read_text().splitlines()
    assert len([line for line in audit if "channel phone" in line and "sender ada" in line]) == 2


async def test_revoking_stops_the_work_and_its_open_approval(phone, server, project):
    await phone.pair()
    server.script(Say("", WRITE))
    asked = await phone.ask("go", "Allow")
    await phone.revoke("ada")
    await phone.ask(asked.buttons[0].command, "not paired")
    await all_closed(phone)
    assert not (project / "new.txt").exists() and "not paired" in phone.texts()[-1]


async def test_in_a_group_only_paired_senders_are_heard(phone, server, project):
    await phone.pair(owner=True)
    await phone.pair("bob")
    team = {"chat": "team", "group": True}
    server.script(Say("", WRITE), Say("Fine."))
    await phone.write("from a stranger", "eve", **team)
    asked = await phone.ask("go", "Allow", "bob", sender_name="Bob", **team)
    await phone.ask("/sessions", "Only an owner", **team)
    await phone.ask("a late wish", "once you have answered", "bob", **team)
    await phone.ask("an owner's wish", "once you have answered", **team)
    await phone.revoke("bob")
    for sender in ("eve", "bob"):
        await phone.write(asked.buttons[0].command, sender, **team)
    await phone.ask(asked.buttons[1].command, "Denied", **team)
    await phone.hear("Fine.", "team")
    assert [str(server.requests[-1].body).count(words) for words in ("a late wish", "s wish")] == [0, 1]
    assert "Bob: go" in server.requests[0].user_text and "stranger" not in str(server.requests[-1].body)
    assert not (project / "new.txt").exists()


async def test_a_chat_has_only_its_few_commands(phone, server, project):
    await phone.pair()
    await phone.ask("!touch made", "cannot run commands")
    for command in ("/mode autonomous", "/MODE autonomous", " /permissions allow bash", "/resume", "/plan"):
        await phone.ask(command, "does not work in a chat")
    await phone.ask("/follow a", "Only an owner")
    await phone.ask("", "is encrypted", problem="This room is encrypted.")
    await phone.ask("/stop", "Nothing is running")
    assert phone.sessions.opened == []
    await phone.ask("/status\n/mode autonomous", "**mode:** safe")
    await phone.ask("/cost", "$")
    server.script(Say("", WRITE), Say("Written with the-bot-has-this-token."))
    await phone.ask((await phone.ask("go", "Allow")).buttons[0].command, "Written")
    await phone.ask("/diff", "```diff")
    assert "the-bot" not in str(phone.texts()) and not (project / "made").exists()


async def test_pause_holds_the_next_step_and_stop_returns_what_was_not_read(phone, server):
    await phone.pair()
    first, second = threading.Event(), threading.Event()
    server.script(Say("Step one.", Call("read_file", file_path="README.md"), hold=first), Say("Never.", hold=second))
    await phone.write("go")
    while not server.requests:
        await phone.ask("/status", "mode")
    await phone.ask("/pause", "pauses")
    first.set()
    await phone.hear("Step one.")
    for _ in range(3):
        await phone.ask("/cost", "$")
    assert len(server.requests) == 1
    await phone.ask("/continue", "Going on")
    while len(server.requests) < 2:
        await phone.ask("/status", "mode")
    await phone.write("an afterthought")
    await phone.ask("/stop", "Interrupted")
    assert "an afterthought" in (await phone.hear("was not read")).text
    assert await phone.database.run(inbox.unfinished) == []


async def test_a_plan_goes_on_in_the_mode_that_the_session_had(phone, server, configure):
    configure('mode = "guided"')
    await phone.pair()
    server.script(
        Say("", Call("enter_plan_mode", reason="It is big.")), Say("", PLAN), Say("", PLAN), Say("Carried out.")
    )
    await phone.ask("1", "Answered", reply_to=(await phone.ask("go", "Switch to plan mode")).key)
    plan = await phone.hear("Step one.")
    await phone.ask(plan.buttons[0].command.replace("approve", "answer") + " 3", "Sent back")  # 3 would be autonomous
    await phone.ask("yes", "Approved, in guided", reply_to=(await phone.hear("Step one.")).key)
    await phone.hear("Carried out.")
    await phone.ask("/status", "**mode:** guided")


async def test_a_chat_cannot_leave_a_configured_plan_mode(phone, server, configure):
    configure('mode = "plan"')
    await phone.pair()
    server.script(Say("", PLAN))
    plan = await phone.ask("go", "Step one.")
    await phone.ask(plan.buttons[0].command.replace("deny", "approve"), "cannot loosen")
    await phone.ask("/status", "**mode:** plan")


@pytest.mark.parametrize(
    ("words", "several", "expected"),
    [("2", False, (1,)), ("2, 1", True, (0, 1)), ("1 2", False, None), ("0", False, None), ("3", True, None)],
)
def test_numbers_pick_options(words, several, expected):
    question = Question("id", "Which?", (Option("a"), Option("b")), several=several)
    if expected:
        assert prompts.answer(question, "answer", words, None)[0] == Picked(expected)
    else:
        with pytest.raises(UsageError, match="from 1 to 2"):
            prompts.answer(question, "answer", words, None)


def test_a_long_diff_says_how_much_is_left_out():
    shown = prompts.show_diff("a", Diff("a", "+```\n" * 10), room=12)
    assert "````diff\n+```\n+```\n````" in shown and "8 more lines" in shown


async def test_the_owner_follows_a_terminals_session(phone, server, project):
    await phone.pair(owner=True)
    terminal = LocalHost().connect("terminal")
    await terminal.request(requests.OpenSession(requests.SessionOptions(project)))
    session = (await terminal.attach(None, lambda _: None)).session.id
    server.script(Say("Old news."), Say("Chatter.", WRITE), Say("Written."), Say("Hello, phone."))
    await terminal.request(requests.SendMessage("earlier"))
    await terminal.request(requests.WaitForTurn())
    await phone.ask("/sessions", session)
    await phone.ask(f"/follow {session[:6]}", "Following")
    await terminal.request(requests.SendMessage("write"))
    asked = await phone.hear("Allow")
    await phone.stop()
    phone.start()
    await phone.ask(asked.buttons[0].command, "Written.")
    await phone.ask("from my phone", "Hello, phone.")
    await terminal.close()
    await phone.hear("It has ended")
    heard = " ".join(phone.texts())
    assert heard.count("**Allow") == 1 and "Old news" not in heard and "Chatter" not in heard
    assert (project / "new.txt").exists() and phone.sessions.opened == []


@pytest.mark.parametrize("reply", [Say("Private words."), Say("", WRITE)])
async def test_a_chat_that_gains_a_reader_gets_nothing_more_of_a_followed_session(phone, server, project, reply):
    await phone.pair(owner=True)
    terminal = LocalHost().connect("terminal")
    await terminal.request(requests.OpenSession(requests.SessionOptions(project)))
    session = (await terminal.attach(None, lambda _: None)).session.id
    server.script(Say("Hello."), reply)
    await terminal.request(requests.SendMessage("earlier"))
    await terminal.request(requests.WaitForTurn())
    await phone.ask(f"/follow {session}", "Following")
    before = len(phone.texts())
    phone.channel.shared.add("ada")
    await terminal.request(requests.SendMessage("go on"))
    note = await phone.hear("stopped following")
    await terminal.close()
    assert phone.texts()[before:] == [note.text]


async def test_a_queued_message_outlasts_a_restart(phone, server):
    await phone.pair()
    server.script(Say("", WRITE), Say("Got it."))
    asked = await phone.ask("go", "Allow")
    await phone.ask("one more thing", "once you have answered")
    await phone.stop()
    phone.start()
    await phone.hear("Got it.")
    await phone.ask(asked.buttons[0].command, "no longer")
    assert str(server.requests[-1].body).count("one more thing") == 1


async def test_a_session_with_a_wakeup_stays_open_for_its_chat(phone, server, astrid):
    await phone.pair()
    remind = Call("use_tool", name="schedule_wakeup", arguments={"delay": "1h", "prompt": "Tea."})
    server.script(Say("", remind), Say("I will."))
    await phone.ask("remind me", "I will.")
    await phone.ask("/help", "/stop")
    await phone.stop()
    phone.start(idle_seconds=0.001)
    for _ in range(3):
        await phone.ask("/help", "/stop")
        assert len(await phone.sessions.live()) == 1
    listed = await asyncio.to_thread(astrid, "schedule", "list", "--json")
    await asyncio.to_thread(astrid, "schedule", "remove", json.loads(listed.stdout)[0]["name"])
    await all_closed(phone)


async def test_a_mention_attaches_nothing_that_needs_an_approval(phone, server, project, home):
    await phone.pair()
    (home / "diary.txt").write_text("quince\n")
    (project / "notes.txt").write_text("medlar\n")
    server.script(Say("Read."))
    await phone.ask(f"see @{home}/diary.txt and @notes.txt", "Read.")
    assert [word in str(server.requests[0].body) for word in ("quince", "medlar")] == [False, True]
    await phone.hear("was not attached")


async def test_text_that_is_not_unicode_stops_nothing(phone, server):
    await phone.ask("hi", "not paired", "eve", sender_name="\ud83d")
    await phone.pair()
    server.script(Say("Read."))
    await phone.ask("half \ud83d", "Read.")


async def test_a_message_that_crashes_the_channels_code_is_dropped(phone):
    await phone.pair()
    phone.channel.refuse = lambda message: "/stop" in message.text and RecursionError()
    await phone.write("/help")
    await phone.ask("/stop", "Nothing is running")
    assert "RecursionError" in phone.log[-1]


async def test_stop_ends_background_jobs(phone, server, configure):
    configure('mode = "autonomous"')
    await phone.pair()
    server.script(Say("", Call("bash", command="sleep 600", background=True)), Say("Started."), Say("Noted."))
    await phone.ask("go", "Started.")
    await phone.ask("/stop", "jobs have been stopped")
    await phone.ask("/stop", "Nothing is running")


async def test_replies_wait_out_an_outage_and_no_part_is_repeated(phone, server):
    await phone.pair()
    channel, channel.part_length = phone.channel, 4
    channel.refuse = lambda message: message.text == "bbbb" and TemporaryError("It is down.", retry_after=900)
    server.script(Say("aaaabbbbcccc"), Say("bad!"), Say("good"))
    await phone.write("go")
    await channel.until(lambda: channel.failures)
    await phone.stop()
    channel.refuse = lambda message: message.text == "bad!" and PermanentError("It is refused.")
    phone.start()
    resent = await phone.hear("bbbb")
    await phone.write("again")
    await channel.until(lambda: channel.failures[1:])
    await phone.ask("and again", "good")
    assert resent.key == channel.failures[0].key and phone.texts()[2:] == ["aaaa", "bbbb", "cccc", "good"]
    assert phone.log == ["It is down. Trying again in 900 s.", "A message to chat ada was dropped: It is refused."]


async def test_the_outbox_is_bounded(phone):
    def fill(db):
        for number in range(outbox.MOST_WAITING + 50):
            outbox.add(db, "ada", outbox.Message(str(number), f"<{number}>"))

    await phone.stop()
    await phone.database.run(fill)
    phone.start()
    await phone.hear("<249>")
    assert "were dropped" in phone.texts()[0] and phone.texts()[1:] == [f"<{number}>" for number in range(51, 250)]


async def test_an_approvals_reasons_and_the_diff_command_are_redacted(phone, server, project):
    await phone.pair()
    (project / ".env").write_text("DATABASE_PASSWORD=plum-orchard-2291\n")
    server.script(
        Say("", Call("write_file", file_path="plum-orchard-2291", content="plum-orchard-2291\n")), Say("Over.")
    )
    await phone.ask((await phone.ask("go", "Allow")).buttons[0].command, "Over.")
    await phone.ask("/diff", "created")
    assert not [text for text in phone.texts() if "orchard" in text]
