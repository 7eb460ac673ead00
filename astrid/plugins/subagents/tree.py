"""The record of a session's sub-agents, their limits, and the queue in which they wait to run."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct, field

from astrid.config.settings import Count, Dollars, PluginSetting, Seconds, Section
from astrid.protocol.errors import UsageError
from astrid.protocol.events import MAIN, Activity, Entry, Outcome, Spawned, Spent
from astrid.protocol.messages import Notice, Reply, ToolResult, Usage
from astrid.protocol.wording import cost_of, counted, excerpt
from astrid.runtime.context import AgentContext, SessionContext
from astrid.runtime.conversation import Conversation
from astrid.runtime.gate import Gate
from astrid.runtime.timeline import current_timeline
from astrid.tools.tool import Arguments


class AgentSettings(Section, frozen=True):
    depth: Annotated[int, Meta(ge=0, le=20)] = 3  # Levels below the main agent. 0 turns sub-agents off.
    parallel: Count = 4  # Agents that run at once. The rest queue.
    timeout_seconds: Seconds = 300  # The time for one task, unless the model gives another. Waiting does not count.
    live: Count = 100  # Agents that have started and not yet ended.
    hops: Annotated[int, Meta(ge=0)] = 4  # Messages between resident agents that follow from one another.
    messages_per_hour: Count = 30  # Messages that a resident agent may send in an hour.
    message_usd: Dollars = 2  # The budget of a session that such a message starts.


AGENTS = PluginSetting("agents", AgentSettings)
CALLS_KEPT = 15
FINISHED_KEPT = 100  # records in memory. Older ones are read from the log when somebody asks


class Task(Arguments, frozen=True):
    """Hand a self-contained job to a sub-agent, and get its final answer. It sees none of this conversation, so put
    all that it needs in prompt. Tasks in one reply run side by side. With background you get its id at once, and its
    answer later as a notice."""

    description: Annotated[str, Meta(description="A few words")]
    prompt: str
    agent: Annotated[str, Meta(description="A named agent")] | None = None
    timeout_secs: Annotated[float, Meta(gt=0, le=86_400)] | None = None
    background: bool = False


def may_delegate(agent: AgentContext) -> bool:
    return len(agent.lineage) <= agent.session.settings.get(AGENTS).depth and agent.may_use("task")


class AgentRecord(Struct):
    """What is known of a sub-agent from its stored events, while it works and afterwards."""

    id: str
    spawned: Spawned
    started: float
    activity: Activity = "queued"
    usage: Usage = field(default_factory=Usage)  # its own and its sub-agents'
    last_text: str = ""
    calls: list[str] = field(default_factory=list)  # the latest
    outcome: Outcome | None = None
    ended: float | None = None

    @property
    def label(self) -> str:
        return f"{self.spawned.name} {self.id}"

    @property
    def state(self) -> str:
        return self.outcome.stop.replace("_", " ") if self.outcome else self.activity

    def apply(self, entry: Entry) -> None:
        match event := entry.event:
            case Reply() if event.text.strip() or not event.calls:
                self.last_text = event.text
            case ToolResult() if event.title:
                self.calls = [*self.calls, f"{excerpt(event.title, 100)} ({event.status})"][-CALLS_KEPT:]
            case Outcome():
                self.outcome, self.ended = event, entry.time

    def summary(self) -> str:
        seconds = (self.ended or time.time()) - self.started
        figures = f"{seconds:.0f} s, {counted(self.usage.tokens, 'token')}, {cost_of(self.usage)}"
        return f"{self.id} {self.spawned.name}: {self.spawned.task} ({self.state}, {figures})"

    def report(self) -> str:
        """Its answer, or how far it got."""
        if self.outcome and self.outcome.stop == "done":
            return self.last_text or "It ended without an answer."
        ending = f"Agent {self.id} did not finish. {self.outcome.reason}" if self.outcome else ""
        last_text = self.last_text and f"Its last words:\n{self.last_text}"
        calls = "\n".join(["Its latest calls:", *self.calls]) if self.calls else ""
        return "\n\n".join(filter(None, [ending, last_text, calls]))


def result_source(agent_id: str) -> str:
    return f"result of agent {agent_id}"


def _apply(records: dict[str, AgentRecord], entry: Entry) -> None:
    if isinstance(entry.event, Spawned):
        records[entry.agent] = AgentRecord(entry.agent, entry.event, entry.time or 0)
    record = records.get(entry.agent)
    if record:
        record.apply(entry)
    while record and isinstance(entry.event, Reply | Spent):
        record.usage += entry.event.usage
        record = records.get(record.spawned.parent_agent)


def _records(timeline: Iterable[Entry]) -> dict[str, AgentRecord]:
    records: dict[str, AgentRecord] = {}
    for entry in timeline:
        if entry.agent != MAIN:
            _apply(records, entry)
    return records


def _unread(records: Iterable[AgentRecord], timeline: list[Entry]) -> list[AgentRecord]:
    """The main agent's own background agents whose results it has not been given."""
    read = {entry.event.source for entry in timeline if isinstance(entry.event, Notice)}
    in_background = (it for it in records if it.spawned.background and it.spawned.parent_agent == MAIN)
    return [record for record in in_background if result_source(record.id) not in read]


