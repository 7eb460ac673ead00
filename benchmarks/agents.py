"""What sub-agents cost: the time of four beside that of one, and the memory of each."""

import subprocess
import threading
import time
from statistics import median

from benchmarks.scratch import resident_mb, scratch
from tests.support.model import Call, Say


def tasks(count):
    return Say("", *(Call("task", description="work", prompt="child") for _ in range(count)))


def seconds_for(count):
    """From the reply that starts the children to the request that holds their answers."""
    marks = []

    def respond(request):
        if "child" in request.user_text:
            time.sleep(1)
            return Say("done")
        marks.append(time.monotonic())
        return Say("done") if request.results else tasks(count)

    with scratch() as place:
        place.server.respond = respond
        place.astrid("-p", "go")
    return marks[1] - marks[0]


def megabytes_with(count):
    """While that many children are in the middle of a reply."""
    started, hold = threading.Semaphore(0), threading.Event()

    def respond(request):
        if "child" in request.user_text:
            started.release()
            return Say("working", hold=hold)
        return Say("done") if request.results else tasks(count)

    with scratch("agents.parallel = 64") as place:
        place.server.respond = lambda _: Say("warm")
        place.astrid("-p", "go")
        place.server.respond = respond
        with place.start("-p", "go", stdout=subprocess.DEVNULL) as process:
            for _ in range(count):
                started.acquire(timeout=30)
            size = resident_mb(process.pid)
            hold.set()
    return size


if __name__ == "__main__":
    one, four = (median(seconds_for(count) for _ in range(3)) for count in (1, 4))
    print(f"one child {one:.3f} s, four children {four:.3f} s: {four / one:.2f}x")
    print(f"memory for each child: {(megabytes_with(33) - megabytes_with(1)) / 32:.2f} MB")
