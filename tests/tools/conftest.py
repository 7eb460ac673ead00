import asyncio
import json

import pytest

from astrid.config.settings import Limits, SandboxSettings
from astrid.guard.action import Running
from astrid.guard.boundary import Boundary
from astrid.guard.sandbox.sandbox import Sandbox
from astrid.tools.context import ToolContext
from astrid.tools.tool import built_in_tools
from tests.support.sandboxed import box, make, search_path, user_home  # noqa: F401


class ToolRunner:
    """A workspace and its tools, called as the gate calls them. Names with "secret" in them may not be read."""

    def __init__(self, folder):
        self.root = folder / "work"
        self.root.mkdir()
        self.environment = {"PATH": search_path(), "HOME": str(folder / "home")}
        home, off = folder / "astrid", SandboxSettings(enabled=False)
        sandbox = Sandbox(self.root, Boundary(self.root, (), (), home), home, folder, off, self.environment, bool, list)
        self.notices = asyncio.Queue()
        self.context = ToolContext(
            self.root, folder / "spill", Limits(), lambda path: "secret" not in path.name, sandbox, self._notify
        )
        self.by_name = {tool.spec.name: tool for tool in built_in_tools()}
        self.shown = []

    def _notify(self, *notice):
        self.notices.put_nowait(notice)

    def put(self, name, data=""):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return path

    def action(self, tool, **arguments):
        return self.by_name[tool].resolve(self.context, json.dumps(arguments))

    async def run(self, action):
        output = await action.run(Running("call", self.shown.append))
        self.context.seen.update((version.path, version.stamp) for version in output.seen)
        return output

    async def call(self, tool, **arguments):
        return await self.run(self.action(tool, **arguments))

    async def text(self, tool, **arguments):
        return (await self.call(tool, **arguments)).content

    async def edit(self, old, new, file_path="f", **more):
        return await self.call("edit_file", file_path=file_path, old_string=old, new_string=new, **more)


@pytest.fixture
async def tools(tmp_path):
    tools = ToolRunner(tmp_path.resolve())
    yield tools
    await tools.context.close()
