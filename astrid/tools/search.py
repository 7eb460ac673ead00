"""The `glob`, `grep` and `list_directory` tools, which all run ripgrep."""

import asyncio
import os
import re
import shutil
import stat
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from astrid.guard.action import Action, Output, Running
from astrid.guard.secret_detection import uncuttable_span
from astrid.protocol.errors import ToolError
from astrid.tools.context import ToolContext, explained, shown_name
from astrid.tools.tool import Arguments, Tool
from astrid.util.files import find_program
from astrid.util.patterns import lazy_pattern

# A name with a line break in it could pass for another file's in the output.
_COMMON_OPTIONS = ("--no-config", "--no-messages", "--color=never", "--hidden", "--glob=!.git", "--glob=!*\n*")
_LINES_BETWEEN_PAUSES = 200
_ERROR_BYTES = 1000
_BRACES = lazy_pattern(r"\{([^{}]*,[^{}]*)\}")
_MAX_CHOICES, _MAX_GLOB_LENGTH = 256, 4096
_NOTE_BYTES = 200
_EXCERPT_BYTES = 400  # of a long line
_GREP = ("--null", "--with-filename", "--no-heading", "--crlf")
_LINES = ("--line-number", "--column", "--no-context-separator")
_LONG_LINES = ("--max-columns=1000000", "--max-columns-preview")
_HIT = lazy_pattern(rb"\./([^\0]+)\0(\d+)(?::(\d+):|-|:)(.*?)\r?", re.DOTALL)
_COUNT = lazy_pattern(rb"\./([^\0]+)\0(\d+)\r?")
_IGNORED = lazy_pattern(rb"ignoring \./(.+): Ignore\(IgnoreMatch\(Gitignore")


class Glob(Arguments, frozen=True):
    """Find files by pattern, such as `src/**/*.{ts,tsx}`. With no slash it matches names at any depth. Skips ignored
    files; to see into an ignored folder, give it as path."""

    pattern: str
    path: Annotated[str, Meta(description="Folder to search")] | None = None


class Grep(Arguments, frozen=True):
    """Search file contents with a ripgrep regular expression. Gives path:line:text. Skips ignored and binary files."""

    pattern: str
    path: Annotated[str, Meta(description="File or folder to search")] | None = None
    glob: Annotated[str, Meta(description="Only these files, such as *.py")] | None = None
    context: Annotated[int, Meta(ge=0, description="Lines around each match")] | None = None
    case_insensitive: bool = False
    output: Literal["lines", "files", "count"] | None = None


class ListDirectory(Arguments, frozen=True):
    """List one folder, by default the workspace root, without its ignored entries. Folders end in /, links in @."""

    path: str | None = None


class _SearchResults:
    """Collects as many rows as fit in one result, and sorts them by path and line."""

    def __init__(self, context: ToolContext) -> None:
        self._rows: list[tuple[str, int, str]] = []
        self._most, self._room = context.limits.search_results, context.limits.result_bytes - _NOTE_BYTES
        self._full = False

    def add(self, label: str, line: int = 0, suffix: str = "") -> bool:
        self._room -= len((label + suffix).encode()) + 1
        self._full = self._room < 0 or len(self._rows) == self._most
        if not self._full:
            self._rows.append((label, line, suffix))
        return not self._full

    def text(self, otherwise: str) -> str:
        rows = [label + suffix for label, _, suffix in sorted(self._rows)]
        if self._full:
            rows.append(f"[Stopped at {len(rows)} results; there are more. Narrow the path or the pattern.]")
        return "\n".join(rows) or otherwise


def glob(context: ToolContext, call: Glob) -> Action:
    folder, pattern = context.resolve(call.path or "."), call.pattern
    if pattern.startswith(("/", "~/", "../")):  # the fixed part says where to search, and the gate must see that
        fixed = re.split(r"[*?[{]", pattern)[0].rpartition("/")[0] + "/"
        folder = context.resolve(fixed if fixed.startswith("~") else str(folder / fixed))
        pattern = "./" + pattern.removeprefix(fixed)
    wanted = matcher(pattern)

    async def run(_: Running) -> Output:
        _check_searchable(context, folder, allow_file=False)
        results = _SearchResults(context)

        def on_file(name: str) -> bool:
            return not (wanted(name) and context.may_read(folder / name)) or results.add(context.label(folder / name))

        await list_files(context, folder, on_file)
        return Output(results.text("No files match."))

    return Action(_title(context, call.pattern, folder), context.reading(folder), run)


