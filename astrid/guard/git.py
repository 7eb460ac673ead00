"""astrid's own git calls, which run none of a repository's hooks, filters or monitors."""

import os
import subprocess
from pathlib import Path

from astrid.core.text import valid

TIMEOUT_SECONDS = 5
_INERT = {"core.fsmonitor": "false", "core.hooksPath": os.devnull, "log.showSignature": "false", "color.ui": "false"}


def git(folder: Path, *arguments: str, reads_files: bool = False) -> str | None:
    """The output, or None if git is missing, fails or is slow. Reading the work tree is what would start a filter."""
    settings = dict(_INERT)
    if reads_files:
        if (keys := git(folder, "config", "--list", "--name-only", "-z")) is None:
            return None
        settings |= {key: "" for key in keys.split("\0") if key.startswith("filter.")}
        if any("\ufffd" in key for key in settings):  # a name that is not UTF-8 cannot be overridden
            return None
    # Unlike `-c`, the environment takes a key that has an equals sign in it.
    environment = os.environ | {"GIT_CONFIG_COUNT": str(len(settings)), "GIT_OPTIONAL_LOCKS": "0"}
    environment["GIT_ALLOW_PROTOCOL"] = ""  # a partial clone would fetch what it lacks
    for index, (key, value) in enumerate(settings.items()):
        environment |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
    try:
        done = subprocess.run(
            ["git", *arguments],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TIMEOUT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").rstrip("\n")


def repository_root(folder: Path) -> Path | None:
    return next((parent for parent in (folder, *folder.parents) if os.path.exists(parent / ".git")), None)


def current_branch(folder: Path) -> str:
    """Empty outside a repository and on a detached head."""
    return valid(git(folder, "branch", "--show-current") or "")
