"""Finds the files of agents, commands, skills and capsules, notices when they change, and reads hand-written JSON."""

import contextlib
import hashlib
import json
import os
import re
import stat
import time
from collections import deque
from functools import lru_cache
from pathlib import Path
from typing import Any

from astrid.config import toml
from astrid.protocol.errors import UsageError
from astrid.util.files import write_atomically
from astrid.util.patterns import lazy_pattern

MAX_ENTRIES = 2000
MANIFEST = "Capsule.toml"
MAX_CAPSULE_BYTES = 50 * 1024**2
_IGNORED = (".git", ".DS_Store", "__pycache__")  # never copied with a capsule
_CLOCK_TICK_NS = 20_000_000
_STRING = r'("(?:[^"\\]|\\.)*+"?)'
_COMMENT = lazy_pattern(rf"{_STRING}|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = lazy_pattern(rf"{_STRING}|,(?=\s*[\]}}])", re.DOTALL)
_path = lru_cache(MAX_ENTRIES)(Path)  # skills are listed before every step, and a path costs more than a stat


def markdown_files(folder: Path, within: Path | None = None) -> list[Path]:
    """At any depth, and through links. A linked folder outside `within` is listed as a file, and not entered."""
    found: list[Path] = []
    entered: set[str] = set()
    waiting = deque([folder] if os.path.isdir(folder) else [])
    count = 0
    while waiting:
        real = os.path.realpath(here := waiting.popleft())
        if within and not Path(real).is_relative_to(within.resolve()):
            found.append(here)
        elif real not in entered:
            entered.add(real)
            names = _visible_names(here)
            if (count := count + len(names)) > MAX_ENTRIES:
                raise UsageError(f"{folder}: over the limit of {MAX_ENTRIES:,} files and folders. Move some away.")
            for name in names:
                if name.lower().endswith(".md"):
                    found.append(here / name)
                elif os.path.isdir(here / name):
                    waiting.append(here / name)
    return sorted(found)


def skill_files(folder: Path) -> list[Path]:
    """The SKILL.md, in any letter case, of each folder in this one."""
    names = _visible_names(folder) if os.path.isdir(folder) else []
    if len(names) > MAX_ENTRIES:
        raise UsageError(f"{folder}: over the limit of {MAX_ENTRIES:,} files and folders. Move some away.")
    found = []
    for name in names:
        if os.path.isfile(usual := f"{folder}/{name}/SKILL.md"):
            found.append(_path(usual))
        else:
            found += sorted((folder / name).glob("[sS][kK][iI][lL][lL].[mM][dD]"))[:1]
    return found


def _visible_names(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        raise UsageError(f"{folder}: {error.strerror}. Make it readable or remove it.") from error


def stamp(path: Path) -> object:
    """Equal to an earlier stamp only if the file is unchanged."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    if 0 <= time.time_ns() - status.st_ctime_ns < _CLOCK_TICK_NS:
        return object()  # a second write within one tick would leave the same times
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def parse_json(text: str, source: object) -> dict[str, Any]:
    """Parses a JSON object. Comments and trailing commas are allowed."""
    for extra in (_COMMENT, _TRAILING_COMMA):  # blanked, so that an error's line and column stay true
        text = extra.sub(lambda found: found[1] or re.sub(r"[^\n]", " ", found[0]), text)
    try:
        values = json.loads(text, object_pairs_hook=_merge_duplicate_keys) if text.strip() else {}
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{source}: not valid JSON: {error}.") from error
    if not isinstance(values, dict):
        raise UsageError(f"{source}: it must hold one JSON object, in braces.")
    return values


def _merge_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A key that was pasted in twice keeps both its lists, so that no deny rule is lost."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if isinstance(value, list) and isinstance(values.get(key), list):
            value = values[key] + value
        elif isinstance(value, dict) and isinstance(values.get(key), dict):
            value = _merge_duplicate_keys([*values[key].items(), *value.items()])
        values[key] = value
    return values


def manifest_in(folder: Path) -> Path:
    found = [path for path in toml.files_in(folder) if path.name.lower() == MANIFEST.lower()]
    if len(found) != 1:
        raise UsageError(f"{folder}: a capsule is a folder with one {MANIFEST}, and this has {len(found)}.")
    return found[0]


def files_of(folder: Path, without: tuple[str, ...] = _IGNORED) -> list[str]:
    """The relative paths of a capsule's files and links."""
    found, waiting, size, root = [], [""], 0, folder.resolve()
    try:
        while waiting:
            here = waiting.pop()
            for name in (here + each for each in os.listdir(root / here) if each not in without):
                status = os.lstat(path := f"{root}/{name}")
                if stat.S_ISDIR(status.st_mode):
                    waiting.append(f"{name}/")
                elif stat.S_ISLNK(status.st_mode):
                    if os.path.isabs(os.readlink(path)) or not Path(os.path.realpath(path)).is_relative_to(root):
                        raise UsageError(f"{name} links outside the capsule. Put a copy in its place.")
                elif not stat.S_ISREG(status.st_mode):
                    raise UsageError(f"{name} is not a plain file. Remove it from the capsule.")
                found.append(f"{name}/" if stat.S_ISDIR(status.st_mode) else name)
                if (size := size + status.st_size) > MAX_CAPSULE_BYTES or len(found) > MAX_ENTRIES:
                    raise UsageError(
                        f"{folder}: over the limit of {MAX_ENTRIES:,} files or {MAX_CAPSULE_BYTES:,} bytes."
                    )
    except OSError as error:
        raise UsageError(f"{error.filename}: {error.strerror}.") from error
    return sorted(name for name in found if not name.endswith("/"))


def content_hash(folder: Path, home: Path | None = None, without: tuple[str, ...] = ()) -> str:
    """Given astrid's `home`, the hash is cached there, and no file is read unless one has changed."""
    names = files_of(folder, without)
    if not home:
        return _hash(folder, names)
    stamps = [stamp(folder / name) or object() for name in names]
    seen = hashlib.sha256(ascii([names, stamps]).encode()).hexdigest()
    cache_file = home / "capsule-hashes" / hashlib.sha256(os.fsencode(folder)).hexdigest()[:24]
    before, _, digest = toml.read_text(cache_file).partition(" ")
    if before != seen:
        digest = _hash(folder, names)
        if all(isinstance(each, tuple) for each in stamps):
            with contextlib.suppress(OSError):
                write_atomically(cache_file, f"{seen} {digest}".encode(), 0o600)
    return digest


def for_trust(folder: Path, home: Path) -> str:
    """A capsule's manifest and file names. The last word is the hash, so any change needs trust again."""
    digest = content_hash(folder, home, _IGNORED)
    return f"{toml.read_text(manifest_in(folder))}\n# Files: {files_of(folder)!a}\n# SHA-256: {digest}\n"


def _hash(folder: Path, names: list[str]) -> str:
    whole = hashlib.sha256()
    for name in names:
        path = folder / name
        try:
            if path.is_symlink():
                kind, data = b"link", os.fsencode(os.readlink(path))
            else:
                kind, data = b"program" if path.stat().st_mode & stat.S_IXUSR else b"file", path.read_bytes()
        except OSError as error:
            raise UsageError(f"{path}: {error.strerror}. Make it readable or remove it.") from error
        whole.update(b"\0".join([os.fsencode(name), kind, hashlib.sha256(data).digest()]))
    return whole.hexdigest()
