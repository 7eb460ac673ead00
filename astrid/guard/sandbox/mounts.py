"""A plan as bubblewrap's mounts."""

import os
from collections.abc import Collection, Mapping

from astrid.guard.sandbox.plan import Plan, Right, parents, within

TEMPS = ("/tmp", "/var/tmp")


class Base:
    """The system and the toolchains, mounted once under `folder`, so that a command takes them all in one mount."""

    def __init__(self, plan: Plan, folder: str) -> None:
        self.folder = folder
        writable = [path for path, right in plan.rights.items() if right == "write"]
        changing = [*TEMPS, *(path for path in plan.rights if any(within(each, [path]) for each in writable))]
        self.rights = {
            path: right
            for path, right in plan.rights.items()
            if not within(path, changing) and path not in plan.substitutes
        }
        self.links = _lasting(plan.links)
        self._stamps = [plan.stamps[path] for path in self.rights]
        self._above = {folder for path in self.rights for folder in parents(path)} - self.rights.keys()

    def mounts(self) -> list[str]:
        words = ["--tmpfs", self.folder, "--dev", f"{self.folder}/dev"]
        words += [word for path in sorted(self.rights) for word in _mount(path, self.rights[path], self.folder + path)]
        words += [word for link, target in self.links.items() for word in ("--symlink", target, self.folder + link)]
        return words + _seal([self.folder + path for path, right in self.rights.items() if right == "hidden"])

    def suits(self, plan: Plan) -> bool:
        return (
            self.rights.items() <= plan.rights.items()
            and self._stamps == [plan.stamps[path] for path in self.rights]
            and self._above.isdisjoint(plan.rights)
            and self.links == _lasting(plan.links)
        )


def newcomers(plan: Plan, first: Plan) -> list[str]:
    """Entries that a command still running from before is not held to, and could swap for links as they are mounted."""
    writable = [path for path, right in first.rights.items() if right == "write"]
    return [
        path
        for path, right in plan.rights.items()
        if right in ("read", "write") and plan.stamps[path][:2] != first.stamps.get(path, ())[:2]
        if within(os.path.dirname(path), writable) and plan.rights.get(plan.holder(path) or "") != "hidden"
    ]


def mounts(plan: Plan, base: Base | None, without: Collection[str]) -> list[str]:
    """With a base, only what that lacks."""
    skipped = {*without, *(base.rights if base else ())}
    rights = {path: right for path, right in plan.rights.items() if path not in skipped}
    links = {link: target for link, target in plan.links.items() if not (base and link in base.links)}
    words = ["--dev-bind", base.folder, "/"] if base else ["--dev", "/dev"]
    temps = [temp for temp in TEMPS if not within(temp, rights)]
    words += [word for temp in temps for word in ("--bind", plan.temp, temp)]
    # The way to a workspace under /tmp must not run through folders that a command could swap for links.
    ways = {
        f"{temp}/{path.removeprefix(temp).split('/')[1]}"
        for temp in temps
        for path in (*rights, *links)
        if path.startswith(temp + "/")
    }
    sealed = sorted(ways - rights.keys() - links.keys())
    words += [word for way in sealed for word in ("--tmpfs", way)]
    words += entries(plan, rights)
    for link, target in links.items():
        words += ["--ro-bind-try" if link in ways else "--symlink", target, link]
    sealed += [path for path, right in rights.items() if right == "hidden"]
    return words + _seal(sealed)


def entries(plan: Plan, paths: Collection[str]) -> list[str]:
    words, pins = [], plan.pins()
    for path in sorted(paths):
        words += (mount := _mount(plan.substitutes.get(path, path), plan.rights[path], path))
        if pins.get(path):
            # A mount point cannot be renamed, even when covered. Covering them lets files still move between folders.
            words += [*(word for pin in sorted(pins[path], reverse=True) for word in ("--tmpfs", pin)), *mount]
    return words


def _mount(path: str, right: Right, place: str) -> list[str]:
    match right:
        case "hidden":
            return ["--tmpfs", place]
        case "masked":
            return ["--ro-bind", os.devnull, place]
        case "read":
            return ["--ro-bind-try", path, place]
        case "write":
            return ["--bind", path, place]


def _seal(folders: list[str]) -> list[str]:
    return [word for folder in folders for word in ("--remount-ro", folder)]


def _lasting(links: Mapping[str, str]) -> dict[str, str]:
    return {link: target for link, target in links.items() if not within(link, TEMPS)}
