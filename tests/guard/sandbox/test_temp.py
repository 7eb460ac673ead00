"""The file tools and commands see one /tmp."""

import os
from pathlib import Path

import pytest

from astrid.guard.action import Running
from astrid.protocol.effects import Read, Write
from astrid.protocol.errors import ToolError
from astrid.tools.edit import EditFile, WriteFile, edit_file, write_file
from astrid.tools.read import ReadFile, read_file
from astrid.tools.search import Glob, Grep, ListDirectory, glob, grep, list_directory
from tests.support.model import Call, Say


@pytest.fixture
def name():
    path = Path(f"/tmp/astrid-test-{os.urandom(6).hex()}")
    yield path
    path.unlink(missing_ok=True)


async def unasked(action):
    assert action.effects == ()
    return (await action.run(Running("call", len))).content


async def test_every_tool_sees_what_another_wrote(box, name):
    context, file = box.context, f"{name}/repro.c"
    created = await unasked(write_file(context, WriteFile(file, "one\n")))
    assert created.startswith(f"Created {file}.") and Path(created.split()[-1][:-1]).read_text() == "one\n"
    await box.ok(f"echo two >>{file}")
    assert await unasked(read_file(context, ReadFile(file))) == "1\tone\n2\ttwo"
    await unasked(edit_file(context, EditFile(file, "one", "three")))
    assert await box.ok(f"cat {file}") == "three\ntwo"
    assert await unasked(glob(context, Glob(f"{name}/*.c"))) == file
    assert await unasked(grep(context, Grep("two", "/tmp"))) == f"{file}:2:two"
    assert await unasked(list_directory(context, ListDirectory(str(name)))) == "repro.c"
    assert not name.exists()


async def test_a_link_leads_no_tool_out(box, name, user_home):
    await box.ok(f"ln -s {user_home} {name}; echo a >/tmp/a; ln -s /tmp/a /tmp/b; ln -s $PWD/src /tmp/src")
    for path in (f"{name}/diary.txt", f"{name}/new"):
        with pytest.raises(ToolError, match="link out"):
            write_file(box.context, WriteFile(path, ""))
    assert "diary" not in await unasked(grep(box.context, Grep("dear", "/tmp")))
    assert await unasked(read_file(box.context, ReadFile("/tmp/b"))) == "1\ta"
    assert Write(box.root / "src/a.txt") in write_file(box.context, WriteFile("/tmp/src/a.txt", "")).effects


async def test_the_users_own_file_is_still_read_by_way_of_the_gate(box, name):
    name.write_text("the user's")
    assert read_file(box.context, ReadFile(str(name))).effects == (Read(name),)
    await unasked(write_file(box.context, WriteFile(str(name), "the model's")))
    assert name.read_text() == "the user's" and await box.ok(f"cat {name}") == "the model's"
    assert box.context.resolve_attachment(str(name)) == name == box.context.resolve(str(name))


async def test_an_allow_rule_means_the_real_file(start, server, name):
    agent = await start(permissions={"allow": [f"write({name})", f"read({name})"]})
    server.script(Say("", Call("write_file", file_path=str(name), content="for the script")), Say("Done."))
    await agent.turn()
    assert name.read_text() == "for the script"


async def test_deny_rules_still_hold(box, name):
    box.deny.append("write(/tmp/**)")
    assert write_file(box.context, WriteFile(str(name), "")).effects == (Write(name),)


@pytest.mark.parametrize("kind", ["Landlock"])
async def test_without_mounts_the_result_names_the_place_that_commands_can_use(box, name):
    place = (await unasked(write_file(box.context, WriteFile(str(name), "a")))).removeprefix("Created ")[:-1]
    assert await box.ok(f"cat {place} $TMPDIR/{name.name}; echo b >{place}") == "aa"
    assert await unasked(read_file(box.context, ReadFile(place))) == "1\tb"
