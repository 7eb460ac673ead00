"""The scripts that a project's hooks name. They run outside the sandbox, so trust must cover them too."""

import contextlib
import hashlib
import os
import re
import shlex
from collections.abc import Container, Iterator
from pathlib import Path

from astrid.config import toml
from astrid.core.errors import UsageError

SUFFIXES = (".sh", ".bash", ".zsh", ".py", ".js", ".mjs", ".cjs", ".ts", ".mts", ".rb", ".pl", ".php", ".jq", ".awk")


def commands_in(path: Path, text: str) -> Iterator[str]:
    """Of the hooks in a settings file. A broken one has none, and is named by what reads its settings."""
    from astrid.config.claude_settings import parse_json  # which imports the trust that imports this

    pending: list[object] = []
    with contextlib.suppress(UsageError):
        pending.append((parse_json if path.suffix == ".json" else toml.parse)(text, path).get("hooks"))
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += node
        elif isinstance(node, dict):
            pending += node.values()
            if isinstance(command := node.get("command"), str):
                yield command


def scripts_named(command: str, root: Path, known: Container[Path] = ()) -> list[Path]:
    """The paths in the project that could be scripts or are `known` as such, whether or not they exist."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    words: list[str] = []
    with contextlib.suppress(ValueError):
        words.extend(lexer)
    words += [part for word in words if " " in word for part in word.split()]  # as in `sh -c "..."`
    names = (re.sub(r"^\$(CLAUDE_PROJECT_DIR|PWD|\{(CLAUDE_PROJECT_DIR|PWD)[^}]*\})", ".", word) for word in words)
    paths = {Path(os.path.normpath(root / name)) for name in names if "\0" not in name}
    return sorted(path for path in paths if path.is_relative_to(root) and (path in known or _is_script(path)))


def as_judged(path: Path, root: Path) -> str:
    """What the user is shown of a script, and trust pins."""
    if not (real := Path(os.path.realpath(path))).is_relative_to(os.path.realpath(root)):
        return f"(a link to {real})"
    with contextlib.suppress(UsageError):
        if "\0" not in (text := toml.read_text(path)):
            return text
    with contextlib.suppress(OSError), path.open("rb") as file:
        return f"(a program with the SHA-256 {hashlib.file_digest(file, 'sha256').hexdigest()})"
    return "(unreadable)"


def _is_script(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES or (os.path.isfile(path) and os.access(path, os.X_OK))
