"""What each mode says of a required permission, and the rules in force at one moment."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, Self, get_args

from msgspec import Struct

from astrid.guard.boundary import Boundary
from astrid.guard.patterns import PathMatcher, escape_path
from astrid.guard.rules import Rule
from astrid.protocol.effects import Mode, Risk
from astrid.protocol.text import shortened

Verdict = Literal["run", "ask", "refuse"]  # from loosest to strictest
Category = Literal[
    "read",
    "change",
    "read outside",
    "external",
    "extra access",
    "guarded",
    "own notes",
    "contained write",
    "partial sandbox",
    "exposed secret",
    "unsandboxed read",
    "private host",
    "local server",
    "show folder",
]

# Each category's risk, and its verdict in plan, safe, guided and autonomous mode.
_MODE_TABLE: dict[Category, tuple[Risk, tuple[Verdict, ...]]] = {
    "read": ("low", ("run", "run", "run", "run")),
    "change": ("medium", ("refuse", "ask", "run", "run")),
    "read outside": ("low", ("ask", "ask", "ask", "run")),
    "external": ("medium", ("ask", "ask", "ask", "run")),  # a public host, or a tool that astrid cannot see into
    "extra access": ("medium", ("refuse", "ask", "ask", "run")),  # a command that asks for .git or the network
    "guarded": ("high", ("refuse", "ask", "ask", "ask")),  # secret, protected or impossible to undo
    "own notes": ("low", ("refuse", "run", "run", "run")),  # the agent's memory
    "private host": ("high", ("ask", "ask", "ask", "ask")),
    "local server": ("medium", ("ask", "ask", "ask", "ask")),
    "show folder": ("medium", ("ask", "ask", "ask", "ask")),
    "contained write": ("low", ("refuse", "run", "run", "run")),  # the sandbox blocks it or keeps it private
    "partial sandbox": ("medium", ("refuse", "ask", "ask", "ask")),  # the sandbox cannot protect .git or secrets
    "exposed secret": ("medium", ("refuse", "ask", "ask", "ask")),  # the network, for a command that can read a secret
    "unsandboxed read": ("medium", ("ask", "ask", "ask", "ask")),  # a read-only command, with no sandbox at all
}


class RequiredPermission(Struct, frozen=True):
    """Permission for one thing that a call does, with the rules that apply to it."""

    category: Category
    reason: str
    read_only: bool = False  # it leaves the workspace as it is
    grant: str | None = None  # the allow rule to offer the user, if there is a safe one
    allowed_by: Rule | None = None
    forced: tuple[Verdict, str] | None = None  # a verdict that no mode or allow rule loosens, and where it comes from
    secret: str = ""  # the secret file that a command names
    limit: Rule | None = None  # the deny or ask rule behind `forced`
    obvious: bool = False  # its reason tells nothing to somebody who sees the call

    @classmethod
    def from_limit(
        cls, verdict: Verdict, rule: Rule, subject: str, category: Category = "read", *, read_only: bool = True
    ) -> Self:
        reason = f"The rule {rule.text} {'denies' if verdict == 'refuse' else 'asks about'} `{abbreviated(subject)}`."
        return cls(category, reason, read_only, forced=(verdict, rule.credit), limit=rule)

    @classmethod
    def from_possible_limit(cls, rule: Rule, subject: str) -> Self:
        reason = f"{subject} might match the rule {rule.text}. Spelt out in full, it can be checked."
        return cls("read", reason, True, forced=("ask", rule.credit), limit=rule)

    @property
    def risk(self) -> Risk:
        return _MODE_TABLE[self.category][0]

    def judge(self, mode: Mode, tool_rule: Rule | None) -> "Ruling":
        verdict = _MODE_TABLE[self.category][1][get_args(Mode).index(mode)]
        if self.forced and (verdict != "refuse" or self.forced[0] == "refuse"):
            return Ruling(self, *self.forced)
        rules = [self.allowed_by, tool_rule if self.category in ("change", "partial sandbox") else None]
        rule = min(filter(None, rules), key=lambda rule: rule.once, default=None)
        return Ruling(self, "run", rule.credit, rule) if verdict == "ask" and rule else Ruling(self, verdict)


class Ruling(Struct, frozen=True):
    """The verdict on one required permission."""

    permission: RequiredPermission
    verdict: Verdict
    by: str = ""  # the rule or guard that decided; empty if the mode alone did
    allowed_by: Rule | None = None


def abbreviated(text: str) -> str:
    return shortened(" ".join(text[:200].split()), 100)


PinnedRule = tuple[Rule, PathMatcher | None]
PathLimit = tuple[Verdict, Rule, PathMatcher]


def pin_rules(rules: Sequence[Rule], root: Path, *, follow: bool) -> list[PinnedRule]:
    """Resolve each allowed path now, so that a symlink made later cannot point it elsewhere."""
    return [(rule, rule.path.pin(root, follow=follow) if rule.path else None) for rule in rules]


class Rulebook:
    """A snapshot of the rules. "Limits" are the deny and ask rules, each with its verdict."""

    def __init__(self, boundary: Boundary, allowed: list[PinnedRule], limits: list[tuple[Verdict, Rule]]) -> None:
        self.boundary, self.limits = boundary, limits
        self.allow = [rule for rule, _ in allowed]
        self._allowed = allowed
        # Unlike allow rules, limits follow symlinks as they are now.
        self.limited_paths = [
            (verdict, rule, matcher)
            for verdict, rule in limits
            if rule.path
            for matcher in rule.path.spread(boundary.root)
        ]

    def first_allow(self, applies: Callable[[Rule], object]) -> Rule | None:
        return next(filter(applies, self.allow), None)

    def may_read(self, path: Path | str) -> bool:
        return self.boundary.classify(path) != "secret" and not self._limit("read", str(path))

    def read_limits(self) -> list[PathLimit]:
        return [limit for limit in self.limited_paths if limit[1].kind == "read"]

    def asks_to_read(self, path: str) -> bool:
        """Whether an ask rule covers it, and no deny rule. The sandbox hides it until the user has agreed."""
        limit = self._limit("read", path)
        return limit is not None and limit[0] == "ask"

    def may_reveal(self, path: Path) -> bool:
        """Whether a rule, other than a single-use grant, lets every command read this secret file."""
        if not any(rule.kind == "read" for rule in self.allow):  # a shortcut, as this runs for thousands of files
            return False
        rule = self.path_permission(os.path.realpath(path), write=False).allowed_by
        return rule is not None and not rule.once

    def exposure(self) -> str:
        """A warning if commands can read a secret because git tracks its file, and no rule has a say on that."""
        from astrid.guard.tracked_secrets import exposed_secrets

        for path in exposed_secrets(self.boundary):
            if not (self._limit("read", path) or self.may_reveal(Path(path))):
                shown = self.shown(path)
                return (
                    f"It could send a secret from {abbreviated(shown)}, which commands can read as git tracks it. "
                    f"If that is harmless, the allow rule read({escape_path(shown)}) says so."
                )
        return ""

    def readable_places(self) -> list[tuple[str, str]]:
        """The files and whole folders that lasting rules allow reading, as pairs of resolved and written path."""
        return [
            (os.path.normpath(matcher.base), os.path.normpath(self.boundary.root / rule.path.base))
            for rule, matcher in self._allowed
            if rule.kind == "read" and rule.path and matcher and matcher.globs in ((), ("**",)) and not rule.once
        ]

    def shown(self, path: str) -> str:
        return path.removeprefix(os.path.join(self.boundary.root, ""))

    def path_permission(self, path: str, write: bool, *, lost: bool = False) -> RequiredPermission:
        """Permission to read or write a real path. `lost` means that the write destroys a file with no checkpoint."""
        kind, zone, shown = "write" if write else "read", self.boundary.classify(path, write=write), self.shown(path)
        category: Category = "guarded"
        if zone == "inside" and not lost:
            category = "change" if write else "read"
        elif zone == "outside" and not write:
            category = "read outside"
        if limit := self._limit(kind, path):
            return RequiredPermission.from_limit(*limit, shown, category, read_only=not write)
        allow_rules = (
            rule
            for rule, matcher in self._allowed
            if matcher and rule.kind == kind and matcher.matches(path) and (category != "guarded" or not matcher.globs)
        )
        remarks = {"inside": ", which no checkpoint holds" if lost else "", "outside": ", outside the workspace"}
        reason = f"It {kind}s {abbreviated(shown)}{remarks.get(zone, f', a {zone} path')}."
        grant = f"{kind}({escape_path(shown or '.')})"
        return RequiredPermission(
            category, reason, not write, grant, next(allow_rules, None), obvious=category == "change"
        )

    def _limit(self, kind: str, path: str) -> tuple[Verdict, Rule] | None:
        for verdict, rule, matcher in self.limited_paths:
            if rule.kind == kind and matcher.matches(path):
                return verdict, rule
        return None
