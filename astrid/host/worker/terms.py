"""What a worker accepts of a task: the loosest mode, the largest budget, and which of its settings."""

from typing import Any, get_args

import msgspec
from msgspec import Struct

from astrid.config.settings import Budget, Settings
from astrid.guard.rules import Rule
from astrid.protocol.effects import Mode, stricter
from astrid.protocol.errors import UsageError
from astrid.protocol.events import Choices
from astrid.protocol.text import first_few

_ACCEPTED_UNCHANGED = ("model", "fallback_models", "effort", "system_prompt", "append_system_prompt")
_NAMES_SHOWN = 8


class WorkerLimits(Struct, frozen=True):
    settings: Settings  # the worker's own
    mode: Mode
    budget_usd: float | None  # without one, the settings' budget is the largest
    trust: bool  # a project's configuration applies if the sender trusts it

    def flags_for(self, asked: dict[str, Any], last: Choices | None) -> tuple[dict[str, Any], list[str]]:
        """The flags for a session whose task has `asked` for these, and a note on each thing that it does not get."""
        try:
            wanted = msgspec.convert({it: asked[it] for it in asked if it in Settings.__struct_fields__}, Settings)
        except msgspec.ValidationError as error:
            raise UsageError(f"The task's settings cannot be used: {error}.") from error
        flags = {name: asked[name] for name in _ACCEPTED_UNCHANGED if name in asked}
        left_out = [name for name in asked if name not in (*flags, "mode", "budget", "permissions", "limits")]
        notes = []

        if asked.get("mode") in get_args(Mode):
            flags["mode"] = stricter(wanted.mode, self.mode)
            if flags["mode"] != wanted.mode:
                notes.append(f"This worker accepts no mode looser than {self.mode}. Its --mode sets that.")

        allowed = [rule for rule in wanted.permissions.allow if self._stays_within_mode(rule)]
        left_out += [f"allow {rule}" for rule in wanted.permissions.allow if rule not in allowed]
        flags["permissions"] = {"allow": allowed, "ask": wanted.permissions.ask, "deny": wanted.permissions.deny}

        left_out += [f"limits.{name}" for name in asked.get("limits", {}) if name != "steps"]
        flags["limits"] = {"steps": min(wanted.limits.steps, self.settings.limits.steps)} if "limits" in asked else {}

        caps = asked.get("budget", {})
        flags["budget"] = {name: _lower(cap, self.settings.budget, name) for name, cap in caps.items() if cap}
        if usd := (last and last.budget_usd) or caps.get("session_usd") or self.budget_usd:
            largest = self.budget_usd or self.settings.budget.session_usd
            flags["budget"]["session_usd"] = min(usd, largest)
            if usd > largest:
                notes.append(f"This worker accepts no budget above ${largest:,g}. Its --max-budget-usd sets that.")

        if last:  # the session may have chosen otherwise since the task was sent
            flags = {name: value for name, value in flags.items() if name not in ("mode", "model", "effort")}
        if left_out:
            notes.append(f"A worker does not take these from a task: {first_few(left_out, _NAMES_SHOWN)}.")
        return flags, notes

    def _stays_within_mode(self, rule: str) -> bool:
        """Only autonomous mode runs any command in the sandbox unasked. Other rules could reach past every mode."""
        try:
            return self.mode == "autonomous" and Rule.parse(rule).kind == "bash"
        except ValueError:
            return False


def _lower(cap: float, own: Budget, name: str) -> float:
    lowest: float = min(cap, getattr(own, name) or cap)
    return lowest
