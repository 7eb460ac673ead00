"""What a server offers, in a form that every provider takes, and remembered from one session to the next."""

import contextlib
import hashlib
import re
from collections.abc import Container
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from astrid.core.files import write_atomically
from astrid.core.messages import ToolSpec
from astrid.core.text import valid

PREFIX = "mcp__"
NAME_CHARACTERS = 64  # the most that OpenAI takes
DESCRIPTION_CHARACTERS = 2000
_UNIONS = ("oneOf", "anyOf", "allOf")


class RemoteTool(Struct, frozen=True):
    name: str  # the server's own
    spec: ToolSpec


class Prompt(Struct, frozen=True):
    name: str
    description: str
    arguments: dict[str, bool]  # whether each is required


class Catalogue(Struct, frozen=True):
    tools: dict[str, RemoteTool] = {}  # by the name that a model calls
    hooks: tuple[str, ...] = ()
    prompts: tuple[Prompt, ...] = ()
    resources: dict[str, str] = {}  # titles by URI

    @classmethod
    def recall(cls, path: Path) -> "Catalogue":
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls)
        except (OSError, msgspec.DecodeError):
            return cls()

    def remember(self, path: Path) -> None:
        with contextlib.suppress(OSError):  # the next session then finds its tools by searching
            write_atomically(path, msgspec.json.encode(self), 0o600)


def public_name(server: str, name: str, taken: Container[str] = ()) -> str:
    whole = f"{PREFIX}{server}__{re.sub(r'[^A-Za-z0-9_-]', '_', name)}"
    if len(whole) <= NAME_CHARACTERS and whole not in taken:
        return whole
    digest = hashlib.sha256(valid(name).encode()).hexdigest()[:8]
    return f"{whole[: NAME_CHARACTERS - len(digest) - 1]}_{digest}"


def tool_spec(name: str, description: str, schema: dict[str, Any]) -> ToolSpec:
    """Raises `ValueError` for a schema that cannot be mended."""
    if schema.get("type", "object") != "object":
        raise ValueError("its arguments are not an object")
    flat = {key: value for key, value in schema.items() if key not in (*_UNIONS, "$schema", "enum", "not")}
    try:
        properties, required = _fields(schema, schema)
    except (AttributeError, LookupError, TypeError, RecursionError) as error:
        raise ValueError("its input schema is faulty") from error
    flat |= {"type": "object", "properties": properties, "required": list(dict.fromkeys(required))}
    return ToolSpec(name, valid(description[:DESCRIPTION_CHARACTERS]), flat)


def _fields(node: dict[str, Any], root: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Providers refuse a union at the top, so its branches are merged. The server still checks the real schema."""
    if "$ref" in node:
        target = root
        for key in node["$ref"].split("/")[1:]:
            target = target[key]
        return _fields(target, root)
    properties, required = dict((node.get("properties") or {}).items()), list(node.get("required") or ())
    for kind in _UNIONS:
        branches = [_fields(branch, root) for branch in node.get(kind, ())]
        for more, needed in branches:
            for name, field in more.items():
                known = properties.get(name, field)
                properties[name] = (
                    field if known == field else {"allOf" if kind == "allOf" else "anyOf": [known, field]}
                )
            required += [name for name in needed if kind == "allOf" or all(name in other for _, other in branches)]
    return properties, required
