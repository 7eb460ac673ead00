"""Puts a goal's result into the receipt, and says which parts a command checked and which a reviewer judged."""

from msgspec.structs import replace

from astrid.plugins.checkpoints.receipt import NAMES_SHOWN, describe_changes, describe_check
from astrid.protocol.events import GoalResult, Receipt
from astrid.protocol.text import first_few
from astrid.protocol.wording import counted, excerpt

JUDGED_SHOWN = 60


def with_goal(receipt: Receipt | None, goal: GoalResult, by_checks: set[str]) -> Receipt:
    """Files that only the checks wrote are named apart from the agent's, and their caches not at all."""
    receipt, own = receipt or Receipt((), (), ""), {check.command for check in goal.checks}
    others = [check for check in receipt.checks if check.command not in own]
    files, uncertain = (
        tuple(it for it in names if it not in by_checks) for names in (receipt.files, receipt.uncertain)
    )
    parts = [*describe_changes(files, uncertain, receipt.unsaved), *map(describe_check, others), *describe_goal(goal)]
    if written := [it for it in (*receipt.files, *receipt.uncertain) if it in by_checks and not it.endswith("/")]:
        parts.append(f"the checks wrote {first_few(written, NAMES_SHOWN)}")
    text = " · ".join(parts)
    return replace(receipt, checks=(*others, *goal.checks), text=text[:1].upper() + text[1:])


def describe_goal(goal: GoalResult) -> list[str]:
    rounds = f" after {counted(goal.rounds, 'round')}" if goal.rounds > 1 else "" if goal.rounds else ", never checked"
    parts = [f"goal {'met' if goal.met else 'not met'}{rounds}"]
    parts += [f"astrid ran {describe_check(check)}" for check in goal.checks]
    if goal.verdict is not None:
        verdict = "met" if goal.verdict else "not met"
        parts.append(f'a reviewer judged "{excerpt(goal.judged, JUDGED_SHOWN)}": {verdict}')
    if goal.altered:
        parts.append(f"the agent changed what the checks rely on: {first_few(goal.altered, NAMES_SHOWN)}")
    return parts
