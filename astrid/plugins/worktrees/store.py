"""The worktrees of one workspace: creating, comparing and deleting them. Everything here blocks.

They are kept in astrid's home. The user's own git index is never written.
"""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from subprocess import DEVNULL
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from astrid.config.home import workspace_folder
from astrid.guard.destructive import is_cache
from astrid.guard.repository import GitError, repository_root
from astrid.guard.sandbox.paths import within
from astrid.plugins.checkpoints.batch import FileContent, TreeChange, is_file_or_link, read_content
from astrid.protocol.errors import UsageError
from astrid.protocol.wording import did_you_mean
from astrid.runtime.context import SessionContext
from astrid.util.files import CACHES, Lock, distrust_programs_in, remove_folder, write_atomically

if TYPE_CHECKING:
    from astrid.plugins.git_access.gitpython import HardenedGit

SUBMODULE = "160000"
# Set where astrid is started by a git hook. They would point every call at the user's own checkout.
_LOCATION_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
# What an install leaves in a project, besides a virtual environment: packages, and what an editable one has built.
_INSTALLED = re.compile(r"node_modules|vendor|.+\.egg-info|.+\.(cpython-.+|abi3)\.so|_version\.py")
_ABANDONED_SECONDS = 60  # a new worktree is not locked at once


def call_git(
    folder: Path, *arguments: str, feed: bytes = b"", reads_files: bool = False, variables: Mapping[str, str] = {}
) -> str:
    """What git prints. Set `reads_files` if it looks at the work tree."""
    return os.fsdecode(_git(folder, reads_files, variables).run(*arguments, feed=feed)).removesuffix("\n")


def _git(folder: Path, reads_files: bool = False, variables: Mapping[str, str] = {}) -> "HardenedGit":
    from astrid.plugins.git_access.gitpython import HardenedGit  # not at launch, which may load this module

    environment = {name: value for name, value in os.environ.items() if name not in _LOCATION_VARIABLES}
    return HardenedGit(folder, {**environment, **variables}, reads_files=reads_files)


def ls_files(top: Path, *options: str) -> list[str]:
    return call_git(top, "ls-files", "-z", *options, reads_files=True).split("\0")[:-1]


def update_index(top: Path, *options: str, lines: Iterable[str], variables: Mapping[str, str] = {}) -> None:
    if feed := os.fsencode("".join(f"{line}\0" for line in lines)):
        call_git(top, "update-index", "-z", *options, feed=feed, reads_files=True, variables=variables)


def diff_tree(top: Path, old: str, new: str) -> dict[str, list[str]]:
    """By path: old mode, new mode, old object, new object. GitPython's `Diff` fails on names that are not UTF-8."""
    fields = call_git(top, "diff-tree", "-r", "-z", "--no-renames", old, new).split("\0")
    return {path: facts[1:].split()[:4] for facts, path in zip(fields[::2], fields[1::2], strict=False)}


def snapshot(top: Path, wanted: Callable[[Path], bool] = lambda _: True) -> str:
    """`git add` would run git in each submodule, with that one's filters, so the paths are named one by one."""
    caches = (f"--exclude={name}/" for name in CACHES)  # running the tests makes them, and they are nobody's work
    listed = ls_files(top, "--modified", "--others", "--exclude-standard", *caches)
    paths = [path for path in listed if wanted(top / path)]
    present = {path for path in paths if is_file_or_link(top / path)}
    gone = [path for path in paths if path not in present and not os.path.exists(top / path / ".git")]
    with tempfile.TemporaryDirectory() as folder:
        copy = {"GIT_INDEX_FILE": f"{folder}/index"}
        with contextlib.suppress(FileNotFoundError):
            shutil.copy2(top / call_git(top, "rev-parse", "--git-path", "index"), f"{folder}/index")
        update_index(top, "--no-split-index", "--force-remove", "--stdin", lines=gone, variables=copy)
        update_index(top, "--no-split-index", "--add", "--replace", "--stdin", lines=sorted(present), variables=copy)
        return call_git(top, "write-tree", reads_files=True, variables=copy)


