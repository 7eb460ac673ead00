"""A downloaded body as text, and HTML as Markdown. Slow: call it off the event loop."""

import contextlib
import re
from urllib.parse import urljoin

from bs4 import BeautifulSoup
from markdownify import MarkdownConverter

from astrid.core.errors import ToolError
from astrid.core.text import readable, valid

_UNREAD = ["script", "style", "template", "svg", "iframe", "nav"]


def require_text(kind: str) -> None:
    if kind and not re.search(r"^text/|[/+-](json|xml|javascript|yaml|toml|sh)$|octet-stream$", kind):
        raise ToolError(f"That is {kind[:80]}, and only text can be fetched.")


def as_text(body: bytes, kind: str, charset: str | None, url: str) -> str:
    is_html = "html" in kind or (not kind and body.lstrip()[:14].lower().startswith((b"<!doctype html", b"<html")))
    if is_html:
        return valid(_markdown(BeautifulSoup(body, "html.parser", from_encoding=charset), url))
    try:
        text = body.decode(charset, "replace").removeprefix("\ufeff") if charset else readable(body)
    except (LookupError, UnicodeError):
        text = readable(body)
    if "\0" in text:
        raise ToolError("That is a binary file, and only text can be fetched.")
    return valid(text).replace("\r\n", "\n")


def _markdown(page: BeautifulSoup, url: str) -> str:
    for element in page.find_all(_UNREAD):
        element.extract()
    for name, attribute in (("a", "href"), ("img", "src")):
        for element in page.find_all(name):
            target = str(element.attrs.pop(attribute, ""))
            with contextlib.suppress(ValueError):
                if target and not target.startswith(("#", "data:", "javascript:")):
                    element[attribute] = urljoin(url, target)
    converter = MarkdownConverter(heading_style="atx", bullets="-", escape_underscores=False, escape_asterisks=False)
    try:
        text: str = converter.convert_soup(page)
    except RecursionError:  # tags that are never closed
        text = page.get_text("\n")
    return re.sub(r"\n{3,}", "\n\n", text.replace("\r\n", "\n")).strip()
