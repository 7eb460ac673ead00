"""Relates a command's words to rules: the forms that a rule may match, and the pattern to offer as a grant."""

import fnmatch
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from functools import cached_property

from astrid.guard.commands import base_name, is_interpreter, split_git
from astrid.guard.patterns import UNKNOWN, CommandPattern, PathPattern
from astrid.guard.shell import SimpleCommand
from astrid.guard.shell_syntax import ShellWord, has_flag

_MAX_SKIPPED = 16  # how many leading words may be skipped to find the command that a rule names
# Programs that run others: any of their later words may be a command.
_RUNNERS = "uv uvx poetry pipenv pdm hatch conda bundle npx bunx pnpm watch flock strace chroot parallel taskset"
_WITH_SUBCOMMANDS = "git npm pnpm yarn bun cargo go uv poetry pip docker kubectl gh make just dotnet mvn gradle bundle"
# A grant for one of these covers any arguments: they check or build a project, or are small file commands.
_ANY_ARGUMENTS = (
    "pytest tox nox ruff mypy pyright black flake8 pylint tsc eslint prettier jest vitest rspec touch mkdir wc ls"
)


class RuleHints:
    """Whether the text of a command that cannot be analysed in full points to a deny or ask rule.

    An unknown word or a script could stand for anything, so without this test it would trigger every rule.
    """

    def __init__(self, command: str) -> None:
        self._command = command

    def spells_out(self, pattern: CommandPattern) -> bool:
        """Whether each word of the rule stands somewhere in the text, as in `echo 'git push' | sh`."""
        return self._has(" ".join(_words(pattern)))

    def mentions(self, pattern: CommandPattern) -> bool:
        return any(map(self._has, _names(" ".join(_words(pattern)))))

    def suggests(self, pattern: CommandPattern, shapes: Sequence[str]) -> bool:
        """For a command that could match: `git $verb` and `$tool push` point to `git push *`, but not `$tool x`."""
        program, *arguments = _words(pattern)
        if self.spells_out(pattern):
            return True
        if UNKNOWN in shapes[0]:
            unnamed = UNKNOWN in shapes[0].rpartition("/")[2]
            return unnamed and bool(_names(" ".join(arguments))) and pattern.matches([program, *shapes[1:]])
        return "*" not in program and self._has(" ".join([program, *(it for it in arguments if it.startswith("-"))]))

    def names(self, pattern: PathPattern) -> bool:
        return self._has(pattern.base if _names(pattern.base) else " ".join(pattern.globs))

    def _has(self, text: str) -> bool:
        return all(fnmatch.filter(self._words, name) for name in _names(text))

    @cached_property
    def _words(self) -> set[str]:
        """Quotes and backslashes can split a word, and an escape such as `\\n` can end one."""
        text = self._command.lower().replace("\\\n", "")
        readings = text, re.sub(r"""['"\\]""", "", text), re.sub(r"\\[nt]", " ", text)
        words = set(re.findall(r"[\w.-]+", " ".join(readings)))
        return words | {word.lstrip("-") for word in words}


def _words(pattern: CommandPattern) -> list[str]:
    return "*".join(pattern.forms[0]).split() or [""]


def _names(text: str) -> list[str]:
    return [name for name in re.findall(r"[\w.*?-]+", text.lower()) if name.strip(".*?-")]


def spellings(words: Sequence[ShellWord]) -> Iterator[list[str]]:
    """The forms of a command that deny and ask rules are matched against."""
    yield [word.shape for word in words]
    name = base_name(words[0].shape)
    runs_others = name in _RUNNERS.split() or (is_interpreter(name) and has_flag(words[1:2], "-m"))
    for start in range(min(len(words), _MAX_SKIPPED) if runs_others else 1):
        if start <= 2 or words[start].known:  # further on, an unknown word is most likely an argument
            yield from _without_options(words[start:])


def grant_pattern(command: SimpleCommand, *, exact: bool) -> str | None:
    """The pattern to offer as an allow rule; None if the same words could do something else next time."""
    texts = [word.text for word in command.words]
    length = 0 if exact else _prefix_length(texts)
    if length and all(word.known for word in command.words[:length]):
        return shlex.join(texts[:length]) + " *"
    reads_code = is_interpreter(texts[0]) and ("-" in texts or len(texts) == 1)
    return shlex.join(texts) if command.known and not reads_code else None


def _without_options(words: Sequence[ShellWord]) -> Iterator[list[str]]:
    """The command by its bare name, then without the options that may stand before a subcommand."""
    name, rest = base_name(words[0].shape), [word.shape for word in words[1:]]
    yield [name, *rest]
    if name == "git":
        yield [name, *(word.shape for word in split_git(words[1:])[1])]
    elif rest and rest[0].startswith("-"):
        for start in range(1, min(len(rest), _MAX_SKIPPED)):
            if any(text.startswith("-") for text in rest[max(start - 2, 0) : start]):
                yield [name, *rest[start:]]


def _prefix_length(texts: list[str]) -> int:
    """How many leading words identify the command, such as 2 for `git push`; 0 if every word matters."""
    name = os.path.basename(texts[0])
    second = texts[1] if len(texts) > 1 else "-"
    if name in _ANY_ARGUMENTS.split():
        return 1
    if is_interpreter(name):
        if second == "-m" and len(texts) > 2:
            return 3 if texts[2] in ("unittest", *_ANY_ARGUMENTS.split()) else 0
        return 0 if second.startswith("-") else 2
    if name in ("npx", "bunx", "uvx"):
        inner = _prefix_length(texts[1:5]) if not second.startswith("-") else 0
        return inner + 1 if inner else 0
    if name not in _WITH_SUBCOMMANDS.split() or second.startswith("-") or second in ("rm", "config", "api"):
        return 0
    if second in ("run", "exec", "x", "dlx", "tool", "pip", "compose") or name == "gh":
        if name in ("npm", "yarn", "pnpm", "gh") and second not in ("exec", "x", "dlx") and len(texts) > 2:
            return 0 if texts[2].startswith("-") else 3
        inner = _prefix_length(texts[2:6]) if len(texts) > 2 else 0
        return inner + 2 if inner else 0
    return 2
