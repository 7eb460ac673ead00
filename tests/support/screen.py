"""The app under Textual's Pilot, on the real runtime, through JSON."""

import asyncio
import contextlib
import os
import re
import time
from pathlib import Path

from textual.events import Key, Paste

from astrid.config.themes import built_in
from astrid.frontends.tui.app import AstridApp
from astrid.frontends.tui.controller import run_controller
from astrid.frontends.tui.dock import PAUSE_SECONDS
from astrid.frontends.tui.link import HostLink
from astrid.host.client import LocalHost
from astrid.protocol.requests import SessionOptions
from tests.support.json_client import JsonClient

DEFAULT = built_in("dark")


class User:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def text(self):
        return "\n".join(strip.text.rstrip() for strip in self.app.screen._compositor.render_strips())

    @property
    def dock_text(self):
        dock = self.app.dock
        return "".join(f"{dock.render_line(y).text.rstrip()}\n" for y in range(int(dock.styles.height.value)))

    @property
    def draft(self):
        return self.app.dock.draft.text

    def press(self, *keys, at=None):
        for name in keys:
            key = Key(name, name if len(name) == 1 else None)
            key.time = at or key.time
            self.app.post_message(key)

    async def click(self, text):
        await self.sees(text)
        y, line = next((y, line) for y, line in enumerate(self.text.split("\n")) if text in line)
        await self.pilot.click(offset=(line.index(text), y))

    def paste(self, text):
        self.app.post_message(Paste(text))

    def send(self, text):
        self.press(*text, "enter")

    def answer(self, key):
        """Press a key as if after a good look at the screen."""
        self.press(key, *(["enter"] if key in "yswa" else []), at=time.monotonic() + PAUSE_SECONDS)

    def check_snapshot(self, name, drawn):
        """`PYTEST_REDRAW=1` draws it anew."""
        drawn = re.sub(r"(orked for|Interrupted after) \d+s", r"\1 1s", drawn)  # whatever the machine's load
        width, height = self.app.size
        snapshot = Path(__file__).parents[1] / "frontends/tui/snapshots" / f"{name}-{width}x{height}.txt"
        if os.environ.get("PYTEST_REDRAW"):
            snapshot.write_text(drawn)
        assert drawn == snapshot.read_text(), f"{snapshot.name} differs from:\n{drawn}"

    async def until(self, condition):
        deadline = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < deadline, f"gave up waiting ({self.app.failure!r}):\n{self.text}"
            await asyncio.sleep(0.01)

    async def sees(self, *texts):
        await self.until(lambda: all(text in self.text for text in texts))


@contextlib.asynccontextmanager
async def using(project, size=(80, 24), **options):
    link = await HostLink(JsonClient(LocalHost().connect("test")), SessionOptions(project, **options)).load_settings()
    async with AstridApp(link, run_controller).run_test(size=size) as pilot:
        yield User(pilot)
