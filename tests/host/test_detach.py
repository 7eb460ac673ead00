"""Sessions that run with no terminal, through the installed command."""

import asyncio
import contextlib
import json
import os
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import time

import pytest

from astrid.host import sessions, wire
from astrid.host.address import Address, listening
from astrid.host.client import LocalHost
from astrid.protocol import requests
from astrid.protocol.dialogs import ChecklistDialog
from astrid.protocol.errors import AstridError, UsageError
from astrid.protocol.events import Picked
from astrid.protocol.messages import Reply, UserMessage
from astrid.protocol.updates import TranscriptReplaced
from astrid.storage.sessions import claimed, is_open
from tests.support.model import Call, Say
from tests.support.terminal import Terminal

WRITE = Say("", Call("write_file", file_path="a.txt", content="a"))


def until(condition):
    deadline = time.monotonic() + 30
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


@pytest.fixture(autouse=True)
def live(home):
    """The ids of the open sessions. Whatever a test leaves running is ended."""
    yield lambda: listening(home / ".astrid")
    for session in listening(home / ".astrid"):
        with contextlib.suppress(OSError), Address(home / ".astrid", session).connect()[0] as connection:
            pid = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
            if pid != os.getpid():
                os.kill(pid, signal.SIGTERM)


def states():
    return [summary.state for summary in asyncio.run(sessions.overview())]


def test_a_script_starts_answers_awaits_and_continues_a_session(astrid, server, project, live):
    server.script(WRITE, Say("Written."), Say("", Call("bash", command="make x")), Say("No.", finish="refusal"))
    started = astrid("-d", "write it", "--deny", "bash(make *)")
    session = started.stdout.removesuffix("\n")
    assert (started.returncode, live()) == (0, [session])
    until(lambda: states() == ["needs_you"])
    (row,) = json.loads(astrid("sessions", "list", "--json").stdout)
    assert (row["state"], row["activity"]) == ("needs_you", "Create a.txt?")
    assert "Needs you" in astrid("sessions", "logs", session).stdout
    assert astrid("sessions", "approve", session[:6]).stdout == "Approved: a.txt\n"
    waited = astrid("sessions", "wait", session)
    assert (waited.returncode, waited.stdout, (project / "a.txt").read_text()) == (0, "Written.\n", "a")
    assert "allow (once) from astrid sessions approve (process" in astrid("audit", "list").stdout
    until(lambda: not live())
    assert astrid("sessions", "approve", session).returncode == 2
    assert astrid("sessions", "send", session, "again").returncode == 0
    assert astrid("sessions", "wait", session).returncode == 3
    assert "bash(make *) denies" in server.requests[-1].results[-1]
    assert astrid("sessions", "logs", session, "-f").stdout.count("Written.") == 1


def test_a_session_that_nobody_can_reach_any_more_closes_itself(astrid, server, home, project):
    server.script(WRITE)
    session = astrid("-d", "write it").stdout.strip()
    until(lambda: states() == ["needs_you"])
    with Address(home / ".astrid", session).connect()[0] as connection:
        process = os.pidfd_open(
            struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        )
    shutil.rmtree(home / ".astrid", ignore_errors=True)  # the session may still be writing there
    if not (ended := select.select([process], [], [], 20)[0]):
        signal.pidfd_send_signal(process, signal.SIGKILL)
    os.close(process)
    assert ended and not (project / "a.txt").exists()


def test_detach_keeps_the_command_and_attach_shows_it(astrid, server, project, live):
    server.script(
        Say("", Call("bash", command="echo be$?gun; until [ -e go ]; do sleep 0.05; done")), WRITE, Say("Over.")
    )
    with Terminal("run it", "--mode", "guided", cwd=project) as first:
        first.wait_for("be0gun")
        first.type("/mode safe\r/detach\r")
        assert first.wait_for_exit() == 0 and f"astrid attach {live()[0]}" in first.text
    with Terminal("attach", live()[0], cwd=project.parent) as second, Terminal("-c", "--plain", cwd=project) as third:
        for terminal in (second, third):
            terminal.wait_for("until [ -e go ]")
        second.wait_for("be0gun")
        (project / "go").touch()
        second.wait_for("a.txt")
        third.wait_for("a.txt")
        second.hang_up()
        third.hang_up()
    assert "other flags cannot apply" in _output_of("-c", "--deny", "bash", cwd=project)
    assert states() == ["needs_you"]
    assert astrid("sessions", "stop", live()[0]).returncode == 0
    assert states() == ["closed"] and not (project / "a.txt").exists()


def _output_of(*arguments, cwd):
    with Terminal(*arguments, cwd=cwd, columns=200) as terminal:
        terminal.wait_for_exit()
        return terminal.text


