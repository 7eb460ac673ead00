"""Sessions on this machine: their events in SQLite, their files and locks, and finding them."""

import asyncio
import contextlib
import os
import shlex
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from sqlite3 import Connection

import msgspec

from astrid.protocol.errors import AstridError, SessionBusyError, UsageError
from astrid.protocol.events import MAIN, Entry, Outcome, Spent, Stored
from astrid.protocol.messages import Reply, ToolResult, Usage, UserMessage
from astrid.protocol.text import valid
from astrid.storage import schema
from astrid.storage.damage import DamageError
from astrid.storage.database import Database
from astrid.storage.protocols import BlobStore, Bookmark, EventStore, Lease
from astrid.storage.schema import SESSION_COLUMNS, TITLE_LENGTH, SessionInfo, session_folder, workspace_key
from astrid.util.files import Lock, write_atomically

_CLAIM_TRIES, _CLAIM_PAUSE_SECONDS = 20, 0.05
# The session's row is kept current, so that listing sessions reads no events.
_UPDATE_SESSION = """
    INSERT INTO sessions VALUES (?1, ?2, ?3, ?4, ?5, ?5, ?6, ?7, 0) ON CONFLICT (id) DO UPDATE
    SET title = coalesce(nullif(title, ''), ?3), branch = ?4, cost_usd = cost_usd + ?6,
        workspace = coalesce(nullif(workspace, ''), ?2),
        -- A scheduled wake-up of an old session must not make it the one that --continue picks.
        updated = CASE WHEN ?7 != '' AND schedule = '' THEN updated ELSE ?5 END
"""


class FileLease(Lease):
    """A lock on a file, which the system releases when the process ends."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock: Lock | None = None

    def acquire(self) -> bool:
        if not self._lock:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(BlockingIOError):
                self._lock = Lock(self._path, wait=False)
        return bool(self._lock)

    def release(self) -> None:
        if lock := self._lock:
            self._lock = None
            lock.close()


class FileBlobStore(BlobStore):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put(self, name: str, data: bytes) -> Path:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(self._folder / name, data, 0o600)
        return self._folder / name


def new_id() -> str:
    return os.urandom(6).hex()


def is_open(home: Path, session_id: str) -> bool:
    """Whether some process holds the session's lease."""
    with contextlib.suppress(SessionBusyError), claimed(home, session_id):
        return False
    return True


def _acquire(lease: Lease, session_id: str) -> None:
    if not lease.acquire():
        raise SessionBusyError(
            f"Session {session_id} is open in another astrid. Close that one, or add --fork to go on in a copy."
        )


@contextlib.contextmanager
def claimed(home: Path, session_id: str) -> Iterator[None]:
    _acquire(lease := FileLease(session_folder(home, session_id) / "lock"), session_id)
    try:
        yield
    finally:
        lease.release()


