"""One workspace's sandbox for one session: finds out what works here, and wraps commands in it."""

import asyncio
import os
import shutil
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from astrid.config.home import workspace_folder
from astrid.config.settings import SandboxSettings
from astrid.core.effects import Access, Confinement
from astrid.core.errors import ToolError
from astrid.guard.boundary import Boundary
from astrid.guard.sandbox.choice import REMEDY, choose_backend
from astrid.guard.sandbox.environment import GitSettings, cache_variables, without_secrets
from astrid.guard.sandbox.hints import hint
from astrid.guard.sandbox.mounts import TEMPS
from astrid.guard.sandbox.plan import Backend, Launch, Plan, Right, UnavailableError, parents, within
from astrid.guard.sandbox.view import View

T = TypeVar("T")


class Sandbox:
    _view: View  # these two exist once there is a backend
    _git: GitSettings

    def __init__(
        self,
        workspace: Path,
        boundary: Boundary,
        home: Path,
        folder: Path,
        settings: SandboxSettings,
        environment: Mapping[str, str],
        may_reveal: Callable[[Path], bool],
    ) -> None:
        self.name = "none" if settings.enabled else "off"
        self.advice = ""
        self.environment = environment  # of what runs outside it
        self._workspace, self._boundary, self._home, self._folder = workspace, boundary, home, folder
        self._settings, self._may_reveal = settings, may_reveal
        self._user_home = environment.get("HOME") or str(Path.home())
        self._temp = os.path.realpath(folder / "tmp")
        self._cache = os.path.realpath(workspace_folder(home, workspace) / "cache")
        self._aside = workspace_folder(home, workspace) / "aside"
        self._backend: Backend | None = None
        self._latest: Plan | None = None
        self._confinement: Confinement | None = None if settings.enabled else "waived"
        self._lock = threading.Lock()

    async def start(self) -> Confinement:
        return self._confinement or await self._off_loop(self._start)

    async def wrap(
        self,
        argv: Sequence[str],
        cwd: Path,
        access: Access = "workspace",
        *,
        read_only: bool = False,
        reveals: Collection[Path] = (),
    ) -> Launch:
        """How to run `argv` confined, given the files as they are now. Start it in `cwd`."""
        await self.start()
        if not (backend := self._backend) or access == "full":
            return Launch(tuple(argv), dict(self.environment), access=access, confined=False)
        return await self._off_loop(lambda: self._wrap(backend, argv, str(cwd), access, read_only, reveals))

    async def secret_files(self) -> list[Path]:
        await self.start()
        if not self._backend:
            return [file for file in self._workspace.glob(".env*") if self._boundary.classify(file) == "secret"]

        def look() -> list[Path]:
            self._view.refresh()
            return [Path(file) for file in self._view.secret_files()]

        return await self._off_loop(look)

    async def newly_protected(self, launch: Launch) -> list[Path]:
        """The protected files that have appeared since `launch`, whoever made them."""
        if (before := launch.guarded) is None:
            return []

        def look() -> list[Path]:
            self._view.refresh()
            guarded = self._view.guarded(launch.access)
            return [Path(path) for path, target in sorted(guarded.items()) if before.get(path) != target]

        return await self._off_loop(look)

    async def set_aside(self, paths: Iterable[Path]) -> dict[Path, Path]:
        """Move these into astrid's home, and say where each went."""
        return await self._off_loop(lambda: {path: self._set_aside(path) for path in paths if os.path.lexists(path)})

    async def adopt_secrets(self, launch: Launch) -> None:
        """After `newly_protected`: the secret-named files that the command made need no mask."""
        if (users := launch.secrets) is not None:
            await self._off_loop(lambda: self._view.adopt_secrets(users))

    def on_host(self, path: Path, access: Access) -> Path | None:
        """Where a folder that a command knows as `path` really is, or None if the command would not see it."""
        plan, text = self._latest, str(path)
        if not (self._backend and plan) or access == "full" or within(text, [*plan.rights, plan.temp]):
            return path
        if not self._backend.remaps_temp:
            return None
        if any(text in parents(entry) for entry in plan.rights):
            return path
        return next((plan.temp / path.relative_to(temp) for temp in TEMPS if within(text, [temp])), None)

    def explain(self, command: str, output: str, launch: Launch) -> str:
        """For a failed command: how the sandbox may have stopped it, or ""."""
        confined = self._backend and launch.access != "full"
        return hint(command, output, launch, self._user_home, str(self._workspace)) if confined else ""

    async def close(self) -> None:
        def close() -> None:
            self._confinement = self._confinement or "none"
            if self._backend:
                self._backend.close()
                self._view.close()

        await self._off_loop(close)

    async def _off_loop(self, work: Callable[[], T]) -> T:
        def locked() -> T:
            with self._lock:
                return work()

        return await asyncio.to_thread(locked)

    def _start(self) -> Confinement:
        if self._confinement:
            return self._confinement
        more = [os.path.expanduser(name) for name in self._settings.readable]
        self._view = view = View(self._boundary, self._home, self._user_home, self.environment, more)
        self._clean = without_secrets(self.environment, self._settings.pass_env)
        try:
            self._git = GitSettings(self._folder / "git", self._workspace, self._user_home, self.environment)
            self._latest = self._plan("workspace", False, ())
            base = os.path.realpath(self._folder / "base")
            self._backend = backend = choose_backend(
                self._latest, self.environment, base, writable=view.writable, private=view.private
            )
            self.name, self.advice, self._confinement = backend.name, backend.advice, backend.confinement
        except (UnavailableError, OSError) as error:
            view.close()
            remedy = f" {REMEDY}" if sys.platform == "linux" else ""
            self.advice = f"There is no sandbox, so every command asks: {error}.{remedy}"
            self._confinement = "none"
        return self._confinement

    def _plan(self, access: Access, read_only: bool, reveals: Collection[Path]) -> Plan:
        for folder in (self._temp, self._cache):
            if not os.path.isdir(folder):
                os.makedirs(folder, mode=0o700, exist_ok=True)
        own: dict[str, Right] = {self._cache: "write", str(self._git.folder): "read"}
        if os.path.isdir(spill := f"{self._folder}/spill"):
            own[spill] = "read"
        self._view.refresh()
        return self._view.plan(
            self._temp, own, access, read_only, lambda file: file in reveals or self._may_reveal(file)
        )

    def _wrap(
        self,
        backend: Backend,
        argv: Sequence[str],
        cwd: str,
        access: Access,
        read_only: bool,
        reveals: Collection[Path],
    ) -> Launch:
        view = self._view
        self._latest = plan = self._plan(access, read_only, reveals)
        masked = [path for path, right in plan.rights.items() if right == "masked" and path not in view.private]
        masked = masked if backend.confinement == "full" else []
        self._git.exclude([name for name in map(view.from_repository, masked) if name])
        # Under /tmp the way to the workspace is read-only, and it may be a folder that a program wants for itself.
        usual_temp = "/var/tmp" if within(str(self._workspace), ["/tmp"]) else "/tmp"
        temp = usual_temp if backend.remaps_temp else plan.temp
        variables = self._clean | cache_variables(self._cache, access == "network") | self._git.variables
        variables |= dict.fromkeys(["TMPDIR", "TMP", "TEMP"], temp)
        # The loader's variables could make the sandbox's own programs load code from the workspace.
        loader = [f"{name}={variables.pop(name)}" for name in list(variables) if name.startswith("LD_")]
        try:
            wrapped = backend.wrap(plan, ["/usr/bin/env", *loader, *argv] if loader else argv, cwd)
        except UnavailableError as error:
            raise ToolError(f"The sandbox did not start, so nothing ran: {error}.") from error
        guarded = None if read_only else view.guarded(access)
        secrets = None if read_only or reveals else frozenset(view.users_secrets())  # or it may have copied one
        return Launch(tuple(wrapped), variables, tuple(masked), tuple(plan.stamps.values()), guarded, access, secrets)

    def _set_aside(self, path: Path) -> Path:
        place = self._aside / os.urandom(4).hex() / path.name
        place.parent.mkdir(parents=True)
        if not os.access(path.parent, os.W_OK):
            os.chmod(path.parent, os.stat(path.parent).st_mode | 0o700)
        return Path(shutil.move(path, place))
