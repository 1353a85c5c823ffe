"""`train.minutes`: the number of steps that fits the time, by the pace so far."""

import time
from dataclasses import replace

from asyncdflash.data.packing import PackedRow, RowGroup
from asyncdflash.runtime.tasks import task_group
from asyncdflash.train.checkpoint.stored import Checkpoint
from asyncdflash.train.dataloader import DataLoader
from asyncdflash.train.pipeline import Pipeline

# The number of steps that are timed before training, for the first estimate of the pace.
_TIMED_STEPS = 3


async def measure_step_seconds(pipeline: Pipeline, loader: DataLoader) -> float:
    """Return the seconds that a step takes, by timing a few that change no weight."""

    async def unlabelled_rows(step: int) -> list[RowGroup]:
        """Load rows without labels. Their step costs as much, but its 0/0 gradient is dropped."""
        groups = await loader.rows(step, pipeline.plan.anchors) or []
        return [replace(group, rows=list(map(_without_labels, group.rows))) for group in groups]

    began = time.monotonic()
    async with task_group() as tasks:
        # Feed the steps from 1 to `_TIMED_STEPS`.
        tasks.start_soon(pipeline.feed, unlabelled_rows, 1, _TIMED_STEPS)
        while queued := await pipeline.step(lr=0, weight_decay=0):
            last_metrics, _ = queued
    # Reading the last step's metrics waits for the device to finish it.
    await pipeline.replicas.executors[0].run(last_metrics.read)
    return (time.monotonic() - began) / _TIMED_STEPS


def _without_labels(row: PackedRow) -> PackedRow:
    anchors = row.anchors.copy()
    anchors[1] = 0  # Each anchor's number of labels.
    return replace(row, anchors=anchors)


class TimeBudget:
    """The time that is left of `train.minutes` after the checkpoint `start`."""

    def __init__(self, minutes: float, start: Checkpoint, timed_step_seconds: float) -> None:
        self._seconds = 60 * minutes - start.seconds.get("train", 0)
        self._start_step = start.step
        self._timed_step_seconds = timed_step_seconds
        self._began = time.monotonic()

    def steps(self, steps_done: int) -> int:
        """Return the run's total steps if it keeps its mean pace until the time is up.

        The steps that were timed before training count towards that pace. The total is at least
        one more than the run had when it started or resumed.
        """
        spent = time.monotonic() - self._began
        measured_seconds = spent + _TIMED_STEPS * self._timed_step_seconds
        measured_steps = steps_done - self._start_step + _TIMED_STEPS
        step_seconds = measured_seconds / measured_steps
        steps_left = max(0, round((self._seconds - spent) / step_seconds))
        return max(self._start_step + 1, steps_done + steps_left)
