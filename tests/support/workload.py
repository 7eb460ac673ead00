"""Tool-heavy turns for the fault campaigns, and what must hold of a project and its store afterwards."""

import contextlib
import itertools
import json
import random
import re
import sqlite3
import subprocess
from pathlib import Path

from benchmarks.scratch import scratch
from tests.support.model import Call, Say

MODELS = ("anthropic/claude-opus-5-6", "openai/gpt-6.2-sol", "local/test")
WINDOW = 200_000
FILLER = "some words to fill a line\n" * 200
WHOLE = re.compile(rf"begin\n(edit \d+\n)*MARK\n{FILLER}end\n")
TEXT = f"begin\nMARK\n{FILLER}end\n"
SHARED = [f"shared/{number}.txt" for number in range(3)]
HEADLESS = ("--mode", "guided", "--output-format", "stream-json", "-p")


@contextlib.contextmanager
def workplace():
    """A git repository, and a server that speaks for all of MODELS."""
    with scratch() as place:
        url = f"{place.server.url}/v1"
        place.server.context_window, place.server.require_key = WINDOW, False
        place.environment |= {"OPENAI_API_KEY": place.server.key, "OPENAI_BASE_URL": url}
        (home(place) / "config.toml").write_text(
            f'providers.local = {{ api = "openai-chat", base_url = "{url}", context_window = {WINDOW} }}\n'
        )
        (place.project / "shared").mkdir()
        for name in SHARED:
            (place.project / name).write_text(TEXT)
        subprocess.run(["git", "init", "-q"], cwd=place.project, env=place.environment, check=True)
        yield place


def home(place):
    return Path(place.environment["HOME"], ".astrid")


class BusyModel:
    """Works until it has given `steps` replies, and then says that it is done."""

    def __init__(self, seed, steps=float("inf"), first=0):
        self.random, self.steps, self.numbers = random.Random(seed), steps, itertools.count(first)

    def __call__(self, request):
        if "about to be replaced by a summary" in request.user_text:
            return Say("## Progress\nSome files were changed.")
        child = "child's errand" in request.user_text
        self.steps -= 1
        if self.steps < 0 or (child and len(request.results) > 2):
            return Say("done")
        kinds = [self.write, self.edit, self.patch, self.command, self.job] + [self.task] * 2 * (not child)
        calls = [kind(next(self.numbers)) for kind in self.random.choices(kinds, k=self.random.randint(2, 4))]
        calls = [call if call.name in request.tools else unlisted(call) for call in calls]
        full = not child and self.random.random() < 0.25
        return Say("Working.", *calls, reasoning="hmm", chunk=100_000, input_tokens=WINDOW * 9 // 10 if full else None)

    def write(self, number):
        return Call("write_file", file_path=f"written/{number}.txt", content=TEXT)

    def edit(self, number):
        name = self.random.choice(SHARED)
        return Call("edit_file", file_path=name, old_string="MARK", new_string=f"edit {number}\nMARK")

    def patch(self, number):
        updates = "".join(f"*** Update File: {name}\n@@\n+edit {number}\n MARK\n" for name in SHARED[:2])
        lines = "".join(f"+{line}\n" for line in TEXT.splitlines())
        added = f"*** Add File: patched/{number}.txt\n{lines}"
        return Call("apply_patch", input=f"*** Begin Patch\n{updates}{added}*** End Patch")

    def command(self, number):
        return Call("bash", command=f"touch {number}.empty; sleep 300 > /dev/null 2>&1 & echo ran")

    def job(self, number):
        return Call("bash", command=f"touch {number}.empty; sleep 300", background=True)

    def task(self, _):
        return Call("task", description="work", prompt="A child's errand.", background=self.random.random() < 0.3)


def unlisted(call):
    return Call("use_tool", name=call.name, arguments=json.loads(call.arguments))


def files(place):
    texts = {}
    for path in place.project.rglob("*"):
        if path.is_file() and not (name := str(path.relative_to(place.project))).startswith(".git/"):
            with contextlib.suppress(FileNotFoundError):  # the recorder removes a killed astrid's temporary files
                texts[name] = path.read_text()
    return texts


def file_faults(place, just_killed=False):
    """A kill between naming a finished draft and renaming it leaves it there, whole, until astrid next starts."""
    for name, text in files(place).items():
        if not name.endswith((".txt", ".empty")) and not just_killed:
            yield f"litter: {name}"
        elif not name.endswith(".empty") and not WHOLE.fullmatch(text):
            yield f"half-written: {name}"


def events(output):
    """Of stream-json. A last line without its end was never shown."""
    return [json.loads(line) for line in output.split(b"\n")[:-1]]


def store_faults(place, session, shown):
    with contextlib.closing(sqlite3.connect(home(place) / "astrid.db")) as db:
        if (verdict := db.execute("PRAGMA integrity_check").fetchone()[0]) != "ok":
            yield f"damaged: {verdict}"
        rows = db.execute("SELECT id, time, body FROM events WHERE session = coalesce(?, session)", (session,))
        stored = {number: json.loads(body) | {"time": time} for number, time, body in rows}
    for event in shown:
        kept = stored.get(event.get("event_id"), {})
        if event.get("event_id") and any(kept.get(key) != event.get(key) for key in ("type", "time", "content")):
            yield f"lost: {event['type']} {event['event_id']}"


def ending_faults(place, *resume):
    """The session must take one more turn, with a history that the server accepts."""
    place.server.respond = BusyModel(0, steps=0)
    yield from command_faults(place, *resume, "-p", "finish")
    yield from (f"rejected: {reason}" for reason in place.server.rejected)
    yield from command_faults(place, "audit", "verify")
    yield from file_faults(place)


def command_faults(place, *arguments):
    try:
        place.astrid(*arguments)
    except RuntimeError as error:
        yield f"failed: {error}"
