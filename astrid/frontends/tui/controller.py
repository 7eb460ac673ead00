"""Sends the user's input to the host, and applies the host's updates to the widgets."""

import asyncio
import contextlib
import gc
import signal

from astrid.frontends.common import Answering, Asked, Prose, is_command, submit, ticked
from astrid.frontends.recap import recap
from astrid.frontends.tui.app import AgentCommand, AstridApp
from astrid.frontends.tui.approvals import decide
from astrid.frontends.tui.desktop import TerminalNotifier
from astrid.frontends.tui.dialogs import ChecklistView, ConfirmView, PickerView, TextEntryView, WaitView
from astrid.frontends.tui.keymap import Keymap
from astrid.frontends.tui.prompt import PromptController
from astrid.frontends.tui.questions import choose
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
    ShowChanges,
    ShowDashboard,
    ShowFiles,
    ShowText,
    View,
)
from astrid.protocol.errors import AstridError, DisconnectedError, UsageError
from astrid.protocol.events import MAIN, Approval, Entry, Outcome, Picked, Question, Remark, Status
from astrid.protocol.requests import Activate, GetTranscript, Leave, Leaving, Respond, RunCommand
from astrid.protocol.updates import (
    CommandStarted,
    Disconnected,
    SessionState,
    Snapshot,
    TakenBack,
    TranscriptReplaced,
    Update,
)

_COLLECT_AFTER_SECONDS = 0.3


async def run_controller(app: AstridApp) -> None:
    await ScreenController(app).run()


