"""Saving checkpoints off the step's path: training waits only for the copy to the host."""

import math
import time
from dataclasses import replace

import anyio
import torch
from anyio.abc import TaskGroup
from torch import Tensor

from asyncdflash.events import Checkpointed
from asyncdflash.runtime.crew import Crew
from asyncdflash.runtime.executor import Executor
from asyncdflash.stages.control import Control
from asyncdflash.stages.job import Job
from asyncdflash.training.checkpoint import Checkpoint, checkpoint_path
from asyncdflash.training.learner import Learner
from asyncdflash.training.plan import Plan


class Saver:
    """`saved` is the last checkpoint on disk, or at first the pattern for all."""

    def __init__(
        self, job: Job, saved: Checkpoint, learners: Crew[Learner], disk: Executor, control: Control
    ) -> None:
        self.saved = saved
        self.disk = disk
        self._job = job
        self._learners = learners
        self._control = control
        self._begun, self._begun_at = saved.step, time.monotonic()
        # The copy on the host serves one checkpoint at a time.
        self._idle = anyio.Semaphore(1)
        self._host = disk.submit(self._allocate)

    def due_in(self, step: int) -> float:
        """The seconds until the state after this step should be saved."""
        if self._control.wants_checkpoint:
            return 0
        if step == self._begun:
            return math.inf
        return self._begun_at + 60 * self._job.settings.train.checkpoint_minutes - time.monotonic()

    async def save(self, step: int, plan: Plan, tasks: TaskGroup) -> None:
        """Take the state now, unless that was done, and write it in a task."""
        await self._idle.acquire()
        self._control.saving()
        if step == self._begun:
            self._done()
            return
        host = await self._host()
        updates, *_ = await self._learners.together(lambda learner: learner.snapshot(host))
        path = checkpoint_path(self._job.settings.output, step)
        self._begun, self._begun_at = step, time.monotonic()
        taken = replace(
            self.saved, path=path, plan=plan, step=step, updates=updates, seconds=self._job.spent()
        )
        tasks.start_soon(self._write, taken, host)

    async def _write(self, checkpoint: Checkpoint, host: dict[str, Tensor]) -> None:
        world = self._job.world
        parts = await world.meet(
            "part", await self.disk.run(checkpoint.save_part, world.rank, host)
        )
        checkpoint = replace(checkpoint, checksums=parts)
        if world.leads:
            await self.disk.run(checkpoint.commit)
        await world.meet("saved")
        self.saved = checkpoint
        await self._job.record(Checkpointed(step=checkpoint.step, path=checkpoint.path))
        self._done()

    def _done(self) -> None:
        self._control.saved()
        self._idle.release()

    def _allocate(self) -> dict[str, Tensor]:
        """Ahead of need, and zeroed: touching new pages would take longer than the copy."""
        states = [learner.optimizer.state() for learner in self._learners.workers]
        return {name: torch.zeros(view.shape) for state in states for name, view in state.items()}
