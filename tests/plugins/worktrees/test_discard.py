import re
import subprocess
import time

import pytest

from astrid.plugins.worktrees.store import store_of
from astrid.protocol.events import Approval, Outcome, Remark
from tests.plugins.worktrees.test_worktrees import commit, git, put, state
from tests.support.model import Call, Say


async def review(agent, server, *calls):
    """The results that the reviewer got for these calls."""
    steps, results = list(calls), []

    def respond(request):
        if "You review a change" not in request.system:
            return (
                Say("done") if request.results else Say("", Call("task", description="r", prompt="r", agent="review"))
            )
        results[:] = request.results
        return Say("", steps.pop(0)) if steps else Say("fine")

    server.respond = respond
    await agent.turn()
    return results


def bash(command, **more):
    return Call("bash", command=command, **more)


async def test_the_reviewer_sees_the_change_runs_tests_and_leaves_nothing(project, start, server, home):
    commit(project, {"staged": "1\n", "gone": "1\n"})
    put(project, {"staged": "2\n"})
    git(project, "add", "staged")
    put(project, {"README.md": "edited\n", "test_new.py": "def test(): open('litter', 'w')\n"})
    (project / "gone").unlink()
    before, status = state(project), git(project, "status", "-s")
    agent = await start(mode="guided", attended=False)
    seen, tested, written, original = await review(
        agent,
        server,
        bash("git status -s; git diff HEAD"),
        bash("pytest -q"),
        Call("write_file", file_path="proof.py", content="1"),
        Call("read_file", file_path=str(project / "README.md")),
    )
    assert status.strip() in seen and "+edited" in seen and "1 passed" in tested
    assert "Refused" not in written and "edited" in original
    assert (state(project), git(project, "status", "-s")) == (before, status)
    assert len(git(project, "worktree", "list").splitlines()) == 1
    assert not list(home.glob(".astrid/workspaces/*/disposable/*"))
    assert not agent.events(Approval) and not agent.events(Remark)
    assert not agent.events(Outcome)[-1].receipt
    assert server.requests[-1].results == ["fine"]


async def test_the_copy_shows_a_merge_conflict_as_the_original_does(project, start, server):
    git(project, "checkout", "-qb", "other")
    commit(project, {"README.md": "theirs\n", "added": "1\n"})
    git(project, "checkout", "-q", "-")
    commit(project, {"README.md": "ours\n"})
    subprocess.run(["git", "merge", "other"], cwd=project, capture_output=True)
    (seen,) = await review(await start(mode="guided"), server, bash("git status -s"))
    assert "UU README.md" in seen and git(project, "status", "-s").strip() in seen


async def test_nothing_that_would_last_is_allowed_even_when_unrestricted(project, start, server):
    results = await review(
        await start(unrestricted=True),
        server,
        bash("git branch mine", access="git"),
        bash("touch a", access="full"),
        Call("write_file", file_path=str(project / "a"), content="1"),
    )
    assert [result[:7] for result in results] == ["Refused"] * 3


@pytest.mark.parametrize("has_git", [True, False])
async def test_it_only_reads_in_plan_mode_and_where_no_copy_can_be_made(project, start, server, tmp_path, has_git):
    put(folder := project if has_git else tmp_path / "plain", {"a": "text"})
    agent = await start(workspace=folder, mode="plan" if has_git else "autonomous")
    read, written = await review(agent, server, bash("cat a"), bash("touch b"))
    assert "text" in read and re.match("Refused.*Plan mode", written)


async def test_as_the_main_agent_it_starts_in_plan_mode(start):
    assert (await start(agent="review")).session.main.mode == "plan"


async def test_a_copy_that_a_kill_left_is_not_listed_and_goes_with_the_next(project, start, server):
    agent = await start(mode="guided")
    left = store_of(agent.session, disposable=True).add("left", project, lambda _: True)
    left.record.created = time.time() - 3600
    left.save()
    assert store_of(agent.session).trees() == []
    await review(agent, server)
    assert not left.folder.exists()
