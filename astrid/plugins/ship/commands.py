"""The steps of `/commit` and `/pr`: look, draft, confirm, act."""

import asyncio
import shlex
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from astrid.plugins.ship.changes import NAMES_SHOWN, Commit, PullRequest, Repository
from astrid.plugins.ship.draft import draft
from astrid.protocol.dialogs import ShowText, View
from astrid.protocol.errors import AstridError, ToolError, UsageError
from astrid.protocol.events import Labels, Option, Remark
from astrid.protocol.text import fenced, first_few, literal
from astrid.protocol.wording import counted
from astrid.runtime.context import SessionContext
from astrid.runtime.session import Session
from astrid.runtime.user_commands import run_confirmed_command, tell_model
from astrid.tools.shell import Bash
from astrid.util.tasks import run_to_completion

_LABELS = Labels("draft again", "What should be different?", "The model writes a new draft.", "cancel")


class Shipment(Struct, frozen=True):
    """A commit, a pull request, or a pull request of changes that must be committed first."""

    commit: Commit | None
    request: PullRequest | None
    notes: tuple[str, ...]  # what the user should know before confirming
    recent_subjects: str

    @property
    def kind(self) -> str:
        return "pr" if self.request else "commit"

    @property
    def material(self) -> dict[str, str]:
        request, parts = self.request, {"Recent commits": self.recent_subjects}
        if request:
            parts |= {"Its commits": "\n".join(request.commits), "Template": request.template, "Diff": request.diff}
        return parts | ({"Diff": self.commit.diff} if self.commit else {})

    @property
    def contents(self) -> list[str]:
        if self.commit:
            return [f"{change.replace('?', 'A')} {path}" for path, change in self.commit.files.items()]
        return list(self.request.commits if self.request else ())


def _unshipped(_: SessionContext) -> dict[str, str]:
    """By kind, a text that the user confirmed and that was not committed or sent, as when a hook refused it."""
    return {}


async def start(kind: str, session: Session, hint: str) -> View | None:
    if session.status.working:
        raise UsageError(f"The agent is still at work. Let it finish, or interrupt it, and run /{kind} again.")
    await session.workspace.learn_secrets(everywhere=True)
    shipment = await asyncio.to_thread(_look, kind, session)
    if not session.options.attended:
        text = await draft(session, kind, shipment.material, hint)
        notes = [*shipment.notes, "This is only a draft, as nobody can confirm it here."]
        listing = session.clean("\n".join(shipment.contents))
        return ShowText("\n\n".join([fenced(text), fenced(listing), *map(literal, notes)]))
    session.main.between_steps(partial(_ship, session, shipment, hint))  # as a turn, which Esc can stop
    return None


def _look(kind: str, session: Session) -> Shipment:
    """Blocks."""
    repository = Repository(session.workspace)
    commit, request = repository.commit(), repository.pull_request() if kind == "pr" else None
    notes = []
    if commit.left_out:
        notes.append(f"Left out, as secret, denied or another repository: {first_few(commit.left_out, NAMES_SHOWN)}.")
    if request and request.commits:
        if commit.files:
            notes.append(f"Left out, as not committed: {first_few(list(commit.files), NAMES_SHOWN)}.")
        if request.secrets:
            notes.append(f"Careful: these commits hold a secret file: {first_few(request.secrets, NAMES_SHOWN)}.")
    elif not commit.files:
        nothing = f"There is nothing that {request.base} lacks." if request else "There is nothing to commit."
        raise UsageError(" ".join([nothing, *notes]))
    shipment = Shipment(None if request and request.commits else commit, request, (), repository.recent_subjects())
    if session.redactor.redact(diff := shipment.material["Diff"]) != diff:
        notes.append("Careful: the changes seem to hold a key or a password.")
    return replace(shipment, notes=tuple(map(session.clean, notes)))


async def _ship(session: Session, shipment: Shipment, hint: str) -> None:
    agent, commit, request = session.main, shipment.commit, shipment.request
    if not (confirmed := await _confirm(session, shipment, hint)):
        agent.emit(Remark("Nothing was pushed." if request else "Nothing was committed."))
        return
    text, branch = confirmed
    session.state(_unshipped)[shipment.kind] = text
    local = [shlex.join(["git", "switch", "--create", branch])] if request and not request.branch else []
    local += [commit.command(text)] if commit else []
    try:
        if local:
            await _run(session, "git commit" if commit else local[0], " && ".join(local), shipment)
    except BaseException:
        if commit:
            await run_to_completion(lambda: Repository(session.workspace).untrack_new_files(commit))
        raise
    if local and request:  # the push takes the commit that was just made
        shipment = await asyncio.to_thread(_look, shipment.kind, session)
    if request:
        title = f"git push {request.remote} {branch} && gh pr create"
        await _run(session, title, request.command(branch, text), shipment)
    del session.state(_unshipped)[shipment.kind]


async def _confirm(session: Session, shipment: Shipment, wishes: str) -> tuple[str, str] | None:
    """The text as the user wants it, and the branch for a pull request."""
    agent, request, material, contents = session.main, shipment.request, shipment.material, shipment.contents
    amount = counted(len(contents), "file" if shipment.commit else "commit")
    agent.emit(Remark(session.clean("\n".join([f"{amount}:", *contents]))))
    if (kept := session.state(_unshipped).pop(shipment.kind, "")) and wishes:
        material, kept = material | {"The last draft": kept}, ""
    while True:
        text = kept or await draft(session, shipment.kind, material, wishes)
        title, verb, branch = f"Commit {amount}?", "Commit", ""
        if request:
            branch = request.branch or await asyncio.to_thread(Repository(session.workspace).new_branch, text)
            title = (
                f"Open a pull request from {'' if request.branch else 'the new branch '}{branch} into {request.base}?"
            )
            verb = f"{'Commit and push' if shipment.commit else 'Push'} {amount} to {request.remote}, and open it"
        notes = [*shipment.notes, session.clean(first_few(contents, NAMES_SHOWN))]
        notes += ["This is the text that you confirmed last time."] if kept else []
        picked = await agent.ask(title, (Option(verb),), text, labels=_LABELS, verbatim=True, notes=notes)
        text, kept = picked.document or text, ""
        if not picked.words:
            return (text, branch) if picked.options and text else None
        material, wishes = material | {"The last draft": text}, f"{wishes}\n{picked.words}".strip()


async def _run(session: Session, title: str, command: str, shown: Shipment) -> None:
    """A login or a new host is still asked about. The files can change meanwhile, so they are compared after that."""

    def check() -> None:
        if _look(shown.kind, session) != shown:
            raise ToolError(f"The changes are no longer those that were shown. Run /{shown.kind} again.")

    agent, call, limits = session.main, Bash(command, access="git"), session.settings.limits
    ran, failed = await run_confirmed_command(agent, call, title, "the user's confirmation", limits, check=check)
    tell_model(agent, ran)
    if failed:
        raise AstridError(f"`{title}` failed. Its output is above. The next /{shown.kind} offers the same text.")
