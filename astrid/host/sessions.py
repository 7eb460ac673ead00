"""All of this user's sessions, open or not, here or in a cluster: their states, and how to reach or start one."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from functools import lru_cache
from pathlib import Path
from sqlite3 import Connection
from subprocess import PIPE
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import asdict, replace

from astrid.config.files import stamp
from astrid.config.home import astrid_home
from astrid.config.user_config import cluster_settings
from astrid.host.address import listening
from astrid.host.live_state import ACTIVITY_LENGTH, DETACHED_FILE
from astrid.protocol.errors import AstridError, UsageError
from astrid.protocol.events import MAIN, Entry, Outcome, Stored
from astrid.protocol.messages import Reply, ToolResult, UserMessage
from astrid.protocol.requests import (
    COMMAND_FORM,
    Client,
    ClientInfo,
    Describe,
    LiveSummary,
    SessionOptions,
    SessionSummary,
)
from astrid.protocol.text import readable, valid, valid_throughout
from astrid.protocol.wording import excerpt
from astrid.storage.database import Database
from astrid.storage.schema import WORKTREE_MARK, SessionInfo, decode_event, session_folder
from astrid.storage.sessions import SqliteEventStore, find_session, is_open, list_sessions
from astrid.storage.titles import find_by_id_or_title

if TYPE_CHECKING:
    from astrid.host.cluster.remote_sessions import RemoteSessions
    from astrid.runtime.plugin import Warn

DETAILED = 50  # of the closed sessions, only the newest get their latest action and receipt
_DESCRIBE_SECONDS = 2
_SETTLING_TRIES, _SETTLING_PAUSE_SECONDS = 100, 0.1
_LAST_EVENTS = "SELECT body FROM events WHERE session = ? AND agent = ? ORDER BY id DESC LIMIT 12"


async def connect(session_id: str, info: ClientInfo) -> Client | None:
    """None if the session is neither open nor queued. Raises `AstridError` if it is, but cannot be used."""
    from astrid.host.socket_client import SocketClient

    if found := await _in_cluster(session_id):
        remote, summary = found
        return None if summary.state == "closed" else await remote.connect(summary, info, stays=False)
    return await SocketClient.connect(astrid_home(), session_id, info)


async def connect_remote(session_id: str, info: ClientInfo) -> Client | None:
    """None unless the session is in the cluster. The client outlasts its end, and a message starts it again."""
    found = await _in_cluster(session_id)
    return await found[0].connect(found[1], info, stays=True) if found else None


async def remote_sessions() -> "RemoteSessions | None":
    """None without a cluster."""
    home = astrid_home()
    return await asyncio.to_thread(lambda: _load_remote(home, stamp(home / "config.toml")))


@lru_cache(maxsize=1)
def _load_remote(home: Path, _version: object) -> "RemoteSessions | None":
    """The file's version is part of the cache's key, so the settings are read again only when they have changed."""
    if not (settings := cluster_settings(home)).storage:
        return None
    try:
        from astrid.host.cluster.remote_sessions import RemoteSessions
    except ImportError:  # without the extra, this machine has sent nothing there
        return None
    return RemoteSessions(settings)


async def connect_unless_closed(session_id: str, info: ClientInfo) -> Client | None:
    """Like `connect`, but it waits for a session that is opening or closing, which has a lease and no socket."""
    for _ in range(_SETTLING_TRIES):
        client = await connect(session_id, info)
        if client or not await asyncio.to_thread(is_open, astrid_home(), session_id):
            return client
        await asyncio.sleep(_SETTLING_PAUSE_SECONDS)
    return None


def observer(name: str) -> ClientInfo:
    """For a client that does not keep the session open, and needs none of its past."""
    return ClientInfo(name, os.urandom(6).hex(), observer=True, history="none")


async def overview(workspace: Path | None = None, limit: int = -1, warn: "Warn | None" = None) -> list[SessionSummary]:
    """The newest first, of one folder or of all. An open session is never cut off by `limit`."""
    if workspace:
        from astrid import plugins

        for plugin in await asyncio.to_thread(plugins.load):  # the folder may have moved
            await asyncio.to_thread(plugin.before_open, astrid_home(), workspace, warn)
    async with Database(astrid_home(), warn) as database:
        found, live = await list_sessions(database, workspace, limit, scheduled=True), set(listening(database.home))
        if cut_off := live - {info.id for info in found}:
            found += await list_sessions(database, workspace, scheduled=True, among=cut_off)
        detailed = {info.id for info in found[:DETAILED]} | live
        details = await asyncio.gather(*(_summary(database, info) for info in found if info.id in detailed))
    by_id = {summary.id: summary for summary in details}
    local = [by_id.get(info.id) or valid_throughout(SessionSummary(**asdict(info))) for info in found]
    try:
        remote = await remote_sessions()
        return _merged(local, await remote.summaries(), workspace, limit) if remote else local
    except AstridError as error:
        if warn:
            warn(f"The cluster's sessions are not listed. {error}")
        return local


def _merged(
    local: list[SessionSummary], remote: list[SessionSummary], workspace: Path | None, limit: int
) -> list[SessionSummary]:
    from astrid.host.cluster.remote_sessions import supersedes

    by_id = {summary.id: summary for summary in local}
    for summary in remote:
        mine = by_id.get(summary.id)
        is_shown = not mine or _is_worker_copy(mine.workspace) or (mine.state == "closed" and supersedes(summary, mine))
        if is_shown and (not workspace or summary.workspace == valid(str(workspace))):
            by_id[summary.id] = summary
    ordered = sorted(by_id.values(), key=lambda summary: -summary.updated)
    return [one for at, one in enumerate(ordered) if limit < 0 or at < limit or one.state != "closed"]


async def find(start: str, workspace: Path | None = None) -> SessionInfo:
    """The one session whose id starts like this. With a workspace, a title will do too. Raises `UsageError`."""
    try:
        async with Database(astrid_home()) as database:
            if workspace:
                return await find_by_id_or_title(database, start, workspace)
            return await find_session(database, start)
    except UsageError:
        if workspace or not (remote := await remote_sessions()) or not (found := await remote.find(start.lower())):
            raise
    return SessionInfo(*(getattr(found, name) for name in SessionInfo.__struct_fields__))


async def find_open(workspace: Path, start: str | None) -> SessionInfo | None:
    """The session that --resume, or without `start` --continue, would take, if it may be open. Quick if none is."""
    if not (live := listening(astrid_home())):
        return None
    async with Database(astrid_home()) as database:
        found = (
            [await find_by_id_or_title(database, start, workspace)]
            if start
            else await list_sessions(database, workspace, 1)
        )
    return next((info for info in found if info.id in live), None)


async def refuse_if_moved(options: SessionOptions) -> None:
    """Going on with the copy here would do the work twice, and the two could not be joined again."""
    if options.fork or not (options.resume or options.latest) or not await remote_sessions():
        return
    async with Database(astrid_home()) as database:
        found = await list_sessions(database, options.workspace, 1)
        if options.resume:
            try:
                found = [await find_by_id_or_title(database, options.resume, options.workspace)]
            except UsageError:  # opening it says so
                return
    if found and await _in_cluster(moved := found[0].id):
        raise UsageError(
            f"Session {moved} has gone on in the cluster. Use `astrid attach {moved}`, bring it home with "
            f"`astrid sessions pull {moved}`, or add --fork to go on from the copy here."
        )


async def stored_entries(info: SessionInfo) -> list[Entry]:
    """Those in force, as they are on the disk now."""
    from astrid.runtime.timeline import current_timeline

    if found := await _in_cluster(info.id):
        return await found[0].entries(found[1])
    async with Database(astrid_home()) as database:
        return current_timeline(await SqliteEventStore(database, info.id, Path(info.workspace)).read())


def detached_flags(session_id: str) -> dict[str, Any]:
    """The rules and limits that a session was detached with. They hold when it goes on after closing itself."""
    with contextlib.suppress(FileNotFoundError):
        return msgspec.json.decode((session_folder(astrid_home(), session_id) / DETACHED_FILE).read_bytes(), type=dict)
    return {}


async def start_detached(workspace: Path, text: str, *, resume: str | None = None, worktree: bool = False) -> str:
    """Send a message to a new or closed session, in a process of its own or on a worker. Returns the session's id."""
    if resume and (found := await _in_cluster(resume)):
        if text.lstrip().startswith("!") or COMMAND_FORM.fullmatch(text.strip()):
            raise UsageError("No worker has this session just now, so it can only be sent a message.")
        await found[0].send(resume, text)
        return resume
    flags = ["--detach", *(["--resume", resume] if resume else []), *(["--worktree"] if worktree else [])]
    if not await asyncio.to_thread(workspace.is_dir):
        raise AstridError(f"{workspace} no longer exists, so no session can run there.")
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-Pm", "astrid", *flags, cwd=workspace, stdin=PIPE, stdout=PIPE, stderr=PIPE
    )
    output, errors = await process.communicate(text.encode(errors="replace"))
    if process.returncode:
        error = AstridError(readable(errors).strip().rpartition("\n")[2].removeprefix("astrid: "))
        error.exit_code = process.returncode
        raise error
    return output.decode().strip()


