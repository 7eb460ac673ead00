"""2,000 steps in a 32,000-token window: whether the task survives, and whether late steps cost more than early ones."""

import time

from benchmarks.scratch import scratch
from tests.support.model import Call, Say

STEPS, WINDOW = 2000, 32_000
TASK = "Read every part of the log, and never touch vendor/."

if __name__ == "__main__":
    marks, summaries = [], []

    def respond(request):
        assert TASK in str(request.body)
        if "replaced by a summary" in request.user_text:
            summaries.append(request.tokens)
            return Say(f"## Progress\nRead {len(marks)} parts.")
        marks.append(time.monotonic())
        place.server.requests.clear()
        read = Call("read_file", file_path="log.txt", offset=len(marks), limit=30)
        return Say("Done.") if len(marks) > STEPS else Say("", read)

    with scratch(f"limits.steps = {STEPS + 1}\nproviders.anthropic.context_window = {WINDOW}") as place:
        (place.project / "log.txt").write_text("".join(f"entry {n} of the log\n" for n in range(STEPS + 30)))
        place.server.context_window, place.server.respond = WINDOW, respond
        answer = place.astrid("-p", TASK, "--max-budget-usd", "10000").strip()
    first, last = marks[100] - marks[0], marks[-1] - marks[-101]
    print(f"{answer} {len(marks) - 1} steps, {len(summaries)} compactions, {len(place.server.rejected)} rejected")
    print(f"first hundred {first:.2f} s, last hundred {last:.2f} s: {last / first:.2f}x")
