"""The helper processes, without the compiler: a GPU test shows that they compile."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from asyncdflash.planning.precompilation import CompilePlan
from asyncdflash.run.precompilation import _steps_of_further_gpus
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
    async with precompiling([step], 1, notices.append) as ended:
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
        [StepToCompile(config, plan, torch.device("cpu"), torch.float32, False, 1, 0, 1)],
        count,
        print,
    ):
        for work in helpers:
            work()
    assert anchors == shares
    assert [work.args[0].config for work in helpers] == [config] * count


@pytest.mark.parametrize(("cores", "indexes"), [(4, []), (16, [1]), (64, [1, 4])])
def test_each_further_gpu_with_memory_gets_helpers_while_the_cores_last(
    monkeypatch, cores, indexes
):
    gpus = [torch.device("cuda", number) for number in (0, 1, 1, 2, 3)]
    job = SimpleNamespace(placement=SimpleNamespace(drafters=gpus), world=SimpleNamespace(size=1))
    free = {1: 60, 2: 50, 3: 60}
    monkeypatch.setattr("asyncdflash.run.precompilation.free_bytes", lambda gpu: free[gpu.index])
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores))
    first = StepToCompile(None, None, gpus[0], torch.float32, False, 5, 0, 1)
    steps = _steps_of_further_gpus(job, first, CompilePlan(2, helpers=2, helper_bytes=10))
    assert [(step.replica, step.device) for step in steps] == [(x, gpus[x]) for x in indexes]
