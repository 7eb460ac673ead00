"""Real programs against servers on loopback, with keys and tokens that each test makes."""

import base64
import contextlib
import getpass
import json
import os
import shutil
import socket
import ssl
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest

from astrid.guard.rules import Rule
from astrid.plugins.network import relay
from astrid.protocol.events import Approval
from tests.plugins.network.conftest import PUBLIC, Handler
from tests.support.sandboxed import git, put

TOKEN = "plain-words-for-a-login"


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def call(*argv):
    return subprocess.run(argv, check=True, capture_output=True, text=True, stdin=subprocess.DEVNULL).stdout


def new_key(path):
    path.parent.mkdir(exist_ok=True)
    call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path)
    return Path(f"{path}.pub").read_text()


@pytest.fixture
def short_folder():
    """For sockets, whose paths are limited."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@pytest.fixture
def forge(tmp_path, home, project):
    """A repository behind sshd, which the user's settings know as `forge`. Gives it and the host's place."""
    if os.getuid() == 0 and not os.path.isdir("/run/sshd"):
        pytest.skip("as root, sshd needs /run/sshd")
    git(tmp_path, "init", "-q", "--bare", bare := tmp_path / "bare.git")
    public = new_key(home / ".ssh/work")
    # The account's own home folder is kept out of it.
    allowed = put(tmp_path / "allowed", f'environment="HOME={tmp_path}" {public}')
    host_key = new_key(tmp_path / "host/key")
    settings = f"HostKey {tmp_path}/host/key\nAuthorizedKeysFile {allowed}\nStrictModes no\nUsePAM no\n"
    config = put(
        tmp_path / "sshd", f"{settings}PermitUserEnvironment yes\nPermitUserRC no\nPasswordAuthentication no\n"
    )
    listener = socket.create_server((PUBLIC, 0))
    port = listener.getsockname()[1]

    def accept():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as client:
                    subprocess.run(["/usr/sbin/sshd", "-i", "-q", "-f", config], stdin=client, stdout=client)

    threading.Thread(target=accept, daemon=True).start()
    put(home / ".ssh/known_hosts", f"[git.test]:{port} {host_key}elsewhere.test {host_key}")
    put(
        home / ".ssh/config",
        f"Host forge\nHostName git.test\nPort {port}\nUser {getpass.getuser()}\nIdentityFile ~/.ssh/work\n",
    )
    git(project, "remote", "add", "origin", f"forge:{bare}")
    yield bare, f"git.test:{port}"
    relay.hang_up(listener)
    listener.close()


@needs("/usr/sbin/sshd", "ssh-agent")
async def test_one_approval_covers_a_push_its_host_and_its_key(watching, begin, run, forge, project):
    (bare, place), driver = forge, await begin()
    driver.answers = ["once"]
    result = await run(driver, "git push origin main", access="git")
    assert "main -> main" in result and git(bare, "rev-parse", "main") == git(project, "rev-parse", "origin/main")
    (asked,) = driver.events(Approval)
    assert f"credential(ssh:{place})" in asked.rules


@needs("/usr/sbin/sshd", "ssh-agent")
async def test_the_users_agent_only_logs_in_and_only_for_that_command(
    begin, run, forge, home, project, short_folder, monkeypatch, serve
):
    (_, place), site = forge, serve()
    argv = ["ssh-agent", "-D", "-a", short_folder / "agent"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as agent:
        try:
            agent.stdout.readline()
            monkeypatch.setenv("SSH_AUTH_SOCK", str(short_folder / "agent"))
            call("ssh-add", home / ".ssh/work")
            (home / ".ssh/work").unlink()
            driver = await begin(mode="autonomous", attended=False, permissions={"allow": [f"credential(ssh:{place})"]})
            put(
                project / "misuse",
                "ssh-add -D; ssh-add -L > key.pub; ssh-keygen -Y sign -n git -f key.pub README.md\n"
                f"echo $SSH_AUTH_SOCK > socket; curl -s http://a.test:{site.port}/",
            )
            result = await run(driver, "ssh forge echo logged in; bash misuse")
            assert "logged in" in result and f"reaches only {place}" in result and not site.seen
            assert "ED25519" in call("ssh-add", "-l") and not (project / "README.md.sig").exists()
            assert not os.path.exists((project / "socket").read_text().strip())
        finally:
            agent.terminate()


@needs("/usr/sbin/sshd")
@pytest.mark.parametrize("allow", [[], ["credential(ssh:*)", "bash", "host(*)"]])
async def test_autonomous_mode_and_wildcards_give_no_credential(begin, run, forge, allow):
    driver = await begin(mode="autonomous", attended=False, permissions={"allow": allow})
    assert f"--allow 'credential(ssh:{forge[1]})'" in await run(driver, "git push origin main", access="git")
    assert not git(forge[0], "branch")


@pytest.fixture(params=["openpgp", "ssh"])
def signing(request, home, project, short_folder, monkeypatch):
    settings = {"commit.gpgsign": "true", "gpg.format": request.param}
    if request.param == "ssh":
        signers = put(home / "signers", "test@example.com " + new_key(home / ".ssh/signing"))
        settings |= {"user.signingkey": "~/.ssh/signing", "gpg.ssh.allowedSignersFile": str(signers)}
    else:
        monkeypatch.setenv("GNUPGHOME", str(short_folder))
        call("gpg", "--batch", "--passphrase", "", "--quick-generate-key", "Test <test@example.com>", "ed25519")
    for setting in settings.items():
        git(project, "config", "--global", *setting)
    yield
    if request.param == "openpgp":
        call("gpgconf", "--homedir", short_folder, "--kill", "gpg-agent")


@needs("gpg", "ssh-keygen")
async def test_a_commit_is_signed_or_does_not_happen(signing, begin, run, project):
    driver = await begin(mode="autonomous")
    put(project / "release", "git commit --allow-empty -m three")
    driver.answers = ["once", None, "once"]
    await run(driver, "git commit --allow-empty -m 'twö 100%'", access="git")
    assert "Nothing was signed" in await run(driver, "sh release", access="git")
    await run(driver, "sh release", access="git")
    assert git(project, "log", "--format=%G? %s").splitlines() == ["G three", "G twö 100%", "N start"]
    assert [asked.rules for asked in driver.events(Approval)] == [("credential(signing)",)] * 3


class Private(Handler):
    def do_GET(self):
        if self.headers["authorization"]:
            return super().do_GET()
        self.send_response(401)
        self.send_header("www-authenticate", 'Basic realm="x"')
        self.send_header("content-length", "0")
        return self.end_headers()


@needs("npm")
async def test_a_private_npm_install(begin, run, serve, home, project, tmp_path):
    site = serve(handler=Private)
    place = f"npm.test:{site.port}"
    put(tmp_path / "package/package.json", '{"name": "inner", "version": "1.0.0"}')
    call("tar", "czf", tmp_path / "inner.tgz", "-C", tmp_path, "package")
    version = {"name": "inner", "version": "1.0.0", "dist": {"tarball": f"http://{place}/inner.tgz"}}
    site.pages["/inner"] = json.dumps({"name": "inner", "versions": {"1.0.0": version}}).encode()
    site.pages["/inner.tgz"] = (tmp_path / "inner.tgz").read_bytes()
    put(home / ".npmrc", f"registry=http://{place}/\n//{place}/:_authToken={TOKEN}\n//b.test/:_authToken=another-one\n")
    put(project / "package.json", "{}")
    put(project / "show", 'cat "$NPM_CONFIG_USERCONFIG"')
    driver = await begin()
    driver.answers = ["once"]
    result = await run(driver, "npm install inner --no-audit --no-update-notifier && sh show")
    assert (project / "node_modules/inner/package.json").exists(), result
    assert {headers["authorization"] for _, headers in site.seen} == {f"Bearer {TOKEN}"}
    assert "REDACTED" in result and TOKEN not in result and "another-one" not in result
    assert [asked.rules for asked in driver.events(Approval)] == [(f"credential(registry:{place})",)]


async def test_gits_stored_login_is_given_by_rule(begin, run, serve, home, project):
    site = serve(handler=Private)
    place = f"git.test:{site.port}"
    site.pages |= {"/r/info/refs?service=git-upload-pack": b"a" * 40 + b"\trefs/heads/theirs\n", "/r/HEAD": b""}
    put(home / ".git-credentials", f"http://ada:{TOKEN}@{place}\n")
    git(project, "config", "--global", "credential.helper", "store")
    driver = await begin(attended=False, permissions={"allow": [f"credential(git:{place})"]})
    assert "refs/heads/theirs" in await run(driver, f"git ls-remote http://{place}/r")
    assert site.seen[0][1]["Authorization"] == "Basic " + base64.b64encode(f"ada:{TOKEN}".encode()).decode()


@needs("gh", "openssl")
async def test_ghs_login(begin, run, serve, home, project, tmp_path, monkeypatch):
    key, certificate = tmp_path / "tls", project / "ca.crt"
    subject = ["-subj", "/CN=hub.test", "-addext", "subjectAltName=DNS:hub.test"]
    call("openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", *subject, "-keyout", key, "-out", certificate)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)

    class Hub(Handler):
        """As the user's proxy, it can stand in for port 443."""

        def do_CONNECT(self):
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            with contextlib.suppress(OSError), tls.wrap_socket(self.connection, server_side=True) as secure:
                Handler(secure, self.client_address, self.server)
            self.close_connection = True

    hub = serve("127.0.0.1", Hub)
    put(home / ".config/gh/hosts.yml", f"hub.test:\n  user: ada\n  oauth_token: {TOKEN}\n")
    git(project, "remote", "add", "origin", "https://hub.test/a/b")
    for name, value in {"HTTPS_PROXY": f"127.0.0.1:{hub.port}", "NO_PROXY": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    driver = await begin()
    driver.answers = ["once"]
    result = await run(driver, "SSL_CERT_FILE=ca.crt gh api user; echo; gh auth token")
    assert "hello from outside" in result and "REDACTED" in result and TOKEN not in result
    assert hub.seen[0][1]["Authorization"] == f"token {TOKEN}" and len(driver.events(Approval)) == 1


async def test_a_credential_that_cannot_be_supplied_says_why(begin, run):
    driver = await begin(permissions={"allow": ["credential(registry:a.test)"]})
    assert "must be ssh:HOST" in await run(driver, "make", credential="aws")
    assert "must be ssh:HOST" in await run(driver, "make", credential="ssh:-oProxyCommand=x")
    assert "no login for a.test" in await run(driver, "make", credential="registry:a.test")
    assert "Leave out" in await run(driver, "make", credential="gh", access="network")
    with pytest.raises(ValueError, match="signing, ssh:host"):
        Rule.parse("credential(github.com)")
