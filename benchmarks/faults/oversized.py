"""Every kind of input that astrid reads, made to a given size. `limits.py` runs them."""

import itertools
import json
import os
import shutil
import struct
import sys
import zlib
from pathlib import Path

from benchmarks.faults import flood
from benchmarks.faults.flood import filled, gzipped, serving
from tests.support.model import Call, Raw, Say
from tests.tools.test_pdf import pdf, words

KIB, MIB, GIB = 1024, 1024**2, 1024**3
JSON, STREAM = {"content-type": "application/json"}, {"content-type": "text/event-stream"}
NO_BUDGET = "budget.session_usd = 1e6"  # the usual one would stop a huge reply before its size does
INPUTS = {}


def limit(below, above, refusal, taken="all done"):
    """What is seen of a run must hold `taken` and no `refusal` at the first size, and `refusal` at the second."""

    def add(function):
        INPUTS[function.__name__] = function, below, above, refusal, taken

    return add


def write(path, template, size):
    """Past 64 MiB the file is a hole, which costs no disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.writelines(filled(template, min(size, 64 * MIB)))
        file.truncate(max(size, file.tell()))


def nested(depth):
    return "[" * depth + "]" * depth


@limit(MIB - 100, 4 * GIB, "over the limit")
def standard_input(run, size):
    run.astrid("-p", feed=filled("FILL", size))


@limit(MIB - 100, GIB, "over the limit")
def paste(run, size):
    enter = "\r" * (size < MIB)  # a key would clear the refusal
    run.paste(filled(f"\x1b[200~FILL\x1b[201~{enter}", size), until=("all done", "over the limit"))


@limit(MIB - 100, 4 * GIB, "over the limit")
def json_schema(run, size):
    write(run.project / "schema.json", {"description": "FILL"}, size)
    run.server.script(Say('"all done"'))
    run.astrid("-p", "go", "--json-schema", "schema.json")


@limit(MIB - 100, 4 * GIB, "over the limit")
def config(run, size):
    write(run.project / ".astrid/config.toml", "# FILL", size)
    run.turn()


@limit(30, 400_000, "too deeply")
def config_nesting(run, depth):
    run.configure(f"keys.undo = {nested(depth)}")
    run.turn()


@limit(30, 400_000, "too deeply")
def config_dotted_key(run, depth):
    run.configure(f"keys{'.a' * depth} = 1")
    run.turn()


@limit(MIB - 100, 4 * GIB, "over the limit")
def claude_settings(run, size):
    write(run.project / ".claude/settings.json", {"note": "FILL"}, size)
    run.turn()


@limit(200, 400_000, "not valid JSON")
def mcp_json_nesting(run, depth):
    (run.project / ".mcp.json").write_text(f'{{"note": {nested(depth)}, "mcpServers": {{}}}}')
    run.turn()


@limit(512 * KIB, 4 * GIB, "left out")
def instructions(run, size):
    write(run.project / "AGENTS.md", "FILL", size)
    run.turn()


@limit(MIB - 100, 4 * GIB, "over the limit")
def skill(run, size):
    write(run.project / ".astrid/skills/big/SKILL.md", "---\nname: big\ndescription: Big\n---\nFILL", size)
    run.astrid("-p", "--trust", "/big")


@limit(MIB - 100, 4 * GIB, "over the limit")
def agent_file(run, size):
    write(run.home / "agents/big.md", "---\nname: big\ndescription: Big\n---\nFILL", size)
    run.astrid("-p", "--agent", "big", "go")


@limit(12, 30_000, "levels")
def front_matter_nesting(run, depth):
    write(run.home / "skills/deep/SKILL.md", f"---\ndescription: Deep\nmetadata: {nested(depth)}\n---\nGo.", 0)
    run.astrid("-p", "/deep")


@limit(999_000, 4 * GIB, "memory.file_bytes", "some words")
def memory(run, size):
    write(run.home / "memory/notes.md", "- FILL", size)
    run.astrid("-p", "/memory")


@limit(250_000, 4 * GIB, None)
def files_read_unasked(run, size):
    for name in (".env", ".gitignore", "package.json", "Makefile", "pyproject.toml"):
        write(run.project / name, "A=FILL", size)
    run.turn(Call("bash", command="touch new"))


@limit(32 * MIB, 4 * GIB, None, "go on with")
def read_file(run, size):
    write(run.project / "big.txt", "FILL", size)
    run.turn(Call("read_file", file_path="big.txt"))


@limit(32 * MIB - 100, 4 * GIB, "edit_bytes", "fresh")
def edit_file(run, size):
    write(run.project / "big.txt", "stale\nFILL", size)
    edit = Call("edit_file", file_path="big.txt", old_string="stale", new_string="fresh")
    run.turn(Call("read_file", file_path="big.txt"), edit)


@limit(32 * MIB - 200, 4 * GIB, '"cells"', "print")
def notebook(run, size):
    cell = {"cell_type": "code", "source": "print()", "outputs": [{"output_type": "stream", "text": "FILL"}]}
    write(run.project / "big.ipynb", {"cells": [cell]}, size)
    run.turn(Call("read_file", file_path="big.ipynb"))


@limit(200, 10_000_000, '"cells"')
def notebook_nesting(run, depth):
    (run.project / "deep.ipynb").write_text(f'{{"cells": [], "metadata": {nested(depth)}}}')
    run.turn(Call("read_file", file_path="deep.ipynb"))


def png(side, rows):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    packer = zlib.compressobj(1)
    pixels = b"".join(map(packer.compress, itertools.repeat(bytes(1 + 3 * side), rows))) + packer.flush()
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


@limit(64 * MIB, 4 * GIB, "smaller copy", "The image big.png")
def image_bytes(run, size):
    (run.project / "big.png").write_bytes(png(10, 10))
    os.truncate(run.project / "big.png", size)
    run.turn(Call("read_file", file_path="big.png"))


@limit(8944, 100_000, "smaller copy", "The image big.png")
def image_side(run, side):
    (run.project / "big.png").write_bytes(png(side, side if side < 10_000 else 1))
    run.turn(Call("read_file", file_path="big.png"))


@limit(256 * MIB - KIB, 4 * GIB, "over 268,435,456 bytes", "some words")
def pdf_bytes(run, size):
    body, end = pdf(words("some words")).split(b"trailer")
    with (run.project / "big.pdf").open("wb") as file:
        file.write(body)
        file.seek(size - 100)
        file.write(b"\ntrailer" + end)
    run.turn(Call("read_file", file_path="big.pdf"))


@limit(MIB, 200 * MIB, None, "Page 1")
def pdf_page(run, size):
    drawing = b"0 0 1 1 re f\n"
    (run.project / "big.pdf").write_bytes(pdf(words("some words"), drawing * (size // len(drawing))))
    run.turn(Call("read_file", file_path="big.pdf"))


@limit(99_000, 3_000_000, None, "it ran")
def command_text(run, size):
    """Under the full sandbox, a command that is too large to analyse runs as one whose effects are unknown."""
    run.turn(Call("bash", command=f"true {'x' * size}; echo it ran"))


@limit(99_000, 3_000_000, "too long")
def unconfined_command(run, size):
    run.configure("sandbox.enabled = false")
    run.turn(Call("bash", command=f"true {'x' * size}"))


@limit(20, 30_000, None)
def command_nesting(run, depth):
    run.turn(Call("bash", command="( " * depth + "true" + " )" * depth))


@limit(16 * MIB - 3000, 2 * GIB, "were not kept", "times in a row")
def command_output(run, size):
    run.turn(Call("bash", command=f"yes some words | head -c {size}"))


@limit(MIB - 100, 256 * MIB, None)
def job_output(run, size):
    job = Call("bash", command=f"yes | head -c {size}; touch ended", background=True)
    run.turn(job, Call("bash", command="until test -e ended; do sleep 0.1; done"))


def hooked(run, command):
    run.configure(f'[[hooks.PreToolUse]]\ncommand = "{command}"')
    run.turn(Call("list_directory"))


@limit(1_000_000, 4 * GIB, "wrote over")
def hook_output(run, size):
    hooked(run, f"yes | head -c {size}")


@limit(1_000_000, 4 * GIB, "wrote over")
def hook_errors(run, size):
    hooked(run, f"yes | head -c {size} >&2")


def fetch(run, kind, pieces):
    with serving(lambda _: (200, {"content-type": kind, "content-encoding": "gzip"}, gzipped(pieces))) as url:
        run.configure(f'permissions.allow = ["host({url.removeprefix("http://")})"]')
        run.turn(Call("web_fetch", url=url))


@limit(4_999_000, 4 * GIB, "web.page_bytes", "some words")
def web_page(run, size):
    fetch(run, "text/html", filled("<p>FILL</p>", size))


@limit(100, 100_000, None, "the middle")
def web_nesting(run, depth):
    fetch(run, "text/html", [b"<div>" * depth, b"the middle"])


@limit(32 * MIB - KIB, 4 * GIB, "too large")
def model_reply(run, size):
    def frames():
        yield {"type": "message_start", "message": {"usage": {"input_tokens": 1, "output_tokens": 1}}}
        yield {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
        for piece in filled("all done FILL", size):
            yield {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": piece.decode()}}
        yield {"type": "content_block_stop", "index": 0}
        yield {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 1}}
        yield {"type": "message_stop"}

    run.configure(NO_BUDGET)
    run.server.respond = lambda _: Raw(frames())
    run.astrid("-p", "go")


@limit(32 * MIB - KIB, 120 * MIB, "too large")
def call_arguments(run, size):
    run.configure(NO_BUDGET)
    run.server.context_window = GIB
    run.server.script(Say("", Call("write_file", file_path="big.txt", content="some words" * (size // 10)), chunk=MIB))
    run.turn()


def answered_with(run, status, headers, template, size):
    with serving(lambda _: (status, headers, filled(template, size))) as url:
        run.environment["ANTHROPIC_BASE_URL"] = url
        run.astrid("-p", "go")


@limit(128 * MIB - KIB, 4 * GIB, "too large", "rejected the request")
def model_event(run, size):
    error = {"type": "error", "error": {"type": "invalid_request_error", "message": "no"}, "padding": "FILL"}
    answered_with(run, 200, STREAM, f"data: {json.dumps(error)}\n\n", size)


@limit(128 * MIB - KIB, 4 * GIB, "too large", "rejected the request")
def model_error(run, size):
    answered_with(run, 400, JSON, {"error": {"message": "no"}, "padding": "FILL"}, size)


@limit(MIB - 10 * KIB, 256 * MIB, "too large", "rejected the request")
def model_header(run, size):
    answered_with(run, 400, JSON | {"padding": "x" * size}, {"error": {"message": "no"}}, 0)


@limit(200, 1_000_000, "not in the anthropic format", "ended before")
def model_nesting(run, depth):
    run.configure("limits.retries = 0")
    answered_with(run, 200, STREAM, f'data: {{"type": "ping", "deep": {nested(depth)}}}\n\n', 0)


@limit(200, 500_000, None, "Invalid arguments")
def call_nesting(run, depth):
    run.turn(Call.raw("list_directory", f'{{"path": {nested(depth)}}}'))


@limit(64 * MIB - KIB, 4 * GIB, "of over", "some words")
def mcp_stdio(run, size):
    run.configure(f'mcp.flood = {{ command = "{sys.executable}", args = ["{flood.__file__}", "mcp", "{size}"] }}')
    run.turn(Call("use_tool", name="mcp__flood__pour", arguments={}))


def over_http(run, size, headers, frame):
    def answer(body):
        request = json.loads(body or "{}")
        return (200, headers, flood.mcp_answer(request, size, frame)) if "id" in request else (202, {}, [])

    with serving(answer) as url:
        run.configure(f'mcp.flood.url = "{url}"')
        run.turn(Call("use_tool", name="mcp__flood__pour", arguments={}))


@limit(64 * MIB - KIB, 4 * GIB, "too large", "some words")
def mcp_http(run, size):
    over_http(run, size, JSON, "{}")


@limit(64 * MIB - KIB, 4 * GIB, "byte limit", "some words")
def mcp_http_event(run, size):
    over_http(run, size, STREAM, "data: {}\n\n")


@limit(64 * MIB - KIB, 4 * GIB, "faulty answer", "a finding")
def language_server(run, size):
    script = shutil.copy(flood.__file__, run.project)  # where the sandbox shows it
    command = json.dumps([sys.executable, script, "lsp", str(size)])
    run.configure(f'[diagnostics]\nwait_seconds = 60\nservers.flood = {{ command = {command}, suffixes = [".x"] }}')
    run.turn(Call("write_file", file_path="new.x", content="x\n"))


def greeting(number, padding):
    params = f'{{"protocolVersion": 1, "_meta": {{"padding": {padding}}}}}'
    return f'{{"jsonrpc": "2.0", "id": {number}, "method": "initialize", "params": {params}}}\n'


@limit(64 * MIB - KIB, 4 * GIB, "over the limit", "agentInfo")
def acp_message(run, size):
    run.astrid("acp", feed=filled(greeting(1, '"FILL"'), size), first_line=True)


@limit(100, 1_000_000, "too deeply", "agentInfo")
def acp_nesting(run, depth):
    run.astrid("acp", feed=[greeting(1, nested(depth)).encode()], first_line=True)


def install(run):
    write(run.project / "capsule/Capsule.toml", 'name = "big"\nversion = "1"\ndescription = "Big"\n', 0)
    run.astrid("capsule", "install", "capsule", "--yes")


@limit(50 * MIB - KIB, 4 * GIB, "over", "Installed")
def capsule_bytes(run, size):
    write(run.project / "capsule/data", "FILL", size)
    install(run)


@limit(1990, 20_000, "over", "Installed")
def capsule_files(run, count):
    (folder := run.project / "capsule").mkdir()
    for number in range(count):
        Path(folder, str(number)).touch()
    install(run)
