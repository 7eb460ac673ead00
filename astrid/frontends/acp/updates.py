"""Content as the Agent Client Protocol carries it: prompts come in, and a session's events go out as updates."""

import asyncio
import base64
import contextlib
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
from acp import Client, schema
from msgspec import Struct

from astrid.protocol.errors import UsageError
from astrid.protocol.events import (
    MAIN,
    CallOutput,
    CallStarted,
    Delta,
    Entry,
    Event,
    Outcome,
    Ran,
    Remark,
    Retrying,
    Rewound,
    Spawned,
)
from astrid.protocol.messages import Diff, Notice, Plan, Reply, Todo, Todos, ToolCall, ToolResult, UserMessage
from astrid.protocol.messages import Text as TextBlock
from astrid.protocol.text import fenced, literal, valid
from astrid.protocol.updates import ToolInfo

LIVE_CHARACTERS = 4000  # an update replaces the output so far, so only its end is sent
_HUNK = re.compile(r"@@ -(\d+),\d+ \+(\d+),")
_HEADING = re.compile(r"(?:Add|Update|Delete|Move .*? to) (.*)")


class UpdateQueue:
    """Sends one session's updates to the editor, in order."""

    def __init__(self, client: Client, session_id: str) -> None:
        self.client, self.session_id = client, session_id
        self._waiting: asyncio.Queue[Any] = asyncio.Queue()
        self._closed = False
        self._sending = asyncio.create_task(self._send())

    def post(self, update: object) -> None:
        self._waiting.put_nowait(update)

    async def flush(self) -> None:
        """Return once all that was posted so far is sent, however much follows it."""
        self.post(reached := asyncio.Event())
        if not self._closed:
            await reached.wait()

    def close(self) -> None:
        self._closed = True
        self.post(None)

    async def _send(self) -> None:
        while (update := await self._waiting.get()) is not None:
            if isinstance(update, asyncio.Event):
                update.set()
                continue
            try:
                with contextlib.suppress(ConnectionError):  # the editor has left, and the session is about to close
                    await self.client.session_update(self.session_id, update)
            except ValueError:
                logging.exception("An update could not be encoded")


def text_content(markdown: str) -> schema.ContentToolCallContent:
    return schema.ContentToolCallContent(content=schema.TextContentBlock(text=markdown))


def shown_diff(diff: Diff, root: Path) -> dict[str, Any]:
    """A call's content and locations. Each hunk is one old and new text, as the log holds no whole files."""
    content, locations, path = [], [], diff.path
    for part in re.split(r"(?m)^(?=[@A-Za-z])", diff.hunks):
        head, _, body = part.partition("\n")
        if start := _HUNK.match(head):
            rows = re.findall(r"([-+ ])([^\n]*?)(?:\n\\[^\n]*\n?|(\n)|\Z)", body)
            old, new = ("".join(text + end for sign, text, end in rows if sign != other) for other in "+-")
            file, before = str(root / path), None if start[1] == "0" else old  # None where the file had no lines
            content.append(schema.FileEditToolCallContent(path=file, old_text=before, new_text=new))
            locations.append(schema.ToolCallLocation(path=file, line=max(int(start[2]), 1)))
        elif head:
            path = heading[1] if (heading := _HEADING.fullmatch(head)) else head.partition(" ")[2]
    return {"content": content, "locations": locations} if content else {}


class EditorPrompt(Struct):
    text: str = ""
    images: list[bytes] = []
    documents: list[tuple[str, str]] = []  # names and texts, which are not the user's words

    @classmethod
    def read(cls, blocks: Sequence[object]) -> "EditorPrompt":
        prompt = cls()
        for block in blocks:
            try:
                words = prompt._take(block)
            except ValueError as error:
                raise UsageError(f"A part of the prompt cannot be read: {error}. Attach it again.") from error
            would_touch = prompt.text[-1:].strip() and words[:1].strip()
            prompt.text += f" {words}" if would_touch else words
        return prompt

    def _take(self, block: object) -> str:
        """What stands for it in the text."""
        match block:
            case schema.TextContentBlock():
                return block.text
            case schema.ImageContentBlock():
                self.images.append(base64.b64decode(block.data))
                return ""
            case schema.ResourceContentBlock():
                return _mention(block.uri)
            case schema.EmbeddedResourceContentBlock(resource=schema.TextResourceContents() as resource):
                self.documents.append((resource.uri, resource.text))
                return f"`{resource.uri}`"
            case schema.EmbeddedResourceContentBlock(resource=schema.BlobResourceContents() as blob):
                if (blob.mime_type or "").startswith("image/"):
                    self.images.append(base64.b64decode(blob.blob))
                    return ""
        raise UsageError("astrid takes text, images and links to files. Send the prompt without audio or binary data.")


