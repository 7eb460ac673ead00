"""A workspace's checkpoint database: its schema, its transactions, and the file contents that it holds.

Paths are absolute, and stored as bytes because a name need not be UTF-8. The columns `state`, `old` and `new` hold a
packed `FileState`.
"""

import fcntl
import hashlib
import os
import sqlite3
import stat
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from io import FileIO
from pathlib import Path

from astrid.config.home import workspace_folder
from astrid.plugins.checkpoints.large_files import LargeFiles
from astrid.plugins.checkpoints.types import FileState, unsaved
from astrid.protocol.errors import AstridError
from astrid.storage.damage import identity, is_damage, set_aside
from astrid.util.files import Lock

VERSION = 2

_FIRST = """
    CREATE TABLE blobs (digest BLOB NOT NULL UNIQUE, size INTEGER NOT NULL, data BLOB NOT NULL);
    CREATE TABLE manifest (
        tree INTEGER, folder BLOB, name BLOB, stamp BLOB NOT NULL, state BLOB NOT NULL, PRIMARY KEY (tree, folder, name)
    ) WITHOUT ROWID;
    CREATE TABLE steps (
        id INTEGER PRIMARY KEY AUTOINCREMENT, session TEXT NOT NULL, turn INTEGER NOT NULL, call_id TEXT NOT NULL,
        label TEXT NOT NULL, kind TEXT NOT NULL, time REAL NOT NULL,
        scope BLOB NOT NULL,  -- while it is open: the files of an edit, or the folders that are scanned
        owner TEXT  -- the recorder that has it open
    );
    CREATE INDEX steps_by_session ON steps (session, turn);
    CREATE INDEX open_steps ON steps (owner) WHERE owner IS NOT NULL;
    CREATE TABLE changes (
        id INTEGER PRIMARY KEY AUTOINCREMENT, step INTEGER NOT NULL REFERENCES steps ON DELETE CASCADE,
        turn INTEGER NOT NULL, path BLOB NOT NULL, source TEXT NOT NULL, old BLOB, new BLOB, intended BLOB,
        undone_by INTEGER  -- a rewind's change, which may be undone in its turn
    );
    CREATE INDEX changes_by_step ON changes (step);
    CREATE TABLE swept AS SELECT CAST(strftime('%s') AS REAL) AS time;
"""

_SECOND = """
    -- A large file's row in `blobs` has no data. Its content is these other blobs, in order.
    CREATE TABLE chunks (digest BLOB, position INTEGER, chunk BLOB NOT NULL, PRIMARY KEY (digest, position))
        WITHOUT ROWID;
    -- What the agent changed that no checkpoint holds.
    CREATE TABLE unrecorded (session TEXT, turn INTEGER, name BLOB, reason TEXT, PRIMARY KEY (session, turn, name))
        WITHOUT ROWID;

    ALTER TABLE changes RENAME COLUMN intended TO old_stamp;  -- links `old` to an earlier `new` that was not saved
    ALTER TABLE changes ADD COLUMN open INTEGER NOT NULL DEFAULT 0;  -- the file may still be changing
    ALTER TABLE changes ADD COLUMN depth INTEGER;  -- how far below a folder of build output it lies, if in one
    UPDATE changes SET old_stamp = NULL,
        source = CASE source WHEN 'moved' THEN 'uncertain' WHEN 'command' THEN 'compared' ELSE source END;
    INSERT OR IGNORE INTO unrecorded SELECT session, changes.turn, path, 'ignored folders were not saved at the time'
        FROM changes JOIN steps ON step = steps.id WHERE source = 'ignored';
    DELETE FROM changes WHERE source = 'ignored';
    UPDATE steps SET kind = 'scan' WHERE owner IS NOT NULL AND kind IN ('command', 'job');
    UPDATE changes SET open = 1 WHERE step IN (SELECT id FROM steps WHERE owner IS NOT NULL AND kind != 'scan');

    -- The files as the scanner last saw them.
    ALTER TABLE manifest RENAME TO first_manifest;
    CREATE TABLE manifest (path BLOB PRIMARY KEY, stamp BLOB NOT NULL, state BLOB NOT NULL) WITHOUT ROWID;
    INSERT OR IGNORE INTO manifest SELECT CAST(folder || name AS BLOB), stamp, state FROM first_manifest
        WHERE EXISTS (SELECT 1 FROM steps WHERE kind = 'scan');
    DROP TABLE first_manifest;
    CREATE TABLE scanned AS SELECT coalesce(max(id), 0) AS last_change FROM changes;
    UPDATE swept SET time = 0;
"""

MIGRATIONS = (_FIRST, _SECOND)  # the one at index N leads from version N to N + 1
FILE = "checkpoints.db"
# A larger file is stored in pieces of this size, so that its versions share all that did not change.
CHUNK_BYTES = 128 * 1024
_SAMPLE_BYTES = 4096
_LONG_TRANSACTION_SECONDS = 0.02


