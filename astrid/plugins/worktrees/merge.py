"""Shows a worktree's changes, and merges them into a checkout, all or nothing. Everything here blocks."""

import os
import stat
from collections.abc import Callable
from pathlib import Path

from astrid.plugins.checkpoints.batch import FileContent, NotWrittenError, TreeChange, read_content
from astrid.plugins.checkpoints.session import Redact, view_change
from astrid.plugins.checkpoints.types import FileChange
from astrid.plugins.checkpoints.undo import merge_contents
from astrid.plugins.worktrees.store import Worktree, top_of
from astrid.protocol.dialogs import FileView
from astrid.protocol.errors import AstridError
from astrid.protocol.text import first_few, readable
from astrid.protocol.wording import age, counted
from astrid.runtime.workspace import Workspace
from astrid.storage.schema import SessionInfo
from astrid.util.files import files_below

SHOWN_BYTES = 1_000_000
NAMES_SHOWN = 10
EXECUTE = 0o111
Writer = Callable[[list[TreeChange], Path], None]  # `write_changes`, as a checkpoint's recorder does it


class WorktreeMerge:
    """What applying a worktree to a workspace would do."""

    def __init__(self, tree: Worktree, workspace: Path) -> None:
        self.tree, self.top = tree, top_of(workspace)
        with tree.lock():
            self._previewed = tree.changes()
        try:
            self.changes = merge_changes(self._previewed, self.top)
        except MergeConflictError as conflict:
            raise self._refusal(str(conflict)) from None

    def apply(self, write: Writer, *, was_shown: bool) -> str:
        """If it `was_shown`, time has passed, so the worktree is compared again."""
        tree = self.tree
        with tree.lock():
            if was_shown and tree.changes() != self._previewed:
                raise self._refusal("The worktree changed after the preview.")
            other_work = tree.work_outside_diff()
            try:
                if self.changes:
                    write(self.changes, self.top)
            except NotWrittenError as error:
                raise self._refusal(str(error)) from error
            done = f"Applied {counted(len(self.changes), 'file')} from the worktree {tree.name}"
            if other_work:
                return f"{done}. {why_kept(tree, other_work)}"
            tree.remove()
            return f"{done}, and removed it."

    def _refusal(self, cause: str) -> AstridError:
        return AstridError(f"{cause} Nothing was applied, and the work is kept in {self.tree.top}.")


def why_kept(tree: Worktree, other_work: list[str]) -> str:
    return f"{tree.top} is kept for what no diff carries: {first_few(other_work, NAMES_SHOWN)}."


def discard(tree: Worktree) -> str:
    with tree.lock():
        tree.remove()
    return f"Discarded the worktree {tree.name}."


def discard_warning(tree: Worktree) -> str:
    kept = f" What was committed stays on the branch {tree.record.branch}." if tree.record.branch else ""
    return f"This deletes {tree.top} for good ({summary(tree)}).{kept}"


def described(trees: list[Worktree], sessions: list[SessionInfo]) -> dict[str, str]:
    """By name, each one's state, its branch, and the session that worked in it with that one's task."""
    tasks = {info.id: f"session {info.id}: {info.title}" for info in sessions}

    def line(tree: Worktree) -> str:
        branch = tree.record.branch and f"branch {tree.record.branch}"
        return " · ".join(filter(None, [summary(tree), branch, tasks.get(tree.record.session)]))

    return {tree.name: line(tree) for tree in trees}


def summary(tree: Worktree) -> str:
    try:
        state = f"{counted(len(tree.changes()), 'file')} changed"
    except AstridError as error:
        state = str(error)
    return f"{state} · {age(tree.record.created)}"


def workspace_views(workspace: Workspace, changes: list[TreeChange]) -> tuple[FileView, ...]:
    return views(changes, top_of(workspace.root), workspace.policy.may_read, workspace.redactor.redact)


def views(
    changes: list[TreeChange], top: Path, may_read: Callable[[Path], bool], redact: Redact
) -> tuple[FileView, ...]:
    def view(path: str, before: FileContent | None, after: FileContent | None) -> FileChange:
        texts, notes = [_text(before), _text(after)], []
        if not may_read(top / path):
            texts, notes = [None, None], ["its contents are not shown"]
        elif None in texts:
            notes.append("binary or large")
        if after and _kind(after) != (_kind(before) if before else "plain file"):
            notes.append(f"now a {_kind(after)}" if before else _kind(after))
        (old, new), note = texts, "; ".join(notes)
        return FileChange(path, "deleted" if not after else "modified" if before else "created", old, new, note)

    return tuple(view_change(view(*change), redact) for change in changes)


def _text(file: FileContent | None) -> str | None:
    data = file.data if file else b""
    return None if len(data) > SHOWN_BYTES or "\0" in (text := readable(data)) else text


def _kind(file: FileContent) -> str:
    return "link" if stat.S_ISLNK(file.mode) else "program" if file.mode & stat.S_IXUSR else "plain file"


class MergeConflictError(AstridError):
    """Both sides changed the same thing."""


def merge_changes(changes: list[TreeChange], top: Path) -> list[TreeChange]:
    """Merge the changes with the current files in `top`, and return what must be written there."""
    leaving = {top / change.path for change in changes if not change.after}
    merged, conflicts = [], []
    for path, base, theirs in changes:
        ours = read_content(top / path)
        try:
            if theirs and _is_blocked(top / path, leaving):
                raise MergeConflictError("a folder, file or link is in the way")
            if (result := _merge_file(base, ours, theirs, top)) != ours:
                merged.append(TreeChange(path, ours, result))
        except MergeConflictError as conflict:
            conflicts.append(f"{path} ({conflict})")
    if conflicts:
        raise MergeConflictError(f"Conflict in {', '.join(conflicts)}.")
    return merged


def _is_blocked(place: Path, leaving: set[Path]) -> bool:
    if not leaving.isdisjoint(place.parents):
        return False
    if any(os.path.islink(parent) or os.path.isfile(parent) for parent in place.parents):
        return True
    if os.path.islink(place) or os.path.isfile(place) or not os.path.exists(place):
        return False
    return not place.is_dir() or not leaving.issuperset(files_below(place))


def _merge_file(
    base: FileContent | None, ours: FileContent | None, theirs: FileContent | None, top: Path
) -> FileContent | None:
    if base and ours and b"\r\n" in ours.data and b"\r" not in base.data and b"\0" not in base.data:
        base, theirs = _with_crlf(base), theirs and _with_crlf(theirs)  # git stores such a file with LF
    if _as_git_stores(ours) == _as_git_stores(theirs):
        return ours
    if base and ours and theirs and all(stat.S_ISREG(file.mode) for file in (base, ours, theirs)):
        mode = ours.mode
        if (base.mode ^ theirs.mode) & stat.S_IXUSR:
            mode = mode | (mode >> 2) & EXECUTE if theirs.mode & stat.S_IXUSR else mode & ~EXECUTE
        if (data := merge_contents(base.data, ours.data, theirs.data, top)) is None:
            raise MergeConflictError("changed on both sides")
        return FileContent(mode, data)
    if _as_git_stores(ours) == _as_git_stores(base):
        return theirs
    if not (ours and theirs):
        raise MergeConflictError("deleted on one side and changed on the other")
    raise MergeConflictError("changed on both sides" if base else "created on both sides")


def _as_git_stores(file: FileContent | None) -> tuple[int, bytes] | None:
    return file and (stat.S_IFMT(file.mode) | file.mode & stat.S_IXUSR, file.data)


def _with_crlf(file: FileContent) -> FileContent:
    return file._replace(data=file.data.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
