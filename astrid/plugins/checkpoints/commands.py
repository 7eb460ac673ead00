"""The `/rewind` command: listing turns, planning a rewind of files and conversation, and applying it."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Collection
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from astrid.plugins.checkpoints.session import checkpoints_of, view_undo, why_unobserved
from astrid.plugins.checkpoints.types import HOLDS_OTHER_FILES, FileUndo, RewindPlan, RunningJob
from astrid.protocol.dialogs import Choice, FileView, Reload, View
from astrid.protocol.errors import UsageError
from astrid.protocol.events import MAIN, Entry, Rewound, Stored
from astrid.protocol.messages import Diff, Notice, UserMessage
from astrid.protocol.text import first_few, valid
from astrid.protocol.wording import age, counted, excerpt
from astrid.runtime.commands import CommandContext, one_of
from astrid.runtime.plugin import Command
from astrid.runtime.session import Session

RewindScope = Literal["both", "code", "conversation"]
NAMES_SHOWN = 50
_OBSERVED = "astrid saw which program wrote each file."
_MOST_DIFFS = 500  # past this many files, a preview has diffs only for those that start unticked


class TurnStart(Struct, frozen=True):
    """The moment just before one of the user's messages."""

    number: int  # as the user counts turns
    id: int
    parent: int | None
    text: str
    time: float


class RewindOutcome(Struct, frozen=True):
    text: str
    complete: bool  # false if a change of the agent's remains that the user did not ask to keep


class SessionRewind(Struct, frozen=True):
    """A planned rewind of files, of the conversation, or of both."""

    session: Session
    title: str
    done_title: str
    plan: RewindPlan
    moves_head: bool = False  # whether the conversation goes back, to `parent`
    parent: int | None = None
    dropped_turns: int = 0
    uncovered: tuple[str, ...] = ()  # files that the dropped turns changed, and that the plan leaves as they are
    attribution: str = ""  # a sentence on how the agent's changes were told from other people's
    draft: str = ""  # the user's message, to put back in the prompt

    @property
    def note(self) -> str:
        effect = f"drops {counted(self.dropped_turns, 'turn')}" if self.dropped_turns else "comes back"
        sentences = [f"The conversation {effect if self.moves_head else 'stays as it is'}."]
        if self.uncovered:
            sentences.append("Files stay as they are.")
        elif not (self.plan.items or _caveats(self.plan)):
            sentences.append("No file changes.")
        if any(item.source == "compared" for item in self.plan.items):
            sentences.append("An earlier astrid did not see who changed a file during a command, so check those files.")
        elif self.plan.items or self.attribution != _OBSERVED:
            sentences.append(self.attribution)
        if self.attribution == _OBSERVED and any(item.source == "uncertain" for item in self.plan.items):
            sentences.append("Where another program may have written a file too, it starts unticked.")
        return " ".join(filter(None, [*sentences, *_caveats(self.plan)]))

    @property
    def jobs(self) -> dict[str, RunningJob]:
        """Those that can be stopped, by a key that no path can have."""
        return {f"\0{job.step}": job for job in self.plan.jobs if job.step in checkpoints_of(self.session).jobs}

    async def files(self) -> tuple[FileView, ...]:
        redact = self.session.redactor.redact
        stops = [_view_job(key, job) for key, job in self.jobs.items()]
        items = [
            _without_diff(item) if item.chosen and number >= _MOST_DIFFS else item
            for number, item in enumerate(self.plan.items)
        ]
        return (*stops, *await asyncio.to_thread(lambda: [view_undo(item, redact) for item in items]))

    async def apply(
        self, chosen: Collection[str], kept: Collection[str] = (), overwrite: Collection[str] = ()
    ) -> RewindOutcome:
        """Stop the chosen jobs, restore the chosen paths, move the conversation, and say what happened.

        `kept` are paths that the user wants left alone. The conflicts in `overwrite` get their old content back.
        """
        session, checkpoints, wanted = self.session, checkpoints_of(self.session), {*chosen, *overwrite}
        _require_idle(session)
        if not (wanted or self.moves_head):
            raise UsageError("No file is chosen, so nothing was rewound.")
        with session.main.suspended():  # or a job's end could start a turn halfway through
            stopped = [job for key, job in self.jobs.items() if key in chosen]
            await asyncio.gather(*(checkpoints.jobs[job.step]() for job in stopped))
            restored = await checkpoints.restore(self.plan, chosen, overwrite) if wanted else None
            done = restored.done if restored else ()
            left = {item.path: _why_left(item) for item in self.plan.items if item.path not in wanted}
            left |= restored.left if restored else {}
            text = " ".join([self._summary(done, len(stopped), left), *_caveats(self.plan)])
            events: list[Stored] = [Rewound(text, session.events.head(MAIN) or 0, restored.id if restored else None)]
            if note := self._note_for_model(done, [*left, *self.uncovered, *self.plan.unrecorded]):
                events.append(Notice("rewind", note, kind="shown_elsewhere"))
            if labels := [job.label for job in stopped]:
                note = f"The user stopped these jobs for a rewind: {_names(labels)}."
                events.append(Notice("rewind", note, kind="shown_elsewhere"))
            await (session.move_head(self.parent, *events) if self.moves_head else session.record(*events))
            await session.audit_now("rewind", detail=f"{text} Restored: {_names(done)}." if done else text)
        failed = any(path not in kept and reason != HOLDS_OTHER_FILES for path, reason in left.items())
        return RewindOutcome(text, not (failed or self.plan.unrecorded))

    def _summary(self, done: Collection[str], stopped: int, left: dict[str, str]) -> str:
        folders = [name for name in done if name.endswith("/")]
        plain_folders = {item.path for item in self.plan.items if item.note == "folder"}
        count = len(set(done) - plain_folders - set(folders))
        files = counted(count, "file") if count else counted(len(done), "folder") if done and not folders else ""
        parts = [part for part in (files, _names(folders), "the conversation" if self.moves_head else "") if part]
        text = f"{self.done_title}: {' and '.join(parts) or 'nothing changed'}."
        text += f" Stopped {counted(stopped, 'job')}." if stopped else ""
        return f"{text} Left alone: {_with_reasons(left)}." if left else text

    def _note_for_model(self, done: Collection[str], kept: Collection[str]) -> str:
        """Tells the model which files differ from what its history says."""
        if self.moves_head and kept:
            fact = f"The user moved the conversation here, but these files are not as it left them: {_names(kept)}."
        elif done and not self.moves_head:
            fact = f"{self.done_title}, at the user's wish and in files only. That changed: {_names(done)}."
            fact += f" These were left as they were: {_names(kept)}." if kept else ""
        else:
            return ""
        return f"{fact} Read them again before you rely on them."


