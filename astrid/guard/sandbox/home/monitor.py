"""Under Landlock, gives a program the copy without credentials when it opens a settings file in the real home folder.

Tools such as yarn look for settings in every folder above the workspace, whatever HOME says, and stop at one that they
cannot read. A race gains a command nothing, as Landlock keeps the real file closed.
"""

import os

from astrid.guard.sandbox.fallback.calls import give, opening
from astrid.store.checkpoints.monitor import Answered, Monitor
from astrid.store.checkpoints.seccomp import Listener, Syscall
from astrid.store.checkpoints.syscalls import Write


class SettingsMonitor(Monitor):
    syscalls = frozenset({"read by path"})

    def __init__(self, copies: dict[str, str]) -> None:
        self._copies = copies

    def before(self, call: Syscall, write: Write | None, listener: Listener) -> Answered | None:
        try:
            opened = None if write else opening(call)
            if not (opened and (copy := self._copies.get(call.read_path(opened.address)))):
                return None
            descriptor = os.open(copy, os.O_RDONLY)
        except OSError:  # left to itself, the call meets Landlock
            return None
        try:
            return give(listener, call, descriptor, opened.flags)
        finally:
            os.close(descriptor)
