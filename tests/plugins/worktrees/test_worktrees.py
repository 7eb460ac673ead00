import asyncio
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from astrid.plugins.checkpoints.session import checkpoints_of
from astrid.plugins.worktrees.isolation import AgentWorktree
from astrid.plugins.worktrees.store import WorktreeStore
from astrid.protocol.effects import Read, Write
from astrid.protocol.errors import AstridError, ToolError, UsageError
from astrid.protocol.events import Approval
from astrid.protocol.messages import ToolResult
from tests.support.model import Call, Say

LINES = "".join(f"line {number}\n" for number in range(20))


def git(folder, *arguments):
    return subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout


def put(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())


def commit(folder, files):
    put(folder, files)
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "more")


def state(folder):
    paths = (path for path in folder.rglob("*") if ".git" not in path.relative_to(folder).parts)
    return {
        str(path.relative_to(folder)): os.readlink(path)
        if path.is_symlink()
        else (path.read_bytes(), path.stat().st_mode)
        for path in paths
        if path.is_symlink() or path.is_file()
    }


def script(server, *steps):
    steps = list(steps)
    server.respond = lambda _: Say("", steps.pop(0)) if steps else Say("done")


async def isolate(agent):
    worktree = await AgentWorktree.create(agent.session, agent.session.workspace, "Writer")
    return worktree, worktree.workspace.root


async def apply(agent, server, worktree):
    script(server, Call("use_tool", name="worktree_apply", arguments={"name": worktree.tree.name}))
    await agent.turn()
    return agent.events(ToolResult)[-1]


async def rewind(agent):
    preview = await agent.command("/rewind 1 code")
    await preview.accept([file.path for file in preview.files if file.chosen])


async def test_it_starts_from_the_present_state_and_leaves_no_trace(project, start, tmp_path):
    commit(project, {".gitignore": "*.log\n", "gone": "x", "staged": "1", ".gitattributes": "* filter=mark\n"})
    put(project, {"staged": "2"})
    git(project, "add", "staged")
    put(project, {"README.md": "edited", "new/é x": "new", "a.log": "ignored", ".env": "A=1", "private": "p"})
    (project / "gone").unlink()
    before = [git(project, *words.split()) for words in ("status -s", "for-each-ref", "worktree list")]
    for hook in ("post-checkout", "post-index-change", "reference-transaction"):
        put(project, {f".git/hooks/{hook}": f"#!/bin/sh\ntouch {tmp_path}/ran\n"})
        (project / ".git/hooks" / hook).chmod(0o755)
    for key in ("filter.mark.clean", "filter.mark.smudge", "core.fsmonitor"):
        git(project, "config", key, f"touch {tmp_path}/ran; cat")
    index = (project / ".git/index").read_bytes()

    worktree, root = await isolate(await start(permissions={"deny": ["read(private)"]}))
    assert state(root) == {name: it for name, it in state(project).items() if name not in ("a.log", ".env", "private")}
    put(root, {"__pycache__/a.log": "a cache"})
    assert "removed" in await worktree.finish()
    assert not root.exists() and not (tmp_path / "ran").exists()
    assert (project / ".git/index").read_bytes() == index
    git(project, "config", "--unset", "core.fsmonitor")
    assert [git(project, *words.split()) for words in ("status -s", "for-each-ref", "worktree list")] == before


async def test_it_needs_a_repository_with_a_commit(start, tmp_path):
    (folder := tmp_path / "plain").mkdir()
    agent = await start(workspace=folder)
    with pytest.raises(ToolError, match="needs a git repository"):
        await isolate(agent)
    git(folder, "init", "-q")
    with pytest.raises(ToolError, match="Commit first"):
        await isolate(agent)


