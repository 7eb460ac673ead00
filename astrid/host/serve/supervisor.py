"""Keeps the work of `astrid serve` running, and in step with the files that describe it."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from astrid import plugins
from astrid.host.file_watch import FileWatch
from astrid.host.serve.sessions import ServedSessions
from astrid.host.serve.state import ServedState, read_state, state_files
from astrid.plugins.interfaces import Server
from astrid.protocol.errors import AstridError
from astrid.protocol.events import Entry, Remark
from astrid.protocol.requests import SessionOptions
from astrid.runtime.context import SessionContext
from astrid.runtime.options import AgentConfig, Options
from astrid.runtime.session import Session

FIRST_RESTART_SECONDS = 1
LONGEST_RESTART_SECONDS = 300


class _Running(NamedTuple):
    subject: object  # a reload that brings an equal one leaves the task alone
    task: asyncio.Task[None]


class Supervisor(Server):
    def __init__(self, folder: Path, write: Callable[[str], None]) -> None:
        super().__init__()
        self._folder, self._write = folder, write
        self._applied = ServedState()
        self._known = {folder}  # every workspace that the files have named
        self._sessions = ServedSessions(self)
        self._running: dict[str, _Running] = {}
        self._background: set[asyncio.Task[None]] = set()
        self._workspaces: dict[Path, Session] = {}  # each has no conversation, and runs the plugins' background work

    @property
    def user_config(self) -> str:
        return self._applied.user_config

    @property
    def agents(self) -> Mapping[Path, dict[str, AgentConfig]]:
        return self._applied.agents

    @property
    def residents(self) -> Mapping[Path, dict[str, AgentConfig]]:
        return self._applied.residents

    def log(self, line: str) -> None:
        self._write(self._applied.redactor.redact(line))

    def session(self, options: SessionOptions, name: str) -> contextlib.AbstractAsyncContextManager[Session]:
        return self._sessions.session(options, name)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._background.add(task := asyncio.create_task(work))
        task.add_done_callback(self._background.discard)

    async def run(self) -> None:
        """Until cancelled. Raises `UsageError` if the settings have a fault at the start."""
        try:
            while True:
                watched = set(self._known)
                with await asyncio.to_thread(FileWatch, state_files(watched)) as files:  # first, so none is missed
                    await self._reload()
                    if self._known == watched:
                        await files.changed()
        finally:
            await _stop([*(running.task for running in self._running.values()), *self._background])
            await self._sessions.close()

    async def _reload(self) -> None:
        old = self._applied
        try:
            new = await asyncio.to_thread(read_state, self._folder, old, self._known)
        except Exception as error:
            if not old.agents:
                raise
            faults = [_cause(error)]
        else:
            # A file that was bad at the start does not hold up changes to the others.
            if not (faults := [fault for fault in new.faults if old.agents and fault not in old.faults]):
                await self._apply(new)
        for fault in dict.fromkeys(faults):
            self.log(f"{fault} Nothing was changed: the last good state stays in use.")

    async def _apply(self, new: ServedState) -> None:
        old, self._applied = self._applied, new
        for line in _news(old, new):
            self.log(line)
        wanted: dict[str, tuple[object, Callable[[], Awaitable[None]]]] = {
            f"workspace {root}": (root, partial(self._serve_workspace, root)) for root in new.agents
        }
        for name, service in new.services.items():
            wanted[name] = service, partial(service.run, self._sessions, partial(self._log_for, name))
        stale = [name for name, it in self._running.items() if name not in wanted or wanted[name][0] != it.subject]
        await _stop([self._running[name].task for name in stale])  # before its successor takes its files and account
        for name in stale:
            del self._running[name]
            self.log(f"Stopped {name}.")
        for name, (subject, work) in wanted.items():
            if name not in self._running:
                self._running[name] = _Running(subject, asyncio.create_task(self._keep_running(name, work)))
                self.log(f"Serving {name}.")
        for session in self._workspaces.values():
            session.changed()

    async def _keep_running(self, name: str, work: Callable[[], Awaitable[None]]) -> None:
        """One failure never stops the rest. What failed starts again, more slowly each time."""
        pause: float = FIRST_RESTART_SECONDS
        while True:
            started = time.monotonic()
            try:
                await work()
                return
            except Exception as error:
                cause = _cause(error)
            if (task := asyncio.current_task()) and task.cancelling():  # it failed while it was being stopped
                self._log_for(name, cause)
                return
            if time.monotonic() - started > LONGEST_RESTART_SECONDS:
                pause = FIRST_RESTART_SECONDS
            self._log_for(name, f"{cause} It starts again in {pause:g} s.")
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_RESTART_SECONDS)

    async def _serve_workspace(self, root: Path) -> None:
        session = await Session.open(Options(root, offline=True, attended=False, server=self), plugins.load())
        try:
            self._workspaces[root] = session
            session.events.subscribe(partial(self._log_remark, session))
            await session.serve()
        finally:
            del self._workspaces[root]
            await session.close()

    def _log_remark(self, session: SessionContext, entry: Entry) -> None:
        if isinstance(entry.event, Remark) and entry.event.text not in session.config.warnings:
            self._log_for(str(session.options.workspace), entry.event.text)

    def _log_for(self, name: str, line: str) -> None:
        self.log(f"{name}: {line}")


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, AstridError | OSError) else f"Internal error: {error!r}."


async def _stop(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        if not task.cancelling():
            task.cancel()
    if tasks:
        await asyncio.wait(tasks)


def _news(old: ServedState, new: ServedState) -> list[str]:
    """What the log should say of a change."""
    lines = [f"{fault} It is left out." for fault in dict.fromkeys(new.faults) if fault not in old.faults]
    lines += [warning for warning in new.warnings if warning not in old.warnings]
    if old.agents and old.user_config != new.user_config:
        lines.append("Applied the change to config.toml.")
    before, after = (
        {f"agent {name} in {root}": agent for root, agents in state.residents.items() for name, agent in agents.items()}
        for state in (old, new)
    )
    lines += [f"Removed {name}." for name in before if name not in after]
    changed = (name for name, agent in after.items() if before.get(name) != agent)
    return lines + [f"{'Changed' if name in before else 'Added'} {name}." for name in changed]
