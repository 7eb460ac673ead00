"""Replacing, removing and locking files, and finding programs."""

import contextlib
import errno
import fcntl
import os
import shutil
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO

SYSTEM_FOLDERS = ("/opt/homebrew/bin", "/usr/local/bin", "/usr/bin", "/bin")
# Folders that tools make again, so that deleting one loses nothing.
CACHES = frozenset({"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"})
_DESCRIPTORS = Path("/proc/self/fd")
_OPEN_FOLDER = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
_NO_SYMLINKS = getattr(os, "O_NOFOLLOW_ANY", 0)  # macOS: fail if any part of the path is a symlink
_distrusted: set[Path] = set()
Check = Callable[[], None]  # runs after the slow part, just before a file is replaced, and may raise to prevent that


def write_atomically(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Leave the old file or the new one, never a part. A link stays a link; `mode` is for a file that is new."""
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(target.parent, _OPEN_FOLDER)
    try:
        _replace(folder, target, [data], mode, exact_mode=False, sync=True, check=lambda: None)
    finally:
        os.close(folder)


class FileWriter(contextlib.AbstractContextManager["FileWriter"]):
    """Changes several files, each atomically and never through a symlink. Paths are absolute.

    If its `with` block raises, the changes are rolled back. That only renames files, so it works on a full disk.
    """

    def __init__(self, *, backups: bool, sync: bool = False) -> None:
        """Without `backups`, only new folders are rolled back. With `sync`, each file is flushed to the disk."""
        self._keeps_backups, self._sync = backups, sync
        self._rollback = contextlib.ExitStack()
        self._backups: set[Path] = set()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type:
            self._rollback.close()
            return
        for backup in self._backups:
            # It is not there if the folder that held it was replaced too.
            with contextlib.suppress(OSError), open_folder(backup.parent) as folder:
                if stat.S_ISDIR(os.lstat(backup.name, dir_fd=folder).st_mode):
                    shutil.rmtree(backup.name, dir_fd=folder)
                else:
                    os.unlink(backup.name, dir_fd=folder)

    def write(self, path: Path, chunks: Iterable[bytes], mode: int, *, exact_mode: bool, check: Check) -> None:
        """Write a file, or a symlink if `mode` says so, and create its missing folders.

        Without `exact_mode`, a replaced file keeps its permissions, and a new one gets `mode` less the umask.
        """

        def check_and_back_up() -> None:
            check()
            if self._keeps_backups:
                self._back_up(folder, path)

        with open_folder(path.parent, self._created) as folder:
            _replace(folder, path, chunks, mode, exact_mode=exact_mode, sync=self._sync, check=check_and_back_up)

    def make_folder(self, path: Path, mode: int) -> None:
        with open_folder(path.parent, self._created) as folder:
            os.mkdir(path.name, mode, dir_fd=folder)
        self._created(path)

    def remove(self, path: Path) -> None:
        """Remove a file, a symlink, or a folder that has no files left in it."""
        with open_folder(path.parent) as folder:
            is_folder = stat.S_ISDIR(os.lstat(path.name, dir_fd=folder).st_mode)
            if not self._keeps_backups:
                (os.rmdir if is_folder else os.unlink)(path.name, dir_fd=folder)
            elif is_folder and not self._backups.issuperset(files_below(path)):
                raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), str(path))
            else:
                self._keep(folder, path, os.rename)

    def _created(self, folder: Path) -> None:
        self._rollback.callback(folder.rmdir)

    def _back_up(self, folder: int, path: Path) -> None:
        if not os.access(path.name, os.F_OK, dir_fd=folder, follow_symlinks=False):
            self._rollback.callback(_roll_back, path, None)
            return
        try:  # a hard link leaves the file in place until it is replaced
            self._keep(folder, path, partial(os.link, follow_symlinks=False))
        except OSError:  # not every file system has hard links
            self.remove(path)

    def _keep(self, folder: int, path: Path, link_or_rename: Callable[..., None]) -> None:
        backup = _draft_name(path.name)
        link_or_rename(path.name, backup, src_dir_fd=folder, dst_dir_fd=folder)
        self._backups.add(path.with_name(backup))
        self._rollback.callback(_roll_back, path, backup)


@contextlib.contextmanager
def open_folder(path: Path, on_create: Callable[[Path], None] | None = None) -> Iterator[int]:
    """Open each part of the path from the one before, so that no symlink can lead elsewhere.

    With `on_create`, missing folders are created and reported to it.
    """
    # Without O_PATH, opening a folder needs read permission, so macOS starts at the deepest one that exists.
    start = next(filter(os.path.lexists, (path, *path.parents))) if _NO_SYMLINKS else Path("/")
    folder = os.open(start, os.O_DIRECTORY | _NO_SYMLINKS if _NO_SYMLINKS else _OPEN_FOLDER)
    try:
        for depth, name in enumerate(path.parts[len(start.parts) :], len(start.parts) + 1):
            if on_create and not os.access(name, os.F_OK, dir_fd=folder, follow_symlinks=False):
                os.mkdir(name, dir_fd=folder)
                on_create(Path(*path.parts[:depth]))
            parent, folder = folder, os.open(name, _OPEN_FOLDER, dir_fd=folder)
            os.close(parent)
        yield folder
    finally:
        os.close(folder)


def files_below(folder: Path) -> list[Path]:
    """Everything in it, at any depth, that is not a folder."""
    return [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]


def scratch_file() -> IO[bytes]:
    """A file without a name. It is in memory where possible, so that a command can still clean up a full disk."""
    if memfd_create := getattr(os, "memfd_create", None):
        return open(memfd_create("astrid"), "w+b")
    import tempfile

    return tempfile.TemporaryFile()


def _draft_name(name: str, unique: str = "") -> str:
    """A name for a temporary file beside this one: its replacement, or its backup."""
    return f".astrid-{zlib.crc32(os.fsencode(name)):08x}{unique or os.urandom(4).hex()}.tmp"


def remove_drafts(path: Path) -> None:
    """Remove the temporary files that a killed process left while writing to this path."""
    with contextlib.suppress(OSError):
        for draft in path.parent.glob(_draft_name(path.name, "?" * 8)):
            draft.unlink()


def _roll_back(path: Path, backup: str | None) -> None:
    with open_folder(path.parent) as folder:
        if backup:
            os.replace(backup, path.name, src_dir_fd=folder, dst_dir_fd=folder)
        # If the write itself failed, both names are links to one file, and renaming leaves both.
        with contextlib.suppress(FileNotFoundError):
            os.unlink(backup or path.name, dir_fd=folder)


def _replace(
    folder: int, path: Path, chunks: Iterable[bytes], mode: int, *, exact_mode: bool, sync: bool, check: Check
) -> None:
    """`folder` is the path's parent, already open."""
    draft, old = _draft_name(path.name), None
    with contextlib.suppress(FileNotFoundError):
        old = os.lstat(path.name, dir_fd=folder)
    try:
        if stat.S_ISLNK(mode):
            os.symlink(b"".join(chunks), draft, dir_fd=folder)
            _copy_owner(old, partial(os.chown, draft, dir_fd=folder, follow_symlinks=False))
            check()
        else:
            was_file = old is not None and stat.S_ISREG(old.st_mode)
            descriptor, unnamed = _create(folder, draft, 0o600 if was_file else stat.S_IMODE(mode), unnamed=sync)
            with open(descriptor, "wb") as file:
                file.writelines(chunks)
                file.flush()
                _copy_owner(old, partial(os.fchown, descriptor))
                if was_file and not exact_mode:
                    shutil.copystat(path, unnamed or path.with_name(draft))
                    os.utime(descriptor)
                if exact_mode:
                    os.fchmod(descriptor, stat.S_IMODE(mode))
                if sync:
                    os.fsync(descriptor)
                check()
                if unnamed:  # Python follows the link in /proc only when it is given a folder's descriptor
                    with contextlib.suppress(FileExistsError):
                        os.link(unnamed, path.name, dst_dir_fd=folder)
                        return
                    os.link(unnamed, draft, dst_dir_fd=folder)
        os.replace(draft, path.name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)


def _copy_owner(old: os.stat_result | None, chown: Callable[[int, int], None]) -> None:
    if old:
        with contextlib.suppress(PermissionError):  # only root may give a file away
            chown(old.st_uid, old.st_gid)


def _create(folder: int, draft: str, mode: int, *, unnamed: bool) -> tuple[int, Path | None]:
    """A new open file. Where it can be `unnamed`, so that a kill leaves nothing, its path in /proc comes with it."""
    if unnamed and hasattr(os, "O_TMPFILE") and _DESCRIPTORS.exists():
        with contextlib.suppress(OSError):
            descriptor = os.open(".", os.O_WRONLY | os.O_TMPFILE, mode, dir_fd=folder)
            return descriptor, _DESCRIPTORS / str(descriptor)
    return os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder), None


