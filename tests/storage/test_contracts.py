"""What storage/protocols.py promises. To check another implementation, add it to the three factory fixtures."""

import asyncio
import os

import pytest

from astrid.protocol.errors import AstridError, SessionBusyError, UsageError
from astrid.protocol.events import MAIN, Spent
from astrid.protocol.messages import Usage, UserMessage
from astrid.storage.database import Database
from astrid.storage.protocols import Bookmark, Totals
from astrid.storage.sessions import FileBlobStore, FileLease, SqliteEventStore


@pytest.fixture(params=["file"])
def lease(tmp_path):
    """Makes a new contender for the lease of a name."""
    return lambda name="one": FileLease(tmp_path / "leases" / name)


@pytest.fixture(params=["file"])
def blobs():
    """Makes a store whose blobs can be read in a folder."""
    return FileBlobStore


@pytest.fixture(params=["sqlite"])
async def store(tmp_path):
    """Opens a session's log, each time as a separate process would."""
    opened = []

    def open_store(session="aaa", workspace="project"):
        opened.append(SqliteEventStore(Database(tmp_path), session, tmp_path / workspace))
        return opened[-1]

    yield open_store
    for log in opened:
        log.release()
        await log.database.close()


def append(log, *events, parent=None, agent=MAIN, at=None):
    return log.append(agent, parent, events or [UserMessage("hello")], "main", at)


def test_a_lease_has_one_holder_at_a_time(lease):
    first, second = lease(), lease()
    assert (first.acquire(), first.acquire(), second.acquire()) == (True, True, False)
    first.release()
    assert (second.acquire(), first.acquire()) == (True, False)
    second.release()
    assert first.acquire()
    first.release()


def test_only_the_holder_can_release_a_lease(lease):
    holder, other = lease(), lease()
    assert holder.acquire()
    other.release()
    assert not other.acquire()
    holder.release()


def test_leases_of_different_names_are_independent(lease):
    first, second = lease("one"), lease("two")
    assert first.acquire() and second.acquire()
    first.release(), second.release()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_dead_holders_lease_can_be_acquired(lease):
    if not (child := os.fork()):
        holder = lease()
        os._exit(0 if holder.acquire() else 1)
    assert os.waitpid(child, 0)[1] == 0
    successor = lease()
    assert successor.acquire()
    successor.release()


def test_a_blob_can_be_read_from_a_private_file(blobs, tmp_path):
    store, data = blobs(tmp_path / "new/spill"), bytes(range(256))
    path, empty = store.put("a.txt", data), store.put("b.txt", b"")
    assert (path.read_bytes(), empty.read_bytes(), path.parent) == (data, b"", tmp_path / "new/spill")
    assert path.stat().st_mode & 0o077 == 0
    assert store.put("a.txt", b"short").read_bytes() == b"short"


def test_a_blob_that_cannot_be_stored_raises(blobs, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError):
        blobs(tmp_path / "file/spill").put("a.txt", b"data")


async def test_a_new_session_leaves_no_trace(store):
    log = store()
    assert (log.id, await log.read(), await log.workspace_total()) == ("aaa", [], (0, 0))
    assert not log.folder.exists()


async def test_events_are_numbered_chained_and_read_back(store):
    log = store()
    entries = await append(log, UserMessage("one"), UserMessage("two"), at=5.0)
    entries += await append(log, UserMessage("branch"), parent=1, agent="helper", at=6.0)
    places = [(entry.id, entry.parent, entry.agent, entry.time) for entry in entries]
    assert places == [(1, None, MAIN, 5.0), (2, 1, MAIN, 5.0), (3, 1, "helper", 6.0)]
    assert (await store().read(), await store("bbb").read()) == (entries, [])


async def test_a_bookmark_spares_its_maker_the_entries_that_it_does_not_list(store):
    log, bookmark = store(), Bookmark("maker", (1, 3), frozenset({1}), 3, Totals(Usage(5), seen={"a.py": "1"}))
    entries = await append(log, *map(UserMessage, "abcde"))
    assert await log.read_from_bookmark("maker") == (None, entries)
    await log.set_bookmark(bookmark)
    assert await store().read_from_bookmark("maker") == (bookmark, [entries[0], *entries[2:]])
    assert await store().read_from_bookmark("another") == (None, entries)
    assert await store("bbb").read_from_bookmark("maker") == (None, [])


async def test_appends_that_overlap_get_distinct_ids(store):
    log = store()
    await asyncio.gather(*(append(log) for _ in range(5)))
    assert [entry.id for entry in await log.read()] == [1, 2, 3, 4, 5]


async def test_an_append_that_fails_stores_nothing(store):
    log = store()
    entries = await append(log)
    with pytest.raises(AstridError):
        await append(log, parent=7)
    with pytest.raises(TypeError):
        await append(log, UserMessage("fine"), UserMessage(object()), agent="helper")
    assert await log.read() == entries


async def test_one_process_writes_to_a_session_at_a_time(store):
    first, second = store(), store()
    await append(first)
    with pytest.raises(SessionBusyError):
        await append(second, parent=1)
    first.release()
    await append(second, parent=1)
    with pytest.raises(SessionBusyError):
        await append(first, parent=1)
    assert len(await first.read()) == 2


async def test_spending_adds_up_over_a_workspaces_sessions(store):
    usage = Usage(output_tokens=10, cost_usd=0.25)
    for log in (store("aaa"), store("bbb"), store("ccc", "elsewhere")):
        await append(log, Spent("summary", usage))
    assert await store("ddd").workspace_total() == (0.5, 20)


async def test_a_title_is_one_line_and_not_empty(store):
    assert await store().rename(" Night\n work ") == "Night work"
    with pytest.raises(UsageError):
        await store().rename(" \n")


async def test_a_sessions_blobs_are_in_its_folder(store):
    log = store()
    path = log.blobs(log.folder / "spill").put("a.txt", b"data")
    assert path.is_relative_to(log.folder) and path.read_bytes() == b"data"
