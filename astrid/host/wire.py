"""The protocol as lines of JSON, for a socket."""

import os
from functools import cache, reduce
from operator import or_
from pathlib import Path
from typing import Any, get_args
from urllib.parse import quote, unquote_to_bytes

import msgspec
from msgspec import Raw, Struct

from astrid import __version__
from astrid.protocol.messages import Tagged
from astrid.protocol.requests import ClientInfo, Request, RequestFailed
from astrid.protocol.text import valid_throughout
from astrid.protocol.updates import Cursor, Snapshot, Update

VERSION = f"{__version__} (protocol 1)"  # both ends must have the same
_encode = msgspec.json.Encoder(enc_hook=lambda path: quote(os.fsencode(path))).encode  # a path may not be UTF-8
REQUEST_BYTES = 128 * 1024 * 1024
RESPONSE_BYTES = 2 * 1024 * 1024 * 1024


class Hello(Struct, frozen=True):
    """A client's first line, which is answered like a call with the id 0. No version may change its form."""

    version: str
    token: str
    client: Raw


class Attach(Request[Snapshot], frozen=True):
    after: Cursor | None


class Close(Request[list[str]], frozen=True):
    """A client that goes without this is taken to have lost its terminal."""


class Call(Tagged, frozen=True, tag="call"):
    id: int
    request: Raw


class Cancel(Tagged, frozen=True, tag="cancel"):
    id: int


class Response(Tagged, frozen=True, tag="response"):
    id: int
    value: Raw = Raw(b"null")
    failure: RequestFailed | None = None


FromClient = Call | Cancel
FromHost = Response | Update
AnyRequest = reduce(or_, Request.__subclasses__())


def encode(value: object) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:  # such as a prompt that came as an argument and is not UTF-8
        return _encode(valid_throughout(value))


def decode(data: bytes | Raw, kind: Any) -> Any:
    try:
        return _decoder(kind).decode(data)
    except RecursionError:
        raise msgspec.DecodeError("It is nested too deeply.") from None


def response_type(request: type[Request[Any]]) -> Any:
    return get_args(request.__orig_bases__[0])[0]  # type: ignore[attr-defined]


def hello(token: str, client: ClientInfo) -> bytes:
    return encode(Hello(VERSION, token, Raw(encode(client))))


@cache
def _decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind, dec_hook=lambda _, text: Path(os.fsdecode(unquote_to_bytes(text))))
