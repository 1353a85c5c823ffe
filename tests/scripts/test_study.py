"""The study's search, and its ratios."""

import importlib
import math
from pathlib import Path
from types import SimpleNamespace

import pytest

from asyncdflash import Settings
from asyncdflash.cli.flags import parse_settings


@pytest.fixture
def study(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts/study")
    return importlib.import_module("recipes")


def run_with(acceptance, **more):
    return {"maths": [(acceptance, 1)], "chat": [(acceptance, 1)], **more}


@pytest.mark.anyio
@pytest.mark.parametrize("peak", [1e-3 / 8, 2e-3, 16e-3])
async def test_tuning_ends_at_a_rate_between_two_worse_ones(study, peak):
    tried = []

    async def run(changes):
        tried.append(lr := float(changes.split()[-1]))
        return run_with(9 - abs(math.log(lr / peak)))

    assert (await study.tune_learning_rate(SimpleNamespace(run=run), "", 2e-3))["lr"] == peak
    assert {peak / 2, peak * 2} <= set(tried)
    assert len(tried) == len(set(tried))


@pytest.mark.parametrize("wanted, seconds", [(1, 100), (3, 200), (6, 1600), (6.1, None)])
def test_seconds_are_read_from_our_curve_and_never_from_beyond_it(study, wanted, seconds):
    curve = [run_with(x, seconds=n) for n, x in [(100, 2), (400, 4), (1600, 6)]]
    assert study.seconds_to_reach(wanted, curve) == pytest.approx(seconds)


def test_a_ratio_weighs_both_kinds_alike_and_pairs_their_prompts(study):
    theirs = {"maths": [(120, 12), (30, 12), (60, 24)], "chat": [(60, 30), (12, 6)]}
    halved = {"maths": [(120, 6), (30, 6), (60, 12)], "chat": theirs["chat"]}
    assert study.acceptance_ratio([halved], [theirs]) == pytest.approx([1.5, 1.5, 1.5])
    uneven = theirs | {"chat": [(60, 30), (12, 2)]}
    assert study.acceptance_ratio([uneven], [theirs]) == pytest.approx([(1 + 36 / 32) / 2, 1, 2])


def test_a_loop_counts_as_repetition(study):
    repetition = importlib.import_module("runs").repetition
    assert (repetition([*range(20)]), repetition([1, 2] * 5 + [1]), repetition([1])) == (0, 0.75, 0)


@pytest.mark.anyio
async def test_the_published_recipe_gets_equal_steps_and_few_epochs(study):
    runs = []

    async def run(flags):
        runs.append(Settings(target={"model": "m"}, **parse_settings(flags.split())))
        return run_with(3 if runs[-1].train.tuned else 2, lr=1e-3, steps=100, seconds=1)

    config = {"hidden_size": 576, "intermediate_size": 2304}
    spec = SimpleNamespace(num_layers=30, config_value=lambda key, *_, **__: config.get(key))
    few = SimpleNamespace(run=run, spec=spec, count_tokens=lambda: 51_200)
    result = await study.compare_with_published(few, 100, tunes=False)
    assert (result["gain"], result["epochs"]) == (0.5, 4)
    assert [(run.train.steps, run.train.batch_tokens) for run in runs] == [(100, 2048)] * 2
    assert runs[1].drafter.taps == [1, 8, 14, 20, 27]
    assert (runs[1].drafter.layers, runs[1].drafter.intermediate_size) == (5, 2304)
    with pytest.raises(SystemExit):
        await study.compare_with_published(few, 101, tunes=False)
