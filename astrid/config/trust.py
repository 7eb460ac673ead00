"""A project's own configuration, which counts only once the user has seen and trusted its exact contents.

Trust also covers the scripts that hooks and MCP servers name, because those run without asking, and Claude Code's
settings files, which are read in place. In a subfolder, the configuration at the repository's root counts too.
"""

import contextlib
import hashlib
import json
import os
import shlex
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from astrid.config import toml
from astrid.config.files import for_trust, markdown_files, parse_json, skill_files
from astrid.config.home import CLAUDE_FOLDER, PROJECT_FOLDER, SHARED_FOLDER, claude_home, workspace_folder
from astrid.protocol.errors import UsageError
from astrid.util.files import write_atomically
from astrid.util.patterns import lazy_pattern

CLAUDE_SETTINGS = (f"{CLAUDE_FOLDER}/settings.json", f"{CLAUDE_FOLDER}/settings.local.json")
MCP_FILE = ".mcp.json"
CONFIG_FILE = f"{PROJECT_FOLDER}/config.toml"
COMMAND_FILES = (CONFIG_FILE, MCP_FILE, *CLAUDE_SETTINGS)  # which start hooks and servers
FILES = (CONFIG_FILE, f"{PROJECT_FOLDER}/spark.toml", MCP_FILE, *CLAUDE_SETTINGS)
THEMES = f"{PROJECT_FOLDER}/themes"  # colours can hide text, so these need trust too
CAPSULES = f"{PROJECT_FOLDER}/capsules"
AGENT_FOLDERS = (f"{CLAUDE_FOLDER}/agents", f"{PROJECT_FOLDER}/agents")
COMMAND_FOLDERS = tuple(f"{folder}/commands" for folder in (CLAUDE_FOLDER, SHARED_FOLDER, PROJECT_FOLDER))
SKILL_FOLDERS = tuple(f"{folder}/skills" for folder in (CLAUDE_FOLDER, SHARED_FOLDER, PROJECT_FOLDER))
FOLDERS = (*AGENT_FOLDERS, *COMMAND_FOLDERS, *SKILL_FOLDERS)  # of Markdown files, which may change while astrid runs
_SCRIPT_SUFFIXES = (
    ".sh", ".bash", ".zsh", ".py", ".js", ".mjs", ".cjs", ".ts", ".mts", ".rb", ".pl", ".php", ".jq", ".awk",
)  # fmt: skip
_INTERPRETER = lazy_pattern(r"(ba|z|da)?sh|source|\.|python[\d.]*|node|deno|bun|tsx|ruby|perl|php")
_ROOT = lazy_pattern(r"^\$(CLAUDE_PROJECT_DIR|PWD|\{(CLAUDE_PROJECT_DIR|PWD)[^}]*\})")
_TOP = lazy_pattern(r"(\$\(|`)\s*git rev-parse --show-toplevel[^)`]*[)`]|\$\(pwd\)")
_INDIRECT = lazy_pattern(r"[$`*].*/|/.*[$`*]|^(npm|npx|pnpm|yarn|make|just|pytest|tox|cargo|go|eval)$")


