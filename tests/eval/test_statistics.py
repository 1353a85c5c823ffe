import numpy as np
import pytest

from asyncdflash.eval import statistics
from asyncdflash.eval.statistics import Decoded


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
    monkeypatch.setattr(statistics, "_RESAMPLES", 200)
    generator, covered = np.random.default_rng(0), []
    for _ in range(200):
        replies = [(1 + generator.poisson(generator.uniform(0, 4), 30)).tolist() for _ in range(32)]
        found = statistics.estimate(replies)
        covered.append(found.low < 3 < found.high)
    assert np.mean(covered) == pytest.approx(0.94, abs=0.045)


@pytest.mark.parametrize("growth, best", [(0, 8), (0.3, 4), (5, 2)])
def test_the_best_block_size_weighs_gain_against_time(growth, best):
    drafted = decoded([1, 2, 4, 4, 6])
    drafted.passes = {size: [99, 1 + growth * size] for size in (2, 4, 8)}
    assert statistics.best_block_size(drafted) == best
