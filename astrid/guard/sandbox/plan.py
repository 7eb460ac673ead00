"""What one command may see and change, described independently of the backend that enforces it."""

import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from astrid.guard.sandbox.paths import parents, right_of, stamp, within
from astrid.protocol.effects import Access, Confinement, Credential

if TYPE_CHECKING:  # it imports ctypes, which stays off the launch path
    from astrid.guard.sandbox.monitor import Monitor

# "masked" is a file that cannot be opened, and "hidden" a folder that looks empty.
Right = Literal["read", "write", "masked", "hidden"]
PROBE_SECONDS = 10
NO_OP = ("/bin/sh", "-c", ":")
REMEDY = "`astrid doctor` shows how to get the full sandbox."


class SandboxRequest(Struct, frozen=True):
    """The program that is about to run, and the access that it was given."""

    access: Access = "workspace"
    read_only: bool = False
    reveals: tuple[Path, ...] = ()  # secret files that it is allowed to read
    command: str = ""  # empty for a program that is not a shell command
    cwd: Path | None = None  # where the command will start
    monitored: bool = False  # whether the plan's monitors will run, which needs `Checkpoint.spawn`
    own_files: tuple[str, ...] = ()  # files that it may read wherever they are, such as a hook's script
    credentials: tuple[Credential, ...] = ()  # the credentials that it may use
    is_guard: bool = False  # a hook that approves commands, so it must not see what they wrote to the home folder

    @property
    def has_more_access(self) -> bool:
        """Whether it has more access than a command that runs without approval."""
        return self.access != "workspace" or bool(self.reveals or self.credential_hosts)

    @property
    def credential_hosts(self) -> list[str]:
        """The only hosts that it may reach while it has credentials."""
        return list(dict.fromkeys(host for credential in self.credentials for host in credential.hosts))


class HomeLayer(Struct, frozen=True):
    """A writable replacement for the user's home folder, already mounted in the session's namespaces."""

    home: str
    source: str  # where it is mounted in those namespaces
    files: str  # the folder on the host that receives its writes
    overlays: Mapping[str, str]  # maps a folder of the user's to the mount of the overlay on it
    provided: Mapping[str, Right]  # the entries of the plan that it already shows or hides
    open: frozenset[str]  # writable folders above tools' files, such as ~/.cache
    fixed: frozenset[str]  # places that no command can rename, which makes them safe to mount on
    make_place: Callable[[str, bool | str], None]  # makes a path a folder if True, a file if False, or else a link
    version: object  # changes whenever the mounts do

    def covers(self, path: str) -> bool:
        return path.startswith(self.home + "/")

    def way(self, path: str) -> str:
        """Where to mount to show `path`: its outermost parent below home that is not `open`, or else itself."""
        return next((it for it in reversed(parents(path)) if self.covers(it) and it not in self.open), path)


