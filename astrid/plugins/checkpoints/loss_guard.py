"""Keeps a source file that could not be saved when a program is about to destroy it, or else refuses the call."""

import os
import stat

from astrid.guard.sandbox.monitor import WriteCall, opening
from astrid.guard.sandbox.paths import within
from astrid.guard.sandbox.seccomp import NAMES, Syscall
from astrid.plugins.checkpoints.change_log import ChangeLog
from astrid.plugins.checkpoints.types import OpenStep, lstat_or_none, pack, stamp, unsaved


class LossGuard:
    def __init__(self, log: ChangeLog, at_risk: dict[tuple[int, int], bytes]) -> None:
        """`at_risk` is the `ChangeRecorder`'s. It goes by inode, so a file stays guarded when it is moved."""
        self._log, self._at_risk = log, at_risk
        self.approved: dict[str, list[str]] = {}  # by call, the paths that the user let it destroy
        self.refused: set[str] = set()  # since the model was last told

    def allows(self, step: OpenStep, write: WriteCall, call: Syscall | None) -> bool:
        """Call it after the write has been recorded. A command outside the sandbox is never refused."""
        if not (self._at_risk and (found := lstat_or_none(write.path)) and stat.S_ISREG(found.st_mode)):
            return True
        inode, unlinks = (found.st_dev, found.st_ino), write.operation in ("remove", "rename")
        if inode not in self._at_risk or not (unlinks or _may_overwrite(write, call)):
            return True
        if self._at_risk[inode] == stamp(found) and self._log.keep_large(write.path, found, by_link=unlinks):
            if unlinks:  # it stays at risk, as the link shares its content with any other name
                return True
        elif not (unlinks or _truncates(call)):  # such as a database's update, which is ordinary work
            return True
        elif step.sandboxed and not (
            within(write.path, self.approved.get(step.call_id, ())) or self._is_the_agents(found)
        ):
            self.refused.add(write.path)
            return False
        del self._at_risk[inode]
        return True

    def _is_the_agents(self, found: os.stat_result) -> bool:
        """Whether an earlier turn created it, and the agent was the last to write to it."""
        query = self._log.store.query
        if not query("SELECT 1 FROM changes WHERE new = ? AND source = 'command'", (pack(unsaved(found)),)).fetchone():
            return False
        # A packed state is 3 bytes and then the stamp, which starts with the inode. Build output is left out, as its
        # inodes are soon used again.
        first_change = (
            "SELECT old IS NULL AND kind != 'restore' FROM changes JOIN steps ON step = steps.id"
            " WHERE ?1 IN (substr(old, 4, length(?1)), substr(new, 4, length(?1))) AND depth IS NULL"
            " ORDER BY changes.id"
        )
        first = query(first_change, (b"%d " % found.st_ino,)).fetchone()
        return bool(first and first[0])


def _truncates(call: Syscall | None) -> bool:
    try:
        opened = call and opening(call)
    except OSError:  # the program has been killed
        return False
    return not opened or bool(opened.flags & os.O_TRUNC)


def _may_overwrite(write: WriteCall, call: Syscall | None) -> bool:
    """Appending loses nothing, and nor does a change of mode or time."""
    if not call:
        return write.operation == "open"
    try:
        opened = opening(call)
    except OSError:  # the program has been killed
        return False
    if opened:
        return not opened.flags & os.O_EXCL and opened.flags & (os.O_APPEND | os.O_TRUNC) != os.O_APPEND
    return NAMES[call.number] in ("creat", "truncate", "ftruncate")
