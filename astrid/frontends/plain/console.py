"""The terminal as lines. Output waits while a line is being typed, so nothing printed is ever drawn again."""

import asyncio
import base64
import contextlib
import re
import sys
from collections.abc import Awaitable, Callable, Sequence
from os.path import commonprefix

from prompt_toolkit import PromptSession
from prompt_toolkit.application import run_in_terminal
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import DummyHistory, History
from prompt_toolkit.input import create_input
from prompt_toolkit.input.typeahead import get_typeahead, store_typeahead
from prompt_toolkit.key_binding import KeyBindings, KeyPress, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import ColorDepth, DummyOutput, Output
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.utils import get_cwidth, is_dumb_terminal

from astrid.frontends.common import Prose, is_command
from astrid.protocol.text import printable

# From the text before the cursor, to the part of it to replace and what could replace that.
Complete = Callable[[str], Awaitable[tuple[str, Sequence[str]]]]

ESCAPE_SECONDS = 0.05  # with no more input by then, it is the Esc key and not an escape sequence
QUIET_SECONDS = 0.3
_ESCAPED = r"\\+\s*[!/]"


class InterruptedLineError(Exception):
    """Ctrl+C. A KeyboardInterrupt would stop the event loop."""


def editable(text: str) -> str:
    """A backslash keeps a message that starts with `!` or `/` from running as a command when it is sent again."""
    would_change = (isinstance(text, Prose) and is_command(str(text))) or re.match(_ESCAPED, text)
    return f"\\{text}" if would_change else text


def unescaped(line: str) -> str:
    """The reverse of `editable`."""
    return Prose(line[1:]) if re.match(_ESCAPED, line) else line


def _terminal() -> Output:
    """Cursor position reports are off, because a late one would be read as typing."""
    return Vt100_Output(sys.stdout, Vt100_Output.from_pty(sys.stdout).get_size, enable_cpr=False)


