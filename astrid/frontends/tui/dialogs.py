"""The dialogs: confirmations, text fields, pickers and checklists.

Lists draw their own rows, because Textual's OptionList lays out every option again each time a key changes the filter.
"""

import asyncio
from collections.abc import Callable, Sequence

from rich.cells import cell_len
from textual.events import Key
from textual.strip import Strip

from astrid.frontends.tui.dock import STEPS, DialogView, Dock, T, heading, key_hints
from astrid.frontends.tui.editor import LineEditor
from astrid.frontends.tui.lines import first_shown, has_words, list_row, paragraph, row, rule, shorten
from astrid.frontends.tui.transcript.code import diff_lines
from astrid.frontends.tui.transcript.markdown import draw_prose
from astrid.protocol.dialogs import Choice, ConfirmDialog, FileView, Palette, PickDialog
from astrid.protocol.errors import AstridError
from astrid.protocol.requests import Client, PreviewChoice, SearchChoices
from astrid.protocol.text import printable

ROWS = 10
PREVIEW_ROWS = 4
BOXES = {True: "[x]", False: "[ ]", None: " ! "}
MOVES = STEPS | {"pageup": -ROWS, "pagedown": ROWS}


class TextEntryView(DialogView[str]):
    editor: LineEditor

    def __init__(self, title: str, note: str, hidden: bool = False) -> None:
        super().__init__()
        self._title, self._note = title, note
        self.editor = LineEditor(hidden=hidden)

    def press(self, key: Key) -> bool:
        if key.key == "enter":
            self.finish(self.editor.take().strip())
        elif key.key == "escape":
            self.finish(None)
        return self.result.done()

    def lines(self, width: int, height: int, palette: Palette) -> list[Strip]:
        above = [heading(self._title, width, palette), *paragraph(self._note, palette.muted, width)]
        below = key_hints({"enter": "confirm", "esc": "back"}, width, palette)
        return [*above, *self.editor.lines(width, max(1, min(4, height - len(above + below))), palette), *below]


class WaitView(DialogView[None]):
    """Replaces the prompt and discards input, so that an API key pasted twice does not become a message."""

    def __init__(self, title: str) -> None:
        super().__init__()
        self._title = title
        self.editor = LineEditor(hidden=True)

    def press(self, key: Key) -> bool:
        return key.key == "enter"

    def lines(self, width: int, height: int, palette: Palette) -> list[Strip]:
        return [heading(self._title, width, palette)]


