"""Waits for a change to any of some files and folders, which need not exist yet."""

import asyncio
import contextlib
import ctypes
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from astrid.config.files import stamp
from astrid.storage import watch

POLL_SECONDS = 2  # where there is no inotify
SETTLE_SECONDS = 0.2  # an editor saves in several steps, and `git pull` changes several files
_EVENTS = watch.CLOSE_WRITE | watch.MOVED_FROM | watch.MOVED_TO | watch.CREATE | watch.DELETE | watch.ATTRIB


class FileWatch(contextlib.AbstractContextManager["FileWatch"]):
    """Covers the changes from when it was made. Making one blocks."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths = list(paths)
        self._stamps = self._read_stamps()
        self._names: dict[int, set[str]] = {}  # by watched folder, the entries that matter. "" stands for all
        libc = ctypes.CDLL(None)
        self._fd: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if sys.platform == "linux" else -1
        for folder, name in self._places() if self._fd >= 0 else ():
            self._names.setdefault(libc.inotify_add_watch(self._fd, os.fsencode(folder), _EVENTS), set()).add(name)

    def __exit__(self, *_: object) -> None:
        if self._fd >= 0:
            os.close(self._fd)

    async def changed(self) -> None:
        if self._fd < 0 or -1 in self._names:
            while await asyncio.to_thread(self._read_stamps) == self._stamps:
                await asyncio.sleep(POLL_SECONDS)
        else:
            await self._notified()
        await asyncio.sleep(SETTLE_SECONDS)

    async def _notified(self) -> None:
        changed, loop = asyncio.Event(), asyncio.get_running_loop()

        def read() -> None:
            for folder, mask, name in watch.read_events(self._fd):
                if mask & (watch.OVERFLOW | watch.IGNORED) or self._names.get(folder, set()) & {name, ""}:
                    changed.set()

        loop.add_reader(self._fd, read)
        try:
            await changed.wait()
        finally:
            loop.remove_reader(self._fd)

    def _read_stamps(self) -> dict[Path, object]:
        return {path: stamp(path) for path in self._entries()}

    def _entries(self) -> Iterator[Path]:
        """The paths and all that is below them. Links are followed, as dotfiles are often kept elsewhere."""
        waiting, seen = list(self._paths), set()
        while waiting:
            yield (path := waiting.pop())
            if (real := Path(os.path.realpath(path))) not in seen:
                seen.add(real)
                yield real
                with contextlib.suppress(OSError):
                    waiting += [real / name for name in os.listdir(real) if not name.startswith(".")]

    def _places(self) -> Iterator[tuple[Path, str]]:
        for path in self._stamps:
            if os.path.isdir(path):
                yield path, ""
            while not os.path.isdir(path.parent):
                path = path.parent
            yield path.parent, path.name
