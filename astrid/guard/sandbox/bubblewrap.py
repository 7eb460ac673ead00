"""The full sandbox on Linux: one process and network namespace for the session, and fresh mounts for each command."""

import json
import os
import shutil
import subprocess
from collections.abc import Sequence

from astrid.core.effects import Confinement
from astrid.guard.sandbox import landlock
from astrid.guard.sandbox.mounts import Base, entries, mounts, newcomers
from astrid.guard.sandbox.plan import Plan, UnavailableError, last_line, probe

# As process 1 it takes no signal from inside, and reaps orphans by ignoring them. It reads a pipe that closes however
# astrid ends, and the kernel then kills all that is left in the namespace.
_KEEPER = "trap '' CHLD; echo; exec cat"
# For any other user id, bubblewrap would nest a second user namespace, which owns none of the other namespaces.
_AS_ROOT = ("--unshare-user", "--uid", "0", "--gid", "0")


class Bubblewrap:
    name = "bubblewrap"
    confinement: Confinement = "full"
    remaps_temp = True

    def __init__(self, search_path: str, trial: Plan, folder: str) -> None:
        bwrap, bash = (shutil.which(name, path=search_path) for name in ("bwrap", "bash"))
        if not bwrap or not bash:
            raise UnavailableError(f"{'bash' if bwrap else 'bubblewrap'} is not installed")
        self.advice = ""
        self._bwrap, self._bash, self._search_path = bwrap, bash, search_path
        self._nsenter = shutil.which("nsenter", path=search_path)
        self._keeper: subprocess.Popen[bytes] | None = None
        self._keeper_id = ""
        self._first, self._base = trial, Base(trial, folder)
        nothing = ["/bin/sh", "-c", ":"]
        try:
            probe(self.wrap(trial, nothing, "/"))
        except UnavailableError:
            self.close()
            self._nsenter = None
            probe(self.wrap(trial, nothing, "/"))
        if not self._nsenter:
            self.advice = (
                "nsenter (from util-linux) is missing or was refused, so a command cannot reach a server "
                "that an earlier one started."
            )

    def wrap(self, plan: Plan, argv: Sequence[str], cwd: str) -> list[str]:
        online, late = plan.access == "network", newcomers(plan, self._first)
        # Abstract sockets belong to the host's network, so no mount can hide them.
        bwrap = [*(landlock.without_abstract_sockets() if online else ()), self._bwrap]
        if self._nsenter and plan.access != "git":
            spaces = ["--user", "--mount", "--pid", "--ipc", *(() if online else ["--net"])]
            start = [self._nsenter, "--target", self._keep(plan), "--preserve-credentials", *spaces, *bwrap]
            start += [*mounts(plan, self._base if self._base.suits(plan) else None, late), "--bind", "/proc", "/proc"]
        else:
            start = [*bwrap, "--unshare-pid", "--unshare-ipc", *(() if online else ["--unshare-net"])]
            start += [*mounts(plan, None, late), "--proc", "/proc"]
        if plan.access == "git":
            start.append("--die-with-parent")  # nothing stays behind that can write to .git
        if "/" not in plan.rights:
            start += ["--remount-ro", "/"]
        if late:  # a second bubblewrap mounts these, from where no link leads out of the sandbox
            start += [*_AS_ROOT, "--cap-add", "ALL", "--", self._bwrap, "--dev-bind", "/", "/", *entries(plan, late)]
        # In a user namespace of its own, a command cannot use another's mounts by way of /proc.
        user = ["--unshare-user", "--uid", str(os.getuid()), "--gid", str(os.getgid()), "--cap-drop", "ALL"]
        return [*start, *user, "--chdir", cwd, "--", *argv]

    def close(self) -> None:
        if keeper := self._keeper:
            self._keeper = None
            keeper.communicate()

    def _keep(self, plan: Plan) -> str:
        """The id of the process that holds the session's namespaces, which is started again if it was killed."""
        if self._keeper and self._keeper.poll() is None:
            return self._keeper_id
        self.close()
        self._base = Base(plan, self._base.folder)
        os.makedirs(self._base.folder, exist_ok=True)
        spaces = [*_AS_ROOT, "--cap-drop", "ALL", "--unshare-net", "--unshare-ipc", "--unshare-pid", "--as-pid-1"]
        view = ["--dev-bind", "/", "/", "--proc", "/proc", *self._base.mounts()]
        reading, writing = os.pipe()
        with open(reading, "rb") as facts:
            try:
                self._keeper = keeper = subprocess.Popen(
                    [self._bwrap, *spaces, *view, "--info-fd", str(writing), self._bash, "--norc", "-c", _KEEPER],
                    cwd="/",
                    env={"PATH": self._search_path},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=[writing],
                    start_new_session=True,
                )
            except OSError as error:
                raise UnavailableError(f"{self._bwrap}: {error.strerror}") from error
            finally:
                os.close(writing)
            assert keeper.stdout
            if (greeting := keeper.stdout.readline()) != b"\n":
                raise UnavailableError(last_line(greeting))
            self._keeper_id = str(json.load(facts)["child-pid"])
        return self._keeper_id