def changes_between(top: Path, old_tree: str, new_tree: str) -> list[TreeChange]:
    """A rename is a deletion and a creation."""
    rows = {path: row for path, row in diff_tree(top, old_tree, new_tree).items() if SUBMODULE not in row}
    blobs = _git(top).read_objects({name for row in rows.values() for name in row[2:] if name.strip("0")})
    changes = []
    for path, (old_mode, new_mode, old, new) in rows.items():
        before = FileContent(int(old_mode, 8), blobs[old]) if old in blobs else None
        after = FileContent(int(new_mode, 8), blobs[new]) if new in blobs else None
        if after and not before:  # git may have changed its line ends
            after = after._replace(data=(read_content(top / path) or after).data)
        changes.append(TreeChange(path, before, after))
    return changes


def _ignored(top: Path) -> list[str]:
    return ls_files(top, "--others", "--ignored", "--exclude-standard", "--directory")


def _find_dependencies(top: Path, workspace: Path) -> list[str]:
    """If one is a link into an ignored folder, that folder counts too."""
    names = [name.rstrip("/") for name in _ignored(top)]
    # A pattern such as `node_modules/` does not match a link, which is then untracked and not ignored.
    usual = {folder / name for folder in (top, workspace) for name in (".venv", "node_modules")}
    if links := [f":(literal){path.relative_to(top)}" for path in usual if path.is_symlink()]:
        names += ls_files(top, "--others", "--exclude-standard", "--", *links)
    found = [
        it for it in names if _INSTALLED.fullmatch(os.path.basename(it)) or os.path.isfile(top / it / "pyvenv.cfg")
    ]
    targets = [os.path.realpath(top / name) for name in found if os.path.islink(top / name)]
    return sorted({*found, *(name for name in names for target in targets if within(target, [str(top / name)]))})


UNCOMMITTED_SUBJECT = "Uncommitted changes"  # of the commit that a worktree starts on
_AUTHOR = {f"GIT_{who}_{what}": "astrid" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}


class WorktreeRecord(Struct):
    base: str  # the commit that it started from
    inner: bytes  # the workspace's path, relative to the top of the repository
    created: float
    paths: list[bytes] = []  # the changed files, as of the last call of `Worktree.changes`
    left: str = ""  # its first base, a commit of the user's uncommitted work, once it has moved off that
    dependencies: list[bytes] = []  # the ignored folders and files of which it gets a copy
    patched: list[bytes] = []  # the files in those copies that an agent has edited
    branch: str = ""  # the branch of one that the user named
    made_branch: bool = False  # it did not exist before
    session: str = ""  # the id of the last one to work in it


