"""What a session and a named agent are set up with."""

from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, Protocol

from msgspec import Struct

from astrid.config.settings import ClusterSettings
from astrid.guard.mcp_names import means
from astrid.guard.tool_names import equivalent_tools
from astrid.protocol.effects import Mode, stricter
from astrid.protocol.requests import SessionOptions
from astrid.providers.model import Model
from astrid.providers.presets import OwnKey
from astrid.storage.protocols import EventStore
from astrid.tools.tool import Tool


class ServerSettings(Protocol):
    """The part of `astrid serve` that the base knows. `plugins/interfaces.py` has the rest."""

    @property
    def user_config(self) -> str:
        """The last text of the user's config.toml that had no fault."""


class WorkerSide(Protocol):
    """The part of `astrid worker` that the base knows."""

    loosest_mode: Mode

    def wrap_log(self, log: EventStore) -> EventStore: ...

    def plugin(self, session: Any) -> Any:
        """Makes the last `Plugin` of this `Session`. In a thread."""


ClusterCheck = tuple[str, Literal["ok", "warning", "failed"], str]  # a subject, its state and the detail


class ClusterUpkeep(Protocol):
    """The host's way to a cluster's servers. A subcommand finds it in its context's `obj`."""

    async def examine(self, settings: ClusterSettings) -> list[ClusterCheck]: ...

    async def health(self, settings: ClusterSettings) -> dict[str, object]: ...

    async def clean_up(self, settings: ClusterSettings, days: int, everyone: bool, agree: Callable[[str], bool]) -> str:
        """Returns a sentence about what it did."""


class ServedOptions(SessionOptions, frozen=True):
    server: ServerSettings | None = None  # set if `astrid serve` hosts the session
    worker: WorkerSide | None = None  # set if `astrid worker` does

    @property
    def loosest_mode(self) -> Mode:
        return self.worker.loosest_mode if self.worker else "autonomous"


class Options(ServedOptions, frozen=True):
    """A client's options, and the objects that only the host's own process can supply."""

    tools: tuple[Tool[Any], ...] = ()  # the front end's own, for every agent
    scripted: Model | None = None  # the demo's model; its session is thrown away
    cluster: ClusterUpkeep | None = None


class Heartbeat(Struct, frozen=True):
    """A prompt that the agent is given at a fixed interval."""

    seconds: float
    prompt: str


class AgentConfig(Struct, frozen=True):
    name: str
    description: str
    prompt: str
    model: str | None = None  # PROVIDER/ID
    tools: frozenset[str] | None = None  # names and wildcard patterns; None is all
    mode: Mode | None = None
    workspace: Path | None = None
    isolated: bool = False  # it works in a worktree of its own
    budget_usd: float | None = None
    heartbeat: Heartbeat | None = None
    source: Path = Path()
    from_project: bool = False
    disallowed: frozenset[str] = frozenset()
    discards: bool = False  # it works in a copy that is thrown away, or else in plan mode
    own_key: OwnKey | None = None
    peers: frozenset[str] = frozenset()  # names and wildcard patterns of the agents that it may exchange messages with

    @property
    def is_resident(self) -> bool:
        """Whether `astrid serve` hosts it."""
        return bool(self.heartbeat or self.peers)

    def mode_as_main(self, usual: Mode) -> Mode:
        """The mode in which it starts as a session's main agent."""
        if self.discards:  # only a sub-agent gets a copy to throw away
            return "plan"
        if self.mode and self.from_project:  # a project may only tighten it
            return stricter(usual, self.mode)
        return self.mode or usual

    def allows(self, tool_name: str) -> bool:
        return (self.tools is None or _matches(tool_name, self.tools)) and not _matches(tool_name, self.disallowed)


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(
        fnmatchcase(one, pattern) or means(pattern, one) for one in equivalent_tools(name) for pattern in patterns
    )
