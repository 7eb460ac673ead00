"""Runs one hook for one event: posts to its URL, or runs its command, in the sandbox where that applies."""

import asyncio
import contextlib
import importlib
import os
import re
import shlex
import socket
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import IO

from msgspec.structs import replace

from astrid.config.home import claude_home
from astrid.guard.action import NO_CHECKPOINT, Checkpoint, Running
from astrid.guard.boundary import Boundary, has_secret_name
from astrid.guard.sandbox.part import Execution
from astrid.guard.sandbox.paths import within
from astrid.guard.sandbox.plan import Launch, SandboxRequest, last_line
from astrid.guard.sandbox.toolchains import BESIDE_BIN, interpreter
from astrid.plugins.hooks.hook import (
    CALL_EVENTS,
    STOP_EVENTS,
    Hook,
    HookError,
    NoAnswerError,
    SandboxedError,
    read_verdict,
)
from astrid.plugins.hooks.verdict import HOOK_LIMITS, HookVerdict
from astrid.protocol.effects import Effect
from astrid.protocol.errors import AstridError, ToolError
from astrid.protocol.text import readable
from astrid.providers.keys import environment_without_keys
from astrid.runtime.context import AgentContext
from astrid.tools.processes import Process, Processes
from astrid.util.tasks import running_timeout

_RUNAWAY_FACTOR = 100  # a hook is stopped once it has written this many times the limit on output
# This reports that any sandbox is ready, and waits until the checkpoint watches it, so that no write is missed.
_WRAPPER = 'echo >&0; read -r _ && exec "$@" <&{} 2>&{}'
_MISSING = r"""(?<![\w.])/(?!dev/|proc/)[^\s'"`:,()]+(?=: No such file)"""
_VARIABLE = r"(?<!\\)\$\{?(\w+)"
_EXPANSION = r"\$(\w+)|\$\{(\w+)(?::-([^}]*))?\}"
_REFUSED = r"(?i)read-only file system|EROFS|network is unreachable|could not resolve host|name resolution"
# Where writes cannot be observed, only these hooks are worth two scans of the workspace each time.
_USUALLY_WRITE = ("PostToolUse", "Stop", "SubagentStop")
_GUARDS = ("PreToolUse", "PermissionRequest")
_KERNEL = ("/dev", "/proc", "/sys")
_POLL_SECONDS = 0.05  # between checks of the size of its stderr


