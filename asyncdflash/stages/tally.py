"""Turning a step's metrics into its event, once the device has them."""

import time

from asyncdflash.errors import RunError
from asyncdflash.events import Stepped
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.streams import Readback
from asyncdflash.stages.job import Job
from asyncdflash.training.learner import Metrics

_DROPPED_IN_A_ROW = 5


class Tally:
    def __init__(self, job: Job, reader: Executor) -> None:
        self._job = job
        self._reader = reader
        self._pending: tuple[Readback, int, int | None, float, int] | None = None
        self._dropped = 0
        self._time = time.monotonic()

    async def take(
        self, metrics: Readback, step: int, steps: int | None, lr: float, tokens: int
    ) -> None:
        """Only now is the step before read, so that the devices always have work queued."""
        await self.flush()
        self._pending = metrics, step, steps, lr, tokens

    async def flush(self) -> None:
        if self._pending is None:
            return
        (readback, step, steps, lr, tokens), self._pending = self._pending, None
        metrics = Metrics(*await self._reader.run(readback.read))
        began, self._time = self._time, time.monotonic()
        stepped = Stepped(
            step=step,
            steps=steps,
            loss=metrics.loss,
            acceptance=metrics.acceptance,
            lr=lr,
            grad_norm=metrics.grad_norm,
            tokens=tokens,
            seconds=self._time - began,
            applied=bool(metrics.applied),
        )
        await self._job.record(stepped)
        self._dropped = 0 if stepped.applied else self._dropped + 1
        if self._dropped == _DROPPED_IN_A_ROW:
            raise RunError(
                f"the gradient was not finite in {self._dropped} steps in a row, up to step "
                f"{step}; try a lower train.lr, or fp32 for target.precision"
            )
