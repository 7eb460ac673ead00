"""The prompts that were typed in each project. All of it blocks."""

import contextlib
from collections.abc import Container
from pathlib import Path

import msgspec

from astrid.config.home import prompts_folder
from astrid.util.files import Lock, write_atomically

ENTRIES = 1000
_NAME = "history.json"


class StoredPrompt(msgspec.Struct, frozen=True, omit_defaults=True):
    text: str
    literal: bool = False  # it is a message, even if it starts with `!` or `/`
    session: str = ""  # the last one in which it was typed. Empty if it is from before that was stored


def read_prompts(home: Path, workspace: Path) -> list[StoredPrompt]:
    """Oldest first. A damaged file counts as empty."""
    return _read(prompts_folder(home, workspace) / _NAME)


def add_prompt(home: Path, workspace: Path, prompt: StoredPrompt) -> None:
    path = prompts_folder(home, workspace) / _NAME
    with contextlib.suppress(OSError), lock_beside(path):
        _write(path, [*(one for one in _read(path) if one.text != prompt.text), prompt][-ENTRIES:])


def forget_prompts(home: Path, sessions: Container[str]) -> None:
    """It looks in every project, as a session may have been resumed in another folder."""
    for path in home.glob(f"prompts/*/{_NAME}"):
        with lock_beside(path):
            prompts = _read(path)
            if (kept := [one for one in prompts if one.session not in sessions]) != prompts:
                _write(path, kept)


def lock_beside(path: Path, wait: bool = True) -> Lock:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    return Lock(path.with_suffix(".lock"), wait=wait)


def _read(path: Path) -> list[StoredPrompt]:
    try:
        stored = msgspec.json.decode(path.read_bytes(), type=list[StoredPrompt | str | tuple[str]])
    except (OSError, ValueError, msgspec.DecodeError):
        return []
    return [_upgraded(one) for one in stored]


def _upgraded(stored: StoredPrompt | str | tuple[str]) -> StoredPrompt:
    """Earlier versions stored the text alone, and in a list of its own if it was literal."""
    if isinstance(stored, tuple):
        return StoredPrompt(stored[0], literal=True)
    return StoredPrompt(stored) if isinstance(stored, str) else stored


def _write(path: Path, prompts: list[StoredPrompt]) -> None:
    write_atomically(path, msgspec.json.encode(prompts), 0o600)
