"""A scratch home and workspace, and the bash tool in a real sandbox around them.

A conftest.py gets the fixtures by importing them from here.
"""

import asyncio
import os
import socket
import subprocess
import sys

import pytest

from astrid import plugins
from astrid.config.settings import Limits, SandboxSettings
from astrid.guard.action import Running
from astrid.guard.boundary import Boundary
from astrid.guard.permissions import Rulebook, pin_rules
from astrid.guard.rules import Rule
from astrid.guard.sandbox.bubblewrap import Bubblewrap
from astrid.guard.sandbox.plan import UnavailableError
from astrid.guard.sandbox.sandbox import Sandbox
from astrid.plugins.checkpoints.session import Checkpoints
from astrid.plugins.checkpoints.types import CheckpointSettings
from astrid.tools.context import ToolContext
from astrid.tools.shell import Bash, bash


def search_path():
    """The `python3` that is first on the machine's PATH may be a version manager's script, which is slow to start."""
    return os.pathsep.join([os.path.dirname(os.path.realpath(sys.executable)), os.environ["PATH"]])


def put(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


async def appears(path):
    async with asyncio.timeout(20):
        while not path.exists():
            await asyncio.sleep(0.01)


def git(folder, *words):
    identity = ["-c", "user.name=a", "-c", "user.email=a@b", "-c", "protocol.file.allow=always"]
    return subprocess.run(["git", *identity, *words], cwd=folder, check=True, capture_output=True, text=True).stdout


def repository(folder):
    put(folder / "src/a.txt", "a\n")
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "one"]):
        git(folder, *words)
    return folder


def sandbox_parts():
    return [part for plugin in plugins.load() for part in plugin.sandbox_parts()]


class Box:
    def __init__(self, root, user_home, variables=None, added=(), **settings):
        self.root, self.granted, self.allow, self.deny = root, set(), [], []
        self.ask = []
        root.mkdir(parents=True, exist_ok=True)
        home = user_home / ".astrid"
        environment = {"PATH": search_path(), "HOME": str(user_home), **(variables or {})}
        boundary, folder = Boundary(root, added, (), home), home / "sessions/one"
        self.boundary = boundary
        self.sandbox = Sandbox(
            root, boundary, home, folder, SandboxSettings(**settings), environment, self._rules, sandbox_parts
        )
        self.context = ToolContext(root, folder / "spill", Limits(), bool, self.sandbox)
        self.checkpoints = Checkpoints(home, root, "one", CheckpointSettings(), lambda _: False, added, print)

    def _rules(self):
        allowed = [*(Rule.parse(f"read({path})") for path in self.granted), *map(Rule.parse, self.allow)]
        limits = [*(("refuse", Rule.parse(it)) for it in self.deny), *(("ask", Rule.parse(it)) for it in self.ask)]
        return Rulebook(self.boundary, pin_rules(allowed, self.root, follow=False), limits)

    async def run(self, command, access=None, timeout=None, **running):
        async with self.checkpoints.step("call", command) as checkpoint:
            running = Running("call", len, checkpoint=checkpoint, **running)
            return await bash(self.context, Bash(command, timeout, access)).run(running)

    async def ok(self, command, access=None, **running):
        output = await self.run(command, access, **running)
        assert not output.failed, output.content
        return output.content

    async def fails(self, command, access=None, **running):
        output = await self.run(command, access, **running)
        assert output.failed and "bwrap:" not in output.content, output.content
        return output.content

    async def close(self):
        await self.context.close()
        await self.sandbox.close()
        await self.checkpoints.close()


@pytest.fixture
def user_home(tmp_path, monkeypatch):
    home = put(tmp_path.resolve() / "user/diary.txt", "dear diary").parent
    put(home / ".gitconfig", "[user]\nname = Ada\nemail = ada@example.com\n[http]\nextraHeader = hunter2\n")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return home


@pytest.fixture
def kind():
    return "bubblewrap"


@pytest.fixture
async def make(user_home, kind, monkeypatch):
    def absent(*_, **__):
        raise UnavailableError("bubblewrap is not installed")

    if kind != "bubblewrap":
        monkeypatch.setattr(Bubblewrap, "__init__", absent)
    boxes = []

    async def make(root, **more):
        boxes.append(box := Box(root, user_home, **more))
        await box.sandbox.start()
        if box.sandbox.name != kind:
            pytest.skip(f"{kind} does not work here: {box.sandbox.advice}")
        return box

    yield make
    for box in boxes:
        await box.close()


@pytest.fixture
async def box(make, user_home):
    return await make(repository(user_home / "project"))


@pytest.fixture
def listen():
    """Opens a listener, and gives a command that connects to it."""
    listeners = []

    def listen(family, address):
        listeners.append(listener := socket.socket(family))
        listener.bind(address)
        listener.listen()
        return f'python3 -c "import socket; socket.socket({family.value}).connect({listener.getsockname()!r})"'

    yield listen
    for listener in listeners:
        listener.close()
