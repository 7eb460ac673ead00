"""How fast a key echoes while 16 sub-agents stream, against one stream. It fails if the p95 is over twice as long.

Run `python -m benchmarks.agents_on_screen` from the repository's root. The installed command runs in a
pseudo-terminal, with a scratch home and a model server on loopback.
"""

import contextlib
import itertools
import multiprocessing
import os
import random
import select
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from tests.support.model import Call, ModelServer, Say
from tests.support.terminal import Terminal

AGENTS = 16
ROUNDS, KEYS = 3, 100  # the two cases take turns, so that a busy machine slows both
DELTAS_A_SECOND = 50  # in each stream
COLUMNS, ROWS = 160, 56  # every panel is in sight
LIMIT = 2
PROSE = (
    "The **session** is refreshed in `tokens.py`, and two of its callers skip the lock that guards it. " * 4 + "\n\n"
)


def serve(pipe: Connection, agents: int) -> None:
    """In its own process, so that its threads do not delay the stopwatch."""
    with ModelServer() as server:
        if agents:
            server.script(Say("", *(Call("task", description=f"Part {n}", prompt="Go") for n in range(agents))))
        server.respond = lambda _: Say(PROSE * 200, pace=1 / DELTAS_A_SECOND)
        pipe.send((server.url, server.key))
        pipe.recv()


@contextlib.contextmanager
def streaming(agents: int) -> Iterator[Terminal]:
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.Process(target=serve, args=(theirs, agents), daemon=True)
    server.start()
    url, key = ours.recv()
    with tempfile.TemporaryDirectory() as scratch:
        home, project = Path(scratch, "home"), Path(scratch, "project")
        (home / ".astrid").mkdir(parents=True)
        (home / ".astrid/config.toml").write_text(f"agents.parallel = {AGENTS}\n")
        project.mkdir()
        path = os.environ["PATH"]
        os.environ.clear()
        os.environ.update(HOME=str(home), PATH=path, LANG="C.UTF-8", COLORTERM="truecolor")
        os.environ.update(ANTHROPIC_BASE_URL=url, ANTHROPIC_API_KEY=key)
        os.environ.update(PYTHON_KEYRING_BACKEND="keyring.backends.fail.Keyring")
        with Terminal("go", cwd=project, columns=COLUMNS, rows=ROWS) as terminal:
            terminal.wait_until(lambda: terminal.text.count("running") >= agents and "guards" in terminal.text)
            drain(terminal, 1)
            yield terminal
    ours.send("stop")
    server.join()


def drain(terminal: Terminal, seconds: float, until: bytes = b"") -> bool:
    """Read raw output, as the emulator would cost more than what is measured. Whether `until` came in time."""
    deadline, seen = time.perf_counter() + seconds, b""
    while (left := deadline - time.perf_counter()) > 0:
        if select.select([terminal.fd], [], [], left)[0]:
            seen = seen[-4:] + os.read(terminal.fd, 1 << 16)
            if until and until in seen:
                return True
    return False


def echo_times(agents: int) -> Iterator[float]:
    pauses = random.Random(0)
    with streaming(agents) as terminal:
        for letter in itertools.islice(itertools.cycle("αβγδεζηθ"), KEYS):  # on screen only as an echo
            started = time.perf_counter()
            terminal.type(f"\x7f{letter}")
            if not drain(terminal, 5, letter.encode()):
                sys.exit("A key was never echoed.")
            yield (time.perf_counter() - started) * 1000
            drain(terminal, pauses.uniform(0.02, 0.06))


def main() -> None:
    times: dict[int, list[float]] = {0: [], AGENTS: []}
    for _, agents in itertools.product(range(ROUNDS), times):
        times[agents] += echo_times(agents)
    p95 = {agents: statistics.quantiles(sample, n=20)[-1] for agents, sample in times.items()}
    for agents, name in ((0, "one stream"), (AGENTS, f"{AGENTS} agents")):
        print(f"{name:<12}p50 {statistics.median(times[agents]):5.1f} ms   p95 {p95[agents]:5.1f} ms")
    ratio = p95[AGENTS] / p95[0]
    print(f"p95 ratio   {ratio:.2f} (at most {LIMIT})")
    sys.exit(ratio > LIMIT)


if __name__ == "__main__":
    main()
