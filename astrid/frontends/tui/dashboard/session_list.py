"""The grouped list of sessions. It draws only the rows in view: OptionList would lay out thousands at each change."""

from collections.abc import Iterable

from rich.style import Style
from textual.events import Click
from textual.strip import Strip
from textual.widget import Widget

from astrid.frontends.overview import DONE, NEEDS_YOU, NO_SESSIONS, WORKING, branch_of, grouped, project_of, task_of
from astrid.frontends.tui.lines import DOT, has_words, justify, one_line, row, rule, shorten
from astrid.protocol.dialogs import Palette
from astrid.protocol.requests import SessionSummary
from astrid.protocol.wording import age, dollars

_NARROW = 70  # columns, below which the task gets more of the row
_WIDE = 120  # from here on, a row has the age and the id too


class SessionList(Widget):
    ALLOW_SELECT = False
    DEFAULT_CSS = "SessionList { height: 1fr; padding: 0 1; }"

    def __init__(self, palette: Palette, current: str) -> None:
        super().__init__()
        self._palette, self._current = palette, current
        self.groups: dict[str, list[SessionSummary]] = {}
        self.selected: SessionSummary | None = None
        self._sessions: list[SessionSummary] = []
        self._lines: list[tuple[str, SessionSummary | None, int]] = []  # the group, the session, and which of its lines
        self._top = 0
        self._empty_note = ""

    def show(self, found: Iterable[SessionSummary], query: str) -> None:
        """The selection stays on its session, wherever that moves."""
        if query:
            found = (one for one in found if has_words(f"{one.id} {one.title} {one.workspace} {branch_of(one)}", query))
        self.groups, self._lines = grouped(found), []
        self._sessions = [one for members in self.groups.values() for one in members]
        self._empty_note = "Nothing matches." if query else f"{NO_SESSIONS} Press n to start one."
        for name, members in self.groups.items():
            self._lines += [(name, None, 1)] * bool(self._lines)
            self._lines += [(name, None, 0), *((name, one, part) for one in members for part in (0, 1))]
        self.select(self.selected.id if self.selected else "")

    def select(self, session_id: str) -> None:
        first = self._sessions[0] if self._sessions else None
        self.selected = next((one for one in self._sessions if one.id == session_id), first)
        at = next((y for y, (_, one, _) in enumerate(self._lines) if one is self.selected), 0)
        height = max(3, self.size.height)
        self._top = max(0, at + 2 - height, min(self._top, at - 1, len(self._lines) - height))
        self.refresh()

    def press(self, key: str) -> None:
        page, everything = max(1, self.size.height // 2 - 1), len(self._sessions)
        steps = {"up": -1, "k": -1, "down": 1, "j": 1, "pageup": -page, "pagedown": page}
        if self.selected and (step := (steps | {"home": -everything, "end": everything}).get(key)):
            self.select(self._sessions[max(0, min(everything - 1, self._sessions.index(self.selected) + step))].id)

    def on_resize(self) -> None:
        self.select(self.selected.id if self.selected else "")

    def on_mouse_scroll_up(self) -> None:
        self.press("up")

    def on_mouse_scroll_down(self) -> None:
        self.press("down")

    def on_click(self, click: Click) -> None:
        if (y := self._top + click.y) < len(self._lines) and (summary := self._lines[y][1]):
            self.select(summary.id)

    def render_line(self, y: int) -> Strip:
        return self._line(self._top + y).adjust_cell_length(self.size.width, Style()).apply_style(self.rich_style)

    def _line(self, at: int) -> Strip:
        palette = self._palette
        if at >= len(self._lines):
            return row((self._empty_note if at == 1 else "", palette.muted))
        group, summary, part = self._lines[at]
        colour = {NEEDS_YOU: palette.warning, WORKING: palette.accent, DONE: palette.muted}[group]
        if not summary:
            title = (f"{group} {len(self.groups[group]):,}", f"bold {colour}")
            return row() if part else rule(self.size.width, palette.border, title)
        line = self._second_line(summary) if part else self._first_line(summary)
        return line.apply_style(Style(bgcolor=palette.surface)) if summary is self.selected else line

    def _first_line(self, summary: SessionSummary) -> Strip:
        palette, chosen = self._palette, summary is self.selected
        note = "this one" if summary.id == self._current else "open" if summary.state == "idle" else ""
        task = row(
            ("▸ " if chosen else "  ", palette.accent),
            self._mark(summary),
            (note and f"({note}) ", palette.muted),
            (one_line(task_of(summary)), f"bold {palette.accent}" if chosen else palette.text),
        )
        place = row(
            (project_of(summary), palette.text), (branch_of(summary) and DOT + branch_of(summary), palette.muted)
        )
        figures = " ?" if summary.cost_usd is None else f" {dollars(summary.cost_usd, summary.estimated)}"
        if self.size.width >= _WIDE:
            figures += f"  {age(summary.updated):>8}  {summary.id}"
        return justify(self._columns(task, place), row((figures, palette.muted)), self.size.width)

    def _second_line(self, summary: SessionSummary) -> Strip:
        palette = self._palette
        colour = palette.warning if summary.state == "needs_you" else palette.muted
        line = row(("    " + one_line(summary.activity), colour))
        if summary.receipt:
            line = self._columns(line, row((one_line(summary.receipt), palette.muted)))
        return _padded(line, self.size.width)

    def _columns(self, left: Strip, right: Strip) -> Strip:
        width = self.size.width
        column = width * (9 if width >= _NARROW else 12) // 20
        return Strip.join([_padded(left, column), row(("  ", "none")), right]).simplify()

    def _mark(self, summary: SessionSummary) -> tuple[str, str]:
        palette = self._palette
        if summary.state == "needs_you":
            return "? ", f"bold {palette.warning}"
        if summary.state in ("working", "queued"):
            return "● ", palette.accent
        if summary.exit_code is None:
            return "· ", palette.muted
        return ("✗ ", palette.error) if summary.exit_code else ("✓ ", palette.success)


def _padded(strip: Strip, width: int) -> Strip:
    return shorten(strip, width).extend_cell_length(width, Style())
