"""Times everything, small and large: `python -m benchmarks.wide [small] [large]`. It fails if something has no case."""

import asyncio
import itertools
import os
import resource
import shlex
import subprocess
import sys
import time

from astrid import plugins
from astrid.frontends.cli import main as cli
from astrid.frontends.cli.subcommands import load
from astrid.host.sessions import overview
from astrid.plugins.checkpoints.cli import INCOMPLETE
from astrid.protocol.errors import UsageError
from astrid.protocol.events import MAIN, Answer, Approval, Picked, Question
from astrid.protocol.messages import Reply, ToolResult
from astrid.runtime.commands import available
from astrid.runtime.options import Options
from astrid.runtime.session import Session
from benchmarks.wide import cases, services
from benchmarks.wide.front_ends import FRONT_ENDS
from benchmarks.wide.world import SIZES, world
from tests.support.cluster_servers import MISSING, VALKEY
from tests.support.driver import Driver
from tests.support.model import Call, Say

FAILURES = []


def clocks(own=True):
    """Elapsed and processor seconds. A child's count once it has ended, and ours include the model server's."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter(), own * time.process_time() + children.ru_utime + children.ru_stime


def row(label, start, end, failure=""):
    if bool(failure) != label.endswith("refused"):
        FAILURES.append(f"{label}: {failure or 'it was not refused'}")
    elapsed, processor = ((after - before) * 1000 for before, after in zip(start, end, strict=True))
    print(f"{label}: {elapsed:,.0f} ms, CPU {processor:,.0f}", file=sys.stderr)
    return label, (elapsed, processor)


def require_cases(names, labels):
    if missing := [name for name in names if not any(f"{label} ".startswith(f"{name} ") for label in labels)]:
        sys.exit(f"No case times {', '.join(missing)}. Add to benchmarks/wide/cases.py.")


def subcommand_names():
    for name, location in cli.subcommands().items():
        yield name
        yield from (f"{name} {verb}" for verb in getattr(load(name, location), "commands", ()))


async def tools(here, session):
    """From the stored reply to the stored result, which leaves the model server out."""
    marks = []
    require_cases([f"/{it.name}" for it in available(session) if it.built_in], cases.listed(cases.COMMANDS))
    require_cases(session.tools, cases.TOOLS)

    def hear(entry):
        match entry.event:
            case Reply() | ToolResult() if entry.agent == MAIN:
                marks.append((clocks(), entry.event))
            case Approval() | Question():
                session.answer(entry.event.id, Answer("once") if isinstance(entry.event, Approval) else Picked((0,)))

    session.subscribe(hear)
    for label, arguments in cases.TOOLS.items():
        filled = {name: here.fill(value) if isinstance(value, str) else value for name, value in arguments.items()}
        here.place.server.script(Say("", Call(label.split()[0], **filled), chunk=4096))
        marks.clear()
        session.send("go")
        outcome = await session.wait()
        assert outcome.stop == "done", (label, outcome)
        (start, _), (end, result) = marks[:2]
        here.place.server.requests.clear()
        yield row(label, start, end, "" if result.status == "ok" else result.content)


async def commands(session):
    driver = Driver(session)
    for label in cases.listed(cases.COMMANDS):
        start, failure = clocks(), ""
        try:
            await driver.command(label.removesuffix("refused"))
        except UsageError as error:
            failure = str(error)
        await session.wait()
        yield row(label, start, clocks(), failure)


async def in_session(here):
    start = clocks()
    session = await Session.open(Options(here.place.project, resume=here.words["session"]), plugins.load())
    try:
        await session.transcript()
        rows = [row("open the session", start, clocks())]
        start = clocks()
        await overview()
        rows.append(row("the dashboard's list", start, clocks()))
        return rows + [each async for each in tools(here, session)] + [each async for each in commands(session)]
    finally:
        await session.close()


def front_ends(here):
    block = f"```python\n{here.words['code']}```\n\n"
    scenes = {"answer": (None, ""), "code block": (None, block), "resume": (here.words["session"], "")}
    for front_end in FRONT_ENDS:
        for scene, (session, text) in scenes.items():
            last_word = os.urandom(4).hex()  # a resumed session shows the earlier ones
            here.place.server.script(Say(text + last_word))
            start = clocks(own=False)
            front_end(here.place, session, last_word)
            yield row(f"{front_end.__name__}: {scene}", start, clocks(own=False))


def with_servers(here):
    for label, work in itertools.chain(services.cluster(here), services.chat(here)):
        start = clocks(own=False)
        work()
        yield row(f"astrid {label}", start, clocks(own=False))


def subcommands(here):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    for label in cases.listed(cases.SUBCOMMANDS):
        words = [here.fill(word) for word in shlex.split(label.removesuffix("refused").removesuffix("incomplete"))]
        start, expected = clocks(own=False), INCOMPLETE if label.endswith("incomplete") else 0
        with here.place.start(*words, **pipes) as process:
            output, _ = process.communicate(here.place.server.key if words[0] == "login" else "")
        failure = "" if process.returncode == expected else f"exit {process.returncode}: {output[-500:]}"
        yield row(f"astrid {label}", start, clocks(own=False), failure)


def measure(size):
    with world(size) as here:
        return dict([*front_ends(here), *asyncio.run(in_session(here)), *subcommands(here), *with_servers(here)])


def main():
    if not VALKEY:
        sys.exit(f"This {MISSING}.")
    front_end_names = (each.__name__ for each in FRONT_ENDS)
    require_cases(subcommand_names(), [*cases.listed(cases.SUBCOMMANDS), *services.TIMED, *front_end_names])
    columns = {name: measure(SIZES[name]) for name in sys.argv[1:] or SIZES}
    last = list(columns.values())[-1]
    print(f"{'ms, slowest first':50}" + "".join(f"{name:>10}{'CPU':>8}" for name in columns))
    for label in sorted(last, key=last.get, reverse=True):
        print(f"{label:50}" + "".join("{:10,.0f}{:8,.0f}".format(*column[label]) for column in columns.values()))
    sys.exit("\n".join(FAILURES) or None)


if __name__ == "__main__":
    main()
