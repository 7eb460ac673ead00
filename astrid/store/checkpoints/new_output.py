"""A shortcut for installs and builds, which create tens of thousands of files while every microsecond adds up.

In a folder of build output that a step has just created, there is nothing to save and no link to resolve. So only the
names are noted, and their rows are written in one go later.
"""

from astrid.store.checkpoints.places import Place


class NewOutput:
    """One step's."""

    def __init__(self) -> None:
        self.folders: dict[str, Place] = {}  # by real path
        self.paths: dict[str, Place] = {}  # announced in those folders, and not yet recorded

    def note(self, path: str, is_folder: bool) -> bool:
        """Whether the shortcut covers creating or opening this path, which is as the program wrote it."""
        parent, _, name = path.rpartition("/")
        if (place := self.folders.get(parent)) is None or name in ("", ".", ".."):
            return False
        self.paths[path] = place
        if is_folder:
            self.folders[path] = place
        return True
