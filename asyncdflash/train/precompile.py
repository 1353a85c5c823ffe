"""Filling the compiler's cache for the drafter in a helper process, while replies are written.

A thread cannot do it: compiling changes state that the whole process shares.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from tempfile import TemporaryFile
from typing import NamedTuple

import anyio
import numpy as np
import torch

from asyncdflash.data.packing import make_row
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.head import Float8Head, FrozenHead
from asyncdflash.events import Emit, Notice
from asyncdflash.runtime.distributed import World
from asyncdflash.runtime.executor import start_executor
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.train.data_parallel import Shard
from asyncdflash.train.plan import Plan
from asyncdflash.train.replica import Replica


class Step(NamedTuple):
    """All that a replica's compiled code depends on."""

    config: DrafterConfig
    plan: Plan
    device: torch.device
    dtype: torch.dtype
    fp8: bool
    replicas: int
    rank: int
    processes: int


@asynccontextmanager
async def precompiling(step: Step, emit: Emit) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Yields a wait for the helper's end. Leaving the block ends it at once."""
    with TemporaryFile() as given, TemporaryFile() as errors:
        pickle.dump(step, given)
        given.seek(0)
        helper = await anyio.open_process(
            [sys.executable, "-P", "-m", __name__],
            stdin=given,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for the run.
        )

        async def wait() -> None:
            if status := await helper.wait():
                errors.seek(0)
                cause = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                emit(
                    Notice(
                        message=f"compiling ahead failed, which only costs time: {cause or status}"
                    )
                )

        try:
            yield wait
        finally:
            with suppress(ProcessLookupError):
                helper.kill()
            with anyio.CancelScope(shield=True):
                await helper.aclose()


def _warm_up(step: Step) -> None:
    config, plan = step.config, step.plan
    matrix = torch.zeros(
        config.vocab_size, config.hidden_size, dtype=step.dtype, device=step.device
    )
    head = (Float8Head if step.fp8 else FrozenHead)(config, matrix, matrix)
    world = World()
    world.rank, world.size = step.rank, step.processes  # They decide the shard's size.
    shard = Shard(
        Replica(head, plan.loss, Graphs("off", step.device)), plan, world, 0, step.replicas
    )
    row = make_row([], plan.row_length, plan.anchors, np.random.default_rng(0))
    buffer = shard.replica.make_buffer(plan.row_length)
    shard.warm_up(torch.from_numpy(row.tokens), torch.from_numpy(row.anchors), buffer)


async def _main() -> None:
    step: Step = pickle.load(sys.stdin.buffer)
    async with start_executor("drafter", step.device) as executor:
        await executor.run(_warm_up, step)


if __name__ == "__main__":
    anyio.run(_main)
