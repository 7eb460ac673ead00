"""The permissions that a shell command requires, given the rules and the sandbox that it would run in."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

from msgspec.structs import replace

from astrid.guard import shell
from astrid.guard.command_rules import RuleHints, grant_pattern, spellings
from astrid.guard.commands import git_is_everyday
from astrid.guard.destructive import is_cache
from astrid.guard.patterns import UNKNOWN, CommandPattern, PathMatcher
from astrid.guard.permissions import Category, RequiredPermission, Rulebook, Verdict, abbreviated
from astrid.guard.rules import COMMAND_KINDS, Rule
from astrid.guard.shell import CommandAnalysis, SimpleCommand, TouchedPath
from astrid.protocol.effects import Access, Confinement, Input, Run

MAX_ENTRIES = 2000  # how many files are checked below a folder that a command recurses into
_ACCESS: dict[Access, tuple[Category, str]] = {
    "workspace": ("change", "may change things"),
    "git": ("extra access", "asks to write to .git"),
    "network": ("extra access", "asks for the network"),
    "full": ("guarded", "asks for full access"),
}
_NO_SANDBOX = "would run with all your rights, as there is no sandbox (see `astrid doctor`)"
_PARTIAL_SANDBOX = "this sandbox cannot protect .git or secret files"


class CommandPermissions:
    """Iterates over the permissions that one command line requires."""

    def __init__(
        self,
        run: Run,
        confinement: Confinement,
        book: Rulebook,
        is_checkpointed: Callable[[Path], bool],
        unrestricted: bool,
    ) -> None:
        self._run, self._book, self._is_checkpointed, self._boundary = run, book, is_checkpointed, book.boundary
        effective = "full" if confinement == "monitored" else confinement
        self._confinement: Confinement = "waived" if run.access == "full" else effective
        self._sandboxed = self._confinement == "full"
        # Whether parts that cannot be analysed may run without a question.
        self._lenient = self._sandboxed or unrestricted
        self._hints = RuleHints(run.command)

    def __iter__(self) -> Iterator[RequiredPermission]:
        try:
            analysis = shell.analyse(self._run.command, self._run.cwd)
        except shell.TooComplex:
            reason = "The command is too long or too deeply nested to check. Split it, or write a script file."
            if self._lenient:
                yield from self._uncertain_parts([reason])
            else:
                yield RequiredPermission("guarded", reason, forced=("refuse", "the size limit"))
            return
        if analysis.wipes:
            reason = "It would wipe a disk, / or the home folder, which no mode allows. Name what is to be deleted."
            yield RequiredPermission("guarded", reason, forced=("refuse", "the wipe guard"))
            return
        if isinstance(self._run, Input):
            yield from self._typed_text(self._run)
        else:
            yield from self._uncertain_parts(analysis.uncertainties)
        yield from self._commands(analysis)
        for touch in dict.fromkeys(analysis.touches):
            yield from self._touched_path(touch)
        if self._confinement == "partial" and any(command.runs_inline_code for command in analysis.commands):
            yield from self._paths_in_inline_code()

    @cached_property
    def _access(self) -> tuple[Category, str]:
        """What the access that it asks for amounts to, with a phrase for the reason."""
        category, phrase = _ACCESS[self._run.access]
        if self._sandboxed and self._run.access == "network" and (exposure := self._book.exposure()):
            return "exposed secret", f"{phrase}. {exposure.removesuffix('.')}"
        return category, phrase

    def _uncertain_parts(self, uncertainties: list[str]) -> Iterator[RequiredPermission]:
        if not uncertainties:
            return
        for _, rule, pattern in self._command_limits():
            if self._hints.spells_out(pattern):
                yield RequiredPermission.from_possible_limit(rule, "A part of the command that cannot be read")
        if self._sandboxed:
            category, phrase = self._access
            reason = f"The command {phrase}. {uncertainties[0]}"
            yield RequiredPermission(category, reason, allowed_by=self._allow_rule([UNKNOWN]))
        else:
            yield from (RequiredPermission("guarded", reason) for reason in uncertainties)

    def _typed_text(self, typed: Input) -> Iterator[RequiredPermission]:
        """Input is never certain, however harmless it looks to a shell, and may spell a rule over several calls."""
        yield from self._uncertain_parts(["It types into a running program, which may run the text as code."])
        all_input = RuleHints(f"{typed.earlier}\n{typed.command}")
        for _, rule, pattern in self._command_limits():
            if self._hints.mentions(pattern) and all_input.spells_out(pattern):
                yield RequiredPermission.from_possible_limit(rule, "The job's input so far")

    def _commands(self, analysis: CommandAnalysis) -> Iterator[RequiredPermission]:
        extra_access, no_sandbox = self._run.access != "workspace", self._confinement == "none"
        if extra_access and not analysis.commands and not isinstance(self._run, Input):
            category = self._access[0] if self._sandboxed else "guarded"
            yield RequiredPermission(category, "It asks for more access and names no command.")
        elif no_sandbox and not analysis.commands:
            yield RequiredPermission("guarded", f"It {_NO_SANDBOX}.")
        # Read-only commands normally need no permission. If there are no others, they must justify the extra access.
        only_readers = extra_access and all(command.read_only for command in analysis.commands)
        deleted = {Path(path) for command in analysis.commands if not command.moves for path in command.destroys}
        unknown_write = any(touch.write and touch.path == UNKNOWN for touch in analysis.touches)
        for command in analysis.commands:
            yield from self._matching_limits(command)
            if only_readers or no_sandbox or not command.read_only:
                moved_away = [source for source, target in command.moves if self._is_dead_end(Path(target), deleted)]
                discarded = command.discard.files() if command.discard else []
                writes = (self._book.path_permission(path, write=True) for path in discarded)
                yield from (write for write in writes if write.forced)
                command = replace(command, destroys=(*command.destroys, *filter(os.path.isabs, moved_away)))
                category, phrase = self._categorise(command, discarded, unknown_write)
                if self._confinement == "partial" and category in ("change", "extra access"):
                    yield self._command(command, "partial sandbox", f"{phrase}, and {_PARTIAL_SANDBOX}")
                    if category == "change":
                        continue
                yield self._command(command, category, phrase)

    def _is_dead_end(self, target: Path, deleted: set[Path]) -> bool:
        """Whether moving a file here amounts to deleting it. The sandbox's /tmp is removed when the session ends."""
        private = self._sandboxed and not self._boundary.contains(target)
        return private or not deleted.isdisjoint((target, *target.parents))

    def _command_limits(self) -> Iterator[tuple[Verdict, Rule, CommandPattern]]:
        access = self._run.access
        for verdict, rule in self._book.limits:
            if rule.command and (access == "full" or rule.kind in ("bash", COMMAND_KINDS[access])):
                yield verdict, rule, rule.command

    def _matching_limits(self, command: SimpleCommand) -> Iterator[RequiredPermission]:
        for verdict, rule, pattern in self._command_limits():
            shapes = list(spellings(command.words))
            possible = (words for words in shapes if pattern.could_match(words))
            if any(map(pattern.matches, [*shapes, [word.text for word in command.words]])):
                yield RequiredPermission.from_limit(verdict, rule, command.shown)
            elif any(not self._lenient or self._hints.suggests(pattern, words) for words in possible):
                yield RequiredPermission.from_possible_limit(rule, f"`{abbreviated(command.shown)}`")

    def _allow_rule(self, texts: list[str], exact: bool = False) -> Rule | None:
        """With `exact`, only a rule without wildcards will do."""
        kind = COMMAND_KINDS[self._run.access]
        return self._book.first_allow(
            lambda it: it.kind == kind and it.command and it.command.matches(texts) and (it.command.exact or not exact)
        )

    def _command(self, command: SimpleCommand, category: Category, phrase: str) -> RequiredPermission:
        exact = category in ("guarded", "unsandboxed read")
        kind, texts = COMMAND_KINDS[self._run.access], [word.text for word in command.words]
        rule = self._allow_rule(texts, exact) if command.known or not exact else None
        shares_git_grant = kind == "bash:git" and not exact and texts[0] == "git" and git_is_everyday(command.words[1:])
        pattern = "git *" if shares_git_grant else grant_pattern(command, exact=exact)
        reason = f"`{abbreviated(command.shown)}` {phrase}."
        grant, obvious = pattern and f"{kind}({pattern})", (category, phrase) == _ACCESS["workspace"]
        return RequiredPermission(category, reason, category == "unsandboxed read", grant, rule, obvious=obvious)

    def _categorise(self, command: SimpleCommand, discarded: list[str], unknown_write: bool) -> tuple[Category, str]:
        """With a phrase for the reason. `unknown_write`: the line also writes to an unknown path, perhaps in .git."""
        category, phrase = self._access
        if command.danger:
            return "guarded", command.danger
        if not self._sandboxed:
            if command.elevates:
                return "guarded", "runs with another user's rights"
            if command.discard:
                return "guarded", "can discard work for good"
            if UNKNOWN in command.destroys:
                return "guarded", "deletes files that cannot be told beforehand"
        unsaved = (path for path in discarded if os.path.lexists(path) and not self._is_checkpointed(Path(path)))
        if lost := next(chain(filter(self._is_lost, command.destroys), unsaved), None):
            return "guarded", f"destroys {abbreviated(self._book.shown(lost))}, which no checkpoint holds"
        # Restoring files needs write access to git's index, but the outcome is only an edit, which can be rewound.
        by_git = self._run.access == "git" and command.words[0].text == "git" and not unknown_write
        if by_git and command.discard and command.discard.only_restores():
            return "change", "discards changes, which a rewind can bring back"
        if self._confinement == "none":
            return "unsandboxed read" if command.read_only and category == "change" else "guarded", _NO_SANDBOX
        return category, phrase

    def _is_lost(self, path: str) -> bool:
        """Whether destroying it loses a workspace file with no checkpoint. `_path` handles paths outside."""
        at_risk = self._boundary.contains(path) and os.path.lexists(path) and not is_cache(self._book.shown(path))
        return at_risk and not self._sandbox_blocks(path, write=True) and not self._is_checkpointed(Path(path))

    def _sandbox_blocks(self, path: str, write: bool) -> bool:
        """Whether the sandbox keeps the command away from the user's real file at this path."""
        if not self._sandboxed or self._boundary.classify(path, write=write) == "secret":
            return False
        in_git = write and self._run.access == "workspace" and ".git" in self._book.shown(path).split("/")
        return in_git or not self._boundary.contains(path)

    def _touched_path(self, touch: TouchedPath) -> Iterator[RequiredPermission]:
        if touch.path == UNKNOWN:
            yield from self._unknown_path(touch)
            return
        if self._sandboxed and not touch.opens:
            return
        # An argument may be text and no file at all. If it is a denied file, the sandbox hides it anyway.
        maybe_text = self._sandboxed and touch.incidental and not touch.write
        for permission in self._path(touch.path, touch):
            forced = permission.forced
            if maybe_text and forced and (forced[0] == "refuse" or not os.path.lexists(touch.path)):
                continue
            secret = self._boundary.classify(touch.path) == "secret"
            secret |= not touch.write and self._book.asks_to_read(touch.path)
            yield replace(permission, secret=touch.path) if secret else permission
        if touch.deep:
            yield from self._paths_below(touch)

    def _path_limits(self, write: bool) -> list[tuple[Rule, PathMatcher]]:
        """The deny and ask rules to check here. A full sandbox itself enforces read rules and blocks outside writes."""
        folders = [folder.rstrip("/") for folder in self._boundary.folders]
        return [
            (rule, matcher)
            for _, rule, matcher in self._book.limited_paths
            if rule.kind == ("write" if write else "read")
            if not self._sandboxed or (write and any(map(matcher.reaches_below, folders)))
        ]

    def _unknown_path(self, touch: TouchedPath) -> Iterator[RequiredPermission]:
        for rule, _ in self._path_limits(touch.write):
            if not self._lenient or (rule.path and self._hints.names(rule.path)):
                yield RequiredPermission.from_possible_limit(rule, "A path in the command")
        reason = f"It would {'write' if touch.write else 'read'} a path that cannot be told beforehand."
        if self._confinement == "partial" and touch.write:
            yield RequiredPermission("guarded", reason)  # nothing would keep it from .git or a secret file
        elif not touch.incidental:
            yield RequiredPermission("partial sandbox" if self._confinement == "partial" else "change", reason)

    def _paths_below(self, touch: TouchedPath) -> Iterator[RequiredPermission]:
        reaching = [rule for rule, matcher in self._path_limits(touch.write) if matcher.reaches_below(touch.path)]
        searches = not touch.write and not self._sandbox_blocks(touch.path, write=False)
        may_find_secrets = searches and (touch.hidden or self._confinement == "partial")
        below = list(islice(_walk(touch.path, touch.hidden), MAX_ENTRIES)) if reaching or may_find_secrets else []
        if len(below) == MAX_ENTRIES:
            folder = abbreviated(touch.path)
            # A bare name could match in any large folder, which must not make `rm -r node_modules` ask.
            unsure = (it for it in reaching if not (self._lenient and touch.write and it.path and it.path.bare))
            yield from (RequiredPermission.from_possible_limit(rule, f"A file below {folder}") for rule in unsure)
            if self._confinement == "partial" and searches and touch.hidden:
                reason = f"It could meet a secret file: {folder} is too large to check."
                yield RequiredPermission("read outside", reason, read_only=True)
        for path in below:
            if touch.write or not self._book.may_read(path):
                for permission in self._path(path, touch):
                    safe = self._sandboxed and not touch.write if permission.forced else self._is_safe(path, touch)
                    if not safe:
                        yield permission
        if touch.write and self._boundary.root.is_relative_to(touch.path):
            yield from self._path(str(self._boundary.root / ".git"), touch)

    def _path(self, path: str, touch: TouchedPath) -> Iterator[RequiredPermission]:
        permission = self._book.path_permission(path, touch.write, lost=touch.truncates and self._is_lost(path))
        if permission.forced:
            yield permission
        elif self._sandbox_blocks(path, touch.write):
            yield RequiredPermission("contained write" if touch.write else "read", permission.reason, read_only=True)
        # An argument that names no file is most likely just text.
        elif (touch.write or os.path.lexists(path)) and (permission.category == "guarded" or not touch.incidental):
            partial = self._confinement == "partial" and permission.category == "change"
            yield replace(permission, category="partial sandbox") if partial else permission

    def _is_safe(self, path: str, touch: TouchedPath) -> bool:
        """For a secret file below a folder. The sandbox hides it unless git tracks it, and then it may be harmless."""
        from astrid.guard.tracked_secrets import holds_secret, is_tracked

        if not self._sandboxed or self._boundary.classify(path) != "secret":
            return False
        return not (self._boundary.contains(path) and is_tracked(path) and (touch.write or holds_secret(path)))

    def _paths_in_inline_code(self) -> Iterator[RequiredPermission]:
        """Inline code is not parsed, so any guarded path that its text spells counts."""
        for name in dict.fromkeys(re.findall(r"[\w./-]+", self._run.command)):
            path = os.path.normpath(self._run.cwd / name)
            zone = self._boundary.classify(path, write=True)
            if self._boundary.contains(path) and (zone == "protected" or (zone == "secret" and os.path.lexists(path))):
                yield self._book.path_permission(path, write=zone == "protected")


def _walk(folder: str, hidden: bool) -> Iterator[str]:
    """The paths below a folder, breadth first, since the caller stops early."""
    folders = deque([folder])
    while folders:
        parent, inner, files = next(os.walk(folders.popleft()), ("", [], []))
        names = (name for name in files + inner if name != ".git" and (hidden or not name.startswith(".")))
        wanted = {name: os.path.join(parent, name) for name in names}
        yield from wanted.values()
        folders.extend(wanted[name] for name in inner if name in wanted and not os.path.islink(wanted[name]))
