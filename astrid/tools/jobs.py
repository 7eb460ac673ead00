"""The tools that read, await and stop background jobs."""

import asyncio
import contextlib
from functools import partial
from typing import Annotated

from msgspec import Meta

from astrid.core.errors import ToolError
from astrid.core.tools import Action, Arguments, Output, Running, Tool
from astrid.tools.background import Job, job_number
from astrid.tools.desk import Desk
from astrid.tools.noise import quieten_aside


class JobOutput(Arguments, frozen=True):
    """Read a background bash job's new output, and whether it is still running."""

    id: int | str


class JobWait(Arguments, frozen=True):
    """Wait for a background bash job to end, and read its new output. A timeout leaves the job running."""

    id: int | str
    timeout: Annotated[int, Meta(ge=1, description="Milliseconds")] | None = None
    until: Annotated[str, Meta(description="Return as soon as new output holds this text")] = ""


class JobStop(Arguments, frozen=True):
    """Stop (kill) a background bash job and all that it started."""

    id: int | str


def job_tools(desk: Desk) -> list[Tool]:
    return [
        Tool.define("job_output", JobOutput, partial(_output, desk)),
        Tool.define("job_wait", JobWait, partial(_wait, desk)),
        Tool.define("job_stop", JobStop, partial(_stop, desk)),
    ]


def _output(desk: Desk, call: JobOutput) -> Action:
    async def run(_: Running) -> Output:
        return await _news(_find(desk, call.id))

    return Action(_title(call.id), (), run, ordered=True)


def _wait(desk: Desk, call: JobWait) -> Action:
    async def run(_: Running) -> Output:
        job = _find(desk, call.id)
        with desk.jobs.attending(job):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(desk.patience(call.timeout)):
                    await job.wait(call.until)
            return await _news(job)

    return Action(_title(call.id), (), run, ordered=True)


def _stop(desk: Desk, call: JobStop) -> Action:
    async def run(_: Running) -> Output:
        job = _find(desk, call.id)
        with desk.jobs.attending(job):
            await job.stop("the model")
            return Output((await _news(job)).content)

    return Action(_title(call.id), (), run, ordered=True)


def _title(given: int | str) -> str:
    return f"job {job_number(given) or '?'}"


def _find(desk: Desk, given: int | str) -> Job:
    """Only when the call runs, since the job may be started by an earlier call of the same reply."""
    if job := desk.jobs.all.get(job_number(given) or 0):
        return job
    known = ", ".join(map(str, desk.jobs.all)) or "none"
    raise ToolError(f"You have no such job (yours: {known}). Jobs from before a resume ended when astrid did.")


async def _news(job: Job) -> Output:
    was_running, output = job.running, await quieten_aside(job.log.read(), job.command)
    if was_running and not job.running:  # it ended meanwhile, and the report of its end must hold its last words
        output = "\n".join(filter(None, [output, await quieten_aside(job.log.read(), job.command)]))
    output = output or "[No new output.]"
    if held := job.log.unfinished:
        output += f"\n[{held:,} more bytes will be shown once their line ends.]"
    return Output(job.report(output), job.failed)
