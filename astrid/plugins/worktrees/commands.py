"""The tools and the slash command that list, show and apply worktrees. Only the user can discard one."""

import asyncio
import os
from functools import cache

from msgspec.structs import replace

from astrid.guard.action import Action, Output, Running
from astrid.plugins.checkpoints.session import StepCheckpoint, checkpoints_of
from astrid.plugins.worktrees.merge import WorktreeMerge, described, discard, discard_warning, workspace_views
from astrid.plugins.worktrees.store import Worktree, store_of, top_of
from astrid.protocol.dialogs import Choice, FileView, ShowFiles, ShowText, View, as_text
from astrid.protocol.effects import Read, Write
from astrid.protocol.errors import UsageError
from astrid.protocol.messages import Diff
from astrid.protocol.text import literal
from astrid.runtime.commands import CommandContext
from astrid.runtime.context import AgentContext, SessionContext
from astrid.runtime.workspace import Workspace
from astrid.storage.sessions import list_sessions
from astrid.util.tasks import run_to_completion


def list_worktrees(agent: AgentContext) -> Action:
    async def run(_: Running) -> Output:
        rows = await _summaries(agent.session)
        return Output("\n".join(f"{name}: {state}" for name, state in rows.items()) or "There are no worktrees.")

    return Action("worktrees", (Read(agent.workspace.root),), run, ordered=True)


def diff_worktree(agent: AgentContext, name: str) -> Action:
    async def run(_: Running) -> Output:
        files = await asyncio.to_thread(_diff_views, agent.session, agent.workspace, name)
        return Output(as_text(files) or "No changes.")

    return Action(name, (Read(agent.workspace.root),), run, ordered=True)


def _diff_views(session: SessionContext, workspace: Workspace, name: str) -> tuple[FileView, ...]:
    return workspace_views(workspace, store_of(session).find(name).changes())


async def _summaries(session: SessionContext) -> dict[str, str]:
    sessions = await list_sessions(session.database, session.options.workspace, scheduled=True)
    return await asyncio.to_thread(lambda: described(store_of(session).trees(), sessions))


def apply_worktree(workspace: Workspace, tree: Worktree) -> Action:
    """It declares the paths that were changed at the last comparison. If there are more now, it asks again."""
    top, declared = top_of(workspace.root), {os.fsdecode(path) for path in tree.record.paths}

    @cache
    def plan() -> tuple[WorktreeMerge, Diff]:
        merge = WorktreeMerge(tree, workspace.root)
        hunks = (f"{file.heading}\n{file.diff.hunks}" for file in workspace_views(workspace, merge.changes))
        return merge, Diff(f"worktree {tree.name}", "".join(hunks))

    async def preview() -> Diff:
        return (await asyncio.to_thread(plan))[1]

    async def run(running: Running) -> Output:
        was_shown = bool(plan.cache_info().currsize)
        merge, diff = await asyncio.to_thread(plan)
        if not declared.issuperset(change.path for change in merge.changes):
            retry = apply_worktree(workspace, tree)
            return Output("The worktree holds more changes than at the last look.", then=retry)
        step = running.checkpoint
        assert isinstance(step, StepCheckpoint)
        done = await run_to_completion(lambda: merge.apply(step.write_changes, was_shown=was_shown))
        return Output(done, details=diff)

    effects = []
    for path in (top / name for name in sorted(declared)):
        # The policy judges a link by its target, so the folder in which it is replaced is named too.
        effects += [Write(path), Write(path.parent)] if path.is_symlink() else [Write(path)]
    return Action(tree.name, tuple(effects) or (Write(workspace.root),), run, preview, ordered=True)


_VERBS = ("diff", "apply", "discard")


async def _apply(context: CommandContext, name: str) -> View | None:
    session = context.session
    merge = await asyncio.to_thread(lambda: WorktreeMerge(store_of(session).find(name), session.workspace.root))
    paths = tuple(merge.top / change.path for change in merge.changes)
    previews = await asyncio.to_thread(workspace_views, session.workspace, merge.changes)
    files = tuple(replace(file, chosen=True) for file in previews)
    if (chosen := await context.review(f"Apply {name}", "All of it is applied, or none.", files)) is None:
        return None
    if len(chosen) < len(files):
        raise UsageError(f"A worktree is applied whole. To leave a file out, undo it in {merge.tree.top}.")
    async with checkpoints_of(session).step(name, f"/worktrees apply {name}", paths) as step:
        return ShowText(literal(await run_to_completion(lambda: merge.apply(step.write_changes, was_shown=True))))


async def run_command(context: CommandContext, argument: str) -> View | None:
    session = context.session
    match argument.split():
        case [] | ["list"]:
            rows = await _summaries(session)
            choices = tuple(Choice(name, state, f"/worktrees {name}") for name, state in rows.items())
            return await context.choose("Worktrees", choices) if choices else ShowText("There are no worktrees.")
        case ["diff", name]:
            files = await asyncio.to_thread(_diff_views, session, session.workspace, name)
            return ShowFiles(files) if files else ShowText("No changes.")
        case ["apply", name]:
            return await _apply(context, name)
        case ["discard", name]:
            tree = await asyncio.to_thread(store_of(session).find, name)
            if await context.review(f"Discard {name}", await asyncio.to_thread(discard_warning, tree), ()) is None:
                return None
            return ShowText(literal(await run_to_completion(lambda: discard(tree))))
        case [name] if name not in _VERBS:
            choices = tuple(Choice(verb.title(), "", f"/worktrees {verb} {name}") for verb in _VERBS)
            return await context.choose(name, choices)
    raise UsageError("Use /worktrees [diff|apply|discard NAME].")
