"""One session's checkpoints, as the rest of astrid uses them. The recorder's process starts when first needed."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from astrid.guard.action import Checkpoint, ChildProcess, Monitors
from astrid.plugins.checkpoints.store import abandoned, store_path
from astrid.plugins.checkpoints.types import (
    CHECKPOINTS,
    ChangedPaths,
    CheckpointSettings,
    FileChange,
    FileUndo,
    OpenStep,
    RecorderSetup,
    RestoreResult,
    RewindPlan,
    StepOutcome,
    StepSummary,
    WriteCursor,
    lstat_or_none,
    resolve_parent,
)
from astrid.protocol.dialogs import FileView
from astrid.protocol.errors import AstridError, ToolError
from astrid.protocol.messages import Diff
from astrid.protocol.text import valid
from astrid.runtime.context import SessionContext
from astrid.runtime.workspace import Workspace
from astrid.tools.diff import unified

if TYPE_CHECKING:  # a session that writes nothing never loads it
    from astrid.plugins.checkpoints.batch import TreeChange
    from astrid.plugins.checkpoints.connection import RecorderConnection


T = TypeVar("T")
Shown = TypeVar("Shown", FileChange, FileUndo)
Redact = Callable[[str], str]
Stop = Callable[[], Awaitable[None]]


def why_unobserved() -> str:
    """Empty if this system can report which program writes a file. Blocks briefly the first time."""
    from astrid.guard.sandbox.seccomp import why_unavailable

    return why_unavailable()


class Checkpoints:
    """The checkpoints of one session. A `since_turn` argument always includes that turn."""

    def __init__(
        self,
        home: Path,
        workspace: Path,
        session_id: str,
        settings: CheckpointSettings,
        is_secret: Callable[[Path], bool],
        extra: tuple[Path, ...],
        warn: Callable[[str], None],
    ) -> None:
        self.workspace = workspace
        self.jobs: dict[int, Stop] = {}  # how to stop each program that outlives its call, by step
        self.prompt_call_id = _new_prompt_id()  # for hooks on the prompt that starts the next turn
        self._is_secret, self._warn = is_secret, warn
        self._path = store_path(home, workspace)
        self._setup = RecorderSetup(self._path, home, (workspace, *extra), session_id, settings)
        self._turn = 0
        self._keys = itertools.count(1)
        self._connection: RecorderConnection | None = None
        self._connecting = threading.Lock()
        self._warnings: list[str] = []
        self._closed = False
        self.may_have_written = False  # a step or a rewind has run since the last call of `written`
        self._cursor = WriteCursor()

    def begin_turn(self, turn: int) -> None:
        """Changes from now on belong to this turn, a running job's too."""
        if turn != self._turn and self._connection:
            self._connection.notify("begin_turn", turn, self.prompt_call_id)
        self._turn, self.prompt_call_id = turn, _new_prompt_id()

    @contextlib.asynccontextmanager
    async def step(self, call_id: str, label: str, paths: Collection[Path] = ()) -> AsyncIterator[StepCheckpoint]:
        """Wrap a call or a hook that can write. A file tool gives its `paths`."""
        step = StepCheckpoint(self, next(self._keys), call_id, label)
        outcome: StepOutcome = "cancelled"
        try:
            if paths:
                await step.begin_edit(paths)
            yield step
            outcome = "done"
        except (ToolError, AstridError):
            outcome = "failed"
            raise
        finally:
            step.end(outcome)

    def can_restore(self, path: Path) -> bool:
        """Whether a rewind could bring back everything at or under a path. Blocks, so call it from a thread."""
        real_path = resolve_parent(self.workspace / path)
        try:
            return lstat_or_none(real_path) is None or bool(self._connect().request_blocking("can_restore", real_path))
        except AstridError:
            return False

    async def recover(self) -> None:
        """Close the steps of a recorder that was killed, before the user's later work can be mistaken for theirs."""
        if await asyncio.to_thread(abandoned, self._path):
            await self._query(None, "recover")

    async def steps(self, since_turn: int = 0) -> list[StepSummary]:
        """The steps that changed something which has not been rewound."""
        return await self._query([], "steps", since_turn)

    async def changes(self, since_turn: int = 0) -> list[FileChange]:
        changes: list[FileChange] = await self._query([], "changes", since_turn)
        return await asyncio.to_thread(self._without_secrets, changes)

    async def files(self, since_turn: int) -> ChangedPaths:
        """Only names, so it is quicker than `changes`."""
        return await self._query(ChangedPaths(), "files", since_turn)

    async def written(self) -> dict[str, str] | None:
        """The paths changed since the last call, each with its folder of dependencies. None if nothing has run."""
        if not (self._connection and (self.may_have_written or self._cursor.running)):
            return None
        self.may_have_written = False
        answer: tuple[dict[str, str], WriteCursor] = await self.request("written", self._cursor)
        paths, self._cursor = answer
        return paths

    @property
    def in_use(self) -> bool:
        """False until the agent first does something that could change a file."""
        return self._connection is not None

    async def plan(self, since_turn: int, since_time: float = float("inf")) -> RewindPlan:
        """`since_time` is when that turn began."""
        plan = await self._plan("plan", since_turn)
        if await asyncio.to_thread(self._was_damaged, since_time):
            return replace(plan, unrecorded=plan.unrecorded | {"earlier changes": "the checkpoint store was damaged"})
        return plan

    async def plan_undo(self, restored_id: int) -> RewindPlan:
        return await self._plan("plan_undo", restored_id)

    async def restore(
        self, plan: RewindPlan, chosen: Collection[str], overwrite: Collection[str] = ()
    ) -> RestoreResult:
        """The conflicts in `overwrite` get their old content back too."""
        if not plan.id:
            return RestoreResult(0, (), {})
        restored: RestoreResult = await asyncio.shield(self.request("restore", plan.id, set(chosen), set(overwrite)))
        self.may_have_written = True
        return restored

    async def copy_from(self, other_session_id: str) -> None:
        await self._query(None, "copy_from", other_session_id)

    async def close(self) -> None:
        self._closed = True
        if connection := self._connection:
            self._connection = None
            await connection.close()
            self._pass_on_warnings()

    async def connection(self) -> RecorderConnection:
        connection = self._connection
        return connection if connection and connection.alive else await asyncio.to_thread(self._connect)

    async def request(self, name: str, *arguments: object, files: Sequence[int] = ()) -> Any:
        try:
            return await (await self.connection()).request(name, *arguments, files=files)
        finally:
            self._pass_on_warnings()

    def _connect(self) -> RecorderConnection:
        from astrid.plugins.checkpoints.connection import RecorderConnection

        with self._connecting:
            if self._closed:
                raise AstridError("The session has been closed.")
            if not (self._connection and self._connection.alive):
                try:
                    connection = RecorderConnection(self._warnings.append)
                except OSError as error:
                    raise AstridError(f"Cannot start the process that records checkpoints: {error}.") from error
                connection.notify("configure", self._setup, self._turn, not why_unobserved())
                self._connection = connection
            return self._connection

    async def _query(self, default: T, name: str, *arguments: object) -> T:
        """A workspace where nothing was ever written gets no store."""
        if not (self._connection or os.path.exists(self._path)):
            return default
        result: T = await self.request(name, *arguments)
        return result

    async def _plan(self, request: str, argument: int) -> RewindPlan:
        plan = await self._query(RewindPlan(), request, argument)
        return replace(plan, items=await asyncio.to_thread(self._without_secrets, plan.items))

    def _without_secrets(self, files: Iterable[Shown]) -> list[Shown]:
        def hidden(file: Shown) -> Shown:
            return replace(file, before=None, after=None, note=_joined(file.note, "secret"))

        return [hidden(file) if self._is_secret(self.workspace / file.path) else file for file in files]

    def _was_damaged(self, since: float) -> bool:
        return any(file.stat().st_ctime > since for file in self._path.parent.glob("checkpoints.damaged-*.db"))

    def _pass_on_warnings(self) -> None:
        while self._warnings:
            self._warn(self._warnings.pop(0))


