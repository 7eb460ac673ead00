"""The review screen: it lays out the files and one file's diff, and turns keys into moves and requests."""

import asyncio
import contextlib
from collections import deque
from typing import NamedTuple

from rich.style import Style
from textual import events
from textual.screen import Screen
from textual.strip import Strip

from astrid.frontends.tui.dock import key_hints
from astrid.frontends.tui.editor import LineEditor
from astrid.frontends.tui.lines import DOT, justify, make_style, paragraph, row, rule
from astrid.frontends.tui.review.document import Comment, Comments, as_message, draw_rows
from astrid.frontends.tui.review.panes import DiffPane, counts, file_list, note_lines
from astrid.frontends.tui.textual_internals import PASTE_CHARACTERS
from astrid.protocol.dialogs import FileDiff, Palette, ShowChanges
from astrid.protocol.errors import AstridError
from astrid.protocol.requests import Client, GetFileDiff, ListChanges, RevertChange, UndoRevert
from astrid.protocol.wording import counted

WIDE = 120  # from this many columns on, the files are beside the diff
_SCOPES = {"1": "turn", "2": "session", "3": "uncommitted"}
_STEPS = {"down": 1, "j": 1, "up": -1, "k": -1}
_FILE_STEPS = {"right": 1, "l": 1, "tab": 1, "left": -1, "h": -1, "shift+tab": -1}
_KEYS = {
    "↑↓": "line",
    "←→": "file",
    "n p": "hunk",
    "space b": "page",
    "g G": "top, end",
    "v": "select lines",
    "c": "comment",
    "s": "send comments",
    "x": "take back hunk",
    "X": "take back file",
    "u": "undo that",
    "f F": "finding",
    "1": "this turn",
    "2": "session",
    "3": "uncommitted",
    "r": "refresh",
    "q": "close",
}


class Feedback(NamedTuple):
    """The user's comments as one message."""

    text: str
    send: bool  # if not, it goes to the prompt


