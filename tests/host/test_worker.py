import asyncio
import fcntl
import os
import re
import shutil
import signal
import subprocess
import threading
import time

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from astrid import plugins
from astrid.config.settings import Settings
from astrid.host import sessions
from astrid.host.cluster import queue
from astrid.host.cluster.connection import open_cluster
from astrid.host.cluster.log import append_step, entries_of, files_of, next_step, read_steps, step_secrets
from astrid.host.cluster.records import Task, step_key, task_key
from astrid.host.cluster.signing import public_key, sign
from astrid.host.cluster.transfer import pull_session, push_session
from astrid.host.cluster.unpack import unpack
from astrid.host.cluster.upload import upload
from astrid.host.worker.terms import WorkerLimits
from astrid.host.worker.worker import Worker
from astrid.plugins.audit.entries import read_entries
from astrid.protocol.errors import AstridError, UnreachableError, UsageError
from astrid.protocol.events import Choices, Outcome, Question, Remark
from astrid.protocol.messages import Notice, Reply, ToolResult, UserMessage
from astrid.protocol.requests import ClientInfo, RunCommand, SendMessage, StopSession
from astrid.runtime.startup import login_settings
from tests.support.model import Call, Say


def bash(command):
    return Say("", Call("bash", command=command))


async def until(condition):
    async with asyncio.timeout(40):
        while not (found := await condition() if asyncio.iscoroutinefunction(condition) else condition()):
            await asyncio.sleep(0.05)
    return found


class Fleet:
    """A sender, and workers in this process."""

    def __init__(self, cluster, project, folder):
        self.cluster, self.project, self.folder = cluster, project, folder
        self.workers, self.lines = {}, []

    async def send(self, text="go", session=None, mode="autonomous", flags=None, **given):
        if not session:
            files = await upload(self.cluster, self.project, lambda _: True)
            given |= {"files": files, "flags": {"mode": mode} | (flags or {})}
        task = Task(session or os.urandom(6).hex(), os.urandom(8).hex(), time.time(), text, **given)
        await queue.submit(self.cluster, task)
        return task

    async def start(self, mode="autonomous", budget=None, slots=2):
        settings = await login_settings(self.project, plugins.load())
        worker = Worker(self.cluster, WorkerLimits(settings, mode, budget, False), slots, self.lines.append)
        self.workers[worker] = asyncio.create_task(worker.run())
        return worker

    async def stop(self, worker):
        worker.drain()
        await self.workers.pop(worker)

    async def reaches(self, task, state="closed", activity=""):
        async def found():
            records = [it for it in await queue.records(self.cluster) if it.summary.id == task.session]
            return next((it for it in records if it.summary.state == state and activity in it.summary.activity), None)

        return await until(found)

    async def emptied(self):
        async def is_empty():
            return not await self.cluster.redis.xlen(self.cluster.redis_key("queue"))

        await until(is_empty)

    async def steps(self, task):
        return await read_steps(self.cluster, task.session, None)

    async def events(self, task, kind):
        return [it.event for it in entries_of(await self.steps(task)) if isinstance(it.event, kind)]

    async def files(self, task):
        files, changes = files_of(await self.steps(task), task.files)
        return await unpack(self.cluster, files, changes, self.folder / os.urandom(4).hex())


@pytest.fixture
async def fleet(cluster, configure, project, tmp_path, monkeypatch):
    configure("cluster.lease_seconds = 1")
    monkeypatch.setattr("astrid.host.idling.IDLE_SECONDS", 0.05)
    async with open_cluster(replace(cluster.settings, lease_seconds=1)) as connection:
        fleet = Fleet(connection, project, tmp_path)
        yield fleet
        print("\n".join(fleet.lines))
        for worker in list(fleet.workers):
            await asyncio.wait_for(fleet.stop(worker), 20)


async def test_a_task_runs_once_after_its_set_up_and_leaves_nothing_behind(fleet, server, home):
    server.script(bash("cat ready > made; env > variables"), Say("Done."), Say("Again."))
    task = await fleet.send(setup="echo yes > ready", until=("test -f made",))
    await fleet.start()
    summary = (await fleet.reaches(task)).summary
    assert (summary.exit_code, summary.remote) == (0, True)
    assert summary.cost_usd > 0
    files = await fleet.files(task)
    assert (files / "made").read_text() == "yes\n"
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in (files / "variables").read_text()
    assert "AWS_ACCESS_KEY_ID" not in (files / "variables").read_text()

    await queue.submit(fleet.cluster, task)
    await fleet.emptied()
    assert len(server.requests) == 2
    assert (await fleet.reaches(task)).summary.exit_code == 0
    assert await fleet.cluster.bucket.list("unfinished") == []
    assert list(home.glob(".astrid/cluster/work/*/*")) == list(home.glob(".astrid/sessions/*")) == []

    await fleet.reaches(await fleet.send("more", task.session))
    assert [it.text for it in await fleet.events(task, UserMessage)] == ["go", "more"]
    assert (await fleet.events(task, Reply))[-1].text == "Again."


