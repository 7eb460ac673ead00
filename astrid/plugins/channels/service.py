"""A channel at work in `astrid serve`: it receives into the inbox, and runs a task for each chat."""

import asyncio
import contextlib
import importlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from astrid.config.settings import Settings
from astrid.guard.redaction import Redactor, secret_values
from astrid.plugins.channels import inbox, outbox, wakeup
from astrid.plugins.channels.capsule import CapsuleChannel, CapsuleProgram
from astrid.plugins.channels.channel import Channel, ChannelError
from astrid.plugins.channels.chat import Chat, ChatContext
from astrid.plugins.channels.database import ChannelDatabase
from astrid.plugins.channels.link import ChatWriter, stored_links
from astrid.plugins.channels.settings import ChannelSettings
from astrid.plugins.interfaces import Sessions
from astrid.protocol.errors import AstridError, UsageError
from astrid.protocol.wording import did_you_mean
from astrid.providers.keys import secret_variables
from astrid.runtime.options import AgentConfig
from astrid.util.files import Lock

_EMPTY_PAUSE_SECONDS = 0.05  # so that a channel which never waits does not take a whole processor


@dataclass(frozen=True)
class ChannelService:
    name: str
    settings: ChannelSettings
    workspace: Path
    folder: Path
    program: CapsuleProgram | None
    token: str = field(repr=False)
    secrets: frozenset[str] = field(repr=False, compare=False)

    @classmethod
    def checked(
        cls, name: str, own: ChannelSettings, settings: Settings, home: Path, agents: Mapping[str, AgentConfig]
    ) -> "ChannelService":
        """Blocks. Raises `UsageError`."""
        kind, _, capsule = own.type.partition(":")
        workspace, token = Path(os.path.expanduser(own.workspace)), os.environ.get(own.token_env, "").strip()
        if not re.fullmatch(r"[\w-]{1,40}", name, re.ASCII):
            raise UsageError("Name it with at most 40 letters, digits, `-` and `_`.")
        if not (workspace.is_absolute() and os.path.isdir(workspace)):
            raise UsageError(f"`workspace` must be the full path of a folder, which {own.workspace} is not.")
        if own.agent and own.agent not in agents:
            raise UsageError(f"There is no agent named `{own.agent}`.{did_you_mean(own.agent, agents)}")
        if not (own.token_env or capsule):
            raise UsageError("Set `token_env` to the name of the variable that holds its token.")
        if own.token_env and not token:  # it is not quoted, as it may be the token itself
            raise UsageError("The variable that `token_env` names is not set. Set it for `astrid serve`.")
        program = CapsuleProgram.find(capsule, settings, home, workspace.resolve()) if capsule else None
        keys = (os.environ.get(variable, "") for variable in secret_variables(settings))
        # With the type in the path, a sender's id is never taken for the same id on another service.
        folder = home / "channels" / name / (f"capsule-{capsule}" if capsule else kind)
        secrets = frozenset([token, *keys, *secret_values(os.environ)])
        service = cls(name, own, workspace.resolve(), folder, program, token, secrets)
        service.channel()
        return service

    def channel(self) -> Channel:
        """Blocks."""
        (state := self.folder / "state").mkdir(0o700, parents=True, exist_ok=True)
        if self.program:
            return CapsuleChannel(self.settings, self.token, state, self.program)
        module = importlib.import_module(f"{__package__}.{self.settings.type}")
        channel: Channel = getattr(module, f"{self.settings.type.title()}Channel")(self.settings, self.token, state)
        return channel

    async def run(self, sessions: Sessions, log: Callable[[str], None]) -> None:
        channel, redactor = await asyncio.to_thread(self.channel), Redactor(self.secrets)
        context = ChatContext(self.name, self.workspace, channel, sessions, lambda line: log(redactor.redact(line)))
        try:
            lock = Lock(self.folder / "lock", wait=False)
        except BlockingIOError:
            raise AstridError(f"Another `astrid serve` runs the channel {self.name}. Stop that one first.") from None
        with lock, contextlib.closing(ChannelDatabase(self.folder)) as database:
            async with contextlib.AsyncExitStack() as closing:
                closing.push_async_callback(channel.close)
                try:
                    async with asyncio.TaskGroup() as tasks:
                        await _Dispatcher(context, database, redactor, tasks).run(self.folder)
                except ExceptionGroup as group:
                    raise group.exceptions[0] from None


class _Dispatcher:
    def __init__(
        self, context: ChatContext, database: ChannelDatabase, redactor: Redactor, tasks: asyncio.TaskGroup
    ) -> None:
        self._context, self._database, self._redactor, self._tasks = context, database, redactor, tasks
        self._chats: dict[str, Chat] = {}

    async def run(self, folder: Path) -> None:
        changed = asyncio.Event()
        self._tasks.create_task(wakeup.listen(folder, changed.set))
        waiting = await self._database.run(inbox.unfinished)
        for chat_id in {chat_id for chat_id, _ in await self._database.run(stored_links)}:
            chat = self._chat(chat_id)
            chat.later(partial(chat.recover, [message for message in waiting if message.chat == chat_id]))
        for message in waiting:
            self._chat(message.chat).later(partial(self._chat(message.chat).handle, message))
        self._tasks.create_task(self._receive())
        while True:
            await self._start_sending()
            await changed.wait()
            changed.clear()
            for chat in self._chats.values():
                chat.later(chat.apply_revocations)

    async def _receive(self) -> None:
        cursor, waits = await self._database.run(inbox.cursor), outbox.pauses()
        while True:
            try:
                batch = await self._context.channel.receive(cursor)
            except ChannelError as error:
                await outbox.wait_after(error, waits, self._context.log)
                continue
            if batch.messages or batch.cursor != cursor:
                for message in await self._database.run(inbox.accept, batch):
                    self._chat(message.chat).later(partial(self._chat(message.chat).handle, message))
                await self._start_sending()
            else:
                await asyncio.sleep(_EMPTY_PAUSE_SECONDS)
            cursor, waits = batch.cursor, outbox.pauses()

    async def _start_sending(self) -> None:
        """What pairing has put in the outbox, or an earlier run has left there."""
        for chat_id in await self._database.run(outbox.waiting_chats):
            self._chat(chat_id).writer.added.set()

    def _chat(self, chat_id: str) -> Chat:
        if chat_id not in self._chats:
            context, database = self._context, self._database
            writer = ChatWriter(chat_id, database, self._redactor, context.channel.has_buttons)
            chat = self._chats[chat_id] = Chat(context, writer)
            on_shared = partial(chat.later, chat.became_shared)
            self._tasks.create_task(chat.run())
            self._tasks.create_task(
                outbox.deliver(database, context.channel, chat_id, writer.added, context.log, on_shared)
            )
        return self._chats[chat_id]
