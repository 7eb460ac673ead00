"""Shortens the output of a test, a build or an install to its failures and its summary."""

import re
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from astrid.config.settings import Limits
from astrid.guard.action import Output
from astrid.storage.protocols import BlobStore
from astrid.tools.output import prints_a_file, spill
from astrid.util.patterns import lazy_pattern

LOG_BYTES = 6000
_LINE_CHARACTERS = 400
_GAP_BYTES = 28  # the most that the note for a run of missing lines takes
_CONTEXT_LINES = 15
_MOST_FAILURES = 500  # more than can fit, and few enough to be quick

_BUILDERS = lazy_pattern(r"g?make|ninja|cmake|meson|mvnw?|gradlew?|bazel|sbt|cc|gcc|[cg]\+\+|clang(\+\+)?|rustc|javac")
_INSTALLERS = lazy_pattern(
    r"pip[\d.x]*|python[\d.]*|uv|poetry|pdm|conda|(micro)?mamba|p?npm|yarn|bun|cargo|go|gem|bundle|composer|dotnet"
    r"|apt(-get)?|dnf|apk|brew|docker|podman"
)
_INSTALLS = frozenset({"install", "i", "ci", "add", "sync", "update", "upgrade", "restore", "get", "wheel", "build"})
_QUERY = lazy_pattern(r"help|--(help|version|list.*|co|collect-only|dry-run)|(help|dependency):.*")
_READS = lazy_pattern(r"(?:^|[;\n]|&&|\|\|)[ \t]*(?:grep|rg|ls|find|jq|awk|nl|git (?:-\S+ )*(?:log|blame|grep|diff))\b")

# The names of passing tests and of packages often hold words such as "error". Nor do a test runner's frames help.
_ROUTINE = lazy_pattern(
    r"\[ *\d+%\]$|\.\.\. (ok|ignored)$|^\s*(ok\b|PASS|--- PASS|=== RUN|[✓✔√]|Compiling |Checking |Download|Collecting "
    r"|Requirement already|Using cached|\[INFO\] (Download|Running )|at (org\.junit|java\.base)\b)"
)
_SUMMARY = lazy_pattern(
    r"\b\d+ (passed|failed|passing|failing)\b|^Ran \d+ test|\bBUILD (SUCCESS|FAIL)|Tests run: .*Skipped: \d+$"
    r"|^\s*(Successfully |Finished |added \d+ package|Found \d+ error)"
)
_FAILURE = lazy_pattern(
    r"\b(FAIL(ED|URE)?|ERROR|FATAL)\b|(?i:\b(error|fatal|panic)(\[\w+\]| \w+\d)?:)|(Error|Exception)(:|$)|^E {2,}\S"
    r"|^\s*(not ok|[✗✘✖×●] |npm (error|ERR!)|E: )|panicked at|\*\*\* |undefined reference|Segmentation fault"
    r"|^\S+:\d+:\d+: (?!warning|note)|\d+:\d+ +error "
)
_WARNING = lazy_pattern(r"(?i)\bwarn(ing)?\b|Warning:|deprecated")


def marked(output: Output, command: str, cwd: Path) -> Output:
    """Mark a command's output, so that it is shortened if it is a long log. That is done once it is redacted."""
    return replace(output, is_build_log=lambda: _is_build_log(command, cwd))


def _is_build_log(command: str, cwd: Path) -> bool:
    """Whether a command line tests, builds or installs, and prints nothing else that the model asked to read."""
    from astrid.guard.checks import is_check, simple_commands  # the shell parser stays off the launch path

    if prints_a_file(command) or _READS.search(command):
        return False
    acting = (words for words in simple_commands(command, cwd) if not any(map(_QUERY.fullmatch, words[1:])))
    return any(_builds(words) or is_check(words) for words in acting)


def _builds(words: list[str]) -> bool:
    program, arguments = Path(words[0]).name, words[1:]
    installs = _INSTALLERS.fullmatch(program) and _INSTALLS.intersection(arguments[:3])
    return bool(installs or _BUILDERS.fullmatch(program) or words == ["yarn"])


def shorten_log(text: str, blobs: BlobStore, limits: Limits) -> str:
    """The lines that matter most, in their order. The whole text is saved in a file that the model can read."""
    size = min(LOG_BYTES, limits.result_bytes)
    if len(text.encode()) <= size:
        return text
    lines, where = text.split("\n"), spill(text.encode(), blobs, limits)
    heads = [line[:_LINE_CHARACTERS] for line in lines]
    notable = {number: line for number, line in enumerate(heads) if not _ROUTINE.search(line)}
    failures = _distinct(notable, _FAILURE)
    first = failures[:_MOST_FAILURES]

    def note(missing: int) -> str:
        more = f" {missing:,} more lines report failures." if missing else ""
        return f"[Shortened from {len(lines):,} lines.{more} {where}]"

    def around(numbers: list[int]) -> Iterable[int]:
        """Nearest first, so that each failure gets the same share."""
        near = (it + step for far in range(_CONTEXT_LINES) for it in numbers for step in (far, -far))
        return (number for number in near if number in notable)

    room = size - len(note(len(failures)).encode()) - 1
    excerpt, last = _Excerpt(lines, room), range(len(lines) - 1, -1, -1)
    excerpt.keep(last[:6], room // 3)  # astrid's own notes, such as the exit code, come last
    excerpt.keep(reversed(_distinct(notable, _SUMMARY)), room // 8)
    excerpt.keep(around(first[:1]), room // 8)
    excerpt.keep(first, room)
    excerpt.keep(around(first), room)
    # With no failure in a known form, the end is the likeliest place for one.
    excerpt.keep((number for number in last[:40] if number in notable), room // 3)
    excerpt.keep(_distinct(notable, _WARNING), room // 8)
    return f"{note(len(set(failures) - excerpt.kept.keys()))}\n{excerpt.text()}"


def _distinct(lines: dict[int, str], pattern: re.Pattern[str]) -> list[int]:
    """The numbers of the lines that match, without repeats."""
    found: dict[str, int] = {}
    for number, line in lines.items():
        if pattern.search(line):
            found.setdefault(line, number)
    return list(found.values())


class _Excerpt:
    """Some of a text's lines, which with the notes for the gaps between them take at most `room` bytes."""

    def __init__(self, lines: list[str], room: int) -> None:
        self.kept: dict[int, str] = {}
        self._lines, self._room = lines, room - _GAP_BYTES

    def keep(self, numbers: Iterable[int], share: int) -> None:
        """Add each of these lines that fits in `share` bytes."""
        for number in numbers:
            if number in self.kept:
                continue
            line = self._lines[number]
            if len(line) > _LINE_CHARACTERS:
                line = f"{line[: _LINE_CHARACTERS * 3 // 4]} … {line[-_LINE_CHARACTERS // 4 :]}"
            new_gaps = 1 - (number - 1 in self.kept) - (number + 1 in self.kept)
            cost = len(line.encode()) + 1 + new_gaps * _GAP_BYTES
            if cost <= min(share, self._room):
                self.kept[number] = line
                self._room, share = self._room - cost, share - cost

    def text(self) -> str:
        rows, expected = [], 0
        for number, line in sorted(self.kept.items()):
            if number > expected:
                rows.append(f"[… line {number}]" if number == expected + 1 else f"[… lines {expected + 1}-{number}]")
            rows.append(line)
            expected = number + 1
        return "\n".join(rows)
