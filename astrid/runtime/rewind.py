"""Going back: which turns there are, what a rewind would do, and doing it."""

import asyncio
from collections import defaultdict
from collections.abc import Collection
from typing import Literal

from msgspec import Struct

from astrid.core.errors import UsageError
from astrid.core.events import MAIN, Rewound, Stored
from astrid.core.messages import Exit, Notice, ToolResult, UserMessage
from astrid.core.text import first_few, valid
from astrid.guard.repository import git
from astrid.runtime.changes import FileView, view_undo
from astrid.runtime.session import Session
from astrid.runtime.wording import counted, excerpt
from astrid.store.checkpoints.types import Plan

Part = Literal["both", "code", "conversation"]
NAMES_TOLD = 50


class Point(Struct, frozen=True):
    """The moment just before one of the user's messages."""

    number: int  # as the user counts turns
    id: int
    parent: int | None
    text: str
    time: float
    files: int  # how many its turn changed


class Rewind(Struct, frozen=True):
    """Worked out and not yet done."""

    session: Session
    title: str
    past: str  # the title once it has happened
    plan: Plan
    moves: bool  # whether the conversation goes back, to `parent`
    parent: int | None
    dropped: int  # how many of the user's messages then leave it
    strays: tuple[str, ...] = ()  # files that those changed, and that the plan does not cover
    draft: str = ""
    caveat: str = ""  # sentences on what stays, each after a space

    @property
    def note(self) -> str:
        if not self.moves:
            return "The conversation stays as it is." + self.caveat
        talk = f"drops {counted(self.dropped, 'turn')}" if self.dropped else "comes back"
        return f"The conversation {talk}." + ("" if self.plan.items else " No file changes.") + self.caveat

    async def files(self) -> tuple[FileView, ...]:
        redact = self.session.services.redactor.redact
        return await asyncio.to_thread(lambda: tuple(view_undo(item, redact) for item in self.plan.items))

    async def carry_out(self, chosen: Collection[str]) -> str:
        """Restore these of the plan's paths, move the conversation, and say what happened."""
        session, services = self.session, self.session.services
        _require_idle(session)
        if not chosen and not self.moves:
            raise UsageError("No file is chosen, so nothing was rewound.")
        restored = await services.checkpoints.restore(self.plan, set(chosen)) if chosen else None
        done = restored.done if restored else ()
        left = {item.path: "conflict" if item.action == "conflict" else "not chosen" for item in self.plan.items}
        left |= restored.left if restored else {}
        for path in done:
            left.pop(path, None)
        text = self._account(done, left) + self.caveat
        events: list[Stored] = [Rewound(text, services.journal.head(MAIN) or 0, restored.id if restored else None)]
        if news := self._news(done, [*left, *self.strays]):
            events.append(Notice("rewind", news))
        await (session.move_head(self.parent, *events) if self.moves else session.record(*events))
        await services.audit.note("rewind", f"{text} Restored: {_names(done)}." if done else text)
        return text

    def _account(self, done: Collection[str], left: dict[str, str]) -> str:
        parts = [counted(len(done), "file") if done else "", "the conversation" if self.moves else ""]
        text = f"{self.past}: {' and '.join(filter(None, parts)) or 'nothing changed'}."
        return f"{text} Left alone: {_names([f'{path} ({why})' for path, why in left.items()])}." if left else text

    def _news(self, done: Collection[str], kept: Collection[str]) -> str:
        """What the model's history would otherwise get wrong about the files."""
        if self.moves:
            if not kept:
                return ""
            fact = f"The user moved the conversation here, but these files are not as it left them: {_names(kept)}."
        elif done:
            fact = f"{self.past}, at the user's wish and in files only. That changed: {_names(done)}."
            fact += f" These were left as they were: {_names(kept)}." if kept else ""
        else:
            return ""
        return f"{fact} Read them again before you rely on them."


async def points(session: Session) -> list[Point]:
    """Oldest first."""
    _require_idle(session)
    paths: dict[int, set[str]] = defaultdict(set)
    for step in await session.services.checkpoints.steps(0):
        paths[step.turn].update(step.paths)
    found: list[Point] = []
    for entry in await session.transcript():
        if entry.agent == MAIN and entry.id and isinstance(message := entry.event, UserMessage):
            files = len(paths[entry.id])
            found.append(Point(len(found) + 1, entry.id, entry.parent, message.text, entry.time or 0, files))
    return found


async def plan_rewind(session: Session, number: int | None, part: Part) -> Rewind:
    """To before the turn of that number, or else before the last."""
    known = await points(session)
    if not known:
        raise UsageError("There is no turn to rewind.")
    if number is not None and not 1 <= number <= len(known):
        raise UsageError(f"There is no turn {number}. This session has {counted(len(known), 'turn')}.")
    point = known[(number or len(known)) - 1]
    plan = await session.services.checkpoints.plan(point.id)
    caveat = f" Ignored folders stay: {_names(plan.staying)}." if plan.staying else ""
    if await _head_moved(session, point):
        caveat += " Git's HEAD has moved since: commits and branches are not taken back."
    strays: tuple[str, ...] = ()
    if part == "conversation":
        plan, strays = Plan([]), tuple(item.path for item in plan.items)
    elif part == "code" and not plan.items:
        raise UsageError(
            f"No file has a change of the agent's from turn {point.number} on, so none can be rewound.{caveat}"
        )
    place, moves = f"to before “{excerpt(point.text, 50)}”", part != "code"
    dropped, draft = len(known) - point.number + 1, point.text if moves else ""
    title, past = f"Rewind {place}", f"Rewound {place}"
    return Rewind(session, title, past, plan, moves, point.parent, dropped, strays, draft, caveat)


async def plan_undo(session: Session) -> Rewind:
    """Taking back the latest rewind is a rewind too, so a second undo does it again."""
    known, checkpoints = await points(session), session.services.checkpoints
    for entry in reversed(await session.services.journal.log.read()):
        if entry.id and isinstance(last := entry.event, Rewound):
            plan = Plan([]) if last.restore is None else await checkpoints.plan_undo(last.restore)
            later = [point for point in known if point.id > entry.id]
            strays = tuple(change.path for change in await checkpoints.changes(later[0].id)) if later else ()
            moves = entry.parent != last.head
            title, past = "Undo the last rewind", "Undid the last rewind"
            return Rewind(session, title, past, plan, moves, last.head, len(later), strays if moves else ())
    raise UsageError("There is no rewind to undo in this session.")


async def _head_moved(session: Session, point: Point) -> bool:
    """Whether commands ran from this point on, and git's reflog has an entry as late."""
    later = (entry.event for entry in await session.transcript() if (entry.id or 0) > point.id)
    if not any(isinstance(event, ToolResult) and isinstance(event.details, Exit) for event in later):
        return False
    latest = await asyncio.to_thread(git, session.services.workspace, "reflog", "-1", "--date=unix", "--format=%gd")
    return bool(latest and int(latest.rpartition("{")[2].rstrip("}")) >= int(point.time))


def _require_idle(session: Session) -> None:
    if session.status.working:
        raise UsageError("A turn is running. Wait for it or interrupt it, and then rewind.")


def _names(names: Collection[str]) -> str:
    return valid(first_few(list(names), NAMES_TOLD))
