import asyncio
import json
import re
import subprocess
import threading

import pytest

from astrid.plugins.subagents.subagent import subagents
from astrid.protocol.events import AgentState, Answer, Approval, Delta, Outcome, Spawned
from astrid.protocol.messages import Notice, ToolResult
from tests.support.model import Call, Fail, Say


def task(prompt, **more):
    return Call("task", description=f"do {prompt}", prompt=f"job:{prompt}", **more)


def job_of(request):
    found = re.search(r"job:(\S+)", request.user_text)
    return found[1] if found else "main"


@pytest.fixture
def plays(server):
    """Gives each agent, known by its prompt, a script of its own. After that it repeats its results."""

    def cast(**scripts):
        def respond(request):
            script = scripts.get(job_of(request))
            step = script.pop(0) if script else Say(f"{job_of(request)} got {request.results}")
            return step(request) if callable(step) else step

        server.respond = respond

    return cast


@pytest.fixture
def define(home):
    def write(name, fields=""):
        (home / ".astrid/agents").mkdir(exist_ok=True)
        text = f"---\nname: {name}\ndescription: For tests\n{fields}\n---\nYou are the {name}.\n"
        (home / f".astrid/agents/{name}.md").write_text(text)

    return write


def stops(agent):
    return {entry.agent: entry.event.stop for entry in agent.entries if isinstance(entry.event, Outcome)}


def requests_of(server, job):
    return [request for request in server.requests if job_of(request) == job]


async def test_a_child_starts_fresh_with_the_instructions_and_the_callsign(start, server, project, plays, model):
    (project / "AGENTS.md").write_text("house rule")
    plays(main=[Say("", task("a"))], a=[Say("the answer")])
    agent = await start(model=model, spark={"callsign": "Vega", "core": "private directive"})
    await agent.turn("the user's words")
    (child,) = requests_of(server, "a")
    assert "house rule" in child.system and "Vega" in child.system
    assert "the user's words" not in str(child.body) and "private directive" not in child.system
    assert server.requests[-1].results == ["the answer"]
    assert agent.session.status.usage.output_tokens == 60


async def test_four_run_side_by_side_and_the_rest_queue(start, server):
    together, running, most = threading.Barrier(4, timeout=30), set(), []

    def respond(request):
        if job_of(request) == "main":
            return Say("done") if request.results else Say("", *map(task, range(12)))
        running.add(job_of(request))
        most.append(len(running))
        together.wait()
        running.remove(job_of(request))
        return Say(job_of(request))

    server.respond = respond
    await (await start()).turn()
    assert max(most) == 4
    assert server.requests[-1].results == [str(n) for n in range(12)]


async def test_depth_is_enforced_and_one_place_is_enough_for_a_whole_tree(start, server):
    server.respond = lambda request: (
        Say(" ".join(request.results)) if request.results else Say("", task("x"), task("x"))
    )
    agent = await start(agents={"parallel": 1})
    assert (await agent.turn()).stop == "done"
    assert len(agent.events(Spawned)) == 2 + 4 + 8
    assert "3 levels deep at most" in server.requests[-1].results[0]
    assert {"task" in request.tools for request in server.requests} == {True, False}


@pytest.mark.parametrize(
    ("target", "cancelled"),
    [
        ("1.1.1", {"1.1.1"}),
        ("1.1", {"1.1", "1.1.1"}),
        ("1", {"1", "1.1", "1.1.1"}),
        (None, {"1", "1.1", "1.1.1", "2", "main"}),
    ],
)
async def test_cancelling_ends_a_subtree_and_nothing_else(start, plays, target, cancelled):
    hold = threading.Event()
    plays(
        main=[Say("", task("a"), task("other"))],
        a=[Say("", task("b"))],
        b=[Say("", task("c"))],
        c=[Say("deep", stall=True)],
        other=[Say("aside", hold=hold)],
    )
    agent = await start()
    agent.session.send("go")
    while not {"1.1.1", "2"} <= {entry.agent for entry in agent.entries if isinstance(entry.event, Delta)}:
        await agent.until(Delta, len(agent.events(Delta)) + 1)
    if target:
        await agent.command(f"/agents cancel #{target}")
        hold.set()
    else:
        agent.session.cancel()
    await agent.session.wait()
    assert stops(agent) == {
        name: "cancelled" if name in cancelled else "done" for name in ("main", "1", "1.1", "1.1.1", "2")
    }
    assert agent.session.status.agents == 0


@pytest.mark.parametrize(
    ("ending", "words"), [(Say("", stall=True), "ran out of its"), (Fail(400, "broken"), "broken")]
)
async def test_a_child_that_does_not_finish_returns_its_partial_work(start, server, plays, ending, words):
    plays(main=[Say("", task("a", timeout_secs=2))], a=[Say("halfway", Call("glob", pattern="*.md")), ending])
    agent = await start()
    await agent.turn()
    assert agent.statuses[-1] == "failed"
    assert all(part in server.requests[-1].results[0] for part in (words, "halfway", "*.md"))


