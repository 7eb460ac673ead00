"""One tree of files, with the guards that belong to it. A worktree is another one."""

import asyncio
import contextlib
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field

from astrid.config.layers import Config
from astrid.config.settings import Limits, Settings
from astrid.guard.action import Output
from astrid.guard.boundary import Boundary
from astrid.guard.policy import Policy
from astrid.guard.redaction import Redactor
from astrid.guard.rules import Rule
from astrid.guard.sandbox.checkouts import Checkout
from astrid.guard.sandbox.sandbox import Sandbox
from astrid.protocol.effects import Effect, Read
from astrid.protocol.errors import UsageError
from astrid.protocol.messages import CallStatus, Diff, ToolResult
from astrid.protocol.text import valid
from astrid.storage.protocols import BlobStore
from astrid.tools.build_log import LOG_BYTES, shorten_log
from astrid.tools.output import clip


class Rules(NamedTuple):
    allow: list[Rule]
    ask: list[Rule]
    deny: list[Rule]


class Workspace(Struct, frozen=True, eq=False, weakref=True):
    root: Path
    spill: Path  # the folder for outputs that are too long for a result
    blobs: BlobStore  # stores them there
    boundary: Boundary
    rules: Rules
    policy: Policy
    sandbox: Sandbox
    checkout: Checkout | None
    redactor: Redactor
    limits: Limits
    closing: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)  # what to close with it

    def secrets_in(self, effects: tuple[Effect, ...]) -> list[Path]:
        return [it.path for it in effects if isinstance(it, Read) and self.boundary.classify(it.path) == "secret"]

    async def learn_secrets(self, named: Iterable[Path] = (), everywhere: bool = False) -> None:
        """Teach the redactor these files and the top `.env` files. `everywhere` costs a search of the workspace."""
        if everywhere:
            await self.sandbox.start()

        def learn() -> None:
            top = (file for file in self.root.glob(".env*") if self.boundary.classify(file) == "secret")
            for file in {*named, *top, *(self.sandbox.secret_files() if everywhere else ())}:
                self.redactor.learn_file(file)

        await asyncio.to_thread(learn)

    async def result(
        self,
        call_id: str,
        title: str,
        status: CallStatus,
        output: Output,
        of_secret: bool = False,
        limits: Limits | None = None,
    ) -> ToolResult:
        """A tool's output, made fit for the model, the log and the screen: valid, redacted and of bounded size."""
        limits, redactor = limits or self.limits, self.redactor
        uncut_bytes = min(LOG_BYTES, limits.result_bytes)

        def redacted() -> str:
            content = redactor.redact(valid(output.content))
            return redactor.redact_secret_file(content) if of_secret else content

        def make(content: str) -> ToolResult:
            details = output.details
            if output.is_build_log and len(content.encode()) > uncut_bytes and output.is_build_log():
                content = shorten_log(content, self.blobs, limits)
            if len(content.encode()) > limits.result_bytes:
                content = clip(content, self.blobs, limits)
            if isinstance(details, Diff):
                details = Diff(details.path, "" if of_secret else redactor.redact(valid(details.hunks)))
            content = content if content.strip() else "(empty)"
            return ToolResult(call_id, status, content, title, details, output.images, output.seen)

        # A short output is redacted sooner than a thread could be woken, and no file has to be saved for it.
        is_short = len(output.content) < uncut_bytes and not isinstance(output.details, Diff)
        if is_short and len((content := redacted()).encode()) <= uncut_bytes:
            return make(content)
        return await asyncio.to_thread(lambda: make(redacted()))

    async def close(self) -> None:
        async with self.closing:
            await self.sandbox.close()


def parse_rules(config: Config, tool_names: Collection[str]) -> Rules:
    """A malformed rule stops everything, as running without it is not safe."""

    def parse(text: str, source: str, verdict: str) -> Rule:
        try:
            return Rule.parse(text, source, tool_names)
        except ValueError as error:
            raise UsageError(f"{source}: `permissions.{verdict}`: {error}") from error

    def rules(verdict: str) -> list[Rule]:
        layers = config.layers.items()
        return [parse(text, source, verdict) for source, it in layers for text in it.get(("permissions", verdict), ())]

    return Rules(*map(rules, Rules._fields))


def added_folders(settings: Settings, workspace: Path) -> tuple[Path, ...]:
    folders = tuple((workspace / os.path.expanduser(name)).resolve() for name in settings.add_dirs)
    for folder in folders:
        if not folder.is_dir():
            raise UsageError(f"{folder} is not a folder. Check --add-dir and the `add_dirs` setting.")
    return folders
