"""Figures, lengths of time and hints as people read and write them, the same in every front end."""

import re
import time
from collections.abc import Iterable

from astrid.protocol.effects import Mode, Scope
from astrid.protocol.errors import UsageError
from astrid.protocol.messages import Usage
from astrid.protocol.text import shortened

MODE_SUMMARIES: dict[Mode, str] = {
    "plan": "read only",
    "safe": "ask before edits and commands",
    "guided": "work freely in the workspace",
    "autonomous": "ask only for what could do lasting harm",
}
SCOPE_SUMMARIES: dict[Scope, str] = {
    "once": "allow once",
    "session": "allow for this session",
    "workspace": "allow in this workspace",
    "always": "allow everywhere",
}
STOP_ASKING = "stop asking about edits and sandboxed commands here"
WHY_STOP_ASKING = "The sandbox confines commands, and /rewind undoes changes to files."
UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
MERGE_JOB = "worktrees apply"  # starts a session that holds only a merge, which `--continue` must pass over


def job_mark(job: str) -> str:
    """How a list marks a session that a job started."""
    return "merge" if job == MERGE_JOB else f"schedule {job}"


def dollars(cost: float | None, estimated: bool = False) -> str:
    if cost is None:
        return "cost unknown"
    return marked("<$0.01" if 0 < cost < 0.005 else f"${cost:,.2f}", estimated)


def marked(figure: str, estimated: bool) -> str:
    return f"{figure} (est.)" if estimated else figure


def cost_of(usage: Usage) -> str:
    return dollars(usage.cost_usd, usage.estimated)


def age(moment: float) -> str:
    seconds = time.time() - moment
    for unit, length in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{int(seconds // length)}{unit} ago"
    return "just now"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def excerpt(text: str, length: int) -> str:
    """Its start, on one line."""
    return shortened(" ".join(text.split(maxsplit=length)[:length]), length)


def parse_duration(text: str) -> float:
    """In seconds, which a bare number is too."""
    found = re.fullmatch(r"(\d{1,7}(?:\.\d+)?) ?([dhms]?)", text.strip().lower())
    if not found or not float(found[1]):
        raise UsageError(f"`{text}` is not a length of time. Write it like 90s, 30m, 2h or 1d.")
    return float(found[1]) * UNITS[found[2] or "s"]


def duration(seconds: float) -> str:
    unit = next((unit for unit, length in UNITS.items() if seconds % length == 0), "s")
    return f"{seconds / UNITS[unit]:.10g}{unit}"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing if no known name is close."""
    from difflib import get_close_matches

    spellings = {name.lower(): name for name in known}
    close = get_close_matches(word.lower(), spellings, n=1)
    return f" Did you mean `{spellings[close[0]]}`?" if close else ""
