"""Who the main agent is. A flag beats the session's last choice, which beats the named agent's, then the settings."""

import asyncio
from typing import get_args

from msgspec import Struct

from astrid.context.roster import Definition
from astrid.core.effects import Mode
from astrid.core.errors import UsageError
from astrid.core.events import Choices
from astrid.core.spelling import did_you_mean
from astrid.providers.connect import Model, default_model
from astrid.providers.presets import Endpoint
from astrid.runtime.options import Options
from astrid.runtime.services import Services


class Casting(Struct, frozen=True):
    definition: Definition | None
    model: Model
    mode: Mode


async def cast(options: Options, last: Choices | None, services: Services) -> Casting:
    settings, flags = services.settings, options.flags
    services.spending.chosen_usd = flags.get("budget", {}).get("session_usd", last and last.budget_usd)
    name = None if options.offline else options.agent or (last and last.agent)
    definition = _definition(name, services) if name else None
    mode = settings.mode
    if definition and definition.mode:  # a project may only tighten it
        mode = min(mode, definition.mode, key=get_args(Mode).index) if definition.from_project else definition.mode
    model = flags.get("model") or (last and last.model) or (definition and definition.model)
    model = model or ("" if options.offline else await asyncio.to_thread(default_model, settings, services.home))
    provider, _, model_id = model.partition("/")
    unconnected = options.offline and Model(Endpoint(provider, "openai-chat"), model_id, settings, services.home)
    chosen = unconnected or await services.models.get(model)
    chosen.effort = last.effort if last else chosen.effort
    return Casting(definition, chosen, flags.get("mode") or (last and last.mode) or mode)


def _definition(name: str, services: Services) -> Definition:
    roster = services.roster.current
    if name not in roster:
        if problems := services.roster.problems:
            raise UsageError(f"No agent named `{name}` could be loaded. {problems[0]}")
        hint = did_you_mean(name, roster) or " `astrid agents` lists and checks them."
        raise UsageError(f"There is no agent named `{name}`.{hint}")
    return roster[name]
