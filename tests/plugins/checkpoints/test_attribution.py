"""Whose each change is, while several parties write at once."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

from astrid.plugins.checkpoints.types import ChangedPaths
from astrid.protocol.errors import AstridError, ToolError
from tests.support.sandboxed import appears
from tests.support.trees import accept, actions, command, edit, picture, rewind, running, sh

observed = pytest.mark.parametrize("method", ["observed"], indirect=True)
scanned = pytest.mark.parametrize("method", ["scanned"], indirect=True)
LINES = "".join(f"{number}\n" for number in range(9))

SESSION = """
import asyncio, os, sys
from pathlib import Path
from astrid.plugins.checkpoints.types import CheckpointSettings
from astrid.protocol.errors import AstridError
from astrid.plugins.checkpoints.session import Checkpoints
from tests.support.trees import running

async def main(home, work, script):
    checkpoints = Checkpoints(Path(home), Path(work), "one", CheckpointSettings(), bool, (), print)
    async with running(checkpoints, Path(work), script) as printed:
        await printed()
        print("ready", flush=True)
        await asyncio.sleep(60)

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture
def other_astrid(tmp_path, work):
    """A process that has the session "one" open, and whose script has printed a line."""
    started = []

    def start(script):
        argv = [sys.executable, "-c", SESSION, tmp_path / "home", work, script]
        started.append(process := subprocess.Popen(argv, env={"PATH": os.environ["PATH"]}, stdout=subprocess.PIPE))
        assert process.stdout.readline() == b"ready\n"
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate()


def contents(work):
    return {name: data.decode() for name, (_, data) in picture(work).items() if data is not None}


async def sources(checkpoints, turn=0):
    return {item.path: (item.source, item.chosen) for item in (await checkpoints.plan(turn)).items}


@observed
async def test_what_the_user_saves_during_a_command_stays(open_checkpoints, work):
    (work / "mine").write_text("old")
    (work / "shared").write_text(LINES)
    checkpoints = open_checkpoints()
    async with running(
        checkpoints, work, "sed -i s/0/agent/ shared; touch a; mkdir d; echo; read _; touch b"
    ) as printed:
        await printed()
        (work / "mine").write_text("new")
        (work / "d/fresh").write_text("")
        (work / "shared").write_text((work / "shared").read_text().replace("8", "user"))
    await rewind(checkpoints)
    assert contents(work) == {"mine": "new", "d/fresh": "", "shared": LINES.replace("8", "user")}


@scanned
async def test_without_observation_only_edits_start_ticked(open_checkpoints, work):
    checkpoints = open_checkpoints()
    async with running(checkpoints, work, "touch made; echo; read _") as printed:
        await printed()
        await edit(checkpoints, work / "edited", "x")
        (work / "mine").touch()
    unsure = ("uncertain", False)
    assert await sources(checkpoints) == {"edited": ("edit", True), "made": unsure, "mine": unsure}
    assert await checkpoints.files(0) == ChangedPaths(("edited",), ("made", "mine"))
    (work / "later").touch()
    assert "later" not in await sources(checkpoints)


async def test_a_jobs_changes_belong_to_the_turn_in_which_they_happen(open_checkpoints, work):
    checkpoints = open_checkpoints()
    async with running(
        checkpoints, work, "exec 3> log; echo 1 >&3; echo; read _; echo 2 >&3; touch late; echo; read _"
    ) as printed:
        go_on = await printed()
        checkpoints.begin_turn(2)
        await checkpoints.steps()
        go_on()
        await printed()
    await rewind(checkpoints, 2)
    assert contents(work) == {"log": "1\n"}
    await rewind(checkpoints, 1)
    assert contents(work) == {}


@observed
async def test_a_file_that_a_job_has_open_is_left_and_the_job_is_named(open_checkpoints, work):
    checkpoints = open_checkpoints()
    async with running(checkpoints, work, "exec 3> log; echo 1 >&3; touch other; echo; read _") as printed:
        await printed()
        plan = await checkpoints.plan(0)
        assert [job.paths for job in plan.jobs] == [("log", "other")]
        restored = await accept(checkpoints, plan)
    assert (restored.done, restored.left) == (("other",), {"log": "a running program has it open"})


@observed
@pytest.mark.parametrize("user", ["echo user >> log", "cp log new; echo user >> new; mv new log"])
async def test_a_file_that_both_write_at_once_is_uncertain(open_checkpoints, work, user):
    checkpoints = open_checkpoints()
    async with running(checkpoints, work, "exec 3>> log; echo job >&3; echo; read _") as printed:
        await printed()
        await checkpoints.steps()
        sh(work, user)
        async with asyncio.timeout(20):
            while await sources(checkpoints) != {"log": ("uncertain", False)}:
                await asyncio.sleep(0.05)
    await rewind(checkpoints)
    assert contents(work) == {"log": "job\nuser\n"}


