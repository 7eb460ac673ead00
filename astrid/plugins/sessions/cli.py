"""`astrid sessions`."""

import asyncio
import os
import time
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import typer

from astrid.config.home import astrid_home
from astrid.config.user_config import cluster_settings
from astrid.plugins.checkpoints.change_log import forget_sessions
from astrid.plugins.relocation.move import is_known
from astrid.plugins.relocation.plugin import adopt, follow, known_workspace, take_news
from astrid.plugins.sessions.store import as_markdown, clean_up_files, delete_sessions, purge, search, set_aside_files
from astrid.protocol.errors import SessionBusyError, UsageError
from astrid.protocol.events import as_json
from astrid.protocol.text import valid_throughout
from astrid.protocol.wording import age, dollars, job_mark
from astrid.storage.database import Database
from astrid.storage.schema import SessionInfo, session_folder
from astrid.storage.sessions import SqliteEventStore, find_session, list_sessions
from astrid.util.console import complain, confirm, say, synchronous, table, workspace, write

app = typer.Typer(name="sessions", help="List, show, export and delete saved sessions.")
SessionId = Annotated[str, typer.Argument(metavar="ID", help="A session's id, or the start of it.")]
AsArray = Annotated[bool, typer.Option("--json", help="As a JSON array.")]


@app.command("search")
@synchronous
async def search_command(
    words: list[str],
    here: Annotated[bool, typer.Option("--here", help="Only in this folder's.")] = False,
    count: Annotated[int, typer.Option("-n", metavar="N", help="How many sessions; 0 for all.")] = 50,
    as_array: AsArray = False,
) -> None:
    """Find words in every folder's sessions."""
    async with Database(astrid_home(), complain) as database:
        folder = await asyncio.to_thread(known_workspace) if here else None
        _enable_redaction(database)
        hits = await search(database, " ".join(words), workspace=folder, limit=count or -1)
        if as_array:
            write(msgspec.json.encode(valid_throughout(hits)))
        elif hits:
            for hit in hits:
                say("  ".join(_row(hit.session, hit.session.workspace)) + (f"\n    {hit.snippet}" if hit.event else ""))
        else:
            complain("No title or message has all of those words.")


@app.command()
@synchronous
async def rename(session: SessionId, title: list[str]) -> None:
    """Give a session a title."""
    async with Database(astrid_home(), complain) as database:
        info = await find_session(database, session)
        _enable_redaction(database)
        stored = await SqliteEventStore(database, info.id, Path(info.workspace)).rename(" ".join(title))
        say(f"Renamed {info.id} to: {stored}")


def _enable_redaction(database: Database) -> None:
    from astrid.guard.redaction import Redactor, secret_values

    database.redact = Redactor(secret_values(os.environ)).redact


def _row(info: SessionInfo, place: str) -> tuple[str, ...]:
    mark = f"[{job_mark(info.schedule)}] " if info.schedule else ""
    return info.id, age(info.updated), dollars(info.cost_usd, info.estimated), place, mark + info.title


@app.command()
@synchronous
async def show(session: SessionId) -> None:
    """Print a session's facts and transcript."""
    async with Database(astrid_home(), complain) as database:
        info = await find_session(database, session)
        facts = {"id": info.id, "folder": info.workspace, "branch": info.branch, "last used": age(info.updated)}
        table([*facts.items(), ("cost", dollars(info.cost_usd, info.estimated)), ("", "")])
        say(as_markdown(info.title, await SqliteEventStore(database, info.id, Path(info.workspace)).read()).rstrip())


@app.command()
@synchronous
async def export(
    session: SessionId,
    format: Annotated[
        Literal["markdown", "json", "atif", "html"],
        typer.Option(help="json is one event a line; atif is a Harbor trajectory; html is one page."),
    ] = "markdown",
    images: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Where atif saves images (default: the session's folder).")
    ] = None,
) -> None:
    """Write a session to standard output."""
    if images and format != "atif":
        raise UsageError("--images goes with --format atif.")
    async with Database(astrid_home(), complain) as database:
        info = await find_session(database, session)
        entries = await SqliteEventStore(database, info.id, Path(info.workspace)).read()
        if format == "json":
            write(b"\n".join(map(as_json, entries)))
        elif format == "html":
            from astrid.plugins.sessions.page import as_html

            write(as_html(info, entries).encode())
        elif format == "atif":
            from astrid.plugins.sessions.atif import as_atif

            folder = images or session_folder(database.home, info.id) / "images"
            write(msgspec.json.encode(valid_throughout(await asyncio.to_thread(as_atif, info.id, entries, folder))))
        else:
            say(as_markdown(info.title, entries).rstrip())


@app.command()
@synchronous
async def delete(ids: list[str]) -> None:
    """Delete sessions."""
    async with Database(astrid_home(), complain) as database:
        for info in [await find_session(database, start) for start in ids]:
            if await delete_sessions(database, [info], forget_sessions):
                raise SessionBusyError(f"Session {info.id} is open in another astrid. Close that one first.")
            say(f"Deleted {info.id}.")
        await purge(database)


@app.command("adopt")
def adopt_project(
    folder: Annotated[str, typer.Argument(help="Where the project was.")],
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask, though that folder still exists.")] = False,
) -> None:
    """Take over all that astrid knows of a project that has moved here."""
    home, here, typed = astrid_home(), workspace(), Path(folder).expanduser()
    follow(home, here)
    take_news(home, here)  # which would only suggest this command
    for old in (Path(os.path.realpath(typed.parent), typed.name), Path(os.path.realpath(typed))):
        if old != here and is_known(home, old):
            break
    else:
        raise UsageError(f"astrid knows no other project in {typed}. `astrid sessions list --all` shows the folders.")
    question = f"{old} still exists, and will lose its sessions, memory, trust and grants. Go ahead?"
    if yes or Path(os.path.realpath(old)) == here or not old.exists() or confirm(question):
        say("\n".join(adopt(home, old, here)))


@app.command()
@synchronous
async def cleanup(
    context: typer.Context,
    days: Annotated[int, typer.Option(metavar="N", help="How long.")] = 30,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    everyone: Annotated[bool, typer.Option("--everyone", help="In a cluster, other people's too.")] = False,
) -> None:
    """Delete every folder's sessions that have long been unused, and yours in a cluster."""
    async with Database(astrid_home(), complain) as database:
        if days < 0:
            raise UsageError("--days cannot be negative.")
        every = await list_sessions(database, scheduled=True)
        old = [info for info in every if (time.time() - info.updated) / 86_400 >= days]
        if old and not yes and not confirm(f"Delete {len(old)} sessions unused for {days} days?"):
            return
        busy = await delete_sessions(database, old, forget_sessions)
        for session_id in busy:
            complain(f"Session {session_id} is open, so it stays.")
        await purge(database)
        say(f"Deleted {len(old) - len(busy)} of {len(old)} old sessions.")
        remaining = await list_sessions(database, scheduled=True)
        if not await asyncio.to_thread(clean_up_files, database.home, remaining, days):
            say("Caches stay while an astrid is open.")
        for path in set_aside_files(database.home):
            say(f"Kept, as it may be the only copy: {path}")
    if (cluster := await asyncio.to_thread(cluster_settings, astrid_home())).storage:
        say(await context.obj.clean_up(cluster, days, everyone, lambda question: yes or confirm(question)))