class StepCheckpoint(Checkpoint):
    """The recorder is told about a step only once it has something to record."""

    def __init__(self, checkpoints: Checkpoints, key: int, call_id: str, label: str) -> None:
        self._checkpoints, self._key, self._call_id, self._label = checkpoints, key, call_id, label
        self._connection: RecorderConnection | None = None
        self._scanned = self._outlives = False

    async def begin_edit(self, paths: Collection[Path]) -> None:
        def named() -> list[str]:
            """A file tool may replace a link or write through it."""
            absolute = [self._checkpoints.workspace / path for path in paths]
            return sorted({*map(resolve_parent, absolute), *map(os.path.realpath, absolute)})

        scope = await asyncio.to_thread(named)
        while not await self._request("begin", OpenStep(self._call_id, self._label, "edit", scope=scope)):
            await asyncio.sleep(0.01)

    async def intend(self, contents: Mapping[Path, bytes | None]) -> None:
        await self._request("intend", {str(path): data for path, data in contents.items()})

    def write_changes(self, changes: list[TreeChange], top: Path) -> None:
        """Blocks. The recorder writes this edit's files, all or none, and finishes even if astrid is killed."""
        assert self._connection
        self._connection.request_blocking("write_changes", self._key, changes, top)

    async def can_spawn(self) -> bool:
        await self._checkpoints.connection()  # connecting fills the cache of `why_unobserved`, in a thread
        return not why_unobserved()

    async def can_spawn_unsandboxed(self, command: str) -> bool:
        from astrid.plugins.checkpoints.connection import is_observable

        return await asyncio.to_thread(is_observable, command)

    async def spawn(
        self,
        argv: Sequence[str],
        cwd: Path,
        environment: Mapping[str, str],
        files: Mapping[int, int],
        syscalls: frozenset[str],
    ) -> ChildProcess | None:
        if not await self.can_spawn():
            return None
        request = (list(argv), str(cwd), dict(environment), list(files), syscalls)
        return await (await self._checkpoints.connection()).spawn(*request, files=files.values())

    async def claim(
        self,
        child: ChildProcess | None,
        *,
        sandboxed: bool = False,
        name_outside: bool = False,
        compare: bool = True,
        monitors: Monitors | None = None,
    ) -> None:
        from astrid.plugins.checkpoints.connection import RecordedChild

        if not isinstance(child, RecordedChild):
            if compare and not self._scanned:
                self._scanned = True
                await self._request("begin", OpenStep(self._call_id, self._label, "scan"))
        elif child.connection is await self._checkpoints.connection():  # else it works in another tree
            step = OpenStep(self._call_id, self._label, sandboxed=sandboxed, outside={} if name_outside else None)
            if not monitors:
                await self._request("claim", step, child.pid, ())
                return
            with child.connection.answering(monitors[1]) as questions:
                await self._request("claim", step, child.pid, monitors[0], files=[questions.fileno()])

    @contextlib.asynccontextmanager
    async def in_process(self) -> AsyncIterator[None]:
        await self.claim(None)
        with (await self._checkpoints.connection()).announcing(self._key):
            yield

    async def take_created(self, paths: Collection[Path]) -> list[Path] | None:
        if self._scanned:
            return None
        return list(map(Path, await self._request("take_created", list(map(str, paths)))))

    def outlive(self, rest: asyncio.Future[None], stop: Stop) -> None:
        async def stop_and_wait() -> None:
            await stop()
            await asyncio.wait([rest])

        def ended(_: object) -> None:
            del self._checkpoints.jobs[self._key]
            self._outlives = False
            self.end("done")

        self._outlives, self._checkpoints.jobs[self._key] = True, stop_and_wait
        rest.add_done_callback(ended)

    def end(self, outcome: StepOutcome) -> None:
        if self._connection and not self._outlives:
            self._connection.notify("end", self._key, outcome)

    async def _request(self, name: str, *arguments: object, files: Sequence[int] = ()) -> Any:
        self._connection = await self._checkpoints.connection()
        try:
            return await self._checkpoints.request(name, self._key, *arguments, files=files)
        finally:
            self._checkpoints.may_have_written = True


