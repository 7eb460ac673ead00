"""What the user has entered in one project, and what they were still typing."""

import asyncio
import contextlib
import fcntl
import hashlib
import os
from collections.abc import Callable
from itertools import chain, count
from pathlib import Path
from typing import IO

import msgspec

from astrid.core.files import write_atomically

ENTRIES = 1000
ENTRY_CHARACTERS = 20_000


def _folder(home: Path, workspace: Path) -> Path:
    return home / "prompts" / hashlib.sha256(os.fsencode(workspace)).hexdigest()[:16]


def _open_lock(path: Path) -> IO[bytes]:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    return path.with_suffix(".lock").open("ab")


class PromptHistory:
    """A convenience: a file that is damaged or cannot be written never stops a message."""

    def __init__(self, home: Path, workspace: Path, redact: Callable[[str], str] = str) -> None:
        self._path = _folder(home, workspace) / "history.json"
        self._redact = redact

    async def load(self) -> list[str]:
        """Oldest first."""
        return await asyncio.to_thread(self._read)

    async def add(self, text: str) -> None:
        if text.strip() and len(text) <= ENTRY_CHARACTERS:
            await asyncio.to_thread(self._add, text)

    def _read(self) -> list[str]:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=list[str])
        except (OSError, ValueError, msgspec.DecodeError):
            return []

    def _add(self, text: str) -> None:
        text = self._redact(text)
        with contextlib.suppress(OSError), _open_lock(self._path) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            entries = [*(entry for entry in self._read() if entry != text), text]
            write_atomically(self._path, msgspec.json.encode(entries[-ENTRIES:]), 0o600)


class Unsent(msgspec.Struct, frozen=True):
    text: str = ""
    pastes: dict[str, str] = {}  # by the token that stands for each in the text
    images: dict[str, bytes] = {}


class DraftFile:
    """Each running astrid locks a file of its own: with `restore`, one that was left, if there is one. Blocks."""

    def __init__(self, home: Path, workspace: Path, restore: bool) -> None:
        folder = _folder(home, workspace)
        left, numbered = sorted(folder.glob("*.draft")), (folder / f"{number}.draft" for number in count())
        for path in chain(left if restore else (), (path for path in numbered if path not in left)):
            self._path, self._lock = path, _open_lock(path)
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            self._lock.close()

    def read(self) -> Unsent:
        try:
            return msgspec.msgpack.decode(self._path.read_bytes(), type=Unsent)
        except (OSError, ValueError, msgspec.DecodeError):
            return Unsent()

    def write(self, unsent: Unsent) -> None:
        with contextlib.suppress(OSError):
            if unsent.text.strip():
                write_atomically(self._path, msgspec.msgpack.encode(unsent), 0o600)
            else:
                self._path.unlink(missing_ok=True)

    def close(self) -> None:
        self._lock.close()
