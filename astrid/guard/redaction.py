"""Replaces secrets in text with masks, and puts them back when the model edits the file that they came from."""

import hashlib
import os
import re
import stat
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from astrid.guard.secret_detection import (
    SECRET_CONTEXT,
    Span,
    looks_random,
    looks_secret,
    merged,
    secrets_in,
    url_passwords,
)
from astrid.protocol.errors import ToolError
from astrid.protocol.text import readable, valid

_SHORTEST_KNOWN = 8
_LARGEST_SECRET_FILE = 8 * 1024**2
_LEARNED_IN_FULL = 256 * 1024  # characters


def secret_values(environment: Mapping[str, str]) -> list[str]:
    return [secret for name, value in environment.items() for secret in _distinctive_parts(name, value, in_file=False)]


class Redactor:
    def __init__(self, known: Iterable[str] = (), enabled: bool = True) -> None:
        self.enabled = enabled
        self.known: frozenset[str] = frozenset()
        self._lines: dict[str, Span] = {}  # lines of secret files, with the span of the value in each
        self._learned: dict[Path, tuple[int, ...]] = {}
        self._lock = threading.Lock()
        self.add_known(known)

    def add_known(self, values: Iterable[str]) -> None:
        lines = {line.strip() for value in values for line in valid(value).splitlines()}
        with self._lock:
            self.known |= {line for line in lines if len(line) >= _SHORTEST_KNOWN and not line.startswith("-----")}

    def learn_file(self, path: Path) -> None:
        """Mask the values of a .env-like or key file from now on. An unreadable file cannot leak, and is skipped."""
        try:
            status = path.stat()
            version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            if not self.enabled or not stat.S_ISREG(status.st_mode) or self._learned.get(path) == version:
                return
            with open(path, "rb") as file:
                text = readable(file.read(_LARGEST_SECRET_FILE))
        except OSError:
            return
        # A binary file, such as a Keynote presentation, has no settings to find further down.
        text = (text[:_LEARNED_IN_FULL] if "\0" in text else text) + "\n"
        known: list[str] = []
        lines: dict[str, Span] = {}
        for name, (start, end) in _values_in(text, from_tool=False):
            # Each thing learned is searched for in every result. So the rest of a large file, such as Terraform's
            # state, gives only its credentials, and not its thousands of ids, nor the `key` of each tag and object.
            in_full = start < _LEARNED_IN_FULL
            if in_full or name.lower() != "key":
                known += _distinctive_parts(name, text[start:end], in_file=in_full)
            if in_full and name and (first := text.rfind(name, text.rfind("\n", 0, start) + 1, start)) >= 0:
                line = text[first : text.index("\n", first)].rstrip()
                lines[line] = start - first, end - first
        self.add_known(known)
        with self._lock:
            self._lines = self._lines | lines
        self._learned[path] = version

    def redact(self, text: str) -> str:
        return self.excerpt(text, 0, len(text))

    def excerpt(self, text: str, start: int, end: int) -> str:
        """`text[start:end]`, redacted. The rest of the text is looked at, so a secret that is cut is masked too."""
        if not self.enabled:
            return text[start:end]
        return _masked(text, [*secrets_in(text), *self._known_in(text), *self._lines_in(text)], start, end)

    def redact_secret_file(self, text: str) -> str:
        """Mask every value, however plain, in a secret file's text or in a tool's numbered lines of it."""
        if not self.enabled:
            return text
        return self.redact(_masked(text, [span for _, span in _values_in(text, from_tool=True)], 0, len(text)))

    def stream(self) -> "StreamRedactor":
        return StreamRedactor(self)

    def _lines_in(self, text: str) -> Iterator[Span]:
        """A plain value is not masked everywhere, but is where a secret file's own line is shown, as by cat or diff."""
        for line, (start, end) in self._lines.items():
            if line in text:
                for found in re.finditer(rf"(?m)(?<!\w){re.escape(line)}[ \r]*$", text):
                    yield found.start() + start, found.start() + end

    def _known_in(self, text: str) -> Iterator[Span]:
        moved = (value for secret in _restored.copy() for value in _distinctive_parts("secret", secret, in_file=False))
        for value in self.known.union(value for value in moved if len(value) >= _SHORTEST_KNOWN):
            end = 0
            while (start := text.find(value, end)) >= 0:
                end = start + len(value)
                yield start, end


