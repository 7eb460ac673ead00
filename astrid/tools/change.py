"""The one path by which a tool changes a file: plan, preview, check that nothing moved, write."""

import asyncio
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from astrid.core.effects import Read, Write
from astrid.core.errors import ToolError
from astrid.core.files import write_atomically
from astrid.core.messages import Diff
from astrid.core.text import Encoding
from astrid.core.tools import Action, Output, Running
from astrid.tools.desk import Desk
from astrid.tools.diff import unified
from astrid.tools.textfile import explained, open_regular, stamp, text_encoding

# From a file's text (None if there is no file) to its new text and a sentence for the model.
Rewrite = Callable[[str | None], tuple[str, str]]

_writing = threading.Lock()  # so that no agent writes between another's check and its write


@dataclass(frozen=True)
class _Plan:
    before: bytes | None
    after: bytes
    diff: Diff
    summary: str
    stale: bool  # the file holds changes that the model has not seen


def change(desk: Desk, path: Path, rewrite: Rewrite, *, sweeping: bool) -> Action:
    """A `sweeping` change could wipe out what the model has not seen, so it is refused on a file that changed."""
    previewed: _Plan | None = None

    async def preview() -> Diff:
        nonlocal previewed
        previewed = await asyncio.to_thread(_plan, desk, path, rewrite, sweeping)
        return previewed.diff

    async def run(_: Running) -> Output:
        plan = previewed or await asyncio.to_thread(_plan, desk, path, rewrite, sweeping)
        summary = await asyncio.to_thread(_write, desk, path, plan)
        if plan.stale:  # the old stamp stays, so that the unseen changes are still guarded
            return Output(f"{summary} The file had changed since you last read it; read it again.", details=plan.diff)
        return Output(summary, details=plan.diff, seen=desk.remember(path, stamp(plan.after)))

    return Action(desk.label(path), (Read(path), Write(path)), run, preview)


def _plan(desk: Desk, path: Path, rewrite: Rewrite, sweeping: bool) -> _Plan:
    label = desk.label(path)
    with explained("change", label):
        before = _contents(desk, path)
        stale = before is not None and desk.changed_since_seen(path, stamp(before))
        if stale and sweeping:
            raise ToolError(f"{label} has changed since you last read it. Nothing was written; read it again first.")
        encoding = text_encoding(before, label) if before else Encoding()
        old = None if before is None else encoding.decode(before)
        new, summary = rewrite(old)
        after = encoding.encode(new.removeprefix("\ufeff") if encoding.mark else new)
    _check_size(desk, label, len(after))
    return _Plan(before, after, Diff(label, unified(old or "", encoding.decode(after))), summary, stale)


def _write(desk: Desk, path: Path, plan: _Plan) -> str:
    label = desk.label(path)
    with _writing, explained("write", label):
        if _contents(desk, path) != plan.before:
            raise ToolError(f"{label} changed while this call waited. Nothing was written; read it again.")
        if plan.after == plan.before:
            return f"{label} already has that text; line ends and encoding are always kept."
        linked = plan.before is not None and path.stat().st_nlink > 1
        write_atomically(path, plan.after)
    # Writing through a hard link would change paths that the gate never saw, such as a package manager's cache.
    return plan.summary + (" It was a hard link; its other names keep the old text." if linked else "")


def _contents(desk: Desk, path: Path) -> bytes | None:
    label = desk.label(path)
    desk.confirm(path)
    try:
        file = open_regular(path, label)
    except FileNotFoundError:
        return None
    with file:
        status = os.fstat(file.fileno())
        if not (status.st_mode & 0o222 and os.access(path, os.W_OK)):
            raise ToolError(f"{label} is read-only. Leave it, or ask the user whether to make it writable.")
        _check_size(desk, label, status.st_size)
        return file.read()


def _check_size(desk: Desk, label: str, size: int) -> None:
    if size > desk.limits.edit_bytes:
        raise ToolError(f"{label} at {size:,} bytes is over limits.edit_bytes ({desk.limits.edit_bytes:,}). Use bash.")
