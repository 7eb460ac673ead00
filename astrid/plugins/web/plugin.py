"""The `web_fetch` and `web_search` tools. It also fetches the pages that a user's message links to."""

import asyncio
import importlib
import re
from collections.abc import Iterator
from typing import Annotated

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from astrid.guard.action import Action, Output, Running
from astrid.plugins.web.types import WEB, Link, PageCache, WebPage
from astrid.protocol.effects import Use
from astrid.protocol.errors import BudgetError, ToolError
from astrid.protocol.events import Outcome, Remark
from astrid.protocol.messages import History, Notice, Prefix, Text, Usage, UserMessage
from astrid.runtime.context import AgentContext, SessionContext
from astrid.runtime.plugin import Plugin
from astrid.tools.context import ToolContext
from astrid.tools.tool import Arguments, Tool
from astrid.util.patterns import lazy_pattern

_LABEL_BYTES = 500
_TASK = "Search the web for the user's query. Report briefly what you find, and from which pages. Ask nothing back."
_CODE = lazy_pattern(r"```.*?(?:```|\Z)|`[^`\n]*`", re.DOTALL)
# Chinese and Japanese put no space around a link, so their letters may come before it and their punctuation ends it.
_WIDE_PUNCTUATION = r"\u2018-\u201f\u2026\u3001-\u3003\u3008-\u301f\uff01-\uff0f\uff1a-\uff1f"
_URL = lazy_pattern(rf"""(?<![a-z0-9])https?://[^\s<>"`{_WIDE_PUNCTUATION}]+""", re.IGNORECASE)


class WebFetch(Arguments, frozen=True):
    """Read a web page as Markdown."""

    url: str
    offset: Annotated[int, Meta(ge=0)] = 0


def web_fetch(agent: AgentContext, asked: WebFetch) -> Action:
    link = Link.parse(asked.url)

    async def run(running: Running) -> Output:
        final, page = await _download(agent, link, running, agent.session.settings.get(WEB).seconds, asked.offset > 0)
        part, more = await _part(agent.tool_context, page.text, asked.offset)
        content = Notice(f"web page {str(final)[:200]}", part, verbatim=True).render() + more
        return Output(f"HTTP {page.status}\n{content}", failed=True) if page.status >= 400 else Output(content)

    return Action(str(link), (link.reach,), run)


def _page_cache(_: AgentContext) -> PageCache:
    return {}


async def _download(
    agent: AgentContext, link: Link, running: Running, seconds: float, continues: bool = False
) -> tuple[Link, WebPage]:
    await asyncio.to_thread(importlib.import_module, "astrid.plugins.web.download")  # it is slow to import
    from astrid.plugins.web.download import PageDownload

    settings = replace(agent.session.settings.get(WEB), seconds=seconds)
    return await PageDownload(settings, agent.state(_page_cache), running, continues).follow(link)


