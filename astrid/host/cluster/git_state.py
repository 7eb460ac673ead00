"""Reads a checkout's branches, index, stashes and unfinished merge or rebase, and restores them. All of it blocks."""

import contextlib
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from astrid.host.cluster.git import Git, check_objects
from astrid.host.cluster.records import GitState
from astrid.protocol.errors import UsageError
from astrid.util.files import open_folder, write_atomically

UNPACKED_HEAD = "astrid-unpacked"  # a file in .git that names the commit which was checked out
_OPERATION_BYTES = 16 * 1024**2
# By the file or folder in .git that marks it. None of these is configuration or a hook.
_OPERATIONS = {
    "rebase-merge": "rebase",
    "rebase-apply": "rebase or `git am`",
    "MERGE_HEAD": "merge",
    "SQUASH_MSG": "merge",
    "REVERT_HEAD": "revert",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "sequencer": "cherry-pick or revert",
    "BISECT_START": "bisect",
}
_OPERATION_FILE = re.compile(
    r"(MERGE|REVERT|CHERRY_PICK|REBASE|ORIG)_HEAD|MERGE_(MSG|MODE|AUTOSTASH)|SQUASH_MSG|BISECT_[A-Z_]+"
    r"|(rebase-merge|rebase-apply|sequencer)/\w[\w.-]*",
    re.ASCII,
)


def stamp(top: Path) -> object:
    """Differs once the state has changed. It starts no process."""
    folder = top / ".git"
    paths = [os.path.join(parent, name) for parent, _, names in os.walk(folder / "refs") for name in names]
    paths += [f"{folder}/{name}" for name in ("HEAD", "packed-refs", "index", "logs/refs/stash", *_OPERATIONS)]
    stamps = {}
    for path in paths:
        with contextlib.suppress(OSError):
            stamps[path] = ((found := os.lstat(path)).st_ino, found.st_ctime_ns)
    return stamps


def read(git: Git) -> GitState:
    """Raises `GitError` or `OSError`."""
    refs = dict(row.split() for row in git("for-each-ref", "--format=%(refname) %(objectname)").splitlines())
    conflicts, staged = git.names("ls-files", "--unmerged"), ""
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(FileNotFoundError):
        shutil.copy2(git.folder / ".git/index", f"{scratch}/index")
        index = git.using(GIT_INDEX_FILE=f"{scratch}/index")
        if paths := "".join(row.partition("\t")[2] + "\0" for row in conflicts):  # with them, it makes no tree
            index("update-index", "--force-remove", "-z", "--stdin", feed=paths, reads_files=True)
        staged = index("write-tree", reads_files=True)
    stashes = git.names("log", "-g", "--format=%H %gs", "refs/stash", "--") if "refs/stash" in refs else []
    return GitState(
        git.head(),
        git("branch", "--show-current"),
        refs,
        staged,
        tuple(map(os.fsencode, conflicts)),
        tuple(map(os.fsencode, reversed(stashes))),
        dict(_operation_files(git.folder / ".git")),
    )


def _operation_files(folder: Path) -> Iterator[tuple[str, bytes]]:
    """A command may have put a link among them, so none is followed."""
    if not (marks := [name for name in _OPERATIONS if os.path.lexists(folder / name)]):
        return
    room = _OPERATION_BYTES
    for path in sorted([*folder.iterdir(), *(path for name in marks for path in (folder / name).glob("*"))]):
        if _OPERATION_FILE.fullmatch(name := str(path.relative_to(folder))) and stat.S_ISREG(path.lstat().st_mode):
            with (
                open_folder(path.parent) as parent,
                open(os.open(path.name, os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent), "rb") as file,
            ):
                data = file.read(room + 1)
            if (room := room - len(data)) < 0:
                raise OSError(f"its unfinished {_OPERATIONS[marks[0]]} takes over {_OPERATION_BYTES >> 20} MB")
            yield name, data


def commits(git: Git, state: GitState) -> list[str]:
    """All that it needs. An unfinished operation may name one that is on no branch."""
    named = {word.decode() for data in state.operation.values() for word in re.findall(rb"\b[0-9a-f]{7,64}\b", data)}
    feed = "".join(f"{word}^{{commit}}\n" for word in named)
    found = git("cat-file", "--batch-check=%(objectname)", feed=feed).splitlines() if named else []
    stashed = (commit for commit, _ in stashes(state))
    return [state.head, *state.refs.values(), *stashed, *(line for line in found if " " not in line)]


def conflicting_blobs(state: GitState) -> list[str]:
    return [row.split()[1].decode() for row in state.conflicts if not row.startswith(b"160000")]  # not a submodule's


def stashes(state: GitState) -> list[tuple[str, str]]:
    """Each one's commit and message, oldest first."""
    return [os.fsdecode(row).partition(" ")[::2] for row in state.stashes]


def unfinished_operation(state: GitState) -> str:
    marks = {name.partition("/")[0] for name in state.operation}
    return next((word for name, word in _OPERATIONS.items() if name in marks), "merge" if state.conflicts else "")


def restore(git: Git, state: GitState) -> None:
    check_objects(state.head, state.staged, *state.refs.values(), *(commit for commit, _ in stashes(state)))
    if not all(name.startswith("refs/") and "\0" not in name for name in state.refs):
        raise UsageError("The workspace names a branch that cannot exist. Send it again.")
    if not all(map(_OPERATION_FILE.fullmatch, state.operation)):
        raise UsageError("The workspace names a file in .git that cannot travel. Send it again.")
    gone = set(git("for-each-ref", "--format=%(refname)").split()) - state.refs.keys()
    git("update-ref", "-z", "--stdin", feed="".join(f"delete {name}\0\0" for name in gone))
    for commit, message in stashes(state):  # a stash is only found through its log
        git("update-ref", "--create-reflog", "-m", message.replace("\0", "") or "stash", "refs/stash", commit)
    updates = "".join(f"update {name}\0{target}\0\0" for name, target in state.refs.items())
    git("update-ref", "--create-reflog", "-z", "--stdin", feed=updates)
    if state.branch:
        git("symbolic-ref", "HEAD", f"refs/heads/{state.branch}")
    else:
        git("update-ref", "--no-deref", "HEAD", state.head)
    (git.folder / ".git" / UNPACKED_HEAD).write_text(state.head)
    git("read-tree", "--reset", state.staged or state.head or "--empty")
    if state.conflicts:
        git("update-index", "-z", "--index-info", feed="".join(f"{os.fsdecode(row)}\0" for row in state.conflicts))
    for name, data in state.operation.items():
        write_atomically(git.folder / ".git" / name, data)
    if state.operation:  # or `--abort` would take the files for changed
        git("update-index", "-q", "--unmerged", "--refresh", reads_files=True)