def _highest_number(past: list[Entry]) -> int:
    """Of the main agent's own sub-agents, rewound ones too."""
    spawns = (entry for entry in past if isinstance(entry.event, Spawned) and entry.event.parent_agent == MAIN)
    return max((int(entry.agent) for entry in spawns), default=0)


def needed_entries(past: list[Entry], timeline: list[Entry]) -> Iterable[Entry]:
    """What `AgentTree.restore` reads: all of each unsettled branch of the tree, and the fate of the latest agent."""
    records, last = _records(timeline).values(), str(_highest_number(past))
    unsettled = [*(record for record in records if not record.outcome), *_unread(records, timeline)]
    branches = {record.id.partition(".")[0] for record in unsettled}
    results = set(map(result_source, [last, *branches]))
    for entry in past:
        if (
            entry.agent.partition(".")[0] in branches
            or (entry.agent == last and isinstance(entry.event, Spawned | Outcome))
            or (isinstance(entry.event, Notice) and entry.event.source in results)
        ):
            yield entry


class AgentTree:
    def __init__(self, session: SessionContext) -> None:
        self.records: dict[str, AgentRecord] = {}  # of those at work, and of those that ended last
        self.starting = 0  # being started, and not yet in `session.agents`
        self.queue: list[AgentContext] = []  # those that wait for a slot, oldest first
        self._session = session
        self._counts: Counter[str] = Counter()  # of each agent's children, rewound ones too, so no id is used twice
        self._finished: list[str] = []  # the ids of those in `records` that have ended, in that order
        self._has_all = True  # `records` lacks no agent

    def new_id(self, parent: AgentContext) -> str:
        self._counts[parent.id] += 1
        return f"{parent.id}.{self._counts[parent.id]}".removeprefix(f"{MAIN}.")

    def resolve_id(self, spelling: str, asker: AgentContext) -> str:
        """An agent's id from the ways that people and models write it: `1.2`, `#1.2`, `agent 1.2`, a unique name.

        A name that is not that of one agent at work stays as it is.
        """
        words = spelling.lower().replace("#", " ").strip(" .").split()
        word = words[-1] if words else ""
        word = word.removeprefix("agent").lstrip("-_") or word
        if word == "parent" and len(asker.lineage) > 1:
            return asker.lineage[-2].id
        at_work = (self.records[name] for name in self._session.agents if name != MAIN)
        named = [record.id for record in at_work if record.spawned.name.lower() == word]
        return named[0] if len(named) == 1 and word != MAIN and word not in self.records else word

    async def find(self, word: str) -> AgentRecord:
        """By what `resolve_id` has returned."""
        records = self.records if word in self.records else await self._all_records()
        if word in records:
            return records[word]
        named = [record for record in records.values() if record.spawned.name.lower() == word]
        if len(named) == 1:
            return named[0]
        raise UsageError(f"`{word}` names no one agent. The ids are: {', '.join([MAIN, *records])}.")

    async def live_agent(self, word: str) -> AgentContext:
        if word not in self._session.agents:
            record = await self.find(word)
            raise UsageError(f"Agent {record.id} has ended ({record.state}). Start a new task.")
        return self._session.agents[word]

    async def outline(self) -> list[tuple[str, str]]:
        """Each sub-agent's indentation and summary, after its parent's."""
        records = await self._all_records()
        ids = sorted(records, key=lambda agent_id: [int(part) for part in agent_id.split(".")])
        return [("  " * agent_id.count("."), records[agent_id].summary()) for agent_id in ids]

    def apply(self, entry: Entry) -> None:
        _apply(self.records, entry)

    def ended(self, agent_id: str) -> None:
        self._counts.pop(agent_id, None)
        self._finished.append(agent_id)
        if len(self._finished) > FINISHED_KEPT:
            del self.records[self._finished.pop(0)]
            self._has_all = False

    async def restore(self, past: list[Entry], timeline: list[Entry]) -> None:
        """End the agents that a kill cut off, and deliver the results that were never read."""
        main, self.records = self._session.agents[MAIN], _records(timeline)
        self._counts = Counter({MAIN: _highest_number(past)})
        for record in reversed([record for record in self.records.values() if not record.outcome]):
            conversation, own = Conversation(), [entry for entry in timeline if entry.agent == record.id]
            for entry in own:
                conversation.apply(entry.event)
            cut_off = Outcome("cancelled", record.usage, 0, 0, "astrid stopped while it was at work.")
            missing = conversation.missing_results(Gate(main).title)
            await self._session.events.record(record.id, *missing, cut_off, at=own[-1].time)
        for record in _unread(self.records.values(), timeline):
            worktree = record.spawned.worktree
            files = f"\n\nAny changes are in worktree {worktree}." if worktree else ""
            main.post(Notice(result_source(record.id), await main.fit(record.report() + files)), wake=False)
        # The timeline may hold only a part of the other agents' entries.
        self.records, self._finished, self._has_all = {}, [], not self._counts[MAIN]

    async def _all_records(self) -> dict[str, AgentRecord]:
        if self._has_all:
            return self.records
        entries = await self._session.log.read()
        return await asyncio.to_thread(lambda: _records(current_timeline(entries))) | self.records
