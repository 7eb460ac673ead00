"""The SQLite file that all astrids share. One thread talks to it, so the event loop never waits on a disk."""

import asyncio
import contextlib
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from astrid.core.errors import AstridError
from astrid.core.locks import Lock
from astrid.store.damage import identity, is_damage, set_aside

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


class Database:
    def __init__(self, home: Path, warn: Callable[[str], None] | None = None) -> None:
        """A damaged file is set aside. That is an error, unless it is found on opening and there is a `warn`."""
        self.home = home
        self.path = home / "astrid.db"
        self.redact: Callable[[str], str] = str  # for titles and the search index
        self._thread = ThreadPoolExecutor(1, "astrid-store")
        self._connection: sqlite3.Connection | None = None
        self._identity: int | None = None
        self._warn = warn
        self._gone = f"{self.path} has been set aside or removed. Start astrid again."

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
            return self._attempt(self._connection, begin, work)
        except (sqlite3.Error, OSError) as error:
            way_out = "Free some disk space, check its permissions or set ASTRID_HOME to another folder"
            raise AstridError(f"Cannot use {self.path}: {error}. {way_out}, then try again.") from error

    def _attempt(self, connection: sqlite3.Connection, begin: str, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            with connection:
                connection.execute(begin)
                if identity(self.path) == self._identity:
                    return work(connection)
        except sqlite3.DatabaseError as error:
            if not is_damage(error):
                raise
            with Lock(self.home / "astrid.lock"):
                if identity(self.path) == self._identity:
                    self._gone = f"{set_aside(self.path)} Start astrid again."
        # The new file lacks the start of this session, so there is no going on in it.
        raise AstridError(self._gone)

    def _open(self) -> sqlite3.Connection:
        # Turning on WAL does not wait for other processes, so they take turns to open.
        with Lock(self.home / "astrid.lock"), contextlib.ExitStack() as on_failure:
            connection = sqlite3.connect(self.path, timeout=30, isolation_level=None)
            on_failure.callback(connection.close)
            try:
                self._prepare(connection)
            except sqlite3.DatabaseError as error:
                if not is_damage(error):
                    raise
                report = set_aside(self.path)
            else:
                self._identity = identity(self.path)
                on_failure.pop_all()
                return connection
        if not self._warn:
            raise AstridError(report)
        self._warn(report)
        return self._open()

    def _prepare(self, connection: sqlite3.Connection) -> None:
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;")
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > len(MIGRATIONS):
            raise AstridError(f"{self.path} was written by a newer astrid. Upgrade astrid to open it.")
        for number, script in enumerate(MIGRATIONS[version:], version + 1):
            connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")
        connection.execute("SELECT 1 FROM sessions LIMIT 1").fetchall()
