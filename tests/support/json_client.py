"""A client whose every message goes through JSON and arrives later, as it would over a socket."""

import asyncio

from astrid.host.wire import decode, encode, response_type
from astrid.protocol.errors import AstridError
from astrid.protocol.requests import RequestFailed
from astrid.protocol.updates import Snapshot, Update


def through_json(value, kind):
    return decode(encode(value), kind)


class JsonClient:
    def __init__(self, client):
        self._client = client

    async def attach(self, after, listener):
        def receive(update):
            asyncio.get_running_loop().call_soon(listener, through_json(update, Update))

        return through_json(await self._client.attach(after, receive), Snapshot)

    async def request(self, message):
        sent = through_json(message, type(message))
        await asyncio.sleep(0)
        try:
            return through_json(await self._client.request(sent), response_type(type(message)))
        except AstridError as error:
            raise through_json(RequestFailed.of(error), RequestFailed).error() from None
        finally:
            await asyncio.sleep(0)  # the updates that were sent before the response arrive before it

    async def close(self):
        notes = await self._client.close()
        await asyncio.sleep(0)
        return through_json(notes, list[str])
