"""The SQLite file that all astrid processes share. One thread talks to it, so the event loop never waits on a disk."""

import asyncio
import contextlib
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self, TypeVar

from astrid.protocol.errors import AstridError
from astrid.storage.damage import DamageError, identity, is_damage, set_aside
from astrid.storage.schema import MIGRATIONS
from astrid.util.files import Lock

T = TypeVar("T")


class Database:
    def __init__(self, home: Path, warn: Callable[[str], None] | None = None) -> None:
        """A damaged file is set aside and salvaged. With `warn` the work goes on; without, it then raises."""
        self.home = home
        self.path = home / "astrid.db"
        self.redact: Callable[[str], str] = str  # for titles and the search index
        self.warn = warn
        self.replaced = 0  # how many times the file was replaced by a salvaged one
        self._thread = ThreadPoolExecutor(1, "astrid-store")
        self._connection: sqlite3.Connection | None = None
        self._identity: int | None = None
        self._salvage_file = home / "astrid.salvaging"  # exists from before a file is set aside until it is salvaged
        self._reports: list[str] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def read(self, query: Callable[[sqlite3.Connection], T]) -> T:
        return await self._run("BEGIN", query)

    async def write(self, change: Callable[[sqlite3.Connection], T], synced: bool = True) -> T:
        """One transaction. Unless `synced`, it survives a kill at once, and a power cut only from the next write on."""
        return await self._run("BEGIN IMMEDIATE", change, synced)

    def write_and_close(self, change: Callable[[sqlite3.Connection], T]) -> T:
        """One transaction on the calling thread, which it blocks."""
        try:
            return self._transact("BEGIN IMMEDIATE", change)
        finally:
            self._disconnect()

    async def close(self) -> None:
        if connection := self._connection:
            self._connection = None
            await asyncio.get_running_loop().run_in_executor(self._thread, connection.close)
        self._thread.shutdown(wait=False)

    async def _run(self, begin: str, work: Callable[[sqlite3.Connection], T], synced: bool = True) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, self._transact, begin, work, synced)
        finally:
            while self.warn and self._reports:
                self.warn(self._reports.pop(0))

    def _transact(self, begin: str, work: Callable[[sqlite3.Connection], T], synced: bool = True) -> T:
        try:
            try:
                return self._attempt(begin, work, synced)
            except sqlite3.DatabaseError as error:
                if not is_damage(error):
                    raise
            self._replace()
            self.replaced += 1
            return self._attempt(begin, work, synced)
        except (sqlite3.Error, OSError) as error:
            way_out = "Free some disk space, check its permissions or set ASTRID_HOME to another folder"
            raise AstridError(f"Cannot use {self.path}: {error}. {way_out}, then try again.") from error

    def _attempt(self, begin: str, work: Callable[[sqlite3.Connection], T], synced: bool) -> T:
        connection = self._connection or self._open()
        if self._reports and not self.warn:
            raise AstridError(f"{self._reports.pop()} Try again.")
        connection.execute(f"PRAGMA synchronous = {'FULL' if synced else 'NORMAL'}")
        with connection:
            connection.execute(begin)
            if identity(self.path) != self._identity:
                raise DamageError("another astrid has replaced it")
            return work(connection)

    def _open(self) -> sqlite3.Connection:
        # Turning on WAL does not wait for other processes, so they take turns to open.
        with Lock(self.home / "astrid.lock"):
            if self._salvage_file.exists():  # a kill or a full disk cut a salvage short
                self._salvage(f"{self.path} was damaged.")
            connection = self._connection = sqlite3.connect(self.path, timeout=30, isolation_level=None)
            self._identity = identity(self.path)
            try:
                connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
                self._migrate(connection)
                connection.execute("PRAGMA foreign_keys = ON")
            except BaseException as error:
                if not is_damage(error):  # a damaged file must stay open until it has been set aside
                    self._disconnect()
                raise
            return connection

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _replace(self) -> None:
        with Lock(self.home / "astrid.lock"):
            report = ""
            if self._connection and identity(self.path) == self._identity:
                with contextlib.suppress(sqlite3.DatabaseError):
                    self._connection.execute("BEGIN IMMEDIATE")  # lets a write that is under way finish first
                self._salvage_file.touch()
                report = set_aside(self.path)
            self._disconnect()
            if report:
                self._salvage(report)

    def _salvage(self, report: str) -> None:
        from astrid.storage.salvage import salvage

        damaged = max(self.home.glob("astrid.damaged-*.db"), default=None)
        if self.path.exists() or not damaged:
            self._salvage_file.unlink()
            return
        self._salvage_file.write_bytes(b"")
        with contextlib.closing(sqlite3.connect(self._salvage_file, isolation_level=None)) as connection:
            connection.execute("PRAGMA journal_mode = MEMORY")
            self._migrate(connection)
            outcome = salvage(damaged, connection)
        self._salvage_file.rename(self.path)
        self._reports.append(f"{report} {outcome}")

    def _migrate(self, connection: sqlite3.Connection) -> None:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > len(MIGRATIONS):
            raise AstridError(f"{self.path} was written by a newer astrid. Upgrade astrid to open it.")
        if script := ";".join(MIGRATIONS[version:]):
            connection.executescript(f"BEGIN; {script}; PRAGMA user_version = {len(MIGRATIONS)}; COMMIT;")
