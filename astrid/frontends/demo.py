"""`astrid demo`: a scripted model drives the real runtime in a scratch project."""

import asyncio
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from textwrap import indent

from msgspec import Struct

from astrid.frontends.common import follow, post
from astrid.host.client import LocalHost
from astrid.protocol.dialogs import ChecklistDialog
from astrid.protocol.errors import AstridError
from astrid.protocol.events import MAIN, Answer, Approval, Delta, Entry, Outcome, Picked, Remark, Rewound, Spawned
from astrid.protocol.messages import Diff, History, Message, Reply, Text, ToolCall, ToolResult, Usage, UserMessage
from astrid.protocol.requests import Client, OpenSession, Respond, RunCommand, SendMessage, SessionOptions, WaitForTurn
from astrid.protocol.updates import Update
from astrid.util.console import say

FILES = {
    "bill.py": '''\
def split(cents, people):
    """What each person pays, in cents."""
    share = cents // people
    return [share for seat in range(people)]
''',
    "dinner.py": """\
from bill import split


def settle(cents, guests):
    return dict(zip(guests, split(cents, len(guests))))
""",
    "test_bill.py": """\
import unittest

from bill import split


class SplitTest(unittest.TestCase):
    def test_an_even_bill(self):
        self.assertEqual(split(900, 3), [300, 300, 300])

    def test_no_cent_is_lost(self):
        self.assertEqual(sum(split(1000, 3)), 1000)
""",
}
PROMPT = "Splitting a bill loses a cent. Find out why, and fix it."
TEST = "python3 -B -m unittest"


class ScriptStep(Struct, frozen=True):
    text: str
    calls: tuple[tuple[str, dict[str, str]], ...] = ()
    fails: bool = False  # whether its calls are meant to
    hint: str = ""  # what to press, for someone at a terminal


def _call(tool: str, **arguments: str) -> tuple[str, dict[str, str]]:
    return tool, arguments


_TRACE = "Find where bill.py loses the cent."
_IMPACT = "Would uneven shares break anything?"
_CALLERS = "List the callers of split()."

MAIN_STEPS = (
    ScriptStep(
        "This is a demo: my words are a script, but the tools, approvals and checkpoints are real, in a scratch "
        "folder. First, the tests.",
        (_call("bash", command=TEST),),
        fails=True,
    ),
    ScriptStep(
        "Three shares of 1000 add up to 999. I'll have the cause and the callers looked into side by side.",
        (
            _call("task", description="Trace the lost cent", prompt=_TRACE, agent="explore"),
            _call("task", description="Check what a fix would touch", prompt=_IMPACT),
        ),
        hint="Press **Tab** to look inside an agent, and **Esc** to come back.",
    ),
    ScriptStep(
        "The remainder is dropped, and no caller needs equal shares.", (_call("read_file", file_path="bill.py"),)
    ),
    ScriptStep(
        "The first few people can each pay one cent more.",
        (
            _call(
                "edit_file",
                file_path="bill.py",
                old_string="    share = cents // people\n    return [share for seat in range(people)]",
                new_string="    share, extra = divmod(cents, people)\n"
                "    return [share + (seat < extra) for seat in range(people)]",
            ),
        ),
        hint="Edits wait for you: press **y** to allow this one, or **n** to deny it.",
    ),
    ScriptStep("Now the tests again.", (_call("bash", command=TEST),)),
    ScriptStep(
        "Fixed: both tests pass. The receipt below is astrid's own record of what changed and how it was checked.",
        hint="Now take it all back: press **Esc** twice, then **Enter** at each question. **Ctrl+C** twice leaves.",
    ),
)
# By the prompt that starts each.
SUB_AGENTS = {
    _TRACE: (
        ScriptStep(
            "Reading the test and the function.",
            tuple(_call("read_file", file_path=name) for name in ("test_bill.py", "bill.py")),
        ),
        ScriptStep("`bill.py:3` rounds each share down with `//`, and nobody pays the remainder."),
    ),
    _IMPACT: (
        ScriptStep(
            "That depends on who calls it.",
            (_call("task", description="Find the callers", prompt=_CALLERS, agent="explore"),),
        ),
        ScriptStep("No. The one caller pairs each guest with a share, whatever its size."),
    ),
    _CALLERS: (
        ScriptStep("Searching for the name.", (_call("grep", pattern=r"split\("),)),
        ScriptStep("One call outside the tests.", (_call("read_file", file_path="dinner.py"),)),
        ScriptStep(
            "Only `settle()` in `dinner.py:5` calls it. It zips the shares with the guests and never compares them."
        ),
    ),
}

MESSAGE_IGNORED = "I got your message, but a script cannot follow it, so I'll carry on."
DENIED = "That was denied, so it did not run. Send any message and I'll ask again, or `/quit` to leave."
UNEXPECTED = "That is not the result that my script expects. Send any message to try again, or `/quit` to leave."
FINISHED = "My script has ended. Try `/rewind`, `/diff` or `/theme`. For a real model, `/quit` and run `astrid`."


