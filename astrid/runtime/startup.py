"""What comes before a session's first turn: its settings, the project's trust, its log and its main agent."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from astrid.config.home import astrid_home
from astrid.config.layers import Config
from astrid.config.settings import Settings, extended
from astrid.config.trust import Project, settings_files
from astrid.guard.claude_rules import VERDICTS, translate
from astrid.guard.patterns import escape_path
from astrid.protocol.effects import stricter
from astrid.protocol.errors import AstridError, UsageError
from astrid.protocol.events import Choices
from astrid.protocol.text import first_few
from astrid.providers.connect import check_key, default_model
from astrid.providers.keys import declare_secret_variables, store_key
from astrid.providers.model import Model
from astrid.providers.presets import Endpoint
from astrid.runtime.context import SessionContext
from astrid.runtime.main_agent import MainAgent
from astrid.runtime.options import AgentConfig, Options
from astrid.runtime.plugin import Plugin, Warn
from astrid.storage.database import Database
from astrid.storage.schema import SessionInfo
from astrid.storage.sessions import SqliteEventStore, adopt_command, list_sessions, new_id
from astrid.storage.titles import find_by_id_or_title

NAMES_SHOWN = 8


PluginList = Sequence[type[Plugin]]


def load_project(options: Options, plugins: PluginList, warn: Warn | None = None) -> Project:
    """Blocks."""
    home = astrid_home()
    for plugin in plugins:
        plugin.before_open(home, options.workspace, warn)
    return Project(options.workspace, home, trust=options.trust)


def settings_type(plugins: PluginList) -> type[Settings]:
    return extended(tuple(setting for plugin in plugins for setting in plugin.settings))


def configure(options: Options, plugins: PluginList, warn: Warn | None = None) -> tuple[Project, Config]:
    """Blocks."""
    home, project = astrid_home(), load_project(options, plugins, warn)
    flags = options.flags | ({"sandbox": {"enabled": False}} if options.unrestricted else {})
    user_text = options.server.user_config if options.server else None
    config = Config.load(settings_type(plugins), home, project, flags, options.flags_from, user_text)
    for plugin in plugins:
        declare_secret_variables(plugin.secret_variables(config.settings, home))
    if options.unrestricted:
        config.warnings.append("Unrestricted: there is no sandbox, and nothing asks for approval. Deny rules hold.")
    for file in settings_files(project):
        translation = translate(file, project)
        config.add(str(file.path), translation.values)
        config.warnings += translation.warnings
    _anchor_root_rules(config, project)
    if not project.trusted:
        names = first_few([os.path.relpath(path, project.root) for path in project.unseen], NAMES_SHOWN)
        otherwise = f", or pass {options.trust_with}" if options.trust_with else ""
        review = "Review it with /trust" if options.interactive else "Review it when astrid starts in a terminal"
        config.warnings.append(
            f"This project's configuration is not trusted ({names}), so of those files only deny and ask rules apply. "
            f"{review}{otherwise}."
        )
    return project, config


async def open_log(options: Options, database: Database, given_id: str = "") -> tuple[SqliteEventStore, str | None]:
    """The log, and for a fork the id of the session that it was copied from."""
    if options.resume:
        found = await find_by_id_or_title(database, options.resume, options.workspace)
        if found.workspace and Path(found.workspace) != options.workspace:
            way_out = "Resume it from that folder. If" if os.path.isdir(found.workspace) else "That folder is gone. If"
            raise UsageError(
                f"Session {found.id} belongs to {found.workspace}. {way_out} the project has moved here, "
                f"run {adopt_command(found.workspace)}."
            )
    elif options.latest:
        newest = await list_sessions(database, options.workspace, limit=1)
        if not newest:
            raise UsageError(
                "There is no session to continue in this folder. Start one without --continue, or if the project has "
                f"moved, run {adopt_command('OLD_FOLDER')}."
            )
        found = newest[0]
    else:
        return SqliteEventStore(database, given_id or new_id(), options.workspace, options.schedule), None
    log = SqliteEventStore(database, found.id, options.workspace, options.schedule)
    log = await log.fork() if options.fork else log
    await log.claim()
    return log, found.id if options.fork else None


async def make_main_agent(session: SessionContext, last: Choices | None) -> MainAgent:
    """A flag beats the session's last choice, which beats the named agent's, which beats the settings."""
    options, settings, spending = session.options, session.settings, session.spending
    flagged = options.flags.get("budget", {}).get("session_usd")
    spending.chosen_usd = flagged or (last.budget_usd if last else options.default_budget_usd)
    spending.chosen_by_default = not flagged and (last.budget_is_default if last else bool(spending.chosen_usd))
    name = options.agent or (last and last.role)
    config = _named_agent(session, name) if name and not options.offline else None
    if (options.worktree or (config and config.isolated)) and not session.worktree:
        raise UsageError("This astrid has no plugin for worktrees, so it cannot work apart from your files.")
    if (options.until or options.attempts) and not session.has_goal:
        raise UsageError("This astrid has no plugin for goals, so it cannot take --until or --attempts.")
    mode = config.mode_as_main(settings.mode) if config else settings.mode
    wanted = options.flags.get("model") or (last and last.model) or (config and config.model) or ""
    if options.offline:  # it only carries the name
        provider, _, model_id = wanted.partition("/")
        model = Model(Endpoint(provider, "openai-chat"), model_id, settings, session.home)
    else:
        session.models.own_key = config.own_key if config else None
        model = await session.models.get(wanted or await asyncio.to_thread(default_model, settings, session.home))
        await spending.require_price(model, [config])
    if last:
        model.effort = options.flags.get("effort") or last.effort
    mode = options.flags.get("mode") or (last and last.mode) or mode
    return MainAgent(session, model, config, stricter(mode, options.loosest_mode))


def _named_agent(session: SessionContext, name: str) -> AgentConfig:
    for plugin in session.plugins(Plugin):
        if config := plugin.find_agent(name):
            return config
    raise UsageError(f"There is no agent named `{name}`.")


def _anchor_root_rules(config: Config, project: Project) -> None:
    """In a subfolder, the paths in the rules of the repository's root still start at that root."""
    for source, values in config.layers.items():
        if (top := project.root_of(source)) != project.root:
            for verdict in VERDICTS:
                if rules := values.get(key := ("permissions", verdict)):
                    values[key] = [it for rule in rules for it in _anchored(rule, top, verdict != "allow")]


