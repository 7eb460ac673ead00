"""Reads a PDF by pages for `read_file`: each page's text, or the page as an image where it has none."""

import asyncio
import base64
import contextlib
import importlib.util
import json
import os
import sys
from io import BufferedReader
from pathlib import Path
from typing import Any

from astrid.guard.sandbox.plan import Launch, SandboxRequest, last_line
from astrid.protocol.errors import ToolError
from astrid.protocol.text import valid
from astrid.tools import pdf_worker
from astrid.tools.context import ToolContext

_SECONDS = 15
_FILE_BYTES = 256 * 1024 * 1024  # PDFium searches the whole of a damaged file
_MARK, _MARK_WITHIN = b"%PDF-", 1024  # viewers accept other bytes before the mark
_FAULTS = {
    "encrypted": "is encrypted, and opens only with a password. Ask the user for a copy without one.",
    "damaged": "is a damaged or incomplete PDF. Get it again, or repair a copy with a program such as qpdf.",
}


def is_pdf(path: Path, file: BufferedReader) -> bool:
    """The name is not enough, as a Git LFS pointer or an error page may have been saved under it."""
    start = file.peek(_MARK_WITHIN)[:_MARK_WITHIN]
    return _MARK in start if path.suffix.lower() == ".pdf" else start.startswith(_MARK)


async def read_pdf(
    context: ToolContext, path: Path, first: int, limit: int | None, room: int
) -> tuple[str, list[bytes]]:
    """The text of the pages that fit in `room` bytes, and a PNG of each that has none. At least one page is given."""
    label = context.label(path)
    lines, failure = await _run_worker(context, path, first, limit or room, room)
    if not lines:
        raise ToolError(f"{label} could not be opened as a PDF: {failure}.")
    count, *pages = lines
    if count in _FAULTS:
        raise ToolError(f"{label} {_FAULTS[count]}")
    if first > count:
        raise ToolError(f"{label} ends at page {count}. Use a lower offset.")
    images: list[bytes] = []
    parts = []
    for number, page in enumerate(pages, first):
        heading = f"Page {number} of {count}"
        if page["png"]:
            images.append(base64.b64decode(page["png"]))
            parts.append(f"[{heading} has no text. It is image {len(images)}.]")
        else:
            parts.append(f"[{heading}]\n{valid(page['text'])}" if page["text"] else f"[{heading} is blank.]")
    following = first + len(pages)
    if failure and not pages:  # after other pages it may only have lacked time, so the next call tries it again
        way_on = f" Go on with offset={first + 1}." if first < count else ""
        raise ToolError(f"Page {first} of {label} could not be read: {failure}.{way_on}")
    if following <= count:
        parts.append(f"[More follows: go on with offset={following}.]")
    return "\n\n".join(parts), images


async def _run_worker(context: ToolContext, path: Path, *numbers: int) -> tuple[list[Any], str]:
    """The whole lines that it wrote, and why it broke off if it did."""
    with context.open(path) as file:
        if os.fstat(file.fileno()).st_size > _FILE_BYTES:
            way_out = "Use bash to copy out the pages that you need, with a program such as qpdf."
            raise ToolError(f"{context.label(path)} is a PDF of over {_FILE_BYTES:,} bytes. {way_out}")
        launch = await _launch(context, numbers)
        process = await context.processes.spawn(launch.argv, Path("/"), launch.environment, file.fileno())
    output, seconds = bytearray(), min(_SECONDS, context.limits.command_seconds)
    failure = f"it took over {seconds:g} s"
    with contextlib.suppress(TimeoutError):
        async with context.processes.supervise(process), asyncio.timeout(seconds):
            async for chunk in process.output():
                output += chunk
            failure = "it is damaged or too complex" if process.code else ""
    try:
        return [json.loads(line) for line in output.split(b"\n")[:-1]], failure
    except ValueError:  # the sandbox or Python has said why it did not start
        return [], last_line(bytes(output))


async def _launch(context: ToolContext, numbers: tuple[int, ...]) -> Launch:
    """The worker in the sandbox, where it can neither write nor go online, as a PDF may be made to attack PDFium."""
    python, script = os.path.realpath(sys.executable), os.path.realpath(pdf_worker.__file__)
    packages = await asyncio.to_thread(_package_folders)
    argv = ["/usr/bin/env", f"PYTHONPATH={os.pathsep.join(packages)}", python, "-P", "-S", script, *map(str, numbers)]
    own_files = (python, script, os.path.realpath(f"{sys.base_prefix}/lib"), *packages)
    return await context.sandbox.wrap(argv, Path("/"), SandboxRequest(read_only=True, own_files=own_files))


def _package_folders() -> list[str]:
    """Where the packages that the worker imports are installed."""
    specs = map(importlib.util.find_spec, ("pypdfium2", "PIL"))
    return sorted({os.path.realpath(Path(spec.origin).parents[1]) for spec in specs if spec and spec.origin})
