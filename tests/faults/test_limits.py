"""The quick part of `benchmarks/faults/limits.py`."""

import sys

import pytest

from benchmarks.faults.limits import attempt

QUICK = "standard_input config_dotted_key image_side model_error mcp_http language_server acp_nesting"


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
@pytest.mark.parametrize("name", QUICK.split())
def test_an_input_far_past_its_limit_is_refused_under_a_memory_cap(name):
    run, fault = attempt(name, above=True)
    assert not fault, run.seen[-1000:]
