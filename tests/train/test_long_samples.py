"""Samples past the usual row, scaled down: a row has 32 tokens, and a micro-batch 16 anchors."""

import json

import numpy as np
import pytest

from asyncdflash import Evaluated, Planned, Settings
from asyncdflash.cli import summary
from asyncdflash.train.plan import long_row_shape, make_plan
from asyncdflash.train.replica import Replica
from tests import tiny

pytestmark = pytest.mark.anyio


@pytest.fixture
def train(make_settings, tmp_path, monkeypatch):
    for name in ("config.settings", "data.chat.limits"):
        monkeypatch.setattr(f"asyncdflash.{name}.DEFAULT_MAX_SAMPLE_TOKENS", 32)
    monkeypatch.setattr("asyncdflash.train.plan._MAX_MICRO_BATCH_ANCHORS", 16)
    monkeypatch.setattr("asyncdflash.train.micro_batches.MAX_DEFAULT_WINDOW", 0)

    async def run(name, file, stop_at=None, **train):
        settings = make_settings(
            data={"path": [file], "max_length": None},
            drafter={"layers": 1, "sliding_window": 24},
            train={"steps": 3, "batch_tokens": None, "distill": True, **train},
            eval={"limit": 1, "max_new_tokens": 2},
        )
        settings.output = tmp_path / name
        return await tiny.run(settings, stop_at)

    return run


async def test_a_long_row_in_micro_batches_learns_what_it_would_at_once(
    train, tmp_path, monkeypatch
):
    file, shapes = tiny.save_tokens(tmp_path / "long.jsonl", 12, longest=500), []
    learn = Replica.forward_backward

    def spy(self, tokens, anchors, *others):
        shapes.append((tokens.shape[1], anchors.shape[1]))
        learn(self, tokens, anchors, *others)

    monkeypatch.setattr(Replica, "forward_backward", spy)
    (planned,) = tiny.of(Planned, events := await train("split", file))
    assert (planned.row_length, planned.anchors, planned.cut) == (512, 96, 0)
    assert set(shapes) == {(256, 16)}
    whole = await train("whole", file, anchors=96)
    assert shapes[-1] == (512, 96)
    assert tiny.losses(events) == pytest.approx(tiny.losses(whole), abs=1e-4)


async def test_a_few_long_samples_leave_the_row_short_and_are_reported(train, tmp_path):
    file = tiny.save_tokens(tmp_path / "short.jsonl", 49, longest=30)
    with file.open("a") as lines:
        for token, prompt in ((9, 4), (10, 60)):  # The second has no reply within a row.
            sample = {"input_ids": [token] * 99, "loss_mask": [0] * prompt + [1] * (99 - prompt)}
            lines.write(json.dumps(sample) + "\n")
    events = await train("run", file)
    (planned,), (result,) = tiny.of(Planned, events), tiny.of(Evaluated, events)
    assert (planned.row_length, planned.cut, result.cut) == (32, 2 / 50, 2 / 50)
    assert "<b>4.0%</b> of the samples that it was trained on were cut" in result.report.read_text()
    assert "4.0% of those" in " ".join(map(str, summary.render_evaluation(result).renderables))


@pytest.mark.parametrize(
    "long, shape",
    [([9000] * 5, None), ([5000] * 5 + [9000], (9088, 1536, 3)), ([16384] * 9, (16384, 2784, 6))],
)
def test_a_row_grows_if_over_a_twentieth_of_the_samples_would_be_cut(long, shape):
    settings = Settings(target={"model": "any"})
    row = long_row_shape(settings, np.array([3072] * (100 - len(long)) + long), trained_share=0.9)
    assert (row and (*row, make_plan(settings, 64, *row).micro_batches)) == shape
