"""Keeps old versions of files that are too large to copy into the database, as hard links or reflinks beside it.

Each is named by its stamp, which is what the row of a change holds for a file that was not saved.
"""

import contextlib
import fcntl
import os
import stat
from collections.abc import Container, Iterator
from pathlib import Path

from astrid.plugins.checkpoints.types import lstat_or_none, stamp

_CLONE = 0x40049409  # FICLONE, from <linux/fs.h>
_READ_BYTES = 1024**2


class LargeFiles:
    """Change it only within a transaction of the store, or another recorder could delete a file as unused."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def link(self, path: str, found: os.stat_result) -> bool:
        """For a file that is about to lose its name. It fails across file systems."""
        with contextlib.suppress(OSError):
            self._folder.mkdir(mode=0o700, exist_ok=True)
            os.link(path, self._path(stamp(found)), follow_symlinks=False)
        return self.size_of(stamp(found)) is not None

    def clone(self, path: str, found: os.stat_result) -> bool:
        """For a file that is about to be written in place. It fails on a file system without reflinks."""
        draft = self._folder / "draft"
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            with open(os.open(path, os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as original, draft.open("wb") as copy:
                fcntl.ioctl(copy, _CLONE, original.fileno())
            os.utime(draft, ns=(found.st_atime_ns, found.st_mtime_ns))
            draft.replace(self._path(stamp(found)))
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()
            return False
        return True

    def size_of(self, version: bytes) -> int | None:
        """None unless it is kept and intact. Whoever has a linked file open, or another name of it, can change it."""
        if not version.replace(b" ", b"").replace(b"-", b"").isdigit():
            return None
        found = lstat_or_none(str(self._path(version)))
        # A reflink has an inode of its own, so only the size and the time are compared.
        is_intact = found and stat.S_ISREG(found.st_mode) and stamp(found).split()[1:] == version.split()[1:]
        return found.st_size if found and is_intact else None

    def sizes(self) -> dict[bytes, int]:
        """Of all that are intact, by stamp."""
        return {version: size for version in self.names() if (size := self.size_of(version)) is not None}

    def read(self, version: bytes) -> Iterator[bytes]:
        with self._path(version).open("rb") as file:
            while data := file.read(_READ_BYTES):
                yield data

    def names(self) -> list[bytes]:
        try:
            return os.listdir(bytes(self._folder))
        except FileNotFoundError:
            return []

    def keep_only(self, used: Container[bytes]) -> None:
        for version in self.names():
            if version not in used or self.size_of(version) is None:
                self._path(version).unlink(missing_ok=True)

    def _path(self, version: bytes) -> Path:
        return self._folder / os.fsdecode(version)
