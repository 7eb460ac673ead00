"""The subcommands of `astrid sessions` that watch and steer sessions from a script."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from msgspec.structs import replace

from astrid.frontends.api import ResultBuilder
from astrid.frontends.common import follow, is_command
from astrid.frontends.overview import place_in_cluster
from astrid.frontends.plain.transcript import PlainTranscript
from astrid.frontends.rendering import render
from astrid.host import sessions
from astrid.protocol import requests
from astrid.protocol.dialogs import Copy, Dialog, ShowFiles, ShowText
from astrid.protocol.effects import Scope
from astrid.protocol.errors import AstridError, DisconnectedError, UsageError
from astrid.protocol.events import MAIN, Answer, Approval, Entry, Outcome, Picked, Question, Status, as_json
from astrid.protocol.messages import Reply, UserMessage
from astrid.protocol.requests import Client, SessionSummary
from astrid.protocol.text import printable, readable
from astrid.protocol.updates import Disconnected, SessionClosed, Snapshot, Update
from astrid.protocol.wording import age, dollars, job_mark
from astrid.util.console import complain, say, synchronous, table, workspace, write

app = typer.Typer(name="sessions", help="List, steer, show, export and delete sessions.")
SessionId = Annotated[str, typer.Argument(metavar="ID", help="A session's id, or the start of it.")]
AskedId = Annotated[
    str, typer.Option("--only", metavar="ID", help="Answer only the approval or question with this id.")
]


@contextlib.asynccontextmanager
async def _connected(session_id: str, verb: str) -> AsyncIterator[Client | None]:
    client = await sessions.connect(session_id, sessions.observer(f"astrid sessions {verb}"))
    try:
        yield client
    finally:
        if client:
            await client.close()


@app.command("list")
@synchronous
async def list_command(
    everywhere: Annotated[bool, typer.Option("--all", help="Of every folder.")] = False,
    as_array: Annotated[bool, typer.Option("--json", help="As a JSON array.")] = False,
) -> None:
    """List this folder's sessions, newest first."""
    found = await sessions.overview(None if everywhere else workspace(), warn=complain)
    if as_array:
        write(msgspec.json.encode(found))
    elif found:
        table([_row(summary, everywhere) for summary in found])
    elif everywhere:
        complain("There are no sessions yet.")
    else:
        complain("No sessions in this folder. --all lists every folder's.")


def _row(summary: SessionSummary, everywhere: bool) -> tuple[str, ...]:
    marks = [summary.state.replace("_", " ")] * (summary.state != "closed")
    marks += [place_in_cluster(summary)] * summary.remote
    marks += [job_mark(summary.schedule)] * bool(summary.schedule)
    marks += [f"worktree {summary.worktree}"] * bool(summary.worktree)
    title = "".join(f"[{mark}] " for mark in marks) + summary.title
    place = summary.workspace if everywhere else summary.branch
    return summary.id, age(summary.updated), dollars(summary.cost_usd, summary.estimated), place, title


@app.command()
@synchronous
async def send(session: SessionId, text: Annotated[str, typer.Argument(help="With -, standard input.")]) -> None:
    """Send a message or a slash command. A closed session goes on in the background."""
    info = await sessions.find(session)
    text = readable(typer.get_binary_stream("stdin").read()) if text == "-" else text
    if not await _send_if_open(info.id, text):
        try:
            await sessions.start_detached(Path(info.workspace), text, resume=info.id)
        except AstridError:  # another script may have opened it first
            if not await _send_if_open(info.id, text):
                raise


async def _send_if_open(session_id: str, text: str) -> bool:
    for _ in range(2):  # it may close itself between the connection and the message
        if not (client := await sessions.connect_unless_closed(session_id, sessions.observer("astrid sessions send"))):
            break
        try:
            with contextlib.suppress(DisconnectedError):
                await _send(client, text)
                return True
        finally:
            await client.close()
    return False


async def _send(client: Client, text: str) -> None:
    if not is_command(text):
        return await client.request(requests.SendMessage(text))
    dialogs: asyncio.Queue[Dialog] = asyncio.Queue()
    await client.attach(None, lambda update: dialogs.put_nowait(update) if isinstance(update, Dialog) else None)
    command, asking = asyncio.create_task(client.request(requests.RunCommand(text))), asyncio.create_task(dialogs.get())
    for task in (await asyncio.wait([command, asking], return_when=asyncio.FIRST_COMPLETED))[1]:
        task.cancel()
    if not command.done():
        raise UsageError("That command asks a question, so it needs a terminal. Use `astrid attach`.")
    if isinstance(view := command.result(), ShowText | ShowFiles | Copy):
        say(render(view, "raw"))
    return None


@app.command()
@synchronous
async def approve(
    session: SessionId,
    scope: Annotated[Scope, typer.Option(help="For how long to allow it.")] = "once",
    option: Annotated[int, typer.Option(metavar="N", min=1, help="For a question or a plan: which option.")] = 1,
    only: AskedId = "",
) -> None:
    """Allow what a session is waiting on."""
    say(f"Approved: {await _answer(session, 'approve', only, Answer(scope), Picked((option - 1,)))}")