class Project:
    """`FILES` are read once, so that what takes effect is what the user reviewed.

    The files in `FOLDERS` may change during a session, so whoever reads one checks it with `unaccepted`.
    """

    def __init__(self, root: Path, home: Path, *, trust: bool = False) -> None:
        self.root = root
        self.folder = root / PROJECT_FOLDER
        self.top = _configured_top(root) or root
        self.roots = tuple(dict.fromkeys((self.top, root)))  # where configuration lies. The later wins
        self.records = {place: workspace_folder(home, place) / "trusted.json" for place in self.roots}
        self.record = self.records[root]
        self._trust, self._home = trust, home
        self._owned: dict[Path, bool] = {}  # by folder, as resolving links is much of the cost of a start
        files = (*self.paths(*COMMAND_FILES), *(root / name for name in FILES if self._owns(root / name)))
        self._texts = {path: toml.read_text(path) for path in dict.fromkeys(files)}
        self.themes = [path for folder in self.paths(THEMES) for path in toml.files_in(folder)]
        for path in self.themes:
            with contextlib.suppress(UsageError):
                self._texts[path] = self.read(path)
        self.capsules = [path for folder in self.paths(CAPSULES) for path in sorted(folder.glob("[!.]*/"))]
        for path in self.capsules:
            with contextlib.suppress(UsageError):
                self._texts[path] = for_trust(self.inside(path), home)
        self.commands = self._commands()
        self._texts |= self._scripts()
        self.unseen = self.pending()
        self.trusted = not self.unseen  # all of it
        self._waiting = set(self.unseen)

    def trusts(self, path: Path) -> bool:
        """Whether one of `FILES` or a theme was trusted at the start, even if other files were not."""
        return self.trusted or (bool(self.text(path).strip()) and path not in self._waiting)

    def text(self, path: Path) -> str:
        return self._texts.get(path, "")

    def paths(self, *names: str) -> list[Path]:
        """Where the project would keep these files or folders, at the repository's root first."""
        return [place / name for place in self.roots for name in names if self._owns(place / name)]

    def root_of(self, settings_file: Path | str) -> Path:
        """The folder from which the relative paths and the commands in a settings file start."""
        return self.top if any(Path(settings_file) == self.top / name for name in COMMAND_FILES) else self.root

    def in_workspace(self, path: Path, workspace: Path) -> Path:
        """The same place in the tree of this workspace, which may be a worktree."""
        return Path(os.path.normpath(workspace / os.path.relpath(path, self.root)))

    def _owns(self, path: Path) -> bool:
        """False if this is the user's own configuration, as when astrid is started in the home folder."""
        if (folder := path.parent) not in self._owned:
            real, users = Path(os.path.realpath(folder)), (claude_home(), Path.home().resolve() / SHARED_FOLDER)
            self._owned[folder] = not (real.is_relative_to(self._home) or real in users)
        return self._owned[folder]

    def read(self, path: Path) -> str:
        """The current text of a file in one of `FOLDERS`."""
        return toml.read_text(self.inside(path))

    def inside(self, path: Path) -> Path:
        if not Path(os.path.realpath(path)).is_relative_to(self.top.resolve()):
            raise UsageError(f"{path}: it links outside the project. Put a copy in its place.")
        return path

    def pending(self) -> dict[Path, str]:
        """The files that are not trusted now. One that cannot be read is left for its reader to report."""
        texts = self._texts | self._scripts()
        for folder in self.paths(*FOLDERS):
            with contextlib.suppress(UsageError):
                for path in skill_files(folder) if folder.name == "skills" else markdown_files(folder, self.top):
                    with contextlib.suppress(UsageError):
                        texts[path] = self.read(path)
        return self.unaccepted(texts)

    def unaccepted(self, texts: Mapping[Path, str]) -> dict[Path, str]:
        if self._trust:
            return {}
        accepted = self._accepted()
        return {path: text for path, text in texts.items() if text.strip() and accepted.get(str(path)) != _digest(text)}

    def accept(self, texts: Mapping[Path, str] | None = None) -> None:
        """Trust these contents, or else those in `unseen`."""
        seen = self.unseen if texts is None else texts
        for place, record in self.records.items():  # what is trusted at the root is so in each of its subfolders
            here = (path for path in seen if place == (self.root if path.is_relative_to(self.root) else self.top))
            if digests := {str(path): _digest(seen[path]) for path in here}:
                write_atomically(record, json.dumps(_read_record(record) | digests).encode(), 0o600)

    def keep_trusted(self, path: Path, before: str, after: str) -> None:
        """A change that the user approved keeps a trusted file trusted."""
        if self._accepted().get(str(path)) == _digest(before):
            self.accept({path: after})

    def changed_script(self, command: str, workspace: Path) -> Path | None:
        """A script in this command that differs from the trusted one, here or in the worktree where it runs."""
        accepted, scripts = self._accepted(), self._scripts()
        known, top = self._known(), self.in_workspace(self.top, workspace)
        for path in scripts.keys() & {it for place in self.roots for it in scripts_named(command, place, known)}:
            name = Path(os.path.relpath(path, self.root))
            for text in {scripts[path], _reviewed_text(self.in_workspace(path, workspace), top) or scripts[path]}:
                if text and _digest(text) != accepted.get(str(path)) and not (self._trust and text == self.text(path)):
                    return name
        return None

    def unpinned(self, path: Path) -> list[str]:
        """The commands in this file that may run files which trust does not cover."""
        return [it for it in self.commands.get(str(path), ()) if not _is_pinned(it, self.root_of(path))]

    def _commands(self) -> dict[str, list[str]]:
        """By settings file. The user's own count too, except in the user's home, where all scripts are theirs."""
        texts = {path: self.text(path) for path in self.paths(*COMMAND_FILES)}
        if not Path.home().resolve().is_relative_to(self.root.resolve()):
            for path in (self._home / "config.toml", claude_home() / "settings.json"):
                with contextlib.suppress(UsageError):
                    texts[path] = toml.read_text(path)
        return {str(path): found for path, text in texts.items() if (found := list(_commands_in(path, text)))}

    def _scripts(self) -> dict[Path, str]:
        """The text of each script that a command names. Emptying or removing a known one counts as a change."""
        known = self._known() if self.commands else set()
        commands = ((command, self.root_of(file)) for file, some in self.commands.items() for command in some)
        paths = {path for command, place in commands for path in scripts_named(command, place, known)}
        texts = {path: _reviewed_text(path, self.top) for path in sorted(paths)}
        for path, text in texts.items():
            if not text.strip():
                texts[path] = "(empty or missing)" if str(path) in known else ""
        return texts

    def _known(self) -> set[str]:
        return {*self._accepted(), *(str(path) for path, text in self._texts.items() if text)}

    def _accepted(self) -> dict[str, str]:
        return {path: digest for record in self.records.values() for path, digest in _read_record(record).items()}


def _read_record(record: Path) -> dict[str, str]:
    try:
        return dict(json.loads(record.read_bytes()))
    except (OSError, ValueError):
        return {}  # the user is asked again