class ReviewScreen(Screen[Feedback]):
    """The app must pass keys and pastes to `receive`."""

    def __init__(self, client: Client, changes: ShowChanges, palette: Palette) -> None:
        super().__init__()
        self._client, self._changes, self._palette = client, changes, palette
        self._scopes = _SCOPES if changes.scope in _SCOPES.values() else _SCOPES | {"4": changes.scope}
        self._at, self._finding = 0, -1  # indexes of the file and the finding in sight
        self._pane: DiffPane | None = None
        self._comments: Comments = {}
        self._editor: LineEditor | None = None
        self._confirming: RevertChange | None = None
        self._note, self._all_keys = ("", palette.muted), False
        self._inputs: deque[events.Key | events.Paste] = deque()
        self._woken = asyncio.Event()
        self._lines: list[Strip] = []

    def on_mount(self) -> None:
        self._working = asyncio.create_task(self._work())

    async def on_unmount(self) -> None:
        self._working.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._working

    def on_resize(self) -> None:
        self._woken.set()

    def on_mouse_scroll_down(self) -> None:
        self._scroll(3)

    def on_mouse_scroll_up(self) -> None:
        self._scroll(-3)

    def _scroll(self, step: int) -> None:
        if self._pane and not (self._editor or self._confirming):
            self._pane.move(step)
            self._woken.set()

    @property
    def comments(self) -> str:
        """As one message, or empty."""
        return as_message(self._comments) if self._comments else ""

    def receive(self, event: events.Key | events.Paste) -> None:
        self._inputs.append(event)
        self._woken.set()

    def say(self, text: str) -> None:
        self._note = (text, self._palette.warning)
        self._woken.set()

    async def _work(self) -> None:
        """Inputs are handled in order, each to its end, so that a key never acts on a file that is still loading."""
        await (self._next_finding(1) if self._changes.findings else self._open(0))
        if not self._changes.counted:
            self._draw()
            self._inputs.appendleft(events.Key("r", "r"))  # a refresh brings the counts
        while True:
            self._woken.clear()
            while self._inputs:
                try:
                    if feedback := await self._handle(self._inputs.popleft()):
                        self.dismiss(feedback)
                        return
                except AstridError as error:
                    self._note = (str(error), self._palette.error)
            if (pane := self._pane) and pane.width != (width := self._diff_width):
                pane.drawn = await asyncio.to_thread(draw_rows, pane.path, pane.diff, width, self._palette)
                pane.width = width
            self._draw()
            await self._woken.wait()

    def _draw(self) -> None:
        self._lines = self._layout(*self.app.size)
        self.refresh()

    async def _handle(self, event: events.Key | events.Paste) -> Feedback | None:
        if isinstance(event, events.Paste):
            if self._editor and len(event.text) <= PASTE_CHARACTERS:
                self._editor.paste(event.text)
            return None
        self._note, key = ("", self._palette.muted), event.character if event.is_printable else event.key
        if self._editor:
            self._edit(self._editor, event)
        elif request := self._confirming:
            self._confirming = None
            if key == "y":
                await self._show(await self._client.request(request))
                self._note = ("Taken back. u undoes that.", self._palette.success)
        elif key == "escape" and self._pane and self._pane.anchor is not None:
            self._pane.anchor = None
        elif key in ("q", "escape", "ctrl+c") or (key == "s" and self._comments):
            return Feedback(self.comments, key == "s")
        else:
            await self._press(key or "")
        return None

    async def _press(self, key: str) -> None:
        changes = self._changes
        match key:
            case "?":
                self._all_keys = not self._all_keys
            case "s":
                self.say("There is no comment to send. c adds one.")
            case "u":
                await self._show(await self._client.request(UndoRevert(changes.id)))
                self._note = ("The change is back.", self._palette.success)
            case _ if key == "r" or key in self._scopes:
                await self._show(
                    await self._client.request(ListChanges(changes.id, self._scopes.get(key, changes.scope)))
                )
            case "f" | "F":
                await self._next_finding(1 if key == "f" else -1)
            case _ if key in _FILE_STEPS and changes.files:
                await self._open((self._at + _FILE_STEPS[key]) % len(changes.files))
            case "n" | "p" if self._pane:
                await self._next_hunk(self._pane, 1 if key == "n" else -1)
            case _ if self._pane:
                self._press_in_diff(self._pane, key)

    def _press_in_diff(self, pane: DiffPane, key: str) -> None:
        match key:
            case _ if key in _STEPS:
                pane.move(_STEPS[key])
            case " " | "pagedown" | "b" | "pageup":
                page = max(2, self.app.size.height // 2)
                pane.go_to(pane.cursor + (page if key in (" ", "pagedown") else -page), to_top=True)
            case "g" | "home" | "G" | "end":
                pane.go_to(0 if key in ("g", "home") else len(pane.rows))
            case "v":
                pane.anchor = pane.cursor if pane.anchor is None else None
            case "c" | "enter":
                self._editor = LineEditor("Your comment")
                if earlier := self._comments.get(_comment_key(pane)):
                    self._editor.insert(earlier.text)
            case "x" if pane.rows:
                if (number := pane.diff.hunks[pane.rows[pane.cursor].hunk].number) is None:
                    self.say("Nothing has changed at this line.")
                else:
                    self._confirming = RevertChange(self._changes.id, pane.path, number)
            case "x" | "X":
                self._confirming = RevertChange(self._changes.id, pane.path)

    def _edit(self, editor: LineEditor, key: events.Key) -> None:
        if key.key not in ("enter", "escape", "ctrl+c"):
            editor.press(key)
            return
        if (pane := self._pane) and key.key == "enter":
            earlier = self._comments.pop(place := _comment_key(pane), None)
            if text := editor.text.strip():
                self._comments[place] = Comment(
                    earlier.rows if earlier and pane.anchor is None else pane.selected, text
                )
            pane.anchor = None
        self._editor = None

    async def _open(self, at: int) -> None:
        self._at, self._pane = at, None
        if self._changes.files:
            path, width = self._changes.files[at].path, self._diff_width
            try:
                diff = await self._client.request(GetFileDiff(self._changes.id, path))
            except AstridError as error:
                diff = FileDiff((), str(error).rstrip("."))
            self._pane = DiffPane(
                path, diff, await asyncio.to_thread(draw_rows, path, diff, width, self._palette), width
            )

    async def _show(self, changes: ShowChanges) -> None:
        """Stay at the same place, if it is still there."""
        before, self._changes, paths = self._pane, changes, [file.path for file in changes.files]
        nearby = max(0, min(self._at, len(paths) - 1))
        await self._open(paths.index(before.path) if before and before.path in paths else nearby)
        if before and before.selected and self._pane and self._pane.path == before.path:
            self._pane.go_to(self._pane.nearest(before.selected[0].number))

    async def _next_hunk(self, pane: DiffPane, step: int) -> None:
        """Past a file's last hunk comes the next file."""
        if ahead := [start for start in pane.starts[::step] if (start - pane.cursor) * step > 0]:
            pane.go_to(ahead[0], to_top=True)
        elif 0 <= self._at + step < len(self._changes.files):
            await self._open(self._at + step)
            if step < 0 and self._pane and self._pane.starts:
                self._pane.go_to(self._pane.starts[-1], to_top=True)
        else:
            self.say(f"This is the {'last' if step > 0 else 'first'} hunk.")

    async def _next_finding(self, step: int) -> None:
        if not (findings := self._changes.findings):
            self.say("There are no findings. /review asks for some.")
            return
        self._finding = (self._finding + step) % len(findings)
        finding = findings[self._finding]
        await self._open([file.path for file in self._changes.files].index(finding.path))
        if self._pane:
            self._pane.go_to(self._pane.nearest(finding.line), to_top=True)

    @property
    def _list_width(self) -> int:
        """0 if the files are above the diff."""
        width = self.app.size.width
        return min(48, width // 4) if width >= WIDE else 0

    @property
    def _diff_width(self) -> int:
        return max(8, self.app.size.width - (self._list_width + 3 if self._list_width else 1))

    def render_line(self, y: int) -> Strip:
        line = self._lines[y] if y < len(self._lines) else Strip([])
        base = make_style(self._palette.text, self._palette.background)
        return line.adjust_cell_length(self.size.width, Style()).apply_style(base)

    def _layout(self, width: int, height: int) -> list[Strip]:
        palette, files, side = self._palette, self._changes.files, self._list_width
        footer = [rule(width, palette.border), *(row((" ", "none")) + it for it in self._footer(width - 2))]
        room = max(1, height - 1 - len(footer))
        marked = {path for path, _ in self._comments} | {finding.path for finding in self._changes.findings}
        if side:
            left, bar = file_list(files, self._at, marked, side, room, palette), row((" │", palette.border))
            pairs = zip(_padded(left, room), _padded(self._diff_lines(room), room), strict=True)
            body = [Strip.join([name.adjust_cell_length(side, Style()), bar, line]) for name, line in pairs]
        else:
            body = file_list(files, self._at, marked, width - 1, max(1, room // 4), palette)
            body += self._diff_lines(room - len(body))
        return [self._header(width), *_padded(body, room), *footer]

    def _header(self, width: int) -> Strip:
        palette, changes = self._palette, self._changes
        left = row(
            (f" {changes.title}", f"bold {palette.text}"), (DOT + counted(len(changes.files), "file"), palette.muted)
        )
        left += counts(sum(it.added for it in changes.files), sum(it.removed for it in changes.files), palette)
        tally = {"finding": len(changes.findings), "comment": len(self._comments)}
        right = row((DOT.join(counted(count, noun) for noun, count in tally.items() if count) + " ", palette.accent))
        return justify(left, right, width).apply_style(make_style(on=palette.surface))

    def _diff_lines(self, height: int) -> list[Strip]:
        palette, width = self._palette, self._diff_width + 1
        if not (pane := self._pane):
            return [row(), row(("  No changes here.", palette.muted))]
        numbered = enumerate(self._changes.findings, 1)
        findings = [(pane.nearest(it.line), number, it.text) for number, it in numbered if it.path == pane.path]

        def notes(index: int) -> list[Strip]:
            texts = [(f"Finding {number}", text, palette.warning) for at, number, text in findings if at == index]
            place = pane.rows[index].place if pane.rows else 0
            if (place or not index) and (comment := self._comments.get((pane.path, place))):
                texts.append(("You", comment.text, palette.accent))
            return [line for note in texts for line in note_lines(*note, width, palette)]

        hunk = f"hunk {pane.rows[pane.cursor].hunk + 1}/{len(pane.diff.hunks)}" if pane.rows else ""
        facts = [pane.diff.note if pane.rows else "", hunk, f"file {self._at + 1}/{len(self._changes.files)}"]
        title = rule(
            width, palette.border, (pane.path, f"bold {palette.text}"), (DOT.join(filter(None, facts)), palette.muted)
        )
        return [title, *pane.lines(max(1, height - 1), palette, notes)]

    def _footer(self, width: int) -> list[Strip]:
        palette = self._palette
        if self._editor:
            hints = {"enter": "keep", "ctrl+j": "new line", "esc": "cancel"}
            return [*self._editor.lines(width, 4, palette), *key_hints(hints, width, palette)]
        if request := self._confirming:
            question = f"Take back {'all changes to' if request.hunk is None else 'this hunk of'} {request.path}?"
            if self._changes.files[self._at].verb == "created":
                question = f"Delete the new file {request.path}?"
            hints = {"y": "yes", "any other key": "no"}
            return [*paragraph(question, f"bold {palette.warning}", width), *key_hints(hints, width, palette)]
        hints = {"←→": "file", "n p": "hunk"} | ({"f": "finding"} if self._changes.findings else {})
        hints |= {"c": "comment"} | ({"s": "send"} if self._comments else {"x": "take back"})
        hints |= {"?": "keys", "q": "close"}
        if self._all_keys:
            hints = _KEYS | {key: name for key, name in self._scopes.items() if key not in _KEYS}
        return [*(paragraph(*self._note, width) if self._note[0] else ()), *key_hints(hints, width, palette)]


def _comment_key(pane: DiffPane) -> tuple[str, int]:
    return pane.path, pane.selected[-1].place if pane.selected else 0


def _padded(lines: list[Strip], height: int) -> list[Strip]:
    return (lines + [row()] * height)[:height]
