"""Looks sessions up in the cluster, for showing them. Signatures are not checked, as nothing here is obeyed."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from astrid.config.settings import Settings
from astrid.host.cluster import queue
from astrid.host.cluster.connection import Cluster
from astrid.host.cluster.log import entries_of, read_steps
from astrid.host.cluster.records import SessionRecord
from astrid.protocol.errors import UsageError
from astrid.protocol.events import MAIN, Choices, Entry, Outcome, Spent, Status
from astrid.protocol.messages import Reply, Usage
from astrid.protocol.requests import SessionSummary
from astrid.protocol.text import valid_throughout
from astrid.protocol.updates import Alerts, SessionState, ToolInfo


async def summaries(cluster: Cluster) -> list[SessionSummary]:
    return [_summary(record) for record in await queue.records(cluster)]


async def find_summary(cluster: Cluster, session: str) -> SessionSummary | None:
    """By its whole id. Redis has the latest, unless it has lost its data."""
    if cluster.settings.redis:
        with cluster.reaching_redis(), contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            if isinstance(data := await cluster.redis.hget(cluster.redis_key("records"), session), bytes):
                return _summary(valid_throughout(msgspec.msgpack.decode(data, type=SessionRecord)))
    return _summary(record) if (record := await queue.stored_record(cluster, session)) else None


async def current_summary(cluster: Cluster, session: str) -> SessionSummary:
    if not (summary := await find_summary(cluster, session)):
        raise UsageError(f"Session {session} is no longer in the cluster.")
    return summary


def _summary(record: SessionRecord) -> SessionSummary:
    summary = replace(record.summary, remote=True)
    return replace(summary, state="closed", activity=record.parked, exit_code=1) if record.parked else summary


async def stored_entries(cluster: Cluster, summary: SessionSummary) -> list[Entry]:
    """Those in force. A session that was parked, refused or stopped in the queue gets an outcome that says so."""
    from astrid.runtime.timeline import current_timeline

    entries = current_timeline(entries_of(await read_steps(cluster, summary.id, None)))
    last = next((it.event for it in reversed(entries) if it.agent == MAIN and isinstance(it.event, Outcome | Reply)), 0)
    if summary.state == "closed" and (code := summary.exit_code) and getattr(last, "exit_code", 0) != code:
        outcome = Outcome("cancelled" if code == 130 else "error", Usage(), 0, 0, summary.activity, code)
        entries.append(Entry(outcome, MAIN))
    return entries


def stored_state(summary: SessionSummary, entries: Sequence[Entry]) -> SessionState:
    """What a screen needs while no worker has the session. Blocks."""
    from astrid import plugins
    from astrid.runtime.session import known_tools

    events, settings = [entry.event for entry in entries], Settings()
    chosen = next((event for event in reversed(events) if isinstance(event, Choices)), Choices("", settings.mode))
    status = Status(
        model=chosen.model,
        mode=chosen.mode,
        workspace=summary.workspace,
        branch=summary.branch,
        callsign="",
        role=chosen.role or "",
        busy=summary.state != "closed",
        usage=sum((event.usage for event in events if isinstance(event, Reply | Spent)), Usage()),
        context_tokens=0,
        context_window=None,
        pending=(),
        title=summary.title,
    )
    tools = {name: ToolInfo(tool.label, tool.kind) for name, tool in known_tools(plugins.load()).items()}
    alerts = Alerts(**asdict(settings.attention))
    return SessionState(summary.id, Path(summary.workspace), True, status, alerts, settings.limits.prompt_bytes, tools)
