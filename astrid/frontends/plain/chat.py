"""The line mode's conversation: typed lines go to the host, and its events and questions are printed as words."""

import asyncio
import contextlib
import signal
from collections.abc import Coroutine
from typing import Any, TypeVar

from msgspec.structs import replace
from prompt_toolkit.history import InMemoryHistory

from astrid.frontends.common import Asked, Prose, add_to_history, follow, load_history, submit, ticked
from astrid.frontends.completion import Completer
from astrid.frontends.plain.console import InterruptedLineError, LineConsole, editable, unescaped
from astrid.frontends.plain.transcript import PlainTranscript
from astrid.frontends.recap import recap
from astrid.frontends.rendering import diff_lines, indented, numbered, render
from astrid.protocol import requests
from astrid.protocol.dialogs import (
    AttachTo,
    ChecklistDialog,
    ConfirmDialog,
    Copy,
    Dialog,
    PickDialog,
    ProgressDialog,
    Quit,
    Reload,
    SecretDialog,
    ShowDashboard,
    ShowFiles,
    ShowText,
    View,
)
from astrid.protocol.errors import AstridError, DisconnectedError
from astrid.protocol.events import (
    MAIN,
    Answer,
    Approval,
    Entry,
    Picked,
    Question,
    Remark,
    Settled,
    Status,
)
from astrid.protocol.requests import Client, SearchChoices, SessionOptions
from astrid.protocol.updates import (
    Detached,
    Disconnected,
    SessionClosed,
    SessionState,
    Snapshot,
    TakenBack,
    TranscriptReplaced,
    Update,
)
from astrid.protocol.wording import SCOPE_SUMMARIES, STOP_ASKING, WHY_STOP_ASKING
from astrid.util.console import has_terminal

T = TypeVar("T")

GREETING = "astrid. /help lists the commands. Type to steer a turn, Ctrl+C interrupts it, and Ctrl+D leaves."


async def run_plain(client: Client, options: SessionOptions, prompt: str | None, pick_session: bool) -> int | str:
    """Returns the id of the session to show next, or else the exit code."""
    console = LineConsole()
    if pick_session:
        prompt, console.draft = "/resume", prompt or ""
    with console.input.raw_mode():  # throughout, so that no key is echoed into the output
        try:
            return await _until_signal(client, console, options, prompt)
        finally:
            console.close()


async def _until_signal(client: Client, console: LineConsole, options: SessionOptions, prompt: str | None) -> int | str:
    conversation = PlainChat(client, console)
    chat, code = asyncio.create_task(conversation.run(options, prompt)), 0

    def stop(number: int) -> None:
        nonlocal code
        if not code:
            code, conversation.leaving = 128 + number, "hangup" if number == signal.SIGHUP else "quit"
            chat.cancel()

    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    with contextlib.suppress(EOFError, InterruptedLineError, asyncio.CancelledError):
        await chat
    return code or conversation.next_session or 0


