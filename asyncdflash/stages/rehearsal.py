"""Rows that go through the pipeline and change no weight: to time a step, or to test on."""

import math
import time
from dataclasses import replace

import numpy as np

from asyncdflash.data.dialogue import Prompt
from asyncdflash.data.packing import Row, fit_rows, make_row
from asyncdflash.data.store import Tokens
from asyncdflash.model.batching import Request
from asyncdflash.model.sampling import Sampling
from asyncdflash.runtime.devices import release_memory
from asyncdflash.runtime.tasks import task_group
from asyncdflash.stages.job import Job
from asyncdflash.stages.pipeline import Pipeline, Quiz
from asyncdflash.stages.source import Source
from asyncdflash.training.checkpoint import Checkpoint
from asyncdflash.training.plan import Plan
from asyncdflash.training.writer import ReplyWriter

_QUIZ_ROWS = 4
_QUIZZES = 20
# A quiz comes only after so many rows of training, which bounds its share of the time.
_ROWS_BETWEEN = 100
_TIMED_STEPS = 3


def make_quiz(plan: Plan, rows: list[Row]) -> Quiz | None:
    every = max((plan.steps or 0) // _QUIZZES, math.ceil(_ROWS_BETWEEN / plan.rows_per_step))
    return Quiz(rows, every) if rows else None


async def quiz_rows(job: Job, plan: Plan, prompts: list[Prompt]) -> list[Row]:
    """The target's replies to held-out prompts; none if the run is too short for a quiz."""
    short = (plan.steps or 0) * plan.rows_per_step < _ROWS_BETWEEN
    if (short and not job.settings.train.minutes) or not job.world.leads:
        return []
    settings = job.settings.eval
    executor, (target, traits) = (await job.targets()).members[0]
    requests = [
        Request(ids, min(settings.max_new_tokens, plan.row_length - len(ids)), job.spec.end_ids)
        for ids, _ in prompts
        if len(ids) + 2 <= plan.row_length
    ]
    # Sampled as the trained replies are, so that the two figures compare.
    sampling = Sampling.of(job.spec.generation, job.settings.generate.temperature)
    # So few replies do not repay compiling.
    work = ReplyWriter(target, traits, "eager").write(requests, sampling, seed=0)
    await executor.drive(work, lambda _: None)
    await job.data.run(release_memory)

    def pack() -> list[Row]:
        samples = [
            Tokens(
                np.array(x.prompt + x.reply),
                np.repeat([False, True], [len(x.prompt), len(x.reply)]),
            )
            for x in requests
            if len(x.reply) > 1
        ]
        lengths = [len(x.ids) if traits.packs else plan.row_length for x in samples]
        dice = np.random.default_rng(0)
        return [
            make_row([samples[i] for i in row], plan.row_length, plan.anchors, dice)
            for row in fit_rows(lengths, plan.row_length)[:_QUIZ_ROWS]
        ]

    return await job.data.run(pack)


async def first_pace(job: Job, pipeline: Pipeline, source: Source) -> float:
    """The seconds of a step, from a few on real rows."""

    async def unlabelled(step: int) -> list[Row]:
        """Such a step costs about what any other does, and is dropped as non-finite."""
        rows = await source.rows(step) or []
        return [replace(row, anchors=row.anchors * np.array([[1], [0]])) for row in rows]

    began = time.monotonic()
    async with task_group() as tasks:
        tasks.start_soon(pipeline.feed, unlabelled, 1, _TIMED_STEPS)
        while queued := await pipeline.step(lr=0):
            metrics, _ = queued
    await job.data.run(metrics.read)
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
