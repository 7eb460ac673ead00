"""What the user adds to the conversation besides text: images, and what they name with `@`."""

import asyncio
import base64
import os
import re
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from astrid.guard.action import Output, Running
from astrid.protocol.effects import Read
from astrid.protocol.errors import ToolError
from astrid.protocol.events import Remark
from astrid.protocol.messages import Image, Notice, UserMessage
from astrid.runtime.context import AgentContext, Mail
from astrid.runtime.plugin import Plugin
from astrid.tools.read import ReadFile, fit_image, read_file
from astrid.tools.search import ListDirectory, list_directory

MOST_FILES = 20
_LINES = r"(?::|#L)(?P<first>[1-9]\d{0,8})(?:-L?(?P<last>[1-9]\d{0,8}))?"
# Chinese and Japanese put no space before a mention, or after it.
_UNSPACED = "\u2e80-\ud7af\uff00-\uffef“”‘’«»…—"
# These two are slow to compile, and most messages have no mention.
_MENTION = (
    rf'(?<![^\s({_UNSPACED}])@(?:"([^"\n]{{1,1000}})"([:#][L\d-]+)?|((?:(?!(?<=[{_UNSPACED}])@)[^\s"]){{1,1000}}))'
)
_NAME_END = rf"{_LINES}|(?<=[!-~])(?=[{_UNSPACED}])|(?=[，。、；：！？）」』】》”’»…—])"
_MOST_SPELLINGS = 20


class Mention(NamedTuple):
    path: Path
    first: int | None = None
    last: int | None = None

    @property
    def lines(self) -> str:
        return f":{self.first}-{self.last}" if self.first != self.last else f":{self.first}" if self.first else ""


async def with_attachments(agent: AgentContext, message: UserMessage) -> list[Mail]:
    """One that cannot be attached is named to the user, and the message goes without it."""
    images: list[Image] = []
    notices: list[Notice] = []
    for image in message.images:
        try:
            images.append(await asyncio.to_thread(fit_image, base64.b64decode(image.base64)))
        except ToolError as error:
            agent.emit(Remark(f"An image was left out. {error}", "warning"))
    mentions = re.findall(_MENTION, message.text) if "@" in message.text else []
    names = list(dict.fromkeys(name for parts in mentions if "\0" not in (name := "".join(parts))))
    files = await asyncio.to_thread(_mentioned, agent, names) if names else []
    await agent.workspace.learn_secrets(everywhere=bool(files))  # also for the title and the search index
    typed_by_user = agent.session.options.attended and not message.relayed  # piped text may be someone else's
    readers: list[tuple[str, Callable[[], Awaitable[Output]]]] = [
        (agent.tool_context.label(file.path) + file.lines, partial(_read, agent, file, typed_by_user)) for file in files
    ]
    readers += [found for plugin in agent.session.plugins(Plugin) for found in plugin.mentions(agent, names).items()]
    for label, read in readers[:MOST_FILES]:
        try:
            output = await read()
        except ToolError as error:
            agent.emit(Remark(agent.session.clean(f"{label} was not attached. {error}"), "warning"))
            continue
        images += output.images
        agent.tool_context.seen.update((version.path, version.stamp) for version in output.seen)
        text = await agent.fit(output.content)
        notices.append(Notice(f"attachment {label}", text, verbatim=True, kind="attachment"))
    if readers[MOST_FILES:]:
        agent.emit(Remark(f"Only the first {MOST_FILES} files were attached.", "warning"))
    return [replace(message, images=tuple(images)), *notices]


def _mentioned(agent: AgentContext, names: list[str]) -> list[Mention]:
    """A word that names no file, such as a decorator or a handle, is just text."""
    found = []
    for name in names[: 50 * MOST_FILES]:
        readings = (
            Mention(agent.tool_context.resolve_attachment(path), *lines) for path, lines in _readings(name) if path
        )
        found.append(next((mention for mention in readings if os.path.exists(mention.path)), None))
    return list(dict.fromkeys(filter(None, found)))


def _readings(word: str) -> Iterator[tuple[str, list[int]]]:
    """The paths that a word may name, the longest first, each with its first and last line if it has them."""
    yield word, []
    yield word.rstrip(".,;:!?)'`"), []
    for end in reversed(list(islice(re.finditer(_NAME_END, word), _MOST_SPELLINGS))):
        name = word[: end.start()]
        if end["first"]:
            yield name, sorted((int(end["first"]), int(end["last"] or end["first"])))
        elif not (name.endswith(("/", ".", "~")) and word[end.start()].isalnum()):  # or a missing file gives its folder
            yield name, []


async def _read(agent: AgentContext, mention: Mention, typed_by_user: bool) -> Output:
    session, workspace, (path, first, last) = agent.session, agent.workspace, mention
    decision = await asyncio.to_thread(workspace.policy.decide, "read_file", (Read(path),), agent.mode, "full")
    # For the user, naming a file is permission enough to read outside the workspace.
    named_by_user = typed_by_user and workspace.policy.may_read(path) and decision.verdict == "ask"
    if (decision.verdict != "run" and not named_by_user) or workspace.boundary.classify(path) == "secret":
        raise ToolError(" ".join(decision.reasons) or "It holds secrets.")
    context, name = agent.tool_context, str(path)
    call = ReadFile(name, first, last - first + 1 if first and last else None)
    action = list_directory(context, ListDirectory(name)) if path.is_dir() else read_file(context, call)
    await session.audit_now("attachment", detail=context.label(path))
    return await action.run(Running("", lambda _: None))
