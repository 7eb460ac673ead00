"""A session's log in the bucket: a chain of signed steps, and how it becomes a session on this machine."""

import contextlib
import hashlib
import hmac
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from sqlite3 import Connection

from msgspec.structs import replace

from astrid.config.settings import Settings
from astrid.host.cluster.connection import Cluster
from astrid.host.cluster.queue import read_all
from astrid.host.cluster.records import STEP_BYTES, ChangedFile, Files, Step, step_key
from astrid.host.cluster.signing import UntrustedError, sign, verify
from astrid.protocol.effects import Mode, stricter
from astrid.protocol.errors import AstridError, SessionBusyError, UsageError
from astrid.protocol.events import Choices, Entry, Granted, Spent
from astrid.protocol.messages import Exit, Reply, ToolResult, Usage, UserMessage
from astrid.providers.keys import read_key
from astrid.providers.presets import PRESETS, find_endpoint
from astrid.storage import schema
from astrid.storage.database import Database
from astrid.storage.sessions import SqliteEventStore, claimed

_SHORTEST_KEY = 20  # a shorter one is a local server's placeholder, which anyone could guess


class SupersededError(SessionBusyError):
    """Another has written the step that was next, so the session is theirs now."""


def step_secrets(settings: Settings, cluster: Cluster) -> list[bytes]:
    """One for each provider key, for this bucket alone. The key cannot be worked out from it."""
    keys = set()
    for name in {*PRESETS, *settings.providers}:
        with contextlib.suppress(AstridError):
            keys.add(read_key(find_endpoint(name, settings), cluster.home))
    purpose = b"astrid cluster steps\0" + cluster.redis_key().encode()
    return [hmac.digest(key.encode(), purpose, "sha256") for key in sorted(keys) if len(key) >= _SHORTEST_KEY]


async def read_steps(
    cluster: Cluster,
    session: str,
    trusted: Collection[str] | None,
    secrets: Collection[bytes] = (),
    after: Step | None = None,
) -> list[Step]:
    """All, or those that follow `after`. Raises `UntrustedError`. See `verify` for `trusted` and `secrets`."""
    stored = await cluster.bucket.list(f"sessions/{session}/log")
    keys = [it.key for it in stored if not after or it.key > step_key(session, after.number)]
    if large := next((it.key for it in stored if it.size > STEP_BYTES), None):
        raise UntrustedError(f"{large} is over the limit of {STEP_BYTES >> 20} MiB, so astrid did not write it.")
    steps: list[Step] = []
    for data in await read_all(cluster.bucket.get, keys):
        expected = next_step(session, steps[-1] if steps else after)
        try:
            step, _ = verify(data or b"", Step, trusted, secrets)
            if (step.session, step.number, step.previous) != (session, expected.number, expected.previous):
                raise UntrustedError("It is missing, or another is in its place.")
        except UntrustedError as error:
            raise type(error)(f"Step {expected.number} of session {session} cannot be used. {error}") from error
        steps.append(replace(step, digest=hashlib.sha256(data or b"").hexdigest()))
    return steps


def next_step(session: str, last: Step | None) -> Step:
    """An empty step to follow `last`, which is from `read_steps` or `append_step`. Fill it in with `replace`."""
    return Step(session, last.number + 1 if last else 1, last.digest if last else "", 0)


async def append_step(cluster: Cluster, step: Step, secrets: Collection[bytes] = ()) -> Step:
    """Returns it with its digest. Raises `SupersededError`. It may be tried again after an `UnreachableError`."""
    if len(data := sign(step, cluster.key, secrets)) > STEP_BYTES:
        raise UsageError(
            f"Session {step.session} would store over the limit of {STEP_BYTES >> 20} MiB at once. Start a new one."
        )
    if not await cluster.bucket.create(step_key(step.session, step.number), data):
        raise SupersededError(f"Session {step.session} has gone on elsewhere meanwhile.")
    return replace(step, digest=hashlib.sha256(data).hexdigest())


def entries_of(steps: Sequence[Step]) -> list[Entry]:
    return [entry for step in steps for entry in step.entries]


def files_of(steps: Sequence[Step], sent: Files | None = None) -> tuple[Files | None, list[ChangedFile]]:
    """The latest whole workspace, which may be the one that a task has `sent`, and the changes since, in order."""
    changes: list[ChangedFile] = []
    for step in steps:
        if step.files:
            sent, changes = step.files, []
        changes += step.changes
    return sent, changes


def pushed_denials(steps: Sequence[Step]) -> tuple[str, ...]:
    """The deny rules of the machine that last pushed the session."""
    return next((step.deny for step in reversed(steps) if step.kind == "pushed"), ())


def without_grants(entries: Sequence[Entry], loosest: Mode) -> list[Entry]:
    """What was allowed on one machine is not allowed on another. The entries keep their ids."""

    def limited(entry: Entry) -> Entry:
        match event := entry.event:
            case Granted():
                return replace(entry, event=Granted(()))
            case Choices():
                return replace(entry, event=replace(event, mode=stricter(event.mode, loosest)))
        return entry

    return [limited(entry) for entry in entries]


async def store_locally(
    database: Database, session: str, workspace: Path, entries: Sequence[Entry], title: str = ""
) -> None:
    """Makes these the local session's entries, in place of any that it has. `local_entries` is the way back."""
    events, now = [entry.event for entry in entries], time.time()
    cost = sum((event.usage for event in events if isinstance(event, Reply | Spent)), Usage()).cost_usd
    said = title or next((event.text for event in events if isinstance(event, UserMessage)), "")
    created, updated = (entries[0].time or now, entries[-1].time or now) if entries else (now, now)

    def write(db: Connection) -> None:
        short = " ".join(database.redact(said[: 100 * schema.TITLE_LENGTH]).split())[: schema.TITLE_LENGTH]
        row = (session, schema.workspace_key(workspace), short, created, updated, cost)
        with claimed(database.home, session):
            db.execute("DELETE FROM passages WHERE session = ?", (session,))
            db.execute("DELETE FROM events WHERE session = ?", (session,))
            db.execute("INSERT OR REPLACE INTO sessions VALUES (?, ?, ?, '', ?, ?, ?, '', 0)", row)
            schema.insert_events(db, session, list(entries))

    await database.write(write)


async def local_entries(database: Database, session: str, workspace: Path) -> list[Entry]:
    """Every entry of a local session, rewound ones too, for the `entries` of a step."""
    return await SqliteEventStore(database, session, workspace).read()


def without_shell_folder(entry: Entry) -> Entry:
    """The folder that the shell was in belongs to another machine."""
    if isinstance(event := entry.event, ToolResult) and isinstance(event.details, Exit):
        return replace(entry, event=replace(event, details=replace(event.details, folder="")))
    return entry
