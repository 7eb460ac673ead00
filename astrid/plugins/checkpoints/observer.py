"""Works out which paths a write changes: for a program's paused system call, and for a file tool's edit."""

import os
import stat
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from astrid.guard.sandbox.monitor import WriteCall
from astrid.guard.sandbox.paths import CONTROLS, within
from astrid.guard.sandbox.seccomp import Syscall
from astrid.plugins.checkpoints.change_log import ChangeLog, same_content
from astrid.plugins.checkpoints.classifier import PathCategory, PathClassifier
from astrid.plugins.checkpoints.open_files import ExpectedEvents
from astrid.plugins.checkpoints.recorder import ChangeRecorder
from astrid.plugins.checkpoints.types import (
    FileState,
    OpenStep,
    StepOutcome,
    entries_below,
    is_folder,
    lstat_or_none,
    signature,
    stamp,
    unpack,
    unsaved,
)
from astrid.util.files import remove_drafts


class CreatedPaths:
    """The paths that sandboxed commands created. The sandbox may move these aside, and never anyone else's files."""

    def __init__(self, log: ChangeLog, classifier: PathClassifier) -> None:
        self.paths: set[str] = set()  # announced by sandboxed commands, and not removed by them since
        self._log, self._classifier = log, classifier

    def at(self, path: str) -> Iterator[str]:
        """The largest parts of what is at `path` that are wholly the work of commands. Flush the recorder first."""
        if self._is_all_created(path):
            yield path
        elif not path.endswith("/.git"):
            for entry in _entries(path):
                yield from self.at(entry)
        elif path in self.paths:  # someone else has used the repository, so take only the parts that can run a program
            yield from (*self.at(f"{path}/config"), *self.at(f"{path}/hooks"))

    def _is_all_created(self, path: str) -> bool:
        return path in self.paths and self._is_unchanged(path) and all(map(self._is_all_created, _entries(path)))

    def _is_unchanged(self, path: str) -> bool:
        if not (found := lstat_or_none(path)):
            return False
        if self._classifier.of(path).kind == "git":  # changes inside .git are not recorded
            return True
        query = "SELECT source, new FROM changes WHERE path = ? ORDER BY id DESC LIMIT 1"
        source, new = self._log.store.query(query, (os.fsencode(path),)).fetchone() or ("", None)
        return source == "command" and unpack(new) in (unsaved(found), self._log.save(path, found))


def _entries(path: str) -> list[str]:
    try:
        return [] if os.path.islink(path) else [f"{path}/{name}" for name in sorted(os.listdir(path))]
    except OSError:
        return []


IN_GIT = "commits, branches and the rest of git's own data are not taken back"
OUTSIDE = "it is outside the workspace"
_NOT_FILES = ("/dev/", "/proc/", "/sys/", "/run/user/", "/run/lock/")
_TEMPORARY = ("/tmp/", "/var/tmp/")
_USER_CACHES = ("/.cache/", "/.npm/", "/__pycache__/", "/.cargo/registry/", "/.cargo/.", "/go/pkg/")
_GIT_SCRATCH = (".lock", "/FETCH_HEAD", "/gc.pid", "/gc.log")
_EVENTS = {"open": ExpectedEvents(closes=1), "remove": ExpectedEvents(moves=1)}
_EVENTS |= dict.fromkeys(("create", "mkdir"), ExpectedEvents())
_EVENTS |= dict.fromkeys(("link", "modify"), ExpectedEvents(modifies=True))
_OUTSIDE_TRACKED, _OUTSIDE_NAMED = 2000, 20