def _without_diff(item: FileUndo) -> FileUndo:
    note = "; ".join(filter(None, [item.note, "too many files to show its diff"]))
    return replace(item, before=None, after=None, note=note)


async def turn_starts(session: Session) -> list[TurnStart]:
    """Oldest first."""
    _require_idle(session)
    found: list[TurnStart] = []
    for entry in await session.transcript():
        if entry.agent == MAIN and entry.id and isinstance(message := entry.event, UserMessage):
            found.append(TurnStart(len(found) + 1, entry.id, entry.parent, message.text, entry.time or 0))
    return found


async def plan_rewind(session: Session, number: int | None, scope: RewindScope) -> SessionRewind:
    """To before the turn of that number, or else before the last."""
    turns = await turn_starts(session)
    if not turns:
        raise UsageError("There is no turn to rewind.")
    if number is not None and not 1 <= number <= len(turns):
        raise UsageError(f"There is no turn {number}. This session has {counted(len(turns), 'turn')}.")
    turn = turns[(number or len(turns)) - 1]
    plan = await checkpoints_of(session).plan(turn.id, turn.time)
    uncovered: tuple[str, ...] = ()
    if scope == "conversation":
        plan, uncovered = RewindPlan(), (*(item.path for item in plan.items), *plan.unrecorded)
    elif scope == "code" and not plan.items:
        nothing = "Nothing can be restored" if _caveats(plan) else "No file has a change of the agent's"
        raise UsageError(" ".join([f"{nothing} from turn {turn.number} on.", *_caveats(plan)]))
    place, moves = f"to before “{excerpt(turn.text, 50)}”", scope != "code"
    dropped, draft = len(turns) - turn.number + 1, turn.text if moves else ""
    titles, method = (f"Rewind {place}", f"Rewound {place}"), await _attribution()
    return SessionRewind(session, *titles, plan, moves, turn.parent, dropped, uncovered, method, draft)


async def past_rewinds(session: Session) -> list[tuple[Entry, Rewound]]:
    """Oldest first, undos included. The user knows them by their place in this list, from 1."""
    entries = await session.log.read()
    return [(entry, entry.event) for entry in entries if isinstance(entry.event, Rewound)]


async def plan_undo(session: Session, number: int | None = None) -> SessionRewind:
    """Taking a rewind back is a rewind too, so a second undo does it again. Only the last moves the conversation."""
    turns, checkpoints, rewinds = await turn_starts(session), checkpoints_of(session), await past_rewinds(session)
    if not rewinds:
        raise UsageError("There is no rewind to undo in this session.")
    if number is not None and not 1 <= number <= len(rewinds):
        raise UsageError(f"There is no rewind {number}. This session has had {counted(len(rewinds), 'rewind')}.")
    entry, undone = rewinds[(number or len(rewinds)) - 1]
    plan = RewindPlan() if undone.restore is None else await checkpoints.plan_undo(undone.restore)
    if entry is not rewinds[-1][0]:
        if not plan.items:
            raise UsageError(" ".join([f"Rewind {number} has no file to bring back.", *_caveats(plan)]))
        return SessionRewind(session, f"Undo rewind {number}", f"Undid rewind {number}", plan)
    later = [turn for turn in turns if turn.id > (entry.id or 0)]
    moves = entry.parent != undone.head
    uncovered = tuple(change.path for change in await checkpoints.changes(later[0].id)) if later and moves else ()
    title, done_title = "Undo the last rewind", "Undid the last rewind"
    return SessionRewind(session, title, done_title, plan, moves, undone.head, len(later), uncovered)


