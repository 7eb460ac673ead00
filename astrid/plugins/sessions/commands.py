"""Commands that act on the session as a whole: switching, saving, compacting, prepared prompts and jobs."""

import asyncio
import os
import re
import textwrap
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from astrid.plugins.sessions.store import as_markdown, last_exchange, search
from astrid.protocol.dialogs import Choice, Copy, Quit, ShowDashboard, ShowText, View
from astrid.protocol.errors import ToolError, UsageError
from astrid.protocol.events import MAIN, Labels, Option
from astrid.protocol.messages import Reply
from astrid.protocol.text import literal, printable, table, valid
from astrid.protocol.wording import age, dollars, excerpt
from astrid.runtime.commands import CommandContext, one_of
from astrid.runtime.compaction import summary_in
from astrid.runtime.main_agent import MainAgent
from astrid.runtime.options import Options
from astrid.runtime.plugin import Command
from astrid.runtime.session import Session
from astrid.runtime.system_prompt import read_prompt
from astrid.storage.schema import SessionInfo
from astrid.storage.sessions import SqliteEventStore, find_session, list_sessions
from astrid.storage.titles import find_by_id_or_title
from astrid.tools.jobs import Job, job_number

_MARKUP = re.compile(r"^ *(?:#+ |[-*>] |```.*|[-|: ]+$)|\*\*|`", re.MULTILINE)
_EDITING = Labels("add a note", "Add to the summary", "This goes at its end, and the summary is saved.", "cancel")
_LINES_SHOWN = 40


async def _clear(context: CommandContext, argument: str) -> View | None:
    session, model = context.session, context.session.main.model
    flags = {"model": model.name, "mode": session.main.mode} | ({"effort": model.effort} if model.effort else {})
    options = _options(session, resume=None)
    return await context.switch(replace(options, flags=options.flags | flags, worktree=session.worktree), "")


async def _resume(context: CommandContext, argument: str) -> View | None:
    if not argument:
        return await _pick_session(context)
    info = await find_by_id_or_title(context.session.database, argument, context.session.options.workspace)
    if info.id == context.session.id:
        raise UsageError("That is this session. /fork goes on in a copy of it.")
    options = _options(context.session, info.id)
    if (folder := Path(info.workspace or options.workspace)) == options.workspace:
        return await context.switch(options, "")
    if not await asyncio.to_thread(folder.is_dir):
        raise UsageError(f"{folder} no longer exists. `astrid sessions show {info.id}` prints the session.")
    # What the command line trusted and allowed was meant for the folder that it ran in.
    flags = {name: value for name, value in options.flags.items() if name in ("model", "limits", "budget")}
    options = Options(
        folder, flags | options.denials, info.id, attended=options.attended, interactive=options.interactive
    )
    return await context.switch(options, f"This session belongs to {folder}.")


def _options(session: Session, resume: str | None, fork: bool = False) -> Options:
    """For the next session. The flags for model, mode and effort apply only to the first that is used."""
    dropped = ("model", "mode", "effort") if session.saved else ()
    flags = {name: value for name, value in session.options.flags.items() if name not in dropped}
    return replace(session.options, flags=flags, resume=resume, latest=False, fork=fork)