class HookRun:
    def __init__(self, agent: AgentContext, hook: Hook, event: bytes, processes: Processes) -> None:
        self._agent, self._hook, self._event, self._processes = agent, hook, event, processes
        self._limits = agent.session.settings.get(HOOK_LIMITS)
        root = agent.session.project.root_of(hook.source.name)
        self._cwd = agent.session.project.in_workspace(root, agent.workspace.root)
        self._hook_variables = {"CLAUDE_PROJECT_DIR": str(root), **dict(hook.source.variables)}
        self._environment = environment_without_keys(agent.session.settings) | self._hook_variables

    async def verdict(self, checkpoint: Checkpoint, transcript: Path) -> HookVerdict:
        """Raises `HookError`."""
        hook, limits = self._hook, self._limits
        seconds = hook.handler.timeout or (limits.end_seconds if hook.event == "SessionEnd" else limits.seconds)
        request = await self._sandbox_request(checkpoint, transcript)
        try:
            async with running_timeout(seconds):
                return await (self._post() if hook.handler.url else self._run(checkpoint, request))
        except TimeoutError:
            raise HookError(f"took over {seconds:g} s. Raise its `timeout` if it needs longer") from None
        except (ToolError, AstridError, OSError, ValueError) as error:
            raise NoAnswerError(f"could not run: {error}") from error

    async def _sandbox_request(self, checkpoint: Checkpoint, transcript: Path) -> SandboxRequest | None:
        """None for a hook that runs outside the session's sandbox."""
        hook, session, workspace = self._hook, self._agent.session, self._agent.workspace
        if hook.event not in (*CALL_EVENTS, *STOP_EVENTS) or hook.handler.url or hook.source.wrap:
            return None
        if {"*", hook.handler.text.strip()} & {it.strip() for it in session.settings.sandbox.unconfined_hooks}:
            return None
        if await workspace.sandbox.start() in ("none", "waived"):
            return None
        files = await asyncio.to_thread(
            _own_files, hook.handler.text, self._environment, self._cwd, workspace.boundary, session.home
        )
        if plugin := self._hook_variables.get("CLAUDE_PLUGIN_ROOT"):
            files += (plugin,)
        own_files, monitored = (*files, str(transcript)), await checkpoint.can_spawn()
        return SandboxRequest(
            cwd=workspace.root, monitored=monitored, own_files=own_files, is_guard=hook.event in _GUARDS
        )

    async def _run(self, checkpoint: Checkpoint, request: SandboxRequest | None) -> HookVerdict:
        """Its stdin and stderr are files, so that neither can fill a pipe and stall."""
        hook, workspace, processes = self._hook, self._agent.workspace, self._processes
        with await asyncio.to_thread(_file_of, self._event) as stdin, tempfile.TemporaryFile() as stderr:

            def read_errors() -> str:
                return readable(os.pread(stderr.fileno(), self._limits.output_bytes, 0))

            def failure_text() -> str:
                """With exit code 2, stderr is the hook's answer. It may name a path that the hook never touched."""
                return "" if process.code == 2 else read_errors()

            files = stdin.fileno(), stderr.fileno()
            launch = await self._launch(files, request)
            observed = (
                checkpoint if request or await checkpoint.can_spawn_unsandboxed(hook.handler.text) else NO_CHECKPOINT
            )
            theirs, ours = socket.socketpair()
            async with contextlib.AsyncExitStack() as stack:
                stack.enter_context(ours).setblocking(False)
                with theirs:
                    argv, cwd, environment = launch.argv, self._cwd, launch.environment
                    process = await processes.spawn(
                        argv, cwd, environment, theirs.fileno(), files, None, observed, launch.syscalls
                    )
                async with processes.supervise(process):
                    if not await asyncio.get_running_loop().sock_recv(ours, 1):
                        cause = last_line(await self._read(process.output()))
                        raise (SandboxedError if request else NoAnswerError)(f"could not start: {cause}")
                    if request:
                        running = Running("", lambda _: None, authorize=self._authorize, checkpoint=checkpoint)
                        execution = Execution(launch, running, process.session, failure_text, lambda: process.code)
                        await stack.enter_async_context(workspace.sandbox.supervise(execution, process.child))
                    else:
                        await checkpoint.claim(process.child, compare=hook.event in _USUALLY_WRITE)
                    ours.send(b"\n")
                    output = await self._read_stdout(process, stderr)
            code, errors = process.code or 0, read_errors()
        text = "" if code else self._decode(output)
        if request and await _was_denied(execution, "" if code == 2 else errors[-4000:]):
            detail = errors.strip()[-300:] or "".join(execution.notes[:1]).partition(". ")[0]
            denied = SandboxedError(f"needs more than the sandbox allows: {detail}")
            with contextlib.suppress(HookError):
                denied.verdict = read_verdict(hook, code, text, errors)
            raise denied
        return read_verdict(hook, code, text, errors)

    async def _launch(self, files: tuple[int, int], request: SandboxRequest | None) -> Launch:
        hook, workspace = self._hook, self._agent.workspace
        argv, environment = hook.handler.argv(self._environment), self._environment
        if hook.source.wrap:
            argv, environment = await hook.source.wrap(argv, {})
        argv = ["bash", "--norc", "-c", _WRAPPER.format(*files), "hook", *argv]
        if not request:
            return Launch(tuple(argv), environment)
        try:
            launch = await workspace.sandbox.wrap(argv, self._cwd, request)
        except ToolError as error:
            raise SandboxedError(f"could not start: {str(error).partition('. ')[0]}") from error
        inside = {**launch.environment, **self._hook_variables}
        if withheld := set(re.findall(_VARIABLE, hook.handler.text)) & (environment.keys() - inside.keys()):
            raise SandboxedError(f"did not run, as the sandbox withholds ${min(withheld)} (see `sandbox.pass_env`)")
        return replace(launch, environment=inside)

    async def _authorize(self, title: str, effect: Effect) -> None:
        """A hook may do what a command may do without approval, such as reach an allowed host. Nobody is asked."""
        agent, session = self._agent, self._agent.session
        decision = await asyncio.to_thread(agent.workspace.policy.decide, "bash", [effect], agent.mode, "full")
        allowed = decision.verdict == "run" and not decision.single_use
        entry = f"{title} {'allowed' if allowed else 'refused'} for the {self._hook.label}"
        await session.audit_now("hook", detail=session.clean(entry))
        if not allowed:
            raise ToolError(" ".join(decision.reasons))

    async def _post(self) -> HookVerdict:
        await asyncio.to_thread(importlib.import_module, "astrid.providers.httpx_client")  # httpx2 is slow to import
        import httpx2

        from astrid.providers.httpx_client import HttpClient

        handler = self._hook.handler

        def fill(found: re.Match[str]) -> str:
            name = found[1] or found[2]
            return self._environment.get(name, "") if name in handler.allowed_env_vars else ""

        headers = {name: re.sub(r"\$(\w+)|\$\{(\w+)\}", fill, text).strip() for name, text in handler.headers.items()}
        headers["content-type"] = "application/json"
        client = await asyncio.to_thread(HttpClient, timeout=None, trust_env=handler.url.startswith("https"))
        try:
            async with client, client.stream("POST", handler.url, content=self._event, headers=headers) as response:
                if not response.is_success:
                    raise HookError(f"answered with status {response.status_code}")
                return read_verdict(self._hook, 0, self._decode(await self._read(response.aiter_bytes())), "")
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise NoAnswerError(f"could not be reached: {type(error).__name__}") from error

    async def _read_stdout(self, process: Process, stderr: IO[bytes]) -> bytes:
        """Also watches the size of stderr, which could otherwise fill the disk."""
        output = asyncio.create_task(self._read(process.output()))
        try:
            while not output.done():
                await asyncio.wait([output], timeout=_POLL_SECONDS)
                self._check_size(os.fstat(stderr.fileno()).st_size, _RUNAWAY_FACTOR)
            return output.result()
        finally:
            output.cancel()
            await asyncio.gather(output, return_exceptions=True)

    async def _read(self, chunks: AsyncIterator[bytes]) -> bytes:
        """Output past the limit is read and dropped, so that a guard can still block with its exit code."""
        data, total = bytearray(), 0
        async for chunk in chunks:
            self._check_size(total := total + len(chunk), _RUNAWAY_FACTOR)
            if len(data) <= self._limits.output_bytes:
                data += chunk
        return bytes(data)

    def _decode(self, output: bytes) -> str:
        self._check_size(len(output))
        return readable(output)

    def _check_size(self, size: int, factor: int = 1) -> None:
        if size > factor * self._limits.output_bytes:
            raise NoAnswerError(
                f"wrote over {self._limits.output_bytes:,} bytes (the setting hook_limits.output_bytes)"
            )


