"""Moves a session between this machine and the bucket. It needs no Redis."""

import asyncio
import contextlib
import itertools
import os
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from astrid.guard.boundary import Boundary
from astrid.host.cluster import git_state, log, queue
from astrid.host.cluster.changes import left_out, named
from astrid.host.cluster.connection import Cluster
from astrid.host.cluster.pulled_files import PulledFiles, Shared, worktree_keeper
from astrid.host.cluster.records import (
    GIT_STATE,
    TASK_BYTES,
    ChangedFile,
    Files,
    GitState,
    SessionRecord,
    Step,
    Task,
    unfinished_key,
)
from astrid.host.cluster.sending import inspect
from astrid.host.cluster.signing import verify
from astrid.host.cluster.upload import Progress, top_to_send, upload
from astrid.protocol.effects import Mode
from astrid.protocol.errors import AstridError, SessionBusyError, UsageError
from astrid.protocol.events import MAIN, Choices, Entry, Goal, Outcome, Ran, Rewound
from astrid.protocol.messages import Notice, Reply, ToolResult, UserMessage
from astrid.protocol.requests import SessionOptions, SessionSummary
from astrid.protocol.text import first_few, valid
from astrid.runtime.session import Session
from astrid.storage.database import Database
from astrid.storage.schema import session_folder
from astrid.storage.sessions import find_session, is_open, list_sessions
from astrid.util.files import write_atomically

_MOVED = "session moved"  # the source of the notice that tells the model where it works now
_NAMES_SHOWN = 20


class _Synced(Struct, frozen=True):
    """A session's last push or pull on this machine."""

    step: int = 0
    files: Shared | None = None


async def push_session(
    cluster: Cluster,
    session_id: str,
    workspace: Path,
    progress: Progress = lambda *_: None,
    local: Session | None = None,
) -> Step:
    """Appends what is new, with the whole workspace, and returns that step. Show its `files.notes` to the user.

    `workspace` is the session's own, not its worktree. The rules are those of `local`, or else of the settings there.
    """
    local = local or await inspect(SessionOptions(workspace))
    may_read, deny = local.workspace.policy.may_read, tuple(local.settings.permissions.deny)
    async with Database(cluster.home) as database:
        info = await find_session(database, session_id)
        ours = await log.local_entries(database, info.id, workspace)
    if await cluster.bucket.has(unfinished_key(info.id)):
        raise UsageError(f"The cluster is at work on session {info.id}. Wait for it, or stop it, and pull it first.")
    steps = await log.read_steps(cluster, info.id, None)  # they are only compared here
    if not steps:
        await queue.forget(cluster, info.id)  # the storage may have been emptied by hand
    theirs, synced = log.entries_of(steps), await asyncio.to_thread(_synced, cluster, info.id)
    shared = _shared_count(ours, theirs)
    files, in_worktree = await _upload_files(cluster, info.id, workspace, may_read, progress)
    latest, changes = log.files_of(steps)
    same_files = bool(latest and not changes and (latest.tree, latest.head) == (files.tree, files.head))
    if theirs[shared:] or (not same_files and any(step.files or step.changes for step in steps[synced.step :])):
        if theirs[shared:] and _holds_work(ours[shared:]):
            raise _diverged(info.id)
        raise UsageError(f"The storage has a newer state of session {info.id}. Pull it first.")
    new = ours[shared:]
    if new and isinstance(last := new[-1].event, Notice) and last.source == _MOVED:
        new.pop()
    if new or not same_files or (deny and deny != log.pushed_denials(steps)):
        step = replace(log.next_step(info.id, steps[-1] if steps else None), kind="pushed", entries=tuple(new))
        step = await log.append_step(cluster, replace(step, files=files, deny=deny))
    else:
        step = replace(steps[-1], files=files)
    base = synced.files.base if in_worktree and synced.files else "" if in_worktree else files.tree
    await asyncio.to_thread(_note_synced, cluster, info.id, _Synced(step.number, Shared(base, files.tree)))
    summary = SessionSummary(**asdict(replace(info, workspace=valid(info.workspace))))
    await queue.save_record(cluster, SessionRecord(summary))
    return step


