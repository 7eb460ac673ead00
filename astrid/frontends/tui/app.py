"""The Textual app: it lays out the widgets and routes keys to them."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, NamedTuple

from textual import events, work
from textual.app import ComposeResult

from astrid.frontends.common import Prose, Queued, is_command, post
from astrid.frontends.tui.bars import ActivityBar, HeaderBar, StatusLine
from astrid.frontends.tui.dock import Dock
from astrid.frontends.tui.editor import LineEditor
from astrid.frontends.tui.keymap import Keymap
from astrid.frontends.tui.lines import textual_theme
from astrid.frontends.tui.link import HostLink
from astrid.frontends.tui.textual_internals import PASTE_CHARACTERS, LoopDriver, TerminalApp
from astrid.frontends.tui.transcript.view import CopyRequested, FileClicked, TranscriptView
from astrid.protocol.dialogs import Palette, ShowChanges
from astrid.protocol.errors import UsageError
from astrid.protocol.events import Remark, Status
from astrid.protocol.requests import CancelTurn
from astrid.protocol.updates import SessionState

if TYPE_CHECKING:
    from astrid.frontends.tui.dashboard.screen import DashboardScreen
    from astrid.frontends.tui.review.screen import ReviewScreen

_SEARCH_STEPS = {"enter": -1, "up": -1, "ctrl+s": -1, "down": 1, "shift+enter": 1}
_LONGEST_QUERY = 200


class AgentCommand(NamedTuple):
    """An `/agents` command given by a key. Its effect shows in the agent's panel, so its output is not printed."""

    verb: str
    agent: str
    text: str = ""

    @property
    def command(self) -> str:
        return f"/agents {self.verb} {self.agent} {self.text}".rstrip()