@observed
async def test_a_file_that_the_users_program_has_open_is_uncertain(open_checkpoints, work):
    checkpoints = open_checkpoints()
    with open(work / "log", "w"):
        await command(checkpoints, work, "echo agent >> log")
    assert await sources(checkpoints) == {"log": ("uncertain", False)}


@observed
async def test_two_astrids_each_take_back_their_own(open_checkpoints, work):
    ours, theirs = open_checkpoints(), open_checkpoints("two")
    async with running(ours, work, "touch ours; echo; read _; touch ours2") as printed:
        await printed()
        await edit(theirs, work / "new/theirs", "x")
        await command(theirs, work, "touch theirs")
    assert set((await rewind(ours)).done) == {"ours", "ours2"}
    assert set((await rewind(theirs)).done) == {"new", "new/theirs", "theirs"}


@observed
async def test_a_kill_leaves_the_changes_certain(open_checkpoints, work, other_astrid):
    (work / "file").write_text("old")
    killed = other_astrid("rm file; exec 3> open; echo x >&3; echo; sleep 60")
    killed.kill()
    killed.wait()
    (work / "mine").touch()
    await rewind(open_checkpoints())
    assert contents(work) == {"file": "old", "mine": ""}


@observed
async def test_if_the_recorder_is_killed_too_only_open_files_are_uncertain(open_checkpoints, work, other_astrid):
    sh(work, "echo old > file; echo old > open")
    killed = other_astrid(
        "rm file; exec 3> open; echo x >&3; mkdir d; sleep 0.1; echo y >&3; echo $PPID > ../recorder; echo; sleep 60"
    )
    os.kill(int((work.parent / "recorder").read_text()), signal.SIGKILL)
    killed.kill()
    found = await sources(checkpoints := open_checkpoints())
    assert (found["file"], found["open"]) == (("command", True), ("uncertain", False))
    await checkpoints.restore(await checkpoints.plan(0), set(found))
    assert contents(work) == {"file": "old\n", "open": "old\n"}


@observed
async def test_a_suspended_astrid_holds_up_neither_its_command_nor_another_astrid(open_checkpoints, work, other_astrid):
    suspended = other_astrid("echo; until [ -e ../go ]; do sleep 0.02; done; touch late")
    suspended.send_signal(signal.SIGSTOP)
    (work.parent / "go").touch()
    await appears(work / "late")
    checkpoints = open_checkpoints("two")
    await command(checkpoints, work, "touch ours")
    assert await actions(checkpoints) == {"ours": "delete"}


@observed
async def test_a_daemon_can_still_write_after_astrid_has_gone(open_checkpoints, work):
    checkpoints = open_checkpoints()
    daemon = "setsid sh -c 'until [ -e go ]; do sleep 0.02; done; touch late' >/dev/null 2>&1 & sleep 0.2"
    await command(checkpoints, work, daemon, sandboxed=False)
    await checkpoints.close()
    (work / "go").touch()
    await appears(work / "late")
    assert await actions(open_checkpoints()) == {}


@observed
async def test_what_a_command_changes_outside_and_in_git_is_named(open_checkpoints, work):
    sh(work, "git init -q; echo old > ../outside")
    checkpoints = open_checkpoints()
    await command(checkpoints, work, "git status; touch ../passing; rm ../passing", sandboxed=False)
    assert (await checkpoints.plan(0)).unrecorded == {}
    await command(checkpoints, work, "echo new > ../outside; git switch -qc other", sandboxed=False)
    assert set((await checkpoints.plan(0)).unrecorded) == {".git", str(work.parent / "outside")}


@observed
async def test_a_file_of_the_agents_that_the_user_renamed_is_named(open_checkpoints, work):
    checkpoints = open_checkpoints()
    await command(checkpoints, work, "touch made")
    sh(work, "mv made kept")
    plan = await checkpoints.plan(0)
    assert (plan.items, plan.gone) == ([], ("made",))


@observed
async def test_hard_links_and_links_through_other_folders_are_followed(open_checkpoints, work):
    sh(work, "echo old > a; ln a b; echo old > c; ln -s $PWD ../way")
    checkpoints = open_checkpoints()
    await command(
        checkpoints, work, "echo new > a; cd /; echo new > $HOME/way/c; exec 3< $HOME/work; echo new > /dev/fd/3/d"
    )
    await rewind(checkpoints)
    assert contents(work) == dict.fromkeys("abc", "old\n")


