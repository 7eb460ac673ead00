"""Where a real path lies: in the workspace, outside it, or somewhere that needs the user's word."""

import os
from pathlib import Path
from typing import Literal

Zone = Literal["inside", "outside", "protected", "secret"]

PROTECTED_NAMES = frozenset({".git", ".astrid", ".agents", ".claude", ".mcp.json"})
SAMPLE_MARKS = frozenset({"example", "sample", "template", "dist", "defaults"})
KEY_NAMES = ("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519")
KEY_SUFFIXES = (".key", ".p12", ".pfx", ".ppk", ".jks")
CREDENTIALS = """
    .ssh .gnupg .aws .azure .kube .netrc .npmrc .pypirc .pgpass .git-credentials .vault-token .password-store
    .docker/config.json .config/gh .config/gcloud .config/git/credentials .cargo/credentials .cargo/credentials.toml
    .gem/credentials .m2/settings.xml .terraform.d/credentials.tfrc.json .cache/huggingface/token .codex/auth.json
    .claude/.credentials.json .claude.json .local/share/keyrings Library/Keychains
"""


class Boundary:
    """Case is ignored wherever that makes a path more guarded, since some disks ignore it too."""

    def __init__(self, root: Path, extra: tuple[Path, ...], readable: tuple[Path, ...], home: Path) -> None:
        self.root = Path(os.path.realpath(root))
        self.folders = tuple(_real(folder) for folder in (root, *extra))
        self._readable = tuple(_real(folder) for folder in readable)
        self._home = _real(home).lower()
        self.lent: tuple[str, ...] = ()
        # A guarded name may be a link, and its target then goes by another name.
        self._protected = tuple(_real(root / name).lower() for name in PROTECTED_NAMES)
        secrets = [root / ".env", *(Path.home() / name for name in CREDENTIALS.split())]
        self._secrets = tuple(_real(path).lower() for path in secrets if not (path.name == ".env" and path.is_dir()))

    def lend(self, folders: tuple[Path, ...]) -> None:
        """Let these folders outside the workspace be read, all but their secrets. None may hold a home folder."""
        homes = (self._home, _real(Path.home()).lower()) if folders else ()
        real = (folder for folder in map(_real, folders) if not self.contains(folder))
        self.lent = tuple(folder for folder in real if not any(home.startswith(folder.lower()) for home in homes))

    def contains(self, path: Path | str) -> bool:
        """Whether it lies in the workspace, be it guarded or not."""
        return os.path.join(path, "").startswith(self.folders)

    def classify(self, path: Path | str, *, write: bool = False) -> Zone:
        text = os.path.join(path, "")
        lower = text.lower()
        if not write and text.startswith(self._readable):
            return "inside"
        folder = next((folder for folder in self.folders if text.startswith(folder)), "")
        # A workspace may itself lie below astrid's home or a protected name, as a worktree does.
        below_home = len(folder) > len(self._home)
        lent = not write and text.startswith(self.lent)
        if lower.startswith(self._home) and not below_home and not lent:
            return "protected" if write else "secret"
        if lower.startswith(self._secrets) or (_has_secret_name(lower) and not os.path.isdir(text)):
            return "secret"
        names = lower[len(folder) :].split("/") + ([".git"] if "/.git/" in lower else [])
        if write and (PROTECTED_NAMES.intersection(names) or lower.startswith(self._protected)):
            return "protected"
        return "inside" if folder or lent else "outside"


def _real(path: Path) -> str:
    """With a closing slash, so that `startswith` compares whole names."""
    return os.path.join(os.path.realpath(path), "")


def _has_secret_name(path: str) -> bool:
    name = os.path.basename(path[:-1])
    if name.startswith(".env"):
        return not SAMPLE_MARKS.intersection(name.replace("-", ".").replace("_", ".").split("."))
    if name.endswith(".pem"):
        return "key" in name or not any(mark in name for mark in ("cert", "chain", "pub", "bundle"))
    if name == "environ":
        return path.startswith("/proc/")
    return name.endswith(KEY_SUFFIXES) or (name.startswith(KEY_NAMES) and not name.endswith(".pub"))
