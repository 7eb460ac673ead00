"""Decides whether a call runs, asks or is refused, from its effects, the mode and the user's rules."""

import os
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import get_args

from msgspec import Struct

from astrid.guard.boundary import Boundary
from astrid.guard.patterns import REGISTRIES, escape_path
from astrid.guard.permissions import Category, RequiredPermission, Rulebook, Ruling, Verdict, abbreviated, pin_rules
from astrid.guard.rules import Rule
from astrid.protocol.effects import (
    Confinement,
    Credential,
    Effect,
    Input,
    Mode,
    Reach,
    Read,
    Risk,
    Run,
    Show,
    Use,
    Write,
    authority,
)

MAX_REASONS = 8
_CREDENTIALS = {"ssh": "SSH keys", "gh": "gh login", "git": "git login", "registry": "registry login"}
UNRESTRICTED = "--unrestricted"
WORKER = "the worker's limits"


class Decision(Struct, frozen=True):
    verdict: Verdict
    reasons: tuple[str, ...]
    by: str  # the deciding rules, each with its source; else the mode
    risk: Risk
    rules: tuple[str, ...]  # the allow rules that would let this call run; empty if none would
    read_only: bool
    reveals: tuple[Path, ...] = ()  # the secret files that a command names, and may open if it runs
    single_use: tuple[Rule, ...] = ()  # the grants that running it uses up
    ordered: bool = False  # even if it leaves the workspace alone, it may write to /tmp for the calls after it
    denying: tuple[Rule, ...] = ()  # the rules that refuse it
    obvious: frozenset[str] = frozenset()  # the reasons that tell nothing to somebody who sees the call


class Policy:
    def __init__(
        self,
        boundary: Boundary,
        allow: Sequence[Rule],
        ask: Sequence[Rule],
        deny: Sequence[Rule],
        is_checkpointed: Callable[[Path], bool],
        unrestricted: bool = False,
        on_worker: bool = False,
    ) -> None:
        """`is_checkpointed` says whether a rewind can restore all that is at a path. `unrestricted` never asks.

        `on_worker` says that whoever answers does not own this machine, so no approval may reach its keys.
        """
        self._on_worker = on_worker
        self._boundary, self._is_checkpointed, self._unrestricted = boundary, is_checkpointed, unrestricted
        self._limits: list[tuple[Verdict, Rule]] = [("refuse", rule) for rule in deny]
        self._limits += [("ask", rule) for rule in ask if not unrestricted]
        self._allowed = pin_rules(allow, boundary.root, follow=True)
        self.set_grants(())
        self.rulebook()

    def set_grants(self, rules: Iterable[Rule]) -> None:
        """Symlinks are not resolved: a target may have changed since the grant. Single-use grants are tried last."""
        self._granted = pin_rules(sorted(rules, key=lambda rule: rule.once), self._boundary.root, follow=False)

    def may_read(self, path: Path) -> bool:
        """Whether a search may show this real path, found below a folder that was approved."""
        return self._book.may_read(path)

    def can_restore(self, path: Path) -> bool:
        """Whether a rewind could undo a change to it. Blocks."""
        return self._is_checkpointed(path)

    def limits_reads(self) -> bool:
        """Whether a rule keeps some file from the model."""
        return any(rule.kind == "read" for _, rule in self._book.limits)

    def decide(self, tool: str, effects: Sequence[Effect], mode: Mode, confinement: Confinement) -> Decision:
        book = self.rulebook()
        tools = [tool, "bash"] if any(isinstance(effect, Input) for effect in effects) else [tool]
        required = [
            RequiredPermission.from_limit(verdict, rule, tool)
            for verdict, rule in book.limits
            if any(map(rule.names_tool, tools))
        ]
        for effect in effects:
            for permission in self._required_for(effect, tools[-1], confinement, book):
                if self._on_worker and (reason := _beyond_the_task(effect, permission, confinement, book.boundary)):
                    required.append(RequiredPermission("guarded", f"On a worker, {reason}.", forced=("refuse", WORKER)))
                else:
                    required.append(permission)
        tool_rule = book.first_allow(lambda rule: rule.names_tool(tool))
        rulings = [permission.judge(mode, tool_rule) for permission in required]
        if self._unrestricted:
            credit = Ruling(RequiredPermission("read", "", True), "run", UNRESTRICTED)  # names the flag in `by`
            rulings = [credit, *map(_without_asking, rulings)]
        return _combine(rulings, mode)

    def _required_for(
        self, effect: Effect, tool: str, confinement: Confinement, book: Rulebook
    ) -> Iterable[RequiredPermission]:
        match effect:
            case Run():
                from astrid.guard.command_permissions import CommandPermissions  # with the shell parser, off the launch

                return CommandPermissions(effect, confinement, book, self._is_checkpointed, self._unrestricted)
            case Reach():
                return [_host_permission(effect, tool, book)]
            case Show():
                return [_folder_permission(str(effect.path), book)]
            case Credential():
                return [_credential_permission(effect, book)]
            case Use():
                return [_tool_permission(effect, book)]
        return [book.path_permission(os.path.realpath(effect.path), isinstance(effect, Write))]

    def rulebook(self) -> Rulebook:
        """The rules as they are now. Each caller gets its own snapshot, as several threads decide at once."""
        self._book = book = Rulebook(self._boundary, self._allowed + self._granted, self._limits)
        return book