class SandboxPlan(Struct, dict=True):
    """The view and the parts fill it in. It must not change once a backend has it."""

    rights: dict[str, Right]  # by real path; the deepest entry wins, and a path under none is not visible
    links: dict[str, str]  # symlinks to those paths, such as /bin
    temp: str
    access: Access = "workspace"
    variables: dict[str, str] = {}
    monitors: list["Monitor"] = []
    monitored: bool = False  # whether monitors enforce what Landlock cannot
    masked: list[str] = []  # the masked entries that are secret files
    denied: dict[str, str] = {}  # the files and folders that `read` rules hide from it, each with its rule
    denied_checkouts: list[str] = []  # the git checkouts in which those rules hide something
    ports: list[int] = []  # the host's loopback ports that a command without a network namespace may use
    home: str = ""  # the real path of the user's home folder
    # These need a backend with mounts and namespaces of its own.
    substitutes: dict[str, str] = {}  # for an entry of `rights`, the file or folder that is shown in its place
    network_namespace: str = ""  # the path of one to join, in place of the session's
    layer: HomeLayer | None = None  # mounted first, with the entries of `rights` on top

    def is_layered(self, path: str) -> bool:
        """Whether a command can write there, with the result landing in the layer."""
        if not (layer := self.layer):
            return False
        entry = path if path in self.rights else self.enclosing(path)
        if entry and layer.provided.get(entry) != self.rights[entry]:
            return any(within(path, [it]) and within(it, [entry]) for it in layer.overlays)
        return bool(entry) or (
            layer.covers(path) and (layer.way(path) in layer.open or layer.way(path) not in layer.fixed)
        )

    def is_folder(self, entry: str) -> bool:
        right = self.rights.get(entry)
        return right == "hidden" or (right != "masked" and os.path.isdir(self.substitutes.get(entry, entry)))

    def right_of(self, path: str) -> Right | None:
        """None if the path is not visible."""
        return right_of(self.rights, path)

    def enclosing(self, path: str) -> str | None:
        """The nearest folder above `path` that has an entry in `rights`."""
        return next((folder for folder in parents(path) if folder in self.rights), None)

    @cached_property
    def stamps(self) -> dict[str, tuple[int, ...]]:
        """The identity of the file at each entry. A mount follows the file, so it is stale once that is replaced."""
        guards = {path for path, right in self.rights.items() if right != "write" and self.enclosing(path)}
        return {
            path: stamp(self.substitutes.get(path, path), changes=path in guards) for path in (*self.rights, self.temp)
        }

    def pins(self) -> dict[str, set[str]]:
        """For each writable folder, the folders in it that must not be renamed, as they hold a restricted entry."""
        pins: dict[str, set[str]] = {}
        for path in self.rights:
            if (holder := self.enclosing(path)) and self.rights[holder] == "write":
                pins.setdefault(holder, set()).update(folder for folder in parents(path) if len(folder) > len(holder))
        return pins


class Launch(Struct, frozen=True, eq=False):
    """How to start a program."""

    argv: tuple[str, ...]
    environment: Mapping[str, str]
    masked: tuple[str, ...] = ()
    inodes: tuple[object, ...] = ()
    guarded: Mapping[str, str] | None = None  # the protected paths before it ran
    request: SandboxRequest = SandboxRequest()
    plan: SandboxPlan | None = None  # None outside the sandbox
    syscalls: frozenset[str] = frozenset()  # the calls that its monitors inspect
    secrets: frozenset[str] | None = None  # the user's secret files before it ran

    def matches(self, other: "Launch") -> bool:
        """Whether the two give the very same sandbox."""
        deciding = attrgetter("argv", "environment", "masked", "inodes", "syscalls")
        return bool(deciding(self) == deciding(other))

    @property
    def access(self) -> Access:
        return self.request.access

    @property
    def confined(self) -> bool:
        return self.plan is not None


class Backend:
    """Enforces plans. The constructor raises `UnavailableError` if it does not work here."""

    name: str
    confinement: Confinement = "full"
    advice = ""  # tells the user what is missing, if anything
    remaps_temp = False  # whether commands see the session's temporary folder as /tmp

    def wrap(self, plan: SandboxPlan, argv: Sequence[str], cwd: str) -> list[str]:
        raise NotImplementedError

    def close(self) -> None:
        """Release what it holds between commands."""


class UnavailableError(Exception):
    """Says why one kind of sandbox does not work here."""


def probe(argv: Sequence[str], files: Sequence[int] = (), no_answer: str = "") -> None:
    """Run a short command that inherits `files`, and raise `UnavailableError` with the reason if it fails."""
    try:
        done = subprocess.run(
            argv, cwd="/", env={}, stdin=subprocess.DEVNULL, capture_output=True, pass_fds=files, timeout=PROBE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnavailableError(no_answer or f"{argv[0]} did not start") from error
    if done.returncode:
        raise UnavailableError(last_line(done.stderr) or f"exit code {done.returncode}")


def python_script(path: str) -> list[str]:
    """The argv that runs one of astrid's standalone scripts, unaffected by the user's variables and packages."""
    return [os.path.realpath(sys.executable), "-I", "-S", path]


def last_line(output: bytes) -> str:
    return output.decode(errors="replace").strip().rpartition("\n")[2]


def concealed(path: str) -> Right:
    return "hidden" if os.path.isdir(path) else "masked"
