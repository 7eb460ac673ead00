"""One model at one provider: connecting, the retry loop, and the price of a reply."""

import asyncio
import copy
import math
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast
from weakref import WeakKeyDictionary

from msgspec import Struct
from msgspec.structs import replace

from astrid.config.settings import Api, Settings
from astrid.protocol.errors import AstridError, ContextOverflowError
from astrid.protocol.events import Delta, Retrying
from astrid.protocol.messages import History, Reply, ToolCall, Usage
from astrid.providers.anthropic_messages import MessagesSearchWire, MessagesWire
from astrid.providers.breaker import BreakerAttempt, breaker_for
from astrid.providers.catalogue import CatalogueEntry, look_up_model
from astrid.providers.failures import OversizedResponse, RequestFailure, UnavailableError, UnreachableServer
from astrid.providers.keys import custom_headers, read_key, secret_headers
from astrid.providers.openai_chat import ChatWire
from astrid.providers.openai_responses import PlanWire, ResponsesSearchWire, ResponsesWire
from astrid.providers.presets import Endpoint
from astrid.providers.transport import HttpTransport
from astrid.providers.wire import EncodedHistory, Json, ReplyReader, SearchWire, Wire

if TYPE_CHECKING:
    from astrid.providers.chatgpt import Tokens
    from astrid.providers.sdk_transport import SdkTransport


_WIRES: dict[Api, type[Wire]] = {"anthropic": MessagesWire, "openai-responses": ResponsesWire, "openai-chat": ChatWire}
_SEARCH_WIRES: dict[tuple[str, Api], type[SearchWire]] = {
    ("anthropic", "anthropic"): MessagesSearchWire,
    ("openai", "openai-responses"): ResponsesSearchWire,
}
CallListener = Callable[[ToolCall], None]
_ASSUMED_WINDOW = 8192
_WORKABLE_WINDOW = 16_384  # below this, a few reads fill it
_LEAST_OUTPUT_TOKENS = 1024
_STALLS_WITHOUT_OUTPUT = 6  # keep-alives may stand in for output for this many times `stall_seconds`
# Output between two budget checks: about 300 tokens. A shorter reply always finishes, as its input is already paid for.
_CHECK_BYTES = 1024
_DRAIN_SECONDS = 0.25
_REPLY_CHARACTERS = 32 * 1024 * 1024  # storing and sending a reply takes several copies of it


class UsageMeter(Protocol):
    """Tracks what a request costs, whether or not it produces a reply."""

    def estimate(self, reported: Usage, written_bytes: int) -> Usage:
        """The provider's partial counts, filled in from the request and from how much has streamed."""

    async def check(self, so_far: Usage) -> None:
        """Called before each retry and as a reply streams. Raises `BudgetError` to stop the request."""

    async def charge(self, usage: Usage, cause: BaseException) -> None:
        """An attempt that the provider may bill has ended without a reply."""


class ModelFacts(Struct, frozen=True):
    context_window: int | None
    priced: bool
    note: str = ""  # something that the user should be told


