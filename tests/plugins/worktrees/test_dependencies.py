import json
import os
import shutil
import subprocess
import sys
import venv

import pytest

from astrid.plugins.worktrees.store import store_of
from astrid.protocol.messages import ToolResult
from tests.plugins.worktrees.test_worktrees import commit, git, put, script, state
from tests.support.model import Call


def install_editable(folder, project, monkeypatch):
    """An activated environment with what pip writes for an editable install and its script."""
    venv.create(folder, symlinks=True)
    commit(project, {".gitignore": ".venv\n__pycache__\n", "src/calc.py": "print('original')\n"})
    put(next(folder.glob("lib/*/site-packages")), {"__editable__.calc-1.pth": f"{project}/src\n"})
    put(folder, {"bin/calc": f"#!{folder}/bin/python\nimport calc\n"})
    (folder / "bin/calc").chmod(0o755)
    monkeypatch.setenv("VIRTUAL_ENV", str(folder))
    monkeypatch.setenv("PATH", f"{folder}/bin:{os.environ['PATH']}")


async def run(agent, server, *commands):
    script(server, *(Call("bash", command=command) for command in commands))
    await agent.turn()
    return [result.content.strip() for result in agent.events(ToolResult)[-len(commands) :]]


@pytest.mark.parametrize("sandboxed", [True, False])
async def test_an_editable_install_runs_the_worktrees_code(project, start, server, monkeypatch, sandboxed):
    install_editable(project / ".venv", project, monkeypatch)
    before = state(project)
    agent = await start(worktree="w", mode="guided", sandbox={"enabled": sandboxed})
    damage = "echo broken >> .venv/bin/calc"
    assert await run(agent, server, f"sed -i s/original/copy/ src/calc.py; calc; {damage}") == ["copy"]
    assert state(project) == before
    assert [change.path for change in store_of(agent.session).find("w").changes()] == ["src/calc.py"]


async def test_scripts_run_from_a_path_with_a_space(project, start, server, monkeypatch, tmp_path, home):
    install_editable(project / ".venv", project, monkeypatch)
    monkeypatch.setenv("ASTRID_HOME", str(shutil.move(home / ".astrid", tmp_path / "my home")))
    agent = await start(worktree="w", mode="guided")
    assert " " in str(agent.session.workspace.root)
    assert await run(agent, server, "sed -i s/original/copy/ src/calc.py; calc") == ["copy"]


async def test_an_environment_outside_the_repository_does_too(project, start, server, monkeypatch, tmp_path):
    install_editable(tmp_path / "env", project, monkeypatch)
    agent = await start(worktree="w", mode="guided")
    assert await run(agent, server, "sed -i s/original/copy/ src/calc.py; calc") == ["copy"]


async def test_so_does_one_whose_install_uses_an_import_hook(project, start, server, monkeypatch, tmp_path):
    install_editable(tmp_path / "env", project, monkeypatch)
    finder = f"MAPPING: dict[str, str] = {{'calc': '{project}/src/calc'}}\n"
    packages = next(tmp_path.glob("env/lib/*/site-packages"))
    put(packages, {"__editable__.calc-1.pth": "", "__editable___calc_1_finder.py": finder})
    agent = await start(worktree="w", mode="guided")
    assert await run(agent, server, "sed -i s/original/copy/ src/calc.py; calc") == ["copy"]


@pytest.mark.parametrize(("target", "ignored"), [("../env", ".venv"), ("../env", ".venv/"), (".envs/3", ".venv")])
async def test_an_environment_behind_a_link_is_provided(project, start, server, monkeypatch, target, ignored):
    put(project, {".git/info/exclude": ".envs\n"})
    install_editable((project / target).resolve(), project, monkeypatch)
    commit(project, {".gitignore": f"{ignored}\n__pycache__\n/other\n"})
    (project / ".venv").symlink_to(target)
    agent = await start(worktree="w", mode="guided")
    assert await run(agent, server, "sed -i s/original/copy/ src/calc.py; .venv/bin/calc") == ["copy"]
    tree = store_of(agent.session).find("w")
    assert ([change.path for change in tree.changes()], tree.work_outside_diff()) == (["src/calc.py"], [])


