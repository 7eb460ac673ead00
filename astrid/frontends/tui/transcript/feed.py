"""One agent's events as a list of items. Nothing is parsed or drawn here."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from astrid.frontends.tui.lines import DOT, ViewBlock, clock
from astrid.frontends.tui.transcript.blocks import (
    GAP,
    CardState,
    NoteBlock,
    NoteLevel,
    ToolCard,
)
from astrid.frontends.tui.transcript.items import (
    GROUPED_TOOLS,
    AnswerItem,
    FeedItem,
    GroupedCallItem,
    NoteItem,
    ReasoningItem,
    ToolCallItem,
    UserItem,
)
from astrid.protocol.events import (
    Approval,
    CallOutput,
    CallStarted,
    Delta,
    Event,
    Outcome,
    Question,
    Ran,
    Remark,
    Retrying,
    Rewound,
    Settled,
)
from astrid.protocol.messages import (
    Exit,
    Notice,
    Plan,
    Prefix,
    Reasoning,
    Reply,
    ToolCall,
    ToolResult,
    UserMessage,
)
from astrid.protocol.updates import ToolInfo

_LIVE_OUTPUT = 8000  # characters kept of a running command's output
_CHECK = "Check"  # the label of a command that astrid runs for a goal


class AgentFeed:
    def __init__(self, tools: Mapping[str, ToolInfo], expanded: bool = False, timed: bool = True) -> None:
        self.tools, self._timed = tools, timed
        self.items: list[FeedItem] = []
        self.expanded = expanded
        self._drafts: list[FeedItem] = []  # made from deltas, until the reply replaces them
        self._called: dict[str, str] = {}  # by call id, as a result does not name its tool
        self._running: dict[str, ToolCallItem] = {}
        self._asking: dict[str, str] = {}  # call id by approval id
        self._replaced: set[str] = set()  # ids of calls that a panel stands for
        self._model: str | None = None
        self._plan: ToolCallItem | None = None  # the latest, until it is approved or answered

    @property
    def is_settled(self) -> bool:
        """Whether all of its items are final, so that no later event can change them."""
        open_group = self.items and isinstance(self.items[-1], GroupedCallItem)
        return not (self._drafts or self._running or self._plan or open_group)

    def blocks(self, index: int) -> Sequence[ViewBlock]:
        """An item's blocks, after a blank line unless both it and the item above are compact."""
        item = self.items[index]
        blocks = item.blocks()
        compact = index > 0 and item.compact and self.items[index - 1].compact
        return blocks if compact or not blocks else [GAP, *blocks]

    def add(self, item: FeedItem) -> None:
        item.expanded = self.expanded
        self.items.append(item)

    def replace_call(self, call_id: str, item: FeedItem) -> None:
        """Put the item in place of the call's card. A resumed session has no card yet."""
        self._replaced.add(call_id)
        if call := self._running.pop(call_id, None):
            self.items[self.items.index(call)] = item
        else:
            self.items.append(item)

    def toggle_details(self) -> None:
        self.expanded = not self.expanded
        for item in self.items:
            item.expanded = self.expanded

    def apply(self, event: Event) -> None:
        match event:
            case Delta():
                self._draft(event)
            case Reply():
                self._reply(event)
            case Question():
                self._ask(event)
            case CallStarted() | CallOutput() | Approval() | Settled() | ToolResult():
                self._call(event)
            case Ran():
                self._ran(event)
            case UserMessage():
                self._close_plan("unapproved")
                self.add(UserItem(event))
            case Notice():
                self._notice(event)
            case Outcome():
                self._end(event)
            case _:
                self._other_event(event)

    def _notice(self, notice: Notice) -> None:
        if notice.kind == "attachment":
            self.add(NoteItem(NoteBlock(f"Attached {notice.attachment_name}", brief=True)))
        elif notice.kind == "interruption":
            if not self._drafts:  # a resumed session has none
                self.add(AnswerItem(notice.interrupted_reply))
        elif notice.kind == "plan_approval":
            self._close_plan("approved")
        elif not notice.authority and notice.kind == "news":  # instructions are for the model
            self.add(NoteItem(NoteBlock(f"{notice.source}: {notice.text.strip()}"), folds=True))

    def _other_event(self, event: Event) -> None:
        match event:
            case Remark():
                self.note(event.text, event.level)
            case Rewound():
                self.note(event.text)
            case Retrying(reason, delay_seconds=delay):
                self._replace_drafts([])
                wait = f" in {delay:.0f} s" if round(delay) else ""
                self.note(f"{reason.rstrip('.')} · retrying{wait} ({event.progress})", "warning")
            case Prefix():
                if self._model not in (None, event.model):
                    self.note(f"Model changed to {event.model}")
                self._model = event.model

    def note(self, text: str, level: NoteLevel = "info") -> None:
        self.add(NoteItem(NoteBlock(text, level)))

    def _draft(self, delta: Delta) -> None:
        last = self._drafts[-1] if self._drafts else None
        kind = AnswerItem if delta.kind == "text" else ReasoningItem
        if delta.kind != "tool_name" and isinstance(last, kind):
            last.write(delta.text)
            return
        draft = ToolCallItem(self._card(delta.text, "…")) if delta.kind == "tool_name" else kind(delta.text)
        self._drafts.append(draft)
        self.add(draft)

    def _reply(self, reply: Reply) -> None:
        self._called = {call.id: call.meant for call in reply.calls}
        texts = [block for block in reply.blocks if not isinstance(block, ToolCall) and block.text]
        self._replace_drafts(
            [(ReasoningItem if isinstance(text, Reasoning) else AnswerItem)(text.text) for text in texts]
        )

    def _replace_drafts(self, items: list[FeedItem]) -> None:
        """Replace the streamed items. Anything added among them, such as a command's output, moves to the end."""
        start = len(self.items)
        while self._drafts and self.items[start:][:1] != self._drafts[:1]:
            start -= 1
        others = [item for item in self.items[start:] if item not in self._drafts]
        del self.items[start:]
        for item in items:
            self.add(item)
        for item, draft in zip(items, self._drafts, strict=False):
            item.expanded = draft.expanded
        self.items += others
        self._drafts = []

    def _call(self, event: CallStarted | CallOutput | Approval | Settled | ToolResult) -> None:
        match event:
            case CallStarted():
                started = self._running[event.call_id] = self._add_call(event.tool, event.title)
                if event.for_goal:
                    started.card = replace(started.card, label=_CHECK)
            case CallOutput() if call := self._running.get(event.call_id):
                call.card = replace(call.card, output=(call.card.output + event.text)[-_LIVE_OUTPUT:])
            case Approval():
                self._asking[event.id] = event.call_id
                self._set_state(event.call_id, "waiting")
            case Settled():
                self._mark_plan("proposed")
                self._set_state(self._asking.pop(event.id, ""), "running")
            case ToolResult() if event.call_id in self._replaced and not event.details:
                self._replaced.remove(event.call_id)
            case ToolResult():
                call = self._running.pop(event.call_id, None) or self._add_call(self._called.get(event.call_id, "Tool"))
                output = event.output if event.user_reason is None else event.user_reason
                title = event.title or call.card.title
                call.card = replace(call.card, title=title, state=event.status, output=output, details=event.details)
                if isinstance(event.details, Plan):
                    self._close_plan("unapproved")
                    self._plan = call
                    self._mark_plan("proposed")

    def _mark_plan(self, state: CardState) -> None:
        if self._plan:
            self._plan.card = replace(self._plan.card, state=state)

    def _close_plan(self, state: CardState) -> None:
        self._mark_plan(state)
        self._plan = None

    def _card(self, tool: str, title: str) -> ToolCard:
        return ToolCard(tool, title, label=self.tools.get(tool, ToolInfo()).label)

    def _add_call(self, tool: str, title: str = "") -> ToolCallItem:
        card, previous = self._card(tool, title), self.items[-1] if self.items else None
        self.add(call := GroupedCallItem(card, previous) if tool in GROUPED_TOOLS else ToolCallItem(card))
        return call

    def _ask(self, question: Question) -> None:
        """The call that asks is taken to be the latest one that is running."""
        running = [call_id for call_id, call in self._running.items() if call.card.state == "running"]
        if running:
            self._asking[question.id] = running[-1]
            call = self._running[running[-1]]
            call.card = replace(call.card, title=question.title, state="asking")
        elif self._plan and self._plan.card.details == Plan(question.document):
            self._mark_plan("asking")

    def _ran(self, ran: Ran) -> None:
        call = self._running.pop(ran.call_id, None) or self._add_call("bash")
        state: CardState = "ok" if ran.code == 0 else "failed"
        call.card = replace(call.card, title=ran.command, state=state, output=ran.output, details=Exit(ran.code))
        if ran.for_goal:
            call.card = replace(call.card, label=_CHECK)
        else:
            call.expanded = True

    def _set_state(self, call_id: str, state: CardState) -> None:
        if call := self._running.get(call_id):
            call.card = replace(call.card, state=state)

    def _end(self, outcome: Outcome) -> None:
        partial: list[FeedItem] = [draft for draft in self._drafts if not isinstance(draft, ToolCallItem)]
        self._replace_drafts(partial)
        for call_id in self._running:
            self._set_state(call_id, "cancelled")
        self._running.clear()
        took = clock(max(1, outcome.seconds)) if self._timed and outcome.seconds else ""
        if partial or outcome.stop == "cancelled":
            self.note(f"Interrupted after {took}" if took else "Interrupted")
            took = ""
        if outcome.stop not in ("done", "cancelled"):
            reason = outcome.reason or f"Stopped: {outcome.stop.replace('_', ' ')}"
            self.note(reason, "error" if outcome.stop == "error" else "warning")
        if receipt := outcome.receipt:
            unproven = [check.exit_code != 0 or check.stale or check.masked for check in receipt.checks]
            if goal := outcome.goal:
                unproven = [not goal.met, bool(goal.altered)]
            text = DOT.join(filter(None, [receipt.text, took and f"worked for {took}"]))
            self.note(text, "warning" if not unproven or any(unproven) else "info")
        elif took:
            self.note(f"Worked for {took}")
