"""Authorizes each connection that a sandboxed command opens, and makes those that are allowed."""

import asyncio
import concurrent.futures
import contextlib
import os
import socket
import time
from collections.abc import Coroutine, Set
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from astrid.guard.patterns import is_listed
from astrid.guard.sandbox.part import Execution, SandboxContext
from astrid.plugins.network import proxy
from astrid.plugins.network.credentials import SIGNING, UserPrograms, sign
from astrid.plugins.network.monitor import ConnectCall
from astrid.plugins.network.namespace import PROXY_PORT, Address, NetworkNamespace
from astrid.plugins.network.ports import NamespacePorts
from astrid.plugins.network.registries import registry_hosts
from astrid.plugins.network.relay import join
from astrid.plugins.network.upstream import CONNECT_SECONDS, UpstreamProxy
from astrid.plugins.network.wire import HttpHead, read_exactly
from astrid.protocol.effects import Reach, authority, canonical, is_public, known_addresses
from astrid.protocol.errors import AstridError, ToolError

T = TypeVar("T")
_DNS_CACHE_SECONDS = 60
_MAX_SIGNED_BYTES = 16 * 1024 * 1024
_MAX_PENDING_HOSTS = 200  # that one command may have waiting for approval
_MAX_UNMONITORED = 256  # commands are remembered after they end, as they may have left a program running


class HostApprovals:
    """The hosts that one command may reach. The gate is asked once per host, however many connections wait for it."""

    def __init__(self, context: SandboxContext) -> None:
        self._context, self._rules = context, context.rules
        self._answers: dict[Reach, asyncio.Task[str]] = {}  # each returns the reason for a refusal, or ""
        self._rules_at_refusal: dict[Reach, int] = {}  # the number of allow rules at the time of the refusal
        self._registries_approved: set[bool] = set()  # values of `reach.private`, as the two kinds are approved apart
        self._signing: asyncio.Task[None] | None = None
        self._registry_lock = asyncio.Lock()

    async def authorize(self, execution: Execution, reach: Reach) -> None:
        """Raises `ToolError`."""
        # Tools try 127.0.0.1 and ::1 in turn, and the user should be asked only once.
        key = replace(reach, address="") if reach.host == "localhost" else reach
        if key in self._rules_at_refusal and self._is_newly_allowed(key, reach):
            del self._answers[key], self._rules_at_refusal[key]
        if key not in self._answers:
            if sum(not answer.done() for answer in self._answers.values()) >= _MAX_PENDING_HOSTS:
                raise ToolError("The sandbox refused a connection, as too many hosts are waiting for approval.")
            self._answers[key] = asyncio.create_task(self._ask(execution, key, reach))
        await asyncio.wait([answer := self._answers[key]])
        if refusal := _unanswered(reach) if answer.cancelled() else answer.result():
            raise ToolError(refusal)

    async def authorize_signing(self, execution: Execution) -> None:
        """Raises `ToolError`."""
        request = execution.launch.request
        if SIGNING not in request.credentials:
            title = f"sign a commit or tag, for: {request.command}"
            self._signing = self._signing or asyncio.create_task(execution.authorize(title, SIGNING))
            await self._signing

    async def cancel_pending(self, execution: Execution) -> None:
        """Cancel the pending approvals of a command that has ended."""
        if self._signing:
            self._signing.cancel()
        if pending := {reach: task for reach, task in self._answers.items() if not task.done()}:
            for reach, task in pending.items():
                task.cancel()
                del self._answers[reach]
                execution.note(_unanswered(reach))
            await asyncio.wait(pending.values())

    def _is_newly_allowed(self, key: Reach, reach: Reach) -> bool:
        """Whether a rule that was added since the refusal allows it. This matters to background jobs and daemons."""
        count, self._rules_at_refusal[key] = self._rules_at_refusal[key], len(self._rules().allow)
        return count != self._rules_at_refusal[key] and self._has_rule(reach)

    def _has_rule(self, reach: Reach) -> bool:
        return any(rule.host and rule.host.allows(reach) for rule in self._rules().allow)

    async def _ask(self, execution: Execution, key: Reach, reach: Reach) -> str:
        context, request = self._context, execution.launch.request
        place = authority(reach.host, None if reach.port == 443 else reach.port)
        title = f"connect to {place}, for: {request.command}" if request.command else f"connect to {place}"
        try:
            if hosts := request.credential_hosts:
                if not is_listed(reach, hosts):
                    raise ToolError(f"With a credential it reaches only {', '.join(hosts)}. Run the rest separately.")
                await execution.authorize(title, replace(reach, approved=True))
            elif is_listed(reach, await asyncio.to_thread(registry_hosts, context.user_home, context.environment)):
                await self._ask_for_registry(execution, title, replace(reach, registry=True))
            else:
                await execution.authorize(title, reach)
        except (ToolError, AstridError) as error:
            self._rules_at_refusal[key] = len(self._rules().allow)
            where = " (a server of the user's, outside the sandbox)" if reach.host == "localhost" else ""
            return f"The sandbox did not connect to {place}{where}. {error}"
        return ""

    async def _ask_for_registry(self, execution: Execution, title: str, reach: Reach) -> None:
        """If the user approves one package registry for this command, that covers its other registries too."""
        async with self._registry_lock:
            by_rule = self._has_rule(reach)
            await execution.authorize(title, replace(reach, approved=reach.private in self._registries_approved))
            if not by_rule:
                self._registries_approved.add(reach.private)


