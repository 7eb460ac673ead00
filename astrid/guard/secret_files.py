"""The values in a file of secrets, such as `.env`, `.npmrc`, a JSON credential or a key."""

import re
from collections.abc import Iterator

from astrid.guard.secret_shapes import Span, looks_random, looks_secret, url_passwords

_LINE = r"(?<![^\r\n])(\d+\t|[^\s=]+?(?::\d+:|-\d+-))?[ \t]*([^\r\n]*)"  # read_file and grep put a number first
_ASSIGNMENT = r"""(?:[#;][# ]*)?(?:export +)?["']?([\w.-]+|//[^\s=]+)["']?[ \t]*(?:=|:(?!//))[ \t]*"""
_QUOTED = r""""((?:[^"\\]|\\.)*+)(")?|'([^']*+)(')?"""
_STRUCTURE = r"#(?: .*)?|-----[A-Z0-9 ]+-----|\[[\w .-]+\]|[\[\]{},]*"
_SENTENCE = r"[^\s=]+ [^\s=].*[.:\]]"  # a tool's own words, around the lines that it quotes


def values_in(text: str, from_tool: bool) -> Iterator[tuple[str, Span]]:
    """Each value's name, if it has one, and place. No value runs past a line end."""
    name = quote = ""
    for line in re.finditer(_LINE, text):
        start, body = line.start(2), line[2].rstrip()
        if from_tool and not line[1] and not quote and re.fullmatch(_SENTENCE, body):
            continue
        if quote:
            first, last = 0, len(body.partition(quote)[0])
            quote = "" if quote in body else quote
        elif (assignment := re.match(_ASSIGNMENT, body)) and not _is_padding(body):
            name = assignment[1]
            first, last, quote = _value(body, assignment.end())
        else:
            name, first, last = "", 0, 0 if re.fullmatch(_STRUCTURE, body) else len(body)
        if first < last:
            yield name, (start + first, start + last)


def worth_knowing(name: str, value: str, in_file: bool) -> Iterator[str]:
    """What of a value is to be masked everywhere: not `true`, `3000`, a path or a word that any text may hold."""
    candidates = [value[start:end] for start, end in url_passwords(value)]
    if looks_secret(name):
        candidates.append(value)
    if in_file:
        if looks_secret(name):
            candidates.append(re.split(r"\s#", value)[0].strip())  # without its comment
        candidates += re.findall(r"(?:^|\s)password\s+(\S+)", value)  # as in .netrc
        words = re.findall(r"[\w+/=-]{16,}", value.replace("\\n", " "))
        candidates += filter(looks_random, words)
    return (
        text for text in candidates if not re.fullmatch(r"[A-Za-z]{,11}|\d{,11}|[~.]*(?:/[a-z_.-]+\d*)+/?|\$.*", text)
    )


def _value(line: str, start: int) -> tuple[int, int, str]:
    """Where the value starts and ends, and its quote if that is still open."""
    quoted = re.compile(_QUOTED).match(line, start)
    if not quoted:
        return start, start if line[start:] in ("{", "[") else len(line), ""
    if not (quoted[2] or quoted[4]):
        return start + 1, len(line), line[start]
    if re.fullmatch(r",?|\s+#.*", line[quoted.end() :]):
        return start + 1, quoted.end() - 1, ""
    return start, len(line), ""


def _is_padding(line: str) -> bool:
    """The last row of a key ends in `=`, and is no assignment."""
    return bool(re.fullmatch(r"[A-Za-z0-9+/]+==?", line)) and len(line) % 4 == 0 and not line.isupper()
