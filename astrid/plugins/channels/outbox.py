"""Messages that wait on the disk until their channel has taken them. Each chat's go out in order."""

import asyncio
import hashlib
import json
import time
from collections.abc import Callable, Iterator
from sqlite3 import Connection

import msgspec
from msgspec import Struct

from astrid.plugins.channels.channel import Button, Channel, ChannelError, Outgoing, PermanentError, TemporaryError
from astrid.plugins.channels.database import KEPT_SECONDS, ChannelDatabase

MOST_WAITING = 200  # for each chat
_DROPPED = "Some earlier messages were dropped, as too many were waiting to be sent. The session still has them."


class Message(Struct, frozen=True):
    """This is a stored format."""

    key: str  # a second message with this key in the same chat is dropped
    markdown: str
    buttons: tuple[Button, ...] = ()
    prompt: str = ""  # the code of the approval or question that it shows
    only_for: str = ""  # it is dropped if anyone but this sender can read the chat by the time that it is sent


def unique_key(chat: str, key: str) -> str:
    return hashlib.sha256(json.dumps([chat, key]).encode()).hexdigest()[:32]


def pauses() -> Iterator[float]:
    """The seconds to wait after each failure in a row."""
    yield from (0.25, 1, 2, 5, 15, 30)
    while True:
        yield 60


def add(db: Connection, chat: str, message: Message, place: int | None = None) -> None:
    row = place, unique_key(chat, message.key), chat, msgspec.json.encode(message), time.time(), message.prompt
    db.execute("INSERT OR IGNORE INTO outbox (place, key, chat, message, time, prompt) VALUES (?, ?, ?, ?, ?, ?)", row)
    db.execute("DELETE FROM outbox WHERE message IS NULL AND time < ?", (time.time() - KEPT_SECONDS,))
    waiting = "FROM outbox WHERE chat = ? AND message NOT NULL"
    oldest = db.execute(f"SELECT place {waiting} ORDER BY place DESC LIMIT 2 OFFSET ?", (chat, MOST_WAITING - 1))
    if len(places := oldest.fetchall()) == 2:
        (last,) = places[0]
        db.execute(f"DELETE {waiting} AND place <= ?", (chat, last))
        add(db, chat, Message(f"dropped {last}", _DROPPED), last)


def withdraw(db: Connection, chat: str, prompt: str) -> None:
    """A prompt that has been settled need not be sent any more."""
    db.execute("UPDATE outbox SET message = NULL WHERE chat = ? AND prompt = ? AND message NOT NULL", (chat, prompt))


def prompt_shown_by(db: Connection, chat: str, message_id: str) -> str:
    query = "SELECT prompt FROM outbox, json_each(sent_ids) WHERE chat = ? AND prompt != '' AND value = ?"
    return next((prompt for (prompt,) in db.execute(query, (chat, message_id))), "")


def waiting_chats(db: Connection) -> list[str]:
    return [chat for (chat,) in db.execute("SELECT DISTINCT chat FROM outbox WHERE message NOT NULL")]


def _next(db: Connection, chat: str) -> tuple[Message, list[str]] | None:
    """With the ids of those of its parts that have been sent."""
    query = "SELECT message, sent_ids FROM outbox WHERE chat = ? AND message NOT NULL ORDER BY place LIMIT 1"
    row = db.execute(query, (chat,)).fetchone()
    return (msgspec.json.decode(row[0], type=Message), json.loads(row[1])) if row else None


def _note_sent(db: Connection, key: str, sent_ids: list[str], finished: bool) -> None:
    query = "UPDATE outbox SET sent_ids = ?, message = CASE WHEN ? THEN NULL ELSE message END WHERE key = ?"
    db.execute(query, (json.dumps(sent_ids), finished, key))


async def deliver(
    database: ChannelDatabase,
    channel: Channel,
    chat: str,
    added: asyncio.Event,
    log: Callable[[str], None],
    on_shared: Callable[[], None],
) -> None:
    """Send the chat's messages, until it is cancelled. The outbox is read again for each part, as it may be emptied.

    `on_shared` is called when a message that is only for one sender finds that the chat has other readers.
    """
    waits = pauses()
    while True:
        added.clear()
        if not (waiting := await database.run(_next, chat)):
            await added.wait()
            continue
        message, sent_ids = waiting
        key = unique_key(chat, message.key)
        try:
            if message.only_for and not await channel.is_private(chat, message.only_for):
                on_shared()
                raise PermanentError("It was for the owner alone, and others can now read that chat.")
            parts = await asyncio.to_thread(channel.split, message.markdown)
            finished = len(sent_ids) + 1 >= len(parts)
            if len(sent_ids) < len(parts):
                buttons = message.buttons if finished else ()
                part = Outgoing(f"{key}-{len(sent_ids)}", chat, parts[len(sent_ids)], buttons)
                sent_ids.append(await channel.send(part))
        except PermanentError as error:
            log(f"A message to chat {chat} was dropped: {error}")
            finished = True
        except TemporaryError as error:
            await wait_after(error, waits, log)
            continue
        except Exception as error:  # or this message would crash the channel again at every start
            log(f"A message to chat {chat} was dropped: {error!r}")
            finished = True
        waits = pauses()
        await database.run(_note_sent, key, sent_ids, finished)


async def wait_after(error: ChannelError, waits: Iterator[float], log: Callable[[str], None]) -> None:
    seconds = max(next(waits), error.retry_after if isinstance(error, TemporaryError) else 30)
    log(f"{error} Trying again in {seconds:g} s.")
    await asyncio.sleep(seconds)
