"""Linux's seccomp user notification: the kernel pauses chosen system calls until a listener lets them go on.

It is no security boundary by itself: a program could change a path after the listener has read it. See
seccomp_unotify(2).
"""

import contextlib
import ctypes
import errno
import fcntl
import functools
import os
import queue
import re
import struct
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_SHARED = {"openat2": 437, "fchmodat2": 452}
# By machine: its audit number, the number of seccomp(2), and the numbers of the calls that change files.
_MACHINES = {
    "x86_64": (
        0xC000003E,
        317,
        {"open": 2, "openat": 257, "creat": 85, "truncate": 76, "rename": 82, "renameat": 264, "renameat2": 316}
        | {"mkdir": 83, "mkdirat": 258, "rmdir": 84, "unlink": 87, "unlinkat": 263, "link": 86, "linkat": 265}
        | {"symlink": 88, "symlinkat": 266, "chmod": 90, "fchmod": 91, "fchmodat": 268, "mknod": 133}
        | {"mknodat": 259, "utimensat": 280, "bind": 49, "ftruncate": 77, **_SHARED},
    ),
    "aarch64": (
        0xC00000B7,
        277,
        {"openat": 56, "truncate": 45, "renameat": 38, "renameat2": 276, "mkdirat": 34, "unlinkat": 35, "linkat": 37}
        | {"symlinkat": 36, "fchmod": 52, "fchmodat": 53, "mknodat": 33, "utimensat": 88, "bind": 200}
        | {"ftruncate": 46, **_SHARED},
    ),
}
_AUDIT_ARCH, _SECCOMP, _NUMBERS = _MACHINES.get(os.uname().machine, (0, 0, {}))
# Calls that change no file, and are only paused for a monitor.
_OPTIONAL_NUMBERS = {
    "x86_64": {"socket": 41, "connect": 42, "listen": 50, "sendto": 44, "sendmsg": 46, "sendmmsg": 307},
    "aarch64": {"socket": 198, "connect": 203, "listen": 201, "sendto": 206, "sendmsg": 211, "sendmmsg": 269},
}.get(os.uname().machine, {})
# "read" stands for opening a file without writing to it. "read by path" leaves out the opens that are relative to a
# folder's descriptor, of which a recursive search makes one for each file, and those that only locate a file (O_PATH).
READS = frozenset({"read", "read by path"})
OPTIONAL = READS | _OPTIONAL_NUMBERS.keys()
NAMES = {number: name for name, number in (_NUMBERS | _OPTIONAL_NUMBERS).items()}
WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
AT_FDCWD, O_PATH = 0xFFFFFF9C, getattr(os, "O_PATH", 0)

# From <linux/seccomp.h>, <linux/filter.h> and <linux/prctl.h>.
_SET_MODE_FILTER, _SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE = 1, 4, 8, 32
_ALLOW, _NOTIFY, _ERRNO = 0x7FFF0000, 0x7FC00000, 0x00050000
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_RECEIVE, _SEND, _ID_VALID, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40082104
_CONTINUE, _SYNC_WAKE_UP = 1, 1
_SET_NO_NEW_PRIVS, _SET_CHILD_SUBREAPER, _IO_URING_SETUP = 38, 36, 425
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_EMPTY = bytes(_NOTIFICATION.size)
_PAGE, _PATH_MAX = 4096, 4096
DONE = -1  # in place of an errno: report success without running the call

_libc = ctypes.CDLL(None, use_errno=True)


