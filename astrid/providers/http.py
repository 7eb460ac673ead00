"""What the two HTTP clients have in common. `direct_client.py` says why there are two."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

CONNECT_SECONDS = 10
IDLE_SECONDS = 120  # long enough for a connection to outlast most tool calls
RESPONSE_BYTES = 128 * 1024 * 1024  # a stream takes about 300 bytes a token


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]  # by lower-case name
    chunks: AsyncIterator[bytes]

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    async def read(self) -> bytes:
        return b"".join([chunk async for chunk in self.chunks])


class ServerClient(Protocol):
    """Talks to one server. Whatever goes wrong with the connection is a `RequestFailure`."""

    def send(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes, stall_seconds: float
    ) -> AbstractAsyncContextManager[Response]: ...

    async def aclose(self) -> None: ...
