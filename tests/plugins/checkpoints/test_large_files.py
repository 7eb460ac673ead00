"""What is too large to copy is kept as a link, or is not destroyed, or is named."""

import os

import pytest

from astrid.plugins.checkpoints.change_log import forget_sessions
from astrid.protocol.events import Answer
from astrid.protocol.messages import ToolResult
from tests.support.model import Call, Say
from tests.support.trees import accept, actions, command, picture, rewind, sh

observed = pytest.mark.parametrize("method", ["observed"], indirect=True)
DATA = os.urandom(300_000)
TOO_LARGE_TO_LINK = {"file_bytes": 1000, "store_bytes": 300_000}


def kept(tmp_path):
    return list(tmp_path.glob("home/workspaces/*/large-files/*"))


@observed
@pytest.mark.parametrize(
    "script",
    [
        "rm big",
        "echo small > new; mv new big",
        "cat big big > new; mv new big",
        "mkdir build; mv big build; rm -r build",
    ],
)
async def test_a_large_file_that_loses_its_name_comes_back(open_checkpoints, work, tmp_path, script):
    (work / "big").write_bytes(DATA)
    before, checkpoints = picture(work), open_checkpoints(file_bytes=1000)
    await command(checkpoints, work, script)
    assert (await checkpoints.files(0)).unsaved == ()
    after, restored = picture(work), await rewind(checkpoints)
    assert picture(work) == before
    await accept(checkpoints, await checkpoints.plan_undo(restored.id))
    assert picture(work) == after
    await checkpoints.close()
    forget_sessions(tmp_path / "home", work, "one")
    assert kept(tmp_path) == []


@observed
async def test_a_large_file_is_never_overwritten_without_a_checkpoint(open_checkpoints, work):
    (work / "big").write_bytes(DATA)
    checkpoints = open_checkpoints(**TOO_LARGE_TO_LINK)
    await command(checkpoints, work, "! rm -f big; ! cp /dev/null big; touch -c big; mv big moved; ! tee moved <&-")
    await command(checkpoints, work, "echo more >> moved; ! cp /dev/null moved", turn=2)
    assert (work / "moved").read_bytes() == DATA + b"more\n"
    await command(checkpoints, work, "echo > moved", turn=3, sandboxed=False)
    assert (await checkpoints.files(3)).unsaved == ("moved",)
    assert await actions(checkpoints, 3) == {"moved": "conflict"}


@observed
async def test_a_large_database_can_be_updated_and_that_is_named(open_checkpoints, work):
    (work / "big").write_bytes(DATA)
    checkpoints = open_checkpoints(**TOO_LARGE_TO_LINK)
    await command(checkpoints, work, "printf new | dd of=big conv=notrunc status=none")
    assert (work / "big").read_bytes() == b"new" + DATA[3:]
    assert (await checkpoints.files(0)).unsaved == ("big",)


@observed
async def test_a_large_file_cannot_be_emptied_once_it_is_open(open_checkpoints, work):
    (work / "big").write_bytes(DATA)
    checkpoints = open_checkpoints(**TOO_LARGE_TO_LINK)
    await command(checkpoints, work, "! truncate -s 0 big && truncate -s 299999 big")
    assert (work / "big").read_bytes() == DATA[:-1]
    await command(checkpoints, work, "truncate -s 4G big && truncate -s 1 big", turn=2)
    await command(checkpoints, work, "echo a > small; truncate -s 0 small", turn=3)
    assert (work / "small").read_bytes() == b""


@observed
async def test_a_file_that_a_rewind_brought_back_is_still_the_users(open_checkpoints, work):
    (work / "big").write_bytes(DATA)
    checkpoints = open_checkpoints(file_bytes=1000)
    await command(checkpoints, work, "rm big")
    await rewind(checkpoints)
    await command(checkpoints, work, "echo > big || true", turn=2)  # refused, unless the disk has reflinks
    await rewind(checkpoints, 2)
    assert (work / "big").read_bytes() == DATA


@observed
async def test_the_agents_own_files_and_build_output_are_never_refused(open_checkpoints, work, tmp_path):
    sh(work, "mkdir node_modules; head -c 400000 /dev/zero > node_modules/big")
    checkpoints, make = open_checkpoints(**TOO_LARGE_TO_LINK), "head -c 5000000 /dev/zero > made"
    await command(checkpoints, work, f"{make}; {make}; rm made node_modules/big; {make}")
    assert (await checkpoints.files(0)).unsaved == ("node_modules/",)
    for turn in (2, 3):
        await command(checkpoints, work, make, turn)
    assert kept(tmp_path) == []


@observed
async def test_a_kept_file_that_changed_under_another_name_is_not_passed_off_as_the_old_one(open_checkpoints, work):
    (work / "big").write_bytes(DATA)
    os.link(work / "big", work.parent / "other")
    checkpoints = open_checkpoints(file_bytes=1000)
    await command(checkpoints, work, "rm big")
    sh(work, "echo x >> ../other")
    assert await actions(checkpoints) == {"big": "conflict"}


@observed
async def test_kept_files_count_towards_the_size_of_the_store(open_checkpoints, work, tmp_path, warnings):
    checkpoints = open_checkpoints(file_bytes=1000, store_bytes=600_000)
    for turn in (1, 2):
        (work / f"big{turn}").write_bytes(DATA)
        await command(checkpoints, work, f"rm big{turn}", turn)
    assert len(kept(tmp_path)) == 1 and "oldest checkpoints" in warnings[0]
    assert await actions(checkpoints) == {"big2": "restore"}


@pytest.mark.parametrize("script", ["rm -rf sub", "git clean -ffdq"])
async def test_a_nested_repository_comes_back_or_is_named(open_checkpoints, work, method, script):
    sh(work, "git init -q --template=; git init -q --template= sub; cd sub; head -c 9000 /dev/urandom > a; git add a")
    before, checkpoints = picture(work / "sub"), open_checkpoints(file_bytes=1000)
    await command(checkpoints, work, script)
    if method == "scanned":
        assert set((await checkpoints.files(0)).unsaved) == {"sub/a", "sub/.git"}
    else:
        assert await actions(checkpoints) == dict.fromkeys(("sub", "sub/.git/", "sub/a"), "restore")
        await rewind(checkpoints)
        assert picture(work / "sub") == before


@observed
async def test_a_rewind_brings_back_no_hook_and_no_repository_that_the_command_made(open_checkpoints, work):
    sh(work, "git init -q sub")
    checkpoints = open_checkpoints()
    await command(checkpoints, work, "touch sub/.git/hooks/pre-commit; git init -q new; rm -rf sub new")
    await rewind(checkpoints)
    assert (work / "sub/.git/HEAD").exists()
    assert not (work / "sub/.git/hooks/pre-commit").exists() and not (work / "new").exists()


@observed
async def test_the_model_is_told_how_to_go_on_and_the_user_can_agree(start, server, project, method):
    (project / "big.db").write_bytes(DATA)
    (project / "clean.sh").write_text("rm big.db\n")
    agent = await start(mode="guided", attended=True, checkpoints=TOO_LARGE_TO_LINK)
    remove = Say("", Call("bash", command="rm big.db"))
    server.script(remove, Say("", Call("bash", command="sh clean.sh")), remove, Say("done"))
    agent.answers = [Answer(None), Answer("once")]
    receipt = (await agent.turn()).receipt
    assert agent.statuses[::2] == ["denied", "ok"]
    assert "kept a command from deleting or overwriting big.db" in agent.events(ToolResult)[1].content
    assert receipt.text == "Changed big.db · no rewind can bring back big.db · no check ran"
