"""Gives one command the use of the user's credentials until it ends: tokens in its environment, and an SSH agent."""

import base64
import contextlib
import os
import pwd
import re
import shlex
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from astrid.guard.repository import add_settings
from astrid.guard.sandbox.part import SandboxContext
from astrid.guard.sandbox.plan import SandboxPlan, SandboxRequest
from astrid.plugins.home_folder.scrub import scrub
from astrid.plugins.network.credentials import UserPrograms, ssh_options
from astrid.plugins.network.namespace import SandboxNamespace, session_of
from astrid.plugins.network.registries import registry_login
from astrid.plugins.network.relay import ThreadedServer
from astrid.plugins.network.wire import read_exactly
from astrid.protocol.effects import Credential
from astrid.protocol.errors import ToolError
from astrid.util.files import write_atomically

_GIT_HELPER = """!f() { [ "$1" != get ] || printf 'username=%s\\npassword=%s\\n' "$LOGIN_USER" "$LOGIN_SECRET"; }; f"""
_SOL_LOCAL, _LOCAL_PEERPID = 0, 2  # of macOS
_SAFE_SSH_OPTIONS = """user port hostname hostkeyalias stricthostkeychecking hostkeyalgorithms pubkeyacceptedalgorithms
    kexalgorithms ciphers macs compression connecttimeout serveraliveinterval serveralivecountmax""".split()  # noqa: SIM905
# ssh's ProxyCommand. It is written in bash, as netcat may not be installed.
_TUNNEL_SCRIPT = r"""#!/usr/bin/env bash
exec 3<>/dev/tcp/127.0.0.1/%d || exit
[[ $1 = *:* ]] && set -- "[$1]" "$2"
printf 'CONNECT %%s:%%s HTTP/1.1\r\n\r\n' "$1" "$2" >&3
read -r _ status _ <&3
while read -r line <&3 && [ "$line" != $'\r' ]; do :; done
[ "$status" = 200 ] || { cat <&3 >&2; exit 1; }
cat <&3 2>/dev/null &
exec cat >&3 2>/dev/null
"""
# The agent ends with the shell's standard input, which closes however astrid ends.
_AGENT_SCRIPT = '"$0" -D -a "$1" </dev/null & exec >&-; read -r _; kill $!; wait'
# Message types of the SSH agent protocol (draft-miller-ssh-agent).
_FAILURE, _LIST, _KEYS, _SIGN, _SIGNATURE, _EXTENSION = b"\5", b"\13", b"\14", b"\15", b"\16", b"\33"
_USERAUTH_REQUEST = b"\62"
_MAX_MESSAGE_BYTES = 256 * 1024


