"""The tree of sub-agents, each drawn as a panel in its parent's feed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from time import time
from typing import NamedTuple

from msgspec import Struct
from rich.segment import Segment

from astrid.frontends.tui.lines import (
    DOT,
    START,
    Line,
    ViewBlock,
    cells,
    clock,
    fill,
    make_style,
    one_line,
    plain,
    shorten_line,
)
from astrid.frontends.tui.transcript.feed import AgentFeed
from astrid.frontends.tui.transcript.items import FeedItem, ToolCallItem
from astrid.protocol.dialogs import Palette
from astrid.protocol.events import MAIN, AgentState, Delta, Entry, Outcome, Spawned, Spent
from astrid.protocol.messages import Reply, Usage, UserMessage
from astrid.protocol.updates import ToolInfo
from astrid.protocol.wording import cost_of

KEPT_ITEMS = 500
_LONGEST_TAIL = 4  # rows
_BORDER_ROWS = 2
_STREAMS_PER_FRAME = 2  # streams take turns, so that many agents do not make a frame slower
# Each state's mark, and the name of its colour in the palette. Any other state is a failure.
_STATES = {
    "queued": ("○", "muted"),
    "running": ("●", "accent"),
    "waiting": ("◐", "accent"),
    "asking": ("?", "warning"),
    "paused": ("‖", "warning"),
    "done": ("✓", "success"),
    "cancelled": ("○", "muted"),
}
_LEVELS = ("keyword", "function", "number")  # the colour of an agent's name shows its depth in the tree
_MIN_TASK_CELLS = 22  # cells kept for the task; figures are dropped to make room
_NARROW = 48  # columns, below which the sides have no padding and the figures move to the footer


class PanelBorder(NamedTuple):
    colour: str  # its name in the palette
    heavy: bool = False

    def draw(self, light: str, heavy: str, palette: Palette) -> Segment:
        return Segment(heavy if self.heavy else light, make_style(getattr(palette, self.colour)))


class PanelTitle(Struct, frozen=True):
    """A panel's top border, or the single line of a collapsed panel."""

    agent: str
    name: str
    task: str
    state: str
    clock: str
    usage: Usage
    border: PanelBorder
    boxed: bool

    def lines(self, width: int, palette: Palette) -> list[Line]:
        border = self.border
        start = [border.draw("╭─ ", "┏━ ", palette)] if self.boxed else []
        end = [border.draw(" ─╮", " ━┓", palette)] if self.boxed else []
        mark, tone = _STATES.get(self.state, ("✗", "error"))
        colour = getattr(palette, _LEVELS[self.agent.count(".") % len(_LEVELS)])
        name = [
            Segment(f"{'▸' if border.heavy and not self.boxed else mark} ", make_style(getattr(palette, tone))),
            Segment(one_line(self.name), make_style(colour, bold=True)),
            Segment(f" {self.agent}", make_style(colour)),
        ]
        narrow = self.boxed and width < _NARROW
        width -= cells(plain(start + end))
        figures = self._figures(0 if narrow else width - cells(plain(name)), getattr(palette, tone), palette)
        room = width - cells(plain(figures))
        space = " " if figures else ""
        label = shorten_line([*name, Segment(f"  {one_line(self.task)}", make_style())], room - len(space))
        gap = room - cells(plain(label))
        rule = [Segment(" " * gap)]
        if self.boxed and gap > 2:
            length = gap - 1 - len(space)
            rule = [Segment(" "), border.draw("─" * length, "━" * length, palette), Segment(space)]
            end = end if figures else [border.draw("──╮", "━━┓", palette)]
        line = [*start, *label, *rule, *figures, *end]
        return [fill(line, width, make_style(on=palette.surface)) if border.heavy and not self.boxed else line]

    def usage_texts(self) -> tuple[str, str]:
        """Tokens and cost, each empty until it is known."""
        if not self.usage.tokens:
            return "", ""
        return _thousands(self.usage.tokens), "" if self.usage.cost_usd is None else cost_of(self.usage)

    def _figures(self, room: int, colour: str, palette: Palette) -> Line:
        """State, time, tokens and cost: as many as leave room for the task. A normal state is dropped first."""
        tokens, cost = self.usage_texts()
        unusual = "" if self.state in ("running", "waiting", "done") else self.state
        for state, *figures in (
            (self.state, self.clock, tokens and f"{tokens} tokens", cost),
            (self.state, self.clock, tokens, cost),
            (unusual, self.clock, tokens, cost),
            (unusual, self.clock, cost),
            (unusual,),
        ):
            rest = DOT.join(filter(None, figures))
            line = [
                Segment(state, make_style(colour)),
                Segment(DOT + rest if state and rest else rest, make_style(palette.muted)),
            ]
            if cells(plain(line)) + min(cells(self.task), _MIN_TASK_CELLS) + 3 <= room:
                break
        return line if plain(line) else []


