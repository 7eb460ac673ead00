"""A limit on the size of an HTTP response, for clients whose responses a library reads."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

import httpx2


class TooLargeError(httpx2.RequestError, httpx2.StreamError):
    """As a `StreamError` it fails one MCP call with its message, and leaves the connection open."""


def limit_body(response: httpx2.Response, most_bytes: int) -> None:
    """Every way to read a response goes through `aiter_bytes`, and there it is already decompressed."""
    unlimited = response.aiter_bytes

    async def limited(chunk_size: int | None = None) -> AsyncGenerator[bytes]:
        total = 0
        async with aclosing(unlimited(chunk_size)) as chunks:
            async for chunk in chunks:
                if (total := total + len(chunk)) > most_bytes:
                    raise TooLargeError(f"the response is too large, at over {most_bytes:,} bytes")
                yield chunk

    response.aiter_bytes = limited  # type: ignore[method-assign]