async def test_every_kind_of_change_is_merged_approved_and_rewound(project, start, server):
    commit(project, {"text": LINES, "binary": b"\0a", "tool": "x", "old": "moved", "folder/a": "a", "file": "f"})
    (project / "link").symlink_to("text")
    agent = await start(mode="safe")
    worktree, root = await isolate(agent)
    for name in ("link", "file", "folder/a"):
        (root / name).unlink()
    (root / "folder").rmdir()
    put(
        root,
        {"text": LINES.replace("line 1\n", "theirs\n"), "binary": b"\0b\n", "folder": "f", "file/a": "", "é\n": "x"},
    )
    (root / "tool").chmod(0o755)
    (root / "old").rename(root / "new")
    (root / "link").symlink_to("tool")
    git(root, "commit", "-qm", "commits count too", "binary")
    expected = state(root)
    report = await worktree.finish()
    assert "+theirs" in report and "worktree_apply" in report
    put(project, {"text": LINES.replace("line 18\n", "ours\n")})
    before = state(project)

    agent.answers.append("once")
    result = await apply(agent, server, worktree)
    assert result.status == "ok", result.content
    assert "+theirs" in agent.events(Approval)[0].diff.hunks
    assert (project / "text").read_text() == LINES.replace("line 1\n", "theirs\n").replace("line 18\n", "ours\n")
    assert state(project) | {"text": None} == expected | {"text": None}
    assert not root.exists()
    await rewind(agent)
    assert state(project) == before


@pytest.mark.parametrize("ours", ["edit", "delete", "link"])
async def test_a_conflict_changes_nothing_and_keeps_the_work(project, start, server, tmp_path, ours):
    commit(project, {"src/text": "base\n"})
    agent = await start(mode="guided")
    worktree, root = await isolate(agent)
    put(root, {"a": "new", "src/text": "theirs\n"})
    await worktree.finish()
    if ours == "link":
        (project / "src").rename(project / "lib")
        (project / "src").symlink_to("lib")
    else:
        (project / "src/text").write_text("ours\n") if ours == "edit" else (project / "src/text").unlink()
    before = state(project)
    result = await apply(agent, server, worktree)
    assert result.status == "failed" and "Conflict in src/text" in result.content
    assert state(project) == before and (root / "src/text").read_text() == "theirs\n"


async def test_a_file_saved_during_the_approval_takes_the_whole_apply_back(project, start):
    commit(project, {"a": "1", "gone": "1", "z": "1"})
    agent = await start()
    worktree, root = await isolate(agent)
    put(root, {"a": "2", "new/file": "2", "z": "2"})
    (root / "gone").unlink()
    await worktree.finish()
    preview = await agent.command(f"/worktrees apply {worktree.tree.name}")
    with pytest.raises(UsageError, match="applied whole"):
        await preview.accept(["a"])
    preview = await agent.command(f"/worktrees apply {worktree.tree.name}")
    put(project, {"z": "mine"})
    before = state(project)
    with pytest.raises(AstridError, match="z changed after the preview"):
        await preview.accept([file.path for file in preview.files])
    assert state(project) == before and not (project / "new").exists() and root.exists()


async def test_rules_hold_for_changes_made_after_the_last_look(project, start, server):
    agent = await start(mode="guided", permissions={"deny": ["write(locked/**)"]})
    worktree, root = await isolate(agent)
    put(root, {"a": "1"})
    await worktree.finish()
    put(root, {"locked/b": "1"})
    assert "write(locked/**) denies" in (await apply(agent, server, worktree)).content
    assert (await apply(agent, server, worktree)).status == "denied"
    assert not (project / "a").exists()


async def test_crlf_files_that_git_normalises_keep_their_line_ends(project, start, server):
    commit(project, {".gitattributes": "* text=auto\n", "text": "a\r\nb\r\n"})
    agent = await start(mode="guided")
    worktree, root = await isolate(agent)
    put(root, {"text": "a\nc\n"})
    await worktree.finish()
    await apply(agent, server, worktree)
    assert (project / "text").read_bytes() == b"a\r\nc\r\n"


