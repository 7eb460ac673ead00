"""Rules and readers that the wire formats share."""

import base64
import re

from tests.support.model_script import Broken

NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
IMAGE = re.compile(r"data:image/(?:png|jpeg|gif|webp);base64,(.+)")


def require(condition, reason):
    if not condition:
        raise Broken(400, reason)


def only(mapping, names, where):
    extra = mapping.keys() - set(names.split())
    require(not extra, f"{where}: unknown parameter {', '.join(sorted(extra))}")


def parts(content):
    """Content as a list of parts, which a bare string is short for."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def text_of(some_parts):
    return "\n".join(part["text"] for part in some_parts if "text" in part)


def check_name(name):
    require(NAME.fullmatch(name), f"tool name {name!r} does not match the pattern ^{NAME.pattern}$")


def check_tool(name, schema, names):
    check_name(name)
    require(names.count(name) == 1, f"tool names must be unique: {name}")
    require(schema.get("type") == "object", f"the schema of {name} must have the type object")
    require(not schema.keys() & {"oneOf", "anyOf", "allOf"}, f"the schema of {name} is a union at the top level")


def check_images(urls):
    for url in urls:
        match = IMAGE.fullmatch(url)
        require(match and base64.b64decode(match[1], validate=True), "an image is not base64 of a supported type")


class Pairs:
    """Every call has a new id and gets exactly one result."""

    def __init__(self, pattern):
        self.pattern, self.seen, self.waiting = pattern, set(), set()

    def call(self, call_id, name):
        check_name(name)
        require(re.fullmatch(self.pattern, call_id), f"call id {call_id!r} does not match ^{self.pattern}$")
        require(call_id not in self.seen, f"call ids must be unique: {call_id}")
        self.seen.add(call_id)
        self.waiting.add(call_id)

    def result(self, call_id):
        require(call_id in self.waiting, f"no call was found for the result {call_id}")
        self.waiting.remove(call_id)

    def settled(self):
        require(not self.waiting, f"calls were found without results right after: {', '.join(sorted(self.waiting))}")