class Model:
    def __init__(self, endpoint: Endpoint, model_id: str, settings: Settings, home: Path) -> None:
        self.name = f"{endpoint.full_name}/{model_id}"
        self.paid = bool(endpoint.vendor) or not endpoint.on_this_machine
        self.effort = settings.effort
        self._endpoint, self._model_id, self._limits, self._home = endpoint, model_id, settings.limits, home
        self.on_secrets: Callable[[list[str]], None] = lambda _: None  # told of each key and token before it is used
        self._uses_plan = endpoint.name == "chatgpt"
        self._tokens: Tokens | None = None
        self._wire = (PlanWire if self._uses_plan else _WIRES[endpoint.api])(
            endpoint, model_id, settings.limits.output_tokens
        )
        self._encoded: WeakKeyDictionary[History, EncodedHistory] = WeakKeyDictionary()
        self._preparing: asyncio.Task[ModelFacts] | None = None
        self._transport: HttpTransport | SdkTransport | AstridError | None = None
        self._breaker = breaker_for(f"{endpoint.name} at {endpoint.address}", settings.breaker, endpoint.owner)
        self._entry, self._prices = CatalogueEntry(), settings.prices
        self._usd_per_token: float | None = None  # in the latest reply whose cost the server named
        self._key, self._settings = "", settings
        self._has_answered = False

    async def prepare(self) -> ModelFacts:
        """Do the slow part of connecting, once. A setup error is raised by `reply`, not here."""
        self._preparing = self._preparing or asyncio.create_task(self._prepare())
        return await asyncio.shield(self._preparing)

    async def reply(
        self,
        history: History,
        show: Callable[[Delta | Retrying], None],
        on_call: CallListener = lambda _: None,
        meter: UsageMeter | None = None,
        retries: int | None = None,
    ) -> Reply:
        """`on_call` gets each tool call as soon as its arguments are complete, even from an attempt that then fails.

        A caller that has its own plan for an outage gives `retries`. It is then not kept waiting by an open breaker.
        """
        facts = await self.prepare()
        transport = self._transport
        assert transport
        if isinstance(transport, AstridError):
            self._preparing = None  # the keyring may be unlocked by the next time
            raise transport
        started, attempt, breaker = time.monotonic(), 0, self._breaker
        refused = ""  # an access token. It is replaced once, as a second refusal has another cause
        while True:
            await self._renew_tokens(refused)
            if not (admitted := breaker.admit()):
                if breaker.state == "open":  # waiting on another call's probe costs no retry
                    attempt += 1
                await self._wait_for_breaker(attempt, show, retries is None)
                continue
            with admitted:
                try:
                    return await self._attempt(transport, history, facts, show, on_call, meter, started, admitted)
                except RequestFailure as failure:
                    for secret in secret_headers(self._settings):  # a gateway may repeat what it refused
                        failure.message = failure.message.replace(secret, "[header]")
                    if self._uses_plan and failure.status == 401 and not refused:
                        refused = self._key
                        continue
                    if self._afford(failure) or (failure.status in (400, 422) and self._adapt(failure, history)):
                        show(Retrying(failure.summary(self._key), attempt + 1, self._limits.retries, 0))
                        continue
                    if failure.is_outage:
                        admitted.failed(failure.summary(self._key))
                    self._has_answered |= failure.is_long_rate_limit or failure.had_output
                    attempt += 1
                    allowed = self._retries(failure, retries)
                    if attempt > allowed or (retries is not None and breaker.seconds_left):
                        raise failure.explain(self._endpoint, self._key, self._has_answered) from failure
                    reason = self._outage_message() if breaker.seconds_left else failure.summary(self._key)
                    delay = max(failure.delay(attempt), breaker.seconds_left)
                    show(Retrying(reason, attempt, allowed, delay))
            await asyncio.sleep(delay)
            if meter:
                await meter.check(Usage())

    def search_wire(self, output_tokens: int, max_searches: int) -> SearchWire | None:
        """None where the provider has no web search."""
        wire = _SEARCH_WIRES.get((self._endpoint.vendor, self._endpoint.api))
        return wire(self._endpoint, self._model_id, output_tokens, max_searches=max_searches) if wire else None

    async def reply_with_wire(self, wire: Wire, history: History, meter: UsageMeter) -> Reply:
        """A low-effort reply in another wire format, over the same connection and not shown to the user."""
        await self.prepare()
        clone = copy.copy(self)
        clone._wire, clone.effort = wire, "low"
        return await clone.reply(history, lambda _: None, meter=meter)

    async def _renew_tokens(self, refused: str) -> None:
        if not self._uses_plan:
            return
        from astrid.providers.chatgpt import current_tokens

        if not (self._tokens and self._tokens.is_fresh) or self._tokens.access == refused:
            self._tokens = await asyncio.to_thread(current_tokens, self._endpoint, self._home, refused)
            self.on_secrets([self._tokens.access, self._tokens.refresh])
        self._key = self._tokens.access

    def _retries(self, failure: RequestFailure, given: int | None) -> int:
        allowed = self._limits.retries if given is None or failure.had_output else given
        return allowed if self._has_answered and isinstance(failure, UnreachableServer) else failure.retries(allowed)

    async def _wait_for_breaker(self, attempt: int, show: Callable[[Retrying], None], patient: bool) -> None:
        retries, seconds = self._limits.retries, self._breaker.seconds_left
        if attempt > retries or (seconds and not patient):
            reason = self._outage_message()
            advice = f"Try again in {math.ceil(seconds)} s, or change the model."
            raise UnavailableError(f"{reason}. {advice}", reason, self._has_answered, seconds)
        show(Retrying(self._outage_message(), max(attempt, 1), retries, seconds))
        await self._breaker.wait()

    def _outage_message(self) -> str:
        return (
            f"{self._endpoint.name} is paused after {self._breaker.failures} failures in a row: {self._breaker.reason}"
        )

    def catalogue_entry(self) -> CatalogueEntry:
        """Its prices and window, without connecting. Call it off the event loop."""
        return look_up_model(self._endpoint, self._model_id, self._home, self._prices)

    async def has_price(self) -> bool:
        return bool(self._entry.tariffs or (await asyncio.to_thread(self.catalogue_entry)).tariffs)

    async def aclose(self) -> None:
        if preparing := self._preparing:
            preparing.cancel()
            await asyncio.wait([preparing])
        self._tokens = None
        transport, self._transport, self._preparing = self._transport, None, None
        if transport and not isinstance(transport, AstridError):
            await transport.aclose()

    async def _prepare(self) -> ModelFacts:
        endpoint = self._endpoint
        if self._transport is None or isinstance(self._transport, AstridError):
            self._transport = await asyncio.to_thread(self._open)
        window = endpoint.context_window or self._entry.context_window
        priced = bool(self._entry.tariffs)
        if not window and endpoint.may_tell_window and not isinstance(self._transport, AstridError):
            try:
                window = await cast("HttpTransport", self._transport).served_window(self._model_id)
            except UnreachableServer:
                self._preparing = None  # ask again once the server is up
                return ModelFacts(None, priced)
        self._wire.context_window = window
        if endpoint.name == "ollama" and window and window < _WORKABLE_WINDOW:
            note = (
                f"Ollama gives {self._model_id} a window of only {window:,} tokens, which a few reads fill. "
                "Restart it with OLLAMA_CONTEXT_LENGTH=65536, or raise the context length in its settings."
            )
            return ModelFacts(window, priced, note)
        if window or endpoint.vendor:
            return ModelFacts(window, priced)
        note = (
            f"{endpoint.name} did not say how large its context window is, so astrid assumes {_ASSUMED_WINDOW:,} "
            f"tokens. Set providers.{endpoint.name}.context_window to the real size."
        )
        return ModelFacts(_ASSUMED_WINDOW, priced, note)

    def _open(self) -> "HttpTransport | SdkTransport | AstridError":
        self._entry = self.catalogue_entry()
        try:
            self._key = "" if self._uses_plan else read_key(self._endpoint, self._home)
            if self._endpoint.vendor:  # a local server's key is often a plain word, such as its own name
                self.on_secrets([self._key])
            headers = custom_headers(self._endpoint, self._settings)
            if self._endpoint.sdk:
                from astrid.providers.sdk_transport import SdkTransport

                return SdkTransport(self._endpoint, self._key, self._limits.stall_seconds, headers)
            return HttpTransport(self._endpoint, self._key, self._limits.stall_seconds, headers)
        except AstridError as error:
            return error

    async def _attempt(
        self,
        transport: "HttpTransport | SdkTransport",
        history: History,
        facts: ModelFacts,
        show: Callable[[Delta], None],
        on_call: CallListener,
        meter: UsageMeter | None,
        started: float,
        admitted: BreakerAttempt,
    ) -> Reply:
        if history not in self._encoded:
            self._encoded[history] = EncodedHistory(self._wire, history.prefix)
        encoded = self._encoded[history]
        body = encoded.body(history, self.effort)
        self._refuse_truncation(encoded.min_tokens, facts)

        def on_delta(delta: Delta) -> None:
            admitted.answering()
            show(delta)

        reader = self._wire.reader(self._endpoint.name, on_delta, encoded.call_ids)
        try:
            token = {"authorization": f"Bearer {self._key}"} if self._uses_plan else {}
            events = transport.events(self._wire.path, body, self._wire.headers() | token)
            reply = await self._read(events, reader, on_call, meter, started)
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, RequestFailure):
                error.had_output = bool(reader.written_bytes)
            if meter and (reader.written_bytes or reader.usage.tokens or _may_be_billed(error)):
                await meter.charge(self._usage(reader, meter), error)
            raise
        admitted.succeeded()
        self._has_answered = True
        return reply

    async def _read(
        self,
        events: AsyncGenerator[Json],
        reader: ReplyReader,
        on_call: CallListener,
        meter: UsageMeter | None,
        started: float,
    ) -> Reply:
        next_check, patience = _CHECK_BYTES, _STALLS_WITHOUT_OUTPUT * self._limits.stall_seconds
        try:
            async with aclosing(events), asyncio.timeout(patience) as deadline:
                async for event in events:
                    written = reader.written_bytes
                    reader.read(event)
                    if reader.written_bytes > written and not deadline.expired():
                        deadline.reschedule(asyncio.get_running_loop().time() + patience)
                    while reader.completed_calls:
                        on_call(reader.completed_calls.pop(0))
                    if reader.closed:
                        await _drain(events)
                        break
                    if meter and reader.written_bytes >= next_check and reader.finish is None:
                        next_check = reader.written_bytes + _CHECK_BYTES
                        await meter.check(self._usage(reader, meter))
            if reader.finish is None:
                raise RequestFailure("the stream ended before the reply did")
            reply = reader.reply(reader.finish, self._usage(reader, meter), time.monotonic() - started)
        except TimeoutError:
            raise RequestFailure(f"the server sent only keep-alives for {patience:g} s") from None
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
            raise RequestFailure(f"the stream is not in the {self._endpoint.api} format ({error!r})") from error
        if len(reply.native) > _REPLY_CHARACTERS:
            raise OversizedResponse(f"the reply is too large, at over {_REPLY_CHARACTERS:,} characters")
        return reply

    def _refuse_truncation(self, tokens: int, facts: ModelFacts) -> None:
        """A self-hosted server may silently drop the start of a long prompt. A guessed window limits only Ollama."""
        name, window = self._endpoint.name, facts.context_window
        if window and tokens > window and not self._endpoint.vendor and (name == "ollama" or not facts.note):
            raise ContextOverflowError(
                f"The conversation has over {tokens:,} tokens, and {self.name} holds {window:,}."
            )

    def _afford(self, failure: RequestFailure) -> bool:
        """Ask for no more output than the credit covers, with room to spare so that the next request passes too."""
        tokens = (failure.affordable_tokens or 0) * 3 // 4
        if affordable := _LEAST_OUTPUT_TOKENS <= tokens < self._wire.output_tokens:
            self._wire.output_tokens = tokens
        return affordable

    def _adapt(self, failure: RequestFailure, history: History) -> bool:
        """Leave out what this model turns out not to accept, so that it cannot spoil every later request."""
        return self._wire.adapt(failure.message) or self._encoded[history].adapt(f"{failure.code} {failure.message}")

    def _usage(self, reader: ReplyReader, meter: UsageMeter | None) -> Usage:
        """What an attempt has used so far, with its price."""
        usage = reader.usage
        if meter and not (reader.usage_is_final and usage.input_tokens):
            usage = meter.estimate(usage, reader.written_bytes)
        if not usage.tokens:
            return usage
        if usage.cost_usd is not None and reader.usage_is_final:  # the server named the cost
            self._usd_per_token = usage.cost_usd / usage.tokens
            return usage
        cost = self._entry.cost(usage, datetime.now(UTC))
        if cost is None and usage.estimated and self._usd_per_token is not None:
            cost = usage.tokens * self._usd_per_token
        return usage if cost is None else replace(usage, cost_usd=cost)


def _may_be_billed(error: BaseException) -> bool:
    """For an attempt with no output. The provider may bill the input of a request that was cancelled."""
    return error.may_be_billed if isinstance(error, RequestFailure) else isinstance(error, asyncio.CancelledError)


async def _drain(events: AsyncGenerator[Json]) -> None:
    """Read to the end of a finished response, so that its connection can carry the next."""
    with suppress(TimeoutError, RequestFailure, TypeError, ValueError, RecursionError):
        async with asyncio.timeout(_DRAIN_SECONDS):
            async for _ in events:
                pass
