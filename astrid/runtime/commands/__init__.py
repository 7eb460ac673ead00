"""Slash commands. Each is defined once and works in every front end."""

import re

from astrid.core.errors import UsageError
from astrid.core.spelling import did_you_mean
from astrid.runtime.commands import (
    agents,
    choices,
    compact,
    config,
    context,
    cost,
    jobs,
    model,
    permissions,
    plan,
    prompts,
    reports,
    rewind,
    sessions,
    theme,
    trust,
    worktrees,
)
from astrid.runtime.commands.base import Command, Help, Response, literal
from astrid.runtime.session import Session

# A path such as /usr/bin/env is a prompt, not a command.
_FORM = re.compile(r"/([a-z][\w:-]*)(?:\s+(.*))?", re.IGNORECASE | re.DOTALL)


async def _help(session: Session, argument: str) -> Response:
    rows = (f"| {_spelled(command)} | {literal(command.summary)} |" for command in available(session))
    return Help("\n".join(["| command | what it does |", "|---|---|", *rows]))


def _spelled(command: Command) -> str:
    return ", ".join(f"`/{name}`" for name in (command.name, *command.aliases)) + f" {literal(command.usage)}"


COMMANDS = (
    Command("help", "", "List the commands and keys", _help),
    *prompts.COMMANDS,
    *model.COMMANDS,
    *choices.COMMANDS,
    *plan.COMMANDS,
    *agents.COMMANDS,
    *rewind.COMMANDS,
    *permissions.COMMANDS,
    *theme.COMMANDS,
    *trust.COMMANDS,
    *cost.COMMANDS,
    *context.COMMANDS,
    *compact.COMMANDS,
    *reports.COMMANDS,
    *config.COMMANDS,
    *jobs.COMMANDS,
    *sessions.COMMANDS,
    *worktrees.COMMANDS,
)


def available(session: Session) -> list[Command]:
    return list(COMMANDS)


def is_command(text: str) -> bool:
    return text.lstrip().startswith("!") or bool(_FORM.fullmatch(text.strip()))


async def run_command(session: Session, text: str) -> Response:
    text = text.strip()
    if text.startswith("!"):
        await session.run_shell(text[1:])
        return None
    form = _FORM.fullmatch(text)
    name, argument = (form[1].lower(), form[2] or "") if form else (text, "")
    known = {name: command for command in available(session) for name in (command.name, *command.aliases)}
    if name not in known:
        hint = did_you_mean(f"/{name}", (f"/{other}" for other in known)) or " /help lists them."
        raise UsageError(f"There is no command /{name}.{hint}")
    return await known[name].run(session, argument)
