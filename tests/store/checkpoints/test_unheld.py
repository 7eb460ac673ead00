import threading
import time

import pytest

from tests.support.trees import actions, command, rewind, sh


@pytest.mark.parametrize(
    ("scripts", "kept"),
    [
        (["mv data/r ."], "r"),
        (["mv data set; touch set/r"], "set/r"),
        (["mv data/r .", "echo more >> r", "mv r s"], "s"),
    ],
)
async def test_the_only_copy_stays(start, work, scripts, kept):
    sh(work, "echo data/ > .gitignore; mkdir data; echo precious > data/r; touch -t 202001010000 data/r")
    checkpoints = start()
    for script in scripts:
        await command(checkpoints, work, script)
    assert (await rewind(checkpoints)).left == {}
    assert (work / kept).read_text().startswith("precious")


async def test_a_save_before_the_closing_snapshot_is_not_the_commands(start, work):
    checkpoints, saved = start(), threading.Event()
    async with checkpoints.step(1, "call", "touch", None):
        (work / "agents").touch()
        checkpoints._thread.submit(saved.wait, 10)
    time.sleep(0.05)
    (work / "mine").touch()
    saved.set()
    assert await checkpoints.files(1) == ["agents"]
    assert (await rewind(checkpoints)).done == ("agents",)


async def test_folders_that_ignore_themselves_are_ignored_at_once(start, work):
    checkpoints = start()
    script = "mkdir .venv .ruff_cache __pycache__; for d in .venv .ruff_cache; do echo '*' > $d/.gitignore; done"
    await command(checkpoints, work, f"{script}; touch a .venv/x __pycache__/a.pyc")
    await command(checkpoints, work, "touch .venv/y; rm -r __pycache__")
    assert await actions(checkpoints) == {"a": "delete"}
    assert (await checkpoints.plan(0)).staying == (".venv",)
