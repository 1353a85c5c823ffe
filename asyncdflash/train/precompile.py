"""Filling the compiler's cache for the drafter in helper processes, while replies are written.

A thread cannot do it: compiling changes state that the whole process shares.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from tempfile import TemporaryFile
from typing import NamedTuple

import anyio
import torch

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.head import Float8Head, FrozenHead
from asyncdflash.events import Emit, Notice
from asyncdflash.runtime.distributed import World
from asyncdflash.runtime.executor import start_executor
from asyncdflash.runtime.graphs import Graphs
from asyncdflash.train.data_parallel import Shard
from asyncdflash.train.distillation import Distillation
from asyncdflash.train.micro_batches import empty_rows, split_row
from asyncdflash.train.plan import Plan
from asyncdflash.train.replica import Replica


class Step(NamedTuple):
    """All that a replica's compiled code depends on. If `halved`, it is the curriculum's."""

    config: DrafterConfig
    plan: Plan
    device: torch.device
    dtype: torch.dtype
    fp8: bool
    replicas: int
    rank: int
    processes: int
    distillation: Distillation | None = None
    halved: bool = False


Wait = Callable[[], Awaitable[None]]


@asynccontextmanager
async def precompiling(step: Step, emit: Emit) -> AsyncIterator[Wait]:
    """Yields a wait for the helpers' end. Leaving the block ends them at once."""
    if step.plan.curriculum:
        other = step._replace(halved=True)
    else:  # Without layers it compiles the loss, which the first then finds in the cache.
        other = step._replace(config=replace(step.config, layers=0))
    async with _helper(step) as first, _helper(other) as second:

        async def wait() -> None:
            for cause in {await second(), await first()} - {""}:
                emit(Notice(message=f"compiling ahead failed, which only costs time: {cause}"))

        yield wait


@asynccontextmanager
async def _helper(step: Step) -> AsyncIterator[Callable[[], Awaitable[str]]]:
    """Yields a wait for its end, which gives the cause if it has failed."""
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

        async def wait() -> str:
            if not (status := await helper.wait()):
                return ""
            errors.seek(0)
            said = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            return said or f"status {status}"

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
    replica = Replica(head, plan, Graphs("off", step.device), distillation=step.distillation)
    shard = Shard(replica, plan, world, 0, step.replicas)
    empty = split_row(empty_rows(plan)[step.halved], config, plan.passes)
    passes = [(torch.from_numpy(x.tokens), torch.from_numpy(x.anchors)) for x in empty]
    shard.warm_up(passes, replica.make_buffer(plan.row_length))


async def _main() -> None:
    step: Step = pickle.load(sys.stdin.buffer)
    async with start_executor("drafter", step.device) as executor:
        try:
            await executor.run(_warm_up, step)
        except Exception as error:  # The last line is for the run's notice.
            sys.exit(f"{type(error).__name__}: {error}".partition("\n")[0])


if __name__ == "__main__":
    anyio.run(_main)
