"""Deletes a cluster's old sessions, and the blobs that no session refers to."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from astrid.host.cluster import queue
from astrid.host.cluster.connection import Cluster
from astrid.host.cluster.records import STEP_BYTES, Step, Task, unfinished_key
from astrid.host.cluster.signing import UntrustedError, public_key, verify
from astrid.storage.bucket import StoredObject

_DAY = 86_400
BLOB_GRACE_SECONDS = _DAY  # between the upload of a blob and the task that names it, with room for wrong clocks


async def clean_up(cluster: Cluster, days: int, everyone: bool, agree: Callable[[str], bool]) -> str:
    """Returns a sentence about what it did."""
    bucket, now = cluster.bucket, time.time()
    sessions = _by_session(await bucket.list("sessions"))
    old = [session for session, objects in sessions.items() if now - max(it.modified for it in objects) >= days * _DAY]
    if not everyone:
        own = await queue.read_all(lambda session: _is_own(cluster, sessions[session]), old)
        old = [session for session, is_own in zip(old, own, strict=True) if is_own]
    if old and not agree(f"Delete {len(old)} sessions in {bucket.name} unused for {days} days?"):
        return "The cluster's sessions stay."
    deleted = sum(await queue.read_all(lambda session: _delete_if_idle(cluster, session, sessions[session]), old))
    freed = await _delete_unused_blobs(cluster, now - BLOB_GRACE_SECONDS)
    return f"In {bucket.name}, deleted {deleted} of {len(old)} old sessions and {freed / 1e6:,.1f} MB of unused files."


def _by_session(objects: list[StoredObject]) -> dict[str, list[StoredObject]]:
    sessions = defaultdict(list)
    for it in objects:
        sessions[it.key.split("/")[1]].append(it)
    return sessions


async def _read(cluster: Cluster, key: str) -> tuple[Task | Step, str] | None:
    """A task or step with its signer. None for anything else, and for what is damaged."""
    kinds: dict[str, type[Task | Step]] = {"tasks": Task, "log": Step}
    if kind := kinds.get(key.split("/")[-2]):
        with contextlib.suppress(UntrustedError):
            return verify(await cluster.bucket.get(key, STEP_BYTES) or b"", kind, None)
    return None


async def _is_own(cluster: Cluster, objects: list[StoredObject]) -> bool:
    """Whether this user began it, with a task or by pushing it."""
    first = min(objects, key=lambda it: (it.key.endswith("/record"), it.modified, "/log/" in it.key, it.key))
    found = await _read(cluster, first.key)
    return found is not None and found[1] == public_key(cluster.key)


async def _delete_if_idle(cluster: Cluster, session: str, objects: list[StoredObject]) -> bool:
    bucket = cluster.bucket
    if await bucket.has(unfinished_key(session)) or (cluster.settings.redis and await queue.owner(cluster, session)):
        return False
    if await bucket.list(f"sessions/{session}") != objects:  # it was used while the user was being asked
        return False
    # Tasks go first. If this is cut short, a task without the log that answers it could run again.
    tasks = [it.key for it in objects if "/tasks/" in it.key]
    await bucket.delete(tasks)
    await queue.forget(cluster, session)
    await bucket.delete([it.key for it in objects if it.key not in tasks])
    return True


async def _delete_unused_blobs(cluster: Cluster, before: float) -> int:
    """Returns the bytes freed."""
    bucket = cluster.bucket
    sizes = {it.key.removeprefix("blobs/"): it.size for it in await bucket.list("blobs") if it.modified < before}
    if not sizes:
        return 0
    keys = [it.key for it in await bucket.list("sessions")]
    used = set().union(*await queue.read_all(partial(_blobs_named, cluster), keys))
    unused = [digest for digest in sizes if digest not in used]
    gone = await queue.read_all(lambda digest: bucket.delete_blob(digest, before), unused)
    return sum(sizes[digest] for digest, is_gone in zip(unused, gone, strict=True) if is_gone)


async def _blobs_named(cluster: Cluster, key: str) -> set[str]:
    if not (found := await _read(cluster, key)):
        return set()
    record = found[0]
    changed = {change.blob for change in record.changes} if isinstance(record, Step) else set()
    return changed.union(record.files.packs if record.files else ())
