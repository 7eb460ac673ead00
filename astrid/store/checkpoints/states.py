"""What is at a path, and how to look without following a link or waiting on a pipe."""

import os
import stat
from typing import NamedTuple

SECOND = 1_000_000_000


class State(NamedTuple):
    """None stands for nothing there."""

    mode: int  # with the file's type
    held: bool = True
    digest: bytes = b""  # of a file's bytes or a link's target; for a file that is not held, its stamp


def pack(state: State | None) -> bytes | None:
    return state and state.mode.to_bytes(2) + bytes([state.held]) + state.digest


def unpack(data: bytes | None) -> State | None:
    return State(int.from_bytes(data[:2]), bool(data[2]), data[3:]) if data else None


def is_folder(state: State | None) -> bool:
    return state is not None and stat.S_ISDIR(state.mode)


def is_file(state: State | None) -> bool:
    return state is not None and stat.S_ISREG(state.mode)


def is_held(state: State | None) -> bool:
    return state is None or state.held


def stamp(found: os.stat_result) -> bytes:
    """Differs after any write that falls in a later tick of the disk's clock."""
    return b"%d %d %d %d" % (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def tick(found: os.stat_result) -> int:
    """How many nanoseconds the times on this file's disk may be behind the clock."""
    return SECOND // 20 if found.st_ctime_ns % (SECOND // 100) else 2 * SECOND


def look(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:
        return os.stat_result((0,) * 10, {"st_mtime_ns": 0, "st_ctime_ns": 0})  # something, of no known type


def read_file(path: str, limit: int) -> bytes | None:
    """A regular file's bytes, or None if it is something else or over the limit."""
    with open(path, "rb", 0, opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
        found = os.fstat(file.fileno())
        return file.readall() if stat.S_ISREG(found.st_mode) and found.st_size <= limit else None


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def locate(path: str | os.PathLike[str]) -> str:
    """The real place of a path's last part, which may itself be a link."""
    folder, name = os.path.split(path)
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))