class Worktree(Struct, frozen=True):
    """One worktree. `folder` holds its record, its locks and its checkout."""

    home: Path
    folder: Path
    record: WorktreeRecord

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def top(self) -> Path:
        return self.folder / self.name  # git names a worktree after its folder

    @property
    def workspace(self) -> Path:
        return self.top / os.fsdecode(self.record.inner)

    @property
    def dependencies(self) -> list[str]:
        return [os.fsdecode(name) for name in self.record.dependencies]

    def lock(self, *, shared: bool = False) -> Lock:
        """Agents at work take a shared lock, and whoever may remove it an exclusive one."""
        try:
            return Lock(self.folder / "in.use", wait=shared, shared=shared)
        except BlockingIOError:
            raise UsageError(f"An agent is still working in the worktree {self.name}. Let it end first.") from None

    @contextlib.contextmanager
    def lock_record(self) -> Iterator[None]:
        """Lock the record and reload its base, which an agent in another process may have moved."""
        with Lock(self.folder / "record.lock", wait=True):
            saved = msgspec.json.decode((self.folder / "record.json").read_bytes(), type=WorktreeRecord)
            self.record.base, self.record.left, self.record.patched = saved.base, saved.left, saved.patched
            yield

    def changes(self) -> list[TreeChange]:
        copies = self._copies()  # even if git no longer ignores them
        with self.lock_record():
            files = snapshot(self.top, lambda path: not within(str(path), copies))
            changes = changes_between(self.top, self.record.base, files)
            self.record.paths = [os.fsencode(change.path) for change in changes]
            self.save()
        return changes

    def work_outside_diff(self) -> list[str]:
        """Ignored files, other repositories, and unreachable commits."""
        ignored, copies = _ignored(self.top), self._copies()
        nested = [path for path in ls_files(self.top, "--others", "--exclude-standard") if path.endswith("/")]
        modules = [row.partition("\t")[2] for row in ls_files(self.top, "--stage") if row.startswith(SUBMODULE)]
        paths = [path for path in (*ignored, *nested, *modules) if _contains_work(self.top, path, copies)]
        visited = call_git(self.top, "log", "--walk-reflogs", "--format=%H", "HEAD").split()
        start = self.record.left or self.record.base
        left = call_git(self.top, "rev-list", "-1", *set(visited), "--not", "HEAD", start, "--branches")
        return [*paths, *map(os.fsdecode, self.record.patched), *([f"the commit {left[:12]}"] if left else [])]

    def note_edits(self, paths: Iterable[Path]) -> None:
        """No diff shows an edit to a copied dependency, so the worktree must be kept for it."""
        copies = self._copies()
        if patched := [bytes(path.relative_to(self.top)) for path in paths if within(str(path), copies)]:
            with self.lock_record():
                self.record.patched = sorted({*self.record.patched, *patched})
                self.save()

    def note_session(self, session: str) -> None:
        with self.lock_record():
            self.record.session = session
            self.save()

    def _copies(self) -> list[str]:
        return [str(self.top / name) for name in self.dependencies]

    def mirror_git_state(self, origin: Path) -> None:
        """Take the HEAD and the index of `origin`, so that git shows the same uncommitted changes here as there."""
        call_git(self.top, "update-ref", "--no-deref", "HEAD", call_git(origin, "rev-parse", "HEAD"))
        # Only the entries that differ are replaced, as git must read the file of each new one.
        ours, theirs = set(ls_files(self.top, "--stage")), set(ls_files(origin, "--stage"))
        removed = (f"0 {row.partition(' ')[2]}" for row in ours - theirs)  # the mode 0 removes an entry
        update_index(self.top, "--index-info", lines=[*removed, *sorted(theirs - ours)])
        call_git(self.top, "update-index", "-q", "--unmerged", "--ignore-submodules", "--refresh", reads_files=True)

    def save(self) -> None:
        write_atomically(self.folder / "record.json", msgspec.json.encode(self.record), 0o600)

    def remove(self) -> None:
        if self.record.made_branch:
            with contextlib.suppress(GitError):  # git refuses if the branch has moved, so commits are never lost
                call_git(self.top, "update-ref", "-d", f"refs/heads/{self.record.branch}", self.record.base)
        with contextlib.suppress(OSError):  # git deletes whatever is left
            delete_in_background([path for path in self.top.iterdir() if path.name != ".git"], self.home / "trash")
        with contextlib.suppress(GitError):  # its repository may be gone
            call_git(self.top, "worktree", "remove", "--force", "--force", str(self.top))
        remove_folder(self.folder)
        kept = workspace_folder(self.home, self.workspace)
        if not (kept / "aside").exists():
            shutil.rmtree(kept, ignore_errors=True)


