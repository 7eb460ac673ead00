"""One session as an editor's thread, with its selectors and slash commands."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import acp
from acp import RequestError, schema

from astrid.frontends.acp.dialogs import EditorDialogs
from astrid.frontends.acp.updates import EditorPrompt, EditorTranscript, UpdateQueue
from astrid.frontends.common import Answering, Asked, follow, is_command, submit
from astrid.frontends.rendering import render
from astrid.host.client import LocalHost
from astrid.protocol import requests
from astrid.protocol.dialogs import Copy, Quit, Reload, ShowDashboard, ShowFiles, ShowText, View
from astrid.protocol.errors import AstridError, UsageError
from astrid.protocol.events import Entry, Outcome, Status, Stop
from astrid.protocol.requests import CommandInfo, SessionOptions, checked_prompt
from astrid.protocol.text import fenced
from astrid.protocol.updates import (
    AgentFolder,
    CommandStarted,
    SessionState,
    Snapshot,
    TakenBack,
    TranscriptReplaced,
    Update,
)
from astrid.protocol.wording import MODE_SUMMARIES

INTERNAL_ERROR = -32603
_REASONS: dict[Stop, schema.StopReason] = {
    "done": "end_turn",
    "cancelled": "cancelled",
    "refusal": "refusal",
    "output_limit": "max_tokens",
    "context_full": "max_tokens",
}  # any other is a limit on the turn
LEFT_TO_THE_EDITOR = ("clear", "resume", "copy", "exit", "theme")


class EditorThread:
    session: SessionState
    _announced: Status  # the last one that the editor was told of

    def __init__(self, editor: acp.Client, forms: bool) -> None:
        self._client = LocalHost().connect("acp", editor=True)
        self._updates = UpdateQueue(editor, "")
        self._transcript = EditorTranscript(self._updates, self._root)
        self._dialogs = EditorDialogs(self._updates, self._transcript, forms)
        self._answering = Answering(self._answer)
        self._entering = asyncio.Lock()
        self._active = self._closed = self._command_is_slow = False
        self._listing: asyncio.Task[None] | None = None
        self._command: asyncio.Task[View | None] | None = None
        self._chosen: dict[str, str] = {}  # by the selectors, to outlast a reopening
        self._cancels = 0  # a prompt that sees this change was cancelled
        self._folders: dict[str, str] = {}  # by sub-agent
        self._models: list[str] = []

    @property
    def selectors(self) -> list[Any]:
        """Each has the name of the slash command that sets it."""
        status = self.session.status
        models = dict.fromkeys([status.model, *self._models])
        return [_selector("mode", status.mode, MODE_SUMMARIES), _selector("model", status.model, models)]

    @property
    def modes(self) -> schema.SessionModeState:
        known = [schema.SessionMode(id=mode, name=mode, description=text) for mode, text in MODE_SUMMARIES.items()]
        return schema.SessionModeState(current_mode_id=self.session.status.mode, available_modes=known)

    async def open(self, options: SessionOptions, warnings: Sequence[str]) -> None:
        """A saved session is replayed before this returns. The warnings are shown at the first prompt."""
        self._warnings = warnings
        try:
            await follow(self._client, self._on_update)
            await self._client.request(requests.OpenSession(options, "deferred"))
        except BaseException:
            self._updates.close()
            raise
        self._commands = await self._list_commands()
        await self._updates.flush()

    def announce_options(self) -> None:
        self._updates.post(self._commands)
        self._listing = asyncio.create_task(self._list_models())

    async def prompt(self, prompt: EditorPrompt) -> schema.StopReason:
        cancels, outcome, sent = self._cancels, None, False
        try:
            async with self._entering:
                if self._closed:
                    raise UsageError("This session is closed. Start or load one.")
                if not self._active:
                    await self._activate()
                if cancels == self._cancels:
                    sent = await self._enter(prompt)
            if sent or self.session.status.working:
                outcome = (await self._client.request(requests.WaitForTurn())).outcome
        except asyncio.CancelledError:
            await self.cancel()
            raise
        finally:
            if not self._closed:
                await self._offer_commands()
            await self._updates.flush()
        return "cancelled" if cancels != self._cancels else _stop_reason(outcome)

    async def choose(self, name: str, value: str) -> None:
        if name not in ("mode", "model") or len(value.split()) != 1:
            raise UsageError(f"`{name}` cannot be set to `{value}`. The options are a mode and a model.")
        await self._client.request(requests.RunCommand(f"/{name} {value}"))
        self._chosen[name] = getattr(self.session.status, name)
        self._models = await self._client.request(requests.ListModels())

    async def cancel(self) -> None:
        self._cancels += 1
        await self._client.request(requests.CancelTurn())
        self._dialogs.withdraw()
        if self._command and self._command_is_slow:
            self._command.cancel()

    async def close(self) -> None:
        await self.cancel()
        async with self._entering:
            self._answering.cancel()
            for task in filter(None, (self._listing, self._command)):
                task.cancel()
            self._closed = True
            await self._client.close()
        await self._updates.flush()
        self._updates.close()

    async def _activate(self) -> None:
        """Done at the first prompt, since an editor cannot be asked about a session before it has the session's id."""
        cancels = self._cancels
        if await self._client.request(requests.AskTrust(self._chosen)):
            if self._listing:
                self._listing.cancel()
            self._commands = await self._list_commands()
            self.announce_options()
        elif cancels != self._cancels:
            return
        self._active = True
        await self._client.request(requests.Activate())
        for warning in self._warnings:
            self._transcript.note(warning)
        self._announce(self.session.status)

    async def _enter(self, prompt: EditorPrompt) -> bool:
        """Whether it was a message, and not a command."""
        if prompt.documents:
            checked_prompt(prompt.text, self.session.prompt_bytes)  # nothing is attached to one that will be refused
            await self._client.request(requests.AttachDocuments(tuple(prompt.documents)))
        if not is_command(prompt.text):
            await self._client.request(requests.SendMessage(prompt.text, tuple(prompt.images)))
            return True
        self._command_is_slow = False
        command = self._command = asyncio.create_task(submit(self._client, prompt.text, prompt.images, self._put_back))
        await asyncio.wait([command])
        try:
            if not command.cancelled():
                self._show(command.result())
        except AstridError as error:
            self._transcript.note(str(error))
        self._models = await self._client.request(requests.ListModels())
        return False

    def _show(self, view: View | None) -> None:
        say = self._transcript.say
        match view:
            case ShowText() | ShowFiles() | Copy():
                say(render(view, "markdown"))
            case Reload(draft) if draft:
                say(f"Your message was:\n\n{fenced(draft)}")
            case ShowDashboard():
                say("Run `astrid attach` in a terminal to see all sessions.")
            case Quit():
                say("To leave, close this thread in the editor.")

    def _root(self, agent: str) -> Path:
        return Path(self._folders.get(agent, self.session.status.workspace))

    def _put_back(self, texts: Sequence[str]) -> None:
        for text in texts:
            self._transcript.say(f"This was not sent:\n\n{fenced(text)}")

    def _on_update(self, update: Update) -> None:
        match update:
            case Entry():
                self.session = self.session.after(update)
                self._transcript.show(update)
                if isinstance(update.event, Status) and self._active:
                    self._announce(update.event)
            case Snapshot(session=SessionState() as session):
                self.session, self._transcript.calls.tools = session, session.tools
                if not self._updates.session_id:  # else it was opened again once the project was trusted
                    self._updates.session_id, self._announced = session.id, session.status
                    self._transcript.replay(update.entries)
            case TranscriptReplaced():
                self._transcript.say("The editor still shows what was taken back, until you open this thread again.")
            case TakenBack(texts):
                self._put_back(texts)
            case AgentFolder(agent, folder):
                self._folders[agent] = folder
            case CommandStarted():
                self._command_is_slow = update.slow
        self._answering.on_update(update)

    async def _answer(self, agent: str, asked: Asked) -> None:
        await self._client.request(requests.Respond(asked.id, await self._dialogs.answer(agent, asked)))

    def _announce(self, status: Status) -> None:
        last, self._announced = self._announced, status
        if status.mode != last.mode:
            self._updates.post(schema.CurrentModeUpdate(current_mode_id=status.mode))
        if (status.mode, status.model) != (last.mode, last.model):
            self._offer_selectors()
        if status.context_window and (status.usage, status.context_tokens) != (last.usage, last.context_tokens):
            dollars = status.usage.cost_usd
            note = {"estimated": True} if status.usage.estimated else None
            cost = None if dollars is None else schema.Cost(amount=dollars, currency="USD", field_meta=note)
            self._updates.post(schema.UsageUpdate(used=status.context_tokens, size=status.context_window, cost=cost))

    async def _list_models(self) -> None:
        with contextlib.suppress(AstridError):  # /model says why
            self._models = await self._client.request(requests.ListModels(ask_provider=True))
            self._offer_selectors()

    def _offer_selectors(self) -> None:
        self._updates.post(schema.ConfigOptionUpdate(config_options=self.selectors))

    async def _list_commands(self) -> schema.AvailableCommandsUpdate:
        known = await self._client.request(requests.ListCommands())
        offered = [_command(one) for one in known if one.name not in LEFT_TO_THE_EDITOR]
        return schema.AvailableCommandsUpdate(available_commands=offered)

    async def _offer_commands(self) -> None:
        if (commands := await self._list_commands()) != self._commands:
            self._commands = commands
            self._updates.post(commands)


def _stop_reason(outcome: Outcome | None) -> schema.StopReason:
    if outcome and outcome.stop == "error":
        raise RequestError(INTERNAL_ERROR, outcome.reason)
    return _REASONS.get(outcome.stop, "max_turn_requests") if outcome else "end_turn"


def _command(command: CommandInfo) -> schema.AvailableCommand:
    hint = schema.AvailableCommandInput(schema.UnstructuredCommandInput(hint=command.usage)) if command.usage else None
    return schema.AvailableCommand(name=command.name, description=command.summary, input=hint)


def _selector(name: str, current: str, details: Mapping[Any, str | None]) -> schema.SessionConfigOptionSelect:
    options = [schema.SessionConfigSelectOption(value=key, name=key, description=text) for key, text in details.items()]
    return schema.SessionConfigOptionSelect(
        id=name, name=name.title(), category=name, current_value=current, options=options
    )
