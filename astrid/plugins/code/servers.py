"""Language servers: chooses one for a file, runs it in the sandbox, and tells it which files have changed."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import os
import re
import shutil
import stat
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from astrid.config.settings import Section
from astrid.guard.sandbox.plan import Launch, SandboxRequest
from astrid.plugins.checkpoints.classifier import IGNORE_FILE, IgnoreRules
from astrid.plugins.code.syntax import CodeProblem, introduced
from astrid.storage.watch import TreeIndex
from astrid.tools.context import SNIFF_BYTES, ToolContext

if TYPE_CHECKING:
    from astrid.plugins.code.client import LanguageClient


class LanguageServerSettings(Section, frozen=True):
    command: tuple[str, ...] = ()  # The command line. An empty one turns off the known server of this name.
    suffixes: tuple[str, ...] = ()  # The endings of the files that it checks, such as ".zig".


_PYTHON = (".py", ".pyi")
_SCRIPTS = (".ts", ".tsx", ".mts", ".cts", ".js", ".jsx", ".mjs", ".cjs")
# A file gets the first of these that is installed.
KNOWN = {
    "ty": LanguageServerSettings(("ty", "server"), _PYTHON),
    "basedpyright": LanguageServerSettings(("basedpyright-langserver", "--stdio"), _PYTHON),
    "pyright": LanguageServerSettings(("pyright-langserver", "--stdio"), _PYTHON),
    "pylsp": LanguageServerSettings(("pylsp",), _PYTHON),
    "ruff": LanguageServerSettings(("ruff", "server"), _PYTHON),
    "tsc": LanguageServerSettings(("tsc", "--lsp", "--stdio"), _SCRIPTS),
    "typescript": LanguageServerSettings(("typescript-language-server", "--stdio"), _SCRIPTS),
    "gopls": LanguageServerSettings(("gopls",), (".go",)),
    "rust-analyzer": LanguageServerSettings(("rust-analyzer",), (".rs",)),
    "clangd": LanguageServerSettings(("clangd",), (".c", ".h", ".cc", ".cpp", ".cxx", ".hh", ".hpp")),
}
_RUN_NO_PROJECT_CODE = ("ty", "ruff", "clangd")  # the others may run a project's build scripts, plugins or interpreter
CREATED, CHANGED, DELETED = 1, 2, 3  # the Language Server Protocol's FileChangeType
_WITHOUT_STDERR = ("/bin/sh", "-c", 'exec "$@" 2>/dev/null', "sh")  # stderr would otherwise be mixed into stdout


class ServerCommand(Struct, frozen=True):
    name: str
    argv: tuple[str, ...]


def find_server(
    suffix: str,
    configured: Mapping[str, LanguageServerSettings],
    root: Path,
    environment: Mapping[str, str],
    sandboxed: bool,
) -> ServerCommand | None:
    """The server for a suffix. Without a sandbox, skip programs in the workspace and servers that run its code."""
    known = {
        name: each
        for name, each in KNOWN.items()
        if name not in configured and (sandboxed or name in _RUN_NO_PROJECT_CODE)
    }
    folders = os.pathsep.join(filter(os.path.isabs, os.get_exec_path(environment)))
    for name, server in {**configured, **known}.items():
        if server.command and suffix in (f".{each.lower().lstrip('.')}" for each in server.suffixes):
            if server is known.get("tsc"):
                program = _find_tsc(root, folders)
            else:
                program = shutil.which(server.command[0], path=folders)
            if program and (sandboxed or not Path(program).resolve().is_relative_to(root)):
                return ServerCommand(name, (os.path.abspath(program), *server.command[1:]))
    return None


def _find_tsc(root: Path, folders: str) -> str | None:
    """The project's own TypeScript, or else the one on the path. Only from version 7 on is it a language server."""
    program = shutil.which("tsc", path=f"{root}/node_modules/typescript/bin{os.pathsep}{folders}")
    manifest = program and Path(program).resolve().parent.parent / "package.json"
    with contextlib.suppress(OSError):
        if manifest and manifest.is_file():
            with manifest.open("rb") as file:
                version = re.search(rb'"version"\s*:\s*"(\d{1,9})\.', file.read(SNIFF_BYTES))
            return program if version and int(version[1]) >= 7 else None
    return None


