"""The one-row widgets: the header, the working indicator and the status line."""

from collections.abc import Callable, Sequence
from pathlib import PurePath
from time import monotonic, time

from textual.events import Key
from textual.strip import Strip
from textual.timer import Timer
from textual.widget import Widget

from astrid.frontends.tui.lines import DOT, clock, justify, row, shorten
from astrid.frontends.tui.status_line import draw_status
from astrid.frontends.tui.textual_internals import write_rows
from astrid.protocol.dialogs import Palette
from astrid.protocol.events import Status
from astrid.protocol.wording import counted

SPINNER = "⠋⠙⠸⠴⠦⠇"
FRAME_SECONDS = 0.25


class InfoBar(Widget):
    """A one-row widget that is repainted only when its content changes."""

    ALLOW_SELECT = False

    def __init__(self, palette: Palette) -> None:
        super().__init__()
        self.palette = palette
        self.status: Status | None = None
        self._drawn = row()

    def show(self, status: Status) -> None:
        self.status = status
        self.update()

    def set_palette(self, palette: Palette) -> None:
        self.palette = palette
        self.refresh()

    def update(self) -> None:
        if self.line(self.size.width) != self._drawn:
            self.refresh()

    def line(self, width: int) -> Strip:
        raise NotImplementedError

    def render_line(self, y: int) -> Strip:
        self._drawn = self.line(self.size.width)
        return self._drawn.adjust_cell_length(self.size.width).apply_style(self.rich_style)


class HeaderBar(InfoBar):
    def line(self, width: int) -> Strip:
        status, palette = self.status, self.palette
        if not status:
            return row(("✦ astrid", f"bold {palette.accent}"))
        name = row(
            (f"✦ {status.callsign or 'astrid'}", f"bold {palette.accent}"),
            (status.role and f"  {status.role}", palette.muted),
            (f"  {status.title}", palette.text),
        )
        return justify(name, shorten(row((f" {PurePath(status.workspace).name}", palette.muted)), width // 3), width)


class StatusLine(InfoBar):
    def __init__(self, palette: Palette, items: Callable[[], Sequence[str]]) -> None:
        """`items` gives the `status_line` setting, which can change when the project is trusted."""
        super().__init__(palette)
        self._items = items

    def line(self, width: int) -> Strip:
        return draw_status(self.status, self._items(), width, self.palette) if self.status else row()


class ActivityBar(InfoBar):
    """The spinner and hints. To use no CPU when idle, its timer runs only while the agent is working."""

    _timer: Timer | None = None
    _started: float | None = None
    _waiting = False
    _hint = ""

    def show(self, status: Status) -> None:
        self._started = (self._started or monotonic()) if status.busy else None
        if status.busy_since:
            self._started = monotonic() - max(time() - status.busy_since, 0)
        super().show(status)

    def wait(self, waiting: bool) -> None:
        self._waiting = waiting
        self.update()

    def hint(self, text: str) -> None:
        if text != self._hint:
            self._hint = text
            self.update()

    def update(self) -> None:
        working = self._started is not None and not self._waiting
        if working and not self._timer:
            self._timer = self.set_interval(FRAME_SECONDS, lambda: write_rows(self, {0: self.render_line(0)}))
        elif self._timer and not working:
            self._timer.stop()
            self._timer = None
        super().update()

    def on_click(self) -> None:
        if self.status and self.status.agents:
            self.app.post_message(Key("tab", None))

    def line(self, width: int) -> Strip:
        if not self.status or self._hint:
            return self._work()
        agents, jobs = self.status.agents, self.status.jobs
        counts = DOT.join(counted(count, noun) for count, noun in ((agents, "agent"), (jobs, "job")) if count)
        muted = self.palette.muted
        hint = [(DOT, muted), ("tab", f"bold {self.palette.accent}"), (" selects", muted)]
        return justify(self._work(), row((counts, muted), *(hint if agents and not self._waiting else [])), width)

    def _work(self) -> Strip:
        palette = self.palette
        if self._hint:
            return row((self._hint, palette.warning))
        if self._started is None or self._waiting:
            return row()
        elapsed = monotonic() - self._started
        frame = SPINNER[int(elapsed / FRAME_SECONDS) % len(SPINNER)]
        return row((f"{frame} Working", palette.accent), (f"{DOT}{clock(elapsed)}{DOT}esc interrupts", palette.muted))
