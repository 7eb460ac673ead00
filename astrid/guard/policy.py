"""The decision on one call: the modes table, bent by the user's rules."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

from astrid.core.effects import Access, Effect, Mode, Risk, Run, Write
from astrid.guard import shell
from astrid.guard.boundary import Boundary
from astrid.guard.commands import Command
from astrid.guard.patterns import UNKNOWN, PathMatcher, escape_path
from astrid.guard.rules import COMMAND_KINDS, Rule
from astrid.guard.shell import Touch

Verdict = Literal["run", "ask", "refuse"]
Row = Literal["read", "change", "look outside", "reach out", "guarded"]

MAX_ENTRIES = 2000  # looked at below a folder that a command goes through
_VERDICTS: tuple[Verdict, ...] = ("run", "ask", "refuse")
_MODES: tuple[Mode, ...] = ("plan", "safe", "guided", "autonomous")
_TABLE: dict[Row, tuple[Risk, tuple[Verdict, ...]]] = {
    "read": ("low", ("run", "run", "run", "run")),
    "change": ("medium", ("refuse", "ask", "run", "run")),
    "look outside": ("low", ("ask", "ask", "ask", "run")),
    "reach out": ("medium", ("refuse", "ask", "ask", "run")),
    "guarded": ("high", ("refuse", "ask", "ask", "ask")),
}
_ACCESS: dict[Access, tuple[Row, str]] = {
    "workspace": ("change", "may change things"),
    "git": ("reach out", "asks to write to .git"),
    "network": ("reach out", "asks for the network"),
    "full": ("guarded", "asks for full access"),
}


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    reasons: tuple[str, ...]
    by: str
    risk: Risk
    rules: tuple[str, ...]  # granted, they make this call run; empty if none would
    read_only: bool


@dataclass(frozen=True)
class _Need:
    """One thing that a call does, with what the rules say of it."""

    row: Row
    reason: str
    reads: bool = False
    grant: str | None = None
    allowed_by: Rule | None = None
    forced: tuple[Verdict, str] | None = None  # a verdict that no mode or allow rule loosens, and who gave it


class Policy:
    def __init__(self, boundary: Boundary, allow: Sequence[Rule], ask: Sequence[Rule], deny: Sequence[Rule]) -> None:
        self._boundary = boundary
        self._limits: list[tuple[Verdict, Rule]] = [("refuse", rule) for rule in deny]
        self._limits += [("ask", rule) for rule in ask]
        self._allow: dict[str, Rule] = {}
        self._allowed_paths: list[tuple[Rule, PathMatcher]] = []
        self._add(allow)
        self._locate_limits()

    def grant(self, rule_texts: Iterable[str]) -> None:
        self._add([Rule.parse(text) for text in rule_texts])

    def may_read(self, path: Path) -> bool:
        """Whether a search may show this real path, found below a folder that was approved."""
        return self._boundary.classify(path) != "secret" and not self._path_limit("read", str(path))

    def decide(self, tool: str, effects: Iterable[Effect], mode: Mode) -> Decision:
        self._locate_limits()
        needs = [need for effect in effects for need in self._needs(effect)]
        needs += [
            _Need("read", _ruling(verdict, rule, tool), True, forced=(verdict, rule.text))
            for verdict, rule in self._limits
            if rule.names_tool(tool)
        ]
        tool_rule = next((rule for rule in self._allow.values() if rule.names_tool(tool)), None)
        judged = [(need, *_judge(need, mode, tool_rule)) for need in needs]
        verdict = _VERDICTS[max((_VERDICTS.index(verdict) for _, verdict, _ in judged), default=0)]
        deciding = [(need, by) for need, its_verdict, by in judged if its_verdict == verdict]
        default = f"{mode} mode"
        by = next((by for _, by in deciding if by != default), default)
        reasons = [need.reason for need, _ in deciding if verdict != "run"]
        if verdict == "refuse" and by == default:
            reasons.insert(0, "Plan mode only reads.")
        grants = [None if need.forced else need.grant for need, _ in deciding if verdict == "ask"]
        return Decision(
            verdict,
            tuple(dict.fromkeys(reasons))[:8],
            by,
            max((_TABLE[need.row][0] for need in needs), key=("low", "medium", "high").index, default="low"),
            () if None in grants else tuple(dict.fromkeys(filter(None, grants))),
            all(need.reads for need in needs),
        )

    def _add(self, rules: Sequence[Rule]) -> None:
        """An allowed path is pinned now, so that a link made later cannot point it elsewhere."""
        self._allow = self._allow | {rule.text: rule for rule in rules}  # a copy: another thread may be deciding
        for rule in rules:
            if rule.path:
                self._allowed_paths += [(rule, place) for place in rule.path.locate(self._boundary.root, broadly=False)]

    def _locate_limits(self) -> None:
        """A limit follows its links as they are at each decision."""
        self._limited_paths = [
            (verdict, rule, place)
            for verdict, rule in self._limits
            if rule.path
            for place in rule.path.locate(self._boundary.root, broadly=True)
        ]

    def _path_limit(self, kind: str, path: str) -> tuple[Verdict, Rule] | None:
        limits = self._limited_paths
        return next(((verdict, rule) for verdict, rule, at in limits if rule.kind == kind and at.matches(path)), None)

    def _needs(self, effect: Effect) -> Iterator[_Need]:
        if not isinstance(effect, Run):
            yield self._path_need(os.path.realpath(effect.path), isinstance(effect, Write))
            return
        try:
            script = shell.analyse(effect.command, effect.cwd)
        except shell.TooComplex:
            reason = "The command is too long or too deeply nested to check. Split it, or write a script file."
            yield _Need("guarded", reason, forced=("refuse", "the size limit"))
            return
        if script.wipes:
            yield _Need("guarded", "It would wipe a disk, / or the home folder.", forced=("refuse", "the wipe guard"))
        yield from (_Need("guarded", doubt) for doubt in script.doubts)
        if effect.access != "workspace" and not script.commands:
            yield _Need("guarded", "It asks for more access and names no command.")
        # Harmless parts ride along with a command that has more access, but something must answer for that access.
        unanswered = effect.access != "workspace" and all(command.read_only for command in script.commands)
        for command in script.commands:
            yield from self._command_limits(command, effect.access)
            if unanswered or not command.read_only:
                yield self._command_need(command, effect.access)
        for touch in dict.fromkeys(script.touches):
            yield from self._touch_needs(touch)

    def _command_limits(self, command: Command, access: Access) -> Iterator[_Need]:
        for verdict, rule in self._limits:
            if not rule.command or not (access == "full" or rule.kind in ("bash", COMMAND_KINDS[access])):
                continue
            spellings = [*command.spellings(), [word.text for word in command.words]]
            if any(map(rule.command.matches, spellings)):
                yield _Need("read", _ruling(verdict, rule, command.shown), True, forced=(verdict, rule.text))
            elif any(map(rule.command.could_match, spellings)):
                yield _uncertain(rule, f"`{_brief(command.shown)}`")

    def _command_need(self, command: Command, access: Access) -> _Need:
        row, does = _ACCESS[access]
        row = "guarded" if command.danger else row
        kind, texts = COMMAND_KINDS[access], [word.text for word in command.words]
        allowing = (
            rule
            for rule in self._allow.values()
            if rule.kind == kind and rule.command and rule.command.matches(texts)
            if row != "guarded" or (rule.command.exact and command.known)
        )
        pattern = command.pattern(exact=row == "guarded")
        reason = f"`{_brief(command.shown)}` {command.danger or does}."
        return _Need(row, reason, grant=pattern and f"{kind}({pattern})", allowed_by=next(allowing, None))

    def _touch_needs(self, touch: Touch) -> Iterator[_Need]:
        kind = "write" if touch.write else "read"
        limits = [(rule, place) for _, rule, place in self._limited_paths if rule.kind == kind]
        if touch.path == UNKNOWN:
            yield from (_uncertain(rule, "A path in the command") for rule, _ in limits)
            if not touch.incidental:
                yield _Need("change", f"It would {kind} a path that cannot be told beforehand.")
            return
        paths = [touch.path]
        if touch.deep:
            reaching = [rule for rule, place in limits if place.reaches_below(touch.path)]
            if reaching or (touch.hidden and not touch.write):
                paths += islice(_below(touch.path, touch.hidden), MAX_ENTRIES)
            if len(paths) > MAX_ENTRIES:
                yield from (_uncertain(rule, f"A file below {_brief(touch.path)}") for rule in reaching)
            if touch.write and self._boundary.root.is_relative_to(touch.path):
                paths.append(str(self._boundary.root / ".git"))
        for path in paths:
            if path is touch.path or touch.write or not self.may_read(Path(path)):
                need = self._path_need(path, touch.write)
                # An argument that names no file is most likely just text.
                real = touch.write or os.path.lexists(path)
                if need.forced or (real and (need.row == "guarded" or not touch.incidental)):
                    yield need

    def _path_need(self, path: str, write: bool) -> _Need:
        kind, zone = "write" if write else "read", self._boundary.classify(path, write=write)
        shown = path.removeprefix(os.path.join(self._boundary.root, ""))
        row: Row = "guarded"
        if zone == "inside":
            row = "change" if write else "read"
        elif zone == "outside" and not write:
            row = "look outside"
        if limit := self._path_limit(kind, path):
            return _Need(row, _ruling(*limit, shown), not write, forced=(limit[0], limit[1].text))
        allowing = (
            rule
            for rule, place in self._allowed_paths
            if rule.kind == kind and place.matches(path) and (row != "guarded" or not place.globs)
        )
        where = {"inside": "", "outside": ", outside the workspace"}.get(zone, f", a {zone} path")
        reason = f"It {kind}s {_brief(shown)}{where}."
        return _Need(row, reason, not write, f"{kind}({escape_path(shown or '.')})", next(allowing, None))


def _judge(need: _Need, mode: Mode, tool_rule: Rule | None) -> tuple[Verdict, str]:
    verdict = _TABLE[need.row][1][_MODES.index(mode)]
    if need.forced and (verdict != "refuse" or need.forced[0] == "refuse"):
        return need.forced
    rule = need.allowed_by or (tool_rule if need.row == "change" else None)
    return ("run", rule.text) if verdict == "ask" and rule else (verdict, f"{mode} mode")


def _ruling(verdict: Verdict, rule: Rule, subject: str) -> str:
    return f"The rule {rule.text} {'denies' if verdict == 'refuse' else 'asks about'} `{_brief(subject)}`."


def _uncertain(rule: Rule, subject: str) -> _Need:
    return _Need("read", f"{subject} might match the rule {rule.text}.", True, forced=("ask", rule.text))


def _brief(text: str) -> str:
    line = " ".join(text[:200].split())
    return line if len(line) <= 100 else line[:99] + "…"


def _below(folder: str, hidden: bool) -> Iterator[str]:
    """Nearest first, since the caller stops early."""
    folders = deque([folder])
    while folders:
        for parent, inner, files in islice(os.walk(folders.popleft()), 1):
            for name in files + inner:
                if name != ".git" and (hidden or not name.startswith(".")):
                    yield os.path.join(parent, name)
            paths = (os.path.join(parent, name) for name in inner if name != ".git" and (hidden or name[0] != "."))
            folders.extend(path for path in paths if not os.path.islink(path))
