"""`astrid demo`."""

import asyncio
from argparse import ArgumentParser, Namespace

from astrid.cli.chat import converse, wants_plain
from astrid.cli.console import has_terminal, say
from astrid.demo.script import PROMPT
from astrid.demo.stage import stage


def arguments(parser: ArgumentParser) -> None:
    parser.epilog = "It plays in a scratch folder, which is then deleted. Without a terminal, it prints each step."
    parser.add_argument("--plain", action="store_true", help="use plain lines")


def run(given: Namespace) -> int:
    watched = has_terminal()
    plain, code = wants_plain(given), 0
    with stage(watched and not plain) as options:  # a watcher's hints name the full screen's keys
        if watched:
            code = converse(options, PROMPT, plain)
        else:
            from astrid.demo.narration import narrate

            asyncio.run(narrate(options, say))
    say("That was a scripted demo, and its files are gone. To work with a real model, run `astrid` in a project.")
    return code
