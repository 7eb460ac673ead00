import asyncio
from contextlib import asynccontextmanager

from textual.app import App
from textual.events import MouseScrollUp

from astrid.frontends.tui.transcript.blocks import UserBlock
from astrid.frontends.tui.transcript.view import TranscriptView
from astrid.protocol.events import (
    MAIN,
    Approval,
    CallOutput,
    CallStarted,
    Delta,
    Entry,
    Outcome,
    Remark,
    Retrying,
    Settled,
)
from astrid.protocol.messages import (
    Diff,
    Exit,
    Notice,
    Prefix,
    Reasoning,
    Reply,
    Text,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
)
from astrid.protocol.updates import ToolInfo
from astrid.runtime.kernel import NUDGE
from astrid.runtime.session import known_tools
from tests.support.screen import DEFAULT


def reply(*blocks):
    return Reply(blocks, "end", Usage())


def outcome(stop, reason=""):
    return Outcome(stop, Usage(), 0, 1, reason)


def numbered(count, form="line {}\n"):
    return "".join(map(form.format, range(count)))


class Screen(App):
    def compose(self):
        self.painted = asyncio.Event()
        self.view = TranscriptView(DEFAULT, self.painted.set)
        self.view.tools.update({name: ToolInfo(tool.label, tool.kind) for name, tool in known_tools(()).items()})
        yield self.view

    def load(self, *events):
        self.view.load([Entry(event, MAIN) for event in events])

    async def send(self, *events):
        """Apply live events, and wait for the frame that they cause."""
        self.painted.clear()
        for event in events:
            self.view.apply(Entry(event, MAIN))
        await self.painted.wait()

    @property
    def rows(self):
        return [row.text.strip() for row in self.view.render_lines(self.view.size.region) if row.text.strip()]


@asynccontextmanager
async def opened(width=60, height=24):
    screen = Screen()
    async with screen.run_test(size=(width, height)) as screen.pilot:
        await screen.pilot.pause()
        yield screen


async def test_a_turn_looks_the_same_live_and_resumed():
    asked = UserMessage("fix [it")
    answer = reply(Reasoning("Hm."), Text("On **it**."), ToolCall("1", "bash", "{}"), ToolCall("2", "nope", ""))
    results = [
        ToolResult("1", "failed", numbered(9) + NUDGE, "make", Exit(2), advice_length=len(NUDGE)),
        ToolResult("2", "invalid", "Unknown"),
    ]
    async with opened() as screen:
        await screen.send(asked, Delta("reasoning", "Hm."), Delta("text", "On **i"), Delta("tool_name", "bash"))
        assert screen.rows == ["❯ fix [it", "Hm.", "On **i", "● Run …"]
        await screen.send(answer, CallStarted("1", "bash", "make"), *results, outcome("done"))
        live = screen.rows
        screen.load(asked, answer, *results, outcome("done"))
        assert screen.rows == live
    assert live[2:5] == ["On it.", "✗ Run make  exit 2", "│ … 4 earlier lines · ctrl+o"]
    assert live[-3:] == ["│ line 8", "✗ nope   invalid", "│ Unknown"]


async def test_a_retry_voids_the_draft_and_cancelling_keeps_it():
    async with opened() as screen:
        await screen.send(Delta("text", "void"), Remark("aside"), Retrying("Busy", 1, 5, 2), Delta("text", "half"))
        await screen.send(Delta("tool_name", "bash"), outcome("cancelled"))
        assert screen.rows == ["· aside", "! Busy · retrying in 2 s (1 of 5)", "half", "· Interrupted"]
        await screen.send(Retrying("Busy", 2, 5, 0.3))
        assert screen.rows[-1] == "! Busy · retrying (2 of 5)"


async def test_notes():
    async with opened() as screen:
        screen.load(Prefix("a", "", ()), Notice("spark", "x\ny"), Prefix("b", "", ()), outcome("budget", "Spent."))
        screen.view.apply(Entry(Remark("a child's"), "other"))
        screen.view.show_markdown("# Help")
        assert screen.rows == ["· spark: x y", "· Model changed to b", "! Spent.", "│  Help"]


async def test_a_card_waits_runs_folds_and_opens():
    async with opened() as screen:
        await screen.send(CallStarted("1", "bash", "ls"), Approval("a", "1", "bash", "ls", (), "low", (), ()))
        assert screen.rows == ["? Run ls  needs approval"]
        await screen.send(Settled("a"), CallOutput("1", "\x1b[31m10%\r"), CallOutput("1", "90%\n"))
        assert screen.rows == ["● Run ls", "│ 90%"]
        await screen.send(ToolResult("1", "ok", "done", "ls", Exit(0)))
        assert screen.rows == ["✓ Run ls  1 line"]
        await screen.pilot.click(TranscriptView, offset=(4, 1))
        assert screen.rows == ["✓ Run ls", "│ done"]


