"""Fuzzes the parsers of HTTP, streams, patches, rules and front matter. FUZZ_EXAMPLES sets the campaign's length."""

import asyncio
import contextlib
import difflib
import json
import os
import tempfile
from pathlib import Path

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from astrid.guard.patterns import escape_path
from astrid.guard.rules import Rule
from astrid.plugins.markdown_files import parse_front_matter
from astrid.protocol.effects import Reach
from astrid.protocol.errors import ProviderError, ProviderSetupError, ToolError, UsageError
from astrid.protocol.messages import Reply, UserMessage
from astrid.providers.direct_client import DirectClient
from astrid.providers.event_stream import EventStream
from astrid.providers.failures import RequestFailure
from tests.support.model import WIRES, Call, Raw, Say
from tests.support.model_script import AFTER_TEXT, BEFORE_CLOSE
from tests.support.providers import MODELS, settings_for, talking
from tests.tools.conftest import ToolRunner

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "30"))
fuzz = settings(derandomize=True, max_examples=EXAMPLES, deadline=None, suppress_health_check=list(HealthCheck))
pytestmark = pytest.mark.usefixtures("home")


def made_of(*pieces, most=12):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=most).map("".join)


GONE = object()
ODD = (GONE, None, True, -1, 0, 1, 1.5, 10**30, 10**400, "", "x", "\ud800", [], [None], ["x"], [{}], {}, {"type": "x"})
REPLY = Say("Some text.", Call("read_file", file_path="a"), reasoning="Hm.", chunk=100)


