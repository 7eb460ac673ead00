"""The review screen. `PYTEST_REDRAW=1` draws the snapshots anew."""

import pytest

from tests.plugins.review.test_review import EDITED, LINES, commit
from tests.support.model import Say
from tests.support.screen import using


@pytest.fixture
def changed(project):
    commit(project, {"a.txt": LINES})
    (project / "a.txt").write_text(EDITED)
    (project / "b.txt").write_text("[bold]see @a.txt\n")
    return project


@pytest.mark.parametrize("size", [(80, 24), (160, 45)])
async def test_comments_are_shown_and_sent_as_one_message(server, changed, size):
    server.script(Say("On it."))
    async with using(changed, size) as user:
        user.send("/diff uncommitted")
        await user.sees("hunk 1/2")
        user.press(*"vjcWhy?", "enter")
        await user.sees("You Why?", "1 comment")
        user.check_snapshot("review", user.text + "\n")
        user.press(*"nncDrop it", "enter", "s")
        await user.sees("On it.")
    sent = str(server.requests[0].body["messages"])
    assert all(part in sent for part in ("a.txt:2", "-line 2", "Why?", "b.txt:1", "Drop it")) and "line 15" not in sent


async def test_a_hunk_is_taken_back_once_confirmed_and_unsent_comments_are_kept(changed):
    async with using(changed) as user:
        user.send("/diff uncommitted")
        await user.sees("hunk 1/2")
        user.press(*"xnnxy")
        await user.sees("Taken back", "hunk 1/1")
        assert (changed / "a.txt").read_text() == LINES.replace("line 2\n", "two\n")
        user.press("u")
        await user.sees("The change is back")
        assert (changed / "a.txt").read_text() == EDITED
        user.press(*"cLater", "enter", "q")
        await user.until(lambda: "Later" in user.app.dock.draft.expanded)


async def test_comments_are_in_the_draft_after_the_terminal_closed(changed):
    async with using(changed) as user:
        user.send("/diff uncommitted")
        await user.sees("hunk 1/2")
        user.press(*"cLater", "enter")
        await user.sees("1 comment")
    async with using(changed) as user:
        await user.until(lambda: "Later" in user.app.dock.draft.expanded)


async def test_a_finding_opens_at_its_line(server, changed):
    server.script(Say("- a.txt:15: This is never read."))
    async with using(changed) as user:
        user.send("/review")
        await user.sees("Finding 1 This is never read.", "▸ 15   line 15")


async def test_the_counts_of_many_files_follow_the_first_diff(changed):
    for number in range(60):
        (changed / f"new{number}.txt").write_text("x\n")
    async with using(changed) as user:
        user.send("/diff uncommitted")
        await user.sees("hunk 1/2", "62 files +63 -2")
