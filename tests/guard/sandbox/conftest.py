import socket

import pytest

from astrid.guard.sandbox import choice
from astrid.guard.sandbox.plan import UnavailableError
from tests.support.sandboxed import Box, put, repository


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
        monkeypatch.setattr(choice, "Bubblewrap", absent)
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