def running(home, name):
    """The file that a worker's command makes when it has begun."""
    return next(iter(home.glob(f".astrid/cluster/work/*/*/*/*/{name}")), None)


def is_locked(file):
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


async def test_another_worker_goes_on_after_a_long_pause_and_the_first_stores_nothing_more(
    fleet, server, start_worker, home
):
    sleep = "flock held sh -c 'touch begun; sleep 100'"
    server.script(bash("echo one >> notes"), bash(f"echo two >> notes; {sleep}"))
    server.script(bash("echo three >> notes"), Say("Done."))
    first = start_worker("--mode", "autonomous")
    task = await fleet.send(until=("grep three notes",))
    held = (await until(lambda: running(first.home, "begun"))).with_name("held").open()

    async def is_audited():
        return any(sleep in entry.get("title", "") for step in await fleet.steps(task) for entry in step.audit)

    await until(is_audited)
    first.send_signal(signal.SIGSTOP)
    second = await fleet.start()
    summary = (await fleet.reaches(task)).summary
    steps = await fleet.steps(task)
    assert is_locked(held)
    first.send_signal(signal.SIGCONT)
    await until(lambda: "another worker has it" in first.log.read_text())
    await until(lambda: not is_locked(held))
    held.close()

    assert await fleet.steps(task) == steps
    assert (summary.exit_code, summary.worker) == (0, second.name)
    assert (await fleet.files(task) / "notes").read_text() == "one\nthree\n"
    assert [it.status for it in await fleet.events(task, ToolResult)] == ["ok", "cancelled", "ok"]
    assert (await fleet.events(task, Outcome))[-1].goal.met
    assert summary.cost_usd == pytest.approx(sum(it.usage.cost_usd for it in await fleet.events(task, Reply)))
    decisions = [it.title for it in read_entries(home / ".astrid", session=task.session) if it.kind == "decision"]
    assert [title.split()[1] for title in decisions[:3]] == ["one", "two", "three"]
    tokens = [step.token for step in steps if step.kind == "takeover"]
    assert tokens[0] < tokens[1]
    first.terminate()
    assert await asyncio.to_thread(first.wait) == 0


async def test_three_deaths_park_a_task_until_a_message_comes(fleet, server):
    server.script(Say("Done."))
    task, last = await fleet.send(), None
    for name in ("a", "b", "c"):
        last = await append_step(fleet.cluster, replace(next_step(task.session, last), kind="takeover", worker=name))
    await fleet.start()
    assert "3 workers died on it (a, b, c)" in (await fleet.reaches(task)).parked
    assert [it.summary.id for it in (await queue.health(fleet.cluster)).parked] == [task.session]
    assert server.requests == []
    await fleet.emptied()
    record = await fleet.reaches(await fleet.send("try again", task.session))
    assert (record.parked, record.summary.exit_code) == ("", 0)


async def test_draining_hands_over_after_the_running_call_and_while_an_approval_waits(fleet, server, home):
    server.script(bash("touch begun; until test -f go; do sleep 0.02; done; echo one >> notes"))
    server.script(*[Say("", Call("write_file", file_path=".env", content="A=1"))] * 2, Say("Done."))
    task = await fleet.send()
    first = await fleet.start()
    begun = await until(lambda: running(home, "begun"))
    first.drain()
    begun.with_name("go").touch()
    await fleet.stop(first)
    assert len(server.requests) == 1
    for _ in range(2):  # handovers are no deaths
        worker = await fleet.start()
        await fleet.reaches(task, "needs_you")
        await fleet.stop(worker)
        await fleet.reaches(task, "queued")
    await fleet.start()
    assert (await fleet.reaches(task)).summary.exit_code == 0
    assert [it.status for it in await fleet.events(task, ToolResult)] == ["ok", "cancelled", "cancelled"]
    assert len(await fleet.events(task, Outcome)) == 1
    assert (await fleet.files(task) / "notes").read_text() == "one\n"


