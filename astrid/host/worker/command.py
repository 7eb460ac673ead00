"""The command line of `astrid worker`. It imports nothing of the cluster until it runs."""

import asyncio
import math
import signal
from typing import Annotated

import typer

from astrid import plugins
from astrid.config.home import astrid_home
from astrid.host.serve.command import log
from astrid.protocol.effects import Mode
from astrid.protocol.errors import UsageError
from astrid.util.console import synchronous

app = typer.Typer()
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@app.command()
@synchronous
async def worker(
    slots: Annotated[int, typer.Option(min=1, max=256, help="How many sessions to run at once.")] = 4,
    mode: Annotated[Mode | None, typer.Option(help="The loosest mode to accept. Default: the `mode` setting.")] = None,
    max_budget_usd: Annotated[
        float | None, typer.Option(help="The largest budget of a session. Default: budget.session_usd.")
    ] = None,
    trust: Annotated[
        bool, typer.Option("--trust", help="Use a project's hooks, servers and rules if its sender trusts them.")
    ] = False,
) -> None:
    """Run the cluster's tasks until stopped. SIGTERM hands them over at their next step."""
    from astrid.host.cluster.connection import open_cluster
    from astrid.runtime.startup import login_settings

    if max_budget_usd is not None and not 0 < max_budget_usd < math.inf:
        raise UsageError("--max-budget-usd must be a number above 0.")
    settings = await login_settings(astrid_home(), plugins.load())
    async with open_cluster(settings.cluster) as cluster:
        from astrid.host.worker.terms import WorkerLimits
        from astrid.host.worker.worker import Worker

        cluster.redis  # noqa: B018  # it says so if there is none
        terms = WorkerLimits(settings, mode or settings.mode, max_budget_usd, trust)
        running = await asyncio.to_thread(Worker, cluster, terms, slots, log)

        def drain() -> None:
            log("Handing the sessions over at their next step. A second signal stops at once.")
            running.drain()
            for number in _SIGNALS:
                asyncio.get_running_loop().remove_signal_handler(number)
                signal.signal(number, signal.SIG_DFL)

        for number in _SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, drain)
        await running.run()
    log("Stopped.")
