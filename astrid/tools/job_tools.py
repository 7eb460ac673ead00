"""The tools that read, wait for, type into and stop the jobs that `bash` starts."""

import asyncio
import contextlib
from typing import Annotated

from msgspec import Meta

from astrid.guard.action import Action, Output, Running
from astrid.protocol.effects import Input, Run
from astrid.protocol.errors import ToolError
from astrid.tools.build_log import marked
from astrid.tools.context import ToolContext
from astrid.tools.jobs import Job, job_number
from astrid.tools.output import clean_output_async
from astrid.tools.terminal import keystrokes
from astrid.tools.tool import Arguments, Tool

_ANSWER_MS = 20_000  # the longest wait for a terminal that keeps printing


class JobOutput(Arguments, frozen=True):
    """Read a background bash job's new output, and whether it is still running."""

    id: int | str


class JobWait(Arguments, frozen=True):
    """Wait for a background bash job to end, or with a tty to prompt, and read its new output. A timeout leaves the job
    running."""

    id: int | str
    timeout: Annotated[int, Meta(ge=1, description="Milliseconds")] | None = None
    until: Annotated[str, Meta(description="Return as soon as new output holds this text")] = ""


class JobStop(Arguments, frozen=True):
    """Stop (kill) a background bash job and all that it started."""

    id: int | str


class JobInput(Arguments, frozen=True):
    """Type into a bash job that was started with tty (a REPL, debugger or prompt), and read its answer."""

    id: int | str
    text: Annotated[str, Meta(description="Whole lines; Enter is added. ^C or ^D alone presses that key")]


def _job_tool(context: ToolContext, call: JobOutput | JobWait | JobStop) -> Action:
    async def run(_: Running) -> Output:
        job = context.jobs.find(call.id)  # only now, since an earlier call of the same reply may have started it
        with context.jobs.delaying_notice(job):
            if isinstance(call, JobStop):
                await job.stop("the model")
            elif isinstance(call, JobWait):
                for_prompt = job.terminal and not call.until
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(context.wait_seconds(call.timeout)):
                        await (job.wait_for_prompt(or_silence=False) if for_prompt else job.wait(call.until))
            return await job_result(context, job, may_fail=not isinstance(call, JobStop))

    return Action(f"job {job_number(call.id) or '?'}", (), run, ordered=True)


def _job_input(context: ToolContext, call: JobInput) -> Action:
    """Input can do all that the job can, so it needs every permission of the job again, besides those of its text."""
    job, keys = context.jobs.find(call.id), keystrokes(call.text)
    if not (terminal := job.terminal):
        raise ToolError(f"Job {job.id} takes no input. Start the command again with tty.")
    start = next(effect for effect in job.authorized if isinstance(effect, Run))
    lines = keys.removesuffix("\n") if keys.endswith("\n") else ""

    async def as_it_is_now() -> tuple[Input, ...]:
        """An earlier call of the same reply may have typed more, or changed the folder."""
        now = typed()
        return () if now in effects else (now,)

    def typed() -> Input:
        return Input(lines, (job.running and terminal.folder()) or start.cwd, start.access, job.typed)

    async def run(_: Running) -> Output:
        with context.jobs.delaying_notice(job):
            if not job.running:
                raise ToolError(f"Nothing was typed. {(await job_result(context, job)).content}")
            terminal.type(keys)
            job.typed += f"\n{lines}"
            job.unseen = False
            await wait_for_answer(context, job)
            return await job_result(context, job)

    effects = (typed(), *job.authorized)
    shown = lines or {"\n": "Enter", "\x03": "^C", "\x04": "^D"}[keys]
    return Action(f"job {job.id} ({job.command}): {shown}", effects, run, ordered=True, discover=as_it_is_now)


async def wait_for_answer(context: ToolContext, job: Job) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(context.wait_seconds(_ANSWER_MS)):
            await job.wait_for_prompt(or_silence=True)


async def job_result(context: ToolContext, job: Job, may_fail: bool = True) -> Output:
    """The job's new output and its state."""
    was_running, prompt = job.running, job.prompt
    text = await clean_output_async(job.log.read(), job.command)
    if was_running and not job.running:  # it ended meanwhile, so the final report needs the rest of its output
        prompt = await clean_output_async(job.log.read(), job.command)
    text = "\n".join(filter(None, [text, prompt])) or "[No new output.]"
    if not prompt and (partial_line := job.log.unfinished):
        text += f"\n[{partial_line:,} more bytes will be shown once their line ends.]"
    output = Output(job.report(text), job.failed and may_fail)
    # What a debugger prints was asked for, even if a test run started it.
    return output if job.terminal and job.typed != job.command else marked(output, job.command, context.root)


TOOLS = (
    Tool("job_output", JobOutput, _job_tool, kind="read"),
    Tool("job_wait", JobWait, _job_tool),
    Tool("job_stop", JobStop, _job_tool),
    Tool("job_input", JobInput, _job_input, label="Type", kind="execute", aliases="write_stdin"),
)
