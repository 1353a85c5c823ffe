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
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.train.checkpoint.stored import Checkpoint
from asyncdflash.train.control import Control
from asyncdflash.train.data_parallel import DataParallel
from asyncdflash.train.plan import Plan


@dataclass(kw_only=True)
class Checkpointer:
    """The asynchronous writer of a run's checkpoints.

    Attributes:
        saved: The last checkpoint on disk. Before a new run's first, it is a template for them.
        minutes: The time after which another checkpoint is due.
        every: If set, one is also due at each multiple of this many steps.
        disk: The executor that writes the files.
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
        # A snapshot is the copy of the state to the host, which may not be on disk yet.
        self._snapshot_step = self.saved.step
        self._snapshot_time = time.monotonic()
        # The tensors on the host serve one checkpoint at a time.
        self._host_tensors_free = anyio.Semaphore(1)
        self._get_host_tensors = self.disk.submit(self._allocate_host_tensors)

    def seconds_until_due(self, step: int) -> float:
        """Return the seconds until the state after `step` is due to be saved: 0 or less is now."""
        if self.control.wants_checkpoint:
            return 0
        if step == self._snapshot_step:
            return math.inf
        if self.every and step % self.every == 0:
            return 0
        return self._snapshot_time + 60 * self.minutes - time.monotonic()

    async def save(self, step: int, plan: Plan, tasks: TaskGroup) -> None:
        """Copy the state after `step` to the host, and start a task in `tasks` that writes it.

        It first waits for the previous write to end. A step that is saved already is skipped.
        """
        await self._host_tensors_free.acquire()
        self.control.checkpoint_started()
        if step == self._snapshot_step:
            self._finish()
            return
        host_tensors = await self._get_host_tensors()
        update_counts = await self.replicas.run_on_all(lambda shard: shard.snapshot(host_tensors))
        self._snapshot_step = step
        self._snapshot_time = time.monotonic()
        checkpoint = replace(
            self.saved,
            path=RunDir(self.output).checkpoint(step),
            plan=plan,
            step=step,
            updates=update_counts[0],
            seconds=self.timer.seconds_by_stage(),
        )
        tasks.start_soon(self._write, checkpoint, host_tensors)

    async def _write(self, checkpoint: Checkpoint, host_tensors: dict[str, Tensor]) -> None:
        """Write this process's tensors. Once all processes have, the leader commits the whole."""
        own_checksums = await self.disk.run(checkpoint.save_part, self.world.rank, host_tensors)
        checksums = await self.world.all_gather("part", own_checksums)
        checkpoint = replace(checkpoint, checksums=checksums)
        if self.world.is_leader:
            await self.disk.run(checkpoint.commit)
        await self.world.barrier("saved")
        self.saved = checkpoint
        await self.record(Checkpointed(step=checkpoint.step, path=checkpoint.path))
        self._finish()

    def _finish(self) -> None:
        """Wake those who asked for this checkpoint, and let the next one begin."""
        self.control.checkpoint_finished()
        self._host_tensors_free.release()

    def _allocate_host_tensors(self) -> dict[str, Tensor]:
        """Allocate a host tensor for each tensor of this process's optimizer state.

        They are zeroed ahead of need, because touching new pages takes longer than the copy.
        """
        return {
            name: torch.zeros(view.shape)
            for shard in self.replicas.workers
            for name, view in shard.optimizer.state().items()
        }
