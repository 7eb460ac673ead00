"""How long `astrid --continue` takes, and how much memory, as a session grows. The session is compacted as it goes."""

import asyncio
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

from msgspec.structs import replace

from astrid.protocol.events import MAIN, Outcome
from astrid.protocol.messages import FileVersion, Prefix, Reply, Text, ToolCall, ToolResult, Usage, UserMessage
from astrid.storage.database import Database
from astrid.storage.sessions import SqliteEventStore, list_sessions
from benchmarks.scratch import resident_mb, scratch
from tests.support.model import Say
from tests.support.terminal import Terminal

SIZES = (1000, 10_000, 100_000)  # messages
COMPACT_EVERY = 100  # turns, of four messages each
FILES = 2000
REPEATS = 5
USAGE = Usage(9000, 100, cost_usd=0.00001)


def history(prefix, messages):
    for turn in range(messages // 4):
        if turn % COMPACT_EVERY == 0:
            yield replace(prefix, carried=(UserMessage("A summary of the work so far."),))
        path = f"src/module_{turn % FILES}.py"
        yield UserMessage(f"Fix bug {turn}")
        yield Reply((ToolCall(f"call_{turn}", "read_file", json.dumps({"file_path": path})),), "end", USAGE)
        yield ToolResult(f"call_{turn}", "ok", "def total(a, b): ...\n" * 20, path, seen=(FileVersion(path, "1"),))
        yield Reply((Text(f"Fixed bug {turn}. The last answer."),), "end", USAGE)
        yield Outcome("done", USAGE, 1, 2)


async def lengthen(place, messages):
    async with Database(Path(place.environment["HOME"], ".astrid")) as database:
        (session,) = await list_sessions(database)
        log = SqliteEventStore(database, session.id, place.project)
        entries = await log.read()
        prefix = next(entry.event for entry in entries if isinstance(entry.event, Prefix))
        await log.append(MAIN, entries[-1].id, list(history(prefix, messages)), "main", None)
        log.release()


def on_screen(place):
    """The CPU seconds and megabytes of the screen and the host, once the last answer is there. Linux only."""
    with Terminal("--continue", cwd=place.project) as terminal:
        terminal.wait_for("The last answer.", 120)
        screen = terminal.process.pid
        both = [screen, int(Path(f"/proc/{screen}/task/{screen}/children").read_text().split()[0])]
        stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in both)
        ticks = sum(int(stat[11]) + int(stat[12]) for stat in stats)
        figures = ticks / os.sysconf("SC_CLK_TCK"), sum(map(resident_mb, both))
        terminal.type("/exit\r")
        terminal.wait_for_exit()
    return figures


def headless(place):
    """Its CPU seconds. Its peak memory is left out, as a child starts with the peak of this process."""
    with place.start("--continue", "-p", "Go on", stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    print("messages  first, with no bookmark  on screen         --continue -p")
    for size in [int(word) for word in sys.argv[1:]] or SIZES:
        with scratch() as place, patch.dict(os.environ, place.environment, clear=True):
            place.server.respond = lambda _: Say("The last answer.")
            place.astrid("-p", "Begin")
            asyncio.run(lengthen(place, size))
            first, *later = (on_screen(place) for _ in range(1 + REPEATS))
            seconds, megabytes = (statistics.median(column) for column in zip(*later, strict=True))
            printed = statistics.median(headless(place) for _ in range(REPEATS))
            print(f"{size:8,}  {first[0]:.2f} s, {first[1]:3.0f} MB{'':11}{seconds:.2f} s, {megabytes:3.0f} MB", end="")
            print(f"    {printed:.2f} s", flush=True)
