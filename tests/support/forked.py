"""The `astrid` command and the checkpoint recorder, started from fork servers.

Tests of start-up itself start the installed command instead, which also starts its recorder in the ordinary way.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from threading import Lock

from tests.support.fork_server import SERVE, ForkServer

ASTRID = str(Path(sys.executable).with_name("astrid"))
READ_AT_START = re.compile(r"PYTHON[A-Z].*|LANG|LC_.*|LD_.*|TZ|TEXTUAL.*|ESCDELAY")  # before the fork, that is
CAPTURED = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
USUAL = {"LANG": "C.UTF-8"}
COMMAND_IMPORTS = (
    "astrid.frontends.cli.chat",
    "astrid.frontends.cli.headless",
    "astrid.frontends.cli.subcommands",
    "astrid.guard.sandbox.bubblewrap",
    "astrid.host.host",
    "astrid.plugins.audit.chain",
    "astrid.plugins.checkpoints.connection",
    "astrid.providers.httpx_client",
    "genai_prices.data",
    "genai_prices.data_snapshot",
    "httpcore2",
)
SCREEN_IMPORTS = (
    *COMMAND_IMPORTS,
    "astrid.frontends.cli.terminal",
    "astrid.frontends.plain.chat",
    "astrid.frontends.tui.controller",
    "astrid.frontends.tui.launch",
)
EDITOR_IMPORTS = (*COMMAND_IMPORTS, "astrid.frontends.acp.server")
COMMAND_CODE = """
import {imports}
from astrid.frontends.cli.main import main
for plugin in astrid.plugins.load():
    plugin.sandbox_parts()
{serve}
main()
"""
# Only the libraries stay imported. The first argument is the folder of the copy.
COPY_CODE = """
import sys, {imports}
for name in [name for name in sys.modules if name.partition(".")[0] == "astrid"]:
    del sys.modules[name]
{serve}
sys.path.insert(0, sys.argv.pop(1))
import astrid.__main__
"""


class ForkServers:
    """Each starts when it is first needed. Outside a `with`, as in a benchmark, none is used."""

    def __init__(self):
        self._servers, self._starting, self._turn = {}, Lock(), 0
        self.in_use = False

    def __enter__(self):
        self.in_use = sys.platform == "linux"  # macOS's system libraries do not survive a fork
        return self

    def __exit__(self, *_):
        self.in_use = False
        while self._servers:
            self._servers.popitem()[1].close()

    def can_start(self, environment):
        return self.in_use and read_at_start(environment) == USUAL

    def start(self, *arguments, imports=COMMAND_IMPORTS, env=os.environ, **options):
        """Starts `astrid` like `subprocess.Popen`."""
        if not self.can_start(env):
            return subprocess.Popen(["astrid", *arguments], env=env, **options)
        # Two servers take turns, so that consecutive runs differ in their hash seed and in what imports draw at random.
        self._turn ^= 1
        server = self._astrid(imports, self._turn if imports == COMMAND_IMPORTS else 0)
        return server.start([ASTRID, *arguments], env=env, **options)

    def start_copy(self, folder, *arguments, **options):
        """Starts the copy of the package that is in this folder."""
        if not self.can_start(os.environ):
            code = COPY_CODE.format(imports="os", serve="")
            return subprocess.Popen([sys.executable, "-c", code, folder, *arguments], **options)
        server = self._astrid(COMMAND_IMPORTS, code=COPY_CODE)
        return server.start(["-c", folder, *arguments], env=os.environ, **options)

    def start_in_terminal(self, arguments, cwd, env, device):
        """Ask `can_start` first."""
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), device)
        return self._astrid(SCREEN_IMPORTS).start([ASTRID, *arguments], cwd=cwd, env=env, **streams)

    def start_recorder(self, command, *, env, start_new_session, **options):
        """Stands in for the `Popen` that starts it. The server runs that same command, up to the call of `main`."""
        served = [word.replace("; main()", f"; {SERVE}; main()") for word in command]
        assert served != command and start_new_session, "the recorder's start has changed"
        return self._server(served, read_at_start(env)).start(command, env=env, **options)

    def _astrid(self, imports, turn=0, code=COMMAND_CODE):
        code = code.format(imports=", ".join(imports), serve=SERVE)
        return self._server([sys.executable, "-P", "-c", code], USUAL, turn)

    def _server(self, command, environment, turn=0):
        key = (*command, *environment.items(), turn)
        with self._starting:
            if key not in self._servers:
                self._servers[key] = ForkServer(command, environment)
            return self._servers[key]


def completed(process, stdin=""):
    """Like `subprocess.run`, for a process that was started with `CAPTURED`."""
    try:
        output, errors = process.communicate(stdin, timeout=90)
    finally:
        process.kill()
    with process:
        return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def read_at_start(environment):
    return {name: value for name, value in environment.items() if READ_AT_START.fullmatch(name)}


SERVERS = ForkServers()
