"""Moving a session between two machines, which here are two homes and two clones, with a folder as storage."""

import subprocess

import pytest
from msgspec.structs import replace

from astrid.config.settings import ClusterSettings
from astrid.host.cluster import log
from astrid.host.cluster.connection import Cluster
from astrid.host.cluster.records import ChangedFile, Task, task_key
from astrid.host.cluster.signing import public_key, sign
from astrid.host.cluster.transfer import pull_session, push_session
from astrid.host.cluster.upload import upload
from astrid.protocol.errors import AstridError, UsageError
from astrid.protocol.events import MAIN, Choices, Entry, Goal, Granted
from astrid.protocol.messages import UserMessage
from tests.support.model import Call, Say


def sh(folder, script):
    return subprocess.run(["sh", "-ec", script], cwd=folder, check=True, capture_output=True, text=True).stdout


@pytest.fixture
def machine(home, tmp_path, monkeypatch, start, server):
    class Machine:
        def __init__(self, folder):
            self.folder, own = folder, tmp_path / f"home-{folder.name}"
            own.mkdir()
            self.cluster = Cluster(ClusterSettings(storage=f"file://{tmp_path}/bucket"), own)

        def use(self):
            monkeypatch.setenv("ASTRID_HOME", str(self.cluster.home))

        async def work(self, command=None, session=None):
            self.use()
            agent = await start(workspace=self.folder, resume=session, mode="autonomous")
            server.script(*([Say("", Call("bash", command=command, access="git"))] if command else []), Say("done"))
            await agent.turn()
            await agent.session.close()
            assert agent.statuses == ["ok"] * bool(command)
            return agent.session.id

        async def push(self, session):
            self.use()
            return await push_session(self.cluster, session, self.folder)

        async def pull(self, session, apply=False):
            self.use()
            return "\n".join([it async for it in pull_session(self.cluster, session, self.folder, None, apply=apply)])

    return Machine


@pytest.fixture
def pair(machine, project, tmp_path):
    sh(tmp_path, "git clone -q project clone")
    return machine(project), machine(tmp_path / "clone")


async def test_a_session_moves_to_and_fro(pair, server):
    one, two = pair
    session = await one.work("echo 1 > a; git add a; git commit -qm first; echo 1 > b")
    await one.push(session)
    assert f"on the branch astrid/{session}" in await two.pull(session[:6])
    assert not (two.folder / "a").exists()
    await two.work("echo 2 >> a; echo 2 >> b; rm README.md", session)
    assert "has moved to another machine" in str(server.requests[-1])
    await two.push(session)
    sh(one.folder, "echo mine > mine")
    await one.pull(session, apply=True)
    assert sh(one.folder, "cat a b; ls") == "1\n2\n1\n2\na\nb\nmine\n"
    await one.work("echo 3 >> b", session)
    await one.push(session)
    await two.pull(session)
    assert "nothing new" in await two.pull(session, apply=True)
    assert sh(two.folder, "cat a b; ls") == "1\n2\n1\n2\n3\na\nb\nmine\n"
    assert sh(two.folder, f"git log -1 --format=%s astrid/{session}") == "first\n"


async def test_diverged_copies_are_refused(pair):
    one, two = pair
    await one.push(session := await one.work())
    await two.pull(session)
    await two.work(session=session)
    await two.push(session)
    with pytest.raises(UsageError, match="Pull it first"):
        await one.push(session)
    await one.work(session=session)
    for move in (one.push, one.pull):
        with pytest.raises(UsageError, match="both here and elsewhere"):
            await move(session)


async def test_a_shallow_clone_with_a_secret_deletes_nothing_at_home(machine, project, tmp_path):
    sh(project, f"echo 1 > .env; git add .; git commit -qm two; git clone -q --depth 1 file://$PWD {tmp_path}/ci")
    ci, laptop = machine(tmp_path / "ci"), machine(project)
    sh(project, "echo later > later; git add .; git commit -qm three")
    sh(ci.folder, "echo fixed >> README.md")
    await ci.push(session := await ci.work())
    await laptop.pull(session, apply=True)
    assert sh(project, "git status -s") == " M README.md\n"


NOTES_CHANGED = (ChangedFile(b"notes", 0o100644, b"1\n2\n3\n4\ntheirs\n"),)


async def remote_session(cluster, workspace, *events, changes=NOTES_CHANGED):
    files = await upload(cluster, workspace, lambda _: True)
    await cluster.bucket.put(task_key("abc", "k"), sign(Task("abc", "k", 1, "go", files), cluster.key))
    entries = [Entry(it, MAIN, n + 1, n or None, 1.0) for n, it in enumerate([*events, UserMessage("go")])]
    await log.append_step(cluster, replace(log.next_step("abc", None), entries=tuple(entries), changes=changes))


