"""A short form of benchmarks/faults/soak.py."""

import sys

import pytest

from tests.support.soak import CONFIG, Sample, Soak, growth
from tests.support.terminal import Terminal


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_rounds_of_work_leave_no_descriptor_thread_or_process_behind(server, project, configure):
    configure(CONFIG)
    with Terminal(cwd=project) as terminal:
        soak = Soak(terminal, server, seed=1)
        samples = [soak.round() for _ in range(12)]
    assert soak.compactions == 3
    assert set(growth(samples)) <= {"megabytes"}  # caches are still filling


def test_one_leak_in_each_round_is_noticed():
    samples = [Sample(100, 30 + number, 8, 2) for number in range(12)]
    assert growth(samples) == {"descriptors": (35, 39)}
