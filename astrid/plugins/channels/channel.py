"""The interface that each chat service implements. A channel only carries messages: it knows no session or pairing."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

from msgspec import Struct

from astrid.plugins.channels.settings import ChannelSettings
from astrid.protocol.errors import AstridError

IMAGE_BYTES = 20 * 1024 * 1024


class ChannelError(AstridError):
    """Its message is logged, and may be sent to a chat, so it must never hold the token."""


class TemporaryError(ChannelError):
    """An outage or a rate limit. The same call is made again, no sooner than `retry_after` seconds."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class PermanentError(ChannelError):
    """The same call would fail again. From `send`, it drops the message."""


class Incoming(Struct, frozen=True):
    """A message or the press of a button. The account's own messages, and edits, are left out."""

    id: str  # unique within the chat, and the same if it is received again
    chat: str
    sender: str  # the service's lasting id for the account, never a name that its holder can choose
    text: str = ""  # plain. For a press, the button's `command`
    sender_name: str = ""  # only for showing
    group: bool = False  # others than the sender can read the chat. If in doubt, it is a group
    images: tuple[str, ...] = ()  # references for `download`
    reply_to: str = ""  # the id that `send` returned for the message that this answers, or whose button was pressed
    problem: str = ""  # why it cannot be read, such as encryption, in a sentence for the sender


class Batch(Struct, frozen=True):
    messages: tuple[Incoming, ...]  # oldest first
    cursor: str


class Button(Struct, frozen=True):
    label: str
    command: str  # at most 64 bytes. A press arrives as a message with this text


class Outgoing(Struct, frozen=True):
    key: str  # the same on each attempt, so that a service that can drop a repeat does. Letters, digits and `-`
    chat: str
    text: str  # one of the parts that `split` gave
    buttons: tuple[Button, ...] = ()  # only on a message's last part, and only if the channel `has_buttons`


class Channel(ABC):
    """The type `NAME` is the class `NameChannel` in this folder's `NAME.py`.

    One `receive` runs at a time, and beside it sends and downloads, with at most one send for each chat. Any of them
    may be cancelled. They raise only `TemporaryError` or `PermanentError`, and leave retries to the caller.
    """

    has_buttons: ClassVar[bool] = False  # without them, a message says what to type

    def __init__(self, settings: ChannelSettings, token: str, folder: Path) -> None:
        """`folder` exists, is private to this channel, and is kept across restarts.

        This opens nothing, as it is also called just to check the settings: raise `UsageError` if they cannot work.
        """
        self.settings, self.token, self.folder = settings, token, folder

    @abstractmethod
    async def receive(self, cursor: str) -> Batch:
        """Wait for what follows the cursor, which is empty the first time ever. The batch may be empty.

        A cursor is passed only once all the messages before it are on the disk, so the service may then forget them.
        """

    @abstractmethod
    async def download(self, image: str) -> bytes:
        """Only called for paired senders. An image over `IMAGE_BYTES` is a `PermanentError`."""

    @abstractmethod
    def split(self, markdown: str) -> list[str]:
        """Parts that each fit in one message, in whatever form `send` wants. The same text gives the same parts."""

    @abstractmethod
    async def send(self, message: Outgoing) -> str:
        """Send one part, escaped for the service and within its rate limits. Returns the id of the new message."""

    async def is_private(self, chat: str, sender: str) -> bool:
        """Whether a chat that was this sender's alone still is. Override it if such a chat can gain a reader."""
        return True

    @abstractmethod
    async def close(self) -> None: ...
