"""`astrid rewind`."""

import asyncio
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from astrid.cli.console import complain, confirm, say, workspace
from astrid.core.errors import SessionBusyError, UsageError
from astrid.runtime.changes import as_text
from astrid.runtime.opening.opening import saved_sessions
from astrid.runtime.options import Options
from astrid.runtime.rewind import Rewind, plan_rewind, plan_undo
from astrid.runtime.session import Session


def arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-y", "--yes", action="store_true", help="do not ask first")
    target = parser.add_mutually_exclusive_group().add_argument
    target("--turn", type=int, metavar="N", help="go back to before the Nth turn (default: the last)")
    target("--undo", action="store_true", help="take the last rewind back")
    add("--only", choices=("code", "conversation"), help="leave the other as it is")
    add("--keep", action="append", default=[], metavar="PATH", help="leave this file or folder alone")
    add("--include", action="append", default=[], metavar="PATH", help="restore this though it is unticked")


def run(given: Namespace) -> int:
    if given.undo and given.only:
        raise UsageError("--undo takes back the whole of a rewind. Leave out --only.")
    return asyncio.run(_run(given))


async def _run(given: Namespace) -> int:
    session = await _open_latest()
    try:
        rewind = await (plan_undo(session) if given.undo else plan_rewind(session, given.turn, given.only or "both"))
        chosen = {item.path for item in rewind.plan.items if item.chosen} | _named(rewind, given.include)
        chosen -= _named(rewind, given.keep)
        files = [file.ticked(file.path in chosen) for file in await rewind.files()]
        say("\n\n".join(filter(None, [f"{rewind.title}\n{rewind.note}", as_text(files)])) + "\n")
        if not given.yes and not confirm("Go ahead?"):
            complain("Nothing was rewound.")
            return 1
        say(await rewind.carry_out([file.path for file in files if file.chosen]))
        say("`astrid rewind --undo` takes this back.")
        return 0
    finally:
        await session.close()


async def _open_latest() -> Session:
    if not (saved := await saved_sessions(workspace())):
        raise UsageError("There is no session in this folder, so there is nothing to rewind.")
    try:
        return await Session.open(Options(workspace(), resume=saved[0].id, attended=False, offline=True))
    except SessionBusyError:
        raise UsageError("This folder's last session is open in another astrid. Use /rewind there.") from None


def _named(rewind: Rewind, names: list[str]) -> set[str]:
    """The plan's paths at or below these. A name that matches none is a slip, which could cost a file."""
    root, paths = rewind.session.options.workspace, set()
    for name in names:
        place = Path(os.path.abspath(name))
        if not (found := {item.path for item in rewind.plan.items if (root / item.path).is_relative_to(place)}):
            raise UsageError(f"This rewind does not touch {name}. Run `astrid rewind` alone to see what it does.")
        paths |= found
    return paths
