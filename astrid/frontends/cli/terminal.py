"""Runs a front end in a terminal, on a session that it opens or on one that is open elsewhere."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from astrid.frontends.common import follow, post, submit
from astrid.host.client import may_run_elsewhere
from astrid.host.process import HostProcess
from astrid.protocol import requests
from astrid.protocol.dialogs import Dialog
from astrid.protocol.errors import AstridError, UsageError
from astrid.protocol.events import MAIN, Entry, Outcome, Remark
from astrid.protocol.messages import UserMessage
from astrid.protocol.requests import Client, ClientInfo, SessionOptions
from astrid.protocol.updates import SessionState, Snapshot, Update
from astrid.util.console import complain, say
from astrid.util.console import workspace as current_folder


class Terminal:
    """Making one forks, so do that before any thread starts."""

    def __init__(self, plain: bool) -> None:
        self._plain = plain
        self._about = ClientInfo("terminal", os.urandom(6).hex(), history="all" if plain else "recent")
        self._hosts = HostProcess(self._about)

    def run(self, work: Callable[[], Awaitable[int]]) -> int:
        async def main() -> int:
            try:
                return await work()
            finally:
                await self._hosts.close()

        return asyncio.run(main())

    async def chat(self, options: SessionOptions, prompt: str | None, pick_session: bool = False) -> int:
        """Show the session that the options name, and then each one that the user goes on to."""
        ending = await self._show(options, prompt, pick_session)
        return await self.attach(ending, options.denials) if isinstance(ending, str) else ending

    async def attach(self, session: str, flags: dict[str, Any] | None = None) -> int:
        """By the start of its id, from any folder. A closed one is resumed, with the flags."""
        from astrid.host import sessions

        ending: int | str = session
        while isinstance(ending, str):
            info = await sessions.find(ending)
            if client := await sessions.connect_remote(info.id, self._about):
                here = SessionOptions(current_folder(), resume=info.id, interactive=True)
                ending = await self._show_with(client, here, None, False)
            else:
                ending = await self._show(await self._options_for(info.id, flags or {}), None, False)
        return ending

    async def dashboard(self, workspace: Path) -> int:
        from astrid.frontends.tui.dashboard.app import run_dashboard

        ending = await run_dashboard(workspace)
        return await self.attach(ending) if isinstance(ending, str) else ending

    async def _show(self, options: SessionOptions, prompt: str | None, pick_session: bool) -> int | str:
        """If the session is open elsewhere, attach to it."""
        client, options = await self._attached(options) or (await self._hosts.connect(), options)
        return await self._show_with(client, options, prompt, pick_session)

    async def _show_with(
        self, client: Client, options: SessionOptions, prompt: str | None, pick_session: bool
    ) -> int | str:
        try:
            return await show(client, options, prompt, self._plain, pick_session)
        finally:
            for note in await client.close():
                complain(note)

    async def _options_for(self, session: str, flags: dict[str, Any]) -> SessionOptions:
        """The flags apply only if it is closed."""
        from astrid.host import sessions

        info = await sessions.find(session)
        if not await asyncio.to_thread(os.path.isdir, info.workspace):
            raise UsageError(f"{info.workspace} no longer exists. `astrid sessions show {info.id}` prints the session.")
        options = SessionOptions(Path(info.workspace), resume=info.id, interactive=True)
        return options if await self._is_open(options) else await _as_detached(replace(options, flags=flags))

    async def start_detached(self, options: SessionOptions, prompt: str) -> int:
        """Print the session's id once its first message is stored, and leave it running."""
        client, ids = await self._hosts.connect(), list[str]()
        stored: asyncio.Future[UserMessage | Outcome] = asyncio.Future()  # whichever comes first

        def on_update(update: Update) -> None:
            match update:
                case Snapshot(session=SessionState(id=session_id)):
                    ids.append(session_id)
                case Entry(Remark(text)):
                    complain(text)
                case Entry(UserMessage() | Outcome() as event, agent) if agent == MAIN and not stored.done():
                    stored.set_result(event)
                case _ if isinstance(update, Dialog):
                    post(client, requests.Respond(update.id, None))

        try:
            await follow(client, on_update)
            await client.request(requests.OpenSession(await _as_detached(options)))
            await submit(client, prompt, (), lambda _: None)
            if (await client.request(requests.Describe())).state == "idle" and not stored.done():
                raise UsageError("That command starts no work, so there is nothing to detach. Use --print.")
            await client.request(requests.Activate())
            if isinstance(first := await stored, Outcome) and first.stop == "error":
                raise AstridError(first.reason)
            await client.request(requests.Leave("detach"))
        finally:
            await client.close()
        say(ids[-1])
        return 0

    async def _is_open(self, options: SessionOptions) -> bool:
        from astrid.host import sessions

        if client := await sessions.connect(options.resume or "", sessions.observer("attach")):
            await client.close()
        return bool(client)

    async def _attached(self, options: SessionOptions) -> tuple[Client, SessionOptions] | None:
        if options.fork or not (options.resume or options.latest) or not await asyncio.to_thread(may_run_elsewhere):
            return None
        from astrid.host import sessions

        await sessions.refuse_if_moved(options)
        if not (info := await sessions.find_open(options.workspace, options.resume)):
            return None
        if not (client := await sessions.connect(info.id, self._about)):
            return None
        if options != SessionOptions(
            options.workspace,
            resume=options.resume,
            latest=options.latest,
            trust=options.trust,
            interactive=options.interactive,
        ):
            await client.close()
            raise UsageError(
                f"Session {info.id} is running, so other flags cannot apply to it. "
                "Leave them out to attach, or add --fork to go on in a copy."
            )
        return client, replace(options, workspace=Path(info.workspace))


async def show(
    client: Client, options: SessionOptions, prompt: str | None, plain: bool, pick_session: bool
) -> int | str:
    """Returns the id of the session to show next, or else the exit code."""
    if plain:
        from astrid.frontends.plain.chat import run_plain

        return await run_plain(client, options, prompt, pick_session)
    from astrid.frontends.tui.launch import run_tui

    return await run_tui(client, options, prompt, pick_session)


async def _as_detached(options: SessionOptions) -> SessionOptions:
    """A session that closed itself goes on under the rules that it was detached with, and any new ones."""
    if not options.resume:
        return options
    from astrid.host import sessions

    await sessions.refuse_if_moved(options)
    kept = await asyncio.to_thread(sessions.detached_flags, (await sessions.find(options.resume, options.workspace)).id)
    old, new = kept.get("permissions", {}), options.flags.get("permissions", {})
    rules = {verdict: [*old.get(verdict, ()), *new.get(verdict, ())] for verdict in old | new}
    return replace(options, flags=kept | options.flags | ({"permissions": rules} if rules else {}))
