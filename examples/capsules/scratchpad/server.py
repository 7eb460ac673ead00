"""An MCP server with no dependencies. Its store is a folder: a key is a file's name, and the value its content."""

import json
import os
import sys
from pathlib import Path
from urllib.parse import quote, unquote

STORE = Path(os.environ["CAPSULE_STORE"])
TEXT = {"type": "string"}
NOTE = {"type": "object", "properties": {"title": TEXT, "text": TEXT}, "required": ["title", "text"]}
TOOLS = [
    {"name": "note", "description": "Keep a note, in place of any with this title.", "inputSchema": NOTE},
    {"name": "notes", "description": "Read all the notes.", "inputSchema": {"type": "object"}},
]


def note(title, text):
    (STORE / f"{quote(title, safe='')}.txt").write_text(text, "utf-8")
    return "Kept."


def notes():
    kept = [f"{unquote(file.stem)}: {file.read_text('utf-8')}" for file in sorted(STORE.iterdir())]
    return "\n".join(kept) or "There are no notes."


def call(name, arguments):
    try:
        text, failed = {"note": note, "notes": notes}[name](**arguments), False
    except (KeyError, TypeError, ValueError, OSError) as error:
        text, failed = str(error), True
    return {"content": [{"type": "text", "text": text}], "isError": failed}


def answer(method, given):
    if method == "initialize":
        about = {"name": "scratchpad", "version": "1.0"}
        return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}}
    if method == "tools/list":
        return {"result": {"tools": TOOLS}}
    if method == "tools/call":
        return {"result": call(given["name"], given.get("arguments") or {})}
    return {"result": {}} if method == "ping" else {"error": {"code": -32601, "message": "Method not found"}}


for request in map(json.loads, sys.stdin):
    if "id" in request:
        reply = answer(request.get("method"), request.get("params"))
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
