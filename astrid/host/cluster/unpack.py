"""Makes a checkout from a workspace that was sent, and the changes since. No hook or configuration comes with it."""

import asyncio
import contextlib
import os
import re
import shutil
import stat
import tempfile
import time
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from astrid.host.cluster import git_state
from astrid.host.cluster.connection import Cluster
from astrid.host.cluster.git import UNCONFIGURED, Git, check_objects, check_sizes, tree_sizes
from astrid.host.cluster.records import GIT_STATE, ChangedFile, Files, GitState
from astrid.protocol.errors import UsageError
from astrid.util.files import FileWriter, open_folder, remove_folder

_CACHE_SECONDS = 7 * 24 * 3600  # a pack that no task has used for so long is deleted
_GIT_FOLDER = re.compile(r"(\.git|git~1)[ .]*([:\\].*)?", re.IGNORECASE | re.DOTALL)


def is_safe_path(path: str) -> bool:
    """Whether it stays below its folder and out of `.git`, however the file system folds names."""
    visible = path if path.isascii() else "".join(it for it in path if unicodedata.category(it) != "Cf")
    parts = visible.split("/")
    return "\0" not in path and not any(part in ("", ".", "..") or _GIT_FOLDER.fullmatch(part) for part in parts)


async def unpack(
    cluster: Cluster,
    files: Files,
    changes: Iterable[ChangedFile],
    folder: Path,
    only: Callable[[str], bool] | None = None,
) -> Path:
    """Returns the workspace. The top of its checkout is `folder / files.name`, which must not exist yet.

    With `only`, the other files that were sent are in the repository, but not checked out.
    """
    _check_names(files.name, *filter(None, [files.inner]))
    if "/" in files.name:
        raise UsageError(f"{files.name!r} is not a folder's name, so nothing was unpacked.")
    top, changes = await asyncio.to_thread(folder.resolve) / files.name, [it for it in changes if not it.left_out]
    packs = [*files.packs, *(it.blob for it in changes if it.path == GIT_STATE and it.blob)]
    try:
        cached = [await _fetch(cluster, digest, files) for digest in dict.fromkeys(packs)]
        await asyncio.to_thread(_check_out, files, cached, top, only)
        await apply_changes(cluster, changes, top)
        await asyncio.to_thread(_make_folder, top / files.inner)
    except OSError as error:
        raise UsageError(f"Cannot unpack the workspace: {error}.") from error
    return top / files.inner


async def apply_changes(cluster: Cluster, changes: list[ChangedFile], top: Path) -> None:
    last: dict[bytes, ChangedFile] = {}
    for change in changes:  # only the last change of a path counts, in the place where it came
        last.pop(change.path, None)
        last[change.path] = change
    state = last.pop(GIT_STATE, None)
    _check_names(*map(os.fsdecode, last))
    sizes = {}
    for change in last.values():
        data = await cluster.bucket.get_blob(change.blob) if change.blob else change.data
        sizes[os.fsdecode(change.path)] = len(data)
        if change.blob:
            check_sizes(sizes)
        await asyncio.to_thread(write_file, top / os.fsdecode(change.path), change.mode, data, top)
    if state:
        await asyncio.to_thread(
            git_state.restore, Git(top, UNCONFIGURED), msgspec.msgpack.decode(state.data, type=GitState)
        )


def _check_names(*paths: str) -> None:
    if (unsafe := next((path for path in paths if not is_safe_path(path)), None)) is not None:
        raise UsageError(f"The path {unsafe!r} leads out of the workspace or into .git, so it was not unpacked.")


def _object_format(files: Files) -> str:
    return f"--object-format={'sha256' if len(files.tree) == 64 else 'sha1'}"


async def _fetch(cluster: Cluster, digest: str, files: Files) -> Path:
    """The folder in this machine's cache that holds a pack and its index."""
    check_objects(digest)
    cached = cluster.home / "cluster" / "packs" / digest

    def store(data: bytes) -> None:
        cached.parent.mkdir(parents=True, exist_ok=True)
        for old in cached.parent.iterdir():
            with contextlib.suppress(OSError):
                if time.time() - old.stat().st_mtime > _CACHE_SECONDS:
                    shutil.rmtree(old)
        with tempfile.TemporaryDirectory(dir=cached.parent) as scratch:
            (draft := Path(scratch, "pack")).mkdir()
            (pack := draft / f"pack-{digest}.pack").write_bytes(data)
            Git(draft, UNCONFIGURED)("index-pack", _object_format(files), str(pack))
            with contextlib.suppress(OSError):  # another task was first
                draft.rename(cached)

    try:
        await asyncio.to_thread(os.utime, cached)
    except FileNotFoundError:
        await asyncio.to_thread(store, await cluster.bucket.get_blob(digest))
    return cached


def _check_out(files: Files, packs: list[Path], top: Path, only: Callable[[str], bool] | None) -> None:
    check_objects(files.tree, files.head, files.unsent_head, *files.shallow)
    top.mkdir(parents=True)
    git = Git(top, UNCONFIGURED)
    git("init", "--template=", _object_format(files), f"--initial-branch={files.branch or 'main'}")
    for file in (file for pack in packs for file in pack.iterdir()):
        # Through a hard link, one task could change what the next one gets.
        shutil.copyfile(file, top / ".git/objects/pack" / file.name)
    if files.shallow:
        (top / ".git/shallow").write_text("".join(f"{commit}\n" for commit in files.shallow))
    check_sizes(sizes := tree_sizes(git, files.tree))
    # Git refuses a path that leaves the folder or enters .git.
    git("read-tree", "--reset", *([] if only else ["-u"]), files.tree)
    if only:
        git("checkout-index", "-z", "--stdin", feed="".join(f"{name}\0" for name in filter(only, sizes)))
    head = first_commit(git, files)
    git("update-ref", *(["--no-deref"] if files.head and not files.branch else []), "HEAD", head)
    (top / ".git" / git_state.UNPACKED_HEAD).write_text(head)
    if files.head:
        git("read-tree", "--reset", head)


def first_commit(git: Git, files: Files) -> str:
    """Where no history was sent, one commit stands for it, so that git can show what the agent changes."""
    return files.head or git.commit(files.tree, "The files as they were sent")


def _make_folder(path: Path) -> None:
    with open_folder(path, lambda _: None):
        pass


def write_file(path: Path, mode: int, data: bytes, top: Path) -> None:
    """Whatever is in the way is removed, and no link is followed."""
    for parent in reversed(path.parents[: len(path.parts) - len(top.parts) - 1]):
        if parent.is_symlink() or parent.is_file():
            if not mode:
                return
            parent.unlink()
    if path.is_dir() and not path.is_symlink():
        if not stat.S_ISDIR(mode):
            remove_folder(path)
    else:
        path.unlink(missing_ok=True)
    if stat.S_ISDIR(mode):
        _make_folder(path)
        path.chmod(mode & 0o777 | 0o700)
    elif mode:
        kind = stat.S_IFLNK if stat.S_ISLNK(mode) else stat.S_IFREG
        with FileWriter(backups=False) as writer:
            writer.write(path, [data], kind | mode & 0o777, exact_mode=True, check=lambda: None)
