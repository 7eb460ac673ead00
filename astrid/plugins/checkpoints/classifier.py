"""What kind of path something is: source, build output, git's own data, or ignored by a `.gitignore` file."""

import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from astrid.guard.sandbox.paths import within
from astrid.protocol.text import Encoding
from astrid.util.files import CACHES
from astrid.util.patterns import lazy_pattern

IGNORE_FILE = ".gitignore"
_MAX_BYTES = 1_000_000

_CHARACTER = rb"\\.|[^\]\\]"  # inside brackets
_RANGE_END = rb"(?:-(?:%b))?" % _CHARACTER
_GLOB_TOKEN = lazy_pattern(
    rb"(?P<folders>(?<![^/])(?:\*{2,}/)+)|(?P<everything>(?<![^/])\*{2,}\Z)|(?P<star>\*+)|(?P<any>\?)"
    rb"|\[(?P<negated>[!^]?+)(?P<members>(?:\]%b)?+(?:\[:[^\]]*:\]|(?:%b)%b)*+)\]|(?P<literal>\\.|[^\[\\])|."
    % (_RANGE_END, _CHARACTER, _RANGE_END),
    re.DOTALL,
)
_WILDCARDS = {"folders": rb"(?:[^/]+/)*", "everything": rb".+", "star": rb"[^/]*", "any": rb"[^/]"}
_BRACKET_MEMBER = lazy_pattern(rb"\[:([^\]]*):\]|\\?(.)(?:-\\?(.))?", re.DOTALL)
_POSIX_CLASSES = {
    b"alnum": rb"0-9A-Za-z",
    b"alpha": rb"A-Za-z",
    b"blank": rb" \t",
    b"cntrl": rb"\x00-\x1f\x7f",
    b"digit": rb"0-9",
    b"graph": rb"!-~",
    b"lower": rb"a-z",
    b"print": rb" -~",
    b"punct": rb"!-/:-@\[-`{-~",
    b"space": rb" \t\n\r",
    b"upper": rb"A-Z",
    b"xdigit": rb"0-9A-Fa-f",
}


class IgnorePattern(NamedTuple):
    """One line of a `.gitignore` file."""

    line: bytes
    regex: re.Pattern[bytes]
    start: int  # in an absolute path, where the part below the file's folder begins
    ignores: bool  # False for a line that starts with `!`
    folders_only: bool


class IgnoreRules(NamedTuple):
    """The patterns that apply to the entries of one folder."""

    patterns: tuple[IgnorePattern, ...] = ()  # the first that matches decides

    @classmethod
    def above(cls, root: str) -> "IgnoreRules":
        """The rules that `root` inherits from the folders between it and the top of its repository."""
        rules = cls()
        parents = Path(root).parents
        top = next((depth for depth, parent in enumerate(parents) if os.path.lexists(parent / ".git")), -1)
        for parent in reversed(parents[: top + 1]):
            rules = rules.inside(str(parent), [IGNORE_FILE])
        return rules

    def inside(self, folder: str, names: list[str]) -> "IgnoreRules":
        inherited = IgnoreRules() if ".git" in names else self
        if IGNORE_FILE not in names:
            return inherited
        return IgnoreRules((*reversed(_read_patterns(folder)), *inherited.patterns))

    def ignores_itself(self, folder: str) -> bool:
        """Whether its own `.gitignore` ignores everything, as in a cache. Call it on the rules inside the folder."""
        own = [pattern for pattern in self.patterns if pattern.start == len(os.fsencode(folder)) + 1]
        return all(pattern.ignores for pattern in own) and any(pattern.line == b"*" for pattern in own)

    def ignores(self, path: str, is_folder: bool) -> bool:
        name = os.fsencode(path)
        for _, regex, start, ignores, folders_only in self.patterns:
            if (is_folder or not folders_only) and regex.fullmatch(name, start):
                return ignores
        return False


