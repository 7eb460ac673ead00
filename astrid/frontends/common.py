"""What the front ends do alike with a client."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from astrid.protocol import requests
from astrid.protocol.dialogs import Dialog, FileView, View
from astrid.protocol.errors import AstridError, DisconnectedError, UsageError
from astrid.protocol.events import MAIN, Approval, Entry, Picked, Question, Settled
from astrid.protocol.requests import COMMAND_FORM, Client, HistoryEntry, Request
from astrid.protocol.updates import Snapshot, Update, UpdateListener

Asked = Approval | Question | Dialog

_posted: set[asyncio.Task[Any]] = set()  # the event loop keeps only weak references to its tasks


class Prose(str):
    """Text in a front end that is a message, even if it starts with `!` or `/`. The host is never sent one."""


class Queued(Prose):
    """A message for after the running turn."""


def is_command(text: str) -> bool:
    looks_like_one = text.lstrip().startswith("!") or bool(COMMAND_FORM.fullmatch(text.strip()))
    return looks_like_one and not isinstance(text, Prose)


async def follow(client: Client, listener: UpdateListener) -> None:
    """Attach. The listener gets each snapshot, and then what is going on in it as if that had just come."""

    def receive(update: Update) -> None:
        listener(update)
        if isinstance(update, Snapshot):
            waiting: tuple[Update, ...] = (*update.warnings, *update.in_progress, *update.asked, *update.dialogs)
            for one in waiting:
                listener(one)

    receive(await client.attach(None, receive))


def post(client: Client, request: Request[Any]) -> None:
    """Send a request from code that cannot await its response."""

    async def send() -> None:
        with contextlib.suppress(DisconnectedError):  # the listener is told of that
            await client.request(request)

    _posted.add(task := asyncio.create_task(send()))
    task.add_done_callback(_posted.discard)


async def submit(
    client: Client, text: str, images: Sequence[bytes], put_back: Callable[[list[str]], None], has_screen: bool = False
) -> View | None:
    """Run a command, or send a message. A message that is refused goes to `put_back`."""
    if is_command(text) and not images:
        return await client.request(requests.RunCommand(text, has_screen=has_screen))
    try:
        if is_command(text):
            raise UsageError("A command cannot take a pasted image. Send the image in a message of its own.")
        await client.request(requests.SendMessage(str(text), tuple(images), queue=isinstance(text, Queued)))
    except AstridError:
        put_back([text])
        raise
    return None


async def load_history(client: Client) -> list[str]:
    return [Prose(entry.text) if entry.literal else entry.text for entry in await client.request(requests.GetHistory())]


async def add_to_history(client: Client, text: str) -> None:
    await client.request(requests.AddToHistory(HistoryEntry(str(text), isinstance(text, Prose))))


class Answering:
    """Answers each approval, question and dialog in a task of its own, which is cancelled once that is settled.

    `answer` gets the agent that asks, and what it asks.
    """

    def __init__(self, answer: Callable[[str, Asked], Coroutine[Any, Any, None]]) -> None:
        self._answer = answer
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def on_update(self, update: Update) -> None:
        agent, event = (update.agent, update.event) if isinstance(update, Entry) else (MAIN, update)
        if isinstance(event, Asked):
            self._tasks[event.id] = asyncio.create_task(self._answer(agent, event))
        elif isinstance(event, Settled) and event.id in self._tasks:
            self._tasks.pop(event.id).cancel()

    def cancel(self) -> None:
        while self._tasks:
            self._tasks.popitem()[1].cancel()


def ticked(files: Sequence[FileView]) -> Picked:
    """The answer to a checklist."""
    return Picked(tuple(index for index, file in enumerate(files) if file.chosen))
