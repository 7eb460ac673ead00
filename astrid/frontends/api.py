"""The Python API: `async with` opens a session and `async for` follows it. `import astrid` gives these names."""

import asyncio
import concurrent.futures
import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from astrid.frontends.common import Answering, Asked, follow
from astrid.host.client import LocalHost
from astrid.protocol import requests
from astrid.protocol.effects import Mode
from astrid.protocol.errors import AstridError, ToolError, UsageError
from astrid.protocol.events import (
    MAIN,
    Answer,
    Approval,
    CallOutput,
    CallStarted,
    Delta,
    Entry,
    GoalResult,
    Outcome,
    Picked,
    Question,
    Receipt,
    Remark,
    Retrying,
    Spawned,
    Spent,
    Status,
    Stop,
)
from astrid.protocol.messages import Plan, Reply, ToolResult, Usage, UserMessage
from astrid.protocol.requests import Client, SessionOptions, TurnResult, checked_prompt
from astrid.protocol.text import valid_throughout
from astrid.protocol.updates import SessionState, Snapshot, Update
from astrid.util.tasks import call_function

__all__ = [
    "MAIN", "Answer", "Approval", "AstridError", "CallOutput", "CallStarted", "Delta", "Denial", "Entry", "Outcome",
    "Picked", "Question", "Remark", "Reply", "Result", "Retrying", "Session", "Spawned", "Status", "ToolError",
    "ToolResult", "Usage", "UsageError", "UserMessage", "open_session",
]  # fmt: skip


class Denial(Struct, frozen=True):
    title: str
    message: str


class Result(Struct, frozen=True, tag="result", rename={"text": "result"}):
    session_id: str | None  # None if nothing was saved
    text: str
    structured_output: Any  # the answer as data, once it fits the schema
    stop: Stop
    reason: str
    exit_code: int
    steps: int
    model_seconds: float
    usage: Usage
    denied: tuple[Denial, ...]
    receipt: Receipt | None
    goal: GoalResult | None = None


class ResultBuilder:
    """Adds up the events of one prompt, which can take several turns if there are background agents or a schema."""

    def __init__(self) -> None:
        self.answer = ""
        self._denied: list[Denial] = []
        self._usage, self._steps, self._seconds = Usage(), 0, 0.0

    def on_entry(self, entry: Entry) -> None:
        match event := entry.event:
            case Reply():
                self._usage += event.usage
                self.answer = event.text if entry.agent == MAIN else self.answer
            case Spent():
                self._usage += event.usage
            case Outcome() if entry.agent == MAIN:
                self._steps += event.steps
                self._seconds += event.model_seconds
            case ToolResult(details=Plan(text)):
                self.answer = text
            case ToolResult(status="denied"):
                self._denied.append(Denial(event.title, event.content))

    def result(self, ended: TurnResult, session: SessionState | None) -> Result:
        outcome = valid_throughout(ended.outcome)
        return Result(
            session_id=session.id if session and session.saved else None,
            text=self.answer,
            structured_output=ended.data,
            stop=outcome.stop,
            reason=outcome.reason,
            exit_code=outcome.exit_code,
            steps=self._steps,
            model_seconds=self._seconds,
            usage=self._usage,
            denied=tuple(self._denied),
            receipt=outcome.receipt,
            goal=outcome.goal,
        )


OnApproval = Callable[[Approval], Answer | bool | Awaitable[Answer | bool]]
OnQuestion = Callable[[Question], Picked | Awaitable[Picked]]


@contextlib.asynccontextmanager
async def open_session(
    workspace: str | os.PathLike[str] = ".",
    *,
    model: str | None = None,
    mode: Mode | None = None,
    tools: Iterable[Callable[..., object]] = (),
    allow: Sequence[str] = (),
    deny: Sequence[str] = (),
    on_approval: OnApproval | None = None,
    on_question: OnQuestion | None = None,
    resume: str | None = None,
    fork: bool = False,
    agent: str | None = None,
    trust: bool = False,
    until: Sequence[str] = (),
    attempts: int = 0,
    settings: Mapping[str, Any] | None = None,
) -> AsyncIterator["Session"]:
    """Open a session in a folder. Leaving the block stops whatever still runs in it.

    `settings` is shaped like config.toml, and beats every file. Without `on_approval`, a call that needs approval is
    refused; without `on_question`, a question goes unanswered.
    """
    folder = Path(workspace).expanduser().resolve()
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Give `workspace` one that exists.")
    if fork and not resume:
        raise UsageError("`fork` needs a session to copy. Give its id as `resume`.")
    flags = dict(settings or {})
    flags |= {name: value for name, value in (("model", model), ("mode", mode)) if value}
    for verdict, rules in (("allow", allow), ("deny", deny)):
        if isinstance(rules, str):
            raise UsageError(f"`{verdict}` is a list of rules. Write {verdict}=[{rules!r}].")
        if rules:
            permissions = flags.get("permissions", {})
            flags["permissions"] = {**permissions, verdict: [*permissions.get(verdict, ()), *rules]}
    options = SessionOptions(
        folder,
        flags,
        resume,
        fork=fork,
        trust=trust,
        attended=bool(on_approval or on_question),
        agent=agent,
        flags_from="arguments",
        trust_with="trust=True",
        until=(until,) if isinstance(until, str) else tuple(until),
        attempts=attempts,
    )
    session = Session(LocalHost(tools).connect("api", history="none"), on_approval, on_question)
    try:
        await session._open(options)
        yield session
    finally:
        await session._close()


