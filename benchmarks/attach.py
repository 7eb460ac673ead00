"""Random attaches, detaches and kills of clients, while a detached session runs commands, jobs and sub-agents.

python -m benchmarks.attach SEED ACTIONS
"""

import asyncio
import contextlib
import os
import random
import signal
import sys
import time
from collections import Counter
from unittest.mock import patch

from astrid.config.home import astrid_home
from astrid.host import sessions, wire
from astrid.host.address import Address, listening
from astrid.protocol import requests
from astrid.protocol.errors import DisconnectedError
from astrid.protocol.events import MAIN, Answer, Approval, Delta, Entry, Outcome, Spawned
from astrid.protocol.messages import Reply, ToolResult
from astrid.protocol.updates import Cursor, Disconnected
from benchmarks.scratch import processes_in, scratch
from tests.support.model import Call, Say
from tests.support.terminal import Terminal

ACTIONS_IN_A_SESSION = 25
CLIENTS = 4


class Model:
    """Keeps the main agent at work until `enough` is set. Each write needs an approval."""

    def __init__(self):
        self.steps, self.enough = 0, False

    def __call__(self, request):
        if request.user_text.startswith("child"):
            return Say("Found.", pace=0.005) if request.results else Say("", Call("read_file", file_path="notes.txt"))
        if self.enough:
            return Say("Finished.")
        self.steps += 1
        calls = (
            Call("write_file", file_path=f"{os.urandom(6).hex()}.txt", content="x"),
            Call("bash", command="for n in 1 2 3; do echo $n; sleep 0.02; done"),
            Call("task", description="look", prompt="child"),
            Call("bash", command="sleep 0.5", background=True),
        )
        return Say(f"This is step {self.steps} of the work.", calls[self.steps % len(calls)], chunk=3, pace=0.005)


class Follower:
    """Keeps what it has been sent over all its connections, and comes back with a cursor."""

    def __init__(self, session, faults):
        self.session, self.faults = session, faults
        self.client, self.entries, self._streamed = None, [], ""

    async def attach(self):
        self.client = await sessions.connect(self.session, requests.ClientInfo("follower", ""))
        after = Cursor(self.session, self.entries[-1].id) if self.entries else None
        snapshot, self._streamed = await self.client.attach(after, self.hear), ""
        if after and not snapshot.continues:
            self.faults.append("a cursor was not taken")
        self.entries += snapshot.entries
        for update in (*snapshot.in_progress, *snapshot.asked):
            self.hear(update)

    def hear(self, update):
        if not isinstance(update, Entry):
            return
        if update.id:
            self.entries.append(update)
        if update.agent == MAIN and isinstance(update.event, Delta) and update.event.kind == "text":
            self._streamed += update.event.text
        elif update.agent == MAIN and isinstance(update.event, Reply):
            if self._streamed != update.event.text:
                self.faults.append(f"{update.event.text!r} was streamed as {self._streamed!r}")
            self._streamed = ""

    async def leave(self, how):
        client, self.client = self.client, None
        await client.request(requests.Leave(how))
        await client.close()


def die_mid_line(session, chance):
    """To the host, this is a client that was killed while it wrote."""
    connection, token = Address(astrid_home(), session).connect()
    attach = wire.encode(wire.Call(1, wire.Raw(wire.encode(wire.Attach(None)))))
    lines = b"\n".join([wire.hello(token, requests.ClientInfo("dying", "")), attach, attach])
    with connection:
        connection.sendall(lines[: chance.randrange(len(lines))])


def visit(session, project, how):
    with Terminal("attach", session, cwd=project) as terminal:
        terminal.wait_for("of the work")
        if how == "hangup":
            terminal.hang_up()
        else:
            terminal.process.send_signal(signal.SIGKILL)
        terminal.wait_for_exit()


async def approve_all(session):
    """An observer, so it is not what keeps the session open."""
    client, updates = await sessions.connect(session, sessions.observer("approver")), asyncio.Queue()
    for entry in (await client.attach(None, updates.put_nowait)).asked:
        updates.put_nowait(entry)
    with contextlib.suppress(DisconnectedError):
        while not isinstance(update := await updates.get(), Disconnected):
            if isinstance(update, Entry) and isinstance(update.event, Approval):
                await asyncio.sleep(0.05)  # so that some clients attach while it is open
                await client.request(requests.Respond(update.event.id, Answer("once")))
    await client.close()


async def one_session(project, server, chance, actions, counts, terminals=0.12):
    """Returns the faults. It runs in this process's environment."""
    faults, server.respond = [], (model := Model())
    (project / "notes.txt").write_text("notes\n")
    session = await sessions.start_detached(project, "work")
    approving = asyncio.create_task(approve_all(session))
    followers = [Follower(session, faults) for _ in range(CLIENTS)]
    for _ in range(actions):
        await asyncio.sleep(chance.uniform(0, 0.1))
        follower, draw = chance.choice(followers), chance.random()
        if draw < terminals:
            action = f"terminal {(how := chance.choice(['hangup', 'kill']))}"
            await asyncio.to_thread(visit, session, project, how)
        elif draw < 0.25:
            action = "death mid-line"
            die_mid_line(session, chance)
        elif follower.client:
            await follower.leave(action := chance.choice(["detach", "quit", "hangup"]))
        else:
            action = "attach"
            await follower.attach()
        counts[action] += 1
    for follower in followers:
        if not follower.client:
            await follower.attach()
    model.enough = True
    await followers[0].client.request(requests.WaitForTurn())
    started = processes_in(project)
    for follower in followers:
        await follower.leave("detach")
    await asyncio.wait_for(approving, 60)  # until the session has closed itself

    stored = await sessions.stored_entries(await sessions.find(session))
    events = [entry.event for entry in stored]
    counts.update(events=len(events), agents=sum(isinstance(event, Spawned) for event in events))
    ended = next(at for at, entry in enumerate(stored) if entry.agent == MAIN and isinstance(entry.event, Outcome))
    for got in (follower.entries for follower in followers):
        if len(got) <= ended or got != stored[: len(got)]:  # a job may end after they have left
            faults.append(f"a client got {[entry.id for entry in got]} of {[entry.id for entry in stored]}")
    faults += [repr(event) for event in events if isinstance(event, ToolResult) and event.status != "ok"]
    faults += [repr(event) for event in events if isinstance(event, Outcome) and event.stop != "done"]
    deadline = time.monotonic() + 15
    while (left := processes_in(project, started)) and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    return faults + [f"left behind: {it}" for it in (*left, *listening(astrid_home()))]


def main(seed, actions):
    chance, counts, faults = random.Random(seed), Counter(), []
    with scratch() as place, patch.dict(os.environ, place.environment, clear=True):
        for done in range(0, actions, ACTIONS_IN_A_SESSION):
            some = min(ACTIONS_IN_A_SESSION, actions - done)
            faults += asyncio.run(one_session(place.project, place.server, chance, some, counts))
    print(*faults, dict(counts), f"{len(faults)} faults", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
