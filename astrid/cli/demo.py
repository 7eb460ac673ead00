"""`astrid demo`."""

import asyncio
import sys
from argparse import ArgumentParser, Namespace

from astrid.cli.console import say
from astrid.demo.script import PROMPT
from astrid.demo.stage import stage


def arguments(parser: ArgumentParser) -> None:
    parser.epilog = "It plays in a scratch folder, which is then deleted. Without a terminal, it prints each step."


def run(given: Namespace) -> int:
    watched = bool(sys.stdin and sys.stdin.isatty() and sys.stdout.isatty())
    code = 0
    with stage(watched) as options:
        if watched:
            from astrid.tui.launch import run_tui

            code = run_tui(options, PROMPT, pick_session=False)
        else:
            from astrid.demo.narration import narrate

            asyncio.run(narrate(options, say))
    say("That was a scripted demo, and its files are gone. To work with a real model, run `astrid` in a project.")
    return code
