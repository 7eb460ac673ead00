import asyncio
import base64
import json
import shutil
import socket
import struct

import pytest

from astrid.plugins.network import relay
from astrid.plugins.network.upstream import UpstreamProxy
from astrid.protocol.events import Answer, Approval, Settled
from astrid.protocol.messages import ToolResult
from tests.plugins.network.conftest import PRIVATE, PUBLIC, Handler
from tests.support.model import Call, Say

HELLO = "hello from outside"
WAYS = {"plain": "", "tunnel": "-p", "socks": '-x "socks5h${ALL_PROXY#http}"'}


def audited(home):
    entries = [json.loads(line)["body"] for line in (home / ".astrid/audit/log.jsonl").read_text().splitlines()]
    return [(it["host"], entry["verdict"]) for entry in entries for it in entry.get("effects", ()) if "host" in it]


async def test_a_new_host_asks_once_however_it_is_reached(watching, begin, run, serve, home):
    site, driver = serve(), await begin()
    driver.answers = ["once"]
    fetches = [f"curl -sS {way} http://a.test:{site.port}/ &" for way in WAYS.values()] * 3
    assert (await run(driver, " ".join([*fetches, "wait"]))).count(HELLO) == 9
    (asked,) = driver.events(Approval)
    assert asked.rules == ("host(a.test)",) and "curl" in asked.title
    assert audited(home) == [("a.test", "allowed")]


async def test_a_no_holds_for_that_command_alone_and_nothing_is_looked_up(begin, run, serve, lookups):
    site, driver = serve(), await begin()
    driver.answers = [Answer(None, "not that one"), "session"]
    fetch = f"curl -fs http://a.test:{site.port}/"
    result = await run(driver, f"{fetch}; {fetch} -p; {fetch} | cat")
    assert result.count("did not connect to a.test") == 1 and "not that one" in result
    assert (site.seen, lookups, len(driver.events(Approval))) == ([], [], 1)
    assert HELLO in await run(driver, fetch) and HELLO in await run(driver, fetch)
    assert len(driver.events(Approval)) == 2


async def test_headless_the_result_gives_the_rule(begin, run, serve, home):
    site = serve()
    driver = await begin(attended=False, permissions={"allow": ["bash", "host(b.test)"], "deny": ["host(c.test)"]})
    result = await run(driver, "; ".join(f"curl -fs http://{name}.test:{site.port}/{name}" for name in "abc"))
    assert "--allow 'host(a.test)'" in result and "host(c.test) denies" in result
    assert [path for path, _ in site.seen] == ["/b"]
    assert audited(home) == [("a.test", "denied"), ("b.test", "allowed"), ("c.test", "denied")]


async def test_a_private_address_is_judged_after_resolving(begin, run, serve):
    site, driver = serve(PRIVATE), await begin(mode="autonomous")
    driver.answers = [None, "once"]
    assert HELLO not in await run(driver, fetch := f"curl -fs http://wiki.corp:{site.port}/")
    assert not site.seen and HELLO in await run(driver, fetch)
    assert driver.events(Approval)[0].rules == (f"host({PRIVATE}:{site.port})",)


async def test_a_job_cannot_use_what_another_command_was_allowed(watching, begin, run, serve, project):
    site, driver = serve(), await begin()
    driver.answers = ["once", None]
    fetch = f"setsid -w curl -fs http://a.test:{site.port}"
    await run(driver, f"until [ -e go ]; do sleep 0.02; done; {fetch}/job; touch done", background=True)
    await run(driver, f"{fetch}/mine; touch go; until [ -e done ]; do sleep 0.02; done")
    mine, jobs = driver.events(Approval)
    assert [mine.call_id, jobs.call_id] == [result.call_id for result in driver.events(ToolResult)][::-1]
    assert [path for path, _ in site.seen] == ["/mine"]


async def test_a_kept_connection_cannot_carry_a_request_to_another_host(begin, run, serve):
    site, driver = serve(), await begin(attended=False, permissions={"allow": ["host(a.test)"]})
    result = await run(driver, f"curl -s http://a.test:{site.port}/1 http://b.test:{site.port}/2")
    assert [path for path, _ in site.seen] == ["/1"] and "host(b.test)" in result


async def test_bodies_pass_whole(begin, run, serve, project):
    site, driver = serve(), await begin(mode="autonomous")
    (project / "data").write_bytes(bytes(range(256)) * 12_000)
    for options in ("", "-H 'Transfer-Encoding: chunked'", "-p"):
        post = (
            f"curl -sS {options} --data-binary @data http://a.test:{site.port}/ -o back && cmp data back && echo same"
        )
        assert await run(driver, post) == "same"