def _new_prompt_id() -> str:
    return f"prompt-{os.urandom(6).hex()}"


def checkpoints_of(session: SessionContext, workspace: Workspace | None = None) -> Checkpoints:
    """Of one of the session's workspaces, or else of its main one."""
    workspace, known = workspace or session.workspace, session.state(_by_workspace)
    if workspace not in known:
        boundary = workspace.boundary
        known[workspace] = checkpoints = Checkpoints(
            session.home,
            workspace.root,
            session.id,
            session.settings.get(CHECKPOINTS),
            lambda path: boundary.classify(path) == "secret",
            tuple(map(Path, boundary.folders[1:])),
            session.warn,
        )
        checkpoints.begin_turn(session.turn)
        workspace.closing.push_async_callback(checkpoints.close)
    return known[workspace]


def _by_workspace(_: SessionContext) -> WeakKeyDictionary[Workspace, Checkpoints]:
    return WeakKeyDictionary()


def view_change(change: FileChange, redact: Redact) -> FileView:
    return FileView(change.path, change.kind, change.note, _diff(change, redact))


def view_undo(undo: FileUndo, redact: Redact) -> FileView:
    if undo.action == "conflict":
        return FileView(undo.path, undo.action, _joined("left alone", undo.note), _diff(undo, redact))
    origin = {"uncertain": "may not be the agent's change", "compared": "changed during a command"}.get(undo.source, "")
    return FileView(undo.path, undo.action, _joined(origin, undo.note), _diff(undo, redact), undo.chosen)


def _diff(file: FileChange | FileUndo, redact: Redact) -> Diff:
    """Whole texts are redacted, as a hunk may hold too little of a key to tell what it is."""
    if file.before is None or file.after is None:
        return Diff(valid(file.path), "")
    return Diff(valid(file.path), unified(redact(file.before), redact(file.after)))


def _joined(*notes: str) -> str:
    return "; ".join(filter(None, notes))
