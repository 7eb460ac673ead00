"""What one simple command shows of its doings: the files that it names, its dangers, the grant that suits it."""

import os
import shlex
from collections.abc import Iterator, Sequence
from itertools import pairwise

from msgspec import Struct

from astrid.guard.discards import Discard
from astrid.guard.git_commands import git_sets_config, split_git
from astrid.guard.readonly import TEXT_ONLY
from astrid.guard.words import Word, has_flag, operands
from astrid.guard.wrappers import SHELLS

_MAX_SKIPPED = 16  # words before the command that a rule names
_SYSTEM_FOLDERS = ("/bin", "/usr/bin", "/sbin", "/usr/sbin")
_WRITERS = frozenset({"rm", "rmdir", "unlink", "shred", "touch", "mkdir", "tee", "truncate", "chmod", "chown"})
_COPIERS = frozenset({"cp", "mv", "ln", "install", "rsync"})
_OUTPUTS = ("--output", "--target-directory")
_EXCLUDING = ("--exclude", "--exclude-dir", "--ignore", "--ignore-pattern", "--glob", "--deselect")
_NAMES_ONLY = frozenset({"ls", "find", "stat", "test", "du", "df", "tree", "realpath", "readlink", "cd"})
_GIT_NAMES_ONLY = ("status", "ls-files", "check-ignore")
_GREPS = frozenset({"grep", "egrep", "fgrep", "rg"})
_INTERPRETERS = SHELLS | {"python", "node", "ruby", "perl", "php", "lua", "rscript", "osascript", "fish", "pwsh"}
# Any of their later words may be a command.
_RUNNERS = "uv uvx poetry pipenv pdm hatch conda bundle npx bunx pnpm watch flock strace chroot parallel taskset"
_WITH_SUBCOMMANDS = "git npm pnpm yarn bun cargo go uv poetry pip docker kubectl gh make just dotnet mvn gradle bundle"
# Tools that check or build a project, and small file commands: other arguments do much the same.
_ANY_ARGUMENTS = (
    "pytest tox nox ruff mypy pyright black flake8 pylint tsc eslint prettier jest vitest rspec touch mkdir wc ls"
)


class Command(Struct, frozen=True):
    words: tuple[Word, ...]
    read_only: bool = False
    danger: str = ""  # why it always needs the user's word
    destroys: tuple[str, ...] = ()  # the real paths that it deletes or overwrites
    moves: tuple[tuple[str, str], ...] = ()  # from where, and to where
    discard: Discard | None = None
    elevates: bool = False  # it asks for another user's rights, which a sandbox never gives

    @property
    def known(self) -> bool:
        return all(word.known or word.glob for word in self.words)

    @property
    def shown(self) -> str:
        return " ".join(repr(word.text) if " " in word.text and word.known else word.text for word in self.words)

    @property
    def runs_inline_code(self) -> bool:
        """Whether it hands code to an interpreter other than a shell, as an argument or on standard input."""
        texts = [word.text for word in self.words]
        return any(
            _is_interpreter(text) and base_name(text) not in SHELLS and following in ("", "-", "-c", "-e", "-p", "-r")
            for text, following in pairwise([*texts, ""])
        )

    def spellings(self) -> Iterator[list[str]]:
        """The forms that a deny or ask rule is held against."""
        yield [word.shape for word in self.words]
        name = base_name(self.words[0].shape)
        runs_others = name in _RUNNERS.split() or (_is_interpreter(name) and has_flag(self.words[1:2], "-m"))
        for start in range(min(len(self.words), _MAX_SKIPPED) if runs_others else 1):
            if start <= 2 or self.words[start].known:  # further on, an unknown word is most likely an argument
                yield from _without_options(self.words[start:])

    def pattern(self, *, exact: bool) -> str | None:
        """The narrowest sensible pattern; None if the same words could do something else next time."""
        texts = [word.text for word in self.words]
        length = 0 if exact else _prefix_length(texts)
        if length and all(word.known for word in self.words[:length]):
            return shlex.join(texts[:length]) + " *"
        reads_code = _is_interpreter(texts[0]) and ("-" in texts or len(texts) == 1)
        return shlex.join(texts) if self.known and not reads_code else None


class Argument(Struct, frozen=True):
    word: Word
    write: bool = False
    deep: bool = False  # also all that is below it
    truncates: bool = False
    opens: bool = True


def program(text: str) -> str:
    """/usr/bin/ls is ls, but ./ls is not."""
    folder, name = os.path.split(text)
    return name if folder in _SYSTEM_FOLDERS else text


def base_name(text: str) -> str:
    return os.path.basename(text).lower()