def _beyond_the_task(
    effect: Effect, permission: RequiredPermission, confinement: Confinement, boundary: Boundary
) -> str:
    """Why a worker refuses it, if it does. Only the worker's own rules can open a path, a login or a private host."""
    if isinstance(effect, Run) and (effect.access == "full" or confinement == "none"):
        return "no command runs outside the sandbox"
    if permission.allowed_by:
        return ""
    match effect:
        case Run() if permission.secret and not boundary.contains(os.path.realpath(permission.secret)):
            return "no command may open a secret outside the task's folder"
        case Read() | Write():
            path, write = Path(os.path.realpath(effect.path)), isinstance(effect, Write)
            if not boundary.contains(path) and boundary.classify(path, write=write) != "inside":
                return "nothing outside the task's folder is read or written"
            if write and ".git" in path.parts:  # astrid runs git outside the sandbox, and git obeys these files
                return "only git may write to .git"
        case Credential():
            return "a task does not get the machine's logins"
        case Reach() if effect.private:  # such as Redis, or the service that hands out a cloud machine's keys
            return "a private address needs a host rule in the worker's own settings"
    return ""


def _without_asking(ruling: Ruling) -> Ruling:
    """Settle a question without the user. Ask rules are off, so a forced one means that a deny rule might match."""
    if ruling.verdict == "refuse":
        return ruling
    permission = ruling.permission
    return Ruling(permission, "refuse", ruling.by) if permission.forced else Ruling(permission, "run")


def _folder_permission(folder: str, book: Rulebook) -> RequiredPermission:
    reason = f"A command reached for {abbreviated(folder)}, which the sandbox hides. Commands would only read it."
    limit = book.path_permission(folder, write=False).forced
    return RequiredPermission("show folder", reason, True, f"read({escape_path(folder)}/**)", forced=limit)


def _tool_permission(use: Use, book: Rulebook) -> RequiredPermission:
    rule = book.first_allow(lambda rule: rule.names_tool(use.tool) and (use.row == "external" or "*" not in rule.text))
    return RequiredPermission(use.row, use.reason, grant=use.tool, allowed_by=rule)


def _credential_permission(credential: Credential, book: Rulebook) -> RequiredPermission:
    """It asks in every mode, and no wildcard allows it."""
    for verdict, rule in book.limits:
        if rule.credential and (rule.credential == credential.name or fnmatchcase(credential.name, rule.credential)):
            return RequiredPermission.from_limit(verdict, rule, credential.name, "guarded", read_only=False)
    reason = "It signs commits or tags with your key, which stays outside the sandbox."
    if credential.hosts:
        hosts = ", ".join(credential.hosts)
        reason = f"It uses your {_CREDENTIALS[credential.kind]} for {credential.place}, and reaches only {hosts}."
    allowed_by = book.first_allow(lambda rule: rule.credential == credential.name)
    return RequiredPermission("guarded", reason, grant=f"credential({credential.name})", allowed_by=allowed_by)


def _host_permission(reach: Reach, tool: str, book: Rulebook) -> RequiredPermission:
    category: Category = "read" if reach.typed else "external"
    is_local = reach.private and reach.host == "localhost" and tool == "bash"
    if reach.approved:
        category = "read"
    elif reach.private:
        category = "local server" if is_local else "private host"
    # The rule `bash` allows commands in the sandbox, but does not give them the network.
    by_tool = not reach.private and tool != "bash"
    for verdict, rule in book.limits:
        if rule.host and rule.host.covers(reach):
            return RequiredPermission.from_limit(verdict, rule, reach.host, category)
    allowed_by = book.first_allow(lambda it: it.host.allows(reach) if it.host else by_tool and it.names_tool(tool))
    place = authority(reach.address, reach.port) if reach.private else authority(reach.host)
    reason = f"It connects to {place}{', a private address' if reach.private else ''}."
    if is_local:
        reason = f"It connects to {place}, a server on this machine, outside the sandbox."
    if reach.registry:
        reason += f" That is one of your package registries, and {REGISTRIES} stands for them all."
    elif category == "external" and tool == "bash" and not allowed_by and (exposure := book.exposure()):
        category, reason = "exposed secret", f"{reason} {exposure}"
    return RequiredPermission(category, reason, True, f"host({REGISTRIES if reach.registry else place})", allowed_by)


def _combine(rulings: list[Ruling], mode: Mode) -> Decision:
    """The strictest ruling decides the call."""
    verdicts: list[Verdict] = ["run", *(ruling.verdict for ruling in rulings)]
    verdict = max(verdicts, key=get_args(Verdict).index)
    deciding = [ruling for ruling in rulings if ruling.verdict == verdict]
    by = ", ".join(dict.fromkeys(ruling.by for ruling in deciding if ruling.by))
    reasons = [ruling.permission.reason for ruling in deciding if verdict != "run"]
    if verdict == "refuse" and not by:
        reasons.insert(0, "Plan mode only reads.")
    grants = [ruling.permission.grant for ruling in deciding if verdict == "ask"]
    required = [ruling.permission for ruling in rulings]
    return Decision(
        verdict=verdict,
        reasons=tuple(dict.fromkeys(reasons))[:MAX_REASONS],
        by=by or f"{mode} mode",
        risk=max((permission.risk for permission in required), key=get_args(Risk).index, default="low"),
        rules=() if None in grants else tuple(dict.fromkeys(filter(None, grants))),
        read_only=all(permission.read_only for permission in required),
        reveals=tuple(dict.fromkeys(Path(it.secret) for it in required if it.secret and verdict != "refuse")),
        single_use=tuple(dict.fromkeys(it.allowed_by for it in rulings if it.allowed_by and it.allowed_by.once)),
        ordered=any(permission.category == "contained write" for permission in required),
        obvious=frozenset(permission.reason for permission in required if permission.obvious),
        denying=tuple(it.permission.limit for it in deciding if verdict == "refuse" and it.by and it.permission.limit),
    )
