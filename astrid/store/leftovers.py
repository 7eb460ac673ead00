"""What stays in astrid's home after its sessions have gone. Only what can be made again is swept away."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path

from astrid.config.home import workspace_folder
from astrid.core.errors import SessionBusyError
from astrid.store.sessions import SessionInfo, claim, remove_folder


def sweep(home: Path, remaining: Sequence[SessionInfo], days: int) -> bool:
    """False if the caches had to stay, as an open session may be using any of them. Blocks."""
    before = time.time() - max(days, 1) * 86_400  # a session holds no lock until its first message

    def unused(pattern: str) -> list[Path]:
        return [folder for folder in home.glob(pattern) if folder.stat().st_mtime < before]

    saved = {info.id for info in remaining}
    for folder in unused("sessions/*/"):
        if folder.name not in saved:
            with contextlib.suppress(SessionBusyError), claim(home, folder.name):
                remove_folder(folder)
    try:
        for lock in home.glob("sessions/*/lock"):
            claim(home, lock.parent.name).close()
    except SessionBusyError:
        return False
    used = {workspace_folder(home, Path(info.workspace)) for info in remaining}
    caches = [folder for folder in home.glob("workspaces/*/cache") if folder.parent not in used]
    for folder in (*caches, *unused("workspaces/*/capsules/*/"), *home.glob("cache")):
        remove_folder(folder)
    return True


def only_copies(home: Path) -> list[Path]:
    """What astrid set aside, and never deletes."""
    return sorted([*home.glob("workspaces/*/aside/*/*"), *home.glob("astrid.damaged-*.db")])