def _read_patterns(folder: str) -> list[IgnorePattern]:
    try:  # like git, don't follow a symlink, and don't wait on a pipe
        with open(os.open(os.path.join(folder, IGNORE_FILE), os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            found = os.fstat(file.fileno())
            data = file.read() if stat.S_ISREG(found.st_mode) and found.st_size <= _MAX_BYTES else b""
    except OSError:
        return []
    start, patterns = len(os.fsencode(os.path.join(folder, ""))), []
    for raw in data.removeprefix(Encoding.of(data).mark).split(b"\n"):
        line = raw.rstrip(b"\r").rstrip(b" ")
        if (len(line) - len(line.rstrip(b"\\"))) % 2 and raw[len(line) :].startswith(b" "):
            line += b" "  # a backslash keeps one trailing space
        glob = line.removeprefix(b"!").removesuffix(b"/")
        if not line.startswith(b"#") and (regex := _translate(glob.removeprefix(b"/"))):
            compiled = re.compile(regex if b"/" in glob else rb"(?:.*/)?+" + regex, re.DOTALL)
            patterns.append(IgnorePattern(line, compiled, start, not line.startswith(b"!"), line.endswith(b"/")))
    return patterns


def _translate(glob: bytes) -> bytes:
    """A regular expression for one of git's globs. It is empty if the glob is malformed, which git skips too."""
    parts = []
    for token in _GLOB_TOKEN.finditer(glob):
        if token.lastgroup in _WILDCARDS:
            parts.append(_WILDCARDS[token.lastgroup])
        elif token["literal"]:
            parts.append(re.escape(token["literal"][-1:]))
        elif token["members"] and (members := _translate_members(token["members"])):
            parts.append(b"(?!/)[%b%b]" % (b"^" if token["negated"] else b"", members))
        else:
            return b""
    return b"".join(parts)


def _translate_members(members: bytes) -> bytes:
    """For what stands between brackets. Empty if it names an unknown class."""
    parts = []
    for name, low, high in _BRACKET_MEMBER.findall(members):
        if low:  # git reads a backwards range, such as z-a, as its first character
            parts.append(b"%b-%b" % (re.escape(low), re.escape(max(low, high))))
        elif name in _POSIX_CLASSES:
            parts.append(_POSIX_CLASSES[name])
        else:
            return b""
    return b"".join(parts)


# Build output and dependencies are saved like any file. Their names only decide that they are shown as one line,
# are not merged line by line, and are dropped first when the store is full.
_OUTPUT = CACHES | frozenset(
    ".venv .tox .nox .gradle .next .nuxt .svelte-kit .turbo .parcel-cache .terraform .dart_tool .hypothesis"  # noqa: SIM905
    " node_modules bower_components site-packages".split()
)
_OUTPUT_IF_NEW = frozenset("build _build dist target venv vendor htmlcov coverage".split())  # noqa: SIM905
_OUTPUT_IF_IGNORED = _OUTPUT_IF_NEW | {"out", "obj", "bin", "deps", "Pods", ".cache"}
_INSTALLED_IF_IGNORED = frozenset(["vendor", "deps", "Pods", ".cache"])
_MARKERS = ("CACHEDIR.TAG", "pyvenv.cfg")


class PathCategory(NamedTuple):
    """It decides whether a path's changes are recorded, and how they are summed up."""

    kind: Literal["source", "output", "git", "outside", "private"]
    top: str = ""  # the outermost folder of build output, or the `.git` folder

    @property
    def is_cache(self) -> bool:
        return os.path.basename(self.top) in CACHES


SOURCE, OUTSIDE, PRIVATE = PathCategory("source"), PathCategory("outside"), PathCategory("private")


class PathClassifier:
    """All paths are real and absolute."""

    def __init__(self, roots: Iterable[str], private: Iterable[str], repository: str = "") -> None:
        """`repository` is the work tree around the workspace. Writes there are recorded, but it is never searched."""
        self.roots = list(dict.fromkeys(roots))
        self._trees = [*self.roots, repository] if repository else self.roots
        self._given = {"/": OUTSIDE} | dict.fromkeys(private, PRIVATE) | dict.fromkeys(self._trees, SOURCE)
        self._known = dict(self._given)
        self._created: set[str] = set()

    def clear_cache(self) -> None:
        """A folder may have been replaced since it was classified."""
        self._known = dict(self._given)

    def of(self, path: str) -> PathCategory:
        """The category of a path. The top folder of build output counts as source here, since it may be a file."""
        folder, _, name = path.rpartition("/")
        category = self.inside(folder or "/")
        if category is not SOURCE:
            return SOURCE if path in self.roots else category
        if name == ".git":
            return PathCategory("git", path)
        return PRIVATE if self._known.get(path) is PRIVATE else SOURCE

    def inside(self, folder: str) -> PathCategory:
        """The category of a folder's entries."""
        unknown = []
        while (category := self._known.get(folder or "/")) is None:
            unknown.append(folder)
            folder = folder.rpartition("/")[0]
        for folder in reversed(unknown):
            parent, _, name = folder.rpartition("/")
            if name == ".git" and (category is SOURCE or any(within(root, [parent]) for root in self.roots)):
                category = PathCategory("git", folder)
            elif category is SOURCE and self._is_output(folder, name):
                category = PathCategory("output", folder)
            self._known[folder] = category
        return category

    def installed_in(self, path: str) -> str:
        """The folder of dependencies or caches that it is or lies in. Other build output may be what was asked for."""
        folder = self.of(path).top or path
        name = os.path.basename(folder)
        if name in _OUTPUT or any(os.path.exists(f"{folder}/{it}") for it in _MARKERS):
            return folder
        return folder if name in _INSTALLED_IF_IGNORED and self.is_ignored(folder, is_folder=True) else ""

    def note_created(self, path: str) -> None:
        folder, _, name = path.rpartition("/")
        if name in _OUTPUT_IF_NEW:
            self._created.add(path)
        elif name in _MARKERS and folder not in self._trees and self.inside(folder) is SOURCE:
            self._created.add(folder)
            self.clear_cache()

    def is_ignored(self, path: str, is_folder: bool) -> bool:
        """Whether a `.gitignore` file covers it, or a folder above it."""
        root = next(root for root in self._trees if within(path, [root]))
        rules, folder = IgnoreRules.above(root), root
        for name in os.path.relpath(path, root).split("/"):
            rules = rules.inside(folder, [it for it in (IGNORE_FILE, ".git") if os.path.lexists(f"{folder}/{it}")])
            folder = os.path.join(folder, name)
            if rules.ignores(folder, is_folder or folder != path):
                return True
        return False

    def _is_output(self, folder: str, name: str) -> bool:
        if name in _OUTPUT or folder in self._created or any(os.path.exists(f"{folder}/{it}") for it in _MARKERS):
            return True
        return name in _OUTPUT_IF_IGNORED and self.is_ignored(folder, is_folder=True)
