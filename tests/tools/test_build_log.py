import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from astrid.config.settings import Limits
from astrid.guard.action import Output
from astrid.tools.build_log import marked, shorten_log
from tests.support.model import Call, Say

BLOBS = SimpleNamespace(put=lambda name, data: Path("/spill", name))
SUITE = """import pytest
@pytest.mark.parametrize("n", range(200))
def test_error(n):
    assert n % 50, f"number {n} is round"
"""


async def test_a_real_suite_is_shortened_and_a_printed_file_is_not(start, server, project):
    (project / "test_it.py").write_text(SUITE)
    commands = f"{sys.executable} -m pytest -v", "seq 3000 >a; true", "cat a"
    server.script(Say("", *(Call("bash", command=command) for command in commands)), Say("done"))
    await (await start(mode="autonomous", sandbox={"enabled": False}, unrestricted=True)).turn()
    log, _, printed = server.requests[-1].results
    assert len(log.encode()) <= 6000 and "4 failed, 196 passed" in log and "[Exit code 1.]" in log
    assert all(f"AssertionError: number {n} is round" in log for n in (0, 50, 100, 150))
    assert Path(re.search(r"whole is in (\S+)", log)[1]).read_text().count("PASSED") == 196
    assert printed.split() == [str(n) for n in range(1, 3001)]


async def test_which_commands_give_a_log():
    logs = "make; cd a && npm ci; pip install x; mvn package; cargo test 2>&1 | tail -300; uv run pytest >l && tail l"
    others = "git log; pytest && git diff; pytest --help; pytest --co; make && grep -r x .; pip list; python a.py"
    for commands, expected in (logs, True), (others, False):
        for command in commands.split("; "):
            assert marked(Output(""), command, Path("/")).is_build_log() == expected, command


def test_failures_that_do_not_fit_are_counted():
    text = shorten_log("\n".join([*(f"FAILED test_{n}" for n in range(1000)), "1000 failed"]), BLOBS, Limits())
    missing = int(re.search(r"(\d+) more lines report failures", text)[1])
    assert text.count("FAILED") + missing == 1000 and text.endswith("1000 failed") and len(text.encode()) > 5500


@pytest.mark.parametrize("limit", [1000, 30_000])
@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(["", "ok", "error: é", "warning", "3 passed", "語" * 900]), min_size=1), st.integers(1, 99)
)
def test_the_size_is_bounded(limit, kinds, times):
    text = "\n".join(f"{line} {number}" for number, line in enumerate(kinds * times))
    assert len(shorten_log(text, BLOBS, Limits(result_bytes=limit)).encode()) <= min(limit, 6000)
