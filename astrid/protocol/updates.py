"""What a host sends a client unasked, and the snapshot from which a client catches up. All of it survives JSON."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from astrid.protocol.dialogs import Dialog
from astrid.protocol.events import Entry, Settled, Status
from astrid.protocol.messages import Tagged, ToolKind


class Alerts(Struct, frozen=True):
    """The `attention` settings."""

    notify: Literal["bell", "desktop", "off"]
    when_focused: bool
    title: bool


class ToolInfo(Struct, frozen=True):
    label: str = ""  # without one, the tool's name is shown
    kind: ToolKind = "other"


class SessionState(Struct, frozen=True):
    id: str
    workspace: Path  # the project's folder, even if the work goes on in a worktree
    saved: bool  # whether there is anything to resume
    status: Status
    alerts: Alerts
    prompt_bytes: int
    tools: dict[str, ToolInfo]  # by name. Those that come and go, such as an MCP server's, are not among them

    def after(self, entry: Entry) -> "SessionState":
        if isinstance(entry.event, Status):
            return replace(self, status=entry.event)
        return replace(self, saved=True) if entry.id and not self.saved else self


class Cursor(Struct, frozen=True):
    """The last stored entry that a client has."""

    session: str
    entry: int


class AgentFolder(Tagged, frozen=True, tag="agent_folder"):
    """The folder that a sub-agent's relative paths start from."""

    agent: str
    folder: str


class Snapshot(Tagged, frozen=True, tag="snapshot"):
    """All that a client needs to catch up. It is also sent as an update whenever another session opens."""

    session: SessionState | None = None
    entries: tuple[Entry, ...] = ()  # the stored ones in force
    warnings: tuple[Entry, ...] = ()
    asked: tuple[Entry, ...] = ()  # the open approvals and questions
    dialogs: tuple[Dialog, ...] = ()  # those open for this client
    in_progress: tuple[Entry | AgentFolder, ...] = ()  # the running calls and sub-agents, and the reply so far
    continues: bool = False  # `entries` follow the client's cursor. If not, they replace all that it has
    omitted_up_to: int = 0  # the id of the last entry that was left out, for a client that wants only recent ones


class TranscriptReplaced(Tagged, frozen=True, tag="transcript_replaced"):
    """The conversation was rewound. These are now the stored entries in force."""

    entries: tuple[Entry, ...]
    omitted_up_to: int = 0  # as in a snapshot


class CommandStarted(Tagged, frozen=True, tag="command_started"):
    """The client's `RunCommand` has come to this command. Picking a choice starts another."""

    text: str
    slow: bool  # it may wait on a network, and the request is safe to cancel


class TakenBack(Tagged, frozen=True, tag="taken_back"):
    """Messages that the model will not read, as its turn stopped short or the session was switched."""

    texts: tuple[str, ...]


class SessionClosed(Tagged, frozen=True, tag="session_closed"):
    """Sent for a session that can be resumed."""

    farewell: str


class Detached(Tagged, frozen=True, tag="detached"):
    """Sent to a client that has left a session which goes on."""

    farewell: str


class Disconnected(Tagged, frozen=True, tag="disconnected"):
    """The last update of a client whose connection has ended."""

    reason: str


Ending = SessionClosed | Detached | Disconnected
Update = Entry | Snapshot | TranscriptReplaced | Dialog | Settled | CommandStarted | TakenBack | AgentFolder | Ending
UpdateListener = Callable[[Update], None]
