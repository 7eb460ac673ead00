"""Searches the stored sessions, exports them as Markdown, and deletes them with their files."""

import contextlib
import re
import time
from collections.abc import Callable, Container, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from sqlite3 import Connection

import msgspec

from astrid.config.home import workspace_folder
from astrid.protocol.errors import SessionBusyError
from astrid.protocol.events import MAIN, Entry, Event, Outcome, Remark, Rewound
from astrid.protocol.messages import Diff, Notice, Prefix, Reasoning, Reply, Text, ToolCall, ToolResult, UserMessage
from astrid.protocol.text import fenced, literal, valid
from astrid.storage.database import Database
from astrid.storage.prompt_history import forget_prompts
from astrid.storage.schema import (
    QUERY_LENGTH,
    SESSION_COLUMNS,
    WORD_GAP,
    SessionInfo,
    decode_event,
    index,
    session_folder,
    spaced,
    workspace_key,
)
from astrid.storage.sessions import SqliteEventStore, claimed, is_open
from astrid.util.files import remove_folder

# Cleanup matches exact names, because ASTRID_HOME may be a folder that holds other things too.
_SESSIONS = f"sessions/{'[0-9a-f]' * 12}"
_OWN_CACHES = ("cache/models", "cache/front-matter", "workspaces/*/cache")  # the last is from before home layers
_DAMAGED = "astrid.damaged-*.db"
_DELETED_AT_ONCE = 50  # each holds a file open, and other astrids wait for the transaction
_NOT_FULLY_INDEXED = "SELECT id FROM sessions WHERE indexed < (SELECT max(id) FROM events WHERE session = sessions.id)"
_MATCHES = """
    SELECT passages.id, session, event FROM words
    CROSS JOIN passages ON passages.id = words.rowid CROSS JOIN sessions ON sessions.id = session
    WHERE words MATCH ?1 AND (?2 IS NULL OR workspace = ?2) AND (?3 IS NULL OR session = ?3) ORDER BY words.rowid DESC
"""


class SearchHit(msgspec.Struct, frozen=True):
    session: SessionInfo
    event: int  # its id, or 0 for the title
    snippet: str


async def search(
    database: Database,
    query: str,
    *,
    workspace: Path | None = None,
    session: str | None = None,
    one_each: bool = True,
    limit: int = 50,
    among: Callable[[Connection, str], Container[int | None]] | None = None,
) -> list[SearchHit]:
    """The titles, and then the messages, that hold every word; newest first. `one_each` gives one hit per session.

    `among` gives the ids of a session's events that may be found.
    """
    words = [word for word in valid(query[:QUERY_LENGTH]).replace("\0", " ").split() if any(map(str.isalnum, word))]
    if not words:
        return []
    scope = (workspace and workspace_key(workspace), session)

    def find(db: Connection) -> list[SearchHit]:
        hits: dict[str | int, SearchHit] = {}
        wanted = among and cache(partial(among, db))
        for column in ("title", "text"):
            for passage, owner, event in db.execute(_MATCHES, (f"{column}: ({_expression(words)})", *scope)):
                if len(hits) == limit:
                    break
                if wanted and event not in wanted(owner):
                    continue
                if (key := owner if one_each else passage) not in hits:
                    info = db.execute(f"SELECT {SESSION_COLUMNS} FROM sessions WHERE id = ?", (owner,)).fetchone()
                    (text,) = db.execute(f"SELECT {column} FROM words WHERE rowid = ?", (passage,)).fetchone()
                    hits[key] = SearchHit(SessionInfo.of(info), event, _snippet(text.replace(WORD_GAP, ""), words))
        return list(hits.values())

    while True:
        replaced = database.replaced
        for (stale,) in await database.read(lambda db: db.execute(_NOT_FULLY_INDEXED).fetchall()):
            await database.write(partial(index, session=stale, redact=database.redact))
        hits = await database.read(find)
        if database.replaced == replaced:  # a salvage leaves sessions to be indexed again
            return hits


def _expression(words: list[str]) -> str:
    """In quotes, nothing is an operator. The last word may be unfinished."""
    phrases = " ".join('"' + spaced(word).replace('"', '""') + '"' for word in words)
    return f"{phrases}*" if re.search(r"[^\W_]{2}$", words[-1]) else phrases


def _snippet(text: str, words: list[str]) -> str:
    found = re.search("|".join(map(re.escape, words)), text, re.IGNORECASE)
    start = max(0, found.start() - 40) if found else 0
    before, after = "…" if start else "", "…" if len(text) > start + 160 else ""
    return before + " ".join(text[start : start + 160].split()) + after


async def last_exchange(log: SqliteEventStore) -> tuple[str, str]:
    """The user's latest message and the latest answer to it, without reading the whole log."""

    def select(db: Connection) -> tuple[str, str]:
        answer = ""
        query = "SELECT body FROM events WHERE session = ? AND agent = ? ORDER BY id DESC"
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):  # resuming the session reports it
            for (body,) in db.execute(query, (log.id, MAIN)):
                match event := decode_event(body):
                    case Reply():
                        answer = answer or event.text
                    case UserMessage():
                        return event.text, answer
        return "", answer

    return await log.database.read(select)


