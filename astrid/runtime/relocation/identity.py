"""Tells one folder from another that has had the same path."""

import contextlib
import ctypes
import hashlib
import os
import re
import struct
import sys
from pathlib import Path

from msgspec import Struct

_AT_FDCWD, _STATX_BTIME, _STATX_BYTES, _BTIME_OFFSET = -100, 0x800, 256, 80
_ORIGIN = re.compile(rb'^\[remote "origin"\][^[]*?^\s*url\s*=\s*(?:\w+://)?(?:[^@/\s]*@)?(.+?)(?:\.git)?/?\s*$', re.M)


class Inode(Struct, frozen=True):
    """A disk reuses an inode's number, but not with the same birth time. A device's number changes at a reboot."""

    number: int
    born: int  # in nanoseconds; 0 where the disk does not say

    @classmethod
    def of(cls, path: Path) -> "Inode":
        found = os.stat(path)
        return cls(found.st_ino, int(getattr(found, "st_birthtime", 0) * 1e9) or _linux_birth_time(path))


class Identity(Struct, frozen=True):
    folder: Inode
    git: Inode | None  # of the folder's own .git
    origin: str  # a digest of the address that its repository was cloned from, or empty

    @classmethod
    def of(cls, workspace: Path) -> "Identity":
        git = workspace / ".git"
        return cls(Inode.of(workspace), Inode.of(git) if os.path.exists(git) else None, _origin(workspace))

    def is_folder_of(self, earlier: "Identity") -> bool:
        """It is not if it was emptied, and another repository cloned into it."""
        other_origin = self.origin not in ("", earlier.origin)
        return self.folder == earlier.folder and not (other_origin and earlier.git not in (None, self.git))


def pin(workspace: Path) -> None:
    """A container's overlay gives a folder a new birth time at the first change in it. This is that change."""
    for path in (workspace, workspace / ".git"):
        with contextlib.suppress(OSError):
            os.chown(path, -1, -1)


def _linux_birth_time(path: Path) -> int:
    """Python has no call for it. See statx(2)."""
    statx = getattr(ctypes.CDLL(None), "statx", None) if sys.platform == "linux" else None
    result = ctypes.create_string_buffer(_STATX_BYTES)
    if not statx or statx(_AT_FDCWD, bytes(path), 0, _STATX_BTIME, result):
        return 0
    (filled,), (seconds, nanoseconds) = struct.unpack_from("I", result), struct.unpack_from("qI", result, _BTIME_OFFSET)
    return int(seconds * 1_000_000_000 + nanoseconds) if filled & _STATX_BTIME else 0


def _origin(workspace: Path) -> str:
    """Read without git, which would slow every launch."""
    for folder in (workspace, *workspace.parents):
        if os.path.isfile(config := folder / ".git/config") and os.access(config, os.R_OK):
            found = _ORIGIN.search(config.read_bytes())
            return hashlib.sha256(found[1].replace(b":", b"/")).hexdigest()[:16] if found else ""
    return ""
