"""Runs the daily commands of real toolchains outside the sandbox and inside, and reports each difference."""

import argparse
import fcntl
import os
import subprocess
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path

from benchmarks.toolchains.cases import CASES
from benchmarks.toolchains.installs import install, remove
from benchmarks.toolchains.registry import Registry
from benchmarks.toolchains.runs import SANDBOXES, Run, UnavailableError, some


def arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.toolchains", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument(
        "--sandbox",
        action="append",
        choices=[*map(str.lower, SANDBOXES), "none"],
        help="by default both; `none` compares two runs outside, which checks the case itself",
    )
    # Not in a repository or a home, where tools that search upwards would find somebody's settings.
    parser.add_argument("--cache", type=Path, default=f"/var/tmp/astrid-toolchains-{os.getuid()}")
    parser.add_argument("--keep", action="store_true", help="copy each run's project to CACHE/kept")
    parser.add_argument("--verbose", action="store_true", help="print each step's output and each question")
    given = parser.parse_args()
    if unknown := [name for name in given.cases if name not in CASES]:
        parser.error(f"no case is named {unknown[0]}. Choose from {', '.join(CASES)}.")
    return given


def campaign(name, run, given):
    """Print a line for each run of one case, and say how many went wrong."""
    names = {sandbox.lower(): sandbox for sandbox in SANDBOXES}
    outside, wrong = None, 0
    for place in ["outside", *(given.sandbox or names)]:
        began = time.monotonic()
        try:
            outcome = run.go(names.get(place))
        except (UnavailableError, RuntimeError) as error:
            print(f"{name:12} {place:10} FAILED {error}", flush=True)
            return wrong + 1
        found = run.findings(outcome, outside)
        asked = Counter(question["about"] or "other" for question in outcome.questions)
        verdict = "fails and says why" if outcome.refused else "differs and says so" if outcome.named else "ok"
        print(
            f"{name:12} {place:10} {'FAILED' if found else verdict:19} {time.monotonic() - began:5.1f} s",
            f"{len(outcome.files):5} files",
            *(f" {about}: {count}" for about, count in asked.items()),
            flush=True,
        )
        shown = [f"$ {step.command}\n{it['output']}" for step, it in zip(outcome.steps, outcome.results, strict=True)]
        shown += [f"? {question['text']}" for question in outcome.questions]
        named = [f"said to differ: {some(outcome.named)}"] if outcome.named else []
        for text in found + named + shown * given.verbose:
            print(textwrap.indent(text, "    "), flush=True)
        if given.keep:
            remove(kept := run.cache / "kept" / name / place)
            kept.parent.mkdir(parents=True, exist_ok=True)
            subprocess.run(["cp", "-a", run.project, kept], check=True)
        wrong += bool(found)
        if found and not outside:
            break
        outside = outside or outcome
    return wrong


def main():
    given = arguments()
    cases = {name: CASES[name] for name in given.cases or CASES}
    cache = given.cache.resolve()
    cache.mkdir(parents=True, exist_ok=True, mode=0o700)
    if cache.stat().st_uid != os.getuid() or (any(cache.iterdir()) and not (cache / "campaign.lock").exists()):
        sys.exit(f"{cache} is in other use. Give --cache a new folder.")
    with open(cache / "campaign.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # all runs use the same home
        needed = dict.fromkeys(name for case in cases.values() for name in case.installs)
        for name in needed:
            install(name, cache)
        with Registry(cache / "remotes", java="maven" in needed or "gradle" in needed) as registry:
            wrong = sum(campaign(name, Run(case, cache, registry), given) for name, case in cases.items())
    sys.exit(f"{wrong} of the runs went wrong." if wrong else 0)


if __name__ == "__main__":
    main()
