"""The pipeline of a step: rows from the data executor, through the targets, to the drafters."""

from collections.abc import Awaitable, Callable
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asyncdflash.data.packing import Row, Rows, make_row
from asyncdflash.runtime.crew import Crew
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.handoff import Buffer, Readback, Ring
from asyncdflash.runtime.tasks import task_group
from asyncdflash.training.learner import Learner
from asyncdflash.training.plan import Plan
from asyncdflash.training.teacher import Teacher


class _Packed(NamedTuple):
    tokens: Tensor
    anchors: Tensor
    filled: int


# A row, and the target executor's job that writes its taps.
_Note = tuple[_Packed, Callable[[], Awaitable[None]]]


class Pipeline:
    """Row i of a step goes to drafter i mod M, and the targets take turns."""

    def __init__(
        self,
        plan: Plan,
        rows: Rows,
        data: Executor,
        teachers: Crew[Teacher],
        learners: Crew[Learner],
    ) -> None:
        self.learners = learners
        self._plan = plan
        self._rows = rows
        self._data = data
        self._teachers = teachers
        self._pin = any(e.device.type == "cuda" for e in (*teachers.executors, *learners.executors))
        self._rings: list[Ring[_Note]] = []

    async def warm_up(self) -> None:
        """Compile and capture, on one executor at a time. An empty row changes no weight."""
        plan = self._plan
        empty = make_row([], plan.row_length, plan.anchors, np.random.default_rng(0))
        row = await self._data.run(self._pack, empty)
        # A buffer for each target that feeds this drafter, and one for the row that it is on.
        depth = 1 + -(-len(self._teachers.members) // len(self.learners.members))
        for executor, learner in self.learners.members:
            buffers = [await executor.run(learner.make_buffer) for _ in range(depth)]
            self._rings.append(Ring(buffers))
            await executor.run(learner.warm_up, row.tokens, row.anchors, buffers[0])
        for executor, teacher in self._teachers.members:
            await executor.run(teacher.warm_up, row.tokens)

    async def feed(self, first: int) -> None:
        """Keep the targets at work on the rows of the steps from `first` on."""

        def write(row: _Packed, buffer: Buffer) -> _Note:
            executor, teacher = next(teachers)
            return row, executor.submit(teacher.fill, row.tokens, buffer)

        teachers, size = cycle(self._teachers.members), self._plan.rows_per_step
        for number in range((first - 1) * size, self._plan.steps * size):
            row = await self._data.run(lambda n: self._pack(self._rows.row(n)), number)
            await self._rings[number % size % len(self._rings)].send(partial(write, row))

    async def step(self, lr: float) -> tuple[Readback, int]:
        """Queue a whole step on the devices. Returns its metrics to come, and its tokens."""
        filled: list[int] = []

        async def learn(rank: int) -> None:
            executor, learner = self.learners.members[rank]
            for _ in range(rank, self._plan.rows_per_step, len(self._rings)):
                async with self._rings[rank].receive() as (buffer, (row, written)):
                    await written()
                    await executor.run(learner.learn, row.tokens, row.anchors, buffer)
                filled.append(row.filled)

        async with task_group() as tasks:
            for rank in range(len(self._rings)):
                tasks.start_soon(learn, rank)
        replicas = self.learners.workers
        await self.learners.together(lambda learner: learner.gather(replicas))
        metrics = await self.learners.together(lambda learner: learner.update(replicas, lr))
        await self.learners.together(lambda learner: learner.spread(replicas))
        return metrics[0], sum(filled)

    def _pack(self, row: Row) -> _Packed:
        tokens, anchors = torch.from_numpy(row.tokens), torch.from_numpy(row.anchors)
        if self._pin:
            tokens, anchors = tokens.pin_memory(), anchors.pin_memory()
        return _Packed(tokens, anchors, row.filled)
