"""What a cluster stores, and where. These are stored formats, so fields can only be added.

In the bucket:
    sessions/ID/record       a `SessionRecord`
    sessions/ID/tasks/KEY    a signed `Task`, for the first message and for each that is sent while no worker has it
    sessions/ID/log/NUMBER   a signed `Step`. It is written only if it does not exist, which shuts out a stale worker
    unfinished/ID            present while it has work to do, so that the queue can be rebuilt
    blobs/DIGEST             git packs and large files
"""

from typing import Any, Literal

from msgspec import Struct

from astrid.protocol.events import Entry
from astrid.protocol.messages import UserMessage
from astrid.protocol.requests import SessionSummary

TASK_BYTES = 64 * 1024**2
STEP_BYTES = 256 * 1024**2  # a push holds a whole conversation, with its images


class Files(Struct, frozen=True, omit_defaults=True):
    """A workspace as it was sent. Blobs are named by their digests, so a signature over this covers the files."""

    packs: tuple[str, ...]  # the blobs that hold its git objects
    tree: str  # the files as they were, uncommitted and untracked ones included
    head: str = ""  # the commit that was checked out. Empty if no history was sent
    branch: str = ""
    name: str = "project"  # of its top folder
    inner: str = ""  # the workspace's path below that
    shallow: tuple[str, ...] = ()  # of a shallow clone, the commits whose parents it lacks
    notes: tuple[str, ...] = ()  # for the user: what was left out, and why
    withheld: tuple[bytes, ...] = ()  # the secret and denied files, so that a pull does not take them for deleted
    unsent_head: str = ""  # the commit that was checked out, if its history was not sent


GIT_STATE = b".git"  # the path of a `ChangedFile` whose data is a `GitState`, and whose blob packs the new objects


class GitState(Struct, frozen=True):
    head: str
    branch: str  # empty if the head is detached
    refs: dict[str, str]
    staged: str  # the index, as a tree, without the files in conflict
    conflicts: tuple[bytes, ...] = ()  # their rows of `git ls-files --unmerged`
    stashes: tuple[bytes, ...] = ()  # each one's commit, a space and its message, oldest first
    operation: dict[str, bytes] = {}  # the files in .git that describe an unfinished merge, rebase or the like


class ChangedFile(Struct, frozen=True, omit_defaults=True):
    path: bytes  # below the top folder
    mode: int = 0  # with its type. 0 if it was deleted
    data: bytes = b""  # a link's target, or the content if it is small
    blob: str = ""  # or else the content's digest
    left_out: str = ""  # why this change could not be stored. Then the path stays as it was


class Task(Struct, frozen=True, omit_defaults=True):
    """A message for a session that no worker has open, with how to open it."""

    session: str
    key: str  # random. The session's log keeps it, so the task runs once
    created: float
    text: str  # empty for a session that is only to go on with its turn
    files: Files | None = None  # only in a session's first task, as is all that follows
    origin: str = ""  # the sender's folder, for lists
    flags: dict[str, Any] = {}  # settings, as in `SessionOptions`. A worker takes only those that it knows to be safe
    agent: str | None = None
    until: tuple[str, ...] = ()
    attempts: int = 0
    trust: bool = False  # the sender trusts the project's configuration
    setup: str = ""  # a command to run in the sandbox before the first step on each worker
    cancels: bool = False  # it only calls off the tasks before it, and a turn that was left unfinished
    after: int = 0  # the last entry that its sender has seen. A log without that one has lost its end


class Step(Struct, frozen=True, omit_defaults=True):
    """One append to a session's log, with the changes to its files up to then."""

    session: str
    number: int  # from 1, with no gap
    previous: str  # the digest of the step before
    token: int  # the fencing token of the lease that it was written under. 0 if it was pushed
    kind: Literal["events", "takeover", "handover", "finished", "parked", "pushed"] = "events"
    entries: tuple[Entry, ...] = ()
    changes: tuple[ChangedFile, ...] = ()
    audit: tuple[dict[str, Any], ...] = ()
    files: Files | None = None  # the workspace whole, which replaces all earlier files and changes
    worker: str = ""
    tasks: tuple[str, ...] = ()  # the keys of the tasks that are dealt with from here on
    unread: tuple[UserMessage, ...] = ()  # at a handover, the messages that the model has not had yet
    deny: tuple[str, ...] = ()  # of a push, the sender's deny rules. A task can be deleted unnoticed, but not a step
    digest: str = ""  # of the step as it is stored, so it is filled in only on reading


class SessionRecord(Struct, frozen=True):
    """For lists. It is not signed, so nothing is ever decided by it."""

    summary: SessionSummary
    parked: str = ""  # why no worker takes it any more


def record_key(session: str) -> str:
    return f"sessions/{session}/record"


def task_key(session: str, key: str) -> str:
    return f"sessions/{session}/tasks/{key}"


def step_key(session: str, number: int) -> str:
    return f"sessions/{session}/log/{number:010}"


def unfinished_key(session: str) -> str:
    return f"unfinished/{session}"
