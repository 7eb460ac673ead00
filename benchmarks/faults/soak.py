"""One astrid works in its terminal for a long time. Its memory, descriptors, threads and processes must stay level."""

import argparse
import os
import subprocess
import sys
import time
from unittest.mock import patch

from benchmarks.scratch import scratch
from tests.support.soak import CONFIG, Sample, Soak, growth
from tests.support.terminal import Terminal

LEAST_ROUNDS = 8
ROWS = 15


def soak_for(place, options):
    subprocess.run(["git", "init", "-q"], cwd=place.project, check=True)
    with Terminal(cwd=place.project) as terminal:
        soak, samples = Soak(terminal, place.server, options.seed), []
        started, seconds, rows = time.monotonic(), options.minutes * 60, 0
        print("minute  round", *Sample._fields, sep="  ")
        while time.monotonic() - started < seconds or soak.rounds < LEAST_ROUNDS:
            samples.append(soak.round())
            if (passed := time.monotonic() - started) >= rows * seconds / ROWS:
                rows += 1
                print(
                    "{:6.1f} {:6} {:10.1f} {:12} {:8} {:10}".format(passed / 60, soak.rounds, *samples[-1]), flush=True
                )
            while (rest := started + soak.rounds * options.pace - time.monotonic()) > 0:
                terminal.read(rest)
        terminal.type("/exit\r")
        assert terminal.wait_for_exit() == 0
    print(f"{soak.rounds} rounds and {soak.compactions} compactions, ending at {samples[-1]}")
    return samples


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("minutes", nargs="?", type=float, default=30)
    parser.add_argument("--pace", type=float, default=10, help="seconds from the start of one round to the next")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with scratch(CONFIG) as place, patch.dict(os.environ, place.environment, clear=True):
        grown = growth(soak_for(place, options))
    print("\n".join(f"{name} grew from {before:g} to {after:g}" for name, (before, after) in grown.items()) or "flat")
    sys.exit(bool(grown))
