"""`astrid rewind`."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from msgspec.structs import replace
from typer.core import TyperCommand

from astrid import plugins
from astrid.config.home import astrid_home
from astrid.plugins.checkpoints.commands import SessionRewind, past_rewinds, plan_rewind, plan_undo, turn_starts
from astrid.protocol.dialogs import as_text
from astrid.protocol.errors import SessionBusyError, UsageError
from astrid.protocol.wording import MERGE_JOB, age, counted, excerpt
from astrid.runtime.options import Options
from astrid.runtime.session import Session
from astrid.storage.database import Database
from astrid.storage.sessions import list_sessions
from astrid.util.console import complain, confirm, say, synchronous, workspace

INCOMPLETE = 3  # the exit code when a change of the agent's remains
Paths = list[str] | None

app = typer.Typer()


class _RewindCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """typer has no option whose value may be left out, so a bare `--undo` becomes `--undo=0`."""
        pairs = zip(args, [*args[1:], "-"], strict=False)
        words = ["--undo=0" if word == "--undo" and after.startswith("-") else word for word, after in pairs]
        return super().parse_args(ctx, words)


@app.command("rewind", cls=_RewindCommand)
@synchronous
async def rewind_command(
    yes: Annotated[bool, typer.Option("-y", "--yes", help="Do not ask first.")] = False,
    turn: Annotated[int | None, typer.Option(metavar="N", help="Go back to before the Nth turn, not the last.")] = None,
    undo: Annotated[int | None, typer.Option(metavar="[N]", help="Take back the last rewind, or the Nth.")] = None,
    listing: Annotated[bool, typer.Option("--list", help="List this session's turns and rewinds.")] = False,
    only: Annotated[Literal["code", "conversation"] | None, typer.Option(help="Leave the other as it is.")] = None,
    keep: Annotated[Paths, typer.Option(metavar="PATH", help="Leave this file or folder alone.")] = None,
    include: Annotated[Paths, typer.Option(metavar="PATH", help="Restore this though unticked.")] = None,
    overwrite: Annotated[Paths, typer.Option(metavar="PATH", help="Restore this though in conflict.")] = None,
) -> int:
    """Take back this folder's last turn."""
    if (turn is not None) + (undo is not None) + listing > 1:
        raise UsageError("Give only one of --turn, --undo and --list.")
    if undo is not None and only:
        raise UsageError("--undo takes back the whole of a rewind. Leave out --only.")
    session = await _open_latest()
    try:
        if listing:
            say(await _listing(session))
            return 0
        planning = plan_rewind(session, turn, only or "both") if undo is None else plan_undo(session, undo or None)
        rewind = await planning
        kept, included, overwritten = (_matching_paths(rewind, names or []) for names in (keep, include, overwrite))
        return await _run(rewind, kept, included, overwritten - kept, yes)
    finally:
        await session.close()


async def _run(rewind: SessionRewind, kept: set[str], included: set[str], overwrite: set[str], yes: bool) -> int:
    chosen = ({item.path for item in rewind.plan.items if item.chosen} | included) - kept
    files = [
        replace(file, verb="overwrite", note="", chosen=True)
        if file.path in overwrite
        else file.ticked(file.path in chosen)
        for file in await rewind.files()
    ]
    say("\n\n".join(filter(None, [f"{rewind.title}\n{rewind.note}", as_text(files)])) + "\n")
    unticked = [file.path for file in files if file.chosen is False and file.path not in kept]
    if not yes and not confirm("Go ahead?"):
        complain("Nothing was rewound.")
        return 1
    chosen = {file.path for file in files if file.chosen}
    if unticked and not yes:
        (chosen if confirm(f"Take back the {counted(len(unticked), 'unticked file')} too?") else kept).update(unticked)
    result = await rewind.apply(chosen, kept, overwrite)
    say(result.text)
    if unticked and yes:
        say("To take back the unticked files too, undo this and add `--include .`.")
    say("`astrid rewind --undo` takes this back.")
    return 0 if result.complete else INCOMPLETE


async def _listing(session: Session) -> str:
    turns = [f"--turn {it.number}\t{age(it.time)}\t{excerpt(it.text, 80)}" for it in await turn_starts(session)]
    rewinds = enumerate(await past_rewinds(session), 1)
    undos = [f"--undo {number}\t{age(entry.time or 0)}\t{event.text}" for number, (entry, event) in rewinds]
    return "\n".join(turns + undos)


async def _open_latest() -> Session:
    folder, database = workspace(), Database(astrid_home())
    for plugin in plugins.load():  # the project may have been moved
        plugin.before_open(database.home, folder, None)
    try:
        sessions = await list_sessions(database, folder, scheduled=True)
    finally:
        await database.close()
    if not (latest := next((info for info in sessions if info.schedule in ("", MERGE_JOB)), None)):
        raise UsageError("There is no session in this folder, so there is nothing to rewind.")
    options = Options(folder, resume=latest.id, attended=False, offline=True)
    try:
        return await Session.open(options, plugins.load())
    except SessionBusyError:
        raise UsageError("This folder's last session is open in another astrid. Use /rewind there.") from None


def _matching_paths(rewind: SessionRewind, names: list[str]) -> set[str]:
    """The plan's paths at or below these. A name that matches none is a typo, which could cost a file."""
    root, paths = rewind.session.options.workspace, set()
    for name in names:
        place = Path(os.path.abspath(name))
        found = {item.path for item in rewind.plan.items if (root / item.path).is_relative_to(place)}
        if not found and place != root:
            raise UsageError(f"This rewind does not touch {name}. Run `astrid rewind` alone to see what it does.")
        paths |= found
    return paths