def _mention(uri: str) -> str:
    """A file is attached as if named with `@`, and any other link is left as if typed."""
    parts = urlsplit(uri)
    path = unquote(parts.path)
    if parts.scheme != "file" or parts.netloc not in ("", "localhost") or '"' in path or "\n" in path:
        return uri
    return f'@"{path}"' + (f" ({parts.fragment})" if parts.fragment else "")


class _OpenCall(Struct):
    id: str
    tool: str
    output: str = ""


class ToolCallUpdates:
    """Reports each tool call from pending to completed or failed."""

    def __init__(self, updates: UpdateQueue, root: Callable[[str], Path]) -> None:
        self._updates = updates
        self.root = root  # the folder that an agent works in
        self.tools: dict[str, ToolInfo] = {}
        self._labels = {MAIN: ""}
        self._open: dict[tuple[str, str], _OpenCall] = {}

    def kind_of(self, tool: str) -> schema.ToolKind:
        return self.tools.get(tool, ToolInfo()).kind

    def id_of(self, agent: str, call_id: str) -> str | None:
        return call.id if (call := self._open.get((agent, call_id))) else None

    def title(self, agent: str, tool: str, subject: str) -> str:
        words = subject if tool == "bash" and subject else f"{tool} {subject}".rstrip()
        return self._labels.get(agent, "") + words

    def show(self, entry: Entry) -> None:
        agent = entry.agent
        match event := entry.event:
            case Spawned():
                self._labels[agent] = f"{event.name} {agent}: "
            case Reply():
                for number, asked in enumerate(event.calls):  # a provider's own ids need not be unique
                    self._begin(agent, asked.id, f"{entry.id}-{number}", asked.meant, _arguments(asked))
            case CallStarted():
                call = self._running(agent, event.call_id, event.tool)
                self._update(call, status="in_progress", title=self.title(agent, call.tool, event.title))
            case CallOutput() if writing := self._open.get((agent, event.call_id)):
                writing.output = (writing.output + event.text)[-LIVE_CHARACTERS:]
                self._update(writing, content=[text_content(fenced(writing.output))])
            case ToolResult() if (agent, event.call_id) in self._open:
                self._end(agent, event)
            case Ran():
                self._running(agent, event.call_id, "bash")
                self._end(
                    agent, ToolResult(event.call_id, "failed" if event.code != 0 else "ok", event.output, event.command)
                )
            case Outcome():
                self.abandon(agent)

    def abandon(self, agent: str | None = None) -> None:
        """Fail the calls that will get no result."""
        for owner, call_id in list(self._open):
            if agent in (None, owner):
                self._end(owner, ToolResult(call_id, "cancelled", "Interrupted."))

    def _running(self, agent: str, call_id: str, tool: str) -> _OpenCall:
        """A `!` command is in no reply, so its call begins here."""
        return self._open.get((agent, call_id)) or self._begin(agent, call_id, call_id, tool, None)

    def _begin(self, agent: str, call_id: str, shown_id: str, tool: str, arguments: dict[str, Any] | None) -> _OpenCall:
        call = self._open[agent, call_id] = _OpenCall(shown_id, tool)
        path = arguments and arguments.get("file_path", arguments.get("path"))
        located = isinstance(path, str) and self.kind_of(tool) != "other"
        self._updates.post(
            schema.ToolCallStart(
                tool_call_id=shown_id,
                title=self.title(agent, tool, ""),
                kind=self.kind_of(tool),
                status="pending",
                raw_input=arguments,
                locations=[schema.ToolCallLocation(path=str(self.root(agent) / str(path)))] if located else None,
            )
        )
        return call

    def _end(self, agent: str, result: ToolResult) -> None:
        call, details = self._open.pop((agent, result.call_id)), result.details
        text = details.text if isinstance(details, Plan) else fenced(result.output)
        fields: dict[str, Any] = {"content": [text_content(text)]}
        if isinstance(details, Diff):
            fields |= shown_diff(details, self.root(agent))
        if result.title:
            fields["title"] = self.title(agent, call.tool, result.title)
        self._update(call, status="completed" if result.status == "ok" else "failed", **fields)

    def _update(self, call: _OpenCall, **fields: Any) -> None:
        self._updates.post(schema.ToolCallProgress(tool_call_id=call.id, **fields))


