import pytest

from tests.support.model import Call, Say
from tests.support.terminal import Terminal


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