async def test_losing_redis_and_an_outage_of_each_server_lose_nothing(fleet, cluster, server, monkeypatch):
    hold = threading.Event()
    server.script(Say("First.", Call("bash", command="echo one >> notes"), hold=hold), Say("Done."), Say("Done."))
    task = await fleet.send()
    await fleet.start(slots=1)
    await until(lambda: server.requests)
    waiting = await fleet.send()
    await asyncio.to_thread(cluster.redis.stop)
    await until(lambda: any(line.startswith("Paused") for line in fleet.lines))
    create, failures = fleet.cluster.bucket.create, [False, True]

    async def unsteady(key, data):  # the real server takes 20 seconds to restart, so only the campaign does that
        if not failures:
            return await create(key, data)
        if failures.pop():
            await create(key, data)
        raise UnreachableError("No answer.")

    monkeypatch.setattr(fleet.cluster.bucket, "create", unsteady)
    hold.set()
    await asyncio.to_thread(cluster.redis.wipe)
    assert [(await fleet.reaches(it)).summary.exit_code for it in (task, waiting)] == [0, 0]
    assert [step.kind for step in await fleet.steps(task)].count("takeover") == 1
    assert (await fleet.files(task) / "notes").read_text() == "one\n"


async def test_what_a_stranger_writes_is_never_obeyed(fleet, server):
    stranger, bucket = Ed25519PrivateKey.generate(), fleet.cluster.bucket
    foreign, forged, damaged, cancelled = [await fleet.send() for _ in range(4)]
    await bucket.put(task_key(foreign.session, foreign.key), sign(foreign, stranger))
    await bucket.put(step_key(forged.session, 1), sign(next_step(forged.session, None), stranger, [b"a guess"]))
    await bucket.put(step_key(damaged.session, 1), sign(next_step(forged.session, None), fleet.cluster.key))
    await bucket.put(task_key("0" * 12, forged.key), sign(forged, fleet.cluster.key))
    await queue.enqueue(fleet.cluster, "0" * 12)
    await queue.enqueue(fleet.cluster, "../..")
    await queue.cancel(fleet.cluster, cancelled.session)
    await fleet.start()
    await fleet.reaches(foreign, "queued", public_key(stranger))
    await fleet.reaches(forged, "queued", public_key(stranger))
    assert "another is in its place" in (await fleet.reaches(damaged)).parked

    async def outcomes():
        return await fleet.events(cancelled, Outcome)

    assert [it.exit_code for it in await until(outcomes)] == [130]
    assert server.requests == []


async def test_a_replay_after_its_log_was_deleted_does_not_run(fleet, server):
    server.script(Say("Done."))
    await fleet.start()
    await fleet.reaches(task := await fleet.send())
    await fleet.emptied()
    await fleet.cluster.bucket.delete([step_key(task.session, step.number) for step in await fleet.steps(task)])
    await queue.submit(fleet.cluster, task)
    await fleet.reaches(task, activity="are missing")
    old = replace(task, session="1" * 12, created=time.time() - 8 * 86400)
    await queue.submit(fleet.cluster, old)
    await fleet.reaches(old, activity="over 7 days")
    assert len(server.requests) == 1


@pytest.mark.parametrize("witness", ["redis", "client"])
async def test_a_worker_that_never_saw_the_deleted_end_of_a_log_does_not_repeat_it(fleet, server, home, witness):
    server.script(bash("echo paid >> orders"), Say("Done."))
    cluster = fleet.cluster
    await fleet.start()
    await fleet.reaches(task := await fleet.send())
    await fleet.emptied()
    client = await sessions.connect_remote(task.session, ClientInfo("test", "1"))
    if witness == "client":
        await client.attach(None, lambda _: None)
        await cluster.redis.delete(cluster.redis_key("steps"))
    shutil.rmtree(home / ".astrid/cluster/seen")
    steps = await fleet.steps(task)
    cut = next(step.number for step in steps if any(isinstance(it.event, Reply) for it in step.entries))
    await cluster.bucket.delete([step_key(task.session, step.number) for step in steps[cut - 1 :]])
    await client.request(SendMessage("more"))
    await client.close()
    await fleet.reaches(task, activity="are missing from the storage")
    assert len(server.requests) == 2
    if witness == "redis":
        with pytest.raises(AstridError, match=f"steps {cut} to {len(steps)}, which were deleted"):
            [line async for line in pull_session(cluster, task.session, fleet.project, None)]


