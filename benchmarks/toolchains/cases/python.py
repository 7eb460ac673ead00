"""Python's package managers, and conda's packages."""

from benchmarks.toolchains.case import Case, Step

PIP_SETTINGS = {".config/pip/pip.conf": "[global]\nindex-url = <URL>/pypi\ndisable-pip-version-check = true\n"}
PYPROJECT = '[project]\nname = "app"\nversion = "1.0"\nrequires-python = ">=3.9"\ndependencies = []\n'
POETRY = '[tool.poetry]\npackage-mode = false\n[[tool.poetry.source]]\nname = "ours"\nurl = "<URL>/pypi/"\n'
# What a test suite needs of the system: shared memory, a terminal, a Unix socket and loopback.
SYSTEM_TEST = """
import multiprocessing, pty, socket, tempfile, unittest

class Test(unittest.TestCase):
    def test_pool(self):
        with multiprocessing.Pool(2) as pool:
            self.assertEqual(pool.map(abs, [-1]), [1])

    def test_terminal(self):
        pty.openpty()

    def test_sockets(self):
        for family, address in (socket.AF_INET, ("127.0.0.1", 0)), (socket.AF_UNIX, tempfile.mkdtemp() + "/s"):
            with socket.create_server(address, family=family) as server, socket.socket(family) as client:
                client.connect(server.getsockname())
"""

CASES = {
    "pip": Case(
        home=PIP_SETTINGS,
        project={"requirements.txt": "greet\n", "test_system.py": SYSTEM_TEST, ".gitignore": ".venv\n"},
        steps=[
            "python3 -m venv .venv",
            ".venv/bin/pip install -r requirements.txt",
            ". .venv/bin/activate && greet > out.txt && pip freeze >> out.txt",
            ".venv/bin/python -m unittest",
        ],
        after=".venv/bin/greet",
        unstable=("*.pyc",),
    ),
    "uv": Case(
        installs=("uv",),
        home={".config/uv/uv.toml": 'python-downloads = "never"\n[[index]]\nurl = "<URL>/pypi"\ndefault = true\n'},
        project={"pyproject.toml": PYPROJECT, ".gitignore": ".venv\n"},
        steps=[
            "uv add greet",
            "uv run greet > out.txt",
            "rm -r .venv && uv sync --locked --offline",
            "uvx greet >> out.txt",
            "uv tool install greet",
            "greet >> out.txt",
            Step("uv add absent", 1, "not found"),
        ],
        after=".venv/bin/greet && uv sync --locked",
        unstable=("*.pyc",),
    ),
    "poetry": Case(
        installs=("poetry",),
        home={".config/pypoetry/config.toml": "[keyring]\nenabled = false\n"},
        project={"pyproject.toml": PYPROJECT + POETRY},
        variables={"VIRTUALENV_NO_PERIODIC_UPDATE": "1"},
        before='poetry install; echo "WORD = 1" > "$(echo "$(poetry env info --path)"/lib/*/site-packages)/mine.py"',
        steps=[
            "poetry run python -c 'import mine'",
            Step("poetry add greet", landlock_refuses="pypoetry is read-only, as this sandbox cannot"),
            "poetry run greet > out.txt && poetry env info --path >> out.txt",
        ],
        after="poetry install && poetry run greet",
    ),
    "micromamba": Case(
        installs=("micromamba",),
        home={".condarc": "channels: [<URL>/conda]\ndefault_channels: [<URL>/conda]\nchannel_alias: <URL>\n"},
        variables={"MAMBA_ROOT_PREFIX": "<HOME>/micromamba"},
        before="micromamba create -y -n earlier greet",
        steps=[
            "micromamba run -n earlier greet > out.txt",
            "micromamba create -y -n fresh greet",
            'eval "$(micromamba shell hook -s bash)" && micromamba activate fresh && greet >> out.txt',
            "micromamba create -y -p ./env greet",
            "micromamba env export -n fresh > environment.yml",
        ],
        after="env/bin/greet",
        unstable=("env/conda-meta/history",),
    ),
}
