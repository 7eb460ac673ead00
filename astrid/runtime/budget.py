"""What has been spent, against the caps."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from astrid.config.layers import Config
from astrid.protocol.errors import BudgetError, UsageError
from astrid.protocol.events import MAIN, Spent
from astrid.protocol.messages import History, Reply, Usage
from astrid.protocol.wording import dollars, marked
from astrid.providers.model import Model
from astrid.runtime.conversation import BYTES_PER_TOKEN, fixed_tokens, tokens
from astrid.runtime.event_bus import EventBus
from astrid.runtime.options import AgentConfig


class Gauge(Struct, frozen=True):
    """How much of one cap has been spent."""

    name: str
    setting: str
    spent: float
    cap: float
    estimated: bool

    def __str__(self) -> str:
        if self.setting.endswith("usd"):
            return f"{marked(dollars(self.spent), self.estimated)} of ${self.cap:,g}"
        return f"{marked(f'{self.spent:,.0f}', self.estimated)} of {self.cap:,.0f} tokens"


class Spending:
    def __init__(self, config: Config, home: Path, events: EventBus) -> None:
        self.usage = Usage()
        self.priced_usd = 0.0  # the part whose price is known; one unknown price makes `usage.cost_usd` None
        self.chosen_usd: float | None = None  # a cap given by a flag, which stays with the session
        self.chosen_by_default = False  # `chosen_usd` is only the default for a scheduled run
        self.streaming: dict[object, tuple[str, Usage]] = {}  # by request: its agent's id, and its usage so far
        self._unrecorded: list[tuple[str, Usage]] = []  # the same, for requests that have ended but are not stored yet
        self._unpriced_tokens = 0
        self._usd_by_agent: dict[str, float] = {}
        self._config, self._caps, self._home, self.events = config, config.settings.budget, home, events
        self._warned: set[str] = set()

    def expect(self, agent_id: str, usage: Usage) -> None:
        """Count a finished request until it is stored, as other agents check the budget meanwhile."""
        self._unrecorded.append((agent_id, usage))

    def add(self, agent_id: str, usage: Usage) -> None:
        if expected := next((pair for pair in self._unrecorded if pair[1] == usage), None):
            self._unrecorded.remove(expected)
        self.usage += usage
        self.priced_usd += usage.cost_usd or 0
        self._usd_by_agent[agent_id] = self._usd_by_agent.get(agent_id, 0) + (usage.cost_usd or 0)
        if usage.cost_usd is None:
            self._unpriced_tokens += usage.tokens

    def usd_of(self, agent_id: str) -> float:
        """What this agent and those below it have spent, counting requests that are under way."""
        under_way = ((owner, usage.cost_usd or 0) for owner, usage in (*self.streaming.values(), *self._unrecorded))
        costs = (*self._usd_by_agent.items(), *under_way)
        return sum(usd for owner, usd in costs if agent_id in (MAIN, owner) or owner.startswith(f"{agent_id}."))

    async def gauges(self, paid: bool) -> list[Gauge]:
        """One for each cap that applies. `paid` is whether the model in use costs money."""
        caps = replace(self._caps, session_usd=self.chosen_usd or self._caps.session_usd)
        workspace_capped = caps.workspace_usd or caps.workspace_tokens
        usd, tokens = await self.events.log.workspace_total() if workspace_capped else (0, 0)
        under_way = [usage for _, usage in (*self.streaming.values(), *self._unrecorded)]
        more_usd, more = sum(usage.cost_usd or 0 for usage in under_way), sum(under_way, Usage())
        unpriced = self._unpriced_tokens + sum(usage.tokens for usage in under_way if usage.cost_usd is None)
        readings = {
            "session_usd": ("session's budget", self.priced_usd + more_usd),
            "session_tokens": ("session's token budget", self.usage.tokens + more.tokens),
            "unpriced_tokens": ("budget for models of unknown price", unpriced if paid else 0),
            "workspace_usd": ("workspace's budget", usd + more_usd),
            "workspace_tokens": ("workspace's token budget", tokens + more.tokens),
        }
        return [
            Gauge(name, setting, spent, cap, self.usage.estimated or more.estimated)
            for setting, (name, spent) in readings.items()
            if (cap := getattr(caps, setting)) and (spent or setting != "unpriced_tokens")
        ]

    async def over_budget(self, paid: bool) -> str | None:
        """Why there must be no further model call, if that is so. Warns once of each cap that is near."""
        for gauge in await self.gauges(paid):
            if gauge.spent >= gauge.cap:
                way = f"Raise budget.{gauge.setting} and resume to go on."
                if gauge.setting == "session_usd":
                    way = f"To go on, resume with a higher cap, as in `astrid -c --max-budget-usd {2 * gauge.cap:g}`."
                return f"Stopped: the {gauge.name} is used up, at {gauge}. {way}"
            if 100 * gauge.spent >= self._caps.warn_percent * gauge.cap and gauge.setting not in self._warned:
                self._warned.add(gauge.setting)
                self.events.warn_once(f"The {gauge.name} is {gauge.spent / gauge.cap:.0%} used: {gauge}.")
        return None

    async def require_price(self, model: Model, agents: Iterable[AgentConfig | None], cap: str = "") -> None:
        """Refuse a paid model of unknown price under a dollar cap that the user set, as the cap could not hold.

        `agents` are the named agents whose budgets cover the model's work. `cap` names one more cap that does.
        """
        cap = cap or self._users_dollar_cap(agents)
        if cap and model.paid and not await model.has_price():
            raise UsageError(
                f"The price of {model.name} is unknown, so {cap} cannot be enforced. Under [prices] in "
                f"{self._home / 'config.toml'}, add {json.dumps(model.name, ensure_ascii=False)} = "
                "{ input = 3, output = 15 } with its own dollars per million tokens, or 0 if it is free."
            )

    def _users_dollar_cap(self, agents: Iterable[AgentConfig | None]) -> str:
        if self.chosen_usd and not self.chosen_by_default:
            return f"the cap of ${self.chosen_usd:,g}"
        for setting in ("session_usd", "workspace_usd"):
            if any(layer.get(("budget", setting)) for layer in self._config.layers.values()):
                return f"budget.{setting}"
        return next((f"{agent.name}'s budget" for agent in agents if agent and agent.budget_usd), "")


class RequestMeter(Struct, eq=False):
    """Counts one model request against the budgets, while it runs and however it ends.

    Use it in a `with` around the request. Give the usage of the finished reply to `finish` or `record`.
    """

    spending: Spending
    agent_id: str
    over_budget: Callable[[], Awaitable[str | None]]
    changed: Callable[[], None]
    history: History
    purpose: str  # for a request outside the conversation
    fee_usd: float  # what an attempt that broke off is assumed to cost beyond its tokens
    _input: Usage | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.spending.streaming.pop(self, None)

    def estimate(self, reported: Usage, written_bytes: int) -> Usage:
        output = max(reported.output_tokens, written_bytes // BYTES_PER_TOKEN)
        if not reported.input_tokens:
            self._input = self._input or _expected_input(self.history)
            reported = replace(self._input, cost_usd=reported.cost_usd)
        return replace(reported, output_tokens=output, estimated=True)

    async def check(self, so_far: Usage) -> None:
        self.spending.streaming[self] = self.agent_id, so_far
        if reason := await self.over_budget():
            raise BudgetError(reason)

    async def charge(self, usage: Usage, cause: BaseException) -> None:
        if self.fee_usd:
            usage += Usage(cost_usd=self.fee_usd, estimated=True)
        await self.record(usage, _purpose_of(cause))

    def finish(self, usage: Usage) -> None:
        """For a usage that the caller stores next, with its reply."""
        self.spending.streaming.pop(self, None)
        self.spending.expect(self.agent_id, usage)

    async def record(self, usage: Usage, purpose: str = "") -> None:
        """For a usage whose reply is no part of the history."""
        self.finish(usage)
        await self.spending.events.record(self.agent_id, Spent(self.purpose or purpose, usage))
        self.changed()


def _purpose_of(cause: BaseException) -> str:
    if isinstance(cause, asyncio.CancelledError):
        return "interrupted reply"
    return "reply stopped by a budget" if isinstance(cause, BudgetError) else "failed attempt"


def _expected_input(history: History) -> Usage:
    """The provider's last count and an estimate of what came since. A cache that it used then is assumed to hit."""
    since = 0
    for message in reversed(history.messages):
        if isinstance(message, Reply) and message.native and (last := message.usage).input_tokens:
            cached = last.input_tokens if last.cache_read_tokens or last.cache_write_tokens else 0
            return Usage(last.tokens + since, cache_read_tokens=cached)
        since += tokens(message)
    return Usage(fixed_tokens(history.prefix) + since)
