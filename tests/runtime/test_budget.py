import pytest

from astrid.protocol.events import Remark
from tests.support.model import Call, Say


def spend(tokens):
    return Say("", Call("list_directory"), input_tokens=tokens - 20)


async def test_it_warns_once_near_the_cap_then_stops_resumably(start, server):
    server.script(spend(800), spend(100), spend(100), Say("done"))
    agent = await start(budget={"session_tokens": 1000})
    outcome = await agent.turn()
    assert (outcome.stop, outcome.steps) == ("budget", 3)
    assert "budget.session_tokens" in outcome.reason
    assert [remark.text for remark in agent.events(Remark)] == [
        "The session's token budget is 80% used: 800 of 1,000 tokens."
    ]
    await agent.session.close()
    assert (await (await start(latest=True, budget={"session_tokens": 1000})).turn()).stop == "budget"
    assert (await (await start(latest=True, fork=True, budget={"session_tokens": 5000})).turn()).stop == "done"


def test_a_workspaces_spending_outlives_its_sessions(astrid, server, configure, tmp_path):
    configure("budget.workspace_tokens = 1000")
    server.respond = lambda _: Say("done", input_tokens=600)
    assert [astrid("-p", "go").returncode for _ in range(2)] == [0, 0]
    astrid("sessions", "cleanup", "--days", "0", "--yes")
    assert astrid("-p", "go").returncode == 3
    (other := tmp_path / "other").mkdir()
    assert astrid("-p", "go", cwd=other).returncode == 0


@pytest.mark.parametrize(("name", "stop"), [("openai/brand-new", "budget"), ("local/test", "done")])
async def test_only_a_paid_model_of_unknown_price_gets_a_token_cap(start, server, name, stop):
    server.script(spend(2000), Say("done"))
    assert (await (await start(model=name, budget={"unpriced_tokens": 1000})).turn()).stop == stop


async def test_cost_shows_the_cache_hit_rate_and_the_budget(start, server):
    server.script(Say("done", input_tokens=1000, cached_tokens=750))
    agent = await start()
    await agent.turn()
    shown = (await agent.command("/cost")).markdown
    assert "75% of input" in shown and "of $100" in shown


def test_a_cap_from_the_flag_holds_until_it_is_raised(astrid, server):
    server.respond = lambda _: Say("done", input_tokens=100_000)
    runs = [["--max-budget-usd", "0.01"], ["-c"], ["-c", "--max-budget-usd", "50"]]
    done = [astrid("-p", "go", *flags) for flags in runs]
    assert [it.returncode for it in done] == [0, 3, 0]
    assert "`astrid -c --max-budget-usd 0.02`" in done[1].stderr
