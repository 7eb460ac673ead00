import asyncio
import os

import pytest

from astrid.protocol.errors import UsageError
from astrid.protocol.events import Answer, Approval, Picked, Question, Ran, Remark, Spent
from tests.support.model import Say
from tests.support.sandboxed import git, put

TEXT = "Fix $(touch pwned) `id` 'it'\n\n# Why\n```\nrm -rf / is \"text\" here\n```"
YES = Picked((0,))


async def ship(driver, command, *answers, meanwhile=lambda: None):
    asked = len(driver.events(Question))
    await driver.command(command)
    for number, answer in enumerate(answers, asked + 1):
        question = await driver.until(Question, number)
        meanwhile()
        driver.session.answer(question.id, answer)
    return await asyncio.wait_for(driver.session.wait(), 60)


async def test_only_the_shown_files_are_committed_and_text_stays_text(start, server, project):
    for name in ("README.md", "*", "-n $(x).py"):
        put(project / name, "new words\n")
    put(project / ".env", "DB_PASSWORD=correct-horse-battery\n")
    put(project / ".git/hooks/commit-msg", '#!/bin/sh\necho "Checked-by: hook" >> "$1"\n')
    (project / ".git/hooks/commit-msg").chmod(0o755)
    server.script(Say("First try"), Say("Second try"), Say("ok"))
    driver = await start()
    outcome = await ship(driver, "/commit mention #12", Picked(words="shorter"), Picked((0,), document=TEXT))
    assert (outcome.stop, driver.events(Approval)) == ("done", [])
    assert git(project, "log", "-1", "--format=%B").strip() == f"{TEXT}\nChecked-by: hook"
    assert git(project, "status", "--porcelain") == "?? .env\n"
    first = driver.events(Question)[0]
    assert first.document == "First try" and "Left out" in first.markdown()
    assert any("A -n $(x).py" in remark.text for remark in driver.events(Remark))
    sent = server.requests[1].user_text
    assert all(part in sent for part in ("+new words", "mention #12", "shorter", "First try")) and "horse" not in sent
    assert [spent.purpose for spent in driver.events(Spent)] == ["/commit", "/commit"]
    await driver.turn()
    assert "First try" not in str(server.requests[2].body)


async def test_what_is_staged_is_the_commit_unless_it_is_secret_or_changes(start, server, project):
    for name in ("a.py", "b.py", ".env"):
        put(project / name, "x = 1\n")
    git(project, "add", "a.py", ".env")
    driver = await start()
    with pytest.raises(UsageError, match=r"A secret file is staged: \.env"):
        await driver.command("/commit")
    git(project, "restore", "--staged", ".env")
    server.script(Say("Add a"), Say("Add a"), Say("Add both"))
    await ship(driver, "/commit", Picked())
    outcome = await ship(driver, "/commit", YES, meanwhile=lambda: git(project, "add", "b.py"))
    assert "no longer those that were shown" in outcome.reason
    assert git(project, "log", "--format=%s") == "start\n"
    put(project / "a.py", "x = 2\n")
    await ship(driver, "/commit", YES)
    assert git(project, "status", "--porcelain") == " M a.py\n?? .env\n"


async def test_an_edit_made_while_an_approval_waits_is_not_committed(start, server, project):
    put(project / "a.py", "x = 1\n")
    server.script(Say("Add a"))
    driver = await start(permissions={"ask": ["bash(git commit *)"]})
    shipping = asyncio.create_task(ship(driver, "/commit", YES))
    approval = await driver.until(Approval)
    put(project / "a.py", "x = 'never shown'\n")
    driver.session.answer(approval.id, Answer("once"))
    assert "no longer those that were shown" in (await shipping).reason
    assert git(project, "log", "--format=%s") == "start\n"


async def test_a_refused_commit_leaves_the_index_alone_and_keeps_the_message(start, server, project):
    for name in ("new.py", "intended.py"):
        put(project / name, "x = 1\n")
    git(project, "add", "--intent-to-add", "intended.py")
    put(hook := project / ".git/hooks/pre-commit", "#!/bin/sh\nexit 1\n")
    hook.chmod(0o755)
    server.script(Say("Add two"))
    driver = await start()
    assert (await ship(driver, "/commit", Picked((0,), document="My own words"))).stop == "error"
    assert git(project, "status", "--porcelain") == " A intended.py\n?? new.py\n"
    hook.unlink()
    await ship(driver, "/commit", YES)
    assert (git(project, "log", "-1", "--format=%s"), len(server.requests)) == ("My own words\n", 1)


async def test_a_deny_rule_holds(start, server, project):
    put(project / "a.py", "x = 1\n")
    server.script(Say("Add a"))
    outcome = await ship(await start(permissions={"deny": ["bash(git commit *)"]}), "/commit", YES)
    assert (outcome.stop, git(project, "log", "--format=%s")) == ("error", "start\n")


async def test_the_users_own_commit_command_wins(start, server, home):
    put(home / ".claude/commands/commit.md", "Commit it my way.")
    server.script(Say("ok"))
    await ship(await start(), "/commit")
    assert "my way" in str(server.requests[0].body)


async def test_headless_only_drafts(start, server, project):
    put(project / "a.py", "x = 1\n")
    server.script(Say("```\nAdd a\n```"))
    view = await (await start(attended=False)).command("/commit")
    assert "Add a" in view.markdown and "only a draft" in view.markdown
    assert git(project, "status", "--porcelain") == "?? a.py\n"


async def test_a_pull_request_from_the_default_branch(start, server, project, tmp_path, monkeypatch):
    git(tmp_path, "init", "-q", "--bare", "bare.git")
    git(project, "remote", "add", "origin", str(tmp_path / "bare.git"))
    git(project, "push", "-q", "origin", "main")
    put(tmp_path / "bin/gh", "#!/bin/sh\nprintf '<%s>' \"$@\"\n")
    (tmp_path / "bin/gh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    driver = await start(sandbox={"enabled": False})  # the sandbox would hide a remote that is a folder
    driver.answers = ["once"] * 4
    with pytest.raises(UsageError, match="nothing that main lacks"):
        await driver.command("/pr")
    put(project / "a.py", "x = 1\n")
    server.script(Say(TEXT))
    assert (await ship(driver, "/pr", YES)).stop == "done"
    title, body = TEXT.split("\n\n")
    assert f"<pr><create><--base=main><--title={title}><--body={body}>" in driver.events(Ran)[-1].output
    assert git(tmp_path / "bare.git", "log", "--format=%s", "main..fix-touch-pwned-id-it") == f"{title}\n"
    assert git(project, "log", "--format=%s", "main") == "start\n"
