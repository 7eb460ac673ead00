"""Keeps output small: buffers of limited size, the removal of colours and progress bars, and clipping long results.

The buffers cut only at line ends, because redaction would not recognise half of a secret.
"""

import asyncio
import codecs
import itertools
import operator
import os
from collections.abc import Callable

from astrid.config.settings import Limits
from astrid.protocol.text import valid
from astrid.storage.protocols import BlobStore
from astrid.util.patterns import lazy_pattern

_FRAME_SECONDS, _FRAME_BYTES = 0.05, 16_384
_LINE_BYTES = 400  # the average line length that `JobLog.last` allows for
_MIN_REPEATS = 5  # the fewest identical lines that are collapsed into one
_THREAD_CHARACTERS = 16_000  # cleaning less than this takes less time than waking a thread
_FIRST_COLUMN = lazy_pattern(r"\x1b\[[01]?G")
_ESCAPE = lazy_pattern(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0B]|[78=>])")
# What else only a terminal understands: strings for the terminal itself, other escapes, and control characters.
_CONTROLS = lazy_pattern(
    r"\x1b[P^_X][^\x1b\n]*|\x1b[ -/]*[0-~]|[^\n\x08]\x08|\r+(?=\n)|[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
)
_PROGRESS = lazy_pattern(r"\d ?%|(?<![\w/.])\d[\d.]{0,12}/\d|\[[=#> ]{5}|[━█⠁-⣿]|^[-\\|/ ]*$")
_FAILURE = lazy_pattern(
    r"(?i)err|fail|fatal|panic|warn|exception|abort|denied|refused|invalid|missing|unable|corrupt|killed|fault"
    r"|time[d ]*out|expected|assert|not\b|n't|\bno\b|[✗✘✖]"
)
_PRINTS_A_FILE = lazy_pattern(r"(?:^|[;\n]|&&)[ \t]*(?:cat|head|tail|sed|diff|git (?:diff|show)) +([^ <>][^;\n&|]*)")
_REDIRECTED = lazy_pattern(r"(?:>|\btee (?:-a )?) *([^\s;&|<>]+)")
_HUNK = lazy_pattern(r"\n@@+ -\d")


class OutputCapture:
    """Keeps the first and last `size / 2` bytes of a stream, and passes it to `show` at a limited rate."""

    def __init__(self, size: int, show: Callable[[str], None]) -> None:
        self._half = size // 2
        self._head, self._tail = bytearray(), bytearray()
        self._total = 0
        self._show = show
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unshown = b""
        self._frame: asyncio.TimerHandle | None = None

    def add(self, chunk: bytes) -> None:
        self._total += len(chunk)
        room = self._half - len(self._head)
        self._head += chunk[:room]
        self._tail += chunk[room:]
        del self._tail[: -self._half]
        self._unshown += chunk
        if len(self._unshown) > _FRAME_BYTES:
            first_line, line_end, _ = self._unshown[:_FRAME_BYTES].partition(b"\n")
            self._unshown = first_line + line_end + _from_next_line(self._unshown[-_FRAME_BYTES:])
        self._frame = self._frame or asyncio.get_running_loop().call_later(_FRAME_SECONDS, self._flush)

    def _flush(self) -> None:
        self._show(self._decoder.decode(self._unshown))
        self._unshown, self._frame = b"", None

    def close(self) -> None:
        if self._frame:
            self._frame.cancel()
            self._flush()

    def data(self) -> bytes:
        if self._total == len(self._head) + len(self._tail):
            return bytes(self._head + self._tail)
        head, tail = self._head[: self._head.rfind(b"\n") + 1] or self._head, _from_next_line(bytes(self._tail))
        return b"".join([head, b"\n", _dropped_note(self._total - len(head) - len(tail)), tail])


class JobLog:
    """The last `size` bytes of a stream, and how far it has been read."""

    def __init__(self, size: int, from_terminal: bool = False) -> None:
        self._size, self._from_terminal = size, from_terminal
        self._kept = bytearray()
        self._dropped = self._read = 0  # offsets in the stream
        self.closed = False

    def add(self, chunk: bytes) -> None:
        self._kept += chunk
        if (excess := len(self._kept) - self._size) > 0:
            cut = self._kept.find(b"\n", excess - 1) + 1 or excess
            del self._kept[:cut]
            self._dropped += cut

    @property
    def total(self) -> int:
        return self._dropped + len(self._kept)

    def has_unread(self, text: str, searched: int) -> bool:
        """`searched` is the `total` at the last search for this text, so that no output is searched twice."""
        wanted = text.encode()
        start = max(self._read, self._dropped, searched - len(wanted))
        return self._kept.find(wanted, start - self._dropped) >= 0

    @property
    def unfinished(self) -> int:
        """The length of a last line that is still being written."""
        return 0 if self.closed else len(self._kept) - 1 - max(map(self._kept.rfind, b"\n\r"))

    def read(self) -> str:
        """The complete lines that arrived since the last call."""
        start, end = self._read - self._dropped, len(self._kept) - self.unfinished
        self._read = self._dropped + end
        return self._text((_dropped_note(-start) if start < 0 else b"") + self._kept[max(start, 0) : end])

    def last(self, lines: int) -> str:
        end = len(self._kept) - self.unfinished
        start = max(end - lines * _LINE_BYTES, 0)
        rows = self._kept[start:end].splitlines(keepends=True)
        whole = rows[1:] if start else rows  # the first may have been cut
        return self._text(b"".join(whole[-lines:]))

    def prompt(self) -> str:
        """The line that is still being written. `read` gives it again once it is complete."""
        return self._text(self._kept[len(self._kept) - self.unfinished :])

    def _text(self, data: bytes | bytearray) -> str:
        if not self._from_terminal:
            return as_text(bytes(data))
        text = _CONTROLS.sub("", _without_escapes(data.decode(errors="replace")))
        return "\n".join(_without_redraws(line).replace("\r", "\n") for line in text.removesuffix("\n").split("\n"))


