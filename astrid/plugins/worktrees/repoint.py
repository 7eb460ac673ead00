"""Makes installed packages and the user's variables lead to a worktree, and not to its original. All of it blocks."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from astrid.guard.sandbox.paths import within
from astrid.plugins.worktrees.store import Worktree

# The files in which installers write absolute paths: scripts, editable installs, and pnpm's state.
_HOLDS_PATHS = re.compile(
    r"""(?x) /(?: \.?bin/[^/]+ | pyvenv\.cfg | direct_url\.json | node_modules/\.(?:modules|pnpm-)[^/]+
    | site-packages/(?: [^/]+\.(?:pth|egg-link) | _[^/]+\.py ) )$"""
)
_MAPPING = re.compile(r"(?m)^MAPPING\b.*")  # as in MAPPING = {'package': '/project/package'}
_MOST_SCRIPT_BYTES = 1_000_000
_MOST_SHEBANG_BYTES = 255  # Linux reads no more
_PATH_VARIABLES = ("PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "UV_PROJECT_ENVIRONMENT", "PYTHONPATH", "NODE_PATH")


def repoint(copy: Path, name: str, origin: Path, top: Path) -> None:
    """`copy` was made of `origin / name`, and is about to become `top / name`."""
    spellings = {origin.as_uri().encode(): top.as_uri().encode(), bytes(origin): bytes(top)}
    pattern = re.compile(rb"(?<![\w./-])(?:%s)(?![\w.-])" % b"|".join(map(re.escape, spellings)))
    for entry in _files_and_links(str(copy)) if copy.is_dir() else ():
        if entry.is_symlink():
            _repoint_link(entry.path, f"{origin / name}{entry.path.removeprefix(str(copy))}", str(origin), str(top))
        elif _HOLDS_PATHS.search(entry.path) and entry.is_file() and entry.stat().st_size < _MOST_SCRIPT_BYTES:
            file = Path(entry.path)
            if b"\0" not in (text := file.read_bytes()) and pattern.search(text):
                mode = entry.stat().st_mode
                file.unlink()  # it may be read-only
                file.write_bytes(_runnable(pattern.sub(lambda found: spellings[found[0]], text), bytes(top)))
                file.chmod(mode)


def _files_and_links(folder: str) -> Iterator[os.DirEntry[str]]:
    for entry in list(os.scandir(folder)):
        if entry.is_dir(follow_symlinks=False):
            yield from _files_and_links(entry.path)
        else:
            yield entry


def _repoint_link(link: str, original: str, origin: str, top: str) -> None:
    """A link into the repository must lead to the worktree, and one out of it to the same place as before."""
    written = os.readlink(link)
    target = os.path.normpath(os.path.join(os.path.dirname(original), written))
    inside = within(target, [origin])
    if inside == os.path.isabs(written):
        os.unlink(link)
        os.symlink(top + target.removeprefix(origin) if inside else target, link)


def _runnable(script: bytes, top: bytes) -> bytes:
    """A shebang cannot hold a long path or a space. The lines that replace it are valid in both sh and Python."""
    first, _, rest = script.partition(b"\n")
    if not first.startswith(b"#!" + top) or (len(first) < _MOST_SHEBANG_BYTES and b" " not in top):
        return script
    program = shlex.quote(os.fsdecode(top)) + os.fsdecode(first.removeprefix(b"#!" + top))
    return os.fsencode(f"#!/bin/sh\n'''exec' {program} \"$0\" \"$@\"\n' '''\n") + rest


def repointed_variables(variables: Mapping[str, str], tree: Worktree, origin: Path) -> dict[str, str]:
    """The user's environment, with an activated virtual environment and the search paths moved to the worktree."""

    def moved(entry: str, sources_too: bool) -> str:
        if not (os.path.isabs(entry) and (real := Path(os.path.realpath(entry))).is_relative_to(origin)):
            return entry
        copy = tree.top / (name := real.relative_to(origin))
        return str(copy) if within(str(name), tree.dependencies) or (sources_too and copy.exists()) else entry

    result = dict(variables)
    for name in variables.keys() & _PATH_VARIABLES:
        result[name] = os.pathsep.join(moved(entry, name != "PATH") for entry in variables[name].split(os.pathsep))
    # An environment outside the repository is not copied, so its editable installs are overridden instead.
    active = result.get("VIRTUAL_ENV") or result.get("CONDA_PREFIX")
    shared = [Path(active)] if active and not within(active, [str(tree.top)]) else []
    shared += [
        origin / name for name in tree.dependencies if not within(os.path.realpath(origin / name), [str(origin)])
    ]
    editable = dict.fromkeys(folder for environment in shared for folder in _editable_folders(environment))
    if sources := [copy for folder in editable if (copy := moved(folder, True)) != folder]:
        result["PYTHONPATH"] = os.pathsep.join(filter(None, [result.get("PYTHONPATH"), *sources]))
    # `uv run` would take the fresh checkout for a changed project, and build it again, which needs the network.
    if any((origin / name / "pyvenv.cfg").exists() for name in tree.dependencies):
        result.setdefault("UV_NO_SYNC", "1")
    return result


def _editable_folders(environment: Path) -> Iterator[str]:
    """Those that a .pth file lists, and those in which an import hook of setuptools finds its packages."""
    for file in sorted(environment.glob("lib/python*/site-packages/*.pth")):
        yield from _text(file).splitlines()
    for file in sorted(environment.glob("lib/python*/site-packages/__editable___*_finder.py")):
        for mapping in _MAPPING.findall(_text(file)):
            places = re.findall(r"'(\w+)': '([^']+)'", mapping)
            yield from (os.path.dirname(place) for package, place in places if Path(place).stem == package)


def _text(file: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(file.read_bytes()) if file.is_file() else ""
    return ""
