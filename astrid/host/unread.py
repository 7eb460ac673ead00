"""Messages that the model has not read: who sent each, and what becomes of them when a turn stops short."""

import asyncio
from collections.abc import Callable
from itertools import groupby

from astrid.host.connection import ClientConnection
from astrid.protocol.messages import UserMessage
from astrid.protocol.updates import TakenBack, Update
from astrid.runtime.session import Session


class UnreadMessages:
    def __init__(self, session: Session, broadcast: Callable[[Update], None]) -> None:
        self.sent = 0  # how many messages the clients have sent, read or not
        self._session, self._broadcast = session, broadcast
        self._senders: list[tuple[UserMessage, ClientConnection]] = []
        self._sent_at_last_try = 0

    def note_sender(self, client: ClientConnection) -> None:
        """The unread messages that are new since the last call are this client's."""
        known = {id(message): sender for message, sender in self._senders}
        self._senders = [(message, known.get(id(message), client)) for message in self._session.unread]

    def take_back(self, client: ClientConnection) -> list[str]:
        """The client's own, and those whose sender has gone."""
        return self._session.take_back([it for it in self._session.unread if self._sender(it) in (client, None)])

    def give_back(self) -> None:
        """Each goes back to its sender. If that one has gone, it goes to every client."""
        for sender, messages in groupby(self._session.unread, self._sender):
            send = sender.send if sender else self._broadcast
            send(TakenBack(tuple(self._session.take_back(list(messages)))))

    def try_again(self) -> None:
        """Give them a turn of their own once this one has ended, as nobody is there to take them back."""
        self._trying = asyncio.create_task(self._read_after_turn())

    async def _read_after_turn(self) -> None:
        main = self._session.main
        await self._session.until(lambda: not main.busy)
        if main.has_user_mail and self.sent > self._sent_at_last_try:  # once, as storing them may be what fails
            self._sent_at_last_try = self.sent
            main.wake()

    def _sender(self, message: UserMessage) -> ClientConnection | None:
        senders = (sender for sent, sender in self._senders if sent is message)
        return next((sender for sender in senders if sender.listener and not sender.has_left), None)
