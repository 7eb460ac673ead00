"""Connects through the proxy that the user's environment names."""

import base64
import contextlib
import socket
import threading
from collections.abc import Mapping
from ipaddress import ip_address, ip_network
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from astrid.plugins.network.wire import HttpHead, read_exactly, read_socks_address
from astrid.protocol.effects import authority

_DEFAULT_PORTS = {"http": 80, "https": 443, "socks": 1080, "socks5": 1080, "socks5h": 1080}
CONNECT_SECONDS = 30


class UpstreamProxy(NamedTuple):
    """The user's own proxy, which astrid's proxy connects through. Its password never reaches a command."""

    scheme: str
    host: str
    port: int
    user: str
    password: str

    @classmethod
    def choose(cls, environment: Mapping[str, str], host: str, port: int, plain: bool) -> "UpstreamProxy | None":
        """The proxy that the user's environment selects for a host, if any. Raises `OSError` for a bad address.

        `plain` is set for an http:// request. All other traffic counts as https.
        """

        def setting(name: str) -> str:
            return (environment.get(name) or environment.get(name.upper(), "")).strip()

        name = next(filter(setting, ["http_proxy" if plain else "https_proxy", "all_proxy"]), None)
        if not name or any(_exempts(it, host, port) for it in setting("no_proxy").lower().replace(",", " ").split()):
            return None
        try:
            url = urlsplit(setting(name) if "://" in setting(name) else f"http://{setting(name)}")
            login = unquote(url.username or ""), unquote(url.password or "")
            default_port = _DEFAULT_PORTS[url.scheme]
            return cls(url.scheme, url.hostname or "localhost", url.port or default_port, *login)
        except (ValueError, KeyError):
            raise ConnectionError(f"{name.upper()} is not an http, https or socks5 address") from None

    @property
    def speaks_http(self) -> bool:
        return self.scheme.startswith("http")

    @property
    def login(self) -> list[tuple[str, str]]:
        token = base64.b64encode(f"{self.user}:{self.password}".encode()).decode()
        return [("Proxy-Authorization", f"Basic {token}")] if self.user else []

    def connect(self) -> socket.socket:
        try:
            connection = socket.create_connection((self.host, self.port), CONNECT_SECONDS)
            return _wrap_tls(connection, self.host) if self.scheme == "https" else connection
        except OSError as error:
            place = authority(self.host, self.port)
            raise ConnectionError(f"the user's proxy at {place}: {error.strerror or error}") from error

    def tunnel(self, host: str, port: int) -> socket.socket:
        with contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(self.connect())
            if self.speaks_http:
                place = authority(host, port)
                connection.sendall(bytes(HttpHead(f"CONNECT {place} HTTP/1.1", [("Host", place), *self.login])))
                if not (status := HttpHead.read(connection).status).startswith("2"):
                    raise ConnectionError(f"the user's proxy answered {status}")
            else:
                self._socks_handshake(connection, host, port)
            on_failure.pop_all()
            return connection

    def _socks_handshake(self, connection: socket.socket, host: str, port: int) -> None:
        connection.sendall(b"\5\2\0\2" if self.user else b"\5\1\0")
        if (method := read_exactly(connection, 2)[1]) == 2:  # RFC 1929
            connection.sendall(b"\1" + _length_prefixed(self.user) + _length_prefixed(self.password))
            method = read_exactly(connection, 2)[1]
        if method:
            raise ConnectionError("the user's proxy did not accept the login")
        connection.sendall(b"\5\1\0\3" + _length_prefixed(host) + port.to_bytes(2))
        if status := read_socks_address(connection)[0]:
            raise ConnectionError(f"the user's proxy answered with SOCKS error {status}")


def _length_prefixed(text: str) -> bytes:
    data = text.encode()[:255]
    return bytes([len(data)]) + data


def _exempts(entry: str, host: str, port: int) -> bool:
    """An entry of NO_PROXY is `*`, a network, or a domain with perhaps a port."""
    with contextlib.suppress(ValueError):
        return ip_address(host) in ip_network(entry.strip("[]"), strict=False)
    domain = entry.removesuffix(f":{port}").lstrip("*.").removesuffix(".")
    return entry == "*" or f".{host}".endswith(f".{domain}")


def _wrap_tls(connection: socket.socket, host: str) -> socket.socket:
    """Start TLS and return a plain socket for it, as a TLS socket cannot be shared by threads or be half closed."""
    import select
    import ssl

    secure = ssl.create_default_context().wrap_socket(connection, server_hostname=host)
    ours, theirs = socket.socketpair()

    def pump() -> None:
        poll = select.poll()
        for end in (secure, theirs):
            poll.register(end, select.POLLIN)
        with secure, theirs, contextlib.suppress(OSError):
            while True:
                source, target = (secure, theirs) if poll.poll()[0][0] == secure.fileno() else (theirs, secure)
                source.settimeout(0)
                try:
                    chunk = source.recv(65536)  # more than a TLS record holds, so nothing is left in its buffer
                except ssl.SSLWantReadError:
                    continue
                if not chunk:
                    return
                target.settimeout(None)
                target.sendall(chunk)

    threading.Thread(target=pump, daemon=True).start()
    return ours
