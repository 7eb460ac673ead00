"""`/cost`."""

from astrid.runtime.commands.base import Command, Response, Show
from astrid.runtime.session import Session
from astrid.runtime.wording import dollars


async def _cost(session: Session, argument: str) -> Response:
    spending = session.services.spending
    usage = spending.usage
    workspace_usd, workspace_tokens = await session.services.journal.log.workspace_total()
    cost = dollars(usage.cost_usd)
    if usage.cost_usd is None and spending.priced_usd:
        cost = f"{dollars(spending.priced_usd)}, plus models of unknown price"
    rows = {
        "input": f"{usage.input_tokens:,} tokens",
        "output": f"{usage.output_tokens:,} tokens",
        "cache hit rate": f"{usage.cache_read_tokens / (usage.input_tokens or 1):.0%} of input",
        "all sessions here": f"{dollars(workspace_usd)}, {workspace_tokens:,} tokens",
        **{gauge.name: str(gauge) for gauge in await spending.gauges(session.main.model.paid)},
    }
    return Show("\n".join([f"| this session | {cost} |", "|---|---|", *(f"| {k} | {v} |" for k, v in rows.items())]))


COMMANDS = (Command("cost", "", "Show spending, the cache hit rate and the budgets", _cost),)
