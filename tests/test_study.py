"""The study's batched decoding against the product's, which takes one prompt at a time."""

import runpy
from pathlib import Path

import pytest
import torch

from asyncdflash.model.decoding import speculate, until_end
from asyncdflash.model.drafter import Drafter
from asyncdflash.training.export import read_config, read_weights
from tests import tiny

SCRIPT = Path(__file__).parents[1] / "scripts/decode_many.py"


@pytest.mark.anyio
@pytest.mark.parametrize("variant", ["dflash", "dflash2"])
async def test_many_prompts_at_once_gain_what_each_gains_alone(
    variant, make_settings, target_folder
):
    settings = make_settings(drafter={"variant": variant}, generate={"temperature": 0})
    settings.train.steps = 40
    await tiny.run(settings)
    target, folder = tiny.load_target(target_folder), str(settings.output / "drafter")
    drafter = Drafter(read_config(folder)).adopt(read_weights(folder))
    borrowed = target.lend(drafter.config, target.device, torch.float32)
    prompts = [[1, *tiny.random_sample(3 + i, 0, i).ids.tolist(), 0, 2] for i in range(8)]

    def alone(prompt):
        pieces = speculate(target, drafter, borrowed, torch.tensor(prompt), lambda x: x.argmax(-1))
        return list(until_end(pieces, 20, target.spec.end_ids))

    with torch.no_grad():
        wanted = list(map(alone, prompts))
    assert {len(piece) for reply in wanted for piece in reply} >= {1, 2, 3}
    assert runpy.run_path(SCRIPT)["decode_many"](target, drafter, prompts, 20) == wanted
