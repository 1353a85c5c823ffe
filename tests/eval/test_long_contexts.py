"""A drafter that was trained on short samples decodes after a long, unrelated text."""

import json

import numpy as np
import pytest

import asyncdflash
from asyncdflash import Planned
from asyncdflash.drafter.compatibility import Mismatch
from asyncdflash.drafter.defaults import default_window
from asyncdflash.drafter.loader import read_config, read_weights
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.engine.request import Request
from tests import tiny
from tests.decoding import finish, make_engine
from tests.refusals import refused

pytestmark = pytest.mark.anyio


async def test_the_default_window_keeps_the_acceptance_where_none_loses_it(prompts_file, tmp_path):
    """The target itself looks only a few tokens back, so its replies are the same either way."""
    near = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0}
    folder = tiny.save_target(
        tmp_path / "target", tiny.qwen3(num_hidden_layers=2, initializer_range=0.04, **near)
    )
    target = tiny.load_target(folder)
    unrelated = tiny.random_sample(500, 0, 99).ids.tolist()
    prompts = [[1, *tiny.random_sample(8, 0, seed).ids.tolist(), 0, 2] for seed in range(12)]

    async def kept(window):
        settings = tiny.settings(folder, prompts_file, tmp_path / str(window))
        settings.drafter.sliding_window, settings.drafter.variant = window, "dflash"
        settings.generate.max_new_tokens, settings.generate.temperature = 32, 0
        settings.train.steps, settings.train.lr = 60, 0.02
        (planned,) = tiny.of(Planned, await tiny.run(settings))
        name = str(settings.output / "drafter")
        drafter = make_drafter(read_config(name)).assign_weights(read_weights(name))
        assert drafter.config.sliding_window == planned.sliding_window
        engine = make_engine(target, drafter, sequences=12, length=560)
        short, long = (
            finish(engine, [Request(before + x, 32) for x in prompts]) for before in ([], unrelated)
        )
        assert [x.reply for x in short] == [x.reply for x in long]
        accepted = [
            sum(32 - len(x.tokens_per_step) for x in requests) for requests in (short, long)
        ]
        return accepted[1] / accepted[0]

    assert await kept(None) > 0.9 > 0.7 > await kept(0)


@pytest.mark.parametrize(
    "lengths, window",
    [
        ([400], 288),
        ([100] * 50 + [1000], 80),
        ([100] * 10 + [1000], 496),
        ([4000], 2992),
        ([9000], 6144),
        ([20], 32),
    ],
)
def test_a_quarter_of_the_anchors_fill_the_default_window(lengths, window):
    assert default_window(np.concatenate([*map(np.arange, lengths)]), 16) == window


async def test_training_can_give_a_drafter_another_window_and_evaluation_cannot(
    make_settings, tmp_path
):
    async def window(name, start=None, **drafter):
        settings = make_settings(drafter=drafter, train={"steps": 1})
        settings.output, settings.continue_from = tmp_path / name, start and tmp_path / start
        await tiny.run(settings)
        stored = json.loads((settings.output / "drafter/config.json").read_text())
        assert stored["use_sliding_window"] == (stored["layer_types"][0] == "sliding_attention")
        return stored["sliding_window"]

    assert await window("first", sliding_window=0) is None
    assert await window("other", "first", sliding_window=8) == 8
    other = {"model": str(tmp_path / "other/drafter")}
    with refused("drafter.sliding_window", Mismatch.CONTRADICTING_SETTING, naming=[0]):
        await asyncdflash.evaluate(make_settings(drafter=other | {"sliding_window": 0}))
    with refused("drafter.sliding_window", Mismatch.WINDOW_UNDER_BLOCK, naming=[3]):
        await window("small", **other, sliding_window=3, block_size=None)
