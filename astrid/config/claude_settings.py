"""Claude Code's settings files, read in place."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from astrid.config import toml
from astrid.config.home import claude_home
from astrid.config.trust import CLAUDE_SETTINGS, Project
from astrid.core.errors import UsageError

_STRING = r'("(?:[^"\\]|\\.)*+"?)'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_LAST_COMMA = re.compile(rf"{_STRING}|,(?=\s*[\]}}])", re.DOTALL)


@dataclass(frozen=True)
class SettingsFile:
    path: Path
    from_project: bool
    values: dict[str, Any]
    problem: str = ""  # why it has no values


def claude_settings(project: Project) -> list[tuple[Path, dict[str, Any]]]:
    """The user's, then the project's once it is trusted. A broken one is left out: opening a session names it."""
    files = settings_files(project)
    return [(file.path, file.values) for file in files if file.values and (project.trusted or not file.from_project)]


def settings_files(project: Project) -> Iterator[SettingsFile]:
    """All that exist, trusted or not."""
    user = claude_home() / "settings.json"
    for path in (user, *(project.root / name for name in CLAUDE_SETTINGS)):
        text = ""
        try:
            if (text := toml.read_text(path) if path is user else project.text(path)).strip():
                yield SettingsFile(path, path is not user, parse_json(text, path))
        except UsageError as error:
            if "deny" in text:
                raise UsageError(f"{error} Fix it: astrid does not run without its deny rules.") from error
            yield SettingsFile(path, path is not user, {}, str(error))


def parse_json(text: str, source: object) -> dict[str, Any]:
    """An object, with the comments and last commas that people leave in it."""
    for extra in (_COMMENT, _LAST_COMMA):  # blanked, so that an error's line and column stay true
        text = extra.sub(lambda found: found[1] or re.sub(r"[^\n]", " ", found[0]), text)
    try:
        values = json.loads(text, object_pairs_hook=_joined) if text.strip() else {}
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{source}: not valid JSON: {error}.") from error
    if not isinstance(values, dict):
        raise UsageError(f"{source}: it must hold one JSON object, in braces.")
    return values


def _joined(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A key that was pasted in twice keeps both its lists, so that no deny rule is lost."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if isinstance(value, list) and isinstance(values.get(key), list):
            value = values[key] + value
        elif isinstance(value, dict) and isinstance(values.get(key), dict):
            value = _joined([*values[key].items(), *value.items()])
        values[key] = value
    return values
