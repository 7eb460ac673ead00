"""The manual agrees with the product: its examples load, parse and run, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest
from typer.core import TyperGroup

from astrid import plugins
from astrid.config import toml
from astrid.config.themes import Themes
from astrid.frontends.cli import chat, main, subcommands
from astrid.plugins.capsules.registry import CapsuleManifest
from astrid.runtime.commands import available
from astrid.runtime.options import Options
from astrid.runtime.session import Session
from astrid.runtime.startup import load_project
from tests.support.model import Say

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.M | re.S)
# Words with a slash that are not astrid's commands: folders, placeholders, and commands of Telegram's BotFather.
NOT_COMMANDS = {"tmp", "proc", "name", "pdf", "newbot", "setprivacy"}


def blocks(language, pages=PAGES):
    found = ((page, *block) for page in pages for block in FENCE.findall(page.read_text()))
    return [(page.name, textwrap.dedent(text)) for page, kind, text in found if kind == language]


def prose(page):
    return FENCE.sub("", page.read_text())


def spans(page):
    return [" ".join(text.split()) for _, text in re.findall(r"(`+)(.+?)\1(?!`)", prose(page), re.S)]


def astrid_lines(script):
    """The arguments of each `astrid` command in a shell script."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        commands = [[]]
        for word in lexer:
            if word and set(word) <= set("|&;<>()"):
                commands.append([])
            elif commands[-1] or not (word == "$" or re.match(r"[A-Z_]+=", word)):
                commands[-1].append(word)
        yield from (words[1:] for words in commands if words[:1] in (["astrid"], ["scripts/astrid"]))


def find_subcommand(words):
    """The subcommand that the first words name, and the remaining words."""
    command, rest = subcommands.load(words[0], main.subcommands()[words[0]]), words[1:]
    while isinstance(command, TyperGroup) and rest and rest[0].isalpha() and rest[0].islower():
        assert rest[0] in command.commands, f"astrid {shlex.join(words)}"
        command, rest = command.commands[rest[0]], rest[1:]
    return command, rest


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_reference_is_current_and_describes_every_setting():
    done = subprocess.run([sys.executable, ROOT / "scripts/reference.py", "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_links_and_anchors_resolve():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("benchmarks/**/README.md")]:
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize("text", [pytest.param(text, id=name) for name, text in blocks("toml")])
def test_a_toml_example_loads(text, home, project):
    table = tomllib.loads(text)
    if "name" in table:
        toml.convert(table, CapsuleManifest, "Capsule.toml")
    elif "base" in table:
        (home / "themes").mkdir()
        (home / "themes/mine.toml").write_text(text)
        assert (
            Themes(home, load_project(Options(workspace=project), plugins.load())).load("mine").accent
            == table["accent"]
        )
    else:
        (home / ".astrid/config.toml").write_text(text)
        assert Session.inspect(Options(workspace=project), plugins.load()).config.warnings == []


@pytest.mark.parametrize("words", [words for _, text in blocks("sh") for words in astrid_lines(text)], ids=shlex.join)
def test_a_command_line_parses(words):
    if words and words[0] in main.subcommands():
        command, rest = find_subcommand(words)
        command.make_context("astrid", rest)
    else:
        assert " " in (chat.parse(words).prompt or " "), "a prompt of one word is probably a subcommand that is gone"


def test_subcommands_and_flags_in_the_text_exist():
    """These are often only the start of a command line, or have placeholders, so their values are not checked."""
    unknown = []
    for name, span in {(page.name, span) for page in PAGES for span in spans(page) if span.startswith("astrid ")}:
        words = re.sub(r"""".*?"|'.*?'| -- .*|[][]""", "", span).split()[1:]
        if words and words[0] in main.subcommands():
            command, words = find_subcommand(words)
            flags = [flag for one in command.params for flag in (*one.opts, *one.secondary_opts)]
        else:
            flags = [flag for one in chat.FLAGS for flag in one.names.split()]
            if words and words[0].islower() and words[0].isalpha() and words[0] not in (*main.HABITS, "help"):
                unknown.append(f"{name}: {span}")
        if {word.partition("=")[0] for word in words if re.match(r"--?\w", word)} - {*flags, "--help"}:
            unknown.append(f"{name}: {span}")
    assert unknown == []


async def test_slash_commands_exist(start):
    known = {name for command in available((await start()).session) for name in command.names} | NOT_COMMANDS
    # Chats have a few commands of their own, each of which the channels' messages tell the user about.
    in_chats = re.findall(r"[ `\"]/([a-z]+)", "".join(map(Path.read_text, ROOT.glob("astrid/plugins/channels/*.py"))))
    named = ((page.name, re.match(r"/([a-z-]+)( |$)", span)) for page in PAGES for span in spans(page))
    unknown = {(name, found[1]) for name, found in named if found and found[1] not in known}
    unknown -= {(page, name) for page in ("chat.md", "fleet.md") for name in in_chats}
    assert sorted(unknown) == []


def test_the_protocols_example_runs(project, server):
    example = next(text for _, text in blocks("python") if "LocalHost()" in text)
    imports = "import asyncio\nfrom pathlib import Path\nfrom astrid.host.client import LocalHost\n"
    imports += "from astrid.protocol.requests import *\n"
    program = f"{imports}async def main():\n{textwrap.indent(example, '    ')}asyncio.run(main())"
    server.script(Say("It is a sample."))
    done = subprocess.run([sys.executable, "-c", program], cwd=project, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and "It is a sample." in done.stdout, done.stderr


def test_no_python_example_goes_unrun():
    """The plugin is run by plugins/test_plugin_list.py, and the Python API's example by frontends/test_api.py."""
    assert [name for name, _ in blocks("python")] == ["architecture.md"] * 3 + ["extending.md"]


def test_the_tutorials_commands_run(astrid, server, project):
    lines = [words for _, text in blocks("sh", [ROOT / "docs/tutorial.md"]) for words in astrid_lines(text)]
    doctor, demo, chat_line, detach, attach = lines
    assert "sandbox" in astrid(*doctor).stdout.lower()
    assert "bill.py" in astrid(*demo).stdout

    question = blocks("text", [ROOT / "docs/tutorial.md"])[0][1]
    server.script(Say("With pytest."))
    assert "With pytest." in astrid(*chat_line, "--print", stdin=question).stdout  # there is no terminal here

    server.script(Say("They pass."))
    session = astrid(*[word.replace("pytest -q", "true") for word in detach]).stdout.split()[0]
    waited = astrid("sessions", "wait", session)
    astrid("sessions", "stop", session)
    assert waited.returncode == 0 and "They pass." in waited.stdout
    assert attach == ["attach"]  # the dashboard needs a terminal, and has tests of its own
