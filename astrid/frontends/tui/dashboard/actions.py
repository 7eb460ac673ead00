"""What the dashboard does to a session. Each action asks what it needs in the dock, and returns a note to show."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import cast

from msgspec.structs import replace

from astrid.frontends.common import follow, is_command
from astrid.frontends.overview import task_of
from astrid.frontends.tui.approvals import decide
from astrid.frontends.tui.desktop import edit_externally
from astrid.frontends.tui.dialogs import ConfirmView, TextEntryView
from astrid.frontends.tui.dock import Dock
from astrid.frontends.tui.questions import choose
from astrid.frontends.tui.textual_internals import TerminalApp
from astrid.frontends.tui.transcript.view import TranscriptView
from astrid.host import sessions
from astrid.protocol import requests
from astrid.protocol.dialogs import ConfirmDialog
from astrid.protocol.errors import AstridError, DisconnectedError, UsageError
from astrid.protocol.events import Answer, Approval, Entry, Picked, Question, Settled
from astrid.protocol.requests import Client, SessionSummary
from astrid.protocol.updates import Disconnected, SessionState, Snapshot, TranscriptReplaced, Update


class WithdrawnError(AstridError):
    """What was being answered no longer waits."""


@contextlib.asynccontextmanager
async def _connected(summary: SessionSummary, peeking: bool = False) -> AsyncIterator[Client | None]:
    about = replace(sessions.observer("dashboard"), history="recent" if peeking else "none")
    client = await sessions.connect(summary.id, about)
    try:
        yield client
    finally:
        if client:
            await client.close()


async def peek(summary: SessionSummary, view: TranscriptView) -> None:
    """Show the session's recent transcript, and follow it until it closes."""
    ended = asyncio.Event()

    def on_update(update: Update) -> None:
        match update:
            case Snapshot(session=SessionState() as session) if session.id == summary.id:
                view.tools = session.tools
                view.load(list(update.entries))
            case Snapshot() | Disconnected():  # its terminal has gone on to another session
                ended.set()
            case TranscriptReplaced(entries) if not ended.is_set():
                view.load(list(entries))
            case Entry() if not ended.is_set():
                view.apply(update)

    with contextlib.suppress(DisconnectedError):
        async with _connected(summary, peeking=True) as client:
            if client:
                await follow(client, on_update)
                await ended.wait()
                return
    view.load(await sessions.stored_entries(await sessions.find(summary.id)))


async def answer(summary: SessionSummary, dock: Dock) -> str:
    """Show what has waited longest. The answer names that one's id, so it can never apply to a later one."""
    updates: asyncio.Queue[Update] = asyncio.Queue()

    async def withdrawal(asked_id: str) -> None:
        while not isinstance(update := await updates.get(), Disconnected):
            if isinstance(update, Entry) and isinstance(update.event, Settled) and update.event.id == asked_id:
                return

    async with _connected(summary) as client:
        waiting = (await client.attach(None, updates.put_nowait)).asked if client else ()
        if not (client and waiting and isinstance(asked := waiting[0].event, Approval | Question)):
            return "That session is not waiting for an answer."
        asking, withdrawn = asyncio.create_task(_ask(asked, dock)), asyncio.create_task(withdrawal(asked.id))
        try:
            await asyncio.wait([asking, withdrawn], return_when=asyncio.FIRST_COMPLETED)
            answered = asking.done()
        finally:
            asking.cancel()
            withdrawn.cancel()
        if answered and asking.result() is None:
            return ""
        if not (answered and await client.request(requests.Respond(asked.id, asking.result()))):
            raise WithdrawnError("That was answered elsewhere, or withdrawn. Nothing was sent from here.")
        return f"Answered: {asked.title}"


async def _ask(asked: Approval | Question, dock: Dock) -> Answer | Picked | None:
    """None if the user went back. Here Esc leaves a question open, where the session's own screen dismisses it."""
    if isinstance(asked, Approval):
        return await decide(dock, asked)
    app = cast(TerminalApp, dock.app)
    question = replace(asked, labels=replace(asked.labels, dismiss="back"))
    picked = await choose(dock, question, lambda text: edit_externally(app, text))
    return picked if picked.options or picked.words else None


async def send(summary: SessionSummary, text: str) -> str:
    if is_command(text):
        raise UsageError("Open the session to run a command in it.")
    with contextlib.suppress(DisconnectedError):  # it closed itself just now
        async with _connected(summary) as client:
            if client:
                await client.request(requests.SendMessage(text))
                return "Sent."
    await sessions.start_detached(Path(summary.workspace), text, resume=summary.id)
    return "Sent. The session goes on in the background."


async def stop(summary: SessionSummary, dock: Dock) -> str:
    if summary.state == "closed":
        return "That session is not running."
    texts = {task_of(summary): summary.activity}
    note = "Its turn, sub-agents and jobs end. It can be resumed."
    if not await dock.ask(ConfirmView(ConfirmDialog("Stop this session?", texts, note, "stop", "leave it"))):
        return ""
    with contextlib.suppress(DisconnectedError):
        async with _connected(summary) as client:
            if not client:
                return "That session has closed, or is a scheduled run, which cannot be stopped from here."
            await client.request(requests.StopSession())
    return "Stopped."


async def write(dock: Dock, title: str, note: str, text: str) -> str:
    """Ask for a text, starting from `text`. Empty if the user went back."""
    entry = TextEntryView(title, note)
    entry.editor.insert(text)
    return await dock.ask(entry) or ""
