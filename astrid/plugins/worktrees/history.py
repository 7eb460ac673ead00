"""Keeps the user's unfinished work out of the history that an agent makes in a worktree. All of it blocks.

A worktree starts on a commit of that work, on no branch, so that git shows and undoes only the agent's changes.
Before a command can build on that commit, the worktree moves to the user's own last commit.
"""

import re

from astrid.guard import shell
from astrid.guard.commands import base_name, split_git
from astrid.guard.shell import SimpleCommand
from astrid.guard.shell_syntax import ShellWord
from astrid.plugins.checkpoints.batch import NotWrittenError, TreeChange, write_changes
from astrid.plugins.worktrees.merge import NAMES_SHOWN, MergeConflictError, merge_changes
from astrid.plugins.worktrees.store import (
    UNCOMMITTED_SUBJECT,
    Worktree,
    call_git,
    changes_between,
    diff_tree,
    update_index,
)
from astrid.protocol.effects import Run
from astrid.protocol.errors import ToolError
from astrid.protocol.text import first_few

_MAKE_HISTORY = (
    "am branch checkout cherry-pick commit commit-tree merge pull push rebase revert switch tag update-ref worktree"
)
_FROM_HEAD = re.compile(r"(HEAD|@)[~^]|--amend")


def leave_out_unfinished(tree: Worktree, run: Run) -> str:
    """A note for the model, if anything happened. Raises `ToolError` if the command must not run."""
    if not _may_make_history(run):
        return ""
    with tree.lock_record():
        return _leave_out(tree, run.command)


def _leave_out(tree: Worktree, command: str) -> str:
    record = tree.record
    base, last = record.base, _last_user_commit(tree, record.base)
    if base == last:
        return ""
    if call_git(tree.top, "rev-parse", "HEAD") != base:
        # A command that astrid did not recognize has moved HEAD, and may have committed on top of the user's work.
        if call_git(tree.top, "rev-list", "-1", base, "--not", "HEAD"):
            return ""
        return f"The history here holds the commit {base[:12]} of the user's uncommitted work. Tell them before a push."
    unfinished = changes_between(tree.top, base, last)
    removal = _removal(tree, unfinished)
    # Save the record first. With the old record and the new files, applying would delete the user's work.
    record.base, record.left = last, base
    tree.save()
    try:
        write_changes(removal, tree.top)
    except NotWrittenError as error:
        record.base, record.left = base, ""
        tree.save()
        raise ToolError(f"Nothing ran, as the user's uncommitted work could not be taken out: {error}") from error
    _move_head(tree, base, last)
    names = first_few([change.path for change in unfinished], NAMES_SHOWN)
    note = (
        "This worktree held a copy of the user's uncommitted work, which must stay out of commits. That was taken out "
        f"first ({names}), and your own changes stayed. HEAD moved to the user's last commit, {last[:12]}."
    )
    if _FROM_HEAD.search(command) or base[:7] in command:
        raise ToolError(f"{note} Your command refers to the history as it was, so it did not run. Check it and retry.")
    return note


def _may_make_history(run: Run) -> bool:
    try:
        commands = shell.analyse(run.command, run.cwd).commands
    except shell.TooComplex:
        commands = []
    gits = [command for command in commands if base_name(command.words[0].text) == "git"]
    return any(map(_makes_history, gits)) if gits else run.access == "git"


def _makes_history(command: SimpleCommand) -> bool:
    if command.read_only or (command.discard and command.discard.plain):
        return False
    name, *arguments = split_git(command.words[1:])[1] or [ShellWord.of("")]
    if name.text == "reset":  # without a commit, it only unstages
        return any(word.text in ("--soft", "--hard") or _FROM_HEAD.match(word.text) for word in arguments)
    return not name.known or name.text in _MAKE_HISTORY.split()


def _last_user_commit(tree: Worktree, commit: str) -> str:
    """A worktree of a worktree has one commit of unfinished work on top of another."""
    while True:
        author, subject, parent = call_git(tree.top, "log", "-1", "--format=%an%x00%s%x00%P", commit).split("\0")
        if (author, subject) != ("astrid", UNCOMMITTED_SUBJECT):
            return commit
        commit = parent


def _removal(tree: Worktree, unfinished: list[TreeChange]) -> list[TreeChange]:
    """The changes that take the user's uncommitted work out of the worktree, except where the agent has undone it."""
    removal, mixed = [], []
    leaving = [change for change in unfinished if not change.after]
    for change in unfinished:
        try:  # where a file replaces a folder or the reverse, the merge must know what makes room
            room = [it for it in leaving if change.after and _overlap(it.path, change.path)]
            merged = [it for it in merge_changes([*room, change], tree.top) if it.path == change.path]
        except MergeConflictError:
            merged = []
        removal += merged
        mixed += [] if merged else [change.path]
    if mixed:
        raise ToolError(
            f"Nothing ran. Your changes to {first_few(mixed, NAMES_SHOWN)} build on the user's uncommitted work, "
            "which must stay out of commits and branches. Leave your work uncommitted, as it reaches the user when "
            "the worktree is applied. Or undo your changes to those files with `git restore`, and run this again."
        )
    return removal


def _overlap(one: str, other: str) -> bool:
    return one.startswith(f"{other}/") or other.startswith(f"{one}/")


def _move_head(tree: Worktree, base: str, last: str) -> None:
    """What the agent has staged stays staged."""
    staged = call_git(tree.top, "diff-index", "--cached", "--name-only", "-z", base).split("\0")
    rows = diff_tree(tree.top, base, last)
    update_index(tree.top, "--index-info", lines=(f"{row[1]} {row[3]}\t{path}" for path, row in rows.items()))
    update_index(tree.top, "--add", "--remove", "--stdin", lines=rows.keys() & staged)
    call_git(tree.top, "update-ref", "--no-deref", "HEAD", last)
    call_git(tree.top, "update-index", "-q", "--ignore-submodules", "--refresh", reads_files=True)
