"""Offers the `outline` tool, and adds the problems that an edit introduced to the edit's result."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from astrid.config.settings import Count, PluginSetting, Seconds, Section
from astrid.guard.action import Action
from astrid.plugins.code import syntax
from astrid.plugins.code.servers import LanguageServer, LanguageServerSettings, ServerCommand, find_server
from astrid.plugins.code.syntax import CodeProblem, one_line
from astrid.protocol.text import readable
from astrid.runtime.context import AgentContext
from astrid.runtime.plugin import Plugin
from astrid.tools.context import ToolContext
from astrid.tools.tool import Arguments, Tool

_MESSAGE_LENGTH = 300
_HIDDEN_MESSAGE = "(no text, as it could quote a file that you may not read)"


class DiagnosticSettings(Section, frozen=True):
    syntax: bool = True  # Whether an edit's result lists new syntax errors.
    language_servers: bool = True  # Whether a language server is asked about an edited file.
    # How long an edit's result waits for the checks. A later answer comes with the next edit.
    wait_seconds: Seconds = 2
    hung_seconds: Seconds = 60  # The time after which a silent language server is set aside.
    shown: Count = 10  # Problems in one result.
    file_bytes: Count = 1_000_000  # The largest file that is checked or outlined.
    servers: dict[str, LanguageServerSettings] = {}


DIAGNOSTICS = PluginSetting("diagnostics", DiagnosticSettings)


class Outline(Arguments, frozen=True):
    """Outline the code in a file or folder: its classes, functions and types, with signatures and line ranges.
    Far shorter than reading it. Skips ignored files."""

    path: str = "."


def _outline(agent: AgentContext, call: Outline) -> Action:
    from astrid.plugins.code.outline import outline  # tree-sitter is slow to import

    settings = agent.session.settings.get(DIAGNOSTICS)
    return outline(agent.tool_context, call.path, settings.file_bytes, settings.hung_seconds)


class CodePlugin(Plugin):
    settings = (DIAGNOSTICS,)
    tools = (Tool("outline", Outline, _outline, kind="read"),)

    def agent_created(self, agent: AgentContext) -> None:
        context, settings = agent.tool_context, self.session.settings.get(DIAGNOSTICS)
        context.edit_checkers.append(Diagnostics(context, settings, agent.workspace.policy.limits_reads))


class _PendingCheck(Struct, frozen=True):
    server: LanguageServer
    old: str | None
    answer: asyncio.Task[list[CodeProblem]]


class Diagnostics:
    """One agent's `EditChecker`. A slow language server's answer is reported with a later edit."""

    def __init__(self, context: ToolContext, settings: DiagnosticSettings, limits_reads: Callable[[], bool]) -> None:
        self._context, self.settings, self._limits_reads = context, settings, limits_reads
        self._choices: dict[str, ServerCommand | None] = {}  # by suffix
        self._servers: dict[ServerCommand, LanguageServer] = {}
        self._unreported: dict[Path, _PendingCheck] = {}
        self._tasks: set[asyncio.Task[list[CodeProblem]]] = set()
        self._reported: set[LanguageServer] = set()  # the failed servers that the model has been told of

    async def after(self, writes: Iterable[tuple[Path, bytes | None, bytes | None]]) -> str:
        settings, rows = self.settings, []
        deadline = time.monotonic() + settings.wait_seconds
        lagging = {check.server for check in self._unreported.values() if not check.answer.done()}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(settings.wait_seconds):
                for path, before, after in writes:
                    if before != after:
                        rows += await self._check(path, before, after, deadline)
                if awaited := [each.answer for each in self._unreported.values() if each.server not in lagging]:
                    await asyncio.wait(awaited)
        rows += self._answers()
        if len(rows) > settings.shown:
            rows[settings.shown :] = [f"… and {len(rows) - settings.shown} more."]
        heading = ["New problems:"] if rows else []
        return "\n".join(["", *heading, *rows, *self._failures()])

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(server.close() for server in self._servers.values()))

    async def _check(self, path: Path, before: bytes | None, after: bytes | None, deadline: float) -> list[str]:
        settings = self.settings
        earlier = self._unreported.pop(path, None)  # its answer is about text that is gone
        if after is None or max(len(after), len(before or b"")) > settings.file_bytes:
            return []
        parsed, server = settings.syntax and syntax.has_parser(path), await self._server_for(path)
        if not ((parsed or server) and self._context.may_read(path)):
            return []
        old, new = None if before is None else readable(before), readable(after)
        if parsed and (errors := await asyncio.to_thread(syntax.new_errors, path, old or "", new, deadline)):
            return self._rows(path, errors)  # a language server would only repeat these
        if server:
            old = earlier.old if earlier else old
            answer = asyncio.create_task(self._ask(server, path, old, new))
            self._tasks.add(answer)
            answer.add_done_callback(self._tasks.discard)
            self._unreported[path] = _PendingCheck(server, old, answer)
        return []

    async def _server_for(self, path: Path) -> LanguageServer | None:
        context, settings, suffix = self._context, self.settings, path.suffix.lower()
        if not (settings.language_servers and path.is_relative_to(context.root)):
            return None
        if suffix not in self._choices:
            sandboxed = context.sandbox.name != "off"
            choice = await asyncio.to_thread(
                find_server, suffix, settings.servers, context.root, context.environment, sandboxed
            )
            self._choices[suffix] = choice if choice and await context.sandbox.start() in ("full", "waived") else None
        if not (choice := self._choices[suffix]):
            return None
        if choice not in self._servers:
            self._servers[choice] = LanguageServer(context, choice, settings.hung_seconds)
        return None if self._servers[choice].failure else self._servers[choice]

    async def _ask(self, server: LanguageServer, path: Path, old: str | None, new: str) -> list[CodeProblem]:
        problems = await server.new_problems(path, old, new)
        if problems and await self._sees_more_than_the_model(server):
            return [replace(problem, message=_HIDDEN_MESSAGE) for problem in problems]
        return problems

    async def _sees_more_than_the_model(self, server: LanguageServer) -> bool:
        """A message can quote what a file imports, and the sandbox does not mask all that the model may not read."""
        masked = server.launch.masked if server.launch else ()
        secrets = await asyncio.to_thread(self._context.sandbox.secret_files)
        return self._limits_reads() or any(str(file) not in masked for file in secrets)

    def _answers(self) -> list[str]:
        done = [path for path, check in self._unreported.items() if check.answer.done()]
        return [row for path in done for row in self._rows(path, self._unreported.pop(path).answer.result())]

    def _failures(self) -> list[str]:
        failed = [server for server in self._servers.values() if server.failure and server not in self._reported]
        self._reported.update(failed)
        return [f"[The language server {server.name} {server.failure}, and is no longer asked.]" for server in failed]

    def _rows(self, path: Path, problems: list[CodeProblem]) -> list[str]:
        label = self._context.label(path)
        return [
            f"{label}:{each.line}: {one_line(f'{each.kind}: {each.message}', _MESSAGE_LENGTH)}" for each in problems
        ]
