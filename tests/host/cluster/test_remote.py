"""Sending work to the cluster and steering it, through the installed command and a real worker."""

import asyncio
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from astrid.config.settings import ClusterSettings
from astrid.host import sessions
from astrid.host.client import LocalHost
from astrid.host.cluster.connection import open_cluster
from astrid.host.worker.backlog import read_tasks
from astrid.protocol import requests
from astrid.protocol.events import Answer, Approval, Outcome
from astrid.protocol.messages import Reply
from astrid.protocol.updates import Disconnected
from tests.host.cluster.test_tunnel import WRITE, events, until
from tests.support.model import Say
from tests.support.serving import serving


@pytest.fixture
def cluster(configure, redis_server, tmp_path):
    """With a folder for storage, which is much quicker than starting an S3 server."""
    redis_server.start()
    settings = ClusterSettings(redis_server.url, f"file://{tmp_path}/bucket")
    configure(f'cluster.redis = "{settings.redis}"\ncluster.storage = "{settings.storage}"')
    return SimpleNamespace(redis=redis_server, settings=settings)


def listed(astrid):
    return json.loads(astrid("sessions", "list", "--json").stdout)


async def test_a_file_of_prompts_is_queued_and_one_is_stopped(cluster, astrid, project):
    (project / "prompts.txt").write_bytes(b"\xef\xbb\xbffirst\r\n\r\nsecond\r\n")
    (project / ".astrid").mkdir()
    (project / ".astrid/config.toml").write_text('[cluster]\nsetup = "make"\nstorage = "file:///elsewhere"\n')
    sent = astrid("--remote", "--prompts", "prompts.txt", "--trust", "--until", "true", "--deny", "bash(rm *)")
    first, second = sent.stdout.split()
    assert "`cluster.storage` is ignored" in sent.stderr
    untrusted = astrid("--remote", "third").stdout.strip()
    async with open_cluster(cluster.settings) as opened:
        one, two, three = [(await read_tasks(opened, it))[0][0] for it in (first, second, untrusted)]
    assert (one.text, two.text, one.files, one.until) == ("first", "second", two.files, ("true",))
    assert (one.setup, one.flags["permissions"], three.setup) == ("make", {"deny": ["bash(rm *)"]}, "")
    assert astrid("sessions", "stop", first[:7]).returncode == 0
    assert {row["id"]: row["state"] for row in listed(astrid)} == {
        first: "closed",
        second: "queued",
        untrusted: "queued",
    }
    assert astrid("sessions", "wait", first).returncode == 130


async def test_a_task_gets_the_mode_that_it_would_have_here(cluster, configure, project):
    async def mode(**options):
        sent = sessions.start_remote(requests.SessionOptions(project, **options), ["go"], lambda *_: None, print)
        [session] = [it async for it in sent]
        async with open_cluster(cluster.settings) as opened:
            return (await read_tasks(opened, session))[0][0].flags.get("mode")

    (agents := project / ".astrid/agents").mkdir(parents=True)
    for name, own in (("careful", "plan"), ("bold", "autonomous")):
        (agents / f"{name}.md").write_text(f"---\ndescription: x\nmode: {own}\n---\nWork.\n")
    assert await mode() is None
    configure('mode = "guided"')
    assert [await mode(), await mode(flags={"mode": "safe"})] == ["guided", "safe"]
    assert [await mode(agent=name, trust=True) for name in ("careful", "bold")] == ["plan", "guided"]


def test_a_flag_that_cannot_travel_is_refused(astrid):
    refused = astrid("--remote", "--no-sandbox", "go")
    assert (refused.returncode, "--no-sandbox applies only on this machine" in refused.stderr) == (2, True)


def test_a_list_warns_once_of_a_server_that_is_down(cluster, astrid):
    cluster.redis.stop()
    shown = astrid("sessions", "list", "--json")
    assert (shown.returncode, shown.stdout, shown.stderr.count("are not listed")) == (0, "[]\n", 1)