class ScrollingDialogView(DialogView[T]):
    """A subject that scrolls and is never cut, above notes that stay in view if there is room for them."""

    scroll_keys = "↑↓"

    def __init__(self, title: str, answers: dict[str, tuple[str, T]], aside: str = "") -> None:
        super().__init__()
        self._title, self._aside, self._answers = title, aside, answers
        self.consent_keys = frozenset(answers) & frozenset("yswa")
        self._top = 0
        self._page = 0  # rows per page, or 0 if there is no need to scroll
        self._rendered: tuple[int, list[Strip], list[Strip]] = (0, [], [])

    def subject(self, width: int, palette: Palette) -> list[Strip]:
        raise NotImplementedError

    def notes(self, width: int, palette: Palette) -> list[Strip]:
        return []

    def keys(self, width: int, height: int, palette: Palette) -> list[Strip]:
        """The ways to answer, which always stay in view."""
        return key_hints({key: label for key, (label, _) in self._answers.items()}, width, palette)

    def scroll(self, step: int) -> bool:
        self._top += step
        return True

    def colour(self, palette: Palette) -> str:
        return palette.warning

    def press(self, key: Key) -> bool:
        steps = {"up": -1, "down": 1, "pageup": -self._page, "pagedown": self._page}
        steps |= {"home": -self._top, "end": sum(map(len, self._rendered[1:]))}
        if key.key in steps and self._page:
            self._top += steps[key.key]
            return True
        if key.key in self._answers:
            self.finish(self._answers[key.key][1])
        return self.result.done()

    def lines(self, width: int, height: int, palette: Palette) -> list[Strip]:
        if self._rendered[0] != width:
            self._rendered = (width, self.subject(width, palette), self.notes(width, palette))
        _, body, notes = self._rendered
        hints = self.keys(width, height, palette)
        gap = [row()] if height - len(hints) >= 13 else []
        footer = [*notes, *gap, *hints]
        if 2 + len(gap) + len(footer) + min(len(body), height // 3) > height:
            body, footer = [*body, *notes], hints
        room = max(1, height - 1 - len(gap) - len(footer))
        divider = gap
        if len(body) + len(gap) > room:
            self._page = room = max(1, room - 1)
            self._top = max(0, min(self._top, len(body) - room))
            place = f"{self.scroll_keys} lines {self._top + 1}–{min(len(body), self._top + room)} of {len(body)}"
            divider = [rule(width, palette.border, right=(place, palette.warning))]
        else:
            self._top = self._page = 0
        colour = self.colour(palette)
        title = rule(width, colour, (self._title, f"bold {colour}"), (self._aside, colour))
        return [title, *gap, *body[self._top : self._top + room], *divider, *footer]


class ConfirmView(ScrollingDialogView[bool]):
    """A yes-or-no question about some texts, each under its own heading."""

    def __init__(self, dialog: ConfirmDialog) -> None:
        super().__init__(dialog.title, {"y": (dialog.yes, True), "n": (dialog.no, False)})
        self._dialog = dialog

    def press(self, key: Key) -> bool:
        if key.key == "escape":
            self.finish(False)
        return super().press(key)

    def subject(self, width: int, palette: Palette) -> list[Strip]:
        rows = []
        for name, text in self._dialog.texts.items():
            rows += paragraph(name, f"bold {palette.text}", width)
            rows += paragraph(text.removesuffix("\n"), palette.text, width, ("  ", "none"))
        return rows

    def notes(self, width: int, palette: Palette) -> list[Strip]:
        return paragraph(self._dialog.note, palette.muted, width)


class PickerView(DialogView[Choice]):
    """A list that typing filters, or searches on the host. One request runs at a time, so none queue up stale."""

    editor: LineEditor

    def __init__(self, menu: PickDialog, client: Client, dock: Dock, set_palette: Callable[[Palette], None]) -> None:
        super().__init__()
        self.editor = LineEditor("Type to search" if menu.searchable else "Type to filter")
        self._menu, self._client, self._dock, self._set_palette = menu, client, dock, set_palette
        self._choices, self._original_palette = menu.choices, dock.palette
        self._query = self._preview = ""
        self._at = next((index for index, choice in enumerate(menu.choices) if choice.palette == dock.palette), 0)
        self._previewed: Choice | None = None
        self._loading: asyncio.Task[None] | None = None
        self._entered = False  # Enter was pressed before the search results arrived

    def press(self, key: Key) -> bool:
        matches = self._matches()
        if key.key in MOVES:
            self._at = max(0, min(len(matches) - 1, self._at + MOVES[key.key]))
        elif key.key == "escape":
            self.finish(None)
        elif key.key == "enter" and self._query != self.editor.text:
            self._entered = True
        elif key.key == "enter" and matches:
            self.finish(matches[self._at])
        return key.key in (*MOVES, "escape", "enter")

    def lines(self, width: int, height: int, palette: Palette) -> list[Strip]:
        matches = self._matches()
        if self._loading is None and not self.result.done():
            selected = matches[self._at] if matches else self._previewed
            if self._query != self.editor.text or selected is not self._previewed:
                self._loading = asyncio.create_task(self._load(selected))
        hints = key_hints({"↑↓": "move", "enter": "choose", "esc": "cancel"}, width, palette)
        preview = self._preview_lines(width, palette) if self._menu.previews and height >= 3 * PREVIEW_ROWS else []
        # The count ignores the matches, so that the dialog keeps its height as the list narrows.
        count = max(1, min(ROWS, len(self._menu.choices), height - 2 - len(hints) - len(preview)))
        top = first_shown(self._at, count, len(matches))
        labels = max((cell_len(choice.label) for choice in self._choices), default=0)
        details = max((cell_len(choice.detail) for choice in self._choices), default=0)
        column = min(labels, max(width // 2, width - details - 4)) + 2
        rows = [
            shorten(list_row(choice.label, choice.detail, index == self._at, column, palette), width)
            for index, choice in enumerate(matches[top : top + count], top)
        ]
        rows = rows or [row(("  Nothing matches", palette.muted))]
        title = heading(self._menu.title, width, palette, f"{self._at + 1} of {len(matches)}" if matches else "")
        return [title, *self.editor.lines(width, 1, palette), *_padded(rows, count), *preview, *hints]

    def show_palette(self, palette: Palette | None) -> None:
        """Preview a theme. None restores the colours that the picker opened with."""
        if (palette := palette or self._original_palette) != self._dock.palette:
            self._set_palette(palette)

    def _preview_lines(self, width: int, palette: Palette) -> list[Strip]:
        lines = draw_prose(printable(self._preview), width - 2, palette) if self._preview and self._choices else []
        rows = [Strip.join([row(("▎ ", palette.border)), Strip(line)]) for line in lines[:PREVIEW_ROWS]]
        return [row(), *_padded(rows, PREVIEW_ROWS)]

    def _matches(self) -> Sequence[Choice]:
        if self._menu.searchable:
            return self._choices
        if self._query != self.editor.text:
            self._query, self._at = self.editor.text, 0
        return [choice for choice in self._choices if has_words(f"{choice.label} {choice.detail}", self._query)]

    async def _load(self, selected: Choice | None) -> None:
        """Search if the query has changed, and otherwise preview the selected choice."""
        try:
            if self._menu.searchable and self._query != self.editor.text:
                await self._search(self.editor.text)
            elif selected and not self.result.done():
                self._previewed = selected
                self.show_palette(selected.palette)
                if self._menu.previews:
                    self._preview = await self._client.request(PreviewChoice(self._menu.id, selected.value))
        except AstridError as error:
            if not self.result.done():
                self.result.set_exception(error)
        self._loading = None
        if not self.result.done():
            self._dock.redraw()

    async def _search(self, query: str) -> None:
        found = await self._client.request(SearchChoices(self._menu.id, query)) if query.strip() else self._menu.choices
        self._choices, self._query, self._at = found, query, 0
        if self._entered and query == self.editor.text:
            self._entered = False
            if found:
                self.finish(found[0])


def _padded(rows: list[Strip], count: int) -> list[Strip]:
    return rows + [row()] * (count - len(rows))


class ChecklistView(DialogView[list[FileView]]):
    """Files to tick, above the diff of the selected one. The result is the files as the user left them."""

    def __init__(self, title: str, note: str, files: Sequence[FileView]) -> None:
        super().__init__()
        self._title, self._note, self._files = title, note, list(files)
        self._at = self._top = self._page = 0
        self._rendered: tuple[tuple[int, int] | None, list[Strip]] = (None, [])

    def press(self, key: Key) -> bool:
        files = self._files
        if key.key == "enter":
            self.finish(files)
        elif key.key == "escape":
            self.finish(None)
        elif key.key in STEPS:
            self._at, self._top = max(0, min(len(files) - 1, self._at + STEPS[key.key])), 0
        elif key.key in ("pageup", "pagedown"):
            self._top += self._page if key.key == "pagedown" else -self._page
        elif key.character == " " and files:
            files[self._at] = files[self._at].ticked(not files[self._at].chosen)
        elif key.key == "a":
            some_unticked = any(file.chosen is False for file in files)
            self._files = [file.ticked(some_unticked) for file in files]
        return key.key != "ctrl+c"

    def lines(self, width: int, height: int, palette: Palette) -> list[Strip]:
        files = self._files
        keys = {"↑↓": "move", "space": "tick", "a": "all"} if files else {}
        hints = key_hints(keys | {"enter": "confirm", "esc": "cancel"}, width, palette)
        count = f"{sum(bool(file.chosen) for file in files)} of {len(files)} ticked" if files else ""
        above = [heading(self._title, width, palette, count), *paragraph(self._note, palette.muted, width)]
        if not files:
            return [*above, *hints]
        room = height - len(above) - len(hints)
        listed = max(1, min(len(files), room // 2))
        first = first_shown(self._at, listed, len(files))
        rows = [self._row(index, width, palette) for index in range(first, first + listed)]
        return [*above, *rows, *self._detail(width, room - listed, palette), *hints]

    def _row(self, index: int, width: int, palette: Palette) -> Strip:
        file, current = self._files[index], index == self._at
        colour = {True: palette.text, False: palette.muted, None: palette.warning}[file.chosen]
        mark, name = ("▸ " if current else "  ", palette.accent), f"bold {colour}" if current else colour
        label = (f"{BOXES[file.chosen]} {file.verb:9}", colour)
        return shorten(row(mark, label, (file.diff.path, name), (f"  {file.note}", palette.muted)), width)

    def _detail(self, width: int, height: int, palette: Palette) -> list[Strip]:
        """The diff, padded to `height` rows so that the list above it does not move."""
        if height < 2:
            return []
        file = self._files[self._at]
        if self._rendered[0] != (self._at, width):
            words = paragraph(file.heading, palette.muted, width)
            cut = self._row(self._at, width, palette).text.endswith("…")
            diff = diff_lines(file.diff, width, palette)
            self._rendered = (self._at, width), (words + diff if cut or not diff else diff)
        body, self._page = self._rendered[1], height - 1
        self._top = max(0, min(self._top, len(body) - self._page))
        shown = body[self._top : self._top + self._page]
        place = f"pgup pgdn lines {self._top + 1}–{self._top + len(shown)} of {len(body)}" if shown != body else ""
        divider = rule(width, palette.border, right=(place, palette.warning))
        return [divider, *_padded(shown, self._page)]
