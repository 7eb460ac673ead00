import re

from astrid.frontends import demo
from astrid.frontends.demo import demo_project
from astrid.frontends.tui.app import AstridApp
from astrid.frontends.tui.controller import run_controller
from astrid.frontends.tui.link import HostLink
from astrid.host import sessions
from tests.support.screen import User
from tests.support.terminal import Terminal


def test_without_a_terminal_it_tells_every_step_and_leaves_nothing(astrid, home, server):
    before = set(home.rglob("*"))
    done = astrid("demo")
    steps = [r"unittest: failed", r"\[2\.1\]", r"\? Allow edit_file", "divmod", "Receipt: .*exit 0", "/rewind"]
    assert done.returncode == 0, done.stderr
    assert re.search(".*".join(steps), done.stdout, re.DOTALL), done.stdout
    assert (server.requests, set(home.rglob("*"))) == ([], before)


async def test_its_hints_lead_through_a_denial_and_the_fix_to_the_rewind(home, monkeypatch):
    monkeypatch.setattr(demo, "THINKING_SECONDS", 0)
    monkeypatch.setattr(demo, "WORD_SECONDS", 0)
    with demo_project(watched=True) as (client, options):
        bill = options.workspace / "bill.py"
        app = AstridApp(await HostLink(client, options).load_settings(), run_controller)
        async with app.run_test(size=(120, 40)) as pilot:
            user = User(pilot)
            user.send(demo.PROMPT)
            await user.sees("scripted model", "Edit bill.py?")
            assert [it.state for it in await sessions.overview()] == ["needs_you"]  # as its dashboard shows it
            user.answer("n")
            await user.sees("That was denied")
            await user.until(lambda: not user.app.session.status.busy)
            user.send("go on")
            await user.sees("Edit bill.py?")
            user.answer("y")
            await user.sees("Changed bill.py", "exit 0")
            await user.until(lambda: not user.app.session.status.busy)
            assert "divmod" in bill.read_text()
            user.press("escape", "escape")
            for question in ("Rewind to before", "Code and conversation"):
                await user.sees(question)
                user.press("enter")
            await user.until(lambda: user.app.dock.dialog and "Code and conversation" not in user.text)
            user.answer("enter")
            await user.until(lambda: bill.read_text() == demo.FILES["bill.py"])
            user.app.entered.put_nowait("/login")
            await user.sees("only its scripted model")


def test_the_first_run_offers_it(project, monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.delenv(name)
    with Terminal(cwd=project) as terminal:
        terminal.wait_for("See the demo")
        terminal.type("demo\r")
        terminal.wait_for("This is a demo")
        terminal.type("/quit\r")
        assert terminal.wait_for_exit() == 0
        assert "its files are gone" in terminal.text
