"""Hands an event to one hook, be that a command or a URL."""

import asyncio
import importlib
import os
import re
import tempfile
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import IO, NoReturn

from astrid.core.checkpoint import NO_CHECKPOINT, Checkpoint
from astrid.core.errors import AstridError, ToolError
from astrid.core.text import readable
from astrid.core.timeouts import running_timeout
from astrid.extensions.hooks.hook import Handler, Hook
from astrid.extensions.hooks.reply import read_verdict
from astrid.extensions.hooks.verdict import FloodError, HookError, Verdict
from astrid.tools.processes import Processes

ENDLESS = 100  # times the limit on output, at which a hook is stopped
_WRAPPER = 'read -r _ && exec "$@" <&{} 2>&{}'
# Where writes cannot be observed, only these hooks are worth two scans of the workspace each time.
_USUALLY_WRITE = ("PostToolUse", "Stop", "SubagentStop")
_LOOK_SECONDS = 0.05  # between looks at the size of its errors


class Handlers:
    def __init__(self, environment: Mapping[str, str], most_bytes: int) -> None:
        self._environment, self._most_bytes = environment, most_bytes
        self._processes = Processes()

    async def ask(self, hook: Hook, event: bytes, folder: Path, seconds: float, checkpoint: Checkpoint) -> Verdict:
        """Raises `HookError`."""
        try:
            async with running_timeout(seconds):
                if hook.handler.url:
                    return read_verdict(hook, 0, await self._post(hook.handler, event), "")
                return read_verdict(hook, *await self._run(hook, event, folder, checkpoint))
        except TimeoutError:
            raise HookError(f"took over {seconds:g} s. Raise its `timeout` if it needs longer") from None
        except (ToolError, AstridError, OSError, ValueError) as error:
            raise HookError(f"could not run: {error}") from error

    async def close(self) -> None:
        await self._processes.close()

    async def _run(self, hook: Hook, event: bytes, folder: Path, checkpoint: Checkpoint) -> tuple[int, str, str]:
        """Its input and errors are files, so that a hook which neglects either cannot stall."""
        argv, environment = ["bash", "-c", hook.handler.command], dict(self._environment)
        if hook.source.wrap:
            argv, environment = await hook.source.wrap(argv, environment)
        with await asyncio.to_thread(_file_of, event) as given, tempfile.TemporaryFile() as errors:
            observed = checkpoint if await checkpoint.can_observe(hook.handler.command) else NO_CHECKPOINT
            # It waits until it has been claimed, so that none of its writes is missed.
            waiting, go = os.pipe()
            with open(waiting, "rb", 0), open(go, "wb", 0) as starter:
                numbers = given.fileno(), errors.fileno()
                argv = ["bash", "-c", _WRAPPER.format(*numbers), "hook", *argv]
                process = await self._processes.spawn(argv, folder, environment, waiting, numbers, None, observed)
                async with self._processes.attend(process):
                    await checkpoint.claim(process.child, compare=hook.event in _USUALLY_WRITE)
                    starter.write(b"\n")
                    output = await self._watching(errors, asyncio.create_task(self._gathered(process.output())))
            errors.seek(0)
            return (
                process.code or 0,
                "" if process.code else self._within_limit(output),
                readable(errors.read(self._most_bytes)),
            )

    async def _post(self, handler: Handler, event: bytes) -> str:
        await asyncio.to_thread(importlib.import_module, "httpx2")  # slow, so off the loop
        import httpx2

        def fill(found: re.Match[str]) -> str:
            name = found[1] or found[2]
            return self._environment.get(name, "") if name in handler.allowed_env_vars else ""

        headers = {name: re.sub(r"\$(\w+)|\$\{(\w+)\}", fill, text).strip() for name, text in handler.headers.items()}
        headers["content-type"] = "application/json"
        client = await asyncio.to_thread(httpx2.AsyncClient, timeout=None, trust_env=handler.url.startswith("https"))
        try:
            async with client, client.stream("POST", handler.url, content=event, headers=headers) as response:
                if not response.is_success:
                    raise HookError(f"answered with status {response.status_code}")
                return self._within_limit(await self._gathered(response.aiter_bytes()))
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise HookError(f"could not be reached: {type(error).__name__}") from error

    async def _watching(self, errors: IO[bytes], output: asyncio.Task[bytes]) -> bytes:
        """Or endless errors would fill the disk."""
        try:
            while not output.done():
                await asyncio.wait([output], timeout=_LOOK_SECONDS)
                if os.fstat(errors.fileno()).st_size > ENDLESS * self._most_bytes:
                    self._refuse()
            return output.result()
        finally:
            output.cancel()
            await asyncio.gather(output, return_exceptions=True)

    async def _gathered(self, chunks: AsyncIterator[bytes]) -> bytes:
        """What is past the limit is read and dropped, so that a guard gets to its exit code."""
        data, total = bytearray(), 0
        async for chunk in chunks:
            if (total := total + len(chunk)) > ENDLESS * self._most_bytes:
                self._refuse()
            if len(data) <= self._most_bytes:
                data += chunk
        return bytes(data)

    def _within_limit(self, output: bytes) -> str:
        if len(output) > self._most_bytes:
            self._refuse()
        return readable(output)

    def _refuse(self) -> NoReturn:
        raise FloodError(f"wrote over {self._most_bytes:,} bytes (the setting hook_limits.output_bytes)")


def _file_of(data: bytes) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115 - the caller closes it
    file.write(data)
    file.seek(0)
    return file
