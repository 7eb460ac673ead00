"""A project's own configuration, which counts only once the user has seen and trusted these very contents."""

import hashlib
import json
from pathlib import Path

from astrid.config import toml
from astrid.config.home import PROJECT_FOLDER, workspace_folder
from astrid.core.files import write_atomically

PATTERNS = (f"{PROJECT_FOLDER}/config.toml", f"{PROJECT_FOLDER}/spark.toml")


class Project:
    """The files are read once, so that what takes effect is what was judged."""

    def __init__(self, root: Path, home: Path, *, trust: bool = False) -> None:
        self.root = root
        self.folder = root / PROJECT_FOLDER
        self._record = workspace_folder(home, root) / "trusted.json"
        found = (path for pattern in PATTERNS for path in sorted(root.glob(pattern)))
        # Started in the user's home, the project's folder is the user's own.
        self._texts = {path: toml.read_text(path) for path in found if not path.parent.resolve().is_relative_to(home)}
        accepted = self._accepted()
        self.unseen = {
            path: text
            for path, text in self._texts.items()
            if text.strip() and accepted.get(str(path)) != _digest(text)
        }
        self.trusted = trust or not self.unseen

    def text(self, path: Path) -> str:
        return self._texts.get(path, "")

    def accept(self) -> None:
        self._remember(self.unseen)

    def follow(self, path: Path, before: str, after: str) -> None:
        """A change that the user approved keeps a trusted file trusted."""
        if self._accepted().get(str(path)) == _digest(before):
            self._remember({path: after})

    def _accepted(self) -> dict[str, str]:
        try:
            return dict(json.loads(self._record.read_bytes()))
        except (OSError, ValueError):
            return {}  # the user is asked again

    def _remember(self, texts: dict[Path, str]) -> None:
        digests = self._accepted() | {str(path): _digest(text) for path, text in texts.items()}
        write_atomically(self._record, json.dumps(digests).encode(), 0o600)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