@pytest.mark.parametrize(("flags", "goes_on"), [((), False), (("--until", "true", "--plain"), True)])
def test_closing_the_terminal_stops_a_session_without_a_goal(astrid, server, project, live, flags, goes_on):
    server.script(Say("Thinking", hold=(hold := threading.Event())))
    with Terminal("go", *flags, cwd=project) as terminal:
        terminal.wait_for("Thinking")
        (session,) = live()
        terminal.hang_up()
        terminal.wait_for_exit()
    hold.set()
    assert astrid("sessions", "wait", session).returncode == (0 if goes_on else 130)


def test_a_command_outside_the_sandbox_cannot_answer_for_its_own_session(astrid, server, live):
    own = "astrid sessions approve $(basename ~/.astrid/run/*.sock .sock)"
    server.script(Say("", Call("bash", command=own)), Say("Refused."))
    astrid("sessions", "wait", astrid("-d", "go", "--unrestricted").stdout.strip())
    assert "cannot control that session" in server.requests[-1].results[0]


def test_a_fault_at_the_start_is_reported_and_leaves_nothing(astrid, live):
    done = astrid("-d", "go", "--model", "nobody/x")
    assert (done.returncode, done.stdout, live()) == (2, "", []) and "nobody" in done.stderr


def test_no_id_is_printed_for_a_session_that_cannot_be_stored(astrid, home):
    (home / ".astrid").mkdir(exist_ok=True)
    (home / ".astrid/sessions").touch()
    done = astrid("-d", "go")
    assert (done.returncode, done.stdout) == (1, "") and "Not a directory" in done.stderr


def test_a_rule_that_would_not_reach_the_host_unchanged_is_refused(astrid):
    done = astrid("-d", "go", "--deny", os.fsdecode(b"read(caf\xe9/**)"))
    assert (done.returncode, done.stdout) == (2, "") and "not UTF-8" in done.stderr


def test_a_session_detaches_though_standard_error_is_closed(server, project):
    server.script(Say("Yes."))
    printed = subprocess.check_output(["sh", "-c", '"$0" -m astrid -d go 2>&-', sys.executable], cwd=project, text=True)
    assert printed.strip().isalnum()


def test_a_host_that_cannot_load_says_why(project):
    broken = "import sys; sys.modules['astrid.host.host'] = None; from astrid.frontends.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", broken, "-d", "go"], cwd=project, capture_output=True, text=True)
    assert done.returncode == 1 and "import of astrid.host.host halted" in done.stderr


@pytest.fixture
async def hosted(project, server):
    client = LocalHost().connect("test")
    await client.request(requests.OpenSession(requests.SessionOptions(project)))
    server.respond = lambda _: Say("Yes.")
    await client.request(requests.SendMessage("one", key="k"))
    await client.request(requests.WaitForTurn())
    yield client
    await client.close()


async def test_another_version_or_a_wrong_token_is_told_so(hosted, live, home, monkeypatch):
    real = wire.hello
    monkeypatch.setattr(wire, "hello", lambda *given: real(*given).replace(b"protocol 1", b"protocol 0"))
    with pytest.raises(UsageError, match="Use the same version"):
        await sessions.connect(live()[0], sessions.observer("test"))
    monkeypatch.setattr(wire, "hello", lambda _, client: real("guess", client))
    with pytest.raises(UsageError, match="token"):
        await sessions.connect(live()[0], sessions.observer("test"))
    assert {path.stat().st_mode & 0o077 for path in (home / ".astrid/run").iterdir()} == {0}


async def test_a_listener_that_fails_does_not_end_its_connection(hosted, live):
    faults = []
    asyncio.get_running_loop().set_exception_handler(lambda _, fault: faults.append(fault["exception"]))
    client = await sessions.connect(live()[0], sessions.observer("test"))
    await client.attach(None, lambda _: 1 / 0)
    await client.request(requests.SendMessage("two"))
    assert (await client.request(requests.WaitForTurn())).outcome.stop == "done"
    await client.close()
    assert {type(fault) for fault in faults} == {ZeroDivisionError}


async def test_a_fault_of_the_system_in_the_host_names_its_file(hosted, live, project, monkeypatch):
    monkeypatch.setattr("astrid.host.host.saved_sessions", lambda *_: (project / "absent").read_text())
    client = await sessions.connect(live()[0], sessions.observer("test"))
    with pytest.raises(AstridError, match="absent: No such file or directory"):
        await client.request(requests.ListSessions(project))
    await client.close()


