"""The installed command, through a real pseudo-terminal."""

import fcntl
import os
import re
import select
import signal
import sys
import threading
from pathlib import Path

import pytest

from tests.support.model import Call, Say
from tests.support.terminal import Terminal


def test_ask_approve_quit_and_resume(server, project, model):
    (project / "sum.py").write_text("total = 1 - 1\n")
    hold = threading.Event()
    server.script(
        Say("Let me look.", Call("read_file", file_path="sum.py"), hold=hold),
        Say("", Call("edit_file", file_path="sum.py", old_string="1 - 1", new_string="1 + 1")),
        Say("", Call("bash", command="cp sum.py checked.py")),
        Say("Fixed and checked."),
        Say("You are welcome."),
    )
    with Terminal("--model", model, cwd=project, installed=True) as terminal:
        terminal.wait_for("safe")
        terminal.type("fix the sum\r")
        terminal.wait_for("Let me look.")  # while the reply is still open
        hold.set()
        for question, subject in (("Edit sum.py?", "total = 1 + 1"), ("Run this command?", "$ cp sum.py checked.py")):
            terminal.wait_for(question)
            terminal.settle()
            assert subject in terminal.text
            terminal.type("y")
        terminal.wait_for("Fixed and checked.")
        terminal.settle()
        terminal.type("\x03\x03")
        assert terminal.wait_for_exit() == 0
        session = re.search(r"(?:\$\d|cost unknown).*astrid --resume (\S+)", terminal.text)[1]
    assert (project / "checked.py").read_text() == "total = 1 + 1\n"
    with Terminal("--resume", session, "thanks", cwd=project) as terminal:
        terminal.wait_for("You are welcome.")
        terminal.wait_for(model)
        assert "Fixed and checked." in terminal.text
        terminal.type("/exit\r")
        assert terminal.wait_for_exit() == 0
    assert len(server.requests[-1].results) == 3 and not server.rejected


def test_early_keys_input_methods_pastes_and_escape_arrive(server, project):
    server.script(Say("Thinking it over", stall=True))
    with Terminal(cwd=project) as terminal:
        terminal.type("early ")
        terminal.wait_for("safe")
        terminal.type("你好，请修复这个错误\x1b[13;2u\x1b[200~one\rtwo\x1b[201~\r")
        terminal.wait_for("Thinking it over")
        terminal.type("\x1b")
        terminal.wait_for("Interrupted")
        assert re.findall(rb"\x1b\[>(\d+)u", terminal.output) == [b"5"]  # text is never asked for as escape codes
    assert "early 你好，请修复这个错误\none\ntwo" in server.requests[0].user_text


def test_shrinking_during_output_reflows(server, project):
    hold = threading.Event()
    server.script(Say("word " * 60 + "END", hold=hold))
    with Terminal("go", cwd=project) as terminal:
        terminal.wait_for("END")
        terminal.resize(5, 2)
        terminal.read(0.3)
        terminal.resize(40, 12)
        hold.set()
        terminal.type("still here")
        terminal.wait_until(lambda: "END" in terminal.text and "❯ still here" in terminal.text)
        terminal.wait_until(lambda: terminal.text.splitlines()[-1].startswith(" safe"))


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM])
def test_a_hang_up_or_termination_closes_the_session_cleanly(server, project, number):
    # A lock shows whether the command lives; its process id means nothing outside the sandbox.
    program = "import fcntl, time; f = open('lock', 'w'); fcntl.flock(f, fcntl.LOCK_EX); print(1, file=f, flush=True)"
    server.script(Say("Starting.", Call("bash", command=f'python -c "{program}; time.sleep(60)"')))
    lock = project / "lock"
    with Terminal("--mode", "autonomous", "--allow", "bash", "go", cwd=project) as terminal:
        terminal.wait_until(lambda: "Working" in terminal.text and lock.exists() and lock.read_text())
        terminal.hang_up() if number == signal.SIGHUP else terminal.process.send_signal(number)
        assert terminal.wait_for_exit() == 128 + number
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with Terminal("--resume", cwd=project) as terminal:
        terminal.wait_for("▸ go")
        terminal.type("\r")
        terminal.wait_for("Interrupted")


def test_an_error_at_the_start_is_one_line_on_a_restored_terminal(project):
    with Terminal("--resume", "nonesuch", cwd=project, columns=200) as terminal:
        assert terminal.wait_for_exit() == 2
        (line,) = terminal.text.strip().splitlines()
        assert "nonesuch" in line


def host_process(terminal):
    """A descriptor that becomes readable when the process that hosts the session has ended."""
    (child,) = Path(f"/proc/{terminal.process.pid}/task/{terminal.process.pid}/children").read_text().split()
    return open(os.pidfd_open(int(child)), "rb", buffering=0)


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the host through /proc")
@pytest.mark.parametrize("killed", ["screen", "host"])
def test_neither_process_outlives_the_other(server, project, killed):
    server.script(Say("Here."))
    with Terminal(os.fsdecode(b"caf\xe9 au lait"), cwd=project, columns=200) as terminal:
        terminal.wait_for("Here.")
        with host_process(terminal) as host:
            if killed == "host":
                signal.pidfd_send_signal(host.fileno(), signal.SIGKILL)
                assert terminal.wait_for_exit() == 1
                assert terminal.text.startswith("astrid: The connection to the session has ended")
            else:
                terminal.process.kill()
            assert select.select([host], [], [], 20)[0]
    assert "au lait" in server.requests[0].user_text