class PlainChat:
    _status: Status
    next_session = ""  # the id of the session to show once this chat has ended

    def __init__(self, client: Client, console: LineConsole) -> None:
        self._client, self._console = client, console
        self._transcript, self._dialogs = PlainTranscript(console), PlainDialogs(console, client)
        self._completer = Completer(client)
        self._asked: dict[str, Approval | Question] = {}
        self._opened: asyncio.Queue[Dialog | None] = asyncio.Queue()  # for the request under way; None when it ends
        self._asking: dict[str, asyncio.Task[None]] = {}
        self._setting = ""
        self._working = False
        self.leaving: requests.Leaving = "quit"

    async def run(self, options: SessionOptions, first: str | None) -> None:
        """Leaving raises EOFError."""
        try:
            self._task = asyncio.current_task()
            await follow(self._client, self._on_update)
            if not self._setting:  # or else it has attached to a session that is open
                await self._with_dialogs(self._client.request(requests.OpenSession(options, "ask")))
            await self._client.request(requests.Activate())
            while True:
                text, first = first, None
                try:
                    await (self._enter(text) if text else self._step())
                except InterruptedLineError:
                    await self._interrupt()
        finally:
            with contextlib.suppress(DisconnectedError):  # the input can end before the signal comes
                await self._client.request(requests.Leave(self.leaving if has_terminal() else "hangup"))
            await self._client.close()

    async def _step(self) -> None:
        console, working = self._console, self._status.working
        console.wakeup.clear()
        if self._asked:
            await self._ask(next(iter(self._asked.values())))
        elif working and await console.wait_for_keys():
            await self._interrupt()
        elif not working or console.typed_ahead:
            history = InMemoryHistory([editable(entry) for entry in await load_history(self._client)])
            label = "Steer: " if self._status.busy else "You: "
            if (text := unescaped(await console.read_message(label, history, self._completer.once))).strip():
                await add_to_history(self._client, text)
                await self._enter(text)

    async def _interrupt(self) -> None:
        if self._status.working:
            await self._client.request(requests.CancelTurn())
        else:
            self._console.line("To leave, press Ctrl+D or type /exit.")

    async def _enter(self, text: str) -> None:
        try:
            await self._show(await self._with_dialogs(submit(self._client, text, (), self._console.put_back)))
        except AstridError as error:
            self._transcript.show(Entry(Remark(str(error), "error"), MAIN))

    async def _with_dialogs(self, request: Coroutine[Any, Any, T]) -> T:
        """Await a request, and answer the dialogs that it opens. Ctrl+C in one of them cancels it."""
        opened = self._opened = asyncio.Queue()
        task = asyncio.create_task(request)
        task.add_done_callback(lambda _: opened.put_nowait(None))
        try:
            dialog = await opened.get()
            while dialog:
                if isinstance(dialog, ProgressDialog):
                    dialog = await opened.get()
                    await self._console.drop_keys()
                else:
                    await self._ask(dialog)
                    dialog = await opened.get()
        finally:
            task.cancel()
            await asyncio.wait([task])
        return task.result()

    async def _show(self, view: View | None) -> None:
        match view:
            case ShowText() | ShowFiles():
                self._console.line(render(view, "spoken"))
            case Reload(draft):
                self._console.put_back([Prose(draft)])
            case Copy() if self._console.dumb:
                self._console.line("This terminal has no clipboard. /export saves the conversation to a file.")
            case Copy(text):
                self._console.copy(text)
                self._console.line("Sent to the terminal's clipboard.")
            case ShowDashboard():
                from astrid.frontends.overview import overview_text

                self._console.line(f"{await overview_text()}\n/resume ID opens one.")
            case AttachTo(session_id):
                self.next_session = session_id
                self.leaving = "detach" if self._status.working or self._status.jobs else "quit"
                raise EOFError
            case Quit(detach):
                self.leaving = "detach" if detach else "quit"
                raise EOFError

    async def _ask(self, asked: Asked) -> None:
        async def answer() -> None:
            given = await self._dialogs.answer(asked)
            del self._asking[asked.id]
            await self._client.request(requests.Respond(asked.id, given))

        task = self._asking[asked.id] = asyncio.create_task(answer())
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            self._asking.pop(asked.id, None)
            self._asked.pop(asked.id, None)
        if task.cancelled():
            self._console.line("That question was withdrawn.")
        else:
            task.result()

    def _on_update(self, update: Update) -> None:
        match update:
            case Entry():
                self._on_entry(update)
            case Snapshot(session=SessionState(status=status)):
                if not self._setting:
                    self._console.line(GREETING)
                self._transcript, self._setting = PlainTranscript(self._console), ""
                self._on_status(status)
                self._transcript.replay(update.entries)
                if text := recap(update.entries, status):
                    self._console.line(text)
            case TranscriptReplaced(entries):
                self._console.line("The conversation now ends like this:")
                self._transcript.replay(entries)
            case TakenBack(texts):
                self._console.put_back([Prose(text) for text in texts])
            case SessionClosed(farewell) | Detached(farewell):
                self._console.line(farewell)
            case Disconnected(reason) if self._task:
                self._console.line(reason)
                self._task.cancel()
            case Settled() if update.id in self._asking:  # such as a sign-in that the browser has finished
                self._asking[update.id].cancel()
            case ProgressDialog(title):
                self._console.line(title)
        if isinstance(update, Dialog):
            self._opened.put_nowait(update)

    def _on_entry(self, entry: Entry) -> None:
        self._transcript.show(entry)
        match event := entry.event:
            case Approval() | Question():
                self._asked[event.id] = event
                self._console.wakeup.set()
            case Settled():
                self._asked.pop(event.id, None)
                if event.id in self._asking:
                    self._asking[event.id].cancel()
            case Status():
                self._on_status(event)

    def _on_status(self, status: Status) -> None:
        self._status = status
        if (setting := f"Model {status.model}, mode {status.shown_mode}, in {status.workspace}.") != self._setting:
            self._setting = setting
            self._console.line(setting)
        if status.working != self._working:
            self._working = status.working
            self._console.wakeup.set()


def _indexes(text: str, count: int) -> tuple[int, ...]:
    """The indexes that a text such as "1, 3" names, or none if it is anything else."""
    known = {str(index + 1): index for index in range(count)}
    words = text.replace(",", " ").split()
    return tuple(sorted({known[word] for word in words})) if all(word in known for word in words) else ()