def store_path(home: Path, workspace: Path) -> Path:
    return workspace_folder(home, workspace) / FILE


class CheckpointStore:
    """The first write opens a transaction, which lasts until `commit`.

    Content must be committed together with the row that refers to it, or another recorder could delete it as unused.
    """

    def __init__(
        self,
        path: Path,
        warn: Callable[[str], None] | None = None,
        while_waiting: Callable[[], None] = lambda: time.sleep(0.001),
    ) -> None:
        """With `warn`, a damaged file is set aside. `while_waiting` is called until another writer is done."""
        self.path, self._warn, self._while_waiting = path, warn, while_waiting
        self.added_bytes = 0
        self.large = LargeFiles(path.with_name("large-files"))
        self.between_chunks: Callable[[], None] = lambda: None  # may raise, to cancel saving a large file
        self._began: float | None = None
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Writers take this lock first. SQLite's own waiting tries too seldom to get between a busy recorder's batches.
        self._lock = os.open(path.with_suffix(".lock"), os.O_CREAT | os.O_RDWR, 0o600)
        try:
            with self._locked():
                self._db = sqlite3.connect(path, timeout=120, isolation_level=None)
                self._identity = identity(path)
        except BaseException:
            os.close(self._lock)
            raise
        self.query = self._db.execute
        try:
            with self._locked():
                self._migrate()
        except BaseException as error:
            self.abandon(error)
            raise

    @property
    def gone(self) -> bool:
        """Whether this or another astrid has moved the file aside as damaged."""
        return identity(self.path) != self._identity

    @property
    def in_transaction(self) -> bool:
        return self._began is not None

    def write(self, sql: str, values: Sequence[object] | dict[str, object] = ()) -> sqlite3.Cursor:
        self.begin()
        return self._db.execute(sql, values)

    def write_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        self.begin()
        self._db.executemany(sql, rows)

    def begin(self) -> None:
        if self._began is None:
            self._take_lock()
            self._began = time.monotonic()
            self._db.execute("BEGIN IMMEDIATE")

    def commit(self) -> None:
        if self._began is not None:
            self._db.commit()
            self._began = None
            fcntl.flock(self._lock, fcntl.LOCK_UN)

    def commit_if_long(self) -> None:
        """Call it between files in a long loop, so that other recorders get their turn."""
        if self._began is not None and time.monotonic() - self._began > _LONG_TRANSACTION_SECONDS:
            self.commit()

    def abandon(self, error: BaseException) -> None:
        """Close it after a failure, without committing."""
        try:
            with self._locked():
                if _is_damage(error) and self._warn and not self.gone:
                    self._warn(f"{set_aside(self.path)} Changes to files before now cannot be rewound.")
        finally:
            self.close()

    def close(self) -> None:
        self._db.close()
        os.close(self._lock)

    def put(self, data: bytes, compress: bool = True) -> bytes:
        digest = hashlib.sha256(data).digest()
        self.begin()
        if not self.query("SELECT 1 FROM blobs WHERE digest = ?", (digest,)).fetchone():
            packed = zlib.compress(data, 1 if compress and _is_compressible(data) else 0)
            self.write("INSERT INTO blobs VALUES (?, ?, ?)", (digest, len(data), packed))
            self.added_bytes += len(packed)
        return digest

    def read(self, digest: bytes) -> Iterator[bytes]:
        row = self.query("SELECT data FROM blobs WHERE digest = ?", (digest,)).fetchone()
        if not row:
            if self.large.size_of(digest) is None:
                raise FileNotFoundError(0, "its checkpoint was dropped")
            yield from self.large.read(digest)
            return
        if row[0]:
            yield zlib.decompress(row[0])
            return
        for (chunk,) in self.query("SELECT chunk FROM chunks WHERE digest = ? ORDER BY position", (digest,)).fetchall():
            yield from self.read(chunk)

    def get(self, digest: bytes) -> bytes:
        return b"".join(self.read(digest))

    def size_of(self, digest: bytes) -> int | None:
        row = self.query("SELECT size FROM blobs WHERE digest = ?", (digest,)).fetchone()
        return int(row[0]) if row else self.large.size_of(digest)

    def save_path(self, path: str, found: os.stat_result | None, limit: int, compress: bool = True) -> FileState | None:
        """Save what was found at a path, unless it is a file over `limit` or cannot be read."""
        if found is None:
            return None
        try:
            if stat.S_ISDIR(found.st_mode):
                return FileState(found.st_mode)
            if stat.S_ISLNK(found.st_mode):
                return FileState(found.st_mode, True, self.put(os.readlink(os.fsencode(path))))
            if stat.S_ISREG(found.st_mode) and found.st_size <= limit:
                return FileState(found.st_mode, True, self._put_file(path, found.st_size, compress))
        except FileNotFoundError:
            return None
        except OSError:
            pass
        return unsaved(found)

    def size(self) -> int:
        names = ("page_count", "freelist_count", "page_size")
        pages, free, size = (self.query(f"PRAGMA {name}").fetchone()[0] for name in names)
        return int((pages - free) * size) + sum(self.large.sizes().values())

    def _put_file(self, path: str, size: int, compress: bool) -> bytes:
        """It reads no more than `size` bytes, so that a file which keeps growing cannot hold it up."""
        with FileIO(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
            if size <= CHUNK_BYTES:
                return self.put(file.read(size) or b"", compress)
            whole, chunks, length = hashlib.sha256(), [], 0
            while length < size and (data := file.read(min(CHUNK_BYTES, size - length))):
                self.between_chunks()
                whole.update(data)
                chunks.append(self.put(data, compress))
                length += len(data)
        digest = whole.digest()
        if self.write("INSERT OR IGNORE INTO blobs VALUES (?, ?, x'')", (digest, length)).rowcount:
            self.write_many("INSERT INTO chunks VALUES (?, ?, ?)", ((digest, *entry) for entry in enumerate(chunks)))
        return digest

    def _take_lock(self) -> None:
        while True:
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                self._while_waiting()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._take_lock()
        try:
            yield
        finally:
            fcntl.flock(self._lock, fcntl.LOCK_UN)

    def _migrate(self) -> None:
        (version,) = self.query("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise AstridError(f"{self.path} was written by a newer astrid. Upgrade astrid to use it.")
        # SQLite syncs the disk when it empties its log, while a program may be waiting. So it does that seldom.
        self._db.executescript(
            "PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 16000; PRAGMA journal_size_limit = 4000000;"
        )
        if not version:
            self._db.executescript("PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL;")
        self.query("PRAGMA foreign_keys = ON")
        if version < VERSION:
            self._db.executescript(f"BEGIN; {''.join(MIGRATIONS[version:])} PRAGMA user_version = {VERSION}; COMMIT;")


def _is_compressible(data: bytes) -> bool:
    """Compressing media and archives would take most of the time and save nothing."""
    return len(data) <= 4 * _SAMPLE_BYTES or len(zlib.compress(data[-_SAMPLE_BYTES:], 1)) < 0.9 * _SAMPLE_BYTES


def _is_damage(error: BaseException) -> bool:
    return is_damage(error) or isinstance(error, zlib.error)


STORE_ERRORS = (sqlite3.Error, zlib.error, OSError)


def explain(path: Path, error: BaseException) -> AstridError:
    damaged = _is_damage(error)
    way_out = "If it is still there, move it aside" if damaged else "Free some disk space or check its permissions"
    return AstridError(f"Cannot keep checkpoints in {path}: {error}. {way_out}, then try again.")


def is_running(owner: Path) -> bool:
    """Each recorder locks a file beside the store, so that others can tell if it was killed."""
    try:
        if owner.exists():
            Lock(owner, wait=False, shared=True).close()
    except BlockingIOError:
        return True
    return False


def abandoned(store: Path) -> list[Path]:
    return [owner for owner in store.parent.glob("astrid-*.alive") if not is_running(owner)]


_REWRITE = """
    UPDATE {0} SET {1} = CAST(?2 || substr({1}, length(?1) + 1) AS BLOB)
    WHERE {1} = ?1 OR substr({1}, 1, length(?1) + 1) = CAST(?1 || '/' AS BLOB)
"""


def relocate(source: Path, target: Path, old: Path, new: Path) -> str:
    """Move the store at `source` to `target`, or say why it stays. No astrid may have either open."""
    if not source.exists():
        return ""
    try:
        if target.exists():
            with closing(sqlite3.connect(target)) as db:
                if db.execute("SELECT 1 FROM changes").fetchone():
                    return f"Changes from before the move cannot be rewound, as {new} has checkpoints of its own."
        with closing(CheckpointStore(source)) as store:
            for table, column in (("changes", "path"), ("unrecorded", "name")):
                store.write(_REWRITE.format(table, column), (bytes(old), bytes(new)))
            store.write("DELETE FROM manifest")
            store.commit()
    except (sqlite3.Error, AstridError) as error:
        return f"Changes from before the move cannot be rewound, as {source} cannot be used: {error}."
    # Move the database last, so that it is never opened with the target's old write-ahead log.
    for suffix in ("-wal", "-shm", ""):
        part, destination = (path.with_name(path.name + suffix) for path in (source, target))
        if part.exists():
            part.replace(destination)
        else:
            destination.unlink(missing_ok=True)
    return ""
