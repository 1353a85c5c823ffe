"""The default learning rate and weight decay."""

import pytest
import torch
from safetensors.torch import load_file

from asyncdflash import Planned, Settings
from asyncdflash.train.plan import make_plan
from tests import tiny
from tests.refusals import refused


def plan(hidden_size=512, rows=0, start=None, **train):
    settings = Settings(target={"model": "any"}, drafter={"model": start}, train=train)
    return make_plan(settings, hidden_size, row_length=1024, anchors=128, epoch_rows=rows)


@pytest.mark.parametrize(
    "given, expected",
    [
        ({"steps": 1}, 5e-3),
        ({"steps": 600, "hidden_size": 64}, 5e-3),
        ({"steps": 2400}, 2.5e-3),
        ({"rows": 800, "epochs": 3}, 2.5e-3),
        ({"steps": 9600}, 1.25e-3),
        ({"steps": 1_000_000}, 1.25e-3),
        ({"steps": 2400, "hidden_size": 4096}, 1.25e-3),
        ({"steps": 2400, "start": "a/drafter"}, 6.25e-4),
        ({"steps": 2400, "hidden_size": 2048, "optimizer": "adamw"}, 6e-4),
        ({"steps": 2400, "hidden_size": 2048, "start": "a/drafter", "lr": 0.1}, 0.1),
    ],
)
def test_the_learning_rate_follows_the_hidden_size_the_length_and_the_start(given, expected):
    assert plan(**given).lr == pytest.approx(expected)


def test_a_stream_starts_at_a_short_runs_learning_rate():
    assert plan(rows=0).lr == plan(steps=1).lr


@pytest.mark.parametrize(
    "given, expected",
    [
        ({"rows": 200}, 0.5),
        ({"rows": 400, "batch_tokens": 2048}, 0.5),
        ({"rows": 10}, 1),
        ({"rows": 100_000}, 0.1),
        ({"rows": 0}, 0.1),
        ({"rows": 200, "start": "a/drafter"}, 0.1),
        ({"rows": 200, "tuned": False}, 0),
        ({"rows": 200, "weight_decay": 0}, 0),
    ],
)
def test_a_new_drafters_weights_fade_in_three_epochs(given, expected):
    assert plan(lr=1 / 300, **given).weight_decay == pytest.approx(expected)


def test_adamw_takes_no_weight_decay():
    with refused("train.weight_decay"):
        plan(optimizer="adamw", weight_decay=0.1)


@pytest.mark.anyio
async def test_a_step_takes_the_weight_decay_that_is_announced(
    make_settings, tokens_file, tmp_path
):
    """A first step leaves these no gradient, as each layer's output starts at zero."""
    found = []
    for decay in (0, None):
        train = {"steps": 1, "lr": 0.05, "weight_decay": decay}
        data, output = {"path": [str(tokens_file)]}, tmp_path / str(decay)
        (planned,) = tiny.of(
            Planned, await tiny.run(make_settings(data=data, train=train, output=output))
        )
        found.append(load_file(output / "drafter/model.safetensors")["layers.0.mlp.up_proj.weight"])
    assert planned.weight_decay > 0.1
    torch.testing.assert_close(found[1], found[0] * (1 - 0.05 * planned.weight_decay))


def test_a_learning_rate_that_is_settled_late_brings_its_weight_decay():
    assert plan(rows=200, lr=1).with_peak_lr(1 / 300) == plan(rows=200, lr=1 / 300)
    assert plan(rows=200, weight_decay=0.3).with_peak_lr(1 / 300).weight_decay == 0.3
