"""Every use of Textual's private API: the terminal driver, its input parser and a base class for the app.

The driver reads and writes on the event loop. Textual's own uses threads, which poll ten times a second, make each
key wait for the interpreter lock, and crash when the terminal hangs up.
"""

import codecs
import contextlib
import os
import signal
import termios
from collections.abc import Iterable, Iterator

from rich.console import Console
from textual._compositor import CompositorUpdate
from textual._xterm_parser import XTermParser
from textual.app import App
from textual.constants import ESCAPE_DELAY
from textual.drivers.linux_driver import LinuxDriver
from textual.events import AppBlur, AppFocus, Key, Paste
from textual.geometry import Offset
from textual.keys import Keys
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from astrid.frontends.tui.first_frame import ALTERNATE_SCREEN, FirstFrame, write_to_terminal
from astrid.frontends.tui.keymap import US_KEYS
from astrid.util.patterns import lazy_pattern

# Textual turns on the level of kitty's keyboard protocol that sends all text as escape codes, and then garbles
# phrases from an input method. Flag 1 is enough to tell Shift+Enter from Enter, and flag 4 adds each key's name on a
# US keyboard, so that shortcuts work in any layout.
_ALL_KEYS, _AMBIGUOUS_KEYS = "\x1b[>25u", "\x1b[>5u"
_SAVE_TITLE, _RESTORE_TITLE = "\x1b[22;2t", "\x1b[23;2t"
PASTE_CHARACTERS = 16 * 1024 * 1024  # a longer paste is passed on truncated, and the app rejects it
_PASTE_START, _PASTE_END = "\x1b[200~", "\x1b[201~"
_WITH_ALT = lazy_pattern(f"\x1b([a-z\r{''.join(US_KEYS)}])")
_KITTY_KEY = lazy_pattern(
    r"\x1b\[(?P<code>\d*)(?::\d*(?::(?P<us_code>\d*))?)?"
    r"(?:;(?P<modifiers>\d*)(?::(?P<event>\d*))?)?(?P<rest>(?:;[\d:]*)?[u~ABCDEFHPQRS])"
)
_SHORTCUT_BITS = 0b1110  # Alt, Ctrl and Super
_FUNCTION_KEYS = 0xE000  # the first code of keys such as the keypad's
_RELEASE = "3"


class LoopDriver(LinuxDriver):
    focused = False  # stays False in terminals that do not report focus
    _title = ""
    _suspended = False  # another program has the terminal
    _first_frame: FirstFrame | None = None  # set while the driver takes the terminal over from it

    def start_application_mode(self) -> None:
        self._suspended = False
        signal.signal(signal.SIGTSTP, lambda *_: self._loop.call_soon_threadsafe(self.pause))
        signal.signal(signal.SIGCONT, signal.SIG_DFL)
        self._first_frame = FirstFrame.shown
        typed = self._first_frame.take_over() if self._first_frame else b""
        super().start_application_mode()  # type: ignore[no-untyped-call]
        if self._first_frame:
            self.attrs_before, self._first_frame = self._first_frame.modes_before, None
        title, self._title = self._title, ""
        self.set_title(title)
        self._parser = InputParser()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._loop.add_reader(self.fileno, self._read)
        self._feed(typed)  # queued before the app is ready, and so before any dialog can open

    def stop_application_mode(self) -> None:
        if self._title:
            self.write(f"\x1b]2;\a{_RESTORE_TITLE}")  # the empty title resets terminals that cannot restore one
        super().stop_application_mode()
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        self._suspended = True

    def pause(self) -> None:
        """Suspend the process group, as Ctrl+Z does. The system ignores this if no shell could resume it."""
        with self._app.suspend(), contextlib.suppress(termios.error):
            os.killpg(0, signal.SIGTSTP)
            termios.tcdrain(self.fileno)  # after `bg`, this stops it again until `fg`

    def set_title(self, title: str) -> None:
        """The title must hold no control character."""
        if title != self._title:
            self.write(f"{'' if self._title else _SAVE_TITLE}\x1b]2;{title}\a")
            self._title = title

    def disable_input(self) -> None:
        self._loop.remove_reader(self.fileno)
        super().disable_input()

    def run_input_thread(self) -> None:
        """Does nothing: `_read` reads the input on the event loop."""

    def write(self, data: str) -> None:
        would_clear_first_frame = self._first_frame and data == ALTERNATE_SCREEN
        if not (self._suspended or would_clear_first_frame):
            write_to_terminal(_AMBIGUOUS_KEYS if data == _ALL_KEYS else data)

    def _read(self) -> None:
        data = b""
        with contextlib.suppress(OSError):
            data = os.read(self.fileno, 1 << 16)
        if not data:
            self._loop.remove_reader(self.fileno)
            self._app.exit(return_code=128 + signal.SIGHUP)
        self._feed(data)

    def _feed(self, data: bytes) -> None:
        if text := self._decoder.decode(data):
            self._deliver(self._parser.feed(text))
            if "\x1b" in text:  # it was the Esc key if no escape sequence follows in time
                self._loop.call_later(ESCAPE_DELAY + 0.005, self._deliver, self._parser.tick())

    def _deliver(self, messages: Iterable[Message]) -> None:
        for message in messages:
            if isinstance(message, AppFocus | AppBlur):
                self.focused = isinstance(message, AppFocus)
            self.process_message(message)


