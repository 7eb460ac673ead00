"""Instruction files: the user's own, then the project's from the repository root down, each with its imports."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path

from astrid.config.files import markdown_files
from astrid.config.home import CLAUDE_FOLDER, claude_home
from astrid.guard.repository import repository_root
from astrid.protocol.errors import UsageError
from astrid.protocol.text import readable
from astrid.runtime.rule_files import covers, split_rule
from astrid.util.patterns import lazy_pattern

NAMES = ("astrid.md", "agents.md", "claude.md")  # in any letter case. The first takes the place of the others


class Instructions:
    def __init__(
        self, home: Path, workspace: Path, may_read: Callable[[Path], bool], max_bytes: int, max_depth: int
    ) -> None:
        self._home, self._claude_home = home, claude_home()
        self._user_files = (self._claude_home / "CLAUDE.md", home / "instructions.md")
        self._top = repository_root(workspace) or workspace
        self._may_read = may_read
        self._max_bytes, self._max_depth = max_bytes, max_depth
        self._reached: list[Path] = []
        self._files: dict[Path, list[Path]] = {}  # by folder
        self._rules: dict[Path, list[Path]] = {}  # by `.claude` folder
        self._touched: dict[Path, None] = {}  # in order
        self._compared: dict[tuple[Path, tuple[str, ...]], int] = {}  # by rule, how many of those it does not cover
        self.reach(workspace)

    def reach(self, path: Path) -> None:
        """The agent has touched this path, so the instruction files in the folders above it now apply."""
        self._reached.append(path)

    def rescan(self) -> None:
        """Look again for files that have appeared."""
        self._reached += self._files
        self._files, self._rules = {}, {}

    def read(self, warn: Callable[[str], None]) -> dict[Path, str]:
        while self._reached:
            self._touched[path := self._reached.pop(0)] = None
            for folder in reversed((path, *path.parents)):
                if folder not in self._files and folder.is_relative_to(self._top) and folder.is_dir():
                    self._files[folder] = _instruction_files(folder)
        texts: dict[Path, str] = {}
        seen: set[str] = set()

        def add(files: Iterable[Path], claude_folder: Path, base: Path, from_user: bool) -> None:
            for file in files:
                texts.update(self._with_imports(file, from_user, None, seen, warn))
            for file in self._rule_files(claude_folder, from_user, warn):
                texts.update(self._with_imports(file, from_user, base, seen, warn))

        add(self._user_files, self._claude_home, self._top, from_user=True)
        for folder, files in self._files.items():
            add(files, folder / CLAUDE_FOLDER, folder, from_user=False)
        return texts

    def passed_over(self) -> list[Path]:
        """The files that are not read because an ASTRID.md takes their place."""
        return [file for folder, files in self._files.items() for file in _named(folder, NAMES) if file not in files]

    def _rule_files(self, claude_folder: Path, from_user: bool, warn: Callable[[str], None]) -> list[Path]:
        if claude_folder == self._claude_home and not from_user:
            return []
        if claude_folder not in self._rules:
            try:
                self._rules[claude_folder] = markdown_files(claude_folder / "rules", None if from_user else self._top)
            except UsageError as error:
                warn(f"{error} Its rules are left out.")
                return []
        for link in filter(os.path.isdir, self._rules[claude_folder]):
            warn(f"{link} is left out: it links outside the project.")
        return self._rules[claude_folder]

    def _applies(self, rule: Path, patterns: tuple[str, ...], base: Path) -> bool:
        """Whether work has reached one of its paths. A resumed session reaches the rules that it had been sent."""
        if not patterns or rule in self._touched or set(patterns) <= {"**", "**/*"}:
            return True
        for path in islice(self._touched, self._compared.get((rule, patterns), 0), None):
            if path.is_relative_to(base) and covers(patterns, path.relative_to(base).parts):
                return True
        self._compared[rule, patterns] = len(self._touched)
        return False

    def _with_imports(
        self, first: Path, from_user: bool, rule_base: Path | None, seen: set[str], warn: Callable[[str], None]
    ) -> Iterator[tuple[Path, str]]:
        """A file and its imports share one limit, and no file comes twice. A rule's `paths` start at `rule_base`."""
        room, waiting = self._max_bytes, [(first, 0)]
        while waiting:
            file, depth = waiting.pop()
            if not os.path.isfile(file) or (real := os.path.realpath(file)) in seen:
                continue
            try:
                if (size := file.stat().st_size) > room:
                    subject = f"with it, {first.name} is" if depth else "it is"
                    warn(f"{file} is left out: {subject} over {self._max_bytes:,} bytes (limits.instruction_bytes).")
                elif depth > self._max_depth:
                    warn(f"{file} is left out: imports go {self._max_depth} deep at most (limits.import_depth).")
                elif not self._is_shareable(Path(real), from_user, depth):
                    how = f"{first} imports it from" if depth else "it links"
                    warn(f"{file} is left out: {how} outside the project, or to a file that may not be read.")
                elif "\0" in (text := readable(file.read_bytes()).strip()) and depth:
                    warn(f"{file} is left out: it is not text.")
                elif text:
                    if rule_base and not depth:
                        patterns, text = split_rule(text)
                        if not (text and self._applies(file, patterns, rule_base)):
                            return
                    if (copy := f"{file.parent}\0{text}") in seen:  # CLAUDE.md is often a copy of AGENTS.md
                        continue
                    seen.update((real, copy))
                    room -= size
                    yield file, text
                    paths = (file.parent / os.path.expanduser(name) for name in reversed(imported_names(text)))
                    waiting += [(Path(os.path.normpath(path)), depth + 1) for path in paths]
            except OSError as error:
                warn(f"{file} is left out: {error.strerror}.")

    def _is_shareable(self, real: Path, from_user: bool, depth: int) -> bool:
        if from_user:
            return not depth or self._may_read(real) or (real.is_relative_to(self._home) and real.suffix == ".md")
        inside = real.is_relative_to(self._top) and ".git" not in str(real.relative_to(self._top)).lower().split("/")
        return inside and self._may_read(real)


