"""The prompt that shows while the app loads, through a real pseudo-terminal."""

import signal
import termios

import pytest

from tests.support.model import Say
from tests.support.terminal import Terminal

# Python runs this at its start. It holds the first heavy import back for as long as a file exists.
GATE = """import os, sys, time
def hold(event, arguments):
    while event == "import" and arguments[0] in ("typing", "asyncio", "msgspec", "argparse") and os.path.exists({!r}):
        time.sleep(0.01)
sys.addaudithook(hold)"""
ENTER_SCREEN, LEAVE_SCREEN = b"\x1b[?1049h", b"\x1b[?1049l"
PLACEHOLDER = "Ask for a change"


@pytest.fixture
def gate(tmp_path, monkeypatch):
    """The app cannot load until this file is deleted."""
    (folder := tmp_path / "gate").mkdir()
    (closed := folder / "closed").touch()
    (folder / "sitecustomize.py").write_text(GATE.format(str(closed)))
    monkeypatch.setenv("PYTHONPATH", str(folder))
    yield closed
    closed.unlink(missing_ok=True)


def assert_restored(terminal):
    assert terminal.output.count(ENTER_SCREEN) == terminal.output.count(LEAVE_SCREEN) == 1
    assert not terminal.screen.cursor.hidden
    wanted = termios.ECHO | termios.ICANON | termios.ISIG
    assert termios.tcgetattr(terminal.fd)[3] & wanted == wanted


def prompt_cells(terminal):
    rows = (terminal.screen.buffer[y] for y in range(terminal.screen.lines - 4, terminal.screen.lines - 1))
    cells = (row[x] for row in rows for x in range(terminal.screen.columns))
    return [cell if cell.data != " " else (cell.bg, cell.reverse) for cell in cells]


def test_keys_echo_before_the_app_loads_and_carry_over(server, project, gate):
    server.script(Say("Done."))
    with Terminal(cwd=project, installed=True) as terminal:
        terminal.wait_for(PLACEHOLDER)
        terminal.type("fix щx\x7f")
        terminal.wait_for("❯ fix щ\n")
        terminal.resize(60, 20)
        terminal.wait_until(lambda: terminal.text.splitlines()[17] == " ❯ fix щ")
        terminal.type("\x1b[200~ one\rtw")  # the paste goes on after the app has taken over
        terminal.wait_for("tw")
        gate.unlink()
        terminal.wait_for("safe")
        terminal.type("o\x1b[201~\r")
        terminal.wait_for("Done.")
        terminal.type("/exit\r")
        assert terminal.wait_for_exit() == 0
        assert_restored(terminal)
    assert "fix щ one\ntwo" in server.requests[0].user_text

    gate.touch()
    with Terminal(cwd=project, installed=True) as terminal:  # now in the theme's colours
        terminal.wait_for(PLACEHOLDER)
        terminal.type("again")
        terminal.wait_for("❯ again")
        terminal.settle(0.05)
        first, drawn = prompt_cells(terminal), len(terminal.output)
        gate.unlink()
        terminal.wait_for("safe")
        terminal.settle(0.1)
        assert prompt_cells(terminal) == first
        assert PLACEHOLDER.encode() not in terminal.output[drawn:]


def test_keys_typed_ahead_do_not_answer_a_dialog(server, project, gate):
    (project / ".mcp.json").write_text('{"mcpServers": {"tool": {"command": "true"}}}')
    with Terminal(cwd=project, installed=True) as terminal:
        terminal.wait_for(PLACEHOLDER)
        terminal.type("y\ry")
        terminal.wait_for("❯ y")
        gate.unlink()
        terminal.wait_for("Trust")
        terminal.settle(0.6)
        assert "Trust" in terminal.text and not server.requests


@pytest.mark.parametrize("number", [None, signal.SIGTERM, signal.SIGHUP])
def test_ctrl_c_or_a_signal_restores_the_terminal(project, gate, number):
    with Terminal(cwd=project, installed=True) as terminal:
        terminal.wait_for(PLACEHOLDER)
        terminal.process.send_signal(number) if number else terminal.type("\x03")
        assert terminal.wait_for_exit() == 128 + (number or signal.SIGINT)
        assert_restored(terminal)
        assert not terminal.text.strip()


def test_a_bad_flag_is_reported_on_a_restored_terminal(project):
    with Terminal("--mode", "nonesuch", cwd=project, columns=200, installed=True) as terminal:
        assert terminal.wait_for_exit() == 2
        assert_restored(terminal)
        assert terminal.text.startswith("astrid: argument --mode")


@pytest.mark.parametrize(("flags", "term"), [(["--plain"], "xterm"), (["-p"], "xterm"), ([], "dumb")])
def test_there_is_no_frame_without_the_full_screen(project, flags, term):
    with Terminal(*flags, "--mode", "nonesuch", cwd=project, term=term, installed=True) as terminal:
        assert terminal.wait_for_exit() == 2
        assert b"\x1b" not in terminal.output