@app.command()
@synchronous
async def deny(
    session: SessionId,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="For the model. It is the answer to a question.")] = "",
    only: AskedId = "",
) -> None:
    """Refuse what a session is waiting on."""
    say(f"Denied: {await _answer(session, 'deny', only, Answer(None, reason), Picked(words=reason))}")


async def _answer(session: str, verb: str, only: str, to_approval: Answer, to_question: Picked) -> str:
    """Returns the title of what was answered."""
    info = await sessions.find(session)
    async with _connected(info.id, verb) as client:
        entries = (await client.attach(None, lambda _: None)).asked if client else ()
        for asked in (entry.event for entry in entries):
            if client and isinstance(asked, Approval | Question) and only in ("", asked.id):
                answer = to_approval if isinstance(asked, Approval) else to_question
                if await client.request(requests.Respond(asked.id, answer)):
                    return asked.title
                raise UsageError("Another client has answered first.")
    raise UsageError(f"Session {info.id} is not waiting for {'that' if only else 'an'} answer.")


@app.command()
@synchronous
async def wait(session: SessionId) -> int:
    """Wait for the turn to end, print its answer, and exit with its exit code."""
    info, outcome = await sessions.find(session), None

    def tell_of_questions(update: Update) -> None:
        if isinstance(update, Entry) and isinstance(update.event, Approval | Question):
            complain(f"It needs you: {update.event.title}")

    async with _connected(info.id, "wait") as client:
        # If it closes meanwhile, or has had no turn since it was opened, the log has the outcome.
        with contextlib.suppress(DisconnectedError, UsageError):
            if client:
                await follow(client, tell_of_questions)
                outcome = (await client.request(requests.WaitForTurn())).outcome
    turn = _last_turn(await sessions.stored_entries(info))
    if not (outcome := outcome or _ending(turn)):
        raise AstridError(f"Session {info.id} ended in the middle of its turn. Send it a message to go on.")
    builder = ResultBuilder()
    for entry in turn:
        builder.on_entry(entry)
    for text in filter(None, [outcome.receipt.text if outcome.receipt else "", outcome.reason]):
        complain(text)
    if builder.answer and outcome.stop not in ("error", "cancelled"):
        say(builder.answer)
    return outcome.exit_code


def _last_turn(entries: Sequence[Entry]) -> list[Entry]:
    own = [entry for entry in entries if entry.agent == MAIN]
    return own[max((at for at, entry in enumerate(own) if isinstance(entry.event, UserMessage)), default=0) :]


def _ending(turn: Sequence[Entry]) -> Outcome | None:
    last = next((entry.event for entry in reversed(turn) if isinstance(entry.event, Outcome | Reply)), None)
    return last if isinstance(last, Outcome) else None


@app.command()
@synchronous
async def stop(session: SessionId) -> None:
    """Stop a session's turn, sub-agents and jobs. One that no terminal shows is closed too."""
    info = await sessions.find(session)
    with contextlib.suppress(DisconnectedError):
        async with _connected(info.id, "stop") as client:
            if client:
                return await client.request(requests.StopSession())
    complain(f"Session {info.id} is not running.")
    return None


class _Output:
    """Standard output, as `PlainTranscript` writes to it."""

    def __init__(self) -> None:
        self._mid_line = False

    def write(self, text: str) -> None:
        print(printable(text), end="", flush=True)
        self._mid_line = not text.endswith("\n") if text else self._mid_line

    def end_line(self) -> None:
        self.write("\n" if self._mid_line else "")

    def line(self, text: str) -> None:
        self.end_line()
        self.write(f"{text}\n")


class _LogPrinter:
    def __init__(self, as_json_lines: bool) -> None:
        self.output, self.closed, self.last_id = _Output(), asyncio.Event(), 0
        self._transcript = None if as_json_lines else PlainTranscript(self.output)

    def show(self, entry: Entry) -> None:
        self.last_id = entry.id or self.last_id
        if isinstance(entry.event, Status):
            return
        if not self._transcript:
            write(as_json(entry))
        elif isinstance(entry.event, Approval | Question):
            self.output.line(f"Needs you ({entry.event.id}): {entry.event.title}")
        else:
            self._transcript.show_with_prompts(entry)

    def on_update(self, update: Update) -> None:
        if isinstance(update, SessionClosed | Disconnected):
            self.closed.set()
        elif not self.closed.is_set():  # or else it is of the next session in that terminal
            for entry in update.entries if isinstance(update, Snapshot) else [update]:
                if isinstance(entry, Entry):
                    self.show(entry)


@app.command()
@synchronous
async def logs(
    session: SessionId,
    follows: Annotated[bool, typer.Option("-f", "--follow", help="Go on printing until it closes.")] = False,
    as_lines: Annotated[bool, typer.Option("--json", help="As stream-json.")] = False,
) -> None:
    """Print what a session has done, and what it is waiting on."""
    info, printer = await sessions.find(session), _LogPrinter(as_lines)
    if client := await sessions.connect(info.id, replace(sessions.observer("astrid sessions logs"), history="all")):
        with contextlib.suppress(DisconnectedError):
            await follow(client, printer.on_update)
            if follows:
                await printer.closed.wait()
        await client.close()
    if printer.closed.is_set() or not printer.last_id:
        for entry in [entry for entry in await sessions.stored_entries(info) if (entry.id or 0) > printer.last_id]:
            printer.show(entry)
    printer.output.end_line()
