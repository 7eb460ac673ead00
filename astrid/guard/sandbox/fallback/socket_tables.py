"""Which sockets would receive what is sent to an address, from the kernel's tables in /proc/net. See proc_net(5)."""

import contextlib
import struct
from collections.abc import Iterator

_MAPPED = bytes(10) + b"\xff\xff"
_ACCEPTS, _DATAGRAM = b"00010000", b"0002"


def udp_sockets(host: bytes, port: int) -> set[int]:
    """Their inodes. `host` is in IPv6's form."""
    wildcards = (bytes(16), _MAPPED + bytes(4)) if host.startswith(_MAPPED) else (bytes(16),)
    found = (*_bound("udp", port), *_bound("udp6", port))
    return {inode for address, inode in found if address in (host, *wildcards)}


def abstract_sockets(name: bytes) -> set[int]:
    """Their inodes. `name` lacks the leading NUL."""
    ending = b"@" + name.replace(b"\0", b"@") + b"\n"
    with open("/proc/net/unix", "rb") as table:
        rows = [line.split(None, 7) for line in table if line.endswith(b" " + ending)]
    return {int(row[6]) for row in rows if row[7:] == [ending] and (row[3] == _ACCEPTS or row[4] == _DATAGRAM)}


def _bound(table: str, port: int) -> Iterator[tuple[bytes, int]]:
    ending = b":%04X" % port
    with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{table}", "rb") as rows:  # IPv6 may be turned off
        next(rows)
        for row in map(bytes.split, rows):
            if row[1].endswith(ending):
                words = [int(row[1][start : start + 8], 16) for start in range(0, len(row[1]) - len(ending), 8)]
                address = struct.pack(f"{len(words)}I", *words)
                yield _MAPPED + address if len(words) == 1 else address, int(row[9])
