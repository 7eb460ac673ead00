"""Shows the prompt and echoes keys while the app loads, which takes ten times as long as Python's own start.

A short-lived child process echoes, and the app then takes the terminal over with all that was typed. Nothing here may
import more than the light parts of the standard library.
"""

import contextlib
import os
import re
import select
import signal
import socket
import termios
import tty
import unicodedata

PLACEHOLDER = "Ask for a change, or /help"
ALTERNATE_SCREEN = "\x1b[?1049h"
_ENTER = f"{ALTERNATE_SCREEN}\x1b[?25l\x1b[?7l\x1b[?2004h"  # with no cursor or line wrap, and with bracketed paste
_LEAVE = "\x1b[0m\x1b[?2004l\x1b[?7h\x1b[?1049l\x1b[?25h"
_ESCAPE_SEQUENCE = r"\x1b(?:\[[0-?]*[ -/]*[@-~]?|O?.)?"
_STDIN, _STDOUT = 0, 1
_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
_ECHOED_BYTES = 2048  # from the end of the input: more than a row can show
_ROWS_FOR_LOWER_BORDER = 17
COLOURS = ("background", "surface", "border", "text", "muted", "accent")  # of a palette; the first two go behind text


class FirstFrame:
    """Making one draws it, and forks the process that echoes. Then call `take_over` or `close`."""

    shown: "FirstFrame | None" = None  # until the app has taken the terminal over

    def __init__(self) -> None:
        termios.tcdrain(_STDIN)  # a background job stops here until `fg`, before it reads the shell's own modes
        self.modes_before = termios.tcgetattr(_STDIN)
        self._colours = _saved_colours()
        self._typed = bytearray()
        modes = termios.tcgetattr(_STDIN)
        modes[tty.LFLAG] &= ~(termios.ECHO | termios.ICANON | termios.IEXTEN | termios.ISIG)
        modes[tty.IFLAG] &= ~(termios.IXON | termios.IXOFF | termios.ICRNL | termios.INLCR | termios.IGNCR)
        modes[tty.CC][termios.VMIN] = 1
        signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING_SIGNALS)  # in the child for good, as the parent acts on them
        termios.tcsetattr(_STDIN, termios.TCSANOW, modes)
        write_to_terminal(_ENTER)
        self._draw()
        self._connection, childs_end = socket.socketpair()
        parent, self._child = os.getpid(), os.fork()
        if not self._child:
            try:
                self._connection.close()
                self._echo(childs_end, parent)
            finally:
                os._exit(0)
        childs_end.close()
        FirstFrame.shown = self
        for number in (signal.SIGHUP, signal.SIGTERM):
            signal.signal(number, self._exit)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDING_SIGNALS)

    def _echo(self, connection: socket.socket, parent: int) -> None:
        """Returns once the parent has taken the terminal over, or has been killed."""
        signal.signal(signal.SIGWINCH, lambda *_: self._draw())
        while select.select([connection.fileno(), _STDIN], [], [])[0] == [_STDIN]:
            if not (keys := os.read(_STDIN, 1 << 16)):
                break
            self._typed += keys
            if b"\x03" in keys and b"\x1b[200~" not in self._typed:  # Ctrl+C, unless it may be part of a paste
                os.kill(parent, signal.SIGINT)
            self._draw(whole=False)
        signal.signal(signal.SIGWINCH, signal.SIG_DFL)
        if connection.recv(1):
            connection.sendall(self._typed)
        else:
            self._restore()

    def take_over(self) -> bytes:
        """Returns what was typed. The terminal stays as it is, and the caller has to restore it."""
        FirstFrame.shown, typed = None, b""
        with self._connection, self._connection.makefile("rb") as reply, contextlib.suppress(OSError):
            self._connection.send(b"?")
            typed = reply.read()
        os.waitpid(self._child, 0)
        return typed

    @classmethod
    def close(cls) -> None:
        """Restore the terminal if the app never started, so that an error can be printed."""
        if frame := cls.shown:
            frame.take_over()
            frame._restore()

    def _exit(self, number: int, _: object) -> None:
        """Until the app has handlers of its own."""
        self.close()
        os._exit(128 + number)

    def _restore(self) -> None:
        write_to_terminal(_LEAVE)
        with contextlib.suppress(termios.error):
            termios.tcsetattr(_STDIN, termios.TCSAFLUSH, self.modes_before)

    def _draw(self, whole: bool = True) -> None:
        """Draws the rows as the app will, so that its first paint changes none of them."""
        try:
            width, height = os.get_terminal_size(_STDOUT)
        except OSError:  # the terminal has hung up
            return
        width, height = width or 80, height or 25
        background, surface, border, text, muted, accent = (f"\x1b[{code}m" for code in self._colours)

        def row(number: int, content: str, behind: str = background) -> str:
            return f"\x1b[{number}H\x1b[0m{behind}{' ' * width}\r {content}\x1b[0m"

        draft, rule = _draft(self._typed, width - 5), border + "─" * (width - 2)
        prompt_row = height - (2 if height >= _ROWS_FOR_LOWER_BORDER else 1)
        hint = "" if draft else muted + PLACEHOLDER[: max(0, width - 5)]
        rows = {prompt_row: row(prompt_row, f"\x1b[1m{accent}❯ \x1b[22m{text}{draft}\x1b[7m \x1b[27m{hint}")}
        if whole:
            around = {number: row(number, rule) for number in (prompt_row - 1, height - 1)}
            header = {1: row(1, f"\x1b[1m{accent}✦ astrid", surface)}
            rows = {number: row(number, "") for number in range(1, height + 1)} | header | around | rows
        write_to_terminal("".join(rows.values()))


