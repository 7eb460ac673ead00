"""The `bash` tool."""

import asyncio
import contextlib
import os
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from astrid.guard.action import NO_CHECKPOINT, Action, Output, Running
from astrid.guard.sandbox.part import Execution
from astrid.guard.sandbox.plan import Launch, SandboxRequest
from astrid.protocol.effects import Access, Credential, Effect, Reach, Read, Run
from astrid.protocol.errors import ToolError
from astrid.protocol.messages import Exit
from astrid.protocol.text import valid
from astrid.tools.build_log import marked
from astrid.tools.context import ToolContext
from astrid.tools.job_tools import job_result, wait_for_answer
from astrid.tools.jobs import Job
from astrid.tools.output import JobLog, OutputCapture, as_text, clean_output_async
from astrid.tools.processes import BASH, Shell
from astrid.tools.tool import Arguments, Tool
from astrid.util.patterns import lazy_pattern

_NOTE_BYTES = 2000
# A quick first test, so that most commands skip the search for the credentials that they need.
_MAY_NEED_CREDENTIAL = lazy_pattern(
    r"\bgit\b[^;&|]* (push|fetch|pull|clone|ls-remote|submodule|commit|tag|rebase|cherry-pick|revert)\b"
    r"|(?<![\w./-])(gh|ssh|scp|sftp) |\b(p?npm|yarn|bun) +(i|install|ci|add|update|up|view|outdated|publish|whoami)\b"
)
_LONGEST_JOB_MS = 10**10
_EXPLAINED_LINES = 200  # of a job's output, searched for what the sandbox blocked


class Bash(Arguments, frozen=True):
    """Run a bash command. The current folder persists between calls; variables do not. Without tty
    there is no input, so pass flags that avoid prompts. Prefer the other tools to read, search and edit.
    It runs in a sandbox that writes only to the workspace and $TMPDIR. A new host or a login (git push, gh) asks the
    user. Set access only when needed: git to write to .git, network to bypass the proxy, full to leave the sandbox."""

    command: str
    timeout: Annotated[int, Meta(ge=1, description="Milliseconds until it is killed")] | None = None
    access: Access | None = None
    background: Annotated[bool, Meta(description="Start as a job, as for a server")] = False
    credential: Annotated[str, Meta(description="Only when a result says so")] | None = None
    tty: Annotated[bool, Meta(description="For a REPL, debugger or prompt")] = False


def bash(context: ToolContext, call: Bash) -> Action:
    if not call.command.strip() or "\0" in call.command:
        raise ToolError("The command is empty or holds a NUL character.")
    if call.tty and sys.platform != "linux":
        raise ToolError("tty works only on Linux. Pipe the input to the command instead.")
    command = _BashCommand(context, call)
    may_change_folder = any(word in call.command for word in ("cd", "pushd", "popd"))
    ordered = may_change_folder or command.starts_as_job or bool(call.credential)
    may_log_in = call.credential or (command.access != "network" and _MAY_NEED_CREDENTIAL.search(call.command))
    discover = command.find_credentials if may_log_in and command.access != "full" else None
    effects = (Run(call.command, command.cwd, command.access),)
    return Action(call.command, effects, command.run, ordered=ordered, discover=discover)


