"""Saving checkpoints off the step's path: training waits only for the copy to the host."""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path

import anyio
import torch
from anyio.abc import TaskGroup
from torch import Tensor

from asyncdflash.events import Checkpointed, Record
from asyncdflash.runtime.distributed import World
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.timer import StageTimer
from asyncdflash.train.checkpoint import Checkpoint, checkpoint_path
from asyncdflash.train.control import Control
from asyncdflash.train.data_parallel import DataParallel
from asyncdflash.train.plan import Plan


@dataclass(kw_only=True)
class Checkpointer:
    """`saved` is the last checkpoint on disk, or at first the pattern for all.

    One is due after so many `minutes`, and at each multiple of `every` steps.
    """

    saved: Checkpoint
    output: Path
    minutes: float
    every: int | None
    replicas: DataParallel
    disk: Executor
    control: Control
    world: World
    timer: StageTimer
    record: Record

    def __post_init__(self) -> None:
        self._begun, self._begun_at = self.saved.step, time.monotonic()
        # The copy on the host serves one checkpoint at a time.
        self._idle = anyio.Semaphore(1)
        self._host = self.disk.submit(self._allocate)

    def due_in(self, step: int) -> float:
        """The seconds until the state after this step should be saved."""
        if self.control.wants_checkpoint:
            return 0
        if step == self._begun:
            return math.inf
        if self.every and step % self.every == 0:
            return 0
        return self._begun_at + 60 * self.minutes - time.monotonic()

    async def save(self, step: int, plan: Plan, tasks: TaskGroup) -> None:
        """Take the state now, unless that was done, and write it in a task."""
        await self._idle.acquire()
        self.control.saving()
        if step == self._begun:
            self._done()
            return
        host = await self._host()
        updates, *_ = await self.replicas.each(lambda shard: shard.snapshot(host))
        path = checkpoint_path(self.output, step)
        self._begun, self._begun_at = step, time.monotonic()
        taken = replace(
            self.saved, path=path, plan=plan, step=step, updates=updates, seconds=self.timer.spent()
        )
        tasks.start_soon(self._write, taken, host)

    async def _write(self, checkpoint: Checkpoint, host: dict[str, Tensor]) -> None:
        own = await self.disk.run(checkpoint.save_part, self.world.rank, host)
        checkpoint = replace(checkpoint, checksums=await self.world.all_gather("part", own))
        if self.world.leads:
            await self.disk.run(checkpoint.commit)
        await self.world.barrier("saved")
        self.saved = checkpoint
        await self.record(Checkpointed(step=checkpoint.step, path=checkpoint.path))
        self._done()

    def _done(self) -> None:
        self.control.saved()
        self._idle.release()

    def _allocate(self) -> dict[str, Tensor]:
        """Ahead of need, and zeroed: touching new pages would take longer than the copy."""
        states = [shard.optimizer.state() for shard in self.replicas.workers]
        return {name: torch.zeros(view.shape) for state in states for name, view in state.items()}
