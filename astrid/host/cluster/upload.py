"""Sends a workspace to the bucket as git packs. New objects go to astrid's home, never to the user's repository."""

import asyncio
import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from astrid.config.home import workspace_folder
from astrid.guard.repository import GitError, repository_root
from astrid.host.cluster.connection import Cluster
from astrid.host.cluster.git import MOST_BYTES, Git, check_sizes, revisions, tree_sizes
from astrid.host.cluster.records import Files
from astrid.protocol.errors import UsageError
from astrid.protocol.text import first_few, valid
from astrid.util.files import CACHES, write_atomically

Progress = Callable[[int, int], None]  # the bytes sent so far, and their total
_PACK_SIZE = "16m"
_MOST_UPLOADS = 16  # that one task builds on, as a worker fetches the packs of each
_NAMES_SHOWN = 5
_NEVER_NEW = (*CACHES, "node_modules", ".venv")  # left out unless they are tracked, even if nothing ignores them
_SUBMODULE = "160000"


class _Sent(Struct, frozen=True):
    """An earlier upload. This machine remembers them, because anything unsigned in the bucket may be forged."""

    tips: tuple[str, str]
    packs: tuple[str, ...]


class _History(Struct, frozen=True):
    head: str = ""
    paths: list[bytes] = []  # of every file that it ever held


async def upload(
    cluster: Cluster, workspace: Path, may_read: Callable[[Path], bool], progress: Progress = lambda *_: None
) -> Files:
    """Show the result's `notes` to the user: they say what was left out."""
    try:
        source = await asyncio.to_thread(_Source, cluster.home, workspace.resolve(), may_read)
        with tempfile.TemporaryDirectory(dir=source.store) as scratch:
            files = await asyncio.to_thread(source.snapshot, Path(scratch))
            return await _send(cluster, source, files, Path(scratch), progress)
    except OSError as error:
        raise UsageError(f"Cannot send the workspace: {error}.") from error


async def _send(cluster: Cluster, source: "_Source", files: Files, scratch: Path, progress: Progress) -> Files:
    # Earlier packs may hold what is withheld now, so they only count under the same conditions.
    conditions = repr((cluster.settings.storage, bool(files.head), files.shallow, sorted(source.withheld)))
    memory = source.store / f"sent-{hashlib.sha256(conditions.encode()).hexdigest()[:16]}"
    sent: list[_Sent] = []
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
        sent = msgspec.msgpack.decode(await asyncio.to_thread(memory.read_bytes), type=list[_Sent])
    sent = sent if len(sent) < _MOST_UPLOADS else sent[:1]
    for number, earlier in enumerate(sent):
        if not all(await asyncio.gather(*(cluster.bucket.keep_blob(pack) for pack in earlier.packs))):
            sent = sent[:number]
            break
    tips = (files.head, files.tree)
    if tips not in [it.tips for it in sent]:
        sizes = await asyncio.to_thread(source.pack, tips, [tip for it in sent for tip in it.tips], scratch)
        done, total, digests = 0, sum(sizes.values()), []
        progress(done, total)
        for pack, size in sizes.items():
            digests.append(await cluster.bucket.put_blob(await asyncio.to_thread(pack.read_bytes)))
            progress(done := done + size, total)
        sent.append(_Sent(tips, tuple(digests)))
        await asyncio.to_thread(write_atomically, memory, msgspec.msgpack.encode(sent))
    return replace(files, packs=tuple(dict.fromkeys(pack for it in sent for pack in it.packs)))


def store_of(home: Path, top: Path) -> Path:
    """A bare repository with the objects of what was sent from a checkout and never committed there."""
    return workspace_folder(home, top) / "cluster"


def top_to_send(workspace: Path) -> Path | None:
    """The repository that a workspace belongs to. One that holds the home folder, or ignores it, does not count."""
    top = repository_root(workspace)
    if top and top != workspace:
        with contextlib.suppress(GitError):  # which means that it is not ignored
            if Path.home().resolve().is_relative_to(top) or Git(workspace)("check-ignore", "."):
                return None
    return top