class LineConsole:
    def __init__(self) -> None:
        self.dumb = is_dumb_terminal()
        self.input = create_input()
        self.draft = ""  # what the next message starts as
        self.wakeup = asyncio.Event()  # set by whatever should end a wait for keys
        self._output = DummyOutput() if self.dumb else _terminal()
        self._buffered: list[str] | None = None  # output, while a line is being typed
        self._mid_line = False

    def write(self, text: str) -> None:
        if self._buffered is not None:
            self._buffered.append(text)
            self.wakeup.set()
        elif text:
            self._send(printable(text))
            self._mid_line = not text.endswith("\n")

    def line(self, text: str = "") -> None:
        self.end_line()
        self.write(text + "\n")

    def end_line(self) -> None:
        mid_line = not self._buffered[-1].endswith("\n") if self._buffered else self._mid_line
        if mid_line:
            self.write("\n")

    def put_back(self, texts: list[str]) -> None:
        """Unsent messages go before the draft."""
        self.draft = "\n".join(filter(None, [*map(editable, texts), self.draft]))

    def copy(self, text: str) -> None:
        self._send(f"\x1b]52;c;{base64.b64encode(text.encode()).decode()}\a")

    @property
    def typed_ahead(self) -> bool:
        keys = get_typeahead(self.input) + self.input.read_keys()
        store_typeahead(self.input, keys)
        return bool(keys)

    async def wait_for_keys(self) -> bool:
        """Wait, with no prompt, until typing starts or `wakeup` is set. Returns whether it was Esc or Ctrl+C."""
        if not self.typed_ahead:
            self._output.enable_bracketed_paste()
            self._output.flush()
            with self.input.attach(self.wakeup.set):
                await self.wakeup.wait()
        keys = await self._take_keys()
        stop = bool(keys) and (keys[0].key == Keys.ControlC or [press.key for press in keys] == [Keys.Escape])
        store_typeahead(self.input, keys[1:] if stop else keys)
        return stop

    async def drop_keys(self) -> None:
        """Discard keys until none arrive, so that typing meant for the prompt does not answer a question."""
        while True:
            await asyncio.sleep(QUIET_SECONDS)
            keys = await self._take_keys()
            if any(press.key == Keys.ControlC for press in keys):
                raise InterruptedLineError
            if not keys:
                return
            self.line("Ignored what was typed ahead.")

    async def read(self, label: str, *, hidden: bool = False, start: str = "") -> str:
        return await self._read(self._prompt(label, DummyHistory(), hidden), label, start)

    async def read_message(self, label: str, history: History, complete: Complete) -> str:
        """Returns an empty text if `wakeup` is set while the line is still empty."""
        prompt = self._prompt(label, history, hidden=False)
        assert isinstance(prompt.key_bindings, KeyBindings)

        @prompt.key_bindings.add("tab")
        async def _(event: KeyPressEvent) -> None:
            await self._complete(event.current_buffer, label, complete)

        @prompt.key_bindings.add(
            "enter", filter=Condition(lambda: prompt.default_buffer.document.text_before_cursor.endswith("\\"))
        )
        def _(event: KeyPressEvent) -> None:
            event.current_buffer.delete_before_cursor()
            event.current_buffer.insert_text("\n")

        start, self.draft = self.draft, ""
        reading = asyncio.create_task(self._read(prompt, label, start))
        wakeup = asyncio.create_task(self.wakeup.wait())
        try:
            await asyncio.wait([reading, wakeup], return_when=asyncio.FIRST_COMPLETED)
            return await reading if reading.done() or prompt.default_buffer.text else ""
        finally:
            wakeup.cancel()
            reading.cancel()
            await asyncio.wait([reading])

    def close(self) -> None:
        self.end_line()
        with contextlib.suppress(OSError):
            self._output.disable_bracketed_paste()
            self._output.flush()

    async def _take_keys(self) -> list[KeyPress]:
        keys = get_typeahead(self.input) + self.input.read_keys()
        if not keys:
            await asyncio.sleep(ESCAPE_SECONDS)
            keys = self.input.read_keys() + self.input.flush_keys()
        if self.input.closed:
            raise EOFError
        return keys

    def _prompt(self, label: str, history: History, hidden: bool) -> PromptSession[str]:
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        prompt: PromptSession[str] = PromptSession(
            label,
            history=history,
            is_password=hidden,
            key_bindings=keys,
            enable_open_in_editor=not hidden,
            enable_suspend=True,
            color_depth=ColorDepth.MONOCHROME,
            interrupt_exception=InterruptedLineError,
            input=self.input,
            output=self._output,
        )
        if self.dumb and not hidden:
            prompt.default_buffer.on_text_changed += self._echo()
        return prompt

    def _echo(self) -> Callable[[Buffer], None]:
        """prompt-toolkit's own echo for dumb terminals shows passwords, and only the last character of a paste."""
        shown = ""

        def echo(buffer: Buffer) -> None:
            nonlocal shown
            text = printable(buffer.text)
            kept = len(commonprefix([shown, text]))  # noqa: RUF071 - text, not paths
            self._send("\b \b" * get_cwidth(shown[kept:]) + text[kept:])
            shown = text

        return echo

    async def _read(self, prompt: PromptSession[str], label: str, start: str) -> str:
        self.end_line()
        buffered: list[str] = []
        self._buffered = buffered
        if self.dumb:
            self._send(label)
        try:
            return await prompt.prompt_async(
                pre_run=lambda: prompt.default_buffer.insert_text(printable(start)),
                handle_sigint=False,
                set_exception_handler=False,
            )
        finally:
            self._buffered = None
            self.write("".join(["\n", *buffered] if self.dumb else buffered))

    async def _complete(self, buffer: Buffer, label: str, complete: Complete) -> None:
        before = buffer.document.text_before_cursor
        word, candidates = await complete(before)
        if not candidates or buffer.document.text_before_cursor != before:
            return
        shared = commonprefix(list(candidates))  # noqa: RUF071 - text, not paths
        if len(candidates) == 1 or (shared != word and shared.startswith(word)):
            buffer.delete_before_cursor(len(word))
            buffer.insert_text(printable(f"{shared} " if len(candidates) == 1 else shared))
        else:
            typed = label + buffer.text  # a dumb terminal's prompt is not erased first, nor drawn again afterwards
            lines = ["", *candidates, typed] if self.dumb else [typed, *candidates, ""]
            await run_in_terminal(lambda: self._send(printable("\n".join(lines))))

    def _send(self, text: str) -> None:
        with contextlib.suppress(OSError):  # the terminal has gone, and the session must still be closed
            sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "replace"))
            sys.stdout.buffer.flush()
