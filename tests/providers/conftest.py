from contextlib import AsyncExitStack

import pytest

from tests.support.model import ModelServer
from tests.support.providers import MODELS, clean_environment, settings_for, talking


@pytest.fixture(autouse=True)
def no_real_credentials(monkeypatch, tmp_path):
    clean_environment(monkeypatch, tmp_path)


@pytest.fixture
def server(no_real_credentials, monkeypatch):
    with ModelServer() as server:
        monkeypatch.setenv("TEST_KEY", server.key)
        yield server
    assert not server.rejected


@pytest.fixture(params=MODELS)
def name(request):
    """A model on each wire format in turn."""
    return request.param


@pytest.fixture
async def talk_to(server, tmp_path):
    async with AsyncExitStack() as stack:

        async def start(name, options=None, carried=(), **settings):
            chosen = settings_for(server, name.partition("/")[0], options, **settings)
            return await stack.enter_async_context(talking(name, chosen, tmp_path, carried))

        yield start