async def test_long_diffs_and_reasoning_fold():
    diff = Diff("a.txt", "@@ -0,0 +1,30 @@\n" + numbered(30, "+new {}\n"))
    async with opened(height=70) as screen:
        screen.load(
            reply(Reasoning(numbered(20)), ToolCall("1", "write_file", "")), ToolResult("1", "ok", "", "a.txt", diff)
        )
        assert {"line 19", "✓ Write a.txt  +30", "… 14 more lines · ctrl+o"} <= set(screen.rows)
        assert "line 0" not in screen.rows
        screen.view.toggle_details()
        assert (screen.rows[0], screen.rows[-1]) == ("line 0", "30 + new 29")


async def test_scrolling_up_holds_its_place_until_the_end_is_reached():
    text = numbered(100, "- line {}\n")
    async with opened(height=12) as screen:
        await screen.send(Delta("text", text))
        screen.view.page(-1)
        screen.post_message(MouseScrollUp(None, 0, 0, 0, -1, 0, False, False, False))
        await screen.pilot.pause()
        held = screen.rows
        assert (held[0], held[-1]) == ("• line 75", "↓ more below")
        await screen.send(Delta("text", "- end"), reply(Text(text + "- end")), outcome("done"))
        await screen.pilot.resize_terminal(40, 12)
        assert screen.rows == held
        screen.view.page(1)
        screen.view.page(1)
        await screen.send(Remark("new"))
        assert screen.rows[-1] == "· new"


async def test_only_what_is_in_sight_is_drawn(monkeypatch):
    drawn, lines = [], UserBlock.lines
    monkeypatch.setattr(UserBlock, "lines", lambda self, *rest: drawn.append(self) or lines(self, *rest))
    async with opened() as screen:
        screen.load(*(UserMessage(str(n)) for n in range(10_000)))
        assert screen.rows[-1] == "❯ 9999"
        screen.view.page(-1)
        await screen.pilot.resize_terminal(40, 12)
    assert len(drawn) < 60


async def test_a_tiny_window_does_not_crash():
    async with opened() as screen:
        screen.load(
            UserMessage("中文"), reply(Text("> - > - > - ```\n\n|a|\n|-|")), ToolResult("1", "failed", "x", "t")
        )
        await screen.pilot.resize_terminal(3, 1)
        screen.view.page(-1)
        await screen.pilot.resize_terminal(60, 24)
        assert screen.rows[0] == "❯ 中文"


async def test_old_items_leave_memory_and_come_back_for_a_scroll_or_a_search():
    events = [event for n in range(700) for event in (UserMessage(f"ask {n}"), reply(Text(f"answer {n}")))]
    entries = [Entry(event, MAIN, number) for number, event in enumerate(events, 1)]

    async def stored():
        return entries

    async def taken_back():
        await screen.workers.wait_for_complete()
        assert [item.text for item in view.agents.feed.items[::2]] == [f"ask {n}" for n in range(700)]

    async with opened() as screen:
        view = screen.view
        view.stored = stored
        view.load(entries)
        assert len(view.agents.feed.items) == 500 and screen.rows[-1] == "answer 699"
        while not screen.workers:
            view.page(-1)
        before = screen.rows
        await taken_back()
        assert screen.rows == before

        view.follow()
        assert len(view.agents.feed.items) == 500
        view.find("answer 17")
        await taken_back()
        assert "answer 179" in screen.rows


async def test_items_that_fit_the_window_stay_in_it_however_many_they_are():
    events = [UserMessage("first")]
    for number in range(20):
        calls = [ToolCall(f"{number}.{place}", "read_file", "{}") for place in range(60)]
        events += [reply(Text(f"round {number}"), *calls), *(ToolResult(call.id, "ok", "", "a") for call in calls)]
    entries = [Entry(event, MAIN, number) for number, event in enumerate(events, 1)]

    async def stored():
        return entries

    async with opened() as screen:
        screen.view.stored = stored
        screen.view.load(entries)
        assert screen.view.agents.evicted_up_to
        await screen.pilot.resize_terminal(60, 100)
        await screen.pilot.pause()
        await screen.workers.wait_for_complete()
        assert screen.rows[0] == "❯ first"
