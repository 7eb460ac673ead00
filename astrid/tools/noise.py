"""Takes out of a command's output what only a terminal has use for. Where in doubt, the text stays."""

import asyncio
import itertools
import operator
import re

_LEAST_RUN = 5
_QUICK_CHARACTERS = 16_000  # less than this is quietened sooner than a thread could be woken
_FIRST_COLUMN = re.compile(r"\x1b\[[01]?G")
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0B]|[78=>])")
_PROGRESS = re.compile(r"\d ?%|(?<![\w/.])\d[\d.]{0,12}/\d|\[[=#> ]{5}|[━█⠁-⣿]|^[-\\|/ ]*$")
_FAILURE = re.compile(
    r"(?i)err|fail|fatal|panic|warn|exception|abort|denied|refused|invalid|missing|unable|corrupt|killed|fault"
    r"|time[d ]*out|expected|assert|not\b|n't|\bno\b|[✗✘✖]"
)
_PRINTS_A_FILE = re.compile(r"(?:^|[;\n]|&&)[ \t]*(?:cat|head|tail|sed|diff|git (?:diff|show)) +([^ <>][^;\n&|]*)")
_REDIRECTED = re.compile(r"(?:>|\btee (?:-a )?) *([^\s;&|<>]+)")
_HUNK = re.compile(r"\n@@+ -\d")


async def quieten_aside(output: str, command: str) -> str:
    """Long output is cleaned off the event loop."""
    if len(output) < _QUICK_CHARACTERS:
        return quieten(output, command)
    return await asyncio.to_thread(quieten, output, command)


def quieten(output: str, command: str) -> str:
    """A file or a diff that the command prints is left as it is, since the model may quote it in an edit."""
    if _prints_a_file(command):
        return output
    if "\x1b" in output:
        output = _ESCAPE.sub("", _FIRST_COLUMN.sub("\r", output))
    if _HUNK.search(output):
        return output
    lines = output.split("\n")
    if "\r" in output:
        lines = [_without_redraws(line) if "\r" in line else line for line in lines]
    if any(map(operator.eq, lines, lines[_LEAST_RUN - 1 :])):
        lines = [_collapsed(line, len(list(run))) for line, run in itertools.groupby(lines)]
    return "\n".join(lines)


def _prints_a_file(command: str) -> bool:
    """A log that the command itself has just written is output like any other."""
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
    return short if count >= _LEAST_RUN and len(short) < len(whole) else whole