async def test_a_save_right_after_an_edit_is_not_taken_for_the_edit(open_checkpoints, work):
    file, checkpoints = work / "file", open_checkpoints()
    file.write_text(LINES)
    async with checkpoints.step("call", "edit", (file,)) as checkpoint:
        await checkpoint.intend({file: (text := LINES.replace("0", "agent")).encode()})
        file.write_text(text.replace("8", "user"))
    await rewind(checkpoints)
    assert file.read_text() == LINES.replace("8", "user")


async def test_a_file_over_the_limit_is_saved_only_once_a_tool_has_accepted_it(open_checkpoints, work, tmp_path):
    file, checkpoints = work / "file", open_checkpoints(file_bytes=1000)
    file.write_bytes(data := os.urandom(2_000_000))
    with pytest.raises(ToolError):
        async with checkpoints.step("call", "edit", (file,)):
            raise ToolError("It is too large.")
    assert await checkpoints.steps() == []
    assert sum(it.stat().st_size for it in (tmp_path / "home").rglob("*")) < len(data)
    await edit(checkpoints, file, "edited")
    await rewind(checkpoints)
    assert file.read_bytes() == data


async def test_edits_of_one_file_by_two_astrids_take_turns(open_checkpoints, work):
    file, first, second = work / "file", open_checkpoints(), open_checkpoints("two")
    file.write_text("")

    async def add(checkpoints):
        async with checkpoints.step("call", "edit", (file,)):
            text = file.read_text()
            await asyncio.sleep(0.05)
            file.write_text(f"{text}line\n")

    await asyncio.gather(add(first), add(first), add(second))
    assert file.read_text() == "line\n" * 3


@observed
async def test_the_users_work_in_a_new_folder_of_build_output_stays(open_checkpoints, work):
    checkpoints = open_checkpoints()
    script = "mkdir $PWD/vendor; echo agent > $PWD/vendor/a; sleep 0.5; echo; read _; echo agent > $PWD/vendor/b"
    async with running(checkpoints, work, script) as printed:
        await printed()
        sh(work, "echo user > vendor/a; echo user > vendor/b")
    await rewind(checkpoints)
    assert contents(work) == {"vendor/a": "user\n", "vendor/b": "user\n"}


@observed
async def test_a_change_to_gits_index_is_named_and_a_servers_socket_goes(open_checkpoints, work):
    sh(work, "git init -q; touch a; git add a")
    checkpoints = open_checkpoints()
    bind = "import socket; socket.socket(socket.AF_UNIX).bind('run/s')"
    await command(checkpoints, work, f'git rm -q --cached a; mkdir run; {sys.executable} -c "{bind}"')
    plan = await checkpoints.plan(0)
    await accept(checkpoints, plan)
    assert set(plan.unrecorded) == {".git"} and not (work / "run").exists()


@observed
async def test_a_save_during_a_function_tool_is_not_taken_for_the_tools(open_checkpoints, work):
    checkpoints = open_checkpoints()
    async with checkpoints.step("call", "tool") as checkpoint, checkpoint.in_process():
        (work / "both").write_text("tool")
        (work / "its").write_text("tool")
        sh(work, "echo user > both")
    assert await sources(checkpoints) == {"both": ("uncertain", False), "its": ("command", True)}


@observed
async def test_a_bad_request_or_a_very_deep_folder_does_not_end_the_recorder(open_checkpoints, work):
    checkpoints = open_checkpoints()
    async with running(
        checkpoints, work, "echo; read _; mkdir -p $(printf 'a/%.0s' {1..1100}); rm -r a; touch b"
    ) as printed:
        await printed()
        async with checkpoints.step("call", "bad") as checkpoint:
            with pytest.raises(AstridError, match="could not spawn"):
                await checkpoint.spawn(["true"], work, {"": "x"}, {0: 0}, frozenset())
    assert await actions(checkpoints) == {"b": "delete"}


@observed
async def test_an_astrid_that_a_command_starts_can_use_the_same_store(open_checkpoints, work, tmp_path):
    opening = "import sys, pathlib, time; from astrid.plugins.checkpoints.store import *"
    opening += "; s = CheckpointStore(store_path(*map(pathlib.Path, sys.argv[1:]))); s.begin(); time.sleep(0.3)"
    opening += "; s.path.with_name('other').touch(); s.commit()"
    script = f'{sys.executable} -c "{opening}" {tmp_path}/home {work} & while kill -0 $! 2>&-; do echo >> log; done'
    checkpoints = open_checkpoints()
    await command(checkpoints, work, script, sandboxed=False)
    assert await actions(checkpoints) == {"log": "delete"}
