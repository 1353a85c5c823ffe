"""The pipeline of a step: rows from the data executor, through the targets, to the drafters."""

import time
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count, cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asyncdflash.data.packing import Row, make_row
from asyncdflash.runtime.crew import Crew
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.handoff import Buffer, Ring
from asyncdflash.runtime.streams import Readback
from asyncdflash.runtime.tasks import task_group
from asyncdflash.stages.control import Bell
from asyncdflash.stages.replicas import Replicas
from asyncdflash.training.plan import Plan
from asyncdflash.training.teacher import Teacher


class Quiz(NamedTuple):
    """Held-out rows, which the first drafter is tried on after `every` steps."""

    rows: list[Row]
    every: int


class _Packed(NamedTuple):
    tokens: Tensor
    anchors: Tensor
    filled: int


# A row, and the target executor's job that writes its taps.
_Note = tuple[_Packed, Callable[[], Awaitable[None]]]


class Pipeline:
    """This process's row i of a step goes to drafter i mod M, and the targets take turns."""

    def __init__(
        self, plan: Plan, data: Executor, teachers: Crew[Teacher], replicas: Replicas, bell: Bell
    ) -> None:
        self._plan = plan
        self._data = data
        self._teachers = teachers
        self._replicas = replicas
        self._bell = bell
        self._pin = any(e.device.type == "cuda" for e in (*teachers.executors, *replicas.executors))
        self._rings: list[Ring[_Note]] = []
        # The number of rows in each step that is under way; 0 is the end.
        self._coming: deque[int] = deque()
        self._timed_at = 0.0

    @property
    def waits(self) -> bool:
        """Whether the source has yet to say what comes next. The bell rings when it does."""
        return not self._coming

    async def warm_up(self) -> None:
        """Compile and capture, on one executor at a time. An empty row changes no weight."""
        plan = self._plan
        empty = make_row([], plan.row_length, plan.anchors, np.random.default_rng(0))
        row = await self._data.run(self._pack, empty)
        # A buffer for each target that feeds this drafter, and one for the row that it is on.
        depth = 1 + -(-len(self._teachers.members) // len(self._replicas.members))
        for executor, learner in self._replicas.members:
            buffers = [await executor.run(learner.make_buffer) for _ in range(depth)]
            self._rings.append(Ring(buffers))
            await executor.run(learner.warm_up, row.tokens, row.anchors, buffers[0])
        for executor, teacher in self._teachers.members:
            await executor.run(teacher.warm_up, row.tokens)

    async def feed(
        self,
        rows_of: Callable[[int], Awaitable[list[Row] | None]],
        first: int,
        last: int | None,
        quiz: Quiz | None = None,
    ) -> None:
        """Keep the targets at work on the rows of these steps, and of each quiz that is due."""

        def write(row: _Packed, buffer: Buffer) -> _Note:
            executor, teacher = next(teachers)
            return row, executor.submit(teacher.fill, row.tokens, buffer)

        async def send(rows: list[Row], rings: list[Ring[_Note]]) -> None:
            for ring, row in zip(cycle(rings), await self._data.run(list, map(self._pack, rows))):
                await ring.send(partial(write, row))

        teachers = cycle(self._teachers.members)
        for step in count(first):
            rows = await rows_of(step) if last is None or step <= last else None
            self._coming.append(len(rows or ()))
            self._bell.ring()
            if not rows:
                return
            await send(rows, self._rings)
            if quiz and step % quiz.every == 0:
                await send(quiz.rows, self._rings[:1])

    async def step(self, lr: float) -> tuple[Readback, int] | None:
        """Queue a whole step on the devices, if one is left: its metrics to come, and tokens."""
        await self._bell.until(lambda: not self.waits)
        if not (rows := self._coming.popleft()):
            return None
        filled: list[int] = []

        async def learn(replica: int) -> None:
            for _ in range(replica, rows, len(self._rings)):
                filled.append(await self._learn(replica))

        async with task_group() as tasks:
            for replica in range(len(self._rings)):
                tasks.start_soon(learn, replica)
        return await self._replicas.update(lr), sum(filled)

    async def take(self, quiz: Quiz) -> list[float]:
        """The loss and the acceptance on its rows, which must be the next that were fed."""
        for _ in quiz.rows:
            await self._learn(0)
        executor, learner = self._replicas.members[0]
        return await executor.run(learner.forget)

    async def busy(self) -> dict[str, float]:
        """The share of the time since the last call that each executor spent computing."""
        seconds = await self._teachers.each(lambda teacher: teacher.graphs.busy.take())
        seconds += await self._replicas.each(lambda learner: learner.graphs.busy.take())
        began, self._timed_at = self._timed_at, time.monotonic()
        executors = (*self._teachers.executors, *self._replicas.executors)
        return {
            executor.name: round(min(1, spent / (self._timed_at - began)), 3)
            for executor, spent in zip(executors, seconds, strict=True)
        }

    async def _learn(self, replica: int) -> int:
        """Queue this drafter's next row, and return its tokens."""
        executor, learner = self._replicas.members[replica]
        async with self._rings[replica].receive() as (buffer, (row, written)):
            await written()
            await executor.run(learner.learn, row.tokens, row.anchors, buffer)
        return row.filled

    def _pack(self, row: Row) -> _Packed:
        tokens, anchors = torch.from_numpy(row.tokens), torch.from_numpy(row.anchors)
        if self._pin:
            tokens, anchors = tokens.pin_memory(), anchors.pin_memory()
        return _Packed(tokens, anchors, row.filled)
