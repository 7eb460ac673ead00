"""The Telegram channel. It long-polls the Bot API, so it needs no open port."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec

from astrid.plugins.channels import telegram_html
from astrid.plugins.channels.channel import (
    IMAGE_BYTES,
    Batch,
    Channel,
    ChannelError,
    Incoming,
    Outgoing,
)
from astrid.plugins.channels.settings import ChannelSettings
from astrid.plugins.channels.telegram_api import (
    ANSWER_BYTES,
    TOO_LARGE,
    BotApi,
    CallbackQuery,
    File,
    Message,
    MigratedError,
    OversizedError,
    Update,
    User,
)
from astrid.protocol.errors import UsageError

_POLL_SECONDS = 50
_ALBUM_SECONDS = 0.5
_CURSOR_SECONDS = 2 * 24 * 3600
_CHAT_GAP_SECONDS = 1  # Telegram allows one message a second in a chat,
_GROUP_GAP_SECONDS = 3  # 20 a minute in a group,
_SENDS_PER_SECOND = 30  # and this many in all
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


class TelegramChannel(Channel):
    """A chat's name is its id, followed by `/TOPIC` in a forum. A group that became a supergroup keeps its first id."""

    has_buttons = True

    def __init__(self, settings: ChannelSettings, token: str, folder: Path) -> None:
        super().__init__(settings, token, folder)
        if not re.fullmatch(r"\d+:[\w-]+", token, re.ASCII):
            raise UsageError(
                f"{settings.token_env or 'The variable that token_env names'} must hold the bot's token from "
                "@BotFather, which is digits, a colon and then letters."
            )
        if settings.base_url and not re.fullmatch(r"https?://[^\s/?#]+[^\s?#]*", settings.base_url):
            raise UsageError("base_url must be an http:// or https:// address. Leave it out to use Telegram's own.")
        self._api = BotApi(settings.base_url or "https://api.telegram.org", token)
        self._bot_id = token.partition(":")[0]
        self._username = ""
        self._supergroups: dict[int, int] = {}  # each one's id, by the id that it had as a group
        self._started = time.monotonic()  # an earlier process may have sent just before this
        self._last_send: dict[int, float] = {}
        self._sends = asyncio.Semaphore(_SENDS_PER_SECOND)

    async def receive(self, cursor: str) -> Batch:
        if not self._username:
            self._supergroups |= await asyncio.to_thread(self._stored_supergroups)
            self._username = (await self._api.call("getMe", User)).username
        updates = await self._poll(cursor)
        if updates and updates[-1].message and updates[-1].message.media_group_id:
            await asyncio.sleep(_ALBUM_SECONDS)  # an album's photos arrive one by one
            updates = await self._poll(cursor)
        if not updates:
            return Batch((), cursor)
        for message in (update.message for update in updates if update.message):
            if message.migrate_to_chat_id:
                await self._migrate(message.chat.id, message.migrate_to_chat_id)
            elif message.migrate_from_chat_id:
                await self._migrate(message.migrate_from_chat_id, message.chat.id)
        await asyncio.gather(*(self._acknowledge(each.callback_query) for each in updates if each.callback_query))
        messages = (self._incoming(list(album)) for _, album in groupby(updates, _album))
        return Batch(tuple(filter(None, messages)), f"{self._bot_id} {updates[-1].update_id + 1} {int(time.time())}")

    async def download(self, image: str) -> bytes:
        file = await self._api.call("getFile", File, file_id=image)
        return await self._api.download(file.file_path)

    def split(self, markdown: str) -> list[str]:
        return telegram_html.split(markdown)

    async def send(self, message: Outgoing) -> str:
        chat, _, topic = message.chat.partition("/")
        chat_id = self._supergroups.get(int(chat), int(chat))
        # For a preview, Telegram would fetch any address that a model wrote, which could carry data out.
        options: dict[str, Any] = {"parse_mode": "HTML", "link_preview_options": {"is_disabled": True}}
        if topic:
            options["message_thread_id"] = int(topic)
        if message.buttons:
            rows = [[{"text": button.label, "callback_data": button.command}] for button in message.buttons]
            options["reply_markup"] = {"inline_keyboard": rows}
        try:
            async with self._rate_limit(chat_id):
                sent = await self._api.call("sendMessage", Message, chat_id=chat_id, text=message.text, **options)
        except MigratedError as error:
            await self._migrate(chat_id, error.chat_id)
            raise
        return self._message_id(sent)

    async def close(self) -> None:
        await self._api.close()

    async def _poll(self, cursor: str) -> list[Update]:
        """Telegram forgets every update below the offset, so one that may not fit its numbering is not sent.

        Each bot has its own numbering, which starts again at random after a quiet week. Updates are only kept for a
        day, so an old cursor has nothing left to confirm.
        """
        bot_id, offset, made = cursor.split() if cursor else ("", "", "")
        fits = bot_id == self._bot_id and time.time() - int(made) < _CURSOR_SECONDS
        try:
            return await self._api.call(
                "getUpdates",
                list[Update],
                seconds=_POLL_SECONDS + 15,
                offset=int(offset) if fits else 0,
                timeout=_POLL_SECONDS,
                allowed_updates=["message", "callback_query"],
            )
        except OversizedError as error:
            return await asyncio.to_thread(error.updates)

    async def _acknowledge(self, press: CallbackQuery) -> None:
        """This only stops the button's spinner. Telegram refuses it for an old press, which still counts."""
        with contextlib.suppress(ChannelError):
            await self._api.call("answerCallbackQuery", bool, seconds=5, callback_query_id=press.id)

    def _incoming(self, album: list[Update]) -> Incoming | None:
        update = album[0]
        if (press := update.callback_query) and press.message:
            origin = self._origin(update, press.message, press.sender)
            return msgspec.structs.replace(origin, text=press.data, reply_to=self._message_id(press.message))
        message = update.message
        # Everyone who posts as a group or a channel shares one stand-in account, which must never be paired.
        if not message or not message.sender or message.sender.is_bot or message.sender_chat:
            return None
        if update.is_cut:
            problem = f"That message is over the limit of {ANSWER_BYTES >> 20} MiB, so I have skipped it."
            return msgspec.structs.replace(self._origin(update, message, message.sender), problem=problem)
        messages = [each.message for each in album if each.message]
        text = "\n".join(filter(None, map(self._text, messages)))
        if re.match(r"/\w+@\w+(\s|$)", text):  # a command for another bot
            return None
        files = [file for each in messages if (file := _attachment(each))]
        if not text and not files:  # such as a sticker, or the news that someone joined
            return None
        problem = next(filter(None, map(_problem, files)), "")
        return msgspec.structs.replace(
            self._origin(update, message, message.sender),
            text=text,
            images=() if problem else tuple(file.file_id for file in files),
            reply_to=self._message_id(message.reply_to_message) if message.reply_to_message else "",
            problem=problem,
        )

    def _origin(self, update: Update, message: Message, sender: User) -> Incoming:
        chat_id = next((old for old, new in self._supergroups.items() if new == message.chat.id), message.chat.id)
        return Incoming(
            id=f"{self._bot_id}:{update.update_id}",
            chat=f"{chat_id}/{message.message_thread_id}" if message.is_topic_message else str(chat_id),
            sender=str(sender.id),
            sender_name=f"{sender.first_name} ({sender.username})" if sender.username else sender.first_name,
            group=message.chat.type != "private",
        )

    def _text(self, message: Message) -> str:
        links = [entity.url for entity in message.entities + message.caption_entities if entity.url]
        text = "\n".join([message.text or message.caption, *links])
        if text and message.forward_origin:  # someone else wrote it, so it must not run as a command
            return f"Forwarded message:\n{text}"
        return re.sub(rf"(?i)\A(/\w+)?@{re.escape(self._username)}\b", r"\1", text).strip()

    def _message_id(self, message: Message) -> str:
        """Each bot and each chat numbers its messages from 1, and a supergroup starts again."""
        return f"{self._bot_id}:{message.chat.id}:{message.message_id}"

    @contextlib.asynccontextmanager
    async def _rate_limit(self, chat_id: int) -> AsyncIterator[None]:
        """The gaps count from the end of a call, as nobody knows when in it Telegram got the message."""
        gap = _GROUP_GAP_SECONDS if chat_id < 0 else _CHAT_GAP_SECONDS
        while (wait := self._last_send.get(chat_id, self._started) + gap - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        self._last_send[chat_id] = time.monotonic()  # a forum's other topics wait as well
        await self._sends.acquire()
        try:
            yield
        finally:
            self._last_send[chat_id] = time.monotonic()
            asyncio.get_running_loop().call_later(1, self._sends.release)

    def _stored_supergroups(self) -> dict[int, int]:
        pairs = (path.name.split("_")[1:] for path in self.folder.glob("migrated_*_*"))
        return {int(old): int(new) for old, new in pairs}

    async def _migrate(self, old: int, new: int) -> None:
        """The fact is in the name of an empty file, which a kill cannot leave half written."""
        self._supergroups[old] = new
        await asyncio.to_thread((self.folder / f"migrated_{old}_{new}").touch)


def _album(update: Update) -> object:
    """The same for all the photos that were sent together."""
    message = update.message
    return (message.chat.id, message.media_group_id) if message and message.media_group_id else update.update_id


def _attachment(message: Message) -> File | None:
    if message.photo:
        return msgspec.structs.replace(max(message.photo, key=lambda size: size.width), mime_type="image/jpeg")
    return message.document or message.voice or message.audio or message.video or message.video_note


def _problem(file: File) -> str:
    if file.mime_type not in _IMAGE_TYPES:
        return "I can only read text and images (PNG, JPEG, GIF or WebP), so I have skipped that message."
    return TOO_LARGE if file.file_size > IMAGE_BYTES else ""
