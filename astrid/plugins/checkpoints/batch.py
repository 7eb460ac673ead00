"""Writes a set of files, all or none. The recorder does this for a merge, as it finishes even if astrid is killed."""

import os
import stat
from functools import partial
from pathlib import Path
from typing import NamedTuple

from astrid.protocol.errors import AstridError
from astrid.util.files import FileWriter


class FileContent(NamedTuple):
    mode: int  # with its type
    data: bytes  # of a link, its target


class TreeChange(NamedTuple):
    path: str
    before: FileContent | None
    after: FileContent | None


class NotWrittenError(AstridError):
    """Every file is as it was before."""


def is_file_or_link(path: Path) -> bool:
    """False if a link leads to it."""
    return os.path.realpath(path.parent) == str(path.parent) and (os.path.islink(path) or os.path.isfile(path))


def read_content(path: Path) -> FileContent | None:
    if not is_file_or_link(path):
        return None
    if path.is_symlink():
        return FileContent(stat.S_IFLNK, os.readlink(bytes(path)))
    return FileContent(path.lstat().st_mode, path.read_bytes())


def write_changes(changes: list[TreeChange], top: Path) -> None:
    """Deletions come first, as a file may take the place of a folder, or a folder that of a file."""

    def require_unchanged(change: TreeChange) -> None:
        if read_content(top / change.path) != change.before:
            raise NotWrittenError(f"{change.path} changed after the preview.")

    try:
        with FileWriter(backups=True) as writer:
            for change in sorted(changes, key=lambda change: bool(change.after)):
                (_, before, after), place = change, top / change.path
                require_unchanged(change)
                if not after or (not before and place.is_dir()):
                    writer.remove(place)
                if after:
                    exact, check = bool(before and stat.S_ISREG(before.mode)), partial(require_unchanged, change)
                    writer.write(place, [after.data], after.mode, exact_mode=exact, check=check)
    except OSError as error:
        raise NotWrittenError(f"{str(error).rstrip('.')}.") from error
