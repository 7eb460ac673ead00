"""A chat service in memory, in front of real sessions."""

import asyncio
import re
from dataclasses import dataclass

import pytest
from msgspec.structs import replace

from astrid.host import sessions as live_sessions
from astrid.host.client import LocalHost
from astrid.plugins.channels import pairing
from astrid.plugins.channels.channel import Batch, Channel, Incoming
from astrid.plugins.channels.database import ChannelDatabase
from astrid.plugins.channels.service import ChannelService
from astrid.plugins.channels.settings import ChannelSettings
from astrid.plugins.channels.wakeup import wake
from astrid.protocol.errors import AstridError
from astrid.protocol.requests import ClientInfo, OpenSession

TOKEN = "the-bot-has-this-token"


class MemoryChannel(Channel):
    has_buttons = True

    def __init__(self):
        self.incoming, self.sent, self.downloads, self.failures, self.images = [], [], [], [], {}
        self.acknowledged, self.shared = 0, set()
        self.part_length = 100_000
        self.refuse = lambda message: None
        self.changed = asyncio.Condition()

    async def until(self, condition):
        async with asyncio.timeout(30), self.changed:
            return await self.changed.wait_for(condition)

    async def notify(self):
        async with self.changed:
            self.changed.notify_all()

    async def receive(self, cursor):
        self.acknowledged = read = int(cursor or 0)
        await self.notify()
        async with self.changed:
            await self.changed.wait_for(lambda: self.incoming[read:])
        return Batch(tuple(self.incoming[read:]), str(len(self.incoming)))

    async def download(self, image):
        self.downloads.append(image)
        return self.images[image]

    def split(self, markdown):
        return [markdown[start : start + self.part_length] for start in range(0, len(markdown), self.part_length)]

    async def send(self, message):
        if error := self.refuse(message):
            self.failures.append(message)
            await self.notify()
            raise error
        self.sent.append(message)
        await self.notify()
        return message.key

    async def is_private(self, chat, sender):
        return chat == sender and chat not in self.shared

    async def close(self):
        pass


class Sessions:
    def __init__(self):
        self.opened = []

    async def open(self, options, name):
        client = LocalHost().connect(name)
        await client.request(OpenSession(options))
        self.opened.append(options)
        return client

    async def connect(self, session_id, name):
        if client := await live_sessions.connect(session_id, ClientInfo(name, f"{name} {session_id}", observer=True)):
            return client
        raise AstridError("It is not open.")

    async def live(self):
        return [it for it in await live_sessions.overview() if it.state != "closed"]


@dataclass(frozen=True)
class MemoryService(ChannelService):
    memory: MemoryChannel

    def channel(self):
        return self.memory


class Phone:
    def __init__(self, home, project):
        self.channel, self.sessions, self.log, self.read = MemoryChannel(), Sessions(), [], set()
        self.channel.settings = ChannelSettings("telegram", str(project))
        self.folder, self.project, self.task = home / ".astrid/channels/phone/telegram", project, None
        self.folder.mkdir(parents=True)
        self.database = ChannelDatabase(self.folder)

    def start(self, **settings):
        own = self.channel.settings = replace(self.channel.settings, **settings)
        service = MemoryService("phone", own, self.project, self.folder, None, TOKEN, {TOKEN}, self.channel)
        self.task = asyncio.create_task(service.run(self.sessions, self.log.append))

    async def stop(self):
        self.task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await self.task

    async def write(self, text, sender="ada", **fields):
        """Returns once astrid has the message on its disk."""
        channel = self.channel
        fields = {"id": str(len(channel.incoming)), "chat": sender, "sender": sender, "text": text} | fields
        channel.incoming.append(Incoming(**fields))
        await channel.notify()
        await channel.until(lambda: channel.acknowledged == len(channel.incoming))

    async def hear(self, words, chat="ada"):
        """The first message with these words that has not been returned before."""

        def found():
            fits = (it for it in self.channel.sent if it.chat == chat and words in it.text)
            return next((it for it in fits if it.key not in self.read), None)

        try:
            message = await self.channel.until(found)
        except TimeoutError:
            pytest.fail(f"{words!r} is not in {self.texts(chat)}. Log: {self.log}")
        self.read.add(message.key)
        return message

    async def ask(self, text, expected, sender="ada", **fields):
        await self.write(text, sender, **fields)
        return await self.hear(expected, fields.get("chat", sender))

    def texts(self, chat="ada"):
        return [it.text for it in self.channel.sent if it.chat == chat]

    async def pair(self, sender="ada", owner=False):
        code = re.search("`(.{8})`", (await self.ask("hello", "not paired", sender)).text)[1]
        await self.database.run(pairing.approve, code, owner)
        wake(self.folder)
        await self.hear("You are paired", sender)

    async def revoke(self, sender):
        assert await self.database.run(pairing.revoke, sender)
        wake(self.folder)


@pytest.fixture
async def phone(home, project):
    phone = Phone(home, project)
    phone.start()
    yield phone
    await phone.stop()
    phone.database.close()