async def test_the_clock_stops_in_the_queue_and_while_the_user_is_asked(start, plays):
    plays(
        main=[Say("", task("a"), task("queued"))],
        a=[Say("", task("b"))],
        b=[Say("", Call("write_file", file_path="f", content=""))],
    )
    agent = await start(agents={"parallel": 1})
    agent.session.send("go")
    approval = await agent.until(Approval)
    assert approval.asker == "agent 1.1"
    assert not any(child.uses_time for child in subagents(agent.session.agents.values()))
    agent.session.answer(approval.id, Answer("once"))
    assert (await agent.session.wait()).receipt.files == ("f",)


async def test_parallel_children_share_one_budget(start, server):
    def respond(request):
        calls = map(task, range(4)) if job_of(request) == "main" else [Call("list_directory")]
        return Say("", *calls, input_tokens=980)

    server.respond = respond
    agent = await start(budget={"session_tokens": 10_000})
    await agent.turn()
    assert set(stops(agent).values()) == {"budget"}
    assert len(server.requests) <= 10 + 3  # those under way when the cap is reached


async def test_a_named_agent_never_has_more_rights_than_its_parent(start, server, project, plays, define):
    define("bold", "mode: autonomous")
    define("narrow", "tools: read_file, task")
    write = Say("", Call("write_file", file_path="f", content=""))
    plays(
        main=[Say("", task("a", agent="bold"), task("b", agent="narrow"), task("x", agent="narow"))],
        a=[write],
        b=[Say("", task("c", agent="bold"), task("d", agent="narrow"))],
        c=[write],
    )
    await (await start(attended=False)).turn()
    assert not (project / "f").exists()
    assert "You are the bold." in requests_of(server, "a")[0].system
    assert "needs approval" in requests_of(server, "a")[1].results[0]
    assert "no tool named `write_file`" in requests_of(server, "c")[1].results[0]
    assert "cycle (narrow -> narrow)" in requests_of(server, "b")[1].results[1]
    assert "Did you mean `narrow`" in server.requests[-1].results[2]


async def test_a_named_agent_has_its_own_model_folder_and_budget(start, server, project, plays, define):
    (project / "lib").mkdir()
    define("thrifty", f"model: openai/gpt-6.2-sol\nworkspace: {project}/lib\nbudget: 0.01")
    plays(main=[Say("", task("a", agent="thrifty"))], a=[Say("", Call("bash", command="pwd"), input_tokens=100_000)])
    agent = await start()
    await agent.turn()
    assert (requests_of(server, "a")[0].wire, stops(agent)) == ("openai-responses", {"1": "budget", "main": "done"})
    assert agent.events(ToolResult)[0].content == str(project / "lib")


async def test_a_new_agent_file_reaches_the_next_call(start, server, plays, define):
    plays(main=[lambda _: define("novice") or Say("", Call("list_directory"))])
    await (await start()).turn()
    assert "novice" not in server.requests[0].system and "novice" in server.requests[1].user_text


def test_a_named_agent_can_be_the_main_one_and_stays_so(astrid, server):
    server.respond = lambda _: Say("done")
    assert astrid("-p", "go", "--agent", "explor").returncode == 2
    astrid("-p", "go", "--agent", "explore")
    astrid("-c", "-p", "more")
    assert all("`plan`" in request.system and "write_file" not in request.tools for request in server.requests)
    assert "no longer applies" not in server.requests[-1].user_text


async def test_a_background_result_wakes_the_parent_and_messages_go_both_ways(start, server, plays):
    hold = threading.Event()
    plays(
        main=[
            Say("", task("a", background=True)),
            Say("", Call("send_message", to="agent 1", message="<down>")),
            Say("idle"),
        ],
        a=[
            Say("", Call("list_directory"), hold=hold),
            Say("", Call("send_message", to="parent", message="up")),
            Say("final"),
        ],
    )
    agent = await start()
    agent.session.send("go")
    await agent.until(Outcome)
    assert (agent.session.status.agents, agent.events(ToolResult)[1].title) == (1, "to agent 1")
    hold.set()
    await agent.session.wait()
    assert 'source="agent main" authority="no">\n&lt;down>' in requests_of(server, "a")[-1].user_text
    assert [(n.source, n.text) for n in agent.events(Notice)][1:] == [("agent 1", "up"), ("result of agent 1", "final")]
    assert "final" in server.requests[-1].user_text


def test_headless_waits_for_background_agents_and_counts_them(astrid, plays):
    plays(main=[Say("", task("a", background=True)), Say("idle"), Say("summary")], a=[Say("slow", chunk=1, pace=0.1)])
    lines = [json.loads(line) for line in astrid("-p", "go", "--output-format", "stream-json").stdout.splitlines()]
    spawned = next(line for line in lines if line["type"] == "spawned")
    assert (spawned["agent"], spawned["parent_agent"]) == ("1", "main") and spawned["parent_id"]
    replies = [line for line in lines if line["type"] == "reply"]
    assert lines[-1]["usage"]["output_tokens"] == 20 * len(replies)
    assert any(line["type"] == "notice" and line["text"] == "slow" for line in lines)