class AstridApp(TerminalApp):
    CSS = """
    Screen { overflow: hidden; }
    InfoBar { height: 1; padding: 0 1; }
    HeaderBar { background: $surface; }
    .-tall ActivityBar { margin-top: 1; }
    Dock { height: 3; padding: 0 1; }
    """
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = None
    TITLE = "astrid"
    VERTICAL_BREAKPOINTS = [(0, "-short"), (20, "-tall")]

    def __init__(self, link: HostLink, controller: Callable[["AstridApp"], Awaitable[None]]) -> None:
        """`controller` runs from the first paint until the app exits."""
        # Without `ansi_color`, Textual answers NO_COLOR with shades of grey and not the terminal's own two colours.
        super().__init__(driver_class=LoopDriver, ansi_color="NO_COLOR" in os.environ or None)
        self.keymap = Keymap(link.settings.keys)
        self._use_palette(palette := link.settings.palette)
        self.transcript = TranscriptView(palette, self.show_recipient)
        self.transcript.welcomes = not (link.options.resume or link.options.latest)
        self.header, self.activity = HeaderBar(palette), ActivityBar(palette)
        self.status_line = StatusLine(palette, lambda: link.settings.status_line.split())
        self.dock = Dock(palette, self.activity.wait)
        self.use_vi_keys(link.settings.vim)
        self.entered: asyncio.Queue[str | AgentCommand] = asyncio.Queue()
        self._query = LineEditor()
        self.session: SessionState | None = None
        self.slow_command: asyncio.Task[object] | None = None
        self.link, self._controller = link, controller
        self._controlling: asyncio.Task[None] | None = None
        self._pressed_once = ""  # a key that was pressed once and acts on the second press
        self._echo_due = False
        self._dashboard: DashboardScreen | None = None
        self.review: ReviewScreen | None = None

    def compose(self) -> ComposeResult:
        yield from (self.header, self.transcript, self.activity, self.dock, self.status_line)

    def on_ready(self) -> None:
        self._controlling = asyncio.create_task(self._control())

    def on_resize(self) -> None:
        self.call_next(self.dock.redraw)  # after Textual has applied the new size

    async def _control(self) -> None:
        try:
            await self._controller(self)
        except Exception as error:
            self.failure = self.failure or error  # a lost connection also fails the request that was under way
            self.exit()

    async def on_unmount(self) -> None:
        if self._controlling:
            self._controlling.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._controlling

    def set_palette(self, palette: Palette) -> None:
        self._use_palette(palette)
        for widget in (self.transcript, self.header, self.activity, self.status_line):
            widget.set_palette(palette)
        self.dock.palette = palette
        self.dock.redraw()

    def _use_palette(self, palette: Palette) -> None:
        self.palette = palette
        self.register_theme(theme := textual_theme(palette))
        self.theme = theme.name

    def show_status(self, status: Status) -> None:
        for bar in (self.header, self.activity, self.status_line):
            bar.show(status)
        self.dock.show_status(status)

    def show_recipient(self) -> None:
        self.dock.show_recipient(self.transcript.agents.selected, self.transcript.opened)

    def show_dashboard(self) -> None:
        from astrid.frontends.tui.dashboard.screen import DashboardScreen

        def leave(session_id: str | None) -> None:
            self._dashboard = None
            self.dock.restart_reading_time()
            if session_id:
                self.attach_to(session_id)

        if self.session and not self._dashboard:
            self.dock.restart_reading_time()
            self._dashboard = DashboardScreen(self.palette, self.keymap, self.session.workspace, self.session.id)
            self.push_screen(self._dashboard, leave)

    def show_review(self, changes: ShowChanges) -> None:
        from astrid.frontends.tui.review.screen import Feedback, ReviewScreen

        def leave(feedback: Feedback | None) -> None:
            self.review = None
            self.dock.restart_reading_time()
            if feedback and feedback.send:
                self.entered.put_nowait(Prose(feedback.text))
                self.transcript.follow()
            elif feedback and feedback.text:
                self.dock.put_back([Prose(feedback.text)])

        if not (self.review or self._dashboard):
            self.review = ReviewScreen(self.link.client, changes, self.palette)
            self.push_screen(self.review, leave)

    def attach_to(self, session_id: str) -> None:
        """Leave for another session. This one goes on if it is at work."""
        self.link.next_session = session_id
        self.link.detaching = bool(self.session and (self.session.status.working or self.session.status.jobs))
        self.exit()

    async def on_event(self, event: events.Event) -> None:
        """Keys bypass the widgets' message queues, so that each key is fully handled before the next one."""
        if self._dashboard and isinstance(event, events.Key | events.Paste):
            self._dashboard.receive(event)
        elif self.review and isinstance(event, events.Key | events.Paste):
            self.review.receive(event)
        elif isinstance(event, events.Key) and self.keymap.translate(event).key == "ctrl+t":
            self.show_dashboard()
        elif isinstance(event, events.Key):
            self._press(event if self.dock.dialog else self.keymap.translate(event))
        elif isinstance(event, events.Paste) and len(event.text) > PASTE_CHARACTERS:
            self.activity.hint(f"The paste is over the limit of {PASTE_CHARACTERS:,} characters. Save it as a file.")
        elif isinstance(event, events.Paste) and not self.dock.dialog and self.transcript.search:
            self._query.insert(event.text.strip()[:_LONGEST_QUERY])
            self._search()
        elif isinstance(event, events.Paste):
            self.dock.editor.paste(event.text)
        else:
            await super().on_event(event)
            return
        if not self._echo_due:
            self._echo_due = True
            self.call_later(self._echo)

    def _press(self, key: events.Key) -> None:
        if key.key != self._pressed_once:
            self._await_repeat("", "")
        if self.dock.hide_keys(key) or (not self.dock.dialog and self._press_in_search(key)):
            return
        if self.dock.offer(key) or (
            not self.dock.dialog and (self._press_for_agent(key.key) or self._press_in_draft(key))
        ):
            return
        match key.key:
            case "enter":
                self._send()
            case "escape":
                self._interrupt_or_rewind()
            case "shift+tab":
                self.entered.put_nowait("/mode next")
            case "ctrl+b":
                self.entered.put_nowait("/background")
            case "ctrl+c":
                if not self._interrupt():
                    self.dock.clear()
                self._quit_on_repeat(key.key)
            case "ctrl+o":
                self.transcript.toggle_details()
            case "pageup" | "pagedown":
                self.transcript.page(-1 if key.key == "pageup" else 1)
            case _:
                self._press_other(key)

    def _press_other(self, key: events.Key) -> None:
        empty = not (self.dock.dialog or self.dock.draft.text)
        if key.key == "ctrl+s" and not self.dock.dialog:
            self._query.take()
            self._search()
        elif key.key == "ctrl+z" and self.terminal:
            self.terminal.pause()
        elif empty and key.character == "?":
            self.dock.shown_keys = self.keymap.purposes()
        elif empty and key.key == "ctrl+d":
            self._quit_on_repeat(key.key)
        elif key.key not in ("ctrl+s", "ctrl+z"):
            self.dock.edit(key)

    def _press_in_search(self, key: events.Key) -> bool:
        """Handle a key while the search bar is open. Returns whether it was used."""
        if not self.transcript.search or key.key in ("pageup", "pagedown", "ctrl+z"):
            return False
        if key.key in ("escape", "ctrl+c"):
            self.transcript.end_search()
        elif key.key in _SEARCH_STEPS:
            self.transcript.find_next(_SEARCH_STEPS[key.key])
        else:
            self._query.press(key)
            self._search()
        return True

    def _search(self) -> None:
        self._query.cursor = len(self._query.text)  # the search bar always draws the cursor at the end
        self.transcript.find(self._query.text)

    def _press_for_agent(self, key: str) -> bool:
        """Handle a key that selects a sub-agent or acts on the selected one. Returns whether it was used."""
        view, draft = self.transcript, self.dock.draft.text.strip()
        if key == "tab":
            view.select(view.agents.neighbour(1), view.opened)
            return True
        if not (panel := view.agents.selected):
            return False
        match key:
            case "up" | "down" if not draft:
                view.select(view.agents.neighbour(1 if key == "down" else -1), view.opened)
            case "escape":
                view.select(panel if view.opened else None)
            case "enter" if not draft:
                view.select(panel, not view.opened)
            case "enter" if not is_command(draft):
                self.entered.put_nowait(AgentCommand("send", panel.id, self.dock.take_draft()))
            case "enter":
                view.select(None)  # a command's output goes to the main transcript
                return False
            case "ctrl+o" if not view.opened:
                view.toggle(panel)
            case "ctrl+p" if panel.live:
                self.entered.put_nowait(AgentCommand("resume" if panel.state == "paused" else "pause", panel.id))
            case "ctrl+x" if panel.live:
                self.entered.put_nowait(AgentCommand("cancel", panel.id))
            case _:
                return False
        return True

    def _echo(self) -> None:
        """Paint the prompt now, not at the next frame. A burst of keys is painted once."""
        self._echo_due = False
        if self.dock.is_attached and self.dock.screen is self.screen:
            self.dock.redraw()
            self.paint_now(self.dock)

    def _send(self) -> None:
        if self.dock.draft.text.strip():
            self.entered.put_nowait(self.dock.take_draft())
            self.transcript.follow()

    def _press_in_draft(self, key: events.Key) -> bool:
        """Handle the queue key and vi's keys. Returns whether it was used."""
        if key.key == "ctrl+q":
            self._queue()
        elif self.dock.draft.vi and self.dock.draft.vi.press(key):
            self.dock.note_typing(key)
        else:
            return False
        return True

    def use_vi_keys(self, wanted: bool) -> None:
        self.dock.draft.vi = None
        if wanted:
            from astrid.frontends.tui.vi import ViKeys

            self.dock.draft.vi = ViKeys(self.dock.draft)

    def _queue(self) -> None:
        draft = self.dock.draft.text
        if is_command(draft) or self.transcript.agents.selected:
            self.activity.hint("Only a message to the main agent can be queued")
        elif draft.strip():
            self.entered.put_nowait(Queued(self.dock.take_draft()))

    def _await_repeat(self, key: str, hint: str) -> None:
        self._pressed_once = key
        self.activity.hint(hint)

    def _interrupt(self) -> bool:
        """Returns whether anything was running."""
        if self.slow_command:
            self.slow_command.cancel()
        elif self.session and self.session.status.working:
            post(self.link.client, CancelTurn())
        else:
            return False
        return True

    def _interrupt_or_rewind(self) -> None:
        if not self.session or self._interrupt():
            return
        if self.dock.dialog:
            post(self.link.client, CancelTurn())
        elif self._pressed_once:
            self._await_repeat("", "")
            self.entered.put_nowait("/rewind")
        else:
            self._await_repeat("escape", "Press Esc again to rewind")

    def _quit_on_repeat(self, key: str) -> None:
        if self._pressed_once:
            self.exit()
        self._await_repeat(key, f"Press {key.title()} again to quit")

    async def copy(self, text: str) -> None:
        from astrid.frontends.tui.desktop import copy

        workspace = self.transcript.workspace or self.link.options.workspace
        self._await_repeat("", await copy(text, workspace, self.write_raw))

    async def edit_text(self, text: str) -> str | None:
        """Open the text in the user's editor. If that fails, show the error and return None."""
        from astrid.frontends.tui.desktop import edit_externally

        try:
            return await edit_externally(self, text)
        except UsageError as error:
            self.transcript.say(Remark(str(error), "error"))
            return None

    @work
    async def on_file_clicked(self, clicked: FileClicked) -> None:
        from astrid.frontends.tui.desktop import open_file

        try:
            await open_file(self, clicked.link.path, clicked.link.line)
        except UsageError as error:
            self.transcript.say(Remark(str(error), "error"))

    def on_copy_requested(self, selected: CopyRequested) -> None:
        self.run_worker(self.copy(selected.text))
