"""The worktree of a session that was pulled from another machine. Everything here blocks."""

import itertools
from functools import partial
from pathlib import Path

from astrid.plugins.checkpoints.batch import NotWrittenError
from astrid.plugins.worktrees.merge import MergeConflictError, WorktreeMerge, merge_changes
from astrid.plugins.worktrees.own_session import write_in_own_session
from astrid.plugins.worktrees.store import Worktree, WorktreeStore, changes_between, commit_files, top_of
from astrid.protocol.errors import AstridError
from astrid.protocol.wording import counted
from astrid.util.files import write_atomically

_COMMAND = "astrid sessions pull --apply"


def find(home: Path, workspace: Path, mark: Path) -> Worktree | None:
    """`mark` is the file that names a session's worktree."""
    return WorktreeStore(home, workspace).get(mark.read_text()) if mark.exists() else None


def add(home: Path, workspace: Path, mark: Path, files: str, parent: str) -> Worktree:
    store, session = WorktreeStore(home, workspace), mark.parent.name
    names = itertools.chain([session], (f"{session}-{number}" for number in itertools.count(2)))
    name = next(name for name in names if not store.get(name))
    tree = store.add(name, workspace, lambda _: True, base=commit_files(top_of(workspace), files, parent))
    tree.note_session(session)
    write_atomically(mark, name.encode())
    return tree


def apply(home: Path, workspace: Path, mark: Path) -> str:
    if not (tree := find(home, workspace, mark)):
        raise AstridError("The session's worktree is gone. Pull it again.")
    merge = WorktreeMerge(tree, workspace)
    done = merge.apply(partial(write_in_own_session, workspace, _COMMAND), was_shown=False)
    mark.unlink()
    return "\n".join([done, *(f"  {change.path}" for change in merge.changes)])


def merge_trees(repository: Path, base: str, files: str, top: Path) -> str:
    try:
        if changes := merge_changes(changes_between(repository, base, files), top):
            write_in_own_session(top, _COMMAND, changes, top)
    except (MergeConflictError, NotWrittenError, OSError) as error:
        raise AstridError(f"{str(error).rstrip('.')}. Nothing was applied.") from error
    return "\n".join([f"Applied {counted(len(changes), 'file')}.", *(f"  {change.path}" for change in changes)])
