"""astrid's own git calls, which run nothing that a repository names: no hook, filter or monitor."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from astrid.core.errors import AstridError
from astrid.core.programs import find_program
from astrid.core.text import readable, valid

INERT = {
    "core.hooksPath": os.devnull,
    "core.fsmonitor": "false",
    "log.showSignature": "false",
    "protocol.allow": "never",
}
SECONDS = 2


class GitError(AstridError):
    """git failed, was slow or is missing."""


def git(folder: Path, *arguments: str, reads_files: bool = False) -> str | None:
    """What git prints, or None if it fails, is slow or is missing. Set `reads_files` if it looks at the work tree."""
    try:
        return os.fsdecode(run_git(folder, *arguments, reads_files=reads_files, seconds=SECONDS)).rstrip("\n")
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
    if not (program := find_program("git", repository_root(folder) or folder)):
        raise GitError("git is not installed.")
    overrides = dict(INERT)
    if reads_files:
        listed = run_git(folder, "config", "--null", "--name-only", "--list", seconds=seconds, environment=environment)
        filters = (key for key in os.fsdecode(listed).split("\0") if key.startswith("filter."))
        overrides |= {key: "false" if key.endswith(".required") else "" for key in filters}
    variables = {**environment, "GIT_OPTIONAL_LOCKS": "0", "GIT_CONFIG_COUNT": str(len(overrides))}
    for number, (key, value) in enumerate(overrides.items()):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    command = [program, "-c", "core.quotePath=false", *arguments]
    try:
        done = subprocess.run(command, cwd=folder, env=variables, input=feed, capture_output=True, timeout=seconds)
    except (OSError, subprocess.SubprocessError) as error:
        raise GitError(f"git {arguments[0]} failed: {error}") from error
    if done.returncode:
        raise GitError(f"git {arguments[0]} failed: {' '.join(readable(done.stderr).split())}")
    return done.stdout


def repository_root(folder: Path) -> Path | None:
    return next((place for place in (folder, *folder.parents) if (place / ".git").exists()), None)


def current_branch(folder: Path) -> str:
    """Empty outside a repository and on a detached head."""
    return valid(git(folder, "branch", "--show-current") or "")
