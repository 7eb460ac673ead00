"""The session database's tables, and how events, spending and the full-text index are stored in them."""

import contextlib
import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from sqlite3 import Connection
from typing import Any

import msgspec
from msgspec.structs import replace

from astrid.protocol.events import Entry, Ran, Stored
from astrid.protocol.messages import Notice, Reply, ToolCall, ToolResult, UserMessage
from astrid.protocol.text import valid

_IS_ESTIMATE = """instr(body, CAST('"estimated":true' AS BLOB))"""
# The database's version is the number of these that were applied. Never edit one that was released.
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
    # Without a rowid it has no separate index, whose entries a salvage could take for those of `sessions`.
    """
    CREATE TABLE bookmarks (
        session TEXT PRIMARY KEY, event INTEGER NOT NULL, body BLOB NOT NULL,
        FOREIGN KEY (session, event) REFERENCES events (session, id) ON DELETE CASCADE
    ) WITHOUT ROWID
    """,
    # With `agent`, so that a salvage does not take its entries for those of another index.
    f"CREATE INDEX estimated_events ON events (session, agent) WHERE {_IS_ESTIMATE}",
)
TITLE_LENGTH = 80
WORKTREE_MARK = "worktree"  # a file in a session's folder that names the worktree in which it works
TITLE = 0  # in the index, in place of an event's id
QUERY_LENGTH = 500
HISTORY_TITLE_PREFIX = "history: "  # marks the results of search_history, which are not indexed again
# Chinese and Japanese have no spaces, so an invisible one makes each character a word.
_UNSPACED, WORD_GAP = "[\u3040-\u30ff\u3400-\u9fff]", "\u200b"
# A copy of the spending table is kept outside the database, so that damage to the database resets no budget.
_SPENDING_COPY = "spending.msgpack"


class SessionInfo(msgspec.Struct, frozen=True):
    id: str
    workspace: str
    title: str
    branch: str
    created: float
    updated: float
    cost_usd: float | None
    schedule: str  # the job that started it, if one did
    estimated: bool = False  # part of the cost is astrid's estimate

    @classmethod
    def of(cls, row: tuple[Any, ...]) -> "SessionInfo":
        return replace(cls(row[0], os.fsdecode(row[1]), *row[2:]), estimated=bool(row[-1]))


WorkspaceKey = str | bytes
_HAS_ESTIMATE = f"EXISTS (SELECT 1 FROM events WHERE session = sessions.id AND {_IS_ESTIMATE})"
SESSION_COLUMNS = ", ".join([*SessionInfo.__struct_fields__[:-1], _HAS_ESTIMATE])
_SELECT = "SELECT body, agent, id, parent, time FROM events WHERE session = ?"  # as in `Entry`
SELECT_EVENTS = f"{_SELECT} ORDER BY id"
SELECT_EVENTS_AMONG = f"{_SELECT} AND id IN (SELECT value FROM json_each(?)) ORDER BY id"
SELECT_EVENTS_AFTER = f"{_SELECT} AND id > ? ORDER BY id"
_OLD_ADVICE = "\n\nFind the cause before you try again."
_OLD_NOTICE_KINDS = {
    "plan approval": "plan_approval",
    "interruption": "interruption",
    "a command that the user ran": "shown_elsewhere",
    "rewind": "shown_elsewhere",
}


@cache
def _decoder() -> msgspec.json.Decoder[Stored]:
    """Made on first use, as a new session's launch has no need of it."""
    return msgspec.json.Decoder(Stored)


def decode_event(body: bytes) -> Stored:
    """An event from before `kind`, `user_reason` and `advice_length` were stored gets them from its wording."""
    event = _decoder().decode(body)
    if isinstance(event, ToolResult):
        text = event.content
        if event.status == "denied" and event.user_reason is None and text.startswith("The user denied this call. "):
            event = replace(event, user_reason=text.partition("Their reason: ")[2])
        if not event.advice_length and text.endswith(_OLD_ADVICE):
            return replace(event, advice_length=len(_OLD_ADVICE))
    elif isinstance(event, Notice) and event.kind == "news":
        kind = "attachment" if event.source.startswith("attachment ") else _OLD_NOTICE_KINDS.get(event.source)
        return replace(event, kind=kind) if kind else event
    return event


def is_json(body: bytes) -> bool:
    """Tells an event that a newer astrid wrote, which is still JSON, from a damaged one."""
    try:
        msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeError):
        return False
    return True


def insert_events(db: Connection, session: str, entries: list[Entry]) -> None:
    rows = [(session, it.id, it.parent, it.agent, it.time, msgspec.json.encode(it.event)) for it in entries]
    db.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)", rows)