async def test_a_pull_brings_each_kind_of_change_and_leaves_the_rest(machine, project):
    sh(project, "mkdir -p gone/deep kept to_file; touch gone/deep/a gone.txt kept/a kept/b to_file/a to_folder old.log")
    sh(project, "git add .; echo '*.log' > .gitignore; git add .; git -c user.name=a -c user.email=a@b.c commit -qm m")
    file, laptop = 0o100644, machine(project)
    changes = (
        ChangedFile(b"gone"),
        ChangedFile(b"kept", 0o40755),
        ChangedFile(b"kept/b"),
        *(ChangedFile(name, file, b"new") for name in (b"to_file", b"to_folder/a", b"old.log", b"new.log")),
    )
    await remote_session(laptop.cluster, project, changes=changes)
    await laptop.pull("abc")
    (tree,) = laptop.cluster.home.glob("workspaces/*/worktrees/abc/abc")
    assert sh(tree, "git status --short --untracked-files --ignored").splitlines() == [
        " D gone/deep/a",
        " D kept/b",
        " M old.log",
        " D to_file/a",
        " D to_folder",
        "?? to_file",
        "?? to_folder/a",
        "!! new.log",
    ]


@pytest.mark.parametrize("in_git", [True, False])
async def test_a_task_s_changes_are_merged_with_later_work(machine, project, in_git):
    sh(project, "seq 5 > notes" + ("" if in_git else "; rm -rf .git"))
    laptop = machine(project)
    await remote_session(laptop.cluster, project)
    sh(project, "seq 4 > notes; echo clash >> notes")
    with pytest.raises(AstridError, match="Conflict in notes"):
        await laptop.pull("abc", apply=True)
    sh(project, "echo mine > notes; seq 2 5 >> notes")
    await laptop.pull("abc", apply=True)
    assert (project / "notes").read_text() == "mine\n2\n3\n4\ntheirs\n"


@pytest.mark.parametrize("in_git", [True, False])
async def test_a_rewind_takes_back_what_a_pull_applied(machine, project, astrid, configure, tmp_path, in_git):
    sh(project, "seq 5 > notes" + ("" if in_git else "; rm -rf .git"))
    await remote_session(machine(project).cluster, project)
    configure(f'cluster.storage = "file://{tmp_path}/bucket"')
    sh(project, "echo mine > notes; seq 2 5 >> notes")
    assert "Applied 1 file" in astrid("sessions", "pull", "abc", "--apply", "--yes").stdout
    if in_git:
        assert "[merge] astrid sessions pull --apply" in astrid("sessions", "list").stdout
    rewound = astrid("rewind", "--yes")
    assert (rewound.returncode, (project / "notes").read_text()) == (0, "mine\n2\n3\n4\n5\n"), rewound


async def test_a_pulled_session_brings_no_powers(machine, project, start):
    laptop, powers = machine(project), (Granted(("bash(*)",)), Goal(("touch ran",)))
    await remote_session(laptop.cluster, project, Choices("anthropic/claude-sonnet-5", "autonomous", 999), *powers)
    await laptop.pull("abc")
    session = (await start(resume="abc", offline=True)).session
    assert session.status.mode == session.settings.mode != "autonomous" and not session.status.goal
    assert session.spending.chosen_usd is None and "bash(*)" not in str(await session.log.read())


async def test_the_command_asks_before_it_applies_a_stranger_s_session(machine, project, astrid, configure, tmp_path):
    await remote_session(sender := machine(project).cluster, project)
    configure(f'cluster.storage = "file://{tmp_path}/bucket"')
    pulled = astrid("sessions", "pull", "abc")
    assert pulled.returncode == 0 and "Its files are in" in pulled.stdout
    assert public_key(sender.key) in pulled.stderr
    refused = astrid("sessions", "pull", "abc", "--apply")
    assert refused.returncode and "not in cluster.submitters" in refused.stderr and not (project / "notes").exists()
    assert "Applied 1 file" in astrid("sessions", "pull", "abc", "--apply", "--yes").stdout
    assert "Pushed session abc" in astrid("sessions", "push", "abc").stdout


async def test_a_pull_keeps_what_was_edited_in_the_worktree(pair):
    one, two = pair
    await one.push(session := await one.work("echo 1 > a"))
    await two.pull(session)
    (edited,) = two.cluster.home.glob("workspaces/*/worktrees/*/*/a")
    edited.write_text("by hand\n")
    await one.push(await one.work(session=session))
    with pytest.raises(UsageError, match="have changed since"):
        await two.pull(session)
    assert edited.read_text() == "by hand\n"


async def test_a_session_of_another_project_is_refused(machine, project, tmp_path):
    sh(tmp_path, "git init -q other; git -C other commit -q --allow-empty -m other")
    await remote_session(machine(project).cluster, project)
    with pytest.raises(UsageError, match="another project"):
        await machine(tmp_path / "other").pull("abc")


async def test_a_pull_makes_no_folder_in_git_s_own(machine, project):
    laptop = machine(project)
    files = replace(await upload(laptop.cluster, project, lambda _: True), inner=".git/index.lock")
    entries = (Entry(UserMessage("go"), MAIN, 1, None, 1.0),)
    await log.append_step(laptop.cluster, replace(log.next_step("abc", None), entries=entries, files=files))
    with pytest.raises(UsageError, match=r"into \.git"):
        await laptop.pull("abc")
    assert not (project / ".git/index.lock").exists()


async def test_a_folder_without_git_gets_files_with_their_own_line_ends(machine, project, tmp_path):
    sh(project, r"rm -rf .git; echo '*.bat text eol=crlf' > .gitattributes; printf 'rem\r\n' > run.bat")
    (other := tmp_path / "other").mkdir()
    one, two = machine(project), machine(other)
    await one.push(session := await one.work())
    await two.pull(session, apply=True)
    assert (other / "run.bat").read_bytes() == b"rem\r\n"