HALF_CLOSE = """
import os, socket, sys
client = socket.create_connection(("127.0.0.1", int(os.environ["HTTP_PROXY"].rpartition(":")[2])))
client.sendall(f"GET {sys.argv[1]} HTTP/1.1\\r\\n\\r\\n".encode())
client.shutdown(socket.SHUT_WR)
print(client.makefile().read())
"""


async def test_a_client_that_half_closes_gets_its_response(watching, begin, run, serve, project):
    class AnswersAfterTheEnd(Handler):
        def do_GET(self):
            self.rfile.read()
            super().do_GET()

    site, driver = serve(handler=AnswersAfterTheEnd), await begin(mode="autonomous")
    (project / "client.py").write_text(HALF_CLOSE)
    assert HELLO in await run(driver, f"python3 client.py http://a.test:{site.port}/")


async def test_a_client_that_is_gone_frees_its_connection_to_a_silent_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client, (accepted, _) = socket.create_connection(listener.getsockname()), listener.accept()
    server, silent = socket.socketpair()
    with accepted, server, silent:
        relaying = asyncio.create_task(asyncio.to_thread(relay.join, accepted, server))
        client.shutdown(socket.SHUT_WR)
        assert await asyncio.to_thread(silent.recv, 1) == b""
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # so that closing resets it
        client.close()
        await relaying


MANY_TUNNELS = """
import os, socket, sys
tunnels = []
for _ in range(600):
    tunnels.append(socket.create_connection(("127.0.0.1", int(os.environ["HTTP_PROXY"].rpartition(":")[2]))))
    tunnels[-1].sendall(f"CONNECT {sys.argv[1]} HTTP/1.1\\r\\n\\r\\n".encode())
    if " 200 " not in (status := tunnels[-1].makefile().readline()):
        break
print(len(tunnels) - 1, "before", status)
"""


async def test_connections_beyond_the_limit_are_refused_until_others_close(begin, run, serve, project):
    site, driver = serve(), await begin(mode="autonomous")
    (project / "client.py").write_text(MANY_TUNNELS)
    result = await run(driver, f"python3 client.py a.test:{site.port}")
    assert 50 < int(result.split()[0]) <= 512 and " 503 " in result and "connections at once" in result
    assert HELLO in await run(driver, f"curl -s --retry 9 http://a.test:{site.port}/")


async def test_a_command_that_only_reads_has_no_network(box, serve):
    site = serve()
    await box.run("curl -s http://starts.test/")
    result = await box.fails(f"curl -fsS -x 127.0.0.1:61080 http://a.test:{site.port}/", read_only=True)
    assert "403" in result and not site.seen


async def test_the_question_goes_with_its_command(begin, run):
    driver = await begin()
    result = await run(driver, "curl -s -m 1 http://a.test/")
    assert "before the user had answered" in result and driver.events(Settled)


async def test_one_answer_allows_the_users_registries(begin, run, serve, home):
    site = serve()
    (home / ".npmrc").write_text(f"registry=http://a.test:{site.port}/\n@x:registry=http://b.test:{site.port}/\n")
    driver = await begin()
    driver.answers = ["once", None]
    await run(driver, "; ".join(f"curl -fs http://{name}.test:{site.port}/{name}" for name in "abc"))
    assert [asked.rules for asked in driver.events(Approval)] == [("host(@registries)",), ("host(c.test)",)]
    assert [path for path, _ in site.seen] == ["/a", "/b"]


class UsersProxy(Handler):
    def do_CONNECT(self):
        self.server.seen.append((self.path, dict(self.headers)))
        with socket.create_connection((PUBLIC, int(self.path.rpartition(":")[2]))) as server:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            relay.join(self.connection, server)
        self.close_connection = True


async def test_the_users_proxy_is_used_and_its_password_kept(begin, run, serve, monkeypatch):
    site, theirs = serve(), serve("127.0.0.1", UsersProxy)
    for name in ("http_proxy", "HTTPS_PROXY"):
        monkeypatch.setenv(name, f"http://ada:p%40ssword@127.0.0.1:{theirs.port}")
    monkeypatch.setenv("NO_PROXY", "localhost,127.0.0.1, .direct.test")
    driver = await begin(mode="autonomous")
    far, near = f"only.far:{site.port}", f"a.direct.test:{site.port}"
    result = await run(driver, f"curl -s http://{far}/1; curl -sp http://{far}/2; curl -s http://{near}/3; env")
    assert result.count(HELLO) == 3 and "ada" not in result and str(theirs.port) not in result
    login = "Basic " + base64.b64encode(b"ada:p@ssword").decode()
    assert [(path, it["Proxy-Authorization"]) for path, it in theirs.seen] == [(f"http://{far}/1", login), (far, login)]
    assert [path for path, _ in site.seen] == ["/2", "/3"]