def _configured_top(folder: Path) -> Path | None:
    """The root of the repository, if it has configuration. In a repository of dotfiles, that is the user's own."""
    top = next((place for place in (folder, *folder.parents) if os.path.exists(place / ".git")), folder)
    if top == folder or Path.home().resolve().is_relative_to(top.resolve()):
        return None
    names = (PROJECT_FOLDER, CLAUDE_FOLDER, SHARED_FOLDER, MCP_FILE)
    return top if any(os.path.exists(top / name) for name in names) else None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _commands_in(path: Path, text: str) -> Iterator[str]:
    """The commands of the hooks and servers in a settings file. A broken file has none, and is reported elsewhere."""
    pending: list[object] = []
    with contextlib.suppress(UsageError):
        values = (parse_json if path.suffix == ".json" else toml.parse)(text, path) if "command" in text else {}
        pending += [values] if path.name == MCP_FILE else [values.get("hooks"), values.get("mcp")]
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += node
        elif isinstance(node, dict):
            pending += node.values()
            if isinstance(command := node.get("command"), str):
                args, cwd = node.get("args") or [], node.get("cwd")
                yield server_command(command, args, cwd) if isinstance(args, list) and (args or cwd) else command


def server_command(program: str, args: Iterable[object], cwd: object) -> str:
    """An MCP server's program, arguments and folder as one shell command."""
    command = shlex.join([program, *map(str, args)])
    return f"cd {shlex.quote(str(cwd))} && {command}" if cwd else command


def scripts_named(command: str, root: Path, known: Container[str] = ()) -> list[Path]:
    """The paths in the project that could be scripts or are `known` as such, whether or not they exist."""
    folders, found = [root], set()  # a `cd` may not last, so each folder so far counts
    before, interpreted = "", False
    for word in _words(command, root):
        if before == "cd":
            folders.append(folders[-1] / word)
        module = word.replace(".", "/")
        names = (f"{module}.py", f"{module}/__main__.py") if interpreted and before == "-m" else (word,)
        for path in {Path(os.path.normpath(folder / name)) for folder in folders for name in names}:
            is_program = os.path.isfile(path) and (interpreted or os.access(path, os.X_OK))
            runs = is_program or path.suffix.lower() in _SCRIPT_SUFFIXES or str(path) in known
            if runs and path.is_relative_to(root) and not os.path.isdir(path):
                found.add(path)
        still_options = interpreted and (word.startswith("-") or word == "run")
        before, interpreted = word, still_options or bool(_INTERPRETER.fullmatch(os.path.basename(word)))
    return sorted(found)


def _is_pinned(command: str, root: Path) -> bool:
    """Whether it names its scripts, and neither computes a path nor leaves the choice to a task runner."""
    named = any(map(os.path.isfile, scripts_named(command, root)))
    return named and not any(map(_INDIRECT.search, _words(command, root)))


def _words(command: str, root: Path) -> list[str]:
    command = _TOP.sub("${PWD}", command) if os.path.exists(root / ".git") else command
    lexer = shlex.shlex(command.replace("\0", ""), posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    words: list[str] = []
    with contextlib.suppress(ValueError):
        words.extend(lexer)
    words += [part for word in words if " " in word for part in word.split()]  # as in `sh -c "..."`
    return [_ROOT.sub(lambda _: str(root), word) for word in words]


def _reviewed_text(path: Path, root: Path) -> str:
    """The text that the user is shown for a script, and whose digest is stored when they trust it."""
    if not (real := Path(os.path.realpath(path))).is_relative_to(os.path.realpath(root)):
        return f"(a link to {real})"
    with contextlib.suppress(UsageError):
        if "\0" not in (text := toml.read_text(path)):
            return text
    with contextlib.suppress(OSError), path.open("rb") as file:
        return f"(a program with the SHA-256 {hashlib.file_digest(file, 'sha256').hexdigest()})"
    return "(unreadable)"


class ClaudeSettingsFile(Struct, frozen=True):
    path: Path
    from_project: bool
    values: dict[str, Any]
    problem: str = ""  # why it has no values


def claude_settings(project: Project) -> list[ClaudeSettingsFile]:
    """The user's, then the project's that are trusted. A broken one is left out, and reported at the start."""
    files = settings_files(project)
    return [file for file in files if file.values and (project.trusts(file.path) or not file.from_project)]


def settings_files(project: Project) -> Iterator[ClaudeSettingsFile]:
    """All that exist, trusted or not. One that cannot be read may hold deny rules, so it stops everything."""
    user = claude_home() / "settings.json"
    for path in (user, *project.paths(*CLAUDE_SETTINGS)):
        text = toml.read_text(path) if path is user else project.text(path)
        try:
            if text.strip():
                yield ClaudeSettingsFile(path, path is not user, parse_json(text, path))
        except UsageError as error:
            if "deny" in text:
                raise UsageError(f"{error} Fix it: astrid does not run without its deny rules.") from error
            yield ClaudeSettingsFile(path, path is not user, {}, str(error))