async def _pick_session(context: CommandContext) -> View | None:
    session = context.session
    database, here = session.database, str(session.options.workspace)
    offered: dict[str, tuple[SessionInfo, str]] = {}  # by command, with the text that a search found

    def choice(info: SessionInfo, snippet: str = "") -> Choice:
        place = info.branch if info.workspace == here else f"{Path(info.workspace).name}/ {info.branch}".rstrip()
        detail = " · ".join(filter(None, [age(info.updated), place, dollars(info.cost_usd, info.estimated)]))
        offered[command := f"/resume {info.id}"] = info, snippet
        return Choice(info.title or info.id, detail, command)

    async def preview(command: str) -> str:
        info, snippet = offered[command]
        head = f"`{info.id}` {literal(info.workspace)}"
        if snippet:
            return f"{head}\n**Found:** {literal(snippet)}"
        asked, answered = await last_exchange(SqliteEventStore(database, info.id, Path(info.workspace)))
        answer = f"\n**astrid:** {literal(excerpt(_MARKUP.sub('', answered[:2000]), 300))}" if answered else ""
        return f"{head}\n**You:** {literal(excerpt(asked, 70))}{answer}"

    async def find(query: str) -> tuple[Choice, ...]:
        hits = [hit for hit in await search(database, query) if hit.session.id != session.id]
        return tuple(choice(hit.session, hit.snippet if hit.event else "") for hit in hits)

    found = sorted(await list_sessions(database), key=lambda info: info.workspace != here)
    if not (choices := tuple(choice(info) for info in found if info.id != session.id)):
        raise UsageError("There is no other session.")
    return await context.choose("Resume a session", choices, find, preview)


async def _fork(context: CommandContext, argument: str) -> View | None:
    session = context.session
    if not session.saved:
        raise UsageError("There is nothing to fork yet. Send a message first.")
    if session.main.busy or session.main.children:
        raise UsageError("Wait for the turn to end, or press Esc, before you fork.")
    options = _options(session, session.id, fork=True)
    return await context.switch(options, f"This is a fork. /resume {session.id} goes back to the original.")


async def _rename(context: CommandContext, argument: str) -> View | None:
    return ShowText(f"This session is now **{literal(await context.session.log.rename(argument))}**.")


async def _export(context: CommandContext, argument: str) -> View | None:
    session = context.session
    if not session.saved:
        raise UsageError("There is nothing to export yet. Send a message first.")
    info = await find_session(session.database, session.id)
    entries = await session.transcript()
    path = session.options.workspace / os.path.expanduser(argument.strip("'\"") or f"astrid-{session.id}.md")

    def write() -> None:
        document = as_markdown(info.title, entries)
        with path.open("x", encoding="utf-8") as file:
            file.write(document)

    try:
        await asyncio.to_thread(write)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise UsageError(f"Cannot create {path}: {cause}. Name another file with /export FILE.") from error
    return ShowText(f"Exported to {literal(str(path))}.")


async def _copy(context: CommandContext, argument: str) -> View | None:
    for entry in reversed(await context.session.transcript()):
        if entry.agent == MAIN and isinstance(entry.event, Reply) and entry.event.text:
            return Copy(entry.event.text)
    raise UsageError("There is no answer to copy yet.")


async def _exit(context: CommandContext, argument: str) -> View | None:
    return Quit()


async def _dashboard(context: CommandContext, argument: str) -> View | None:
    return ShowDashboard()


async def _detach(context: CommandContext, argument: str) -> View | None:
    if argument.lower() not in ("", "remote"):
        raise UsageError("Use /detach, or /detach remote to send the session to the cluster.")
    return Quit(detach=True, remote=bool(argument))


async def _send_prompt(name: str, context: CommandContext, argument: str) -> None:
    context.session.send(read_prompt(name, __file__) + (f"\n\nIn particular: {argument}" if argument else ""))


async def _compact(context: CommandContext, focus: str) -> None:
    main = context.session.main
    messages = main.conversation.history.messages
    if focus.lower() == "drop" and messages:
        main.between_steps(main.compactor.drop_oldest)
    elif any(isinstance(message, Reply) for message in messages):
        main.between_steps(partial(main.compactor.compact, valid(focus), trigger="manual"))
    else:
        raise UsageError("There is nothing to compact yet.")


async def _summary(context: CommandContext, argument: str) -> View | None:
    session = context.session
    if argument.lower() not in ("", "edit"):
        raise UsageError("/summary shows the summary, and /summary edit changes it.")
    if not (summary := summary_in(session.main.conversation.history.messages)):
        raise UsageError("There is no summary yet. /compact makes one.")
    if not argument:
        return ShowText(f"{summary}\n\n*`/summary edit` changes it.*")
    if not session.options.attended:
        raise UsageError("Editing the summary needs a terminal. Resume the session without --print.")
    session.main.between_steps(partial(_edit_summary, session.main))
    return None


