"""The sandbox on macOS. In a profile the last rule that matches wins."""

from collections.abc import Sequence

from astrid.core.effects import Confinement
from astrid.guard.sandbox.plan import Plan, probe

PROGRAM = "/usr/bin/sandbox-exec"
_BASE = """(version 1)
(deny default)
(allow process-exec process-fork sysctl-read pseudo-tty ipc-posix-sem ipc-posix-shm file-read-metadata)
(allow signal process-info* (target same-sandbox))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))
(allow file-read* (literal "/") (literal "/dev/random") (literal "/dev/urandom"))
(allow file-read* file-write-data file-ioctl
  (literal "/dev/null") (literal "/dev/zero") (literal "/dev/ptmx") (subpath "/dev/fd"))"""
_ONLINE = """(allow system-socket)
(allow network-outbound (remote ip "*:*") (literal "/private/var/run/mDNSResponder"))
(allow network-bind network-inbound (local ip "*:*"))
(allow mach-lookup (global-name "com.apple.trustd.agent") (global-name "com.apple.SystemConfiguration.configd")
  (global-name "com.apple.SystemConfiguration.DNSConfiguration") (global-name "com.apple.networkd"))"""
_RULES = {
    "write": "(allow file-read* file-write* (subpath {0}))",
    "read": "(allow file-read* (subpath {0}))\n(deny file-write* (subpath {0}))",
    "masked": "(deny file-read-data file-write* (literal {0}))",
    "hidden": "(deny file-read-data file-write* (subpath {0}))",
    "pinned": "(deny file-write-unlink (literal {0}))",
}


class Seatbelt:
    name = "Seatbelt"
    confinement: Confinement = "full"
    advice = ""
    remaps_temp = False

    def __init__(self, trial: Plan) -> None:
        probe(self.wrap(trial, ["/bin/sh", "-c", ":"], "/"))

    def wrap(self, plan: Plan, argv: Sequence[str], cwd: str) -> list[str]:
        return [PROGRAM, *arguments(plan), "--", *argv]

    def close(self) -> None:
        """It holds nothing between commands."""


def arguments(plan: Plan) -> list[str]:
    """The profile and its parameters. Paths are passed as parameters, so that no name can be read as a rule."""
    pins = sorted(pin for holder, inside in plan.pins().items() for pin in (holder, *inside))
    entries = [*sorted({**plan.rights, plan.temp: "write"}.items()), *((pin, "pinned") for pin in pins)]
    rules = [_RULES[right].format(f'(param "P{number}")') for number, (_, right) in enumerate(entries)]
    profile = "\n".join([_BASE, *([_ONLINE] if plan.access == "network" else []), *rules])
    return ["-p", profile, *(f"-DP{number}={path}" for number, (path, _) in enumerate(entries))]
