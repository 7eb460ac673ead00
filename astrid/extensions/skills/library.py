"""All the skills and commands that there are now, by name."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct

from astrid.config import toml
from astrid.config.folders import markdown_files, skill_files, stamp
from astrid.config.home import SHARED_FOLDER, claude_home
from astrid.config.trust import COMMAND_FOLDERS, SKILL_FOLDERS, Project
from astrid.core.errors import UsageError
from astrid.extensions.skills.skill import Skill, read_skill


class Source(Struct, frozen=True):
    folder: Path
    commands: bool = False  # else skills
    from_project: bool = False


def standard_sources(home: Path, project: Project) -> list[Source]:
    """Later wins."""
    users = (claude_home(), Path.home() / SHARED_FOLDER, home)
    return [
        *(Source(folder / kind, kind == "commands") for kind in ("commands", "skills") for folder in users),
        *(
            Source(project.root / name, name in COMMAND_FOLDERS, from_project=True)
            for name in (*COMMAND_FOLDERS, *SKILL_FOLDERS)
            if project.owns(name)
        ),
    ]


class Library:
    def __init__(self, home: Path, project: Project, sources: Sequence[Source]) -> None:
        self.current: dict[str, Skill] = {}
        self.folders: tuple[Path, ...] = ()  # real; they hold the skills' own files
        self.problems: list[str] = []
        self.overridden: list[Skill] = []
        self.waiting: list[Path] = []  # for the user's trust
        self._home, self._project, self._sources = home, project, sources
        self._lock = threading.Lock()
        self._stamps: object = None

    def refresh(self, warn: Callable[[str], None]) -> dict[str, Skill]:
        """It reads files, so call it off the event loop."""
        with self._lock:
            files, problems = self._find()
            stamps = [(path, stamp(path)) for path in (self._project.record, *files)], tuple(problems)
            if stamps != self._stamps:
                self._load(self._read(files, problems, warn), files, problems)
                for problem in problems:
                    if problem not in self.problems:
                        warn(f"{problem} It is left out.")
                self.problems, self._stamps = problems, stamps
            return self.current

    def _find(self) -> tuple[dict[Path, Source], list[str]]:
        files: dict[Path, Source] = {}
        problems = []
        for source in self._sources:
            folder, within = source.folder, self._project.root if source.from_project else None
            try:
                found = markdown_files(folder, within) if source.commands else skill_files(folder)
                files |= {path: source for path in found if path.name.lower() != "readme.md"}
            except UsageError as error:
                problems.append(str(error))
        return files, problems

    def _read(self, files: dict[Path, Source], problems: list[str], warn: Callable[[str], None]) -> dict[Path, str]:
        texts = {}
        for path, source in files.items():
            try:
                texts[path] = self._project.read(path) if source.from_project else toml.read_text(path)
            except UsageError as error:
                problems.append(str(error))
        waiting = self._project.unaccepted({path: text for path, text in texts.items() if files[path].from_project})
        if waiting.keys() - {*self.waiting, *self._project.unseen}:
            warn("New or changed skills or commands wait for your trust. Review them with /trust.")
        self.waiting = list(waiting)
        return {path: text for path, text in texts.items() if path not in waiting}

    def _load(self, texts: dict[Path, str], files: dict[Path, Source], problems: list[str]) -> None:
        skills: dict[str, Skill] = {}
        self.overridden = []
        for path, text in texts.items():
            source = files[path]
            try:
                skill = read_skill(path, text, self._home, source.folder if source.commands else None)
            except UsageError as error:
                problems.append(str(error))
                continue
            if (other := skills.get(skill.name)) and other.body != skill.body:
                self.overridden.append(other)
            skills[skill.name] = skill
        own = [skill for skill in skills.values() if skill.folder and not files[skill.path].from_project]
        shelves = {folder.resolve() for folder in {files[skill.path].folder for skill in own}}
        linked = {skill.folder for skill in own if skill.folder and skill.folder.parent not in shelves}
        self.folders = tuple(sorted(shelves | linked))
        self.current = skills