class ScreenController:
    def __init__(self, app: AstridApp) -> None:
        self._app, self._client = app, app.link.client
        self._answering = Answering(self._answer)
        self._notifier: TerminalNotifier | None = None
        self._approval_lock = asyncio.Lock()
        self._submitting: asyncio.Task[View | None] | None = None
        self._command = ""  # the last command that the host started for this screen

    async def run(self) -> None:
        """Open the session if it is not open yet, then handle each input in order until cancelled."""
        app, link = self._app, self._app.link
        try:
            link.listen(self._on_update)
            opened = await link.open()
            if opened.trusted_now:
                await link.load_settings()  # the project is now trusted, so its own settings apply
                app.keymap = Keymap(link.settings.keys)
                app.use_vi_keys(link.settings.vim)
                app.set_palette(link.settings.palette)
            app.dock.assistant = assistant = PromptController(app, link.options.workspace)
            await assistant.start()
            await self._client.request(Activate())
            for problem in (*app.keymap.problems, *link.settings.problems):
                app.transcript.say(Remark(problem, "warning"))
            gc.freeze()  # objects from start-up live until exit, so the collector can skip them
            gc.set_threshold(10_000, 2, 2)  # drawn lines are in cycles that only a full collection frees
            gc.enable()
            if opened.refused_message:
                await self._submit(opened.refused_message)  # which shows why, and puts it in the prompt
            while True:
                entered = await app.entered.get()
                await (self._steer_agent(entered) if isinstance(entered, AgentCommand) else self._submit(entered))
                if app.session:
                    await assistant.move_to(app.session.workspace)
        finally:
            await self._close()

    async def _close(self) -> None:
        self._app.link.listen(lambda _: None)
        self._answering.cancel()
        app, unread = self._app, list[str]()
        how: Leaving = (
            "detach" if app.link.detaching else "hangup" if app.return_code == 128 + signal.SIGHUP else "quit"
        )
        with contextlib.suppress(DisconnectedError):
            try:
                unread = [Prose(text) for text in await self._client.request(Leave(how))]
            finally:
                if assistant := app.dock.assistant:
                    await assistant.close([*unread, *self._unsent()])
                await self._client.close()

    def _unsent(self) -> list[str]:
        """The messages that are still queued here or that a sub-agent has not read, and an open review's comments."""
        app = self._app
        waiting = (app.entered.get_nowait() for _ in range(app.entered.qsize()))
        queued = [one.text if isinstance(one, AgentCommand) else one for one in waiting]
        unread = [text for panel in app.transcript.agents.panels.values() for text in panel.unread]
        comments = [Prose(app.review.comments)] if app.review and app.review.comments else []
        return [*unread, *(text for text in queued if not is_command(text)), *comments]

    async def _steer_agent(self, action: AgentCommand) -> None:
        try:
            if self._app.dock.draft.images_in(action.text):
                raise UsageError("A sub-agent cannot take a pasted image. Remove it, or send it to the main agent.")
            await self._client.request(RunCommand(action.command))
        except AstridError as error:
            self._app.transcript.say(Remark(str(error), "error"))
            self._app.transcript.select(None)
            self._app.dock.put_back([action.text])
        else:
            if action.text:
                self._app.transcript.agents.panels[action.agent].unread.append(action.text)
                self._app.show_recipient()

    async def _submit(self, text: str) -> None:
        app = self._app
        task = self._submitting = asyncio.create_task(
            submit(self._client, text, app.dock.draft.images_in(text), app.dock.put_back, has_screen=True)
        )
        try:
            await asyncio.wait([task])
        finally:
            self._submitting = app.slow_command = None
            if task.cancel():
                await asyncio.wait([task])
        if task.cancelled():
            app.transcript.say(Remark("Cancelled"))
            return
        try:
            await self._show(task.result())
        except AstridError as error:
            app.transcript.say(Remark(str(error), "error"))

    async def _show(self, view: View | None) -> None:
        app = self._app
        match view:
            case ShowText(markdown, with_keys, palette):
                app.transcript.echo(self._command)
                if view.vim is not None:
                    app.use_vi_keys(view.vim)
                if palette:
                    app.set_palette(palette)
                app.transcript.show_markdown(f"{markdown}\n\n{app.keymap.describe()}" if with_keys else markdown)
                if with_keys:
                    app.transcript.show_from_command()
            case ShowFiles(files):
                app.transcript.echo(self._command)
                app.transcript.show_files(files)
            case ShowChanges():
                self._show_changes(view)
            case Reload(draft):
                app.dock.put_back([Prose(draft)])
            case Copy(text):
                await app.copy(text)
            case ShowDashboard():
                app.show_dashboard()
            case AttachTo(session_id):
                app.attach_to(session_id)
            case Quit(detach):
                app.link.detaching = detach
                app.exit()

    def _show_changes(self, changes: ShowChanges) -> None:
        app = self._app
        if changes.report:
            app.transcript.echo(self._command)
            app.transcript.show_markdown(f"{changes.report}\n\n`/diff findings` opens these at their lines.")
        if not (changes.report and app.dock.draft.text):  # a review takes a while, and the user may be typing by now
            app.show_review(changes)

    async def _transcript(self) -> list[Entry]:
        return await self._client.request(GetTranscript())

    def _on_update(self, update: Update) -> None:
        app = self._app
        match update:
            case Entry():
                self._on_entry(update)
            case Snapshot(session=SessionState() as session):
                arrived, app.session = not app.session or app.session.id != session.id, session
                app.transcript.workspace, app.transcript.tools = session.workspace.resolve(), session.tools
                if app.terminal:
                    self._notifier = TerminalNotifier(app.terminal, session.alerts, session.status)
                app.transcript.stored = self._transcript
                app.transcript.load(list(update.entries), update.omitted_up_to)
                app.show_status(session.status)
                if arrived and (text := recap(update.entries, session.status)):
                    app.transcript.say(Remark(text))
            case TranscriptReplaced(entries, omitted_up_to):
                app.transcript.load(list(entries), omitted_up_to)
            case Disconnected(reason):
                app.failure = None if app.link.farewell else AstridError(reason)
                app.exit()
            case TakenBack(texts):
                app.dock.put_back([Prose(text) for text in texts])
            case CommandStarted(text, slow):
                self._command, app.slow_command = text.strip(), self._submitting if slow else None
        self._answering.on_update(update)

    def _on_entry(self, entry: Entry) -> None:
        self._app.session = self._app.session and self._app.session.after(entry)
        self._app.transcript.apply(entry)
        if self._notifier:
            self._notifier.on_entry(entry)
        if isinstance(entry.event, Outcome) and entry.agent == MAIN:
            # An idle screen allocates nothing, so no collection would run to free the turn's lines.
            asyncio.get_running_loop().call_later(_COLLECT_AFTER_SECONDS, gc.collect)
        match event := entry.event:
            case Status():
                self._app.show_status(event)
            case Outcome() if panel := self._app.transcript.agents.panels.get(entry.agent):
                self._app.dock.put_back(panel.unread)
                panel.unread = []

    async def _answer(self, _agent: str, asked: Asked) -> None:
        app = self._app
        if app.review:
            app.review.say("The agent is waiting for your answer. q goes back to it.")
        if isinstance(asked, Approval):
            async with self._approval_lock:
                await self._client.request(Respond(asked.id, await decide(app.dock, asked)))
        elif isinstance(asked, Question):
            await self._client.request(Respond(asked.id, await choose(app.dock, asked, app.edit_text)))
        else:
            picked = None
            try:
                picked = await self._show_dialog(asked)
            except AstridError as error:  # from a search or a preview
                app.transcript.say(Remark(str(error), "error"))
            await self._client.request(Respond(asked.id, picked))

    async def _show_dialog(self, dialog: Dialog) -> Picked | None:
        dock = self._app.dock
        match dialog:
            case PickDialog():
                choice = await dock.ask(picker := PickerView(dialog, self._client, dock, self._app.set_palette))
                picker.show_palette(None)
                return Picked(words=choice.value) if choice else None
            case ConfirmDialog():
                return Picked() if await dock.ask(ConfirmView(dialog)) else None
            case ChecklistDialog(title, note, files):
                left = await dock.ask(ChecklistView(title, note, files))
                return None if left is None else ticked(left)
            case SecretDialog(title, note):
                return Picked(words=await dock.ask(TextEntryView(title, note, hidden=True)) or "")
            case ProgressDialog(title):
                await dock.ask(WaitView(title))  # the host closes this dialog by cancelling the task
        return None
