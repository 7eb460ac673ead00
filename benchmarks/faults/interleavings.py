"""Rewinds beside a user and a second astrid: `python -m benchmarks.faults.interleavings FIRST_SEED COUNT`."""

import asyncio
import os
import sys
from collections import Counter

from benchmarks.scratch import scratch
from tests.support.interleavings import campaign

ROUNDS_A_SESSION = 25


def main(first, count):
    counts = Counter(faults=0)
    for start in range(first, first + count, ROUNDS_A_SESSION):
        with scratch() as place:
            os.environ.clear()
            os.environ.update(place.environment)
            seeds = range(start, min(start + ROUNDS_A_SESSION, first + count))
            for seed, faults in asyncio.run(campaign(place.project, place.server, seeds, counts)).items():
                counts["faults"] += 1
                print(f"seed {seed}: {faults[0]}")
        print(", ".join(f"{total} {name}" for name, total in sorted(counts.items())), flush=True)
    return bool(counts["faults"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
