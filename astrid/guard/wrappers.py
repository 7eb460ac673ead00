"""Commands that run other commands."""

from collections.abc import Sequence

from msgspec import Struct, field

from astrid.guard.words import ANYTHING, Word

SHELLS = frozenset({"sh", "bash", "zsh", "dash", "ksh", "ash"})
FIND_ACTIONS = ("-exec", "-execdir", "-ok", "-okdir")

# A name's options without a value, and those with one. Any other option leaves the inner command unknown.
_OPTIONS = {
    "builtin": ("", ""),
    "busybox": ("", ""),
    "command": ("-p", ""),
    "doas": ("-n", "-u"),
    "env": ("-i - --ignore-environment", "-u --unset"),
    "exec": ("-c -l", ""),
    "ionice": ("-t", "-c -n"),
    "nice": ("", "-n --adjustment"),
    "nohup": ("", ""),
    "setsid": ("-f -w", ""),
    "stdbuf": ("", "-i -o -e"),
    "sudo": ("-n -E -H -S -k", "-u -g --user --group"),
    "time": ("-p -v -l", "-f"),
    "timeout": ("-v --foreground --preserve-status", "-k -s --kill-after --signal"),
    "xargs": ("-0 -r -t -x --null --no-run-if-empty", "-n -P -L -s -d -I --max-args --max-procs --delimiter"),
}


class Inner(Struct):
    commands: list[list[Word]] = field(default_factory=list)
    script: str = ""
    assignments: list[Word] = field(default_factory=list)
    unknown: bool = False


def unwrap(name: str, arguments: Sequence[Word]) -> Inner | None:
    """What this command runs in turn; None if it is no wrapper."""
    if name in ("eval", "trap"):
        words = [word for word in arguments if word.text != "--"]
        return _script(words if name == "eval" else words[:1])
    if name in SHELLS:
        return _shell(name, arguments)
    if name == "find":
        return _find(arguments)
    if name not in _OPTIONS or (name == "command" and arguments and arguments[0].text in ("-v", "-V")):
        return None
    if (parsed := _options(name, arguments)) is None:
        return Inner(unknown=True)
    values, rest = parsed
    assignments = []
    while name in ("env", "sudo", "time") and rest and "=" in rest[0].shape:
        assignments.append(rest.pop(0))
    if name == "xargs" and rest:
        rest = _fill(rest, values["-I"]) if "-I" in values else [*rest, ANYTHING]
    return Inner([rest], assignments=assignments) if rest else None


def _options(name: str, arguments: Sequence[Word]) -> tuple[dict[str, str], list[Word]] | None:
    plain, valued = (options.split() for options in _OPTIONS[name])
    values, index = {}, 0
    while index < len(arguments) and (text := arguments[index].text).startswith("-"):
        index += 1
        option = text.partition("=")[0] if text.startswith("--") else text[:2]
        if text == "--":
            break
        if text in valued and index < len(arguments):
            values[text] = arguments[index].text
            index += 1
        elif option in valued:
            values[option] = text[len(option) :]
        elif text not in plain and not text[1:].isdigit():
            return None
    if name == "timeout":
        index += 1  # its duration
    return (values, list(arguments[index:])) if all(word.known for word in arguments[:index]) else None


def _script(words: Sequence[Word]) -> Inner:
    return Inner(script=" ".join(word.text for word in words), unknown=not all(word.known for word in words))


def _shell(name: str, arguments: Sequence[Word]) -> Inner | None:
    letters, index = "", 0
    while index < len(arguments) and (text := arguments[index].text).startswith(("-", "+")):
        if text in ("--version", "--help"):
            return None
        letters += "s" if text in ("--rcfile", "--init-file") else "" if text.startswith("--") else text[1:]
        index += 2 if text.endswith(("o", "O")) else 1
    first = arguments[index : index + 1]
    if not first or not set(letters) <= set("celnouvx") or not all(word.known for word in arguments[: index + 1]):
        return Inner(unknown=True)  # it reads its commands from elsewhere
    if "c" in letters:
        foreign = name != "bash" and any(mark in first[0].text for mark in ("[[", "((", "$'", "&>"))
        return Inner(script=first[0].text, unknown=foreign)  # another shell may read bash's syntax differently
    return Inner(unknown=True) if first[0].text.startswith(("/dev/", "/proc/")) else None


def _find(arguments: Sequence[Word]) -> Inner | None:
    commands: list[list[Word]] = []
    inside = False
    for word in arguments:
        if not inside:
            if inside := word.text in FIND_ACTIONS:
                commands.append([])
        elif word.text == ";" or (word.text == "+" and commands[-1] and commands[-1][-1].text == "{}"):
            inside = False
        else:
            commands[-1].append(word)
    return Inner([_fill(command, "{}") for command in commands if command]) if commands else None


def _fill(words: list[Word], placeholder: str) -> list[Word]:
    return [Word(word.text, word.shape.replace(placeholder, ANYTHING.shape)) for word in words]
