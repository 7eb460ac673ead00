"""Joins MCP servers to a session: making them, their questions for the user, and resources named with `@`."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from astrid.config.layers import Config
from astrid.config.trust import Project
from astrid.core.errors import ToolError
from astrid.core.events import Option, Picked
from astrid.core.tools import Output
from astrid.extensions.mcp.catalogue import PREFIX, public_name
from astrid.extensions.mcp.forms import Ask
from astrid.extensions.mcp.server import Host
from astrid.extensions.mcp.servers import Servers, use_of
from astrid.extensions.mcp.sources import configured, environment_without_keys
from astrid.guard.redaction import Redactor
from astrid.runtime.capsules import Capsules
from astrid.runtime.planning.asking import ask

if TYPE_CHECKING:
    from astrid.runtime.agent import Agent

QUIET_SECONDS = 1  # for the screen to come up before the SDK is imported


def servers_for(
    project: Project,
    config: Config,
    home: Path,
    workspace: Path,
    redactor: Redactor,
    warn: Callable[[str], None],
    capsules: Capsules,
) -> Servers:
    """Blocks."""
    host = Host(home, workspace, environment_without_keys(config), redactor, config.settings.breaker, warn)
    sources = {source.name: source for source in configured(project, config, home, warn)}
    for source in capsules.servers(config.settings.sandbox.enabled):
        if (other := sources.setdefault(source.name, source)) is not source:
            warn(f"{source.origin}: the MCP server `{source.name}` is set aside: {other.origin} has one of that name.")
    return Servers(sources.values(), host, config.settings.mcp_listing)


def briefing(servers: Servers) -> str:
    """Only their names, which no connection changes."""
    return f"MCP servers: {', '.join(servers.all)}. find_tools shows their tools, named {PREFIX}SERVER__TOOL."


def asker(agent: Agent) -> Ask | None:
    clean = agent.services.results.clean

    async def put(title: str, labels: Sequence[str], several: bool) -> Picked:
        return await ask(agent, clean(title), tuple(Option(clean(label)) for label in labels), several=several)

    return put if agent.services.approvals.attended else None


def resources_among(servers: Servers, mentions: Iterable[str]) -> list[str]:
    """Those of the form `server:uri`, without the sentence's punctuation."""
    named = (mention.rstrip(".,;:!?)'`") for mention in mentions)
    return list(dict.fromkeys(name for name in named if ":" in name and name.partition(":")[0] in servers.all))


def resources_like(servers: Servers, typed: str) -> dict[str, str]:
    """Titles by mention."""
    servers.start()
    known = {f"{it.name}:{uri}": title for it in servers.all.values() for uri, title in it.catalogue.resources.items()}
    words = typed.lower().split(":", 1)
    return {name: title for name, title in known.items() if all(word in f"{name} {title}".lower() for word in words)}


async def read_resource(agent: Agent, mention: str) -> Output:
    """As with a file, naming it answers the question, unless the text may not be the user's own."""
    services, (name, _, uri) = agent.services, mention.partition(":")
    server, tool = services.mcp.all[name], public_name(name, "read_resource")
    decision = await asyncio.to_thread(services.policy.decide, tool, (use_of(server, tool),), agent.mode, "full")
    if decision.verdict == "ask" and not services.approvals.attended:
        raise ToolError(f"Nobody can be asked. Pass --allow {tool}.")
    if decision.verdict == "refuse":
        raise ToolError(" ".join(decision.reasons))
    await services.audit.note("attachment", services.results.clean(mention))
    return await server.request(lambda connection: connection.read(uri), asker(agent))
