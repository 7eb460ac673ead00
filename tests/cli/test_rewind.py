import subprocess

import pytest

from tests.support.model import Call, Say
from tests.support.terminal import ASTRID, Terminal


@pytest.fixture
def worked(astrid, server, monkeypatch):
    """One turn has made a.txt and b.txt, and there is no key any more."""
    server.script(Say("", *(Call("write_file", file_path=f"{n}.txt", content=f"{n}\n") for n in "ab")), Say("done"))
    assert astrid("-p", "--mode", "guided", "make two files").returncode == 0
    for name in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.delenv(name)


def made(project):
    return sorted(path.name for path in project.glob("*.txt"))


def test_it_previews_rewinds_and_undoes_without_a_key(worked, astrid, project):
    asked = astrid("rewind")
    assert asked.returncode == 2 and "--yes" in asked.stderr and "[x] delete a.txt" in asked.stdout
    slip = astrid("rewind", "--yes", "--keep", "c.txt")
    assert slip.returncode == 2 and "c.txt" in slip.stderr and made(project) == ["a.txt", "b.txt"]
    done = astrid("rewind", "--yes", "--keep", "b.txt")
    assert done.returncode == 0 and "1 file and the conversation" in done.stdout and made(project) == ["b.txt"]
    assert astrid("rewind", "--undo", "--yes").returncode == 0 and made(project) == ["a.txt", "b.txt"]


def test_it_asks_in_a_terminal(worked, project):
    for answer, code, left in (("n", 1, ["a.txt", "b.txt"]), ("y", 0, [])):
        with Terminal("rewind", cwd=project) as terminal:
            terminal.wait_for("Go ahead?")
            terminal.type(f"{answer}\r")
            assert (terminal.wait_for_exit(), made(project)) == (code, left)


def test_a_folder_without_a_session_says_so(astrid):
    done = astrid("rewind", "--yes")
    assert done.returncode == 2 and "no session in this folder" in done.stderr


async def test_what_overlapped_a_job_is_left_unless_included(start, server, astrid, project):
    server.script(Say("hello"))
    agent = await start()
    await agent.turn()
    services = agent.session.services
    async with services.checkpoints.job(services.turn, "call", "a server"):
        (project / "a.txt").write_text("whose?\n")
    await agent.session.close()
    assert "[ ] delete a.txt" in astrid("rewind", "--yes").stdout and made(project) == ["a.txt"]
    assert astrid("rewind", "--undo", "--yes").returncode == 0
    assert astrid("rewind", "--yes", "--include", "a.txt").returncode == 0 and made(project) == []


def test_print_mode_shows_diffs_and_only_previews(astrid, server, project):
    server.script(Say("", Call("write_file", file_path="a.txt", content="a\n")), Say("done"))
    astrid("-p", "--mode", "guided", "go")
    assert astrid("-c", "-p", "/diff").stdout == "created a.txt\n@@ -0,0 +1,1 @@\n+a\n"
    assert "only a preview" in astrid("-c", "-p", "/rewind 1 code").stdout and made(project) == ["a.txt"]


@pytest.mark.parametrize("words", ["rewind", "sessions cleanup --days 0"])
def test_one_ctrl_c_leaves_a_question(worked, astrid, project, words):
    with Terminal(*words.split(), cwd=project) as terminal:
        terminal.wait_for("[y/N]")
        terminal.type("\x03")
        assert terminal.wait_for_exit() == 130
    assert made(project) == ["a.txt", "b.txt"] and "make two files" in astrid("sessions").stdout


def test_a_closed_standard_input_is_no_terminal(worked, project):
    done = subprocess.run(["sh", "-c", '"$0" rewind <&-', ASTRID], cwd=project, capture_output=True, text=True)
    assert done.returncode == 2 and "Add --yes" in done.stderr
