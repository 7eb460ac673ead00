import json

from tests.support.model import Call, Say
from tests.support.sandboxed import git, put

NAMED = ("--worktree-name", "fix/login", "--mode", "autonomous", "--output-format", "json")


def test_a_named_worktree_has_its_own_branch_and_the_lists_name_each_other(astrid, server, project):
    put(project / "mine.txt", "unfinished\n")
    commit = Call("bash", command="echo 1 > a.py && git add -A && git commit -qm Work", access="git")
    server.script(Say("", commit), Say("done"), Say("", Call("bash", command="cat a.py")), Say("done"))
    session = json.loads(astrid("-p", "mend the login", *NAMED).stdout)["session_id"]
    assert git(project, "log", "--format=%s", "--name-only", "main..fix/login").split() == ["Work", "a.py"]
    assert f"branch fix/login · session {session}: mend the login" in astrid("worktrees", "list").stdout
    assert "[worktree fix-login] mend the login" in astrid("sessions", "list").stdout
    assert "a.py" in astrid("worktrees", "diff", "fix/login").stdout
    assert astrid("worktrees", "discard", "fix-login", "-y").returncode == 0
    astrid("-p", "look", *NAMED)  # the commit outlived its worktree
    assert server.requests[-1].results[0].strip() == "1"


def test_an_unused_branch_goes_with_its_worktree_and_a_busy_one_is_refused(astrid, server, project):
    server.script(Say("done"))
    assert astrid("-p", "look", *NAMED).returncode == 0
    refused = astrid("-p", "look", "--worktree-name", "main")
    assert refused.returncode and "already" in refused.stderr
    assert git(project, "branch") == "* main\n"
