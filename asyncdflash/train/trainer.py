"""The step loop."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import anyio

from asyncdflash.data.packing import Row
from asyncdflash.errors import ServersLost
from asyncdflash.events import Busy, Estimated, Record
from asyncdflash.runtime.distributed import World
from asyncdflash.runtime.tasks import task_group
from asyncdflash.train.budget import Budget
from asyncdflash.train.checkpointer import Checkpointer
from asyncdflash.train.control import Control
from asyncdflash.train.dataloader import DataLoader
from asyncdflash.train.metrics import StepLog
from asyncdflash.train.pipeline import Pipeline
from asyncdflash.train.plan import Plan
from asyncdflash.train.validation import Validation

_BUSY_SECONDS = 60


@dataclass(kw_only=True)
class Trainer:
    """It goes on from the checkpointer's last checkpoint. All processes keep in step.

    Once a minute, `advise` gets each executor's share of the time at work.
    """

    plan: Plan
    loader: DataLoader
    pipeline: Pipeline
    checkpointer: Checkpointer
    validation: Validation | None
    budget: Budget | None
    control: Control
    world: World
    record: Record
    advise: Callable[[dict[str, float]], None]

    async def run(self) -> None:
        """To the end, or until stopped. The last checkpoint is then on disk."""
        self.step = self.checkpointer.saved.step  # The last one queued.
        self._fed = self.step  # The last whose rows have been asked for.
        self._log = StepLog(self.record, self.pipeline.replicas.executors[0])
        first, last = self.step + 1, None if self.budget else self.plan.steps
        async with task_group() as self._saving, task_group() as feeding:
            feeding.start_soon(self.pipeline.feed, self._rows, first, last, self.validation)
            lost = None
            try:
                await self._loop()
            except ServersLost as error:
                if self.world.size > 1:  # The others have gone on into the step.
                    raise
                lost = error
            await self._save()
            await self._report_busy()
            feeding.cancel_scope.cancel()
        if lost and not self.control.stopping:
            raise lost

    async def _rows(self, step: int) -> list[Row] | None:
        self._fed = step
        return await self.loader.rows(step, self.plan.anchors_at(step))

    async def _loop(self) -> None:
        stop, busy_at = 0, time.monotonic() + _BUSY_SECONDS
        while not stop and self.step != self.plan.steps:
            if self.loader.idles and not await self._idle():
                break
            lr = self.plan.lr_at(self.step + 1)
            if not (queued := await self.pipeline.step(lr, self.plan.weight_decay)):
                break
            self.step += 1
            metrics, own = queued
            wishes = (self.control.stopping, self.checkpointer.due_in(self.step) <= 0)
            fitted = self.budget.steps(self.step) if self.budget and self.world.leads else 0
            tokens, steps, stop, save = await self.world.all_reduce(own, fitted, *wishes)
            if steps:
                self.plan = self.plan.with_steps(steps, self._fed)
            halved = self.plan.halves_blocks(self.step)
            await self._log.add(
                metrics, step=self.step, steps=self.plan.steps, lr=lr, tokens=tokens, halved=halved
            )
            if self.validation and self.step % self.validation.every == 0:
                await self._validate(self.validation)
            if save:
                await self._save()
            if time.monotonic() > busy_at:
                busy_at = time.monotonic() + _BUSY_SECONDS
                self.advise(await self._report_busy())
        self.control.stopping |= bool(stop)

    async def _idle(self) -> bool:
        """Sleep until the loader has word of the next step; False if the run is to stop first."""
        while self.pipeline.waits and not self.control.stopping:
            changed = self.control.changed.next
            await self._log.flush()
            if self.checkpointer.due_in(self.step) <= 0:
                await self._save()
            with anyio.move_on_after(self.checkpointer.due_in(self.step)):
                await changed.wait()
        return not self.control.stopping

    async def _validate(self, validation: Validation) -> None:
        await self._log.flush()
        metrics = await self.pipeline.validate(validation)
        loss, acceptance = metrics.pop("loss"), metrics.pop("acceptance")
        event = Estimated(step=self.step, loss=loss, acceptance=acceptance, metrics=metrics)
        await self.record(event)

    async def _save(self) -> None:
        await self._log.flush()
        await self.pipeline.taps.confirm()
        await self.checkpointer.save(self.step, self.plan, self._saving)

    async def _report_busy(self) -> dict[str, float]:
        await self.record(Busy(step=self.step, shares=(shares := await self.pipeline.busy())))
        return shares