async def _was_denied(execution: Execution, errors: str) -> bool:
    """Whether the sandbox denied it something. Exit code 0 proves nothing, as scripts often carry on after errors."""
    plan = execution.launch.plan
    if execution.notes or re.search(_REFUSED, errors):
        return True
    if not (plan and (named := re.findall(_MISSING, errors))):
        return False

    def any_hidden() -> bool:
        places = map(os.path.realpath, filter(os.path.exists, named))
        return any(plan.right_of(path) not in ("read", "write") for path in places)

    return await asyncio.to_thread(any_hidden)


def _file_of(data: bytes) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115 - the caller closes it
    file.write(data)
    file.seek(0)
    return file


def _own_files(
    command: str, environment: Mapping[str, str], cwd: Path, boundary: Boundary, home: Path
) -> tuple[str, ...]:
    """What the sandbox must show: the files that the command names, their interpreters, and folders of hooks."""

    def may_show(path: str) -> bool:
        """Not a file that the model can write, because it could be replaced by a link to anywhere."""
        if boundary.classify(path, write=True) == "inside" or within(real := os.path.realpath(path), _KERNEL):
            return False
        secret = has_secret_name(real.lower()) if within(path, [str(home)]) else boundary.classify(real) == "secret"
        return os.path.isfile(real) and not secret

    found: list[str] = []
    for file in filter(may_show, _paths_in(command, environment, cwd)):
        found += [*_hook_folder(file, home), *_hook_folder(os.path.realpath(file), home), *_program(file)]
        if (program := _shebang(file)) and may_show(program):
            found += _program(program)
    return tuple(dict.fromkeys(found))


def _paths_in(command: str, environment: Mapping[str, str], root: Path) -> Iterator[str]:
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    words: list[str] = []
    with contextlib.suppress(ValueError):
        words.extend(lexer)
    parts = (part for word in words for part in (word, *re.split(r"[ =]", word)))  # as in `sh -c "..."` and `--file=x`
    for part in dict.fromkeys(parts):
        text = re.sub(_EXPANSION, lambda it: environment.get(it[1] or it[2], it[3] or ""), part)
        text = re.sub(r"^(?:~|\$HOME)(?=/)", lambda _: environment.get("HOME", ""), text)
        if "/" in text and "\0" not in text:
            yield os.path.normpath(root / text)


def _hook_folder(file: str, home: Path) -> list[str]:
    """Only a folder that is meant for hooks. A script's own folder may be the home folder or another project."""
    folders = Path(file).parents
    named = [it for it in folders if it.name.lower() in ("hooks", ".hooks") and not Path.home().is_relative_to(it)]
    scripts = [it for it in folders if it.name in ("scripts", "bin") and it.parent in (home, claude_home())]
    return [str(folder) for folder in (*named, *scripts)[:1]]


def _program(file: str) -> list[str]:
    """The program, and its libraries if it is installed in a `bin` folder."""
    if os.path.basename(folder := os.path.dirname(file)) != "bin" or Path.home() == Path(folder).parent:
        return [file]
    prefix = os.path.dirname(folder)
    return [folder, file, *(os.path.join(prefix, name) for name in BESIDE_BIN), *interpreter(prefix)]


def _shebang(file: str) -> str:
    with contextlib.suppress(OSError), open(file, "rb") as script:
        if found := re.match(rb"#! *(/[^\s\0]+)", script.readline(512)):
            return os.path.normpath(os.fsdecode(found[1]))
    return ""
