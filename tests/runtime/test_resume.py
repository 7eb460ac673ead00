"""A resume from a bookmark gives the same session as one that reads the whole log."""

import random
import sqlite3
from contextlib import closing

import pytest
from msgspec.structs import replace

from astrid.host.cluster.log import local_entries, store_locally
from astrid.plugins.subagents.tree import AgentTree, result_source
from astrid.protocol.events import MAIN, Choices, Goal, Granted, Outcome, Revoked, Rewound, Spawned, Spent
from astrid.protocol.messages import (
    Exit,
    FileVersion,
    Notice,
    Plan,
    Prefix,
    Reply,
    Text,
    Todo,
    Todos,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
)
from astrid.runtime.plugin import Plugin
from astrid.storage.database import Database
from tests.conftest import MODELS
from tests.support.model import Call, Say

MODEL = MODELS["anthropic"]


@pytest.fixture(autouse=True)
def short_stretches(monkeypatch):
    monkeypatch.setattr("astrid.runtime.past.BOOKMARK_EVERY", 8)
    monkeypatch.setattr("astrid.runtime.recent.RECENT_ENTRIES", 3)


class RandomSession:
    """Stores events of every kind in an open session, as its agents and its user would."""

    def __init__(self, session, seed):
        self.session, self.random, self.keys = session, random.Random(seed), []
        self._at_work, self._unreported, self._heads = [], [], []
        self._count = 0
        self._root = session.workspace.root

    async def step(self):
        self._count += 1
        pick, number, record = self.random.choice, self._count, self.session.record
        rule = (pick(["bash(make)", "bash(npm test)", "bash(ls)"]),)
        match self.random.randrange(18):
            case 0 | 1:
                self.keys.append(f"key {number}")
                await record(UserMessage(f"message {number}", key=self.keys[-1]))
            case 2 | 3 | 4:
                await record(self._reply(), Prefix(MODEL, f"Root: {self._root}", (), (UserMessage(f"sum {number}"),)))
            case 5:
                await record(pick([Granted(rule), Granted((*rule, "bash(pwd)")), Revoked(rule)]))
            case 6:
                await record(pick([Goal((f"check {number}",)), Goal(), Choices(MODEL, pick(["guided", "plan"]))]))
            case 7:
                await record(
                    Notice("plan approval", pick(["Go on.", f"Go on.\n\nplan {number}"]), kind="plan_approval")
                )
            case 8:
                await record(Spent("compaction", self._usage()))
                self._root = pick([self._root, self.session.workspace.root, f"/moved/{number}"])
            case 9 | 10 | 11:
                await self._sub_agent_step()
            case 12 if self._heads and not self._at_work and self.random.random() < 0.4:
                head = self.session.events.head(MAIN)
                await self.session.move_head(pick([*self._heads, *self._heads[-3:] * 9, None]), Rewound("back", head))
                self._unreported = []
            case _:
                await self.call(MAIN)
        self._heads += filter(None, [self.session.events.head(MAIN)])

    async def call(self, agent, answered=True):
        pick, number = self.random.choice, self._count
        call = ToolCall(f"call_{number}", "bash", "{}")
        details = pick(
            [None, Exit(0), Exit(0, f"{self._root}/{number}"), Todos((Todo(f"do {number}"),)), Plan(call.id)]
        )
        seen = (FileVersion(f"/file/{self.random.randrange(9)}", str(number)),)
        result = ToolResult(call.id, "ok", "output", call.id, details, seen=seen)
        await self.session.events.record(agent, self._reply(call), *[result] * answered)

    async def _sub_agent_step(self):
        events, agent = self.session.events, self.random.choice([MAIN, *self._at_work, *self._at_work])
        if self._unreported and self.random.random() < 0.7:
            await self.session.record(Notice(result_source(self._unreported.pop()), "its answer"))
        elif agent == MAIN or self.random.random() < 0.15:
            child = f"{agent}.{self._count}".removeprefix(f"{MAIN}.")
            spawned = Spawned(agent, "call", "agent", "task", MODEL, background=self.random.random() < 0.6)
            await events.record_under(child, events.head(agent), spawned)
            self._at_work.append(child)
        elif self.random.random() < 0.2 or any(other.startswith(f"{agent}.") for other in self._at_work):
            await self.call(agent)
        else:
            await events.record(agent, self._reply(), Outcome("done", Usage(), 0, 1))
            self._at_work.remove(agent)
            self._unreported.append(agent)

    def _reply(self, *calls):
        return Reply((Text(f"reply {self._count}"), *calls), "end", self._usage())

    def _usage(self):
        return Usage(self._count, 2, cost_usd=None if self.random.random() < 0.01 else self._count / 64)


