"""The interface through which every feature joins a session."""

import contextlib
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

from msgspec import Struct, field

from astrid.config.settings import PluginSetting, Settings
from astrid.guard.action import NO_CHECKPOINT, Action, Checkpoint, Output
from astrid.guard.policy import Decision
from astrid.guard.sandbox.part import Part
from astrid.protocol.dialogs import View
from astrid.protocol.effects import Effect
from astrid.protocol.events import Entry, Outcome, Status
from astrid.protocol.messages import Exit, Notice, ToolResult
from astrid.runtime.context import AgentContext, SessionContext
from astrid.runtime.options import AgentConfig
from astrid.runtime.tool_registry import ToolSource
from astrid.runtime.workspace import Workspace
from astrid.tools.tool import Tool

Warn = Callable[[str], None]


class CallVerdict(Struct, frozen=True):
    """A plugin's say on a call. It can always tighten, but "allow" only spares what autonomous mode would not ask."""

    permission: Literal["", "allow", "ask", "deny"] = ""
    reason: str = ""
    by: str = ""  # for the audit log


class Call(Struct, frozen=True):
    """A tool call on its way through the gate."""

    id: str
    tool: str  # the one that is really meant, with `use_tool` unwrapped
    arguments: str
    action: Action
    title: str  # redacted, so it can be shown and stored
    verdict: CallVerdict = CallVerdict()
    from_model: bool = True  # if not, a plugin may give a verdict, but must not rewrite it or tell the model of it


class CallRun(Struct):
    """What plugins can add to a call that has been allowed."""

    read_only: bool
    checkpoint: Checkpoint = NO_CHECKPOINT
    notes: list[str] = field(default_factory=list)  # for the model, after the output
    job_ended: Callable[[Exit], None] = lambda _: None  # for a command that goes on in the background


class Command(Struct, frozen=True):
    """A slash command. It is defined once, and works in every front end."""

    name: str
    usage: str
    summary: str
    run: Callable[[Any, str], Awaitable[View | None]]  # gets a `CommandContext`, and the text after the name
    aliases: tuple[str, ...] = ()
    complete: Callable[[Any], Awaitable[Sequence[str]]] | None = None  # gets the `Session`; gives possible arguments
    slow: bool = False  # it may wait on a network, and is safe to cancel
    group: str = "Work"  # its line in /help
    common: bool = False  # it comes first in its group
    built_in: bool = True  # if not, a built-in command of the same name hides it

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases


class Finding(Struct, frozen=True):
    """A line of `astrid doctor`."""

    subject: str
    state: Literal["ok", "warning", "failed"]
    detail: str
    remedy: tuple[str, ...] = ()  # lines for a shell


def findings(subject: str, in_use: Iterable[str], problems: Iterable[str] = ()) -> list[Finding]:
    good = [Finding(subject, "ok", names)] if (names := ", ".join(in_use)) else []
    return [*good, *(Finding(subject, "warning", problem) for problem in problems)]


