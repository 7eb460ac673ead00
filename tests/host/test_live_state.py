from astrid.host.live_state import LiveState
from astrid.protocol.events import MAIN, CallStarted, Entry, Remark
from astrid.protocol.messages import ToolResult


def test_a_kept_warning_names_the_call_during_which_it_came():
    live = LiveState()
    call = (CallStarted("1", "bash", "pytest -q"), Remark("Masked .env.", "warning"), ToolResult("1", "ok", ""))
    for event in (*call, Remark("Nearly spent.", "warning")):
        live.apply(Entry(event, MAIN))
    assert [it.event.text for it in live.warnings.values()] == ["During `pytest -q`: Masked .env.", "Nearly spent."]