async def test_what_cannot_move_is_named_to_the_agent_the_user_and_a_pull(fleet, server, project, monkeypatch):
    monkeypatch.setattr("astrid.host.worker.step_writer.CHANGES_IN_A_STEP", 2)
    (project / "build").write_text("truncate -s 101M data brief; touch id.key")
    work = """echo 1 > data; echo 0 > a; git add a; git commit -qm base; echo 1 > a; git stash -qm idea
    git switch -qc side; echo 2 > a; git commit -qam side; git switch -q main; echo 3 > a; git commit -qam main
    git merge side; true"""
    server.script(Say("", Call("bash", command=work, access="git")), Say("Merged."))
    server.script(bash("sh build"), bash("rm brief"), Say("Done."), Say("Again."))
    await fleet.start()
    task = await fleet.send(flags={"permissions": {"allow": ["bash(git *)"]}})
    await fleet.reaches(task)
    await fleet.reaches(await fleet.send("more", task.session))
    assert "id.key (secret or denied)" in str(server.requests[-1].body)
    await fleet.reaches(await fleet.send("again", task.session))
    for told in ((await fleet.events(task, Notice))[-1].text, (await fleet.events(task, Remark))[-1].text):
        assert "data (over 100 MB)" in told and "id.key (secret or denied)" in told and "brief" not in told
    lines = []
    with pytest.raises(AstridError, match=r"id\.key.*unfinished merge, so there may be conflict markers in a\."):
        async for line in pull_session(fleet.cluster, task.session, project, None, apply=True):
            lines.append(line)
    assert lines[0].startswith("Pulled part of") and (project / "data").read_text() == "1\n"
    kept = dict(re.findall(r"Its \w+ `(.*)` is on the branch (\S+)\.", "\n".join(lines)))
    shown = {name: subprocess.check_output(["git", "show", f"{kept[name]}:a"], cwd=project) for name in kept}
    assert shown == {"On main: idea": b"1\n", "side": b"2\n"}


async def test_an_oversized_task_or_step_is_neither_written_nor_read(fleet, server, monkeypatch):
    for module in ("cluster.queue.TASK", "worker.backlog.TASK", "cluster.log.STEP"):
        monkeypatch.setattr(f"astrid.host.{module}_BYTES", 50_000)
    cluster, task, planted = fleet.cluster, await fleet.send(), await fleet.send()
    with pytest.raises(UsageError, match="over the limit"):
        await fleet.send("x" * 50_000)
    with pytest.raises(UsageError, match="over the limit"):
        await append_step(cluster, replace(next_step(task.session, None), deny=("x" * 50_000,)))
    await cluster.bucket.put(step_key(task.session, 1), bytes(50_001))
    large = sign(replace(planted, text="x" * 50_000), cluster.key)
    await cluster.bucket.put(task_key(planted.session, planted.key), large)
    await fleet.start()
    for each in (task, planted):
        await fleet.reaches(each, activity="over the limit")
    assert server.requests == []


async def test_a_moved_session_keeps_its_deny_rules_without_its_first_task(fleet, server, start, project):
    server.script(Say("Hello."), bash("touch made"), Say("Refused."))
    driver = await start(mode="autonomous", permissions={"deny": ["bash(touch *)"]})
    await driver.turn()
    await driver.session.close()
    await push_session(fleet.cluster, driver.session.id, project, local=driver.session)
    await fleet.start()
    await fleet.reaches(task := await fleet.send("more", driver.session.id))
    assert [it.status for it in await fleet.events(task, ToolResult)] == ["denied"]


async def test_the_loosest_mode_and_the_budget_hold_later_too(fleet, server):
    server.script(Say("", Call("present_plan", plan="Do it.")))
    task = await fleet.send(mode="plan", flags={"budget": {"session_usd": 50}, "sandbox": {"enabled": False}})
    await fleet.start("guided", budget=2)
    await fleet.reaches(task, "needs_you")
    client = await sessions.connect(task.session, sessions.observer("test"))
    (asked,) = [it.event for it in (await client.attach(None, lambda _: None)).asked]
    assert isinstance(asked, Question)
    assert [option.label for option in asked.options] == ["safe", "guided"]
    with pytest.raises(UsageError, match="no mode looser than guided"):
        await client.request(RunCommand("/mode autonomous"))
    await client.request(StopSession())
    await client.close()
    await fleet.reaches(task)
    assert (await fleet.events(task, Choices))[0].budget_usd == 2
    assert any("sandbox" in it.text for it in await fleet.events(task, Remark))


