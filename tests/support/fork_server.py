"""Runs `astrid` in a new process that is forked from one which has done the imports, as they are most of a short run.

The process has its own arguments, folder, environment and pipes. Tests of start-up itself, of signals and of
terminals start the installed command instead.
"""

import gc
import importlib
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from threading import current_thread, main_thread

COMMAND = str(Path(sys.executable).with_name("astrid"))
ENVIRONMENT = {"LANG": "C.UTF-8"}
READ_AT_START = re.compile(r"PYTHON[A-Z].*|LANG|LC_.*|LD_.*|TZ")  # by Python or the C library, before the fork
IMPORTS = (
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


class ForkServers:
    """Two take turns, so that consecutive runs differ in their hash seed and in what imports draw at random."""

    def __init__(self):
        self._servers = [ForkServer(), ForkServer()]

    def run(self, arguments, cwd, stdin, timeout):
        """Like `subprocess.run` with text and captured output."""
        at_start = {name: value for name, value in os.environ.items() if READ_AT_START.fullmatch(name)}
        # Runs from several threads are meant to race, and macOS's system libraries do not survive a fork.
        if at_start != ENVIRONMENT or current_thread() is not main_thread() or sys.platform != "linux":
            command = ["astrid", *arguments]
            return subprocess.run(command, cwd=cwd, input=stdin, capture_output=True, text=True, timeout=timeout)
        self._servers.reverse()
        return self._servers[0].run([os.fsdecode(word) for word in arguments], os.path.abspath(cwd), stdin, timeout)

    def close(self):
        for server in self._servers:
            server.close()


class ForkServer:
    """Runs one command at a time."""

    def __init__(self):
        self._socket, theirs = socket.socketpair()
        self._messages = Connection(os.dup(self._socket.fileno()))
        with theirs:
            # Python sets up its standard streams once, for the kind of file that it finds, so these are pipes too.
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno())],
                cwd="/",
                env=ENVIRONMENT,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )

    def run(self, arguments, cwd, stdin, timeout):
        (their_input, feed), (output, their_output), (errors, their_errors) = os.pipe(), os.pipe(), os.pipe()
        try:
            socket.send_fds(self._socket, [b"."], [their_input, their_output, their_errors])
            self._messages.send((arguments, cwd, dict(os.environ)))
            process_id = self._messages.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError(f"The fork server ended:\n{self._process.stderr.read().decode()}") from None
        finally:
            for descriptor in (their_input, their_output, their_errors):
                os.close(descriptor)
        threads, ended = ThreadPoolExecutor(3), False
        written = threads.submit(write_all, feed, stdin)
        texts = [threads.submit(read_all, descriptor) for descriptor in (output, errors)]
        threads.shutdown(wait=False)
        try:
            if not (ended := self._messages.poll(timeout)):
                raise subprocess.TimeoutExpired(["astrid", *arguments], timeout)
        finally:
            if not ended:
                os.kill(process_id, signal.SIGKILL)
            code = self._messages.recv()
        written.result(timeout)
        return subprocess.CompletedProcess(["astrid", *arguments], code, *(text.result(timeout) for text in texts))

    def close(self):
        self._messages.close()
        self._socket.close()
        self._process.communicate()


def write_all(descriptor, text):
    with suppress(BrokenPipeError), open(descriptor, "w") as pipe:
        pipe.write(text)


def read_all(descriptor):
    with open(descriptor) as pipe:
        return pipe.read()


def serve(descriptor):
    """Returns only in a forked process, which is then set up as the command's."""
    for name in IMPORTS:
        importlib.import_module(name)
    for plugin in importlib.import_module("astrid.plugins").load():
        plugin.sandbox_parts()
    gc.freeze()  # a collection would touch, and so copy, every page
    with socket.socket(fileno=descriptor) as requests, Connection(os.dup(descriptor)) as messages:
        while streams := socket.recv_fds(requests, 1, 3)[1]:
            arguments, cwd, environment = messages.recv()
            process_id = os.fork()
            for number, stream in enumerate(streams):
                if not process_id:
                    os.dup2(stream, number)
                os.close(stream)
            if not process_id:
                os.chdir(cwd)
                os.environ.clear()
                os.environ.update(environment)
                sys.argv = [COMMAND, *arguments]
                return
            messages.send(process_id)
            messages.send(os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]))
    os._exit(0)


if __name__ == "__main__":
    from astrid.frontends.cli.main import main

    serve(int(sys.argv[1]))
    main()
