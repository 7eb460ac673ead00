"""The `astrid serve` command."""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable, Callable
from datetime import datetime
from pathlib import Path

import typer

from astrid.config.home import astrid_home
from astrid.protocol.errors import UsageError
from astrid.protocol.text import printable
from astrid.util.console import say, synchronous, workspace
from astrid.util.files import Lock

app = typer.Typer()


@app.command()
@synchronous
async def serve() -> None:
    """Host resident agents, schedules and chat channels until stopped."""
    from astrid.host.serve.supervisor import Supervisor  # not for `astrid --help`, as it loads the runtime

    with _only_one(astrid_home()):
        await _until_signal(Supervisor(workspace(), log).run)


def _only_one(home: Path) -> Lock:
    try:
        return Lock(home / "serve.lock", wait=False)
    except BlockingIOError:
        raise UsageError(
            f"Another `astrid serve` is running for {home}. Stop it first, or give this one its own ASTRID_HOME."
        ) from None


async def _until_signal(run: Callable[[], Awaitable[None]]) -> None:
    work = asyncio.ensure_future(run())
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, lambda: work.cancelling() or work.cancel())
    with contextlib.suppress(asyncio.CancelledError):
        await work
    log("Stopped.")


def log(line: str) -> None:
    with contextlib.suppress(OSError):  # the work matters more than a reader that has gone
        say(f"{datetime.now():%Y-%m-%d %H:%M:%S} {printable(' '.join(line.splitlines()))}")
