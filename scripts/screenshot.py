"""Plays the demo and saves the manual's pictures. From the repository: python -m scripts.screenshot [FOLDER]"""

import asyncio
import os
import re
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from textual.pilot import Pilot

from astrid.frontends.common import follow
from astrid.frontends.demo import PROMPT, demo_project
from astrid.frontends.tui.app import AstridApp
from astrid.frontends.tui.controller import run_controller
from astrid.frontends.tui.link import HostLink
from astrid.host.client import LocalHost
from astrid.protocol.requests import OpenSession, SendMessage
from tests.support.model import ModelServer
from tests.support.model_script import Call, Request, Say

COLUMNS = 108
SETTLE_SECONDS = 1
# The dashboard's sessions, with the mode and commands of each: one ends, one asks and one is still at work.
TASKS = {
    "Write a README": ("guided", ("echo '# Split the bill' > README.md",)),
    "Rename dinner.py": ("safe", ("mv dinner.py guests.py",)),
    "Find the slow test": ("guided", ("sleep 30; python3 -B -m unittest -v",)),
}


async def wait_for(app: AstridApp, text: str) -> None:
    while text not in "".join(strip.text for strip in app.screen._compositor.render_strips()):
        await asyncio.sleep(0.05)


def picture(app: AstridApp) -> str:
    svg = app.export_screenshot(title="astrid", simplify=True)
    # No font is fetched. At this size the usual ones fill a cell exactly, so borders meet.
    svg = re.sub(r"\s*@font-face \{.*?\}", "", svg, flags=re.DOTALL)
    svg = svg.replace("Fira Code", "Menlo, DejaVu Sans Mono").replace("font-size: 20px", "font-size: 20.264px")
    return svg.replace("<svg ", '<svg xml:space="preserve" ', 1)


async def take(pilot: Pilot[Any], app: AstridApp, text: str, rows: int) -> str:
    await pilot.resize_terminal(COLUMNS, rows)
    await wait_for(app, text)
    await asyncio.sleep(SETTLE_SECONDS)
    return picture(app)


async def demo_pictures() -> dict[str, str]:
    """Takes the tutorial's steps, and fails if a screen that it describes does not come."""
    taken = {}
    with demo_project(watched=True) as (client, options):
        app = AstridApp(await HostLink(client, options).load_settings(), run_controller)
        async with app.run_test(size=(COLUMNS, 32)) as pilot, asyncio.timeout(90):
            app.entered.put_nowait(PROMPT)
            await wait_for(app, "Search split")  # three agents are at work, one inside another
            taken["agents"] = picture(app)
            taken["approval"] = await take(pilot, app, "Edit bill.py?", 26)
            await pilot.press("y")
            taken["receipt"] = await take(pilot, app, "Changed bill.py", 24)
            app.entered.put_nowait("/diff")
            await wait_for(app, "hunk 1/1")
            await pilot.press("down", "down", "c", *"Say who pays the extra cents.", "enter")
            taken["review"] = await take(pilot, app, "extra cents", 14)
            await pilot.press("q")
            await wait_for(app, "Changed bill.py")
            await pilot.press("ctrl+c", "escape", "escape")  # Ctrl+C clears the comment from the draft
            for question in ("Rewind to before", "Code and conversation"):
                await take(pilot, app, question, 20)
                await pilot.press("enter")
            taken["rewind"] = await take(pilot, app, "[x] restore", 22)
            await pilot.press("enter")
            await wait_for(app, "Rewound to before")
    return taken


def work_on_task(request: Request) -> Say:
    """The model of the dashboard's sessions. It runs the commands of its task, and then ends."""
    commands = next(commands for task, (_, commands) in TASKS.items() if task in request.user_text)
    return Say("Done.") if request.results else Say("", *(Call("bash", command=command) for command in commands))


async def dashboard_picture() -> str:
    """The demo's model opens no socket for the dashboard to ask, so these sessions use the tests' server."""
    with demo_project(watched=False) as (_, options), ModelServer(require_key=False) as server:
        server.respond = work_on_task
        flags: dict[str, Any] = {"model": "local/scripted", "providers": {"local": {"base_url": f"{server.url}/v1"}}}
        flags["prices"] = {"local/scripted": {"input": 3, "output": 15}}
        async with AsyncExitStack() as stack, asyncio.timeout(40):
            for task, (mode, _commands) in TASKS.items():
                client = LocalHost().connect("screenshot")
                stack.push_async_callback(client.close)
                await follow(client, lambda _: None)
                await client.request(OpenSession(replace(options, flags=flags | {"mode": mode})))
                await client.request(SendMessage(task))
            link = HostLink(LocalHost().connect("screenshot"), replace(options, flags=flags))
            app = AstridApp(await link.load_settings(), run_controller)
            async with app.run_test(size=(COLUMNS, 14)) as pilot:
                await take(pilot, app, "context", 14)
                await pilot.press("ctrl+t")
                return await take(pilot, app, "Changed README", 14)


async def pictures() -> dict[str, str]:
    os.environ.pop("NO_COLOR", None)
    return {"dashboard": await dashboard_picture()} | await demo_pictures()


if __name__ == "__main__":
    folder = Path(sys.argv[1] if sys.argv[1:] else "docs/pictures")
    for name, svg in asyncio.run(pictures()).items():
        (folder / f"{name}.svg").write_text(svg)