async def delete_sessions(database: Database, sessions: Sequence[SessionInfo], also: Callable[..., None]) -> list[str]:
    """Returns the ids of those that stay because they are open.

    `also(home, workspace, *ids)` deletes what others store about them. If it raises, those sessions stay.
    """
    busy: list[str] = []

    def delete(db: Connection, workspace: str, batch: list[str]) -> None:
        with contextlib.ExitStack() as claims:
            ids = []
            for session_id in batch:
                try:
                    claims.enter_context(claimed(database.home, session_id))
                    ids.append(session_id)
                except SessionBusyError:
                    busy.append(session_id)
            db.execute("PRAGMA secure_delete = ON")
            db.executemany("DELETE FROM sessions WHERE id = ?", zip(ids))
            also(database.home, Path(workspace), *ids)
            forget_prompts(database.home, ids)
            for session_id in ids:
                remove_folder(session_folder(database.home, session_id))

    for workspace in dict.fromkeys(info.workspace for info in sessions):
        own = list(dict.fromkeys(info.id for info in sessions if info.workspace == workspace))
        for start in range(0, len(own), _DELETED_AT_ONCE):
            await database.write(partial(delete, workspace=workspace, batch=own[start : start + _DELETED_AT_ONCE]))
    return busy


async def purge(database: Database) -> None:
    """Removes the words of deleted sessions from the index. Until then they are in the file, though never found."""
    await database.write(lambda db: db.execute("INSERT INTO words (words) VALUES ('optimize')").close())


def clean_up_files(home: Path, remaining: Sequence[SessionInfo], days: int) -> bool:
    """Deletes the folders of sessions that are gone, dead sockets, and caches that can be made again. Blocks.

    Returns False if the caches had to stay, because an open session may be using them.
    """
    before = time.time() - max(days, 1) * 86_400  # a session holds no lock until its first message

    def folders(*patterns: str) -> list[Path]:
        found = (path for pattern in patterns for path in home.glob(pattern))
        return [path for path in found if path.is_dir() and not path.is_symlink()]

    def unused(pattern: str) -> list[Path]:
        return [folder for folder in folders(pattern) if folder.stat().st_mtime < before]

    for token in home.glob("run/*.token"):  # a killed astrid leaves it, and its socket
        with contextlib.suppress(SessionBusyError), claimed(home, token.stem):
            token.with_suffix(".sock").unlink(missing_ok=True)
            token.unlink(missing_ok=True)
    saved = {info.id for info in remaining}
    set_aside = any(home.glob(_DAMAGED))  # it may hold the session of a folder that seems to have none
    for folder in unused(_SESSIONS):
        if folder.name not in saved and not set_aside:
            with contextlib.suppress(SessionBusyError), claimed(home, folder.name):
                remove_folder(folder)
    if any(is_open(home, lock.parent.name) for lock in home.glob(f"{_SESSIONS}/lock")):
        return False
    used = {workspace_folder(home, Path(info.workspace)) for info in remaining}
    layers = [folder for folder in folders("workspaces/*/home") if folder.parent not in used]
    for folder in (*layers, *unused("workspaces/*/capsules/*"), *folders(*_OWN_CACHES)):
        remove_folder(folder)
    return True


def set_aside_files(home: Path) -> list[Path]:
    """The files that astrid set aside. Cleanup never deletes them."""
    patterns = ("workspaces/*/aside/*/*", "workspaces/*/checkpoints.damaged-*.db", _DAMAGED)
    return sorted(path for pattern in patterns for path in home.glob(pattern))


def as_markdown(title: str, entries: list[Entry]) -> str:
    calls: dict[str, ToolCall] = {}
    parts = [f"# {literal(title)}", *(part for entry in entries for part in _markdown_blocks(entry.event, calls))]
    return "\n\n".join(parts) + "\n"


def _markdown_blocks(event: Event, calls: dict[str, ToolCall]) -> Iterator[str]:
    match event:
        case UserMessage():
            yield from ("## User", event.text, "## astrid")
        case Reply():
            calls.update((call.id, call) for call in event.calls)
            yield from (_quoted(block.text) for block in event.blocks if isinstance(block, Reasoning) and block.text)
            yield from (block.text for block in event.blocks if isinstance(block, Text))
        case ToolResult():
            status = "" if event.status == "ok" else f" ({event.status})"
            yield f"**{literal(calls[event.call_id].name)}** {literal(event.title)}{status}"
            yield fenced(event.details.hunks, "diff") if isinstance(event.details, Diff) else fenced(event.content)
        case Prefix():
            yield f"*Model: {literal(event.model)}*"
        case Notice():
            yield f"*Notice from {literal(event.source)}*"
        case Outcome():
            yield from (f"*{literal(text)}*" for text in (event.reason, event.receipt and event.receipt.text) if text)
        case Remark(text=text) | Rewound(text=text):
            yield f"*{literal(text)}*"


def _quoted(text: str) -> str:
    return "\n".join(f"> {line}" for line in text.splitlines())
