"""A resolved tool call: its effects, which are authorized before it runs, and what it is given while it runs."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from astrid.protocol.effects import Effect
from astrid.protocol.errors import ToolError
from astrid.protocol.messages import Details, Diff, Exit, FileVersion, Image

# The `Monitor`s of a program, and what answers their questions with 0 or an errno.
Monitors = tuple[Sequence[object], Callable[[object], Awaitable[int]]]


class ChildProcess(Protocol):
    """A started program."""

    pid: int
    exited: int  # a descriptor that becomes readable when it exits

    def poll(self) -> int | None: ...

    def close(self) -> None: ...


class Checkpoint:
    """Records the files that a call or hook changes, so that they can be rewound.

    This base class records nothing. It serves calls that only read, and the user's own commands.
    """

    async def intend(self, contents: Mapping[Path, bytes | None]) -> None:
        """A file tool is about to write these bytes, or to delete the file where they are None."""

    async def can_spawn(self) -> bool:
        """Whether `spawn` can start programs on this system."""
        return False

    async def can_spawn_unsandboxed(self, command: str) -> bool:
        """Whether `spawn` suits a command that runs outside the sandbox. sudo would fail; docker hides writes."""
        return False

    async def spawn(
        self,
        argv: Sequence[str],
        cwd: Path,
        environment: Mapping[str, str],
        files: Mapping[int, int],
        syscalls: frozenset[str],
    ) -> ChildProcess | None:
        """Start a program whose writes can be observed, in a new session. None if the caller must start it itself.

        `files` maps its descriptors to ours. `syscalls` are those that its monitors will inspect, besides writes. Any
        later checkpoint of the same tree may claim it. Raises `OSError`.
        """
        return None

    async def claim(
        self,
        child: ChildProcess | None,
        *,
        sandboxed: bool = False,
        name_outside: bool = False,
        compare: bool = True,
        monitors: Monitors | None = None,
    ) -> None:
        """Record in this checkpoint what the program writes from now on.

        If `spawn` did not start it, the workspace is compared before and after, unless `compare` is off. With
        `name_outside`, a rewind names what it changed outside the workspace.
        """

    def in_process(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Around Python code that writes files which it has not named."""
        return contextlib.nullcontext()

    async def take_created(self, paths: Collection[Path]) -> list[Path] | None:
        """What sandboxed commands created at or below these paths, for the caller to remove. None if unknown."""
        return None

    def outlive(self, rest: asyncio.Future[None], stop: Callable[[], Awaitable[None]]) -> None:
        """A program runs on after its call, until `rest` is done. A rewind may offer to `stop` it."""


NO_CHECKPOINT = Checkpoint()


class Output(Struct, frozen=True):
    content: str
    failed: bool = False
    details: Details | None = None
    images: tuple[Image, ...] = ()
    seen: tuple[FileVersion, ...] = ()
    then: Action | None = None  # a further action of the same call, authorized separately
    # Whether it is the log of a test, build or install. Of a long one, the model gets only the failures and summary.
    is_build_log: Callable[[], bool] | None = None
    skipped: bool = False  # the user did not take what the call offered


async def _refused(title: str, _: Effect) -> None:
    raise ToolError(f"Outside the gate, nothing can clear {title}.")


class Running(Struct, frozen=True):
    """What an action is given once it is authorized."""

    call_id: str
    show_output: Callable[[str], None]  # live output, for the screen alone
    read_only: bool = False  # it was authorized as read-only, which the sandbox must enforce
    reveals: tuple[Path, ...] = ()  # secret files that it is allowed to read
    warn: Callable[[str], None] = lambda _: None  # shows the user a warning, even once the call is over
    authorize: Callable[[str, Effect], Awaitable[None]] = _refused  # a further effect, with a title
    checkpoint: Checkpoint = NO_CHECKPOINT
    job_ended: Callable[[Exit], None] = lambda _: None  # for a command that went on in the background
    inform: Callable[[str], None] = lambda _: None  # like `warn`, for a neutral message
    attended: bool = False  # whether somebody is there to be asked
    conceal: Callable[[list[str]], None] = lambda _: None  # has these values redacted from now on


class Action(Struct, frozen=True):
    """One call, resolved. It is not authorized yet, so making it must not change or read any file."""

    title: str
    effects: tuple[Effect, ...]
    run: Callable[[Running], Awaitable[Output]]
    preview: Callable[[], Awaitable[Diff]] | None = None  # once it was called, `run` does exactly that or fails
    ordered: bool = False  # even if it only reads, the calls after it depend on it
    delegates: bool = False  # it waits for a sub-agent, and those have a queue of their own
    # Finds effects that depend on files, just before authorization. They are authorized with the others.
    discover: Callable[[], Awaitable[tuple[Effect, ...]]] | None = None

    @classmethod
    def reporting(cls, title: str, text: Callable[[], str]) -> Action:
        """An action that only reports on astrid's own state."""

        async def run(_: Running) -> Output:
            return Output(text())

        return cls(title, (), run)