class ChangedFiles:
    """Its methods block, so call them in a thread."""

    def __init__(self, root: Path) -> None:
        self._root = str(root)
        self._index: TreeIndex | None = None
        self._stamps: dict[str, tuple[int, int]] = {}
        self._visited: dict[str, tuple[int, int]] = {}  # the stamps that the current poll has read
        self._folders: dict[str, IgnoreRules | None] = {}  # the watched ones. None if a folder ignores all its contents
        self._lock = threading.Lock()  # a cancelled poll keeps running in its thread

    def poll(self) -> dict[Path, int]:
        """The changes since the last call, without ignored files. The first call returns none."""
        with self._lock:
            first = self._index is None
            index = self._index = self._index or TreeIndex(self._root, self._visit)
            touched = index.changes()
            now = self._visited = {}
            if touched is None or any(path in self._folders or path.endswith(f"/{IGNORE_FILE}") for path in touched):
                self._folders = {self._root: _rules_in(self._root, IgnoreRules.above(self._root))}
                index.revisit(None)
                before, self._stamps = self._stamps, now
            else:
                before = {path: self._stamps.pop(path) for path in touched if path in self._stamps}
                index.revisit(touched)
                self._stamps |= now
            return {
                Path(path): DELETED if path not in now else CHANGED if path in before else CREATED
                for path, _ in (() if first else before.items() ^ now.items())
                if not self._is_ignored(path)
            }

    def close(self) -> None:
        with self._lock:
            if self._index:
                self._index.close()
            self._index = None

    def _visit(self, path: str, is_folder: bool) -> bool:
        parent, _, name = path.rpartition("/")
        outer = self._folders.get(parent)
        if outer is None or name == ".git" or (is_folder and outer.ignores(path, is_folder=True)):
            return False
        if is_folder:
            rules = _rules_in(path, outer)
            self._folders[path] = None if rules.ignores_itself(path) else rules
            return True
        try:
            status = os.lstat(path)
        except OSError:
            return False
        if stat.S_ISREG(status.st_mode):
            self._visited[path] = status.st_ctime_ns, status.st_size
        return False

    def _is_ignored(self, file: str) -> bool:
        """Only called for files that changed, because matching the patterns costs more than reading a stamp."""
        rules = self._folders.get(os.path.dirname(file), IgnoreRules())
        return rules is None or rules.ignores(file, is_folder=False)


def _rules_in(folder: str, outer: IgnoreRules) -> IgnoreRules:
    return outer.inside(folder, [name for name in (".git", IGNORE_FILE) if os.access(f"{folder}/{name}", os.F_OK)])


class LanguageServer:
    """One language server. It starts on first use, and is not used again once it has failed."""

    _client: LanguageClient  # these two exist once there is a launch
    _listening: asyncio.Task[None]

    def __init__(self, context: ToolContext, choice: ServerCommand, timeout: float) -> None:
        self.name = choice.name
        self.failure = ""  # why it is no longer used
        self.launch: Launch | None = None
        self._context, self._argv, self._timeout = context, (*_WITHOUT_STDERR, *choice.argv), timeout
        self._initialized = False
        self._changes = ChangedFiles(context.root)
        self._newest: dict[Path, object] = {}
        self._lock = asyncio.Lock()
        self._running = contextlib.AsyncExitStack()

    async def new_problems(self, path: Path, old: str | None, new: str) -> list[CodeProblem]:
        """Edits are checked one at a time. One that a newer edit of the file has overtaken is skipped."""
        self._newest[path] = ticket = object()
        async with self._lock:
            if self.failure or self._newest[path] is not ticket:
                return []
            try:
                async with asyncio.timeout(self._timeout):
                    await self._start()
                    return await self._unless_it_ends(asyncio.create_task(self._compare(path, old, new)))
            except TimeoutError:
                self.failure = f"gave no answer in {self._timeout:g} s"
            except Exception:  # no fault of a third-party server may fail the edit
                self.failure = "stopped or gave a faulty answer"
            await self.close()
            return []

    async def close(self) -> None:
        await self._running.aclose()

    async def _start(self) -> None:
        """Start the server, or restart it if its sandbox has changed, as when there is a new secret to mask."""
        context = self._context
        launch = await context.sandbox.wrap(self._argv, context.root, SandboxRequest(read_only=True))
        if not (self.launch and self.launch.matches(launch)):
            await self.close()
            module = await asyncio.to_thread(importlib.import_module, "astrid.plugins.code.client")
            self._client, self.launch, self._initialized = module.LanguageClient(), launch, False
            self._running.push_async_callback(asyncio.to_thread, self._changes.close)
            connection = self._client.connected(context.processes, launch, context.root)
            self._listening = await self._running.enter_async_context(connection)

    async def _compare(self, path: Path, old: str | None, new: str) -> list[CodeProblem]:
        changes = await asyncio.to_thread(self._changes.poll)
        if not self._initialized:
            await self._client.initialize(self._context.root)
            self._initialized = True
        self._client.changed({path: CREATED if old is None else CHANGED} | changes)
        after = await self._client.problems(path, new)
        before = await self._client.problems(path, old) if old and after else []
        return introduced(before, old or "", after, new)

    async def _unless_it_ends(self, work: asyncio.Task[list[CodeProblem]]) -> list[CodeProblem]:
        try:
            await asyncio.wait([work, self._listening], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise ConnectionError
            return work.result()
        finally:
            work.cancel()
