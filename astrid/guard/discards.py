"""Git commands that throw away changes in the work tree, and the files that they would hit."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from astrid.guard.git_commands import split_git
from astrid.guard.patterns import UNKNOWN
from astrid.guard.repository import git
from astrid.guard.words import Folders, Word, has_flag, operands

_FORCED = {
    "checkout": "-f --force",
    "reset": "--hard --merge",
    "rm": "-f --force",
    "switch": "-f --force --discard-changes",
}
_HOOKS = ("post-checkout", "post-index-change", "reference-transaction")
_WHOLE = (":/",)


class Discard(Struct, frozen=True):
    folders: Folders
    listing: tuple[str, ...]  # the options with which `git ls-files` names the files at stake
    pathspecs: tuple[str, ...]
    plain: bool  # it moves no branch, and the command line changes no setting of git's

    def files(self) -> list[str]:
        """None where git cannot tell in time. Blocks."""
        return [
            os.path.normpath(os.path.join(folder, name))
            for folder in self.folders - {UNKNOWN}
            for name in (self._list(Path(folder)) or "").split("\0")[:-1]
        ]

    def only_restores(self) -> bool:
        """Whether nothing but git's own restoring would run. A hook can run code that the model wrote. Blocks."""
        return self.plain and UNKNOWN not in self.folders and not any(map(_has_hooks, map(Path, self.folders)))

    def _list(self, folder: Path) -> str | None:
        return git(folder, "ls-files", "-z", *self.listing, "--", *self.pathspecs, reads_files=True)


def discard_of(arguments: Sequence[Word], folders: Folders) -> Discard | None:
    options, rest = split_git(arguments)
    name, given = (rest[0].text, rest[1:]) if rest else ("", ())
    named = operands(given)
    paths = tuple(word.text for word in named) if all(word.known for word in named) else ()
    plain = all(word.text in ("-C", "--no-pager") for word in options if word.text.startswith("-"))
    if name == "clean" and not _is_dry_run(given):
        listing = ("--others", "--directory", *(() if has_flag(given, "-x -X") else ("--exclude-standard",)))
        return Discard(folders, listing, () if has_flag(given, "-e --exclude") else paths, plain)
    if name == "restore" and (has_flag(given, "-W --worktree") or not has_flag(given, "-S --staged")):
        return Discard(folders, ("--modified",), paths or _WHOLE, plain)
    if name == "checkout" and not has_flag(given, "-b -B --orphan") and _names_paths(given, folders):
        return Discard(folders, ("--modified",), paths or _WHOLE, plain and _is_surely_paths(given, folders))
    if has_flag(given, _FORCED.get(name, "")) or (name == "reset" and any(map(_may_be_option, given))):
        in_place = name == "reset" and all(word.text == "HEAD" for word in named)
        return Discard(folders, ("--modified",), (paths if name == "rm" else ()) or _WHOLE, plain and in_place)
    return None


def _is_dry_run(given: Sequence[Word]) -> bool:
    return any(word.text == "--dry-run" or word.text.rstrip("dxX") in ("-n", "-dn") for word in given[:1])


def _may_be_option(word: Word) -> bool:
    return not word.known and word.shape.startswith((UNKNOWN, "-"))


def _names_paths(given: Sequence[Word], folders: Folders) -> bool:
    """One name that is not a file is a branch."""
    if any(word.text == "--" or not word.known or set(word.text) & set("*?[:") for word in given):
        return True
    return has_flag(given, "-p --patch --ours --theirs --pathspec-from-file") or _is_surely_paths(given, folders)


def _is_surely_paths(given: Sequence[Word], folders: Folders) -> bool:
    named = operands(given)
    if len(named) > 1 or any(word.text == "--" for word in given[:-1]):
        return True
    return any(os.path.lexists(os.path.join(folder, word.text)) for word in named for folder in folders)


def _has_hooks(folder: Path) -> bool:
    # astrid's own calls set core.hooksPath too, which makes the first of these lines.
    settings = git(folder, "config", "--get-all", "core.hooksPath")
    common = git(folder, "rev-parse", "--git-common-dir")
    if settings is None or common is None or "\n" in settings:
        return True
    return any((folder / common / "hooks" / name).exists() for name in _HOOKS)
