"""What only the full sandbox can do."""

import asyncio
import fcntl
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from astrid.protocol.messages import Exit
from astrid.tools import reaper
from tests.support.sandboxed import git, put, repository

# The lock is held for as long as a daemon lives that has left the command's session and ignores SIGTERM.
DAEMON = "exec 7>lock; flock 7; (trap '' TERM; exec setsid sleep 60) & touch started"


def is_free(lock):
    with lock.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.02)


async def test_protected_files_cannot_be_changed_or_swapped(box):
    repository(box.root / "deep/er/nested")
    put(box.root / ".mcp.json", "{}")
    put(box.root / "shared/settings.json", "{}")
    (box.root / ".claude").symlink_to("shared")
    for command in ("touch .git/x", "mv .git g", "rm .mcp.json", "touch .claude/x", "touch deep/er/nested/.git/x"):
        await box.fails(command)
    for folder in ("deep", "deep/er", "deep/er/nested"):
        await box.fails(f"mv {folder} {folder}2")
    await box.fails("umount deep/er/nested/.git || mount -o remount,rw,bind .git")
    assert await box.ok("grep CapEff /proc/self/status; id -u") == f"CapEff:\t{0:016}\n{os.getuid()}"
    await box.ok("git -C deep/er/nested commit -q --allow-empty -m two", "git")
    await box.fails("echo >>deep/er/nested/.git/config", "git")
    await box.ok("ln src/a.txt deep/er/nested/same-mount")
    assert "set aside" in await box.ok("ln -sfn src .claude")


async def test_git_access_cannot_make_git_run_programs(box, user_home):
    git(box.root, "submodule", "add", "-q", str(repository(user_home / "library")), "libs/one")
    git(box.root, "config", "core.hooksPath", "tools/hooks")
    git(box.root, "config", "include.path", "../team.gitconfig")
    put(box.root / "tools/hooks/README")
    put(box.root / "team.gitconfig")
    await box.ok("git commit -qm two; git -C libs/one commit -q --allow-empty -m two", "git")
    for name in (".git/config", ".git/hooks/x", ".git/modules/libs/one/config", "tools/hooks/x", "team.gitconfig"):
        await box.fails(f"echo >>{name}", "git")
    for name in ("libs/one/.git", ".git/modules/libs", ".git/hooks", "tools"):
        await box.fails(f"mv {name} {name}2", "git")
    for name in (".git/commondir", ".git/config.worktree", ".git/modules/libs/one/commondir"):
        assert "set aside" in await box.ok(f"echo /x >{name}", "git")
        assert not (box.root / name).exists()


async def test_untracked_secrets_are_masked_until_revealed(box):
    put(box.root / ".env.test", "tracked")
    git(box.root, "add", ".env.test")
    await box.ok("true")
    secret = put(box.root / "app/new/.env", "hunter2")
    result = await box.fails("cat app/new/.env")
    assert "hunter2" not in result and "without their contents: app/new/.env." in result
    await box.fails("ln app/new/.env copy || mv app node_modules")
    *listed, note = (await box.ok("git add -A && git commit -qm two && git ls-files", "git")).splitlines()
    assert listed == [".env.test", "src/a.txt"] and "git does not list, add or stash them: app/new/.env" in note
    assert git(box.root, "show", "HEAD:.env.test") == "tracked"
    assert await box.ok("cat app/new/.env", reveals=(secret,)) == "hunter2"
    await box.fails("cat app/new/.env")
    box.granted.add(secret)
    assert await box.ok("cat app/new/.env") == "hunter2"
    assert secret in box.sandbox.secret_files()


async def test_a_sandbox_made_ahead_is_not_used_once_a_file_was_replaced(box):
    secret = put(box.root / ".env", "old")
    for _ in range(3):
        await box.ok("sleep 0.05")
        for _ in range(2):  # the second may get the first one's inode
            put(box.root / "draft", "hunter2").replace(secret)
        await box.fails("cat .env")
    secret.unlink()
    assert await box.ok("ls -A") == ".git\nsrc"


async def test_a_secret_elsewhere_in_the_repository_is_masked(make, user_home):
    put(repository(user_home / "main") / ".env", "hunter2")
    box = await make(user_home / "main/src")
    assert "hunter2" not in await box.fails("cat ../.env")


async def test_links_that_a_command_leaves_show_nothing_more(box, user_home):
    other = repository(user_home / "other")
    put(other / "bin/python")
    await box.ok(f"mkdir -p v/bin; touch v/pyvenv.cfg; ln -s {other}/bin/python v/bin; ln -s ~/diary.txt .env.a")
    put(box.root / "sub/.git", f"gitdir: {other}/.git")
    for name in (other / "bin", other / ".git", user_home / "diary.txt"):
        await box.fails(f"ls {name}", "git")


