"""The short version of `python -m benchmarks.toolchains`, and proof that it notices a difference."""

import os
import sys

import pytest

from benchmarks.toolchains.case import Case
from benchmarks.toolchains.registry import Registry
from benchmarks.toolchains.runs import SANDBOXES, Run, UnavailableError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the campaign needs Linux")


def missing(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture
def compare(tmp_path):
    """Runs a case outside, then gives the findings for each sandbox that starts here."""

    def compare(case, sandboxes=SANDBOXES):
        with Registry(tmp_path / "remotes", java=False) as registry:
            run, found, reasons = Run(case, tmp_path.resolve(), registry), {}, []
            outside = run.go()
            assert run.findings(outside) == []
            for sandbox in sandboxes:
                try:
                    found[sandbox] = run.findings(run.go(sandbox), outside)
                except UnavailableError as error:
                    reasons.append(str(error))
        if not found:
            missing(f"No sandbox could be tested. {' '.join(reasons)}")
        return found

    return compare


def test_a_silent_difference_and_a_failure_are_both_found(compare):
    silent = Case(home={"diary.txt": "dear diary"}, steps=["python3 -c 'import os; os.system(\"cat ~/d*\")' > out.txt"])
    for found in compare(silent, ["bubblewrap"]).values():
        assert found == ["silent difference in files: ~out.txt"]
    failing = Case(home=silent.home, steps=["python3 -c 'import os; exit(bool(os.system(\"cat ~/d*\")))'"])
    for [found] in compare(failing, ["bubblewrap"]).values():
        assert "with exit code 1" in found
