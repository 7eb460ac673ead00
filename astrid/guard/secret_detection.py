"""Finds secrets by their format. Each search starts at a literal and has a bounded length, so time is linear."""

import functools
import re
import string
from collections.abc import Iterable, Iterator

Span = tuple[int, int]

SECRET_CONTEXT = 4096  # characters needed on each side of a position to recognise a secret that spans it
_LEAD, _TRAIL = 100, 2  # characters before and after a secret that may be what marks it as one

_compiled = functools.cache(re.compile)  # patterns are compiled on first use, to keep launch fast

_VENDOR_KEY = r"""(?x) (?: (?<![A-Za-z0-9]) | (?<=\\[nrt]) | (?<=[0-9]m) | (?<=%[0-9A-F]{2}) ) (?:
    sk-[\w-]{20,} | [sr]k_(?:live|test)_\w{16,} | whsec_[\w+/]{24,} | gsk_\w{40,} | (?:xai|pplx)-\w{40,}
  | gh[pousr]_\w{16,} | github_pat_\w{16,} | gl(?:pat|rt|dt|ptt)-[\w-]{20,} | hf_[A-Za-z0-9]{30,} | r8_\w{30,}
  | (?:AKIA|ASIA)[A-Z0-9]{16}\b | AIza[\w-]{16,} | GOCSPX-[\w-]{20,} | ya29\.[\w.-]{30,}
  | (?:xox[abeprs]|xapp)-[\w-]{15,} | (?<=hooks\.slack\.com/services/)[\w/]{30,} | SG\.[\w-]{20,24}\.[\w-]{40,}
  | npm_[A-Za-z0-9]{30,} | pypi-AgE[\w-]{40,} | dckr_pat_[\w-]{20,} | do[opr]_v1_\w{64} | shp(?:at|ca|pa|ss)_\w{32}
  | hv[sb]\.[\w-]{24,} | lin_api_\w{30,} | AGE-SECRET-KEY-1\w{50,} | eyJ[\w-]{8,2000}+\.eyJ[\w-]{8,}+\.[\w-]*
)"""
_VENDOR_HINT = r"[0-9]|[A-Z][A-Z]|[a-z][A-Z][a-z]?[A-Z]|sk-"  # which most long names lack
_WORD_CHARACTERS = (string.ascii_letters + string.digits + "_-+/.=").encode()
_WORDS = bytes(ord("w" if byte in _WORD_CHARACTERS else " ") for byte in range(256))
_LONG_WORD = b"w" * 20 + b"w*"

_URL_PASSWORD = r"""://[^\s:/@"'<>]{0,200}+:([^\s/"'<>]{1,300})@[\w\[]"""
_HEADER = r"""authorization\\?["']?\]?[ \t]{0,9}[:=,][ \t]{0,9}\\?["']?(?:(\w{3,12}) {1,9})?([\w.~+/=-]{8,})"""
_NAME_ENDINGS = ("key", "token", "secret", "pass", "pwd", "credential", "auth")
_ASSIGNED = (
    r"""\w{0,24}+\\?["']?\]?(?:: ?&?\w{1,12}(?= =))?[ \t]{0,40}+(?::=|=>|[:=])[ \t]{0,9}+"""
    r"""(?:b?\\?["'`]([^\s"'`\\]{8,2000}+)\\?["'`]|([\w+/~!@#%^*.$=-]{8,2000}+)(?![(\[{]))"""
)
_SECRET_NAME = r"""(?x) (?:^|_) (?:
    \w*(?:secret|password|passwd|passphrase|token|apikey) | pass | pwd(?<!^pwd) | credentials? | auth | pat | key
) (?:_?(?:key|base|value|prod|dev|test|live|\d++))* $"""
_HARMLESS_NAME = (
    r"(?:public|pub|primary|foreign|cache|sort|partition|idempotency|gpg|page|next|continuation)_?(?:key|token)$"
)
_PLACEHOLDER = r"(?i)example|changeme|placeholder|your[_-]|xxxx|\*\*\*|\.\.\.|^[$%{<]|\$[{(]|^(?:sha\d+[-:]|~?\.*/\w+/)"
_PRONOUNCEABLE = r"(?i)(?=.*[aeiouy])(?!.*[^aeiouy]{4}).{4}"
_UUID = r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"

