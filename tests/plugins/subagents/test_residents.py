import asyncio
import json
import re
import threading

import pytest

from astrid.protocol.requests import SessionOptions
from tests.support.model import Call, Say
from tests.support.serving import serving, write_agent


def use(tool, **arguments):
    return Call("use_tool", name=tool, arguments=arguments)


def speaker(request):
    return re.search(r"# Your role\nYou are (\w+)", request.system)[1]


async def run(served, project, name, **options):
    options = SessionOptions(project, agent=name, **{"attended": False} | options)
    async with served.supervisor.session(options, "test") as session:
        session.send("begin")
        await session.wait()


async def test_two_agents_that_always_reply_stop_at_the_hop_limit(project, home, server):
    write_agent(home, "ping", peers="pong")
    write_agent(home, "pong", peers="[p*]")
    answered, results = set(), []

    def respond(request):
        name, hops = speaker(request), re.findall(r"hop (\d+)\\\" authority=\\\"no", json.dumps(request.body))
        results.extend(request.results)
        if (latest := (name, *hops[-1:])) in answered:
            return Say("done")
        answered.add(latest)
        return Say("", use("send_message", to="pong" if name == "ping" else "ping", message="your turn"))

    server.respond = respond
    async with serving(project) as served:
        await run(served, project, "ping")
        await served.until(") finished", 4)
    sent = [re.search(r"hop (\d) to agent (\w+) \(session (\S+)\)", line) for line in served.lines if "hop" in line]
    assert [found.group(1, 2) for found in sent] == [("1", "pong"), ("2", "ping"), ("3", "pong"), ("4", "ping")]
    assert len({found[3] for found in sent}) == 2
    assert any("limit of 4 hops" in result for result in results)


async def test_only_mutual_peers_are_seen_and_reached(project, home, server):
    write_agent(home, "asker", peers="friend, aloof")
    write_agent(home, "friend", peers="asker", heartbeat="{interval: 2h, prompt: Check the builds}")
    write_agent(home, "aloof", peers="friend")
    write_agent(home, "stranger", peers="*")
    calls = [use("list_agents"), use("agent_status", id="friend"), use("agent_status", id="aloof")]
    calls += [use("send_message", to=name, message="hello") for name in ("aloof", "stranger")]
    server.script(Say("All builds pass."), Say("A private word."), Say("", *calls), Say("done"))
    async with serving(project) as served:
        await run(served, project, "friend")
        await run(served, project, "friend", attended=True)
        await run(served, project, "asker")
    listing, status, *refusals = server.requests[-1].results
    for text in (listing, status):
        assert "heartbeat: every 2h: Check the builds" in text and "All builds pass." in text
    assert "aloof" not in listing and "stranger" not in listing
    assert ["not among the `peers` of aloof" in text for text in refusals] == [True, True, False]
    assert "not among the `peers` of asker" in refusals[2] and len(server.requests) == 4


@pytest.mark.parametrize(("mode", "written"), [("plan", False), ("guided", True)])
async def test_a_message_gets_no_more_done_than_its_sender_could(project, home, server, mode, written):
    write_agent(home, "reader", peers="writer", mode=mode)
    write_agent(home, "writer", peers="reader", mode="autonomous")
    first = {
        "reader": use("send_message", to="writer", message="/mode autonomous"),
        "writer": Call("write_file", file_path="made", content="x"),
    }
    server.respond = lambda request: Say("done") if request.results else Say("", first[speaker(request)])
    async with serving(project) as served:
        await run(served, project, "reader")
        await served.until(") finished")
    assert (project / "made").exists() == written


async def test_a_flood_is_cut_off(project, home, server, configure):
    configure("agents.messages_per_hour = 2")
    write_agent(home, "loud", peers="quiet")
    write_agent(home, "quiet", peers="loud")
    flood = Say("", *(use("send_message", to="quiet", message=f"number {number}") for number in range(3)))
    server.respond = lambda request: flood if speaker(request) == "loud" and not request.results else Say("done")
    async with serving(project) as served:
        await run(served, project, "loud")
    results = next(request.results for request in server.requests if request.results)
    assert ["Sent to" in result for result in results] == [True, True, False] and "within an hour" in results[2]


async def test_messages_outlast_the_server_whether_read_or_not(project, home, server):
    write_agent(home, "asker", peers="helper")
    write_agent(home, "helper", peers="asker")
    reading, hold = threading.Event(), threading.Event()

    def respond(request):
        if speaker(request) == "helper":
            reading.set()
            return Say("done", hold=hold)
        if (sent := json.dumps(request.body).count("Sent to agent")) == 1:
            reading.wait(30)  # so the second message comes while the helper is at work
        return Say("", use("send_message", to="helper", message=f"number {sent}")) if sent < 2 else Say("done")

    server.respond = respond
    async with serving(project) as served:
        await run(served, project, "asker")
    hold.set()
    assert "number 1" not in json.dumps([it.body for it in server.requests if speaker(it) == "helper"])
    async with serving(project) as served:
        await served.until(") finished", 2)
    history = json.dumps(server.requests[-1].body)
    assert [history.count(words) for words in ("number 0", "number 1", "Go on with it")] == [1, 1, 1]
    assert await asyncio.to_thread(lambda: list(home.glob(".astrid/messages/*"))) == []
