"""The dialogs for an agent's questions and plans."""

from collections.abc import Awaitable, Callable

from textual.events import Key
from textual.strip import Strip

from astrid.frontends.tui.dialogs import ScrollingDialogView, TextEntryView
from astrid.frontends.tui.dock import Dock
from astrid.frontends.tui.lines import flow, paragraph, row
from astrid.frontends.tui.transcript.markdown import MarkdownStream
from astrid.protocol.dialogs import Palette
from astrid.protocol.events import Picked, Question

# Sentinels for the answers that lead to a second step. They are compared by identity.
WRITE, EDIT = Picked(), Picked()


class _QuestionView(ScrollingDialogView[Picked]):
    """A digit picks an option, and Enter picks the highlighted one."""

    def __init__(self, title: str, question: Question, hints: dict[str, tuple[str, Picked]], aside: str = "") -> None:
        super().__init__(title, hints, aside or question.asker)
        self._question = question
        self._digits = [str(number) for number in range(1, len(question.options) + 1)]
        self.consent_keys = frozenset(() if question.several else self._digits)
        self._at, self.guards_enter = 0, True

    def colour(self, palette: Palette) -> str:
        return palette.accent

    def press(self, key: Key) -> bool:
        if key.key in self._digits:
            self.pick(self._digits.index(key.key))
        elif key.key == "enter":
            self.pick(self._at)
        elif key.key == "escape":
            self.finish(None)
        else:
            return super().press(key)
        return True

    def pick(self, index: int) -> None:
        self.finish(Picked((index,)))

    def _move(self, index: int) -> None:
        self._at, self.guards_enter = max(0, min(len(self._digits) - 1, index)), False
        self._rendered = (0, [], [])


class DocumentView(_QuestionView):
    tall = True

    def __init__(self, question: Question, document: str) -> None:
        hints = {"e": ("edit", EDIT)} if question.editable else {}
        hints |= {"r": (question.labels.write, WRITE), "esc": (question.labels.dismiss, Picked())}
        super().__init__(question.title, question, hints, "edited" if document != question.document else "")
        self._document = document

    def press(self, key: Key) -> bool:
        """Up and down scroll a document that does not fit."""
        steps = {"left": -1, "right": 1} | ({} if self._page else {"up": -1, "down": 1})
        if key.key not in steps:
            return super().press(key)
        self._move(self._at + steps[key.key])
        return True

    def subject(self, width: int, palette: Palette) -> list[Strip]:
        markdown = MarkdownStream()
        markdown.write(self._question.markdown(self._document))
        return [Strip(line) for block in markdown.blocks() for line in block.lines(width, palette)]

    def notes(self, width: int, palette: Palette) -> list[Strip]:
        options = self._question.options
        names = [
            row(
                (f"{'▸' if number == self._at + 1 else ' '} {number} ", f"bold {palette.accent}"),
                (option.label, palette.text),
            )
            for number, option in enumerate(options, 1)
        ]
        column = max(name.cell_length for name in names) + 2
        rows = [
            name + row((" " * (column - name.cell_length) + option.detail, palette.muted))
            for name, option in zip(names, options, strict=True)
        ]
        return rows if all(line.cell_length <= width for line in rows) else flow(names, width)


class OptionsView(_QuestionView):
    def __init__(self, question: Question) -> None:
        keys = f"1-{len(question.options)}"
        hints = {keys: "tick", "↵": "confirm"} if question.several else {f"{keys} ↵": "choose"}
        hints |= {"r": question.labels.write, "esc": question.labels.dismiss}
        super().__init__("Question", question, {key: (text, WRITE) for key, text in hints.items()})
        self._starts: list[int] = []  # the row of each option
        self.ticked: set[int] = set()

    def press(self, key: Key) -> bool:
        if key.key in ("up", "down"):
            self._move(self._at + (1 if key.key == "down" else -1))
        elif key.key == "enter" and self.ticked:
            self.finish(Picked(tuple(sorted(self.ticked))))
        elif key.key == "space" and not self.guards_enter:
            self.pick(self._at)
        else:
            return super().press(key)
        return True

    def pick(self, index: int) -> None:
        if self._question.several:
            self.ticked ^= {index}
            self._move(index)
        else:
            super().pick(index)

    def subject(self, width: int, palette: Palette) -> list[Strip]:
        rows, self._starts = [*paragraph(self._question.title, f"bold {palette.text}", width), row()], []
        for index, option in enumerate(self._question.options):
            self._starts.append(len(rows))
            here = index == self._at
            box = ("[x] " if index in self.ticked else "[ ] ") if self._question.several else ""
            mark = f"{'▸' if here else ' '} {index + 1} {box}"
            style = f"bold {palette.accent}" if here else palette.text
            rows += paragraph(option.label, style, width, (mark, f"bold {palette.accent}"))
            if option.detail:
                rows += paragraph(option.detail, palette.muted, width, (" " * len(mark), "none"))
        return rows

    def _move(self, index: int) -> None:
        super()._move(index)
        self._top = self._starts[self._at] - 2 if self._starts else 0


async def choose(dock: Dock, question: Question, edit: Callable[[str], Awaitable[str | None]]) -> Picked:
    document = question.document
    while True:
        dialog = DocumentView(question, document) if document else OptionsView(question)
        picked = await dock.ask(dialog)
        if picked is EDIT:
            document = (await edit(document) or "").strip() or document
            continue
        edited = document if document != question.document else None
        if picked is not WRITE:
            return Picked(picked.options if picked else (), document=edited)
        labels = question.labels
        if words := await dock.ask(TextEntryView(labels.write_title, labels.write_note or question.title)):
            return Picked(tuple(sorted(dialog.ticked)) if isinstance(dialog, OptionsView) else (), words, edited)
