"""Reads all that `astrid serve` should be running, so that a change can be checked whole before any of it applies."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import Struct, field

from astrid import plugins
from astrid.config import toml
from astrid.config.home import astrid_home, claude_home, workspace_folder
from astrid.config.trust import AGENT_FOLDERS, CAPSULES, FILES
from astrid.guard.redaction import Redactor
from astrid.plugins.interfaces import AgentSource, Service, ServiceSource, named_agents
from astrid.protocol.errors import UsageError
from astrid.runtime.options import AgentConfig, Options
from astrid.runtime.session import Session


class ServedState(Struct):
    user_config: str = ""  # the text of config.toml
    agents: dict[Path, dict[str, AgentConfig]] = field(default_factory=dict)  # by workspace, serve's own first
    residents: dict[Path, dict[str, AgentConfig]] = field(default_factory=dict)  # of those, the ones that live there
    services: dict[str, Service] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)  # in agents' files
    warnings: list[str] = field(default_factory=list)
    redactor: Redactor = field(default_factory=Redactor)


def read_state(folder: Path, last: ServedState, workspaces: set[Path]) -> ServedState:
    """Blocks. Raises `UsageError` for a fault in the settings or in a service.

    Each workspace that it meets is added to `workspaces`, even if it then raises, so that the repair can be noticed.
    """
    home = astrid_home()
    state = ServedState(toml.read_text(config_file := home / "config.toml"))
    own = _add_workspace(state, folder, last)
    sources = [plugin for plugin in plugins.load() if issubclass(plugin, ServiceSource)]
    elsewhere = [
        agent.workspace
        for agent in state.agents[folder].values()
        if agent.is_resident and agent.workspace and not agent.workspace.is_relative_to(folder)
    ]
    for root in [*elsewhere, *(it.resolve() for source in sources for it in source.workspaces(own.settings))]:
        workspaces.add(root)
        if root not in state.agents and os.path.isdir(root):  # a service reports its own missing folder
            _add_workspace(state, root, last)
    _place_residents(state, folder)
    by_name = {name: agent for agents in reversed(state.agents.values()) for name, agent in agents.items()}
    for source in sources:
        try:
            state.services |= source.services(own.settings, home, by_name)
        except UsageError as error:
            raise (error if str(config_file) in str(error) else UsageError(f"{config_file}: {error}")) from None
    state.redactor = Redactor(own.redactor.known)  # the log is redacted whatever the setting says
    return state


def state_files(workspaces: Iterable[Path]) -> Iterator[Path]:
    """The files and folders in which a change may change the state."""
    home = astrid_home()
    yield from (home / "config.toml", home / "agents", home / "capsules", claude_home() / "agents")
    for root in workspaces:
        yield from (root / name for name in (*FILES, *AGENT_FOLDERS, CAPSULES))
        yield workspace_folder(home, root) / "trusted.json"


def _add_workspace(state: ServedState, root: Path, last: ServedState) -> Session:
    session = Session.inspect(Options(root), plugins.load())
    # As in a session, a project's agent whose change waits for trust goes on as it was.
    kept = {name: it for name, it in last.agents.get(root, {}).items() if it.source in session.project.unseen}
    state.agents[root] = named_agents(session) | kept
    faults = [fault for source in session.plugins(AgentSource) for fault in source.agent_faults()]
    # The user's agents are judged in the first workspace only, as a relative `workspace` need not exist in the others.
    state.faults += [fault for fault in faults if len(state.agents) == 1 or fault.startswith(f"{root}{os.sep}")]
    state.warnings += [f"{root}: {warning}" for warning in session.config.warnings]
    return session


def _place_residents(state: ServedState, folder: Path) -> None:
    """The user's agents are known in every workspace, but each lives in one, so that its heartbeat runs once."""
    for root, agents in state.agents.items():
        residents = state.residents[root] = {}
        for name, agent in agents.items():
            named = state.agents[folder].get(name, agent).workspace
            place = named if named and not named.is_relative_to(folder) else folder
            of_this_project = agent.from_project and agent.source.is_relative_to(root)
            if not (agent.is_resident and (of_this_project or root == place)):
                continue
            if agent.own_key and not os.environ.get(agent.own_key.variable, "").strip():
                advice = "Set it for `astrid serve`, and start that again."
                state.faults.append(f"{agent.source}: `api_key_env`: {agent.own_key.variable} is not set. {advice}")
            else:
                residents[name] = agent
