"""Instruction files: the user's own, then the project's from the repository root down."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from astrid.core.text import readable
from astrid.guard.repository import repository_root

NAMES = ("astrid.md", "agents.md", "claude.md")  # in each folder the first that exists, in any letter case


class Instructions:
    def __init__(self, home: Path, workspace: Path, may_read: Callable[[Path], bool], max_bytes: int) -> None:
        self._user_file = home / "instructions.md"
        self._top = repository_root(workspace) or workspace
        self._may_read = may_read
        self._max_bytes = max_bytes
        self._reached: list[Path] = []
        self._files: dict[Path, Path | None] = {}  # by folder
        self.reach(workspace)

    def reach(self, path: Path) -> None:
        """Work has got to this file or folder, so the instructions on the way there apply."""
        self._reached.append(path)

    def rescan(self) -> None:
        """Look again for files that have appeared."""
        self._reached += self._files
        self._files = {}

    def read(self, warn: Callable[[str], None]) -> dict[Path, str]:
        while self._reached:
            path = self._reached.pop(0)
            for folder in reversed((path, *path.parents)):
                if folder not in self._files and folder.is_relative_to(self._top) and folder.is_dir():
                    self._files[folder] = _instruction_file(folder)
        return dict(self._texts(warn))

    def _texts(self, warn: Callable[[str], None]) -> Iterator[tuple[Path, str]]:
        for file in filter(None, (self._user_file, *self._files.values())):
            try:
                if file.stat().st_size > self._max_bytes:
                    warn(f"{file} is left out: it is over {self._max_bytes:,} bytes (limits.instruction_bytes).")
                elif file != self._user_file and not self._is_shareable(file.resolve()):
                    warn(f"{file} is left out: it links outside the project, or to a file that may not be read.")
                elif text := readable(file.read_bytes()).strip():
                    yield file, text
            except FileNotFoundError:
                continue
            except OSError as error:
                warn(f"{file} is left out: {error.strerror}.")

    def _is_shareable(self, real: Path) -> bool:
        return real.is_relative_to(self._top) and self._may_read(real)


def _instruction_file(folder: Path) -> Path | None:
    names = sorted(os.listdir(folder), reverse=True) if os.access(folder, os.R_OK) else []
    found = {name.lower(): folder / name for name in names if name.lower() in NAMES}  # upper case wins a tie
    return next((found[name] for name in NAMES if name in found and found[name].is_file()), None)
