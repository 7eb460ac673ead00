"""The host's side of one client, and the dialogs that it opens there for trust, a login or a fork."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from astrid import plugins
from astrid.config.home import astrid_home
from astrid.host.notify import notify
from astrid.host.prompt import DraftFile
from astrid.protocol import dialogs
from astrid.protocol.dialogs import Choice, ConfirmDialog, Dialog, PickDialog
from astrid.protocol.errors import AstridError, DemoChosen, MissingKeyError, SessionBusyError, UsageError
from astrid.protocol.events import MAIN, Answer, Entry, Picked, Remark, Settled
from astrid.protocol.requests import ClientInfo
from astrid.protocol.text import valid, valid_throughout
from astrid.protocol.updates import Update, UpdateListener
from astrid.providers.keys import KEYED_PROVIDERS
from astrid.runtime.commands import PreviewFunction, SearchFunction
from astrid.runtime.options import Options
from astrid.runtime.session import Session
from astrid.runtime.startup import log_in, login_settings, untrusted

DEMO = Choice("See the demo", "a scripted minute; needs no key", "the demo")
LOCAL = Choice("Use a local model", "finds Ollama, LM Studio or llama.cpp", "a local model")
_SIGN_IN = "sign in to "
SIGN_IN_CHOICES = (
    Choice("Continue with ChatGPT", "sign in, and use your plan", f"{_SIGN_IN}chatgpt"),
    Choice("Sign in with OpenRouter", "makes a key for you", f"{_SIGN_IN}openrouter"),
)
LOCAL_ADVICE = (
    "No Ollama, LM Studio or llama.cpp answered with a model. Start one, and choose this again. Any other server "
    "that speaks OpenAI's or Anthropic's format goes under [providers] in config.toml."
)


class OpenDialog(NamedTuple):
    shown: Dialog
    answer: asyncio.Future[Picked | None]
    values: dict[str, str]  # of every choice offered so far, by the valid text that the client was sent for it
    search: SearchFunction | None
    preview: PreviewFunction | None


class ClientConnection:
    def __init__(self, info: ClientInfo) -> None:
        self.info = info
        self.listener: UpdateListener | None = None
        self.cursor = 0  # the id of the last stored entry in its snapshot
        self.dialogs: dict[str, OpenDialog] = {}
        self.draft: DraftFile | None = None
        self.has_left = False

    def send(self, update: Update) -> None:
        if self.listener and not (isinstance(update, Entry) and update.id and update.id <= self.cursor):
            notify(self.listener, update)

    @property
    def keeps_open(self) -> bool:
        return not (self.info.observer or self.has_left)

    def say(self, remark: Remark) -> None:
        self.send(Entry(valid_throughout(remark), MAIN))

    async def ask(
        self, dialog: Dialog, search: SearchFunction | None = None, preview: PreviewFunction | None = None
    ) -> Picked | None:
        values = _values(dialog.choices) if isinstance(dialog, PickDialog) else {}
        dialog = replace(valid_throughout(dialog), id=os.urandom(6).hex())
        opened = self.dialogs[dialog.id] = OpenDialog(dialog, asyncio.Future(), values, search, preview)
        try:
            self.send(dialog)
            return await opened.answer
        finally:
            del self.dialogs[dialog.id]
            self.send(Settled(dialog.id))

    def answer(self, dialog_id: str, answer: Answer | Picked | None) -> None:
        dialog = self.dialogs[dialog_id]
        match dialog.shown, answer:
            case _, Answer():
                raise UsageError("That is an answer to an approval, and this is a dialog.")
            case PickDialog(), Picked(words=words) if words in dialog.values:
                answer = Picked(words=dialog.values[words])
            case PickDialog(), Picked():
                raise UsageError("This dialog takes the value of one of its choices.")
            case dialogs.ChecklistDialog(files=files), Picked(ticked) if not set(ticked) <= set(range(len(files))):
                raise UsageError(f"This dialog takes the indexes of some of its {len(files)} files.")
        if not dialog.answer.done() and not isinstance(answer, Answer):
            dialog.answer.set_result(answer)

    async def search(self, dialog_id: str, query: str) -> tuple[Choice, ...]:
        if not ((dialog := self.dialogs.get(dialog_id)) and dialog.search):
            return ()
        found = await dialog.search(query)
        dialog.values.update(_values(found))
        return valid_throughout(found)

    async def preview(self, dialog_id: str, value: str) -> str:
        if not ((dialog := self.dialogs.get(dialog_id)) and dialog.preview and value in dialog.values):
            return ""
        return valid(await dialog.preview(dialog.values[value]))

    def release_draft(self) -> None:
        if self.draft:
            self.draft.close()
            self.draft = None

    def close(self) -> None:
        self.listener = None
        self.release_draft()
        self.dismiss_dialogs()

    def dismiss_dialogs(self) -> None:
        for dialog_id in self.dialogs:
            self.answer(dialog_id, None)


def _values(choices: Sequence[Choice]) -> dict[str, str]:
    return {valid(choice.value): choice.value for choice in choices}


async def ask_trust(client: ClientConnection, options: Options) -> bool:
    """Whether something was trusted just now."""
    if project := await untrusted(options, plugins.load()):
        note = "These files change what astrid does here. If they change, you are asked again."
        dialog = ConfirmDialog("Trust this project?", project.files, note, "trust them", "go on without them")
        if await client.ask(dialog):
            await project.accept()
            return True
    return False


async def open_asking(client: ClientConnection, options: Options, keyless: Sequence[Choice] = ()) -> Session:
    """Offers a way round a missing key or a busy session. If the user backs out, that error is raised."""
    while True:
        try:
            return await Session.open(options, plugins.load())
        except MissingKeyError as error:
            client.say(Remark(error.above_picker or str(error)))
            if not (changed := await ask_key(client, options, keyless)):
                raise
            options = changed
        except SessionBusyError:
            texts = {"This session is open in another astrid.": "A fork is a copy that goes its own way from here."}
            dialog = ConfirmDialog("Fork it?", texts, "The original is left as it is.", "fork", "cancel")
            if not await client.ask(dialog):
                raise
            options = replace(options, fork=True)


async def ask_attach_or_fork(client: ClientConnection) -> str:
    """For a session that is open elsewhere: "attach", "fork", or nothing if the user backs out."""
    attach = Choice("Attach", "show it here too; this session goes on if it is at work", "attach")
    fork = Choice("Fork", "go on in a copy, and leave the original as it is", "fork")
    picked = await client.ask(PickDialog("That session is open in another astrid", (attach, fork)))
    return picked.words if picked else ""


async def ask_key(client: ClientConnection, options: Options, keyless: Sequence[Choice] = ()) -> Options | None:
    """The options to go on with, once there is a key, a sign-in or a local model. None if the user backs out."""
    keys = (Choice(name, "API key", name) for name in KEYED_PROVIDERS)
    providers = PickDialog("Choose a provider", (*keys, *SIGN_IN_CHOICES, *keyless))
    while picked := await client.ask(providers):
        if (name := picked.words) == DEMO.value:
            raise DemoChosen("Run `astrid demo`.")
        try:
            if name == LOCAL.value:
                if model := await _pick_local_model(client, options):
                    return replace(options, flags=options.flags | {"model": model})
            elif await (_sign_in if name.startswith(_SIGN_IN) else _enter_key)(client, options, name):
                return options
        except AstridError as error:
            client.say(Remark(str(error), "error"))
    return None


async def _enter_key(client: ClientConnection, options: Options, name: str) -> bool:
    note = "Paste it here. It is checked, then kept in your keyring or a private file."
    while (key := await client.ask(dialogs.SecretDialog(f"API key for {name}", note))) and key.words:
        try:
            async with _asking(client, dialogs.ProgressDialog("Checking the key…")):
                client.say(Remark(await log_in(name, key.words, options.workspace, plugins.load())))
            return True
        except AstridError as error:
            client.say(Remark(str(error), "error"))
    return False


async def _sign_in(client: ClientConnection, options: Options, choice: str) -> bool:
    from astrid.providers.accounts import new_sign_in

    name = choice.removeprefix(_SIGN_IN)
    attempt = new_sign_in(name, await login_settings(options.workspace, plugins.load()), astrid_home())
    async with attempt.listening() as url:
        unwrapped = f"`astrid login {name} --browser` prints it on one line"
        client.say(Remark(f"If no browser opens, go to this address ({unwrapped}):\n{url}"))
        note = f"Finish in your browser. If that is on another machine, paste {attempt.what_to_paste}."
        async with _asking(client, dialogs.SecretDialog(f"Sign in to {name}", note)) as pasted:
            either: list[asyncio.Future[Any]] = [pasted, attempt.callback]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            answer = attempt.callback.result() if attempt.callback.done() else (pasted.result() or Picked()).words
    if answer:
        async with _asking(client, dialogs.ProgressDialog("Signing in…")):
            client.say(Remark(await attempt.finish(answer)))
    return bool(answer)


async def _pick_local_model(client: ClientConnection, options: Options) -> str:
    from astrid.config.user_config import set_setting
    from astrid.providers.accounts import local_models

    settings = await login_settings(options.workspace, plugins.load())
    if not (names := await local_models(settings)):
        client.say(Remark(LOCAL_ADVICE))
    elif picked := await client.ask(PickDialog("Local models", tuple(Choice(name, "", name) for name in names))):
        await asyncio.to_thread(set_setting, type(settings), astrid_home(), "model", picked.words)
        return picked.words
    return ""


@contextlib.asynccontextmanager
async def _asking(client: ClientConnection, dialog: Dialog) -> AsyncIterator[asyncio.Task[Picked | None]]:
    """Shows the dialog while the block runs."""
    answer = asyncio.create_task(client.ask(dialog))
    try:
        yield answer
    finally:
        answer.cancel()
        await asyncio.wait([answer])
