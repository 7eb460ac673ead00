"""The wait after a reply of four searches, when they start early and when a call ahead of them forbids that."""

import time
from statistics import median

from benchmarks.scratch import scratch
from tests.support.model import Call, Say

ROUNDS, FILES = 7, 10_000


def wait_ms(place, first):
    """From the end of the reply to the next request."""
    waits = []

    class End:
        def wait(self, _):
            waits.append(-time.monotonic())
            return True

    def respond(request):
        if waits:
            waits[-1] += time.monotonic()
        searches = [Call("grep", pattern=f"needle_{len(waits)}_{n}", path=".") for n in range(4)]
        return Say("", *first, *searches, chunk=4, pace=0.02, hold_end=End()) if len(waits) < ROUNDS else Say("Done.")

    place.server.respond = respond
    place.astrid("-p", "go", "--mode", "guided")
    return median(waits) * 1000


if __name__ == "__main__":
    with scratch() as place:
        for n in range(FILES):
            (folder := place.project / str(n % 100)).mkdir(exist_ok=True)
            (folder / f"m{n}.py").write_text(f"value = {n}\n" * 100)
        early, late = wait_ms(place, []), wait_ms(place, [Call("todo", items=[{"text": "search"}])])
    print(f"started early {early:.0f} ms, started after the reply {late:.0f} ms: {late - early:.0f} ms saved a step")