def _draft(typed: bytearray, room: int) -> str:
    """The end of the line being typed. Only Backspace edits it here; the app applies the other keys later."""
    line: list[str] = []
    for character in re.sub(_ESCAPE_SEQUENCE, "", typed[-_ECHOED_BYTES:].decode(errors="ignore")):
        if character in "\r\n":
            line.clear()
        elif character in "\x7f\b":
            del line[-1:]
        elif character.isprintable():
            line.append(character)
    start = len(line)
    while start and (room := room - (2 if unicodedata.east_asian_width(line[start - 1]) in "WF" else 1)) >= 0:
        start -= 1
    return "".join(line[start:])


def write_to_terminal(text: str) -> None:
    unsent = text.encode(errors="replace")
    with contextlib.suppress(OSError):  # the terminal has hung up, but the session still has to be closed
        while unsent:
            unsent = unsent[os.write(_STDOUT, unsent) :]


def save_colours(codes: list[str]) -> None:
    """Keep the SGR parameters of `COLOURS` for the next launch, as reading the settings would take too long."""
    if codes != _saved_colours():
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(_colours_path()), exist_ok=True)
            with open(_colours_path(), "w", encoding="ascii") as file:
                file.write("\n".join([_kind_of_terminal(), *codes]))


def _saved_colours() -> list[str]:
    """The terminal's own colours if none were saved for this kind of terminal."""
    with contextlib.suppress(OSError, ValueError), open(_colours_path(), encoding="ascii") as file:
        kind, *codes = file.read(4096).split("\n")
        valid = len(codes) == len(COLOURS) and all(re.fullmatch(r"[\d;]+", code) for code in codes)
        if valid and kind == _kind_of_terminal():
            return codes
    return ["49", "49", "39", "39", "39", "39"]


def _kind_of_terminal() -> str:
    return ascii([os.environ.get(name) for name in ("TERM", "COLORTERM", "NO_COLOR")])


def _colours_path() -> str:
    return os.path.expanduser(os.path.join(os.environ.get("ASTRID_HOME") or "~/.astrid", "cache", "first-frame"))
