"""Hands an update to a client's listener."""

import asyncio

from astrid.protocol.updates import Update, UpdateListener


def notify(listener: UpdateListener, update: Update) -> None:
    """A fault in showing one update is logged. It must not end the connection, the session or the other clients."""
    try:
        listener(update)
    except Exception as error:
        asyncio.get_running_loop().call_exception_handler({"message": "A listener failed", "exception": error})
