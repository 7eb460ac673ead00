"""One workspace's sandbox for one session: finds out what works here, and wraps commands in it."""

import asyncio
import contextlib
import os
import sys
import threading
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct

from astrid.config.settings import SandboxSettings
from astrid.guard.action import ChildProcess
from astrid.guard.boundary import Boundary
from astrid.guard.permissions import Rulebook
from astrid.guard.sandbox.part import Execution, Part, SandboxContext
from astrid.guard.sandbox.paths import TEMP_VARIABLES, TEMPS, parents, within
from astrid.guard.sandbox.plan import REMEDY, Backend, Launch, SandboxPlan, SandboxRequest, UnavailableError
from astrid.guard.secret_detection import looks_secret, url_passwords
from astrid.protocol.effects import Access, Confinement, Credential
from astrid.protocol.errors import ToolError

if TYPE_CHECKING:
    from astrid.guard.sandbox.view import SandboxView


T = TypeVar("T")
# Prefixes of variables that name the host's sockets or hold git settings, which may include credentials.
OF_THE_HOST = ("SSH_AUTH_SOCK", "DBUS_", "DISPLAY", "WAYLAND_DISPLAY", "XDG_RUNTIME_DIR", "TMUX", "GIT_CONFIG")
_TEMP_NAMES = (*TEMPS, *(f"/private{temp}" for temp in TEMPS))  # the second pair is macOS's
_MOST_LINKS = 8


