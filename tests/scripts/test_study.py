"""The study's search, its ratios, and its batched decoding against the product's."""

import importlib
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from asyncdflash.drafter.export import read_config, read_weights
from asyncdflash.drafter.head import FrozenHead
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.eval.speculative import speculate, until_end
from tests import tiny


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


@pytest.mark.anyio
@pytest.mark.parametrize("variant", ["dflash", "dflash2"])
async def test_many_prompts_at_once_gain_what_each_gains_alone(
    variant, study, make_settings, target_folder
):
    settings = make_settings(drafter={"variant": variant}, generate={"temperature": 0})
    settings.train.steps = 40
    await tiny.run(settings)
    target, folder = tiny.load_target(target_folder), str(settings.output / "drafter")
    drafter = make_drafter(read_config(folder)).adopt(read_weights(folder))
    head = FrozenHead.of(target, drafter.config, target.device, torch.float32)
    prompts = [[1, *tiny.random_sample(3 + i, 0, i).ids.tolist(), 0, 2] for i in range(8)]

    def alone(prompt):
        pieces = speculate(target, drafter, head, torch.tensor(prompt), lambda x: x.argmax(-1))
        return list(until_end(pieces, 20, target.spec.end_ids))

    with torch.no_grad():
        wanted = list(map(alone, prompts))
    assert {len(piece) for reply in wanted for piece in reply} >= {1, 2, 3}
    assert study.decode_many(target, drafter, prompts, 20) == wanted