@pytest.mark.parametrize("work", ["ignored", "commit", "repository"])
async def test_work_that_no_diff_carries_is_kept(project, start, work):
    commit(project, {".gitignore": "*.log\n"})
    worktree, root = await isolate(await start())
    if work == "commit":
        commit(root, {"a": "1"})
        git(root, "checkout", "-q", "HEAD~")
    elif work == "repository":
        git(root, "init", "-q", "inner")
    else:
        put(root, {"results.log": "1"})
    assert "is kept" in await worktree.finish() and root.exists()


async def test_a_child_has_the_parents_limits_and_live_grants(project, start):
    rules = {"deny": ["read(private/**)", f"write({project}/locked/**)"], "allow": [f"write({project}/**)"]}
    agent = await start(permissions=rules)
    worktree, root = await isolate(agent)

    def verdict(effect, mode="autonomous"):
        return worktree.workspace.policy.decide("tool", [effect], mode, "full").verdict

    refused = [Write(project / "a"), Read(project / "private/a"), Read(root / "private/a"), Write(root / "locked/a")]
    assert [verdict(effect) for effect in refused] == ["refuse"] * 4
    assert (verdict(Write(root / "a")), verdict(Write(root / "a"), "safe")) == ("run", "ask")
    await agent.session.grants.add(["write(a)"], "session")
    assert verdict(Write(root / "a"), "safe") == "run"
    await agent.session.grants.revoke("write(a)", "session")
    assert verdict(Write(root / "a"), "safe") == "ask"
    with pytest.raises(UsageError, match="still working"):
        await agent.command(f"/worktrees apply {worktree.tree.name}")
    await worktree.finish()


async def test_a_worktree_of_a_worktree_of_a_subfolder(project, start, server):
    commit(project, {"apps/web/a": "1"})
    agent = await start(workspace=project / "apps/web", mode="guided")
    outer, root = await isolate(agent)
    put(root, {"a": "2"})
    inner = await AgentWorktree.create(agent.session, outer.workspace, "inner")
    assert (inner.workspace.root / "a").read_text() == "2"
    assert inner.workspace.boundary.classify(inner.tree.top / "README.md") == "outside"
    for folder in (root, project):
        assert inner.workspace.policy.decide("tool", [Write(folder / "a")], "autonomous", "full").verdict == "refuse"
    await inner.finish()
    await outer.finish()
    await apply(agent, server, outer)
    assert (project / "apps/web/a").read_text() == "2"


async def test_a_cancelled_start_leaves_nothing(project, start):
    agent = await start()
    starting = asyncio.create_task(isolate(agent))
    await asyncio.sleep(0)
    starting.cancel()
    await asyncio.wait([starting])
    assert len(git(project, "worktree", "list").splitlines()) == 1


@pytest.mark.parametrize("inner", ["", "apps/web"])
async def test_an_isolated_agent_cannot_reach_its_parents_files(project, home, start, server, inner):
    commit(project, {"apps/web/a": "1"})
    put(home, {".astrid/agents/writer.md": "---\nname: writer\ndescription: d\nisolation: worktree\n---\nWrite.\n"})
    agent = await start(workspace=project / inner, mode="autonomous")
    script(
        server,
        Call("task", description="write", prompt="write", agent="writer"),
        Call("write_file", file_path=str(project / "direct"), content="x"),
        Call("bash", command="echo made > made && git status --short"),
    )
    before = state(project)
    outcome = await agent.turn()
    assert agent.statuses == ["denied", "ok", "ok"]
    _, command, task = agent.events(ToolResult)
    assert "?? made" in command.content and "+made" in task.content
    assert state(project) == before and outcome.receipt is None
    assert await checkpoints_of(agent.session).steps() == []

    (choice,) = (await agent.command("/worktrees")).choices
    assert (await agent.command(f"/worktrees diff {choice.label}")).files[0].verb == "created"
    preview = await agent.command(f"/worktrees apply {choice.label}")
    await preview.accept([file.path for file in preview.files])
    assert (project / inner / "made").read_text() == "made\n"
    await rewind(agent)
    assert state(project) == before


