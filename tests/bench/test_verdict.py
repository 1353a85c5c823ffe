"""Which candidate `bench` calls the best, and what it expects of a server's acceptance."""

from types import SimpleNamespace

import pytest

from asyncdflash import Candidate
from asyncdflash.benchmark.candidates import default_draft_tokens
from asyncdflash.benchmark.counters import DraftCounts
from asyncdflash.benchmark.doubts import expected_acceptance_length
from asyncdflash.benchmark.load import Measured
from asyncdflash.benchmark.verdict import best_candidate, launch_verdict

LOADS = tuple(SimpleNamespace(concurrency=level) for level in (1, 16, 64))


def candidates(**speedups):
    rows = {"none": (1, 1, 1)} | speedups
    return [Candidate(name=name, loads=LOADS, speedups=row) for name, row in rows.items()]


@pytest.mark.parametrize(
    "speedups, concurrency, name",
    [
        ({"long": (2.5, 2.4, 0.66), "short": (1.42, 1.44, 1.32)}, None, "short"),
        ({"long": (2.5, 2.4, 0.66), "short": (1.42, 1.44, 1.32)}, 16, "long"),
        ({"long": (2.5, 2.4, 0.66)}, None, "none"),
        ({"long": (2.5, 2.4, 0.66)}, 64, "none"),
        ({"ngram": (1.02, 1.01, 1.02)}, None, "none"),
        ({"printed": (1.5, 1.5, 1.3), "short": (1.52, 1.5, 1.33)}, None, "printed"),
    ],
)
def test_the_best_slows_no_load_and_wins_by_more_than_noise(speedups, concurrency, name):
    assert best_candidate(candidates(**speedups), concurrency).name == name


def test_the_verdict_names_what_is_faster_at_one_load():
    servers = candidates(long=(1.59, 1.45, 0.66), short=(1.42, 1.44, 1.32))
    assert launch_verdict(servers, servers[2], None) == (
        "The best server over all these loads is: short. Its speed-up is 1.42x at 1, 1.44x at 16, "
        "1.32x at 64. Faster at one concurrency: long at 1 (1.59x)."
    )


def test_our_acceptance_follows_a_schedule_of_draft_tokens():
    counted = [DraftCounts(100, 0, 300), DraftCounts(300, 0, 300), DraftCounts(0, 0, 0)]
    measured = [Measured(None, drafts) for drafts in counted]
    assert expected_acceptance_length([1.75, 2.25, 2.5], measured) == (100 * 2.5 + 300 * 1.75) / 400


@pytest.mark.parametrize(
    "planned, most, tried",
    [
        ([], 15, [3, 7, 15]),
        ([9, 9, 5, 0], 15, [3, 5, 9]),
        ([11, 9, 5, 2], 15, [5, 9, 11]),
        ([], 3, [1, 3]),
    ],
)
def test_the_fixed_candidates_are_the_plans_and_then_the_usual(planned, most, tried):
    assert default_draft_tokens(planned, most) == tried