async def test_the_users_proxy_gets_only_unambiguous_requests(begin, run, serve, monkeypatch):
    theirs = serve("127.0.0.1", UsersProxy)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{theirs.port}")
    driver = await begin(mode="autonomous")
    malformed = ["-H 'Transfer-Encoding : chunked'", "-H $'Note: a\\rb'", "-X $'GET\\tmore'"]
    result = await run(driver, "; ".join(f"curl -s {options} http://a.test/bad" for options in malformed))
    assert result.count("cannot read that") == 3
    both_lengths = "curl -s -m 20 -H 'Transfer-Encoding: chunked' -H 'Content-Length: 2' -d body http://a.test/both"
    assert await run(driver, both_lengths) == "body"
    await run(driver, "curl -s http://http/page")  # this host's name also occurs earlier in the URL
    assert [path for path, _ in theirs.seen] == ["http://a.test/both", "http://http/page"]


@pytest.mark.parametrize(
    ("no_proxy", "host", "direct"),
    [
        *[(it, "a.b.test", True) for it in ("*", "b.test", ".b.test", "*.B.test", "x, b.test:443")],
        *[(it, "ab.test", False) for it in ("", "b.test", "ab.test:80", "10.0.0.0/8")],
        ("10.0.0.0/8", "10.1.2.3", True),
    ],
)
def test_no_proxy(no_proxy, host, direct):
    assert (UpstreamProxy.choose({"ALL_PROXY": "socks5://p", "no_proxy": no_proxy}, host, 443, False) is None) == direct


async def test_the_users_socks_proxy(serve):
    site, received = serve(), []

    def socks(client):
        for reply in (b"\5\2", b"\1\0", b"\5\0\0\1" + bytes(6)):
            received.append(client.recv(100))
            client.sendall(reply)
        client.sendall(b"through")

    listener = socket.create_server(("127.0.0.1", 0))
    theirs = relay.ThreadedServer(listener, socks)
    upstream = UpstreamProxy.choose(
        {"ALL_PROXY": f"socks5://a:b@127.0.0.1:{listener.getsockname()[1]}"}, "x", 22, False
    )
    with await asyncio.to_thread(upstream.tunnel, "far", 22) as tunnel:
        assert await asyncio.to_thread(tunnel.recv, 100) == b"through"
    theirs.close()
    assert received == [b"\5\2\0\2", b"\1\1a\1b", b"\5\1\0\3\3far\0\x16"] and not site.seen


async def test_a_port_of_the_hosts_loopback_asks_on_first_use(begin, run, serve):
    site, driver = serve("127.0.0.1"), await begin(mode="autonomous")
    driver.answers = [None, "session"]
    assert "outside the sandbox" in await run(driver, fetch := f"curl -fs http://localhost:{site.port}/")
    assert not site.seen and HELLO in await run(driver, fetch)
    assert HELLO in await run(driver, f"{fetch} --noproxy ''")
    assert [asked.rules for asked in driver.events(Approval)] == [(f"host(127.0.0.1:{site.port})",)] * 2


@pytest.mark.parametrize("name", ["localhost", "127.0.0.1"])
async def test_a_rule_opens_one_port_of_the_hosts_loopback(watching, begin, run, serve, name):
    site, other = serve("127.0.0.1"), serve("127.0.0.1")
    driver = await begin(attended=False, permissions={"allow": [f"host({name}:{site.port})"]})
    await run(driver, f"curl -s localhost:{site.port}/1 127.0.0.1:{site.port}/2 localhost:{other.port}")
    assert len(site.seen) == 2 and not other.seen


@pytest.mark.skipif(not shutil.which("mvn"), reason="needs Maven")
async def test_maven_uses_the_proxy(begin, server, serve, project):
    site, driver = serve(), await begin(mode="autonomous")
    names = "<modelVersion>4.0.0</modelVersion><groupId>g</groupId><version>1</version>"
    site.pages["/g/p/1/p-1.pom"] = (
        f"<project>{names}<artifactId>p</artifactId><packaging>pom</packaging></project>".encode()
    )
    (project / "settings.xml").write_text("<settings/>")
    (project / "pom.xml").write_text(
        f"<project>{names}<artifactId>a</artifactId>"
        "<parent><groupId>g</groupId><artifactId>p</artifactId><version>1</version></parent><repositories><repository>"
        f"<id>central</id><url>http://a.test:{site.port}/</url></repository></repositories></project>"
    )
    command = "mvn -B -gs settings.xml -s settings.xml -Dmaven.repo.local=m2 validate"
    server.script(Say("", Call("bash", command=command)), Say("done"))
    await driver.turn()
    assert "BUILD SUCCESS" in driver.events(ToolResult)[-1].content
