"""Confines itself with Landlock and seccomp, then becomes the command. It runs as a script, and imports no astrid.

Its arguments are the kind of limit, then paths that each start with r (read), w (write) or l (list), `--`, and argv.
"""

import ctypes
import errno
import os
import signal
import struct
import sys

# From <linux/landlock.h>.
CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
EXECUTE, WRITE_FILE, READ_FILE, READ_DIR, TRUNCATE = 1, 2, 4, 8, 1 << 14
EVERYTHING = (1 << 15) - 1
RIGHTS = {"l": READ_DIR, "r": EXECUTE | READ_FILE | READ_DIR, "w": EVERYTHING}
ABSTRACT_SOCKETS, SIGNALS = 1, 2
TRUNCATE_VERSION, SCOPES_VERSION = 3, 6
# By machine: its audit number, and those of the calls `socket` and `socketpair`.
MACHINES = {"x86_64": (0xC000003E, 41, 53), "aarch64": (0xC00000B7, 198, 199)}
IO_URING_SETUP, X32_CALLS, AF_UNIX, SOCK_STREAM, SOCK_SEQPACKET = 425, 0x40000000, 1, 1, 5
SET_SECCOMP, NO_NEW_PRIVILEGES = 22, 38

libc = ctypes.CDLL(None, use_errno=True)


def version() -> int:
    """Of the kernel's Landlock, or -1."""
    return int(libc.syscall(CREATE_RULESET, None, ctypes.c_size_t(0), 1))


def call(function: str, *arguments: int | bytes) -> int:
    result = int(libc[function](*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)))
    if result < 0:
        sys.exit(f"The sandbox did not start: {function}: {os.strerror(ctypes.get_errno())}")
    return result


def restrict(rules: list[str], scopes: int) -> None:
    handled = struct.pack("QQQ", EVERYTHING if rules else 0, 0, scopes if version() >= SCOPES_VERSION else 0)
    ruleset = call("syscall", CREATE_RULESET, handled, len(handled), 0)
    for rule in rules:
        try:
            place = os.open(rule[1:], getattr(os, "O_PATH", 0))
        except OSError:
            continue
        possible = EVERYTHING if os.path.isdir(place) else EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE
        call("syscall", ADD_RULE, ruleset, 1, struct.pack("=Qi", RIGHTS[rule[0]] & possible, place), 0)
        os.close(place)
    call("syscall", RESTRICT_SELF, ruleset, 0)


def refuse_sockets(online: bool) -> None:
    """Landlock knows nothing of UDP or of sockets in the file system, so these are refused at their making."""
    machine, socket, socketpair = MACHINES[os.uname().machine]
    load, mask, equal, at_least, answer = 0x20, 0x54, 0x15, 0x35, 0x06
    allow, refuse = (answer, 0, 0, 0x7FFF0000), (answer, 0, 0, 0x50000 | errno.EPERM)

    def when(test: int, value: int, *steps: tuple[int, int, int, int]) -> list[tuple[int, int, int, int]]:
        return [(test, 0, len(steps), value), *steps]

    # The kernel's record has the call at 0, the machine at 4, and the arguments from 16.
    domain, kind = [(load, 0, 0, 16)], [(load, 0, 0, 24), (mask, 0, 0, 0xF)]
    program = [
        *[(load, 0, 0, 4), (equal, 1, 0, machine), refuse, (load, 0, 0, 0)],
        *when(at_least, X32_CALLS, refuse),
        *when(equal, IO_URING_SETUP, refuse),
        *when(equal, socket, *domain, *when(equal, AF_UNIX, refuse), allow if online else refuse),
        # One of a datagram pair could still send to any address.
        *when(equal, socketpair, *kind, *when(equal, SOCK_STREAM, allow), *when(equal, SOCK_SEQPACKET, allow), refuse),
        allow,
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    call("prctl", SET_SECCOMP, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)


def main(kind: str, *words: str) -> None:
    rules, argv = list(words[: words.index("--")]), list(words[words.index("--") + 1 :])
    call("prctl", NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    if kind == "abstract":
        restrict([], ABSTRACT_SOCKETS)
    else:
        restrict(rules, ABSTRACT_SOCKETS | SIGNALS)
        refuse_sockets(kind == "online")
        call("capset", struct.pack("Ii", 0x20080522, 0), bytes(24))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execvp(argv[0], argv)


if __name__ == "__main__":
    main(*sys.argv[1:])
