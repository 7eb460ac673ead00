"""What a client asks of a host, and what it gets back.

All of it survives JSON. A path needs an encoding hook, as its bytes may not be UTF-8.
"""

import re
from pathlib import Path
from typing import Any, Generic, Literal, Protocol, TypeVar

from msgspec import Struct, field

from astrid.protocol import errors
from astrid.protocol.dialogs import Choice, FileDiff, ShowChanges, View
from astrid.protocol.events import Answer, Entry, Outcome, Picked
from astrid.protocol.messages import Tagged
from astrid.protocol.text import valid
from astrid.protocol.updates import Cursor, Snapshot, UpdateListener

T = TypeVar("T")

# A path such as /usr/bin/env is a prompt, not a command.
COMMAND_FORM = re.compile(r"/([a-z][\w:-]*)(?:\s+(.*))?", re.IGNORECASE | re.DOTALL)
HISTORY_ENTRY_CHARACTERS = 20_000  # a longer prompt is not remembered


def checked_prompt(text: str, limit: int) -> str:
    """The text as it can be sent. Raises `UsageError` if it cannot."""
    text = valid(text)
    if not text.strip():
        raise errors.UsageError("The prompt is empty. Say what astrid should do.")
    if len(text.encode()) > limit:
        raise errors.UsageError(
            f"The prompt is over the limit of {limit:,} bytes. Save it as a file and name the file."
        )
    return text


class ClientInfo(Struct, frozen=True):
    name: str
    id: str
    editor: bool = False  # it knows a session by its id, so it cannot switch to another, and it has no hidden input
    observer: bool = False  # it does not keep the session open
    history: Literal["all", "recent", "none"] = "all"  # which stored entries it wants when it attaches
    remote: bool = False  # it is in another process. The host sets this


class SessionOptions(Struct, frozen=True):
    workspace: Path
    flags: dict[str, Any] = field(default_factory=dict)  # settings, shaped as in config.toml, that beat every file
    resume: str | None = None  # a session's id or title, or a part of one
    latest: bool = False  # resume the workspace's newest session
    fork: bool = False  # go on in a copy of the resumed session
    trust: bool = False  # trust the project's configuration for this run
    attended: bool = True  # somebody can answer approvals
    offline: bool = False  # no model will be asked, so no key is needed
    agent: str | None = None  # a named agent to run as the main one
    schedule: str = ""  # the job or wake-up that opens it
    default_budget_usd: float | None = None  # a scheduled run's cap, where the user set none
    worktree: str | None = None  # the name of a git worktree to work in, which is made if need be
    flags_from: str = "command line"  # how an error names `flags`
    trust_with: str = "--trust"  # how the user sets `trust` in this front end, if they can
    unrestricted: bool = False  # no sandbox and no approvals. It is no setting, so that nothing can store it
    until: tuple[str, ...] = ()  # a goal: commands that must exit with 0 before the work may end
    attempts: int = 0  # how many agents try the first message, each in a worktree
    branch: str = ""  # the branch that `worktree` is on, which is made if need be
    mcp_configs: dict[str, dict[str, Any]] = {}  # by origin, more MCP servers in the form of `.mcp.json`
    interactive: bool = False  # the user opened it in a terminal, so their choice to stop asking applies

    @property
    def denials(self) -> dict[str, Any]:
        """The deny rules among `flags`, which hold for every session that this one leads to."""
        deny = self.flags.get("permissions", {}).get("deny")
        return {"permissions": {"deny": deny}} if deny else {}


class RequestFailed(Tagged, frozen=True, tag="request_failed"):
    """An `AstridError` as data, for a transport to send in place of the response."""

    kind: str  # the nearest class in protocol.errors
    message: str
    exit_code: int

    @classmethod
    def of(cls, error: errors.AstridError) -> "RequestFailed":
        kind = next(base for base in type(error).__mro__ if base.__module__ == errors.__name__)
        return cls(kind.__name__, valid(str(error)), error.exit_code)

    def error(self) -> errors.AstridError:
        error: errors.AstridError = getattr(errors, self.kind, errors.AstridError)(self.message)
        error.exit_code = self.exit_code
        return error


class Request(Tagged, Generic[T], frozen=True, tag=True):
    """`T` is the type of the response. Cancelling the task that awaits a request cancels the host's work on it."""


class Client(Protocol):
    async def attach(self, after: Cursor | None, listener: UpdateListener) -> Snapshot:
        """The snapshot has the stored entries that come after the cursor. The listener gets all that follows it."""

    async def request(self, message: Request[T]) -> T:
        """Raises the host's `AstridError`. Updates that the request caused arrive before its response."""

    async def close(self) -> list[str]:
        """Leave, as with `Leave()`. The last client gets a note on each worktree used. It can be repeated."""


# Requests that need no open session.

State = Literal["queued", "working", "needs_you", "idle", "closed"]


class SessionSummary(Struct, frozen=True):
    """A row of `astrid sessions list --json`, and of the dashboard."""

    id: str
    workspace: str
    title: str
    branch: str
    created: float
    updated: float
    cost_usd: float | None
    schedule: str  # the job that started it, if one did
    state: State = "closed"
    worktree: str = ""
    activity: str = ""  # what it waits on or is doing, or else did last
    receipt: str = ""  # of its last turn, if that has ended
    exit_code: int | None = None  # the same
    worker: str = ""  # of a session in the cluster: who has it, or had it last
    remote: bool = False  # it is in the cluster
    estimated: bool = False  # part of the cost is astrid's estimate


class SavedSession(Tagged, frozen=True, tag="saved_session"):
    id: str
    workspace: str
    title: str
    updated: float