async def _upload_files(
    cluster: Cluster, session: str, workspace: Path, may_read: Callable[[Path], bool], progress: Progress
) -> tuple[Files, bool]:
    """Also returns whether they came from a worktree."""
    keeper = worktree_keeper()
    if not (keeper and (copy := await asyncio.to_thread(keeper.worktree_of, cluster.home, workspace, session))):
        return await upload(cluster, workspace, may_read, progress), False
    top = await asyncio.to_thread(top_to_send, workspace) or workspace
    boundary = await asyncio.to_thread(Boundary, copy, (), (), cluster.home)

    def may_read_copy(path: Path) -> bool:
        return may_read(top / path.relative_to(copy)) and boundary.classify(path) != "secret"

    files = await upload(cluster, copy / workspace.relative_to(top), may_read_copy, progress)
    return replace(files, name=valid(top.name)), True


async def pull_session(
    cluster: Cluster,
    start: str,
    folder: Path,
    trusted: Collection[str] | None,
    secrets: Collection[bytes] = (),
    *,
    apply: bool = False,
) -> AsyncIterator[str]:
    """Yields what to tell the user. A session that is new here goes to `folder`. Raises `UnknownSignerError`.

    If some of its work could not come, it brings the rest, and then raises an error that names what is missing.
    """
    session = await _find_stored(cluster, start)
    if await asyncio.to_thread(is_open, cluster.home, session):
        raise SessionBusyError(f"Session {session} is open here. Close it first.")
    written = await queue.steps_written(cluster, session)
    steps = await log.read_steps(cluster, session, trusted, secrets)
    sent = await _sent_files(cluster, session, trusted)
    theirs, (files, changes) = log.entries_of(steps), log.files_of(steps, sent)
    if not (theirs and files):
        raise UsageError(f"Session {session} has not started yet. Wait for it with `astrid sessions wait`.")
    sent = sent or next((step.files for step in steps if step.files and step.kind != "pushed"), None)
    async with Database(cluster.home) as database:
        known = next(iter(await list_sessions(database, scheduled=True, among=[session])), None)
        ours = await log.local_entries(database, session, folder) if known else []
        shared, synced = _shared_count(ours, theirs), await asyncio.to_thread(_synced, cluster, session)
        is_newer = bool(theirs[shared:]) or any(step.files or step.changes for step in steps[synced.step :])
        if _holds_work(ours[shared:]) and theirs[shared:]:
            raise _diverged(session)
        pulled = await asyncio.to_thread(
            PulledFiles, cluster, session, Path(known.workspace) if known else folder, None if known else files.inner
        )
        local = await inspect(SessionOptions(pulled.workspace))
        missing = _missing(changes)
        if len(steps) < written:
            missing.append(f"steps {len(steps) + 1} to {written}, which were deleted from the storage")
        if is_newer or not known or pulled.is_missing(synced.files):
            state = await pulled.fetch(files, changes, sent, synced.files, apply=apply)
            if not _holds_work(ours[shared:]):
                entries = [*ours[:shared], *_safe_to_resume(theirs[shared:], local.settings.mode)]
                entries += _notice_of_move(entries, pulled.workspace if apply else pulled.place)
                await log.store_locally(database, session, pulled.workspace, entries, known.title if known else "")
            synced = _Synced(len(steps), state)
            await asyncio.to_thread(_note_synced, cluster, session, synced)
            missing += [f"its {label}, which needs a full clone" for label in pulled.lost]
            yield f"Pulled {'part of ' * bool(missing)}session {session}."
        else:
            yield f"The storage has nothing new of session {session}."
    if apply and synced.files:
        yield await asyncio.to_thread(pulled.apply)
        applied = replace(synced, files=Shared(synced.files.tree, synced.files.tree))
        await asyncio.to_thread(_note_synced, cluster, session, applied)
    for note in pulled.notes():
        yield note
    if await cluster.bucket.has(unfinished_key(session)):
        yield "The cluster is still at work on it. Pull it again when it has ended."
    else:
        yield f"Go on with it in {pulled.workspace} with `astrid --resume {session}`."
    if missing:
        raise AstridError(f"Session {session} has come without this: {'; '.join(missing)}.")


