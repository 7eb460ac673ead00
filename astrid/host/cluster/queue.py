"""The queue of sessions that wait for a worker, and what lists show. Redis only mirrors the bucket here."""

import asyncio
import contextlib
import os
import sys
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from astrid.host.cluster.connection import Cluster
from astrid.host.cluster.records import TASK_BYTES, SessionRecord, Task, record_key, task_key, unfinished_key
from astrid.host.cluster.signing import sign
from astrid.protocol.errors import AstridError, UsageError
from astrid.protocol.requests import SessionSummary
from astrid.protocol.text import valid_throughout
from astrid.protocol.wording import excerpt
from astrid.storage.expiring_lease import Holder, holder
from astrid.storage.schema import TITLE_LENGTH

T = TypeVar("T")
MOST_QUEUED = 10_000
_RECORD_BYTES = 4 * 1024**2  # a larger one counts as damaged
_PARALLEL_READS = 32


class WorkerInfo(Struct, frozen=True):
    name: str
    key: str  # its public one
    slots: int
    busy: int
    expires: float  # it counts as gone unless it reports again by then


class Health(NamedTuple):
    queued: int
    workers: list[WorkerInfo]
    parked: list[SessionRecord]


async def submit(cluster: Cluster, task: Task) -> None:
    """Once this has stored the task, it runs even if Redis loses it. Sending the same task again does no harm."""
    with cluster.reaching_redis():
        if await cluster.redis.xlen(cluster.redis_key("queue")) >= MOST_QUEUED:
            raise UsageError(f"The queue is full, with {MOST_QUEUED:,} tasks. Start more workers, or try again later.")
    title = excerpt(" ".join(task.text[: 10 * TITLE_LENGTH].split()), TITLE_LENGTH)
    new = SessionRecord(SessionSummary(task.session, task.origin, title, "", task.created, task.created, 0, ""))
    summary = (await stored_record(cluster, task.session) or new).summary
    summary = replace(summary, state="queued", updated=time.time(), activity="", receipt="", exit_code=None)
    await _send(cluster, task, summary)


async def cancel(cluster: Cluster, session: str) -> None:
    """Calls off a queued session's tasks, and the turn that a worker has left unfinished."""
    if not (record := await stored_record(cluster, session)):
        raise UsageError(f"The cluster has no session {session}.")
    summary = replace(record.summary, state="closed", updated=time.time(), activity="Interrupted.", exit_code=130)
    await _send(cluster, Task(session, os.urandom(16).hex(), time.time(), "", cancels=True), summary)


async def _send(cluster: Cluster, task: Task, summary: SessionSummary) -> None:
    if len(data := sign(task, cluster.key)) > TASK_BYTES:
        raise UsageError(f"The task is over the limit of {TASK_BYTES >> 20} MiB. Put long text in a file.")
    await cluster.bucket.put(task_key(task.session, task.key), data)
    await cluster.bucket.put(unfinished_key(task.session), b"")
    await save_record(cluster, SessionRecord(summary))
    await enqueue(cluster, task.session)


async def enqueue(cluster: Cluster, session: str) -> None:
    """An entry only tells a worker to look at the session, so one too many does no harm."""
    with cluster.reaching_redis():
        await cluster.redis.xadd(cluster.redis_key("queue"), {"session": session})


async def owner(cluster: Cluster, session: str) -> Holder | None:
    with cluster.reaching_redis():
        return await holder(cluster.redis, cluster.redis_key("lease", session))


async def records(cluster: Cluster) -> list[SessionRecord]:
    """The newest first. Without Redis in the settings, they come from the bucket."""
    if not cluster.settings.redis:
        found = await _stored_records(cluster)
    else:
        with cluster.reaching_redis():
            key = cluster.redis_key("records")
            if not await cluster.redis.hexists(key, ""):  # the empty field says that the hash is complete
                pipeline = cluster.redis.pipeline(transaction=False)
                for record in await _stored_records(cluster):
                    pipeline.hsetnx(key, record.summary.id, msgspec.msgpack.encode(record))
                pipeline.hset(key, "", b"")
                await pipeline.execute()
            found = _decoded(await cluster.redis.hvals(key), SessionRecord)
    return sorted(found, key=lambda record: -record.summary.updated)


async def stored_record(cluster: Cluster, session: str) -> SessionRecord | None:
    return next(iter(_decoded([await cluster.bucket.get(record_key(session), _RECORD_BYTES)], SessionRecord)), None)


async def save_record(cluster: Cluster, record: SessionRecord, *, durable: bool = True) -> None:
    """What changes with every step need not be `durable`, and then only Redis gets it."""
    session, data = (
        record.summary.id,
        msgspec.msgpack.encode(replace(record, summary=replace(record.summary, remote=True))),
    )
    if durable:
        await cluster.bucket.put(record_key(session), data)
    if cluster.settings.redis:
        with cluster.reaching_redis():
            await cluster.redis.hset(cluster.redis_key("records"), session, data)


async def forget(cluster: Cluster, session: str) -> None:
    """For a session that was deleted from the bucket."""
    if cluster.settings.redis:
        with cluster.reaching_redis():
            await cluster.redis.hdel(cluster.redis_key("records"), session)
            await cluster.redis.zrem(cluster.redis_key("steps"), session)


async def note_step(cluster: Cluster, session: str, number: int) -> None:
    """A chain of signatures cannot show that its end was deleted, so Redis keeps the length of each log."""
    with contextlib.suppress(AstridError), cluster.reaching_redis():  # the next step makes up for it
        await cluster.redis.zadd(cluster.redis_key("steps"), {session: number}, gt=True)


async def steps_written(cluster: Cluster, session: str) -> int:
    """As far as Redis knows, if there is one. Ask before reading the log, which may grow meanwhile."""
    with contextlib.suppress(AstridError), cluster.reaching_redis():
        return int(min(await cluster.redis.zscore(cluster.redis_key("steps"), session) or 0, sys.maxsize))
    return 0


async def workers(cluster: Cluster) -> list[WorkerInfo]:
    with cluster.reaching_redis():
        found = _decoded(await cluster.redis.hvals(cluster.redis_key("workers")), WorkerInfo)
    return sorted((worker for worker in found if worker.expires > time.time()), key=lambda worker: worker.name)


async def health(cluster: Cluster) -> Health:
    found = await records(cluster)
    return Health(
        sum(record.summary.state == "queued" for record in found),
        await workers(cluster),
        [record for record in found if record.parked],
    )


async def read_all(read: Callable[[str], Awaitable[T]], keys: Iterable[str]) -> list[T]:
    """Several at a time."""
    slots = asyncio.Semaphore(_PARALLEL_READS)

    async def one(key: str) -> T:
        async with slots:
            return await read(key)

    return await asyncio.gather(*map(one, keys))


async def _stored_records(cluster: Cluster) -> list[SessionRecord]:
    sessions = await cluster.bucket.folders("sessions")
    read = partial(cluster.bucket.get, most=_RECORD_BYTES)
    return _decoded(await read_all(read, map(record_key, sessions)), SessionRecord)


def _decoded(values: Iterable[bytes | str | None], kind: type[T]) -> list[T]:
    """Anyone who can write to the servers may have written these, so what is damaged is left out."""
    found = []
    for value in values:
        with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            if isinstance(value, bytes):
                found.append(valid_throughout(msgspec.msgpack.decode(value, type=kind)))
    return found
