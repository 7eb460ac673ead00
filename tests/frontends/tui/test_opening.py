import subprocess
import sys
import threading

import pytest

from astrid.protocol.errors import MissingKeyError
from tests.support.model import Say
from tests.support.screen import using


@pytest.fixture
def keyless(home, monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)


async def test_the_first_run_asks_for_a_key_until_one_works(server, project, keyless):
    server.script(Say("Hello."))
    async with using(project) as user:
        await user.sees("Choose a provider", "See the demo")
        user.send("anthropic")
        await user.sees("API key for anthropic")
        user.send("wrong")
        await user.sees("refused", "API key for anthropic")
        user.paste(server.key + "\n")
        await user.sees("•" * len(server.key))
        assert server.key not in user.text
        user.press("enter")
        await user.sees("% context")
        user.send("hi")
        await user.sees("Hello.")
    async with using(project) as user:
        await user.sees("% context")


async def test_a_key_pasted_again_during_its_check_is_not_sent_as_a_message(server, project, keyless):
    answer, admit = threading.Event(), server.RequestHandlerClass.admit

    class Slow(server.RequestHandlerClass):
        def admit(self, model=""):
            answer.wait(60)
            admit(self, model)

    server.RequestHandlerClass = Slow
    server.script(Say("Hello."))
    async with using(project) as user:
        await user.sees("Choose a provider")
        user.send("anthropic")
        await user.sees("API key for anthropic")
        user.send(server.key)
        await user.sees("Checking the key")
        user.send(server.key)
        user.press("ctrl+c")
        await user.sees("again to quit")  # so every key before it has been handled
        answer.set()
        await user.sees("% context")
        user.send("hi")
        await user.sees("Hello.")
    assert server.key not in str(server.requests[0].body)


async def test_backing_out_of_the_login_ends_with_its_error(project, keyless):
    async with using(project) as user:
        await user.sees("Choose a provider")
        user.press("escape")
        await user.until(lambda: user.app.failure)
    assert isinstance(user.app.failure, MissingKeyError)


@pytest.mark.parametrize("key", ["y", "n", "escape"])
async def test_project_files_apply_only_once_shown_and_trusted(server, project, key):
    (project / ".astrid").mkdir()
    (project / ".astrid/config.toml").write_text('system_prompt = "Speak [like] a pirate."\n')
    server.script(Say("Ahoy."))
    async with using(project) as user:
        await user.sees("Trust this project?", ".astrid/config.toml", "Speak [like] a pirate.")
        user.answer(key)
        user.send("hi")
        await user.sees("Ahoy.")
    assert ("pirate" in server.requests[0].system) == (key == "y")


async def test_a_session_that_is_open_elsewhere_can_be_forked(server, project):
    server.script(Say("First answer."))
    async with using(project) as first:
        first.send("hi")
        await first.until(lambda: "First answer." in first.text and "Working" not in first.text)
        async with using(project, resume=first.app.session.id) as second:
            await second.sees("open in another astrid")
            second.answer("y")
            await second.sees("First answer.")
            assert second.app.session.id != first.app.session.id


def test_the_screen_does_not_load_the_runtime():
    code = """import sys, astrid.frontends.cli.chat, astrid.frontends.cli.terminal, astrid.frontends.tui.controller
print([name for name in sys.modules if name.startswith(("astrid.runtime", "astrid.providers"))])"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