class Syscall:
    """One paused call of one thread."""

    __slots__ = ("arguments", "cpu_time", "finished", "id", "number", "thread")

    def __init__(self, notification: bytes) -> None:
        fields: tuple[int, ...] = _NOTIFICATION.unpack(notification)
        self.id, self.thread, self.number, self.arguments = fields[0], fields[1], fields[3], fields[6:]
        self.finished = False
        self.cpu_time: int | None = None

    def has_finished(self) -> bool:
        """The kernel does not report when a call that was let through has run, so ask what its thread is doing."""
        if not self.finished:
            try:
                state = _read(f"/proc/{self.thread}/syscall").split()
                if state == [b"running"]:
                    used = int(_read(f"/proc/{self.thread}/schedstat").split()[0])
                    self.cpu_time = used if self.cpu_time is None else self.cpu_time
                    self.finished = used - self.cpu_time > 2_000_000  # far longer than such a call computes
                else:
                    self.finished = [int(word, 0) for word in state[:7]] != [self.number, *self.arguments]
            except OSError:
                self.finished = not os.path.exists(f"/proc/{self.thread}/syscall") or not self._is_running()
        return self.finished

    def read_path(self, address: int) -> str:
        """A string in the thread's memory. Raises `OSError`."""
        # The next page need not be mapped, and one unreadable byte can fail the whole read.
        data = self.read(address, _PAGE - address % _PAGE)
        if b"\0" not in data:
            data += self.read(address + len(data), _PATH_MAX)
        return os.fsdecode(data[: data.find(b"\0")])

    def read(self, address: int, size: int) -> bytes:
        _remote[0], _remote[1] = address, size
        count = _libc.process_vm_readv(self.thread, _local, _ONE, _remote, _ONE, _ZERO)
        if count < 0:
            raise OSError(ctypes.get_errno(), "process_vm_readv")
        return bytes(_received[:count])

    def descriptor_path(self) -> str:
        """The path in /proc of the descriptor that is the call's first argument."""
        return f"/proc/{self.thread}/fd/{self.arguments[0] & 0xFFFFFFFF}"

    def is_on_tcp_socket(self) -> bool:
        """Whether the first argument is a TCP socket. Raises `OSError`."""
        return sys.platform == "linux" and os.getxattr(self.descriptor_path(), "system.sockprotoname")[:3] == b"TCP"

    def _is_running(self) -> bool:
        """For a thread whose /proc/PID/syscall cannot be read."""
        try:
            return _read(f"/proc/{self.thread}/stat").rpartition(b") ")[2][:1] in b"RD"
        except OSError:
            return False


_buffer = ctypes.create_string_buffer(_PATH_MAX)
_received = memoryview(_buffer)
_local, _remote = (ctypes.c_size_t * 2)(ctypes.addressof(_buffer), _PATH_MAX), (ctypes.c_size_t * 2)()
_ONE, _ZERO = ctypes.c_size_t(1), ctypes.c_size_t(0)


class Listener:
    """Receives the calls of one program and of all that it starts. Once it is closed, those calls fail."""

    def __init__(self, descriptor: int, end_thread: Callable[[], None]) -> None:
        """Call `end_thread` once the program has exited. The descriptor then hangs up with its last descendant."""
        self.descriptor, self.end_thread = descriptor, end_thread
        with contextlib.suppress(OSError):  # from Linux 6.6, this hands over the CPU without a trip to the scheduler
            fcntl.ioctl(descriptor, _SET_FLAGS, _SYNC_WAKE_UP)

    def receive(self) -> Syscall | None:
        """Call it when the descriptor is readable. None if the caller has been interrupted meanwhile."""
        try:
            return Syscall(fcntl.ioctl(self.descriptor, _RECEIVE, _EMPTY))
        except (FileNotFoundError, InterruptedError):
            return None

    def is_waiting(self, call: Syscall) -> bool:
        try:
            fcntl.ioctl(self.descriptor, _ID_VALID, struct.pack("Q", call.id))
        except FileNotFoundError:
            return False
        return True

    def answer(self, call: Syscall, error: int = 0) -> None:
        """Let the call run, or make it fail with this errno, or make it succeed without running with `DONE`."""
        try:
            response = _RESPONSE.pack(call.id, 0, 0 if error == DONE else -error, 0 if error else _CONTINUE)
            fcntl.ioctl(self.descriptor, _SEND, response)
        except FileNotFoundError:
            call.finished = True


def filtered(start: Callable[[], T], optional: frozenset[str] = frozenset()) -> tuple[T, Listener]:
    """Run `start` on a new thread that has the filter. A program that it starts inherits the filter.

    `start` must write no file itself, as nobody is listening yet. Raises `OSError`.
    """
    outcome: queue.SimpleQueue[tuple[T, Listener] | Exception] = queue.SimpleQueue()

    def run() -> None:
        over = threading.Event()
        try:
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(os.close, descriptor := _install(optional))
                outcome.put((start(), Listener(descriptor, over.set)))
                on_failure.pop_all()
        except Exception as error:
            outcome.put(error)
        else:
            over.wait()  # a program that asks to die with its parent would die with this thread

    threading.Thread(target=run, daemon=True).start()
    if isinstance(result := outcome.get(), Exception):
        raise result
    return result


