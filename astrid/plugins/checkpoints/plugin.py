"""Opens a checkpoint around each call that may write, and ends each turn with a receipt.

The model can look at its checkpoints. Only the user can rewind.
"""

import asyncio
import contextlib
import os
import re
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from astrid.guard.action import Action, Output, Running
from astrid.guard.patterns import UNKNOWN
from astrid.guard.redaction import MASK, overwritten
from astrid.plugins.checkpoints.session import Checkpoints, checkpoints_of, view_change, why_unobserved
from astrid.plugins.checkpoints.types import CHECKPOINTS, FileChange
from astrid.plugins.interfaces import WriteJournal, Written
from astrid.protocol.dialogs import as_text
from astrid.protocol.effects import Read, Run, Write
from astrid.protocol.errors import AstridError
from astrid.protocol.events import MAIN, Entry, Outcome, Receipt
from astrid.protocol.messages import Exit, ToolResult, UserMessage
from astrid.protocol.text import first_few, valid
from astrid.protocol.wording import excerpt
from astrid.runtime.context import AgentContext, SessionContext
from astrid.runtime.main_agent import MainAgent
from astrid.runtime.plugin import Call, CallRun, Command, Finding, Plugin
from astrid.runtime.workspace import Workspace
from astrid.tools.tool import Arguments, Tool
from astrid.util.files import write_atomically

REFUSED = (
    'astrid kept a command from deleting or overwriting {names}, which the program saw as "Permission denied". No '
    "checkpoint can hold the old content, as it is too large or unreadable. If the change is meant, call again with "
    'access "full", or ask the user to raise checkpoints.file_bytes and checkpoints.store_bytes.'
)


class SecretRestorer:
    """Puts a secret back when a command writes its redaction mask over it.

    The command never gets the secret, and only a file that held it does. So a mask cannot carry a secret elsewhere.
    """

    def __init__(self, agent: AgentContext) -> None:
        self._session, self._root = agent.session, agent.workspace.root
        self._checkpoints = checkpoints_of(agent.session, agent.workspace)
        self._masks_used = False  # it stays set, as a mask can wait in a temporary file for a later command

    @contextlib.asynccontextmanager
    async def around(self, call: Call, run: CallRun) -> AsyncIterator[None]:
        """Around a call and its checkpoint."""
        commands = [effect.command for effect in call.action.effects if isinstance(effect, Run)]
        self._masks_used |= any(re.search(MASK, command) for command in commands)
        if run.read_only or not (commands and self._masks_used):
            yield
            return
        previous = {change.path: change.after for change in await self._changes()}
        try:
            yield
        finally:
            run.notes += await asyncio.shield(self._repair(call.id, previous))

    async def _changes(self) -> list[FileChange]:
        """Those of this turn, with the texts of secret files too."""
        return list(await self._checkpoints.request("changes", self._session.turn))

    async def _repair(self, call_id: str, previous: dict[str, str | None]) -> list[str]:
        notes = []
        for change in await self._changes():
            if not (change.after and "[REDACTED:" in change.after):
                continue
            original, latest = change.before or "", previous.get(change.path) or ""
            found = await asyncio.to_thread(overwritten, change.after, (original, latest))
            new = {mask: secret for mask, secret in found.items() if mask not in original}
            secrets = {mask: secret for mask, secret in new.items() if secret}
            if secrets and await self._restore(call_id, change.path, secrets):
                notes.append(
                    f"The command wrote a mask over a secret in {change.path}. astrid put the secret back afterwards, "
                    "so anything in the same command that used the file, such as a test or a commit, got the mask."
                )
                new = {mask: None for mask in new if mask not in secrets}
            if left := [mask for mask in new if mask not in latest]:
                notes.append(
                    f"{change.path} now holds the text {left[0]}, and not the secret that it stands for. "
                    "To put a secret in another file, ask the user."
                )
        return notes

    async def _restore(self, call_id: str, name: str, secrets: dict[str, str]) -> bool:
        path = self._root / name

        def repaired() -> bytes:
            data = _require_no_symlink(path).read_bytes()
            for mask, secret in secrets.items():
                data = data.replace(mask.encode(), secret.encode())
            return data

        try:
            async with self._checkpoints.step(call_id, f"put a secret back in {name}", [path]) as checkpoint:
                await checkpoint.intend({path: (data := await asyncio.to_thread(repaired))})
                await asyncio.to_thread(lambda: write_atomically(_require_no_symlink(path), data))
        except OSError:
            return False
        return True