async def test_the_user_can_pause_steer_and_resume_a_child(start, server, plays):
    hold = threading.Event()
    plays(main=[Say("", task("a"))], a=[Say("one", Call("list_directory"), hold=hold)])
    agent = await start()
    agent.session.send("go")
    while not any(entry.agent == "1" and isinstance(entry.event, Delta) for entry in agent.entries):
        await agent.until(Delta, len(agent.events(Delta)) + 1)
    await agent.command("/agents pause 1")
    hold.set()
    await agent.until(ToolResult)
    await agent.command("/agents send 1 look at the docs")
    assert "paused" in (await agent.command("/agents")).markdown
    assert len(requests_of(server, "a")) == 1
    await agent.command("/agents resume 1")
    await agent.session.wait()
    assert "look at the docs" in requests_of(server, "a")[1].user_text
    assert [state.activity for state in agent.events(AgentState)] == ["running", "paused", "running"]


async def test_a_kill_mid_tree_resumes_whole(start, server, project, plays):
    plays(
        main=[Say("", task("bg", background=True), task("a")), Say("", Call("list_agents"), task("new"))],
        bg=[Say("", stall=True)],
        a=[Say("", task("b"))],
        b=[Say("", Call("bash", command="echo up; sleep 60"))],
    )
    command = ["astrid", "-p", "go", "--output-format", "stream-json"]
    with subprocess.Popen(command, cwd=project, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        next(line for line in process.stdout if b'"call_output"' in line)
        process.kill()
    agent = await start(latest=True)
    ended = {entry.agent for entry in await agent.session.transcript() if isinstance(entry.event, Outcome)}
    assert ended == {"1", "2", "2.1"}
    assert (await agent.turn()).stop == "done"
    assert "result of agent 1" in server.requests[-1].user_text
    assert "  2.1 agent: do b (cancelled" in server.requests[-1].results[2]
    assert stops(agent) == {"3": "done", "main": "done"}


async def test_being_woken_does_not_renew_the_step_limit(start, server):
    def respond(request):
        if job_of(request) != "main" or len(request.results) > request.user_text.count("result of agent"):
            return Say("idle")
        return Say("", task("a", background=True))

    server.respond = respond
    assert (await (await start(limits={"steps": 3})).turn()).stop == "step_limit"
    assert len(requests_of(server, "main")) == 3


async def test_the_clock_runs_for_calls_that_follow_a_task(start, plays):
    plays(main=[Say("", task("a", timeout_secs=1))], a=[Say("", task("b"), Call("bash", command="sleep 50"))])
    agent = await start()
    await agent.turn()
    assert stops(agent)["1"] == "timeout"


async def test_a_running_agent_loses_a_tool_that_its_file_no_longer_names(start, server, define):
    define("keeper", "tools: glob, grep")
    server.script(lambda _: define("keeper", "tools: grep") or Say("", Call("grep", pattern="x")))
    server.script(Say("", Call("glob", pattern="*")), Say("done"))
    agent = await start(agent="keeper")
    await agent.turn()
    assert agent.statuses == ["ok", "invalid"]


def test_an_isolated_agent_stays_isolated_as_the_main_one_and_in_a_fork(astrid, server, project, define):
    define("apart", "isolation: worktree")
    server.script(*[Say("", Call("bash", command="echo x >> f")), Say("done")] * 2)
    assert astrid("-p", "go", "--agent", "apart", "--mode", "guided").returncode == 0
    assert astrid("-p", "go", "-c", "--fork").returncode == 0
    assert not (project / "f").exists()
    assert "apart" in astrid("worktrees", "list").stdout


async def test_agent_status_shows_progress_and_then_the_answer(start, server, plays):
    release = threading.Event()
    script = [Say("Reading first.", Call("read_file", file_path="README.md")), Say("the answer", hold=release)]
    plays(main=[Say("", task("a", background=True)), Say("started")], a=script)
    agent = await start()

    async def status(*ids):
        plays(main=[Say("", *(Call("agent_status", id=each) for each in ids))])
        before = len(agent.entries)
        agent.session.send("how is it going")
        await agent.session.until(lambda: not agent.session.main.busy)
        results = (entry.event for entry in agent.entries[before:] if entry.agent == "main")
        return [result.content for result in results if isinstance(result, ToolResult)]

    agent.session.send("go")
    await agent.until(Outcome)
    while script:
        await asyncio.sleep(0.01)
    working, own, unknown = await status("#1", "main", "7")
    assert working.startswith("1 agent: do a (running, ")
    assert "Reading first." in working and "README.md (ok)" in working
    assert own.startswith("You are agent main.\n1 agent: do a")
    assert "The ids are: main, 1." in unknown
    release.set()
    await agent.session.wait()
    (done,) = await status(1)
    assert "(done, " in done and done.endswith("\n\nthe answer")
