"""Runs `astrid serve` in the test's own process."""

import asyncio
import contextlib

from astrid.host.serve.supervisor import Supervisor


class Serving:
    def __init__(self, folder):
        self.lines = []
        self._news = asyncio.Event()
        self.supervisor = Supervisor(folder, self._hear)

    def _hear(self, line):
        self.lines.append(line)
        self._news.set()

    async def until(self, text, count=1):
        """The line of the log in which the text occurs for this time."""
        try:
            async with asyncio.timeout(30):
                while len(found := [line for line in self.lines if text in line]) < count:
                    self._news.clear()
                    await self._news.wait()
        except TimeoutError:
            raise AssertionError(f"no {text!r} in {self.lines}") from None
        return found[count - 1]


@contextlib.asynccontextmanager
async def serving(folder):
    served = Serving(folder)
    task = asyncio.create_task(served.supervisor.run())
    try:
        await served.until("Serving workspace")
        yield served
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


def write_agent(folder, name, **fields):
    """Its instructions are "You are NAME.", by which a scripted model can tell who asks."""
    path = folder / ".astrid/agents" / f"{name}.md"
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [f"{key}: {value}" for key, value in ({"description": f"The {name}."} | fields).items()]
    path.write_text("\n".join(["---", *lines, "---", f"You are {name}."]))
    return path
