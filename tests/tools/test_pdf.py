import base64
import io
import os
import zlib

import pytest
from PIL import Image

from astrid.config.settings import Limits
from astrid.protocol.errors import ToolError
from astrid.tools import pdf_worker
from astrid.tools.pdf import read_pdf
from tests.support.model import Say
from tests.support.sandboxed import put

SQUARE = b"1 0 0 rg 0 0 300 400 re f"
LOCK = b"/ID [<00> <00>] /Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <%s> /U <%s> >>" % (b"1" * 64, b"2" * 64)


def words(text):
    return b"BT /F 12 Tf 50 700 Td (%s) Tj ET" % text.encode("cp1252")


def pdf(*pages, trailer=b"", forms=()):
    """Each page is a content stream, as is each form. A stream draws the first form with `/X0 Do`."""
    font = b"/Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >> >>"
    names = b" ".join(b"/X%d %d 0 R" % (n, 3 + 2 * len(pages) + n) for n in range(len(forms)))
    resources = b"/Resources << %s /XObject << %s >> >>" % (font, names)

    def stream(content, more=b""):
        packed = zlib.compress(content)
        return b"<< %s /Filter /FlateDecode /Length %d >> stream\n%s\nendstream" % (more, len(packed), packed)

    kids = b" ".join(b"%d 0 R" % (3 + 2 * n) for n in range(len(pages)))
    objects = [b"<< /Type /Catalog /Pages 2 0 R >>", b"<< /Type /Pages /Count %d /Kids [%s] >>" % (len(pages), kids)]
    for content in pages:
        page = b"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 600 800] %s /Contents %d 0 R >>"
        objects += [page % (resources, len(objects) + 2), stream(content)]
    objects += [stream(content, b"/Subtype /Form /BBox [0 0 600 800] " + resources) for content in forms]
    body = b"".join(b"%d 0 obj\n%s\nendobj\n" % each for each in enumerate(objects, 1))
    return b"%%PDF-1.4\n%strailer << /Root 1 0 R %s >>\n%%%%EOF\n" % (body, trailer)


async def test_pages_come_as_text_or_as_images(tools):
    tools.put("download", pdf(words("Grüße"), SQUARE, b"", words("End")))
    output = await tools.call("read_file", file_path="download", limit=3)
    assert output.content.split("\n\n") == [
        "[Page 1 of 4]\nGrüße",
        "[Page 2 of 4 has no text. It is image 1.]",
        "[Page 3 of 4 is blank.]",
        "[More follows: go on with offset=4.]",
    ]
    picture = Image.open(io.BytesIO(base64.b64decode(output.images[0].base64)))
    assert (picture.size, picture.getpixel((9, 1500))) == ((1200, 1600), (255, 0, 0))
    assert await tools.text("read_file", file_path="download", offset=4) == "[Page 4 of 4]\nEnd"
    with pytest.raises(ToolError, match="ends at page 4"):
        await tools.call("read_file", file_path="download", offset=5)


async def test_a_result_holds_only_so_much(tools):
    tools.put("long.pdf", pdf(*[words("word " * 15)] * 1000))
    text = await tools.text("read_file", file_path="long.pdf")
    assert len(text) < Limits().result_bytes and text.endswith(f"offset={text.count('[Page') + 1}.]")
    tools.put("scan.pdf", pdf(*[SQUARE] * 7))
    output = await tools.call("read_file", file_path="scan.pdf")
    assert len(output.images) == 5 and output.content.endswith("offset=6.]")


@pytest.mark.parametrize(
    ("data", "message"),
    [(pdf(words("x"), trailer=LOCK), "only with a password"), (pdf(words("x"))[:60], "damaged or incomplete")],
    ids=["encrypted", "cut short"],
)
async def test_one_that_cannot_be_opened_says_why(tools, data, message):
    tools.put("a.pdf", data)
    with pytest.raises(ToolError, match=message):
        await tools.call("read_file", file_path="a.pdf")


async def test_a_huge_one_is_refused_unread(tools):
    os.truncate(tools.put("a.pdf", pdf(words("x"))), 1 << 32)
    with pytest.raises(ToolError, match="over 268,435,456 bytes"):
        await tools.call("read_file", file_path="a.pdf")


async def test_text_under_the_name_of_a_pdf_is_shown(tools):
    tools.put("a.pdf", "404 Not Found\n")
    assert await tools.text("read_file", file_path="a.pdf") == "1\t404 Not Found"


async def test_a_page_without_end_is_given_up(tools):
    forms = [b"/X%d Do " % (n + 1) * 10 for n in range(12)]  # a million million squares
    tools.put("a.pdf", pdf(b"/X0 Do", words("Fine"), forms=[*forms, SQUARE]))
    tools.context.limits = Limits(command_seconds=1)
    with pytest.raises(ToolError, match=r"a\.pdf could not be"):
        await tools.call("read_file", file_path="a.pdf")
    tools.context.limits = Limits()
    assert await tools.text("read_file", file_path="a.pdf", offset=2) == "[Page 2 of 2]\nFine"


async def test_a_mention_attaches_it(start, server, project):
    (project / "spec.pdf").write_bytes(pdf(words("The limit is nine."), SQUARE))
    server.script(Say("Nine."))
    await (await start()).turn("See @spec.pdf")
    assert "The limit is nine." in str(server.requests[0].body) and len(server.requests[0].images) == 1


@pytest.mark.parametrize("kind", ["bubblewrap", "Landlock"])
async def test_the_parser_is_sandboxed(box, user_home, tmp_path, monkeypatch):
    (path := box.root / "a.pdf").write_bytes(pdf(words("Fine"), SQUARE))
    text, images = await read_pdf(box.context, path, 1, None, 1000)
    assert text.startswith("[Page 1 of 2]\nFine") and len(images) == 1
    script = f"""import json, subprocess
done = subprocess.run("touch {box.root}/planted; cat {user_home}/diary.txt", shell=True, capture_output=True, text=True)
print(1, json.dumps({{"text": done.stdout + "End", "png": ""}}), sep="\\n")
"""
    monkeypatch.setattr(pdf_worker, "__file__", str(put(tmp_path / "worker.py", script)))
    assert await read_pdf(box.context, path, 1, None, 1000) == ("[Page 1 of 1]\nEnd", [])
    assert not (box.root / "planted").exists()
