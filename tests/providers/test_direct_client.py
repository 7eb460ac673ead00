"""The HTTP client for models, against servers that frame their answers in every legal way, and the event parser."""

import asyncio
import contextlib
import ssl
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from astrid.protocol.errors import ProviderSetupError
from astrid.providers.direct_client import DirectClient
from astrid.providers.event_stream import EventStream
from astrid.providers.failures import OversizedResponse, RequestFailure, UnreachableServer
from astrid.providers.presets import Endpoint

SIZED = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi"


@contextlib.asynccontextmanager
async def serving(answer, stays=False, tls=None):
    """Yields the URL, and a list that gets each connection's writer."""
    connections = []

    async def serve(reader, writer):
        connections.append(writer)
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            while await reader.readuntil(b"\r\n\r\n"):
                writer.write(answer)
                if not stays:
                    break

    async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls) as server:
        yield f"http{'s' if tls else ''}://localhost:{server.sockets[0].getsockname()[1]}/", connections


async def get(client, url, headers=None, seconds=10):
    async with client.send("GET", url, headers or {}, b"", seconds) as response:
        return response.status, await response.read()


async def get_once(url, **options):
    async with contextlib.aclosing(DirectClient(url)) as client:
        return await get(client, url, **options)


@pytest.mark.parametrize(
    "answer",
    [
        SIZED,
        b"HTTP/1.0 200 OK\r\n\r\nhi",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1;x=y\r\nh\r\n1\r\ni\r\n0\r\nA: b\r\n\r\n",
        b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + SIZED,
        b"HTTP/1.1 200 OK\nContent-Length: 2\n\nhi",
    ],
)
async def test_each_way_to_frame_an_answer(answer):
    async with serving(answer) as (url, _):
        assert await get_once(url) == (200, b"hi")


@pytest.mark.parametrize(
    ("answer", "error", "words"),
    [
        (b"", RequestFailure, "hung up"),
        (SIZED[:-1], RequestFailure, "hung up"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n", RequestFailure, "hung up"),
        (b"SSH-2.0-OpenSSH\r\n", RequestFailure, "not HTTP"),
        (b"HTTP/1.1 200 OK\r\n" + b"A: b\r\n" * 300_000, OversizedResponse, "too large"),
    ],
    ids=["nothing", "short", "no last chunk", "not HTTP", "endless head"],
)
async def test_a_broken_answer_is_a_failure(answer, error, words):
    async with serving(answer) as (url, _):
        with pytest.raises(error, match=words):
            await get_once(url)


async def test_a_connection_is_used_again_until_the_server_ends_it():
    async with serving(SIZED, stays=True) as (url, connections), contextlib.aclosing(DirectClient(url)) as client:
        assert [await get(client, url), await get(client, url), len(connections)] == [(200, b"hi"), (200, b"hi"), 1]
        connections[0].write_eof()
        await connections[0].wait_closed()  # which the server does once the client has noticed
        assert [await get(client, url), len(connections)] == [(200, b"hi"), 2]


async def test_a_header_cannot_start_another():
    async with serving(SIZED) as (url, connections):
        with pytest.raises(ProviderSetupError, match="cannot be sent"):
            await get_once(url, headers={"authorization": "a\r\nHost: b"})
        assert not connections


async def test_a_certificate_must_be_trusted_and_name_the_host(tmp_path, monkeypatch):
    pem, context = tmp_path / "server.pem", ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -addext"
    subprocess.run([*make.split(), "subjectAltName=DNS:localhost", "-keyout", pem, "-out", pem], check=True)
    context.load_cert_chain(pem)
    async with serving(SIZED, tls=context) as (url, _):
        with pytest.raises(UnreachableServer, match="certificate"):
            await get_once(url)
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        assert await get_once(url) == (200, b"hi")
        with pytest.raises(UnreachableServer, match="certificate"):
            await get_once(url.replace("localhost", "127.0.0.1"))
        monkeypatch.delenv("SSL_CERT_FILE")
        monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
        subprocess.run(["openssl", "rehash", tmp_path], check=True)
        assert await get_once(url) == (200, b"hi")


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "all_proxy"])
def test_no_proxy_is_ever_bypassed(monkeypatch, variable):
    monkeypatch.setenv(variable, "http://127.0.0.1:1")
    assert not DirectClient.can_reach(Endpoint("a", "anthropic", "https://model.example/v1"))


@settings(derandomize=True, max_examples=150)
@given(
    st.lists(st.lists(st.text("aé😀: \u2028", min_size=1).filter(str.strip), min_size=1, max_size=3), max_size=4),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 40),
)
def test_events_do_not_depend_on_line_ends_or_on_where_chunks_end(events, end, size):
    frames = (f": note{end}event: x{end}" + "".join(f"data: {line}{end}" for line in lines) + end for lines in events)
    sent, stream = ("\ufeff" + "".join(frames) + "data: cut off").encode(), EventStream()
    got = [data for at in range(0, len(sent), size) for data in stream.feed(sent[at : at + size])]
    assert got == ["\n".join(lines) for lines in events]
