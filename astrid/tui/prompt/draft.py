"""The message being written, in which a short token stands for each large paste and each image."""

import os
import re
from collections.abc import Callable

from astrid.tui.editor import MARK, Editor, clean
from astrid.tui.lines import Span
from astrid.tui.palette import Palette

FOLD_LINES = 10
FOLD_CHARACTERS = 1000
REFOLD_CHARACTERS = 20_000  # a message that comes back is there to be edited, so only a huge one folds
KEPT_IMAGES = 20  # sent ones too, as a message may be taken back or recalled
_TOKEN = re.compile(r"(\[(?:Paste|Image) \d+ · [^\[\]\n]{1,40}\])")


class Prose(str):
    """Never a command: its leading `!` or `/` was hidden in a folded paste."""


class Draft(Editor):
    def __init__(self, placeholder: str) -> None:
        super().__init__(placeholder)
        self.pastes: dict[str, str] = {}
        self.images: dict[str, bytes] = {}

    @property
    def is_shell(self) -> bool:
        return self.text.lstrip().startswith("!")

    @property
    def expanded(self) -> str:
        return _TOKEN.sub(lambda token: self.pastes.get(token[0], token[0]), self.text)

    def take(self) -> str:
        text = self.expanded
        return Prose(text) if super().take().lstrip().startswith("[") else text

    def put_back(self, texts: list[str]) -> None:
        """Unsent messages go before whatever has been typed since."""
        shown = (self._fold(text) if len(text) > REFOLD_CHARACTERS else clean(text) for text in texts)
        self.replace(0, len(self.text), "\n".join(filter(None, [*shown, self.text])))

    def images_in(self, text: str) -> list[bytes]:
        return [self.images[token] for token in dict.fromkeys(_TOKEN.findall(text)) if token in self.images]

    def paste(self, text: str) -> None:
        from astrid.tui.prompt.images import dropped_images

        text = clean(text)
        if self.text.lstrip().startswith(("!", "/")):  # all of a command is seen before it runs
            self.insert(text)
        elif paths := dropped_images(text):
            from astrid.runtime.file_index import mention

            for path in paths:
                self.pastes[token := self._token("Image", os.path.basename(path))] = mention(path)
                self._insert_word(token)
        elif len(text) > FOLD_CHARACTERS or text.count("\n") >= FOLD_LINES:
            self.insert(self._fold(text))
        else:
            self.insert(text)

    def attach(self, image: bytes) -> None:
        token = self._token("Image", f"{max(1, len(image) // 1000):,} KB")
        self.images = dict([*self.images.items(), (token, image)][-KEPT_IMAGES:])
        self._insert_word(token)

    def reach(self, move: Callable[[Editor], int]) -> int:
        """The cursor steps over a token, and a deletion takes all of it."""
        place = move(self)
        token = _TOKEN.match(self.text, max(0, self.text.rfind("[", 0, place)))
        if token and token.start() < place < token.end() and self._holds(token[0]):
            return token.start() if place < self.cursor else token.end()
        return place

    def mark(self, palette: Palette) -> Span:
        return (MARK, f"bold {palette.warning}") if self.is_shell else super().mark(palette)

    def spans(self, text: str, palette: Palette) -> list[Span]:
        return [(part, palette.accent if self._holds(part) else palette.text) for part in _TOKEN.split(text)]

    def _holds(self, token: str) -> bool:
        return token in self.pastes or token in self.images

    def _fold(self, text: str) -> str:
        lines = text.rstrip("\n").count("\n") + 1
        token = self._token("Paste", f"{lines:,} lines" if lines > 1 else f"{len(text):,} characters")
        self.pastes[token] = text
        return token

    def _token(self, kind: str, detail: str) -> str:
        numbers = (int(token.split()[1]) for token in (*self.pastes, *self.images) if token.startswith(kind, 1))
        detail = re.sub(r"[][\n]", "_", detail)[-40:]
        return f"[{kind} {max(numbers, default=0) + 1} · {detail}]"

    def _insert_word(self, word: str) -> None:
        self.insert(f" {word} " if self.text[self.cursor - 1 : self.cursor].strip() else f"{word} ")