class PanelBody(Struct, frozen=True):
    """A block between a panel's sides."""

    agent: str  # the innermost agent that the block belongs to
    block: ViewBlock
    border: PanelBorder

    def lines(self, width: int, palette: Palette) -> list[Line]:
        side, padding = self.border.draw("│", "┃", palette), Segment(" " if width >= _NARROW else "")
        width = max(width - 2 - 2 * len(padding.text), 8)
        lines = self.block.lines(width, palette)
        return [[side, padding, START, *fill(line, width, make_style()), padding, side] for line in lines]


class PanelTail(Struct, frozen=True):
    """The last rows of some blocks."""

    blocks: tuple[ViewBlock, ...]
    rows: int

    def lines(self, width: int, palette: Palette) -> list[Line]:
        lines: list[Line] = []
        for block in reversed(self.blocks):
            if len(lines) < self.rows:
                lines[:0] = filter(plain, block.lines(width, palette))
        return lines[-self.rows :]


class PanelFooter(Struct, frozen=True):
    title: PanelTitle
    note: str

    @property
    def agent(self) -> str:
        return self.title.agent

    def lines(self, width: int, palette: Palette) -> list[Line]:
        title, border = self.title, self.title.border
        note = DOT.join(filter(None, [title.clock, *title.usage_texts()])) if width < _NARROW else one_line(self.note)
        note = f" {note} " if note and cells(note) + 6 <= width else ""
        length = width - 3 - cells(note)
        start = border.draw("╰" + "─" * length, "┗" + "━" * length, palette)
        return [[start, Segment(note, make_style(palette.muted)), border.draw("─╯", "━┛", palette)]]


PanelBlock = PanelTitle | PanelBody | PanelFooter


def _thousands(count: int) -> str:
    if count < 1000:
        return str(count)
    return f"{count / 1000:.1f}k" if count < 999_950 else f"{count / 1e6:.1f}M"


