"""Calls to Telegram's Bot API, and the parts of its objects that astrid reads.

The bot's token is in every URL, so it is taken out of every error and of httpx2's log.
"""

import asyncio
import contextlib
import logging
import re
import ssl
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import httpx2
import msgspec
import socksio
from msgspec import Struct, field

from astrid.plugins.channels.channel import IMAGE_BYTES, PermanentError, TemporaryError
from astrid.providers.httpx_client import HttpClient

T = TypeVar("T")
ANSWER_BYTES = IMAGE_BYTES  # the rest is not read. Telegram's own servers send at most 4,096 characters a message
TOO_LARGE = "Telegram gives a bot no file over 20 MB. Send it as a photo, or a smaller one."


class User(Struct):
    id: int
    is_bot: bool
    first_name: str
    username: str = ""


class Chat(Struct):
    id: int
    type: str


class File(Struct):
    """A document, one size of a photo, or the answer to `getFile`."""

    file_id: str
    file_size: int = 0
    width: int = 0
    mime_type: str = ""
    file_path: str = ""


class Entity(Struct):
    url: str = ""  # of a link whose address is not in the text


class Message(Struct):
    message_id: int
    chat: Chat
    sender: User | None = field(name="from", default=None)
    sender_chat: Chat | None = None
    message_thread_id: int = 0
    is_topic_message: bool = False
    reply_to_message: "Message | None" = None
    forward_origin: dict[str, Any] | None = None
    text: str = ""
    caption: str = ""
    entities: list[Entity] = []
    caption_entities: list[Entity] = []
    photo: list[File] = []
    document: File | None = None
    voice: File | None = None
    audio: File | None = None
    video: File | None = None
    video_note: File | None = None
    media_group_id: str = ""
    migrate_to_chat_id: int = 0
    migrate_from_chat_id: int = 0


class CallbackQuery(Struct):
    id: str
    sender: User = field(name="from")
    message: Message | None = None
    data: str = ""


class Update(Struct):
    update_id: int
    message: Message | None = None
    callback_query: CallbackQuery | None = None
    is_cut: bool = False  # it is over `ANSWER_BYTES`, so only its start is known


class _Parameters(Struct, frozen=True):
    retry_after: float = 0
    migrate_to_chat_id: int = 0


class _Answer(Struct):
    ok: bool
    result: Any = None
    description: str = ""
    parameters: _Parameters = _Parameters()


class MigratedError(TemporaryError):
    def __init__(self, chat_id: int) -> None:
        super().__init__("The group has become a supergroup.")
        self.chat_id = chat_id


class OversizedError(PermanentError):
    def __init__(self, start: bytes) -> None:
        super().__init__(TOO_LARGE)
        self.start = start

    def updates(self) -> list[Update]:
        """Those that came whole, or else what is known of the first, which would block all later ones for ever."""
        from pydantic_core import from_json

        try:
            *whole, cut = from_json(self.start, allow_partial=True)["result"]
            if whole:
                return msgspec.convert(whole, list[Update])
            with contextlib.suppress(msgspec.ValidationError):
                return [msgspec.convert(cut | {"is_cut": True}, Update)]
            return [Update(int(cut["update_id"]))]  # its sender came after the cut, so nobody can be told
        except (ValueError, LookupError, TypeError):
            raise TemporaryError("The answer to getUpdates is too large, and not from the Bot API.") from None


def _hide_token(record: logging.LogRecord) -> bool:
    record.msg, record.args = re.sub(r"(/bot\d+:)[\w-]+", r"\1[token]", record.getMessage()), ()
    return True


logging.getLogger("httpx2").addFilter(_hide_token)


class BotApi:
    def __init__(self, base_url: str, token: str) -> None:
        self._base_url, self._token = base_url.rstrip("/"), token
        self._client: httpx2.AsyncClient | None = None
        self._opening = asyncio.Lock()

    async def call(self, method: str, result: type[T], *, seconds: float = 30, **parameters: object) -> T:
        status, content = await self._request("POST", f"bot{self._token}/{method}", seconds, parameters)
        try:
            answer = msgspec.json.decode(content, type=_Answer)
            if answer.ok:
                return msgspec.convert(answer.result, result)
        except (msgspec.DecodeError, UnicodeError):
            raise TemporaryError(
                f"The answer to {method} (HTTP {status}) is not from the Bot API. If this lasts, check base_url."
            ) from None
        raise self._refusal(method, status, answer)

    async def download(self, path: str) -> bytes:
        status, content = await self._request("GET", f"file/bot{self._token}/{quote(path)}", 120, None)
        if status != 200:
            error = TemporaryError if status == 429 or status >= 500 else PermanentError
            raise error(f"Telegram did not give the image (HTTP {status}).")
        return content

    async def close(self) -> None:
        if self._client:
            await self._client.aclose()

    def _refusal(self, method: str, status: int, answer: _Answer) -> Exception:
        reason = f"Telegram refused {method}: {self._without_token(answer.description)}."
        if answer.parameters.migrate_to_chat_id:
            return MigratedError(answer.parameters.migrate_to_chat_id)
        if status in (401, 404):  # temporary, so that replies wait for a new token and are not dropped
            return TemporaryError(f"{reason} Check the token in the variable that token_env names.", 60)
        if status == 409:
            return TemporaryError(f"{reason} A bot can serve only one program, and must have no webhook.", 5)
        if status in (400, 403):
            return PermanentError(reason)
        return TemporaryError(reason, answer.parameters.retry_after)

    async def _request(self, verb: str, path: str, seconds: float, body: object) -> tuple[int, bytes]:
        try:
            async with self._opening:
                client = self._client = self._client or await asyncio.to_thread(self._open)
            async with (
                asyncio.timeout(seconds),
                client.stream(verb, f"{self._base_url}/{path}", json=body) as response,
                contextlib.aclosing(response.aiter_bytes()) as chunks,
            ):
                content = bytearray()
                async for chunk in chunks:
                    content += chunk
                    if len(content) > ANSWER_BYTES:
                        raise OversizedError(bytes(content))
                return response.status_code, bytes(content)
        except (httpx2.HTTPError, httpx2.InvalidURL, socksio.SOCKSError, OSError, ValueError) as error:
            reason = self._without_token(str(error)).rstrip(".") or type(error).__name__
            raise TemporaryError(f"Cannot reach Telegram: {reason}.") from None

    def _open(self) -> httpx2.AsyncClient:
        """Slow, since it may load certificates."""
        url = urlsplit(self._base_url)
        return HttpClient(
            verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if url.scheme == "http" else True,
            trust_env=url.hostname not in ("localhost", "127.0.0.1", "::1"),  # no proxy can reach our loopback
            timeout=httpx2.Timeout(None, connect=10),
        )

    def _without_token(self, text: str) -> str:
        return text.replace(self._token.partition(":")[2], "[token]")
