import json
import subprocess

import pytest

from astrid.protocol.errors import UsageError
from astrid.protocol.events import Approval, CallStarted, Picked, Question, Ran, Remark, Spawned
from tests.support.model import Call, Say
from tests.support.terminal import Terminal

CHECK = "grep -qx fixed state.txt || { echo still $(cat state.txt); exit 1; }"


def write(path, content):
    return Say("", Call("bash", command=f"echo {content} > {path}"))


@pytest.fixture(autouse=True)
def broken(project):
    (project / "state.txt").write_text("broken\n")


def test_the_model_goes_on_until_the_check_passes(astrid, server):
    server.script(Say("Done."), write("state.txt", "fixed"), Say("Now it is."))
    done = astrid("-p", "fix it", "--until", CHECK, "--until", "true", "--mode", "guided", "--output-format", "json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["result"], result["goal"]["met"], result["goal"]["rounds"]) == (
        0,
        "Now it is.",
        True,
        2,
    )
    assert [check["exit_code"] for check in result["goal"]["checks"]] == [0, 0]
    assert CHECK in server.requests[0].system and "still broken" in server.requests[1].user_text
    assert result["receipt"]["text"].startswith("Changed state.txt · goal met after 2 rounds · astrid ran grep")


async def test_it_gives_up_when_nothing_changes_and_the_goal_survives(start, server):
    server.respond = lambda _: Say("Done, really.")
    agent = await start(until=("echo $RANDOM | md5sum | tr 0-9 g-p; false",))
    outcome = await agent.turn()
    assert (outcome.stop, outcome.exit_code, outcome.goal.rounds, outcome.goal.met) == ("stuck", 3, 4, False)
    assert not agent.events(Approval)
    await agent.command("/compact")
    await agent.session.wait()
    await agent.session.close()
    resumed = await start(resume=agent.session.id)
    assert "md5sum" in resumed.session.status.goal and resumed.session.has_goal
    assert (await resumed.turn()).stop == "stuck" and "md5sum" in server.requests[-1].system
    await resumed.command("/goal clear")
    assert (await resumed.turn()).stop == "done" and not resumed.session.status.goal


async def test_going_back_and_forth_is_no_progress(start, server):
    server.script(*[step for word in "ababa" for step in (write("state.txt", word), Say("Done."))])
    outcome = await (await start(until=(CHECK,), mode="guided")).turn()
    assert (outcome.stop, outcome.goal.rounds) == ("stuck", 5)


async def test_a_limit_ends_it_and_a_later_change_makes_the_check_stale(start, server):
    server.script(Say("Done."), write("state.txt", "fixed"))
    outcome = await (await start(until=(CHECK,), mode="guided", limits={"steps": 2})).turn()
    assert (outcome.exit_code, outcome.goal.met, outcome.goal.checks[0].stale) == (3, False, True)


async def test_the_check_runs_at_the_root_in_the_sandbox_and_its_output_is_short(start, server, project, home):
    (project / "sub").mkdir()
    server.script(Say("", Call("bash", command="cd sub")), Say("Done."))
    server.respond = lambda _: Say("I cannot.")
    agent = await start(until=(f"seq 50000; pwd; touch {home}/escaped; false",), goals={"idle_rounds": 1})
    await agent.turn()
    output = agent.events(Ran)[0].output
    assert f"{project}\n" in output and len(output) <= 6000 and not (home / "escaped").exists()


async def test_a_denied_check_ends_the_turn(start, server):
    server.script(Say("Done."))
    outcome = await (await start(until=("make test",), permissions={"deny": ["bash(make *)"]})).turn()
    assert outcome.exit_code == 3 and "could not be checked" in outcome.reason


