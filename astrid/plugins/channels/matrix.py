"""The Matrix channel: one account, which joins the rooms that it is invited to. Each room is a chat."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
import nio
from msgspec import Struct
from nio.crypto.attachments import decrypt_attachment

from astrid.plugins.channels import matrix_messages
from astrid.plugins.channels.channel import (
    IMAGE_BYTES,
    Batch,
    Channel,
    ChannelError,
    Incoming,
    Outgoing,
    PermanentError,
    TemporaryError,
)
from astrid.plugins.channels.matrix_client import MatrixClient, expect
from astrid.plugins.channels.matrix_messages import KEYCAPS, Content, File, Relation
from astrid.plugins.channels.settings import ChannelSettings
from astrid.protocol.errors import UsageError
from astrid.util.files import write_atomically

log = logging.getLogger(__name__)

POLL_MILLISECONDS = 30_000
MAX_WAITING_INVITATIONS = 100
MAX_MESSAGES_WITH_BUTTONS = 500
STATE = ["m.room.member", "m.room.encryption", "m.room.join_rules", "m.room.history_visibility"]
TIMELINE = {"types": ["m.room.message", "m.room.encrypted", "m.reaction", *STATE]}
NOTHING: dict[str, list[str]] = {"not_types": ["*"]}
SYNC_FILTER = {
    "presence": NOTHING,
    "account_data": NOTHING,
    "room": {"timeline": TIMELINE, "state": {"types": STATE}, "ephemeral": NOTHING, "account_data": NOTHING},
}
NO_KEY = "I did not get the key to that encrypted message. Send it again, and let your app send to unverified devices."
NO_ENCRYPTION = (
    "I cannot use encrypted rooms, because my access token has no device of its own. "
    "Give astrid the token of a new login, or use a room without encryption."
)


class Cursor(Struct, frozen=True):
    started: int  # the time of the first start, in milliseconds. Nothing older is ever heard
    since: str = ""  # the sync token
    invitations: tuple[str, ...] = ()  # rooms still to join, as a sync tells of each only once


class MatrixChannel(Channel):
    has_buttons = True  # as numbered reactions

    def __init__(self, settings: ChannelSettings, token: str, folder: Path) -> None:
        super().__init__(settings, token, folder)
        if not re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", settings.base_url):
            raise UsageError("A Matrix channel needs `base_url`, its homeserver, such as https://matrix.example.org.")
        if not re.fullmatch(r"[!-~]+", token):
            raise UsageError("A Matrix channel needs `token_env` to name a variable that holds only an access token.")
        self._client = MatrixClient(settings.base_url.rstrip("/"), token, folder)
        self._knows_rooms = asyncio.Event()
        self._join_after: dict[str, float] = {}
        self._buttons: dict[str, list[str]] = {}  # the commands that each sent message offers, by its id
        self._buttons_file = folder / "buttons.json"
        self._saving_buttons = asyncio.Lock()
        self._reacting: set[asyncio.Task[None]] = set()

    async def receive(self, cursor: str) -> Batch:
        client = self._client
        position = msgspec.json.decode(cursor, type=Cursor) if cursor else Cursor(started=int(time.time() * 1000))
        with client.channel_errors():
            if not client.user_id:
                await self._start()
            first = not self._knows_rooms.is_set()
            client.next_batch = ""  # or nio would skip a batch that is asked for again
            response = await client.sync(0 if first else POLL_MILLISECONDS, SYNC_FILTER, position.since, first)
            sync = expect(nio.SyncResponse, response)
            self._knows_rooms.set()
            await client.publish_keys(sync)
            messages = [
                message
                for room_id in (sync.rooms.join if cursor else ())
                for event in await self._new_events(room_id, sync, position)
                if (message := self._read(client.rooms[room_id], event))
            ]
            invited = dict.fromkeys([*position.invitations, *sync.rooms.invite])
            waiting = [room_id for room_id in invited if not await self._answer_invitation(room_id)]
        position = Cursor(position.started, sync.next_batch, tuple(waiting[-MAX_WAITING_INVITATIONS:]))
        return Batch(tuple(messages), msgspec.json.encode(position).decode())

    async def _start(self) -> None:
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            saved = await asyncio.to_thread(self._buttons_file.read_bytes)
            self._buttons = msgspec.json.decode(saved, type=dict[str, list[str]])
        await self._client.identify()
        if not self._client.olm:
            log.warning("%s: %s", self._client.user_id, NO_ENCRYPTION)

    async def _answer_invitation(self, room_id: str) -> bool:
        """False if it must be tried again. A room that cannot be joined does not hold up the others."""
        if time.monotonic() < self._join_after.get(room_id, 0):
            return False
        try:
            await self._client.join(room_id)
        except ChannelError as error:
            log.warning("Could not join the Matrix room %r. %s", room_id, error)
            if isinstance(error, TemporaryError):
                self._join_after[room_id] = time.monotonic() + (error.retry_after or 300)
                return False
        self._join_after.pop(room_id, None)
        return True

    async def _new_events(self, room_id: str, sync: nio.SyncResponse, position: Cursor) -> list[Any]:
        timeline = sync.rooms.join[room_id].timeline
        events = list(timeline.events)
        if timeline.limited:  # the server left out the older ones
            events = [event async for event in self._history(room_id, sync.next_batch, position.since)][::-1]
        joins = [index for index, event in enumerate(events) if self._became(event, "join")]
        if not joins:
            return events
        since_joining = events[joins[-1] :]
        if since_joining[0].prev_membership != "invite":
            return since_joining
        # People write as soon as they have invited, so a new room is heard from the invitation on.
        earlier: list[Any] = []
        async for event in self._history(room_id, sync.next_batch):
            if self._became(event, "invite") or event.source.get("origin_server_ts", 0) < position.started:
                return max(since_joining, earlier[::-1], key=len)  # a server's slow clock must not hide the newest
            earlier.append(event)
        return since_joining

    def _became(self, event: object, membership: str) -> bool:
        if not isinstance(event, nio.RoomMemberEvent) or event.state_key != self._client.user_id:
            return False
        return event.membership == membership and event.prev_membership != membership

    async def _history(self, room_id: str, start: str, end: str | None = None) -> AsyncIterator[Any]:
        """A room's events, newest first."""
        while start:
            try:
                response = await self._client.room_messages(room_id, start, end, limit=100, message_filter=TIMELINE)
            except PermanentError as error:  # such as after being removed from the room
                log.warning("Could not read the Matrix room %r. %s", room_id, error)
                return
            page = expect(nio.RoomMessagesResponse, response)
            for event in page.chunk:
                yield event
            start = "" if page.end in (None, start) else page.end

    def _read(self, room: nio.MatrixRoom, event: Any) -> Incoming | None:
        kind, sender = event.source.get("type"), event.source.get("sender")
        if kind in STATE or sender == self._client.user_id:
            return None
        try:
            content = msgspec.convert(event.source.get("content"), Content)
        except msgspec.ValidationError:
            return None
        fields = self._interpret(kind, content, undecrypted=isinstance(event, nio.MegolmEvent))
        if fields is None:
            return None
        name, group = room.user_name(sender) or "", _is_group(room, sender)
        return Incoming(event.source["event_id"], room.room_id, sender, sender_name=name, group=group, **fields)

    def _interpret(self, kind: str, content: Content, undecrypted: bool) -> dict[str, Any] | None:
        """The fields of `Incoming` that depend on what was sent, or None if it is not meant for the agent."""
        relation = content.relation or Relation()
        if kind == "m.reaction":
            keycap = re.fullmatch(r"(\d)\ufe0f?\u20e3", relation.key)
            return keycap and self._press(relation.event_id, keycap[1])
        if relation.rel_type == "m.replace":
            return None
        if undecrypted:
            return {"problem": NO_KEY if self._client.olm else NO_ENCRYPTION}
        if kind != "m.room.message" or content.msgtype in ("", "m.notice"):  # deleted, or sent by another bot
            return None
        message = {"text": content.text, "reply_to": content.reply_to}
        if content.image:
            return {**message, "images": (msgspec.json.encode(content.image).decode(),)}
        if content.msgtype in ("m.text", "m.emote"):
            return self._press(content.reply_to, content.text) or message
        return {"problem": "I can only read text and images."}

    def _press(self, message_id: str, number: str) -> dict[str, Any] | None:
        commands = {str(index): command for index, command in enumerate(self._buttons.get(message_id, ()), 1)}
        return {"text": commands[number], "reply_to": message_id} if number in commands else None

    async def download(self, image: str) -> bytes:
        file = msgspec.json.decode(image, type=File)
        address = re.fullmatch(r"mxc://([\w\[][\w.:\[\]-]*/[\w-]+)", file.url, re.ASCII)
        if not address:
            raise PermanentError("The image has no valid Matrix address.")
        data = bytearray()
        with self._client.channel_errors():  # nio's own `download` reads a file of any size
            async with await self._client.send("GET", f"/_matrix/client/v1/media/download/{address[1]}") as response:
                async for chunk in response.content.iter_any():
                    data += chunk
                    if len(data) > IMAGE_BYTES:
                        raise PermanentError(f"The image is larger than {IMAGE_BYTES >> 20} MiB.")
        body = bytes(data)
        if not (file.key and file.hashes):
            return body
        try:
            return bytes(await asyncio.to_thread(decrypt_attachment, body, file.key.k, file.hashes.sha256, file.iv))
        except (nio.EncryptionError, ValueError):
            raise PermanentError("The image could not be decrypted.") from None

    def split(self, markdown: str) -> list[str]:
        return matrix_messages.split(markdown)

    async def send(self, message: Outgoing) -> str:
        await self._knows_rooms.wait()  # only then is it known whether the room is encrypted
        if message.chat not in self._client.rooms:
            raise PermanentError("The Matrix account is no longer in that room.")
        content = matrix_messages.render(message.text, message.buttons)
        with self._client.channel_errors():
            if self._client.rooms[message.chat].encrypted and not self._client.olm:
                notice = matrix_messages.render(NO_ENCRYPTION)  # with a fixed transaction id, it is said once a day
                await self._client.room_send(message.chat, "m.room.message", notice, "no-encryption")
                raise PermanentError(NO_ENCRYPTION)
            await self._client.share_room_key(message.chat)
            response = await self._client.room_send(message.chat, "m.room.message", content, message.key, True)
        message_id: str = expect(nio.RoomSendResponse, response).event_id
        if message.buttons:
            await self._remember_buttons(message_id, [button.command for button in message.buttons])
            task = asyncio.create_task(self._offer_reactions(message, message_id))
            self._reacting.add(task)
            task.add_done_callback(self._reacting.discard)
        return message_id

    async def is_private(self, chat: str, sender: str) -> bool:
        """It asks the server, as after an outage a reply can be on its way before the sync that tells of a member."""
        await self._knows_rooms.wait()
        with self._client.channel_errors():
            state = expect(nio.RoomGetStateResponse, await self._client.room_get_state(chat)).events
        room = nio.MatrixRoom(chat, self._client.user_id)
        for event in state:
            match event["type"], event["state_key"], event["content"]:
                case "m.room.member", user, {"membership": "join" | "invite"}:
                    room.add_member(user, None, None)
                case "m.room.join_rules", "", {"join_rule": rule}:
                    room.join_rule = rule
                case "m.room.history_visibility", "", {"history_visibility": visibility}:
                    room.history_visibility = visibility
        return not _is_group(room, sender)

    async def _remember_buttons(self, message_id: str, commands: list[str]) -> None:
        self._buttons = dict([*self._buttons.items(), (message_id, commands)][-MAX_MESSAGES_WITH_BUTTONS:])
        async with self._saving_buttons:
            with contextlib.suppress(OSError):  # they still work until a restart
                await asyncio.to_thread(write_atomically, self._buttons_file, msgspec.json.encode(self._buttons), 0o600)

    async def _offer_reactions(self, message: Outgoing, message_id: str) -> None:
        """These only save the reader a search for the emoji, so under a rate limit they give way to messages."""
        with contextlib.suppress(ChannelError), self._client.channel_errors():
            for number, key in enumerate(KEYCAPS[: len(message.buttons)]):
                content = {"m.relates_to": {"rel_type": "m.annotation", "event_id": message_id, "key": key}}
                path = f"/_matrix/client/v3/rooms/{quote(message.chat, safe='')}/send/m.reaction/{message.key}.{number}"
                await (await self._client.send("PUT", path, msgspec.json.encode(content))).read()

    async def close(self) -> None:
        for task in self._reacting:
            task.cancel()
        await asyncio.gather(*self._reacting, return_exceptions=True)
        await self._client.close()  # type: ignore[no-untyped-call]
        if store := self._client.store:
            store.database.close()


def _is_group(room: nio.MatrixRoom, sender: str) -> bool:
    others = room.users.keys() - {sender, room.own_user_id}
    return bool(others) or room.join_rule != "invite" or room.history_visibility == "world_readable"
