import asyncio
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from astrid.core.errors import AstridError
from astrid.store.checkpoints import forget_session
from astrid.store.checkpoints.store import DAY, Store, store_path
from tests.support.trees import actions, command, edit, picture, rewind

KILLED = """
import asyncio, os, sys
from pathlib import Path
from astrid.config.settings import CheckpointSettings
from astrid.store.checkpoints import Checkpoints

async def main(home, work):
    checkpoints = Checkpoints(home, work, "one", CheckpointSettings(), bool, (), print)
    async with checkpoints.step(1, "a", "rm", None), checkpoints.step(1, "b", "edit", (work / "edited",)):
        (work / "file").unlink()
        (work / "edited").touch()
        os.kill(os.getpid(), 9)

asyncio.run(main(*map(Path, sys.argv[1:])))
"""


@pytest.fixture
def store(tmp_path, work):
    return store_path(tmp_path / "home", work)


async def sources(checkpoints, turn=0):
    return {item.path: (item.source, item.chosen) for item in (await checkpoints.plan(turn)).items}


async def test_a_session_that_writes_nothing_makes_no_store(start, store):
    checkpoints = start()
    assert (await checkpoints.changes(), await checkpoints.steps()) == ([], [])
    assert not store.exists()


async def test_what_overlaps_a_job_is_uncertain_unless_a_file_tool_wrote_it(start, work):
    checkpoints = start()
    async with checkpoints.job(1, "job", "serve"):
        await edit(checkpoints, work / "edited", "x", turn=2)
        await command(checkpoints, work, "touch made", turn=2)
        (work / "log").touch()
    unsure = ("uncertain", False)
    assert await sources(checkpoints, 2) == {"edited": ("edit", True), "made": unsure, "log": unsure}
    await rewind(checkpoints)
    assert set(picture(work)) == {"made", "log"}
    assert (await checkpoints.restore(await checkpoints.plan(0), {"log"})).done == ("log",)


async def test_parallel_commands_of_one_session_are_certain(start, work):
    checkpoints = start()
    async with checkpoints.step(1, "slow", "slow", None):
        (work / "a").touch()
        await command(checkpoints, work, "touch b")
        (work / "c").touch()
    assert await sources(checkpoints) == dict.fromkeys("abc", ("command", True))


async def test_another_astrids_work_is_not_taken_for_ours(start, work):
    ours, theirs = start(), start("two")
    async with ours.step(1, "call", "slow", None):
        (work / "ours").touch()
        await edit(theirs, work / "new/theirs", "x")
        await command(theirs, work, "touch either")
    await ours.steps()
    await command(theirs, work, "touch later")
    assert await sources(ours) == {"ours": ("command", True), "either": ("uncertain", False)}
    assert set((await rewind(theirs)).done) == {"new", "new/theirs", "later"}


async def test_a_cancelled_step_is_recorded(start, work):
    checkpoints = start()
    with pytest.raises(asyncio.CancelledError):
        async with checkpoints.step(1, "call", "touch", None):
            (work / "half").touch()
            raise asyncio.CancelledError
    await checkpoints.close()
    assert await sources(start()) == {"half": ("command", True)}


async def test_a_step_cancelled_while_entering_does_not_stay_open(start, work):
    checkpoints = start()
    task = asyncio.create_task(command(checkpoints, work, "true"))
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    await checkpoints.steps()
    (work / "mine").touch()
    assert await checkpoints.steps() == []


async def test_steps_left_open_by_a_kill_are_uncertain(start, work, tmp_path):
    (work / "file").write_text("old")
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path / "home", work], env={})
    assert killed.returncode == -signal.SIGKILL
    checkpoints = start()
    assert await sources(checkpoints) == dict.fromkeys(["file", "edited"], ("uncertain", False))
    (work / "mine").touch()
    await checkpoints.restore(await checkpoints.plan(0), {"file", "edited", "mine"})
    assert {name: data for name, (_, data) in picture(work).items()} == {"file": b"old", "mine": b""}


