"""What a late client needs besides the stored events: warnings, open questions, and the work in progress."""

from collections import deque

from msgspec.structs import replace

from astrid.protocol import events
from astrid.protocol.events import Entry
from astrid.protocol.messages import Notice, Reply, ToolResult
from astrid.protocol.wording import excerpt

DETACHED_FILE = "detached.json"  # in the folder of a session that was detached. It holds the flags that go on with it
ACTIVITY_LENGTH = 200
OUTPUT_CHUNKS_KEPT = 50  # of each running call. A screen shows only its last lines


class LiveState:
    def __init__(self) -> None:
        self.warnings: dict[str, Entry] = {}
        self.asked: dict[str, Entry] = {}
        self._activities: dict[str, Entry] = {}  # by sub-agent
        self._replies: dict[str, list[Entry]] = {}  # by agent, the deltas of the reply that it is writing
        self._calls: dict[tuple[str, str], tuple[Entry, deque[Entry]]] = {}  # by agent and call: its start and output

    @property
    def in_progress(self) -> tuple[Entry, ...]:
        calls = (entry for start, output in self._calls.values() for entry in (start, *output))
        return (*self._activities.values(), *calls, *(entry for reply in self._replies.values() for entry in reply))

    @property
    def activity(self) -> str:
        """What has waited longest for an answer, or else the latest call that is running."""
        starts = (start for start, _ in reversed(self._calls.values()))
        first = next((entry.event for entry in (*self.asked.values(), *starts)), None)
        return first.summary if isinstance(first, events.Approval) else getattr(first, "title", "")

    def apply(self, entry: Entry) -> None:
        agent = entry.agent
        match event := entry.event:
            case events.Delta():
                self._replies.setdefault(agent, []).append(entry)
            case events.CallStarted(call_id):
                self._calls[agent, call_id] = entry, deque(maxlen=OUTPUT_CHUNKS_KEPT)
            case events.CallOutput(call_id) if (agent, call_id) in self._calls:
                self._calls[agent, call_id][1].append(entry)
            case ToolResult(call_id=call_id) | events.Ran(call_id):
                self._calls.pop((agent, call_id), None)
            case Reply() | events.Retrying() | Notice(kind="interruption"):
                self._replies.pop(agent, None)
            case events.AgentState():
                self._activities[agent] = entry
            case events.Outcome():
                self._replies.pop(agent, None)
                self._activities.pop(agent, None)
                self._calls = {key: call for key, call in self._calls.items() if key[0] != agent}
            case events.Approval() | events.Question():
                self.asked[event.id] = entry
            case events.Settled():
                self.asked.pop(event.id, None)
            case events.Remark(level="warning") if not entry.id:
                self.warnings[event.text] = self._with_its_call(entry, event)

    def _with_its_call(self, entry: Entry, warning: events.Remark) -> Entry:
        """A late client shows it after the whole transcript, where it would seem to be about the latest call."""
        running = [start.event for (agent, _), (start, _) in self._calls.items() if agent == entry.agent]
        if len(running) != 1 or not isinstance(call := running[0], events.CallStarted):
            return entry
        return replace(entry, event=replace(warning, text=f"During `{excerpt(call.title, 60)}`: {warning.text}"))
