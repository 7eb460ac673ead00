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


async def test_damage_deep_in_the_store_stops_every_astrid_from_writing_to_it(start, server, astrid, home):
    server.respond = lambda _: Say("done")
    driver, file = await start(), home / ".astrid/astrid.db"
    await driver.turn()
    with closing(sqlite3.connect(file, isolation_level=None)) as db:
        db.executescript(
            "PRAGMA writable_schema = ON; UPDATE sqlite_schema SET rootpage = "
            "(SELECT rootpage FROM sqlite_schema WHERE name = 'spending') WHERE name = 'sessions_by_workspace'"
        )
    report = astrid("sessions").stderr
    (kept,) = file.parent.glob("astrid.damaged-*.db")
    contents = {part: part.read_bytes() for part in (kept, kept.with_suffix(".db-wal"))}
    assert kept.name in report and (await driver.turn()).stop == "error"
    assert astrid("-p", "go").returncode == 0
    assert {part: part.read_bytes() for part in contents} == contents
