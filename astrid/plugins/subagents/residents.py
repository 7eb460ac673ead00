"""Resident agents under `astrid serve`: what each may know of the others, and the messages between them."""

import asyncio
import contextlib
import re
import time
from collections import defaultdict, deque
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from astrid.config.home import workspace_folder
from astrid.guard.action import Action, Output, Running
from astrid.plugins.interfaces import Server
from astrid.plugins.subagents.delivery import Deliveries, Message
from astrid.plugins.subagents.tree import AGENTS
from astrid.protocol.effects import Mode
from astrid.protocol.errors import ToolError
from astrid.protocol.events import MAIN, Outcome
from astrid.protocol.messages import Notice, UserMessage
from astrid.protocol.text import readable
from astrid.protocol.wording import duration, excerpt
from astrid.runtime.context import AgentContext, SessionContext
from astrid.runtime.options import AgentConfig
from astrid.util.files import write_atomically

HOUR = 3600
RESULT_CHARACTERS = 2000
# A message's source. The hop count and the way back are read from the log, so a resume or a wake-up resets neither.
_SOURCE = re.compile(r"resident agent (?P<name>\S+), session (?P<session>\S+), hop (?P<hop>\d+)")


class Resident(NamedTuple):
    config: AgentConfig
    workspace: Path

    def result_file(self, home: Path) -> Path:
        return workspace_folder(home, self.workspace) / "residents" / f"{self.config.name}.txt"

    def describe(self, home: Path, characters: int) -> str:
        """Blocks."""
        beat, result = self.config.heartbeat, "none yet"
        with contextlib.suppress(FileNotFoundError):
            result = excerpt(readable(self.result_file(home).read_bytes()), characters)
        heartbeat = f"every {duration(beat.seconds)}: {excerpt(beat.prompt, characters)}" if beat else "none"
        about = excerpt(self.config.description, characters)
        return f"{self.config.name}: {about}\n  heartbeat: {heartbeat}\n  last result: {result}"


class _Traffic:
    def __init__(self, _: Server) -> None:
        self.sent: dict[str, deque[float]] = defaultdict(deque)  # by sender, the times of its latest messages


class _Started:
    def __init__(self, _: SessionContext) -> None:
        self.sessions: dict[tuple[str, Mode], str] = {}  # that this one's messages began, by agent and sender's mode


class Residents:
    """The residents as one session sees them."""

    def __init__(self, session: SessionContext, server: Server) -> None:
        self._session, self._server, self._limits = session, server, session.settings.get(AGENTS)
        everyone = [Resident(it, root) for root, agents in server.residents.items() for it in agents.values()]
        self.by_name = {it.config.name: it for it in reversed(everyone)}  # the server's own folder wins a name
        config = session.agents[MAIN].config
        selves = [it for it in everyone if config and it.config.source == config.source]
        self._own = selves[0] if selves else None

    @property
    def visible(self) -> dict[str, Resident]:
        """The session's own agent, and its peers."""
        peers = {name: it for name, it in sorted(self.by_name.items()) if not self._refusal(it)}
        return {self._own.config.name: self._own} | peers if self._own else {}

    def listing(self) -> list[str]:
        """Blocks."""
        rows = [resident.describe(self._session.home, 200) for resident in self.visible.values()]
        return ["Resident agents (you first, then the peers that send_message reaches):", *rows] if rows else []

    def status(self, name: str) -> Action:
        if not (resident := self.visible.get(name)):
            raise ToolError(self._refusal(self.by_name[name]))

        async def run(_: Running) -> Output:
            return Output(await asyncio.to_thread(resident.describe, self._session.home, RESULT_CHARACTERS))

        return Action(f"agent {name}", (), run, ordered=True)

    async def record(self, outcome: Outcome, answer: str) -> None:
        if self._own:
            when, said = datetime.now().astimezone(), outcome.reason or answer
            text = f"{outcome.stop.replace('_', ' ')} at {when:%Y-%m-%d %H:%M %Z} (session {self._session.id}): {said}"
            data = excerpt(self._session.clean(text), RESULT_CHARACTERS).encode()
            try:
                await asyncio.to_thread(write_atomically, self._own.result_file(self._session.home), data, 0o600)
            except OSError as error:
                self._server.log(f"Cannot keep the result of agent {self._own.config.name}: {error}.")

    def send(self, agent: AgentContext, name: str, text: str) -> Action:
        if agent.parent:
            raise ToolError("Only the main agent can message a resident agent. Put it in your answer instead.")
        if refusal := self._refusal(self.by_name[name]):
            raise ToolError(refusal)
        if not text.strip():
            raise ToolError("The message is empty. Say what the agent should know.")

        async def run(_: Running) -> Output:
            assert self._own
            sender, started = self._own.config.name, self._session.state(_Started).sessions
            hop, waiting = await self._received(name)
            if hop >= self._limits.hops:
                raise ToolError(f"Not sent: this exchange is at its limit of {hop} hops (agents.hops). End it here.")
            self._count(sender)
            source = f"resident agent {sender}, session {self._session.id}, hop {hop + 1}"
            deliveries, resume = self._server.state(Deliveries), waiting or started.get((name, agent.mode))
            message = Message(name, Notice(source, await agent.fit(text)), agent.mode, resume)
            started[name, agent.mode] = session_id = await deliveries.send(self._session, message)
            self._server.log(f"Agent {sender} sent hop {hop + 1} to agent {name} (session {session_id}).")
            return Output(f"Sent to agent {name}. A reply will come as a notice, even after your turn; do not wait.")

        return Action(f"to agent {name}", (), run, ordered=True)

    def _refusal(self, other: Resident) -> str:
        """Each must name the other, so that neither can be reached, or read, without its own file's consent."""
        if not (own := self._own):
            return "Only a resident agent can reach another, and you are none."
        if other.config.name == own.config.name:
            return "That is your own name."
        for one, named in ((own.config, other.config.name), (other.config, own.config.name)):
            if not any(fnmatchcase(named, pattern) for pattern in one.peers):
                return f"{named} is not among the `peers` of {one.name}. Only the user can add it."
        return ""

    async def _received(self, name: str) -> tuple[int, str | None]:
        """The most hops of any message since the user last spoke, and the session of this agent's latest message."""
        hop, waiting = 0, None
        for entry in await self._session.log.read():
            if isinstance(entry.event, UserMessage) and entry.agent == MAIN:
                hop = 0
            elif isinstance(entry.event, Notice) and (message := _SOURCE.fullmatch(entry.event.source)):
                hop = max(hop, int(message["hop"]))
                waiting = message["session"] if message["name"] == name else waiting
        return hop, waiting

    def _count(self, sender: str) -> None:
        sent, now = self._server.state(_Traffic).sent[sender], time.monotonic()
        while sent and sent[0] <= now - HOUR:
            sent.popleft()
        if len(sent) >= (most := self._limits.messages_per_hour):
            raise ToolError(f"Not sent: you have sent {most} messages within an hour (agents.messages_per_hour).")
        sent.append(now)