async def _part(context: ToolContext, text: str, offset: int) -> tuple[str, str]:
    """As much of the page as fits in a result beside its label, and a note on how to get more."""
    text = await asyncio.to_thread(context.redactor.redact, text)  # before cutting, as half a secret would be missed
    if not text.strip():
        return "The page has no text. It may need JavaScript, which is not run.", ""
    if offset and offset >= len(text):
        raise ToolError(f"The page has only {len(text)} characters.")
    room = context.limits.result_bytes - _LABEL_BYTES
    part = text[offset : offset + room].encode()[:room].decode(errors="ignore")
    if offset + len(part) == len(text):
        return part, ""
    part = part[: part.rfind("\n", len(part) // 2) + 1] or part
    end = offset + len(part)
    return part, f"\n[{end} of {len(text)} characters. For more, call web_fetch with offset={end}.]"


class WebSearch(Arguments, frozen=True):
    """Search the web (the internet, online). Gives a short answer and its sources, which web_fetch can read."""

    query: Annotated[str, Meta(min_length=1, max_length=1000)]


def web_search(agent: AgentContext, asked: WebSearch) -> Action:
    """It is a request of its own, so that the conversation's prefix holds no tool that bypasses the gate."""
    model, settings = agent.serving, agent.session.settings.get(WEB)
    wire = model.search_wire(settings.search_tokens, settings.searches)
    if not wire:
        raise ToolError(f"{model.name} has no web search. Use web_fetch with a URL.")

    async def run(_: Running) -> Output:
        if reason := await agent.over_budget():
            raise ToolError(reason)
        query = UserMessage(agent.session.clean(asked.query))
        history = History(Prefix(model.name, _TASK, (), (query,)))
        try:
            with agent.meter(history, "web search", fee_usd=settings.search_usd) as meter:
                reply = await model.reply_with_wire(wire, history, meter)
                searches, sources = wire.findings(msgspec.json.decode(reply.native))
                await meter.record(reply.usage + Usage(cost_usd=searches * settings.search_usd))
        except BudgetError as error:
            raise ToolError(str(error)) from error
        answer = "".join(block.text for block in reply.blocks if isinstance(block, Text))  # split at citations
        listed = dict.fromkeys(f"- {source.get('title') or 'Untitled'}: {source['url']}" for source in sources)
        text = "\n".join([answer, "", *(listed or ["No sources were found."])])
        return Output(Notice("web search", text, verbatim=True).render())

    reason = f"It searches the web through {model.name}, for a fee."
    return Action(asked.query, (Use("web_search", reason, "external"),), run)


class WebPlugin(Plugin):
    settings = (WEB,)
    tools = (
        Tool("web_fetch", WebFetch, web_fetch, kind="fetch", listed=True),
        Tool("web_search", WebSearch, web_search, kind="fetch"),
    )

    def __init__(self, session: SessionContext) -> None:
        super().__init__(session)
        self._tried: set[str] = set()  # the links of this turn

    async def after_message(self, agent: AgentContext, text: str) -> None:
        settings, tried = self.session.settings.get(WEB), self._tried
        if len(text) > settings.link_message_characters or not agent.may_use("web_fetch"):
            return
        urls = [url for url in dict.fromkeys(_urls(text)) if url not in tried][: max(settings.links - len(tried), 0)]
        tried.update(urls)
        if pages := [page for page in await asyncio.gather(*(_linked_page(agent, url) for url in urls)) if page]:
            await agent.record(*pages)

    async def after_turn(self, agent: AgentContext, outcome: Outcome) -> Outcome:
        self._tried.clear()
        return outcome


def _urls(text: str) -> Iterator[str]:
    """Those in prose, without the punctuation around them."""
    for found in _URL.findall(_CODE.sub(" ", text).replace("](", " ")):
        url = found.partition("#")[0]
        while url[-1] in ".,;:!?'*" or any(url[-1] == b and url.count(b) > url.count(a) for a, b in ("()", "[]")):
            url = url[:-1]
        yield url


async def _linked_page(agent: AgentContext, url: str) -> Notice | None:
    """The user's turn waits for it, so it gets less time than `web_fetch`."""

    async def run(running: Running) -> Output:
        _, page = await _download(agent, link, running, agent.session.settings.get(WEB).link_seconds)
        if page.status >= 400:
            raise ToolError(f"It answered with HTTP {page.status}.")
        return Output("".join(await _part(agent.tool_context, page.text, 0)))

    clean, name = agent.session.clean, "A link"
    try:
        link = Link.parse(url)
        name = clean(str(link))[:200]
        reach = replace(link.reach, typed=agent.session.options.attended)
        output = await agent.act("web_fetch", Action(str(link), (reach,), run))
    except ToolError as error:
        agent.emit(Remark(clean(f"{name} was not fetched. {error}")))
        return None
    agent.emit(Remark(f"Fetched {name}"))
    return Notice(f"web page {name}", await agent.fit(output.content), verbatim=True)