def adopt_orphans() -> None:
    """Many systems let a process read only its descendants' memory (Yama), so daemons must stay below this one."""
    _libc.prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


@functools.cache
def why_unavailable() -> str:
    """Empty if programs can be watched on this system. Blocks briefly."""
    if os.uname().sysname != "Linux" or not NAMES or sys.maxsize < 2**32:
        return "only Linux on x86-64 or ARM64 can report them"
    if _kernel() < (5, 8):
        return "that needs Linux 5.8"
    with contextlib.suppress(OSError):
        if int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text()) > (2 if os.geteuid() == 0 else 1):
            return "kernel.yama.ptrace_scope forbids it"
    try:
        _, listener = filtered(lambda: None)
        listener.end_thread()
        os.close(listener.descriptor)
        Syscall(_NOTIFICATION.pack(0, os.getpid(), *[0] * 10)).read(ctypes.addressof(_local), 1)
    except OSError as error:
        busy = error.errno == errno.EBUSY
        return "another program already listens to astrid's system calls" if busy else f"{error.strerror} was refused"
    return ""


def _install(optional: frozenset[str]) -> int:
    # Without SPEC_ALLOW, kernels before 5.16 turn on a costly defence against speculation for each filtered program.
    flags = _NEW_LISTENER | _SPEC_ALLOW | (_WAIT_KILLABLE if _kernel() >= (5, 19) else 0)
    code = _program(optional)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(code))

    def install() -> int:
        return int(_libc.syscall(*map(ctypes.c_long, (_SECCOMP, _SET_MODE_FILTER, flags)), program))

    if (descriptor := install()) < 0 and ctypes.get_errno() == errno.EACCES:  # as for any user but root
        _libc.prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        descriptor = install()
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "seccomp")
    return descriptor


@functools.cache
def _program(optional: frozenset[str]) -> ctypes.Array[ctypes.c_char]:
    """The filter. Its input has the call's number at 0, the machine at 4, and 8 bytes for each argument from 16."""
    allow, notify = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)

    def when(number: int, *steps: tuple[int, int, int, int]) -> list[tuple[int, int, int, int]]:
        return [(_IF_EQUAL, 0, len(steps), number), *steps]

    # Opening only to read is let through, as is setting times through a descriptor, which was opened to write.
    only_if = {"open": (1, WRITING_FLAGS), "openat": (2, WRITING_FLAGS), "utimensat": (1, 0xFFFFFFFF)}
    only_if["sendto"] = (5, 0xFFFFFFFF)  # without an address, it goes where the socket is connected
    if "read" in optional:
        del only_if["open"], only_if["openat"]
    numbers = _NUMBERS | {name: number for name, number in _OPTIONAL_NUMBERS.items() if name in optional}
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _AUDIT_ARCH), allow, (_LOAD, 0, 0, 0)]
    for name, number in numbers.items():
        if name in only_if and name.startswith("open") and "read by path" in optional:
            flags = (_LOAD, 0, 0, 16 + 8 * only_if[name][0])
            by_path = [(_LOAD, 0, 0, 16), (_IF_EQUAL, 1, 0, AT_FDCWD), allow] if name == "openat" else []
            writing, locating = [(_IF_ANY_BIT, 0, 1, WRITING_FLAGS), notify], [(_IF_ANY_BIT, 0, 1, O_PATH), allow]
            steps += when(number, flags, *writing, *locating, *by_path, notify)
        elif name in only_if:
            argument, bits = only_if[name]
            steps += when(number, (_LOAD, 0, 0, 16 + 8 * argument), (_IF_ANY_BIT, 0, 1, bits), notify, allow)
        elif name == "ftruncate":  # only to length 0, as databases often set another
            is_zero = [(_LOAD, 0, 0, 24), (_IF_EQUAL, 0, 3, 0), (_LOAD, 0, 0, 28), (_IF_EQUAL, 0, 1, 0)]
            steps += when(number, *is_zero, notify, allow)
        else:
            steps += when(number, notify)
    # io_uring opens files without a system call. Programs do without it, as they must under Docker.
    steps += [*when(_IO_URING_SETUP, (_RETURN, 0, 0, _ERRNO | errno.ENOSYS)), allow]
    code = b"".join(struct.pack("HBBI", *step) for step in steps)
    return ctypes.create_string_buffer(code, len(code))


@functools.cache
def _kernel() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(1024)
