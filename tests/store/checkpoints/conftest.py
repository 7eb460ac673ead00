import pytest

from astrid.config.settings import CheckpointSettings
from astrid.store import watch
from astrid.store.checkpoints import Checkpoints


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def warnings():
    return []


@pytest.fixture(params=["watched", "walked"])
async def start(request, monkeypatch, tmp_path, work, warnings):
    """Opens a session's checkpoints, on a disk with inotify and on one without."""
    if request.param == "walked":
        monkeypatch.setattr(watch, "LOCAL_DISKS", set())
    opened = []

    def start(session="one", home=tmp_path / "home", workspace=work, extra=(), **settings):
        limits = CheckpointSettings(**settings)
        opened.append(
            Checkpoints(home, workspace, session, limits, lambda path: path.name == ".env", extra, warnings.append)
        )
        return opened[-1]

    yield start
    for checkpoints in opened:
        await checkpoints.close()
