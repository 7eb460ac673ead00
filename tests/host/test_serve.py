import asyncio
import json
import signal
import subprocess
import threading
from typing import NamedTuple

import pytest

from astrid import plugins
from astrid.config.trust import Project
from astrid.host import sessions
from astrid.plugins.interfaces import ServiceSource
from astrid.protocol.errors import AstridError, UsageError
from astrid.protocol.messages import Reply
from astrid.protocol.requests import Describe, OpenSession, SendMessage, SessionOptions, WaitForTurn
from astrid.runtime.plugin import Plugin
from astrid.util.files import Lock
from tests.support.driver import Driver
from tests.support.model import Call, Say
from tests.support.serving import serving, write_agent

BEAT = "{interval: 1s, prompt: look}"


@pytest.fixture
def lent(monkeypatch):
    """Adds a plugin with a service for each of the settings' `[keys]`. The queue gets what each start was lent."""
    starts = asyncio.Queue()

    class Echo(NamedTuple):
        word: str

        async def run(self, sessions, log):
            starts.put_nowait(sessions)
            log(f"says {self.word}")
            if self.word == "crash":
                raise AstridError("It fell over.")
            await asyncio.Future()

    class EchoPlugin(Plugin, ServiceSource):
        @staticmethod
        def services(settings, home, agents):
            if "bad" in settings.keys.values():
                raise UsageError("That word is bad.")
            return {f"echo {name}": Echo(word) for name, word in settings.keys.items()}

    loaded = (*plugins.load(), EchoPlugin)
    monkeypatch.setattr(plugins, "load", lambda: loaded)
    return starts


def test_one_server_runs_at_a_time_and_sigterm_ends_it(astrid, project):
    with subprocess.Popen(["astrid", "serve"], cwd=project, stdout=subprocess.PIPE, text=True) as first:
        try:
            assert f"Serving workspace {project}" in first.stdout.readline()
            second = astrid("serve")
        finally:
            first.send_signal(signal.SIGTERM)
        assert first.wait(30) == 0 and first.stdout.read().endswith("Stopped.\n")
    assert second.returncode == 2 and "Another `astrid serve` is running" in second.stderr


async def test_a_fault_at_the_start_is_refused(astrid, home, configure):
    configure("mode = 3")
    done = astrid("serve")
    assert done.returncode == 2 and str(home / ".astrid/config.toml") in done.stderr


async def test_a_change_applies_whole_or_not_at_all(project, home, configure, lent):
    configure('keys.one = "first"\nkeys.two = "second"')
    config = home / ".astrid/config.toml"
    async with serving(project) as served:
        broken = write_agent(home, "broken", mode="reckless")
        write_agent(home, "good", peers="*")
        config.write_text(config.read_text().replace("second", "third"))
        assert str(broken) in await served.until("Nothing was changed")
        assert served.supervisor.residents == {project: {}} and not any("third" in line for line in served.lines)
        broken.unlink()
        await served.until("echo two: says third")
        assert list(served.supervisor.residents[project]) == ["good"]
        config.write_text(config.read_text().replace('keys.two = "third"', ""))
        await served.until("Stopped echo two", 2)
        assert sum("says first" in line for line in served.lines) == 1


async def test_new_sessions_use_the_last_good_files(project, home, configure, server, lent):
    configure('keys.one = "first"')
    agent = write_agent(home, "helper")
    async with serving(project) as served:
        configure('keys.two = "bad"')
        assert "config.toml: That word is bad." in await served.until("Nothing was changed")
        configure("not toml")
        agent.write_text("---\nunfinished")
        await served.until("Nothing was changed", 2)
        server.script(Say("hello"))
        client = await (await lent.get()).open(SessionOptions(project, agent="helper"), "test")
        await client.request(SendMessage("hi"))
        assert (await client.request(WaitForTurn())).outcome.stop == "done"
    assert "You are helper." in server.requests[0].system


async def test_a_service_that_fails_starts_again(project, configure, lent, monkeypatch):
    monkeypatch.setattr("astrid.host.serve.supervisor.FIRST_RESTART_SECONDS", 0.01)
    configure('keys.one = "crash"')
    async with serving(project) as served:
        assert await served.until("It fell over.", 2) == "echo one: It fell over. It starts again in 0.02 s."


