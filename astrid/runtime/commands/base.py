"""What a slash command is, and the few things that it can ask of a front end."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from astrid.runtime.options import Options
from astrid.runtime.session import Session


@dataclass(frozen=True)
class Show:
    markdown: str


@dataclass(frozen=True)
class Choice:
    label: str
    detail: str
    command: str  # what picking it runs


@dataclass(frozen=True)
class Choose:
    title: str
    choices: tuple[Choice, ...]


@dataclass(frozen=True)
class Switch:
    """Open another session in place of this one."""

    options: Options


@dataclass(frozen=True)
class Quit:
    pass


Response = Show | Choose | Switch | Quit | None


@dataclass(frozen=True)
class Command:
    name: str
    usage: str
    summary: str
    run: Callable[[Session, str], Awaitable[Response]]


def literal(text: str) -> str:
    """Outside text for a line of Markdown, where it must stay text."""
    return "".join(f"\\{char}" if char in "\\`*_[]<>|#&~!" else char for char in " ".join(text.split()))
