import asyncio
import contextlib
from subprocess import PIPE

import pytest
from acp import connect_to_agent, schema

from tests.support.forked import EDITOR_IMPORTS, SERVERS


class Editor:
    """The SDK's client, on the real command's pipes. It keeps what it was sent as plain JSON."""

    def __init__(self):
        self.messages, self.asked, self.answers = [], [], []
        self.asking = asyncio.Event()

    async def session_update(self, **_):
        """`messages` has them, in the order of the wire."""

    async def request_permission(self, tool_call, options, **_):
        outcome = schema.AllowedOutcome(option_id=await self._answer((tool_call, [one.option_id for one in options])))
        return schema.RequestPermissionResponse(outcome=outcome)

    async def create_elicitation(self, message, **_):
        return schema.AcceptElicitationResponse(content=await self._answer(message))

    async def _answer(self, asked):
        self.asked.append(asked)
        self.asking.set()
        return self.answers.pop(0) if self.answers else await asyncio.Future()

    async def open(self, folder, **more):
        self.id = (await self.agent.new_session(cwd=str(folder), **{"mcp_servers": []} | more)).session_id
        return self.id

    async def say(self, *blocks, session=None):
        prompt = [schema.TextContentBlock(text=block) if isinstance(block, str) else block for block in blocks]
        return (await self.agent.prompt(session_id=session or self.id, prompt=prompt)).stop_reason

    def updates(self, *kinds, session=None):
        sent = [message["params"] for message in self.messages if message.get("method") == "session/update"]
        mine = [one["update"] for one in sent if one["sessionId"] == (session or self.id)]
        return [update for update in mine if update["sessionUpdate"] in kinds]

    def text(self, kind="agent_message_chunk", session=None):
        return "".join(update["content"].get("text", "") for update in self.updates(kind, session=session))

    def calls(self):
        """The last state of each, which must have begun as pending and ended once."""
        calls = {}
        for update in self.updates("tool_call", "tool_call_update"):
            if update["sessionUpdate"] == "tool_call":
                assert update["status"] == "pending" and update["toolCallId"] not in calls
                calls[update["toolCallId"]] = {}
            assert calls[update["toolCallId"]].get("status") not in ("completed", "failed")
            calls[update["toolCallId"]] |= update
        assert all(call["status"] in ("completed", "failed") for call in calls.values())
        return list(calls.values())


async def streams(process):
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), process.stdout)
    transport, protocol = await loop.connect_write_pipe(lambda: asyncio.StreamReaderProtocol(None), process.stdin)
    return reader, asyncio.StreamWriter(transport, protocol, None, loop)


@pytest.fixture
async def connect(home):
    editors = []

    async def start(**capabilities):
        editors.append(editor := Editor())
        editor.process = SERVERS.start("acp", imports=EDITOR_IMPORTS, cwd="/", stdin=PIPE, stdout=PIPE, stderr=PIPE)
        stack.callback(editor.process.kill)
        reader, editor.writer = await streams(editor.process)
        observers = [lambda event: editor.messages.append(event.message)]
        editor.agent = connect_to_agent(editor, editor.writer, reader, use_unstable_protocol=True, observers=observers)
        stack.push_async_callback(editor.agent.close)
        can = schema.ClientCapabilities(**capabilities)
        editor.hello = await editor.agent.initialize(protocol_version=1, client_capabilities=can)
        return editor

    async with contextlib.AsyncExitStack() as stack:
        yield start
        for editor in editors:
            editor.writer.close()
            with editor.process.stderr as errors:
                assert await asyncio.to_thread(editor.process.wait, 60) == 0
                assert errors.read() == b""


@pytest.fixture
async def editor(connect, project):
    editor = await connect()
    await editor.open(project)
    return editor
