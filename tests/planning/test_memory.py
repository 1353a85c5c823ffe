import pytest
import torch

from asyncdflash.planning.memory import MemoryFault, check_memory
from asyncdflash.planning.placement import Placement
from asyncdflash.train.data_parallel import OptimizerShard
from tests import tiny
from tests.refusals import refused

PLAN = {"target": 30, "drafter and optimizer": 15, "one row": 100}
A, B, C = (torch.device("cuda", index) for index in range(3))


@pytest.mark.parametrize(
    "placement, needed",
    [
        (Placement([[A]], [A]), 45),
        (Placement([[A]], [B]), 30),
        (Placement([[A, B]], [B]), 30),
        (Placement([[A, B]], [B, C]), 25),
    ],
)
def test_the_fullest_device_decides(placement, needed, monkeypatch):
    monkeypatch.setattr("asyncdflash.planning.memory.total_memory_gib", lambda _: needed + 0.1)
    check_memory(PLAN, placement, 1)
    monkeypatch.setattr("asyncdflash.planning.memory.total_memory_gib", lambda _: needed - 0.1)
    with refused(
        cause=MemoryFault.WEIGHTS_TOO_LARGE, naming=["cuda:", f"{needed}.0", "target.split"]
    ):
        check_memory(PLAN, placement, 1)


@pytest.mark.anyio
async def test_a_job_that_cannot_fit_is_refused_before_it_loads(make_settings, monkeypatch):
    monkeypatch.setattr("asyncdflash.planning.memory.total_memory_gib", lambda _: -1)
    monkeypatch.setattr("asyncdflash.target.pool.Target", None)
    with refused(cause=MemoryFault.WEIGHTS_TOO_LARGE):
        await tiny.run(make_settings())


@pytest.mark.anyio
async def test_a_row_that_does_not_fit_names_the_settings(make_settings, monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(OptimizerShard, "warm_up", exhaust)
    with refused(cause=MemoryFault.OUT_OF_MEMORY, naming=["drafter-0 on cpu", "train.anchors"]):
        await tiny.run(make_settings())


@pytest.mark.anyio
async def test_a_row_that_cannot_fit_is_refused_before_regeneration(make_settings, monkeypatch):
    monkeypatch.setattr("asyncdflash.planning.memory.total_memory_gib", lambda _: 1)
    monkeypatch.setattr("asyncdflash.target.pool.Target", None)
    with refused(cause=MemoryFault.ROW_TOO_LARGE, naming=["96 tokens", "900,000", "train.anchors"]):
        await tiny.run(make_settings(train={"anchors": 900_000}))
