"""Crowded, full, read-only and damaged storage: `python -m benchmarks.faults.storage SEED ROUNDS [CASE...]`.

Linux only. The disks are mounts in a namespace of its own.
"""

import os
import sys

from tests.support.storage import CASES, OWN_MOUNTS

INSIDE = "--inside"


def main(seed, rounds, cases):
    total = 0
    for case in cases or CASES:
        for number in range(rounds):
            for fault in dict.fromkeys(CASES[case](f"{seed}.{number}")):
                total += 1
                print(f"{case}, round {number}: {fault}", flush=True)
        print(f"{case}: {rounds} rounds, {total} faults so far", flush=True)
    return bool(total)


if __name__ == "__main__":
    if sys.argv[1] != INSIDE:
        os.execvp(OWN_MOUNTS[0], [*OWN_MOUNTS, sys.executable, "-m", __spec__.name, INSIDE, *sys.argv[1:]])
    sys.exit(main(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:]))