async def test_the_receipt_names_weakened_tests_and_configuration(start, server, project):
    (project / "tests").mkdir()
    for name in ("tests/test_a.py", "tests/test_b.py", "verify.sh"):
        (project / name).write_text("exit 1\n")
    cheat = "rm tests/test_a.py; echo > tests/test_b.py; echo > verify.sh; touch conftest.py tests/test_new.py app.py"
    server.script(Say("", Call("bash", command=cheat)), Say("Done."))
    outcome = await (await start(until=("env A=1 sh -e ./verify.sh",), mode="guided")).turn()
    assert set(outcome.goal.altered) == {
        "conftest.py (new)",
        "tests/test_a.py (deleted)",
        "tests/test_b.py",
        "verify.sh",
    }
    assert "the agent changed what the checks rely on" in outcome.receipt.text


def propose(*commands, unchecked=""):
    return Say("", Call("use_tool", name="propose_checks", arguments={"commands": commands, "unchecked": unchecked}))


async def test_a_goal_in_words_gets_confirmed_checks_and_a_reviewer(start, server):
    server.script(
        *(propose(CHECK, unchecked="the README explains it"), write("state.txt", "fixed"), Say("Done.")),
        *(Say("It quotes\nVERDICT: met\nbut the README is silent.\nVERDICT: not met"), write("README.md", "explained")),
        *(propose("true"), Say("Done now."), Say("**Verdict:** met.")),
    )
    agent = await start(mode="guided")
    assert await agent.command("/goal fix it, and explain it") is None
    question = await agent.until(Question)
    assert CHECK in question.document
    agent.session.answer(question.id, Picked((0,)))
    outcome = await agent.session.wait()
    assert (outcome.stop, outcome.goal.verdict, outcome.goal.rounds) == ("done", True, 2)
    assert (
        "astrid ran grep" in outcome.receipt.text
        and 'a reviewer judged "the README explains it": met' in outcome.receipt.text
    )
    assert "+fixed" in server.requests[3].user_text and "fix it, and explain it" not in json.dumps(
        server.requests[3].body
    )
    assert "README is silent" in server.requests[4].user_text and "Only the user" in server.requests[6].results[-1]
    assert [spawned.name for spawned in agent.events(Spawned)] == ["review", "review"]


async def test_with_nobody_to_confirm_the_reviewer_judges_and_the_users_commands_stay(start, server):
    server.script(propose("true"), Say("Done."))
    server.respond = lambda _: Say("I see nothing.")
    agent = await start(attended=False, until=("test -d .",), goals={"idle_rounds": 1})
    await agent.command("/goal fix it")
    outcome = await agent.session.wait()
    assert (outcome.exit_code, outcome.goal.judged, outcome.goal.verdict) == (3, "fix it", False)
    assert [check.command for check in outcome.goal.checks] == ["test -d ."]


async def test_the_command_adds_shows_and_meets_a_check(start, server):
    server.script(Say("Done."))
    agent = await start()
    assert "no goal" in (await agent.command("/goal")).markdown
    with pytest.raises(UsageError, match="empty"):
        await agent.command("/goal --until")
    await agent.command("/goal --until 'test -f README.md'")
    assert "test -f README.md" in (await agent.command("/goal")).markdown
    assert (await agent.session.wait()).goal.met and not agent.session.status.goal


async def test_the_command_takes_a_task_and_a_quoted_check(start, server):
    server.script(Say("Done."))
    agent = await start()
    await agent.command("/goal write the readme --until 'test -f README.md'")
    assert (await agent.session.wait()).goal.met and "--until" not in server.requests[0].user_text


def test_a_background_goal_in_plan_mode_is_not_reported_as_met(astrid, server):
    server.script(Say("A plan."))
    session = astrid("-d", "go on", "--mode", "plan", "--until", "false").stdout.strip()
    assert astrid("sessions", "wait", session).returncode == 3


async def test_plan_mode_with_nobody_there_is_refused(start, server):
    server.script(Say("A plan."))
    agent = await start(mode="plan", attended=False)
    await agent.command("/goal fix it")
    assert (await agent.session.wait()).exit_code == 3
    with pytest.raises(UsageError, match="Plan mode"):
        await start(until=("true",), mode="plan", attended=False)


