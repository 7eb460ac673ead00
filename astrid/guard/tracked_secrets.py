"""Tells a secret file that git tracks and that holds a real secret from one that holds a project's defaults.

The sandbox masks neither, because git needs them and has their contents anyway. All of this blocks.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from astrid.guard.boundary import Boundary, has_secret_name, tracked_with_secret_names
from astrid.guard.repository import repository_root
from astrid.guard.secret_detection import secrets_in
from astrid.protocol.text import readable

_BYTES_READ = 256 * 1024
_FIXTURE_FOLDER = r"(?i)(?:^|/)_*(?:tests?|specs?|test-?data|fixtures?|examples?|samples?|e2e)_*/"
_HARMLESS_LINES = (
    r"(?m)^[# ]*(?:export )?(?:\w*PUBLIC|VITE|REACT_APP|VUE_APP|GATSBY)_\w+=.*",  # these are built into public pages
    r"""(?m)^\w+=["']?(?:encrypted:|ENC\[).*""",  # by dotenvx and SOPS
    r"://[^\s/@]*@(?:[\w-]+|127\.0\.0\.1)(?![\w.-])",  # the login for a server on this machine or in a container
    r"(?m)^###> symfony/framework-bundle ###\s+(?:APP_ENV=.*\s+)?APP_SECRET=.*",  # made up for each new project
    r"\$ecretf0rt3st",  # in every Symfony project's .env.test
)


def is_tracked(path: str) -> bool:
    root = repository_root(Path(path).parent)
    return root is not None and path in tracked_with_secret_names(root)


def holds_secret(path: str) -> bool:
    """Whether a tracked file has a value that looks secret. Tests' keys do not count."""
    if re.search(_FIXTURE_FOLDER, path.removeprefix(str(repository_root(Path(path).parent)))):
        return False
    if os.path.islink(path) or not os.path.isfile(path):  # the sandbox hides or masks a link's target
        return False
    try:
        with open(path, "rb") as file:
            text = readable(file.read(_BYTES_READ))
    except OSError:
        return False
    for pattern in _HARMLESS_LINES:
        text = re.sub(pattern, "", text)
    return any(secrets_in(text))


def exposed_secrets(boundary: Boundary) -> Iterator[str]:
    """The tracked secret files of the workspace's repositories that hold a secret."""
    for root in filter(None, dict.fromkeys(repository_root(Path(folder)) for folder in boundary.folders)):
        named = (path for path in sorted(tracked_with_secret_names(root)) if has_secret_name(path.lower()))
        yield from filter(holds_secret, named)
