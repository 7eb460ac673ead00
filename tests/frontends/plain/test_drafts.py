"""Writing a message in the line mode."""

import pytest
from prompt_toolkit.input import DummyInput

from astrid.frontends.common import Prose, is_command
from astrid.frontends.plain.console import LineConsole, editable, unescaped
from astrid.host.client import LocalHost
from astrid.protocol.requests import AddToHistory, HistoryEntry, OpenSession, SessionOptions
from tests.support.json_client import JsonClient
from tests.support.model import Say
from tests.support.terminal import Terminal


async def test_recalled_prose_a_continued_line_and_a_quoted_mention(server, project):
    (project / "my a.txt").write_text("x")
    client = JsonClient(LocalHost().connect("test"))
    await client.request(OpenSession(SessionOptions(project, offline=True)))
    await client.request(AddToHistory(HistoryEntry("!touch RAN", literal=True)))
    await client.close()
    server.script(Say("Read it."))
    with Terminal("--plain", cwd=project) as terminal:
        terminal.wait_for("You:")
        terminal.type("\x1b[A")
        terminal.wait_for("\\!touch RAN")
        terminal.type('\\\r@"my a\t')
        terminal.wait_for('@"my a.txt"')
        terminal.type("\r")
        terminal.wait_for("Read it.")
    assert "!touch RAN\n@" in (sent := server.requests[0].user_text) and "\\!" not in sent
    assert not (project / "RAN").exists()


@pytest.mark.parametrize("text", ["/tmp is full", " !important", "\\!", "\\\\/x", "\\section", "/etc/hosts is wrong"])
def test_a_recalled_message_is_sent_as_it_was(text):
    sent = unescaped(editable(Prose(text)))
    assert sent == text and not is_command(sent)


def test_what_comes_back_goes_before_the_draft(monkeypatch):
    monkeypatch.setattr("astrid.frontends.plain.console.create_input", DummyInput)
    console = LineConsole()
    console.put_back(["unsent"])
    console.put_back(["refused"])
    assert console.draft == "refused\nunsent"
