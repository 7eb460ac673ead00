"""What is entered is neither lost, nor run by mistake, nor kept with its secrets."""

import json
import threading

import pytest

from astrid import plugins
from astrid.frontends.tui.app import AgentCommand
from astrid.plugins.sessions.store import search
from astrid.protocol.messages import UserMessage
from astrid.runtime.options import Options
from astrid.runtime.session import Session
from astrid.storage.database import Database
from astrid.storage.sessions import SqliteEventStore
from tests.support.model import Say
from tests.support.screen import using
from tests.support.terminal import Terminal

LOOKALIKE = "!true\n" + "# note\n" * 12 + "touch RAN\n"
VALUE = "Zq8vLm2Xw9Rt4Kp7"
TOKEN = "ghp_" + "aB3dE5fG7hJ9kL1mN3pQ5rS7tU9vW1xY3zA5"


def kept(home):
    return b"".join(
        path.read_bytes() for path in home.rglob("prompts/*/*") if path.suffix in (".json", ".draft")
    ).decode("latin-1")


async def test_prose_stays_prose_and_what_is_pending_survives_quitting(server, project):
    hold = threading.Event()
    server.script(Say("Thinking", hold=hold), Say("First."), Say("Second."))
    async with using(project) as user:
        user.send("go")
        await user.sees("Thinking")
        user.paste(LOOKALIKE)
        user.press("enter")
        await user.sees("takes back")
        user.press("up")
        await user.until(lambda: user.draft.startswith("[Paste"))
        user.press("enter")
        await user.sees("takes back")
    hold.set()
    async with using(project) as user:
        await user.until(lambda: user.app.dock.draft.expanded == LOOKALIKE)
        user.press("enter")
        await user.sees("First.")
    async with using(project) as user:
        user.press("/")
        await user.sees("tab completes")  # the commands are loaded after the history
        user.press("backspace", "up")
        await user.until(lambda: user.draft.startswith("[Paste"))
        user.press("enter")
        await user.sees("Second.")
    assert not (project / "RAN").exists()


async def test_secrets_stay_out_of_attachments_history_drafts_titles_and_the_index(server, project, home):
    (project / ".env").write_text(f"DB_PASSWORD={VALUE}\n")
    (project / "log.txt").write_text(f"connecting with {VALUE} now\n")
    server.script(Say("One."), Say("Two."))
    async with using(project) as user:
        user.send(f"{TOKEN} see @log.txt ok")
        await user.sees("One.")
        assert "connecting with" in repr(server.requests) and VALUE not in repr(server.requests)
        user.send(f"try {VALUE}")
        await user.sees("Two.")
        log = SqliteEventStore(Database(home / ".astrid"), user.app.session.id, project)
        await log.fork()
        hits = [*await search(log.database, "see"), *await search(log.database, "try")]
        assert len(hits) == 4 and VALUE not in repr(hits) and TOKEN not in repr(hits)
        await log.database.close()
    async with using(project) as user:
        user.press(*f"unsent {VALUE}")
        await user.until(lambda: "unsent" in kept(home))
    assert "try" in kept(home) and VALUE not in kept(home)


async def test_catching_up_redacts_too(project, home):
    database = Database(home)
    log = SqliteEventStore(database, "a" * 12, project)
    await log.append("1", None, [UserMessage(f"use {VALUE}")], "", None)
    database.redact = lambda text: text.replace(VALUE, "hidden")
    assert await search(database, "hidden") and not await search(database, VALUE)
    log.release()
    await database.close()


@pytest.mark.parametrize("command", ["/plan build", "/review it"])
async def test_a_command_with_an_image_comes_back(server, project, command):
    async with using(project) as user:
        user.app.dock.draft.insert(command)
        user.app.dock.draft.attach(b"image")
        typed = user.draft
        user.press("enter")
        await user.sees("cannot take a pasted image")
        assert user.draft == typed and not server.requests


async def test_history_and_draft_follow_to_another_project(server, project, home, tmp_path):
    (other := tmp_path / "other").mkdir()
    server.script(Say("One."), Say("Two."))
    session = await Session.open(Options(other), plugins.load())
    session.send("hi")
    await session.wait()
    await session.close()
    async with using(project) as user:
        user.send(f"/resume {session.id}")
        await user.sees("One.")
        user.send("for other")
        await user.sees("Two.")
        user.press(*"unsent")
        await user.sees("unsent")
    (draft,) = home.rglob("*.draft")
    assert [one["text"] for one in json.loads(draft.with_name("history.json").read_text())] == ["for other"]


async def test_a_backslash_adds_a_line_and_a_question_mark_shows_the_keys(project):
    async with using(project) as user:
        user.press("?")
        await user.sees("search earlier prompts", "twice, quit")
        user.press(*"a\\", "enter", *"b?", "ctrl+d")
        await user.until(lambda: user.draft == "a\nb?" and "search earlier prompts" not in user.text)


def test_leaving_with_ctrl_d_after_clear_names_the_last_session(server, project):
    server.script(Say("Hello there."))
    with Terminal("hi", cwd=project) as terminal:
        terminal.wait_for("Hello there.")
        terminal.type("/clear\r")
        terminal.wait_until(lambda: "Hello there." not in terminal.text)
        terminal.type("\x04")
        terminal.wait_for("Ctrl+D again")
        terminal.type("\x04")
        assert terminal.wait_for_exit() == 0
        assert b"astrid --resume" in terminal.output


async def test_steering_a_sub_agent_with_an_image_comes_back(project):
    async with using(project) as user:
        user.app.dock.draft.attach(b"image")
        typed = user.draft
        user.app.entered.put_nowait(AgentCommand("send", "1", user.app.dock.take_draft()))
        await user.sees("A sub-agent cannot take a pasted image")
        assert user.draft == typed
