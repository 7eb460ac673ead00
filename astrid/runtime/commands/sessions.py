"""Commands that leave this session."""

from dataclasses import replace

from astrid.core.errors import UsageError
from astrid.runtime.commands.base import Choice, Choose, Command, Quit, Response, Switch
from astrid.runtime.session import Session
from astrid.runtime.wording import age, dollars
from astrid.store.sessions import SessionInfo, list_sessions


async def _clear(session: Session, argument: str) -> Response:
    flags = session.options.flags | {"model": session.status.model, "mode": session.status.mode}
    return Switch(
        replace(
            session.options, flags=flags, resume=None, latest=False, fork=False, worktree=session.services.worktree_name
        )
    )


async def _resume(session: Session, argument: str) -> Response:
    if argument:
        # A session comes back with its own model and mode, unless it is the first that this run opens.
        dropped = ("model", "mode") if session.saved else ()
        flags = {name: value for name, value in session.options.flags.items() if name not in dropped}
        return Switch(replace(session.options, flags=flags, resume=argument, latest=False, fork=False))
    found = await list_sessions(session.services.journal.log.database, session.options.workspace)
    choices = tuple(_choice(info) for info in found if info.id != session.id)
    if not choices:
        raise UsageError("There is no other session in this folder.")
    return Choose("Resume a session", choices)


def _choice(info: SessionInfo) -> Choice:
    detail = " · ".join(filter(None, [age(info.updated), info.branch, dollars(info.cost_usd)]))
    return Choice(info.title or info.id, detail, f"/resume {info.id}")


async def _exit(session: Session, argument: str) -> Response:
    return Quit()


COMMANDS = (
    Command("clear", "", "Start a new session; this one stays saved", _clear),
    Command("resume", "[ID]", "Go back to an earlier session", _resume),
    Command("exit", "", "Leave astrid", _exit),
)
