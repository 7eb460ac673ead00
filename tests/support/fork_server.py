"""Starts a Python program by forking a process that has done its imports, as they are most of a short run.

The new process has its own arguments, folder, environment and standard streams. Its parent only reports how it ended.
"""

import gc
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe

# The server's code, with the program's imports before it and the program's start after it.
SERVE = f"import runpy; runpy.run_path({__file__!r})['serve']()"


class ForkServer:
    def __init__(self, command, environment):
        self._requests, theirs = socket.socketpair()
        with theirs:
            # Python sets up its standard streams once, for the kind of file that it finds, so none may be seekable.
            pipes = {"stdin": theirs, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            self._process = subprocess.Popen(command, cwd="/", env=environment, start_new_session=True, **pipes)

    def start(self, argv, *, cwd, env, stdin=0, stdout=1, stderr=2, text=False):
        """Like `subprocess.Popen`. The process leads a session, with `stdin` as its terminal if that is one."""
        reports, theirs = Pipe()
        try:
            with theirs, ExitStack() as sent:
                ends = [_ends(number, it, text, sent) for number, it in enumerate((stdin, stdout, stderr))]
                socket.send_fds(self._requests, [b"."], [theirs.fileno(), *(descriptor for descriptor, _ in ends)])
            reports.send(([os.fsdecode(word) for word in argv], os.path.abspath(cwd), dict(env)))
            return ForkedProcess(argv, reports, *(pipe for _, pipe in ends))
        except (EOFError, ConnectionError):
            raise RuntimeError(f"The fork server ended:\n{self.close()}") from None

    def close(self):
        self._requests.close()
        return self._process.communicate()[1].decode()


def _ends(number, stream, text, sent):
    """The descriptor that the process gets for a standard stream, and our end of it if it is a pipe."""
    if stream == subprocess.DEVNULL:
        theirs, ours = os.open(os.devnull, os.O_RDWR), None
    elif stream == subprocess.PIPE:
        reading, writing = os.pipe()
        theirs, kept, mode = (writing, reading, "r") if number else (reading, writing, "w")
        ours = open(kept, mode if text else f"{mode}b")  # noqa: SIM115 - the process object closes it
    else:
        return stream if isinstance(stream, int) else stream.fileno(), None
    sent.callback(os.close, theirs)
    return theirs, ours


class ForkedProcess:
    """Has the methods of `subprocess.Popen`."""

    def __init__(self, argv, reports, stdin, stdout, stderr):
        self.stdin, self.stdout, self.stderr = stdin, stdout, stderr
        self.args, self.pid, self.returncode = argv, reports.recv(), None
        self._reports, self._reading = reports, threading.Lock()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pipe in filter(None, (self.stdin, self.stdout, self.stderr)):
            pipe.close()
        self.wait()

    def communicate(self, input=None, timeout=None):
        threads = ThreadPoolExecutor(3)
        written = threads.submit(self._feed, input)
        outputs = [pipe and threads.submit(pipe.read) for pipe in (self.stdout, self.stderr)]
        threads.shutdown(wait=False)
        self.wait(timeout)
        written.result(timeout)
        return tuple(output and output.result(timeout) for output in outputs)

    def _feed(self, data):
        if self.stdin:
            with suppress(BrokenPipeError), self.stdin:
                if data:
                    self.stdin.write(data)

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        with self._reading:
            if self.returncode is None:
                if not self._reports.poll(timeout):
                    raise subprocess.TimeoutExpired(self.args, timeout)
                with self._reports:
                    self.returncode = self._reports.recv()
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def serve():
    """Returns only in a forked process, which is then set up as the program's. Requests come on standard input."""
    gc.freeze()  # a collection would touch, and so copy, every page
    with socket.socket(fileno=os.dup(0)) as requests:
        while (descriptors := socket.recv_fds(requests, 1, 4)[1]) and os.fork():
            _close(descriptors)
            _reap()
    if not descriptors:
        _reap()
        os._exit(0)
    with Connection(descriptors[0]) as reports:
        if process_id := os.fork():
            _close([0, 1, 2, *descriptors[1:]])
            with suppress(OSError):  # the test may no longer be listening
                status = os.waitpid(process_id, 0)[1]
                reports.send(os.waitstatus_to_exitcode(status))
            os._exit(0)
        _set_up(*reports.recv(), descriptors[1:])
        reports.send(os.getpid())


def _set_up(argv, cwd, environment, streams):
    if os.isatty(streams[0]):
        os.login_tty(os.dup(streams[0]))
    else:
        os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    _close(streams)
    sys.stdout.reconfigure(line_buffering=os.isatty(1))
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = argv


def _reap():
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _close(descriptors):
    for descriptor in descriptors:
        os.close(descriptor)