def remove_folder(folder: Path) -> None:
    """Like `shutil.rmtree`, but it also removes read-only folders, such as those in Go's module cache."""
    for parent, names, _ in os.walk(folder):
        for name in names:
            if not os.path.islink(inner := os.path.join(parent, name)):
                os.chmod(inner, 0o700)
    shutil.rmtree(folder)


class Lock(contextlib.AbstractContextManager["Lock"]):
    """A lock on a file, shared between processes. It is held until it is closed or the process ends."""

    def __init__(self, path: Path, *, wait: bool = True, shared: bool = False) -> None:
        """Without `wait`, raises `BlockingIOError` if another holds it."""
        self._file = open(os.open(path, os.O_CREAT | os.O_RDWR, 0o600), "rb", buffering=0)  # noqa: SIM115
        try:
            fcntl.flock(self._file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        except BaseException:
            self._file.close()
            raise

    def close(self) -> None:
        if not self._file.closed:
            # Closing alone would leave it held by any child that another thread is just starting.
            fcntl.flock(self._file, fcntl.LOCK_UN)
            self._file.close()

    def __exit__(self, *_: object) -> None:
        self.close()


def distrust_programs_in(folder: Path) -> None:
    """For the checkout behind a worktree, to which sandboxed commands may have written as well."""
    _distrusted.add(folder)


def trusted_path(*workspaces: Path) -> list[str]:
    """The folders on PATH in which no sandboxed command could have put a program."""
    return [folder for folder in os.get_exec_path() if _is_trusted(folder, workspaces)]


def _is_trusted(folder: str, workspaces: tuple[Path, ...]) -> bool:
    writable = tuple(os.path.join(it, "") for it in (*workspaces, *_distrusted))
    return os.path.isabs(folder) and not f"{os.path.realpath(folder)}/".startswith(writable)


def find_program(name: str, workspace: Path) -> str | None:
    """For running outside the sandbox."""
    on_path = os.get_exec_path()
    for folder in (*(it for it in SYSTEM_FOLDERS if it in on_path), *on_path):
        if (program := shutil.which(name, path=folder)) and _is_trusted(folder, (workspace,)):
            return program
    return None