async def test_a_client_that_reads_nothing_is_dropped_and_holds_nothing_up(hosted, live, home, server, monkeypatch):
    monkeypatch.setattr("astrid.host.socket_server.BACKLOG_BYTES", 1000)
    connection, token = Address(home / ".astrid", live()[0]).connect()
    attach = wire.encode(wire.Call(1, wire.Raw(wire.encode(wire.Attach(None)))))
    loop = asyncio.get_running_loop()
    with connection:
        connection.sendall(wire.hello(token, sessions.observer("slow")) + b"\n" + attach + b"\n")
        received = b""
        while b"snapshot" not in received:
            received += await loop.sock_recv(connection, 4096)
        server.script(Say("word " * 200_000, chunk=5000))
        await hosted.request(requests.SendMessage("two"))
        assert (await hosted.request(requests.WaitForTurn())).outcome.stop == "done"
        while data := await loop.sock_recv(connection, 1 << 20):
            received += data
    assert b"Yes." not in received and len(received) < 1_000_000


async def test_a_message_with_a_known_key_is_dropped(hosted, server):
    await hosted.request(requests.SendMessage("one", key="k"))
    await hosted.request(requests.WaitForTurn())
    assert len(server.requests) == 1


async def test_a_terminal_gets_only_the_recent_entries(hosted, live, monkeypatch):
    monkeypatch.setattr("astrid.runtime.recent.RECENT_ENTRIES", 3)
    await hosted.request(requests.SendMessage("two"))
    await hosted.request(requests.WaitForTurn())
    client = await sessions.connect(live()[0], requests.ClientInfo("test", "", history="recent"))
    snapshot = await client.attach(None, lambda _: None)
    await client.close()
    assert [it.event.text for it in snapshot.entries if isinstance(it.event, UserMessage | Reply)] == ["two", "Yes."]
    assert snapshot.omitted_up_to == snapshot.entries[0].id - 1


async def test_a_resuming_terminal_gets_the_recent_entries_and_others_get_all(hosted, live, project, monkeypatch):
    monkeypatch.setattr("astrid.runtime.recent.RECENT_ENTRIES", 3)
    await hosted.request(requests.SendMessage("two"))
    await hosted.request(requests.WaitForTurn())
    (session,), everything = live(), await hosted.request(requests.GetTranscript())
    await hosted.close()
    host, to_terminal, to_program = LocalHost(), [], []
    terminal, program = host.connect("terminal", history="recent"), host.connect("test")
    await terminal.attach(None, to_terminal.append)
    await program.attach(None, to_program.append)
    await terminal.request(requests.OpenSession(requests.SessionOptions(project, resume=session)))
    assert await terminal.request(requests.GetTranscript()) == everything
    await host.close()
    assert list(to_terminal[0].entries) == everything[-3:] and to_terminal[0].omitted_up_to == everything[-4].id
    assert list(to_program[0].entries) == everything and not to_program[0].omitted_up_to


async def test_a_rewind_sends_a_terminal_only_the_recent_entries(hosted, live, server, monkeypatch):
    monkeypatch.setattr("astrid.runtime.recent.RECENT_ENTRIES", 3)
    server.respond = lambda _: Say("Yes.")
    for text in ("two", "three"):
        await hosted.request(requests.SendMessage(text))
        await hosted.request(requests.WaitForTurn())
    terminal, updates = await sessions.connect(live()[0], requests.ClientInfo("test", "", history="recent")), []

    def accept_the_preview(update):
        updates.append(update)
        if isinstance(update, ChecklistDialog):
            updates.append(asyncio.create_task(terminal.request(requests.Respond(update.id, Picked()))))

    await terminal.attach(None, accept_the_preview)
    await terminal.request(requests.RunCommand("/rewind 3 conversation"))
    await terminal.close()
    everything = await hosted.request(requests.GetTranscript())
    (replaced,) = (update for update in updates if isinstance(update, TranscriptReplaced))
    assert replaced == TranscriptReplaced(tuple(everything[-3:]), everything[-4].id)


def test_a_detached_session_stays_for_its_wake_up_and_then_closes(astrid, server, live):
    wake_up = Call("use_tool", name="schedule_wakeup", arguments={"delay": 2, "prompt": "look again"})
    server.script(Say("", wake_up), Say("Later."), Say("Woken."))
    astrid("-d", "go", "--mode", "autonomous")
    until(lambda: not live())
    assert "look again" in server.requests[-1].user_text


async def test_a_send_waits_for_a_session_that_is_closing(hosted, live, home, monkeypatch):
    (session,), sleep = live(), asyncio.sleep
    await hosted.close()
    with contextlib.ExitStack() as lease:
        lease.enter_context(claimed(home / ".astrid", session))
        monkeypatch.setattr(asyncio, "sleep", lambda _: lease.close() or sleep(0))
        assert await sessions.connect_unless_closed(session, sessions.observer("test")) is None
        assert not is_open(home / ".astrid", session)


async def test_cleanup_removes_only_the_sockets_of_killed_sessions(hosted, live, home, astrid):
    (session,) = live()
    Address(home / ".astrid", "0" * 12).listen()[0].close()
    assert (await asyncio.to_thread(astrid, "sessions", "cleanup")).returncode == 0
    assert {path.stem for path in (home / ".astrid/run").iterdir()} == {session}
