"""Helpers compile ahead where that brings the first step forward."""

import pytest

from asyncdflash.planning.precompilation import CompilePlan, plan_compilation

GIB = 2**30


@pytest.mark.parametrize(
    ("block_sizes", "helper_gib", "seconds", "helpers"),
    [
        (2, 12, 90, 2),  # SmolLM2-1.7B on an H200.
        (1, 12, 90, 1),
        (2, 30, 90, 1),  # Two would take too much of the memory.
        (2, 50, 90, 0),
        (2, 12, 600, 1),  # One has time for both block sizes.
        (2, 12, 36_000, 0),  # The smaller cache would cost minutes.
        (1, 12, 5, 0),  # Starting a helper takes longer than the replies.
    ],
)
def test_the_number_of_helpers(block_sizes, helper_gib, seconds, helpers):
    cache_bytes = 132 * GIB

    def regeneration_seconds(bytes_left):
        # A tenth of the time goes into reading the weights, which a larger batch shares out.
        return seconds * (0.9 + 0.1 * cache_bytes / bytes_left)

    plan = plan_compilation(block_sizes, helper_gib * GIB, cache_bytes, regeneration_seconds)
    assert (plan.helpers, plan.reserved_bytes) == (helpers, helpers * helper_gib * GIB)


@pytest.mark.parametrize(("free_gib", "helpers"), [(130, 2), (58, 1), (30, 0), (-50, 0)])
def test_a_gpu_that_others_use_gets_the_helpers_that_fit(free_gib, helpers):
    assert CompilePlan(2, 2, 12 * GIB).within(free_gib * GIB).helpers == helpers