class Plugin:
    """Every member is optional. Plugins are called in the order of their list.

    Methods that say "in a thread" may block. The other plain methods run on the event loop, and must not.
    """

    # What it adds.

    settings: ClassVar[Sequence[PluginSetting[Any]]] = ()
    tools: ClassVar[Sequence[Tool[AgentContext]]] = ()
    subcommands: ClassVar[dict[str, str]] = {}  # by name, a typer app as "module:attribute"
    tool_source: ToolSource[AgentContext] | None = None  # for tools that come and go

    def commands(self) -> Iterable[Command]:
        return ()

    async def prepare_command(self, name: str | None, built_in: bool) -> None:
        """Before this slash command is looked up, or with None before all are listed. May raise `UsageError`."""

    def prompt(self, agent: AgentContext, parts: dict[str, str], warn: Warn) -> None:
        """Add to the system prompt, under a key of one word. In a thread, before each step.

        A part that has changed since the history began reaches the model as a notice.
        """

    def fixed_prompt(self, agent: AgentContext) -> str:
        """Text for the system prompt whose later changes the model is not told of. In a thread."""
        return ""

    def checks(self) -> Iterable[Finding]:
        """In a thread, for a session that has no agent."""
        return ()

    @staticmethod
    def sandbox_parts() -> Iterable[type[Part]]:
        """In a thread, when a sandbox starts."""
        return ()

    @staticmethod
    def secret_variables(settings: Settings, home: Path) -> Iterable[str]:
        """Names of variables that no command, hook or server may get, and whose values are masked. In a thread."""
        return ()

    def find_agent(self, name: str) -> AgentConfig | None:
        """For `--agent`. May raise `UsageError`."""
        return None

    def mentions(self, agent: AgentContext, names: list[str]) -> dict[str, Callable[[], Awaitable[Output]]]:
        """Of the `@` words in a user's message, those that it can attach, each with a way to read it."""
        return {}

    def complete_mention(self, typed: str) -> dict[str, str]:
        """Titles by `@` word."""
        return {}

    # The session's life.

    @classmethod
    def before_open(cls, home: Path, folder: Path, warn: Warn | None) -> None:
        """Before anything that is stored about the folder is read. In a thread. No `warn` means nobody listens."""

    def __init__(self, session: SessionContext) -> None:
        """In a thread. There is no agent yet."""
        self.session = session

    def refresh(self, warn: Warn) -> None:
        """Read its files again. In a thread, at the start and once the user has trusted new ones."""

    async def start(self, past: list[Entry]) -> None:
        """Once, with the stored events. In a long session the old ones are left out, but for `still_needs`."""

    async def restore(self, past: list[Entry], timeline: list[Entry]) -> None:
        """After `start`, and after each rewind. `timeline` is the part of `past` that no rewind has undone."""

    @staticmethod
    def still_needs(past: list[Entry], timeline: list[Entry]) -> Iterable[Entry]:
        """The entries that `start` and `restore` must get however old they are. In a thread.

        Any other entry may be left out from then on, here too, or stay because something else needs it.
        """
        return ()

    async def warm_up(self) -> None:
        """In a quiet moment, load what it will probably need."""

    def client_attached(self) -> None:
        """From now on, somebody can see its questions."""

    async def serve(self) -> None:
        """Background work while a user is attached, until it is cancelled."""

    async def has_pending_work(self) -> bool:
        """Whether something will wake the agent later, so that a detached session must stay open."""
        return False

    def apply(self, entry: Entry) -> None:
        """An event has been stored. The clients hear of it next."""

    def changed(self) -> None:
        """After each `SessionContext.changed`."""

    def status(self, status: Status) -> Status:
        return status

    async def before_close(self) -> None:
        """The agents have stopped, and all the plugins are still open."""

    async def close(self) -> None:
        """In the reverse of the list's order."""

    # An agent's turn.

    def agent_created(self, agent: AgentContext) -> None: ...

    async def before_step(self, agent: AgentContext) -> bool:
        """False ends the turn without asking the model."""
        return True

    async def before_mail(self, agent: AgentContext) -> None:
        """The mailbox is about to enter the history."""

    async def after_message(self, agent: AgentContext, text: str) -> None:
        """A message of the user's has been stored for the main agent."""

    async def before_end(self, agent: AgentContext) -> None:
        """The model has finished. Add to the mailbox to make it go on."""

    async def after_turn(self, agent: AgentContext, outcome: Outcome) -> Outcome:
        """For the main agent, before the outcome is stored."""
        return outcome

    async def before_compaction(self, agent: AgentContext, trigger: str, focus: str) -> None:
        """Raise `ProviderError` to prevent it."""

    async def carry_over(self, agent: AgentContext, most_items: int) -> Iterable[str | Notice]:
        """What a compacted history must keep: lines on the state of the work, or whole notices."""
        return ()

    async def after_compaction(self, agent: AgentContext, trigger: str, summary: str) -> None: ...

    # A tool call.

    def watches(self, tool: str) -> bool:
        """Whether it must see each call of this tool, which then never starts before the reply is complete."""
        return False

    async def before_call(self, agent: AgentContext, call: Call, decide: Callable[[Call], Awaitable[Decision]]) -> Call:
        """Return the call, perhaps rewritten or with a verdict. `decide` tells what the policy would say."""
        return call

    def around_call(
        self, agent: AgentContext, call: Call, run: CallRun
    ) -> contextlib.AbstractAsyncContextManager[None] | None:
        return None

    async def after_call(self, agent: AgentContext, call: Call, result: ToolResult) -> None: ...

    def can_restore(self, workspace: Workspace, path: Path) -> bool:
        """Whether everything at or below the path could be brought back, so that deleting it is safe. In a thread."""
        return False

    def audit(self, kind: str, effects: tuple[Effect, ...], fields: dict[str, str]) -> None:
        """Queue an entry for the audit log."""

    async def flush_audit(self) -> None:
        """Raise `AstridError` if the entries cannot be stored. The action that they describe then does not run."""