class InjectedCredentials:
    """The files, variables, agents and namespace that hold one command's credentials. All but `serve_agent` blocks."""

    def __init__(self, context: SandboxContext, plan: SandboxPlan, request: SandboxRequest, proxy_port: int) -> None:
        self.plan, self.request = plan, request
        self.secrets: list[str] = []
        self.namespace: SandboxNamespace | None = None
        self._user, self._proxy_port = UserPrograms(context), proxy_port
        self._cwd = request.cwd or context.workspace
        self._agents: list[str] = []
        self._agent_socket: socket.socket | None = None
        self._cleanup = contextlib.ExitStack()

    def open(self, parent: Path, enter: tuple[str, ...]) -> None:
        """`enter` is the command prefix that enters the sandbox's user namespace, if any. Raises `ToolError`."""
        try:
            parent.mkdir(0o700, parents=True, exist_ok=True)
            self._folder = self._new_folder(parent)
            self.plan.rights[str(self._folder)] = "read"
            if enter:  # a network namespace of its own keeps other commands from connecting to this one
                self.namespace = SandboxNamespace(enter, new=True)
                self._cleanup.callback(self.namespace.close)
                self.plan.network_namespace = self.namespace.bring_up()
            adders = {"ssh": self._add_ssh, "gh": self._add_gh, "git": self._add_git, "registry": self._add_registry}
            for credential in self.request.credentials:
                if credential.kind in adders:  # signing needs nothing inside the sandbox
                    adders[credential.kind](credential)
        except (OSError, ValueError, ToolError) as error:
            self.close()
            if isinstance(error, ToolError):
                raise
            raise ToolError(f"Nothing ran, as the credential could not be supplied: {error}.") from error

    def serve_agent(self, session: int) -> ThreadedServer | None:
        """Serve only this process session, since other commands can find the socket in a sandbox without mounts."""

        def serve(client: socket.socket) -> None:
            if session_of(_peer_pid(client), [session]):
                _serve_agent(self._agents, client)

        return ThreadedServer(self._agent_socket, serve) if self._agent_socket else None

    def close(self) -> None:
        self._cleanup.close()

    def _new_folder(self, parent: Path | str) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="astrid-", dir=parent)).resolve()
        self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder

    def _add_ssh(self, credential: Credential) -> None:
        if self._agent_socket:
            return
        user, plan = self._user, self.plan
        host, _, port = credential.hosts[0].rpartition(":")
        options = ssh_options(user, credential.source, int(port))
        if "proxyjump" in options or "proxycommand" in options:
            raise ToolError(
                f'Nothing ran. The user\'s ssh settings reach {host} by a proxy of their own. Use access "full".'
            )
        own_command = user.environment.get("GIT_SSH_COMMAND") or user.git_settings(self._cwd).get("core.sshcommand", "")
        chosen = [it.strip("\"'") for it in re.findall(r"""\s-i\s*("[^"]+"|'[^']+'|\S+)""", own_command)]
        if chosen:
            options |= {"identityfile": chosen, "identitiesonly": ["yes"]}
        keys = self._existing(options.get("identityfile", []))
        self._write_ssh_files(credential.source, host.strip("[]"), port, options, keys)

        setting = options.get("identityagent", ["SSH_AUTH_SOCK"])[0]
        is_variable = setting == "SSH_AUTH_SOCK" or setting.startswith("$")
        agent = user.environment.get(setting.lstrip("$"), "") if is_variable else self._expand_home(setting)
        self._agents = [agent] if os.path.isabs(agent) else []
        self._start_agent([key for key in keys if not key.endswith(".pub")])

        shown = self._new_folder("/tmp")  # a socket's path must be short, and the session's folder need not be
        self._cleanup.callback(_remove_if_empty, os.path.join(plan.temp, shown.name))  # its mount point
        self._agent_socket = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
        self._agent_socket.bind(f"{shown}/agent")
        self._agent_socket.listen()
        plan.rights[str(shown)] = "read"
        plan.variables |= {
            "GIT_SSH_COMMAND": shlex.quote(f"{self._folder}/bin/ssh"),
            "GIT_SSH_VARIANT": "ssh",
            "SSH_AUTH_SOCK": f"{shown}/agent",
            "PATH": os.pathsep.join([f"{self._folder}/bin", plan.variables.get("PATH", os.defpath)]),
        }

    def _write_ssh_files(
        self, alias: str, host: str, port: str, options: dict[str, list[str]], keys: list[str]
    ) -> None:
        """Write ssh's settings, the public keys, the host's key, and the wrapper scripts that use them."""
        user, folder = self._user, self._folder
        lines = [f"Host {alias} {host}", *(f"{it} {options[it][0]}" for it in _SAFE_SSH_OPTIONS if it in options)]
        public = [key if key.endswith(".pub") else f"{key}.pub" for key in keys]
        for number, file in enumerate(filter(os.path.isfile, public)):  # they decide which account a server sees
            shutil.copyfile(file, folder / f"key{number}.pub")
            lines.append(f'IdentityFile "{folder}/key{number}.pub"')
        if keys and all(map(os.path.isfile, public)) and options.get("identitiesonly") == ["yes"]:
            lines.append("IdentitiesOnly yes")
        lines += ["Host *", f"ProxyCommand {shlex.quote(f'{folder}/tunnel')} %h %p", "BatchMode yes", "CheckHostIP no"]
        lines += [f'UserKnownHostsFile "{folder}/known_hosts"', "UpdateHostKeys no", "IdentityFile none"]
        (folder / "config").write_text("\n".join(lines) + "\n")

        name = options.get("hostkeyalias", [host if port == "22" else f"[{host}]:{port}"])[0]
        files = self._existing(options.get("userknownhostsfile", [""])[0].split())
        known = [user.output("ssh-keygen", "-F", name, "-f", file) + "\n" for file in files]
        (folder / "known_hosts").write_text("".join(known))

        write_atomically(folder / "tunnel", (_TUNNEL_SCRIPT % self._proxy_port).encode(), 0o700)
        for program in ("ssh", "scp", "sftp"):
            if real := user.program(program):
                words = shlex.join([real, "-F", f"{folder}/config"])
                write_atomically(folder / "bin" / program, os.fsencode(f'#!/bin/sh\nexec {words} "$@"\n'), 0o700)

    def _existing(self, ssh_paths: list[str]) -> list[str]:
        return list(filter(os.path.isfile, map(self._expand_home, ssh_paths)))

    def _expand_home(self, path: str) -> str:
        """ssh takes the home folder from the system's list of users, and astrid from $HOME."""
        with contextlib.suppress(KeyError):
            path = re.sub(rf"^{re.escape(pwd.getpwuid(os.getuid()).pw_dir)}(?=/\.ssh/)", "~", path)
        return self._user.expand(re.sub(r"^(%d|\$HOME|\$\{HOME\})/", "~/", path))

    def _start_agent(self, keys: list[str]) -> None:
        """Start an agent for key files, so that they need not enter the sandbox. It skips keys with a passphrase."""
        if not (keys and (program := self._user.program("ssh-agent"))):
            return
        place = str(self._new_folder("/tmp") / "keys")
        argv, pipe = ["/bin/sh", "-c", _AGENT_SCRIPT, program, place], subprocess.PIPE
        agent = subprocess.Popen(
            argv, cwd="/", env={}, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
        )
        self._cleanup.callback(agent.communicate)
        assert agent.stdout
        agent.stdout.readline()  # it is listening
        for key in keys:
            self._user.run(["ssh-add", "-q", key], SSH_AUTH_SOCK=place)
        self._agents.append(place)

    def _add_gh(self, credential: Credential) -> None:
        if not (token := self._user.gh_token(credential.place)):
            raise ToolError(
                f"Nothing ran, as gh is not logged in to {credential.place}. The user can run `gh auth login`."
            )
        self.plan.variables |= {"GH_TOKEN": token, "GH_ENTERPRISE_TOKEN": token, "GH_HOST": credential.place}
        self.plan.variables["GH_NO_UPDATE_NOTIFIER"] = "1"
        self._set_git_login(f"https://{credential.place}", "x-access-token", token)

    def _add_git(self, credential: Credential) -> None:
        if not (login := self._user.git_login(credential.source)):
            raise ToolError(f"Nothing ran, as git has no stored login for {credential.place}.")
        self._set_git_login(f"{credential.source.partition(':')[0]}://{credential.place}", *login)

    def _set_git_login(self, url: str, name: str, password: str) -> None:
        self.plan.variables |= {"LOGIN_USER": name, "LOGIN_SECRET": password}
        add_settings(self.plan.variables, [(f"credential.{url}.helper", _GIT_HELPER)])
        self.secrets += [password, base64.b64encode(os.fsencode(f"{name}:{password}")).decode()]

    def _add_registry(self, credential: Credential) -> None:
        user, variables = self._user, self.plan.variables
        if not (login := registry_login(credential.place, user.home, user.environment)):
            raise ToolError(f"Nothing ran, as the user's settings hold no login for {credential.place}.")
        scheme, _, value = login.authorization.partition(" ")
        if scheme not in ("Basic", "Bearer") or login.file.endswith((".xml", "credentials.toml")):
            raise ToolError('Nothing ran. A login for Cargo or Maven cannot be supplied, so this needs access "full".')
        self.secrets += [login.secret, value]
        # A project's settings often refer to the variable that holds the token.
        variables |= {name: text for name, text in user.environment.items() if text == login.secret}
        names = [name for name in variables if name.lower() == "npm_config_userconfig"] or ["NPM_CONFIG_USERCONFIG"]
        own = Path(user.environment.get(names[0]) or f"{user.home}/.npmrc")
        line = f"\n//{credential.place}/:{'_auth' if scheme == 'Basic' else '_authToken'}={value}\n"
        (self._folder / "npmrc").write_bytes(scrub(own.read_bytes() if own.is_file() else b"", "npmrc") + line.encode())
        variables |= dict.fromkeys(names, f"{self._folder}/npmrc")
        if scheme == "Bearer":
            variables["YARN_NPM_AUTH_TOKEN"] = value
            return
        name, _, password = base64.b64decode(value).partition(b":")
        host = credential.place.partition(":")[0].encode()
        (self._folder / "netrc").write_bytes(b"machine %b login %b password %b\n" % (host, name, password))
        variables["NETRC"] = f"{self._folder}/netrc"