async def resolve(host: str) -> list[str]:
    """The addresses of a host, or none if it cannot be resolved."""
    with contextlib.suppress(OSError):
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        return list(dict.fromkeys(canonical(str(address[0])) for *_, address in found))
    return []


class ConnectionRouter:
    """Serves one sandbox. Its coroutines run on the event loop, and `_serve*` and `_dial*` in a connection's thread."""

    def __init__(self, context: SandboxContext, running: Set[Execution]) -> None:
        self._context, self._running = context, running
        self._unmonitored: dict[int, Execution] = {}  # by process session
        self._loop = asyncio.get_running_loop()
        self._host = NetworkNamespace()
        self._ports: dict[NetworkNamespace, NamespacePorts] = {}
        self._approvals = WeakKeyDictionary[Execution, HostApprovals]()
        self._lookups: dict[str, tuple[float, asyncio.Task[list[str]]]] = {}

    def ports_of(self, namespace: NetworkNamespace | None) -> NamespacePorts:
        """None stands for the host's namespace."""
        namespace = namespace or self._host
        if namespace not in self._ports:
            self._ports[namespace] = NamespacePorts(namespace, self._host, self._unmonitored, self._running)
        return self._ports[namespace]

    async def connecting(
        self, ports: NamespacePorts, execution: Execution, call: ConnectCall, listener: socket.socket | None
    ) -> bool:
        """Whether a paused `connect` may go on. `listener` is the proxy's socket, if that is on the host."""
        place = call.address, call.port
        try:
            if place == ("127.0.0.1", listener.getsockname()[1] if listener else PROXY_PORT):
                await ports.open_proxy(listener, partial(self._serve, ports))
                ports.expect(call.inode, execution, call.port)
                return True
            if await asyncio.to_thread(ports.has_own_server, place):
                return True
            if not self._host.find(place):
                return False
            await self._authorize_loopback(execution, place)
        except OSError as error:
            execution.note(_proxy_failure(error))
            return False
        except ToolError:
            return False
        if not ports.is_host:
            ports.expect(call.inode, execution, call.port)
            await ports.forward(place, execution, partial(self._serve_forwarded, ports, place))
        return True

    async def prepare_unmonitored(
        self, ports: NamespacePorts, execution: Execution, allowed: list[Address], listener: socket.socket | None
    ) -> None:
        """Open the proxy and the `allowed` loopback ports now, as no monitor will report the command's connections."""
        self._unmonitored[execution.pid] = execution
        if len(self._unmonitored) > _MAX_UNMONITORED:
            del self._unmonitored[next(pid for pid, old in self._unmonitored.items() if old not in self._running)]
        try:
            await ports.open_proxy(listener, partial(self._serve, ports))
        except OSError as error:
            execution.note(_proxy_failure(error))
        for place in allowed if not ports.is_host else ():
            await ports.forward(place, execution, partial(self._serve_forwarded, ports, place))

    async def ended(self, execution: Execution, namespace: NetworkNamespace | None) -> None:
        ports = self.ports_of(namespace)
        ports.release(execution)
        if approvals := self._approvals.get(execution):
            await approvals.cancel_pending(execution)
        await ports.ended(execution)

    async def close_namespace(self, namespace: NetworkNamespace) -> None:
        await self.ports_of(namespace).close()
        del self._ports[namespace]

    async def close(self) -> None:
        for execution, approvals in list(self._approvals.items()):
            await approvals.cancel_pending(execution)
        for namespace in list(self._ports):
            await self.close_namespace(namespace)
        for _, lookup in self._lookups.values():
            lookup.cancel()
        self._host.close()

    def _serve_forwarded(self, ports: NamespacePorts, place: Address, client: socket.socket) -> None:
        if execution := ports.owner(client):
            with contextlib.suppress(ToolError):  # the refusal has been noted, and returning closes the connection
                self._wait_for(self._authorize_loopback(execution, place))
                with self._host.connect(*place) as server:
                    join(client, server)

    async def _authorize_loopback(self, execution: Execution, place: Address) -> None:
        """Any command may reach the session's own servers without approval, unless it holds a credential."""
        listener = self._host.find(place)
        is_ours = listener and any(ports.is_ours(listener.inode) for ports in self._ports.values())
        if not is_ours or execution.launch.request.credential_hosts:
            await self._authorize(execution, Reach("localhost", place[1], place[0]))

    async def _authorize(self, execution: Execution, reach: Reach) -> None:
        try:
            await self._approvals_of(execution).authorize(execution, reach)
        except ToolError as error:
            self._note(execution, str(error))
            raise

    async def _authorize_signing(self, execution: Execution) -> None:
        if execution not in self._running:
            raise ToolError("Only a command that is still running can have something signed.")
        await self._approvals_of(execution).authorize_signing(execution)

    def _approvals_of(self, execution: Execution) -> HostApprovals:
        return self._approvals.setdefault(execution, HostApprovals(self._context))

    def _note(self, execution: Execution, text: str) -> None:
        """Add a note to the command's result, or to those of all running commands if it has ended.

        A daemon that it left behind, such as Gradle's, is probably working for one of them.
        """
        for each in [execution] if execution in self._running else self._running:
            each.note(text)

    def _note_from_thread(self, execution: Execution, text: str) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            self._loop.call_soon_threadsafe(self._note, execution, text)

    def _serve(self, ports: NamespacePorts, client: socket.socket) -> None:
        execution = ports.owner(client)

        def dial(host: str, port: int, plain: bool) -> tuple[socket.socket, UpstreamProxy | None]:
            if not execution:
                raise ToolError("This connection is not from a command that may use the network.")
            try:
                return self._dial(ports, execution, host, port, plain)
            except OSError as error:
                text = f"astrid's proxy could not connect to {authority(host, port)}: {error.strerror or error}."
                self._note_from_thread(execution, text)
                raise ConnectionError(text) from error

        client.settimeout(CONNECT_SECONDS)
        if client.recv(1, socket.MSG_PEEK) == b"\5":
            proxy.serve_socks(client, dial)
        elif (head := HttpHead.read(client)).start.startswith("POST /sign ") and execution:
            self._sign(execution, client, head)
        else:
            proxy.serve_http(client, head, dial)

    def _sign(self, execution: Execution, client: socket.socket, head: HttpHead) -> None:
        length = head.get("content-length")
        payload = read_exactly(client, min(int(length), _MAX_SIGNED_BYTES) if length.isdecimal() else 0)
        cwd = execution.launch.request.cwd or self._context.workspace
        key = os.fsdecode(head.get("key").encode("latin-1"))
        try:
            if len(payload) == _MAX_SIGNED_BYTES:
                raise ToolError("It is too large.")
            self._wait_for(self._authorize_signing(execution))
            signature = sign(UserPrograms(self._context), cwd, head.get("program"), key, payload)
        except ToolError as error:
            self._note_from_thread(execution, f"Nothing was signed. {error}")
            proxy.respond(client, "403 Not signed", f"{error}\n".encode(errors="replace"))
        else:
            proxy.respond(client, "200 OK", signature)

    def _dial(
        self, ports: NamespacePorts, execution: Execution, host: str, port: int, plain: bool
    ) -> tuple[socket.socket, UpstreamProxy | None]:
        """Authorize the name before resolving it, since a DNS query can leak data, and then each private address."""
        known = known_addresses(host)
        if known and all(address == "::1" or address.startswith("127.") for address in known):
            return self._dial_loopback(ports, execution, [(address, port) for address in known]), None
        if not known:
            self._wait_for(self._authorize(execution, Reach(host, port)))
        upstream = UpstreamProxy.choose(self._context.environment, host, port, plain)
        addresses = list(known) or self._wait_for(self._resolve_cached(host))
        failure: OSError = ConnectionError("no such host")
        for address in addresses:
            if known or not is_public(address):
                self._wait_for(self._authorize(execution, Reach(host, port, address)))
            if upstream:
                continue
            try:
                return self._host.connect(address, port, CONNECT_SECONDS / min(len(addresses), 4)), None
            except OSError as error:
                failure = error
        if not upstream:
            raise failure
        # The user's proxy is given the name: it may be alone in knowing the address, and its own rules go by name.
        if plain and upstream.speaks_http:
            return upstream.connect(), upstream
        return upstream.tunnel(host, port), None

    def _dial_loopback(self, ports: NamespacePorts, execution: Execution, places: list[Address]) -> socket.socket:
        """For a tool that sends even localhost to its proxy. The sandbox's own servers come first."""
        for place in places:
            if place[1] != PROXY_PORT and ports.has_own_server(place):
                return ports.namespace.connect(*place)
        place = next((place for place in places if self._host.find(place)), places[0])
        self._wait_for(self._authorize_loopback(execution, place))
        return self._host.connect(*place)

    async def _resolve_cached(self, host: str) -> list[str]:
        now = time.monotonic()
        self._lookups = {name: it for name, it in self._lookups.items() if it[0] > now}
        if host not in self._lookups:
            self._lookups[host] = now + _DNS_CACHE_SECONDS, asyncio.create_task(resolve(host))
        addresses = await asyncio.shield(self._lookups[host][1])
        if not addresses and host in self._lookups:  # cache a failure only briefly, as the network may come back
            self._lookups[host] = min(self._lookups[host][0], time.monotonic() + 1), self._lookups[host][1]
        return addresses

    def _wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the event loop, and block the connection's thread until it is done."""
        try:
            return asyncio.run_coroutine_threadsafe(work, self._loop).result()
        except (RuntimeError, concurrent.futures.CancelledError) as error:
            work.close()
            raise ConnectionAbortedError("the session has ended") from error


def _unanswered(reach: Reach) -> str:
    return f"The command ended before the user had answered whether it may connect to {reach.host}."


def _proxy_failure(error: OSError) -> str:
    return f'astrid\'s proxy could not start ({error.strerror or error}). To go online, use access "network".'
