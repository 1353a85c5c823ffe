"""The scales that bring each channel of the taps to the size of the median one."""

import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from asyncdflash import Stepped
from asyncdflash.target.tap_scales import channel_scales
from tests import tiny

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("silent", [0, 5])
def test_silent_channels_do_not_change_the_others_scales(silent):
    tap = torch.tensor([1.0, 2.0, 4.0] + [0.0] * silent).repeat(3, 1)
    assert channel_scales([tap]).tolist() == [2, 1, 0.5] + [30] * silent


async def test_a_target_whose_channels_are_mostly_zero_is_trained(prompts_file, tmp_path):
    target = tiny.save_target(tmp_path / "target")
    weights = load_file(target / "model.safetensors")
    used = tiny.SHAPE["hidden_size"] // 4
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[used:] = 0
    weights["model.embed_tokens.weight"][:, used:] = 0
    save_file(weights, target / "model.safetensors", {"format": "pt"})
    settings = tiny.settings(target, prompts_file, tmp_path / "run", train={"steps": 3})
    steps = tiny.of(Stepped, await tiny.run(settings))
    assert [step.applied and 0 < step.grad_norm < math.inf for step in steps] == [True] * 3