class InputParser(XTermParser):
    """Textual's parser, with fast handling of large pastes and correct Alt+key combinations."""

    _pasted: list[str] | None = None
    _length = 0
    _tail = ""  # held back, as it may be the first part of the end marker

    def feed(self, data: str) -> Iterator[Message]:
        """Pastes bypass Textual's parser, which reads one character at a time and takes seconds for a megabyte."""
        while data:
            if self._pasted is None:
                keys, started, data = data.partition(_PASTE_START)
                if keys:  # rewritten in kitty's encoding, or Textual would report Alt+Enter as Enter
                    yield from super().feed(_WITH_ALT.sub(lambda key: f"\x1b[{ord(key[1])};3u", keys))
                self._pasted, self._length = [] if started else None, 0
                continue
            text, ended, data = (self._tail + data).partition(_PASTE_END)
            whole = len(text) if ended else max(len(text) - len(_PASTE_END), 0)
            text, self._tail = text[:whole], text[whole:]
            if self._length <= PASTE_CHARACTERS:
                self._pasted.append(text)
                self._length += len(text)
                if self._length > PASTE_CHARACTERS:
                    yield Paste("".join(self._pasted))
                elif ended:
                    yield Paste("".join(self._pasted).replace("\0", ""))
            if ended:
                self._pasted = None

    def _parse_extended_key(self, sequence: str) -> list[Key] | None:  # type: ignore[override]
        """Textual raises on the optional fields of kitty's encoding, which would end all input."""
        ignored = [Key(Keys.Ignore, sequence)]
        try:
            if not (key := _KITTY_KEY.fullmatch(sequence)):
                return super()._parse_extended_key(sequence)
            code, modifiers = key["code"], key["modifiers"] or ""
            if (int(modifiers or 1) - 1) & _SHORTCUT_BITS and 127 < int(code or 0) < _FUNCTION_KEYS:
                letter = chr(int(code))
                code = key["us_code"] or ord(US_KEYS.get(letter, letter))
            if key["event"] == _RELEASE:
                return ignored
            plain = f"\x1b[{code}{'' if key['modifiers'] is None else ';'}{modifiers}{key['rest']}"
            return super()._parse_extended_key(plain)
        except (ValueError, OverflowError):
            return ignored


class _RowsUpdate(CompositorUpdate):
    def __init__(self, origin: Offset, rows: dict[int, Strip]) -> None:
        self._origin, self._rows = origin, rows

    def render_segments(self, console: Console) -> str:
        left, top = self._origin
        return "".join(f"\x1b[{top + y + 1};{left + 1}H{row.render(console)}" for y, row in self._rows.items())


def write_rows(widget: Widget, rows: dict[int, Strip]) -> None:
    """Show a widget's changed rows at once. Textual's compositor would cut and encode each of them again every frame.

    The rows must fill the widget's width, and nothing may overlap the widget.
    """
    app = widget.app
    if not rows or not widget.is_attached:
        return
    if app.is_headless or app.no_color or app._batch_count or not widget.screen.is_active:
        widget.refresh()
    else:
        app._display(widget.screen, _RowsUpdate(widget.content_region.offset, rows))  # type: ignore[arg-type]


class TerminalApp(App[None]):
    failure: Exception | None = None  # raised once the terminal is restored

    @property
    def terminal(self) -> LoopDriver | None:
        """None when running headless."""
        return self._driver if isinstance(self._driver, LoopDriver) else None

    def write_raw(self, text: str) -> None:
        assert self._driver
        self._driver.write(text)

    def paint_now(self, widget: Widget) -> None:
        """Paint without waiting for the next frame."""
        self.screen._compositor.update_widgets({widget})
        self.screen._compositor_refresh()

    def _fatal_error(self) -> None:
        """Replaces Textual's traceback, which prints local variables and so could show an API key."""
        self.failure = self._exception
        self._close_messages_no_wait()