class SqliteEventStore(EventStore):
    def __init__(self, database: Database, session_id: str, workspace: Path, schedule: str = "") -> None:
        self.id = session_id
        self.folder = session_folder(database.home, session_id)
        self.database = database
        self._workspace = workspace_key(workspace)
        self._last = 0  # the id of the latest event that was read or written
        self._replaced = database.replaced  # as of the last read from the bookmark
        self._schedule = schedule
        self.title = ""  # the user may give one before the first event
        self._lease = FileLease(self.folder / "lock")

    async def claim(self) -> None:
        """Acquires the lease. It retries, as a child of an astrid that was just killed may hold the lock briefly."""
        for _ in range(_CLAIM_TRIES):
            if await self.database.read(lambda _: self._lease.acquire()):
                return
            await asyncio.sleep(_CLAIM_PAUSE_SECONDS)
        await self.database.read(lambda _: _acquire(self._lease, self.id))

    def release(self) -> None:
        self._lease.release()

    def blobs(self, folder: Path) -> BlobStore:
        return FileBlobStore(folder)

    async def read(self) -> list[Entry]:
        return await self.database.read(lambda db: self._select(db, schema.SELECT_EVENTS))

    async def read_from_bookmark(self, made_by: str) -> tuple[Bookmark | None, list[Entry]]:
        def select(db: Connection) -> tuple[Bookmark | None, list[Entry]]:
            self._replaced = self.database.replaced
            if (bookmark := self._bookmark(db)) and bookmark.made_by == made_by:
                ids = bookmark.entries
                entries = self._select(db, schema.SELECT_EVENTS_AMONG, msgspec.json.encode(ids).decode())
                if len(entries) == len(ids):
                    return bookmark, entries + self._select(db, schema.SELECT_EVENTS_AFTER, ids[-1])
            return None, self._select(db, schema.SELECT_EVENTS)

        return await self.database.read(select)

    async def set_bookmark(self, bookmark: Bookmark) -> None:
        def store(db: Connection) -> None:
            if self._replaced == self.database.replaced:  # or a salvage may have changed what it was made from
                row = (self.id, bookmark.entries[-1], msgspec.json.encode(bookmark))
                db.execute("INSERT OR REPLACE INTO bookmarks VALUES (?, ?, ?)", row)

        await self.database.write(store)

    async def append(
        self, agent: str, parent: int | None, events: Sequence[Stored], branch: str, at: float | None
    ) -> list[Entry]:
        def insert(db: Connection) -> list[Entry]:
            _acquire(self._lease, self.id)
            now = at or time.time()
            (last,) = db.execute("SELECT coalesce(max(id), 0) FROM events WHERE session = ?", (self.id,)).fetchone()
            found = db.execute("SELECT 1 FROM events WHERE session = ? AND id = ?", (self.id, parent)).fetchone()
            if last < self._last or (parent and not found):
                raise AstridError(f"{self.database.path} has lost the end of session {self.id}. Resume it to go on.")
            ids = range(last + 1, last + 1 + len(events))
            parents = [parent, *ids[:-1]]
            entries = [Entry(event, agent, n, up, now) for event, n, up in zip(events, ids, parents, strict=True)]
            usage = sum((event.usage for event in events if isinstance(event, Reply | Spent)), Usage())
            said = next((event.text for event in events if isinstance(event, UserMessage)), "")
            title = self.title = self.title or self._as_title(said)
            db.execute(_UPDATE_SESSION, (self.id, self._workspace, title, branch, now, usage.cost_usd, self._schedule))
            schema.insert_events(db, self.id, entries)
            # Indexed now, because a later search may run in a process that does not know this project's secrets.
            if agent == MAIN and any(isinstance(event, UserMessage | Outcome) for event in events):
                schema.index(db, self.id, self.database.redact)
            if usage.tokens:  # last, as the copy that it writes is not rolled back
                schema.add_spending(db, self.database.home, self._workspace, usage.cost_usd or 0, usage.tokens)
            return entries

        # The reply or the outcome that follows a result syncs it too. A call whose result a power cut took is
        # answered as interrupted, as it would be had the cut come a moment sooner.
        entries = await self.database.write(insert, synced=not all(isinstance(it, ToolResult) for it in events))
        self._last = entries[-1].id or 0
        return entries

    async def rename(self, text: str) -> str:
        if not (title := self._as_title(valid(text))):
            raise UsageError("The title is empty. Say what to call the session.")
        self.title = title

        def update(db: Connection) -> None:
            db.execute("UPDATE sessions SET title = ? WHERE id = ?", (title, self.id))
            schema.index(db, self.id, self.database.redact)

        await self.database.write(update)
        return title

    async def workspace_total(self) -> tuple[float, int]:
        query = "SELECT usd, tokens FROM spending WHERE workspace = ?"
        return await self.database.read(lambda db: db.execute(query, (self._workspace,)).fetchone() or (0.0, 0))

    async def fork(self) -> "SqliteEventStore":
        """A new session that starts with a copy of these events."""
        copy = SqliteEventStore(self.database, new_id(), Path(os.fsdecode(self._workspace)))

        def duplicate(db: Connection) -> None:
            db.execute(
                "INSERT INTO sessions SELECT ?1, ?2, '(fork) ' || title, branch, ?3, ?3, cost_usd, '', indexed "
                "FROM sessions WHERE id = ?4",
                (copy.id, self._workspace, time.time(), self.id),
            )
            db.execute(
                "INSERT INTO events SELECT ?, id, parent, agent, time, body FROM events WHERE session = ?",
                (copy.id, self.id),
            )
            db.execute(
                "INSERT INTO bookmarks SELECT ?, event, body FROM bookmarks WHERE session = ?", (copy.id, self.id)
            )
            schema.copy_index(db, self.id, copy.id)

        await self.database.write(duplicate)
        return copy

    def _bookmark(self, db: Connection) -> Bookmark | None:
        for (body,) in db.execute("SELECT body FROM bookmarks WHERE session = ?", (self.id,)):
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):  # damaged, or another version's
                return msgspec.json.decode(body, type=Bookmark)
        return None

    def _select(self, db: Connection, query: str, *values: object) -> list[Entry]:
        for (title,) in db.execute("SELECT title FROM sessions WHERE id = ?", (self.id,)):
            self.title = title
        try:
            rows = db.execute(query, (self.id, *values))  # one at a time, or a long log is in memory twice
            entries = [Entry(schema.decode_event(body), agent, n, up, at) for body, agent, n, up, at in rows]
        except (msgspec.DecodeError, UnicodeError) as error:
            if not all(schema.is_json(body) for body, *_ in db.execute(schema.SELECT_EVENTS, (self.id,))):
                raise DamageError("an event cannot be read") from error
            raise AstridError(f"Session {self.id} cannot be read ({error}). Upgrade astrid to open it.") from error
        self._last = max(self._last, entries[-1].id or 0) if entries else self._last
        return entries

    def _as_title(self, text: str) -> str:
        """Redacted before it is cut short, as half a secret would not be recognised."""
        start = text and self.database.redact(text[: 100 * TITLE_LENGTH])
        return " ".join(start[: 10 * TITLE_LENGTH].split())[:TITLE_LENGTH]


