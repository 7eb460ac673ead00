"""What a released astrid stored keeps working."""

import json

import pytest

from tests.stored.layout import START, lay_out, snapshot
from tests.support.model import Call, Say


@pytest.fixture
def last_request(tmp_path, home):
    return lay_out("2c9c2cf", tmp_path)


@pytest.fixture
def project(tmp_path, last_request):
    return tmp_path / "project"


def without_cache_marks(value):
    if isinstance(value, dict):
        return {key: without_cache_marks(inner) for key, inner in value.items() if key != "cache_control"}
    return list(map(without_cache_marks, value)) if isinstance(value, list) else value


def test_a_session_is_listed_found_and_resumed_with_its_prefix_unchanged(astrid, server, last_request):
    (session,) = json.loads(astrid("sessions", "list", "--json").stdout)
    assert session["title"] == "fix the greeting" and session["id"] in astrid("sessions", "search", "tidy").stdout
    server.script(Say("", Call("bash", command="echo again")), Say("Still here."))
    done = astrid("-c", "-p", "go on")
    assert (done.returncode, done.stdout) == (0, "Still here.\n") and "not trusted" not in done.stderr
    before, after = without_cache_marks([last_request, server.requests[0].body])
    assert (after["system"], after["tools"]) == (before["system"], before["tools"])
    assert after["messages"][: len(before["messages"])] == before["messages"]
    assert "intact" in astrid("audit", "verify").stdout


async def test_a_session_gets_a_bookmark_and_resumes_from_it(start, monkeypatch):
    monkeypatch.setattr("astrid.runtime.past.BOOKMARK_EVERY", 1)
    monkeypatch.setattr("astrid.runtime.recent.RECENT_ENTRIES", 1)
    first = (await start(latest=True)).session
    await first.close()
    second = (await start(latest=True)).session
    assert (first.recent.is_whole, second.recent.is_whole) == (True, False)
    assert second.main.conversation.history.messages == first.main.conversation.history.messages
    assert second.status.usage == first.status.usage


def test_its_checkpoints_rewind_and_the_rewind_is_undone(astrid, project):
    before = snapshot(project)
    # That release could not tell a job's changes from the user's, so job.txt has to be asked for.
    done = astrid("rewind", "--turn", "1", "--yes", "--include", "job.txt")
    assert done.returncode == 0 and snapshot(project) == START != before
    assert "changed during a command" in done.stdout and "saw which program" not in done.stdout
    assert astrid("rewind", "--undo", "--yes").returncode == 0 and snapshot(project) == before


def test_grants_trust_memory_the_schedule_and_the_audit_log_are_there(astrid):
    rules = astrid("-c", "-p", "/permissions").stdout
    assert [target for target in ("lint", "test", "docs", "all") if f"make {target}" not in rules] == []
    assert "walrus" in astrid("-p", "/memory").stdout
    assert "nightly" in astrid("schedule", "list").stdout
    assert "intact" in astrid("audit", "verify").stdout and "chmod 755" in astrid("audit", "list", "--all").stdout
