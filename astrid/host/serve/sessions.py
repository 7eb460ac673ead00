"""The sessions that `astrid serve` hosts. Each has a host of its own, so a terminal can attach to it."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from weakref import WeakValueDictionary

from msgspec.structs import asdict

from astrid.host import sessions
from astrid.host.client import LocalHost
from astrid.plugins.interfaces import Server
from astrid.protocol.errors import SessionBusyError, UsageError
from astrid.protocol.requests import Client, ClientInfo, OpenSession, SessionOptions, SessionSummary
from astrid.runtime.options import ServedOptions
from astrid.runtime.session import Session


class ServedSessions:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._hosts: set[LocalHost] = set()
        self._resuming: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by session

    async def open(self, options: SessionOptions, name: str) -> Client:
        info = ClientInfo(name, os.urandom(6).hex())
        if options.resume and (client := await sessions.connect_remote(options.resume, info)):
            return client
        if not options.resume and (remote := await sessions.remote_sessions()) and remote.settings.serve:
            return await remote.open(options, info)
        try:
            return (await self._open_here(options, name))[1]
        except SessionBusyError:
            if options.resume and (client := await sessions.connect(options.resume, info)):
                return client
            raise

    async def connect(self, session_id: str, name: str) -> Client:
        """Following a session does not keep it open."""
        if client := await sessions.connect(session_id, ClientInfo(name, os.urandom(6).hex(), observer=True)):
            return client
        raise UsageError(f"Session {session_id} is not open.")

    async def live(self) -> list[SessionSummary]:
        return [summary for summary in await sessions.overview(limit=0) if summary.state != "closed"]

    @contextlib.asynccontextmanager
    async def session(self, options: SessionOptions, name: str) -> AsyncIterator[Session]:
        host, client = await self._open_here(options, name)
        try:
            assert host.loaded and host.loaded.session
            yield host.loaded.session
        finally:
            await client.close()

    async def close(self) -> None:
        await asyncio.gather(*(host.close() for host in self._hosts))

    async def _open_here(self, options: SessionOptions, name: str) -> tuple[LocalHost, Client]:
        async with self._resuming.setdefault(options.resume, asyncio.Lock()) if options.resume else asyncio.Lock():
            if not options.fork and (host := self._host_of(options.resume)):
                if host.loaded and host.loaded.is_open:
                    client = host.connect(name)
                    await client.attach(None, lambda _: None)  # from now on it keeps the session open
                    if host.loaded.is_open:
                        return host, client
                    await client.close()
                await host.close()  # it is closing, and holds the session's lease until it is done
            host = LocalHost(outlives_clients=True)
            client = host.connect(name)
            try:
                await client.request(OpenSession(ServedOptions(**asdict(options), server=self._server)))
            except BaseException:
                await host.close()
                raise
            self._hosts.add(host)
            self._server.spawn(self._drop_when_finished(host))
            return host, client

    def _host_of(self, session_id: str | None) -> LocalHost | None:
        for host in self._hosts:
            if host.loaded and host.loaded.session and host.loaded.session.id == session_id:
                return host
        return None

    async def _drop_when_finished(self, host: LocalHost) -> None:
        await host.finished()
        await host.close()
        self._hosts.discard(host)
