"""astrid's own git calls, which run nothing that a repository names: no hook, filter or monitor."""

import contextlib
import os
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from astrid.protocol.errors import AstridError
from astrid.protocol.text import readable, valid
from astrid.util.files import find_program

SAFE_SETTINGS = {
    "core.hooksPath": os.devnull,
    "core.fsmonitor": "false",
    "core.quotePath": "false",
    "log.showSignature": "false",
    "protocol.allow": "never",
    "checkout.workers": "0",  # not for safety: a large checkout then uses every core
}
GIT_TIMEOUT_SECONDS = 2
CONFIG_FORMAT = ("--null", "--show-scope", "--show-origin")  # what `config_entries` reads


class GitError(AstridError):
    """git failed, was slow or is missing."""


class GitConfigEntry(NamedTuple):
    scope: str  # "system", "global", "local", "worktree" or "command"
    file: str  # empty if it does not come from a file
    key: str
    value: str | None  # None for a bare key, which means true


def git(folder: Path, *arguments: str, reads_files: bool = False) -> str | None:
    """What git prints, or None if it fails, is slow or is missing. Set `reads_files` if it looks at the work tree."""
    try:
        return os.fsdecode(run_git(folder, *arguments, reads_files=reads_files, seconds=GIT_TIMEOUT_SECONDS)).rstrip(
            "\n"
        )
    except GitError:
        return None


def run_git(
    folder: Path,
    *arguments: str,
    reads_files: bool = False,
    seconds: float | None = None,
    feed: bytes = b"",
    environment: Mapping[str, str] = os.environ,
) -> bytes:
    prefix, variables = hardened_git(folder, reads_files=reads_files, seconds=seconds, environment=environment)
    command = [*prefix, *arguments]
    try:
        done = subprocess.run(command, cwd=folder, env=variables, input=feed, capture_output=True, timeout=seconds)
    except (OSError, subprocess.SubprocessError) as error:
        raise GitError(f"git {arguments[0]} failed: {error}") from error
    if done.returncode:
        raise GitError(f"git {arguments[0]} failed: {' '.join(readable(done.stderr).split())}")
    return done.stdout


def hardened_git(
    folder: Path, *, reads_files: bool, seconds: float | None, environment: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """The start of a git command line, and its environment, with which git runs nothing that a repository names."""
    if not (program := find_program("git", repository_root(folder) or folder)):
        raise GitError("git is not installed.")
    variables = {**environment, "GIT_OPTIONAL_LOCKS": "0"}
    if reads_files:
        listed = run_git(folder, "config", "--null", "--name-only", "--list", seconds=seconds, environment=environment)
        filters = (key for key in os.fsdecode(listed).split("\0") if key.startswith("filter."))
        add_settings(variables, [(key, "false" if key.endswith(".required") else "") for key in filters])
    # Git reads these last, so they win over the settings in the user's environment.
    return [program, *(word for key, value in SAFE_SETTINGS.items() for word in ("-c", f"{key}={value}"))], variables


def add_settings(variables: dict[str, str], settings: Iterable[tuple[str, str]]) -> None:
    """Append git settings to an environment, after any that it already has."""
    given = variables.get("GIT_CONFIG_COUNT", "")
    for number, (key, value) in enumerate(settings, int(given) if given.isdecimal() else 0):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        variables["GIT_CONFIG_COUNT"] = str(number + 1)


def config_entries(listing: str) -> list[GitConfigEntry]:
    """Parse what `git config` prints with the options `CONFIG_FORMAT`."""
    fields, entries = listing.split("\0"), []
    for scope, origin, text in zip(fields[::3], fields[1::3], fields[2::3], strict=False):
        (kind, _, file), (key, has_value, value) = origin.partition(":"), text.partition("\n")
        entries.append(GitConfigEntry(scope, file if kind == "file" else "", key, value if has_value else None))
    return entries


def git_folder(root: str) -> str:
    """A checkout's `.git` folder, or the folder that its `.git` file points to. It may not exist."""
    return os.path.join(root, first_line(os.path.join(root, ".git")).removeprefix("gitdir: ") or ".git")


def first_line(path: str) -> str:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return os.fsdecode(file.readline(4096)).rstrip("\r\n").replace("\0", "")
    return ""


def repository_root(folder: Path) -> Path | None:
    return next((place for place in (folder, *folder.parents) if (place / ".git").exists()), None)


def current_branch(folder: Path) -> str:
    """Empty outside a repository and on a detached head."""
    root = repository_root(folder)
    head = first_line(os.path.join(git_folder(str(root)), "HEAD")) if root else ""  # read here, to keep launch quick
    if head == "ref: refs/heads/.invalid":  # the reftable format keeps the real one elsewhere
        return valid(git(folder, "branch", "--show-current") or "")
    return valid(head.removeprefix("ref: refs/heads/")) if head.startswith("ref: refs/heads/") else ""
