"""What the command line writes, and how it reports a mistake."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from astrid.core.errors import UsageError
from astrid.core.text import printable, valid


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def say(text: str) -> None:
    """To standard output: exact for a pipe, harmless for a terminal."""
    write((printable(text) if sys.stdout.isatty() else valid(text)).encode())


def write(line: bytes) -> None:
    sys.stdout.buffer.write(line + b"\n")
    sys.stdout.buffer.flush()


def complain(text: str) -> None:
    print(f"astrid: {printable(' '.join(text.splitlines()))}", file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    say("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def confirm(question: str) -> bool:
    if not sys.stdin.isatty():
        raise UsageError("There is no terminal to confirm this in. Add --yes.")
    print(f"{printable(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def workspace() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:
        raise UsageError("The current folder no longer exists. Change to one that does.") from None
