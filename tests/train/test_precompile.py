"""The helper processes, without the compiler: a GPU test shows that they compile."""

from contextlib import nullcontext

import pytest
import torch

from asyncdflash.train.plan import make_plan
from asyncdflash.train.precompile import StepToCompile, precompiling
from tests import tiny

pytestmark = pytest.mark.anyio


async def test_a_helpers_failure_is_a_notice_with_its_cause(
    make_settings, target_folder, monkeypatch
):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    config = tiny.random_drafter(tiny.load_target(target_folder), shape={"kv_heads": 3})[0].config
    plan, notices = make_plan(make_settings(), 64, 96, 16), []
    step = StepToCompile(config, plan, torch.device("cpu"), torch.float32, False, 1, 0, 1)
    async with precompiling(step, 1, notices.append) as ended:
        await ended()
    # Four heads cannot share three.
    (notice,) = notices
    assert notice.message.startswith("compiling ahead failed, which only costs time: RuntimeError")


@pytest.mark.parametrize(("count", "shares"), [(1, [[16, 32]]), (2, [[16], [32]])])
async def test_the_helpers_divide_a_curriculums_shapes(
    make_settings, target_folder, monkeypatch, count, shares
):
    config, helpers, anchors = (
        tiny.random_drafter(tiny.load_target(target_folder))[0].config,
        [],
        [],
    )
    plan = make_plan(make_settings(train={"curriculum": 0.5}), 64, 96, 16)
    monkeypatch.setattr(
        "asyncdflash.train.precompile.helper_process",
        lambda work, _: nullcontext(helpers.append(work)),
    )
    monkeypatch.setattr(
        "asyncdflash.train.precompile.OptimizerShard.warm_up",
        lambda _, passes, buffer: anchors.append([x.shape[1] for _, x in passes]),
    )
    async with precompiling(
        StepToCompile(config, plan, torch.device("cpu"), torch.float32, False, 1, 0, 1),
        count,
        print,
    ):
        for work in helpers:
            work()
    assert anchors == shares
    assert [work.args[0].config for work in helpers] == [config] * count
