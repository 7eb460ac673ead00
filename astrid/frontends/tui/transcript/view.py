"""The transcript widget: it takes events and input, and repaints the rows that changed."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from time import monotonic

from rich.segment import Segment
from textual import events
from textual.geometry import Offset, Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from astrid.frontends.tui.lines import make_style
from astrid.frontends.tui.textual_internals import write_rows
from astrid.frontends.tui.transcript.agents import AgentPanel, PanelTree
from astrid.frontends.tui.transcript.blocks import ToolCard, WelcomeBlock
from astrid.frontends.tui.transcript.code import diff_stats, without_syntax
from astrid.frontends.tui.transcript.feed import AgentFeed
from astrid.frontends.tui.transcript.items import CommandOutputItem, NoteItem, ToolCallItem, UserItem
from astrid.frontends.tui.transcript.viewport import (
    FileLink,
    RowIndex,
    TextPosition,
    TextRange,
    TranscriptSearch,
    Viewport,
)
from astrid.protocol.dialogs import FileView, Palette
from astrid.protocol.errors import AstridError
from astrid.protocol.events import MAIN, Entry, Outcome, Remark
from astrid.protocol.messages import UserMessage
from astrid.protocol.updates import ToolInfo
from astrid.protocol.wording import counted

_FRAME_SECONDS = 1 / 15
_BUSY_FRAME_SECONDS = 1 / 5  # when each frame fills the screen with new text
_CLOCK_SECONDS = 1
_WHEEL_LINES = 3
_LEFT_BUTTON = 1
_PANEL_ROWS = 3  # kept visible below a selected panel's title
_NEAR_THE_TOP = 100  # evicted items are loaded again when fewer items than this are above the viewport
_MORE_BELOW = "↓ more below"


@dataclass
class CopyRequested(Message):
    text: str


@dataclass
class FileClicked(Message):
    link: FileLink


class TranscriptView(Widget, can_focus=False):
    """With the mouse, dragging selects, a double click selects a code block, and a click on a path opens the file."""

    ALLOW_SELECT = False
    DEFAULT_CSS = "TranscriptView { height: 1fr; padding: 0 !important; }"  # it draws its own margins

    def __init__(self, palette: Palette, painted: Callable[[], None]) -> None:
        super().__init__()
        self._painted = painted
        self.welcomes = False
        self.tools: dict[str, ToolInfo] = {}
        self.agents = PanelTree(self.tools)
        self.viewport = Viewport(self.agents.feed, palette)
        self.workspace: Path | None = None
        self._selection: TextRange | None = None
        self._link: FileLink | None = None  # the path under the pointer
        self._pressed: tuple[Offset, TextPosition] | None = None  # where the drag started
        self.search: TranscriptSearch | None = None
        self._tick: asyncio.TimerHandle | None = None
        self._shown: list[Strip] = []
        self._frame: asyncio.TimerHandle | None = None
        self._next_frame = 0.0
        self.stored: Callable[[], Awaitable[list[Entry]]] | None = None  # reads evicted entries from the store
        self._restoring = False

    @property
    def opened(self) -> bool:
        """Whether the selected agent's transcript fills the screen."""
        return self.viewport.feed is not self.agents.feed

    def set_palette(self, palette: Palette) -> None:
        self.viewport.set_palette(palette)
        self._paint()
        self.refresh()  # the empty rows too

    def load(self, entries: list[Entry], omitted_up_to: int = 0) -> None:
        """Replace the whole transcript with these entries. Any that were omitted are read when the user scrolls up."""
        self.agents = PanelTree(self.tools)
        self.agents.evicted_up_to = omitted_up_to
        self._show_feed(self.agents.feed)
        for entry in entries:
            self.agents.apply(entry)
        palette = self.viewport.palette
        # A lexer takes 35 ms to load, so the text is shown first and its colours follow.
        for shown in (without_syntax(palette), palette):
            self.viewport.set_palette(shown)
            self._paint()

    def apply(self, entry: Entry) -> None:
        self.agents.apply(entry)
        if isinstance(entry.event, Outcome) and entry.agent == MAIN:
            self._paint()
        else:
            self._schedule_paint()

    def say(self, remark: Remark) -> None:
        self.apply(Entry(remark, MAIN))

    def select(self, panel: AgentPanel | None, opened: bool = False) -> None:
        self.agents.selected = panel
        feed = panel.feed if panel and opened else self.agents.feed
        if feed is not self.viewport.feed or not panel:
            self._show_feed(feed)
        if panel and not opened:
            self._fit()
            self.viewport.reveal(self._place_of(panel), _PANEL_ROWS if panel.live else 1)
        self._paint()

    def toggle(self, panel: AgentPanel) -> None:
        panel.expanded = not panel.expanded
        self.viewport.top = self.viewport.rows()[0].place
        self.select(panel)

    def echo(self, command: str) -> None:
        self.agents.feed.add(UserItem(UserMessage(command)))

    def show_markdown(self, text: str) -> None:
        self.agents.feed.add(CommandOutputItem(text))
        self.follow()

    def show_from_command(self) -> None:
        """Start at the latest command if what it printed is taller than the screen."""
        self.viewport.top = RowIndex(len(self.viewport.feed.items) - 2, 0, 0)
        self._paint()

    def show_files(self, files: Sequence[FileView]) -> None:
        for file in files:
            title = f"{file.diff.path} ({file.note})" if file.note else file.diff.path
            self.agents.feed.add(item := ToolCallItem(ToolCard(file.verb.capitalize(), title, "ok", details=file.diff)))
            item.expanded = True
        counts = [diff_stats(file.diff) for file in files]
        added, removed = sum(count[0] for count in counts), sum(count[1] for count in counts)
        self.agents.feed.note(f"{counted(len(files), 'file')} changed, +{added:,} −{removed:,}")
        self.follow()

    def toggle_details(self) -> None:
        self.viewport.feed.toggle_details()
        self._clear_selection()
        self._paint()

    def find(self, query: str) -> None:
        self.search = self.search or TranscriptSearch(self.viewport)
        self._fit()
        if query != self.search.query:
            self.search.start(query)
        self._paint()

    def find_next(self, direction: int) -> None:
        if self.search:
            self.search.step(direction)
            self._paint()

    def end_search(self) -> None:
        self.search = None
        self._paint()

    def page(self, direction: int) -> None:
        """Scroll a page up (-1) or down (1)."""
        self._scroll(direction * max(self.size.height - 2, 1))

    def follow(self) -> None:
        self.viewport.top = None
        self._clear_selection()
        self._paint()

    def render_lines(self, crop: Region) -> list[Strip]:
        """Skips Textual's pass for borders and padding, which would copy every row on every scroll."""
        rows = self._shown[crop.y : crop.bottom]
        rows += [self._centred("")] * (crop.height - len(rows))
        if self.app.no_color:
            for line_filter in self.get_line_filters():
                rows = [row.apply_filter(line_filter, self.background_colors[1]) for row in rows]
        return [row.crop(crop.x, crop.right) for row in rows]

    def on_resize(self) -> None:
        if self.agents.selected:
            self.select(self.agents.selected, self.opened)
        else:
            self._paint()

    def on_unmount(self) -> None:
        self._cancel_frame()

    def on_mouse_scroll_up(self) -> None:
        self._scroll(-_WHEEL_LINES)

    def on_mouse_scroll_down(self) -> None:
        self._scroll(_WHEEL_LINES)

    def on_mouse_down(self, event: events.MouseDown) -> None:
        self._clear_selection()
        if event.button == _LEFT_BUTTON and (point := self._point(event)):
            self._pressed = event.screen_offset, point
            self.capture_mouse()
        self._paint()

    def on_mouse_move(self, event: events.MouseMove) -> None:
        before = self._selection, self._link
        if not self._pressed:
            self._link = self._link_at(event)
        elif self._selection or event.screen_offset != self._pressed[0]:
            if not 0 < event.y < self.size.height:
                self.viewport.scroll(-1 if event.y <= 0 else 1)
            if point := self._point(event):
                start, end = sorted((self._pressed[1], point))
                self._selection = TextRange(start, end._replace(offset=end.offset + 1))
        if before != (self._selection, self._link):
            self._paint()

    def on_mouse_up(self) -> None:
        self.release_mouse()
        if self._pressed:
            self._copy()
        self._pressed = None

    def on_click(self, click: events.Click) -> None:
        rows, offset = self.viewport.rows(), click.get_content_offset(self)
        if offset is None or not 0 <= (y := offset.y - self.opened) < len(rows):
            return
        if self.viewport.top and y == len(rows) - 1 and not self._selection:
            self.follow()
            return
        if self._click_text(click):
            self._paint()
            return
        place = rows[y].place
        block = self.viewport.feed.blocks(place.item)[place.block]
        item = self.viewport.feed.items[place.item]
        if agent := getattr(block, "agent", None):
            if (panel := self.agents.panels[agent]) is self.agents.selected:
                self.toggle(panel)
            else:
                self.select(panel, self.opened)
        elif self.agents.selected and not self.opened:
            self.select(None)
        elif item.folds:
            item.click(block)
            self.viewport.top = rows[0].place  # so that it opens downwards, under the pointer
            self._paint()

    def _click_text(self, click: events.Click) -> bool:
        """Handle the end of a drag, a click on a path or a double click on code. Returns whether it was one."""
        if self._selection:
            return True
        if link := self._link_at(click):
            if click.chain == 1:
                self.post_message(FileClicked(link))
            return True
        if click.chain == 2 and (point := self._point(click)):
            self._selection = self.viewport.code_at(point)
            self._copy()
        return self._selection is not None

    def _copy(self) -> None:
        if self._selection and (text := self.viewport.text_of(self._selection)):
            self.post_message(CopyRequested(text))

    def _point(self, event: events.MouseEvent, exact: bool = False) -> TextPosition | None:
        return self.viewport.point_at(event.x, event.y - self.opened, exact)

    def _link_at(self, event: events.MouseEvent) -> FileLink | None:
        point = self._point(event, exact=True)
        return self.viewport.file_at(point, self.workspace) if point and self.workspace else None

    def _clear_selection(self) -> None:
        self._selection = self._link = self._pressed = None

    def _show_feed(self, feed: AgentFeed) -> None:
        self.viewport, self.search = Viewport(feed, self.viewport.palette), None
        self._clear_selection()

    def _place_of(self, panel: AgentPanel) -> RowIndex:
        feed = self.agents.feed
        item = feed.items.index([*panel.with_ancestors()][-1])
        return RowIndex(item, [getattr(block, "agent", None) for block in feed.blocks(item)].index(panel.id), 0)

    def _scroll(self, lines: int) -> None:
        self.viewport.scroll(lines)
        self._paint()

    def _schedule_paint(self) -> None:
        if self._frame is None:
            self._frame = asyncio.get_running_loop().call_later(self._next_frame - monotonic(), self._paint)

    def _cancel_frame(self) -> None:
        for timer in filter(None, (self._frame, self._tick)):
            timer.cancel()
        self._frame = self._tick = None

    def _fit(self) -> None:
        width, height = self.size
        self.agents.fit(height)
        self.viewport.resize(width, max(1, height - self.opened - bool(self.search)))

    def _evict_or_restore(self, items_above: int) -> None:
        """Evict old items while the view follows the end. Reload them for a search, or when scrolling nears them."""
        if not self.stored or self.opened or self._restoring:
            return
        at_the_end = not (self.viewport.top or self.search or self.agents.selected or self._selection)
        if self.agents.evicted_up_to and (self.search or items_above < _NEAR_THE_TOP):
            self._restoring = True
            self.run_worker(self._restore(self.agents, self.stored))
        elif at_the_end and self.agents.evict(items_above - 2 * _NEAR_THE_TOP):  # one screen can hold hundreds of items
            self._clear_selection()

    async def _restore(self, agents: PanelTree, stored: Callable[[], Awaitable[list[Entry]]]) -> None:
        try:
            count = agents.restore(await stored())
        except AstridError as error:
            count, agents.evicted_up_to = 0, 0
            agents.feed.note(f"Earlier messages cannot be shown. {error}", "error")
        self._restoring = False
        if self.viewport.feed is agents.feed:
            self._clear_selection()
            if top := self.viewport.top:
                self.viewport.top = top._replace(item=top.item + count)
            if self.search:
                self.search.shift(count)
        self._paint()

    def _paint(self) -> None:
        self._cancel_frame()
        started, (width, height) = monotonic(), self.size
        if not width or not height:
            return
        self._fit()
        self.agents.advance()
        before, visible = self._shown, self.viewport.rows()
        self._shown = self.viewport.highlighted(visible, self._selection, self._link, self.search)
        self._evict_or_restore(visible[0].place.item if visible else 0)
        only_notes = (isinstance(item, NoteItem) and not item.folds for item in self.viewport.feed.items)
        if self.welcomes and not self.search and all(only_notes):
            self._shown += self._welcome(height - len(self._shown))
        if self.viewport.top:
            self._shown[-1] = self._centred(_MORE_BELOW)
        if self.opened and (panel := self.agents.selected):
            self._shown[:0] = self.viewport.draw(panel.title(boxed=False))
        if self.search:
            self._shown += [self._centred("")] * (height - 1 - len(self._shown))
            self._shown.append(self.search.bar(width))
        self._painted()
        pairs = enumerate(zip_longest(before, self._shown[:height]))
        write_rows(self, {y: new or self._centred("") for y, (old, new) in pairs if old is not new and y < height})
        # Wait longer after a slow frame, so that painting holds up neither the agent's steps nor the keyboard.
        took = monotonic() - started
        self._next_frame = monotonic() + max(_FRAME_SECONDS, min(15 * took, _BUSY_FRAME_SECONDS), 3 * took)
        if self.agents.buffered:
            self._schedule_paint()
        elif any(panel.state == "running" for panel in self.agents.live):
            self._tick = asyncio.get_running_loop().call_later(_CLOCK_SECONDS, self._paint)

    def _welcome(self, room: int) -> list[Strip]:
        """The welcome text, centred in the free rows. It drops its hints if they do not fit."""
        for hints in (True, False):
            if len(rows := self.viewport.draw(WelcomeBlock(hints))) + 2 <= room:
                return [self._centred("")] * ((room - len(rows)) // 2) + rows
        return []

    def _centred(self, text: str) -> Strip:
        style = make_style(self.viewport.palette.muted, self.viewport.palette.background)
        return Strip([Segment(text.center(self.size.width), style)]).adjust_cell_length(self.size.width)
