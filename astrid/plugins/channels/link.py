"""A chat's connection to one session: it turns the session's events into messages."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from sqlite3 import Connection

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from astrid.guard.redaction import Redactor
from astrid.plugins.channels import inbox, outbox, pairing, prompts
from astrid.plugins.channels.database import ChannelDatabase
from astrid.plugins.channels.outbox import Message
from astrid.protocol import requests
from astrid.protocol.effects import Mode, stricter
from astrid.protocol.errors import AstridError
from astrid.protocol.events import MAIN, Approval, Entry, Outcome, Question, Remark, Settled, Status
from astrid.protocol.messages import Diff, Reply, UserMessage
from astrid.protocol.requests import Client
from astrid.protocol.text import fenced, literal, printable, shortened
from astrid.protocol.updates import Cursor, Disconnected, SessionClosed, Snapshot, TakenBack, Update

MESSAGE_CHARACTERS = 60_000
_CUT_SHORT = "astrid stopped before it had finished. Send a message to go on."
Job = Callable[[], Awaitable[None]]


class LinkState(Struct):
    """This is a stored format."""

    session: str
    followed: bool = False  # it is not the chat's own
    follower: str = ""  # the owner who follows it. Nobody else may read what it says
    binding: str = ""  # the workspace and agent that the chat's own session was opened with
    entry: int = 0  # the last one that the chat has been told of
    busy: bool = False  # a turn has begun whose end the chat has not been told of
    will_wake: bool = False  # so it must be open, for the chat to hear of that turn
    mode: Mode | None = None  # the latest in which it has worked, other than plan


def stored_links(db: Connection) -> dict[tuple[str, bool], LinkState]:
    """By the chat, and whether the session is a followed one."""
    rows = db.execute("SELECT * FROM links")
    return {(chat, bool(followed)): msgspec.json.decode(state, type=LinkState) for chat, followed, state in rows}


def forget_followed(db: Connection, chat: str) -> None:
    db.execute("DELETE FROM links WHERE chat = ? AND followed", (chat,))


@dataclass
class ChatWriter:
    chat: str
    database: ChannelDatabase
    redactor: Redactor
    has_buttons: bool
    added: asyncio.Event = field(default_factory=asyncio.Event)

    async def write(self, message: Message | str = "", *, finished: str = "", state: LinkState | None = None) -> None:
        """Queue a message, finish an incoming one and save a link, all or none, so that a kill repeats nothing."""
        unredacted = Message(finished or os.urandom(8).hex(), message) if isinstance(message, str) else message
        encoded = msgspec.json.encode(state)

        def write(db: Connection) -> None:
            inbox.finish(db, finished)
            if self.chat not in pairing.paired_chats(db):
                return
            if state:
                db.execute("REPLACE INTO links VALUES (?, ?, ?)", (self.chat, state.followed, encoded))
            if text := printable(self.redactor.redact(unredacted.markdown)).strip():
                outbox.add(db, self.chat, replace(unredacted, markdown=shortened(text, MESSAGE_CHARACTERS)))

        await self.database.run(write)
        self.added.set()


class SessionLink:
    def __init__(self, client: Client, state: LinkState, writer: ChatWriter, later: Callable[[Job], None]) -> None:
        """`later` runs jobs one at a time, in order."""
        self.client, self.state, self._writer, self._later = client, state, writer, later
        self.asked: dict[str, prompts.Asked] = {}  # by code
        self.unread: dict[str, str] = {}  # by key, the texts that were sent and are not stored yet
        self.status: Status | None = None
        self.ended = False
        self._answer = ""  # a followed session's latest reply

    @property
    def working(self) -> bool:
        return bool(self.status and self.status.working)

    @property
    def has_jobs(self) -> bool:
        return bool(self.status and self.status.jobs)

    @property
    def idle(self) -> bool:
        return not (self.working or self.asked or self.state.will_wake or self.has_jobs)

    async def check_wakeups(self) -> None:
        with contextlib.suppress(AstridError):  # it has closed meanwhile
            self.state.will_wake = (await self.client.request(requests.Describe())).will_wake

    async def attach(self, from_now: bool = False) -> None:
        """Tell the chat what it has missed, and from then on what happens."""
        after = Cursor(self.state.session, self.state.entry) if self.state.entry else None
        snapshot = await self.client.attach(after, self._listen)
        self._take_snapshot(snapshot, from_now)
        await self._writer.write(state=self.state)
        for entry in snapshot.entries:
            await self._tell(entry)
        if self.state.busy and snapshot.session and not snapshot.session.status.working:
            self.state.busy = False
            await self._writer.write(self._named(_CUT_SHORT), state=self.state)

    async def close(self) -> None:
        self.ended = True
        self.asked.clear()
        with contextlib.suppress(AstridError):
            await self.client.close()

    async def return_unread(self, texts: tuple[str, ...]) -> None:
        for text in texts:
            if key := next((key for key, sent in self.unread.items() if sent == text), None):
                del self.unread[key]
                note = f"This was not read, as the work had stopped:\n\n{fenced(shortened(text, 200))}"
                await self._writer.write(Message(key, note, only_for=self.state.follower), finished=key)

    def _take_snapshot(self, snapshot: Snapshot, from_now: bool) -> None:
        if not snapshot.session:
            raise AstridError("That session has closed.")
        self.state.session, self.status = snapshot.session.id, snapshot.session.status
        if from_now:
            self.state.entry = max((entry.id or 0 for entry in snapshot.entries), default=0)
            self.state.mode = "safe"
        self.asked.clear()
        for entry in snapshot.asked:
            self._listen(entry)

    def _listen(self, update: Update) -> None:
        """What is open changes at once, so that an answer is never judged by an old state. Messages are queued."""
        if self.ended:
            return
        match update:
            case Entry(Status() as status):
                self.status = status
                if self.state.mode and status.mode != "plan":  # a terminal may tighten it without running a turn
                    self.state.mode = stricter(self.state.mode, status.mode)
            case Entry(Approval() | Question() as asked):
                self.asked[prompts.code_of(asked.id)] = asked
                self._later(partial(self._ask, asked))
            case Entry(Settled(settled)):
                self.asked.pop(code := prompts.code_of(settled), None)
                self._later(partial(self._writer.database.run, outbox.withdraw, self._writer.chat, code))
            case Entry(UserMessage() | Reply() | Outcome() | Remark() as event) if update.agent == MAIN:
                # Only a mode that was worked in counts: a user passes through others on the way to plan mode.
                if isinstance(event, Reply) and self.status and self.status.mode != "plan":
                    self.state.mode = self.status.mode
                self._later(partial(self._tell, update))
            case TakenBack(texts):
                self._later(partial(self.return_unread, texts))
            case Snapshot(session=session) if session and session.id == self.state.session:
                pass
            case Snapshot() | SessionClosed() | Disconnected():
                self.ended = True  # also if a terminal switched to another session, which is not this chat's to see
                self.asked.clear()
                self._later(self._end)

    async def _tell(self, entry: Entry) -> None:
        state = self.state
        if entry.agent != MAIN or (entry.id and entry.id <= state.entry):
            return
        text = finished = ""
        match event := entry.event:
            case UserMessage():
                self.unread.pop(finished := event.key, None)
                state.busy = True
            case Reply() if state.followed:
                self._answer = event.text
                return
            case Reply():
                text, state.busy = event.text, True
            case Remark(level="warning" | "error") if not state.followed:
                text = literal(event.text)
            case Outcome():
                notes = [literal(note) for note in (event.reason, event.receipt and event.receipt.text) if note]
                text = "\n\n".join(filter(None, [self._answer, *notes])) or ("Done." if state.followed else "")
                self._answer, state.busy = "", False
                await self.check_wakeups()
            case _:
                return
        state.entry = entry.id or state.entry
        text = await self.redacted(text)
        key = f"{state.session} {entry.id or os.urandom(8).hex()}"
        await self._writer.write(
            Message(key, self._named(text), only_for=state.follower), finished=finished, state=state
        )

    async def _ask(self, asked: prompts.Asked) -> None:
        if (code := prompts.code_of(asked.id)) not in self.asked:
            return
        note = ""
        if isinstance(asked, Approval):  # unlike a question, it is not redacted: a terminal shows the real call
            title = await self._redact(asked.title)
            diff = asked.diff and Diff(await self._redact(asked.diff.path), await self._redact(asked.diff.hunks))
            reasons = tuple([await self._redact(reason) for reason in asked.reasons])
            if (title, diff) != (asked.title, asked.diff):
                note = "Secrets are masked here. `astrid attach` shows the real call.\n\n"
            asked = replace(asked, title=title, diff=diff, reasons=reasons)
        text, buttons = prompts.show(asked, self.state.mode, self._writer.has_buttons)
        if len(text) > MESSAGE_CHARACTERS - 200:  # nobody should allow what they were not shown
            self.asked.pop(code, None)
            text, buttons = "It waits for an answer to something too long to show here. Use `astrid attach`.", ()
        message = Message(f"asked {asked.id}", self._named(note + text), buttons, code, self.state.follower)
        await self._writer.write(message, state=self.state)

    async def _end(self) -> None:
        await self.close()
        await self.return_unread(tuple(self.unread.values()))
        if self.state.followed:
            await self._writer.database.run(forget_followed, self._writer.chat)
            await self._writer.write(self._named("It has ended. This chat is back with its own session."))

    async def _redact(self, text: str) -> str:
        return await self.client.request(requests.Redact(text))

    async def redacted(self, text: str) -> str:
        """By the session, which knows its own secrets. The writer redacts again, which is all if it has closed."""
        with contextlib.suppress(AstridError):
            return text and await self._redact(text)
        return text

    def _named(self, text: str) -> str:
        return f"**Session {self.state.session}**\n\n{text}" if text and self.state.followed else text
