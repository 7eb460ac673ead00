"""Which git commands only read, and which throw work away."""

import os
from collections.abc import Sequence

from astrid.guard.patterns import UNKNOWN
from astrid.guard.words import Folders, Word, has_flag, operands

_VALUED = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env", "--attr-source")
_READING = "status diff log show blame shortlog describe rev-parse rev-list ls-files ls-tree merge-base show-ref grep"
_ACTING = "--output --ext-diff --textconv --open-files-in-pager -O --show-signature --help --no-index --untracked"
_LISTING = {  # these only read while they have no other arguments
    "branch": "-a -r -v -vv -l --all --remotes --list --show-current --merged --no-merged",
    "tag": "-l -n --list",
    "remote": "-v",
    "reflog": "show",
}
_EVERYDAY = "add branch checkout cherry-pick commit merge mv rebase reset restore revert rm stash switch tag"
_DISCARDING = {
    "branch": "-D -M -C -f --force",
    "checkout": "-f -B -p --force --patch --ours --theirs --pathspec-from-file",
    "gc": "--prune",
    "push": "-f -d --force-with-lease --delete --mirror --prune",
    "reset": "--hard --merge",
    "rm": "-f --force",
    "switch": "-f -C --force --discard-changes",
    "update-ref": "-d --stdin",
    "worktree": "-f --force",
}


def split_git(arguments: Sequence[Word]) -> tuple[Sequence[Word], Sequence[Word]]:
    """git's own options, and the rest from the subcommand on."""
    index = 0
    while index < len(arguments) and arguments[index].text.startswith("-"):
        index += 2 if arguments[index].text in _VALUED else 1
    return arguments[:index], arguments[index:]


def git_only_reads(arguments: Sequence[Word]) -> bool:
    options, rest = split_git(arguments)
    if any(word.text.startswith("-") and word.text not in ("-C", "--no-pager", "--version") for word in options):
        return False
    name, *texts = [word.text for word in rest] or ["status"]
    if name in _LISTING:
        return set(texts) <= set(_LISTING[name].split())
    listing = (name, *texts[:1]) in (("stash", "list"), ("stash", "show"), ("worktree", "list"))
    return (listing or name in _READING.split()) and not has_flag(rest, _ACTING)


def git_is_everyday(arguments: Sequence[Word]) -> bool:
    """Whether it is one of the subcommands that share a grant for `git` access."""
    _, rest = split_git(arguments)
    return bool(rest) and rest[0].text in _EVERYDAY.split()


def git_sets_config(arguments: Sequence[Word]) -> bool:
    rest = split_git(arguments)[1]
    named = [word.text for word in operands(rest)]
    return len(named) > 2 and named[0] == "config" and named[1] != "get"


def git_discards(arguments: Sequence[Word], folders: Folders) -> bool:
    _, rest = split_git(arguments)
    if not rest:
        return False
    name, given = rest[0].text, rest[1:]
    named = [word.text for word in operands(given)]
    if has_flag(given, _DISCARDING.get(name, "")):
        return True
    match name:
        case "clean":
            return not any(word.text == "--dry-run" or word.text.rstrip("dxX") in ("-n", "-dn") for word in given[:1])
        case "filter-branch" | "filter-repo" | "prune":
            return True
        case "restore":
            return has_flag(given, "-W --worktree") or not has_flag(given, "-S --staged")
        case "stash" | "reflog":
            return bool({"drop", "clear", "expire", "delete"}.intersection(named[:1]))
        case "push":
            return any(text.startswith(("+", ":")) for text in named)
        case "reset":
            return any(word.shape.startswith((UNKNOWN, "-")) and not word.known for word in given)
        case "checkout":
            return not has_flag(given, "-b --orphan") and _names_paths(given, folders)
    return False


def _names_paths(given: Sequence[Word], folders: Folders) -> bool:
    """One name that is not a file is a branch."""
    named = operands(given)
    if len(named) > 1 or any(word.text == "--" or not word.known or set(word.text) & set("*?[:") for word in given):
        return True
    return any(os.path.lexists(os.path.join(folder, word.text)) for word in named for folder in folders)