class AgentPanel(FeedItem):
    folds = compact = True

    def __init__(self, tree: PanelTree, agent: str, spawned: Spawned, started: float) -> None:
        self.id, self.spawned = agent, spawned
        self.parent = tree.panels.get(spawned.parent_agent)
        self.children: list[AgentPanel] = []
        self.feed = AgentFeed(tree.feed.tools, timed=False)  # its title has the time
        self.state = "queued"
        self.usage = Usage()  # including all of its descendants
        self.ended: float | None = None
        self.unread: list[str] = []  # messages from the user that the agent has not read yet
        self._prompted = False
        self._tree, self._started, self._reason = tree, started, ""

    @property
    def live(self) -> bool:
        return self.ended is None

    @property
    def text(self) -> str:
        return "\n".join([self.spawned.name, self.spawned.task, *(item.text for item in self.parts)])

    @property
    def parts(self) -> Sequence[FeedItem]:
        return self.feed.items

    def with_ancestors(self) -> Iterator[AgentPanel]:
        """This panel, its parent, and so on up to the top."""
        yield self
        if self.parent:
            yield from self.parent.with_ancestors()

    def apply(self, entry: Entry) -> None:
        self.feed.apply(entry.event)
        match event := entry.event:
            case AgentState() if self.live:
                self.state = event.activity
            case UserMessage():
                if self._prompted:
                    del self.unread[:1]
                self._prompted = True
            case Reply() | Spent():
                for panel in self.with_ancestors():
                    panel.usage += event.usage
            case Outcome():
                self.state = "failed" if event.stop == "error" else event.stop.replace("_", " ")
                self.ended, self._reason = entry.time or time(), "" if event.stop == "cancelled" else event.reason

    def title(self, boxed: bool) -> PanelTitle:
        stopped = self.state in ("queued", "asking", "paused")  # no timer runs then, so the time would be stale
        elapsed = "" if stopped else clock((self.ended or time()) - self._started)
        task = DOT.join(filter(None, (self.spawned.task, self._reason)))
        border = PanelBorder("warning" if self.state == "asking" else "frame")
        if self is self._tree.selected:
            border = PanelBorder("accent", heavy=True)
        return PanelTitle(self.id, self.spawned.name, task, self.state, elapsed, self.usage, border, boxed)

    def blocks(self) -> list[PanelBlock]:
        selected = self._tree.selected
        holds_selection = selected is not None and selected.id.startswith(f"{self.id}.")
        if not (self.live or self.expanded or holds_selection or any(child.live for child in self.children)):
            return [self.title(boxed=False)]
        title = self.title(boxed=True)
        body = [PanelBody(getattr(block, "agent", self.id), block, title.border) for block in self._body()]
        notes = ["background"] if self.spawned.background else []
        if self.expanded or self is selected:
            notes.append(self.spawned.model)
        return [title, *body, PanelFooter(title, DOT.join(notes))]

    def _body(self) -> list[ViewBlock]:
        if self.expanded:
            return [block for index in range(len(self.feed.items)) for block in self.feed.blocks(index)][1:]
        # Everything keeps the feed's order: earlier sub-agents, the words that led to the latest ones, those, the rest.
        items, rows = self.feed.items, self._tree.tail_rows
        start = end = items.index(self.children[-1]) + 1 if self.children else 0
        while start and (isinstance(items[start - 1], AgentPanel) or _is_unfinished(items[start - 1])):
            start -= 1
        return [
            *(block for panel in _panels_in(items[:start]) for block in panel.blocks()),
            *_tail(items[max(0, start - rows) : start], rows // 2),
            *(block for panel in _panels_in(items[start:end]) for block in panel.blocks()),
            *_tail([*items[start:end], *items[end:][-rows:]], rows // 2 if self.state == "waiting" else rows),
        ]


def _is_unfinished(item: FeedItem) -> bool:
    return isinstance(item, ToolCallItem) and item.card.state in ("running", "waiting", "asking")


def _tail(items: Sequence[FeedItem], rows: int) -> list[ViewBlock]:
    """The last rows of what is not a panel. Unfinished calls come last, so that they stay in view."""
    recent = sorted((item for item in items if not isinstance(item, AgentPanel)), key=_is_unfinished)
    return [PanelTail(tuple(item.preview() for item in recent[-rows:]), rows)] if rows and recent else []


class CutPoint(NamedTuple):
    """A place up to which items can be evicted, because no later event changes an item before it."""

    entry_id: int
    items: int  # how many items in memory lie before it


class PanelTree:
    """The main agent's feed and the panels in it. Only recent items stay in memory: the store has the rest."""

    def __init__(self, tools: Mapping[str, ToolInfo]) -> None:
        self.feed = AgentFeed(tools)
        self.panels: dict[str, AgentPanel] = {}
        self.live: list[AgentPanel] = []
        self.selected: AgentPanel | None = None
        self.tail_rows = _LONGEST_TAIL
        self.buffered: dict[AgentPanel, list[Delta]] = {}  # deltas not yet drawn, longest-waiting panel first
        self.evicted_up_to = 0  # the id of the last entry whose items were evicted
        self._cuts: list[CutPoint] = []

    def apply(self, entry: Entry) -> None:
        if entry.agent == MAIN:
            self.feed.apply(entry.event)
            if entry.id and isinstance(entry.event, Reply | Outcome) and self.feed.is_settled and not self.live:
                self._cuts.append(CutPoint(entry.id, len(self.feed.items)))
        elif isinstance(entry.event, Spawned):
            panel = self.panels[entry.agent] = AgentPanel(self, entry.agent, entry.event, entry.time or time())
            self.live.append(panel)
            (panel.parent or self).feed.replace_call(entry.event.call_id, panel)
            if panel.parent:
                panel.parent.children = _panels_in(panel.parent.feed.items)
        elif entry.agent in self.panels:
            self._forward(entry, self.panels[entry.agent])

    def evict(self, at_most: int) -> bool:
        """Evict old items once the feed is well over its limit. Returns whether it did, which shifts all indexes."""
        items = self.feed.items
        if len(items) < 1.2 * KEPT_ITEMS:
            return False
        spare = min(at_most, len(items) - KEPT_ITEMS)
        if not (cuts := [cut for cut in self._cuts if 0 < cut.items <= spare]):
            return False
        cut = cuts[-1]
        for panel in _top_down(_panels_in(items[: cut.items])):
            del self.panels[panel.id]
        del items[: cut.items]
        self._cuts = [CutPoint(entry_id, count - cut.items) for entry_id, count in self._cuts if count > cut.items]
        self.evicted_up_to = cut.entry_id
        return True

    def restore(self, stored: Iterable[Entry]) -> int:
        """Rebuild the evicted items from stored entries. Returns how many were inserted at the top."""
        feed, cuts, live = self.feed, self._cuts, self.live
        self.feed, self._cuts, self.live = AgentFeed(feed.tools, feed.expanded), [], []
        for entry in stored:
            if (entry.id or 0) <= self.evicted_up_to:
                self.apply(entry)
        earlier = self.feed.items
        feed.items[:0] = earlier
        self._cuts += [CutPoint(entry_id, count + len(earlier)) for entry_id, count in cuts]
        self.feed, self.live, self.evicted_up_to = feed, live, 0
        return len(earlier)

    def advance(self) -> None:
        """Apply the buffered deltas of the selected panel and of those that have waited longest."""
        for panel in filter(None, [self.selected, *list(self.buffered)[:_STREAMS_PER_FRAME]]):
            self._flush(panel)

    def fit(self, height: int) -> None:
        """Share the height among the running panels, so that as much of the tree as possible is visible."""
        self.tail_rows = max(1, min(_LONGEST_TAIL, height // max(len(self.live), 1) - _BORDER_ROWS))

    def neighbour(self, step: int) -> AgentPanel | None:
        """The next (1) or previous (-1) panel. With none selected, the first running one or else the last."""
        order = list(_top_down(_panels_in(self.feed.items)))
        if self.selected:
            return order[(order.index(self.selected) + step) % len(order)]
        return next((panel for panel in order if panel.live), order[-1] if order else None)

    def _forward(self, entry: Entry, panel: AgentPanel) -> None:
        if isinstance(entry.event, Delta):
            self.buffered.setdefault(panel, []).append(entry.event)
            return
        self._flush(panel)
        panel.apply(entry)
        if isinstance(entry.event, Outcome):
            self.live = [other for other in self.live if other.live]

    def _flush(self, panel: AgentPanel) -> None:
        for delta in self.buffered.pop(panel, ()):
            panel.feed.apply(delta)


def _panels_in(items: list[FeedItem]) -> list[AgentPanel]:
    return [item for item in items if isinstance(item, AgentPanel)]


def _top_down(panels: list[AgentPanel]) -> Iterator[AgentPanel]:
    for panel in panels:
        yield panel
        yield from _top_down(panel.children)
