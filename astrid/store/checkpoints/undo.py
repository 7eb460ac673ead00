"""Works out what a path should become when some of its changes are taken back and the rest are kept."""

import os
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from astrid.core.programs import find_program
from astrid.store.checkpoints.history import Change, by_path
from astrid.store.checkpoints.states import State, is_file, is_folder, is_held, locate, look
from astrid.store.checkpoints.store import LARGEST_BLOB, Store

NOT_HELD = "no checkpoint holds it"


class ConflictError(Exception):
    """The message says why the path is left alone."""


class Move(Struct, frozen=True):
    path: str
    changes: list[Change]
    current: State | None
    target: State | None
    conflict: str = ""
    partial: bool = False  # the path has uncertain changes too, which stay


def plan_moves(store: Store, changes: list[Change], file_bytes: int, workspace: Path) -> dict[str, Move]:
    """Sorted by path. A move whose target is its current state has nothing to write."""
    moves = {path: _move(store, path, own, file_bytes, workspace) for path, own in by_path(changes).items()}
    for path in _aliases(moves):
        moves[path] = replace(moves[path], conflict="only the case of its name changed")
    for path, move in reversed(moves.items()):  # a folder's entries are settled before the folder
        if not move.conflict and move.current != move.target and (obstacle := _obstacle(move, moves)):
            moves[path] = replace(move, conflict=obstacle)
    return moves


def take_back(store: Store, changes: list[Change], state: State | None, workspace: Path) -> State | None:
    for old, new in reversed(_runs(changes)):
        if old in (new, state):
            continue
        if not (is_held(old) and is_held(new) and is_held(state)):
            raise ConflictError(NOT_HELD)
        state = old if state == new else _merge(store, state, new, old, workspace)
    return state


def _move(store: Store, path: str, changes: list[Change], file_bytes: int, workspace: Path) -> Move:
    certain = [change for change in changes if change.source != "uncertain"]
    undone = certain or changes
    current = store.capture(path, LARGEST_BLOB if any(change.source == "edit" for change in changes) else file_bytes)
    try:
        return Move(path, undone, current, take_back(store, undone, current, workspace), partial=undone != changes)
    except ConflictError as conflict:
        return Move(path, undone, current, undone[0].old, str(conflict))


def _runs(changes: list[Change]) -> list[tuple[State | None, State | None]]:
    """Changes with nobody else's in between count as one."""
    runs: list[tuple[State | None, State | None]] = []
    for change in changes:
        old = runs.pop()[0] if runs and runs[-1][1] == change.old else change.old
        runs.append((old, change.new))
    return runs


def _aliases(paths: Iterable[str]) -> list[str]:
    """Where a disk ignores case, deleting a file's new name would delete it under its old name too."""
    spellings: dict[tuple[str, int], list[str]] = {}
    for path in paths:
        if found := look(path):
            spellings.setdefault((path.casefold(), found.st_ino), []).append(path)
    return [path for group in spellings.values() if len(group) > 1 for path in group]


def _obstacle(move: Move, moves: dict[str, Move]) -> str:
    def outcome(path: str) -> Move | None:
        return moves[path] if path in moves and not moves[path].conflict else None

    if is_folder(move.current) and not is_folder(move.target):
        try:
            entries = [outcome(os.path.join(move.path, name)) for name in os.listdir(move.path)]
        except OSError:
            return "it cannot be read"
        if not all(entry and entry.target is None for entry in entries):
            return "it holds files that stay"
    for folder in map(str, Path(move.path).parents):
        if (planned := outcome(folder)) and is_folder(planned.target):
            continue
        if locate(folder) == folder and os.path.lexists(folder):
            return "" if os.path.isdir(folder) and not os.path.islink(folder) else "a link or a file is in its way"
    return ""


def _merge(store: Store, current: State | None, base: State | None, old: State | None, workspace: Path) -> State:
    if not (current and base and old and is_file(current) and is_file(base) and is_file(old)):
        raise ConflictError("it was changed since" if current else "it was deleted since")
    mode = old.mode if current.mode == base.mode else current.mode
    if current.digest == base.digest:
        return State(mode, digest=old.digest)
    if old.digest in (base.digest, current.digest):
        return State(mode, digest=current.digest)
    texts = [store.get(state.digest) for state in (current, base, old)]
    return State(mode, digest=store.put(_merge_lines(texts, store.path.parent, workspace)))


def _merge_lines(texts: list[bytes], private: Path, workspace: Path) -> bytes:
    if not (program := find_program("git", workspace)):
        raise ConflictError("it was changed since, and merging needs git")
    names = ["current", "base", "old"]
    # This way git reads no settings and finds no repository.
    env = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_DIR": os.devnull}
    with tempfile.TemporaryDirectory(dir=private) as folder:
        for name, text in zip(names, texts, strict=True):
            Path(folder, name).write_bytes(text)
        git = subprocess.run(
            [program, "merge-file", "-p", *names], cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True
        )
    if git.returncode:
        raise ConflictError("later changes overlap the ones to undo")
    return git.stdout
