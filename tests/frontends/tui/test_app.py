import threading
import time
from types import SimpleNamespace

from astrid.protocol.wording import dollars
from tests.support.model import Call, Say
from tests.support.screen import using


async def test_a_question_typed_before_the_session_opens_is_answered(server, project):
    server.script(Say("It is **fine**."))
    async with using(project) as user:
        user.send("how is [bold]it[/x] [")
        await user.sees("how is [bold]it[/x] [", "It is fine.", "safe", "% context", project.name)
        assert user.draft == ""
    assert "how is [bold]it[/x] [" in server.requests[0].user_text


async def test_a_paste_of_several_lines_is_one_unsent_draft(server, project):
    async with using(project) as user:
        user.paste("one\r\ntwo \x1b[31m[red]\rthree\n")
        await user.sees("❯ one", "two ␛[31m[red]", "three", "safe")
        assert user.draft == "one\ntwo \x1b[31m[red]\nthree\n"
    assert not server.requests


async def test_a_message_typed_during_a_turn_is_pending_until_it_is_read(server, project, widget_timers):
    hold = threading.Event()
    server.script(Say("Thinking it over", hold=hold), Say("Noted."))
    async with using(project) as user:
        user.send("go")
        await user.sees("Thinking it over", "Working")
        assert widget_timers()
        user.send("and the docs")
        await user.sees("↳ and the docs")
        hold.set()
        await user.sees("Noted.")
        await user.until(lambda: "↳" not in user.text and "Working" not in user.text)
        await user.until(lambda: not widget_timers())
    assert "and the docs" in server.requests[1].user_text


async def test_the_clock_counts_from_the_start_of_the_turn_and_not_of_the_screen(server, project, monkeypatch):
    monkeypatch.setattr("astrid.runtime.main_agent.time", SimpleNamespace(time=lambda: time.time() - 600))
    server.script(Say("Thinking it over", stall=True))
    async with using(project) as user:
        user.send("go")
        await user.sees("Working · 10m")


async def test_escape_interrupts_and_gives_unread_messages_back(server, project):
    server.script(Say("Thinking it over", stall=True))
    async with using(project) as user:
        user.send("go")
        await user.sees("Thinking it over")
        user.send("unread")
        await user.sees("↳ unread")
        user.press(*"draft", "escape")
        await user.sees("Interrupted")
        assert user.draft == "unread\ndraft"


async def test_an_oversize_prompt_is_refused_and_kept(server, project):
    text = "x" * (1024 * 1024 + 1)
    async with using(project) as user:
        user.paste(text)
        user.press("enter")
        await user.sees("over the limit")
        assert user.app.dock.draft.expanded == text
    assert not server.requests


async def test_shift_tab_cycles_the_mode(project):
    async with using(project) as user:
        user.press("shift+tab")
        await user.until(lambda: user.text.splitlines()[-1].startswith(" guided"))


async def test_a_picker_filters_and_runs_the_choice(project):
    async with using(project) as user:
        user.send("/mode")
        await user.sees("Type to filter", "autonomous")
        user.press(*"zzz", "enter")
        await user.sees("Nothing matches")
        user.press("ctrl+u", *"AUTONOMOUS", "enter")
        await user.until(lambda: user.text.splitlines()[-1].startswith(" autonomous"))
        assert user.draft == ""


async def test_commands_show_their_answers_and_errors(project):
    async with using(project, size=(80, 120)) as user:
        user.send("/help")
        await user.sees("/resume", "/spark")
        user.send("/mode reckless")
        await user.sees("reckless")
        assert user.app.failure is None


async def test_clear_starts_afresh_and_resume_comes_back(server, project):
    server.script(Say("First answer."))
    async with using(project) as user:
        user.send("first question")
        await user.until(lambda: "First answer." in user.text and "Working" not in user.text)
        user.send("/clear")
        await user.until(lambda: "First answer." not in user.text)
        user.send("/resume")
        await user.sees("▸ first question")
        user.press("enter")
        await user.sees("First answer.")


async def test_ctrl_c_clears_the_draft_and_twice_quits(project):
    async with using(project) as user:
        user.press(*"abc", "ctrl+c", "d", "ctrl+c")
        await user.sees("again to quit")
        assert user.draft == "" and user.app.return_code is None
        user.press("ctrl+c")
        await user.until(lambda: user.app.return_code == 0)


async def test_page_up_scrolls_the_transcript(server, project):
    server.script(Say("\n\n".join(f"Line {n}." for n in range(16))))
    async with using(project) as user:
        user.send("go")
        await user.sees("Line 15.")
        assert "Line 0." not in user.text
        user.press("pageup", "pageup")
        await user.sees("Line 0.")


async def test_ctrl_o_expands_a_tool_card(server, project):
    server.script(Say("", Call("read_file", file_path="README.md")), Say("Read it."))
    async with using(project) as user:
        user.send("go")
        await user.sees("Read it.")
        assert "# sample" not in user.text
        user.press("ctrl+o")
        await user.sees("# sample")


async def test_the_header_shows_the_spark(project, home):
    (home / ".astrid/spark.toml").write_text('callsign = "[Nova"\nclass = "navigator"\n')
    async with using(project) as user:
        await user.sees("✦ [Nova  navigator")


def test_an_unknown_or_tiny_cost_is_not_shown_as_zero():
    assert [dollars(usd) for usd in (None, 0, 0.001, 1.5)] == ["cost unknown", "$0.00", "<$0.01", "$1.50"]
