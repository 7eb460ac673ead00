"""The steps that a test scripts for the model server, and the requests that it reads back."""

import json
import os
from dataclasses import dataclass, field
from email.message import Message
from typing import Any


class Call:
    """A tool call. The server makes up a fresh id each time that it is sent."""

    def __init__(self, name, /, **arguments):
        self.name = name
        self.arguments = json.dumps(arguments)

    @classmethod
    def raw(cls, name, json_text):
        call = cls(name)
        call.arguments = json_text
        return call


@dataclass(init=False)
class Say:
    """One streamed reply: reasoning, then text, then calls."""

    text: str
    calls: tuple[Call, ...]
    reasoning: str = ""
    sources: tuple[str, ...] = ()  # the URLs that one search on the server's side found
    finish: str | None = None  # "output_limit", "refusal", or on Anthropic "paused"
    input_tokens: int | None = None  # with the cached ones; by default a quarter of the request's bytes
    output_tokens: int = 20
    cached_tokens: int = 0
    chunk: int = 16  # characters in a delta
    pace: float = 0  # seconds between frames
    hold: Any = None  # a threading.Event to wait for after the text
    hold_end: Any = None  # one to wait for after the calls
    cut: bool = False  # close without the closing event
    stall: bool = False  # go silent after the text
    error_midstream: bool = False  # send an error after the text, inside the 200

    def __init__(self, text="", *calls, **options):
        self.text, self.calls = text, calls
        for name, value in options.items():
            if name not in self.__dataclass_fields__:
                raise TypeError(f"Say has no option {name!r}")
            setattr(self, name, value)

    def pieces(self, text):
        return [text[start : start + self.chunk] for start in range(0, len(text), self.chunk)]


@dataclass
class Fail(Exception):
    """An HTTP error, in the shape of the wire that was asked."""

    status: int
    message: str
    retry_after: float | str | None = None
    code: str | None = None  # OpenAI's error code, or Anthropic's error type


class Broken(Fail):
    """The request broke a rule of its wire format."""


@dataclass
class Raw:
    """Literal SSE frames. Bytes go as they are, text gets its closing blank line, a dict becomes a JSON event."""

    frames: list[bytes | str | dict]


@dataclass
class Request:
    """A request for a reply, with views that read the same on every wire."""

    wire: str
    path: str
    headers: Message = field(repr=False)  # case-insensitive
    body: dict = field(repr=False)
    size: int
    system: str = ""
    tools: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    user_text: str = ""
    images: list[str] = field(default_factory=list)  # data URLs, from user messages and tool results

    @property
    def model(self):
        return self.body["model"]

    @property
    def tokens(self):
        """A quarter of the bytes, but for images, whose cost does not follow their base64."""
        return (self.size - sum(map(len, self.images))) // 4 + 1000 * len(self.images)


# Marks among a wire's frames, at which the server holds, stalls, fails or cuts.
AFTER_TEXT, BEFORE_CLOSE = object(), object()


def fresh_id(kind):
    return f"{kind}_{os.urandom(8).hex()}"
