"""A worker's hold on one session: the lease, the takeover, its line in lists, and letting go."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterable
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple

from msgspec.structs import replace

from astrid.config.home import workspace_folder
from astrid.host.cluster import queue
from astrid.host.cluster.connection import Cluster
from astrid.host.cluster.log import SupersededError, entries_of, next_step
from astrid.host.cluster.records import SessionRecord, unfinished_key
from astrid.host.cluster.signing import UnknownSignerError, UntrustedError
from astrid.host.worker.backlog import TASK_DAYS, Backlog, read_tasks
from astrid.host.worker.step_writer import RETRY_SECONDS, StepWriter, retry_until_reachable
from astrid.host.worker.terms import WorkerLimits
from astrid.host.worker.worker_session import WorkerSession
from astrid.protocol.errors import AstridError, SessionBusyError
from astrid.protocol.events import MAIN, Entry, Outcome, Stop
from astrid.protocol.messages import Usage
from astrid.protocol.requests import SessionSummary
from astrid.storage.database import Database
from astrid.storage.expiring_lease import ExpiringLease
from astrid.storage.schema import session_folder
from astrid.storage.sessions import SqliteEventStore, claimed, list_sessions
from astrid.util.files import remove_folder, write_atomically
from astrid.util.tasks import cancel_all

MOST_DEATHS = 3
_RECORD_SECONDS = 0.25  # between two updates of a session's line in lists


class WorkerContext(NamedTuple):
    cluster: Cluster
    machine: str  # the same for each worker that has this home, and the start of its name
    name: str
    terms: WorkerLimits
    secrets: Collection[bytes]  # by which workers know each other's steps
    folder: Path  # for the sessions' workspaces
    log: Callable[[str], None]


class Ownership:
    def __init__(self, worker: WorkerContext, session: str) -> None:
        self._worker, self._cluster, self._id = worker, worker.cluster, session
        key, self._seconds = self._cluster.redis_key("lease", session), self._cluster.settings.lease_seconds
        self._lease = ExpiringLease(self._cluster.redis, key, worker.name, self._seconds)
        self._running: WorkerSession | None = None
        self._writer: StepWriter | None = None
        self._draining = self._abandoned = False
        self._seen = self._cluster.home / "cluster" / "seen" / session  # how many of its steps this machine knows

    def drain(self) -> None:
        self._draining = True
        if self._running:
            self._running.drain()

    def abandon(self) -> None:
        """Closes the session and stores nothing more. To the next worker, that is as if this one had died."""
        self._abandoned = True
        if self._writer:
            self._writer.ended.set()

    async def take(self, overdue: bool) -> bool:
        """Does what there is to do. False leaves the session in the queue, to be looked at again later.

        `overdue` says that nobody has attended to its entry in the queue for as long as a lease lasts.
        """
        cluster = self._cluster
        if await queue.owner(cluster, self._id):
            return False
        try:
            written = await queue.steps_written(cluster, self._id)
            backlog = await Backlog.read(cluster, self._id, self._worker.secrets)
            written = max(written, await asyncio.to_thread(self._steps_seen, backlog))
            if backlog.tasks and (len(backlog.steps) < written or backlog.lacks_entries):
                raise UntrustedError(
                    f"The last steps of session {self._id} are missing from the storage, so work could be done twice. "
                    f"Restore them, or take what is left with `astrid sessions pull {self._id}`."
                )
        except UnknownSignerError as error:
            return await self._leave_to_others(
                f"{error} If that is the key of one of your workers, add it on the others."
            )
        except UntrustedError as error:
            await self._save(state="closed", activity=str(error), exit_code=1, parked=str(error))
            self._worker.log(f"{self._id}: {error}")
            await cluster.bucket.delete([unfinished_key(self._id)])
            return True
        if not backlog.has_work:
            if backlog.refusal:
                return await self._leave_to_others(f"{backlog.refusal} If you trust that key, add it on the workers.")
            if backlog.steps:  # its worker may have died just before it said so
                await self._save_ending(backlog)
            await self._mark_finished({task.key for task in backlog.tasks})
            return True
        if backlog.is_held and not overdue:  # Redis may have lost a lease that its holder is about to renew
            return False
        with cluster.reaching_redis():
            if not await self._lease.acquire():
                return False
        try:
            return await self._own(backlog)
        except SupersededError:
            return False
        finally:
            with contextlib.suppress(AstridError), cluster.reaching_redis():  # it expires anyway
                await self._lease.release()

    async def _own(self, backlog: Backlog) -> bool:
        worker = self._worker
        blank = next_step(self._id, backlog.steps[-1] if backlog.steps else None)
        writer = StepWriter(self._cluster, replace(blank, token=self._lease.token, worker=worker.name), worker.secrets)
        self._writer = writer
        async with _in_background(self._renew(writer), self._watch(writer)):
            await writer.write(kind="takeover")
            keys = {task.key for task in backlog.tasks}
            if (
                len(deaths := backlog.deaths) >= MOST_DEATHS
                and (backlog.open_turn or backlog.messages)
                and not backlog.is_cancelled
            ):
                reason = f"Parked: {len(deaths)} workers died on it ({', '.join(deaths)}). Send a message to try again."
                await self._end(writer, keys, "error", reason, 1, parks=True)
            elif backlog.is_cancelled:
                await self._end(writer, keys, "cancelled", "Interrupted.", 130)
            elif backlog.has_expired:
                await self._end(writer, keys, "error", f"It waited for over {TASK_DAYS} days. Send it again.", 1)
            elif not await self._run(writer, backlog):
                return False
            keys = self._running.taken if self._running else keys
        await asyncio.to_thread(self._note_seen, writer.written, keys)
        if writer.last_kind == "handover":
            worker.log(f"{self._id}: handed over.")
            await retry_until_reachable(lambda: self._save(state="queued", activity="", exit_code=None))
            await retry_until_reachable(self._release_and_requeue)
        else:
            await retry_until_reachable(lambda: self._mark_finished(keys))
        return True

    async def _run(self, writer: StepWriter, backlog: Backlog) -> bool:
        """False if the session was lost."""
        worker, folder = self._worker, self._worker.folder / os.urandom(4).hex()
        worker.log(f"{self._id}: started.")
        await asyncio.to_thread(self._import_audit, backlog, writer.written)
        running = self._running = WorkerSession(self._cluster, worker.terms, backlog, writer, folder)
        if self._draining:
            running.drain()
        is_cleared = False
        try:
            await self._clear_local_copy(backlog)
            is_cleared = True
            base = await retry_until_reachable(lambda: self._save(state="working", worker=worker.name, exit_code=None))
            async with _in_background(self._publish(running, base)):
                await running.run(self._lease.token, base.title)
            if not writer.ended.is_set():
                await writer.write(kind="finished", tasks=tuple(running.taken), is_last=True)
                ending = replace(running.summary(base), state="closed", updated=time.time())
                await retry_until_reachable(lambda: queue.save_record(self._cluster, SessionRecord(ending)))
                worker.log(f"{self._id}: finished.")
        except AstridError as error:
            if not writer.ended.is_set():
                await self._end(writer, running.taken, "error", str(error), error.exit_code)
        finally:
            if is_cleared:
                await self._move_out(folder, running.workspace)
        if lost := writer.last_kind not in ("finished", "handover"):
            reason = "it cannot be handed over" if self._abandoned else "another worker has it now"
            worker.log(f"{self._id}: {reason}, so its commands were stopped.")
        return not lost

    async def _end(
        self, writer: StepWriter, keys: Collection[str], stop: Stop, reason: str, code: int, parks: bool = False
    ) -> None:
        """Ends the work without opening the session."""
        entries = entries_of(
            (await retry_until_reachable(lambda: Backlog.read(self._cluster, self._id, self._worker.secrets))).steps
        )
        parent = next((entry.id for entry in reversed(entries) if entry.agent == MAIN), None)
        outcome = Entry(Outcome(stop, Usage(), 0, 0, reason, code), MAIN, len(entries) + 1, parent, time.time())
        await writer.write(kind="parked" if parks else "finished", entries=(outcome,), tasks=tuple(keys), is_last=True)
        await retry_until_reachable(
            lambda: self._save(reason if parks else "", state="closed", activity=reason, exit_code=code)
        )
        self._worker.log(f"{self._id}: {reason}")

    async def _save_ending(self, backlog: Backlog) -> None:
        events = (entry.event for entry in reversed(entries_of(backlog.steps)) if entry.agent == MAIN)
        if outcome := next((event for event in events if isinstance(event, Outcome)), None):
            parked = outcome.reason if backlog.steps[-1].kind == "parked" else ""
            receipt = outcome.receipt.text if outcome.receipt else ""
            await self._save(
                parked, state="closed", activity=outcome.reason, receipt=receipt, exit_code=outcome.exit_code
            )

    async def _mark_finished(self, done: Collection[str]) -> None:
        """A sender stores its task and then the marker, so delete the marker first, and then look for new tasks."""
        await self._cluster.bucket.delete([unfinished_key(self._id)])
        if any(await read_tasks(self._cluster, self._id, done)):
            await self._cluster.bucket.put(unfinished_key(self._id), b"")
            await self._save(state="queued", activity="", exit_code=None)
            await self._release_and_requeue()

    async def _release_and_requeue(self) -> None:
        with self._cluster.reaching_redis():
            await self._lease.release()
        await queue.enqueue(self._cluster, self._id)

    async def _leave_to_others(self, reason: str) -> bool:
        record = await queue.stored_record(self._cluster, self._id)
        if record and record.summary.activity != reason and not await queue.owner(self._cluster, self._id):
            await self._save(state="queued", activity=reason)
            self._worker.log(f"{self._id}: {reason}")
        return False

    async def _save(self, parked: str = "", **changes: object) -> SessionSummary:
        now, record = time.time(), await queue.stored_record(self._cluster, self._id)
        summary = record.summary if record else SessionSummary(self._id, "", "", "", now, now, 0, "")
        summary = replace(summary, id=self._id, updated=now, **changes)
        await queue.save_record(self._cluster, SessionRecord(summary, parked))
        return summary

    async def _publish(self, running: WorkerSession, base: SessionSummary) -> None:
        shown = None
        while True:
            running.news.clear()
            if (summary := running.summary(base)) != shown:
                with contextlib.suppress(AstridError):
                    record = SessionRecord(replace(summary, updated=time.time()))
                    await queue.save_record(self._cluster, record, durable=False)
                    shown = summary
            await asyncio.sleep(_RECORD_SECONDS)
            try:
                await asyncio.wait_for(running.news.wait(), self._seconds)
            except TimeoutError:
                shown = None  # Redis may have lost it

    async def _renew(self, writer: StepWriter) -> None:
        while True:
            await asyncio.sleep(
                self._seconds / 4 if writer.connected.is_set() else min(RETRY_SECONDS, self._seconds / 4)
            )
            try:
                with self._cluster.reaching_redis():
                    if not await self._lease.acquire():
                        writer.ended.set()
                writer.connected.set()
            except AstridError:
                writer.connected.clear()

    async def _watch(self, writer: StepWriter) -> None:
        """The bucket also tells of a takeover whose worker has given the lease up again."""
        while True:
            await asyncio.sleep(self._seconds / 4)
            with contextlib.suppress(AstridError):
                await writer.check()
                if running := self._running:
                    running.deliver((await read_tasks(self._cluster, self._id, running.taken))[0])

    def _steps_seen(self, backlog: Backlog) -> int:
        """0 if the session was deleted and then sent anew, with other tasks."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            count, *keys = self._seen.read_text().split()
            return int(count) if any(task.key in keys for task in backlog.tasks) else 0
        return 0

    def _note_seen(self, count: int, keys: Iterable[str]) -> None:
        self._seen.parent.mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(self._seen, " ".join([str(count), *keys]).encode(), 0o600)

    def _import_audit(self, backlog: Backlog, written: int) -> None:
        """Copies the audit entries that other machines have made into this one's log. Blocks."""
        cluster = self._cluster
        foreign = (
            step
            for step in backlog.steps[self._steps_seen(backlog) :]
            if not step.worker.startswith(self._worker.machine)
        )
        cluster.audit_log.append_entries(cluster.home, [entry for step in foreign for entry in step.audit])
        self._note_seen(written, (task.key for task in backlog.tasks))

    async def _clear_local_copy(self, backlog: Backlog) -> None:
        """This home may have the session already: from a worker that died or is paused, or as its user's own."""
        home = self._cluster.home
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback((database := Database(home)).close)
            for info in await list_sessions(database, among=[self._id], scheduled=True):
                if not Path(info.workspace).is_relative_to(self._worker.folder.parent):
                    stack.callback((own := SqliteEventStore(database, self._id, Path(info.workspace))).release)
                    await own.claim()
                    stored = {entry.time for entry in entries_of(backlog.steps)}
                    if any(entry.time not in stored for entry in await own.read()):
                        copy = await own.fork()
                        self._worker.log(
                            f"{self._id}: it has also gone on in {info.workspace}. That is kept as {copy.id}."
                        )
            await asyncio.to_thread(_remove, session_folder(home, self._id))  # with the lock of a paused worker

    async def _move_out(self, folder: Path, workspace: Path | None) -> None:
        home = self._cluster.home

        def forget(db: Connection) -> None:
            with contextlib.suppress(SessionBusyError), claimed(home, self._id):  # a worker with this home may have it
                db.execute("DELETE FROM sessions WHERE id = ?", (self._id,))
                _remove(session_folder(home, self._id))

        database = Database(home)
        with contextlib.suppress(AstridError):
            await database.write(forget)
        await database.close()
        for path in (folder, *([workspace_folder(home, workspace)] if workspace else [])):
            await asyncio.to_thread(_remove, path)


def _remove(folder: Path) -> None:
    with contextlib.suppress(OSError):
        remove_folder(folder)


@contextlib.asynccontextmanager
async def _in_background(*work: Coroutine[None, None, None]) -> AsyncIterator[None]:
    tasks = [asyncio.create_task(it) for it in work]
    try:
        yield
    finally:
        await cancel_all(tasks)