class StreamRedactor:
    """Live output. A word is held back until it ends, as it may turn out to be a secret."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._shown, self._pending = "", ""

    def feed(self, chunk: str) -> str:
        if not self._redactor.enabled:
            return chunk
        held = self._pending = self._pending + chunk
        line = max(held.rfind("\n"), held.rfind("\r")) + 1
        ready = max(line, held.rfind(" ") + 1)
        if not held[ready:].strip("."):  # a test runner's progress
            ready = len(held)
        if any(" " in value and value.partition(" ")[0] in held[line:] for value in self._redactor.known):
            ready = line
        return self._release(len(held) - SECRET_CONTEXT if len(held) - ready > 2 * SECRET_CONTEXT else ready)

    def flush(self) -> str:
        return self._release(len(self._pending))

    def _release(self, count: int) -> str:
        if not count:
            return ""
        text, start = self._shown + self._pending, len(self._shown)
        self._shown, self._pending = text[: start + count][-SECRET_CONTEXT:], self._pending[count:]
        return self._redactor.excerpt(text, start, start + count)


def _masked(text: str, spans: list[Span], start: int, end: int) -> str:
    if spans:  # a mask that is already there is taken whole or not at all
        masks = {at: mask.span() for mask in re.finditer(MASK, text) for at in range(*mask.span())}
        spans = [(masks.get(a, (a, b))[0], masks.get(b - 1, (a, b))[1]) for a, b in spans]
    pieces = []
    for first, last in merged(spans):
        if last > start and first < end and start < end:
            pieces += [text[start:first], _mask_for(text[first:last])]
            start = last
    return "".join([*pieces, text[start:end]])


MASK = r"\[REDACTED:[0-9a-f]{8}\]"

_SALT = os.urandom(16)  # so that a mask cannot be used to test guesses
_secrets: dict[str, str] = {}  # by mask; shared, so that a mask means the same to every session in this process
_restored: set[str] = set()  # secrets that edits have put back, perhaps where nothing marks them as secret any more


def _mask_for(text: str) -> str:
    if re.fullmatch(MASK, text):
        return text
    secret = re.sub(MASK, lambda mask: _secrets.get(mask[0], mask[0]), text)
    mask = f"[REDACTED:{hashlib.blake2s(valid(secret).encode(), digest_size=4, key=_SALT).hexdigest()}]"
    _secrets[mask] = secret
    return mask


def unmasked(text: str, original: str) -> str:
    """Put the secrets back into `text`, which the model wrote for a file. They must occur in its `original` text."""
    shown = valid(original)

    def real(mask: re.Match[str]) -> str:
        secret = _secrets.get(mask[0], "")
        held = bool(secret) and secret in shown
        if held == (mask[0] in shown):
            raise ToolError(
                f"{mask[0]} is a mask for a secret, and astrid cannot tell what it stands for in this file. "
                "Nothing was written. Read the file again and copy its own masks, or edit only the text "
                "around them. To put a secret in another file, ask the user."
            )
        if held:
            _restored.add(secret)
        return secret if held else mask[0]

    return re.sub(MASK, real, text)


def overwritten(text: str, earlier: Sequence[str]) -> dict[str, str | None]:
    """Each mask in a file's `text`, with the secret that this same file held `earlier`, or None if it held none."""
    found: dict[str, str | None] = {}
    for line in text.splitlines():
        for mask in re.findall(MASK, line):
            if secret := _secrets.get(mask):
                found[mask] = secret if any(secret in version for version in earlier) else None
            else:
                found[mask] = found.get(mask) or _recover(mask, line, earlier)
    _restored.update(filter(None, found.values()))
    return found


def _recover(mask: str, line: str, earlier: Sequence[str]) -> str | None:
    """The secret behind a mask from an earlier process, found by matching the rest of its line in older versions."""
    start, _, end = line.partition(mask)
    pattern = rf"(?m)^{re.escape(start)}(.+){re.escape(end)}\r?$"
    values = {value for version in earlier for value in re.findall(pattern, version) if not re.search(MASK, value)}
    return values.pop() if len(values) == 1 and start.strip() else None


_FILE_LINE = r"(?<![^\r\n])(\d+\t|[^\s=]+?(?::\d+:|-\d+-))?[ \t]*([^\r\n]*)"  # read_file and grep put a number first
_ASSIGNMENT = r"""(?:[#;][# ]*)?(?:export +)?["']?([\w.-]+|//[^\s=]+)["']?[ \t]*(?:=|:(?!//))[ \t]*"""
_QUOTED = r""""((?:[^"\\]|\\.)*+)(")?|'([^']*+)(')?"""
_STRUCTURE = r"#(?: .*)?|-----[A-Z0-9 ]+-----|\[[\w .-]+\]|[\[\]{},]*"
_SENTENCE = r"[^\s=]+ [^\s=].*[.:\]]"  # a tool's own words, around the lines that it quotes


def _values_in(text: str, from_tool: bool) -> Iterator[tuple[str, Span]]:
    """The name, if any, and span of each value in a secret file such as `.env`. A span never crosses a line end."""
    name = quote = ""
    for line in re.finditer(_FILE_LINE, text):
        start, body = line.start(2), line[2].rstrip()
        if from_tool and not line[1] and not quote and re.fullmatch(_SENTENCE, body):
            continue
        if quote:
            first, last = 0, len(body.partition(quote)[0])
            quote = "" if quote in body else quote
        elif (assignment := re.match(_ASSIGNMENT, body)) and not _is_padding(body):
            name = assignment[1]
            first, last, quote = _value_span(body, assignment.end())
        else:
            name, first, last = "", 0, 0 if re.fullmatch(_STRUCTURE, body) else len(body)
        if first < last:
            yield name, (start + first, start + last)


def _distinctive_parts(name: str, value: str, in_file: bool) -> Iterator[str]:
    """The parts of a value to mask everywhere: not `true`, `3000`, a path or a word that any text may hold."""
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


def _value_span(line: str, start: int) -> tuple[int, int, str]:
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
