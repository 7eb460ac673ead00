"""The command in a real pseudo-terminal, read back through a terminal emulator."""

import contextlib
import os
import pty
import select
import signal
import subprocess
import sys
import termios
import time

import pyte

from tests.support.forked import ASTRID, SERVERS

# A new session's leader gets its controlling terminal here, as forking in a threaded test run is unsafe.
LOGIN = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
ALTERNATE_SCREEN = 1049


class Screen(pyte.Screen):
    def reset_mode(self, *modes, **options):
        super().reset_mode(*modes, **options)
        if ALTERNATE_SCREEN in modes:
            self.reset()


class Terminal:
    """Use it in a `with`. It runs in this process's environment, so use the `home` fixture too.

    In a test it comes from a fork server, unless `installed` asks for a start like the user's.
    """

    def __init__(self, *arguments, cwd, columns=100, rows=30, term="xterm-256color", installed=False):
        self.fd, child = pty.openpty()
        self.screen = Screen(columns, rows)
        self.stream = pyte.ByteStream(self.screen)
        self.output = b""
        self.resize(columns, rows)
        environment = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        environment["TERM"] = term
        if SERVERS.can_start(environment) and not installed:
            self.process = SERVERS.start_in_terminal(arguments, cwd, environment, child)
        else:
            command = [sys.executable, "-S", "-c", LOGIN, ASTRID, *arguments]
            self.process = subprocess.Popen(command, stdin=child, cwd=cwd, env=environment)
        os.close(child)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGKILL)
        self.hang_up()
        self.process.wait()

    @property
    def text(self):
        # pyte's own `display` trips over the remains of a wide character.
        rows = ([self.screen.buffer[y][x].data for x in range(self.screen.columns)] for y in range(self.screen.lines))
        return "\n".join("".join(row).rstrip() for row in rows)

    def type(self, text):
        os.write(self.fd, text.encode())

    def resize(self, columns, rows):
        self.screen.resize(rows, columns)
        termios.tcsetwinsize(self.fd, (rows, columns))

    def hang_up(self):
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None

    def read(self, seconds):
        """Whether anything was drawn in that time."""
        data = b""
        if self.fd is not None and select.select([self.fd], [], [], seconds)[0]:
            with contextlib.suppress(OSError):  # how Linux says that the program has ended
                data = os.read(self.fd, 1 << 16)
        self.output += data
        self.stream.feed(data)
        return bool(data)

    def wait_for(self, text, seconds=30):
        self.wait_until(lambda: text in self.text, seconds)

    def wait_until(self, condition, seconds=30):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"gave up waiting; the screen shows:\n{self.text}"
            if not self.read(0.02):
                time.sleep(0.005)

    def settle(self, seconds=0.4):
        """Wait until nothing has been drawn for a while, as a person would before answering."""
        self.wait_until(lambda: not self.read(seconds))

    def wait_for_exit(self):
        self.wait_until(lambda: self.process.poll() is not None)
        while self.read(0):
            pass
        return self.process.returncode
