"""Everything that happens in a session. The screen, JSON output and resume are views of these."""

from typing import Any, Literal

from msgspec import Struct, json, structs

from astrid.protocol.effects import Confinement, Mode, Risk, Scope
from astrid.protocol.messages import (
    Diff,
    Effort,
    Message,
    Notice,
    Prefix,
    Reply,
    Tagged,
    Todo,
    ToolResult,
    Usage,
    UserMessage,
)
from astrid.protocol.text import fenced, literal

MAIN = "main"

Stop = Literal[
    "done", "output_limit", "refusal", "step_limit", "budget", "context_full", "stuck", "timeout", "cancelled", "error"
]


class Check(Struct, frozen=True):
    """A command that ran tests, a linter or a build."""

    command: str
    exit_code: int | None  # None where it timed out
    masked: bool = False  # the code may be that of another part of the command, such as the end of a pipe
    stale: bool = False  # files changed after it


class Receipt(Struct, frozen=True):
    """What a turn changed and how that was checked, by astrid's own account."""

    files: tuple[str, ...]
    checks: tuple[Check, ...]
    text: str  # the same as one line
    uncertain: tuple[str, ...] = ()  # files that changed while a command ran, where astrid cannot see who wrote them
    unsaved: tuple[str, ...] = ()  # changed files whose old content no checkpoint holds


class Goal(Tagged, frozen=True, tag="goal"):
    """What must hold before the work may end. An empty one says that there is no goal any more."""

    checks: tuple[str, ...] = ()  # commands that must exit with 0
    judged: str = ""  # what a reviewer must agree to, as no command can check it
    open_to_proposal: bool = False  # it is only words so far, and the model may propose commands

    @property
    def is_set(self) -> bool:
        return bool(self.checks or self.judged)


class GoalResult(Struct, frozen=True):
    met: bool
    rounds: int  # how often it was checked in this turn
    checks: tuple[Check, ...]  # of the last round
    judged: str
    verdict: bool | None = None  # the reviewer's on `judged`, if it was asked in the last round
    altered: tuple[str, ...] = ()  # the tests and configuration that the agent changed since the goal was set


class Outcome(Tagged, frozen=True, tag="outcome"):
    """How a turn ended."""

    stop: Stop
    usage: Usage
    model_seconds: float
    steps: int
    reason: str = ""  # for any stop but "done": one line with the cause and the way on
    exit_code: int = 0
    receipt: Receipt | None = None
    goal: GoalResult | None = None
    seconds: float = 0  # from its start to its end, or 0 if that is not known


class Choices(Tagged, frozen=True, tag="choices"):
    """What the user has chosen to work with from here on."""

    model: str
    mode: Mode
    budget_usd: float | None = None  # where a flag set it
    role: str | None = None  # the named agent that runs as the main one
    effort: Effort | None = None
    budget_is_default: bool = False  # `budget_usd` is the default for a scheduled run, not the user's own


class Granted(Tagged, frozen=True, tag="granted"):
    """Rules that the user allowed for the rest of the session."""

    rules: tuple[str, ...]
    expires: float | None = None  # seconds since the epoch
    once: bool = False  # each rule is good for one call


class Revoked(Tagged, frozen=True, tag="revoked"):
    rules: tuple[str, ...]


class Rewound(Tagged, frozen=True, tag="rewound"):
    """The user went back. Where the conversation went back too, this event's parent is the place that it went to."""

    text: str
    head: int  # where the conversation was before, so that this can be undone
    restore: int | None = None  # the checkpoints' id for what it did to files


class Ran(Tagged, frozen=True, tag="ran"):
    """A command that the user ran themselves, or that astrid ran to check their goal."""

    call_id: str
    command: str
    output: str
    code: int | None  # None where it was cut short
    for_goal: bool = False


class Remark(Tagged, frozen=True, tag="remark"):
    """A line from astrid to the user, which no model sees."""

    text: str
    level: Literal["info", "warning", "error"] = "info"


class Spawned(Tagged, frozen=True, tag="spawned"):
    """A sub-agent's first event; its last is an outcome. Its id is its parent's and one more number, as in 2.1."""

    parent_agent: str
    call_id: str  # of the parent's `task` call
    name: str
    task: str  # in a few words
    model: str
    background: bool = False
    worktree: str = ""


class Spent(Tagged, frozen=True, tag="spent"):
    """What a model call cost whose reply is no part of the history."""

    purpose: str
    usage: Usage


Stored = Spent | Ran | Spawned | Prefix | Message | Outcome | Choices | Granted | Revoked | Rewound | Remark | Goal


class Delta(Tagged, frozen=True, tag="delta"):
    """A piece of the reply being written. The finished `Reply` replaces them all."""

    kind: Literal["text", "reasoning", "tool_name"]
    text: str


class Retrying(Tagged, frozen=True, tag="retrying"):
    """The attempt failed, and its deltas are void."""

    reason: str
    attempt: int
    attempts: int  # 0 where no count limits them, as while an outage is waited out
    delay_seconds: float

    @property
    def progress(self) -> str:
        return f"{self.attempt} of {self.attempts}" if self.attempts else str(self.attempt)


class CallStarted(Tagged, frozen=True, tag="call_started"):
    call_id: str
    tool: str
    title: str
    for_goal: bool = False  # astrid runs it to check the user's goal


class CallOutput(Tagged, frozen=True, tag="call_output"):
    call_id: str
    text: str


