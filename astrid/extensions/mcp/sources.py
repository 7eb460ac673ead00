"""Which servers there are: the `[mcp]` settings and the project's `.mcp.json`, with their variables filled in."""

import os
import re
from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from astrid.config import toml
from astrid.config.claude_settings import parse_json
from astrid.config.layers import Config
from astrid.config.settings import McpServer
from astrid.config.trust import MCP_FILE, Project
from astrid.core.errors import UsageError
from astrid.providers.keys import secret_variables

NAME_CHARACTERS = 40  # so that a tool's own name has room beside it
_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
_TYPES = ("stdio", "http", "streamable-http", "streamablehttp")
_OAUTH_FIELDS = {"clientId": "client_id", "clientSecret": "client_secret", "callbackPort": "callback_port"}

# From a command line and its environment to those that really start, as in a sandbox.
Wrapper = Callable[[list[str], dict[str, str]], Awaitable[tuple[list[str], dict[str, str]]]]


@dataclass(frozen=True)
class Source:
    name: str
    settings: McpServer
    origin: str
    wrap: Wrapper | None = None


def environment_without_keys(config: Config) -> dict[str, str]:
    names = secret_variables(config.settings)
    return {name: value for name, value in os.environ.items() if name not in names}


def configured(project: Project, config: Config, home: Path, warn: Callable[[str], None]) -> list[Source]:
    """Later wins: the user's settings, `.mcp.json`, the project's settings, flags."""
    origins = {key[1]: origin for origin, values in config.layers.items() for key in values if key[0] == "mcp"}
    own = [Source(name, settings, origins[name]) for name, settings in config.settings.mcp.items()]
    users = [source for source in own if source.origin == str(home / "config.toml")]
    layered = [*users, *_shared(project, warn), *(source for source in own if source not in users)]
    found = []
    for source in {_plain_name(source.name): source for source in layered}.values():
        try:
            if source.settings.enabled:
                found.append(_usable(source, secret_variables(config.settings)))
        except ValueError as error:
            warn(f"{source.origin}: the MCP server `{source.name}` is set aside: {error}")
    return found


def _plain_name(name: str) -> str:
    """With no `__`, which divides the parts of a tool's name."""
    return re.sub(r"[^A-Za-z0-9-]+", "_", name).strip("_")


def _shared(project: Project, warn: Callable[[str], None]) -> Iterator[Source]:
    path = project.root / MCP_FILE
    try:
        document = parse_json(project.text(path), path) if project.trusted else {}
    except UsageError as error:
        return warn(f"{error} Its servers are set aside.")
    entries = document.get("mcpServers", document.get("servers", document))
    if not isinstance(entries, dict):
        return warn(f"{path}: `mcpServers` must be an object, with a server under each name.")
    for name, entry in entries.items():
        try:
            yield Source(name, _translated(entry, f"{path}: the MCP server `{name}` is set aside"), str(path))
        except UsageError as error:
            warn(str(error))


def _translated(entry: Any, place: str) -> McpServer:
    """Fields that other programs add are passed over."""
    if not isinstance(entry, dict):
        raise UsageError(f"{place}: it must be an object with a `command` or a `url`.")
    if str(entry.get("type") or "stdio").lower() not in _TYPES:
        raise UsageError(f"{place}: its `type` is {entry['type']}. Use stdio or http.")
    fields = {name: entry[name] for name in McpServer.__struct_fields__ if entry.get(name) is not None}
    if isinstance(oauth := entry.get("oauth"), dict):
        fields |= {ours: oauth[theirs] for theirs, ours in _OAUTH_FIELDS.items() if theirs in oauth}
    if entry.get("disabled") is True:
        fields["enabled"] = False
    for name in fields.keys() & {"args", "env"}:  # people leave ports and switches unquoted
        fields[name] = _each(fields[name], lambda it: msgspec.json.encode(it).decode(), (int, float))
    return toml.convert(fields, McpServer, place)


def _each(value: Any, change: Callable[[Any], str], kinds: tuple[type, ...]) -> Any:
    if isinstance(value, dict):
        return {key: _each(item, change, kinds) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_each(item, change, kinds) for item in value]
    return change(value) if isinstance(value, kinds) else value


def _usable(source: Source, key_names: Collection[str]) -> Source:
    def value_of(found: re.Match[str]) -> str:
        name, default = found.groups()
        if name in key_names:
            raise ValueError(f"${{{name}}} is a provider's key, which no server gets. Give it a variable of its own.")
        if name not in os.environ and default is None:
            raise ValueError(f"${{{name}}} is not set. Set it, or write ${{{name}:-default}}.")
        return os.environ.get(name) or default or ""

    fields = _each(msgspec.to_builtins(source.settings), lambda text: _VARIABLE.sub(value_of, text), (str,))
    settings = msgspec.convert(fields, McpServer)
    check(name := _plain_name(source.name), settings)
    return Source(name, settings, source.origin)


def check(name: str, settings: McpServer) -> None:
    """Raises `ValueError`."""
    if not 0 < len(name) <= NAME_CHARACTERS:
        raise ValueError(f"its name must have 1 to {NAME_CHARACTERS} letters or digits.")
    if bool(settings.command) == bool(settings.url):
        raise ValueError("give it either a `command` or a `url`.")
    if settings.url and not ((url := urlsplit(settings.url)).scheme in ("http", "https") and url.hostname):
        raise ValueError("its `url` must start with https:// or http:// and name a host.")
    if not all(text.isascii() and text.isprintable() for header in settings.headers.items() for text in header):
        raise ValueError("each of its `headers` must be one line of ASCII.")