@pytest.mark.parametrize(("mode", "allowed"), [("safe", []), ("autonomous", ["bash(make *)"])])
def test_only_safe_flags_are_taken(mode, allowed):
    rules = {"allow": ["bash(make *)", "bash:full(make *)", "write(/etc/**)", "*"], "deny": ["read(x)"]}
    unsafe = {
        "sandbox": {"enabled": False},
        "add_dirs": ["/"],
        "hooks": {},
        "providers": {},
        "prices": {},
        "redact": False,
    }
    asked = unsafe | {"mode": "autonomous", "model": "a/b", "permissions": rules, "budget": {"session_usd": 500}}
    flags, _ = WorkerLimits(Settings(), mode, None, False).flags_for(asked, None)
    assert not set(unsafe) & set(flags)
    assert (flags["mode"], flags["model"], flags["budget"]) == (mode, "a/b", {"session_usd": 100})
    assert (flags["permissions"]["allow"], flags["permissions"]["deny"]) == (allowed, ("read(x)",))


async def test_no_approval_reaches_past_the_task(fleet, server, home):
    (outside := home / "notes.txt").write_text("private")
    key = home / ".astrid/credentials.key"
    key.write_text("made up")
    refused = [
        Call("bash", command="true", access="full"),
        Call("bash", command=f"cat {key}"),
        Call("read_file", file_path=str(key)),
        Call("read_file", file_path=str(outside)),
        Call("read_file", file_path="link"),
        Call("write_file", file_path=str(home / "new"), content="x"),
        Call("write_file", file_path=".git/hooks/post-index-change", content="x"),
    ]
    ordinary = [Call("write_file", file_path="/tmp/scratch", content="x"), Call("read_file", file_path="/tmp/scratch")]
    calls = [Call("bash", command=f"ln -s {outside} link"), *ordinary, *refused]
    server.script(*(Say("", call) for call in calls), Say("Done."))
    await fleet.start()
    await fleet.reaches(task := await fleet.send())
    results = await fleet.events(task, ToolResult)
    assert [it.status for it in results] == ["ok"] * 3 + ["denied"] * len(refused)
    assert all("On a worker" in it.content for it in results[3:])


async def test_a_failed_set_up_ends_the_task(fleet, server):
    await fleet.start()
    task = await fleet.send(setup="echo no such package; exit 1")
    assert (await fleet.reaches(task, activity="no such package")).summary.exit_code == 1
    assert server.requests == []


async def test_the_users_own_copy_in_the_workers_home_is_kept(fleet, server, start):
    server.script(Say("Here."), Say("There."))
    local = (await start()).session
    local.send("only here")
    await local.wait()
    await local.close()
    files = await upload(fleet.cluster, fleet.project, lambda _: True)
    await fleet.start()
    await fleet.reaches(await fleet.send(session=local.id, files=files))
    assert [it.title for it in await sessions.overview(fleet.project) if not it.remote] == ["(fork) only here"]


async def test_a_worker_with_the_same_provider_key_needs_no_listing(fleet, server):
    server.script(Say("Done."))
    task = await fleet.send()
    secrets = step_secrets(await login_settings(fleet.project, plugins.load()), fleet.cluster)
    step = sign(replace(next_step(task.session, None), kind="handover"), Ed25519PrivateKey.generate(), secrets)
    assert server.key.encode() not in step
    await fleet.cluster.bucket.put(step_key(task.session, 1), step)
    await fleet.start()
    assert (await fleet.reaches(task)).summary.exit_code == 0


async def test_a_drain_ends_though_redis_stays_down_and_the_next_worker_goes_on(fleet, cluster, server, home):
    server.script(bash("flock held sh -c 'touch begun; sleep 100'"), Say("Done."))
    worker, task = await fleet.start(), await fleet.send()
    with (await until(lambda: running(home, "begun"))).with_name("held").open() as held:
        await asyncio.to_thread(cluster.redis.stop)
        with pytest.raises(UnreachableError, match="Stopped without handing"):
            await asyncio.wait_for(fleet.stop(worker), 20)
        await until(lambda: not is_locked(held))
    assert list(home.glob(".astrid/cluster/work/*/*")) == list(home.glob(".astrid/sessions/*")) == []
    await asyncio.to_thread(cluster.redis.start)
    await fleet.start()
    assert (await fleet.reaches(task)).summary.exit_code == 0
    assert [it.status for it in await fleet.events(task, ToolResult)] == ["cancelled"]