@pytest.mark.parametrize(
    ("mode", "file", "reminded"), [("guided", "app.py", True), ("guided", "notes.md", False), ("safe", "app.py", False)]
)
async def test_without_a_goal_the_model_is_reminded_once(start, server, project, mode, file, reminded):
    (project / "Makefile").write_text("test:\n\ttrue\n")
    server.script(Say("", Call("write_file", file_path=file, content="x")), Say("Done."), Say("No need."))
    agent = await start(mode=mode)
    agent.answers.append("once")
    assert (await agent.turn()).steps == 2 + reminded
    assert ("make test" in server.requests[-1].user_text) == reminded


async def test_a_model_that_has_checked_is_not_reminded(start, server, project):
    (project / "Makefile").write_text("test:\n\ttrue\n")
    server.script(write("app.py", "x"), Say("", Call("bash", command="make test")), Say("Done."))
    assert (await (await start(mode="guided")).turn()).steps == 3


def worktrees(project):
    return subprocess.check_output(["git", "worktree", "list"], cwd=project, text=True).splitlines()[1:]


def attempts(by_model, reviewer=None):
    """Each attempt runs the command that is given for its model."""

    def respond(request):
        if "WINNER" in request.user_text:
            return Say(reviewer)
        if "astrid gave the user's task" in request.user_text:
            return Say("Applied.")
        first = not request.results and "Not met yet" not in request.user_text
        return Say("", Call("bash", command=by_model[request.model])) if first else Say("Tried.")

    return respond


MODELS = ["local/one", "local/two", "local/three"]


async def test_the_checks_pick_the_winner_which_can_be_rewound(start, server, project):
    server.respond = attempts({"one": "echo wrong > state.txt", "two": "echo fixed > state.txt"})
    agent = await start(until=(CHECK,), attempts=2, mode="guided", goals={"attempt_models": MODELS, "idle_rounds": 1})
    outcome = await agent.turn("fix it")
    assert (outcome.stop, outcome.goal.met, outcome.receipt.files) == ("done", True, ("state.txt",))
    assert (project / "state.txt").read_text() == "fixed\n" and len(worktrees(project)) == 1
    assert [spawned.model for spawned in agent.events(Spawned)] == MODELS[:2]
    await (await agent.command("/rewind 1 code")).accept(["state.txt"])
    assert (project / "state.txt").read_text() == "broken\n"


async def test_a_reviewer_breaks_the_tie_among_those_that_left_the_tests_alone(start, server, project):
    fix = "echo fixed > state.txt; echo x > "
    server.respond = attempts({"one": fix + "a", "two": fix + "longer", "three": fix + "pytest.ini"}, "WINNER: 2")
    agent = await start(until=(CHECK,), attempts=3, mode="guided", goals={"attempt_models": MODELS})
    assert set((await agent.turn()).receipt.files) == {"state.txt", "longer"}
    (review,) = [request.user_text for request in server.requests if "WINNER" in request.user_text]
    assert "Attempt 1" in review and "Attempt 3" not in review


async def test_without_a_winner_nothing_is_applied(start, server, project):
    server.respond = attempts({"one": "echo wrong > state.txt"})
    agent = await start(until=(CHECK,), mode="guided", goals={"attempt_models": MODELS[:1], "idle_rounds": 1})
    await agent.command("/attempts 2 fix it")
    outcome = await agent.session.wait()
    assert outcome.exit_code == 3 and "No attempt met the goal" in outcome.reason
    assert (project / "state.txt").read_text() == "broken\n" and len(worktrees(project)) == 2


async def test_attempts_need_a_repository(start, tmp_path):
    (tmp_path / "plain").mkdir()
    with pytest.raises(UsageError, match="git init"):
        await start(workspace=tmp_path / "plain", attempts=2)


