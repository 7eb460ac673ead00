"""One session on a worker, from unpacking its files until it is finished, handed over or lost."""

import asyncio
import contextlib
import os
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from astrid.host.client import LocalHost
from astrid.host.cluster.changes import ChangeTracker, left_out, named
from astrid.host.cluster.connection import Cluster
from astrid.host.cluster.log import (
    SupersededError,
    entries_of,
    files_of,
    pushed_denials,
    store_locally,
    without_grants,
    without_shell_folder,
)
from astrid.host.cluster.records import Task
from astrid.host.cluster.tunnel import serve_clients
from astrid.host.cluster.unpack import unpack
from astrid.host.live_state import ACTIVITY_LENGTH, LiveState
from astrid.host.worker.backlog import Backlog
from astrid.host.worker.step_writer import ReplicatedEventStore, StepWriter, retry_until_reachable
from astrid.host.worker.terms import WorkerLimits
from astrid.protocol import requests
from astrid.protocol.effects import Effect
from astrid.protocol.errors import AstridError, ToolError, UsageError
from astrid.protocol.events import MAIN, Choices, Entry, Outcome, Remark
from astrid.protocol.messages import Notice, Reply, UserMessage
from astrid.protocol.requests import SessionSummary
from astrid.protocol.wording import excerpt
from astrid.runtime.context import AgentContext, SessionContext
from astrid.runtime.options import ServedOptions
from astrid.runtime.plugin import Plugin
from astrid.runtime.session import Session
from astrid.runtime.user_commands import run_confirmed_command
from astrid.storage.database import Database
from astrid.storage.protocols import EventStore
from astrid.tools.shell import Bash
from astrid.util.tasks import cancel_all

IDLE_SECONDS = 300  # for which a terminal or a background command keeps an idle session in its slot
_AUDIT_SECONDS = 0.25  # a call that takes longer has its audit entry stored without waiting for its result
MOVED = (
    "This session has moved to another machine. The workspace is now {workspace}, and the shell starts there. "
    "Its files are as they were after your last finished call, except that ignored ones may be missing. "
    "Background commands and sub-agents have ended, and your wake-ups will not fire. Go on."
)


