"""Carries what the user enters to the session, and what the session does to the widgets."""

from __future__ import annotations

import asyncio
import gc
from functools import partial
from typing import TYPE_CHECKING

from astrid.core.errors import AstridError
from astrid.core.events import MAIN, Approval, Entry, Outcome, Question, Remark, Settled, Status
from astrid.runtime.commands import is_command, run_command
from astrid.runtime.commands.base import (
    Choose,
    Copy,
    Help,
    LogIn,
    Preview,
    Quit,
    Reload,
    Response,
    Show,
    ShowFiles,
    Switch,
)
from astrid.runtime.commands.theme import ChooseTheme, Restyle
from astrid.runtime.schedules import serve
from astrid.runtime.threshold import ask_trust, change_key, open_asking, switch_asking
from astrid.tui.app import KEYS
from astrid.tui.attention import Attention
from astrid.tui.dialogs.approval import decide
from astrid.tui.dialogs.browser import browse
from astrid.tui.dialogs.checklist import Checklist
from astrid.tui.dialogs.question import choose
from astrid.tui.dialogs.themes import pick_theme
from astrid.tui.external import edit_text
from astrid.tui.link import Link
from astrid.tui.opening import DockAsker
from astrid.tui.preferences import Preferences
from astrid.tui.prompt.assistant import Assistant
from astrid.tui.prompt.draft import Prose
from astrid.tui.steering import Order

if TYPE_CHECKING:
    from astrid.runtime.options import Options
    from astrid.tui.app import AstridApp


class Controller:
    link: Link

    def __init__(self, app: AstridApp) -> None:
        self._app = app
        self._asker = DockAsker(app.dock, self._say)
        self._approvals: dict[str, asyncio.Task[None]] = {}
        self._attention: Attention | None = None
        self._one_approval = asyncio.Lock()
        self._scheduler: asyncio.Task[None] | None = None

    async def run(self, options: Options, link: Link | None) -> None:
        """Open the session unless that is done, and act on each thing entered, in order, until cancelled."""
        app = self._app
        if link is None:
            if await ask_trust(self._asker, options):
                app.preferences = await asyncio.to_thread(Preferences, options, KEYS)
                app.set_palette(app.preferences.palette)
            link = await open_asking(self._asker, options, Link.open)
        app.dock.assistant = assistant = Assistant(app, link.session)
        try:
            self._attach(link)
            await assistant.start()
            for problem in app.preferences.problems:
                self._say(Remark(problem, "warning"))
            gc.freeze()  # what start-up made lives to the end, so no collection need look at it again
            gc.enable()
            while True:
                entered = await app.entered.get()
                await (self._order(entered) if isinstance(entered, Order) else self._enter(entered))
        finally:
            await assistant.close()
            await self._close(self.link)

    async def _enter(self, text: str) -> None:
        commands = is_command(text) and not isinstance(text, Prose)
        try:
            if commands:
                await self._command(text)
            else:
                self.link.session.send(str(text), self._app.dock.draft.images_in(text))
        except AstridError as error:
            self._say(Remark(str(error), "error"))
            if not commands:
                self._app.dock.put_back([text])

    async def _order(self, order: Order) -> None:
        try:
            await run_command(self.link.session, order.command)
        except AstridError as error:
            self._say(Remark(str(error), "error"))
            self._app.transcript.select(None)
            self._app.dock.put_back([order.text])
        else:
            if order.text:
                self._app.transcript.agents.panels[order.agent].unread.append(order.text)
                self._app.show_address()

    async def _command(self, text: str) -> None:
        await self._respond(await run_command(self.link.session, text))

    async def _respond(self, response: Response) -> None:
        app = self._app
        match response:
            case ChooseTheme():
                if command := await pick_theme(app, response):
                    await self._command(command)
            case Preview() as preview:
                chosen = await app.dock.ask(Checklist(preview.title, preview.note, preview.files))
                if chosen is not None:
                    await self._respond(await preview.accept(chosen))
            case Reload(draft):
                app.transcript.load(await self.link.session.transcript())
                app.dock.put_back([draft])
            case Choose() as menu:
                if choice := await browse(app.dock, menu):
                    await self._command(choice.command)
            case LogIn():
                await change_key(self._asker, self.link.session)
            case Switch() as switch:
                new, old = await switch_asking(self._asker, self.link.session, switch, Link.open), self.link
                app.dock.put_back(old.session.take_back())
                self.link = new
                await self._close(old)
                self._attach(new)
                if switch.note:
                    self._say(Remark(switch.note))
            case _:
                await self._carry_out(response)

    async def _carry_out(self, response: Response) -> None:
        """The responses that ask the user nothing."""
        app = self._app
        match response:
            case Restyle():
                app.set_palette(response.palette)
                app.transcript.show_markdown(response.markdown)
            case Help(commands):
                app.transcript.show_markdown(f"{commands}\n\n{app.preferences.keymap.describe()}")
            case Show() as shown:
                app.transcript.show_markdown(shown.markdown)
            case Copy(text):
                await app.copy(text)
            case ShowFiles(files):
                app.transcript.show_files(files)
            case Quit():
                app.exit()

    def _attach(self, link: Link) -> None:
        self.link = link
        self._app.session = link.session
        if self._app.dock.assistant:
            self._app.dock.assistant.serve(link.session)
        self._app.transcript.mouse.workspace = link.session.options.workspace.resolve()
        if terminal := self._app.terminal:
            self._attention = Attention(terminal, link.session.services.settings.attention, link.session.status)
        link.attach(self._app.transcript.load, self._show)
        self._app.show_status(link.session.status)
        self._scheduler = asyncio.create_task(serve(link.session))

    async def _close(self, link: Link) -> None:
        while self._approvals:
            self._approvals.popitem()[1].cancel()
        if self._scheduler:
            self._scheduler.cancel()
            await asyncio.wait([self._scheduler])
        await link.close()

    def _show(self, entry: Entry) -> None:
        self._app.transcript.apply(entry)
        if self._attention:
            self._attention.see(entry)
        match event := entry.event:
            case Status():
                self._app.show_status(event)
            case Approval():
                self._approvals[event.id] = asyncio.create_task(self._approve(event))
            case Question():
                self._approvals[event.id] = asyncio.create_task(self._choose(event))
            case Settled() if event.id in self._approvals:
                self._approvals.pop(event.id).cancel()
            case Outcome() if event.stop != "done" and entry.agent == MAIN:
                self._app.dock.put_back(self.link.session.take_back())
            case Outcome() if panel := self._app.transcript.agents.panels.get(entry.agent):
                self._app.dock.put_back(panel.unread)
                panel.unread = []

    async def _approve(self, approval: Approval) -> None:
        async with self._one_approval:
            self.link.session.answer(approval.id, await decide(self._app.dock, approval))

    async def _choose(self, question: Question) -> None:
        self.link.session.answer(question.id, await choose(self._app.dock, question, partial(edit_text, self._app)))

    def _say(self, remark: Remark) -> None:
        self._app.transcript.apply(Entry(remark, MAIN))