class PlainDialogs:
    def __init__(self, console: LineConsole, client: Client) -> None:
        self._console, self._client = console, client

    async def answer(self, asked: Asked) -> Answer | Picked | None:
        match asked:
            case Approval():
                return await self._approve(asked)
            case Question():
                return await self._question(asked)
            case PickDialog():
                return await self._pick(asked)
            case ChecklistDialog():
                return await self._review(asked)
            case ConfirmDialog(title, texts, note, yes, no):
                self._show(title, *(line for name, text in texts.items() for line in (name, *indented(text))), note)
                return Picked() if await self._word({"yes": yes, "no": no}) == "yes" else None
            case SecretDialog(title, note):
                self._show(title, note)
                return Picked(words=await self._console.read("Key, hidden: ", hidden=True))
        return None

    async def _pick(self, menu: PickDialog) -> Picked | None:
        choices = menu.choices
        while True:
            self._show(render(replace(menu, choices=choices), "spoken"))
            if not (text := await self._console.read("Number, words to search for, or Enter to go back: ")):
                return None
            if len(chosen := _indexes(text, len(choices))) == 1:
                return Picked(words=choices[chosen[0]].value)
            matching = (one for one in menu.choices if text.casefold() in f"{one.label} {one.detail}".casefold())
            choices = await self._client.request(SearchChoices(menu.id, text)) if menu.searchable else tuple(matching)

    async def _approve(self, approval: Approval) -> Answer:
        calls = approval.one_by_one
        if approval.following:
            self._show(f"Allow these {len(calls)} steps?")
        for call in calls:
            asides = [
                f"Asked by {call.asker}." if call.asker else "",
                "The risk is high." if call.risk == "high" else "",
            ]
            self._show(" ".join(filter(None, [call.heading, *asides])))
            self._show(*indented(call.title) if call.is_command or call.title not in call.heading else [])
            self._show(*diff_lines(call.diff) if call.diff else [], *(f"Why: {why}" for why in call.reasons))
        scopes = {"yes" if scope == "once" else scope: scope for scope in approval.scopes}
        if approval.following:
            offers = {"yes": "allow all", "one": "decide one by one"}
        else:
            offers = {word: SCOPE_SUMMARIES[scope] for word, scope in scopes.items()}
            self._show(*(f"A lasting yes grants: {rule}" for rule in approval.rules))
        if approval.offers_to_stop_asking:
            offers["go"] = f"allow, and {STOP_ASKING}"
            self._show(WHY_STOP_ASKING)
        match word := await self._word(offers | {"no": "deny", "reason": "deny and say why"}):
            case "one":
                first, *rest = [await self._approve(call) for call in calls]
                return replace(first, following=tuple(rest))
            case "reason":
                answer = Answer(None, await self._console.read("Tell the agent why, or what to do instead: "))
            case "go":
                answer = Answer("once", stop_asking=True)
            case _:
                answer = Answer(scopes.get(word))
        return answer.for_all(approval)

    async def _question(self, question: Question) -> Picked:
        self._show(*question.notes, *indented(question.document))
        asker = f" from {question.asker}" if question.asker else ""
        options = [(one.label, one.detail) for one in question.options]
        self._show(numbered(f"Question{asker}: {question.title}", options))
        await self._console.drop_keys()
        edit = "edit, " if question.editable else ""
        label = f"{'Numbers' if question.several else 'Number'}, {edit}or your own words: "
        document = None
        while True:
            text = (await self._console.read(label)).strip()
            chosen = _indexes(text, len(question.options))
            if question.editable and text.lower() == "edit":
                self._show("Alt+Enter adds a line, Ctrl+X Ctrl+E opens your editor, and Enter keeps the text.")
                document = await self._console.read("", start=document or question.document)
            elif (text.isdigit() and not chosen) or (len(chosen) > 1 and not question.several):
                self._show(f"Choose from 1 to {len(question.options)}, or press Enter to leave it open.")
            else:
                return Picked(chosen, "" if chosen else text, document)

    async def _review(self, checklist: ChecklistDialog) -> Picked | None:
        files = list(checklist.files)
        self._show(render(checklist, "spoken"))
        await self._console.drop_keys()
        while True:
            text = (await self._console.read("yes, no, or file numbers to include or leave out: ")).strip().lower()
            if text in ("y", "yes", "n", "no"):
                return ticked(files) if text[0] == "y" else None
            for index in _indexes(text, len(files)):
                files[index] = files[index].ticked(not files[index].chosen)
            self._show("Included: " + (", ".join(file.diff.path for file in files if file.chosen) or "no files"))

    async def _word(self, offers: dict[str, str]) -> str:
        """One of these words, which its first letter also picks."""
        await self._console.drop_keys()
        while True:
            self._show("Type " + "; ".join(f"{word} to {meaning}" for word, meaning in offers.items()) + ".")
            text = (await self._console.read("Answer: ")).strip().lower()
            if word := next((word for word in offers if text in (word, word[0])), None):
                return word

    def _show(self, *lines: str) -> None:
        if lines:
            self._console.line("\n".join(lines))
