"""The lesser sandbox on Linux. Landlock can only grant, so all that lies in a granted folder is granted too."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence

from astrid.core.effects import Confinement
from astrid.guard.sandbox.fallback import restrict
from astrid.guard.sandbox.plan import Plan, UnavailableError, probe, within

_DEVICES = ("w/dev/null", "w/dev/zero", "w/dev/full", "r/dev/random", "r/dev/urandom", "r/proc")


class Landlock:
    name = "Landlock"
    confinement: Confinement = "partial"
    advice = ""
    remaps_temp = False

    def __init__(self, trial: Plan, private: Sequence[str]) -> None:
        if restrict.version() < restrict.TRUNCATE_VERSION or os.uname().machine not in restrict.MACHINES:
            raise UnavailableError("Landlock needs Linux 6.2 or later, on x86-64 or ARM64")
        self._private = private
        probe(self.wrap(trial, ["/bin/sh", "-c", ":"], "/"))

    def wrap(self, plan: Plan, argv: Sequence[str], cwd: str) -> list[str]:
        holes = [path for path in self._private if path in plan.rights]
        granted = [(path, right[0]) for path, right in plan.rights.items() if right in ("read", "write")]
        rules = [rule for path, letter in granted for rule in _around(path, letter, holes)]
        kind = "online" if plan.access == "network" else "offline"
        return [*_script(), kind, *_DEVICES, f"w{plan.temp}", *rules, "--", *argv]

    def close(self) -> None:
        """It holds nothing between commands."""


def without_abstract_sockets() -> list[str]:
    """What to put before an argv. Empty where the kernel is too old."""
    return [*_script(), "abstract", "--"] if restrict.version() >= restrict.SCOPES_VERSION else []


def _script() -> list[str]:
    return [os.path.realpath(sys.executable), "-I", "-S", restrict.__file__]


def _around(path: str, letter: str, holes: list[str]) -> Iterator[str]:
    """Rules for all of `path` but the holes in it, entry by entry."""
    inside = [hole for hole in holes if within(hole, [path])]
    if not inside:
        yield letter + path
    elif path not in inside:
        yield "l" + path
        with contextlib.suppress(OSError), os.scandir(path) as entries:
            for entry in entries:
                if not entry.is_symlink():
                    yield from _around(entry.path, letter, inside)
