"""Sends requests through a vendor's SDK, where a key is not enough to sign in.

It holds every use of the internals of anthropic and openai, which is why those have upper bounds.
"""

import importlib
import os
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from astrid.protocol.errors import AstridError, ProviderSetupError
from astrid.providers.failures import RequestFailure
from astrid.providers.httpx_client import CONNECTION_ERRORS, connection_failure, open_client
from astrid.providers.keys import headers_from_environment
from astrid.providers.presets import Endpoint
from astrid.providers.transport import joined_headers
from astrid.providers.wire import Json

_AZURE_VERSION = "2025-04-01-preview"


class SdkTransport:
    """A vendor's own client. Creating one imports the SDK, which takes seconds: do it off the event loop."""

    def __init__(self, endpoint: Endpoint, key: str, stall_seconds: float, headers: dict[str, str]) -> None:
        self._endpoint, self._key, self._headers = endpoint, key, headers
        self._library: Any = importlib.import_module("anthropic" if endpoint.api == "anthropic" else "openai")
        http = open_client(endpoint, stall_seconds)
        # Anthropic's SDK would send the headers from the environment to any server.
        defaults = dict.fromkeys(headers_from_environment() if endpoint.api == "anthropic" else (), self._library.omit)
        with self._translate_errors():
            self._client = self._open(
                http_client=http, timeout=http.timeout, max_retries=0, default_headers=defaults | headers
            )

    def _open(self, **options: Any) -> Any:
        library, key = self._library, self._key or None
        options["base_url"] = self._endpoint.base_url or None
        match self._endpoint.sdk:
            case "bedrock":
                return library.AsyncAnthropicBedrock(api_key=key, **options)
            case "vertex":
                return library.AsyncAnthropicVertex(access_token=key, **options)
            case "azure":
                version = os.environ.get("OPENAI_API_VERSION") or _AZURE_VERSION
                return library.AsyncAzureOpenAI(api_key=key, api_version=version, **options)
        return library.AsyncAnthropic(**options)  # with a profile

    async def events(self, path: str, body: bytes, headers: dict[str, str]) -> AsyncGenerator[Json]:
        request = msgspec.json.decode(body)  # the cloud clients route on the body
        if self._endpoint.sdk in ("bedrock", "vertex"):  # a breakpoint on a block works on every platform
            request["messages"][-1]["content"][-1]["cache_control"] = request.pop("cache_control")
        with self._translate_errors():
            stream = await self._client.post(
                path,
                body=request,
                options={"headers": joined_headers(self._headers, headers)},
                cast_to=object,
                stream=True,
                stream_cls=self._library.AsyncStream[object],
            )
            async with stream:
                async for event in stream:
                    yield event

    async def get(self, path: str) -> Any:
        with self._translate_errors():
            return await self._client.get(path, cast_to=object)

    async def aclose(self) -> None:
        await self._client.close()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        library, name = self._library, self._endpoint.name
        try:
            yield
        except library.APIStatusError as error:
            status = 0 if error.response.is_success else error.status_code
            raise RequestFailure.from_body(error.body, status, error.response.headers) from error
        except library.APIConnectionError as error:
            raise connection_failure(error.__cause__ or error) from error
        except library.APIError as error:
            raise RequestFailure.from_body(error.body or error.message) from error
        except CONNECTION_ERRORS as error:
            raise connection_failure(error) from error
        except AstridError:
            raise
        except Exception as error:  # the credential libraries share no base class
            if isinstance(error, ImportError) or isinstance(error.__cause__, ImportError):
                advice = f"Install astrid again from its clone, as '.[{name}]'."
                raise ProviderSetupError(f"{name} needs more packages. {advice}") from error
            detail = RequestFailure(str(error)).summary(self._key)
            raise ProviderSetupError(f"Cannot use {name}: {detail}. Check its credentials and settings.") from error
