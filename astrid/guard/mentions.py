"""Whether a deny or ask rule has anything to do with a command that cannot be read in full.

An unknown word could stand for anything, and so can a script. It sets a rule off only if the text points to that rule.
"""

import fnmatch
import re
from collections.abc import Sequence
from functools import cached_property

from astrid.guard.patterns import UNKNOWN, CommandPattern, PathPattern


class Mentions:
    def __init__(self, command: str) -> None:
        self._command = command

    def spells(self, pattern: CommandPattern) -> bool:
        """Whether each word of the rule stands somewhere in the text, as in `echo 'git push' | sh`."""
        return self._has(" ".join(_words(pattern)))

    def suggests(self, pattern: CommandPattern, shapes: Sequence[str]) -> bool:
        """For a command that could match: `git $verb` and `$tool push` point to `git push *`, but not `$tool x`."""
        program, *arguments = _words(pattern)
        if self.spells(pattern):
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