def start_remote(
    options: SessionOptions, prompts: Sequence[str], progress: Callable[[int, int], None], warn: "Warn"
) -> AsyncIterator[str]:
    """Send each prompt to a new session in the cluster. Yields their ids."""
    from astrid.host.cluster.sending import send_prompts

    return send_prompts(options, prompts, progress, warn)


async def _in_cluster(session_id: str) -> "tuple[RemoteSessions, SessionSummary] | None":
    """A session may have a copy in both places. Then it is where it is open, or else where it went on last."""
    if not (session_id and (remote := await remote_sessions())):
        return None
    async with Database(astrid_home()) as database:
        local = await list_sessions(database, None, scheduled=True, among={session_id})
    summary = None if local else await remote.find(session_id)
    with contextlib.suppress(AstridError):  # an outage must not stop the work on this machine
        if local and _is_worker_copy(local[0].workspace):
            summary = await remote.find(session_id)
        elif local and not await asyncio.to_thread(is_open, astrid_home(), session_id):
            summary = await remote.newer_than(local[0])
    return (remote, summary) if summary else None


def _is_worker_copy(workspace: str) -> bool:
    """A worker with this home keeps its own copies of the cluster's sessions in it."""
    return Path(workspace).is_relative_to(astrid_home())


async def _summary(database: Database, info: SessionInfo) -> SessionSummary:
    def last_events(db: Connection) -> list[Stored]:
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):  # opening the session says what is wrong
            return [decode_event(body) for (body,) in db.execute(_LAST_EVENTS, (info.id, MAIN))]
        return []

    live, events = await _describe(database.home, info), await database.read(last_events)
    ending = next((event for event in events if isinstance(event, Outcome | UserMessage | Reply)), None)
    outcome = ending if isinstance(ending, Outcome) else None
    summary = SessionSummary(
        **asdict(info),
        activity=excerpt(await _activity(events, database.redact), ACTIVITY_LENGTH),
        receipt=outcome.receipt.text if outcome and outcome.receipt else "",
        exit_code=outcome.exit_code if outcome else None,
        worktree=await asyncio.to_thread(_worktree, database.home, info.id),
    )
    if live:
        summary = replace(summary, state=live.state, activity=live.activity or summary.activity)
    return valid_throughout(summary)


