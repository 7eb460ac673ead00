"""Brings a pulled session's files into a worktree, on the base from which a merge gives just the session's changes."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from astrid import plugins
from astrid.guard.repository import GitError
from astrid.guard.sandbox.paths import parents
from astrid.host.cluster import git_state
from astrid.host.cluster.connection import Cluster
from astrid.host.cluster.git import UNCONFIGURED, Git, revisions
from astrid.host.cluster.records import ChangedFile, Files
from astrid.host.cluster.unpack import first_commit, is_safe_path, unpack, write_file
from astrid.host.cluster.upload import store_of, top_to_send
from astrid.plugins.interfaces import WorktreeKeeper
from astrid.protocol.errors import UsageError
from astrid.protocol.text import valid
from astrid.util.files import CACHES


class Shared(Struct, frozen=True):
    """Two git trees, as of a session's last push or pull."""

    base: str  # what the user's own checkout last had of the session. Empty if that is not known
    tree: str  # the session's files


def worktree_keeper() -> type[WorktreeKeeper] | None:
    return next((plugin for plugin in plugins.load() if issubclass(plugin, WorktreeKeeper)), None)


class PulledFiles:
    """All but `fetch` blocks."""

    def __init__(self, cluster: Cluster, session: str, folder: Path, inner: str | None) -> None:
        """With `inner`, the workspace is that folder of the repository around `folder`."""
        if not (keeper := worktree_keeper()):
            raise UsageError("This astrid has no plugin for worktrees, so it cannot pull a session.")
        if not folder.is_dir():
            raise UsageError(f"Session {session} belongs to {folder}, which is gone.")
        repository = top_to_send(folder)
        self._cluster, self._session, self._keeper, self._top = cluster, session, keeper, repository or folder
        self.workspace = folder if inner is None else (self._top / inner).resolve()
        if not self.workspace.is_relative_to(self._top) or (inner and not is_safe_path(inner)):
            raise UsageError(
                f"The session's folder {inner!r} leads out of {self._top} or into .git. It was not pulled."
            )
        self.workspace.mkdir(parents=True, exist_ok=True)
        self._git = Git(self._top)
        self._head = self._git.head() if repository else ""
        self._worktree = keeper.worktree_of(cluster.home, self.workspace, session)
        self._merged, self._notes = "", list[str]()
        self.lost: list[str] = []  # the branches and stashes that could not be brought here

    @property
    def place(self) -> Path:
        """Where the session will work."""
        return (self._worktree or self._top) / self.workspace.relative_to(self._top)

    def is_missing(self, last: Shared | None) -> bool:
        """Whether the files of the last pull were never applied by it, and their worktree is gone."""
        return not last or (not self._worktree and last.base != last.tree)

    async def fetch(
        self, files: Files, changes: list[ChangedFile], sent: Files | None, last: Shared | None, *, apply: bool
    ) -> Shared:
        """`sent` is the workspace that the session's task began with. Without a commit here, it merges at once."""
        if not (self._head or apply):
            raise UsageError(f"A worktree needs a git commit, and {self._top} has none. Add --apply to merge there.")
        # With no commit here, new files are merged from the scratch checkout, where they have their own line ends.
        is_affected = _affected_by(changes) if self._head else lambda _: True
        with tempfile.TemporaryDirectory(dir=self._cluster.home) as scratch:
            if sent and not set(sent.packs) <= set(files.packs):
                await unpack(self._cluster, sent, (), Path(scratch, "sent"), only=lambda _: False)
            await unpack(self._cluster, files, changes, Path(scratch, "last"), only=is_affected)
            others = [Path(scratch, "sent", sent.name, ".git/objects")] if sent else []
            copy = Git(Path(scratch, "last", files.name), UNCONFIGURED)
            await asyncio.to_thread(_stage_changes, copy, files.tree, is_affected)
            return await asyncio.to_thread(self._take, copy, others, files, sent, last)

    def apply(self) -> str:
        if self._worktree:
            self._merged = self._keeper.apply_worktree(self._cluster.home, self.workspace, self._session)
            self._worktree = None
        return self._merged or "Its changes are in this folder already."

    def notes(self) -> list[str]:
        notes = list(self._notes)
        if tree := self._worktree:
            ways = f"See them with `astrid worktrees diff {tree.name}`, and take them by pulling with --apply."
            notes.append(f"Its files are in {self.place}. {ways}")
        return notes

    def _take(self, copy: Git, others: list[Path], files: Files, sent: Files | None, last: Shared | None) -> Shared:
        """`copy` is a scratch repository, with the session's files staged. It borrows our objects, to compare."""
        others = [*others, store_of(self._cluster.home, self._top) / "objects"]
        if self._head:
            others.append(self._top / self._git("rev-parse", "--git-path", "objects"))
        if self._worktree:
            others.append(store_of(self._cluster.home, self._worktree) / "objects")
        alternates = b"".join(bytes(folder) + b"\n" for folder in others if folder.is_dir())
        (copy.folder / ".git/objects/info/alternates").write_bytes(alternates)
        tip, tree = copy.head(), copy("write-tree")
        ancestor = self._ancestor(copy, files)
        base = self._base(copy, files, sent, last, ancestor)
        aside = _unmerged_work(copy, tip)
        if not self._head or (files.shallow and not ancestor):
            self.lost, aside = [label for label, _, _ in aside], []
        if not self._head:
            self._merged = self._keeper.merge_trees(copy.folder, base, tree, self._top)
            return Shared(tree, tree)
        has_history = bool(files.head and ancestor)
        # Without a shared history, the agent's commits still come home, on a branch of their own.
        commits = tip if tip != first_commit(copy, files) or has_history else ""
        wanted = [base, tree, "" if files.shallow and not ancestor else commits, *(commit for _, _, commit in aside)]
        self._git.receive(copy.pack(revisions(wanted, [self._head])))
        for label, suffix, commit in [("", "", commits), *aside]:
            if commit and _has(self._git, f"{commit}^{{commit}}") and self._git("rev-list", "-1", commit, "^HEAD"):
                self._keep_commits(label, f"astrid/{self._session}{suffix}", commit)
        self._fill_worktree(copy, base, tree, ancestor or self._head, tip if has_history else "", last)
        return Shared(base, tree)

    def _ancestor(self, copy: Git, files: Files) -> str:
        """The last commit that the session's history and this checkout's share, if there is one."""
        if not (self._head and (theirs := files.head or files.unsent_head)):
            return ""
        listed = self._top / self._git("rev-parse", "--git-path", "shallow")
        if shallow := {*files.shallow, *(listed.read_text().split() if listed.exists() else ())}:
            # Where one shallow history ends, the other may go on.
            (combined := copy.folder / ".git/shallow").unlink(missing_ok=True)
            combined.write_text("".join(f"{commit}\n" for commit in shallow if not _has_parents(copy, commit)))
        with contextlib.suppress(GitError):
            return copy("merge-base", theirs, self._head)
        if files.head and not shallow:
            raise UsageError(f"That session is of another project than {self._top}. Pull it in a clone of its own.")
        return ""

    def _base(self, copy: Git, files: Files, sent: Files | None, last: Shared | None, ancestor: str) -> str:
        """With nothing in common it is empty, so that each file that differs is a conflict and none is lost."""
        candidates = (last and last.base, sent and sent.tree, ancestor)
        start = next((it for it in candidates if it and _has(copy, f"{it}^{{tree}}")), "--empty")
        index = copy.using(GIT_INDEX_FILE=str(copy.folder / ".git/base"))
        index("read-tree", start)
        if last and not self._worktree and start == last.base != last.tree and _has(copy, last.tree):
            # The worktree of the last pull was applied or discarded. What was applied must not be merged twice.
            theirs = copy.using(GIT_INDEX_FILE=str(copy.folder / ".git/last"), GIT_WORK_TREE=str(self._top))
            theirs("read-tree", last.tree)
            differing = set(theirs.names("ls-files", "--modified"))
            fields = copy.names("diff-tree", "-r", "--no-renames", last.base, last.tree)
            rows = ((facts.split(), path) for facts, path in zip(fields[::2], fields[1::2], strict=True))
            applied = [
                f"{facts[1]} {facts[3]}\t{path}\0"
                for facts, path in rows
                if (not os.path.lexists(self._top / path) if facts[4] == "D" else path not in differing)
            ]
            index("update-index", "-z", "--index-info", feed="".join(applied))
        # What was never sent is missing there, but nobody has deleted it.
        withheld = "".join(f"{os.fsdecode(path)}\0" for path in files.withheld)
        index("update-index", "--force-remove", "-z", "--stdin", feed=withheld)
        return index("write-tree")

    def _keep_commits(self, label: str, branch: str, tip: str) -> None:
        """Applying a worktree removes it, and they would be lost with it. A branch is only ever moved forward."""
        for name in (branch, f"{branch}-{tip[:8]}"):
            with contextlib.suppress(GitError):
                if not (_has(self._git, f"refs/heads/{name}") and self._git("rev-list", "-1", name, f"^{tip}", "--")):
                    self._git("branch", "--force", "--no-track", name, tip)
                    self._notes.append(f"Its {f'{label} is' if label else 'commits are'} on the branch {name}.")
                    return

    def _fill_worktree(self, copy: Git, base: str, tree: str, parent: str, head: str, last: Shared | None) -> None:
        home, keeper = self._cluster.home, self._keeper
        if self._worktree:
            git = Git(self._worktree)
            before = self._unchanged_files(git, last)
            head = head or git.head()
        else:
            self._worktree = keeper.add_worktree(home, self.workspace, self._session, base, parent)
            git = Git(self._worktree)
            before = git.head()
            head = head or before
        git("read-tree", "--reset", before, reads_files=True)
        git("read-tree", "--reset", "-u", "--no-recurse-submodules", tree, reads_files=True)
        git("update-ref", "--no-deref", "HEAD", head)
        git("read-tree", "--reset", head, reads_files=True)
        for name in copy.names("ls-files", "--others"):  # ignored files that the agent wrote
            source = copy.folder / name
            data = os.readlink(bytes(source)) if source.is_symlink() else source.read_bytes()
            write_file(self._worktree / name, source.lstat().st_mode, data, self._worktree)

    def _unchanged_files(self, git: Git, last: Shared | None) -> str:
        """The tree that the worktree holds. Raises `UsageError` if someone has changed it since the last pull."""
        if last:
            with tempfile.TemporaryDirectory() as scratch:
                stored = store_of(self._cluster.home, git.folder) / "objects"  # where a push has left its tree
                if not _has(git, last.tree) and stored.is_dir():
                    git.receive(git.borrowing(stored).pack(revisions([last.tree], [self._head])))
                index = git.using(GIT_INDEX_FILE=f"{scratch}/index")
                index("read-tree", last.tree)
                changed = index.names("ls-files", "--modified", reads_files=True)
                caches = (f"--exclude={name}/" for name in CACHES)
                new = index.names("ls-files", "--others", "--exclude-standard", *caches)
            if not (changed or new):
                return last.tree
        name = git.folder.name
        raise UsageError(
            f"The files in {git.folder} have changed since the last push or pull, so nothing was pulled. Take them "
            f"with `astrid worktrees apply {name}` or drop them with `astrid worktrees discard {name}`, and pull again."
        )