def _arguments(call: ToolCall) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(call.arguments, type=dict[str, Any])
    return None


class EditorTranscript:
    def __init__(self, updates: UpdateQueue, root: Callable[[str], Path]) -> None:
        self.calls = ToolCallUpdates(updates, root)
        self._updates = updates
        self._streamed: set[str] = set()  # the kinds of text that the reply being written has shown
        self._gap = ""  # editors join chunks, so this goes before the next text to separate it

    def replay(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if isinstance(message := entry.event, UserMessage) and entry.agent == MAIN:
                self._updates.post(schema.UserMessageChunk(content=schema.TextContentBlock(text=message.text)))
                for image in message.images:
                    block = schema.ImageContentBlock(data=image.base64, mime_type=image.media_type)
                    self._updates.post(schema.UserMessageChunk(content=block))
            self.show(entry)
        self.calls.abandon()

    def show(self, entry: Entry) -> None:
        if isinstance(entry.event, Remark):
            self.note(entry.event.text)
        elif entry.agent == MAIN:
            self._follow(entry.event)
        self.calls.show(entry)

    def say(self, markdown: str) -> None:
        """A paragraph of astrid's own."""
        self._write("text", valid(f"\n\n{markdown}" if self._streamed else markdown))
        self._gap = "\n\n"

    def note(self, text: str) -> None:
        self.say(f"> {literal(text)}")

    def _follow(self, event: Event) -> None:
        match event:
            case UserMessage():
                self._gap = ""
            case Delta(kind, text) if kind != "tool_name":
                self._streamed.add(kind)
                self._write(kind, text)
            case Reply():
                self._finish(event)
            case Notice(kind="interruption") if not self._streamed:
                self.say(event.interrupted_reply)
            case Retrying(reason, delay_seconds=delay) as retry:
                wait = f" in {delay:.0f} s" if delay >= 1 else ""
                void = "The reply above broke off and does not count. " if self._streamed else ""
                self.note(f"{void}Retry {retry.progress}{wait}: {reason}")  # sent text cannot be taken back
                self._streamed.clear()
            case ToolResult(details=Todos(items)):
                self._updates.post(schema.AgentPlanUpdate(entries=[_plan_entry(item) for item in items]))
            case Rewound(text):
                self.note(text)
            case Outcome():
                self._conclude(event)

    def _finish(self, reply: Reply) -> None:
        for block in reply.blocks:
            kind = "text" if isinstance(block, TextBlock) else "reasoning"
            if not isinstance(block, ToolCall) and kind not in self._streamed:
                self._write(kind, block.text)
        self._streamed.clear()
        self._gap = "" if reply.calls else "\n\n"

    def _conclude(self, outcome: Outcome) -> None:
        if outcome.stop not in ("done", "cancelled"):
            self.note(outcome.reason)
        if outcome.receipt:
            self.note(outcome.receipt.text)
        self._streamed.clear()

    def _write(self, kind: str, text: str) -> None:
        if text and kind == "reasoning":
            self._updates.post(schema.AgentThoughtChunk(content=schema.TextContentBlock(text=text)))
        elif text:
            self._updates.post(schema.AgentMessageChunk(content=schema.TextContentBlock(text=self._gap + text)))
            self._gap = ""


def _plan_entry(todo: Todo) -> schema.PlanEntry:
    status: schema.PlanEntryStatus = "completed" if todo.status == "done" else todo.status
    return schema.PlanEntry(content=todo.text, priority="medium", status=status)
