"""What has been spent, against the caps."""

from msgspec import Struct
from msgspec.structs import replace

from astrid.config.settings import Budget
from astrid.core.messages import Usage
from astrid.runtime.journal import Journal
from astrid.runtime.wording import dollars


class Gauge(Struct, frozen=True):
    name: str
    setting: str
    spent: float
    cap: float

    def __str__(self) -> str:
        if self.setting.endswith("usd"):
            return f"{dollars(self.spent)} of ${self.cap:,g}"
        return f"{self.spent:,.0f} of {self.cap:,.0f} tokens"


class Spending:
    def __init__(self, caps: Budget, journal: Journal) -> None:
        self.usage = Usage()
        self.priced_usd = 0.0  # counts on where one unknown price has made the total unknown
        self.chosen_usd: float | None = None  # a cap given by a flag, which stays with the session
        self._unpriced_tokens = 0
        self._caps = caps
        self._journal = journal
        self._warned: set[str] = set()

    def add(self, usage: Usage) -> None:
        self.usage += usage
        self.priced_usd += usage.cost_usd or 0
        if usage.cost_usd is None:
            self._unpriced_tokens += usage.tokens

    async def gauges(self, paid: bool) -> list[Gauge]:
        """One for each cap that applies. `paid` is whether the model in use costs money."""
        caps = replace(self._caps, session_usd=self.chosen_usd or self._caps.session_usd)
        workspace_capped = caps.workspace_usd or caps.workspace_tokens
        usd, tokens = await self._journal.log.workspace_total() if workspace_capped else (0, 0)
        readings = {
            "session_usd": ("session's budget", self.priced_usd),
            "session_tokens": ("session's token budget", self.usage.tokens),
            "unpriced_tokens": ("budget for models of unknown price", self._unpriced_tokens if paid else 0),
            "workspace_usd": ("workspace's budget", usd),
            "workspace_tokens": ("workspace's token budget", tokens),
        }
        return [
            Gauge(name, setting, spent, cap)
            for setting, (name, spent) in readings.items()
            if (cap := getattr(caps, setting)) and (spent or setting != "unpriced_tokens")
        ]

    async def objection(self, paid: bool) -> str | None:
        """Why there must be no further model call, if that is so. Warns once of each cap that is near."""
        for gauge in await self.gauges(paid):
            if gauge.spent >= gauge.cap:
                lever = "--max-budget-usd" if gauge.setting == "session_usd" else f"budget.{gauge.setting}"
                return f"Stopped: the {gauge.name} is used up, at {gauge}. Raise {lever} and resume to go on."
            if 100 * gauge.spent >= self._caps.warn_percent * gauge.cap and gauge.setting not in self._warned:
                self._warned.add(gauge.setting)
                self._journal.warn_once(f"The {gauge.name} is {gauge.spent / gauge.cap:.0%} used: {gauge}.")
        return None
