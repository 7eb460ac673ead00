"""The git settings that a sandboxed command gets."""

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from astrid.core.files import write_atomically
from astrid.guard.repository import git

GIT_SETTINGS = (
    r"^(user\.(name|email)|core\.(autocrlf|eol|excludesfile)|init\.defaultbranch|safe\.directory|filter\.lfs\..*)$"
)


class GitSettings:
    """Stands in for the user's git configuration, which may hold tokens, with the identity and excludes alone."""

    def __init__(self, folder: Path, workspace: Path, home: str, environment: Mapping[str, str]) -> None:
        self.folder = folder
        self.variables = {"GIT_CONFIG_GLOBAL": str(folder / "config")}
        found = git(workspace, "config", "--global", "--includes", "--null", "--get-regexp", GIT_SETTINGS) or ""
        settings = [entry.partition("\n")[::2] for entry in found.split("\0") if entry]
        usual = os.path.join(environment.get("XDG_CONFIG_HOME") or f"{home}/.config", "git", "ignore")
        self._excludes = b""
        with contextlib.suppress(OSError):
            self._excludes = Path(os.path.expanduser(dict(settings).get("core.excludesfile", usual))).read_bytes()
        self._masked: list[str] | None = None
        settings += [("core.excludesfile", str(folder / "ignore")), ("gc.autodetach", "false")]
        write_atomically(folder / "config", os.fsencode("".join(_entry(*setting) for setting in settings)))

    def exclude(self, masked: list[str]) -> None:
        """Paths from their repository's root. `git add -A` would otherwise stop at the first mask."""
        if masked != self._masked:
            patterns = "".join("\n/" + re.sub(r"([\\*?\[ ])", r"\\\1", name).replace("\n", "?") for name in masked)
            write_atomically(self.folder / "ignore", self._excludes + os.fsencode(patterns + "\n"))
            self._masked = masked


def _entry(key: str, value: str) -> str:
    section, _, name = key.rpartition(".")
    quoted = value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'[{section}]\n{name} = "{quoted}"\n'