def grep(context: ToolContext, call: Grep) -> Action:
    if "\0" in call.pattern:
        raise ToolError("The pattern holds a NUL character, which no text file has.")
    path = context.resolve(call.path or ".")
    wanted = matcher((call.glob or "*").removeprefix(f"{shown_name(path)}/"))
    options = _grep_options(call, context.limits.search_results // 2)
    row = _COUNT if call.output in ("files", "count") else _HIT

    async def run(_: Running) -> Output:
        folder, target = (path, "") if _check_searchable(context, path, allow_file=True) else (path.parent, path.name)
        results, otherwise = _SearchResults(context), "No matches."

        def on_line(line: bytes) -> bool:
            nonlocal otherwise
            if not (hit := row.fullmatch(line)):
                if target and b"binary file matches" in line and context.may_read(path):
                    otherwise = "It matches, but the file is binary."
                return True
            name = os.fsdecode(hit[1])
            file = folder / name
            if not ((wanted(name) or wanted(context.label(file))) and context.may_read(file)):
                return True
            if row is _COUNT:
                return results.add(context.label(file), suffix=f":{int(hit[2])}" if call.output == "count" else "")
            number, mark = int(hit[2]), ":" if hit[3] else "-"
            return results.add(context.label(file), number, f"{mark}{number}{mark}{_excerpt(hit[4], int(hit[3] or 1))}")

        await ripgrep(context, folder, [*options, f"./{target}"], on_line)
        return Output(results.text(otherwise))

    return Action(_title(context, call.pattern, path), context.reading(path), run)


def _grep_options(call: Grep, most_context: int) -> list[str]:
    by_output = {
        "lines": (*_LINES, *_LONG_LINES, f"--context={min(call.context or 0, most_context)}"),
        "files": ("--count", "--max-count=1"),  # with --null, --files-with-matches would not end its lines
        "count": ("--count",),
    }
    options = [*_GREP, *by_output[call.output or "lines"]]
    if call.case_insensitive:
        options.append("--ignore-case")
    if ending := re.fullmatch(r"(?:[\w*/]*/)?(\*\.\w+)", call.glob or "", re.ASCII):  # spares ripgrep the other files
        options += [f"--type-add=wanted:{ending[1]}", "--type=wanted"]
    # ripgrep takes UTF-8 in every locale, but Python encodes an argument as the locale says.
    return [*options, "--regexp", os.fsdecode(call.pattern.encode())]


def list_directory(context: ToolContext, call: ListDirectory) -> Action:
    folder = context.resolve(call.path or ".")

    async def run(_: Running) -> Output:
        _check_searchable(context, folder, allow_file=False)
        ignored: set[str] = set()

        def on_line(line: bytes) -> bool:
            ignored.update(map(os.fsdecode, _IGNORED.findall(line)))
            return True

        # ripgrep lists no folders, but its log names every entry that it skips.
        await ripgrep(context, folder, ["--files", "--max-depth=1", "--debug", "--threads=1", "./"], on_line)
        listing = await asyncio.to_thread(_list, context, folder, ignored)
        return Output(listing + (f"\n[Left out by ignore files: {len(ignored)}.]" if ignored else ""))

    return Action(context.label(folder), context.reading(folder), run)


def _list(context: ToolContext, folder: Path, ignored: set[str]) -> str:
    results = _SearchResults(context)
    with explained("list", context.label(folder)), os.scandir(folder) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.name == ".git" or entry.name in ignored or not context.may_read(folder / entry.name):
                continue
            mark = "@" if entry.is_symlink() else "/" if entry.is_dir() else ""
            if not results.add(shown_name(entry.name), suffix=mark):
                break
    return results.text("[Nothing to list.]")


def _check_searchable(context: ToolContext, path: Path, allow_file: bool) -> bool:
    """Refuse a path that cannot be searched, and return whether it is a folder."""
    context.refuse_new_symlink(path)
    with explained("search", context.label(path)):
        mode = path.stat().st_mode
    if not (stat.S_ISDIR(mode) or (allow_file and stat.S_ISREG(mode))):
        wanted = "a folder or a regular file" if allow_file else "a folder"
        raise ToolError(f"{context.label(path)} is not {wanted}. Give another path.")
    return stat.S_ISDIR(mode)


def _title(context: ToolContext, pattern: str, path: Path) -> str:
    return pattern if path == context.root else f"{pattern} in {context.label(path)}"


def _excerpt(line: bytes, column: int) -> str:
    if len(line) <= _EXCERPT_BYTES:
        return line.decode(errors="replace")
    if column > len(line):
        return f"[The match is at byte {column} of a very long line; read_file takes a column.]"
    text, at = line.decode(errors="replace"), len(line[: column - 1].decode(errors="replace"))
    start = max(0, at - _EXCERPT_BYTES // 2)
    start, end = uncuttable_span(text, start)[0], uncuttable_span(text, start + _EXCERPT_BYTES)[1]
    return ("…" if start > 0 else "") + text[start:end] + ("…" if end < len(text) else "")


async def ripgrep(context: ToolContext, folder: Path, arguments: list[str], on_line: Callable[[bytes], bool]) -> None:
    """Pass each line of output to `on_line` until it returns False. The path in `arguments` must start with ./"""
    argv = [*command_line(folder, context.root), *arguments]
    seconds, first_bytes, rest = context.limits.command_seconds, b"", b""
    process = await context.processes.spawn(argv, folder, context.environment)
    try:
        async with asyncio.timeout(seconds), context.processes.supervise(process):
            async for chunk in process.output():
                first_bytes += chunk[: _ERROR_BYTES - len(first_bytes)]
                *lines, rest = (rest + chunk).split(b"\n")
                for count, line in enumerate(lines, 1):
                    if not on_line(line):
                        return
                    if count % _LINES_BETWEEN_PAUSES == 0:
                        await asyncio.sleep(0)
    except TimeoutError:
        raise ToolError(f"The search took over {seconds:g} s. Give a narrower path.") from None
    # It also exits with 2, saying nothing, when some file was unreadable.
    if process.code == 2 and first_bytes and not first_bytes.startswith((b"./", b"DEBUG", b"rg: DEBUG")):
        raise ToolError(f"ripgrep refused the search: {first_bytes.decode(errors='replace').strip()}")
    if process.code not in (0, 1, 2):
        raise ToolError(f"ripgrep broke off with exit code {process.code}. Give a narrower path.")


async def list_files(context: ToolContext, folder: Path, on_file: Callable[[str], object]) -> None:
    """Pass the relative path of each file that is not ignored to `on_file`, until it returns False."""

    def on_line(line: bytes) -> bool:
        return not line.startswith(b"./") or on_file(os.fsdecode(line[2:])) is not False

    await ripgrep(context, folder, ["--files", "./"], on_line)


def command_line(folder: Path, workspace: Path) -> list[str]:
    if not (program := find_ripgrep(workspace)):
        raise ToolError("ripgrep (rg) was not found. Ask the user to install it; until then search with bash.")
    # Inside a repository the flag would also apply the ignore files of folders above it.
    in_git = any(os.path.lexists(above / ".git") for above in (folder, *folder.parents))
    return [program, *_COMMON_OPTIONS, *([] if in_git else ["--no-require-git"])]


def find_ripgrep(workspace: Path) -> str | None:
    """Prefer the one installed with astrid, as old versions misread some ignore files.

    If that one is inside the workspace, a command could have replaced it, so the system's comes first.
    """
    import sysconfig

    own = shutil.which("rg", path=sysconfig.get_path("scripts"))
    if own and not Path(own).resolve().is_relative_to(workspace):
        return own
    return find_program("rg", workspace) or own


def matcher(pattern: str) -> Callable[[str], bool]:
    """`*`, `?`, `[ab]`, `{a,b}`, `**` and a leading `!`. With no slash, it is matched against names at any depth.

    ripgrep's own --glob is not used, because it overrides ignore files.
    """
    negated = pattern.startswith("!")
    choices = [_segments(choice) for choice in _expand(pattern.removeprefix("!"))]
    return lambda path: any(_matches(segments, shown_name(path).split("/")) for segments in choices) != negated


def _expand(pattern: str) -> list[str]:
    done: list[str] = []
    pending = [pattern]
    while pending:
        if len(done) + len(pending) > _MAX_CHOICES or len(pattern) > _MAX_GLOB_LENGTH:
            raise ToolError("The glob is too long or has too many {a,b} choices. Use a simpler one.")
        pattern = pending.pop()
        if braces := _BRACES.search(pattern):
            pending += [pattern[: braces.start()] + choice + pattern[braces.end() :] for choice in braces[1].split(",")]
        else:
            done.append(pattern)
    return done


def _segments(pattern: str) -> list[str]:
    if pattern.endswith(("/", "/**")):
        pattern = pattern.removesuffix("**") + "**/*"
    return [part for part in pattern.split("/") if part not in ("", ".")] if "/" in pattern else ["**", pattern]


def _matches(segments: list[str], parts: list[str]) -> bool:
    if not segments or not fnmatchcase(parts[-1], segments[-1]):  # settles most paths
        return False
    return len(parts) in matched_depths(segments, parts)


def matched_depths(segments: Sequence[str], parts: Sequence[str]) -> set[int]:
    """Each count of a path's leading parts that the segments of a glob match."""
    reached = {0}
    for segment in segments:
        if segment == "**" and reached:
            reached = set(range(min(reached), len(parts) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(parts) and fnmatchcase(parts[n], segment)}
    return reached


TOOLS = (
    Tool(
        "glob",
        Glob,
        glob,
        label="Find",
        kind="search",
        purpose="Find files by name",
        aliases="find find_files file_search",
        listed=True,
        speculative=True,
    ),
    Tool(
        "grep",
        Grep,
        grep,
        label="Search",
        kind="search",
        purpose="Search inside files",
        aliases="rg search grep_files grep_search search_files search_file_content",
        listed=True,
        speculative=True,
    ),
    Tool(
        "list_directory",
        ListDirectory,
        list_directory,
        label="List",
        kind="read",
        purpose="List a folder",
        aliases="ls list_dir list_files",
        listed=True,
        speculative=True,
    ),
)
