"""The dashboard over the app, with other sessions behind real sockets."""

import asyncio
import contextlib
import threading
import time

import pytest

from astrid.frontends.overview import overview_text
from astrid.frontends.tui.dock import READING_SECONDS
from astrid.host import sessions
from astrid.host.address import listening
from astrid.host.client import LocalHost
from astrid.protocol import requests
from astrid.protocol.events import Answer
from astrid.protocol.requests import SessionOptions, SessionSummary
from tests.support.model import Call, Say
from tests.support.screen import using
from tests.support.terminal import Terminal


def write(name):
    return Say("I will write it.", Call("write_file", file_path=name, content=f"text of {name}"))


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("astrid.frontends.tui.dashboard.screen.REFRESH_SECONDS", 0.1)


@contextlib.asynccontextmanager
async def beside(project, task):
    """The dashboard, and the client of another session that was given the task."""
    other = LocalHost().connect("other")
    await other.request(requests.OpenSession(SessionOptions(project)))
    await other.request(requests.SendMessage(task))
    try:
        async with using(project) as user:
            await user.sees("safe")
            user.press("ctrl+t")
            yield user, other
    finally:
        await other.close()


def summary(number, title, state="closed", **more):
    facts = {"workspace": "/code/shop", "branch": "main", "cost_usd": 0.42 * number, "schedule": ""} | more
    moment = time.time() - 3600 * number - 60
    return SessionSummary(f"{number:012x}", title=title, created=moment, updated=moment, state=state, **facts)


@pytest.fixture
def listed(monkeypatch):
    found = [
        summary(1, "Upgrade the payment client", "needs_you", activity="pip install stripe==12", worktree="main-3fa1"),
        summary(2, "Find why checkout is slow on large baskets", "working", activity="pytest tests/checkout -q"),
        summary(3, "Fix [bold]the[/] \x1b[31m登录 page", activity="Fixed.", receipt="2 files changed", exit_code=0),
        summary(4, "Port the docs", workspace="/code/site", activity="The budget is used up.", exit_code=3),
    ]

    async def overview(limit=-1, warn=None):
        return found[:limit] if limit > 0 else list(found)

    monkeypatch.setattr(sessions, "overview", overview)
    return found


@pytest.mark.parametrize("size", [(80, 24), (160, 45)])
async def test_it_looks_as_it_should(project, listed, size):
    async with using(project, size) as user:
        await user.sees("safe")
        user.send("/dashboard")
        await user.sees("Port the docs", "r answer", "1 working")
        await user.pilot.pause()
        user.check_snapshot("dashboard", user.text + "\n")


async def test_the_selection_follows_its_session_and_old_ones_can_be_found(project, listed):
    listed += [summary(number, f"old task {number}") for number in range(5, 5001)]
    async with using(project) as user:
        await user.sees("safe")
        user.press("ctrl+t")
        await user.sees("Done 4,998")
        user.press("down")
        await user.sees("▸ ● Find why")
        listed[1] = summary(2, "Find why", exit_code=0)
        await user.sees("▸ ✓ Find why", "Done 4,999")
        user.press("slash")
        await user.sees("Filter")
        user.send("task 4321")
        await user.sees("▸ · old task 4321")


async def test_the_users_own_keys_work_here_too(project, listed, configure):
    configure('keys = { dashboard = "f2", down = "f3" }')
    async with using(project) as user:
        await user.sees("safe")
        user.press("f2")
        await user.sees("▸ ? Upgrade")
        user.press("f3")
        await user.sees("▸ ● Find why")
        user.press("f2")
        await user.sees("safe")


async def test_an_open_session_is_listed_however_low_the_limit(project, server):
    server.script(Say("Hello."))
    async with using(project) as user:
        user.send("greet")
        await user.sees("Worked for")
        assert [one.title for one in await sessions.overview(limit=0)] == ["greet"]


async def test_the_groups_as_text(listed):
    lines = (await overview_text()).splitlines()
    assert [line for line in lines if not line.startswith(" ")] == ["Needs you (1)", "Working (1)", "Done (2)"]
    assert "    Receipt: 2 files changed" in lines


async def test_an_approval_shows_its_diff_and_typed_ahead_keys_do_not_answer_it(project, server):
    server.script(write("a.txt"), Say("Written."), Say("Welcome."))
    async with beside(project, "make a file") as (user, _):
        await user.sees("Needs you 1", "Create a.txt?")
        user.press("r")
        await user.sees("text of a.txt", "I will write it.", "▸ 1 Yes")
        await asyncio.sleep(READING_SECONDS)
        user.press(*"yes")
        await user.sees("yes")
        assert not (project / "a.txt").exists()
        user.answer("y")
        await user.sees("Done 1", "Written.")
        assert (project / "a.txt").exists()
        user.press("m")
        await user.sees("To make a file")
        user.send("thanks")
        await user.sees("Welcome.")


async def test_an_answer_never_applies_to_a_later_approval(project, server):
    server.script(write("a.txt"), write("b.txt"))
    async with beside(project, "make files") as (user, other):
        await user.sees("Needs you 1")
        user.press("r")
        await user.sees("▸ 1 Yes")
        (asked,) = (await other.attach(None, lambda _: None)).asked
        await other.request(requests.Respond(asked.event.id, Answer(None)))
        await user.sees("answered elsewhere", "b.txt")
        user.answer("y")
        await user.sees("Needs you 1")
        assert not (project / "b.txt").exists()
        user.press("x")
        await user.sees("Stop this session?")
        user.answer("y")
        await user.sees("Stopped.", "Done 1")


def test_opening_another_session_leaves_this_one_at_work(astrid, server, project, home):
    server.script(Say("Old answer."), Say("Thinking", hold=(hold := threading.Event())))
    astrid("-p", "old task")
    with Terminal("new task", cwd=project) as terminal:
        terminal.wait_for("Thinking")
        (first,) = listening(home / ".astrid")
        terminal.type("\x14")
        terminal.wait_for("Done 1")
        terminal.type("j\r")
        terminal.wait_for("Ask for a change")
        terminal.wait_for("Old answer.")
        assert "Working (1)" in astrid("attach").stdout
        terminal.type(f"/resume {first}\r")
        terminal.wait_for("Attach")
        terminal.type("\r")
        terminal.wait_for("Thinking")
        hold.set()
        terminal.type("/exit\r")
        assert terminal.wait_for_exit() == 0
    assert astrid("sessions", "wait", first).returncode == 0


async def test_the_latest_reply_is_shown_without_its_markdown_marks(project, server):
    server.script(Say("## Result\n\nFixed **it** in `a_b_c.py`,\nsee [why](http://x/y).\n\n- 2 * 3 <b>"))
    async with beside(project, "fix it") as (user, _):
        await user.sees("Result Fixed it in a_b_c.py, see why. 2 * 3 <b>")