def test_nothing_of_a_cluster_is_imported_without_one(project):
    code = (
        "import asyncio, sys; import astrid.frontends.cli.main, astrid.frontends.cli.sessions, astrid.host.host\n"
        "from astrid.host import sessions\n"
        "asyncio.run(sessions.overview()); asyncio.run(sessions.connect('abc', sessions.observer('test')))\n"
        "print([name for name in sys.modules if name.startswith(('astrid.host.cluster.', 'redis', 'obstore'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=project, text=True) == "[]\n"


@pytest.fixture
async def worker(cluster):
    """In this process and home, which saves starting another."""
    from astrid import plugins
    from astrid.host.worker.terms import WorkerLimits
    from astrid.host.worker.worker import Worker
    from astrid.runtime.startup import login_settings

    async with open_cluster(cluster.settings) as opened:
        terms = WorkerLimits(await login_settings(opened.home, plugins.load()), "safe", None, False)
        running = asyncio.create_task((worker := Worker(opened, terms, 1, print)).run())
        yield worker
        worker.drain()
        await running


async def test_a_script_steers_a_session_from_the_queue_to_its_end_and_on(worker, astrid, server):
    async def run(*arguments):
        return await asyncio.to_thread(astrid, *arguments)

    server.script(WRITE, Say("Written."), Say("Again."))
    session, seen = (await run("--remote", "write it")).stdout.strip(), []
    client = await sessions.connect(session, requests.ClientInfo("test", "1", observer=True))
    seen += (await client.attach(None, seen.append)).asked
    assert (await until(lambda: events(seen, Approval)))[0].scopes == ("once", "session")
    assert (await run("sessions", "approve", session)).stdout == "Approved: a.txt\n"
    assert (await run("sessions", "wait", session)).stdout == "Written.\n"
    await until(lambda: isinstance(seen[-1], Disconnected))
    await client.close()
    (summary,) = await sessions.overview()
    assert (summary.state, summary.remote, bool(summary.worker)) == ("closed", True, True)
    assert (await run("sessions", "send", session, "again")).returncode == 0
    followed = (await run("sessions", "logs", "-f", session)).stdout
    assert (followed.count("Written."), followed.count("Again.")) == (1, 1)


async def test_a_running_session_is_detached_to_a_worker_between_two_steps(start_worker, astrid, project, server):
    start_worker()
    server.script(WRITE, Say("Written."))
    client, seen = LocalHost(outlives_clients=True).connect("terminal"), []
    await client.attach(None, seen.append)
    await client.request(requests.OpenSession(requests.SessionOptions(project)))
    await client.request(requests.SendMessage("write it"))
    (asked,) = await until(lambda: events(seen, Approval))
    detaching = asyncio.create_task(client.request(requests.RunCommand("/detach remote")))
    await until(lambda: "once this step has ended" in str(seen[-3:]))
    await client.request(requests.Respond(asked.id, Answer("once")))
    await detaching
    await client.close()
    remote, later = (
        await sessions.connect_remote(seen[0].session.id, requests.ClientInfo("test", "1", observer=True)),
        [],
    )
    later += (await remote.attach(None, later.append)).entries
    await until(lambda: any(outcome.stop == "done" for outcome in events(later, Outcome)))
    await remote.close()
    assert (len(server.requests), events(later, Reply)[-1].text) == (2, "Written.")
    assert "moved to another machine" in str(events(later, object))
    assert "has gone on in the cluster" in (await asyncio.to_thread(astrid, "-p", "-c", "more")).stderr


async def test_serve_hands_a_new_session_to_the_workers(worker, configure, project, server):
    from astrid.host.serve.sessions import ServedSessions

    configure("cluster.serve = true")
    server.script(Say("Hello."))
    async with serving(project) as served:
        client, seen = await ServedSessions(served.supervisor).open(requests.SessionOptions(project), "chat"), []
        session = (await client.attach(None, seen.append)).session.id
        await client.request(requests.SendMessage("hi", key="chat 1/2"))
        await until(lambda: events(seen, Outcome))
        await client.close()
    assert [reply.text for reply in events(seen, Reply)] == ["Hello."]
    assert [(it.id, it.remote) for it in await sessions.overview()] == [(session, True)]
