"""What checkpoints tell the rest of astrid.

A path is relative to the workspace, or absolute if outside it. A text is "" where there is no file, and None for
what cannot be shown: a folder, a link, or a binary, huge or secret file. Then `note` says which.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

if TYPE_CHECKING:
    from astrid.store.checkpoints.undo import Move

# "moved" is a command's file that may have come from a place not held, and "ignored" an ignored folder that it made.
Source = Literal["edit", "command", "moved", "ignored", "uncertain"]
Action = Literal["restore", "delete", "merge", "conflict"]


class Step(Struct, frozen=True):
    turn: int
    call_id: str
    label: str
    paths: tuple[str, ...]


class FileChange(Struct, frozen=True):
    path: str
    kind: Literal["created", "modified", "deleted"]
    before: str | None
    after: str | None
    note: str = ""


class Undo(Struct, frozen=True):
    """`before` is the file as it is now, and `after` as the rewind would leave it.

    A conflict is never written, chosen or not: its `after` is the file from before the agent changed it.
    """

    path: str
    action: Action
    source: Source
    chosen: bool
    before: str | None
    after: str | None
    note: str = ""


@dataclass(frozen=True)
class Plan:
    items: list[Undo]
    moves: dict[str, "Move"] = field(default_factory=dict, repr=False, compare=False)  # for `restore` alone
    staying: tuple[str, ...] = ()  # ignored folders that commands made


class Restored(Struct, frozen=True):
    id: int
    done: tuple[str, ...]
    left: dict[str, str]  # each chosen path that was left alone, and why