async def state_of(driver, keys):
    session = driver.session
    main, tree, transcript = session.main, session.state(AgentTree), await session.transcript()
    recent = list(session.recent.entries)
    assert recent == (transcript if session.recent.is_whole else transcript[-len(recent) :])
    session.grants.refresh()
    for key in keys:
        session.send("a repeat, which is dropped", key=key, queue=True)
    conversation = main.conversation
    return {
        "status": replace(session.status, sandbox="", confinement=None, context_window=None, callsign="", busy_since=0),
        "history": (conversation.history.prefix, conversation.history.messages, conversation.choices),
        "files": (main.tool_context.seen, main.tool_context.cwd),
        "turn": (session.turn, session.events.head(MAIN)),
        "spending": (session.spending.priced_usd, session.spending.usd_of(MAIN)),
        "grants": session.grants.active,
        "mail": main.mailbox,
        "plan": await driver.command("/plan"),
        "carried": [item for plugin in session.plugins(Plugin) for item in await plugin.carry_over(main, 10)],
        "agents": (await tree.outline(), tree.new_id(main)),
        "transcript": [(entry.event, entry.agent, entry.parent) for entry in transcript],
    }


@pytest.mark.parametrize("seed", range(4))
async def test_a_random_session_resumes_as_if_all_of_it_were_replayed(start, monkeypatch, seed):
    live = (await start(model=MODEL)).session
    writer, shortened = RandomSession(live, seed), False
    for last in (False, True):
        for _ in range(70):
            await writer.step()
        if last:
            await writer.call(MAIN, answered=False)
        fast = await start(resume=live.id, fork=True)
        shortened |= not fast.session.recent.is_whole
        with monkeypatch.context() as patch:
            patch.setattr("astrid.runtime.past.__version__", "one that trusts no bookmark so far")
            whole = await start(resume=live.id, fork=True)
        assert whole.session.recent.is_whole
        assert (fast.session.status.usage, fast.session.turn) == (live.status.usage, live.turn)
        assert fast.session.main.tool_context.seen == live.main.tool_context.seen
        assert await state_of(fast, writer.keys) == await state_of(whole, writer.keys)
    assert shortened


@pytest.fixture
async def compacted(start, server):
    """The id of a closed session whose first messages lie before its bookmark."""
    server.respond = lambda _: Say("done")
    driver = await start(model=MODEL)
    for number in range(6):
        await driver.turn(f"message {number}")
    await driver.session.record(Prefix(MODEL, "", (), (UserMessage("summary"),)))
    for number in range(6, 12):
        await driver.turn(f"message {number}")
    await driver.session.close()
    return driver.session.id


def change_database(home, statement):
    with closing(sqlite3.connect(home / ".astrid/astrid.db")) as db, db:
        assert db.execute(statement).rowcount == 1


async def test_old_messages_are_not_read(compacted, start, home, server):
    change_database(home, "UPDATE events SET body = x'00' WHERE CAST(body AS TEXT) LIKE '%message 1\"%'")
    assert (await (await start(resume=compacted)).turn()).stop == "done"
    assert "message 11" in server.requests[-1].user_text and not list(home.glob(".astrid/astrid.damaged*"))


async def test_a_damaged_bookmark_is_passed_over(compacted, start, home):
    change_database(home, "UPDATE bookmarks SET body = x'00'")
    assert (await start(resume=compacted)).session.recent.is_whole


async def test_a_salvage_drops_the_bookmark(compacted, start, home):
    change_database(home, "UPDATE events SET body = x'00' WHERE CAST(body AS TEXT) LIKE '%message 11\"%'")
    session = (await start(resume=compacted)).session
    assert session.recent.is_whole and list(session.recent.entries) == await session.transcript()
    assert list(home.glob(".astrid/astrid.damaged*"))


async def test_entries_from_the_cluster_replace_the_bookmark_too(compacted, start, home, project):
    async with Database(home / ".astrid") as database:
        await store_locally(database, compacted, project, await local_entries(database, compacted, project))
    assert (await start(resume=compacted)).session.recent.is_whole


async def test_a_rewind_to_before_the_bookmark_holds_after_a_resume(compacted, start, server):
    driver = await start(resume=compacted)
    third = next(it for it in await driver.session.transcript() if it.event == UserMessage("message 2"))
    await driver.session.move_head(third.parent, Rewound("back", driver.session.events.head(MAIN)))
    await driver.session.close()
    await (await start(resume=compacted)).turn("again")
    said = server.requests[-1].user_text
    assert "message 1" in said and "message 2" not in said and "summary" not in said


async def test_a_sub_agent_that_is_no_longer_in_memory_can_still_be_asked_about(start, server, monkeypatch):
    monkeypatch.setattr("astrid.plugins.subagents.tree.FINISHED_KEPT", 1)
    task = Call("task", description="look", prompt="Look around.")
    status = Call("use_tool", name="agent_status", arguments={"id": 1})
    server.script(Say("", task), Say("first answer"), Say("", task), Say("second answer"), Say("", status), Say("ok"))
    driver = await start()
    await driver.turn()
    assert list(driver.session.state(AgentTree).records) == ["2"]
    assert "first answer" in server.requests[-1].results[-1]
    assert (await driver.command("/agents")).markdown.count("look") == 2
