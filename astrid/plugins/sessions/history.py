"""The `search_history` tool: this session's whole log, and this project's other sessions."""

import re
from datetime import date
from functools import partial
from sqlite3 import Connection

from astrid.guard.action import Action, Output, Running
from astrid.plugins.sessions.store import SearchHit, search
from astrid.protocol.errors import ToolError
from astrid.protocol.events import Entry, Remark
from astrid.protocol.text import valid
from astrid.runtime.context import AgentContext, SessionContext
from astrid.runtime.timeline import current_timeline
from astrid.storage.schema import HISTORY_TITLE_PREFIX, text_of

HITS_SHOWN = 15  # of this session, and again of the others
PAGE_SHARE = 5  # a page has one character for this many of a result's bytes, so that it fits in any script
_NO_BODY = Remark("")


def search_history(agent: AgentContext, query: str, message_id: str, offset: int) -> Action:
    if not (asked := message_id or query.strip()):
        raise ToolError("Give `query` to search, or `id` to read a message.")
    run = partial(_read, agent, message_id, offset) if message_id else partial(_search, agent.session, query)
    return Action(HISTORY_TITLE_PREFIX + asked[:200], (), run)


async def _search(session: SessionContext, query: str, _: Running) -> Output:
    find = partial(search, session.database, query, one_each=False, limit=HITS_SHOWN + 1)
    own = await find(session=session.id, among=_in_force)
    others = await find(
        workspace=session.project.root,
        among=lambda db, other: set() if other == session.id else _in_force(db, other) - _shared(db, other, session.id),
    )
    lines = [*_section("This session", own), *_section("Earlier sessions", others)]
    return Output("\n".join(lines) or "No message holds all of those words. Try fewer.")


def _section(name: str, hits: list[SearchHit]) -> list[str]:
    lines = [f"{h.session.id}:{h.event} ({date.fromtimestamp(h.session.created)}) {h.snippet}" for h in hits]
    more = ["Older ones match too. Add a word to reach them."] if len(hits) > HITS_SHOWN else []
    return [f"{name}, newest first, by id:", *lines[:HITS_SHOWN], *more] if hits else []


async def _read(agent: AgentContext, message_id: str, offset: int, _: Running) -> Output:
    session, named = agent.session, re.fullmatch(r"([0-9a-f]+):([0-9]{1,15})", message_id.strip())
    query = (
        "SELECT body FROM events JOIN sessions ON sessions.id = session "
        "WHERE session = ? AND events.id = ? AND (session = ? OR workspace = ?)"
    )

    def select(db: Connection) -> str:
        if not named or int(named[2]) not in _in_force(db, named[1]):
            return ""
        row = db.execute(query, (*named.groups(), session.log.id, valid(str(session.project.root)))).fetchone()
        return text_of(row[0], session.clean) if row else ""

    if not (text := await session.database.read(select)):
        raise ToolError("This project's history has no such message. Give an id exactly as a search shows it.")
    if offset >= len(text):
        raise ToolError(f"The message has only {len(text)} characters.")
    end = offset + max(1, agent.tool_context.limits.result_bytes // PAGE_SHARE)
    more = f"\n[Of {len(text)} characters. Go on with offset {end}.]" if end < len(text) else ""
    return Output(text[offset:end] + more)


def _in_force(db: Connection, session: str) -> set[int | None]:
    """The ids of the events that no rewind has undone, found without decoding any."""
    rows = db.execute("SELECT agent, id, parent FROM events WHERE session = ? ORDER BY id", (session,))
    return {entry.id for entry in current_timeline([Entry(_NO_BODY, *row) for row in rows])}


def _shared(db: Connection, other: str, own: str) -> set[int | None]:
    """The events that a fork copied between the two, and that are already listed as this session's."""
    query = "SELECT id FROM events a JOIN events b USING (id, time, body) WHERE a.session = ? AND b.session = ?"
    copied: set[int | None] = {event for (event,) in db.execute(query, (other, own))}
    return copied and copied & _in_force(db, own)
