"""The client that a front end holds, and what it reads on its own machine before there is a session.

This module is light: the host and the runtime load when first needed.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar, cast

from msgspec.structs import asdict, replace

from astrid import plugins
from astrid.protocol.dialogs import Palette
from astrid.protocol.errors import DisconnectedError, UsageError
from astrid.protocol.events import Delta
from astrid.protocol.messages import History, Reply
from astrid.protocol.requests import Client, ClientInfo, Request, SessionOptions
from astrid.protocol.updates import Cursor, Snapshot, UpdateListener

if TYPE_CHECKING:
    from astrid.host.host import Host

T = TypeVar("T")
Script = Callable[[History, Callable[[Delta], None]], Awaitable[Reply]]


class LocalHost:
    """A host in this process. `functions` become tools for every agent, and `script` stands in for a model.

    `outlives_clients` promises to await `finished` while it is `in_use`, so that its session can be detached.
    """

    def __init__(
        self,
        functions: Iterable[Callable[..., object]] = (),
        script: Script | None = None,
        outlives_clients: bool = False,
    ) -> None:
        self._functions, self._script, self._outlives_clients = tuple(functions), script, outlives_clients
        self.loaded: Host | None = None

    def connect(self, name: str, editor: bool = False, history: Literal["all", "recent", "none"] = "all") -> Client:
        return LocalClient(self, ClientInfo(name, os.urandom(6).hex(), editor, history=history))

    async def load(self) -> "Host":
        if not self.loaded:
            module = await asyncio.to_thread(import_module, "astrid.host.host")  # so that a screen stays responsive
            self.loaded = self.loaded or module.Host(self._functions, self._script, self._outlives_clients)
        return self.loaded

    @property
    def in_use(self) -> bool:
        return bool(self.loaded and self.loaded.in_use)

    async def finished(self) -> None:
        if self.loaded:
            await self.loaded.finished()

    async def close(self) -> None:
        """End the session, whoever is attached."""
        if self.loaded:
            await self.loaded.close()


class LocalClient:
    """Calls the host directly, with no encoding."""

    def __init__(self, host: LocalHost, info: ClientInfo) -> None:
        self._host, self._info = host, info
        self._notes: list[str] = []
        self._closed = False

    async def attach(self, after: Cursor | None, listener: UpdateListener) -> Snapshot:
        return await (await self._open_host()).attach(self._info, after, listener)

    async def request(self, message: Request[T]) -> T:
        return cast(T, await (await self._open_host()).handle(self._info, message))

    async def close(self) -> list[str]:
        self._closed = True
        if self._host.loaded:
            self._notes += await self._host.loaded.disconnect(self._info, "quit")
        return self._notes

    async def _open_host(self) -> "Host":
        host = await self._host.load()
        if self._closed:
            raise DisconnectedError("This session is closed. Start or load one.")
        return host


class ScreenSettings(NamedTuple):
    palette: Palette
    keys: dict[str, Any]
    problems: tuple[str, ...] = ()
    vim: bool = False
    status_line: str = ""


def screen_settings(options: SessionOptions) -> ScreenSettings:
    """A fault in the settings or the theme gives the defaults."""
    from astrid.config.home import astrid_home
    from astrid.config.layers import Config
    from astrid.config.settings import Settings
    from astrid.config.themes import Themes, built_in
    from astrid.config.trust import Project

    try:
        home = astrid_home()
        project = Project(options.workspace, home, trust=options.trust)
        settings = Config.load(Settings, home, project, options.flags).settings
    except UsageError:  # opening the session meets it again, and reports it
        return ScreenSettings(built_in("dark"), {}, status_line=Settings().status_line)
    try:
        palette, problems = Themes(home, project).load(settings.theme), tuple[str, ...]()
    except UsageError as error:
        palette, problems = built_in("dark"), (f"{error} The default theme is in use.",)
    return ScreenSettings(palette, settings.keys, problems, settings.vim, settings.status_line)


def may_run_elsewhere() -> bool:
    """Whether any session may be open, here or in a cluster. It is far quicker than finding out which. Blocks."""
    from astrid.config.home import astrid_home
    from astrid.config.user_config import cluster_settings
    from astrid.host.address import Address, listening

    home = astrid_home()
    return bool(cluster_settings(home).storage) or any(Address(home, it).answers() for it in listening(home))


def flag_rules(texts: list[str], verdict: str) -> list[str]:
    """From the values of --allow or --deny, which may be in Claude Code's form, to astrid's rules."""
    from astrid.guard.claude_rules import from_flag

    return [rule for text in texts for rule in from_flag(text, verdict)]


def with_flag_files(
    options: SessionOptions, settings: str | None, mcp_configs: list[str]
) -> tuple[SessionOptions, list[str]]:
    """Adds the values of --settings and --mcp-config. Also returns warnings about what has no effect."""
    if settings is None and not mcp_configs:
        return options, []
    from astrid.host import flag_files

    flags, warnings = flag_files.with_settings("{}" if settings is None else settings, options.flags, options.workspace)
    return replace(options, flags=flags, mcp_configs=flag_files.mcp_configs(mcp_configs)), warnings


def prompt_limit(options: SessionOptions) -> int:
    """In bytes."""
    from astrid.runtime.options import Options
    from astrid.runtime.startup import configure

    return configure(Options(**asdict(options)), plugins.load())[1].settings.limits.prompt_bytes


def load_schema(source: str, options: SessionOptions) -> dict[str, Any]:
    """From JSON text, or the name of a file that holds it."""
    from astrid.host.programs import AnswerSchema

    return AnswerSchema.load(source, prompt_limit(options)).document