class WorktreeStore:
    def __init__(self, home: Path, workspace: Path, *, disposable: bool = False) -> None:
        """Disposable worktrees are kept apart, where nobody lists or applies them."""
        self._home = home
        self._folder = workspace_folder(home, workspace) / ("disposable" if disposable else "worktrees")
        if checkout := repository_root(workspace.resolve()):
            # A repository of dotfiles contains the user's own programs, such as those in ~/.local/bin.
            distrust_programs_in(workspace.resolve() if Path.home().resolve().is_relative_to(checkout) else checkout)

    def trees(self) -> list[Worktree]:
        """Oldest first."""
        trees = []
        for file in self._folder.glob("*/record.json"):
            with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
                trees.append(
                    Worktree(self._home, file.parent, msgspec.json.decode(file.read_bytes(), type=WorktreeRecord))
                )
        return sorted(trees, key=lambda tree: tree.record.created)

    def remove_abandoned(self) -> None:
        """Remove those that are not in use, with all that is in them. It is for disposable ones that a kill left."""
        for tree in self.trees():
            if time.time() - tree.record.created > _ABANDONED_SECONDS:
                with contextlib.suppress(UsageError, OSError), tree.lock():
                    tree.remove()

    def get(self, name: str) -> Worktree | None:
        return next((tree for tree in self.trees() if tree.name == name), None)

    def find(self, name: str) -> Worktree:
        if tree := self.get(name.replace("/", "-")):  # it may be given by the name of its branch
            return tree
        names = [tree.name for tree in self.trees()]
        hint = did_you_mean(name, names) or f" There are: {', '.join(names) or 'none'}."
        raise UsageError(f"There is no worktree named {name!r}.{hint}")

    def add(
        self, name: str, source: Path, wanted: Callable[[Path], bool], branch: str = "", base: str = ""
    ) -> Worktree:
        """A worktree with the files of `source` as they are. Of uncommitted changes it gets those that are `wanted`.

        On a `branch`, which may be pushed, it gets none of them. If that exists, it gets that branch's files.
        Given a commit as its `base`, it gets that commit's files.
        """
        top = top_of(source)
        tip = branch and call_git(top, "rev-list", "-1", "--ignore-missing", f"refs/heads/{branch}", "--")
        dependencies = _find_dependencies(top, source.resolve())
        if tip:
            base, start = call_git(top, "merge-base", _head(top), tip), [branch]
        elif branch:
            base, start = _head(top), ["-b", branch, "HEAD"]
        else:
            provided = {top / name for name in dependencies}
            base = base or commit_files(top, snapshot(top, lambda it: it not in provided and wanted(it)), _head(top))
            start = ["--detach", base]
        inner = bytes(source.resolve().relative_to(top))
        record = WorktreeRecord(base, inner, time.time(), dependencies=[*map(os.fsencode, dependencies)], branch=branch)
        tree = Worktree(self._home, self._folder / name, record)
        tree.folder.mkdir(parents=True)
        try:
            # The lock is against `git worktree prune`. Files are checked out from within, where the filters are known.
            call_git(top, "worktree", "add", "--no-checkout", "--lock", str(tree.top), *start)
            record.made_branch = bool(branch and not tip)
            call_git(tree.top, "read-tree", "--reset", "-u", "--no-recurse-submodules", "HEAD", reads_files=True)
            tree.workspace.mkdir(parents=True, exist_ok=True)
            tree.save()
        except (GitError, OSError):
            tree.remove()
            raise
        return tree


def store_of(session: SessionContext, *, disposable: bool = False) -> WorktreeStore:
    return WorktreeStore(session.home, session.project.root, disposable=disposable)


def top_of(workspace: Path) -> Path:
    if not (top := repository_root(workspace.resolve())):
        raise UsageError(f"A worktree needs a git repository, and {workspace} is in none. Work without one.")
    return top


def _head(top: Path) -> str:
    if not (head := call_git(top, "rev-list", "-1", "--ignore-missing", "HEAD", "--")):
        raise UsageError(f"A worktree needs a commit to start from, and {top} has none. Commit first.")
    return head


def commit_files(top: Path, files: str, head: str) -> str:
    """A commit of this tree: `head` itself, or one of uncommitted work on top of it."""
    if files == call_git(top, "rev-parse", f"{head}^{{tree}}"):
        return head
    options = ("--no-gpg-sign", "-p", head, "-m", UNCOMMITTED_SUBJECT)
    return call_git(top, "commit-tree", *options, files, variables=_AUTHOR)


def _contains_work(top: Path, path: str, copies: list[str]) -> bool:
    if is_cache(path.rstrip("/")) or within(str(top / path), copies):
        return False
    if os.path.islink(top / path) or not os.path.isdir(top / path):
        return os.path.lexists(top / path)
    return any(_contains_work(top, os.path.join(path, name), copies) for name in os.listdir(top / path))


# Commands leave read-only folders. A file's mode stays, as it may be a hard link to one of the user's.
_DELETE = """
    PATH=$(command -p getconf PATH)
    rm -rf -- "$@" || { find "$@" -type d ! -perm -700 -exec chmod u+rwx {} ';'; rm -rf -- "$@"; }
"""
_TRASH_PREFIX = "astrid-worktree-"  # nothing else in that folder is ours to delete
_WAIT_SECONDS = 0.5


def delete_in_background(paths: list[Path], trash: Path) -> None:
    """Move them to `trash`, which a detached process then empties: deleting 100,000 files can take a minute."""
    trash.mkdir(exist_ok=True)
    batch = Path(tempfile.mkdtemp(prefix=_TRASH_PREFIX, dir=trash))
    try:
        for path in paths:
            path.rename(batch / path.name)
    finally:
        argv = ["/bin/sh", "-c", _DELETE, "sh", *map(str, trash.glob(f"{_TRASH_PREFIX}*"))]
        process = subprocess.Popen(argv, cwd="/", stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)
        reaper = threading.Thread(target=process.wait, daemon=True)
        reaper.start()
        reaper.join(_WAIT_SECONDS)
