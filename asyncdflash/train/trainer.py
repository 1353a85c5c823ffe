"""The step loop."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import anyio

from asyncdflash.data.packing import RowGroup
from asyncdflash.errors import ServersLost
from asyncdflash.events import Busy, Estimated, Record
from asyncdflash.runtime.distributed import World
from asyncdflash.runtime.tasks import task_group
from asyncdflash.train.budget import TimeBudget
from asyncdflash.train.checkpointer import Checkpointer
from asyncdflash.train.control import Control
from asyncdflash.train.dataloader import DataLoader
from asyncdflash.train.metrics import StepLog
from asyncdflash.train.pipeline import Pipeline
from asyncdflash.train.plan import Plan
from asyncdflash.train.validation import Validation

_BUSY_REPORT_SECONDS = 60


@dataclass(kw_only=True)
class Trainer:
    """The step loop, which goes on from the checkpointer's last checkpoint.

    All processes keep in step. Once a minute, `on_busy_shares` gets the share of the time that each
    executor was busy, from which it may suggest another division of the GPUs.
    """

    plan: Plan
    loader: DataLoader
    pipeline: Pipeline
    checkpointer: Checkpointer
    validation: Validation | None
    budget: TimeBudget | None
    control: Control
    world: World
    record: Record
    on_busy_shares: Callable[[dict[str, float]], None]

    async def run(self) -> None:
        """Train to the end or until stopped, and return once the last checkpoint is on disk.

        If a lone process loses the target's servers, it saves before it raises that error.
        """
        self.step = self.checkpointer.saved.step  # The last step that was queued.
        self._last_fed_step = self.step
        self._log = StepLog(self.record, self.pipeline.replicas.executors[0])
        last_step = None if self.budget else self.plan.steps  # A time budget moves the end.
        servers_lost = None
        async with task_group() as self._saving, task_group() as feeding:
            feeding.start_soon(
                self.pipeline.feed, self._rows_of_step, self.step + 1, last_step, self.validation
            )
            try:
                await self._loop()
            except ServersLost as error:
                if self.world.size > 1:  # The other processes have gone on into the step.
                    raise
                servers_lost = error
            await self._save()
            await self._report_busy()
            feeding.cancel_scope.cancel()
        if servers_lost and not self.control.stopping:
            raise servers_lost

    async def _rows_of_step(self, step: int) -> list[RowGroup] | None:
        """Load a step's rows, and note it: a time budget can no longer change its block size."""
        self._last_fed_step = step
        rows = await self.loader.rows(step, self.plan.anchors_at(step))
        # Holding the rows back drains the pipeline, so that a pause can begin.
        await self.control.changed.until(lambda: not self.control.wants_pause)
        return rows

    async def _loop(self) -> None:
        """Take steps until the plan or the data ends, or any process is asked to stop."""
        should_stop = False
        next_busy_report = time.monotonic() + _BUSY_REPORT_SECONDS
        while not should_stop and self.step != self.plan.steps:
            if self.loader.idles:
                await self._wait_for_rows()
                if self.control.stopping:
                    break
            lr = self.plan.lr_at(self.step + 1)
            queued = await self.pipeline.step(lr, self.plan.weight_decay)
            if not queued:
                break
            self.step += 1
            metrics, local_tokens = queued
            tokens, should_stop, should_save = await self._agree_with_peers(local_tokens)
            halved = self.plan.halves_blocks(self.step)
            await self._log.add(
                metrics, step=self.step, steps=self.plan.steps, lr=lr, tokens=tokens, halved=halved
            )
            if self.validation and self.validation.is_due(self.step):
                await self._validate(self.validation)
            if should_save:
                await self._save()
            if time.monotonic() > next_busy_report:
                next_busy_report = time.monotonic() + _BUSY_REPORT_SECONDS
                self.on_busy_shares(await self._report_busy())
        self.control.stopping |= should_stop

    async def _agree_with_peers(self, local_tokens: int) -> tuple[int, bool, bool]:
        """Return the step's tokens over all processes, and whether any wants to stop or to save.

        Under a time budget, the same all-reduce gives every plan the leader's new run length.
        """
        wants_save = self.checkpointer.seconds_until_due(self.step) <= 0
        proposed_steps = self.budget.steps(self.step) if self.budget and self.world.is_leader else 0
        tokens, total_steps, stop_votes, save_votes = await self.world.all_reduce(
            local_tokens, proposed_steps, self.control.stopping, wants_save
        )
        if total_steps:
            self.plan = self.plan.with_steps(total_steps, self._last_fed_step)
        return tokens, stop_votes > 0, save_votes > 0

    async def _wait_for_rows(self) -> None:
        """Sleep until a stream has rows or ends, or the run is stopped. Save meanwhile if due."""
        while self.pipeline.is_starved and not self.control.stopping:
            changed = self.control.changed.next  # Taken first, so that no change is missed.
            await self._log.flush()
            if self.checkpointer.seconds_until_due(self.step) <= 0:
                await self._save()
            if self.pipeline.is_starved:
                await self.control.grant_pause(self)
            with anyio.move_on_after(self.checkpointer.seconds_until_due(self.step)):
                await changed.wait()

    async def _validate(self, validation: Validation) -> None:
        """Measure the held-out rows, and record the estimate after this step's own event."""
        await self._log.flush()
        metrics = await self.pipeline.validate(validation)
        loss = metrics.pop("loss")
        acceptance = metrics.pop("acceptance")
        event = Estimated(step=self.step, loss=loss, acceptance=acceptance, metrics=metrics)
        await self.record(event)

    async def _save(self) -> None:
        """Start a checkpoint, once all steps are logged and no server has swapped the target."""
        await self._log.flush()
        await self.pipeline.hidden_states.confirm()
        await self.checkpointer.save(self.step, self.plan, self._saving)

    async def _report_busy(self) -> dict[str, float]:
        """Record and return each executor's share of the time at work since the last report."""
        shares = await self.pipeline.take_busy_shares()
        await self.record(Busy(step=self.step, shares=shares))
        return shares
