"""The study's search, and its ratios."""

import importlib
import math
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture
def study(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts/study")
    return importlib.import_module("recipes")


@pytest.mark.anyio
@pytest.mark.parametrize("peak", [1e-3 / 8, 2e-3, 16e-3])
async def test_tuning_ends_at_a_rate_between_two_worse_ones(study, peak):
    tried = []

    async def run(name, steps, lr):
        tried.append(lr)
        return {"acceptance": -abs(math.log(lr / peak))}

    assert await study.Study.tune(SimpleNamespace(run=run), "paper", 100) == peak
    assert {peak / 2, peak * 2} <= set(tried)
    assert len(tried) == len(set(tried))


@pytest.mark.parametrize(
    "wanted, expected", [(1, 24), (2, 24), (3, 12), (4, 6), (6, 1.5), (6.1, None)]
)
def test_a_ratio_is_read_from_our_curve_and_never_from_beyond_it(study, wanted, expected):
    curve = [{"steps": n, "acceptance": x} for n, x in [(100, 2), (400, 4), (1600, 6)]]
    assert study.ratio({"steps": 2400, "acceptance": wanted}, curve, "steps") == expected
