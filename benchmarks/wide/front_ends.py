"""Each front end, from its launch to the last word of one answer. `session` is one to resume, or None."""

import json
import subprocess
import sys

from tests.support.terminal import Terminal

API = """
import asyncio, sys, astrid
async def main():
    async with astrid.open_session(resume=sys.argv[1] or None) as session:
        await session.run("go")
asyncio.run(main())
"""


def _flags(session):
    return ("--resume", session) if session else ()


def tui(place, session, last_word, *flags):
    with Terminal("go", *_flags(session), *flags, cwd=place.project) as terminal:
        terminal.stream.feed = lambda _: None  # emulating a screen costs more than drawing it
        terminal.wait_until(lambda: last_word.encode() in terminal.output[-100_000:], 300)


def plain(place, session, last_word):
    tui(place, session, last_word, "--plain")


def headless(place, session, last_word):
    assert last_word in place.astrid("-p", "go", *_flags(session))


def acp(place, session, last_word):
    with place.start("acp", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(method, **params):
            request = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
            print(json.dumps(request), file=process.stdin, flush=True)
            return next(message for message in map(json.loads, process.stdout) if message.get("id") == method)["result"]

        ask("initialize", protocolVersion=1)
        where = {"cwd": str(place.project), "mcpServers": []}
        if session:
            ask("session/load", sessionId=session, **where)
        session = session or ask("session/new", **where)["sessionId"]
        ask("session/prompt", sessionId=session, prompt=[{"type": "text", "text": "go"}])
        process.communicate()


def api(place, session, last_word):
    subprocess.run([sys.executable, "-c", API, session or ""], cwd=place.project, env=place.environment, check=True)


FRONT_ENDS = (tui, plain, headless, acp, api)