def _affected_by(changes: list[ChangedFile]) -> Callable[[str], bool]:
    """Which files must be on the disk for git to stage these changes. To check out the rest could take many seconds."""
    changed = {f"/{os.fsdecode(change.path).casefold()}" for change in changes}
    exact = changed.union(*map(parents, changed))

    def is_affected(name: str) -> bool:
        path = f"/{name.casefold()}"
        return path in exact or path.endswith((".gitignore", ".gitattributes")) or not changed.isdisjoint(parents(path))

    return is_affected


def _stage_changes(copy: Git, tree: str, is_checked_out: Callable[[str], bool]) -> None:
    copy("read-tree", "--reset", tree)
    absent = "".join(f"{name}\0" for name in copy.names("ls-files") if not is_checked_out(name))
    copy("update-index", "--skip-worktree", "-z", "--stdin", feed=absent)  # or they would count as deleted
    copy("add", "--all")


def _unmerged_work(copy: Git, tip: str) -> list[tuple[str, str, str]]:
    """The stashes, and the branches that `tip` lacks. Each has a label, an ending for a branch's name, and a commit."""
    state = git_state.read(copy)
    found = [(f"stash `{valid(text)}`", f"-stash-{commit[:8]}", commit) for commit, text in git_state.stashes(state)]
    for ref, commit in state.refs.items():
        if (name := ref.removeprefix("refs/heads/")) != ref and copy(
            "rev-list", "-1", commit, *[f"^{tip}"] * bool(tip)
        ):
            found.append((f"branch `{valid(name)}`", f"-{name}", commit))
    return found


def _has(git: Git, name: str) -> bool:
    return not git("cat-file", "--batch-check", feed=f"{name}\n").endswith("missing")


def _has_parents(git: Git, commit: str) -> bool:
    header = git("cat-file", "commit", commit).partition("\n\n")[0].split("\n")
    return all(_has(git, line.split()[1]) for line in header if line.startswith("parent "))
