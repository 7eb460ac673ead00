"""Plugins can be taken out of a copy of astrid, and added to it."""

import re
import shutil
from pathlib import Path

import pytest

import astrid
from astrid.plugins import PLUGINS, REQUIRED
from tests.support.forked import CAPTURED, SERVERS, completed
from tests.support.model import Call, Say

PACKAGE = Path(astrid.__file__).parent


class Copy:
    def __init__(self, folder, project):
        self.package, self._project = folder / "astrid", project
        shutil.copytree(PACKAGE, self.package)
        (folder / "themes").symlink_to(PACKAGE.with_name("themes"))
        self._list = self.package / "plugins/__init__.py"

    def remove(self, name):
        shutil.rmtree(self.package / "plugins" / name)
        self._list.write_text(re.sub(rf'(?m)^    "{name}",.*\n', "", self._list.read_text(), count=1))

    def add(self, name, source):
        (folder := self.package / "plugins" / name).mkdir()
        (folder / "__init__.py").touch()
        (folder / "plugin.py").write_text(source)
        self._list.write_text(self._list.read_text().replace("PLUGINS = (\n", f'PLUGINS = (\n    "{name}",\n'))

    def run(self, *arguments):
        return completed(SERVERS.start_copy(self.package.parent, *arguments, cwd=self._project, **CAPTURED))


@pytest.fixture
def copy(tmp_path, project):
    return Copy(tmp_path / "installed", project)


def test_each_folder_is_in_the_list():
    assert {file.parent.name for file in PACKAGE.glob("plugins/*/__init__.py")} == set(PLUGINS)


@pytest.mark.parametrize("name", sorted(set(PLUGINS) - REQUIRED))
def test_astrid_works_without_an_optional_plugin(copy, name, server, project):
    copy.remove(name)
    mention = re.compile(rf"astrid\.plugins(\.| import .*\b){name}\b")
    assert [file for file in copy.package.rglob("*.py") if mention.search(file.read_text())] == []
    calls = (
        Call("write_file", file_path="a", content="one"),
        Call("bash", command="cp a b"),
        Call("find_tools", query="a"),
    )
    server.script(Say("", *calls), Say("done"))
    done = copy.run("-p", "go", "--mode", "autonomous")
    assert (done.returncode, done.stdout.splitlines()[:1]) == (0, ["done"]), done.stderr
    assert (project / "b").read_text() == "one"
    assert "`/rewind`" in copy.run("-p", "/help").stdout


@pytest.mark.parametrize("name", ["audit", "checkpoints"])
def test_astrid_does_not_start_without_a_guard(copy, name, server):
    copy.remove(name)
    done = copy.run("-p", "go")
    assert done.returncode == 1 and f"cannot run without these plugins: {name}" in done.stderr
    assert server.requests == []


def test_a_worktree_is_refused_without_its_plugin(copy, server):
    copy.remove("worktrees")
    done = copy.run("-p", "go", "--worktree")
    assert done.returncode == 2 and "no plugin for worktrees" in done.stderr
    assert server.requests == []


def test_the_manuals_plugin_works(copy, server, configure):
    manual = (PACKAGE.with_name("docs") / "architecture.md").read_text()
    copy.add("line_count", re.search(r"## A whole plugin.*?```python\n(.*?)```", manual, re.S)[1])
    configure('lines.most = 70\npermissions.allow = ["count_lines"]')
    server.script(Say("", Call("use_tool", name="count_lines", arguments={"file_path": "README.md"})), Say("done"))
    assert copy.run("-p", "go").returncode == 0
    assert "under 70 lines" in server.requests[0].system and server.requests[1].results == ["1 lines"]
    assert copy.run("-p", "/lines").stdout.strip() == "A file may have 70 lines."