async def test_a_link_shows_no_folder_that_the_sandbox_hides(project, home, start, server):
    commit(project, {".gitignore": "node_modules\n"})
    put(home, {"letters/a": "private words"})
    (project / "node_modules").symlink_to(home / "letters")
    agent = await start(worktree="w", mode="guided", attended=False)
    put(agent.session.workspace.root, {"look.sh": "cat node_modules/a"})
    assert "private words" not in (await run(agent, server, "sh look.sh"))[0]
    assert (agent.session.workspace.root / "node_modules/a").read_text() == "private words"


@pytest.mark.skipif(not shutil.which("npm") or sys.platform != "linux", reason="needs npm")
async def test_npm_workspaces_lead_to_the_worktrees_packages(project, start, server):
    manifest = json.dumps({"workspaces": ["a"]})
    commit(project, {".gitignore": "node_modules/\n", "package.json": manifest, "a/package.json": '{"name": "a"}'})
    commit(project, {"a/index.js": "console.log('original', require('nested'))"})
    subprocess.run(["npm", "install", "--offline", "--no-update-notifier", "--no-audit"], cwd=project, check=True)
    put(project, {"a/node_modules/nested.js": "module.exports = 1", "node_modules/plugin.js": "require('a')"})
    agent = await start(worktree="w", mode="guided")
    assert await run(agent, server, "sed -i s/original/copy/ a/index.js; node -r plugin -e ''") == ["copy 1"]


async def test_they_are_copied_on_first_need_and_are_not_work(project, start, server, tmp_path):
    commit(project, {".gitignore": "node_modules/\n", "lib/a": ""})
    put(project, {"node_modules/a/index.js": "a"})
    (project / "node_modules/inside").symlink_to(project / "lib")
    (project / "node_modules/outside").symlink_to("../../sibling")
    agent = await start(worktree="w", mode="guided")
    root, tree = agent.session.workspace.root, store_of(agent.session).find("w")
    await run(agent, server, "git status")
    assert not (root / "node_modules").exists()
    script(server, Call("read_file", file_path="node_modules/a/index.js"))
    await agent.turn()
    assert agent.events(ToolResult)[-1].status == "ok"
    assert (root / "node_modules/inside").resolve() == root / "lib"
    assert (root / "node_modules/outside").resolve() == tmp_path / "sibling"
    assert (tree.changes(), tree.work_outside_diff()) == ([], [])
    git(root, "rm", ".gitignore")
    assert [change.path for change in tree.changes()] == [".gitignore"]


async def test_what_is_hidden_in_the_original_is_hidden_in_the_copy(project, start, server):
    commit(project, {".gitignore": "node_modules/\n.venv/\nvendor/\n"})
    put(project, {".venv/pyvenv.cfg": "", ".venv/.env": "hidden 1", "vendor/a": "hidden 2"})
    put(project, {"node_modules/private/a": "hidden 3", "node_modules/public/a": "shown"})
    deny = ["read(node_modules/private/**)", "read(vendor/**)"]
    agent = await start(worktree="w", mode="guided", permissions={"deny": deny})
    put(agent.session.workspace.root, {"look.sh": "cat .venv/.env vendor/a node_modules/*/a"})
    (output,) = await run(agent, server, "sh look.sh")
    assert "shown" in output and "hidden " not in output


async def test_a_copy_that_fails_is_reported_and_the_command_still_runs(project, start, server, monkeypatch):
    commit(project, {".gitignore": "node_modules/\n"})
    put(project, {"node_modules/a": ""})
    monkeypatch.setattr("astrid.plugins.worktrees.dependencies.find_program", lambda *_: shutil.which("false"))
    (output,) = await run(await start(worktree="w", mode="guided"), server, "ls")
    assert "README.md" in output and "node_modules could not be copied" in output


async def test_an_edit_to_a_dependency_keeps_the_worktree(project, start, server):
    commit(project, {".gitignore": "node_modules\n"})
    put(project, {"node_modules/a/index.js": "original"})
    agent = await start(worktree="w", mode="guided")
    script(server, Call("write_file", file_path="node_modules/a/fix.js", content="patched"))
    await agent.turn()
    assert store_of(agent.session).find("w").work_outside_diff() == ["node_modules/a/fix.js"]
