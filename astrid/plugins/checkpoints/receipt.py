"""The summary line after a turn: which files changed, and which checks ran. astrid writes it, not the model."""

import asyncio
import re
from pathlib import Path

from astrid.guard import shell
from astrid.guard.checks import is_check, simple_commands
from astrid.plugins.checkpoints.session import Checkpoints
from astrid.protocol.events import Check, Receipt
from astrid.protocol.messages import Exit, ToolResult
from astrid.protocol.text import first_few, valid
from astrid.protocol.wording import excerpt

NAMES_SHOWN = 3
COMMAND_SHOWN = 50


async def make_receipt(
    checkpoints: Checkpoints, turn: int, results: list[ToolResult], ended_jobs: list[ToolResult]
) -> Receipt | None:
    """`results` are those of the turn, in the order in which they arrived."""
    changed, root = await checkpoints.files(turn), checkpoints.workspace
    files = tuple(map(valid, sorted([*changed.certain, *changed.outside], key=lambda name: name.endswith("/"))))
    uncertain = tuple(map(valid, changed.uncertain))
    unsaved = tuple(map(valid, changed.unsaved))
    if not (files or uncertain or unsaved):
        return None
    order = {result.call_id: position for position, result in enumerate(results)}
    # New build output makes no check stale. A job counts from when it began, and one of an earlier turn first.
    steps = [step for step in await checkpoints.steps(turn) if not all(path.endswith("/") for path in step.paths)]
    last_change = max((order.get(step.call_id, -1) for step in steps), default=-1)

    def is_stale(result: ToolResult) -> bool:
        position = order.get(result.call_id, -1)
        return position < last_change or (position == last_change and _writes_after_check(result.title, root))

    def find_checks() -> tuple[Check, ...]:
        latest = {
            result.title.removesuffix(" 2>&1"): Check(result.title, result.details.code, masked, is_stale(result))
            for result in sorted([*results, *ended_jobs], key=lambda result: order.get(result.call_id, -1))
            if isinstance(result.details, Exit) and (masked := _is_exit_code_masked(result.title, root)) is not None
        }
        return tuple(latest.values())

    checks = await asyncio.to_thread(find_checks)
    parts = describe_changes(files, uncertain, unsaved) + (list(map(describe_check, checks)) or ["no check ran"])
    return Receipt(files, checks, " · ".join(parts), uncertain, unsaved)


def describe_changes(files: tuple[str, ...], uncertain: tuple[str, ...], unsaved: tuple[str, ...]) -> list[str]:
    parts = [f"Changed {first_few(files, NAMES_SHOWN)}"] if files else []
    if uncertain:
        parts.append(f"{'c' if files else 'C'}hanged while a command ran: {first_few(uncertain, NAMES_SHOWN)}")
    if unsaved:
        parts.append(f"{'n' if parts else 'N'}o rewind can bring back {first_few(unsaved, NAMES_SHOWN)}")
    return parts


def _is_exit_code_masked(command: str, root: Path) -> bool | None:
    """None if the command checks nothing; else whether something after the check can hide its exit code."""
    if not (first := next(filter(is_check, simple_commands(command, root)), None)):
        return None
    rest = command[command.find(Path(first[0]).name) :].strip()
    return bool(re.search(r"[|;\n]|(?<![&>])&(?![&>])", rest))


def _writes_after_check(command: str, root: Path) -> bool:
    parts = shell.analyse(command, root).commands
    last = [part for part in parts if is_check([word.text for word in part.words])][-1]
    _, *rest = re.split(r"&&|\|\||[;\n]", command[command.rfind(Path(last.words[0].text).name) :], maxsplit=1)
    after = shell.analyse("".join(rest), root)
    return any(touch.write for touch in after.touches) or not all(part.read_only for part in after.commands)


def describe_check(check: Check) -> str:
    command = excerpt(check.command, COMMAND_SHOWN)
    ending = "timed out" if check.exit_code is None else f"exit {check.exit_code}"
    caveat = " (of the whole line, not of the check)" if check.masked else ""
    return f"{command}: {ending}{caveat}{', but files changed after it' if check.stale else ''}"
