"""astrid's own git calls, which run nothing that a repository names: no hook, filter or monitor."""

import os
import subprocess
from pathlib import Path

from astrid.core.programs import find_program
from astrid.core.text import valid

INERT = {
    "core.hooksPath": os.devnull,
    "core.fsmonitor": "false",
    "log.showSignature": "false",
    "protocol.allow": "never",
}
SECONDS = 2


def git(folder: Path, *arguments: str, reads_files: bool = False) -> str | None:
    """What git prints, or None if it fails, is slow or is missing. Set `reads_files` if it looks at the work tree."""
    if not (program := find_program("git", repository_root(folder) or folder)):
        return None
    overrides = dict(INERT)
    if reads_files:
        keys = git(folder, "config", "--null", "--name-only", "--get-regexp", r"^filter\.") or ""
        overrides |= {key: "false" if key.endswith(".required") else "" for key in keys.split("\0") if key}
    environment = {**os.environ, "GIT_OPTIONAL_LOCKS": "0", "GIT_CONFIG_COUNT": str(len(overrides))}
    for number, (key, value) in enumerate(overrides.items()):
        environment |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    try:
        done = subprocess.run(
            [program, "-c", "core.quotePath=false", *arguments],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(done.stdout).rstrip("\n")


def repository_root(folder: Path) -> Path | None:
    return next((place for place in (folder, *folder.parents) if (place / ".git").exists()), None)


def current_branch(folder: Path) -> str:
    """Empty outside a repository and on a detached head."""
    return valid(git(folder, "branch", "--show-current") or "")
