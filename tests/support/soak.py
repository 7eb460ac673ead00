"""Rounds of everyday work in one terminal, and whether what the process holds stays level. It reads Linux's /proc."""

import contextlib
import json
import random
import re
import statistics
from collections import deque
from pathlib import Path
from typing import NamedTuple

from tests.support.model import Call, Say

WINDOW = 200_000
CONFIG = f'mode = "guided"\nbudget.session_usd = 1e6\nproviders.anthropic.context_window = {WINDOW}\n'
COMPACT_EVERY = 4  # rounds
MEMORY_SLACK = 1.03
COUNT_SLACK = 3  # pools of threads and connections fill when work happens to overlap
ERRAND = "Look around and report."
WORDS = ("total", "ledger", "parse", "window", "cache", "branch", "retry", "token", "index", "value")


class Sample(NamedTuple):
    megabytes: float
    descriptors: int
    threads: int
    processes: int

    @classmethod
    def of(cls, process_id):
        """The sum of the command, which draws the screen, and its first child, which hosts the session."""
        host = int(Path(f"/proc/{process_id}/task/{process_id}/children").read_text().split()[0])
        folders = [Path(f"/proc/{process_id}"), Path(f"/proc/{host}")]
        kilobytes = sum(int(re.search(r"VmRSS:\s*(\d+)", (it / "status").read_text())[1]) for it in folders)
        descriptors, threads = (sum(len(list((it / name).iterdir())) for it in folders) for name in ("fd", "task"))
        return cls(kilobytes / 1000, descriptors, threads, descendants(process_id))


def descendants(process_id):
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parents[int(path.parent.name)] = int(path.read_text().rpartition(")")[2].split()[1])
    family = [process_id]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return len(family) - 1


def growth(samples):
    """What is higher in the last quarter than in the second. The first is for warming up."""
    quarter = len(samples) // 4
    early, late = (zip(*part, strict=True) for part in (samples[quarter : 2 * quarter], samples[-quarter:]))
    grown = {}
    for name, before, after in zip(Sample._fields, early, late, strict=True):
        if name == "megabytes":
            before, after = statistics.median(before), statistics.median(after)
            level = after <= before * MEMORY_SLACK
        else:
            before, after = max(before), min(after)
            level = after <= before + COUNT_SLACK
        if not level:
            grown[name] = (before, after)
    return grown


class Soak:
    """Plays both the user and the model. Start the terminal with CONFIG."""

    def __init__(self, terminal, server, seed):
        self.rounds = self.compactions = 0
        self._terminal, self._server, self._random = terminal, server, random.Random(seed)
        self._steps, self._child_steps = deque(), deque()
        server.respond = self._respond
        terminal.wait_for("guided")

    def round(self):
        """One interrupted turn and one whole one. Gives what the process holds afterwards."""
        self.rounds += 1
        number, terminal = self.rounds, self._terminal
        self._steps.append(Say(f"Pondering {number}.", stall=True))
        terminal.type(f"think about {number}\r")
        terminal.wait_for(f"Pondering {number}.")
        terminal.type("\x1b")
        terminal.wait_until(lambda: "Interrupted" in terminal.text.partition(f"Pondering {number}.")[2])
        self._plan(number)
        terminal.type(f"work on {number}\r")
        terminal.wait_until(lambda: f"Finished {number}." in terminal.text and "Working" not in terminal.text, 90)
        assert not self._server.rejected, self._server.rejected
        self._server.requests.clear()
        terminal.output = b""
        return Sample.of(terminal.process.pid)

    def _plan(self, number):
        name, job = f"part_{number % 5}.py", Call("bash", command="echo started; sleep 600", background=True)
        code = "".join(f"# {self._words(8)}\n" for _ in range(60)) + "result = 0\n"
        read, search = Call("read_file", file_path=name), Call("grep", pattern="result")
        edit = Call("edit_file", file_path=name, old_string="result = 0", new_string=f"result = {number}")
        answer = f"{self._words(60)}\n\n- **{self._words(3)}**\n\n```python\n{code[-300:]}```\n\nFinished {number}."
        full = WINDOW * 9 // 10 if number % COMPACT_EVERY == 1 else None
        self._child_steps += [Say("", read, job), Say(self._words(40))]
        self._steps += [
            Say(self._words(20), Call("bash", command=f"rm -f {name}"), job, reasoning=self._words(40)),
            lambda request: Say("", Call("write_file", file_path=name, content=code), stop(request), chunk=500),
            Say("", read, search, Call("glob", pattern="*.py"), edit, Call("bash", command=f"tail -n 20 {name}")),
            Say("", Call("task", description="look", prompt=ERRAND), input_tokens=full),
            Say(answer),
        ]

    def _respond(self, request):
        if "about to be replaced by a summary" in request.user_text:
            self.compactions += 1
            return Say(f"## Progress\n{self._words(30)}")
        assert '"is_error": true' not in json.dumps(request.body["messages"][-1]), request.body["messages"][-1]
        step = (self._child_steps if ERRAND in request.user_text else self._steps).popleft()
        return step(request) if callable(step) else step

    def _words(self, count):
        return " ".join(self._random.choices(WORDS, k=count))


def stop(request):
    """Stops the job that the latest result names."""
    return Call("use_tool", name="job_stop", arguments={"id": re.search(r"[Jj]ob (\d+)", request.results[-1])[1]})