class _Source:
    """A workspace and its repository, if it has one. Everything here blocks."""

    def __init__(self, home: Path, workspace: Path, may_read: Callable[[Path], bool]) -> None:
        repository = top_to_send(workspace)
        self._workspace, self._top = workspace, repository or workspace
        self._may_read = functools.cache(lambda name: may_read(self._top / name))  # the history repeats most names
        self.store = store_of(home, self._top)
        self.withheld: set[str] = set()
        self._notes: list[str] = []
        if not self.store.exists():
            self.store.parent.mkdir(parents=True, exist_ok=True)
            Git(self.store.parent)("init", "--bare", "--template=", draft := tempfile.mkdtemp(dir=self.store.parent))
            with contextlib.suppress(OSError):  # another upload was first
                os.rename(draft, self.store)
        if repository:
            places = ("--git-path", "objects", "--git-path", "index", "--git-path", "shallow")
            objects, index, shallow = Git(repository)("rev-parse", *places).split("\n")
            self._index, self._shallow = repository / index, repository / shallow
            self._git = Git(repository, {"GIT_OBJECT_DIRECTORY": str(self.store / "objects")}).borrowing(
                repository / objects
            )
        else:
            self._index, self._shallow = self.store / "index", self.store / "shallow"
            self._git = Git(workspace, {"GIT_DIR": str(self.store), "GIT_WORK_TREE": str(workspace)})
        self._in_git = bool(repository)

    def snapshot(self, scratch: Path) -> Files:
        tree, head = self._write_tree(scratch), self._git.head()
        withheld, unsent_head = tuple(map(os.fsencode, sorted(self.withheld))), ""
        if head and (reason := self._why_no_history(head)):
            self._notes.append(f"The git history was not sent, because {reason}.")
            head, unsent_head = "", head
        return Files(
            (),
            tree,
            head,
            valid(self._git("branch", "--show-current")) if self._in_git else "",
            valid(self._top.name) or "project",
            valid(os.path.relpath(self._workspace, self._top)) if self._workspace != self._top else "",
            tuple(self._shallow.read_text().split()) if head and self._shallow.exists() else (),
            tuple(map(valid, self._notes)),
            withheld,
            unsent_head,
        )

    def pack(self, tips: tuple[str, str], known: list[str], scratch: Path) -> dict[Path, int]:
        """Packs of what `known` lacks, with their sizes."""
        found = self._git("cat-file", "--batch-check", feed=revisions(known, ())).split("\n")
        still_here = [line.split()[0] for line in found if line and not line.endswith("missing")]
        options = ("--revs", "--non-empty", "--delta-base-offset", "-q", f"--max-pack-size={_PACK_SIZE}")
        self._git("pack-objects", *options, str(scratch / "new"), feed=revisions(tips, still_here))
        return {pack: pack.stat().st_size for pack in scratch.glob("*.pack")}

    def _write_tree(self, scratch: Path) -> str:
        """From a copy of the index, which spares git reading the files that have not changed."""
        with contextlib.suppress(FileNotFoundError):
            shutil.copy2(self._index, scratch / "index")
        git = self._git.using(GIT_INDEX_FILE=str(scratch / "index"))
        rows = [row.split("\t", 1) for row in git.names("ls-files", "--stage")]
        excluded = (f"--exclude={name}/" for name in _NEVER_NEW)
        changed = {*git.names("ls-files", "--modified", "--others", "--exclude-standard", *excluded, reads_files=True)}
        if conflicts := sorted({name for facts, name in rows if not facts.endswith(" 0")}):
            changed.update(conflicts)
            self._notes.append(
                f"These were sent as they are, without their merge: {first_few(conflicts, _NAMES_SHOWN)}."
            )
        nested = {name for facts, name in rows if facts.startswith(_SUBMODULE)}
        nested |= {name for name in changed if name.endswith("/")}
        names = (changed | {name for _, name in rows}) - nested
        secret = {name for name in names if not self._may_read(name)}
        present = {name for name in changed - nested - secret if _is_file(self._top / name)}
        sizes = dict.fromkeys(names - changed - secret, 0)
        check_sizes(sizes | {name: os.lstat(self._top / name).st_size for name in present})
        for option, paths in (("--force-remove", secret | (changed - nested - present)), ("--replace", present)):
            if feed := "".join(f"{path}\0" for path in sorted(paths)):
                git("update-index", "--add", option, "-z", "--stdin", feed=feed, reads_files=True)
        self.withheld |= secret
        for kind, left in (("Secret or denied files", secret), ("Submodules and other repositories", nested)):
            if left:
                self._notes.append(f"{kind} were not sent: {first_few(sorted(left), _NAMES_SHOWN)}.")
        tree = git("write-tree", reads_files=True)
        check_sizes(tree_sizes(git, tree))
        return tree

    def _why_no_history(self, head: str) -> str:
        try:
            if secret := [name for name in self._paths_in_history(head) if not self._may_read(name)]:
                self.withheld.update(secret)
                return f"it holds secret or denied files ({first_few(secret, _NAMES_SHOWN)})"
        except UsageError as error:
            return str(error)
        except GitError:
            return "this clone lacks some of it"
        return ""

    def _paths_in_history(self, head: str) -> list[str]:
        """Only the commits since the last upload are read."""
        memory, known = self.store / "history", _History()
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError, GitError):
            earlier = msgspec.msgpack.decode(memory.read_bytes(), type=_History)
            if not self._shallow.exists():
                self._git("merge-base", "--is-ancestor", earlier.head, head)
                known = earlier
        if known.head != head:
            if int(self._git("rev-list", "--objects", "--disk-usage", head)) > MOST_BYTES:
                raise UsageError(f"it is over the limit of {MOST_BYTES >> 30} GB")
            options = ("--format=", "--name-only", "--no-renames", "--root", "--diff-merges=separate")
            names = self._git.names("log", *options, head, *([f"^{known.head}"] if known.head else []), "--")
            known = _History(head, sorted({*known.paths, *map(os.fsencode, names)}))
            if not self._shallow.exists():  # a shallow history can grow at its far end
                write_atomically(memory, msgspec.msgpack.encode(known))
        return list(map(os.fsdecode, known.paths))


def _is_file(path: Path) -> bool:
    return os.path.realpath(path.parent) == str(path.parent) and (path.is_symlink() or path.is_file())
