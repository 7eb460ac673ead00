"""Classifies a real path as inside the workspace, outside it, protected from writes, or secret."""

import functools
import os
import re
from pathlib import Path
from typing import Literal

from astrid.guard.repository import git, git_folder, repository_root

Zone = Literal["inside", "outside", "protected", "secret"]

PROTECTED_NAMES = frozenset({".git", ".astrid", ".agents", ".claude", ".mcp.json"})
CREDENTIALS = """
    .ssh .gnupg .aws .azure .kube .netrc .npmrc .pypirc .pgpass .git-credentials .vault-token .password-store
    .docker/config.json .config/gh .config/gcloud .config/git/credentials .cargo/credentials .cargo/credentials.toml
    .gem/credentials .m2/settings.xml .terraform.d/credentials.tfrc.json .cache/huggingface/token .codex/auth.json
    .claude/.credentials.json .claude.json .local/share/keyrings Library/Keychains
    .bash_sessions .zsh_sessions .local/share/fish/fish_history .local/share/atuin .claude/history.jsonl
"""
# In the home folder. The next shell, login, editor or git command runs their contents with the user's rights.
STARTUP_FILES = """
    .profile .bashrc .bash_profile .bash_login .bash_logout .bash_aliases .bash_completion .bashrc.d .inputrc
    .zshrc .zshenv .zprofile .zlogin .zlogout .oh-my-zsh .cshrc .tcshrc .login .kshrc .config/fish .config/zsh
    .config/nushell .config/powershell .config/direnv .direnvrc .cargo/env .pam_environment .config/environment.d
    .xinitrc .xprofile .xsession .xsessionrc .config/autostart .config/systemd .local/share/systemd
    .local/share/applications Library/LaunchAgents .gitconfig .config/git .local/bin bin .cargo/bin
    .vimrc .vim .config/nvim .emacs .emacs.d .tmux.conf .config/tmux
"""


class Boundary:
    """The workspace's folders. Case is ignored where that is the stricter choice, as some file systems ignore it."""

    def __init__(self, root: Path, extra: tuple[Path, ...], readable: tuple[Path, ...], home: Path) -> None:
        self.root = Path(os.path.realpath(root))
        self.folders = tuple(_real(folder) for folder in (root, *extra))
        self._readable = tuple(_real(folder) for folder in readable)
        self._home = _real(home).lower()
        self.read_only_folders: tuple[str, ...] = ()
        self._git_files: tuple[str, ...] = ()
        # Only start-up files below the workspace are protected. If the workspace is itself one of them, such as
        # ~/.config/nvim, the user opened it in order to edit it.
        user_home = _real(Path.home())
        startup = (user_home + name for name in STARTUP_FILES.split())
        self.startup_files = frozenset(path for path in startup if path.startswith(self.folders))
        # A protected or secret name may be a symlink, so its target is guarded too.
        protected = [*(root / name for name in PROTECTED_NAMES), *map(Path, self.startup_files)]
        self._protected = tuple(_real(path).lower() for path in protected)
        secrets = [root / ".env", *(Path.home() / name for name in CREDENTIALS.split())]
        self._secrets = tuple(_real(path).lower() for path in secrets if not (path.name == ".env" and path.is_dir()))

    def allow_reading(self, folders: tuple[Path, ...]) -> None:
        """Let these folders outside the workspace be read, all but their secrets. None may hold a home folder."""
        homes = (self._home, _real(Path.home()).lower()) if folders else ()
        real = (folder for folder in map(_real, folders) if not self.contains(folder))
        self.read_only_folders = tuple(it for it in real if not any(home.startswith(it.lower()) for home in homes))

    def protect_for_git(self, paths: list[str]) -> None:
        """Protect the hooks folder and the included files that git's configuration currently names."""
        self._git_files = tuple(_real(Path(path)).lower() for path in paths if self.contains(path))

    def contains(self, path: Path | str) -> bool:
        """Whether it lies in the workspace, even if it is protected or secret."""
        return os.path.join(path, "").startswith(self.folders)

    def classify(self, path: Path | str, *, write: bool = False) -> Zone:
        """It runs for every file of a workspace, so it uses plain string methods, which beat `os.path` twice over."""
        text = f"{str(path).rstrip('/')}/"
        lower = text.lower()
        if not write and text.startswith(self._readable):
            return "inside"
        folder = self._folder_of(text)
        # A workspace may itself lie below astrid's home or a protected name, as a worktree does.
        below_home = len(folder) > len(self._home)
        readable = not write and text.startswith(self.read_only_folders)
        if lower.startswith(self._home) and not below_home and not readable:
            return "protected" if write else "secret"
        if lower.startswith(self._secrets) or (has_secret_name(lower[:-1]) and not os.path.isdir(text)):
            return "secret"
        if is_local_secret(text[:-1]):
            return "secret"
        if write:
            names = lower[len(folder) :].split("/") + ([".git"] if "/.git/" in lower else [])
            if PROTECTED_NAMES.intersection(names) or lower.startswith(self._protected + self._git_files):
                return "protected"
        return "inside" if folder or readable else "outside"

    def _folder_of(self, text: str) -> str:
        for folder in self.folders:
            if text.startswith(folder):
                return folder
        return ""


