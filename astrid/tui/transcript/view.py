"""The transcript widget: it takes events and input, and repaints the rows that changed."""

import asyncio
from collections.abc import Sequence
from itertools import zip_longest
from time import monotonic
from typing import TYPE_CHECKING

from rich.segment import Segment
from textual import events
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from astrid.core.events import MAIN, Entry, Outcome
from astrid.runtime.wording import counted
from astrid.tui.palette import Palette
from astrid.tui.transcript.blocks import Note
from astrid.tui.transcript.card import Card
from astrid.tui.transcript.diff import tally
from astrid.tui.transcript.feed import Feed
from astrid.tui.transcript.items import Answer, Call, Fixed
from astrid.tui.transcript.lines import ink, strips
from astrid.tui.transcript.window import Window

if TYPE_CHECKING:
    from astrid.runtime.changes import FileView

_FRAME_SECONDS = 1 / 15
_WHEEL_LINES = 3
_MORE_BELOW = "↓ more below"


class Transcript(Widget, can_focus=False):
    """It draws its own margins, and takes no border or padding from a style sheet."""

    ALLOW_SELECT = False
    DEFAULT_CSS = "Transcript { height: 1fr; padding: 0 !important; }"

    def __init__(self, palette: Palette) -> None:
        super().__init__()
        self._palette = palette
        self._window = Window(Feed(), palette)
        self._shown: list[Strip] = []
        self._frame: asyncio.TimerHandle | None = None
        self._next_frame = 0.0

    def load(self, entries: list[Entry]) -> None:
        """Show these in place of everything."""
        self._window = Window(Feed(), self._palette)
        for entry in entries:
            if entry.agent == MAIN:
                self._window.feed.apply(entry.event)
        self._paint()

    def apply(self, entry: Entry) -> None:
        if entry.agent != MAIN:
            return
        self._window.feed.apply(entry.event)
        if isinstance(entry.event, Outcome):
            self._paint()
        elif self._frame is None:
            self._frame = asyncio.get_running_loop().call_later(self._next_frame - monotonic(), self._paint)

    def show_markdown(self, text: str) -> None:
        self._window.feed.add(Answer(text))
        self.follow()

    def show_files(self, files: Sequence["FileView"]) -> None:
        for file in files:
            title = f"{file.diff.path} ({file.note})" if file.note else file.diff.path
            self._window.feed.add(item := Call(Card(file.verb.capitalize(), title, "ok", details=file.diff)))
            item.expanded = True
        counts = [tally(file.diff) for file in files]
        added, removed = sum(count[0] for count in counts), sum(count[1] for count in counts)
        self._window.feed.add(Fixed(Note(f"{counted(len(files), 'file')} changed, +{added:,} −{removed:,}")))
        self.follow()

    def toggle_details(self) -> None:
        self._window.feed.toggle_details()
        self._paint()

    def page(self, direction: int) -> None:
        """Scroll a page up (-1) or down (1)."""
        self._scroll(direction * max(self.size.height - 2, 1))

    def follow(self) -> None:
        self._window.top = None
        self._paint()

    def render_lines(self, crop: Region) -> list[Strip]:
        """Strips go out as they are. Textual's own pass, for borders and padding, would copy each on every scroll."""
        rows = self._shown[crop.y : crop.bottom]
        rows += [self._centred("")] * (crop.height - len(rows))
        if self.app.no_color:
            for line_filter in self.get_line_filters():
                rows = [row.apply_filter(line_filter, self.background_colors[1]) for row in rows]
        return [row.crop(crop.x, crop.right) for row in rows]

    def on_resize(self) -> None:
        self._paint()

    def on_unmount(self) -> None:
        self._cancel_frame()

    def on_mouse_scroll_up(self) -> None:
        self._scroll(-_WHEEL_LINES)

    def on_mouse_scroll_down(self) -> None:
        self._scroll(_WHEEL_LINES)

    def on_click(self, click: events.Click) -> None:
        rows, offset = self._window.rows(), click.get_content_offset(self)
        if offset is None or offset.y >= len(rows):
            return
        if self._window.top and offset.y == len(rows) - 1:
            self.follow()
            return
        item = self._window.feed.items[rows[offset.y].place.item]
        if item.folds:
            item.expanded = not item.expanded
            self._window.top = rows[0].place  # so that it opens downwards, under the pointer
            self._paint()

    def _scroll(self, lines: int) -> None:
        self._window.scroll(lines)
        self._paint()

    def _cancel_frame(self) -> None:
        if self._frame:
            self._frame.cancel()
            self._frame = None

    def _paint(self) -> None:
        self._cancel_frame()
        started, (width, height) = monotonic(), self.size
        if not width or not height:
            return
        self._window.resize(width, height)
        before, self._shown = self._shown, [row.strip for row in self._window.rows()]
        if self._window.top:
            self._shown[-1] = self._centred(_MORE_BELOW)
        changed = [y for y, (old, new) in enumerate(zip_longest(before, self._shown)) if old is not new]
        if changed:
            self.refresh(Region(0, changed[0], width, changed[-1] + 1 - changed[0]))
        # After a costly frame, wait in proportion: keys come before paint.
        self._next_frame = monotonic() + max(_FRAME_SECONDS, 3 * (monotonic() - started))

    def _centred(self, text: str) -> Strip:
        width = self.size.width
        return strips([[Segment(text.center(width))]], width, ink(self._palette.muted, self._palette.background))[0]
