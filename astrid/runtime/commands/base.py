"""What a slash command is, and the few things that it can ask of a front end."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from astrid.runtime.changes import FileView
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
class ShowFiles:
    files: tuple[FileView, ...]


@dataclass(frozen=True)
class Preview:
    """Nothing happens until the user agrees, and `accept` is given the paths that they left ticked."""

    title: str
    note: str
    files: tuple[FileView, ...]
    accept: Callable[[Collection[str]], Awaitable["Response"]]


@dataclass(frozen=True)
class Reload:
    """The conversation is now another: show the session's transcript anew."""

    draft: str  # for the user to edit and send again


@dataclass(frozen=True)
class Switch:
    """Open another session in place of this one."""

    options: Options


@dataclass(frozen=True)
class Quit:
    pass


Response = Show | ShowFiles | Choose | Preview | Reload | Switch | Quit | None


@dataclass(frozen=True)
class Command:
    name: str
    usage: str
    summary: str
    run: Callable[[Session, str], Awaitable[Response]]


def literal(text: str) -> str:
    """Outside text for a line of Markdown, where it must stay text."""
    return "".join(f"\\{char}" if char in "\\`*_[]<>|#&~!" else char for char in " ".join(text.split()))