async def list_sessions(
    database: Database,
    workspace: Path | None = None,
    limit: int = -1,
    *,
    scheduled: bool = False,
    among: Collection[str] | None = None,
) -> list[SessionInfo]:
    """The newest first. Those that a job started are left out, unless `scheduled`. `among` allows only those ids."""
    query = (
        f"SELECT {SESSION_COLUMNS} FROM sessions WHERE (?1 IS NULL OR workspace = ?1) AND (?3 OR schedule = '') "
        "AND (?4 IS NULL OR id IN (SELECT value FROM json_each(?4))) ORDER BY updated DESC LIMIT ?2"
    )
    ids = None if among is None else msgspec.json.encode(list(among)).decode()
    values = (workspace and workspace_key(workspace), limit, scheduled, ids)
    return await database.read(lambda db: [SessionInfo.of(row) for row in db.execute(query, values)])


async def find_session(database: Database, start: str) -> SessionInfo:
    """The one session whose id starts with `start`."""
    query = f"SELECT {SESSION_COLUMNS} FROM sessions WHERE instr(id, ?) = 1 LIMIT 2"
    rows = await database.read(lambda db: db.execute(query, (valid(start).lower(),)).fetchall())
    if len(rows) != 1 or not start:
        problem = "More than one session's id starts with" if rows else "There is no session"
        raise UsageError(f"{problem} `{start}`. `astrid sessions list --all` shows the ids.")
    return SessionInfo.of(rows[0])


def adopt_command(old: Path | str) -> str:
    word = shlex.quote(str(old))
    if valid(word) != word:  # in the shells' notation for bytes, or it could not be copied from the screen
        word = "$'" + repr(os.fsencode(old) + b'"')[2:-2] + "'"
    return f"`astrid sessions adopt {word}`"