class ListSessions(Request[list[SavedSession]], frozen=True):
    """The newest first, of one folder or of all."""

    workspace: Path | None = None


class OpenSession(Request[bool], frozen=True):
    """Attached clients are sent a `Snapshot`. The response says whether the user trusted the project just now.

    "ask" opens dialogs for trust, a key or a fork; the other modes raise the error. "deferred" holds back the
    session's events until `Activate`.
    """

    options: SessionOptions
    mode: Literal["ask", "direct", "deferred"] = "direct"


# Requests about the open session.


class AskTrust(Request[bool], frozen=True):
    """If the project waits for trust and the user gives it, open the session again under the same id."""

    flags: dict[str, Any]  # to add to those that it was opened with


class Activate(Request[None], frozen=True):
    """A user is present: send the session's events, and run the workspace's schedules from now on."""


class SendMessage(Request[None], frozen=True):
    """Start a turn, or steer the one that is running."""

    text: str
    images: tuple[bytes, ...] = ()
    schema: dict[str, Any] | None = None  # the answer must fit it
    key: str = ""  # it is dropped if the session has stored or queued one with this key
    queue: bool = False  # it waits for the running turn to end, instead of steering it
    relayed: bool = False  # as from a chat. Its `@PATH` attaches only what the agent may read without asking


class AttachDocuments(Request[None], frozen=True):
    """Named texts, such as an editor's selection, for the model to get with the next message."""

    documents: tuple[tuple[str, str], ...]


class RunCommand(Request[View | None], frozen=True):
    """A slash command, or a shell command after `!`."""

    text: str
    schema: dict[str, Any] | None = None  # if it starts a turn, the answer must fit it
    has_screen: bool = False  # the client takes `ShowChanges`, and asks for the hunks that it shows


class TurnResult(Tagged, frozen=True, tag="turn_result"):
    outcome: Outcome
    data: Any = None  # the answer, if there was a schema and it fits


class WaitForTurn(Request[TurnResult], frozen=True):
    """Answered once the latest turn has ended and no sub-agent is left whose result would start another."""


class CancelTurn(Request[None], frozen=True):
    """Stop the turn, every sub-agent and the user's own shell commands."""


class TakeBack(Request[list[str]], frozen=True):
    """Withdraw the messages that the model has not read."""


Leaving = Literal["quit", "detach", "hangup"]


class Leave(Request[list[str]], frozen=True):
    """If that closes the session, the response is its unread messages. A draft can still be saved afterwards."""

    how: Leaving = "quit"


class StopSession(Request[None], frozen=True):
    """Stop the turn, the sub-agents and the jobs. Close the session too, unless a client keeps it open."""


class LiveSummary(Struct, frozen=True):
    state: State
    activity: str = ""
    will_wake: bool = False  # something will start a turn later, such as a wake-up


class Describe(Request[LiveSummary], frozen=True):
    """What the session is doing, in a few words."""


class Respond(Request[bool], frozen=True):
    """Answer an approval, a question or a dialog. The response says whether it was the first answer, which wins."""

    id: str
    answer: Answer | Picked | None
    by: str = ""  # for the audit log: who gave it, where one client speaks for several people


class SearchChoices(Request[tuple[Choice, ...]], frozen=True):
    dialog: str
    query: str


class PreviewChoice(Request[str], frozen=True):
    """The response is Markdown."""

    dialog: str
    value: str


class GetFileDiff(Request[FileDiff], frozen=True):
    changes: str  # the id of a `ShowChanges`
    path: str


class ListChanges(Request[ShowChanges], frozen=True):
    """List the files again, for the same scope or another."""

    changes: str
    scope: str


class RevertChange(Request[ShowChanges], frozen=True):
    """Take back a hunk, or else the whole file. It is refused unless the file is as `GetFileDiff` last showed it."""

    changes: str
    path: str
    hunk: int | None = None


class UndoRevert(Request[ShowChanges], frozen=True):
    changes: str


ChangesRequest = GetFileDiff | ListChanges | RevertChange | UndoRevert


class Redact(Request[str], frozen=True):
    """The text with the session's secrets masked, for a client that passes it on to another machine."""

    text: str


class GetTranscript(Request[list[Entry]], frozen=True):
    """The stored events in force."""


class CommandInfo(Tagged, frozen=True, tag="command_info"):
    name: str
    usage: str
    summary: str
    aliases: tuple[str, ...] = ()


class ListCommands(Request[list[CommandInfo]], frozen=True):
    """The slash commands, in the order of /help."""


class ListModels(Request[list[str]], frozen=True):
    """Those that providers have listed so far."""

    ask_provider: bool = False  # first ask the current model's provider


class CompleteArgument(Request[list[str]], frozen=True):
    command: str


class CompleteMention(Request[list[tuple[str, str | None]]], frozen=True):
    """What could follow `@`: paths with None, and then MCP resources with their titles."""

    typed: str


class HistoryEntry(Tagged, frozen=True, tag="history_entry"):
    text: str
    literal: bool = False  # it is a message, even if it starts with `!` or `/`


class GetHistory(Request[list[HistoryEntry]], frozen=True):
    """The project's earlier prompts, oldest first."""


class AddToHistory(Request[None], frozen=True):
    entry: HistoryEntry


class SavedDraft(Struct, frozen=True):
    """This is a stored format."""

    text: str = ""
    pastes: dict[str, str] = {}  # by the token that stands for each in the text
    images: dict[str, bytes] = {}


class OpenDraft(Request[SavedDraft], frozen=True):
    """Give this client a draft file in the session's project, in place of any that it had."""

    restore: bool  # take one that an earlier run left, if there is one


class SaveDraft(Request[None], frozen=True):
    draft: SavedDraft