async def _edit_summary(main: MainAgent) -> None:
    summary = summary_in(main.conversation.history.messages)
    picked = await main.ask("The summary", (Option("Save", "and go on from this summary"),), summary, labels=_EDITING)
    edited = "\n\n".join(filter(None, [picked.document or summary, picked.words]))
    if (picked.options or picked.words) and edited != summary:
        await main.compactor.replace_summary(edited)


async def _jobs(context: CommandContext, argument: str) -> View | None:
    session = context.session
    owners = {job: agent.id for agent in session.agents.values() for job in agent.tool_context.jobs.all.values()}
    jobs = {job.id: job for job in owners}
    verb, _, rest = argument.lower().strip().partition(" ")
    if not verb:
        rows = [(number, owners[job], _command_line(session, job), job.state) for number, job in sorted(jobs.items())]
        listing = table(("job", "agent", "command", "state"), rows)
        return ShowText(listing if rows else "No jobs. Ctrl+B moves a running command to the background.")
    if (verb, rest.strip()) == ("stop", "all"):
        return await _stop_jobs([job for job in owners if job.running])
    if not (job := jobs.get(job_number(rest if verb in ("show", "stop") else argument) or 0)):
        raise UsageError("There is no such job. /jobs lists them, /jobs ID shows one, and /jobs stop ID stops it.")
    if verb == "stop":
        return await _stop_jobs([job])
    output = printable(session.clean(job.log.last(_LINES_SHOWN))) or "[No output.]"
    return ShowText(
        f"Job {job.id} {job.state}: {literal(_command_line(session, job))}\n\n{textwrap.indent(output, '    ')}"
    )


async def _stop_jobs(jobs: list[Job]) -> View | None:
    await asyncio.gather(*(job.stop("the user") for job in jobs))
    return ShowText("\n\n".join(f"Job {job.id} {job.state}." for job in jobs) or "No job is running.")


def _command_line(session: Session, job: Job) -> str:
    return printable(excerpt(session.clean(job.command), 60))


async def _background(context: CommandContext, argument: str) -> View | None:
    lines = []
    for agent in context.session.agents.values():
        try:
            while number := agent.tool_context.jobs.detach():
                lines.append(f"The command goes on as job {number}. `/jobs {number}` shows it.")
        except ToolError as error:
            lines.append(f"A command stays in the foreground. {literal(str(error))}")
    return ShowText("\n\n".join(lines) or "No command is running in the foreground.")


_usage, _session = partial(Command, group="Usage"), partial(Command, group="Session")
COMMANDS = (
    Command("init", "[WISHES]", "Write an AGENTS.md for this project", partial(_send_prompt, "init"), common=True),
    Command("jobs", "[ID | stop ID | stop all]", "List, show or stop background jobs", _jobs),
    Command("background", "", "Turn the running commands into background jobs", _background),
    _usage("compact", "[focus | drop]", "Replace the history with a summary", _compact, complete=one_of("drop")),
    _usage("summary", "[edit]", "Show or edit the last compaction's summary", _summary, complete=one_of("edit")),
    _session("clear", "", "Start a new session; this one stays saved", _clear, ("new",)),
    _session("resume", "[ID | TITLE]", "Find an earlier session and go back to it", _resume, ("sessions",)),
    _session("fork", "", "Go on in a copy of this session", _fork),
    _session("rename", "TITLE", "Give this session a title", _rename),
    _session("export", "[FILE]", "Save this session as Markdown", _export),
    _session("copy", "", "Copy the last answer", _copy),
    _session("dashboard", "", "Watch and steer the sessions of all projects", _dashboard),
    _session("detach", "[remote]", "Give the shell back, and let the session go on", _detach),
    _session("exit", "", "Leave astrid", _exit, ("quit",)),
)
