"""Starts the app. Its imports are late, so that the host can open the session while they load."""

import asyncio
import gc
import signal
from importlib import import_module
from typing import TYPE_CHECKING

from astrid.frontends.common import is_command
from astrid.frontends.tui.first_frame import COLOURS, FirstFrame, save_colours, write_to_terminal
from astrid.frontends.tui.link import HostLink
from astrid.protocol.requests import Client, SessionOptions

if TYPE_CHECKING:
    from astrid.frontends.tui.app import AstridApp


async def run_tui(client: Client, options: SessionOptions, prompt: str | None, pick_session: bool) -> int | str:
    """Returns the id of the session to show next, or else the exit code."""
    gc.disable()  # until the session is open: start-up makes many objects and little garbage
    link = HostLink(client, options)
    try:
        is_message = prompt and not (pick_session or is_command(prompt))
        link.open(prompt if is_message else None)
        await asyncio.to_thread(import_module, "astrid.frontends.tui.controller")  # the session opens meanwhile
        from astrid.frontends.tui.app import AstridApp
        from astrid.frontends.tui.controller import run_controller

        app = AstridApp(await link.load_settings(), run_controller)
        if pick_session:
            app.entered.put_nowait("/resume")
            app.dock.draft.insert(prompt or "")
        elif prompt and not is_message:
            app.entered.put_nowait(prompt)
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, app.exit, None, 128 + number)
        await app.run_async()
    finally:
        gc.enable()
        FirstFrame.close()
        await link.close()  # in case the screen ended before it took the session over
    if app.failure:
        raise app.failure
    await asyncio.to_thread(_save_colours, app)
    if link.farewell:
        write_to_terminal(link.farewell + "\n")
    return app.return_code or link.next_session or 0


def _save_colours(app: "AstridApp") -> None:
    """For the next launch's first frame, reduced to the colours that this terminal has."""
    from rich.color import Color
    from rich.console import COLOR_SYSTEMS

    system = COLOR_SYSTEMS[app.console.color_system or "standard"]
    codes = []
    for name in COLOURS:
        colour = Color.parse("default" if app.no_color else getattr(app.palette, name)).downgrade(system)
        codes.append(";".join(colour.get_ansi_codes(foreground=name not in ("background", "surface"))))
    save_colours(codes)
