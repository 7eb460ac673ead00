from tests.support.model import Call, Say
from tests.support.sandboxed import appears


async def test_what_a_leftover_wrote_is_rewound_and_what_the_user_wrote_is_not(start, server, project):
    agent = await start(mode="guided")
    (project / "dev.sh").write_text("until [ -e go ]; do sleep .02; done; touch made; sleep 60")
    server.script(Say("", Call("bash", command="sh dev.sh >/dev/null 2>&1 &")), Say("done"))
    await agent.turn("serve")
    (project / "go").touch()
    await appears(project / "made")
    preview = await agent.command("/rewind 1 code")
    assert [(file.verb, file.chosen) for file in preview.files] == [("stop", True), ("delete", True)]
    await preview.accept([file.path for file in preview.files])
    assert (project / "go").exists() and not (project / "made").exists()