class WriteObserver:
    """Passes each path that a system call is about to change to the `ChangeRecorder`, or notes why it cannot."""

    def __init__(self, log: ChangeLog, classifier: PathClassifier, recorder: ChangeRecorder) -> None:
        self._log, self._classifier, self._recorder = log, classifier, recorder
        self._created = CreatedPaths(log, classifier)
        self._scratch: set[str] = set()  # temporary files that unsandboxed commands made
        self._new_repositories: set[str] = set()  # the `.git` folders that were made in this turn
        self._links: dict[int, set[str]] = {}  # names by inode
        self._searched: OpenStep | None = None

    def before(self, step: OpenStep, write: WriteCall, call: Syscall | None) -> None:
        operation, path, source = write
        if operation == "exchange":
            self._rename(step, source, path, call)
            self._rename(step, path, source, call)
        elif operation == "rename":
            self._rename(step, source, path, call)
        else:
            self._change(step, write, call)

    def _change(self, step: OpenStep, write: WriteCall, call: Syscall | None) -> None:
        operation, path, source = write
        category = self._classifier.of(path)
        if category.kind == "private" or (category.kind == "outside" and path.startswith(_NOT_FILES)):
            return
        found = lstat_or_none(path)
        if operation in ("create", "mkdir", "link") if found else operation in ("remove", "modify"):
            return  # it is going to fail
        if operation == "open" and found and not stat.S_ISREG(found.st_mode):
            return
        if operation == "link" and category.kind != "output" and (linked := lstat_or_none(source)):
            self._links.setdefault(linked.st_ino, set()).update((source, path))
        elif operation in ("open", "modify") and found and stat.S_ISREG(found.st_mode) and found.st_nlink > 1:
            for name in self._other_names(step, path, category, found):
                self._touch(step, name, self._classifier.of(name), found, call, ExpectedEvents(modifies=True))
        if found and stat.S_ISSOCK(found.st_mode) and not self._recorder.knows(path):
            return  # a server removes its stale socket, which nothing could bring back
        if category.kind == "git" and operation == "remove" and self._destroys_repository(path, category.top, call):
            category = PathCategory("source", category.top)  # saved like any file, and shown as one line
        self._touch(step, path, category, found, call, _EVENTS[operation])
        if operation == "remove":
            self._created.paths.discard(path)
        if operation == "mkdir" and call and (inside := self._classifier.inside(path)).kind == "output":
            self._recorder.note_output_folder(step, path, inside)

    def take_created(self, step: OpenStep, paths: Iterable[str]) -> list[str]:
        """What sandboxed commands created at or below these paths. The caller is about to remove it."""
        self._recorder.flush()
        outermost = [part for path in paths for part in self._created.at(path)]
        for path in outermost:
            self._log.forget_unrecorded(path)
            for entry in (path, *(entry.path for entry in entries_below(path))):
                self._created.paths.discard(entry)
                if (category := self._classifier.of(entry)).kind in ("source", "output"):
                    self._recorder.before_write(step, entry, category, None, None)
        return outermost

    def begin_turn(self) -> None:
        self._scratch.clear()
        self._new_repositories.clear()
        self._links.clear()
        self._searched = None

    def note_outside(self, step: OpenStep) -> None:
        """Record which paths a command has changed outside the workspace."""
        if not step.outside:
            return
        changed = sorted(path for path, before in step.outside.items() if signature(lstat_or_none(path)) != before)
        new_folders = tuple(f"{path}/" for path in changed)
        outermost = [path for path in changed if not path.startswith(new_folders)]
        for path in outermost[:_OUTSIDE_NAMED]:
            self._log.note_unrecorded(path, OUTSIDE)
        if len(outermost) > _OUTSIDE_NAMED or len(step.outside) >= _OUTSIDE_TRACKED:
            self._log.note_unrecorded(f"more files of `{step.label}`", "they are outside the workspace")
        step.outside = {}

    def _destroys_repository(self, path: str, top: str, call: Syscall | None) -> bool:
        """Whether removing this path takes a nested repository apart, and is not git's own upkeep of it."""
        if top in self._new_repositories or path.endswith(_GIT_SCRATCH):
            return False
        if any(within(root, [os.path.dirname(top)]) for root in self._classifier.roots):
            return False
        if path in self._created.paths and (os.path.basename(path) in CONTROLS or "/hooks/" in path[len(top) :]):
            return False  # a rewind must not put in place what a sandboxed command wrote for git to run
        program, *words = _command_line(call)
        return not os.path.basename(program).startswith(b"git") or b"clean" in words

    def _rename(self, step: OpenStep, source: str, target: str, call: Syscall | None) -> None:
        if not (found := lstat_or_none(source)):
            return
        pairs = [(source, target)]
        if stat.S_ISDIR(found.st_mode) and {"source", "output"} & {self._classifier.of(it).kind for it in pairs[0]}:
            pairs += [(entry.path, target + entry.path[len(source) :]) for entry in entries_below(source)]
        for old_name, new_name in pairs:
            # The watches of a folder's entries move with it, so their events cannot be matched to their names.
            leaving, arriving = ExpectedEvents(moves=1), ExpectedEvents(self._recorder.open_count(old_name), moves=1)
            for path, events in ((old_name, leaving), (new_name, arriving)):
                category, expected = self._classifier.of(path), events if old_name == source else None
                self._touch(step, path, category, lstat_or_none(path), call, expected)
            self._recorder.note_rename(old_name, new_name)
            self._created.paths.discard(old_name)
            self._log.store.commit_if_long()

    def _touch(
        self,
        step: OpenStep,
        path: str,
        category: PathCategory,
        found: os.stat_result | None,
        call: Syscall | None,
        events: ExpectedEvents | None,
    ) -> None:
        if category.kind == "output":
            # Caches are not saved. New entries in one are noted, so that a rewind can remove the folder.
            if not (found and category.is_cache and not self._recorder.knows(path)):
                self._recorder.before_write(step, path, category, call, events)
            return
        if step.sandboxed and (category.kind == "source" or (category.kind == "git" and not found)):
            self._created.paths.add(path)
        if category.kind == "source":
            self._recorder.before_write(step, path, category, call, events)
        elif category.kind == "git":
            if path == category.top and not found and events == _EVENTS["mkdir"]:
                self._new_repositories.add(path)
            if not (path.endswith(_GIT_SCRATCH) or (path.endswith("/index") and _only_refreshes_index(call))):
                self._log.note_unrecorded(category.top, IN_GIT)
        elif category.kind == "outside" and step.outside is not None and len(step.outside) < _OUTSIDE_TRACKED:
            if not found and path.startswith(_TEMPORARY):
                self._scratch.add(path)
            elif path not in self._scratch and not any(part in f"{path}/" for part in _USER_CACHES):
                step.outside.setdefault(path, signature(found))

    def _other_names(self, step: OpenStep, path: str, category: PathCategory, found: os.stat_result) -> Iterator[str]:
        """The other hard links of a file, which change with it. Finding them may take one tree search a step."""
        unknown = len(self._links.get(found.st_ino, ())) < found.st_nlink
        if unknown and category.kind == "source" and self._searched is not step:
            self._searched = step
            first_names: dict[int, str] = {}
            for entry in (entry for root in self._classifier.roots for entry in entries_below(root)):
                if (first := first_names.setdefault(entry.inode(), entry.path)) != entry.path:
                    self._links.setdefault(entry.inode(), set()).update((first, entry.path))
        names = self._links.get(found.st_ino, set()) - {path}
        return (name for name in names if (other := lstat_or_none(name)) and os.path.samestat(other, found))


