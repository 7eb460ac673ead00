"""A workspace's way to a worker, and from one worker to the next."""

import os
import stat
import subprocess

import msgspec
import pytest
from msgspec.structs import replace

from astrid.config.settings import ClusterSettings
from astrid.guard.boundary import Boundary
from astrid.host.cluster.changes import ChangeTracker
from astrid.host.cluster.connection import Cluster
from astrid.host.cluster.records import GIT_STATE, ChangedFile, GitState
from astrid.host.cluster.unpack import unpack
from astrid.host.cluster.upload import upload
from astrid.protocol.errors import AstridError, UsageError
from tests.support.model_script import Call, Say


def sh(folder, script):
    return subprocess.run(["sh", "-ec", script], cwd=folder, check=True, capture_output=True).stdout


def contents(top):
    def describe(path):
        return os.readlink(path) if path.is_symlink() else (path.read_bytes(), bool(path.stat().st_mode & 0o100))

    paths = (path for path in top.rglob("*") if ".git" not in path.parts and (path.is_symlink() or path.is_file()))
    return {str(path.relative_to(top)): describe(path) for path in paths}


@pytest.fixture
def cluster(home, tmp_path):
    return Cluster(ClusterSettings(storage=f"file://{tmp_path}/bucket"), home / ".astrid")


def send(cluster, workspace, progress=lambda *_: None):
    boundary = Boundary(workspace, (), (), cluster.home)
    return upload(cluster, workspace, lambda path: boundary.classify(path) != "secret", progress)


async def test_a_workspace_arrives_as_it_is_and_the_repository_is_untouched(cluster, project, tmp_path):
    sh(project, "git switch -qc topic; mkdir lib; echo 1 > lib/a; echo 1 > gone; git add .; git commit -qm two")
    sh(project, "rm gone; echo 2 > lib/a; echo x > run; chmod +x run; ln -s lib/a link; echo 1 > \"$(printf '\\377')\"")
    sh(project, "echo out > .gitignore; echo 1 > out; echo KEY=1 > .env; git config alias.x y; echo 1 > .git/hooks/a")
    before = {path: path.read_bytes() for path in (project / ".git").rglob("*") if path.is_file()}
    files = await send(cluster, project / "lib")
    assert before == {path: path.read_bytes() for path in (project / ".git").rglob("*") if path.is_file()}
    assert files.notes == ("Secret or denied files were not sent: .env.",)
    workspace = await unpack(cluster, files, (), tmp_path / "task")
    assert workspace == tmp_path / "task/project/lib"
    sh(project, "rm out .env")
    assert contents(workspace.parent) == contents(project)
    assert sh(workspace, "git status -sb; git log") == sh(project / "lib", "git status -sb; git log")
    assert "alias" not in (workspace / "../.git/config").read_text() and not (workspace / "../.git/hooks").exists()


async def test_only_what_the_bucket_lacks_is_sent(cluster, project, tmp_path):
    (project / "large").write_bytes(os.urandom(200_000))
    totals = []
    first = await send(cluster, project, lambda done, total: done and totals.append(total))
    assert await send(cluster, project) == first
    sh(project, "git add .; git commit -qm large; echo 1 > new")
    await send(cluster, project, lambda done, total: done and totals.append(total))
    assert totals[0] > 200_000 and totals[1] < 1000
    await cluster.bucket.delete([f"blobs/{first.packs[0]}"])
    assert contents(await unpack(cluster, await send(cluster, project), (), tmp_path / "task")) == contents(project)


async def test_a_history_with_a_secret_stays_at_home(cluster, project, tmp_path):
    await send(cluster, project)
    sh(project, "echo hunter2 > .env; git add .; git commit -qm oops; git rm -q .env; git commit -qm undo")
    files = await send(cluster, project)
    assert files.notes == ("The git history was not sent, because it holds secret or denied files (.env).",)
    workspace = await unpack(cluster, files, (), tmp_path / "task")
    assert contents(workspace) == contents(project) and sh(workspace, "git status -s") == b""
    assert b"hunter2" not in sh(workspace, "git cat-file --batch-all-objects --batch")


@pytest.mark.parametrize(
    "script",
    [
        "mkdir copy; echo 1 > copy/a",
        "mkdir copy",
        "git init -q copy; echo 1 > copy/a",
        "git -C project commit -q --allow-empty -m two; git clone -q --depth 1 file://$PWD/project copy",
        "git -C project worktree add -q --detach ../copy",
    ],
)
async def test_other_kinds_of_folder(cluster, project, tmp_path, script):
    sh(tmp_path, script)
    workspace = await unpack(cluster, await send(cluster, tmp_path / "copy"), (), tmp_path / "task")
    assert contents(workspace) == contents(tmp_path / "copy")
    sh(workspace, "git log; git fsck")


async def test_a_huge_file_is_refused(cluster, project):
    sh(project, "truncate -s 101M video")
    with pytest.raises(UsageError, match="video is over 100 MB"):
        await send(cluster, project)


