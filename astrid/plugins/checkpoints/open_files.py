"""Tells whether someone else is writing to a file too, from file leases and inotify events."""

import ctypes
import fcntl
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from astrid.storage import watch

_SET_LEASE = 1024
_MOVES = watch.MOVED_FROM | watch.MOVED_TO | watch.DELETE


class ExpectedEvents(NamedTuple):
    """The inotify events that one announced write will cause."""

    closes: int = 0
    moves: int = 0  # renames and removals
    modifies: bool = False  # without opening the file under this name


@dataclass(eq=False, slots=True)
class WriteCount:
    """The events that are still expected for one file. Any other shows that someone else has written to it."""

    folder_watch: int
    name: str
    closes: int = 0
    moves: int = 0
    modifies: bool = False
    by_others: bool = False

    def expect(self, events: ExpectedEvents) -> None:
        self.closes += events.closes
        self.moves += events.moves
        self.modifies |= events.modifies

    def count_event(self, mask: int) -> None:
        if mask & _MOVES:
            self.moves -= 1
        elif mask & watch.CLOSE_WRITE:
            self.closes -= 1
        elif self.closes <= 0 and not self.modifies:
            self.by_others = True
        self.by_others |= self.closes < 0 or self.moves < 0


class OpenFiles:
    """Who else is writing to a file: whether it is open, and whether it saw unannounced writes. Linux only."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._inotify: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._counts: dict[int, dict[str, WriteCount]] = {}  # by folder watch and name
        self._local: dict[int, bool] = {}

    def has_writer(self, path: str, found: os.stat_result, threads: Iterable[int]) -> bool:
        """The kernel refuses a read lease while anyone has the file open to write.

        Leases need a local disk and a file of one's own. Elsewhere only `threads` are checked.
        """
        if found.st_dev not in self._local:
            self._local[found.st_dev] = watch.is_local(path)
        if self._local[found.st_dev]:
            try:
                descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                try:
                    fcntl.fcntl(descriptor, _SET_LEASE, fcntl.F_RDLCK)
                finally:
                    os.close(descriptor)
                return False
            except BlockingIOError:
                return True
            except OSError:
                pass
        return any(_has_open(thread, path) for thread in threads)

    def start_counting(self, path: str) -> WriteCount | None:
        """None if the folder does not exist yet, or the system has no inotify watch to spare."""
        folder, name = os.path.split(path)
        events = _MOVES | watch.CLOSE_WRITE | watch.MODIFY | watch.EXCLUDE_UNLINKED
        if (number := self._libc.inotify_add_watch(self._inotify, os.fsencode(folder), events)) < 0:
            return None
        self.update_counts()  # earlier events are not this write's
        count = self._counts.setdefault(number, {})[name] = WriteCount(number, name)
        return count

    def stop_counting(self, count: WriteCount) -> None:
        counts = self._counts.get(count.folder_watch, {})
        if counts.get(count.name) is count:
            del counts[count.name]
            if not counts:
                del self._counts[count.folder_watch]
                self._libc.inotify_rm_watch(self._inotify, count.folder_watch)

    def update_counts(self) -> None:
        for number, mask, name in watch.read_events(self._inotify):
            if mask & watch.OVERFLOW:  # events were lost, and anyone's may be among them
                for each in (each for counts in self._counts.values() for each in counts.values()):
                    each.by_others = True
            elif count := self._counts.get(number, {}).get(name):
                count.count_event(mask)


def _has_open(thread: int, path: str) -> bool:
    try:
        return any(os.path.realpath(entry.path) == path for entry in os.scandir(f"/proc/{thread}/fd"))
    except OSError:
        return False