def _only_refreshes_index(call: Syscall | None) -> bool:
    """These git commands rewrite the index only to note the files' times."""
    return not {b"status", b"diff", b"describe", b"--refresh"}.isdisjoint(_command_line(call))


def _command_line(call: Syscall | None) -> list[bytes]:
    try:
        return Path(f"/proc/{call.thread}/cmdline").read_bytes().split(b"\0") if call else [b""]
    except OSError:
        return [b""]


WAIT_SECONDS = 1  # for another edit of the same file, which may belong to a suspended astrid


def is_being_edited(log: ChangeLog, paths: Iterable[str]) -> bool:
    """Edits of one file wait for each other, so that each one reads what the other wrote."""
    edits = (step for step in log.open_steps() if step.kind == "edit" and step.alive)
    return any(time.time() - step.time < WAIT_SECONDS and not set(step.scope).isdisjoint(paths) for step in edits)


class EditRecorder:
    """Records one call of astrid's own file tools, which name their files beforehand."""

    def __init__(self, log: ChangeLog, step: OpenStep) -> None:
        self._log, self._step = log, step
        self.is_written = False  # by the recorder itself, so it is done whatever has become of astrid
        self._rows: dict[str, tuple[int, FileState | None]] = {}  # each path's change and its old state
        self._intended: dict[str, FileState | None] | None = None
        self._file_bytes = log.settings.file_bytes  # or a huge file would be copied only for the tool to refuse it
        for path in sorted(_with_missing_folders(step.scope)):
            if path.endswith("/.git"):
                log.note_unrecorded(path, IN_GIT)
            else:
                self._begin(path)

    def save_whatever_the_size(self) -> None:
        """The files are about to be written, so they are within the tool's own limit."""
        self._file_bytes = sys.maxsize
        for path, (change, old) in list(self._rows.items()):
            if old and not old.saved:
                self._log.drop_change(change)
                self._begin(path)

    def intend(self, contents: Mapping[str, bytes | None]) -> None:
        """What is about to be written. It is recorded as the result even if someone saves over it a moment later."""
        self.save_whatever_the_size()
        self._intended = {}
        for path, (change, old) in list(self._rows.items()):
            if path in contents:
                self._log.drop_change(change)
                change, old = self._begin(path)  # someone may have saved it since the edit began
                data = contents[path]
                mode = old.mode if old else stat.S_IFREG | 0o644
                new = None if data is None else FileState(mode, True, self._log.store.put(data))
            elif not old and any(within(file, [path]) and data is not None for file, data in contents.items()):
                new = FileState(stat.S_IFDIR | 0o755)
            else:
                new = old
            self._intended[path] = new
            self._log.update_change(change, "edit", new, is_open=True)

    def end(self, outcome: StepOutcome) -> None:
        log, outcome = self._log, "done" if self.is_written else outcome
        for path, (change, old) in self._rows.items():
            if outcome == "killed":
                remove_drafts(Path(path))
            new, certain = self._save(path, lstat_or_none(path)), True
            if self._intended is None:
                certain = outcome == "done"
                if is_folder(new) and not old and path in self._step.scope:  # a folder was moved here whole
                    for entry in entries_below(path):
                        moved = self._save(entry.path, lstat_or_none(entry.path))
                        log.add_change(self._step.id, entry.path, "edit", None, moved)
            elif not same_content(new, self._intended[path]):
                certain = outcome == "done" or self._intended[path] == old
                new = self._intended[path] if certain else new
            if new == old or (outcome == "failed" and not certain):
                log.drop_change(change)
            else:
                log.update_change(change, "edit" if certain else "uncertain", new)

    def _begin(self, path: str) -> tuple[int, FileState | None]:
        found = lstat_or_none(path)
        old = self._save(path, found)
        old_stamp = stamp(found) if found else None
        change = self._log.add_change(self._step.id, path, "edit", old, old, old_stamp, is_open=True)
        self._rows[path] = change, old
        return change, old

    def _save(self, path: str, found: os.stat_result | None) -> FileState | None:
        return self._log.store.save_path(path, found, self._file_bytes)


def _with_missing_folders(paths: Iterable[str]) -> set[str]:
    named = set(paths)
    for path in list(named):
        while (path := os.path.dirname(path)) not in named and not os.path.lexists(path):
            named.add(path)
    return named
