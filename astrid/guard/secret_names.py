"""Which files hold secrets, going by their names."""

import functools
import os
import re
from pathlib import Path

from astrid.guard.repository import git, repository_root

SAMPLE_MARKS = frozenset({"example", "sample", "template", "dist", "defaults"})
KEY_NAMES = ("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519")
KEY_SUFFIXES = (".key", ".p12", ".pfx", ".ppk", ".jks")
_LOGINS = frozenset({".netrc", "_netrc", ".pgpass", ".git-credentials", ".pypirc", ".s3cfg", ".vault-token"})
_HISTORIES = frozenset({".history", ".zhistory", ".histfile", ".rhistory", ".dbshell", ".lesshst", ".viminfo"})
# Projects also commit files with these names, as templates, fixtures and harmless defaults.
_HINTS = re.compile(r"\.env|secret|credentials|account|adminsdk|\.settings|\.tfstate|^\.(?:ht|my|vault)")
_LIKELY = r"""(?x) .+\.env (?:\.(?:local|dev|development|staging|prod|production|bak))? | \.secrets? | .+\.secrets?
    | (?:.*[._-])? (?:secrets?|credentials) (?:[._-].*)? \.(?:ya?ml|json|toml|ini|properties|tfvars)
    | (?:service[_-]?account.*|.*-firebase-adminsdk-.*|local\.settings)\.json | .+\.tfstate(?:\.backup)?
    | \.htpasswd | \.my\.cnf | \.vault[_-]pass(?:word)?(?:\.txt)?"""
_TEMPLATE = rb"\{\{-? *(?:\.\w|include |if |range )|(?m:^kind: *(?:SealedSecret|ExternalSecret)\b)"


def has_secret_name(path: str) -> bool:
    """`path` is in lower case."""
    name = os.path.basename(path)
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
    name = os.path.basename(path).lower()
    if not _is_likely(name) or _is_sample(name) or ".schema." in name or not os.path.isfile(path):
        return False
    if "/node_modules/" in path or "/site-packages/" in path:
        return False
    root = repository_root(Path(path).parent)
    return not (root and path in _tracked(root, _index_version(root))) and not _is_template(path)


def _is_likely(name: str) -> bool:
    """The first search is quick, and rules out nearly every name."""
    return bool(_HINTS.search(name) and re.fullmatch(_LIKELY, name))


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


@functools.lru_cache(maxsize=64)
def _tracked(root: Path, _version: object) -> frozenset[str]:
    names = (git(root, "ls-files", "-z") or "").split("\0")
    return frozenset(os.path.join(root, name) for name in names if _is_likely(name.rpartition("/")[2].lower()))


def _index_version(root: Path) -> tuple[int, int] | None:
    folder = root / ".git"
    try:
        if folder.is_file():
            folder = root / os.fsdecode(folder.read_bytes()).removeprefix("gitdir: ").strip()
        found = (folder / "index").stat()
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_ctime_ns
