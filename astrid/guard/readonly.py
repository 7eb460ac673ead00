"""The commands that are known to change nothing and to start nothing."""

from collections.abc import Sequence

from astrid.guard.git_commands import git_only_reads
from astrid.guard.patterns import UNKNOWN
from astrid.guard.words import Word, has_flag, operands

# Their arguments are text, never files.
_TEXT_ONLY = ": true false echo printf seq sleep pwd basename dirname tr expr uname whoami id nproc which type exit"
TEXT_ONLY = frozenset(f"{_TEXT_ONLY} break continue return wait read set export local unset command".split())

_ALWAYS = "cat head tail ls nl tac rev cut paste comm cmp fold column od stat df realpath readlink strings cd"
_UNLESS = dict.fromkeys(_ALWAYS.split(), "") | {
    # The flags that write, execute, follow links unseen or take more file names from a file.
    "diff": "-l --paginate",
    "du": "--files0-from",
    "egrep": "-f -R --dereference-recursive",
    "fgrep": "-f -R --dereference-recursive",
    "file": "-C -f -m -z -Z --compile --files-from --uncompress",
    "find": "-delete -fprint -fprint0 -fprintf -fls -files0-from -follow",
    "grep": "-f -R --dereference-recursive",
    "md5sum": "-c --check",
    "rg": "-f -z -L --pre --hostname-bin --search-zip --follow",
    "sha1sum": "-c --check",
    "sha256sum": "-c --check",
    "shasum": "-c --check",
    "sort": "-o -T --output --temporary-directory --compress-program --files0-from",
    "test": "-v -R",
    "tree": "-o -R -l",
    "wc": "--files0-from",
}
_PLAIN_VARIABLES = frozenset(
    {"CI", "COLUMNS", "DEBUG", "FORCE_COLOR", "LANG", "LC_ALL", "NO_COLOR", "PYTHONUNBUFFERED", "RUST_BACKTRACE", "TZ"}
)


def is_plain_variable(name: str) -> bool:
    """Whether setting it leaves programs doing what their names say. Programs heed upper-case names, mostly."""
    steering = name.startswith("npm_") or name.endswith("_proxy") or name == "path"
    return name in _PLAIN_VARIABLES or (name.isidentifier() and name.islower() and not steering)


def only_reads(name: str, arguments: Sequence[Word]) -> bool:
    if name in TEXT_ONLY:
        return _sets_nothing(name, arguments)
    if not all(word.known for word in arguments):
        return False
    texts = [word.text for word in arguments]
    match name:
        case "git":
            return git_only_reads(arguments)
        case "sed":
            flags = {text for text in texts if text.startswith("-")}
            scripts = operands(arguments)[:1]
            return flags <= {"-n", "-E", "-r", "-nE"} and all(_sed_only_prints(word.text) for word in scripts)
        case "uniq":  # a second file is its output
            return len(operands(arguments)) + texts.count("-") <= 1
        case "date":
            return all(text.startswith(("+", "-I")) or text in ("-u", "-R") for text in texts)
    return name in _UNLESS and not has_flag(arguments, _UNLESS[name])


def _sets_nothing(name: str, arguments: Sequence[Word]) -> bool:
    match name:
        case "printf":  # -v assigns
            return bool(arguments) and not arguments[0].shape.startswith(("-", UNKNOWN))
        case "read" | "unset":
            return all(word.text == "-r" or is_plain_variable(word.text) for word in arguments)
        case "export" | "local":  # bare, they print the environment; what they assign is judged on its own
            return bool(arguments) and all(word.shape.partition("=")[0].isidentifier() for word in arguments)
        case "set":
            return bool(arguments) and all(word.text.rstrip("euxo") in ("-", "+", "pipefail") for word in arguments)
        case "wait":
            return not arguments
    return True


def _sed_only_prints(script: str) -> bool:
    """Line ranges and plain substitutions. Whatever could hide a slash is left out, and with it `w`, `r` and `e`."""
    if "\\" in script or "[" in script or "\n" in script:
        return False
    parts = script.split("/")
    if parts[0] == "s":
        return len(parts) == 4 and set(parts[3]) <= set("gpI0123456789")
    return set("".join(parts[::2])) <= set("0123456789,$+~;! pqd=")
