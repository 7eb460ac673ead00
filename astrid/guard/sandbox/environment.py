"""A sandboxed command's variables and git settings: nothing secret, and caches where it can write."""

import contextlib
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from astrid.core.files import write_atomically
from astrid.guard.repository import git
from astrid.guard.secret_shapes import looks_secret, url_passwords

# They name host sockets, or add git settings that were not sifted.
OF_THE_HOST = ("SSH_AUTH_SOCK", "DBUS_", "DISPLAY", "WAYLAND_DISPLAY", "XDG_RUNTIME_DIR", "TMUX", "GIT_CONFIG")
CACHES = {"XDG_CACHE_HOME": "", "npm_config_cache": "npm", "UV_CACHE_DIR": "uv", "PIP_CACHE_DIR": "pip"}
CACHES |= {"GOCACHE": "go-build", "GRADLE_USER_HOME": "gradle", "YARN_CACHE_FOLDER": "yarn", "CCACHE_DIR": "ccache"}
# The user's own downloads serve, read-only, until a command fetches some for this workspace.
DOWNLOADS = {"CARGO_HOME": ("cargo", "registry"), "GOMODCACHE": ("go-modules", "cache")}
GIT_SETTINGS = (
    r"^(user\.(name|email)|core\.(autocrlf|eol|excludesfile)|init\.defaultbranch|safe\.directory|filter\.lfs\..*)$"
)


def without_secrets(environment: Mapping[str, str], wanted: Collection[str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if name in wanted or not (looks_secret(name) or any(url_passwords(value)) or name.startswith(OF_THE_HOST))
    }


def cache_variables(cache: str, online: bool) -> dict[str, str]:
    used = {
        name: folder
        for name, (folder, sign) in DOWNLOADS.items()
        if online or os.path.isdir(f"{cache}/{folder}/{sign}")
    }
    return {name: os.path.join(cache, folder) for name, folder in (CACHES | used).items()}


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
