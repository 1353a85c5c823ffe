"""The pipeline of a step: rows from the data executor, through the targets, to the drafters."""

import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from itertools import count, cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asyncdflash.data.packing import Row
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.ring import Buffer, Ring
from asyncdflash.runtime.tasks import Notifier, task_group
from asyncdflash.train.data_parallel import DataParallel
from asyncdflash.train.hidden_states import TapSource
from asyncdflash.train.metrics import PendingMetrics
from asyncdflash.train.micro_batches import empty_rows, split_row
from asyncdflash.train.plan import Plan
from asyncdflash.train.validation import Validation


class _Packed(NamedTuple):
    """The target reads `tokens`. Each of the drafter's `passes` is as a `Pass`."""

    tokens: Tensor
    passes: list[tuple[Tensor, Tensor, int]]
    filled: int


# A row, and the outcome of writing its taps.
_Note = tuple[_Packed, Callable[[], Awaitable[None]]]


@dataclass(eq=False)
class Pipeline:
    """This process's row i of a step goes to drafter i mod M."""

    plan: Plan
    data: Executor
    taps: TapSource
    replicas: DataParallel
    changed: Notifier

    def __post_init__(self) -> None:
        self._pin = any(e.device.type == "cuda" for e in self.replicas.executors)
        self._rings: list[Ring[_Note]] = []
        # The number of rows in each step that is under way; 0 is the end.
        self._coming: deque[int] = deque()
        self._timed_at = 0.0

    @property
    def waits(self) -> bool:
        """Whether the next step is yet unknown. `changed` is notified once it is known."""
        return not self._coming

    async def warm_up(self, precompiled: Callable[[], Awaitable[None]] | None) -> None:
        """Compile and capture, on one executor at a time. An empty row changes no weight."""
        rows = await self.data.run(list, map(self._pack, empty_rows(self.plan)))
        await self.taps.warm_up(rows[0].tokens)
        if precompiled:
            await precompiled()
        # A buffer for each row in flight to this drafter, and one for the row that it is on.
        depth = 1 + -(-self.taps.in_flight // len(self.replicas.members))
        for executor, shard in self.replicas.members:
            make_buffer = partial(shard.replica.make_buffer, self.plan.row_length)
            buffers = [await executor.run(make_buffer) for _ in range(depth)]
            self._rings.append(Ring(buffers))
            await executor.run(shard.warm_up, [row.passes[0][:2] for row in rows], buffers[0])

    async def feed(
        self,
        rows_of: Callable[[int], Awaitable[list[Row] | None]],
        first: int,
        last: int | None,
        validation: Validation | None = None,
    ) -> None:
        """Keep the taps coming, for the rows of these steps and of each validation that is due."""

        def write(row: _Packed, buffer: Buffer) -> _Note:
            return row, self.taps.fill(row.tokens, buffer)

        async def send(rows: list[Row], rings: list[Ring[_Note]]) -> None:
            for ring, row in zip(cycle(rings), await self.data.run(list, map(self._pack, rows))):
                await ring.send(partial(write, row))

        for step in count(first):
            rows = await rows_of(step) if last is None or step <= last else None
            self._coming.append(len(rows or ()))
            self.changed.notify()
            if not rows:
                return
            await send(rows, self._rings)
            if validation and step % validation.every == 0:
                await send(validation.rows[rows[0].anchors.shape[1]], self._rings[:1])

    async def step(self, lr: float, weight_decay: float) -> tuple[PendingMetrics, int] | None:
        """Queue a whole step on the devices, if one is left: its metrics to come, and tokens."""
        await self.changed.until(lambda: not self.waits)
        if not (rows := self._coming.popleft()):
            return None
        filled: list[int] = []

        async def take_rows(replica: int) -> None:
            for _ in range(replica, rows, len(self._rings)):
                filled.append(await self._next_row(replica))

        async with task_group() as tasks:
            for replica in range(len(self._rings)):
                tasks.start_soon(take_rows, replica)
        return await self.replicas.update(lr, weight_decay), sum(filled)

    async def validate(self, validation: Validation) -> dict[str, float]:
        """The metrics on its rows, which must be the next that were fed."""
        for _ in validation.rows[self.plan.anchors]:
            await self._next_row(0)
        executor, shard = self.replicas.members[0]
        return await executor.run(shard.replica.discard_gradient)

    async def busy(self) -> dict[str, float]:
        """The share of the time since the last call that each executor spent computing."""
        seconds = await self.taps.busy_seconds()
        seconds |= await self.replicas.by_name(lambda shard: shard.replica.graphs.busy.take())
        began, self._timed_at = self._timed_at, time.monotonic()
        return {x: round(min(1, seconds[x] / (self._timed_at - began)), 3) for x in seconds}

    async def _next_row(self, replica: int) -> int:
        """Queue this drafter's next row, and return its tokens."""
        executor, shard = self.replicas.members[replica]
        async with self._rings[replica].receive() as (buffer, (row, written)):
            await written()
            for tokens, anchors, start in row.passes:
                await executor.run(shard.replica.forward_backward, tokens, anchors, buffer, start)
        return row.filled

    def _pack(self, row: Row) -> _Packed:
        def tensor(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).pin_memory() if self._pin else torch.from_numpy(values)

        split = split_row(row, self.replicas.workers[0].replica.config, self.plan.passes)
        passes = [(tensor(x.tokens), tensor(x.anchors), x.start) for x in split]
        return _Packed(tensor(row.tokens), passes, row.filled)
