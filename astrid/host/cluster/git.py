"""What sending, unpacking and tracking a workspace share: git calls, packs and limits."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from astrid.guard.repository import add_settings, run_git
from astrid.protocol.errors import UsageError

MOST_FILES = 500_000
MOST_FILE_BYTES = 100 * 1024**2
MOST_BYTES = 2 * 1024**3
_SECONDS = 600
_SETTINGS = {
    "core.protectHFS": "true",  # these two refuse every spelling of `.git`
    "core.protectNTFS": "true",
    "core.splitIndex": "false",  # or else a copy of the index would write a file into the repository
    "core.safecrlf": "false",
}
# For repositories that astrid makes. With no configuration, a `.gitattributes` file can name no filter.
UNCONFIGURED = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


class Git:
    """Runs git in one folder. Everything here blocks."""

    def __init__(self, folder: Path, variables: Mapping[str, str] = {}) -> None:
        self.folder, self._variables = folder, variables

    def using(self, **variables: str) -> "Git":
        return Git(self.folder, {**self._variables, **variables})

    def borrowing(self, objects: Path) -> "Git":
        """It can read this folder of objects too."""
        quoted = str(objects).replace("\\", "\\\\").replace('"', '\\"')  # as a colon would end its name
        return self.using(GIT_ALTERNATE_OBJECT_DIRECTORIES=f'"{quoted}"')

    def __call__(self, *arguments: str, feed: str = "", reads_files: bool = False) -> str:
        return os.fsdecode(self._run(*arguments, feed=feed, reads_files=reads_files)).removesuffix("\n")

    def _run(self, *arguments: str, feed: str | bytes, reads_files: bool = False) -> bytes:
        # Where a git hook starts astrid, the inherited variables would point every call at the user's checkout.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("GIT_") or k.startswith("GIT_CONFIG")}
        variables = {**inherited, "GIT_NO_REPLACE_OBJECTS": "1", **self._variables}
        add_settings(variables, _SETTINGS.items())
        return run_git(
            self.folder,
            *arguments,
            reads_files=reads_files,
            seconds=_SECONDS,
            feed=os.fsencode(feed),
            environment=variables,
        )

    def names(self, command: str, *arguments: str, reads_files: bool = False) -> list[str]:
        return [name for name in self(command, "-z", *arguments, reads_files=reads_files).split("\0") if name]

    def head(self) -> str:
        """Empty before the first commit."""
        return self("rev-list", "-1", "--ignore-missing", "HEAD", "--")

    def pack(self, revisions: str) -> bytes:
        """Empty if there is nothing to pack."""
        return self._run("pack-objects", "--revs", "--non-empty", "--stdout", "-q", feed=revisions)

    def receive(self, pack: bytes) -> None:
        if pack:
            self._run("index-pack", "--stdin", feed=pack)

    def commit(self, tree: str, message: str, *parents: str) -> str:
        """The same on every machine, as its author and time are fixed."""
        facts = {"NAME": "astrid", "EMAIL": "astrid", "DATE": "2000-01-01T00:00:00Z"}
        fixed = {f"GIT_{who}_{what}": value for who in ("AUTHOR", "COMMITTER") for what, value in facts.items()}
        options = (word for parent in parents for word in ("-p", parent))
        return self.using(**fixed)("commit-tree", "--no-gpg-sign", *options, "-m", message, tree)


def revisions(wanted: Iterable[str], known: Iterable[str]) -> str:
    """Input for `pack-objects` and `rev-list`. Git leaves out a known commit's files only if its tree is named too."""
    lines = [*filter(None, wanted), *(f"^{name}{peel}" for name in known if name for peel in ("", "^{tree}"))]
    return "".join(f"{line}\n" for line in lines)


def check_objects(*names: str) -> None:
    if not all(re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", name) for name in names if name):
        raise UsageError("The workspace names a git object that cannot exist. Send it again.")


def check_sizes(sizes: Mapping[str, int]) -> None:
    """Raises `UsageError` if these files are more than a cluster carries."""
    way_out = "Remove what the task does not need, or add it to .gitignore."
    if len(sizes) > MOST_FILES:
        raise UsageError(f"The workspace has {len(sizes):,} files, and the limit is {MOST_FILES:,}. {way_out}")
    if large := next((name for name, size in sizes.items() if size > MOST_FILE_BYTES), None):
        raise UsageError(f"{large} is over {MOST_FILE_BYTES >> 20} MB, the limit for one file. {way_out}")
    if sum(sizes.values()) > MOST_BYTES:
        raise UsageError(f"The workspace's files are over the limit of {MOST_BYTES >> 30} GB. {way_out}")


def tree_sizes(git: Git, tree: str) -> dict[str, int]:
    rows = (row.split("\t", 1) for row in git.names("ls-tree", "-r", "--full-tree", "--long", tree))
    return {name: int(size) if (size := facts.split()[3]).isdecimal() else 0 for facts, name in rows}