def file_arguments(name: str, arguments: Sequence[Word]) -> Iterator[Argument]:
    """Every word that may name a file."""
    if name in TEXT_ONLY:
        return
    skipping = (*_EXCLUDING, "-g") if name == "rg" else _EXCLUDING
    named = operands([word for before, word in pairwise([Word.of(""), *arguments]) if before.text not in skipping])
    if name in _GREPS | {"sed"} and not has_flag(arguments, "-e -f --regexp --expression --file --files"):
        named = named[1:]  # the pattern or script
    if name == "git" and git_sets_config(arguments):
        yield Argument(Word.of(".git/config"), write=True)
    recursive = has_flag(arguments, "-r -R --recursive")
    if name in _WRITERS or (name == "sed" and has_flag(arguments, "-i --in-place")):
        yield from (Argument(word, write=True, deep=recursive) for word in named)
        return
    if name in _COPIERS and named:
        target = named.pop(0 if name != "rsync" and has_flag(arguments, "-t") else -1)
        yield Argument(target, write=True)
        for word in named:
            if word.known and target.known:  # in case the target is a folder
                yield Argument(Word.of(os.path.join(target.text, os.path.basename(word.text))), write=True)
            if name == "mv":
                yield Argument(word, write=True, deep=True)
    deep = name in ("rg", "diff") or (recursive and name in _GREPS | _COPIERS)
    if deep and name in _GREPS and all(word.text.isdigit() for word in named):
        named = [*named, Word.of(".")]
    yield from (Argument(word, deep=deep) for word in named)
    for word in arguments:
        yield from _attached(name, word)


def opens_no_file(name: str, arguments: Sequence[Word]) -> bool:
    """Whether a read-only command looks only at the names and sizes of the files that it is given."""
    if name == "git":
        return any(word.text in _GIT_NAMES_ONLY for word in split_git(arguments)[1][:1])
    return name in _NAMES_ONLY


def skips_secrets(name: str, arguments: Sequence[Word]) -> bool:
    """Whether a search through folders leaves out hidden files such as `.env` anyway."""
    if name == "rg":
        return not has_flag(arguments, "-u -. -g --hidden --unrestricted") or _only_source(arguments, "-g")
    return name in _GREPS and _only_source(arguments, "--include")


def _only_source(arguments: Sequence[Word], option: str) -> bool:
    texts = [part for word in arguments for part in word.text.split("=", 1)]
    globs = [value for flag, value in pairwise(texts) if flag == option]
    endings = {glob.removeprefix("*.") for glob in globs}
    return bool(globs) and all(end.isalnum() and end not in ("env", "local", "pem", "key") for end in endings)


def _attached(name: str, word: Word) -> Iterator[Argument]:
    """The file in `--file=x`, `of=x`, `@x`, `HEAD:x` or `-fx`."""
    if not word.known or word.text.startswith((*_EXCLUDING, ":!", ":^", ":(exclude")):
        return
    for mark in "=@:":
        key, _, value = word.text.partition(mark)
        if value and not value.startswith("//") and (mark != ":" or name == "git"):
            yield Argument(Word.of(os.path.expanduser(value)), write=(name, key) == ("dd", "of") or key in _OUTPUTS)
    if word.text.startswith("-") and word.text[1:2].isalpha() and len(word.text) > 3:
        yield Argument(Word.of(word.text[2:]))


def _without_options(words: Sequence[Word]) -> Iterator[list[str]]:
    """The command by its bare name, then without the options that may stand before a subcommand."""
    name, rest = base_name(words[0].shape), [word.shape for word in words[1:]]
    yield [name, *rest]
    if name == "git":
        yield [name, *(word.shape for word in split_git(words[1:])[1])]
    elif rest and rest[0].startswith("-"):
        for start in range(1, min(len(rest), _MAX_SKIPPED)):
            if any(text.startswith("-") for text in rest[max(start - 2, 0) : start]):
                yield [name, *rest[start:]]


def _is_interpreter(name: str) -> bool:
    return base_name(name).rstrip("0123456789.") in _INTERPRETERS


def _prefix_length(texts: list[str]) -> int:
    """How many words say what the command does; 0 if all of them do."""
    name = os.path.basename(texts[0])
    second = texts[1] if len(texts) > 1 else "-"
    if name in _ANY_ARGUMENTS.split():
        return 1
    if _is_interpreter(name):
        if second == "-m" and len(texts) > 2:
            return 3 if texts[2] in ("unittest", *_ANY_ARGUMENTS.split()) else 0
        return 0 if second.startswith("-") else 2
    if name not in _WITH_SUBCOMMANDS.split() or second.startswith("-") or second in ("rm", "config", "api"):
        return 0
    if second in ("run", "exec", "x", "dlx", "tool", "pip", "compose") or name == "gh":
        if name in ("npm", "yarn", "pnpm", "gh") and second not in ("exec", "x", "dlx") and len(texts) > 2:
            return 0 if texts[2].startswith("-") else 3
        inner = _prefix_length(texts[2:6]) if len(texts) > 2 else 0
        return inner + 2 if inner else 0
    return 2