def _anchored(rule: str, top: Path, restricts: bool) -> Iterator[str]:
    kind, _, rest = rule.strip().partition("(")
    rest = rest.lstrip()
    if kind not in ("read", "write") or rest.startswith(("/", "~")) or not rest.rstrip(")"):
        yield rule
    elif "/" in rest or rest in (".)", "..)") or not restricts:
        yield f"{kind}({escape_path(str(top))}/{rest}"
    else:  # a lone name is at any depth, and in a worktree too
        yield from (rule, f"{kind}({escape_path(str(top))}/**/{rest}")


class Untrusted(Struct, frozen=True):
    project: Project

    @property
    def files(self) -> dict[str, str]:
        project, files = self.project, {}
        for path, text in project.unseen.items():
            notes = [f"(not pinned: any other file that `{command}` runs)" for command in project.unpinned(path)]
            files[os.path.relpath(path, project.root)] = "\n".join([text, *notes])
        return files

    async def accept(self) -> None:
        try:
            await asyncio.to_thread(self.project.accept)
        except OSError as error:
            raise AstridError(f"Cannot save your answer: {error.strerror}. Use --trust for this run.") from error


async def untrusted(options: Options, plugins: PluginList) -> Untrusted | None:
    project = await asyncio.to_thread(load_project, options, plugins)
    return None if project.trusted else Untrusted(project)


async def saved_sessions(workspace: Path | None, plugins: PluginList) -> list[SessionInfo]:
    """The newest first, of one folder or of all."""
    database = Database(astrid_home())
    for plugin in plugins if workspace else ():
        await asyncio.to_thread(plugin.before_open, database.home, workspace or Path(), None)
    try:
        return await list_sessions(database, workspace)
    finally:
        await database.close()


async def login_settings(workspace: Path, plugins: PluginList) -> Settings:
    """The settings as they are outside any session."""
    return (await asyncio.to_thread(configure, Options(workspace), plugins))[1].settings


async def log_in(provider: str, key: str, workspace: Path, plugins: PluginList) -> str:
    """Check a key with its provider and store it. Returns a sentence that says where."""
    key, home = key.strip(), astrid_home()
    if not key or not key.isascii() or not key.isprintable():
        raise UsageError("That is not a key. Paste the key alone, on one line.")
    await check_key(provider, key, await login_settings(workspace, plugins))
    place = await asyncio.to_thread(store_key, provider, key, home)
    return f"The key for {provider} works, and is stored in {place}."
