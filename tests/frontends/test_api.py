import asyncio
import json
import re
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest

import astrid as api
from astrid.host.client import LocalHost
from tests.support.json_client import JsonClient
from tests.support.model import Call, Say

EXAMPLE = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/extending.md").read_text(), re.S)[1]
ASK = Call("ask_user", question="Which?", options=["red", "blue"])


@pytest.fixture(autouse=True)
def through_json(monkeypatch):
    """The tests that start another Python use the direct client."""
    connect = LocalHost.connect
    monkeypatch.setattr(LocalHost, "connect", lambda host, name, **given: JsonClient(connect(host, name, **given)))


def python(code, cwd):
    return subprocess.run([sys.executable, "-Wdefault", "-c", code], cwd=cwd, capture_output=True, text=True)


def double(number: int) -> int:
    """Twice a number."""
    return 2 * number


def test_the_example_in_the_docs(project, server):
    server.script(Say("", Call("stock", item="bolts")), Say("There are 120."))
    done = python(EXAMPLE, project)
    assert (done.stdout, done.stderr) == ("There are 120.", "")
    assert len([line for line in EXAMPLE.splitlines() if line]) == 10
    assert server.requests[1].results == ["120"]


def test_names_load_on_first_use(project):
    code = """import sys, astrid.frontends.cli.main
print("astrid.frontends.api" in sys.modules)
import astrid.frontends.cli.headless
print(astrid.Result.__name__, hasattr(astrid, "nothing"), {"jsonschema", "docstring_parser"} & set(sys.modules))"""
    assert python(code, project).stdout == "False\nResult False set()\n"


@dataclass
class Point:
    x: int


async def test_a_function_is_described_checked_redacted_and_audited(project, server, model, astrid):
    def plot(points: list[Point], size: Literal[1, 2] = 2) -> dict:
        """Draw points.

        Args:
            points: Where to draw.
        """
        on_loop = threading.current_thread() is threading.main_thread()
        return {"x": points[0].x, "size": size, "on_loop": on_loop, "key": server.key}

    server.script(Say("", Call("plot", points="none")), Say("", Call("plot", points=[{"x": 3}])), Say("Drawn."))
    async with api.open_session(project, model=model, tools=[plot], allow=["plot"]) as session:
        assert (await session.run("go")).text == "Drawn."
    assert all(words in json.dumps(server.requests[0].body["tools"]) for words in ("Draw points.", "Where to draw."))
    invalid, drawn = server.requests[-1].results
    assert "Invalid arguments" in invalid
    assert drawn.startswith('{"x":3,"size":2,"on_loop":false') and server.key not in drawn
    assert any(b"plot" in file.read_bytes() for file in (Path.home() / ".astrid/audit").rglob("*") if file.is_file())


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"on_question": lambda _: api.Picked()},
        {"mode": "autonomous", "settings": {"permissions": {"deny": ["double"]}}},
    ],
)
async def test_a_call_is_refused_without_a_yes(project, server, given):
    server.script(Say("", ASK), Say("", Call("double", number=2)), Say("No."))
    async with api.open_session(project, tools=[double], **given) as session:
        result = await session.run("go")
    assert (result.stop, [denial.title for denial in result.denied]) == ("done", ['{"number":2}'])


async def test_a_sub_agent_has_an_async_tool_that_fails(project, server):
    async def ping() -> str:
        raise api.ToolError("No route.")

    server.script(Say("", Call("task", description="try", prompt="ping")), Say("", Call("ping")), Say("no"), Say("ok"))
    async with api.open_session(project, tools=[ping], allow=["ping"]) as session:
        entries = [entry async for entry in session.stream("go")]
    first = next(entry for entry in entries if isinstance(entry.event, api.ToolResult))
    assert (first.agent, first.event.status, first.event.content[:9]) == ("1", "failed", "No route.")


async def test_a_yes_for_the_workspace_lasts(project, server):
    server.script(*[Say("", Call("double", number=2)), Say("Four.")] * 2)
    for given in ({"on_approval": lambda _: api.Answer("workspace")}, {}):
        async with api.open_session(project, tools=[double], **given) as session:
            await session.run("go")
        assert server.requests[-1].results == ["4"]


async def test_answering_steering_and_resuming(project, server):
    async def choose(question):
        session.steer("and be brief")
        return api.Picked((1,))

    server.script(Say("", ASK), Say("Blue."), Say('{"colour": "blue"}'))
    async with api.open_session(project, on_question=choose) as session:
        assert (await session.run("go")).steps == 2
    assert "and be brief" in server.requests[1].user_text
    with pytest.raises(api.UsageError, match="closed"):
        await session.run("more")
    async with api.open_session(project, resume=session.id) as again:
        result = await again.run("which?", schema={"required": ["colour"]})
    assert (result.structured_output, server.requests[2].results) == ({"colour": "blue"}, ["The user chose: blue"])


@pytest.mark.parametrize(("handler", "error"), [(lambda _: 1 / 0, ZeroDivisionError), (lambda _: "no", api.UsageError)])
async def test_a_broken_handler_stops_the_turn(project, server, handler, error):
    server.script(Say("", Call("double", number=2)))
    async with api.open_session(project, tools=[double], on_approval=handler) as session:
        with pytest.raises(error):
            await session.run("go")
        assert session.result.stop == "cancelled"


@pytest.mark.parametrize("way", ["break", "keep", "cancel", "leave"])
async def test_stopping_early_leaks_nothing(project, server, capfd, way):
    async def never(_):
        await asyncio.Event().wait()

    tasks, handler = asyncio.all_tasks(), signal.getsignal(signal.SIGINT)
    server.script(Say("", Call("double", number=2)), Say("Next."))
    async with api.open_session(project, tools=[double], on_approval=never) as session:
        stream = session.stream("go")
        async for entry in stream:
            if isinstance(entry.event, api.Approval):
                assert signal.getsignal(signal.SIGINT) == handler
                if way != "cancel":
                    break
                session.cancel()
        if way == "break":
            del stream
        if way != "leave":
            assert (await session.run("again")).text == "Next."
    assert (asyncio.all_tasks(), tuple(capfd.readouterr())) == (tasks, ("", ""))


async def test_functions_that_cannot_be_tools(project):
    def untyped(x): ...
    def starred(*x: int): ...
    def opaque(x: threading.Thread): ...
    def bash(): ...

    for tools in ([untyped], [starred], [opaque], [bash], [lambda: 1], [double, double]):
        with pytest.raises(api.UsageError, match=f"{tools[0].__name__} cannot be a tool"):
            async with api.open_session(project, tools=tools):
                pass


async def test_the_status_counts_a_reply_by_the_time_that_it_is_yielded(project, server):
    server.script(Say("One."))
    async with api.open_session(project) as session:
        seen = [session.status.usage async for entry in session.stream("go") if isinstance(entry.event, api.Reply)]
    assert seen == [session.result.usage] and seen[0].tokens


async def test_a_cancel_between_turns_spares_the_next_one(project, server):
    server.script(Say("One."))
    async with api.open_session(project) as session:
        session.cancel()
        assert (await session.run("go")).stop == "done"


async def test_a_plain_tool_can_steer_from_its_thread(project, server):
    def nudge() -> str:
        session.steer("be brief")
        return "ok"

    server.script(Say("", Call("nudge")), Say("Done."))
    async with api.open_session(project, tools=[nudge], allow=["nudge"]) as session:
        await session.run("go")
    assert "be brief" in server.requests[1].user_text
