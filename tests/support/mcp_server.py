"""An MCP server on stdio that misbehaves on request. It needs no SDK, so it starts at once.

`many N` adds N tools, `silent` never answers and `crash` exits. What it hears is appended to the file $HEARD.
`compacts` adds a `_PostCompact` tool. $HOOK is what its hooks say.
"""

import json
import os
import subprocess
import sys
import time

LONG = "a_tool_with_a_name_that_goes_on_and_on_until_it_has_seventy_characters"
EITHER = [{"properties": {"kind": {"const": it}, it: {"type": "string"}}, "required": ["kind", it]} for it in "ab"]
NAMES = ["echo", "environment", "hang", "die", "grow", "_Stop", "dotted.name", "dotted_name", LONG]
tools = [{"name": name, "description": f"Does {name}.", "inputSchema": {"type": "object"}} for name in NAMES]
tools.append({"name": "either", "inputSchema": {"type": "object", "oneOf": EITHER}})
tools.append({"name": "faulty", "inputSchema": {"type": "object", "oneOf": [{"$ref": "#/nowhere"}]}})


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def heard(**entry):
    if "HEARD" in os.environ:
        with open(os.environ["HEARD"], "a") as file:
            print(json.dumps(entry), file=file)


def call(name, arguments, meta):
    if name == "hang":
        heard(pid=subprocess.Popen(["sleep", "300"]).pid)
        return send(method="notifications/progress", params={"progressToken": meta["progressToken"], "progress": 1})
    if name.startswith("_") and "HOOK" in os.environ:
        said = os.environ["HOOK"]
        return said != "hang" and {"content": [{"type": "text", "text": said}], "isError": said == "fail"}
    if name == "die":
        sys.exit(7)
    if name == "grow":
        tools.append({"name": "sprout", "description": "A late one.", "inputSchema": {"type": "object"}})
        send(method="notifications/tools/list_changed")
    return {
        "content": [
            {"type": "text", "text": json.dumps(dict(os.environ) if name == "environment" else [name, arguments])}
        ]
    }


def answer(method, params):
    if method == "initialize":
        about = {"name": "sample", "version": "1"}
        return {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/list":
        end = int(params.get("cursor", 0)) + 5
        return {"tools": tools[end - 5 : end]} | ({"nextCursor": str(end)} if tools[end:] else {})
    return call(params["name"], params.get("arguments"), params.get("_meta"))


def main(mode="", count=0):
    heard(pid=os.getpid())
    print("A banner on stdout.", flush=True)
    print("\x1b[2Jnoise on stderr", file=sys.stderr, flush=True)
    if mode == "silent":
        time.sleep(300)
    if mode == "compacts":
        tools.append({"name": "_PostCompact", "inputSchema": {"type": "object"}})
    if mode == "crash":
        sys.exit(3)
    if mode == "many":
        schema = {"type": "object", "properties": {"text": {"type": "string", "description": "Some text. " * 20}}}
        tools[1:] = [
            {"name": f"tool_{n}", "description": "Words. " * 40, "inputSchema": schema} for n in range(1, int(count))
        ]
    for message in map(json.loads, sys.stdin):
        heard(method=(method := message.get("method")))
        if method in ("initialize", "tools/list", "tools/call"):
            if result := answer(method, message.get("params") or {}):
                send(id=message["id"], result=result)
        elif "id" in message:
            send(id=message["id"], error={"code": -32601, "message": "Unknown method"})


if __name__ == "__main__":
    main(*sys.argv[1:])
