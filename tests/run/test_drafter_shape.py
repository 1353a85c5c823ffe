"""A drafter's shape, and the rows' shape that is compiled ahead, hold through a whole run."""

import json
from contextlib import asynccontextmanager, nullcontext

import pytest
from safetensors.torch import load_file

from asyncdflash import Planned
from asyncdflash.drafter.loader import read_config
from asyncdflash.train.pipeline import Pipeline
from asyncdflash.train.precompile import compile_step
from tests import tiny
from tests.data.kit import write

pytestmark = pytest.mark.anyio


@pytest.fixture
def rows(monkeypatch):
    """The (tokens, anchors) of the rows for which a run has asked to compile ahead."""
    rows = []
    monkeypatch.setattr(
        "asyncdflash.run.file_run.compile_in_background",
        lambda job, config, row, plan: nullcontext(rows.append(row)),
    )
    return rows


async def test_the_rows_that_are_compiled_ahead_follow_the_targets_own_prompts(make_settings, rows):
    data = {"self_prompts": 4, "max_length": None}
    events = await tiny.run(make_settings(data=data, train={"steps": 1, "batch_tokens": None}))
    (planned,) = tiny.of(Planned, events)
    assert rows == [(planned.row_length, planned.anchors)]
    assert planned.row_length < 3072  # The length while the prompts are unknown.


async def test_skipping_a_system_prompt_keeps_the_rows_that_are_compiled_ahead(
    make_settings, rows, tmp_path
):
    prompts = ({"prompt": "w1 " * 260 + f"w{number}"} for number in range(12))
    file = write(tmp_path / "chats.jsonl", prompts)
    settings = make_settings(
        data={"path": [file], "max_length": 1024},
        # The shape is foreseen for replies of this limit, and most of them end well before it.
        generate={"max_new_tokens": 250, "temperature": 5.0},
        train={"steps": 1, "batch_tokens": None},
    )
    (planned,) = tiny.of(Planned, await tiny.run(settings))
    assert planned.context_length
    assert rows == [(planned.row_length, planned.anchors)]


async def test_without_regeneration_helpers_have_the_half_blocks_and_then_the_evaluation(
    make_settings, tokens_file, monkeypatch
):
    seen = []

    @asynccontextmanager
    async def helper(work, device):
        what = work.args[0]
        seen.append(what.plan.anchor_counts[what.share] if work.func is compile_step else what)
        yield
        seen.append("killed")

    async def warm_up(pipeline, precompiled, warm_up=Pipeline.warm_up):
        seen.append(precompiled)
        await warm_up(pipeline, precompiled)

    monkeypatch.setattr("asyncdflash.run.precompilation._can_precompile", lambda *_: True)
    monkeypatch.setattr("asyncdflash.run.precompilation.helper_process", helper)
    monkeypatch.setattr(Pipeline, "warm_up", warm_up)
    train = {"steps": 2, "curriculum": 0.5, "anchors": 16}
    await tiny.run(settings := make_settings(data={"path": [str(tokens_file)]}, train=train))
    exported = read_config(str(settings.output / "drafter"))
    assert seen == [[32], None, "killed", exported, "killed"]


async def test_a_resumed_run_keeps_its_shape_under_other_defaults(make_settings, monkeypatch):
    settings = make_settings(drafter={"layers": None, "intermediate_size": 40})
    monkeypatch.setattr("asyncdflash.drafter.defaults.DEFAULT_LAYERS", 1)
    await tiny.run(settings, stop_at=2)
    monkeypatch.setattr("asyncdflash.drafter.defaults.DEFAULT_LAYERS", 2)
    await tiny.run(settings)
    config = json.loads((settings.output / "drafter/config.json").read_text())
    weights = load_file(settings.output / "drafter/model.safetensors")
    assert (config["num_hidden_layers"], config["intermediate_size"]) == (1, 40)
    assert len(weights["layers.0.mlp.up_proj.weight"]) == 40