def as_text(data: bytes) -> str:
    return data.decode(errors="replace").removesuffix("\n")


def _dropped_note(size: int) -> bytes:
    return f"[{size:,} bytes of output were not kept.]\n".encode()


def _from_next_line(data: bytes) -> bytes:
    return data.partition(b"\n")[2] or data


async def clean_output_async(output: str, command: str) -> str:
    """Long output is cleaned off the event loop."""
    if len(output) < _THREAD_CHARACTERS:
        return clean_output(output, command)
    return await asyncio.to_thread(clean_output, output, command)


def clean_output(output: str, command: str) -> str:
    """Remove what only a terminal needs. Printed files and diffs stay exact, as the model may quote them in an edit."""
    if prints_a_file(command):
        return output
    if "\x1b" in output:
        output = _without_escapes(output)
    if _HUNK.search(output):
        return output
    lines = output.split("\n")
    if "\r" in output:
        lines = [_without_redraws(line) if "\r" in line else line for line in lines]
    if any(map(operator.eq, lines, lines[_MIN_REPEATS - 1 :])):
        lines = [_collapsed(line, len(list(run))) for line, run in itertools.groupby(lines)]
    return "\n".join(lines)


def _without_escapes(output: str) -> str:
    return _ESCAPE.sub("", _FIRST_COLUMN.sub("\r", output))


def prints_a_file(command: str) -> bool:
    """Printing a log that the same command has just written does not count."""
    logs = {match[1]: match.end() for match in reversed(list(_REDIRECTED.finditer(command)))}
    return any(
        logs.get("".join(printer[1].split()[-1:]), len(command)) > printer.start()
        for printer in _PRINTS_A_FILE.finditer(command)
    )


def _without_redraws(line: str) -> str:
    """The last frame stays, and so does an earlier one that reports a failure or does not look like progress."""
    drawn = line.rstrip("\r")
    *earlier, last = drawn.split("\r")
    kept = [frame for frame in earlier if not _is_progress(frame)]
    dropped = sum(any(map(str.isalnum, frame)) for frame in earlier if _is_progress(frame))  # a spinner says nothing
    note = f" [{dropped:,} overwritten by carriage returns, not shown]" if dropped else ""
    return "\r".join([*kept, last]) + note + line[len(drawn) :]


def _is_progress(frame: str) -> bool:
    return bool(_PROGRESS.search(frame)) and not _FAILURE.search(frame)


def _collapsed(line: str, count: int) -> str:
    if count == 1:
        return line
    whole = "\n".join([line] * count)
    short = f"{line}\n[The line above came {count:,} times in a row.]"
    return short if count >= _MIN_REPEATS and len(short) < len(whole) else whole


def clip(text: str, blobs: BlobStore, limits: Limits) -> str:
    """Cut a long result down to its head and tail, and save the full text in a file that the model can read."""
    data = valid(text).encode()
    if len(data) <= limits.result_bytes:
        return text
    return _ends(data, limits.result_bytes, spill(data, blobs, limits)).decode()


def spill(data: bytes, blobs: BlobStore, limits: Limits) -> str:
    """Save a long result, and return a sentence that says where it is."""
    kept = data.replace(b"\0", "␀".encode())  # or read_file would refuse it as binary
    whole = len(kept) <= limits.spill_bytes
    try:
        path = blobs.put(
            f"{os.urandom(4).hex()}.txt", kept if whole else _ends(kept, limits.spill_bytes, "It was not kept.")
        )
    except OSError as error:
        return f"It could not be saved: {error.strerror}."
    return f"{'The whole' if whole else 'More of it'} is in {valid(str(path))} for read_file or grep."


def _ends(data: bytes, size: int, where: str) -> bytes:
    """At most `size` bytes: the two ends, cut at line ends where some are near, and a note between them."""

    def note(missing: int, line: int) -> bytes:
        return f"\n[{missing:,} bytes left out, from line {line}. {where}]\n".encode()

    half = max(0, size - len(note(len(data), len(data)))) // 2
    head, tail = data[:half], data[len(data) - half :]
    if (cut := head.rfind(b"\n", half * 3 // 4)) >= 0:
        head = head[: cut + 1]
    tail = tail[tail.find(b"\n", 0, half // 4) + 1 :]
    middle = note(len(data) - len(head) - len(tail), head.count(b"\n") + 1)
    return (head.removesuffix(b"\n") + middle + tail).decode(errors="ignore").encode()
