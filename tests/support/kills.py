"""Kills astrid at random points of busy turns, and says what went wrong. Linux only.

Each round resumes the session that the last one killed. The seed fixes the kill points, but not the threads' timing.
"""

import ctypes
import os
import random
import signal
import subprocess
import threading
import time
from pathlib import Path

from tests.support import workload
from tests.support.workload import HEADLESS, BusyModel, command_faults, ending_faults, file_faults, store_faults

PATIENCE_SECONDS = 60
PR_SET_CHILD_SUBREAPER = 36


def killed_turn(place, arguments, chance):
    """The events shown before the kill, and whether astrid lived to be killed."""
    early = "-c" in arguments and chance.random() < 0.15  # while it starts and mends the last kill's work
    lines, delay = (0, chance.uniform(0, 0.6)) if early else (chance.randint(2, 60), chance.uniform(0, 0.02))
    with place.start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        watchdog = threading.Timer(PATIENCE_SECONDS, process.terminate)
        watchdog.start()
        output = b""
        while lines and (line := process.stdout.readline()):
            output += line
            lines -= b'"type":"delta"' not in line
        time.sleep(delay)
        process.kill()
        watchdog.cancel()
        output += process.stdout.read()
    shown = workload.events(output)
    return shown, not lines and not any(event["type"] == "result" for event in shown)


def orphan_faults():
    """Whatever outlives astrid becomes a child of this process, so none can hide."""
    deadline = time.monotonic() + PATIENCE_SECONDS / 4
    while True:
        try:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.002)
        except ChildProcessError:
            return
        if time.monotonic() > deadline:
            for child in Path(f"/proc/self/task/{os.getpid()}/children").read_text().split():
                yield f"orphan: {Path(f'/proc/{child}/cmdline').read_bytes()[:80]}"
                os.kill(int(child), signal.SIGKILL)
            deadline = time.monotonic() + 1


def session_faults(seed, kills, model, counts):
    """Call it in a process of its own, as that adopts and ends every orphan."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    chance, shown, drafts = random.Random(seed), [], set()
    with workload.workplace() as place:
        before = workload.files(place)
        place.server.respond = BusyModel(seed)
        for number in range(kills):
            resume = ["-c"] if number else []
            events, alive = killed_turn(place, [*resume, "--model", model, *HEADLESS, "go on"], chance)
            shown += events
            counts["kills"] += 1
            if not alive:
                yield f"not resumed: {events[-1:]}"
            yield from orphan_faults()
            yield from file_faults(place, just_killed=True)
            drafts |= {name for name in workload.files(place) if name.endswith(".tmp")}
        yield from ending_faults(place, "-c")
        yield from store_faults(place, None, shown)
        yield from command_faults(place, "rewind", "--yes", "--turn", "1")
        changed = {name for name, _ in workload.files(place).items() ^ before.items()}
        yield from (f"not rewound: {name}" for name in changed)
    counts["drafts left until the next start"] += len(drafts)
    counts["sessions"] += 1
    counts.update(filter(None, map(kind, shown)))


def kind(event):
    match event:
        case {"type": "tool_result", "status": status}:
            return f"results {status}"
        case {"type": "call_started", "tool": tool}:
            return f"calls of {tool}"
        case {"type": "spent"}:
            return "compactions"
        case {"type": "spawned"}:
            return "sub-agents"
    return None