_PEM_BOUNDARY = r"-----(BEGIN|END) ([A-Z0-9 ]{1,40})-----"
_BASE64 = r"(?:\\[nr]|(?<!\\))([A-Za-z0-9+/]{20,}={0,2})"
_LAST_ROW = r"""(?m)(?:\\[nr]|["',+ \r])*+\n?(?:\S{0,200}\d[\t:-])?[ \t"']*+([A-Za-z0-9+/=]{2,})(?=\\[nr]|["'\r]|$)"""
# One full row of a key's body, as PEM and OpenSSH wrap it, perhaps after a line number or a diff's sign.
_ROW = r"""(?:\S{0,200}\d[\t:-]|[+-])?[ \t]*["']?([A-Za-z0-9+/]{70}|[A-Za-z0-9+/]{64})(?:\\n)?["', +\r]*"""


def looks_secret(name: str) -> bool:
    """Whether a variable or field of this name is likely to hold a secret."""
    words = _compiled(r"(?<=[a-z])(?=[A-Z])|[\W_]+").sub("_", name[-80:]).lower().strip("_")
    return bool(_compiled(_SECRET_NAME).search(words)) and not _compiled(_HARMLESS_NAME).search(words)


def looks_random(value: str) -> bool:
    """Whether it is a jumble of letters and digits, unlike a word, a name, a number or a path."""
    if len(set(value)) < 7 or not value.isascii() or _compiled(r"[A-Z]*(?:[A-Z][a-z]{2,}+)++").fullmatch(value):
        return False
    pieces = _compiled(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+").findall(value)
    in_words = sum(map(len, filter(_compiled(_PRONOUNCEABLE).match, pieces)))
    return sum(map(str.isdigit, pieces)) >= 4 or (len(pieces) >= 3 and in_words < 0.6 * sum(map(len, pieces)))


def url_passwords(text: str) -> Iterator[Span]:
    for match in _compiled(_URL_PASSWORD).finditer(text):
        if not _compiled(_PLACEHOLDER + r"|^(?:pass(?:word|wd)?|pwd?|secret)$").search(match[1]):
            yield match.span(1)


def secrets_in(text: str) -> Iterator[Span]:
    """The spans of all that looks like a secret, unsorted and perhaps overlapping."""
    data = text.encode("ascii", "replace")  # one byte a character, so that offsets hold
    lower = data.lower().decode()
    words = [match.span() for match in _compiled(_LONG_WORD).finditer(data.translate(_WORDS))]
    yield from _vendor_keys(text, words)
    yield from _private_keys(text, words)
    yield from url_passwords(text)
    yield from _headers(text, lower)
    yield from _assignments(text, lower)


def uncuttable_span(text: str, at: int, known: Iterable[str] = ()) -> Span:
    """The span around `at`, usually empty, where cutting the text would split a secret and hide it from redaction."""
    start = max(0, at - SECRET_CONTEXT)
    near = text[start : at + SECRET_CONTEXT]
    at -= start
    spans = [(max(0, first - _LEAD), min(len(near), last + _TRAIL)) for first, last in secrets_in(near)]
    words = _compiled(r"""[^\s"',;()<>]{8,}""").finditer(near, max(0, at - 1000), at + 1000)
    spans += [word.span() for word in words if len(word[0]) < 500 and looks_random(word[0])]  # it may be a known value
    spans += [found.span() for value in known if value in near for found in re.finditer(re.escape(value), near)]
    first, last = next((span for span in merged(spans) if span[0] < at < span[1]), (at, at))
    return start + first, start + last


def merged(spans: Iterable[Span]) -> list[Span]:
    disjoint: list[Span] = []
    for start, end in sorted(spans):
        if disjoint and start < disjoint[-1][1]:
            disjoint[-1] = disjoint[-1][0], max(end, disjoint[-1][1])
        else:
            disjoint.append((start, end))
    return disjoint


def _vendor_keys(text: str, words: list[Span]) -> Iterator[Span]:
    for start, end in words:
        if _compiled(_VENDOR_HINT).search(text, start, end):
            for match in _compiled(_VENDOR_KEY).finditer(text, start, end):
                if not _compiled(r"(?:[a-z]{1,15}+\d{0,5}+[_-])++[a-z]{0,15}\d{0,5}").fullmatch(match[0]):  # a name
                    yield match.span()


def _headers(text: str, lower: str) -> Iterator[Span]:
    for match in _compiled(_HEADER).finditer(lower):
        value = text[slice(*match.span(2))]
        opaque = looks_random(value) or (match[1] in ("basic", "bearer") and _compiled(r"\d|=$").search(value))
        if opaque and not value.startswith("x-"):  # the next in a list of headers
            yield match.span(2)


def _assignments(text: str, lower: str) -> Iterator[Span]:
    for ending in (it for it in _NAME_ENDINGS if it in lower):
        for match in _compiled(ending + _ASSIGNED).finditer(lower):
            start, end = match.span(1 if match[1] else 2)
            value = text[start:end]
            if not _compiled(r"[\d-]|[A-Z].*[A-Z].*[A-Z]|^[a-z_]{12}").search(value):
                continue
            if _compiled(_PLACEHOLDER).search(value):
                continue
            before = _compiled(r"[\w-]*").findall(text[max(0, match.start() - 40) : match.start()][::-1])[0][::-1]
            name = before + _compiled(r"\w*").findall(text, match.start(), start)[0]
            if not looks_secret(name):
                continue
            in_env = text[start - len(name) - 1 : start] == f"{name}=" and not text[end : end + 1].strip()
            if _is_passphrase(name, value, in_env) or _is_secret_value(name, value, quoted=bool(match[1])):
                yield start, end


def _is_passphrase(name: str, value: str, in_env: bool) -> bool:
    """A password made of words. A value that itself mentions passwords is the name of a field or a route."""
    if not _compiled(r"(?i)(?:pass(?:word|wd|phrase)?|pwd|secret)$").search(name):
        return False
    if _compiled(r"(?i)pass|pwd|secret|token|key|cred|change|here|test|dummy").search(value):
        return False
    if in_env and name.isupper():
        return bool(_compiled(r"[a-z][\w!@#%^*+-]*").fullmatch(value))
    return bool(_compiled(r"[A-Za-z]{3,}\d*(?:-[A-Za-z]{3,}\d*){2,}(?:-\d+)?").fullmatch(value))


def _is_secret_value(name: str, value: str, quoted: bool) -> bool:
    if not _compiled(r"\d|[A-Z].*[A-Z].*[A-Z]").search(value):
        return False
    if not quoted and _compiled(r"[A-Za-z_]\w{0,19}(?:\.[A-Za-z_]\w{0,24})+|[A-Z\d]*_[A-Z\d_]*").fullmatch(value):
        return False  # a name in code
    if _compiled(r"\w*(?:Key|KEY|Token|TOKEN)[A-Za-z_]{0,6}|.*(?:a-z|\]\.).*").fullmatch(value):
        return False  # a type, a variable's name or a pattern
    if _compiled(_UUID).fullmatch(value):
        return bool(_compiled("(?i)api|secret|pass").search(name))
    if name.lower().strip("_-") == "key":  # usually the key of a map, where digests and ids are common
        return len(value) >= 20 and _is_base64(value) and "." not in value
    if "pass" in name.lower() and _compiled(r"(?=.*\d)(?=.*[a-z])(?=.*[A-Z!@#%^*])").match(value):
        return quoted or name.isupper() or looks_random(value)
    return len(value) >= 12 and looks_random(value)


def _private_keys(text: str, words: list[Span]) -> Iterator[Span]:
    """PEM's BEGIN and END lines say whether a key is private. Without them, any full row of base64 may be one."""
    start, opened = 0, ""
    rows = [span for span in reversed(words) if 64 <= span[1] - span[0] <= 300]
    for boundary in [*_compiled(_PEM_BOUNDARY).finditer(text), None]:
        end = boundary.start() if boundary else len(text)
        label = opened + (boundary[2] if boundary and boundary[1] == "END" else "")
        if "PRIVATE" in label:
            yield from _key_body(text, start, end)
        while rows and rows[-1][0] < end:
            row = rows.pop()
            if not label:
                yield from _lone_row(text, *row)
        if boundary:
            start, opened = boundary.end(), boundary[2] if boundary[1] == "BEGIN" else ""


def _key_body(text: str, start: int, end: int) -> Iterator[Span]:
    last = 0
    for match in _compiled(_BASE64).finditer(text, start, end):
        if _is_base64(match[1]):
            last = match.end()
            yield match.span(1)
    if last and (short := _compiled(_LAST_ROW).match(text, last, end)):
        yield short.span(1)


def _lone_row(text: str, start: int, end: int) -> Iterator[Span]:
    first = max(text.rfind("\n", max(0, start - 300), start) + 1, start - 300)
    last = text.find("\n", end, end + 10)
    row = _compiled(_ROW).fullmatch(text, first, last if last >= 0 else min(len(text), end + 10))
    if row and _is_base64(row[1]):
        yield row.span(1)


def _is_base64(word: str) -> bool:
    return word not in (word.lower(), word.upper()) and (looks_random(word) or "AAAA" in word)
