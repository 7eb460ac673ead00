"""What went wrong with one attempt, whether another is worthwhile, and what to tell the user."""

import re
from collections.abc import Mapping
from typing import Self

import msgspec

from astrid.protocol.errors import ContextOverflowError, ProviderError, ProviderSetupError
from astrid.protocol.text import printable
from astrid.providers.presets import Endpoint
from astrid.providers.resets import limit_reset, retry_after

_OVERFLOW = (
    r"prompt is too long|input is too long|context_length_exceeded|maximum context length|request_too_large"
    r"|exceeds? (the )?(available |model's )?context|exceeds the maximum number of tokens|greater than the context"
    r"|model takes at most"
)
_OUT_OF_CREDIT = (
    r"insufficient_quota|insufficient (balance|credits)|spend(ing)?[ _]limit|credit balance|usage limits|billing_"
    r"|sharing_usage_limit_exceeded"
)
_WRONG_KEY = r"api[ _-]key (is )?not valid|(valid|incorrect)[ _]api[ _-]key"
_NO_MODEL = r"model_not_found|not a valid model|invalid model|unknown model|model not exist|model identifier is invalid"
_POLICY = r"(bio|cyber|content|usage)_policy|policy_violation|content_filter|moderation"
# An error inside a stream has no status of its own.
_STATUSES = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
}
_GATEWAY_TIMEOUTS = (504, 524)  # the model behind the gateway may have worked on
_UNREACHABLE_RETRIES = 2
_SHORT_WAIT_SECONDS = 60  # a longer one is for the agent to decide on


class UnavailableError(ProviderError):
    """The request is sound, but this model cannot serve it now. Another may, and so may this one if `temporary`."""

    def __init__(
        self, message: str, reason: str, temporary: bool = False, seconds: float = 0, rate_limited: bool = False
    ) -> None:
        super().__init__(message)
        self.reason = reason  # the message without its advice
        self.temporary, self.rate_limited = temporary, rate_limited
        self.seconds = seconds  # before another request is worthwhile