async def test_nothing_leaves_its_folder(cluster, project, tmp_path):
    files, outside = await send(cluster, project), tmp_path / "outside"
    outside.mkdir()
    names = ["../a", f"{outside}/a", ".git/config", "x/.GIT/config", ".git ./a", "git~1/a", ".g\u200cit/a", "a/../../b"]
    for number, name in enumerate(names):
        with pytest.raises(UsageError, match="leads out"):
            await unpack(cluster, files, [ChangedFile(name.encode(), stat.S_IFREG | 0o644)], tmp_path / str(number))
    for forged in (replace(files, name=".."), replace(files, inner="../.."), replace(files, tree="--help")):
        with pytest.raises(UsageError):
            await unpack(cluster, forged, (), tmp_path / "forged")
    link = ChangedFile(b"link", stat.S_IFLNK, bytes(outside))
    workspace = await unpack(cluster, files, [link, ChangedFile(b"link/a", 0o104755, b"1")], tmp_path / "task")
    assert not list(outside.iterdir()) and (workspace / "link/a").stat().st_mode == 0o100755


async def test_a_tree_that_names_git_is_refused(cluster, project, tmp_path):
    inner = sh(project, "git rev-parse HEAD^{tree}").decode().strip()
    tree = sh(project, f"printf '040000 tree {inner}\\t.Git\\n' | git mktree").decode().strip()
    pack = await cluster.bucket.put_blob(sh(project, f"echo {tree} | git pack-objects --revs --stdout"))
    with pytest.raises(AstridError, match="invalid path"):
        await unpack(cluster, replace(await send(cluster, project), packs=(pack,), tree=tree), (), tmp_path / "task")


async def test_a_takeover_has_the_files_and_commits_of_the_last_step(cluster, project, tmp_path, start, server):
    sh(project, "mkdir lib; echo 1 > lib/a; echo 1 > b; echo '*.log' > .gitignore; git add .; git commit -qm two")
    files = await send(cluster, project)
    top = await unpack(cluster, files, (), tmp_path / "first")
    agent = await start(workspace=top, mode="autonomous")
    tracker, changes = ChangeTracker(cluster, agent.session, top), []
    assert await tracker.collect() == ()
    calls = [
        Call("write_file", file_path="notes.log", content="kept"),
        Call("bash", command="mv lib src; chmod +x b; ln -s src lib; head -c 99999 /dev/urandom > large"),
        Call("bash", command="mkdir -p node_modules/x __pycache__; touch node_modules/x/a __pycache__/a"),
        Call("bash", command="git switch -qc work; git add src b; git commit -qm work; git add large", access="git"),
        Call("bash", command="rm lib b; mkdir lib b; echo 2 > lib/c; echo 3 > b/d; git commit -qm more", access="git"),
    ]
    for number, call in enumerate(calls):
        agent.answers = ["once"]
        server.script(Say("", call), Say("done"))
        await agent.turn()
        changes += await tracker.collect()
        assert await tracker.collect() == ()
        second = await unpack(cluster, files, changes, tmp_path / str(number))
        assert contents(second) == {k: v for k, v in contents(top).items() if not k.startswith(("node_", "__py"))}
        look = "git log --all; git status -sb -uno"
        assert sh(second, look) == sh(top, look)
    assert agent.statuses == ["ok"] * len(calls) and b"more" in sh(second, "git log")


SIDES = """echo 0 > a; echo 0 > b; git add .; git commit -qm base; git switch -qc side; echo side > a; echo side > b
git commit -qam side; echo 1 > c; git add c; git commit -qm c; git switch -q main; echo main > a; git commit -qam main
for n in 1 2 3; do echo $n > b; git stash -qm "try $n"; done; git stash drop -q 'stash@{1}'
"""


@pytest.mark.parametrize(
    ("begin", "end"),
    [
        ("git switch -qd side; git commit -q --amend -m loose; git switch -q main; git merge 'HEAD@{1}'", "merge"),
        ("git switch -q side; git rebase main", "rebase"),
        ("git cherry-pick main..side", "cherry-pick"),
    ],
)
async def test_a_takeover_can_end_or_abort_what_git_had_begun(cluster, project, tmp_path, start, server, begin, end):
    files = await send(cluster, project)
    top = await unpack(cluster, files, (), tmp_path / "first")
    agent = await start(workspace=top, mode="autonomous")
    tracker = ChangeTracker(cluster, agent.session, top)
    agent.answers = ["once"]
    server.script(Say("", Call("bash", command=SIDES + begin, access="git")), Say("done"))
    await agent.turn()
    changes = await tracker.collect()
    second, third = [await unpack(cluster, files, changes, tmp_path / name) for name in ("second", "third")]
    sh(third, f"git {end} --abort; git diff --quiet HEAD")
    look = "git status; git diff; git stash list -p"
    assert sh(second, look) == sh(top, look) and b"both modified" in sh(second, look)
    assert sh(second, "git stash list --format=%gs") == b"On main: try 3\nOn main: try 1\n"
    finish = (
        f"echo both > a; git add a; GIT_EDITOR=true git {end} --continue >&2; git log --format='%s %T' --topo-order"
    )
    assert sh(second, finish) == sh(top, finish)


async def test_no_other_file_reaches_git_s_folder(cluster, project, tmp_path):
    files = await send(cluster, project)
    for number, name in enumerate(["config", "hooks/pre-commit", "sequencer/../config"]):
        state = msgspec.msgpack.encode(GitState(files.head, "main", {}, "", operation={name: b"x"}))
        with pytest.raises(UsageError, match="cannot travel"):
            await unpack(cluster, files, [ChangedFile(GIT_STATE, stat.S_IFDIR, state)], tmp_path / str(number))
