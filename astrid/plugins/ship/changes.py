"""Works out what a commit or a pull request would hold, and the commands that make it. Everything here blocks."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterable

from msgspec import Struct

from astrid.guard.repository import GitError, current_branch, git, repository_root, run_git
from astrid.protocol.errors import UsageError
from astrid.protocol.text import first_few, readable
from astrid.runtime.workspace import Workspace

NAMES_SHOWN = 8
NEW_FILE_BYTES = 4000  # of each, for the draft
MOST_PATH_BYTES = 50_000  # they go, at most twice, into one command line
_DIFF = ("diff", "--no-ext-diff", "--no-textconv", "--no-color", "--no-renames", "--no-relative")
_TEMPLATES = (".github/pull_request_template.md", ".github/PULL_REQUEST_TEMPLATE.md")


class Commit(Struct, frozen=True):
    """What is staged, or if nothing is, every change in the workspace."""

    files: dict[str, str]  # by path from the repository's top, git's letter for the change, with `?` for untracked
    staged: bool
    left_out: tuple[str, ...]
    diff: str
    version: object  # differs once any of it has changed

    def command(self, message: str) -> str:
        commit = ["git", "commit", f"--message={message}"]
        if self.staged:
            return shlex.join(commit)
        # Nothing is staged first, so a hook that refuses the commit leaves no old version in the index.
        new = _pathspecs(path for path, change in self.files.items() if change == "?")
        steps = [["git", "add", "--intent-to-add", "--", *new]] if new else []
        return " && ".join(map(shlex.join, [*steps, [*commit, "--only", "--", *_pathspecs(self.files)]]))


class PullRequest(Struct, frozen=True):
    remote: str
    base: str
    branch: str  # empty if one must be made
    commits: tuple[str, ...]  # that the base lacks
    secrets: tuple[str, ...]  # secret files in those commits
    diff: str
    template: str

    def command(self, branch: str, text: str) -> str:
        title, _, body = text.partition("\n")
        push = ["git", "push", "--set-upstream", "--", self.remote, f"refs/heads/{branch}:refs/heads/{branch}"]
        create = ["gh", "pr", "create", f"--base={self.base}", f"--title={title}", f"--body={body.strip()}"]
        return f"{shlex.join(push)} && {shlex.join(create)}"


class Repository:
    def __init__(self, workspace: Workspace) -> None:
        if not (top := repository_root(workspace.root)):
            raise UsageError(f"{workspace.root} is in no git repository. Make one with `git init`.")
        self._workspace, self._top = workspace, top

    def recent_subjects(self) -> str:
        return git(self._top, "log", "-10", "--no-merges", "--format=%s") or ""

    def commit(self) -> Commit:
        listing = ("status", "--porcelain", "-z", "--no-renames", "--untracked-files=all", "--ignore-submodules=dirty")
        rows = {row[3:]: row[:2] for row in self._git(*listing).split("\0")[:-1]}
        if conflicts := [path for path, state in rows.items() if "U" in state or state in ("AA", "DD")]:
            raise UsageError(f"Resolve the conflicts first, and stage {first_few(conflicts, NAMES_SHOWN)}.")
        if files := {path: state[0] for path, state in rows.items() if state[0] not in " ?"}:
            if secrets := [path for path, change in files.items() if change != "D" and self._is_secret(path)]:
                names = first_few(secrets, NAMES_SHOWN)
                raise UsageError(f"A secret file is staged: {names}. Take it out with `git restore --staged`.")
            version = self._git(*_DIFF, "--cached", "--raw", "--no-abbrev")
            return Commit(files, True, (), self._diff("--cached"), version)
        rows = {path: state for path, state in rows.items() if (self._top / path).is_relative_to(self._workspace.root)}
        # A name that ends with a slash is another repository.
        files = {path: state[1] for path, state in rows.items() if self._may_show(path) and not path.endswith("/")}
        if len(" ".join(_pathspecs(files)).encode(errors="replace")) > MOST_PATH_BYTES:
            raise UsageError(
                f"{len(files):,} files have changed. Stage those that belong in the commit with `git add`."
            )
        new = [f"New file {path}\n{self._start_of(path)}\n" for path, change in files.items() if change == "?"]
        diff = self._diff("--", *_pathspecs(files)) + "".join(new) if files else ""
        left_out = tuple(path for path in rows if path not in files)
        return Commit(files, False, left_out, diff, {path: self._version(path) for path in files})

    def untrack_new_files(self, failed: Commit) -> None:
        """Undo its `git add --intent-to-add`. Otherwise `git restore .` would empty those files."""
        with contextlib.suppress(GitError):  # the error of the commit matters more
            intended = self._git(*_DIFF, "--name-only", "-z", "--diff-filter=A").split("\0")
            if feed := "".join(f"{path}\0" for path in intended if failed.files.get(path) == "?"):
                options = ("--force-remove", "-z", "--stdin")
                run_git(self._top, "update-index", *options, feed=os.fsencode(feed), reads_files=True)

    def pull_request(self) -> PullRequest:
        if not (remotes := self._git("remote").split()):
            raise UsageError("This repository has no remote. Add one with `git remote add origin URL`.")
        remote = "origin" if "origin" in remotes else remotes[0]
        prefix = f"refs/remotes/{remote}/"
        default = git(self._top, "symbolic-ref", "-q", f"{prefix}HEAD")
        known = (it for it in (default, f"{prefix}main", f"{prefix}master") if it and self._exists(it))
        if not (base := next(known, None)):
            raise UsageError(
                f"The default branch of {remote} is not known. "
                f"Run `git fetch {remote} && git remote set-head {remote} --auto`."
            )
        name, branch = base.removeprefix(prefix), current_branch(self._top)
        commits = self._git("log", "--format=%h %s", f"{base}..HEAD").splitlines()
        touched = self._git("log", "--format=", "--name-only", "-z", "--no-renames", "--diff-filter=d", f"{base}..HEAD")
        secrets = sorted({path for path in touched.split("\0") if path and self._is_secret(path)})
        template = "".join(self._start_of(path) for path in _TEMPLATES if self._may_show(path))
        diff = self._diff(f"{base}...HEAD")
        return PullRequest(
            remote, name, "" if branch == name else branch, tuple(commits), tuple(secrets), diff, template
        )

    def new_branch(self, text: str) -> str:
        """A name from the text's first line, which no branch has here or on a remote."""
        stem = name = "-".join(re.findall(r"[^\W_]{1,20}", text.partition("\n")[0].lower())[:6]) or "change"
        number = 1
        while self._git("for-each-ref", f"refs/heads/{name}", f"refs/remotes/*/{name}"):
            number += 1
            name = f"{stem}-{number}"
        return name

    def _git(self, *arguments: str) -> str:
        return os.fsdecode(run_git(self._top, *arguments, reads_files=True))

    def _exists(self, ref: str) -> bool:
        return bool(git(self._top, "rev-parse", "-q", "--verify", ref))

    def _is_secret(self, path: str) -> bool:
        return self._workspace.boundary.classify(self._top / path) == "secret"

    def _may_show(self, path: str) -> bool:
        return not self._is_secret(path) and self._workspace.policy.may_read(self._top / path)

    def _diff(self, *what: str) -> str:
        """With a summary first, as a long one is cut. Of a file that the model may not read, it has only the name."""
        names = self._git(*_DIFF, "--name-only", "-z", *what).split("\0")[:-1]
        hidden = [f":(top,literal,exclude){name}" for name in names if not self._may_show(name)]
        shown = (*what, *([] if "--" in what else ["--"]), *hidden)
        return self._git(*_DIFF, "--stat", *what) + self._git(*_DIFF, *shown)

    def _start_of(self, path: str) -> str:
        if (file := self._top / path).resolve() != file or not file.is_file():
            return ""
        with file.open("rb") as stream:
            text = readable(stream.read(NEW_FILE_BYTES))
        return "(binary)" if "\0" in text else text

    def _version(self, path: str) -> object:
        try:
            status = (self._top / path).lstat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_mode, status.st_size, status.st_mtime_ns


def _pathspecs(paths: Iterable[str]) -> list[str]:
    """`--literal-pathspecs` would do the same, but also for the git commands in the user's hooks."""
    return [f":(top,literal){path}" for path in paths]
