"""Helpers for asyncio: running blocking work, waiting on descriptors, and a timeout that allows for Ctrl+Z."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
_LATE_SECONDS = 0.25  # a timer that fires later than this shows that the process was suspended


async def run_to_completion(work: Callable[[], T]) -> T:
    """Run it in a thread. A cancellation waits for it, so that it never goes on after its checkpoint or cleanup."""
    task = asyncio.ensure_future(asyncio.to_thread(work))
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.wait([task])


async def cancel_all(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Returns when all have ended.

    It repeats the cancellation, because Python 3.11's `wait_for` loses one that arrives together with the result.
    The Redis client sends each command through `wait_for`.
    """
    pending = set(tasks)
    while pending:
        for task in pending:
            task.cancel()
        _, pending = await asyncio.wait(pending, timeout=1)


@contextlib.asynccontextmanager
async def running_timeout(
    seconds: float | None, is_paused: Callable[[], object] = bool
) -> AsyncIterator[asyncio.Timeout]:
    """Like `asyncio.timeout`, but it starts again if astrid was not running when the time ran out, or `is_paused`.

    During Ctrl+Z, the program may have finished, or been blocked on a pipe that nobody read.
    """
    loop = asyncio.get_running_loop()
    handle: asyncio.TimerHandle | None = None

    def start_timer(seconds: float) -> None:
        nonlocal handle
        handle = loop.call_later(seconds, on_timer, seconds, loop.time() + seconds)

    def on_timer(seconds: float, due: float) -> None:
        if loop.time() - due > _LATE_SECONDS or is_paused():
            start_timer(seconds)
        elif not timer.expired():
            timer.reschedule(0)

    async with asyncio.timeout(None) as timer:
        if seconds is not None:
            start_timer(seconds)
        try:
            yield timer
        finally:
            if handle:
                handle.cancel()


async def call_function(function: Callable[..., Any], /, *arguments: object, **keywords: object) -> Any:
    """A plain function runs in a thread, as it may block."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments, **keywords)
    value = await asyncio.to_thread(function, *arguments, **keywords)
    return await value if inspect.isawaitable(value) else value


async def any_readable(descriptors: Sequence[int]) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    for descriptor in descriptors:
        loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        for descriptor in descriptors:
            loop.remove_reader(descriptor)
