"""The short version of `python -m benchmarks.toolchains`, and proof that it notices a difference."""

import os
import shutil
import sys

import pytest

from benchmarks.toolchains.case import Case
from benchmarks.toolchains.cases import CASES
from benchmarks.toolchains.registry import Registry
from benchmarks.toolchains.runs import SANDBOXES, Run, UnavailableError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the campaign needs Linux")
READER = {"read": "#!/bin/sh\ncat ~/diary.txt\n"}


def missing(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture
def compare(tmp_path):
    """Runs a case outside and in the strongest sandbox that starts here, and gives the findings."""

    def compare(case):
        with Registry(tmp_path / "remotes", java=False) as registry:
            run, reasons = Run(case, tmp_path.resolve(), registry), []
            outside = run.go()
            assert run.findings(outside) == []
            for sandbox in SANDBOXES:
                try:
                    return run.findings(run.go(sandbox), outside)
                except UnavailableError as error:
                    reasons.append(str(error))
        return missing(f"No sandbox could be tested. {' '.join(reasons)}")

    return compare


@pytest.mark.parametrize(("name", "program"), [("pip", "/usr/bin/python3"), ("npm", "npm"), ("git", "git")])
def test_daily_commands_give_the_same_result_in_the_sandbox(compare, name, program):
    if not shutil.which(program):
        missing(f"{program} is not installed")
    assert compare(CASES[name]) == []


def test_a_silent_difference_is_found(compare):
    case = Case(home={"diary.txt": "dear diary"}, project=READER, steps=["./read > out.txt || true"])
    assert compare(case) == ["silent difference in files: ~out.txt"]


def test_a_failure_is_found(compare):
    [found] = compare(Case(home={"diary.txt": "dear diary"}, project=READER, steps=["./read"]))
    assert "`./read` ended otherwise than expected, with exit code 1" in found