class WorkerSession(Plugin):
    """It joins the session as its last plugin, and is the `Worker` in its options."""

    session: Session

    def __init__(
        self, cluster: Cluster, terms: WorkerLimits, backlog: Backlog, writer: StepWriter, folder: Path
    ) -> None:
        self._cluster, self._terms, self._backlog, self._writer, self._folder = cluster, terms, backlog, writer, folder
        self.loosest_mode = terms.mode
        self.workspace: Path | None = None
        self.news = asyncio.Event()  # its line in lists may have changed
        self.taken = {task.key for task in backlog.tasks}
        self._host, self._live = LocalHost(outlives_clients=True), LiveState()
        self._closing = asyncio.Event()
        self._setup, self._started, self._draining = backlog.first.setup, False, False
        self._held: set[str] = set()  # the agents that wait before a step, for the handover
        self._outcome: Outcome | None = None
        self._audit_pending = asyncio.Event()

    async def run(self, token: int, title: str) -> None:
        """Returns when the session has closed. Unless the writer has ended by then, its work is finished."""
        try:
            await self._open(title)
            watchers = [self._host.finished(), self._writer.ended.wait(), self._hand_over(), self._idle_for_long()]
            helpers = [serve_clients(self._cluster, self.session.id, token), self._store_audit()]
            tasks: list[asyncio.Task[Any]] = [asyncio.create_task(it) for it in (*watchers, *helpers)]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                await cancel_all(tasks)
            for task in done:
                task.result()
        except SupersededError:
            pass
        finally:
            self._closing.set()
            with contextlib.suppress(SupersededError):
                await self._host.close()

    def drain(self) -> None:
        self._draining = True
        if self._started:
            self.session.changed()

    def deliver(self, tasks: list[Task]) -> None:
        """Tasks that were queued just as this worker took the session."""
        for task in tasks if self._started and self._host.in_use and not self._draining else ():
            self.taken.add(task.key)
            if task.cancels:
                self.session.cancel()
            elif task.text:
                self._send(UserMessage(task.text, key=task.key))

    def summary(self, base: SessionSummary) -> SessionSummary:
        if not self._started:
            return replace(base, state="working", activity="Getting the files", receipt="", exit_code=None)
        session, status = self.session, self.session.status
        outcome = None if status.working else self._outcome
        ending = outcome.reason if outcome else ""
        return replace(
            base,
            state="needs_you" if self._live.asked else "working" if status.working else "idle",
            title=status.title or base.title,
            branch=status.branch,
            cost_usd=status.usage.cost_usd,
            estimated=status.usage.estimated,
            activity=excerpt(session.clean(self._live.activity or ending), ACTIVITY_LENGTH),
            receipt=outcome.receipt.text if outcome and outcome.receipt else "",
            exit_code=outcome.exit_code if outcome else None,
        )

    # What the session calls.

    def wrap_log(self, log: EventStore) -> EventStore:
        return ReplicatedEventStore(log, self._writer, len(entries_of(self._backlog.steps)), self._closing)

    def plugin(self, session: SessionContext) -> Plugin:
        assert isinstance(session, Session)
        self.session = session
        self._writer.collect = ChangeTracker(self._cluster, session, self._top).collect
        return self

    def audit(self, kind: str, effects: tuple[Effect, ...], fields: dict[str, str]) -> None:
        entry = self._cluster.audit_log.describe(self.session, kind, effects, fields)
        self._writer.audit.append(entry)
        self._audit_pending.set()

    async def before_step(self, agent: AgentContext) -> bool:
        await self._writer.connected.wait()
        if self._draining:
            self._held.add(agent.id)
            self.session.changed()
            await asyncio.Event().wait()  # until the session is closed
        if self._setup and agent.id == MAIN and agent.mode != "plan":
            await self._set_up(agent)
        return True

    async def _open(self, title: str) -> None:
        backlog, task, cluster = self._backlog, self._backlog.first, self._cluster
        files, changes = files_of(backlog.steps, next((it.files for it in backlog.tasks if it.files), None))
        if not files:
            raise UsageError("The task came without a workspace. Send it again.")

        async def unpack_afresh() -> Path:  # an outage may have left half of one
            return await unpack(cluster, files, changes, self._folder / os.urandom(2).hex())

        workspace = self.workspace = await retry_until_reachable(unpack_afresh)
        self._top = workspace.parents[len(Path(files.inner).parts) - 1] if files.inner else workspace
        entries = [
            without_shell_folder(entry)
            for step in backlog.steps
            for entry in (without_grants(step.entries, self.loosest_mode) if step.kind == "pushed" else step.entries)
        ]
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback((database := Database(cluster.home)).close)
            await store_locally(database, backlog.session, workspace, entries, title if entries else "")

        last = next((it.event for it in reversed(entries) if isinstance(it.event, Choices)), None)
        flags, notes = self._terms.flags_for(task.flags, last)
        flags["permissions"]["deny"] = list(
            dict.fromkeys([*flags["permissions"]["deny"], *pushed_denials(backlog.steps)])
        )
        is_new = task in backlog.pending
        options = ServedOptions(
            workspace,
            flags,
            resume=backlog.session,
            trust=task.trust and self._terms.trust,
            trust_with="--trust to the worker",
            flags_from="the task",
            agent=task.agent,
            until=task.until if is_new else (),
            attempts=task.attempts if is_new else 0,
            worker=self,
        )
        client = self._host.connect("worker")
        opening = asyncio.create_task(self._start(client, options, notes if is_new else [], bool(entries)))
        lost = asyncio.create_task(self._writer.ended.wait())
        await asyncio.wait([opening, lost], return_when=asyncio.FIRST_COMPLETED)
        if not lost.cancel():  # an append waits for this before it fails
            self._closing.set()
        await opening

    async def _start(self, client: requests.Client, options: ServedOptions, notes: list[str], moved: bool) -> None:
        await client.request(requests.OpenSession(options))
        session, turn, messages = self.session, self._backlog.open_turn, self._backlog.messages
        outcomes = (it.event for it in reversed(entries_of(self._backlog.steps)) if it.agent == MAIN)
        self._outcome = next((event for event in outcomes if isinstance(event, Outcome)), None)
        session.events.subscribe(self._hear)
        where = Remark(f"Running on worker {self._writer.worker}.")
        missing = left_out(files_of(self._backlog.steps)[1])
        lost = f"This was not stored when the session moved, so it is missing or out of date: {named(missing)}."
        notes = [*notes, lost] if missing else notes
        await session.record(where, *(Remark(note, "warning") for note in notes))
        if isinstance(turn, Reply) and not (turn.calls or session.has_goal):  # only its outcome was still missing
            await session.record(Outcome("done", turn.usage, turn.seconds, 1))
            turn = None
        if moved and (turn or messages):
            text = MOVED.format(workspace=options.workspace)
            session.main.post(Notice("move", f"{text} {lost}" if missing else text), wake=bool(turn))
        for message in messages:
            self._send(message)
        self._started = True
        self.news.set()
        await client.request(requests.Activate())
        await client.request(requests.Leave("detach"))

    def _send(self, message: UserMessage) -> None:
        if message.images:
            self.session.main.post(replace(message, relayed=True))
        else:
            self.session.send(message.text, key=message.key, relayed=True)

    def _hear(self, entry: Entry) -> None:
        self._live.apply(entry)
        if isinstance(entry.event, Outcome) and entry.agent == MAIN:
            self._outcome = entry.event
        self.news.set()

    async def _set_up(self, agent: AgentContext) -> None:
        title, limits = self.session.clean(self._setup), self.session.settings.limits
        try:
            ran, failed = await run_confirmed_command(agent, Bash(self._setup), title, "the set-up command", limits)
        except ToolError as error:
            raise AstridError(f"The set-up command was refused: {error}") from error
        if failed:
            raise AstridError(f"The set-up command failed: {excerpt(ran.output[-ACTIVITY_LENGTH:], ACTIVITY_LENGTH)}")
        self._setup = ""

    async def _store_audit(self) -> None:
        async def write() -> None:
            with contextlib.suppress(SupersededError):  # the writer has ended then, which closes the session
                await self._writer.write()

        while True:
            await self._audit_pending.wait()
            self._audit_pending.clear()
            await asyncio.sleep(_AUDIT_SECONDS)
            if self._writer.audit:
                await asyncio.shield(write())

    async def _hand_over(self) -> None:
        """Once the worker drains, and no agent is in the middle of a step."""
        session = self.session

        def rests(agent: AgentContext) -> bool:
            asks = any(entry.agent == agent.id for entry in self._live.asked.values())
            return agent.id in self._held or asks or bool(agent.children) or not session.status.working

        while not (self._draining and all(map(rests, session.agents.values()))):
            await session.until(lambda: self._draining)
            await asyncio.sleep(0.05)
        if session.status.working:
            unread = tuple(replace(it, key=it.key or os.urandom(8).hex()) for it in session.unread)
            await self._writer.write(kind="handover", unread=unread, with_files=not self._live.asked, is_last=True)

    async def _idle_for_long(self) -> None:
        session = self.session
        while True:
            await session.until(lambda: not session.status.working)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(session.until(lambda: session.status.working), IDLE_SECONDS)
                continue
            if not any([await plugin.has_pending_work() for plugin in session.plugins(Plugin)]):
                return
