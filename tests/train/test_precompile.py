"""The helper processes, without the compiler: a GPU test shows that they compile."""

import pytest
import torch

from asyncdflash.train.plan import make_plan
from asyncdflash.train.precompile import Step, precompiling
from tests import tiny

pytestmark = pytest.mark.anyio


async def test_a_helpers_failure_is_a_notice_with_its_cause(
    make_settings, target_folder, monkeypatch
):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    config = tiny.random_drafter(tiny.load_target(target_folder), shape={"kv_heads": 3})[0].config
    plan, notices = make_plan(make_settings(), 64, 96, 16), []
    step = Step(config, plan, torch.device("cpu"), torch.float32, False, 1, 0, 1)
    async with precompiling(step, notices.append) as ended:
        await ended()
    # Four heads cannot share three, and only the helper that has layers meets that.
    (notice,) = notices
    assert notice.message.startswith("compiling ahead failed, which only costs time: RuntimeError")
