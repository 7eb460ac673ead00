import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from astrid import plugins
from astrid.runtime.options import Options
from astrid.runtime.session import Session
from tests.support.cluster import certificate, cluster, cluster_servers, redis_server, s3_server, start_worker  # noqa: F401
from tests.support.driver import Driver
from tests.support.forked import CAPTURED, SERVERS, completed
from tests.support.model import ModelServer

MODELS = {
    "anthropic": "anthropic/claude-opus-5-6",
    "openai-responses": "openai/gpt-6.2-sol",
    "openai-chat": "local/test",
}


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Modules and tests live until the end, so the garbage collector need not go through them again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)  # most of what a test makes is gone by then
        gc.enable()


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server
    assert server.rejected == []


@pytest.fixture
def home(tmp_path, server, monkeypatch):
    """A scratch HOME and a clean environment, in which every provider is the local server."""
    home = tmp_path / "home"
    (home / ".astrid").mkdir(parents=True)
    (home / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\n")
    (home / ".astrid/config.toml").write_text(
        f'providers.local = {{ api = "openai-chat", base_url = "{server.url}/v1", '
        'api_key_env = "OPENAI_API_KEY", context_window = 200000 }\n'
    )
    environment = {
        "HOME": str(home),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "LANG": "C.UTF-8",
        "TERM": "xterm-256color",
        "COLORTERM": "truecolor",
        "ANTHROPIC_API_KEY": server.key,
        "ANTHROPIC_BASE_URL": server.url,
        "OPENAI_API_KEY": server.key,
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "PYTHON_KEYRING_BACKEND": "keyring.backends.fail.Keyring",
    }
    for name in [name for name in os.environ if not name.startswith("PYTEST")]:
        monkeypatch.delenv(name)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("astrid.plugins.code.servers.KNOWN", {})  # whichever language servers this machine has
    return home


@pytest.fixture
def project(tmp_path, home):
    """A git repository with one commit."""
    project = tmp_path / "project"
    project.mkdir()
    (project / "README.md").write_text("# sample\n")
    for command in (["init", "-q"], ["add", "."], ["-c", "maintenance.auto=false", "commit", "-qm", "start"]):
        subprocess.run(["git", *command], cwd=project, check=True)
    return project


@pytest.fixture(params=MODELS)
def model(request):
    """A model's name, once for each wire format."""
    return MODELS[request.param]


@pytest.fixture
def configure(home):
    """Adds lines to the top of the user's config.toml."""

    def add(text):
        path = home / ".astrid/config.toml"
        path.write_text(f"{text}\n{path.read_text()}")

    return add


@pytest.fixture(scope="session", autouse=True)
def fork_servers():
    """Sessions in the tests' own process get their recorder from a fork server too."""
    with SERVERS, pytest.MonkeyPatch.context() as patch:
        if SERVERS.in_use:
            forking = SimpleNamespace(Popen=SERVERS.start_recorder, DEVNULL=subprocess.DEVNULL)
            patch.setattr("astrid.plugins.checkpoints.connection.subprocess", forking)
        yield


@pytest.fixture
def astrid(project):
    """Runs the command in the project, in a process of its own."""

    def run(*arguments, stdin="", cwd=project):
        return completed(SERVERS.start(*arguments, cwd=cwd, **CAPTURED), stdin)

    return run


@pytest.fixture
def node_program():
    """The path of a program that tests/node/package.json pins."""

    def find(name, node=20):
        program = Path(__file__).parent / "node/node_modules/.bin" / name
        if not (program.exists() and shutil.which("node")):
            pytest.skip(f"needs Node and {name}: run `npm install --no-package-lock` in tests/node")
        if int(subprocess.check_output(["node", "-p", "parseInt(process.versions.node)"])) < node:
            pytest.skip(f"{name} needs Node {node}")
        return str(program)

    return find


@pytest.fixture
async def start(project):
    """Opens a session in the project. Keywords are options, or else settings as flags would give them."""
    sessions = []

    async def open_session(**given):
        options = {name: given.pop(name) for name in list(given) if name in Options.__struct_fields__}
        sessions.append(await Session.open(Options(**{"workspace": project, "flags": given} | options), plugins.load()))
        return Driver(sessions[-1])

    yield open_session
    for session in sessions:
        await session.close()