async def _describe(home: Path, info: SessionInfo) -> LiveSummary | None:
    from astrid.host.socket_client import SocketClient

    try:
        if not (client := await SocketClient.connect(home, info.id, observer("list"), _DESCRIBE_SECONDS)):
            # A scheduled run has no host, so only its lease tells.
            held = bool(info.schedule) and await asyncio.to_thread(is_open, home, info.id)
            return LiveSummary("working") if held else None
        try:
            return await client.request(Describe())
        finally:
            await client.close()
    except AstridError as error:
        return LiveSummary("needs_you", str(error))


async def _activity(newest_first: list[Stored], redact: Callable[[str], str]) -> str:
    for event in newest_first:
        match event:
            case Outcome(reason=text) | ToolResult(title=text) if text:
                return redact(text)
            case Reply(text=text) if text:  # redacted first, as a secret may have what looks like a mark
                return await asyncio.to_thread(_without_marks, redact(text)[: 5 * ACTIVITY_LENGTH])
    return ""


@lru_cache(maxsize=4 * DETAILED)  # the dashboard asks again and again
def _without_marks(markdown: str) -> str:
    from markdown_it import MarkdownIt

    blocks = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).parse(markdown)
    return " ".join(
        "".join(" " if part.type.endswith("break") else part.content for part in block.children or [block])
        for block in blocks
    )


def _worktree(home: Path, session_id: str) -> str:
    with contextlib.suppress(FileNotFoundError):
        return (session_folder(home, session_id) / WORKTREE_MARK).read_text()
    return ""
