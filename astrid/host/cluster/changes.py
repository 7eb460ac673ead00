"""Follows what a session on a worker does to its files and to git, so that another worker can go on from there."""

import asyncio
import contextlib
import os
import stat
import time
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import msgspec

from astrid.guard.boundary import Boundary
from astrid.guard.repository import GitError, first_line
from astrid.host.cluster import git_state
from astrid.host.cluster.connection import Cluster
from astrid.host.cluster.git import MOST_FILE_BYTES, UNCONFIGURED, Git, revisions
from astrid.host.cluster.records import GIT_STATE, ChangedFile, GitState
from astrid.host.cluster.unpack import is_safe_path
from astrid.plugins.interfaces import WriteJournal, Written
from astrid.protocol.events import MAIN
from astrid.protocol.messages import Notice
from astrid.protocol.text import first_few, valid
from astrid.runtime.context import SessionContext
from astrid.util.files import open_folder

_INLINE_BYTES = 64 * 1024  # a larger file is a blob of its own
_CLOCK_TICK_SECONDS = 0.02
_STEP_BYTES = 1024**2  # and so is each file once a step holds this much
_NAMES_SHOWN = 50


class ChangeTracker:
    def __init__(self, cluster: Cluster, session: SessionContext, top: Path) -> None:
        """Make it after `unpack`, before the session's first step. `top` is the top of the checkout."""
        self._bucket, self._session, self._top = cluster.bucket, session, top.resolve()
        self._git = Git(self._top, UNCONFIGURED)
        self._pending: dict[str, Written] | None = None  # kept until it is stored, as the bucket may be down
        self._stamps: dict[str, object] = {}  # of each path, when it was last collected
        self._git_stamp = git_state.stamp(self._top)
        self._git_state: GitState | None = None
        # The git objects that the bucket has, with all that they lead to.
        self._stored = {first_line(str(self._top / ".git" / git_state.UNPACKED_HEAD))}
        self._news: list[ChangedFile] = []  # what was left out since the last step
        self._told: set[bytes] = set()
        self._tracked: dict[str, bool] = {}  # by folder of dependencies, whether git tracks it

    async def collect(self) -> tuple[ChangedFile, ...]:
        """The changes since the last call that returned."""
        for journal in self._session.plugins(WriteJournal):
            if (written := await journal.written()) is not None:
                self._pending = (self._pending or {}) | {it.path: it for it in written}
        if self._pending is None:
            return ()
        stamps: dict[str, object] = {}
        changes, room = [], _STEP_BYTES
        waiting = list(reversed(self._pending.values()))
        while True:
            batch, git_stamp = await asyncio.to_thread(self._read_some, waiting, stamps)
            for change in batch:
                if stat.S_ISREG(change.mode) and len(change.data) > min(_INLINE_BYTES, max(room, 1024)):
                    changes.append(ChangedFile(change.path, change.mode, blob=await self._bucket.put_blob(change.data)))
                else:
                    changes.append(change)
                    room -= len(change.data)
            if not waiting:
                break
        if git_stamp != self._git_stamp:
            changes += await self._git_changes()
        self._pending, self._git_stamp = None, git_stamp
        self._stamps |= stamps
        self._tell()
        return tuple(changes)

    def _read_some(self, waiting: list[Written], stamps: dict[str, object]) -> tuple[list[ChangedFile], object]:
        """Takes paths from `waiting` until enough is in memory."""
        changes, size = [], 0
        while waiting and size < MOST_FILE_BYTES:
            written = waiting.pop()
            name = written.path.removeprefix(f"{self._top}/")
            if is_safe_path(name) and not self._is_installed(written) and (change := self._read(name, stamps)):
                changes.append(change)
                size += len(change.data)
        return changes, git_state.stamp(self._top)

    def _is_installed(self, written: Written) -> bool:
        if not (folder := written.installed_in) or written.path.removeprefix(f"{self._top}/") in self._stamps:
            return False
        if folder not in self._tracked:
            self._tracked[folder] = False
            with contextlib.suppress(GitError):
                self._tracked[folder] = bool(self._git("ls-files", "--", f":(literal){folder}"))
        return not self._tracked[folder]

    def _read(self, name: str, stamps: dict[str, object]) -> ChangedFile | None:
        """None if there is nothing new to store. A running command may swap in a link, so none is followed."""
        path, key = self._top / name, os.fsencode(name)
        try:
            with open_folder(path.parent) as folder:
                found = os.lstat(path.name, dir_fd=folder)
                if (stamp := (found.st_ino, found.st_size, found.st_ctime_ns)) == self._stamps.get(name):
                    return None
                # A second write within one tick of the file system's clock would leave the same stamp.
                stamps[name] = stamp if time.time() - found.st_ctime > _CLOCK_TICK_SECONDS else None
                if stat.S_ISDIR(found.st_mode):
                    return ChangedFile(key, found.st_mode)
                if stat.S_ISLNK(found.st_mode):
                    return ChangedFile(key, found.st_mode, os.fsencode(os.readlink(path.name, dir_fd=folder)))
                if not stat.S_ISREG(found.st_mode):
                    return None
                if not self._may_travel(path):
                    return self._leave_out(key, "secret or denied")
                if found.st_size > MOST_FILE_BYTES:
                    return self._leave_out(key, f"over {MOST_FILE_BYTES >> 20} MB")
                with open(os.open(path.name, os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb") as file:
                    return ChangedFile(key, found.st_mode, file.read(MOST_FILE_BYTES))
        except (FileNotFoundError, NotADirectoryError):
            stamps[name] = "deleted"
            return None if self._stamps.get(name) == "deleted" else ChangedFile(key)
        except OSError as error:
            return self._leave_out(key, f"unreadable: {error.strerror}")

    def _may_travel(self, path: Path) -> bool:
        """Git also writes above a workspace that is a subfolder, where the session sees only astrid's secret home."""
        workspace = self._session.workspace
        if workspace.boundary.contains(path):
            return workspace.policy.may_read(path)
        return self._whole.classify(path) != "secret"

    @cached_property
    def _whole(self) -> Boundary:
        return Boundary(self._top, (), (), self._session.home)

    def _leave_out(self, path: bytes, reason: str) -> ChangedFile:
        change = ChangedFile(path, left_out=reason)
        self._news.append(change)
        return change

    def _tell(self) -> None:
        """The agent too, as it can still keep the work in another form."""
        news, self._news = [it for it in self._news if it.path not in self._told], []
        if news:
            self._told.update(it.path for it in news)
            text = f"This will not reach the user or another worker, and goes with this task's folder: {named(news)}."
            self._session.warn(text)
            self._session.agents[MAIN].post(Notice("cluster", text), wake=False)

    async def _git_changes(self) -> list[ChangedFile]:
        try:
            state, tips, pack = await asyncio.to_thread(self._pack_git)
        except (GitError, OSError) as error:
            self._git_state = None  # so that the next sound state is stored, even if it is the last one again
            return [self._leave_out(GIT_STATE, valid(str(error)))]
        if state == self._git_state:
            return []
        blob = await self._bucket.put_blob(pack) if pack else ""
        self._git_state, self._stored = state, tips
        return [ChangedFile(GIT_STATE, stat.S_IFDIR, msgspec.msgpack.encode(state), blob)]

    def _pack_git(self) -> tuple[GitState, set[str], bytes]:
        """With its commits and tree, and a pack of what the bucket lacks."""
        if (state := git_state.read(self._git)) == self._git_state:
            return state, self._stored, b""
        tips = {state.staged, *git_state.commits(self._git, state)}
        return state, tips, self._git.pack(revisions([*tips, *git_state.conflicting_blobs(state)], self._stored))


def left_out(changes: Iterable[ChangedFile]) -> list[ChangedFile]:
    """Those that could not be stored, and that no later change has made up for."""
    missing: dict[bytes, ChangedFile] = {}
    for change in changes:
        missing.pop(change.path, None)
        if change.left_out:
            missing[change.path] = change
        elif missing and not stat.S_ISDIR(change.mode):  # it may have been a folder with some of them
            missing = {path: it for path, it in missing.items() if not path.startswith(change.path + b"/")}
    return list(missing.values())


def named(missing: Iterable[ChangedFile]) -> str:
    names = ((it, "the latest commits" if it.path == GIT_STATE else valid(os.fsdecode(it.path))) for it in missing)
    return first_few([f"{name} ({change.left_out})" for change, name in names], _NAMES_SHOWN)
