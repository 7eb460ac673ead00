"""Busy turns on storage that is shared, full, read-only or damaged. Each case takes a seed and yields faults."""

import contextlib
import os
import random
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor

from tests.support import workload
from tests.support.workload import (
    HEADLESS,
    MODELS,
    SHARED,
    BusyModel,
    command_faults,
    ending_faults,
    home,
    store_faults,
)

OWN_MOUNTS = ("unshare", "--map-root-user", "--mount")  # the cases that mount must be run under this
PAGE = 4096
UNEXPLAINED = re.compile(r"Traceback|Internal error|\w+Error[:(]|never retrieved")
COMMANDS = (("sessions",), ("sessions", "search", "go"), ("rewind", "--yes"), ("audit", "verify"), ("schedule", "list"))


def run(place, *arguments):
    with place.start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            output, errors = process.communicate(timeout=100)
        finally:
            process.kill()
    return subprocess.CompletedProcess(arguments, process.returncode, output, errors)


def busy_turn(place, chance, *resume, steps=5):
    place.server.respond = BusyModel(chance.random(), steps)
    return run(place, *resume, "--model", chance.choice(MODELS), *HEADLESS, "go on")


def said(done):
    return (done.stdout + done.stderr).decode()


def manner_faults(done):
    """It may fail, but only with a reason that is meant to be read."""
    text = said(done)
    if found := UNEXPLAINED.search(text):
        yield f"unexplained in {done.args[0]}: {text[max(0, found.start() - 100) : found.end() + 300]}"
    elif done.returncode not in (0, 1, 2) or (done.returncode and not text):
        yield f"exit {done.returncode} from {done.args[0]}: {text[-300:]}"


def crowd(seed):
    """Eight at once, in a new store, all editing the same files."""
    with workload.workplace() as place, ThreadPoolExecutor(8) as pool:
        models = [BusyModel(f"{seed}.{number}", steps=2, first=number * 1000) for number in range(8)]
        children = BusyModel(seed, steps=8, first=8000)

        def respond(request):
            errand = re.search(r"errand (\d)", request.user_text)
            return (models[int(errand[1])] if errand else children)(request)

        place.server.respond = respond
        runs = list(pool.map(lambda n: run(place, "--model", MODELS[n % 3], *HEADLESS, f"errand {n}"), range(8)))
        texts = workload.files(place)
        for done in runs:
            shown = workload.events(done.stdout)
            yield from manner_faults(done)
            if done.returncode:
                yield f"failed: {said(done)[-300:]}"
                continue
            yield from store_faults(place, shown[-1]["session_id"], shown)
            yield from lost_edits(shown, texts)
        yield from ending_faults(place, "-c")


def lost_edits(shown, texts):
    for event in shown:
        if event["type"] == "tool_result" and event["status"] == "ok" and "shared/" in event["title"]:
            for line in re.findall(r"^\+(edit \d+\n)", event["details"]["hunks"], re.MULTILINE):
                yield from (f"lost: {line!r}" for name in SHARED if name in event["title"] and line not in texts[name])


@contextlib.contextmanager
def mounted(folder, *how):
    subprocess.run(["mount", *how, folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def full_disk(seed):
    """The home, the project or both run out of room at a random point, and then room is made."""
    chance = random.Random(seed)
    with workload.workplace() as place, contextlib.ExitStack() as stack:
        top = place.project.parent
        folder = chance.choice([top, top, home(place), place.project])
        copy = stack.enter_context(tempfile.TemporaryDirectory())
        shutil.copytree(folder, copy, dirs_exist_ok=True)
        stack.enter_context(mounted(folder, "-t", "tmpfs", "-o", "size=32m", "small"))
        shutil.copytree(copy, folder, dirs_exist_ok=True)
        ballast = stack.enter_context(tempfile.TemporaryFile(dir=folder))
        resume = ["-c"] * (chance.random() < 0.5)
        shown = workload.events(busy_turn(place, chance, steps=1).stdout) if resume else []
        room = chance.randrange(5 if folder == place.project else chance.choice([12, 100, 400])) * PAGE
        os.posix_fallocate(ballast.fileno(), 0, shutil.disk_usage(folder).free - room)
        done = busy_turn(place, chance, *resume, steps=8)
        shown += workload.events(done.stdout)
        yield from manner_faults(done)
        if done.returncode and not re.search("disk|space", said(done)[-2000:]):
            yield f"no cause given: {said(done)[-300:]}"
        yield from workload.file_faults(place)
        ballast.close()
        if any(event.get("event_id") for event in shown):
            yield from store_faults(place, None, shown)
            yield from ending_faults(place, "-c")
        else:
            yield from ending_faults(place)
        yield from (f"taken for damaged: {file.name}" for file in home(place).rglob("*.damaged-*"))


def read_only_home(seed):
    """Nothing may run unrecorded, and the way out that astrid names must work."""
    chance = random.Random(seed)
    with workload.workplace() as place:
        if chance.random() < 0.6:
            busy_turn(place, chance, steps=1)
        elif chance.random() < 0.5:
            shutil.rmtree(home(place))
        before, folder = workload.files(place), home(place).parent
        place.server.respond = BusyModel(seed, steps=2)
        with mounted(folder, "--bind", "-o", "ro", folder):
            done = run(place, *HEADLESS, "go on")
            yield from manner_faults(done)
            if not done.returncode or "ASTRID_HOME" not in said(done) or workload.files(place) != before:
                yield f"not refused with a way out: {said(done)[-300:]}"
            yield from manner_faults(run(place, *chance.choice(COMMANDS)))
            place.environment["ASTRID_HOME"] = str(folder.with_name("elsewhere"))
            yield from command_faults(place, *HEADLESS, "go on")
            if workload.files(place) == before:
                yield "no work was done with ASTRID_HOME set"


def damaged_database(seed):
    """Pages of the session or checkpoint database are wiped, scrambled or cut off."""
    chance = random.Random(seed)
    with workload.workplace() as place:
        busy_turn(place, chance, steps=2)
        file = chance.choice([home(place) / "astrid.db", *home(place).rglob("checkpoints.db")])
        data = bytearray(file.read_bytes())
        pages = len(data) // PAGE
        if chance.random() < 0.2:
            del data[chance.randrange(1, pages) * PAGE :]
        else:
            for page in chance.sample(range(pages), chance.choice([1, 3, pages // 2, pages])):
                data[page * PAGE : (page + 1) * PAGE] = chance.choice([bytes, chance.randbytes])(PAGE)
        file.write_bytes(data)
        yield from watched(file, lambda: busy_turn(place, chance, "-c", steps=2))
        yield from watched(file, lambda: run(place, *chance.choice(COMMANDS)))
        for _ in range(2):  # the first may be the one that meets the damage
            done = yield from watched(file, lambda: busy_turn(place, chance, steps=2))
            if not done.returncode and "Cannot keep checkpoints" not in said(done):
                return
        yield f"still broken: {said(done)[-300:]}"


def watched(file, command):
    """If this command sets the file aside, it must say so, and keep it as it found it."""
    found, earlier = file.exists() and file.read_bytes(), set(file.parent.glob("*.damaged-*.db"))
    done = command()
    yield from manner_faults(done)
    for kept in set(file.parent.glob("*.damaged-*.db")) - earlier:
        if kept.name not in said(done):
            yield f"set aside without a word: {kept.name}"
        if kept.read_bytes() != found:
            yield f"overwritten: {kept.name}"
    return done


CASES = {case.__name__: case for case in (crowd, full_disk, read_only_home, damaged_database)}
