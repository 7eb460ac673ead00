"""A session as one HTML page, which has no scripts and loads nothing. All text passes `_text` or `_markdown`."""

import html
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from markdown_it import MarkdownIt

from astrid.protocol.events import MAIN, Entry, Outcome, Ran, Remark, Rewound, Spawned
from astrid.protocol.messages import Diff, Image, Notice, Plan, Prefix, Reasoning, Reply, Text, ToolResult, UserMessage
from astrid.protocol.text import printable, valid
from astrid.protocol.wording import dollars
from astrid.storage.schema import SessionInfo

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_DIFF_CLASSES = {"+": "added", "-": "removed", "@": "hunk"}
_MARKDOWN = MarkdownIt("js-default").disable("image")  # this preset escapes HTML


def as_html(info: SessionInfo, entries: list[Entry]) -> str:
    by_agent: defaultdict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        # A sub-agent is drawn where its parent started it.
        by_agent[entry.event.parent_agent if isinstance(entry.event, Spawned) else entry.agent].append(entry)
    started = f"{datetime.fromtimestamp(info.created, UTC):%Y-%m-%d %H:%M} UTC"
    facts = " · ".join(
        filter(None, [Path(info.workspace).name, info.branch, started, dollars(info.cost_usd, info.estimated), info.id])
    )
    lines = [
        '<!doctype html><html><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{_text(info.title)}</title>",
        f"<style>{Path(__file__).with_suffix('.css').read_text(encoding='utf-8')}</style></head><body>",
        f"<h1>{_text(info.title)}</h1>{_note(facts)}",
        *_agent(MAIN, by_agent),
        "</body></html>",
    ]
    return "\n".join(lines)


def _agent(agent: str, by_agent: dict[str, list[Entry]]) -> Iterator[str]:
    tools: dict[str, str] = {}  # by call
    for entry in by_agent[agent]:
        match event := entry.event:
            case Spawned():
                heading = _text(f"Agent {entry.agent}, {event.name}: {event.task}")
                yield _folded(heading, "\n".join(_agent(entry.agent, by_agent)), "agent")
            case UserMessage():
                yield f'<div class="user" dir="auto">{_text(event.text)}{_images(event.images)}</div>'
            case Reply():
                tools.update((call.id, call.meant) for call in event.calls)
                thoughts = (block.text for block in event.blocks if isinstance(block, Reasoning) and block.text)
                yield from (_folded("Reasoning", _note(text)) for text in thoughts)
                yield from (_markdown(block.text) for block in event.blocks if isinstance(block, Text))
            case ToolResult():
                yield _result(tools.get(event.call_id, "tool"), event)
            case Ran():
                yield _folded(
                    f"<code>$ {_text(event.command)}</code>", _pre(event.output), "failed" * (event.code != 0)
                )
            case Prefix():
                yield _note(f"Model: {event.model}")
            case Notice() if event.kind != "shown_elsewhere":
                yield _note(f"Notice from {event.source}")
            case Outcome():
                yield from (_note(text) for text in (event.reason, event.receipt and event.receipt.text) if text)
            case Remark(text=text) | Rewound(text=text):
                yield _note(text)


def _result(tool: str, result: ToolResult) -> str:
    ok = result.status == "ok"
    heading = f"<b>{_text(tool)}</b> <code>{_text(result.title)}</code>{'' if ok else f' ({result.status})'}"
    match result.details:
        case Diff(hunks=hunks) if hunks:
            lines = (f'<span class="{_DIFF_CLASSES.get(it[:1], "")}">{_text(it)}</span>' for it in hunks.splitlines())
            body = f"<pre>{''.join(lines)}</pre>"
        case Plan(text):
            body = _markdown(text)
        case _:
            body = _pre(result.output)
    opened = isinstance(result.details, Diff | Plan) or bool(result.images)
    return _folded(heading, body + _images(result.images), "" if ok else "failed", opened)


def _folded(heading: str, body: str, kind: str = "", opened: bool = False) -> str:
    return f'<details class="{kind}"{" open" * opened}><summary>{heading}</summary>{body}</details>'


def _images(images: Iterable[Image]) -> str:
    known = (image for image in images if image.media_type in _IMAGE_TYPES)
    return "".join(f'<img alt="An image" src="data:{it.media_type};base64,{html.escape(it.base64)}">' for it in known)


def _note(text: str) -> str:
    return f'<p class="note">{_text(text)}</p>'


def _pre(text: str) -> str:
    return f"<pre>{_text(text)}</pre>"


def _text(text: str) -> str:
    return html.escape(printable(valid(text)))


def _markdown(text: str) -> str:
    return str(_MARKDOWN.render(printable(valid(text))))
