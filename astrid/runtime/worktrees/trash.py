"""Deleting without the wait: a checkout of 100,000 files can take a minute to unlink."""

import subprocess
import tempfile
import threading
from pathlib import Path
from subprocess import DEVNULL

_DELETE = ("/bin/sh", "-c", 'command -p rm -rf -- "$@"', "sh")  # the system's rm, whatever PATH holds
_WAIT_SECONDS = 0.5


def throw_away(paths: list[Path], trash: Path) -> None:
    """They are out of the way at once. A process that may outlast astrid deletes them, and any earlier leftovers."""
    trash.mkdir(exist_ok=True)
    heap = Path(tempfile.mkdtemp(dir=trash))
    try:
        for path in paths:
            path.rename(heap / path.name)
    finally:
        argv = [*_DELETE, *map(str, trash.iterdir())]
        process = subprocess.Popen(argv, cwd="/", stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)
        reaper = threading.Thread(target=process.wait, daemon=True)
        reaper.start()
        reaper.join(_WAIT_SECONDS)
