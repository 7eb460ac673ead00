"""A workspace's checkpoint file: its tables, the contents that it holds, and pruning."""

import hashlib
import os
import sqlite3
import stat
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from astrid.config.home import workspace_folder
from astrid.config.settings import CheckpointSettings
from astrid.core.errors import AstridError
from astrid.core.locks import Lock
from astrid.store.checkpoints.states import State, locate, look, read_file, stamp
from astrid.store.damage import identity, is_damage, set_aside

VERSION = 1
# Paths are bytes, as a name need not be UTF-8. `state`, `old` and `new` are packed States.
SCHEMA = """
    CREATE TABLE blobs (digest BLOB NOT NULL UNIQUE, size INTEGER NOT NULL, data BLOB NOT NULL);
    CREATE TABLE manifest (
        tree INTEGER, folder BLOB, name BLOB, stamp BLOB NOT NULL, state BLOB NOT NULL, PRIMARY KEY (tree, folder, name)
    ) WITHOUT ROWID;
    CREATE TABLE steps (
        id INTEGER PRIMARY KEY AUTOINCREMENT, session TEXT NOT NULL, turn INTEGER NOT NULL, call_id TEXT NOT NULL,
        label TEXT NOT NULL, kind TEXT NOT NULL, time REAL NOT NULL, scope BLOB NOT NULL,
        owner TEXT  -- the astrid that has it open
    );
    CREATE INDEX steps_by_session ON steps (session, turn);
    CREATE INDEX open_steps ON steps (owner) WHERE owner IS NOT NULL;
    CREATE TABLE changes (
        id INTEGER PRIMARY KEY AUTOINCREMENT, step INTEGER NOT NULL REFERENCES steps ON DELETE CASCADE,
        turn INTEGER NOT NULL, path BLOB NOT NULL, source TEXT NOT NULL, old BLOB, new BLOB,
        intended BLOB,  -- the digest of what an edit is about to write, or empty if it is about to delete
        undone_by INTEGER  -- a rewind's change, which may be undone in its turn
    );
    CREATE INDEX changes_by_step ON changes (step);
    CREATE TABLE swept AS SELECT CAST(strftime('%s') AS REAL) AS time;
"""
DAY = 24 * 3600
LARGEST_BLOB = 900_000_000  # SQLite takes no value over a gigabyte


def store_path(home: Path, workspace: Path) -> Path:
    return workspace_folder(home, workspace) / "checkpoints.db"


