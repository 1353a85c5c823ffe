"""Saving checkpoints off the step's path: training waits only for the copy to the host."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

import anyio
import torch
from anyio.abc import TaskGroup
from torch import Tensor

from asyncdflash.events import Checkpointed, Event
from asyncdflash.runtime.crew import Crew
from asyncdflash.runtime.executor import Executor
from asyncdflash.settings import Settings
from asyncdflash.stages.control import Control
from asyncdflash.training.checkpoint import Checkpoint, checkpoint_path
from asyncdflash.training.learner import Learner

Record = Callable[[Event], Awaitable[None]]


class Saver:
    """`latest` is the last checkpoint begun, or at first the pattern for all."""

    def __init__(
        self,
        settings: Settings,
        latest: Checkpoint,
        learners: Crew[Learner],
        disk: Executor,
        control: Control,
        record: Record,
    ) -> None:
        self.latest = latest
        self._settings = settings
        self._learners = learners
        self._disk = disk
        self._control = control
        self._record = record
        self._saved_at = time.monotonic()
        # The copy on the host serves one checkpoint at a time.
        self._idle = anyio.Semaphore(1)
        self._host = disk.submit(self._allocate)

    @property
    def due(self) -> bool:
        minutes = (time.monotonic() - self._saved_at) / 60
        return self._control.wants_checkpoint or minutes >= self._settings.train.checkpoint_minutes

    async def save(self, step: int, tasks: TaskGroup) -> None:
        """Take the state now, and write it in a task."""
        await self._idle.acquire()
        self._control.saving()
        host = await self._host()
        updates, *_ = await self._learners.together(lambda learner: learner.snapshot(host))
        path = checkpoint_path(self._settings.output, step)
        self.latest = replace(self.latest, path=path, step=step, updates=updates)
        self._saved_at = time.monotonic()
        tasks.start_soon(self._write, self.latest, host)

    async def _write(self, checkpoint: Checkpoint, host: dict[str, Tensor]) -> None:
        await self._disk.run(checkpoint.save, host)
        await self._record(Checkpointed(step=checkpoint.step, path=checkpoint.path))
        self._control.saved()
        self._idle.release()

    def _allocate(self) -> dict[str, Tensor]:
        """Ahead of need, and zeroed: touching new pages would take longer than the copy."""
        states = [learner.optimizer.state() for learner in self._learners.workers]
        return {name: torch.zeros(view.shape) for state in states for name, view in state.items()}
