"""One chat: what its paired senders' messages and commands do."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from astrid.plugins.channels import inbox, outbox, pairing, prompts
from astrid.plugins.channels.channel import Channel, Incoming, TemporaryError
from astrid.plugins.channels.link import ChatWriter, Job, LinkState, SessionLink, forget_followed, stored_links
from astrid.plugins.interfaces import Sessions
from astrid.protocol import requests
from astrid.protocol.dialogs import ShowFiles, ShowText
from astrid.protocol.errors import AstridError, MissingKeyError, SessionBusyError, UsageError
from astrid.protocol.requests import COMMAND_FORM, Client, SessionOptions
from astrid.protocol.text import literal
from astrid.protocol.wording import excerpt

MOST_IMAGES = 10
DOWNLOAD_RETRIES = 3
HELP = """Write to give the agent work, or to steer it. You can send images too.

- /stop stops the work
- /pause holds it before its next step, and /continue lets it go on
- /status, /diff and /cost show the session, its changes and its spending"""
OWNER_HELP = """
- /sessions lists your live sessions
- /follow ID takes this chat to one of them, and /unfollow brings it back"""
_TOO_LATE = "That is no longer waiting for an answer."
_SHARED = "This chat has stopped following a session, as it is no longer the owner's alone."
_COMMANDS = {"status": "/status", "diff": "/diff", "cost": "/cost", "pause": "/pause", "continue": "/pause off"}


class ChatContext(NamedTuple):
    name: str  # the channel's
    workspace: Path
    channel: Channel
    sessions: Sessions
    log: Callable[[str], None]


class Chat:
    def __init__(self, context: ChatContext, writer: ChatWriter) -> None:
        self._context, self.writer, self._database = context, writer, writer.database
        self._jobs: asyncio.Queue[Job] = asyncio.Queue()
        self._links: dict[bool, SessionLink] = {}  # by whether the session is a followed one
        self.later = self._jobs.put_nowait

    async def run(self) -> None:
        """Do the chat's jobs in order, until it is cancelled."""
        try:
            while True:
                own = self._link(followed=False)
                job: Job = self._close_if_idle  # if nothing else comes
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._context.channel.settings.idle_seconds if own else None):
                        job = await self._jobs.get()
                try:
                    await job()
                except Exception as error:  # one chat's fault must not stop the others
                    self._context.log(f"Chat {self.writer.chat}: {error!r}")
        finally:
            for link in self._links.values():
                await link.close()

    async def recover(self, waiting: list[Incoming]) -> None:
        """Pick up where the last `astrid serve` left off. `waiting` is what it had not finished."""
        states = await self._database.run(stored_links)
        if (followed := states.get((self.writer.chat, True))) and followed.follower:
            try:
                await self._attach(await self._context.sessions.connect(followed.session, self._client_name), followed)
            except AstridError:
                await self._database.run(forget_followed, self.writer.chat)
                await self.writer.write(f"Session {followed.session} has ended. This chat is back with its own.")
                for message in waiting:
                    note = f"This was meant for it, and may not have been read: {literal(excerpt(message.text, 200))}"
                    await self.writer.write(note, finished=inbox.key_of(message))
        own = states.get((self.writer.chat, False))
        if own and (own.busy or own.will_wake) and self.writer.chat in await self._database.run(pairing.paired_chats):
            await self._own()

    async def handle(self, message: Incoming) -> None:
        key = inbox.key_of(message)
        if not (sender := await self._database.run(inbox.sender_if_unfinished, key)):
            return
        try:
            answer = await self._handle_message(message, sender)
        except AstridError as error:
            answer = literal(str(error))
        except Exception as error:  # or the same message would fail again at every start
            self._context.log(f"Chat {message.chat}: {error!r}")
            answer = "astrid could not handle that message. The log of `astrid serve` says why."
        if answer is not None:  # an owner's may show other sessions
            only_for = message.sender if sender.owner and not message.group else ""
            await self.writer.write(outbox.Message(key, answer, only_for=only_for), finished=key)

    async def became_shared(self) -> None:
        if self._link(followed=True):
            await self._unfollow()
            await self.writer.write(_SHARED)

    async def apply_revocations(self) -> None:
        own = self._link(followed=False)
        if self.writer.chat not in await self._database.run(pairing.paired_chats):
            if own:  # its work stops, with any open approval, even if a terminal keeps the session open
                await own.client.request(requests.CancelTurn())
            for link in self._links.values():
                await link.close()
        elif own and own.unread:
            waiting = {inbox.key_of(message): message for message in await self._database.run(inbox.unfinished)}
            if own.unread.keys() - waiting.keys():  # a revoked sender's message is queued, so queue the others anew
                sent, own.unread = own.unread, {}
                for text in await own.client.request(requests.TakeBack()):
                    if text not in sent.values():  # it is a terminal's
                        await own.client.request(requests.SendMessage(text))
                for key in filter(waiting.__contains__, sent):
                    await self.handle(waiting[key])

    async def _handle_message(self, message: Incoming, sender: pairing.Paired) -> str | None:
        """Returns the answer, or None if the message has gone to a session, which finishes it by storing it."""
        text, is_owner = message.text.strip(), sender.owner and not message.group
        if message.problem:
            return literal(message.problem)
        if self._link(followed=True) and not is_owner:
            await self._unfollow()
            return f"{_SHARED} Send that again."
        if command := COMMAND_FORM.fullmatch(text):
            return await self._command(command[1].lower(), (command[2] or "").strip(), message, is_owner)
        if text.startswith("!"):
            raise UsageError("A chat cannot run commands with `!`. Ask the agent to run it.")
        if message.reply_to and (
            code := await self._database.run(outbox.prompt_shown_by, message.chat, message.reply_to)
        ):
            return await self._answer("answer", code, text, message)
        if not (text or message.images):
            return "astrid can read only text and images."
        await self._send(message, text or "See the image.")
        return None

    async def _command(self, name: str, argument: str, message: Incoming, is_owner: bool) -> str:
        match name:
            case "help" | "start":
                return HELP + OWNER_HELP if is_owner else HELP
            case "approve" | "deny" | "answer":
                code, *words = argument.split(maxsplit=1) or [""]
                return await self._answer(name, code.lower(), "".join(words), message)
            case "stop":
                return await self._stop()
            case "sessions" | "follow" | "unfollow" if not is_owner:
                raise UsageError("Only an owner can do that, in a private chat.")
            case "sessions":
                return await self._list_sessions()
            case "follow":
                return await self._follow(argument, message.sender)
            case "unfollow":
                await self._unfollow()
                return "This chat is with its own session."
            case _ if name in _COMMANDS:
                return await self._run(_COMMANDS[name])
        raise UsageError(f"/{name} does not work in a chat. /help lists what does.")

    async def _stop(self) -> str:
        link = self._link(followed=True) or self._link(followed=False)
        if link and link.has_jobs and not link.state.followed:  # a followed session's jobs are its terminal's
            await link.client.request(requests.StopSession())
            return "Its background jobs have been stopped."
        if link and link.working:
            await link.client.request(requests.CancelTurn())
            return ""  # the turn's outcome says so
        return "Only its jobs run. Ask it to stop them." if link and link.has_jobs else "Nothing is running."

    async def _send(self, message: Incoming, text: str) -> None:
        if len(message.images) > MOST_IMAGES:
            raise UsageError(f"Send at most {MOST_IMAGES} images in one message.")
        images = tuple([await self._download(image) for image in message.images])
        link, key = await self._current(), inbox.key_of(message)
        # Opening the session may have shown that it has the message already, or the sender was revoked meanwhile.
        if not await self._database.run(inbox.sender_if_unfinished, key):
            return
        if message.group:
            text = f"{excerpt(message.sender_name or message.sender, 60)}: {text}"
        waits = bool(link.asked)
        await link.client.request(requests.SendMessage(text, images, key=key, relayed=True))
        link.unread[key] = text
        if waits:
            await self.writer.write("It will read that once you have answered what it asked, or you can /stop it.")

    async def _download(self, image: str) -> bytes:
        for pause in islice(outbox.pauses(), DOWNLOAD_RETRIES):
            try:
                return await self._context.channel.download(image)
            except TemporaryError as error:
                await asyncio.sleep(max(pause, error.retry_after))
        return await self._context.channel.download(image)

    async def _answer(self, verb: str, code: str, words: str, message: Incoming) -> str:
        if not code:
            raise UsageError(f"Put the code after /{verb}, or reply to the message that asks.")
        if not (link := next((link for link in self._links.values() if code in link.asked), None)):
            raise UsageError(_TOO_LATE)
        asked = link.asked[code]
        answer, said = prompts.answer(asked, verb, words, link.state.mode)
        del link.asked[code]
        was_first = await link.client.request(requests.Respond(asked.id, answer, by=f"sender {message.sender}"))
        return said if was_first else _TOO_LATE

    async def _run(self, command: str) -> str:
        link = await self._current()
        match await link.client.request(requests.RunCommand(command)):
            case ShowText(markdown):
                return await link.redacted(markdown)
            case ShowFiles(files):
                shown, room = [], prompts.DIFF_CHARACTERS
                for file in files:
                    shown.append(prompts.show_diff(literal(await link.redacted(file.heading)), file.diff, room))
                    room -= len(file.diff.hunks)
                return "\n\n".join(shown)
        return ""

    async def _list_sessions(self) -> str:
        rows = [
            f"- `{it.id}` {it.state.replace('_', ' ')}: {literal(excerpt(it.title, 80))} ({literal(it.workspace)})"
            for it in await self._context.sessions.live()
        ]
        return "\n".join([*rows, "", "Follow one with /follow ID."]) if rows else "No session is live."

    async def _follow(self, start: str, owner: str) -> str:
        found = [it.id for it in await self._context.sessions.live() if it.id.startswith(start)]
        if not start or len(found) != 1:
            raise UsageError("Name one live session, as in /follow ID. /sessions lists them.")
        await self._unfollow()
        if (own := self._link(followed=False)) and own.state.session == found[0]:
            return "That is this chat's own session."
        client = await self._context.sessions.connect(found[0], self._client_name)
        await self._attach(client, LinkState(found[0], followed=True, follower=owner), from_now=True)
        return f"Following {found[0]} until /unfollow. It gets your messages, and tells you when it needs you or ends."

    async def _unfollow(self) -> None:
        if link := self._links.pop(True, None):
            await link.close()
            for key in link.unread:  # they stay in that session's queue
                await self.writer.write(finished=key)
        await self._database.run(forget_followed, self.writer.chat)

    async def _close_if_idle(self) -> None:
        if not (own := self._link(followed=False)):
            return
        await own.check_wakeups()  # one may have been removed since the last turn
        if own.idle:
            await self.writer.write(state=own.state)
            await own.close()
            await own.return_unread(tuple(own.unread.values()))

    @property
    def _client_name(self) -> str:
        return f"channel {self._context.name}"

    def _link(self, followed: bool) -> SessionLink | None:
        return link if (link := self._links.get(followed)) and not link.ended else None

    async def _current(self) -> SessionLink:
        return self._link(followed=True) or await self._own()

    async def _own(self) -> SessionLink:
        if link := self._link(followed=False):
            return link
        context = self._context
        options = SessionOptions(context.workspace, agent=context.channel.settings.agent, trust_with="")
        open_session = partial(context.sessions.open, name=self._client_name)
        binding, note = f"{options.workspace}\n{options.agent or ''}", ""
        state = (await self._database.run(stored_links)).get((self.writer.chat, False))
        if state and state.binding == binding:
            try:
                return await self._attach(await open_session(replace(options, resume=state.session)), state)
            except (SessionBusyError, MissingKeyError):
                raise
            except UsageError as error:  # it was deleted, or closed before it had anything to store
                if state.entry:
                    note = f"This is a new session, as the last cannot be resumed. {literal(str(error))}"
        link = await self._attach(await open_session(options), LinkState("", binding=binding))
        await self.writer.write(note)
        return link

    async def _attach(self, client: Client, state: LinkState, from_now: bool = False) -> SessionLink:
        link = self._links[state.followed] = SessionLink(client, state, self.writer, self.later)
        try:
            await link.attach(from_now)
        except BaseException:
            await link.close()
            raise
        return link