async def test_an_added_folder_is_writable(make, user_home):
    added = repository(user_home / "added")
    box = await make(user_home / "project", added=(added,))
    await box.ok(f"touch {added}/new")
    await box.fails(f"touch {added}/.git/new")


async def test_the_next_command_reaches_a_server_and_can_stop_it(box):
    await box.ok("python3 -m http.server -b 127.0.0.1 8123 >/dev/null 2>&1 & echo $! >pid")
    fetch = "python3 -c \"import urllib.request as r; print(r.urlopen('http://127.0.0.1:8123/src/a.txt').read())\""
    assert await box.ok(f"until {fetch} 2>/dev/null; do sleep 0.05; done", read_only=True) == "b'a\\n'"
    await box.fails("touch /proc/$(cat pid)/cwd/new", read_only=True)
    await box.ok("kill $(cat pid); while [ -e /proc/$(cat pid) ]; do sleep 0.02; done", timeout=10_000)


async def test_the_current_folder_carries_over(box):
    name = f"/tmp/astrid-{os.urandom(4).hex()}"
    await box.ok(f"mkdir {name}; cd {name}")
    assert await box.ok("pwd") == name and not os.path.exists(name)
    assert "workspace root" in await box.ok("cd ~", "full")
    await box.ok("cd /dev", "full")
    assert "workspace root" in await box.ok("mkdir gone; cd gone")
    shutil.rmtree(box.root / "gone")
    assert (await box.ok("pwd")).endswith(f"workspace root.]\n{box.root}")


@pytest.mark.parametrize("access", ["workspace", "git"])
async def test_a_timeout_ends_the_command_and_still_sets_aside(box, access):
    output = await box.run("exec 7>lock; flock 7; touch .mcp.json; sleep 60", access, timeout=1000)
    assert output.details == Exit(None) and not (box.root / ".mcp.json").exists()
    await until(lambda: is_free(box.root / "lock"))


async def test_a_daemon_ends_with_the_session_or_with_its_git_access(box):
    await box.ok(DAEMON, "git")
    await until(lambda: is_free(box.root / "lock"))
    await box.ok(DAEMON)
    assert not is_free(box.root / "lock")
    await box.close()
    await until(lambda: is_free(box.root / "lock"))


HOST = """
import asyncio, sys
from pathlib import Path
from tests.support.sandboxed import Box
asyncio.run(Box(Path(sys.argv[1]), Path.home()).run(sys.argv[2]))
"""


async def test_nothing_outlives_a_killed_astrid(box):
    with subprocess.Popen(
        [sys.executable, "-c", HOST, box.root, f"{DAEMON}; wait"], cwd=Path(__file__).parents[3]
    ) as host:
        await until((box.root / "started").exists)
        host.kill()
    await until(lambda: is_free(box.root / "lock"))


async def test_it_does_without_nsenter(make, user_home):
    (programs := user_home / "programs").mkdir()
    for name in ("bwrap", "bash"):
        (programs / name).symlink_to(shutil.which(name) or name)
    box = await make(user_home / "project", variables={"PATH": str(programs)})
    assert "nsenter" in box.sandbox.advice and await box.ok("echo a") == "a"


async def test_killing_the_keeper_of_the_mounts_does_not_break_the_next_command(box):
    assert await box.ok("cat /proc/1/comm") == "cat"  # the processes listed are the session's own
    await box.ok(
        'for p in /proc/[0-9]*; do [ $p != /proc/1 ] && [ "$(<$p/comm)" = cat ] && kill ${p#/proc/}; done; sleep 0.3'
    )
    assert await box.ok("echo a") == "a"


async def test_a_made_up_python_shows_nothing_more(box, user_home):
    fake = user_home / ".astrid/sessions/one/tmp/p"
    put(user_home / "Documents/notes", "hunter2")
    await box.ok(
        "mkdir -p /tmp/p/{bin,lib/python3} v/bin; touch /tmp/p/bin/python /tmp/p/lib/python3/os.py v/pyvenv.cfg"
    )
    await box.ok(f"ln -s ~/Documents /tmp/p/include; ln -s {fake}/bin/python v/bin/python")
    assert "hunter2" not in await box.fails("cat ~/Documents/notes")


async def test_processes_are_looked_for_off_the_loop(box, monkeypatch):
    threads, groups = set(), reaper.groups
    monkeypatch.setattr(reaper, "groups", lambda session: threads.add(threading.current_thread()) or groups(session))
    await box.ok("true")
    await box.run("sleep 60", timeout=100)
    assert threads and threading.current_thread() not in threads