def workspace_key(workspace: Path) -> WorkspaceKey:
    """How the database names a workspace: as text, or as bytes if its path is not UTF-8."""
    return text if valid(text := str(workspace)) == text else bytes(workspace)


def session_folder(home: Path, session_id: str) -> Path:
    """Holds what is too big for the database. It is deleted with the session."""
    return home / "sessions" / session_id


def add_spending(db: Connection, home: Path, workspace: WorkspaceKey, usd: float, tokens: int) -> None:
    db.execute(
        "INSERT INTO spending VALUES (?1, ?2, ?3) "
        "ON CONFLICT (workspace) DO UPDATE SET usd = usd + ?2, tokens = tokens + ?3",
        (workspace, usd, tokens),
    )
    totals = msgspec.msgpack.encode(db.execute("SELECT * FROM spending").fetchall())
    # Written in place and not synced, as it is only a backup. The transaction keeps other writers out.
    with (
        contextlib.suppress(OSError),
        open(os.open(home / _SPENDING_COPY, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file,
    ):
        file.write(totals)
        file.truncate()


def copied_spending(home: Path) -> list[tuple[WorkspaceKey, float, int]]:
    with contextlib.suppress(OSError, ValueError, TypeError, msgspec.DecodeError):
        return [(key, usd, tokens) for key, usd, tokens in msgspec.msgpack.decode((home / _SPENDING_COPY).read_bytes())]
    return []


def index(db: Connection, session: str, redact: Callable[[str], str]) -> None:
    """Indexes a session's current title, and the events that are not indexed yet."""
    for title, done in db.execute("SELECT title, indexed FROM sessions WHERE id = ?", (session,)).fetchall():
        db.execute("DELETE FROM passages WHERE session = ? AND event = ?", (session, TITLE))
        _add(db, session, TITLE, redact(title), "")
        last = done
        for last, body in db.execute("SELECT id, body FROM events WHERE session = ? AND id > ?", (session, done)):
            known = db.execute("SELECT 1 FROM passages WHERE session = ? AND event = ?", (session, last)).fetchone()
            if not known and (text := text_of(body, redact)):
                _add(db, session, last, "", text)
        db.execute("UPDATE sessions SET indexed = ? WHERE id = ?", (last, session))


def copy_index(db: Connection, source: str, copy: str) -> None:
    """For a fork. Indexing it afresh could happen in a process that cannot redact its project's secrets."""
    query = "SELECT event, title, text FROM passages CROSS JOIN words ON words.rowid = passages.id WHERE session = ?"
    for event, title, text in db.execute(query, (source,)).fetchall():
        _add(db, copy, event, title.replace(WORD_GAP, ""), text.replace(WORD_GAP, ""))


def check_index(db: Connection) -> None:
    """Raises SQLite's error for damage unless the index agrees with its texts."""
    db.execute("INSERT INTO words (words) VALUES ('integrity-check')")


def _add(db: Connection, session: str, event: int, title: str, text: str) -> None:
    passage = db.execute("INSERT INTO passages (session, event) VALUES (?, ?)", (session, event)).lastrowid
    db.execute("INSERT INTO words (rowid, title, text) VALUES (?, ?, ?)", (passage, spaced(title), spaced(text)))


def text_of(body: bytes, redact: Callable[[str], str]) -> str:
    with contextlib.suppress(msgspec.DecodeError, UnicodeError):  # one damaged session must not stop every search
        match event := decode_event(body):
            case UserMessage() | Notice(authority=False):
                return redact(event.text)
            case Reply():
                calls = (_call_text(call) for call in event.calls if call.meant != "search_history")
                return redact("\n".join(filter(None, [event.text, *calls])))
            case Ran():
                return redact(f"{event.command}\n{event.output}")
            case ToolResult() if not event.title.startswith(HISTORY_TITLE_PREFIX):  # redacted by the gate
                return f"{event.title}\n{event.content}"
    return ""


def _call_text(call: ToolCall) -> str:
    """With JSON's escapes undone, as they would hide words from the index and secrets from the redactor."""

    def flat(value: object) -> str:
        if isinstance(value, dict):
            value = list(value.values())
        return "\n".join(map(flat, value)) if isinstance(value, list) else str(value)

    try:
        return f"{call.name} {flat(msgspec.json.decode(call.arguments))}"
    except (msgspec.DecodeError, RecursionError):
        return ""


def spaced(text: str) -> str:
    return text if text.isascii() else re.sub(_UNSPACED, rf"{WORD_GAP}\g<0>{WORD_GAP}", text)