def _instruction_files(folder: Path) -> list[Path]:
    beside = [*_named(folder / CLAUDE_FOLDER, ("claude.md",)), *_named(folder, ("claude.local.md",))]
    named = _named(folder, NAMES)
    own = [file for file in named if file.name.lower() == NAMES[0]]
    return [*(own or named), *beside]


def _named(folder: Path, wanted: tuple[str, ...]) -> list[Path]:
    names = sorted(os.listdir(folder), reverse=True) if os.path.isdir(folder) and os.access(folder, os.R_OK) else []
    found = {name.lower(): folder / name for name in names if name.lower() in wanted}  # upper case wins a tie
    return [found[name] for name in wanted if name in found and found[name].is_file()]


_FENCE = lazy_pattern(r"[ \t>]*(`{3,}|~{3,})(.*)")
_SPAN = lazy_pattern(r"(?<!`)(`++)[^\n]{1,2000}?(?<!`)\1(?!`)")
_IMPORT = lazy_pattern(r"(?<![^\s(])@((?:\\ |[^\s\0]){1,1000})")


@lru_cache(maxsize=64)  # the same texts come before every step
def imported_names(text: str) -> tuple[str, ...]:
    """The `@name` imports outside code. A name may turn out to be a user's handle or a package, and not a file."""
    names: list[str] = []
    fence = ""
    for line in text.split("\n"):
        mark = _FENCE.match(line)
        if fence:
            fence = "" if mark and mark[1].startswith(fence) and not mark[2].strip() else fence
        elif mark and "`" not in mark[2]:
            fence = mark[1]
        elif "@" in line:
            names += _IMPORT.findall(_SPAN.sub(" ", line))
    return tuple(dict.fromkeys(name.replace("\\ ", " ").partition("#")[0].rstrip(".,;:!?)") for name in names))
