from dataclasses import replace

import numpy as np
import pytest

from asyncdflash import Acceptance
from asyncdflash.eval import statistics
from asyncdflash.eval.measure import Decoded


def decoded(*replies):
    return Decoded([[[0] * gain for gain in (1, *gains)] for gains in replies])


def test_passes_are_grouped_by_their_context_and_their_prompts_source():
    drafted = decoded([4, 2, 1], [3], [])
    by_context = statistics.by_context(drafted, [122, 300, 5])
    assert {name: (x.length, x.passes) for name, x in by_context.items()} == {
        "0-127": (3, 2),
        "128-255": (1, 1),
        "256-511": (3, 1),
    }
    by_source = statistics.by_source(drafted, ["a", "b", "c"])
    assert {name: (x.length, x.low) for name, x in by_source.items()} == {
        "a": (7 / 3, None),
        "b": (3, None),
    }
    assert statistics.overall(drafted).length == drafted.acceptance_length == 2.5


def test_the_interval_covers_the_truth_though_a_replys_passes_are_alike(monkeypatch):
    monkeypatch.setattr(statistics, "_BOOTSTRAP_RESAMPLES", 200)
    generator, covered = np.random.default_rng(0), []
    for _ in range(200):
        replies = [(1 + generator.poisson(generator.uniform(0, 4), 30)).tolist() for _ in range(32)]
        found = statistics.estimate(replies)
        covered.append(found.low < 3 < found.high)
    assert np.mean(covered) == pytest.approx(0.94, abs=0.045)


@pytest.mark.parametrize("growth, best", [(0, 8), (0.3, 4), (2, 2), (9, 1)])
def test_the_best_block_size_weighs_gain_against_time(growth, best):
    drafted = decoded([1, 2, 4, 4, 6])
    drafted.seconds = {size: [1 + growth * size] * 2 + [99] for size in (1, 2, 4, 8)}
    assert statistics.best_block_size(drafted) == best


def test_no_block_size_is_the_fastest_if_nothing_is_accepted():
    drafted = decoded([1, 1, 1])
    drafted.seconds = {1: [1.1], 2: [1.0], 4: [0.9]}  # As noise may have it.
    assert statistics.best_block_size(drafted) == 1


def test_the_speedups_range_spans_the_acceptances_interval_and_the_timed_prompts():
    acceptance = Acceptance(length=3, low=2, high=4, passes=9)
    assert statistics.speedup(acceptance, [1, 1, 3], [4, 2, 3]) == (1.5, (0.5, 4))
    assert statistics.speedup(replace(acceptance, low=None), [1], [2]) == (1.5, None)


def test_the_interval_of_a_difference_is_that_of_pairs():
    """Prompts differ far more than the drafters do. The reference is the delta method."""
    generator = np.random.default_rng(0)
    ease = generator.uniform(0.1, 0.7, 200)
    ours, theirs = ([1 + generator.binomial(7, x + gap, 30) for x in ease] for gap in (0.02, 0))
    gaps = np.mean(ours, 1) - np.mean(theirs, 1)
    half = 1.96 * gaps.std() / np.sqrt(len(gaps))
    found = statistics.difference(decoded(*ours), decoded(*theirs))
    assert found == pytest.approx(gaps.mean() + np.array([0, -half, half]), abs=half / 8)
    assert statistics.difference(decoded([3]), decoded([1])) == (2, None, None)


def test_a_smaller_block_costs_a_reply_with_long_gains_more_passes():
    easy, hard = [8] * 4, [1] * 32
    drafted = Decoded([[[0], *([0] * gain for gain in gains)] for gains in (easy, hard)])
    # With blocks of 4, the easy reply's 32 tokens take 8 passes, and the hard one's still 32.
    assert statistics.acceptance_at_block_size(drafted, 4) == 64 / 40
    assert statistics.by_draft_tokens(drafted, 8)[-1] == drafted.acceptance_length


def test_the_turns_of_one_conversation_are_resampled_together():
    turns = [[4] * 5] * 4 + [[1] * 5] * 4
    drafted = Decoded([[[0], *([0] * gain for gain in gains)] for gains in turns])
    assert 1 < statistics.overall(drafted).low < statistics.overall(drafted).high < 4
    drafted.later_turns = frozenset({1, 2, 3, 5, 6, 7})
    assert (statistics.overall(drafted).low, statistics.overall(drafted).high) == (1, 4)
    by_turn = statistics.by_turn(drafted, [1, 2, 3, 9, 1, 2, 4, 7])
    assert {key: (x.length, x.passes) for key, x in by_turn.items()} == {
        "1": (2.5, 10),
        "2-3": (3, 15),
        "4-7": (1, 10),
        "8-15": (4, 5),
    }


def test_a_loop_counts_only_if_the_reply_ends_by_itself():
    opening = [[1], [*range(10, 26)], [4, 5, 7, 8, 7]]
    endless = [*opening, *[[8, 7] * 8] * 10]
    decoded = Decoded([endless, [*endless, [0]]]).without_loops(end_ids=[0])
    assert (decoded.loops, decoded.gains_by_reply) == (1, [[16, 4], [16, 5, *[16] * 10, 1]])
