"""Runs a sub-agent or a whole session in a worktree: its boundary, its rules, and the report at the end."""

import asyncio
import contextlib
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from astrid.config.home import astrid_home
from astrid.guard.boundary import Boundary, Zone
from astrid.guard.patterns import PathMatcher, PathPattern, escape_path
from astrid.guard.repository import current_branch
from astrid.guard.rules import Rule
from astrid.plugins.checkpoints.batch import TreeChange
from astrid.plugins.worktrees.merge import why_kept, workspace_views
from astrid.plugins.worktrees.repoint import repointed_variables
from astrid.plugins.worktrees.store import Worktree, WorktreeStore, store_of, top_of
from astrid.protocol.dialogs import as_text
from astrid.protocol.errors import AstridError, ToolError
from astrid.protocol.wording import counted
from astrid.runtime.authorizer import ISOLATION
from astrid.runtime.context import SessionContext
from astrid.runtime.workspace import Rules, Workspace
from astrid.util.tasks import run_to_completion

DISCARD = "an agent whose writes are thrown away"  # the source of its rules
_LASTING = ("bash:git(*)", "bash:full(*)", "worktree_apply", "memory")  # their writes would outlast its worktree


class AgentWorktree:
    """A sub-agent's worktree. The constructor blocks, so use `create` on the event loop."""

    def __init__(self, session: SessionContext, original: Workspace, name: str) -> None:
        self._original = original
        self.name = "-".join([*re.findall("[a-z0-9]+", name.lower()[:30]), os.urandom(3).hex()])
        self.tree = self._add(session)
        folder = session.log.folder / "agents" / self.name
        self.workspace = _open_workspace(session, original, self._rules(), self.tree, folder, keep_added=False)

    def _add(self, session: SessionContext) -> Worktree:
        return store_of(session).add(self.name, self._original.root, self._original.policy.may_read)

    def _rules(self) -> Rules:
        return self._original.rules

    @classmethod
    async def create(cls, session: SessionContext, original: Workspace, name: str) -> "AgentWorktree":
        made: list[AgentWorktree] = []
        try:
            await run_to_completion(lambda: made.append(cls(session, original, name)))
        except (AstridError, OSError) as error:
            raise ToolError(str(error)) from error
        except asyncio.CancelledError:
            for worktree in made:
                await worktree.finish()
            raise
        return made[0]

    async def finish(self) -> str:
        await self.workspace.close()
        return await run_to_completion(self._report)

    def _report(self) -> str:
        changes, note = _remove_if_empty(self.tree)
        if not changes:
            return note or "It changed no file, so its worktree was removed."
        return (
            f"Its changes are in the worktree {self.tree.name} and not yet in your workspace. To take them, call "
            f'use_tool with name "worktree_apply" and arguments {{"name": "{self.tree.name}"}}.\n\n'
            f"{as_text(workspace_views(self._original, changes))}"
        )


class DisposableWorktree(AgentWorktree):
    """A place to try things out. Git shows the same changes as in the original, and it goes with all that is in it."""

    def _add(self, session: SessionContext) -> Worktree:
        store = store_of(session, disposable=True)
        store.remove_abandoned()
        tree = store.add(self.name, self._original.root, self._original.policy.may_read)
        try:
            tree.mirror_git_state(top_of(self._original.root))
        except (AstridError, OSError):
            tree.remove()
            raise
        return tree

    def _rules(self) -> Rules:
        """It may read the originals, which its task may name."""
        allow, ask, deny = self._original.rules
        originals = [Rule.parse(f"read({escape_path(it)}**)", DISCARD) for it in self._original.boundary.folders]
        lasting = [Rule.parse(text, DISCARD) for text in _LASTING]
        return Rules([*allow, *originals], ask, [*deny, *lasting])

    def _report(self) -> str:
        with contextlib.suppress(OSError):  # the next one removes what is left
            self.tree.remove()
        return ""


def enter_worktree(session: SessionContext, name: str, branch: str) -> Worktree:
    """Make this worktree the session's workspace, creating it if needed. Blocks."""
    store, original = store_of(session), session.workspace
    tree = store.get(name) or store.add(name, original.root, original.policy.may_read, branch)
    session.workspace = _open_workspace(session, original, original.rules, tree, session.log.folder, keep_added=True)
    session.worktree, session.events.branch = name, current_branch(tree.workspace)
    session.on_exit[tree.top] = partial(_on_exit, session.options.workspace, name)
    return tree


def _on_exit(workspace: Path, name: str) -> str:
    """Removes the worktree if it is empty, or else returns a note on where the work is. Blocks."""
    if not (tree := WorktreeStore(astrid_home(), workspace).get(name)):
        return ""
    changes, note = _remove_if_empty(tree)
    if not changes:
        return note
    go_on = f" `astrid --worktree-name {tree.record.branch}` works there again." if tree.record.branch else ""
    return (
        f"The work ({counted(len(changes), 'file')}) is in {tree.workspace}. "
        f"See it with `astrid worktrees diff {name}`, and take it with `astrid worktrees apply {name}`.{go_on}"
    )


