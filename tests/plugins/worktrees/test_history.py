"""The user's unfinished work stays out of the history that an agent makes in a worktree."""

import json

import pytest

from astrid.plugins.checkpoints.batch import write_changes
from astrid.plugins.worktrees.history import leave_out_unfinished
from astrid.plugins.worktrees.isolation import AgentWorktree
from astrid.plugins.worktrees.merge import WorktreeMerge
from astrid.plugins.worktrees.store import WorktreeStore
from astrid.protocol.effects import Run
from astrid.protocol.messages import ToolResult
from tests.plugins.worktrees.test_worktrees import LINES, commit, git, isolate, put, script, state
from tests.support.model import Call

BRANCH = "git switch -qc fix && git add -A && git commit -qm fix"


@pytest.fixture
def unfinished(project):
    commit(project, {"text": LINES, "gone": "x", "folder/a": "a"})
    put(project, {"text": LINES.replace("line 1\n", "user\n"), "notes.txt": "private\n"})
    (project / "gone").unlink()
    (project / "folder/a").unlink()
    (project / "folder").rmdir()
    put(project, {"folder": "now a file"})
    return state(project)


async def work(start, server, *commands):
    """The results of these commands in a worktree, and that worktree."""
    agent = await start(mode="autonomous", worktree="w")
    script(server, *(Call("bash", command=command, access="git" if "git" in command else None) for command in commands))
    await agent.turn()
    await agent.session.close()
    return agent.events(ToolResult), WorktreeStore(agent.session.home, agent.session.options.workspace).find("w")


@pytest.mark.parametrize("released", [False, True])
async def test_a_branch_holds_only_the_agents_commit(project, unfinished, start, server, released):
    if released:  # the record, as 2c9c2cf wrote it
        _, tree = await work(start, server)
        record = json.loads((tree.folder / "record.json").read_text())
        (tree.folder / "record.json").write_text(json.dumps({it: record[it] for it in record if it != "left"}))
    edit = "sed -i 's/line 18/agent/' text && echo new > new && cat notes.txt && git status --short"
    (edited, committed), tree = await work(start, server, edit, BRANCH)
    assert edited.content.split("\n")[:3] == ["private", " M text", "?? new"]
    assert committed.status == "ok" and "notes.txt" in committed.content
    assert git(project, "log", "--format=%s", "main..fix") == "fix\n"
    assert git(project, "diff", "--numstat", "main", "fix") == "1\t0\tnew\n1\t1\ttext\n"
    assert git(tree.top, "status", "--short") == "" and state(project) == unfinished

    assert "removed it" in WorktreeMerge(tree, project).apply(write_changes, was_shown=False)
    assert (project / "text").read_text() == LINES.replace("line 1\n", "user\n").replace("line 18", "agent")
    assert state(project).keys() == {*unfinished, "new"}


async def test_what_was_staged_is_committed_without_the_users_lines(project, unfinished, start, server):
    await work(start, server, "sed -i 's/line 18/agent/' text && git add text", "git commit -qm fix && git branch fix")
    assert git(project, "diff", "--numstat", "main", "fix") == "1\t1\ttext\n"


@pytest.mark.parametrize("edit", ["echo more >> notes.txt", "rm notes.txt", "sed -i s/user/agent/ text"])
async def test_work_that_builds_on_the_users_is_not_committed_and_not_lost(project, unfinished, start, server, edit):
    (_, refused), tree = await work(start, server, edit, BRANCH)
    assert refused.status == "failed" and "Nothing ran" in refused.content and git(project, "branch") == "* main\n"
    assert [change.path for change in tree.changes()] == [edit.split()[-1]]


async def test_undoing_takes_back_only_the_agents_changes(project, unfinished, start, server):
    _, tree = await work(start, server, "echo x >> text; touch new", "git checkout -- text && git clean -fd")
    assert tree.changes() == [] and state(tree.top) == unfinished


async def test_a_command_that_counts_from_the_old_head_does_not_run(project, unfinished, start, server):
    (first, _), _ = await work(start, server, "git switch -c fix HEAD~1", "git switch -c fix")
    assert first.status == "failed" and git(project, "rev-parse", "fix") == git(project, "rev-parse", "main")


async def test_a_worktree_of_a_worktree_goes_back_to_the_users_commit(project, unfinished, start):
    outer, root = await isolate(agent := await start())
    put(root, {"outer": "1"})
    inner = await AgentWorktree.create(agent.session, outer.workspace, "inner")
    leave_out_unfinished(inner.tree, Run("git commit", inner.tree.top, "git"))
    assert git(inner.tree.top, "rev-parse", "HEAD") == git(project, "rev-parse", "HEAD")
    assert "removed" in await inner.finish()
    await outer.finish()


async def test_the_fence_lets_a_command_with_unknown_paths_run(project, start):
    worktree, root = await isolate(await start())
    command = Run('cd "$d" && sed -i s/a/b/ caf*.py', root)
    assert worktree.workspace.policy.decide("bash", [command], "guided", "full").verdict == "run"
    await worktree.finish()
