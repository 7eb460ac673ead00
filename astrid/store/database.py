"""The SQLite file that all astrids share. One thread talks to it, so the event loop never waits on a disk."""

import asyncio
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from astrid.core.errors import AstridError
from astrid.core.locks import Lock

T = TypeVar("T")

# The store's version is the number of these that it has been through. Never edit one that was released.
MIGRATIONS = (
    """
    CREATE TABLE sessions (
        id TEXT PRIMARY KEY, workspace TEXT NOT NULL, title TEXT NOT NULL, branch TEXT NOT NULL,
        created REAL NOT NULL, updated REAL NOT NULL, cost_usd REAL, schedule TEXT NOT NULL DEFAULT '',
        indexed INTEGER NOT NULL DEFAULT 0
    );
    CREATE INDEX sessions_by_workspace ON sessions (workspace, updated);
    CREATE TABLE events (
        session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE, id INTEGER NOT NULL, parent INTEGER,
        agent TEXT NOT NULL, time REAL NOT NULL, body BLOB NOT NULL, UNIQUE (session, id)
    );
    CREATE TABLE passages (
        id INTEGER PRIMARY KEY, session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE, event INTEGER NOT NULL,
        UNIQUE (session, event)
    );
    CREATE VIRTUAL TABLE words USING fts5 (title, text, prefix = 2, columnsize = 0);
    CREATE TRIGGER forget_words AFTER DELETE ON passages BEGIN DELETE FROM words WHERE rowid = old.id; END;
    CREATE TABLE spending (workspace TEXT PRIMARY KEY, usd REAL NOT NULL, tokens INTEGER NOT NULL);
    CREATE TABLE schedules (
        workspace TEXT NOT NULL, name TEXT NOT NULL, session TEXT REFERENCES sessions ON DELETE CASCADE,
        body BLOB NOT NULL, PRIMARY KEY (workspace, name)
    );
    """,
)
DAMAGED = ("SQLITE_NOTADB", "SQLITE_CORRUPT")


class Database:
    def __init__(self, home: Path) -> None:
        self.home = home
        self.path = home / "astrid.db"
        self.warnings: list[str] = []
        self.redact: Callable[[str], str] = str  # for titles and the search index
        self._thread = ThreadPoolExecutor(1, "astrid-store")
        self._connection: sqlite3.Connection | None = None

    async def read(self, query: Callable[[sqlite3.Connection], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._transact, "BEGIN", query)

    async def write(self, change: Callable[[sqlite3.Connection], T]) -> T:
        """One transaction, on the disk when this returns."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._transact, "BEGIN IMMEDIATE", change)

    async def close(self) -> None:
        if connection := self._connection:
            self._connection = None
            await asyncio.get_running_loop().run_in_executor(self._thread, connection.close)
        self._thread.shutdown(wait=False)

    def _transact(self, begin: str, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            self._connection = self._connection or self._open()
            with self._connection as connection:
                connection.execute(begin)
                return work(connection)
        except (sqlite3.Error, OSError) as error:
            way_out = "Move it aside" if _is_damage(error) else "Free some disk space or check its permissions"
            raise AstridError(f"Cannot use {self.path}: {error}. {way_out}, then try again.") from error

    def _open(self) -> sqlite3.Connection:
        # Turning on WAL does not wait for other processes, so they take turns to open.
        with Lock(self.home / "astrid.lock"):
            try:
                return self._connect()
            except sqlite3.DatabaseError as error:
                if not _is_damage(error):
                    raise
            self._set_aside()
            return self._connect()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self.path, timeout=30, isolation_level=None)
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;")
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > len(MIGRATIONS):
            raise AstridError(f"{self.path} was written by a newer astrid. Upgrade astrid to open it.")
        for number, script in enumerate(MIGRATIONS[version:], version + 1):
            connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")
        connection.execute("SELECT 1 FROM sessions LIMIT 1").fetchall()
        return connection

    def _set_aside(self) -> None:
        kept = f"astrid.damaged-{time.time_ns()}.db"
        for file in self.home.glob(f"{self.path.name}*"):
            file.rename(self.home / file.name.replace(self.path.name, kept))
        self.warnings.append(f"{self.path} was damaged. It is kept as {kept}, and a new one has been started.")


def _is_damage(error: Exception) -> bool:
    return getattr(error, "sqlite_errorname", "") in DAMAGED
