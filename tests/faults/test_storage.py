import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.support import storage
from tests.support.model import Say


@pytest.mark.parametrize("case", [storage.crowd, storage.damaged_database])
def test_shared_or_damaged_storage(case):
    assert list(case("1.0")) == []


@pytest.mark.parametrize("case", ["full_disk", "read_only_home"])
def test_a_disk_that_takes_no_writes(case):
    if not shutil.which("unshare") or subprocess.run([*storage.OWN_MOUNTS, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    command = [sys.executable, "-m", "benchmarks.faults.storage", "1", "1", case]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


async def test_an_open_session_goes_on_in_the_new_store_once_another_astrid_meets_damage(start, server, astrid, home):
    server.respond = lambda _: Say("done")
    driver, file = await start(), home / ".astrid/astrid.db"
    await driver.turn("before")
    with closing(sqlite3.connect(file, isolation_level=None)) as db:
        db.executescript(
            "PRAGMA writable_schema = ON; UPDATE sqlite_schema SET rootpage = "
            "(SELECT rootpage FROM sqlite_schema WHERE name = 'spending') WHERE name = 'sessions_by_workspace'"
        )
    report = astrid("doctor").stdout
    (kept,) = file.parent.glob("astrid.damaged-*.db")
    contents = {part: part.read_bytes() for part in (kept, kept.with_suffix(".db-wal"))}
    assert kept.name in report and (await driver.turn("after")).stop == "done"
    shown = astrid("sessions", "show", driver.session.id).stdout
    assert "before" in shown and "after" in shown
    assert {part: part.read_bytes() for part in contents} == contents
