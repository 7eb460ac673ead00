"""`astrid --print`: prompts, each run to its end with nobody to ask. Only the answer goes to standard output."""

import asyncio
import contextlib
import select
import signal
import sys
from collections.abc import AsyncIterator, Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from astrid.frontends.api import ResultBuilder
from astrid.frontends.common import follow, is_command, post
from astrid.frontends.rendering import render
from astrid.host.client import load_schema, prompt_limit
from astrid.protocol import requests
from astrid.protocol.dialogs import ChecklistDialog, Copy, Dialog, PickDialog, ShowFiles, ShowText
from astrid.protocol.errors import AstridError, UsageError
from astrid.protocol.events import Entry, Outcome, Remark, Retrying, Status, as_json
from astrid.protocol.messages import ToolResult, Usage
from astrid.protocol.requests import Client, SessionOptions, TurnResult
from astrid.protocol.text import readable
from astrid.protocol.updates import SessionState, Snapshot, Update
from astrid.util.console import complain, say, write

STDIN_NOTE_SECONDS = 3
NOTICEABLE_SECONDS = 2


class HeadlessRun:
    def __init__(self, client: Client, output_format: str, streams_input: bool = False) -> None:
        self._client, self._format, self._streams_input = client, output_format, streams_input
        self._session: SessionState | None = None
        self._builder = ResultBuilder()
        self._streaming = output_format == "stream-json"
        self._schema: dict[str, Any] | None = None
        self._exit_code = 0  # of the first message that failed

    def run(self, options: SessionOptions, prompt: str | None, json_schema: str | None) -> int:
        try:
            self._schema = None if json_schema is None else load_schema(json_schema, options)
            if self._streams_input:
                asyncio.run(self._converse(options, prompt))
            else:
                self._report(asyncio.run(self._answer_once(options, whole_prompt(prompt, options))))
        except AstridError as error:
            self._report(TurnResult(Outcome("error", Usage(), 0, 0, str(error), error.exit_code)))
        return self._exit_code

    def _report(self, ended: TurnResult) -> None:
        result, self._builder = self._builder.result(ended, self._session), ResultBuilder()
        self._exit_code = self._exit_code or result.exit_code
        if result.receipt and self._format == "text":
            complain(result.receipt.text)
        if result.reason:
            complain(ended.outcome.reason + (f" (Session {result.session_id} is saved.)" if result.session_id else ""))
        if self._format != "text":
            write(msgspec.json.encode(result))
        elif self._schema is not None:
            if result.stop == "done":
                say(msgspec.json.encode(result.structured_output).decode())
        elif result.text and result.stop not in ("error", "cancelled"):
            say(result.text)
        sys.stdout.flush()  # the writer of the next message may be waiting for this

    @contextlib.asynccontextmanager
    async def _opened(self, options: SessionOptions) -> AsyncIterator[None]:
        try:
            if options.resume or options.latest:
                from astrid.host.sessions import refuse_if_moved

                await refuse_if_moved(options)
            await follow(self._client, self._on_update)
            await self._client.request(requests.OpenSession(options))
            yield
        finally:
            await self._client.close()

    async def _answer_once(self, options: SessionOptions, text: str) -> TurnResult:
        async with self._opened(options):
            return await self._turn(requests.SendMessage(text))

    async def _converse(self, options: SessionOptions, prompt: str | None) -> None:
        """Each message gets a turn and a result of its own. A signal ends the run, in a turn or between two."""
        from astrid.frontends.cli.stream_input import read_messages

        async with self._opened(options):
            messages = read_messages()
            message = requests.SendMessage(prompt) if prompt else await self._next(messages)
            while message:
                self._report(ended := await self._turn(message))
                message = None if ended.outcome.stop == "cancelled" else await self._next(messages)

    async def _next(self, messages: AsyncIterator[requests.SendMessage]) -> requests.SendMessage | None:
        reading = asyncio.ensure_future(anext(messages, None))
        _on_signals(reading.cancel)
        try:
            return await reading
        except asyncio.CancelledError:
            self._exit_code = 128 + signal.SIGINT
            return None

    async def _turn(self, message: requests.SendMessage) -> TurnResult:
        client, schema = self._client, self._schema
        if message.images or not is_command(message.text):
            await client.request(replace(message, schema=schema))
        elif not await self._run_command(message.text, schema):
            if schema is not None:
                raise UsageError("That command asks no model, so it has no JSON answer. Drop --json-schema.")
            return TurnResult(Outcome("done", Usage(), 0, 0))
        _on_signals(lambda: post(client, requests.CancelTurn()))
        return await client.request(requests.WaitForTurn())

    async def _run_command(self, text: str, schema: dict[str, Any] | None) -> bool:
        """Whether it started a turn."""
        view = await self._client.request(requests.RunCommand(text, schema))
        if isinstance(view, ShowText | ShowFiles | Copy):
            self._builder.answer = render(view, "raw")
        return bool(self._session and self._session.status.busy)

    def _on_update(self, update: Update) -> None:
        match update:
            case Snapshot():
                self._session = update.session
            case Entry():
                self._on_entry(update)
            case PickDialog():
                self._builder.answer = render(update, "raw")
            case ChecklistDialog():
                advice = "This is only a preview. `astrid rewind` can carry it out."
                self._builder.answer = f"{render(update, 'raw')}\n\n{advice}"
        if isinstance(update, Dialog):
            post(self._client, requests.Respond(update.id, None))

    def _on_entry(self, entry: Entry) -> None:
        self._session = self._session and self._session.after(entry)
        self._builder.on_entry(entry)
        match event := entry.event:
            case ToolResult(status="denied"):
                complain(f"{event.title}: {event.content}")
            case Remark():
                complain(event.text)
            case Retrying(reason, delay_seconds=delay) as retry if delay >= NOTICEABLE_SECONDS:
                complain(f"{reason.rstrip('.')}. Retry {retry.progress} in {delay:.0f} s.")
        if self._streaming and not isinstance(event, Status):
            try:
                write(as_json(entry))
            except OSError:
                self._streaming = False  # the reader has gone, but the turn and its session are worth finishing


def _on_signals(handle: Callable[[], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, handle)


def whole_prompt(argument: str | None, options: SessionOptions) -> str:
    """This reads outside any event loop, whose signal handler would keep Ctrl+C from ending the wait."""
    default = "Meet the goal." if options.until else ""
    if sys.stdin.isatty():
        return argument or default
    if not select.select([sys.stdin], [], [], STDIN_NOTE_SECONDS)[0]:
        complain("Waiting for standard input. If there is none, add `< /dev/null`.")
    piped = sys.stdin.buffer.read(1)
    if piped:  # finding the limit reads all the settings, and most runs pipe nothing
        piped += sys.stdin.buffer.read(limit := prompt_limit(options))
        if len(piped) > limit:
            advice = "Save it as a file and name the file."
            raise UsageError(f"Standard input is over the limit of {limit:,} bytes. {advice}")
    return "\n\n".join(filter(None, [argument, readable(piped)])) or default