class RequestFailure(Exception):
    """One attempt failed. A status of 0 means that the server gave none."""

    def __init__(self, message: str, status: int = 0, code: str = "", headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.message, self.status, self.code, self.headers = message, status, code, headers or {}
        self.may_be_billed = True  # even without output, unless the server rejected the request
        self.had_output = False  # the reply had begun, so the server is up

    @classmethod
    def from_body(cls, body: object, status: int = 0, headers: Mapping[str, str] | None = None) -> Self:
        """From an error response or event, in any of the shapes that servers use."""
        if isinstance(body, bytes):
            try:
                body = msgspec.json.decode(body)
            except ValueError:
                body = bytes(body).decode(errors="replace")
        if isinstance(body, list) and body:
            body = body[0]
        error = (body.get("error") or body) if isinstance(body, dict) else body
        if not isinstance(error, dict):
            failure = cls(str(error or "no reason given"), status, "", headers)
        else:
            kind, code = str(error.get("type")), error.get("code")
            status = status or (code if isinstance(code, int) else _STATUSES.get(kind) or _STATUSES.get(str(code), 0))
            message = str(error.get("message") or error.get("detail") or code or "no reason given")
            if isinstance(metadata := error.get("metadata"), dict):
                message += _upstream_cause(metadata["raw"]) if metadata.get("raw") else ""
                if isinstance(echoed := metadata.get("headers"), dict):
                    headers = {**{name.lower(): str(value) for name, value in echoed.items()}, **(headers or {})}
            if not status and re.search(_POLICY, f"{kind} {code}"):
                status = 400
            failure = cls(message, status, f"{kind} {code} {error.get('details', '')}", headers)
        failure.may_be_billed = status in _GATEWAY_TIMEOUTS
        return failure

    def matches(self, pattern: str) -> bool:
        return bool(re.search(pattern, f"{self.code} {self.message}", re.IGNORECASE))

    @property
    def overflowed(self) -> bool:
        return self.status == 413 or (self.status != 429 and self.matches(_OVERFLOW))

    @property
    def refuses_key(self) -> bool:
        return (self.status in (401, 403) or self.matches(_WRONG_KEY)) and not self.matches(_OUT_OF_CREDIT)

    @property
    def out_of_credit(self) -> bool:
        return self.status == 402 or self.matches(_OUT_OF_CREDIT)

    @property
    def affordable_tokens(self) -> int | None:
        """OpenRouter refuses a request whose longest possible reply would cost more than the credit that is left."""
        found = re.search(r"can only afford (\d{1,9})", self.message) if self.status == 402 else None
        return int(found[1]) if found else None

    @property
    def asked_seconds(self) -> float | None:
        """How long the server said to wait."""
        asked = retry_after(self.headers)
        return limit_reset(self.headers) if asked is None and self.status == 429 else asked

    @property
    def is_long_rate_limit(self) -> bool:
        return self.status == 429 and (self.asked_seconds or 0) > _SHORT_WAIT_SECONDS

    @property
    def is_transient(self) -> bool:
        advice = self.headers.get("x-should-retry")
        transient = advice == "true" or self.status in (0, 408, 409, 429) or self.status >= 500
        return transient and not (advice == "false" or self.overflowed or self.out_of_credit)

    @property
    def is_outage(self) -> bool:
        """Whether the service is at fault. One that sets a rate limit and says when to come back is working."""
        return bool(self.retries(1)) and not (self.status == 429 and self.asked_seconds is not None)

    def summary(self, key: str) -> str:
        """The server's message as one short printable line, without the key."""
        message = self.message.replace(key, "[key]") if len(key) > 3 else self.message
        text = printable(" ".join(message[:2000].split()))[:300].rstrip(".")
        return f"{text} (HTTP {self.status})" if self.status else text

    def retries(self, allowed: int) -> int:
        """How many retries a failure of this kind deserves."""
        return allowed if self.is_transient and self.delay(1) <= _SHORT_WAIT_SECONDS else 0

    def delay(self, attempt: int) -> float:
        return backoff(attempt) if (asked := self.asked_seconds) is None else asked

    def explain(self, endpoint: Endpoint, key: str, has_answered: bool = False) -> ProviderError:
        """`has_answered` says that this model has worked, so that its address and settings are right."""
        name, detail, asked = endpoint.name, self.summary(key), self.asked_seconds or 0
        if self.overflowed:
            return ContextOverflowError(f"The conversation no longer fits the model: {detail}.")
        if self.is_long_rate_limit:
            reason = f"{name} has reached a rate limit: {detail}"
            advice = f"Try again later, in {asked / 60:,.0f} min, or change the model."
            return UnavailableError(f"{reason}. {advice}", reason, True, asked, rate_limited=True)
        if self.out_of_credit:
            reason = f"The {name} account has reached a limit: {detail}"
            return UnavailableError(f"{reason}. Raise it, or change the model.", reason)
        if self.status == 400 and self.matches("anthropic-workspace-id"):
            return ProviderSetupError(
                f"{name} needs the workspace that this key should use: {detail}. Under [providers.{name}] in "
                'config.toml, set headers = { anthropic-workspace-id = "wrkspc_..." }.'
            )
        if self.refuses_key:
            return ProviderSetupError(f"{name} refused the key: {detail}. {_key_advice(endpoint)}")
        if self.status == 404 or self.matches(_NO_MODEL):
            return ProviderSetupError(
                f"{name} does not know that model or address: {detail}. Check its name, and the base URL."
            )
        if 300 <= self.status < 400:
            return ProviderSetupError(f"{name} has moved: {detail}. Check providers.{name}.base_url.")
        if 400 <= self.status < 500 and self.status not in (408, 409, 429):
            return ProviderError(f"{name} rejected the request: {detail}. Try another model, or a new session.")
        reason = f"{name} failed: {detail}"
        message = f"{reason}. Try again later, or change the model."
        if not self.is_transient:
            return ProviderError(message)
        # Replies that keep breaking off are paid for each time, so they get their retries and no more.
        temporary = (has_answered or asked > _SHORT_WAIT_SECONDS) and not self.had_output
        return UnavailableError(message, reason, temporary, asked)


class OversizedResponse(RequestFailure):
    """A response over the size limit. A retry would only cost as much again."""

    @property
    def is_transient(self) -> bool:
        return False


class UnreachableServer(RequestFailure):
    """No connection was made. Until a server has answered, that is most often a wrong address."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.may_be_billed = False

    @property
    def is_outage(self) -> bool:
        """The breaker spares a struggling server, and this attempt never reached one."""
        return False

    def retries(self, allowed: int) -> int:
        return min(allowed, _UNREACHABLE_RETRIES)

    def delay(self, attempt: int) -> float:
        return backoff(attempt) / 2

    def explain(self, endpoint: Endpoint, key: str, has_answered: bool = False) -> ProviderError:
        reason = f"Cannot reach {endpoint.name} at {endpoint.address}: {self.summary(key)}"
        advice = "Check that the server is running, and the base URL, network and proxy."
        if self.matches("mismatch"):
            advice = "Its certificate is for another name. Use that name in the base URL."
        elif self.matches("certificate"):
            advice = "If your network has its own certificate authority, set SSL_CERT_FILE to a PEM file that holds it."
        return UnavailableError(f"{reason}. {advice}", reason, has_answered)


def _key_advice(endpoint: Endpoint) -> str:
    if endpoint.owner:
        return f"Check {endpoint.key_variables[0]}, which holds the key of the agent {endpoint.owner}."
    if endpoint.needs_key and not endpoint.key_variables:
        return f"Run `astrid login {endpoint.full_name}`."
    if endpoint.sdk:
        return "Check your credentials, and that they may use this model."
    if endpoint.key_variables:
        return f"Check {endpoint.key_variables[0]}, or unset it and run `astrid login`."
    return f"Name the variable that holds its key in providers.{endpoint.name}.api_key_env."


def backoff(attempt: int) -> float:
    """Half a second, doubling to 30. The jitter keeps agents that failed together from coming back together."""
    import random

    return min(0.5 * 2.0 ** min(attempt - 1, 6), 30) * random.uniform(0.75, 1)


def _upstream_cause(raw: object) -> str:
    """OpenRouter says only "Provider returned error", and passes on that provider's own response beside it."""
    return f": {RequestFailure.from_body(raw.encode(errors='replace') if isinstance(raw, str) else raw).message}"