async def test_a_service_joins_an_open_session_and_resumes_a_closed_one(project, configure, server, lent):
    configure('keys.one = "first"')
    server.respond = lambda _: Say("hello")
    async with serving(project):
        lender = await lent.get()
        first = await lender.open(SessionOptions(project), "first")
        await first.request(SendMessage("hi"))
        await first.request(WaitForTurn())
        (live,) = await lender.live()
        again = SessionOptions(project, resume=live.id)
        second, follower = await lender.open(again, "second"), await lender.connect(live.id, "follower")
        await first.close()
        assert (await follower.request(Describe())).state == "idle"
        await second.close()
        await follower.close()
        assert await lender.live() == []
        both = await asyncio.gather(lender.open(again, "third"), lender.open(again, "fourth"))
        with pytest.raises(UsageError, match="open already"):
            await both[1].request(OpenSession(again))
    assert [summary.state for summary in await sessions.overview()] == ["closed"]


async def test_each_heartbeat_runs_where_its_agent_lives_and_can_be_reached(project, home, tmp_path, configure, server):
    configure("schedules.shortest_seconds = 1")
    (other := tmp_path / "other").mkdir()
    hold = threading.Event()
    server.respond = lambda _: Say("all well", hold=hold)
    write_agent(home, "far", heartbeat=BEAT, workspace=other)
    async with serving(project) as served:
        write_agent(home, "near", heartbeat=BEAT)
        asked = threading.Semaphore(0)
        server.respond = lambda _: asked.release() or Say("all well", hold=hold)
        for _ in range(2):
            assert await asyncio.to_thread(asked.acquire, timeout=30)
        for summary in await sessions.overview():
            client = await sessions.connect(summary.id, sessions.observer("test"))
            assert (await client.request(Describe())).state == "working"
            await client.close()
        hold.set()
        await served.until(f"{project}: Schedule heartbeat:near finished")
        await served.until(f"{other}: Schedule heartbeat:far finished")
    runs = {(summary.workspace, summary.schedule) for summary in await sessions.overview()}
    assert runs == {(str(project), "heartbeat:near"), (str(other), "heartbeat:far")}


async def test_a_projects_agent_counts_as_it_was_trusted(project, home):
    write_agent(project, "local", peers="friend")
    async with serving(project) as served:
        assert served.supervisor.residents == {project: {}} and await served.until("not trusted")
        Project(project, home / ".astrid").accept()
        await served.until("Added agent local")
        write_agent(project, "local", peers="*")
        await served.until("not trusted", 2)
        assert served.supervisor.residents[project]["local"].peers == {"friend"}


async def test_a_wake_up_reaches_a_session_that_the_server_has_open(project, server):
    wake = Call("use_tool", name="schedule_wakeup", arguments={"delay": 1, "prompt": "look again"})
    server.script(Say("", wake), Say("later"), Say("awake"))
    async with serving(project) as served, served.supervisor.session(SessionOptions(project), "test") as session:
        driver = Driver(session)
        await driver.turn()
        assert (await driver.until(Reply, 3)).text == "awake"
    assert len(await sessions.overview()) == 1


async def test_stopping_ends_a_running_command_and_is_no_failure(astrid, project, home, configure, server):
    configure("schedules.shortest_seconds = 1")
    write_agent(home, "busy", heartbeat=BEAT, mode="autonomous")
    (lock := project / "lock").touch()
    running = threading.Event()
    job = Call("bash", command="flock lock sleep 600 & until ! flock -n lock true; do :; done")
    server.script(Say("", job), lambda _: running.set() or Say("still here", stall=True))
    async with serving(project) as served:
        assert await asyncio.to_thread(running.wait, 20), served.lines
        with pytest.raises(BlockingIOError):
            Lock(lock, wait=False)
    Lock(lock, wait=False).close()
    (job,) = json.loads(astrid("schedule", "list", "--json").stdout)
    assert (job["failures"], job["unfinished"]) == (0, False) and "called off" in job["last_result"]