def test_the_main_agent_works_in_a_worktree_that_outlives_its_session(project, astrid, server):
    def run(*flags, step):
        script(server, step)
        return astrid("-p", "go", "--mode", "autonomous", *flags)

    first = run("--worktree", step=Call("write_file", file_path="a", content="1\n"))
    root, name = re.search(r"is in (\S+)\. .* apply (\S+)`", first.stderr).groups()
    run("-c", step=Call("bash", command="echo 2 > b; echo 3 > c"))
    assert {"a", "b"} <= set(state(Path(root))) and list(state(project)) == ["README.md"]
    assert astrid("rewind", "--yes", "--only", "code").returncode == 0
    assert not Path(root, "b").exists()

    (session,) = os.listdir(Path(os.environ["HOME"], ".astrid/sessions"))
    assert astrid("sessions", "delete", session).returncode == 0
    assert name in astrid("worktrees").stdout and "+1" in astrid("worktrees", "diff", name).stdout
    assert "--yes" in astrid("worktrees", "discard", name).stderr
    assert astrid("worktrees", "apply", name).returncode == 0
    assert (project / "a").read_text() == "1\n" and not Path(root).exists()
    assert "no worktree named" in astrid("worktrees", "apply", "../x").stderr

    assert astrid("rewind", "--yes").returncode == 0 and list(state(project)) == ["README.md"]
    assert astrid("rewind", "--yes", "--undo").returncode == 0 and (project / "a").read_text() == "1\n"
    assert astrid("-c", "-p", "go").returncode == 2  # the apply is no conversation to go on with


def test_an_apply_ends_whole_though_astrid_is_killed(project, home, astrid):
    names = [f"{number:03}" for number in range(200)]
    commit(project, dict.fromkeys(names, "old"))
    before, tree = state(project), WorktreeStore(home / ".astrid", project).add("w", project, lambda _: True)
    put(tree.top, dict.fromkeys(names, "new"))
    with subprocess.Popen(["astrid", "worktrees", "apply", "w"], cwd=project, start_new_session=True) as process:
        while (project / names[0]).read_text() == "old":
            assert process.poll() is None
            time.sleep(0.001)
        os.killpg(process.pid, signal.SIGKILL)
    astrid("rewind")  # its preview waits for the killed session's recorder
    assert state(project) == state(tree.top)
    assert astrid("rewind", "--yes").returncode == 0 and state(project) == before


async def test_the_files_of_a_removed_worktree_leave_the_disk_and_no_link_is_followed(project, home, start):
    put(home, {".astrid/trash/astrid-worktree-1/a": "what a shutdown left", ".astrid/trash/mine": "the user's"})
    worktree, root = await isolate(await start())
    (root / "link").symlink_to(project)
    await worktree.finish()
    await asyncio.to_thread(worktree.tree.remove)
    async with asyncio.timeout(60):
        while os.listdir(home / ".astrid/trash") != ["mine"]:
            await asyncio.sleep(0.05)
    assert not root.exists() and list(state(project)) == ["README.md"]


async def test_discarding_waits_for_a_yes(project, start):
    agent = await start()
    worktree, root = await isolate(agent)
    put(root, {"a": "1"})
    await worktree.finish()
    preview = await agent.command(f"/worktrees discard {worktree.tree.name}")
    assert "1 file changed" in preview.note and root.exists()
    await preview.accept([])
    assert not root.exists() and len(git(project, "worktree", "list").splitlines()) == 1


async def test_a_git_in_the_original_workspace_never_runs(project, start, server, tmp_path, monkeypatch):
    commit(project, {".gitignore": "bin\n"})
    put(project, {"bin/git": f"#!/bin/sh\ntouch {tmp_path}/ran\n"})
    (project / "bin/git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project}/bin:{os.environ['PATH']}")
    monkeypatch.setattr("astrid.util.files.SYSTEM_FOLDERS", ())  # they are searched first
    agent = await start()
    worktree, folder = await isolate(agent)
    put(folder, {"new": "x"})
    assert "+x" in await worktree.finish() and not (tmp_path / "ran").exists()
