"""What astrid reads of a repository without running git."""

import subprocess

from astrid.guard.repository import current_branch


def test_the_branch_is_the_one_that_git_names(project, tmp_path):
    def git(*words, cwd=project):
        return subprocess.check_output(["git", *words], cwd=cwd, text=True).strip()

    (project / "inner").mkdir()
    git("switch", "-qc", "feature/é")
    git("worktree", "add", "-qb", "other", str(tmp_path / "linked"))
    git("worktree", "add", "-q", "--detach", str(tmp_path / "detached"))
    for folder in (project, project / "inner", tmp_path / "linked", tmp_path / "detached"):
        assert current_branch(folder) == git("branch", "--show-current", cwd=folder)
    assert current_branch(tmp_path / "linked") == "other"
