"""The tree of sub-agents, each of which is a panel in its parent's feed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from time import time

from astrid.core.events import MAIN, AgentState, Delta, Entry, Outcome, Spawned, Spent
from astrid.core.messages import Reply, Usage, UserMessage
from astrid.tui.lines import DOT, clock
from astrid.tui.transcript.feed import Feed
from astrid.tui.transcript.frame import Edge, Foot, Inside, Part, Tail, Title
from astrid.tui.transcript.items import Call, Item
from astrid.tui.transcript.lines import Block

_LONGEST_TAIL = 4  # rows
_BORDER_ROWS = 2
_STREAMS_A_FRAME = 2  # streams take turns, so that a frame delays a key no longer when there are many


class Panel(Item):
    folds = close = True

    def __init__(self, tree: Tree, agent: str, spawned: Spawned, started: float) -> None:
        self.id, self.spawned = agent, spawned
        self.parent = tree.panels.get(spawned.parent_agent)
        self.children: list[Panel] = []
        self.feed = Feed()
        self.state = "queued"
        self.usage = Usage()  # with that of every agent below it
        self.ended: float | None = None
        self.unread: list[str] = []  # what the user has sent it
        self._prompted = False
        self._tree, self._started, self._reason = tree, started, ""

    @property
    def live(self) -> bool:
        return self.ended is None

    @property
    def text(self) -> str:
        return "\n".join([self.spawned.name, self.spawned.task, *(item.text for item in self.parts)])

    @property
    def parts(self) -> Sequence[Item]:
        return self.feed.items

    def lineage(self) -> Iterator[Panel]:
        """This one, its parent, and so on up."""
        yield self
        if self.parent:
            yield from self.parent.lineage()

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
                for panel in self.lineage():
                    panel.usage += event.usage
            case Outcome():
                self.state = "failed" if event.stop == "error" else event.stop.replace("_", " ")
                self.ended, self._reason = entry.time or time(), "" if event.stop == "cancelled" else event.reason

    def title(self, boxed: bool) -> Title:
        held = self.state in ("queued", "asking", "paused")  # nothing would redraw its clock
        elapsed = "" if held else clock((self.ended or time()) - self._started)
        task = DOT.join(filter(None, (self.spawned.task, self._reason)))
        edge = Edge("warning" if self.state == "asking" else "frame")
        if self is self._tree.selected:
            edge = Edge("accent", heavy=True)
        return Title(self.id, self.spawned.name, task, self.state, elapsed, self.usage, edge, boxed)

    def blocks(self) -> list[Part]:
        selected = self._tree.selected
        holds_selection = selected is not None and selected.id.startswith(f"{self.id}.")
        if not (self.live or self.expanded or holds_selection or any(child.live for child in self.children)):
            return [self.title(boxed=False)]
        title = self.title(boxed=True)
        body = [Inside(getattr(block, "agent", self.id), block, title.edge) for block in self._body()]
        notes = ["background"] if self.spawned.background else []
        if self.expanded or self is selected:
            notes.append(self.spawned.model)
        return [title, *body, Foot(title, DOT.join(notes))]

    def _body(self) -> list[Block]:
        if self.expanded:
            return [block for index in range(len(self.feed.items)) for block in self.feed.blocks(index)][1:]
        panels = [block for child in self.children for block in child.blocks()]
        rows = self._tree.tail_rows
        if self.state == "waiting":  # its agents are the news
            rows //= 2
        recent = [item for item in self.feed.items[-rows - len(self.children) :] if not isinstance(item, Panel)]
        recent.sort(key=lambda item: isinstance(item, Call) and item.card.state in ("running", "waiting", "asking"))
        tail = [Tail(tuple(item.glimpse() for item in recent[-rows:]), rows)] if rows else []
        return [*tail, *panels] if any(child.live for child in self.children) else [*panels, *tail]


class Tree:
    def __init__(self) -> None:
        self.feed = Feed()  # the main agent's
        self.panels: dict[str, Panel] = {}
        self.live: list[Panel] = []
        self.selected: Panel | None = None
        self.tail_rows = _LONGEST_TAIL
        self.unshown: dict[Panel, list[Delta]] = {}  # the panel that has waited longest comes first

    def apply(self, entry: Entry) -> None:
        if entry.agent == MAIN:
            self.feed.apply(entry.event)
        elif isinstance(entry.event, Spawned):
            panel = self.panels[entry.agent] = Panel(self, entry.agent, entry.event, entry.time or time())
            self.live.append(panel)
            (panel.parent or self).feed.replace_call(entry.event.call_id, panel)
            if panel.parent:
                panel.parent.children = _panels_in(panel.parent.feed)
        elif entry.agent in self.panels:
            self._pass_on(entry, self.panels[entry.agent])

    def advance(self) -> None:
        """Let the selected stream move on, and those whose turn it is."""
        for panel in filter(None, [self.selected, *list(self.unshown)[:_STREAMS_A_FRAME]]):
            self._catch_up(panel)

    def fit(self, height: int) -> None:
        """Tails share the screen, so that as much of the tree as possible is in sight."""
        self.tail_rows = max(1, min(_LONGEST_TAIL, height // max(len(self.live), 1) - _BORDER_ROWS))

    def neighbour(self, step: int) -> Panel | None:
        """The panel so far from the selected one, going round. With none selected: the first at work, or the last."""
        order = list(_top_down(_panels_in(self.feed)))
        if self.selected:
            return order[(order.index(self.selected) + step) % len(order)]
        return next((panel for panel in order if panel.live), order[-1] if order else None)

    def _pass_on(self, entry: Entry, panel: Panel) -> None:
        if isinstance(entry.event, Delta):
            self.unshown.setdefault(panel, []).append(entry.event)
            return
        self._catch_up(panel)
        panel.apply(entry)
        if isinstance(entry.event, Outcome):
            self.live = [other for other in self.live if other.live]

    def _catch_up(self, panel: Panel) -> None:
        for delta in self.unshown.pop(panel, ()):
            panel.feed.apply(delta)


def _panels_in(feed: Feed) -> list[Panel]:
    return [item for item in feed.items if isinstance(item, Panel)]


def _top_down(panels: list[Panel]) -> Iterator[Panel]:
    for panel in panels:
        yield panel
        yield from _top_down(panel.children)