def without_secrets(environment: Mapping[str, str], wanted: Collection[str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environment.items()
        if name in wanted or not (looks_secret(name) or any(url_passwords(value)) or name.startswith(OF_THE_HOST))
    }


class SharedTemp(Struct, frozen=True):
    """Maps paths under /tmp to the session's folder, so that file tools and commands see the same files."""

    plan: SandboxPlan
    mounted: bool  # on /tmp. If not, commands know it only as $TMPDIR
    writable: Sequence[str]
    home: Path  # astrid's
    rules: Callable[[], Rulebook]

    @property
    def folder(self) -> Path:
        return Path(self.plan.temp)

    def holds(self, path: Path) -> bool:
        return path.is_relative_to(self.folder)

    def usual_name(self, path: Path) -> Path:
        return "/tmp" / path.relative_to(self.folder)

    def is_limited(self, path: Path, write: bool) -> bool:
        """Whether a deny or ask rule covers it under its usual name."""
        return bool(self.rules().path_permission(str(self.usual_name(path)), write).forced)

    def is_granted(self, real: Path) -> bool:
        """Whether an allow rule lets the agent write this file of the real /tmp."""
        return self.rules().path_permission(str(real), True).allowed_by is not None

    def name_for_commands(self, path: Path) -> Path:
        return self.usual_name(path) if self.mounted else path

    def place_of(self, path: Path) -> Path | None:
        """Where a path under /tmp really is. None for other paths, and for what commands see of the real /tmp."""
        if self.holds(Path(text := os.path.normpath(path))):
            return Path(text)
        if not self.mounted and within(text, [short := self.plan.variables.get("TMPDIR", self.plan.temp)]):
            return Path(f"{self.folder}{text.removeprefix(short)}")
        if not (temp := next((temp for temp in _TEMP_NAMES if within(text, [temp])), None)):
            return None
        rest = text.removeprefix(temp)
        way = f"{temp}/{rest.split('/')[1]}" if rest else None
        shown = [*self.plan.rights, *self.plan.links]
        ways = [way, os.path.realpath(way)] if way else []
        if within(text, shown) or any(within(it, ways) for it in (*shown, self.plan.home, str(self.home))):
            return None
        return Path(f"{self.folder}{rest}")

    def follow(self, place: Path) -> Path:
        """The real path, if the links that commands left lead no further than the workspace."""
        real = place
        for _ in range(_MOST_LINKS):
            real = Path(os.path.realpath(real))
            if self.holds(real) or within(str(real), self.writable):
                return real
            if not (self.mounted and (inner := self.place_of(real))):
                break
            real = inner
        raise ToolError(f"{self.name_for_commands(place)} is a link out of the temporary folder. Name its target.")


class Sandbox:
    def __init__(
        self,
        workspace: Path,
        boundary: Boundary,
        home: Path,  # astrid's
        folder: Path,  # the session's
        settings: SandboxSettings,
        environment: Mapping[str, str],  # for programs that run outside the sandbox
        rules: Callable[[], Rulebook],
        plugin_parts: Callable[[], Iterable[type[Part]]],  # called in a thread at the start, so it may import
    ) -> None:
        self._workspace, self._boundary, self._home, self._folder = workspace, boundary, home, folder
        self._settings, self.environment, self._rules, self._plugin_parts = settings, environment, rules, plugin_parts
        self.name = "none" if self._settings.enabled else "off"
        self.advice = ""
        self._view: SandboxView  # set when the sandbox starts
        self._temp = os.path.realpath(self._folder / "tmp")
        self._backend: Backend | None = None
        self._parts: list[Part] = []
        self._latest_plan: SandboxPlan | None = None
        self._confinement: Confinement | None = None if self._settings.enabled else "waived"
        self._lock = threading.Lock()

    async def start(self) -> Confinement:
        """Find a backend that works here, unless that has been done."""
        return self._confinement or await self._off_loop(self._start)

    async def wrap(self, argv: Sequence[str], cwd: Path, request: SandboxRequest) -> Launch:
        """How to run `argv` confined, given the files as they are now. Start it in `cwd`."""
        await self.start()
        if not (backend := self._backend) or request.access == "full":
            return Launch(tuple(argv), dict(self.environment), request=request)
        return await self._off_loop(lambda: self._wrap(backend, argv, str(cwd), request))

    @contextlib.asynccontextmanager
    async def launching(self, argv: Sequence[str], cwd: Path, request: SandboxRequest) -> AsyncIterator[Launch]:
        """`wrap` for a request that may use a credential, which is released if the program never runs."""
        if not request.credential_hosts:
            yield await self.wrap(argv, cwd, request)
            return
        wrapping = asyncio.create_task(self.wrap(argv, cwd, request))

        async def release() -> None:
            await asyncio.gather(wrapping, return_exceptions=True)  # a cancellation does not stop its thread
            for part in self._parts:
                await part.release(request)

        try:
            yield await asyncio.shield(wrapping)
        finally:
            await asyncio.shield(release())

    @contextlib.asynccontextmanager
    async def supervise(self, execution: Execution, child: ChildProcess) -> AsyncIterator[None]:
        """Enter this while a launched program runs. The program must not start its work until this is entered."""
        launch = execution.launch

        async def answer(question: object) -> int:
            for part in self._parts:
                if (error := await part.answer(execution, question)) is not None:
                    return error
            return 0

        async with contextlib.AsyncExitStack() as parts:
            for part in self._parts if launch.confined else ():
                await parts.enter_async_context(part.around(execution))
            monitors = (launch.plan.monitors, answer) if launch.plan and launch.plan.monitors else None
            await execution.running.checkpoint.claim(
                child, sandboxed=launch.confined, name_outside=not launch.confined, monitors=monitors
            )
            yield

    async def credentials(self, command: str, cwd: Path, named: str | None) -> tuple[Credential, ...]:
        """The credentials that a confined command would use: the `named` one, or else those it seems to need."""
        await self.start()
        parts = self._parts if self._backend else []
        return await asyncio.to_thread(
            lambda: tuple(it for part in parts for it in part.credentials(command, cwd, named))
        )

    def secret_files(self) -> list[Path]:
        """Once it has started. Blocks."""
        if not self._backend:
            return [file for file in self._workspace.glob(".env*") if self._boundary.classify(file) == "secret"]
        with self._lock:
            self._view.refresh()
            return [Path(file) for file in self._view.secret_files()]

    async def check_protected(self, execution: Execution) -> None:
        """Have the parts deal with protected files that the program, or a process it left running, has created."""
        for part in self._parts:
            await part.check_protected(execution)

    async def adopt_secrets(self, launch: Launch) -> None:
        """Call after a command. Files with secret names that it created itself are not masked for later commands."""
        if (existing := launch.secrets) is not None:
            await self._off_loop(lambda: self._view.adopt_secrets(existing))

    def on_host(self, path: Path, access: Access) -> Path | None:
        """Where a folder that a command knows as `path` really is, or None if the command would not see it."""
        plan, text = self._latest_plan, str(path)
        if plan and (layer := plan.layer) and access != "full" and layer.covers(text) and plan.is_layered(text):
            written = layer.files / path.relative_to(layer.home)
            if written.is_dir():
                return written
        if not (self._backend and plan) or access == "full" or within(text, [*plan.rights, plan.temp]):
            return path
        if not self._backend.remaps_temp:
            return None
        if any(text in parents(entry) for entry in plan.rights):
            return path
        return next((plan.temp / path.relative_to(temp) for temp in TEMPS if within(text, [temp])), None)

    @property
    def temp(self) -> SharedTemp | None:
        """None without a sandbox, and until it has started."""
        if not (self._backend and self._latest_plan):
            return None
        return SharedTemp(self._latest_plan, self._backend.remaps_temp, self._view.writable, self._home, self._rules)

    async def close(self) -> None:
        def close() -> None:
            self._confinement = self._confinement or "none"
            if self._backend:
                self._backend.close()
                self._view.close()

        await self._off_loop(lambda: None)  # waits for a start that is under way
        for part in reversed(self._parts):
            await part.close()
        await self._off_loop(close)

    async def _off_loop(self, work: Callable[[], T]) -> T:
        def locked() -> T:
            with self._lock:
                return work()

        return await asyncio.to_thread(locked)

    def _start(self) -> Confinement:
        if self._confinement:
            return self._confinement
        # Imported here, in a thread, as a run that starts no command never needs them.
        from astrid.guard.sandbox.shown_folders import OwnFiles
        from astrid.guard.sandbox.view import SandboxView

        user_home = self.environment.get("HOME") or str(Path.home())
        readable = [os.path.expanduser(name) for name in self._settings.readable]
        self._view = view = SandboxView(self._boundary, self._home, user_home, self.environment, readable)
        self._safe_variables = without_secrets(self.environment, self._settings.pass_env)
        try:
            context = SandboxContext(
                self._workspace,
                self._boundary,
                self._home,
                user_home,
                self._folder,
                self._settings,
                self.environment,
                self._rules,
                view,
                self._off_loop,
            )
            parts: list[type[Part]] = [OwnFiles, *self._plugin_parts()]
            self._parts = [part(context) for part in sorted(parts, key=lambda part: part.order)]
            self._latest_plan = trial = self._plan(SandboxRequest())
            self._backend = context.backend = backend = self._choose_backend(trial)
            self.name, self.advice, self._confinement = backend.name, backend.advice, backend.confinement
        except (UnavailableError, OSError) as error:
            view.close()
            remedy = f" {REMEDY}" if sys.platform == "linux" else ""
            self.advice = f"There is no sandbox, so every command asks: {error}.{remedy}"
            self._confinement = "none"
        return self._confinement

    def _choose_backend(self, trial: SandboxPlan) -> Backend:
        from astrid.guard.sandbox.bubblewrap import Bubblewrap

        try:
            return Bubblewrap(trial, self.environment, os.path.realpath(self._folder / "base"), self._view.writable)
        except UnavailableError as cause:
            for part in self._parts:
                if backend := part.offer_backend(trial, cause):
                    return backend
            raise

    def _plan(self, request: SandboxRequest) -> SandboxPlan:
        self._view.refresh()
        plan = self._view.plan(self._temp, request, self._rules)
        if os.path.isdir(spill := f"{self._folder}/spill"):
            plan.rights[spill] = "read"
        if not os.path.isdir(temp := plan.temp):
            os.makedirs(temp, mode=0o700, exist_ok=True)
        if self._backend and self._backend.remaps_temp:
            # Under /tmp the folders above the workspace are read-only, and a program may want one of their names.
            temp = "/var/tmp" if within(str(self._workspace), ["/tmp"]) else "/tmp"
        plan.variables = self._safe_variables | dict.fromkeys(TEMP_VARIABLES, temp)
        for part in self._parts:
            part.shape(plan, request)
        return plan

    def _wrap(self, backend: Backend, argv: Sequence[str], cwd: str, request: SandboxRequest) -> Launch:
        view = self._view
        self._latest_plan = plan = self._plan(request)
        variables = dict(plan.variables)
        # The loader's variables could make the sandbox's own programs load code from the workspace.
        loader = [f"{name}={variables.pop(name)}" for name in list(variables) if name.startswith("LD_")]
        try:
            wrapped = backend.wrap(plan, ["/usr/bin/env", *loader, *argv] if loader else argv, cwd)
        except UnavailableError as error:
            raise ToolError(f"The sandbox did not start, so nothing ran: {error}.") from error
        return Launch(
            tuple(wrapped),
            variables,
            masked=tuple(plan.masked if backend.confinement != "partial" else ()),
            inodes=tuple(plan.stamps.values()),
            guarded=None if request.read_only else view.guarded(request.access),
            request=request,
            plan=plan,
            syscalls=frozenset(name for monitor in plan.monitors for name in monitor.syscalls),
            # A command that could read a secret may have copied it, so its new files stay masked.
            secrets=None if request.read_only or request.reveals else frozenset(view.users_secrets()),
        )
