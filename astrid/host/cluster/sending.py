"""Makes tasks for the workers out of a workspace and some prompts."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence

from msgspec.structs import asdict, replace

from astrid import plugins
from astrid.host.cluster import queue
from astrid.host.cluster.connection import Cluster, open_cluster
from astrid.host.cluster.records import Task
from astrid.host.cluster.upload import Progress, upload
from astrid.protocol.effects import Mode
from astrid.protocol.errors import UsageError
from astrid.protocol.requests import SessionOptions, checked_prompt
from astrid.protocol.text import valid
from astrid.runtime.options import AgentConfig, Options
from astrid.runtime.plugin import Plugin
from astrid.runtime.session import Session
from astrid.storage.sessions import new_id


async def send_prompts(
    options: SessionOptions, prompts: Sequence[str], progress: Progress, warn: Callable[[str], None]
) -> AsyncIterator[str]:
    """Starts a session for each, with one upload for all. Yields each id once its task is stored."""
    local = await inspect(options)
    for warning in local.config.warnings:
        warn(warning)
    texts = [checked_prompt(text, local.settings.limits.prompt_bytes) for text in prompts]
    async with open_cluster(local.settings.cluster) as cluster:
        task = await with_workspace(cluster, local, progress)
        for note in task.files.notes if task.files else ():
            warn(note)
        for text in texts:
            await queue.submit(cluster, replace(task, session=(session := new_id()), created=time.time(), text=text))
            yield session


async def inspect(options: SessionOptions) -> Session:
    """This machine's view of the workspace: its settings, trust and rules."""
    local = await asyncio.to_thread(lambda: Session.inspect(Options(**asdict(options)), plugins.load()))
    if options.agent and not _named_agent(local):
        raise UsageError(f"There is no agent named `{options.agent}`.")
    return local


def _named_agent(local: Session) -> AgentConfig | None:
    name = local.options.agent
    return next(filter(None, (plugin.find_agent(name) for plugin in local.plugins(Plugin))), None) if name else None


async def with_workspace(cluster: Cluster, local: Session, progress: Progress) -> Task:
    """Uploads the workspace, for a first task that still lacks its session and text."""
    with cluster.reaching_redis():  # before an upload that would be in vain
        await cluster.redis.ping()
    options = local.options
    files = await upload(cluster, options.workspace, local.workspace.policy.may_read, progress)
    task = task_like(local)
    if local.config.origin(("mode",)) != "default":  # otherwise the worker's own setting applies
        task = replace(task, flags={"mode": _mode_without_flag(local)} | task.flags)
    return replace(task, files=files, agent=options.agent, until=options.until, attempts=options.attempts)


def _mode_without_flag(local: Session) -> Mode:
    """The mode that a session would start in here. It travels as a flag, which would otherwise beat the agent's own."""
    mode, agent = local.settings.mode, _named_agent(local)
    return agent.mode_as_main(mode) if agent else mode


def task_like(local: Session) -> Task:
    """A task with this session's flags and trust. What the user denies here is denied on a worker too."""
    flags, settings = dict(local.options.flags), local.settings
    if denied := list(settings.permissions.deny):
        flags["permissions"] = flags.get("permissions", {}) | {"deny": denied}
    origin, trust = valid(str(local.options.workspace)), local.project.trusted
    return replace(message(local.id, ""), origin=origin, flags=flags, trust=trust, setup=settings.cluster.setup)


def message(session: str, text: str, key: str = "") -> Task:
    return Task(session, key or os.urandom(16).hex(), time.time(), text)
