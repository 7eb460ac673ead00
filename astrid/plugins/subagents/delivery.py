"""Takes a message to a resident agent. It stays on the disk until that agent's turn ends, so a kill loses none."""

import asyncio
import contextlib
import time
from itertools import dropwhile
from pathlib import Path

import msgspec
from msgspec import Struct

from astrid.plugins.interfaces import Server
from astrid.plugins.subagents.tree import AGENTS
from astrid.protocol.effects import Mode, stricter
from astrid.protocol.errors import AstridError, ToolError
from astrid.protocol.events import MAIN, Outcome
from astrid.protocol.messages import Notice
from astrid.protocol.requests import SessionOptions
from astrid.runtime.context import SessionContext
from astrid.runtime.session import Session
from astrid.storage.sessions import find_session
from astrid.util.files import write_atomically
from astrid.util.tasks import run_to_completion

MOST_TRIES = 3  # as the message itself may be what brings the server down
_GO_ON = Notice("restart", "astrid was stopped while you worked on the last message from an agent. Go on with it.")


class Message(Struct):
    """This is a stored format."""

    to: str
    notice: Notice
    mode: Mode  # the sender's
    session: str | None  # the receiver's, if it has one
    sent: int = msgspec.field(default_factory=time.time_ns)
    tries: int = 0


class Deliveries:
    """Those of one run of `astrid serve`."""

    def __init__(self, server: Server) -> None:
        self._server, self._started, self._has_recovered = server, time.time_ns(), False

    async def send(self, context: SessionContext, message: Message) -> str:
        """Returns the id of the receiver's session, once the message waits there. Raises `ToolError`."""
        delivered = asyncio.Future[str]()
        self._server.spawn(self._deliver(context, message, delivered))
        return await asyncio.shield(delivered)

    async def recover(self, context: SessionContext) -> None:
        """Sends again what an earlier run left unfinished, oldest first."""
        if self._has_recovered:
            return
        self._has_recovered = True
        for path in await asyncio.to_thread(lambda: sorted(context.home.glob("messages/*.json"))):
            try:
                message = msgspec.json.decode(await asyncio.to_thread(path.read_bytes), type=Message)
            except (OSError, ValueError, msgspec.DecodeError) as error:
                self._server.log(f"The message in {path} cannot be read: {error}. Mend or delete that file.")
                continue
            if message.tries >= MOST_TRIES:
                self._server.log(f"Agent {message.to} has failed {MOST_TRIES} times on {path}. Read it, and delete it.")
            elif message.sent < self._started:
                with contextlib.suppress(ToolError):  # the log has it, and the next start tries again
                    await self.send(context, message)

    async def _deliver(self, context: SessionContext, message: Message, delivered: asyncio.Future[str]) -> None:
        """It outlives the sender's turn, and keeps the receiver's session open while that deals with the message."""
        path, is_new = context.home / "messages" / f"{message.sent}.json", not message.tries
        try:
            async with contextlib.AsyncExitStack() as stack:
                session = await self._open(stack, context, message)
                notice = message.notice if is_new else await _what_is_left(session, message)
                message.session, message.tries = session.id, message.tries + 1
                await run_to_completion(lambda: write_atomically(path, msgspec.json.encode(message), 0o600))
                if notice:
                    session.main.post(notice)
                delivered.set_result(session.id)
                ending = await _ending(session, context.settings.get(AGENTS).timeout_seconds) if notice else "finished"
                await run_to_completion(path.unlink)
                self._server.log(f"Agent {message.to} (session {session.id}) {ending}")
        except Exception as error:
            problem = f"Agent {message.to} could not take the message{'' if is_new else f' in {path}'}: {error}"
            self._server.log(problem)
            if not delivered.done():
                delivered.set_exception(ToolError(problem))

    async def _open(self, stack: contextlib.AsyncExitStack, context: SessionContext, message: Message) -> Session:
        name, label, server = message.to, f"message:{message.to}", self._server
        if not (workspace := next((root for root, agents in server.residents.items() if name in agents), None)):
            raise AstridError("It is no longer a resident agent.")
        if message.session:
            with contextlib.suppress(AstridError):  # it was deleted, or is open in a terminal
                folder = Path((await find_session(context.database, message.session)).workspace)
                options = SessionOptions(folder, resume=message.session, attended=False, schedule=label)
                return await stack.enter_async_context(server.session(options, "message"))
        budget = context.settings.get(AGENTS).message_usd
        options = SessionOptions(workspace, attended=False, agent=name, schedule=label, default_budget_usd=budget)
        session = await stack.enter_async_context(server.session(options, "message"))
        # In its own mode, a writer could be made to write for a reader.
        await session.set_mode(stricter(session.main.mode, message.mode))
        return session


async def _what_is_left(session: Session, message: Message) -> Notice | None:
    """After a restart: the message if it is unread, a word to go on if its turn was cut short, or else nothing."""
    since = (it.event for it in await session.log.read() if it.agent == MAIN and (it.time or 0) >= message.sent / 1e9)
    if not (events := list(dropwhile(lambda event: event != message.notice, since))):
        return message.notice
    return None if any(isinstance(event, Outcome) and event.stop == "done" for event in events) else _GO_ON


async def _ending(session: Session, seconds: float) -> str:
    try:
        outcome = await asyncio.wait_for(session.wait(), None if session.options.attended else seconds)
    except TimeoutError:
        session.cancel()
        return f"was stopped after {seconds:g} s (agents.timeout_seconds)"
    return "finished" if outcome.stop == "done" else f"failed: {outcome.reason}"