def _real(path: Path) -> str:
    """With a closing slash, so that `startswith` compares whole names."""
    return os.path.join(os.path.realpath(path), "")


SAMPLE_MARKS = frozenset({"example", "sample", "template", "dist", "defaults"})
KEY_NAMES = ("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519")
KEY_SUFFIXES = (".key", ".p12", ".pfx", ".ppk", ".jks")
_LOGINS = frozenset({".netrc", "_netrc", ".pgpass", ".git-credentials", ".pypirc", ".s3cfg", ".vault-token"})
_HISTORIES = frozenset({".history", ".zhistory", ".histfile", ".rhistory", ".dbshell", ".lesshst", ".viminfo"})
_SUSPECT_HINTS = re.compile(r"\.env|secret|credentials|account|adminsdk|\.settings|\.tfstate|^\.(?:ht|my|vault)")
# Projects also commit files with these names, as templates, fixtures and harmless defaults.
_SUSPECT = r"""(?x) .+\.env (?:\.(?:local|dev|development|staging|prod|production|bak))? | \.secrets? | .+\.secrets?
    | (?:.*[._-])? (?:secrets?|credentials) (?:[._-].*)? \.(?:ya?ml|json|toml|ini|properties|tfvars)
    | (?:service[_-]?account.*|.*-firebase-adminsdk-.*|local\.settings)\.json | .+\.tfstate(?:\.backup)?
    | \.htpasswd | \.my\.cnf | \.vault[_-]pass(?:word)?(?:\.txt)?"""
_TEMPLATE = rb"\{\{-? *(?:\.\w|include |if |range )|(?m:^kind: *(?:SealedSecret|ExternalSecret)\b)"


def has_secret_name(path: str) -> bool:
    """Whether a file of this name is always treated as secret. `path` must be in lower case."""
    name = path.rpartition("/")[2]
    if name.startswith((".env", ".dev.vars")):
        return not _is_sample(name)
    if name.endswith(".pem"):
        return "key" in name or not any(mark in name for mark in ("cert", "chain", "pub", "bundle"))
    if name == "environ":
        return path.startswith("/proc/")
    if name in _LOGINS or name in _HISTORIES or (name.startswith(".") and name.endswith("_history")):
        return True
    return name.endswith(KEY_SUFFIXES) or (name.startswith(KEY_NAMES) and not name.endswith(".pub"))


def is_local_secret(path: str) -> bool:
    """Whether it is a file such as `prod.env` or `secrets.yaml` that git does not track and that is no template."""
    name = path.rpartition("/")[2].lower()
    if not _has_suspect_name(name) or _is_sample(name) or ".schema." in name or not os.path.isfile(path):
        return False
    if "/node_modules/" in path or "/site-packages/" in path:
        return False
    root = repository_root(Path(path).parent)
    return not (root and path in tracked_with_secret_names(root)) and not _is_template(path)


def _has_suspect_name(name: str) -> bool:
    """The first search is quick, and rules out nearly every name."""
    return bool(_SUSPECT_HINTS.search(name) and re.fullmatch(_SUSPECT, name))


def _is_sample(name: str) -> bool:
    return not SAMPLE_MARKS.isdisjoint(re.split(r"[._-]", name))


def _is_template(path: str) -> bool:
    if not path.lower().endswith((".yaml", ".yml")):
        return False
    try:
        with open(path, "rb") as file:
            return bool(re.search(_TEMPLATE, file.read(65536)))
    except OSError:
        return False


def tracked_with_secret_names(root: Path) -> frozenset[str]:
    """The files that this repository tracks and whose names are secret or suspect."""
    return _tracked(root, _index_version(root))


@functools.lru_cache(maxsize=64)
def _tracked(root: Path, _version: object) -> frozenset[str]:
    """`_version` only invalidates the cache."""
    paths = (git(root, "ls-files", "-z") or "").split("\0")
    names = ((path, path.rpartition("/")[2].lower()) for path in paths)
    return frozenset(os.path.join(root, it) for it, name in names if _has_suspect_name(name) or has_secret_name(name))


def _index_version(root: Path) -> tuple[int, int] | None:
    try:
        found = os.stat(f"{git_folder(str(root))}/index")
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_ctime_ns
