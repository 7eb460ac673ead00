"""A sandbox for one program that is no part of the work: it gets the system, the toolchains and what is granted."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from astrid.guard.boundary import CREDENTIALS, Boundary
from astrid.guard.sandbox.bubblewrap import Bubblewrap
from astrid.guard.sandbox.landlock import Landlock
from astrid.guard.sandbox.plan import Backend, Plan, Right, UnavailableError, within
from astrid.guard.sandbox.seatbelt import Seatbelt
from astrid.guard.sandbox.survey import Survey
from astrid.guard.sandbox.toolchains import SYSTEM_SECRETS, system, toolchains


def confine(
    argv: Sequence[str],
    cwd: Path,
    *,
    own: Mapping[str, Right],
    granted: Mapping[str, Right],
    temp: str,
    online: bool,
    boundary: Boundary,
    home: Path,
) -> list[str]:
    """Paths are real. What is secret or protected stays so in those `granted`. Blocks; raises `UnavailableError`."""
    shown, links = _system([os.path.normpath(folder) for folder in boundary.folders])
    rights = shown | dict(granted)
    guards = _guards(granted, boundary)
    private = [str(home), *SYSTEM_SECRETS, *(str(Path.home() / name) for name in CREDENTIALS.split())]
    for path in map(os.path.realpath, private):
        if within(path, rights) and os.access(path, os.R_OK):
            guards[path] = "hidden" if os.path.isdir(path) else "masked"
    links = {name: path for name, path in links.items() if not within(name, rights)}
    plan = Plan(rights | guards | dict(own), links, temp, "network" if online else "workspace")
    writable = [*boundary.folders, *(path for path, right in plan.rights.items() if right == "write")]
    return _backend(plan, list(guards), writable).wrap(plan, argv, str(cwd))


def _system(workspace: list[str]) -> tuple[dict[str, Right], dict[str, str]]:
    """Without a toolchain that lies in the workspace, or that holds it or the home folder."""
    user_home = os.path.realpath(Path.home())
    names = {os.path.normpath(path) for path in (*system(), *toolchains(user_home, os.environ)) if os.path.isabs(path)}
    real = {
        name: path
        for name in sorted(names)
        if os.path.exists(path := os.path.realpath(name)) and not any(within(each, workspace) for each in (name, path))
        if path == "/usr" or not any(within(each, [path]) for each in (user_home, "/tmp", "/var/tmp", *workspace))
    }
    shown: dict[str, Right] = {path: "read" for path in real.values() if not within(path, {*real.values()} - {path})}
    shown |= {folder: "hidden" for folder in workspace if within(folder, shown)}
    links = {name: path for name, path in real.items() if name != path}
    return shown, {name: path for name, path in links.items() if not within(name, links.keys() - {name})}


def _guards(granted: Mapping[str, Right], boundary: Boundary) -> dict[str, Right]:
    guards: dict[str, Right] = {}
    for folder in filter(os.path.isdir, granted):
        survey = Survey(folder, boundary)
        survey.close()
        if granted[folder] == "write":
            protected = (path for path in map(os.path.realpath, survey.protected) if within(path, [folder]))
            guards |= dict.fromkeys(filter(os.path.exists, protected), "read")
        for path in map(os.path.realpath, survey.secret):
            if within(path, granted) and os.path.exists(path):
                guards[path] = "hidden" if os.path.isdir(path) else "masked"
    return guards


def _backend(plan: Plan, guarded: list[str], writable: list[str]) -> Backend:
    if os.uname().sysname == "Darwin":
        return Seatbelt(plan)
    folders = (os.path.realpath(folder) for folder in os.get_exec_path() if os.path.isabs(folder))
    search_path = os.pathsep.join(folder for folder in folders if not within(folder, writable))
    try:
        return Bubblewrap(search_path, plan, plan.temp, shared=False)
    except UnavailableError as cause:
        try:
            return Landlock(plan, [path for path, right in plan.rights.items() if right == "hidden"] + guarded)
        except UnavailableError as second:
            raise UnavailableError(f"{cause}; {second}") from second
