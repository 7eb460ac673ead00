"""Signals whole process sessions. It runs alone as a script once astrid has died, so it imports none of it."""

import contextlib
import os
import signal
import sys


def groups(session: int) -> set[int]:
    """A session's process groups: its first and, where /proc tells, those that programs like `timeout` make."""
    found = set()
    with contextlib.suppress(OSError):
        os.killpg(session, 0)
        found.add(session)
    for name in os.listdir("/proc") if os.path.isdir("/proc") else ():
        with contextlib.suppress(OSError):
            if name.isdigit() and os.getsid(int(name)) == session:
                found.add(os.getpgid(int(name)))
    return found


def send(session: int, number: signal.Signals) -> None:
    for group in groups(session):
        with contextlib.suppress(OSError):
            os.killpg(group, number)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        send(int(argument), signal.SIGKILL)
