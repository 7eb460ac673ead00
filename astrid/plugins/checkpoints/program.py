"""A program that the recorder observes: starting it under the filter, and passing its calls by the monitors."""

import contextlib
import errno
import fcntl
import os
import pickle
import shutil
import signal
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from astrid.guard.sandbox import seccomp
from astrid.guard.sandbox.monitor import Ask, Fail, Monitor, WriteCall
from astrid.guard.sandbox.seccomp import READS, Listener, Syscall

# The recorder ends when astrid does, after saving. A file lease that is broken sends SIGIO.
IGNORED_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGIO, signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


@dataclass(eq=False)
class ObservedProgram:
    """One started process and all its descendants."""

    pid: int
    listener: Listener
    steps: list[int] = field(default_factory=list)  # the one that started it, then calls that are using it
    last_calls: dict[int, Syscall] = field(default_factory=dict)  # by thread
    monitors: Sequence[Monitor] = ()
    questions: socket.socket | None = None
    # The calls that wait for astrid, each with the next monitor and whether it fails without an answer.
    asking: dict[int, tuple[Syscall, WriteCall | None, int, bool]] = field(default_factory=dict)

    def passes_monitors(self, call: Syscall, write: WriteCall | None, first: int, is_read: bool) -> bool:
        """False if a monitor has refused the call, or has asked astrid about it."""
        for number, monitor in enumerate(self.monitors[first:], first):
            if is_read and READS.isdisjoint(monitor.syscalls):
                continue
            try:
                verdict = monitor.before(call, write, self.listener)
                if isinstance(verdict, Ask):
                    if self._send(call, verdict):
                        self.asking[call.id] = call, write, number + 1, verdict.required
                    else:
                        verdict = Fail(errno.EIO) if verdict.required else None
            except Exception:  # if a monitor fails, refuse the call
                verdict = Fail(errno.EIO)
            if isinstance(verdict, Fail):
                self.listener.answer(call, verdict.errno)
            if verdict is not None:
                return False
        return True

    def _send(self, call: Syscall, ask: Ask) -> bool:
        with contextlib.suppress(OSError):
            if self.questions:
                return bool(self.questions.send(pickle.dumps((call.id, ask.question)), socket.MSG_DONTWAIT))
        return False


def start_program(
    argv: Sequence[str], cwd: str, environment: Mapping[str, str], files: Mapping[int, int], syscalls: frozenset[str]
) -> ObservedProgram:
    """`files` maps the program's descriptors to ours. Raises `OSError`.

    The recorder starts programs itself, because on many systems a process may only read its descendants' memory.
    """
    with contextlib.ExitStack() as cleanup:
        actions = []
        for theirs, ours in files.items():  # above all the targets, so that placing one cannot overwrite another
            cleanup.callback(os.close, copy := fcntl.fcntl(ours, fcntl.F_DUPFD_CLOEXEC, max(files) + 1))
            actions.append((os.POSIX_SPAWN_DUP2, copy, theirs))
        cleanup.callback(os.chdir, "/")
        os.chdir(cwd)
        path = argv[0] if "/" in argv[0] else shutil.which(argv[0], path=environment.get("PATH", os.defpath))
        if not path:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        spawn = partial(os.posix_spawn, path, list(argv), environment, file_actions=actions, setsid=True)
        pid, listener = seccomp.filtered(partial(spawn, setsigdef=IGNORED_SIGNALS), syscalls)
    return ObservedProgram(pid, listener)
