"""The full sandbox on Linux: one process and network namespace for the session, and fresh mounts for each command."""

import json
import os
import shutil
import subprocess
from collections.abc import Sequence

from astrid.core.effects import Confinement
from astrid.guard.sandbox import landlock
from astrid.guard.sandbox.plan import Plan, UnavailableError, last_line, probe, within

TEMPS = ("/tmp", "/var/tmp")
# As process 1 it takes no signal from inside, and reaps orphans by ignoring them. It reads a pipe that closes however
# astrid ends, and the kernel then kills all that is left in the namespace.
_KEEPER = "trap '' CHLD; echo; exec cat"


class Bubblewrap:
    name = "bubblewrap"
    confinement: Confinement = "full"
    remaps_temp = True

    def __init__(self, search_path: str, trial: Plan) -> None:
        bwrap, bash = (shutil.which(name, path=search_path) for name in ("bwrap", "bash"))
        if not bwrap or not bash:
            raise UnavailableError(f"{'bash' if bwrap else 'bubblewrap'} is not installed")
        self.advice = ""
        self._bwrap, self._bash, self._search_path = bwrap, bash, search_path
        self._nsenter = shutil.which("nsenter", path=search_path)
        self._keeper: subprocess.Popen[bytes] | None = None
        self._keeper_id = ""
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
        online = plan.access == "network"
        # Abstract sockets belong to the host's network, so no mount can hide them.
        bwrap = [*(landlock.without_abstract_sockets() if online else ()), self._bwrap]
        if self._nsenter and plan.access != "git":
            spaces = ["--user", "--mount", "--pid", *(() if online else ["--net"])]
            start = [self._nsenter, "--target", self._keep(), "--preserve-credentials", *spaces, *bwrap]
            start += ["--bind", "/proc", "/proc"]
        else:
            start = [*bwrap, "--unshare-pid", "--proc", "/proc", *(() if online else ["--unshare-net"])]
        if plan.access == "git":
            start.append("--die-with-parent")  # nothing stays behind that can write to .git
        start += ["--unshare-user", "--unshare-ipc", "--cap-drop", "ALL", "--dev", "/dev"]
        return [*start, *_mounts(plan), "--chdir", cwd, "--", *argv]

    def close(self) -> None:
        if keeper := self._keeper:
            self._keeper = None
            keeper.communicate()

    def _keep(self) -> str:
        """The id of the process that holds the session's namespaces, which is started again if it was killed."""
        if self._keeper and self._keeper.poll() is None:
            return self._keeper_id
        self.close()
        spaces = ["--unshare-user", "--unshare-net", "--unshare-pid", "--as-pid-1", "--cap-drop", "ALL"]
        view = ["--dev-bind", "/", "/", "--proc", "/proc"]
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


def _mounts(plan: Plan) -> list[str]:
    temps = [temp for temp in TEMPS if not within(temp, plan.rights)]
    words = [word for temp in temps for word in ("--bind", plan.temp, temp)]
    # The way to a workspace under /tmp must not run through folders that a command could swap for links.
    ways = {
        f"{temp}/{path.removeprefix(temp).split('/')[1]}"
        for temp in temps
        for path in (*plan.rights, *plan.links)
        if path.startswith(temp + "/")
    }
    sealed = sorted(ways - plan.rights.keys() - plan.links.keys())
    words += [word for way in sealed for word in ("--tmpfs", way)]
    pins = plan.pins()
    for path, right in sorted(plan.rights.items()):
        if right == "hidden":
            words += ["--tmpfs", path]
            sealed.append(path)
        elif right == "masked":
            words += ["--ro-bind", os.devnull, path]
        elif right == "read":
            words += ["--ro-bind-try", path, path]
        else:
            words += ["--bind", path, path]
        if pins.get(path):
            # A mount point cannot be renamed, even when covered. Covering them lets files still move between folders.
            words += [word for pin in sorted(pins[path], reverse=True) for word in ("--bind-try", pin, pin)]
            words += ["--bind", path, path]
    for link, target in plan.links.items():
        words += ["--ro-bind-try" if link in ways else "--symlink", target, link]
    return words + [word for path in (*sealed, *({"/"} - plan.rights.keys())) for word in ("--remount-ro", path)]
