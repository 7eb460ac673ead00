"""How a tool is defined. It turns a call's arguments into an `Action`, which the gate judges and then runs."""

import importlib
import pkgutil
from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, TypeVar, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

import astrid.tools
from astrid.guard.action import Action
from astrid.protocol.messages import ToolKind, ToolSpec


class Arguments(Struct, frozen=True, forbid_unknown_fields=True):
    """Base of a tool's arguments. The subclass's docstring is the description that the model reads."""


C = TypeVar("C")  # the context: `ToolContext` for the tools in this package, and `AgentContext` for a plugin's


class Tool(Struct, Generic[C], frozen=True, eq=False, dict=True):
    name: str
    arguments: type[Arguments] | ToolSpec  # with a ready-made spec, `function` gets the JSON text to decode itself
    function: Callable[[C, Any], Action]
    label: str = ""  # for the screen
    kind: ToolKind = "other"
    purpose: str = ""  # for /tools, as the description is written for a model
    aliases: str = ""  # other agents' names for it, so that a model which uses one can be corrected
    listed: bool | Callable[[C], bool] = False  # in every request. If not, it is deferred: `find_tools` finds it
    freeform: bool = False  # see `ToolSpec`
    main_only: bool = False
    speculative: bool = False  # a call that only reads may start while the reply is still streaming
    stateful: bool = False  # resolving a call uses something up, so that is only done for a call that will run
    addendum: Callable[[C], str] = lambda _: ""  # a last sentence for the description, which depends on settings

    @cached_property
    def spec(self) -> ToolSpec:
        if isinstance(self.arguments, ToolSpec):
            return self.arguments
        description = " ".join((self.arguments.__doc__ or "").split())
        return ToolSpec(self.name, description, _schema(self.arguments), self.freeform)

    def spec_for(self, context: C) -> ToolSpec:
        if not (addendum := self.addendum(context)):
            return self.spec
        return replace(self.spec, description=f"{self.spec.description} {addendum}")

    def resolve(self, context: C, text: str) -> Action:
        """Raises `msgspec.DecodeError` for bad arguments, and otherwise `ToolError`."""
        if isinstance(self.arguments, ToolSpec):
            return self.function(context, text)
        # Lax decoding takes "5" for 5, as smaller models like to write it.
        return self.function(context, msgspec.json.decode(text or "{}", type=self.arguments, strict=False))

    def is_listed(self, context: C) -> bool:
        return self.listed(context) if callable(self.listed) else self.listed

    def adapted(self, convert: Callable[[Any], C]) -> "Tool[Any]":
        """The same tool for another kind of context, from which `convert` gets its own."""
        return replace(
            self,
            function=lambda context, arguments: self.function(convert(context), arguments),
            listed=lambda context: self.is_listed(convert(context)),
            addendum=lambda context: self.addendum(convert(context)),
        )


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


def built_in_tools() -> list[Tool[Any]]:
    """The `TOOLS` of every module in this package. Each is imported at launch, so it must import slow libraries late.

    The order must be the same in every run, because the tools start each request and providers cache that prefix.
    Modules are ordered by their first tool (listed before deferred, then by kind), and then by name.
    """
    names = sorted(module.name for module in pkgutil.iter_modules(astrid.tools.__path__, "astrid.tools."))
    groups = [tools for name in names if (tools := getattr(importlib.import_module(name), "TOOLS", ()))]
    groups.sort(key=lambda tools: (not tools[0].listed, get_args(ToolKind).index(tools[0].kind)))
    return [tool for tools in groups for tool in tools]
