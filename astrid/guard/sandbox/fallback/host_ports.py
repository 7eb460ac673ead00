"""The ports on which this Mac's own services listen. All of it blocks."""

import errno
import re
import socket
import subprocess

from astrid.guard.sandbox.plan import PROBE_SECONDS

NETSTAT = "/usr/sbin/netstat"
# A row has the protocol, two queues, and the local and remote addresses. An address ends in a dot and the port.
_UNCONNECTED = re.compile(rb"^(?:tcp|udp)\d* +\d+ +\d+ +\S+\.(\d+) +\*\.\*", re.MULTILINE)


def ports_in_use() -> set[int] | None:
    """None if that cannot be told. Every Mac has some, so an empty list means that it was withheld."""
    try:
        done = subprocess.run([NETSTAT, "-an"], stdin=subprocess.DEVNULL, capture_output=True, timeout=PROBE_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return set(map(int, _UNCONNECTED.findall(done.stdout))) or None


def is_taken(port: int) -> bool:
    for family, host in ((socket.AF_INET, "0.0.0.0"), (socket.AF_INET6, "::")):
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            try:
                with socket.socket(family, kind) as trial:
                    trial.bind((host, port))
            except OSError as error:
                if error.errno != errno.EAFNOSUPPORT:
                    return True
    return False