THINKING_SECONDS = 1.2
WORD_SECONDS = 0.06


async def scripted_reply(watched: bool, history: History, show: Callable[[Delta], None]) -> Reply:
    number, step = _next_step(history.messages)
    text = f"{step.text}\n\n{step.hint}" if step.hint and watched else step.text
    if watched:
        await asyncio.sleep(THINKING_SECONDS)
        for word in re.findall(r"\S+\s*", text):
            show(Delta("text", word))
            await asyncio.sleep(WORD_SECONDS)
    calls = (
        ToolCall(f"{number}-{id(history):x}-{len(history.messages)}-{index}", tool, json.dumps(arguments))
        for index, (tool, arguments) in enumerate(step.calls)
    )
    return Reply((Text(text), *calls), "end", Usage())


def _next_step(messages: Sequence[Message]) -> tuple[int, ScriptStep]:
    """Worked out from the history alone, so that a rewind or an interruption cannot lose the place."""
    prompt = next((message.text for message in messages if isinstance(message, UserMessage)), "")
    steps = SUB_AGENTS.get(prompt, MAIN_STEPS)
    number, problem, typed = 0, "", False
    for message in messages:
        match message:
            case Reply():
                if number == len(steps) - 1 and steps[-1].text in message.text:
                    number += 1
                problem, typed = "", False
            case UserMessage():
                problem, typed = "", True
            case ToolResult() if message.call_id.partition("-")[0].isdigit():
                asked = int(message.call_id.partition("-")[0])
                if message.status != ("failed" if steps[asked].fails else "ok"):
                    number, problem = asked, DENIED if message.status == "denied" else UNEXPECTED
                elif not problem:
                    number = asked + 1
    if problem or number == len(steps):
        return number, ScriptStep(problem or FINISHED)
    step = steps[number]
    if typed and number:
        step = ScriptStep(f"{MESSAGE_IGNORED} {step.text}", step.calls, step.fails, step.hint)
    return number, step


@contextmanager
def demo_project(watched: bool) -> Iterator[tuple[Client, SessionOptions]]:
    """`watched` slows the model to reading pace. All is deleted afterwards."""
    before = dict(os.environ)
    with tempfile.TemporaryDirectory(prefix="astrid-demo-", ignore_cleanup_errors=True) as folder:
        root = Path(folder).resolve()
        home, project = root / "home", root / "split-the-bill"
        project.mkdir()
        for name, text in FILES.items():
            (project / name).write_text(text)
        flags = {
            "model": "demo/scripted-model",
            "mode": "safe",
            "permissions": {"allow": [f"bash({TEST})"]},
            "spark": {"class": "demo with a scripted model · /quit to leave"},
        }
        os.environ.update(
            ASTRID_HOME=str(home),
            CLAUDE_CONFIG_DIR=str(root / "claude"),
            PYTHON_KEYRING_BACKEND="keyring.backends.fail.Keyring",
            PATH=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]),  # it has a python3
        )
        try:
            yield LocalHost(script=partial(scripted_reply, watched)).connect("demo"), SessionOptions(project, flags)
        finally:
            os.environ.clear()
            os.environ.update(before)


async def narrate(client: Client, options: SessionOptions) -> None:
    """Play the demo without a terminal: approve everything, and print each event as a line."""
    tools: dict[str, str] = {}

    def on_update(entry: Update) -> None:
        if isinstance(entry, ChecklistDialog):
            post(client, Respond(entry.id, Picked(tuple(range(len(entry.files))))))
        if not isinstance(entry, Entry):
            return
        if isinstance(event := entry.event, Approval):
            post(client, Respond(event.id, Answer("once")))
        elif isinstance(event, Reply):
            tools.update({call.id: call.name for call in event.calls})
        if text := _describe(entry, tools):
            say(text if entry.agent == MAIN else indent(text, f"  {'  ' * entry.agent.count('.')}[{entry.agent}] "))

    try:
        await follow(client, on_update)
        await client.request(OpenSession(options))
        await client.request(SendMessage(PROMPT))
        outcome = (await client.request(WaitForTurn())).outcome
        if not outcome.receipt:
            raise AstridError(f"The demo stopped before its fix. {outcome.reason or 'Run `astrid doctor`.'}")
        say("\n> /rewind")
        await client.request(RunCommand("/rewind 1 both"))
    finally:
        await client.close()


def _describe(entry: Entry, tools: dict[str, str]) -> str:
    match event := entry.event:
        case UserMessage() if entry.agent == MAIN:
            return f"> {event.text}"
        case Reply() | Remark() | Rewound():
            return event.text
        case Spawned():
            return f"{event.name}: {event.task}"
        case Approval():
            return f"? Allow {event.tool} {event.title}? With no terminal to ask in, the demo says yes."
        case ToolResult():
            diff = f"\n{indent(event.details.hunks.rstrip(), '    ')}" if isinstance(event.details, Diff) else ""
            return f"  {tools[event.call_id]} {event.title}: {event.status}{diff}"
        case Outcome() if event.receipt:
            return f"Receipt: {event.receipt.text}"
    return ""