def _open_workspace(
    session: SessionContext, original: Workspace, rules: Rules, tree: Worktree, folder: Path, *, keep_added: bool
) -> Workspace:
    """A sub-agent gets no added folder outside the repository, as its changes there could not be taken back."""
    outer, mirror = original.boundary, PathMirror(tree.top, top_of(original.root))
    added = []
    for place in map(Path, outer.folders[1:]):
        if place.is_relative_to(mirror.origin):
            copy = tree.top / place.relative_to(mirror.origin)
            added += [copy] if copy.is_dir() and copy.resolve() == copy else []
        elif keep_added and not mirror.origin.is_relative_to(place):
            added.append(place)
    allow, *limits = rules
    ask, deny = ([mirror.extend_rule(rule, outer.root) for rule in each] for each in limits)
    boundary = MirroredBoundary(tree, added, folder / "spill", mirror, outer)
    deny.append(mirror.deny_original())
    workspace = session.open_workspace(tree.workspace, boundary, Rules(allow, ask, deny), folder)
    workspace.sandbox.environment = repointed_variables(original.sandbox.environment, tree, mirror.origin)
    workspace.closing.enter_context(tree.lock(shared=True))
    tree.note_session(session.id)
    return workspace


def _remove_if_empty(tree: Worktree) -> tuple[list[TreeChange], str]:
    """Remove it only if it surely holds no work. Returns its changes, or else why it was kept."""
    try:
        with tree.lock():
            if changes := tree.changes():
                return changes, ""
            if other_work := tree.work_outside_diff():
                return [], why_kept(tree, other_work)
            tree.remove()
    except (AstridError, OSError) as error:
        return [], f"The worktree {tree.top} is kept. {error}"
    return [], ""


class PathMirror(Struct, frozen=True):
    """Maps a worktree's paths to the original ones, so that each file is guarded as its original is."""

    top: Path  # of the worktree
    origin: Path  # of the checkout that it was made from

    def contains(self, path: Path | str) -> bool:
        return f"{path}/".startswith(f"{self.top}/")

    def original(self, path: Path | str) -> str:
        return f"{self.origin}{str(path).removeprefix(str(self.top))}" if self.contains(path) else str(path)

    def extend_rule(self, rule: Rule, root: Path) -> Rule:
        """Make an ask or deny rule that was written for `root` cover both the copies and the originals."""
        if not (pattern := rule.path):
            return rule

        def spread(here: Path) -> list[PathMatcher]:
            redirected = (_RedirectedMatcher.of(each, self.original) for each in pattern.spread(root))
            return [*pattern.spread(here), *redirected]

        return replace(rule, path=_ComputedPattern(pattern.base, pattern.globs, pattern.bare, spread))

    def deny_original(self) -> Rule:
        """A deny rule for writes to the original checkout. It spares the worktree, which may lie inside that."""
        rule = Rule.parse(f"write({escape_path(str(self.origin))}/**)", ISOLATION)
        whole = PathMatcher(f"{self.origin}/", ("**",), False)
        outside = _RedirectedMatcher.of(whole, lambda path: "/nowhere" if self.contains(path) else path)
        return replace(rule, path=_ComputedPattern(whole.base, whole.globs, False, lambda _: [outside]))


class MirroredBoundary(Boundary):
    """A worktree lies in astrid's home. Without this, its files outside the workspace would count as astrid's own."""

    def __init__(self, tree: Worktree, added: list[Path], spill: Path, mirror: PathMirror, outer: Boundary) -> None:
        super().__init__(tree.workspace, tuple(added), (spill,), tree.home)
        self._mirror, self._outer = mirror, outer

    def classify(self, path: Path | str, *, write: bool = False) -> Zone:
        if self._mirror.contains(path) and not self.contains(path):
            zone = self._outer.classify(self._mirror.original(path), write=write)
            return "outside" if zone == "inside" else zone
        return super().classify(path, write=write)


class _ComputedPattern(PathPattern, frozen=True):
    matchers: Callable[[Path], list[PathMatcher]]

    def spread(self, root: Path) -> list[PathMatcher]:
        return self.matchers(root)


class _RedirectedMatcher(PathMatcher, frozen=True):
    inner: PathMatcher
    redirect: Callable[[str], str]

    @classmethod
    def of(cls, inner: PathMatcher, redirect: Callable[[str], str]) -> "_RedirectedMatcher":
        return cls(inner.base, inner.globs, inner.folded, inner, redirect)

    def matches(self, path: str) -> bool:
        return self.inner.matches(self.redirect(path))

    def reaches_below(self, folder: str) -> bool:
        return self.inner.reaches_below(self.redirect(folder))
