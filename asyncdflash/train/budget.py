"""`train.minutes`: the number of steps that fits the time, by the pace so far."""

import time
from dataclasses import replace

import numpy as np

from asyncdflash.data.packing import Row
from asyncdflash.runtime.tasks import task_group
from asyncdflash.train.checkpoint import Checkpoint
from asyncdflash.train.dataloader import DataLoader
from asyncdflash.train.pipeline import Pipeline

_TIMED_STEPS = 3


async def first_pace(pipeline: Pipeline, loader: DataLoader) -> float:
    """The seconds of a step, from a few on real rows."""

    async def unlabelled(step: int) -> list[Row]:
        """Such a step costs about what any other does, and is dropped as non-finite."""
        rows = await loader.rows(step, pipeline.plan.anchors) or []
        return [replace(row, anchors=row.anchors * np.array([[1], [0], [1]])) for row in rows]

    began = time.monotonic()
    async with task_group() as tasks:
        tasks.start_soon(pipeline.feed, unlabelled, 1, _TIMED_STEPS)
        while queued := await pipeline.step(lr=0, weight_decay=0):
            metrics, _ = queued
    await pipeline.replicas.executors[0].run(metrics.read)
    return (time.monotonic() - began) / _TIMED_STEPS


class Budget:
    """What a checkpoint left of `train.minutes`, as a number of steps that follows the pace."""

    def __init__(self, minutes: float, start: Checkpoint, first_pace: float) -> None:
        self._seconds = 60 * minutes - start.seconds.get("train", 0)
        self._start = start.step
        self._first_pace = first_pace
        self._began = time.monotonic()

    def steps(self, done: int) -> int:
        """In all, of which these have been taken."""
        spent = time.monotonic() - self._began
        pace = (spent + _TIMED_STEPS * self._first_pace) / (done - self._start + _TIMED_STEPS)
        return max(self._start + 1, done, done + round((self._seconds - spent) / pace))