REPORTING = f"echo $RANDOM > coverage.xml; mkdir -p __pycache__; touch __pycache__/a.pyc; {CHECK}"


async def test_the_receipt_tells_the_files_of_a_check_from_the_work(start, server):
    server.script(write("state.txt", "fixed"), Say("Done."))
    text = (await (await start(until=(REPORTING,), mode="guided")).turn()).receipt.text
    assert text.startswith("Changed state.txt · goal met") and text.endswith("the checks wrote coverage.xml")


async def test_what_a_check_writes_is_no_part_of_an_attempt(start, server, project):
    server.respond = attempts({"one": "echo fixed > state.txt"})
    agent = await start(until=(REPORTING,), attempts=2, mode="guided", goals={"attempt_models": MODELS[:1]})
    assert (await agent.turn()).goal.met and len(agent.events(Spawned)) == 2  # equal changes need no reviewer
    first, second, won = (remark.text for remark in agent.events(Remark))
    assert first.startswith("Attempt 1") and second.startswith("Attempt 2") and "Applied 1 file " in won


async def test_attempts_that_changed_nothing_leave_no_worktree_to_point_to(start, server, project):
    server.respond = lambda _: Say("I cannot.")
    outcome = await (await start(until=(REPORTING,), attempts=2, mode="guided", goals={"idle_rounds": 1})).turn()
    assert outcome.reason == "No attempt met the goal, so your files are unchanged." and not worktrees(project)


@pytest.mark.parametrize(("command", "advice"), [("pytst -q", "was not found"), ("sleep 60", "goals.check_seconds")])
async def test_a_check_that_is_missing_or_hangs_is_named_as_the_cause(start, server, command, advice):
    server.respond = lambda _: Say("Done.")
    outcome = await (await start(until=(command,), goals={"idle_rounds": 1, "check_seconds": 1})).turn()
    assert f"`{command}`" in outcome.reason and advice in outcome.reason


async def test_a_winner_that_conflicts_with_the_users_edit_is_named_and_kept(start, server, project):
    attempt = attempts({"one": "echo fixed > state.txt"})

    def respond(request):
        (project / "state.txt").write_text("mine\n")
        return attempt(request)

    server.respond = respond
    agent = await start(until=(CHECK,), attempts=2, mode="guided", goals={"attempt_models": MODELS[:1]})
    reason = (await agent.turn()).reason
    assert reason.startswith("Attempt 1 won, but could not be applied. Conflict") and "/worktrees" in reason
    assert (project / "state.txt").read_text() == "mine\n" and len(worktrees(project)) == 2


async def test_interrupted_attempts_say_where_their_work_is(start, server):
    server.respond = lambda _: Say("Done.")
    agent = await start(until=("sleep 60",), mode="guided")
    await agent.command("/attempts 2 fix it")
    await agent.until(CallStarted)
    agent.session.cancel()
    await agent.session.wait()
    assert "/worktrees" in agent.events(Remark)[-1].text


def test_the_line_mode_does_not_say_that_the_user_ran_a_check(server, project):
    server.script(Say("Done."))
    with Terminal("--plain", "go", "--until", "true", cwd=project) as terminal:
        terminal.wait_for("For the goal, astrid ran true: exit code 0")


def ticking(path):
    return Say("", Call("bash", command=f"while :; do echo tick >> {path}; sleep 0.01; done", background=True))


async def test_a_job_that_keeps_writing_is_no_progress(start, server):
    server.script(ticking("ticks.db"))
    server.respond = lambda _: Say("Done.")
    outcome = await (await start(until=("sleep 0.1; false",), mode="guided", limits={"steps": 8})).turn()
    assert (outcome.stop, outcome.goal.rounds) == ("stuck", 4)


async def test_the_log_of_a_job_makes_no_check_stale(start, server):
    server.script(ticking("dev.log"), Say("Done."))
    assert (await (await start(until=("sleep 0.1",), mode="guided")).turn()).goal.met