def _require_no_symlink(path: Path) -> Path:
    """A job may have put a link in the file's place."""
    if os.path.realpath(path) != str(path):
        raise FileNotFoundError(path)
    return path


def _approved_losses(checkpoints: Checkpoints, call: Call) -> list[str]:
    """What an allowed command destroys by name, with no checkpoint. The gate lets that pass only if the user agrees."""
    from astrid.guard import shell

    named: list[str] = []
    for analysis in (shell.analyse(it.command, it.cwd) for it in call.action.effects if isinstance(it, Run)):
        named += (touch.path for touch in analysis.touches if touch.truncates)
        for command in analysis.commands:
            named += (*command.destroys, *(command.discard.files() if command.discard else ()))
    return [path for path in named if UNKNOWN not in path and not checkpoints.can_restore(Path(path))]


class ListCheckpoints(Arguments, frozen=True):
    """List this session's checkpoints: each step that changed files, with its turn and those files."""


class DiffCheckpoints(Arguments, frozen=True):
    """Show the diff of the files that this session's edits and commands changed. Needs no git repository."""

    turn: Annotated[int, Meta(ge=0, le=2**62, description="From this turn of checkpoint_list on; default: all")] = 0
    path: Annotated[str, Meta(description="Only this file or folder")] = ""


def _list(agent: AgentContext, _: ListCheckpoints) -> Action:
    async def run(_: Running) -> Output:
        steps = [step for step in await checkpoints_of(agent.session, agent.workspace).steps(0) if step.paths]
        rows = (f"turn {step.turn}: {excerpt(step.label, 80)} -> {', '.join(step.paths)}" for step in steps)
        return Output("\n".join(rows) or "No step has changed a file.")

    return Action("checkpoints", (Read(agent.workspace.root),), run, ordered=True)


def _diff(agent: AgentContext, given: DiffCheckpoints) -> Action:
    session, workspace, root = agent.session, agent.workspace, agent.workspace.root

    def guarded(change: FileChange) -> FileChange:
        if change.after is None or workspace.policy.may_read(root / change.path):
            return change
        return replace(change, before=None, after=None, note="you may not read it")

    def render(changes: list[FileChange]) -> str:
        wanted = (c for c in changes if not given.path or (root / c.path).is_relative_to(root / given.path))
        return as_text(view_change(guarded(change), session.redactor.redact) for change in wanted)

    async def run(_: Running) -> Output:
        changes = await checkpoints_of(session, workspace).changes(given.turn)
        return Output(await asyncio.to_thread(render, changes) or "No changes.")

    return Action(given.path or "all changes", (Read(root),), run, ordered=True)


