"""A damaged SQLite file is renamed, and from then on no astrid writes to it."""

import sqlite3
import time
from pathlib import Path


def is_damage(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT)


def identity(path: Path) -> int | None:
    """Changes when the file is set aside, which a connection to it does not notice."""
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None


def set_aside(path: Path) -> str:
    """Hold the lock under which it is opened, and close it only afterwards: closing would write its log into it."""
    kept = f"{path.stem}.damaged-{time.time_ns()}{path.suffix}"
    # The file itself goes last, so that a new one never meets the old one's log.
    for file in sorted(path.parent.glob(f"{path.name}*"), reverse=True):
        file.rename(file.with_name(file.name.replace(path.name, kept)))
    return f"{path} was damaged. It is kept as {kept}, and a new one takes its place."