def _missing(changes: Sequence[ChangedFile]) -> list[str]:
    """What the session had on its worker, and a pull cannot bring."""
    missing = [named(files)] if (files := left_out(changes)) else []
    if stored := next((it.data for it in reversed(changes) if it.path == GIT_STATE and it.data), None):
        state = msgspec.msgpack.decode(stored, type=GitState)
        paths = list(dict.fromkeys(valid(os.fsdecode(row.partition(b"\t")[2])) for row in state.conflicts))
        conflicts = f", so there may be conflict markers in {first_few(paths, _NAMES_SHOWN)}" if paths else ""
        if operation := git_state.unfinished_operation(state):
            missing.append(f"the state of its unfinished {operation}{conflicts}")
    return missing


async def _find_stored(cluster: Cluster, start: str) -> str:
    """An id names a folder and a branch here, so one that astrid would not make is left out."""
    stored = (it for it in await cluster.bucket.folders("sessions") if it.isascii() and it.replace("-", "").isalnum())
    found = [session for session in stored if start and session.startswith(start.lower()) and session[0] != "-"]
    if start in found or len(found) == 1:
        return start if start in found else found[0]
    problem = "has more than one session whose id starts with" if found else "has no session"
    raise UsageError(f"{cluster.bucket.name} {problem} `{start}`. `astrid sessions list --all` shows the ids.")


async def _sent_files(cluster: Cluster, session: str, trusted: Collection[str] | None) -> Files | None:
    keys = [it.key for it in await cluster.bucket.list(f"sessions/{session}/tasks") if it.size <= TASK_BYTES]
    tasks = [verify(data, Task, trusted)[0] for data in await queue.read_all(cluster.bucket.get, keys) if data]
    return next(
        (it.files for it in sorted(tasks, key=lambda it: it.created) if it.files and it.session == session), None
    )


def _shared_count(ours: Sequence[Entry], theirs: Sequence[Entry]) -> int:
    """How many entries both start with. A pull changes some events, but not their places and times."""
    same = ((a.id, a.agent, a.time) == (b.id, b.agent, b.time) for a, b in zip(ours, theirs, strict=False))
    return sum(itertools.takewhile(bool, same))


def _holds_work(entries: Sequence[Entry]) -> bool:
    """Merely opening a session may add entries, which are not worth a refusal."""
    return any(isinstance(entry.event, UserMessage | Reply | ToolResult | Ran | Rewound) for entry in entries)


def _diverged(session: str) -> UsageError:
    return UsageError(
        f"Session {session} has gone on both here and elsewhere, so nothing was changed. Keep this copy with "
        f"`astrid --resume {session} --fork`, then run `astrid sessions delete {session}` and pull it."
    )


def _safe_to_resume(entries: Sequence[Entry], loosest: Mode) -> list[Entry]:
    """Leaves out what would act here unasked, and what only means something on the other machine."""

    def limited(entry: Entry) -> Entry:
        match event := entry.event:
            case Goal(checks=checks) if checks:
                event = Goal()
            case Choices():
                event = replace(event, budget_usd=None, budget_is_default=False)
            case Rewound():
                event = replace(event, restore=None)
        return log.without_shell_folder(replace(entry, event=event))

    return [limited(entry) for entry in log.without_grants(entries, loosest)]


def _notice_of_move(entries: Sequence[Entry], place: Path) -> list[Entry]:
    """Empty in the middle of a turn, where it could come between a call and its result."""
    own = [entry for entry in entries if entry.agent == MAIN]
    last = next((it.event for it in reversed(own) if isinstance(it.event, Outcome | UserMessage | Reply)), None)
    if not isinstance(last, Outcome):
        return []
    text = f"This session has moved to another machine. The workspace is now {valid(str(place))}. Old paths are gone."
    return [Entry(Notice(_MOVED, text), MAIN, (entries[-1].id or 0) + 1, own[-1].id, time.time())]


def _synced(cluster: Cluster, session: str) -> _Synced:
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(_synced_file(cluster, session).read_bytes(), type=_Synced)
    return _Synced()


def _note_synced(cluster: Cluster, session: str, synced: _Synced) -> None:
    write_atomically(_synced_file(cluster, session), msgspec.json.encode(synced))


def _synced_file(cluster: Cluster, session: str) -> Path:
    return session_folder(cluster.home, session) / "synced.json"
