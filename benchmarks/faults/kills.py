"""Kills astrid at random points of busy turns. Linux only.

    python -m benchmarks.faults.kills SEED COUNT [KILLS_A_SESSION]

Only a session of about 100 kills or more grows long enough to be resumed from a bookmark.
"""

import sys
from collections import Counter

from tests.support.kills import session_faults
from tests.support.workload import MODELS


def main(seed, count, each=20):
    counts = Counter(faults=0)
    for number, done in enumerate(range(0, count, each)):
        kills, model = min(each, count - done), MODELS[(seed + number) % len(MODELS)]
        for fault in dict.fromkeys(session_faults(f"{seed}.{number}", kills, model, counts)):
            counts["faults"] += 1
            print(f"session {number}: {fault}")
        print(", ".join(f"{total} {name}" for name, total in sorted(counts.items())), flush=True)
    return bool(counts["faults"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