def _peer_pid(client: socket.socket) -> int:
    is_linux = sys.platform == "linux"
    level, option = (socket.SOL_SOCKET, socket.SO_PEERCRED) if is_linux else (_SOL_LOCAL, _LOCAL_PEERPID)
    return int(struct.unpack_from("i", client.getsockopt(level, option, 12))[0])


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)


def _serve_agent(agents: Sequence[str], client: socket.socket) -> None:
    """A filter in front of the user's SSH agents. It lists keys and signs logins, and refuses all other requests."""
    with contextlib.ExitStack() as connections:
        reached = []
        for path in agents:
            with contextlib.suppress(OSError):
                (agent := connections.enter_context(socket.socket(socket.AF_UNIX))).connect(path)
                reached.append(agent)
        while True:
            _send(client, _answer(_receive(client), reached))


def _answer(request: bytes, agents: Sequence[socket.socket]) -> bytes:
    kind, (first, rest) = request[:1], _split(request[1:])
    if kind == _LIST:
        lists = [reply for agent in agents if (reply := _ask(agent, request)).startswith(_KEYS)]
        return _KEYS + sum(int.from_bytes(it[1:5]) for it in lists).to_bytes(4) + b"".join(it[5:] for it in lists)
    # The data for a login is the session's id followed by a userauth request. That of a commit or a file is not.
    if kind == _SIGN and _split(_split(rest)[0])[1].startswith(_USERAUTH_REQUEST):
        return next((it for agent in agents if (it := _ask(agent, request)).startswith(_SIGNATURE)), _FAILURE)
    if kind == _EXTENSION and first == b"session-bind@openssh.com":  # for keys that are limited to some hosts
        return max([_ask(agent, request) for agent in agents], default=_FAILURE)
    return _FAILURE


def _ask(agent: socket.socket, request: bytes) -> bytes:
    _send(agent, request)
    return _receive(agent)


def _receive(connection: socket.socket) -> bytes:
    if (length := int.from_bytes(read_exactly(connection, 4))) > _MAX_MESSAGE_BYTES:
        raise ConnectionError("the message is too long")
    return read_exactly(connection, length)


def _send(connection: socket.socket, message: bytes) -> None:
    connection.sendall(len(message).to_bytes(4) + message)


def _split(data: bytes) -> tuple[bytes, bytes]:
    """Split a length-prefixed string from what follows it."""
    end = 4 + int.from_bytes(data[:4])
    return data[4:end], data[end:]
