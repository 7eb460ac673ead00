"""Which git commands only read, and which destroy git's own data."""

from collections.abc import Sequence

from astrid.guard.words import Word, has_flag, operands

_VALUED = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env", "--attr-source")
_READING = (
    "status diff log show blame shortlog describe rev-parse rev-list ls-files ls-tree merge-base show-ref grep "
    "check-ignore"
)
_ACTING = "--output --ext-diff --textconv --open-files-in-pager -O --show-signature --help --no-index --untracked"
_LISTING = {  # these only read while they have no other arguments
    "branch": "-a -r -v -vv -l --all --remotes --list --show-current --merged --no-merged",
    "tag": "-l -n --list",
    "remote": "-v",
    "reflog": "show",
}
_EVERYDAY = "add branch checkout cherry-pick commit merge mv rebase reset restore revert rm stash switch tag"
_DESTROYING = {
    "branch": "-D -M -C -f --force",
    "checkout": "-B",
    "gc": "--prune",
    "push": "-f -d --force-with-lease --delete --mirror --prune",
    "switch": "-C",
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


def git_destroys(arguments: Sequence[Word]) -> bool:
    """Whether it can lose commits, stashes or a repository. No checkpoint holds those."""
    _, rest = split_git(arguments)
    if not rest:
        return False
    name, given = rest[0].text, rest[1:]
    named = [word.text for word in operands(given)]
    if has_flag(given, _DESTROYING.get(name, "")):
        return True
    match name:
        case "clean":  # forced twice, it deletes nested repositories
            return sum(word.text.count("f") for word in given if word.text.startswith("-")) > 1
        case "filter-branch" | "filter-repo" | "prune":
            return True
        case "stash" | "reflog":
            return bool({"drop", "clear", "expire", "delete"}.intersection(named[:1]))
        case "push":
            return any(text.startswith(("+", ":")) for text in named)
        case "reset":
            return has_flag(given, "--hard --merge") and bool(set(named) - {"HEAD"})
        case "switch":
            return any(word.text.startswith("--force-") for word in given)
    return False