async def test_without_room_for_a_checkpoint_the_action_does_not_run(start, work, monkeypatch):
    checkpoints = start()
    await command(checkpoints, work, "true")
    (work / "file").write_text("the user's")

    def full(store, data):
        raise sqlite3.OperationalError("database or disk is full")

    with monkeypatch.context() as patch, pytest.raises(AstridError, match="disk is full"):
        patch.setattr(Store, "put", full)
        await command(checkpoints, work, "rm file")
    await command(checkpoints, work, "rm file")
    await rewind(checkpoints)
    assert (work / "file").read_text() == "the user's"


async def test_a_damaged_store_is_set_aside_and_a_newer_one_is_named(start, work, store, warnings):
    store.parent.mkdir(parents=True)
    store.write_text("not a database" * 99)
    checkpoints = start()
    await command(checkpoints, work, "touch file")
    assert await sources(checkpoints) == {"file": ("command", True)}
    (kept,) = store.parent.glob("*.damaged-*")
    assert kept.read_text() == "not a database" * 99 and kept.name in warnings[0]
    await checkpoints.close()
    with closing(sqlite3.connect(store)) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(AstridError, match="newer astrid"):
        await command(start(), work, "true")


@pytest.mark.parametrize("cap", [{"files": 10}, {"store_bytes": 1_000_000}])
async def test_a_huge_folder_gets_one_warning_no_snapshot_and_still_holds_edits(start, work, store, warnings, cap):
    for number in range(20):
        (work / str(number)).write_bytes(os.urandom(50_000))
    checkpoints = start(**cap)
    await command(checkpoints, work, "touch a")
    await command(checkpoints, work, "touch b")
    await edit(checkpoints, work / "edited", "x")
    [warning] = warnings
    assert f"checkpoints.{next(iter(cap))}" in warning
    assert await actions(checkpoints) == {"edited": "delete"}
    assert not checkpoints.holds(work / "0")
    await checkpoints.close()
    assert store.stat().st_size < 100_000


async def test_a_full_store_drops_its_oldest_steps(start, work, store, warnings):
    checkpoints = start(store_bytes=500_000)
    for turn in range(12):
        await command(checkpoints, work, "cp file last || true; head -c 100000 /dev/urandom > file", turn)
    turns = [step.turn for step in await checkpoints.steps()]
    assert turns == list(range(turns[0], 12)) and turns[0] > 0
    assert "oldest checkpoints" in warnings[0]
    last = (work / "last").read_bytes()
    await rewind(checkpoints, 11)
    assert (work / "file").read_bytes() == last
    await checkpoints.close()
    assert store.stat().st_size <= 500_000


async def test_old_steps_expire(start, work, monkeypatch):
    checkpoints = start(keep_days=3)
    await command(checkpoints, work, "touch old")
    later = time.time() + 4 * DAY
    monkeypatch.setattr(time, "time", lambda: later)
    await command(checkpoints, work, "touch new", turn=2)
    assert await actions(checkpoints) == {"new": "delete"}


async def test_a_fork_keeps_its_history_when_the_original_is_forgotten(start, work, store, tmp_path):
    data = os.urandom(500_000)
    (work / "file").write_bytes(data)
    original, fork = start(), start("fork")
    await command(original, work, "rm file")
    await command(original, work, "touch undone", turn=2)
    await rewind(original, 2)
    await fork.copy_from("one")
    forget_session(tmp_path / "home", work, "one")
    assert await original.steps() == []
    assert [step.paths for step in await fork.steps()] == [("file",)]
    await rewind(fork)
    assert (work / "file").read_bytes() == data
    await original.close()
    await fork.close()
    forget_session(tmp_path / "home", work, "fork")
    assert store.stat().st_size < 100_000


async def test_edits_of_one_file_by_two_astrids_take_turns(start, work):
    file, first, second = work / "file", start(), start()
    file.write_text("")

    async def add(checkpoints):
        async with checkpoints.step(1, "call", "edit", (file,)):
            text = file.read_text()
            await asyncio.sleep(0.05)
            file.write_text(f"{text}line\n")

    await asyncio.gather(add(first), add(first), add(second))
    assert file.read_text() == "line\n" * 3
    await second.close()
    await rewind(first)
    assert file.read_text() == ""
