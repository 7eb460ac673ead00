"""Who may speak to astrid on a channel. Each function runs within a transaction."""

import secrets
import time
from sqlite3 import Connection
from typing import NamedTuple

from astrid.plugins.channels import outbox
from astrid.plugins.channels.channel import Incoming
from astrid.protocol.text import shortened

CODE_SECONDS = 3600
MOST_PENDING = 3
REMINDER_SECONDS = 600  # an unknown sender gets at most one answer in this time
_ALPHABET = "ABCDEFGHJKLMNPQRSTUVWXYZ23456789"  # without I, O, 0 and 1, which are easy to confuse


class Paired(NamedTuple):
    sender: str
    name: str
    owner: bool


class Pending(NamedTuple):
    sender: str
    name: str
    chat: str
    code: str
    expires: float
    told: float


def paired(db: Connection) -> dict[str, Paired]:
    return {sender: Paired(sender, name, bool(owner)) for sender, name, owner in db.execute("SELECT * FROM paired")}


def pending(db: Connection) -> dict[str, Pending]:
    db.execute("DELETE FROM codes WHERE expires <= ?", (time.time(),))
    return {row[0]: Pending(*row) for row in db.execute("SELECT * FROM codes ORDER BY expires")}


def paired_chats(db: Connection) -> set[str]:
    """Those in which a sender who is still paired has spoken. No other chat is told anything of a session."""
    return {chat for (chat,) in db.execute("SELECT chat FROM members")}


def offer_code(db: Connection, message: Incoming) -> None:
    """Answer an unknown sender, unless they were answered lately or too many others are waiting."""
    waiting, now = pending(db), time.time()
    if request := waiting.get(message.sender):
        if now < request.told + REMINDER_SECONDS:
            return
        request = request._replace(chat=message.chat, told=now)
    elif len(waiting) < MOST_PENDING:
        code = "".join(secrets.choice(_ALPHABET) for _ in range(8))
        request = Pending(
            message.sender, shortened(message.sender_name, 60), message.chat, code, now + CODE_SECONDS, now
        )
    else:
        return
    db.execute("REPLACE INTO codes VALUES (?, ?, ?, ?, ?, ?)", request)
    text = (
        f"You are not paired with this astrid, so your message was not read. Your code is `{request.code}`. "
        f"Within {(request.expires - now) / 60:.0f} minutes, its owner can let you in with:\n\n"
        f"`astrid pair approve {request.code}`\n\n{message.problem}"
    )
    outbox.add(db, message.chat, outbox.Message(f"code {message.id}", text.strip()))


def approve(db: Connection, code: str, owner: bool) -> Paired | None:
    if not (request := next((it for it in pending(db).values() if it.code == code), None)):
        return None
    db.execute("DELETE FROM codes WHERE code = ?", (code,))
    db.execute("INSERT INTO paired VALUES (?, ?, ?)", sender := Paired(request.sender, request.name, owner))
    db.execute("INSERT INTO members VALUES (?, ?)", (request.chat, request.sender))
    outbox.add(db, request.chat, outbox.Message(f"paired {code}", "You are paired. Send a message, or /help."))
    return sender


def revoke(db: Connection, sender: str) -> bool:
    """Also drops their unread messages, and what waits to be sent to a chat in which nobody else is paired."""
    before = paired_chats(db)
    known = db.execute("DELETE FROM paired WHERE sender = ?", (sender,)).rowcount
    known += db.execute("DELETE FROM codes WHERE sender = ?", (sender,)).rowcount
    db.execute("UPDATE inbox SET message = NULL WHERE sender = ?", (sender,))
    for chat in before - paired_chats(db):
        db.execute("UPDATE outbox SET message = NULL WHERE chat = ?", (chat,))
        db.execute("DELETE FROM links WHERE chat = ? AND followed", (chat,))
    return bool(known)