class _BashCommand:
    def __init__(self, context: ToolContext, call: Bash) -> None:
        self.context, self.call = context, call
        self.access = call.access or "workspace"
        self.seconds = context.wait_seconds(call.timeout)
        self.credentials: tuple[Credential, ...] = ()  # found just before the gate decides
        self.starts_as_job = call.background or call.tty
        self.authorized: list[Effect] = []
        self.why_job = "Started in" if self.starts_as_job else "The user moved this to"
        self.notes = []
        place = context.sandbox.on_host(context.cwd, self.access)  # the same folder, seen from outside the sandbox
        if place and os.path.isdir(place) and os.path.realpath(place) == str(place):
            self.cwd, self.place = context.cwd, place
        else:
            why = "no longer exists" if place and self.access != "full" else "is not there with this access"
            self.notes.append(f"[{context.label(context.cwd)} {why}, so this ran in the workspace root.]")
            self.cwd = self.place = context.root

    async def find_credentials(self) -> tuple[Credential, ...]:
        if self.access == "network":
            raise ToolError('A credential opens its own host and no other. Leave out access "network".')
        found = await self.context.sandbox.credentials(self.call.command, self.place, self.call.credential)
        may_sign = self.access == "git" or self.call.credential  # otherwise it cannot commit, and needs no signing key
        self.credentials = tuple(credential for credential in found if credential.hosts or may_sign)
        return self.credentials

    async def run(self, running: Running) -> Output:
        context, call, checkpoint = self.context, self.call, running.checkpoint
        context.refuse_new_symlink(self.place)
        for check_earlier_command in list(context.leftovers.values()):
            await asyncio.shield(check_earlier_command())
        observed = await checkpoint.can_spawn()
        if call.tty:
            running = self._noting_permissions(running)
        request = SandboxRequest(
            self.access,
            running.read_only,
            running.reveals,
            call.command,
            self.cwd,
            observed,
            credentials=self.credentials,
        )
        async with context.sandbox.launching(BASH, Path("/"), request) as launch:
            size = max(context.limits.spill_bytes - _NOTE_BYTES, context.limits.result_bytes)
            capture = OutputCapture(size, running.show_output)
            number = context.jobs.reserve() if self.starts_as_job else None
            shell = await self._shell(launch, running)
            process = shell.process
            execution = Execution(
                launch, running, process.session, lambda: as_text(capture.data()), lambda: process.code
            )
            end: Exit | Job | None = None
            try:
                end = await self._execute(shell, capture, number, execution)
            finally:
                if not (process.gone or running.read_only):
                    stop = partial(end.stop, "a rewind") if isinstance(end, Job) else process.end
                    checkpoint.outlive(_watch_leftovers(context, shell, execution), stop)
        if isinstance(end, Job):
            output = await (self._first_prompt(end) if call.tty else self._left_running(end, execution))
            return replace(output, content="\n".join([*self.notes, output.content]), then=execution.follow_up)
        await context.sandbox.adopt_secrets(launch)
        text = await clean_output_async(as_text(capture.data()), call.command)
        rows = [*self.notes, text or "[No output.]"]
        if end.folder:
            rows.append(f"[The current folder is now {context.label(context.cwd)}]")
        if end.code is None:
            most = context.limits.command_max_seconds * 1000
            rows.append(f"[Timed out after {self.seconds:g} s and was killed. timeout may be up to {most:.0f} ms.]")
        elif end.code:
            rows.append(f"[Exit code {end.code}.]")
        if end.code and "no new privileges" in text and not launch.confined:
            execution.note(
                "A program that needs sudo must be started by a command that names it. Put `sudo -n true;` first."
            )
        rows += [f"[{note}]" for note in execution.notes]
        output = Output("\n".join(rows), execution.failed or end.code != 0, end, then=execution.follow_up)
        return marked(output, call.command, self.cwd)

    def _noting_permissions(self, running: Running) -> Running:
        """Keep a list of all that the command is allowed, now and while it runs, since input to it needs the same."""
        self.authorized += [Run(self.call.command, self.cwd, self.access), *self.credentials]
        self.authorized += map(Read, running.reveals)

        async def authorize(title: str, effect: Effect) -> None:
            await running.authorize(title, effect)
            if isinstance(effect, Reach) and effect not in self.authorized:
                self.authorized.append(effect)

        return replace(running, authorize=authorize)

    async def _first_prompt(self, job: Job) -> Output:
        with self.context.jobs.delaying_notice(job):
            await wait_for_answer(self.context, job)
            output = await job_result(self.context, job)
        usage = (
            f'\n[With use_tool and {{"id": {job.id}}}: job_input (text) types a line, or ^C or ^D. job_stop stops it.]'
        )
        return replace(output, content=output.content + usage) if job.running else output

    async def _left_running(self, job: Job, execution: Execution) -> Output:
        text = "" if self.starts_as_job else await clean_output_async(job.log.read(), job.command)
        note = (
            f"[{self.why_job} the background as job {job.id}. A notice comes when it ends. With use_tool and "
            f'{{"id": {job.id}}}: job_output reads new output, job_wait (timeout?, until?) waits, job_stop stops it.]'
        )
        return marked(Output(f"{text}\n{note}" if text else note, execution.failed), job.command, self.cwd)

    async def _shell(self, launch: Launch, running: Running) -> Shell:
        """A shell whose writes are recorded in this call's checkpoint."""
        observable = launch.confined or await running.checkpoint.can_spawn_unsandboxed(self.call.command)
        checkpoint = running.checkpoint if observable else NO_CHECKPOINT
        if self.call.tty:
            return await Shell.start(self.context.processes, launch, checkpoint, tty=True)
        shell = await self.context.shells.take(launch, checkpoint)
        if launch.access == "workspace" and not (running.reveals or self.credentials):
            self.context.shells.prepare(launch, checkpoint)
        return shell

    async def _execute(
        self, shell: Shell, capture: OutputCapture, number: int | None, execution: Execution
    ) -> Exit | Job:
        """Run the command to its end, or until it is given a `number` and so becomes a job."""
        context, call = self.context, self.call
        async with contextlib.AsyncExitStack() as resources:
            supervision = context.sandbox.supervise(execution, shell.process.child)
            may_write = not execution.running.read_only  # the shell may have been started for another kind of command
            process = await resources.enter_async_context(shell.run(call.command, self.cwd, supervision, may_write))
            if not number:
                with contextlib.closing(capture), contextlib.suppress(TimeoutError):
                    async with context.jobs.foreground(self.seconds, execution) as foreground:
                        async for chunk in process.output():
                            capture.add(chunk)
                if not (number := foreground.number or (self._overdue_job() if foreground.timer.expired() else None)):
                    code = None if foreground.timer.expired() else process.code
                    context.cwd = (code is not None and shell.last_folder()) or self.cwd
                    return Exit(code, "" if context.cwd == self.cwd else valid(str(context.cwd)))
            job = Job(number, call.command, process, JobLog(context.limits.job_log_bytes, call.tty), execution)
            job.authorized = self.authorized
            execution.output = lambda: job.log.last(_EXPLAINED_LINES)
            job.log.add(capture.data())
            limit = min(call.timeout, _LONGEST_JOB_MS) / 1000 if self.starts_as_job and call.timeout else None
            context.jobs.adopt(job, resources.pop_all(), limit)
            return job

    def _overdue_job(self) -> int | None:
        """The id under which a command goes on once its time is up. None if it is to be killed."""
        if self.call.timeout:
            return None
        try:
            number = self.context.jobs.reserve()
        except ToolError as error:
            self.notes.append(f"[It could not go on as a job. {error}]")
            return None
        self.why_job = f"Not finished after {self.seconds:g} s, so it goes on in"
        return number


def _watch_leftovers(context: ToolContext, shell: Shell, execution: Execution) -> asyncio.Task[None]:
    """A command's remaining children may create protected files. Check when they end, and before each command."""

    async def watch() -> None:
        await shell.process.released.wait()
        await context.sandbox.check_protected(execution)

    context.leftovers[task := asyncio.create_task(watch())] = partial(context.sandbox.check_protected, execution)
    task.add_done_callback(context.leftovers.pop)
    return task


TOOLS = (
    Tool(
        "bash",
        Bash,
        bash,
        label="Run",
        kind="execute",
        purpose="Run a shell command",
        aliases="shell shell_command local_shell exec exec_command execute_command run run_command run_shell_command",
        listed=True,
        speculative=True,
        addendum=lambda context: f"With no timeout, it becomes a job after {context.wait_seconds(None):g} s.",
    ),
)