class Store:
    def __init__(self, path: Path, warn: Callable[[str], None] | None = None) -> None:
        """With `warn`, a file that turns out to be damaged is set aside."""
        self.path = path
        self._warn = warn
        self._tolerated = 0
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Turning on WAL does not wait for other processes, so they take turns to open.
        with Lock(path.with_suffix(".lock")):
            self._db = sqlite3.connect(path, timeout=120, isolation_level=None)
            self._identity = identity(path)
            self.run = self._db.execute
            self.run_many = self._db.executemany
            try:
                self._prepare()
            except BaseException as error:
                if _is_damage(error):
                    self._set_aside()
                self.close()
                raise

    @property
    def gone(self) -> bool:
        """Whether any astrid has set it aside."""
        return identity(self.path) != self._identity

    def _set_aside(self) -> None:
        if self._warn and not self.gone:
            self._warn(f"{set_aside(self.path)} Changes to files before now cannot be rewound.")

    def _prepare(self) -> None:
        (version,) = self.run("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise AstridError(f"{self.path} was written by a newer astrid. Upgrade astrid to use it.")
        self._db.executescript("PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON;")
        if not version:
            self._db.executescript(
                "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL;"
                f"BEGIN; {SCHEMA} PRAGMA user_version = {VERSION}; COMMIT;"
            )
        self.run("PRAGMA journal_size_limit = 8000000")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            with self._db:
                self.run("BEGIN IMMEDIATE")
                yield
        except Exception as error:
            if _is_damage(error):
                with Lock(self.path.with_suffix(".lock")):
                    self._set_aside()
            raise

    def close(self) -> None:
        self._db.close()

    def put(self, data: bytes) -> bytes:
        digest = hashlib.sha256(data).digest()
        if self.size_of(digest) is None:
            self.run("INSERT INTO blobs VALUES (?, ?, ?)", (digest, len(data), zlib.compress(data, 1)))
        return digest

    def get(self, digest: bytes) -> bytes:
        if row := self.run("SELECT data FROM blobs WHERE digest = ?", (digest,)).fetchone():
            return zlib.decompress(row[0])
        raise FileNotFoundError(0, "its checkpoint has been pruned")

    def size_of(self, digest: bytes) -> int | None:
        row = self.run("SELECT size FROM blobs WHERE digest = ?", (digest,)).fetchone()
        return int(row[0]) if row else None

    def hold(self, path: str, found: os.stat_result, limit: int) -> State | None:
        """Keep the contents of what was found at a path, if that can be done."""
        if stat.S_ISDIR(found.st_mode):
            return State(found.st_mode)
        data = None
        try:
            if stat.S_ISLNK(found.st_mode):
                data = os.readlink(os.fsencode(path))
            elif stat.S_ISREG(found.st_mode):
                data = read_file(path, min(limit, LARGEST_BLOB))
        except FileNotFoundError:
            return None
        except OSError:
            pass
        if data is None:
            return State(found.st_mode, False, stamp(found) if stat.S_ISREG(found.st_mode) else b"")
        return State(found.st_mode, True, self.put(data))

    def capture(self, path: str, limit: int = LARGEST_BLOB) -> State | None:
        """Hold a path as it is now. What lies behind a link is at some other path."""
        found = look(path) if locate(path) == path else None
        return found and self.hold(path, found, limit)

    def prune(self, settings: CheckpointSettings) -> bool:
        """Quick when nothing is due. Says whether steps had to go for lack of room."""
        (swept,) = self.run("SELECT time FROM swept").fetchone()
        if time.time() - swept < DAY and self._size() <= max(settings.store_bytes, self._tolerated):
            return False
        self.run("DELETE FROM steps WHERE owner IS NULL AND time < ?", (time.time() - settings.keep_days * DAY,))
        self.sweep()
        older = self.run(
            "SELECT id FROM steps WHERE owner IS NULL"
            " AND (session, turn) != (SELECT session, turn FROM steps ORDER BY id DESC LIMIT 1) ORDER BY id"
        ).fetchall()
        dropped = 0
        while dropped < len(older) and self._size() > settings.store_bytes * 0.9:
            batch = older[dropped : dropped + len(older) // 8 + 1]
            self.run_many("DELETE FROM steps WHERE id = ?", batch)
            self.sweep()
            dropped += len(batch)
        self._tolerated = self._size() * 11 // 10  # what cannot shrink is not swept again at every step
        return dropped > 0

    def sweep(self) -> None:
        self.run(
            "DELETE FROM blobs WHERE digest IN (SELECT digest FROM blobs EXCEPT SELECT substr(state, 4) FROM manifest"
            " EXCEPT SELECT substr(old, 4) FROM changes EXCEPT SELECT substr(new, 4) FROM changes)"
        )
        self.run("UPDATE swept SET time = ?", (time.time(),))

    def _size(self) -> int:
        pages, free, size = (
            self.run(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
        )
        return int((pages - free) * size)


def _is_damage(error: BaseException) -> bool:
    return is_damage(error) or isinstance(error, zlib.error)


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, zlib.error, OSError) as error:
        way_out = (
            "If it is still there, move it aside"
            if _is_damage(error)
            else "Free some disk space or check its permissions"
        )
        raise AstridError(f"Cannot keep checkpoints in {path}: {error}. {way_out}, then try again.") from error


def forget_session(home: Path, workspace: Path, session_id: str) -> None:
    """Drop a session's checkpoints and the contents that only they held. Blocks, so call it from a thread."""
    path = store_path(home, workspace)
    if not path.exists():
        return
    with explained(path), closing(Store(path)) as store, store.transaction():
        dropped = store.run("DELETE FROM steps WHERE session = ?", (session_id,)).rowcount
        if not store.run("SELECT 1 FROM steps").fetchone():
            dropped += store.run("DELETE FROM manifest").rowcount
        if dropped:  # a sweep reads the whole manifest
            store.sweep()
