"""The `paths` of a file in `.claude/rules/`, which say what work the rule is for."""

import re
from functools import lru_cache

from astrid.tools.search import matched_depths
from astrid.util.patterns import lazy_pattern

MAX_PATTERNS = 1000  # that the braces of one pattern expand to
_FRONT_MATTER = lazy_pattern(r"---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_PATHS = lazy_pattern(r"^paths[ \t]*:(.*(?:\n(?![\w\"']).*)*)", re.MULTILINE | re.IGNORECASE)
_PATTERN = lazy_pattern(r"(?:\{[^{}]*\}|[^,])+")
_BRACES = lazy_pattern(r"\{([^{}]*)\}")


@lru_cache(maxsize=256)  # the same texts come before every step
def split_rule(text: str) -> tuple[tuple[str, ...], str]:
    """Its patterns and its body. No YAML parser is used, as people leave `**/*.ts` unquoted, which YAML refuses."""
    if not (header := _FRONT_MATTER.match(text := re.sub(r"\r\n?", "\n", text))):
        return (), text
    written = re.sub(r"(?m)(^|[ \t])#.*", "", field[1]).strip() if (field := _PATHS.search(header[1])) else ""
    if written.startswith("[") and written.endswith("]"):
        written = written[1:-1]
    items = (item for line in written.splitlines() for item in _PATTERN.findall(line.strip().removeprefix("- ")))
    patterns = (pattern for item in items for pattern in _expanded(item.strip(" \t\"'")))
    return tuple(filter(None, patterns)), text[header.end() :].strip()


def _expanded(pattern: str) -> list[str]:
    done, waiting = list[str](), [pattern]
    while waiting and len(done) < MAX_PATTERNS:
        if braces := _BRACES.search(text := waiting.pop()):
            waiting += [text[: braces.start()] + choice + text[braces.end() :] for choice in braces[1].split(",")]
        else:
            done.append(text)
    return done


def covers(patterns: tuple[str, ...], names: tuple[str, ...]) -> bool:
    """As in .gitignore: a lone name is at any depth, a folder covers its contents, and the last match decides."""
    matching = (pattern for pattern in reversed(patterns) if _matches(pattern.removeprefix("!"), names))
    return not next(matching, "!").startswith("!")


def _matches(pattern: str, names: tuple[str, ...]) -> bool:
    pattern = pattern.removesuffix("/**").rstrip("/")
    parts = pattern.removeprefix("./").lstrip("/").split("/") if "/" in pattern else ["**", pattern]
    return bool(matched_depths(parts, names))
