"""A tool turns arguments into an `Action`, which the gate judges and then runs."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from astrid.core.checkpoint import NO_CHECKPOINT, Checkpoint
from astrid.core.effects import Effect
from astrid.core.errors import ToolError
from astrid.core.messages import Details, Diff, Exit, FileVersion, Image, ToolSpec


class Arguments(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Base of a tool's arguments. The subclass's docstring is the description that the model reads."""


A = TypeVar("A", bound=Arguments)


class Output(Struct, frozen=True):
    content: str
    failed: bool = False
    details: Details | None = None
    images: tuple[Image, ...] = ()
    seen: tuple[FileVersion, ...] = ()
    then: Action | None = None  # passes the gate next, as part of the same call


async def _refused(title: str, _: Effect) -> None:
    raise ToolError(f"Outside the gate, nothing can clear {title}.")


class Running(Struct, frozen=True):
    """What an action is handed once it may run."""

    call_id: str
    show: Callable[[str], None]  # live output, for the screen alone
    read_only: bool = False  # it was let through as only reading, and is to be held to that
    reveals: tuple[Path, ...] = ()  # secret files that it has leave to read
    warn: Callable[[str], None] = lambda _: None  # tells the user, even once the call is over
    clear: Callable[[str, Effect], Awaitable[None]] = _refused  # puts a further effect, with a title, to the gate
    checkpoint: Checkpoint = NO_CHECKPOINT
    job_ended: Callable[[Exit], None] = lambda _: None  # for a command that went on in the background
    tell: Callable[[str], None] = lambda _: None  # like `warn`, for news that is no warning
    attended: bool = False  # whether somebody is there to be asked
    conceal: Callable[[list[str]], None] = lambda _: None  # has these values redacted from now on


class Action(Struct, frozen=True):
    """One call, resolved. Making it touches nothing and reads no file's contents: the gate has not spoken yet."""

    title: str
    effects: tuple[Effect, ...]
    run: Callable[[Running], Awaitable[Output]]
    preview: Callable[[], Awaitable[Diff]] | None = None  # once it was called, `run` does exactly that or fails
    ordered: bool = False  # even if it only reads, the calls after it depend on it
    delegates: bool = False  # it waits for a sub-agent, and those have a queue of their own
    # Finds effects that depend on files, just before the gate decides. They are judged along with the others.
    discover: Callable[[], Awaitable[tuple[Effect, ...]]] | None = None

    @classmethod
    def telling(cls, title: str, text: Callable[[], str]) -> Action:
        """An action that only reports on astrid's own state."""

        async def run(_: Running) -> Output:
            return Output(text())

        return cls(title, (), run)


class Tool(Struct, frozen=True):
    spec: ToolSpec
    resolve: Callable[[str], Action]  # raises msgspec.DecodeError for bad arguments, else ToolError

    @classmethod
    def define(cls, name: str, arguments: type[A], resolve: Callable[[A], Action]) -> Tool:
        spec = ToolSpec(name, " ".join(inspect.cleandoc(arguments.__doc__ or "").split()), _schema(arguments))
        # Lax decoding takes "5" for 5, as smaller models like to write it.
        return cls(spec, lambda text: resolve(msgspec.json.decode(text or "{}", type=arguments, strict=False)))


@cache  # every sub-agent defines its tools again
def _schema(arguments: type[Arguments]) -> dict[str, Any]:
    """The struct's JSON Schema, flat and without the parts that only cost tokens."""
    (root,), definitions = msgspec.json.schema_components([arguments], ref_template="{name}")

    def lean(node: dict[str, Any]) -> dict[str, Any]:
        if "$ref" in node:
            return lean(definitions[node["$ref"]])
        if "properties" in node:
            properties = {name: lean(value) for name, value in node["properties"].items()}
            return {"type": "object", "properties": properties, "required": node["required"]}
        node = {key: value for key, value in node.items() if key != "default" or value}
        choices = [choice for choice in node.get("anyOf", ()) if choice != {"type": "null"}]
        if len(choices) == 1:  # an optional argument is simply left out
            del node["anyOf"]
            return lean(choices[0]) | node
        if "enum" in node:
            return {"type": "string"} | node
        return node | {"items": lean(node["items"])} if "items" in node else node

    return lean(root)