class Approval(Tagged, frozen=True, tag="approval"):
    """A question that a call waits on. `Respond` settles it."""

    id: str
    call_id: str
    tool: str
    title: str  # the whole command, path or pattern
    reasons: tuple[str, ...]
    risk: Risk
    scopes: tuple[Scope, ...]  # the ways to say yes that are on offer
    rules: tuple[str, ...]  # exactly what any yes but "once" would allow from now on
    diff: Diff | None = None
    asker: str = ""  # a sub-agent's name and id
    host: str = ""  # set when a running command waits to connect there. `title` then says so, and is no command
    heading: str = ""  # the question in the user's words, such as "Edit shop/cart.py?"
    offers_to_stop_asking: bool = False  # about edits and sandboxed commands in this workspace
    following: tuple["Approval", ...] = ()  # the same reply's later calls that need approval. None of them has run

    @property
    def is_command(self) -> bool:
        return self.tool == "bash" and not self.host

    @property
    def one_by_one(self) -> list["Approval"]:
        """This call and those that follow, each to be asked about alone."""
        return [structs.replace(self, following=(), offers_to_stop_asking=False), *self.following]

    @property
    def summary(self) -> str:
        """The question, for a place that shows nothing else of it."""
        question = f"Run {self.title}?" if self.is_command else self.heading
        return f"{question} (and {len(self.following)} more)" if self.following else question

    @property
    def subject(self) -> str:
        """What is to be allowed, for a heading."""
        return f"a connection to {self.host}" if self.host else self.tool


class Answer(Tagged, frozen=True, tag="answer"):
    scope: Scope | None  # None denies
    reason: str = ""  # passed on to the model with a denial
    stop_asking: bool = False  # takes up the approval's offer
    following: tuple["Answer", ...] = ()  # one for each of the approval's. Without them, each asks in its turn

    def for_all(self, approval: Approval) -> "Answer":
        """The same answer for each call that follows."""
        return structs.replace(self, following=(Answer(self.scope, self.reason),) * len(approval.following))


class Option(Struct, frozen=True):
    label: str
    detail: str = ""


class Labels(Struct, frozen=True):
    """What a question calls an answer in the user's own words, and no answer."""

    write: str = "own words"
    write_title: str = "Your answer"
    write_note: str = ""  # without one, the question is repeated
    dismiss: str = "skip"


class Question(Tagged, frozen=True, tag="question"):
    """A choice for the user, who may also answer in their own words. `Respond` settles it."""

    id: str
    title: str
    options: tuple[Option, ...]
    document: str = ""  # Markdown to read first, such as a plan
    editable: bool = False  # the user may change the document
    several: bool = False  # more than one option may be picked
    asker: str = ""
    labels: Labels = Labels()
    verbatim: bool = False  # the document is plain text, such as a commit message, and every character is shown
    notes: tuple[str, ...] = ()  # plain text above the document, which the user does not edit

    def markdown(self, edited: str = "") -> str:
        """All that is to be read first."""
        document = edited or self.document
        return "\n\n".join([*map(literal, self.notes), fenced(document) if self.verbatim else document])


class Picked(Tagged, frozen=True, tag="picked"):
    """With no option and no words, the question was dismissed."""

    options: tuple[int, ...] = ()
    words: str = ""
    document: str | None = None  # as the user edited it


class Settled(Tagged, frozen=True, tag="settled"):
    """An approval, a question or a dialog was answered or withdrawn."""

    id: str


# "waiting" is for its own sub-agents, and "asking" for the user.
Activity = Literal["queued", "running", "waiting", "asking", "paused"]


class AgentState(Tagged, frozen=True, tag="agent_state"):
    activity: Activity


class Status(Tagged, frozen=True, tag="status"):
    """What a header and a status line show. Sent whenever it changes."""

    model: str
    mode: Mode
    workspace: str
    branch: str
    callsign: str
    role: str
    busy: bool
    usage: Usage
    context_tokens: int
    context_window: int | None
    pending: tuple[str, ...]  # typed during the turn and not yet read by the model
    sandbox: str = ""  # its name, once that is known
    confinement: Confinement | None = None
    agents: int = 0  # sub-agents at work
    jobs: int = 0  # commands in the background
    todos: tuple[Todo, ...] = ()
    unrestricted: bool = False  # no sandbox and no approvals
    goal: str = ""  # its commands, or else its words
    queued: tuple[str, ...] = ()  # messages that wait for the turn to end
    effort: Effort | None = None  # None leaves it to the provider
    title: str = ""  # the session's: its first message, unless it was renamed
    busy_since: float = 0  # the Unix time at which the running turn began, for a client that attaches later

    @property
    def shown_mode(self) -> str:
        """Of the modes, only `plan` makes a difference to an unrestricted session."""
        if not self.unrestricted:
            return self.mode
        return "plan, unrestricted" if self.mode == "plan" else "unrestricted"

    @property
    def working(self) -> bool:
        """Whether any agent is, the main one or another."""
        return self.busy or self.agents > 0


Transient = Delta | Retrying | CallStarted | CallOutput | Approval | Question | Settled | AgentState | Status
Event = Stored | Transient


class Entry(Tagged, frozen=True, tag="entry"):
    """An event and whose it is. Only stored ones have an id."""

    event: Event
    agent: str
    id: int | None = None
    parent: int | None = None
    time: float | None = None


_NOT_IN_JSON: dict[type, tuple[str, ...]] = {
    Reply: ("native",),
    UserMessage: ("key",),
    Notice: ("kind",),
    ToolResult: ("advice_length", "user_reason"),
}


def as_json(entry: Entry) -> bytes:
    """One line of stream-json: the event's fields beside its place in the log."""
    event = entry.event
    fields: dict[str, Any] = {"model": event.model} if isinstance(event, Prefix) else structs.asdict(event)
    for name in _NOT_IN_JSON.get(type(event), ()):
        del fields[name]
    place = {"agent": entry.agent, "event_id": entry.id, "parent_id": entry.parent, "time": entry.time}
    return json.encode({"type": event.__struct_config__.tag} | place | fields)
