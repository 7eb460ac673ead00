"""A worker: it takes sessions from the queue, a stream with one consumer group, and rebuilds it from the bucket."""

import asyncio
import contextlib
import hashlib
import itertools
import os
import random
import re
import socket
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from astrid.host.cluster import queue
from astrid.host.cluster.connection import Cluster
from astrid.host.cluster.log import step_secrets
from astrid.host.cluster.signing import public_key
from astrid.host.worker.ownership import Ownership, WorkerContext
from astrid.host.worker.step_writer import RETRY_SECONDS, retry_until_reachable
from astrid.host.worker.terms import WorkerLimits
from astrid.protocol.errors import AstridError, UnreachableError
from astrid.providers.keys import declare_secret_variables
from astrid.util.files import Lock, remove_folder
from astrid.util.tasks import cancel_all

GROUP = "workers"
_SESSION_ID = re.compile(rb"[0-9a-z]{1,64}")
_SEEN_DAYS = 30  # for which a machine remembers how long a session's log was
_CLOSING_SECONDS = 5  # that abandoned sessions get to stop their commands and remove their files
_CREDENTIAL = re.compile(r"AWS_.*(KEY|TOKEN|CREDENTIALS).*")


class Worker:
    def __init__(self, cluster: Cluster, terms: WorkerLimits, slots: int, log: Callable[[str], None]) -> None:
        """Blocks."""
        self._cluster, self._slots, self._log = cluster, slots, log
        self._stream, self._lease_seconds = cluster.redis_key("queue"), cluster.settings.lease_seconds
        machine = f"{socket.gethostname().partition('.')[0]}-{hashlib.sha256(bytes(cluster.home)).hexdigest()[:4]}-"
        self.name = f"{machine}{os.getpid()}"
        folder, self._lock = _own_folder(cluster.home.resolve() / "cluster" / "work")
        for seen in cluster.home.glob("cluster/seen/*"):
            with contextlib.suppress(FileNotFoundError):
                if seen.stat().st_mtime < time.time() - _SEEN_DAYS * 86400:
                    seen.unlink()
        self._context = WorkerContext(
            cluster, machine, self.name, terms, step_secrets(terms.settings, cluster), folder, log
        )
        self._holding: dict[bytes, tuple[Ownership, asyncio.Task[None]]] = {}  # by entry of the stream
        self._draining = False
        self._changed = asyncio.Event()  # a slot is free, or it has begun to drain
        self._claim_after = 0.0
        self._claim_cursor: Any = "0-0"
        self._outage_since: float | None = None
        urls = (name for name, value in os.environ.items() if cluster.settings.redis in value)
        declare_secret_variables([*filter(_CREDENTIAL.fullmatch, os.environ), *urls, "REDISCLI_AUTH"])

    def drain(self) -> None:
        """Takes no more sessions, and hands each of its own over at its next step."""
        self._draining = True
        self._changed.set()
        for ownership, _ in self._holding.values():
            ownership.drain()

    async def run(self) -> None:
        """Until it has drained. Raises `UnreachableError` if an outage kept it from handing its sessions over."""
        if not await self._reach_servers():
            return
        terms, key = self._context.terms, public_key(self._cluster.key)
        budget = terms.budget_usd or terms.settings.budget.session_usd
        self._log(
            f"Worker {self.name} is ready: {self._slots} slots, up to {terms.mode} mode and ${budget:,g}. Key: {key}"
        )
        tasks = [asyncio.create_task(it) for it in (self._work(), self._keep_reporting())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
            if self._holding:
                await self._abandon_sessions()
                raise UnreachableError(
                    "Stopped without handing the sessions over, as a server is down. "
                    "Once it is back, another worker goes on from their last stored steps."
                )
        finally:
            await cancel_all(tasks)
            with contextlib.suppress(AstridError), self._cluster.reaching_redis():
                await self._cluster.redis.hdel(self._cluster.redis_key("workers"), self.name)

    async def _work(self) -> None:
        while not self._draining:
            self._changed.clear()
            if len(self._holding) >= self._slots:
                await self._changed.wait()
            else:
                await self._take_next()
        await asyncio.gather(*(task for _, task in self._holding.values()))

    async def _abandon_sessions(self) -> None:
        for ownership, _ in self._holding.values():
            ownership.abandon()
        _, retrying = await asyncio.wait([task for _, task in self._holding.values()], timeout=_CLOSING_SECONDS)
        await cancel_all(retrying)

    async def _reach_servers(self) -> bool:
        """Waits out an outage, as a machine may start before its servers. False if it is told to stop meanwhile."""
        while not self._draining:
            try:
                await self._cluster.bucket.check_conditional_writes()
                await self._report()
            except UnreachableError as error:
                self._note_outage(error)
                await asyncio.sleep(RETRY_SECONDS)
            else:
                return True
        return False

    async def _take_next(self) -> None:
        try:
            entries, overdue = await self._next_entries()
        except AstridError as error:
            self._note_outage(error)
            await asyncio.sleep(RETRY_SECONDS)
            return
        for entry, fields in entries:
            session = (fields or {}).get(b"session", b"")
            if not _SESSION_ID.fullmatch(session):
                await retry_until_reachable(partial(self._remove, entry))
            elif entry not in self._holding:
                ownership = Ownership(self._context, session.decode())
                self._holding[entry] = ownership, asyncio.create_task(self._attend(entry, ownership, overdue))
                if self._draining:
                    ownership.drain()

    async def _next_entries(self) -> tuple[list[Any], bool]:
        """First one that another worker has left unattended, if there is one. Also returns whether it is."""
        from redis.exceptions import ResponseError

        redis, pause = self._cluster.redis, min(1, self._lease_seconds / 4)
        with self._cluster.reaching_redis():
            try:
                if time.monotonic() >= self._claim_after:
                    idle = round(self._lease_seconds * 1000)
                    found = await redis.xautoclaim(self._stream, GROUP, self.name, idle, self._claim_cursor, count=1)
                    self._claim_cursor = found[0]
                    if found[1] or found[0] != b"0-0":
                        return found[1], True
                    self._claim_after = time.monotonic() + pause / 2
                # The wait varies, so that an entry which one worker keeps declining reaches another.
                wait = round(1000 * pause * random.uniform(0.5, 1))
                fresh: Any = await redis.xreadgroup(GROUP, self.name, {self._stream: ">"}, count=1, block=wait)
            except ResponseError as error:
                if not any(word in str(error) for word in ("NOGROUP", "UNBLOCKED")):
                    raise
                await self._create_group()
                return [], False
        return (fresh[0][1] if fresh else []), False

    async def _create_group(self) -> None:
        from redis.exceptions import ResponseError

        with contextlib.suppress(ResponseError):  # another worker was first
            await self._cluster.redis.xgroup_create(self._stream, GROUP, "0", mkstream=True)

    async def _attend(self, entry: bytes, ownership: Ownership, overdue: bool) -> None:
        try:
            if await ownership.take(overdue):
                await self._remove(entry)
        except UnreachableError as error:
            self._note_outage(error)
        except Exception as error:  # the entry stays, and a session that fails like this three times is parked
            self._log(f"A session has failed: {error if isinstance(error, AstridError) else repr(error)}")
        finally:
            del self._holding[entry]
            self._changed.set()

    async def _remove(self, entry: bytes) -> None:
        with self._cluster.reaching_redis():
            pipeline = self._cluster.redis.pipeline()
            pipeline.xack(self._stream, GROUP, entry)
            pipeline.xdel(self._stream, entry)
            await pipeline.execute()

    def _note_outage(self, error: AstridError) -> None:
        self._claim_after = time.monotonic() + self._lease_seconds  # the others need time to renew their leases
        if self._outage_since is None:
            self._log(f"Paused. {error}")
            self._outage_since = time.monotonic()

    async def _keep_reporting(self) -> None:
        """Returns only during a drain, once an outage has lasted as long as a lease."""
        while True:
            try:
                await self._report()
                await self._requeue_unfinished()
                if self._outage_since or self._draining:
                    await self._cluster.bucket.has("unfinished")  # it raises if that server is down
                if self._outage_since:
                    self._log("Going on.")
                self._outage_since = None
            except AstridError as error:
                if self._draining and (since := self._outage_since) and time.monotonic() > since + self._lease_seconds:
                    return
                self._note_outage(error)
            await asyncio.sleep(min(self._lease_seconds / 4, 2))

    async def _report(self) -> None:
        """Says that this worker is alive, and that it attends to its entries."""
        cluster, expires = self._cluster, time.time() + max(self._lease_seconds, 5)
        info = queue.WorkerInfo(self.name, public_key(cluster.key), self._slots, len(self._holding), expires)
        with cluster.reaching_redis():
            pipeline = cluster.redis.pipeline(transaction=False)
            pipeline.hset(cluster.redis_key("workers"), self.name, msgspec.msgpack.encode(info))
            if self._holding:
                pipeline.xclaim(self._stream, GROUP, self.name, 0, list(self._holding), justid=True)
            await pipeline.execute(raise_on_error=False)  # the group is gone if Redis has lost its data

    async def _requeue_unfinished(self) -> None:
        """One worker does this each time that a lease would expire, and at once if Redis has lost its data."""
        cluster, redis = self._cluster, self._cluster.redis
        with cluster.reaching_redis():
            if not await redis.set(
                cluster.redis_key("swept"), self.name, nx=True, px=round(self._lease_seconds * 1000)
            ):
                return
            entries: Any = await redis.xrange(self._stream)
            queued = {fields.get(b"session") for _, fields in entries}
            for marker in sorted(await cluster.bucket.list("unfinished"), key=lambda it: it.modified):
                if _SESSION_ID.fullmatch(session := marker.key.rpartition("/")[2].encode()) and session not in queued:
                    await queue.enqueue(cluster, session.decode())
            await self._create_group()
            alive = {worker.name.encode() for worker in await queue.workers(cluster)}
            for name in set(await redis.hkeys(cluster.redis_key("workers"))) - alive:
                await redis.hdel(cluster.redis_key("workers"), name)
            for consumer in await redis.xinfo_consumers(self._stream, GROUP):
                if consumer["name"] not in alive and not consumer["pending"]:
                    await redis.xgroup_delconsumer(self._stream, GROUP, consumer["name"])


def _own_folder(parent: Path) -> tuple[Path, Lock]:
    """The first that no living worker has, emptied of what a dead one left."""
    parent.mkdir(0o700, parents=True, exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(BlockingIOError):
            lock, folder = Lock(parent / f"{number}.lock", wait=False), parent / str(number)
            break
    if folder.exists():
        remove_folder(folder)
    return folder, lock