def places(value):
    """Each holder and key in a JSON value."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mangled(request, changes):
    frames = WIRES[request.path].stream(REPLY, request, 10)
    frames = json.loads(json.dumps([frame for frame in frames if frame not in (AFTER_TEXT, BEFORE_CLOSE)]))
    for position, odd in changes:
        found = list(places(frames))
        holder, key = found[position % len(found)]
        if odd is GONE:
            del holder[key]
        else:
            holder[key] = json.loads(json.dumps(odd))
    return Raw([frame if frame == "data: [DONE]" else f"data: {json.dumps(frame)}" for frame in frames])


@pytest.fixture(params=MODELS)
async def talk(request, server, home, monkeypatch):
    monkeypatch.setenv("TEST_KEY", server.key)
    chosen = settings_for(server, request.param.partition("/")[0], limits={"retries": 0}, breaker={"failures": 10**9})
    async with talking(request.param, chosen, home) as talk:
        talk.history.messages.append(UserMessage("Hi"))
        yield talk


@fuzz
@given(changes=st.lists(st.tuples(st.sampled_from(range(400)), st.sampled_from(ODD)), min_size=1, max_size=3))
async def test_a_mangled_stream_gives_a_failure_or_a_reply_that_can_be_stored(server, talk, changes):
    server.requests.clear()
    server.respond, shown = lambda request: mangled(request, changes), []
    with contextlib.suppress(ProviderError):
        reply = await talk.model.reply(talk.history, shown.append, shown.append)
        assert msgspec.json.decode(msgspec.json.encode(reply), type=Reply) == reply
        assert all(0 <= count < 2**53 for count in msgspec.structs.astuple(reply.usage)[:4])
    for event in shown:
        assert msgspec.json.decode(msgspec.json.encode(event), type=type(event)) == event


def bytes_of(*pieces, most):
    return st.lists(st.sampled_from(pieces) | st.binary(max_size=3), max_size=most)


EVENT_PIECES = (
    b"data:",
    b"data: {}",
    b"data",
    b":",
    b" ",
    b"\n",
    b"\n\n",
    b"\r",
    b"\r\n",
    b"\xef\xbb\xbf",
    b"\xf0\x9f",
)


@fuzz
@given(bytes_of(*EVENT_PIECES, b"\x98\x80", b"\xed\xa0\x80", b"\xef", most=20))
def test_any_bytes_give_the_same_events_however_they_are_split(pieces):
    whole, stream = b"".join(pieces), EventStream()
    events = [data for byte in whole for data in stream.feed(bytes([byte]))]
    assert events == EventStream().feed(whole)
    assert all(data.encode().strip() for data in events)


STATUSES = st.sampled_from([b"200 OK", b"200 OK", b"200", b"100 Go", b"101 Up", b"204 No", b"304 Same", b"000", b"999"])
HEADERS = st.sampled_from(
    [
        *(b"Content-Length: " + it for it in (b"0", b"2", b"9", b"-1", b"2, 2", b"9" * 30)),
        *(b"Transfer-Encoding: " + it for it in (b"chunked", b"chunked", b"gzip", b"gzip, chunked", b"")),
        *(b"Connection: " + it for it in (b"close", b"keep-alive", b"upgrade")),
        *(b"Upgrade: h2c", b"Content-Encoding: gzip", b"A: \xff", b"A:", b" folded", b": b"),
    ]
)
HEADS = st.builds(
    lambda version, status, headers, end: end.join([b"HTTP/%s %s" % (version, status), *headers, b"", b""]),
    st.sampled_from([b"1.1", b"1.1", b"1.0", b"2.0"]),
    STATUSES,
    st.lists(HEADERS, max_size=3),
    st.sampled_from([b"\r\n", b"\n"]),
)
BODIES = bytes_of(b"hi", b"2\r\nhi\r\n", b"0\r\n\r\n", b"0\r\nA: b\r\n\r\n", b"f" * 20, b";x", b"\r\n", most=4)
RESPONSES = st.builds(lambda head, body: head + b"".join(body), HEADS, BODIES)


@fuzz
@given(st.lists(RESPONSES | st.binary(max_size=9), min_size=1, max_size=3), st.integers(1, 200), st.integers(-9, 0))
async def test_any_answer_over_http_gives_a_response_or_a_failure(responses, size, length):
    answer, escaped = b"".join(responses)[: length or None], []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: escaped.append(context))

    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            await reader.readuntil(b"\r\n\r\n")
            for at in range(0, len(answer), size):
                writer.write(answer[at : at + size])
                await writer.drain()
                await asyncio.sleep(0)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server, asyncio.timeout(20):
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
        async with contextlib.aclosing(DirectClient(url)) as client:
            for _ in range(2):  # the second may get the first one's connection
                with contextlib.suppress(RequestFailure, ProviderSetupError):  # the latter is for a compressed answer
                    async with client.send("GET", url, {}, b"", 60) as response:
                        assert response.status >= 200 and len(await response.read()) < len(answer)
    assert not escaped


@contextlib.asynccontextmanager
async def tools_with(text):
    with tempfile.TemporaryDirectory() as folder:
        tools = ToolRunner(Path(folder).resolve())
        tools.put("f", text)
        try:
            await tools.call("read_file", file_path="f")
            yield tools
        finally:
            await tools.context.close()


def tree(tools):
    return {path: path.is_file() and path.read_bytes() for path in tools.root.rglob("*")}


LINES = st.sampled_from(["a", "b", "", " ", "  a", "\ta", "def f():", "@@", "+a", "-a", "*** End Patch", "é\x0c\u2028"])
NAMES = st.sampled_from(["f", "g", "d/g", "f/g", ".", "d/..", "./f", "", "\0", "n" * 300])
VERBS = st.sampled_from(["Update File", "Update File", "Add File", "Delete File", "Move to"])
ROWS = st.builds("{}{}".format, st.sampled_from([" ", "+", "+", "-", "-", "@@ ", "", "*** End of File"]), LINES)
SECTIONS = st.builds(lambda verb, name, rows: [f"*** {verb}: {name}", *rows], VERBS, NAMES, st.lists(ROWS, max_size=3))


def enveloped(*lines):
    return "\n".join(["*** Begin Patch", *lines, "*** End Patch"])


@fuzz
@given(st.lists(LINES, max_size=6), st.lists(SECTIONS, min_size=1, max_size=3))
async def test_any_patch_is_applied_or_refused_with_nothing_written(lines, sections):
    async with tools_with("\n".join(lines)) as tools:
        before = tree(tools)
        try:
            await tools.call("apply_patch", input=enveloped(*(line for section in sections for line in section)))
        except ToolError:
            assert tree(tools) == before


@fuzz
@given(st.lists(LINES, min_size=1, max_size=8), st.lists(LINES, max_size=8), st.sampled_from(["\n", "\r\n"]))
async def test_a_patch_with_all_its_context_gives_the_new_text(old, new, end):
    rows = list(difflib.unified_diff(old, new, n=8, lineterm=""))[3:]
    async with tools_with("".join(line + end for line in old)) as tools:
        if rows:
            await tools.call("apply_patch", input=enveloped("*** Update File: f", "@@", *rows))
        assert (tools.root / "f").read_bytes().decode() == "".join(line + end for line in new)


PATTERNS = made_of(*"*?/\\ '\"[]{},.:~()=;\0\n-é", "**", "..", "git", "::1", "10.", "xn--", ":*", "\udc80", "a" * 300)
KINDS = st.sampled_from(["read", "write", "bash", "bash:git", "host"])


@fuzz
@given(st.builds("{}({})".format, KINDS, PATTERNS) | PATTERNS | PATTERNS.map("mcp__{}".format), PATTERNS)
def test_any_text_is_a_rule_that_can_be_matched_or_is_refused_by_name(project, text, subject):
    try:
        rule = Rule.parse(text)
    except ValueError as error:
        assert str(error).startswith(f"{text!r} is not a rule")
        return
    rule.names_tool(subject)
    if rule.path:
        for matcher in (rule.path.pin(project, follow=True), *rule.path.spread(project)):
            matcher.matches(f"{project}/{subject}")
            matcher.reaches_below(f"{project}/{subject}")
    if rule.command and rule.command.matches(words := subject.replace("\0", "").split(" ")):
        assert rule.command.could_match(words)  # what an allow rule would let run, a deny rule stops
    if rule.host:
        rule.host.allows(Reach("example.org", 443))


@fuzz
@given(PATTERNS.filter(lambda name: name not in ("", ".", "..") and not {"/", "\0"} & set(name)))
def test_the_rule_written_for_a_file_covers_it(project, name):
    pattern = Rule.parse(f"write({escape_path(name)})").path
    assert pattern.pin(project, follow=False).matches(f"{project}/{name}")
    assert any(matcher.matches(f"{project}/{name}") for matcher in pattern.spread(project))


MARKS = (*"\n\n \t\r:#-[]{}\"'|>&*!?%\\\0\x85\ufeff", "\n---\n", "\na: ", "\n  ", "\n- ", "!!set ", "\\ud800", "<<: ")


@fuzz
@given(st.sampled_from(["", "---\n", "---\na: "]), made_of(*MARKS, "<example>", "</example>", "\n...\n", most=20))
def test_any_front_matter_gives_plain_fields_or_a_refusal_and_the_same_from_the_cache(home, opening, rest):
    def parse():
        try:
            return parse_front_matter(f"{opening}{rest}\n---\nbody", Path("a.md"), home)
        except UsageError as error:
            assert str(error).startswith("a.md: ")
            return None

    first = parse()
    assert msgspec.json.encode(first) and parse() == first