async def _attribution() -> str:
    if reason := await asyncio.to_thread(why_unobserved):
        return f"astrid cannot see who writes a file here ({reason}), so what changed during commands starts unticked."
    return _OBSERVED


def _view_job(key: str, job: RunningJob) -> FileView:
    why = f"wrote {_names(job.paths, 3)}" if job.paths else "began in a rewound turn"
    command = excerpt(job.label.removeprefix("bash "), 60)
    return FileView(key, "stop", f"it is running, and {why}", Diff(f"`{command}`", ""), True)


def _caveats(plan: RewindPlan) -> list[str]:
    sentences = [f"Cannot be restored: {_with_reasons(plan.unrecorded)}."] if plan.unrecorded else []
    return sentences + ([f"Someone else has already moved or deleted {_names(plan.gone)}."] if plan.gone else [])


def _why_left(item: FileUndo) -> str:
    if item.action == "conflict":
        return item.note.partition(";")[0]
    return "may not be the agent's change" if item.source == "uncertain" else "not chosen"


def _with_reasons(reasons: dict[str, str]) -> str:
    by_reason: dict[str, list[str]] = defaultdict(list)
    for name, reason in reasons.items():
        by_reason[reason].append(name)
    return "; ".join(f"{_names(names)} ({valid(reason)})" for reason, names in by_reason.items())


def _require_idle(session: Session) -> None:
    if session.status.working:
        raise UsageError("A turn is running. Wait for it or interrupt it, and then rewind.")


def _names(names: Collection[str], most: int = NAMES_SHOWN) -> str:
    return valid(first_few(list(names), most))


SCOPES: dict[RewindScope, tuple[str, str]] = {
    "both": ("Code and conversation", "as if it had not been asked"),
    "code": ("Code only", "the model remembers, and is told"),
    "conversation": ("Conversation only", "files stay as they are"),
}
_TURN = re.compile(rf"(\d{{1,9}})(?:\s+({'|'.join(SCOPES)}))?")
_UNDO = re.compile(r"undo(?:\s+(\d{1,9}))?")


async def _rewind(context: CommandContext, argument: str) -> View | None:
    session = context.session
    if not argument:
        return await _choose_turn(context)
    if undo := _UNDO.fullmatch(argument.lower()):
        return await _preview(context, await plan_undo(session, int(undo[1]) if undo[1] else None))
    if not (form := _TURN.fullmatch(argument.lower())):
        raise UsageError(f"Use /rewind, /rewind TURN [{'|'.join(SCOPES)}] or /rewind undo [NUMBER].")
    number, scope = int(form[1]), next((scope for scope in SCOPES if scope == form[2]), None)
    rewind = await plan_rewind(session, number, scope or "both")
    if scope or not rewind.plan.items:
        return await _preview(context, rewind)
    choices = tuple(Choice(*words, f"/rewind {number} {scope}") for scope, words in SCOPES.items())
    return await context.choose(rewind.title, choices)


async def _choose_turn(context: CommandContext) -> View | None:
    session = context.session
    turns, choices = await turn_starts(session), []
    paths: dict[int, set[str]] = defaultdict(set)
    for step in await checkpoints_of(session).steps(0):
        paths[step.turn].update(step.paths)
    for turn in reversed(turns):
        files = len(paths[turn.id])
        detail = f"{counted(files, 'file') if files else 'no files'} · {age(turn.time)}"
        choices.append(Choice(f"{turn.number}. {excerpt(turn.text, 200)}", detail, f"/rewind {turn.number}"))
    rewinds = await past_rewinds(session)
    for number, (entry, rewound) in reversed(list(enumerate(rewinds, 1))):
        if number == len(rewinds):
            choices.append(Choice("Undo the last rewind", "", "/rewind undo"))
        else:
            title = f"Undo rewind {number}: {excerpt(rewound.text, 200)}"
            choices.append(Choice(title, age(entry.time or 0), f"/rewind undo {number}"))
    if not choices:
        raise UsageError("There is no turn to rewind.")
    return await context.choose("Rewind to before", tuple(choices))


async def _preview(context: CommandContext, rewind: SessionRewind) -> View | None:
    if (chosen := await context.review(rewind.title, rewind.note, await rewind.files())) is None:
        return None
    await rewind.apply(chosen)
    return Reload(rewind.draft) if rewind.moves_head else None


COMMANDS = (
    Command(
        "rewind", "[TURN|undo]", "Take back code, conversation or both", _rewind, ("undo",), one_of("undo"), common=True
    ),
)
