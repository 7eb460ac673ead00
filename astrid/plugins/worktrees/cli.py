"""`astrid worktrees`."""

import asyncio
import os
from functools import partial
from typing import Annotated

import typer

from astrid.config.home import astrid_home
from astrid.guard.boundary import Boundary
from astrid.guard.redaction import Redactor, secret_values
from astrid.plugins.relocation.plugin import known_workspace
from astrid.plugins.worktrees.merge import WorktreeMerge, described, discard, discard_warning, views
from astrid.plugins.worktrees.own_session import write_in_own_session
from astrid.plugins.worktrees.store import WorktreeStore, top_of
from astrid.protocol.dialogs import as_text
from astrid.runtime.startup import saved_sessions
from astrid.util.console import complain, confirm, say, table

app = typer.Typer(name="worktrees", help="Apply or discard what isolated agents have left.")


def _store() -> WorktreeStore:
    return WorktreeStore(astrid_home(), known_workspace())


@app.command("list")
def list_worktrees() -> None:
    """List this folder's worktrees."""
    if trees := _store().trees():
        lines = described(trees, asyncio.run(saved_sessions(known_workspace(), ())))
        table([(tree.name, lines[tree.name], str(tree.workspace)) for tree in trees])
    else:
        say("This folder has no worktrees.")


@app.command()
def diff(name: str) -> None:
    """Show a worktree's changes."""
    tree = _store().find(name)
    boundary, redactor = Boundary(known_workspace(), (), (), tree.home), Redactor(secret_values(os.environ))
    top = top_of(known_workspace())
    files = views(tree.changes(), top, lambda path: boundary.classify(path) != "secret", redactor.redact)
    say(as_text(files) or "No changes.")


@app.command()
def apply(name: str) -> None:
    """Merge a worktree's changes into this folder, and remove it."""
    merge = WorktreeMerge(_store().find(name), known_workspace())
    write = partial(write_in_own_session, known_workspace(), f"astrid worktrees apply {name}")
    done = merge.apply(write, was_shown=False)
    say("\n".join([done, *(f"  {change.path}" for change in merge.changes)]))
    if merge.changes:
        say("`astrid rewind` takes this back.")


@app.command("discard")
def discard_worktree(
    name: str, yes: Annotated[bool, typer.Option("-y", "--yes", help="Do not ask first.")] = False
) -> int:
    """Delete a worktree with all its work."""
    tree = _store().find(name)
    if not yes and not confirm(f"{discard_warning(tree)} Discard {tree.name}?"):
        complain("Nothing was discarded.")
        return 1
    say(discard(tree))
    return 0
