"""The `astrid` command. It imports only what the given arguments need, so that it starts quickly."""

from __future__ import annotations

import gc
import os
import sys
from itertools import pairwise

from astrid.frontends.tui.first_frame import FirstFrame

TYPE_CHECKING = False  # importing `typing` would delay the first frame
if TYPE_CHECKING:
    from typing import NoReturn

INTERRUPTED = 130
COMPLETION_VARIABLE = "_ASTRID_COMPLETE"  # typer's completion scripts set it when they call astrid
# First words that other programs take as subcommands, and what they mean here. No prompt of one word is meant by them.
HABITS = {
    "resume": "--resume",
    "continue": "--continue",
    "exec": "--print",
    "version": "--version",
    "session": "sessions",
    "worktree": "worktrees",
}
# The flags that are known to lead to the full screen and to print nothing before it. Others go without a first frame.
_SCREEN_SWITCHES = {"-c", "--continue", "--fork", "--worktree", "--no-sandbox", "--unrestricted", "--trust"}
_SCREEN_OPTIONS = {"-r", "--resume", "-m", "--model", "--effort", "--agent", "--mode", "--allow", "--deny", "--add-dir"}


def subcommands() -> dict[str, str]:
    """By name, the typer apps that make it up, with spaces between them."""
    from astrid.host.subcommands import plugin_subcommands

    built_in = dict.fromkeys(("attach", "acp", "demo", "completion"), "astrid.frontends.cli.subcommands:app")
    table = plugin_subcommands()
    return table | built_in | {"sessions": f"astrid.frontends.cli.sessions:app {table.get('sessions', '')}"}


def main() -> NoReturn:
    gc.set_threshold(100_000)  # above the count of objects that importing makes, none of which is garbage
    sys.setswitchinterval(0.001)  # a thread that computes holds up the event loop, or one that waits, for this long
    sys.stdin = sys.stdin or open(os.devnull)  # noqa: SIM115 - it is None if the caller closed it
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115 - or the next socket would take its number
    words = _as_meant(sys.argv[1:])
    try:
        if _opens_full_screen(words):
            FirstFrame()
        code = _run_and_report(words)
    except KeyboardInterrupt:
        FirstFrame.close()  # Ctrl+C may come while it is still being set up
        code = INTERRUPTED
    os._exit(code)  # all is saved and closed by now, and taking the interpreter apart is slow


def _opens_full_screen(words: list[str]) -> bool:
    """Whether that is certain without parsing the arguments. A prompt of one word may be a subcommand."""
    for before, word in zip(["", *words], words, strict=False):
        is_flag = word in _SCREEN_SWITCHES or word in _SCREEN_OPTIONS
        is_text = not word.startswith("-") and (before in _SCREEN_OPTIONS or " " in word)
        if not (is_flag or is_text):
            return False
    return os.isatty(0) and os.isatty(1) and os.environ.get("TERM") != "dumb" and COMPLETION_VARIABLE not in os.environ


def _run_and_report(words: list[str]) -> int:
    from astrid.protocol.errors import as_astrid_error
    from astrid.util.console import complain

    try:
        try:
            code = _run(words)
        finally:
            FirstFrame.close()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        code = 1
    except Exception as error:
        known = as_astrid_error(error)
        complain(str(known))
        code = known.exit_code
    return code


def _as_meant(words: list[str]) -> list[str]:
    match words:
        case ["resume", "--last", *rest]:
            return ["--continue", *rest]
        case ["help", *rest]:
            return [*rest, "--help"]
        case [first, *rest] if first in HABITS:
            return [HABITS[first], *rest]
    return words


def _refuse_misspelling(word: str) -> None:
    from difflib import get_close_matches

    from astrid.protocol.errors import UsageError

    for close in get_close_matches(word, [*subcommands(), *HABITS, "help"], n=1, cutoff=0.82):
        raise UsageError(f"Did you mean `astrid {close}`? To send `{word}` to the model, put `--` before it.")


def _refuse_stray_word(words: list[str], prompt: str) -> None:
    """`astrid --model opus doctor` would otherwise pay a model to answer the word "doctor"."""
    from astrid.protocol.errors import UsageError

    if "--" in words or len(prompt.split()) != 1:
        return
    way_out = "To send it to the model, put `--` before it."
    if _is_subcommand([prompt]):
        raise UsageError(f"Put `{prompt}` first: `astrid {prompt}`. {way_out}")
    if ("--worktree", prompt) in pairwise(words) and not prompt.startswith(("/", "!")):
        raise UsageError(f"If `{prompt}` is the worktree's name, use `--worktree-name {prompt}`. {way_out}")


def _is_subcommand(words: list[str]) -> bool:
    # Listing the subcommands loads every plugin, which would delay the first paint of a chat.
    return bool(words) and words[0].isalpha() and words[0] in subcommands()


def _run(words: list[str]) -> int:
    from astrid.frontends.cli import chat

    if words[:1] == ["attach"] and len(words) == 2 and words[1].isalnum():  # as quick as a chat, so without typer
        return chat.attach(words[1], plain=False)
    if words[:1] == ["--plain"] and _is_subcommand(words[1:]):  # as with an alias. The others only ever print lines
        words = [*words[1:], "--plain"] if words[1] in ("attach", "demo") else words[1:]
    if not _is_subcommand(words) and not os.environ.get(COMPLETION_VARIABLE):
        if words and words[0].isalpha():
            _refuse_misspelling(words[0])
        given = chat.parse(words)
        if not given.help:
            if given.prompt and not given.print:  # a script's one-word prompt is meant as one
                _refuse_stray_word(words, given.prompt)
            return chat.run(given)
        words = ["--help"]
    from astrid.frontends.cli.subcommands import run  # typer is slow to import, and a chat does not need it

    return run(subcommands(), words)