class CheckpointsPlugin(Plugin, WriteJournal):
    settings = (CHECKPOINTS,)
    tools = (Tool("checkpoint_list", ListCheckpoints, _list), Tool("checkpoint_diff", DiffCheckpoints, _diff))
    subcommands = {"rewind": "astrid.plugins.checkpoints.cli:app"}

    def __init__(self, session: SessionContext) -> None:
        super().__init__(session)
        # For the receipt, by turn: every agent's results without their contents, and the exits of background jobs.
        self._results: list[tuple[int, ToolResult]] = []
        self._ended_jobs: list[tuple[int, ToolResult]] = []
        self._last_call_turn = -1
        self._has_met_unrestorable = False  # until the gate does, no user can have agreed to lose a file

    def commands(self) -> Iterable[Command]:
        from astrid.plugins.checkpoints.commands import COMMANDS

        return COMMANDS

    def checks(self) -> list[Finding]:
        if reason := why_unobserved():
            way = "It compares the workspace before and after each command, and asks before it takes back what differs."
            return [Finding("rewind", "warning", f"cannot see which program writes a file: {reason}. {way}")]
        return [Finding("rewind", "ok", "sees which program writes each file (seccomp)")]

    def agent_created(self, agent: AgentContext) -> None:
        checkpoints_of(self.session, agent.workspace)  # now, so that no two threads each make one

    async def start(self, past: list[Entry]) -> None:
        checkpoints, options = checkpoints_of(self.session), self.session.options
        with contextlib.suppress(AstridError):  # the first write raises it again, and is refused
            await checkpoints.recover()
        if options.fork and options.resume:
            await checkpoints.copy_from(options.resume)

    async def restore(self, past: list[Entry], timeline: list[Entry]) -> None:
        checkpoints_of(self.session).begin_turn(self.session.turn)

    def apply(self, entry: Entry) -> None:
        if isinstance(entry.event, ToolResult) and self._counts(self.session.agents.get(entry.agent)):
            self._results.append((self.session.turn, replace(entry.event, content="", images=())))
        elif isinstance(entry.event, UserMessage) and entry.agent == MAIN:
            checkpoints_of(self.session).begin_turn(self.session.turn)

    async def written(self) -> list[Written] | None:
        found = await checkpoints_of(self.session).written()
        return None if found is None else [Written(path, folder) for path, folder in found.items()]

    def can_restore(self, workspace: Workspace, path: Path) -> bool:
        if checkpoints_of(self.session, workspace).can_restore(path):
            return True
        self._has_met_unrestorable = True
        return False

    @contextlib.asynccontextmanager
    async def around_call(self, agent: AgentContext, call: Call, run: CallRun) -> AsyncIterator[None]:
        def job_ended(ending: Exit) -> None:
            self._ended_jobs.append((self.session.turn, ToolResult(call.id, "ok", "", call.title, ending)))

        self._last_call_turn = self.session.turn
        if self._counts(agent):
            run.job_ended = job_ended
        async with agent.state(SecretRestorer).around(call, run), contextlib.AsyncExitStack() as stack:
            if not run.read_only:
                paths = [effect.path for effect in call.action.effects if isinstance(effect, Write)]
                label = f"{call.tool} {call.title}"[:200]
                step = checkpoints_of(self.session, agent.workspace).step(call.id, label, paths)
                run.checkpoint = await stack.enter_async_context(step)
                if any(isinstance(effect, Run) for effect in call.action.effects):
                    await stack.enter_async_context(self._guarding_losses(agent.workspace, call, run))
            yield

    @contextlib.asynccontextmanager
    async def _guarding_losses(self, workspace: Workspace, call: Call, run: CallRun) -> AsyncIterator[None]:
        """Tells the recorder what the user has let a command destroy, and the model what the recorder refused."""
        checkpoints = checkpoints_of(self.session, workspace)
        if self._has_met_unrestorable and (approved := await asyncio.to_thread(_approved_losses, checkpoints, call)):
            await checkpoints.request("approve_loss", call.id, approved)
        yield
        with contextlib.suppress(AstridError):  # the command has run, so its result must not be lost
            if checkpoints.in_use and (refused := await checkpoints.request("take_refused", call.id)):
                run.notes.append(REFUSED.format(names=valid(first_few(refused, 10))))

    async def after_turn(self, agent: AgentContext, outcome: Outcome) -> Outcome:
        return replace(outcome, receipt=await self.receipt(agent))

    async def receipt(self, agent: AgentContext) -> Receipt | None:
        """Of the work since the user last spoke, for the main agent."""
        assert isinstance(agent, MainAgent)
        for kept in (self._results, self._ended_jobs):
            kept[:] = [(turn, result) for turn, result in kept if turn >= agent.first_turn]
        checkpoints = checkpoints_of(self.session)
        if self._last_call_turn < agent.first_turn or not checkpoints.in_use:
            return None
        from astrid.plugins.checkpoints.receipt import make_receipt

        results, jobs = ([result for _, result in kept] for kept in (self._results, self._ended_jobs))
        return await make_receipt(checkpoints, agent.first_turn, results, jobs)

    async def carry_over(self, agent: AgentContext, most_items: int) -> list[str]:
        files = (await checkpoints_of(self.session, agent.workspace).files(0)).certain
        return [f"Changed files: {first_few(files, most_items)}"] if files else []

    def _counts(self, agent: AgentContext | None) -> bool:
        """Whether its checks belong in the receipt. One that ran in another copy says nothing of the user's files."""
        return not agent or agent.workspace is self.session.workspace
