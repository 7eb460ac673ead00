import json
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor

from astrid.config.home import prompts_folder
from astrid.host.client import LocalHost
from astrid.protocol import requests
from tests.support.model import Call, Say


def ids(astrid):
    return [info["id"] for info in json.loads(astrid("sessions", "list", "--json").stdout)]


def test_list_show_export_delete(astrid, server, home):
    server.script(Say("", Call("read_file", file_path="README.md")), Say("It is a sample."))
    astrid("-p", "what is\nthis?")
    (session,) = ids(astrid)
    assert "what is this?" in astrid("sessions").stdout
    assert "It is a sample." in astrid("sessions", "show", session[:5]).stdout
    assert "**read\\_file** README.md" in astrid("sessions", "export", session).stdout
    assert (
        json.loads(astrid("sessions", "export", session, "--format", "json").stdout.splitlines()[-1])["stop"] == "done"
    )
    assert astrid("sessions", "delete", session).returncode == 0
    assert (ids(astrid), list((home / ".astrid/sessions").iterdir())) == ([], [])
    assert astrid("sessions", "show", session).returncode == 2


async def test_deleting_a_session_takes_its_prompts_out_of_the_history(astrid, server, project, home):
    async def typed(*texts):
        client = LocalHost().connect("test")
        await client.request(requests.OpenSession(requests.SessionOptions(project)))
        for text in texts:
            await client.request(requests.AddToHistory(requests.HistoryEntry(text)))
            await client.request(requests.SendMessage(text))
            await client.request(requests.WaitForTurn())
        history = await client.request(requests.GetHistory())
        await client.close()
        return [(entry.text, entry.literal) for entry in history]

    server.respond = lambda _: Say("done")
    (folder := prompts_folder(home / ".astrid", project)).mkdir(parents=True)
    (folder / "history.json").write_text('["old", ["!older"]]')  # as earlier versions stored them
    await typed("private", "in both")
    (first,) = ids(astrid)
    await typed("in both", "later")
    assert astrid("sessions", "delete", first).returncode == 0
    assert await typed() == [("old", False), ("!older", True), ("in both", False), ("later", False)]


async def test_a_list_marks_a_cost_that_is_estimated(astrid, server, start):
    server.script(Say('"estimated":true'), Say("cut short", cut=True), Say("done"))
    for title in ("exact", "guessed"):
        agent = await start(model="openai/gpt-6.2-sol")
        await agent.turn(title)
        await agent.session.close()
    rows = astrid("sessions", "list").stdout.splitlines()
    assert [row.split()[-1] for row in rows if "(est.)" in row] == ["guessed"]


async def test_cleanup_asks_first_and_spares_what_is_recent_or_open(astrid, server, start):
    server.respond = lambda _: Say("done")
    astrid("-p", "closed")
    still_open = await start()
    await still_open.turn()
    assert astrid("sessions", "cleanup", "--days", "0").returncode == 2
    astrid("sessions", "cleanup", "--yes")
    assert len(ids(astrid)) == 2
    astrid("sessions", "cleanup", "--days", "0", "--yes")
    assert ids(astrid) == [still_open.session.id]


def test_cleanup_takes_what_can_be_made_again_and_names_what_cannot(astrid, server, home):
    server.script(Say("", Call("bash", command="seq 100000")), Say("done"))
    astrid("-p", "go", "--mode", "autonomous")
    store = home / ".astrid"
    (own,) = store.glob("workspaces/*")
    needless = [store / "sessions/0123456789ab/tmp/locked/file", own / "home/1/home/file", own / "capsules/0a1b/file"]
    needless.append(own / "cache/pip/file")
    kept = [own / "aside/0a1b/.mcp.json", own / "memory/notes.md", own / "capsules/recent/file"]
    for path in needless + kept:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    needless[0].parent.chmod(0o500)
    for old in (store / "sessions/0123456789ab", own / "capsules/0a1b", own / "aside/0a1b"):
        os.utime(old, (0, 0))
    audit = (store / "audit/log.jsonl").read_bytes()
    astrid("sessions", "cleanup")
    assert [path.exists() for path in needless] == [False, True, False, False]
    assert str(kept[0]) in astrid("sessions", "cleanup", "--days", "0", "--yes").stdout
    assert [path for path in needless + kept if path.exists()] == kept
    assert (list(store.glob("sessions/*")), (store / "audit/log.jsonl").read_bytes()) == ([], audit)


def test_cleanup_spares_what_is_not_astrids_and_the_files_of_sessions_set_aside(astrid, home, tmp_path):
    store = home / ".astrid"
    (tmp_path / "big disk/models").mkdir(parents=True)
    (store / "cache").symlink_to(tmp_path / "big disk")
    mine, damaged = store / "sessions/notes/file", store / "workspaces/0a1b/checkpoints.damaged-1.db"
    kept = [mine, damaged, store / "cache/mine/file", store / "sessions/0123456789ab/file"]
    for path in kept:
        path.parent.mkdir(parents=True)
        path.touch()
        os.utime(path.parent, (0, 0))
    (store / "astrid.db").write_bytes(b"not a database" * 100)
    done = astrid("sessions", "cleanup")
    assert done.returncode == 0 and str(damaged) in done.stdout
    assert all(path.exists() for path in kept) and not (store / "cache/models").exists()
    next(store.glob("astrid.damaged-*.db")).unlink()
    astrid("sessions", "cleanup")
    assert [path for path in kept if not path.exists()] == kept[-1:]


def test_eight_astrids_share_a_new_store(astrid, server):
    server.respond = lambda request: Say("done") if len(request.results) == 5 else Say("", Call("list_directory"))
    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(lambda n: astrid("-p", f"task {n}"), range(8)))
    assert [(run.returncode, run.stderr) for run in runs] == [(0, "")] * 8
    assert len(ids(astrid)) == 8


def test_a_damaged_store_is_set_aside(astrid, server, home):
    (home / ".astrid/astrid.db").write_bytes(b"not a database" * 100)
    (backup := home / ".astrid/astrid.db.bak").touch()
    server.script(Say("done"))
    done = astrid("-p", "go")
    assert done.returncode == 0 and "damaged" in done.stderr and backup.exists()
    (kept,) = (home / ".astrid").glob("astrid.damaged-*.db")
    assert kept.read_bytes() == b"not a database" * 100


def test_a_newer_store_is_left_alone(astrid, home):
    sqlite3.connect(home / ".astrid/astrid.db").execute("PRAGMA user_version = 999").connection.close()
    done = astrid("-p", "go")
    assert done.returncode == 1 and "newer astrid" in done.stderr