class Session:
    """One conversation, which takes one prompt at a time. `open_session` makes it."""

    _state: SessionState

    def __init__(self, client: Client, on_approval: OnApproval | None, on_question: OnQuestion | None) -> None:
        self._client = client
        self._on_approval: OnApproval = on_approval or (lambda _: Answer(None, "Nobody can be asked."))
        self._on_question: OnQuestion = on_question or (lambda _: Picked())
        self._answering = Answering(self._answer)
        self._failure: Exception | None = None  # raised by `on_approval` or `on_question`, for the stream to raise
        self._entries: asyncio.Queue[Entry | None] = asyncio.Queue()  # None ends a stream
        self._builder = ResultBuilder()
        self._work: asyncio.Task[Result] | None = None
        self._running = asyncio.Lock()
        self._closed = False
        self._loop = asyncio.get_running_loop()
        self._posted: concurrent.futures.Future[None] | None = None

    @property
    def id(self) -> str:
        """What `resume` takes."""
        return self._state.id

    @property
    def status(self) -> Status:
        return self._state.status

    @property
    def result(self) -> Result:
        """Of the latest prompt, once its stream has ended."""
        if not (self._work and self._work.done()):
            raise UsageError("There is no result yet. Read a stream to its end, or use `run`.")
        return self._work.result()

    async def run(
        self, prompt: str, *, images: Sequence[bytes] = (), schema: Mapping[str, Any] | None = None
    ) -> Result:
        """Send a prompt and wait for what comes of it. With a JSON Schema, the answer is held to that."""
        async with self._running:
            async for _ in self.stream(prompt, images=images, schema=schema):
                pass
            return self.result

    async def stream(
        self, prompt: str, *, images: Sequence[bytes] = (), schema: Mapping[str, Any] | None = None
    ) -> AsyncGenerator[Entry, None]:
        """Send a prompt and yield every event until it is done. Leaving the loop early cancels the turn."""
        await self._stop_work()
        if self._closed:
            raise UsageError(f"This session is closed. Open it again with resume={self.id!r}.")
        await self._client.request(
            requests.SendMessage(prompt, tuple(images), None if schema is None else dict(schema))
        )
        self._builder, entries = ResultBuilder(), self._entries
        work = self._work = asyncio.create_task(self._wait_for_result())
        try:
            while entry := await entries.get():
                yield entry
        finally:
            if not work.done():
                self.cancel()
        failure, self._failure = self._failure, None
        if failure:
            raise failure
        work.result()

    def steer(self, text: str) -> None:
        """Add a message to the running turn. The model reads it before its next step."""
        if not self._work or self._work.done():
            raise UsageError("No turn is running, so there is nothing to steer. Use `run` or `stream`.")
        self._post(requests.SendMessage(checked_prompt(text, self._state.prompt_bytes)))

    def cancel(self) -> None:
        """Stop the turn and its sub-agents. The session can go on."""
        self._post(requests.CancelTurn())

    async def _open(self, options: SessionOptions) -> None:
        await follow(self._client, self._on_update)
        await self._client.request(requests.OpenSession(options))

    def _post(self, request: requests.Request[None]) -> None:
        """This works from any thread, since plain handlers and tools run in one."""
        self._posted = asyncio.run_coroutine_threadsafe(self._client.request(request), self._loop)

    def _on_update(self, update: Update) -> None:
        if isinstance(update, Snapshot) and update.session:
            self._state = update.session
        elif isinstance(update, Entry):
            self._state = self._state.after(update)
            self._builder.on_entry(update)
            self._answering.on_update(update)
            self._entries.put_nowait(update)

    async def _answer(self, _agent: str, asked: Asked) -> None:
        try:
            answer = await call_function(self._on_approval if isinstance(asked, Approval) else self._on_question, asked)
            answer = Answer("once" if answer else None) if isinstance(answer, bool) else answer
            if not isinstance(answer, Answer | Picked):
                raise UsageError(f"{answer!r} is no answer. An approval takes a bool or `Answer`, a question `Picked`.")
            await self._client.request(requests.Respond(asked.id, answer))
        except Exception as error:
            self._failure = error
            self.cancel()

    async def _wait_for_result(self) -> Result:
        try:
            ended = await self._client.request(requests.WaitForTurn())
            await self._client.request(
                requests.TakeBack()
            )  # what the turn left unread must not go with the next prompt
            return self._builder.result(ended, self._state)
        finally:
            self._entries.put_nowait(None)
            self._entries = asyncio.Queue()

    async def _stop_work(self) -> None:
        """Python closes an abandoned stream only later, or never while something refers to it."""
        while self._work and not self._work.done():
            self.cancel()
            await asyncio.wait([self._work])
        if self._posted:  # a cancel that is still on its way must not hit the next turn
            await asyncio.wait([asyncio.wrap_future(self._posted)])

    async def _close(self) -> None:
        self._closed = True
        try:
            await self._stop_work()
        finally:
            await self._client.close()
