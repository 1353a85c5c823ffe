"""The pipeline of a step: rows go from the data executor, through the targets, to the drafters."""

import math
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, cycle, zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asyncdflash.data.packing import PackedRow, RowGroup
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.ring import Buffer, Ring
from asyncdflash.runtime.tasks import Notifier, task_group
from asyncdflash.train.data_parallel import DataParallel
from asyncdflash.train.hidden_states import FillRow, HiddenStatesSource, LocalHiddenStates
from asyncdflash.train.metrics import PendingMetrics
from asyncdflash.train.micro_batches import empty_rows, split_row
from asyncdflash.train.plan import Plan
from asyncdflash.train.validation import Validation


class _MicroBatchTensors(NamedTuple):
    """A `MicroBatch` as tensors on the host."""

    tokens: Tensor
    anchors: Tensor
    start: int


class _RowTensors(NamedTuple):
    """A row as tensors on the host: whole for the target, and in micro-batches for the drafter."""

    tokens: Tensor
    micro_batches: list[_MicroBatchTensors]


class _RowInFlight(NamedTuple):
    """A row whose hidden states are being written, and the wait for that to be queued."""

    row: _RowTensors
    wait_until_written: Callable[[], Awaitable[None]]


class _StepSize(NamedTuple):
    """This process's share of a step: the drafter's rows, and the tokens of their samples."""

    rows: int
    tokens: int


@dataclass(eq=False)
class Pipeline:
    """The flow of this process's rows: `feed` runs the targets ahead, and `step` trains on them.

    Row i of a step goes to replica i modulo the number of replicas, through that replica's ring of
    buffers. `changed` is notified whenever `feed` has got another step's rows, or found the end.
    """

    plan: Plan
    data: Executor
    hidden_states: HiddenStatesSource
    replicas: DataParallel
    changed: Notifier

    def __post_init__(self) -> None:
        self._pin_memory = any(
            executor.device.type == "cuda" for executor in self.replicas.executors
        )
        self._rings: list[Ring[_RowInFlight]] = []
        # The steps that are fed but not yet trained. One without rows marks the end.
        self._fed_steps: deque[_StepSize] = deque()
        self._busy_since = 0.0

    @property
    def is_starved(self) -> bool:
        """Whether `feed` has yet to get the next step's rows, or to learn that there are none."""
        return not self._fed_steps

    async def warm_up(self, precompiled: Callable[[], Awaitable[None]] | None) -> None:
        """Allocate the rings, and compile and capture on one executor at a time.

        It trains on empty rows, which change no weight. `precompiled` waits for the helper
        processes that fill the compiler's cache for the drafter.
        """
        rows = await self.data.run(self._to_tensors, empty_rows(self.plan))
        await self.hidden_states.warm_up(rows[0].tokens if self.plan.has_packed_rows else None)
        if precompiled:
            await precompiled()
        one_of_each_shape = [row.micro_batches[0] for row in rows]
        inputs = [(micro_batch.tokens, micro_batch.anchors) for micro_batch in one_of_each_shape]
        # A replica has a buffer for each row in flight to it, and one for the row that it is on.
        ring_size = 1 + math.ceil(self.hidden_states.in_flight / len(self.replicas.members))
        for executor, shard in self.replicas.members:
            make_buffer = partial(shard.replica.make_buffer, self.plan.row_length)
            buffers = [await executor.run(make_buffer) for _ in range(ring_size)]
            self._rings.append(Ring(buffers))
            await executor.run(shard.warm_up, inputs, buffers[0])
        await self.hidden_states.try_memory(self.plan.row_length)

    async def feed(
        self,
        rows_of_step: Callable[[int], Awaitable[list[RowGroup] | None]],
        first_step: int,
        last_step: int | None,
        validation: Validation | None = None,
    ) -> None:
        """Send each step's rows through the targets, as far ahead as the rings have room.

        It ends after `last_step`, or at the first step without rows. When a validation is due
        after a step, its rows follow that step's, to the first replica alone.
        """
        for step in count(first_step):
            is_past_end = last_step is not None and step > last_step
            groups = [] if is_past_end else await rows_of_step(step) or []
            row_count = sum(len(group.rows) for group in groups)
            self._fed_steps.append(_StepSize(row_count, sum(group.tokens for group in groups)))
            self.changed.notify()
            if not groups:
                return
            await self._send(groups, self._rings)
            if validation and validation.is_due(step):
                step_anchors = groups[0].rows[0].anchors.shape[1]
                await self._send(validation.groups_by_anchors[step_anchors], self._rings[:1])

    async def step(self, lr: float, weight_decay: float) -> tuple[PendingMetrics, int] | None:
        """Queue the next step's forward passes, backward passes and update on the devices.

        Returns its pending metrics and this process's number of tokens, or None if no step is left.
        """
        await self.changed.until(lambda: not self.is_starved)
        row_count, tokens = self._fed_steps.popleft()
        if not row_count:
            return None
        replica_count = len(self._rings)

        async def train_replica(index: int) -> None:
            """Queue every row of the step that falls to this replica."""
            for _ in range(index, row_count, replica_count):
                await self._train_on_next_row(index)

        async with task_group() as tasks:
            for index in range(replica_count):
                tasks.start_soon(train_replica, index)
        metrics = await self.replicas.update(lr, weight_decay)
        return metrics, tokens

    async def validate(self, validation: Validation) -> dict[str, float]:
        """Return the mean metrics of the validation's rows, which must be the next that were fed.

        They take the training path on the first replica, and their gradient is thrown away.
        """
        for group in validation.groups_by_anchors[self.plan.anchors]:
            for _ in group.rows:
                await self._train_on_next_row(0)
        executor, shard = self.replicas.members[0]
        return await executor.run(shard.replica.finish_validation)

    async def take_busy_shares(self) -> dict[str, float]:
        """Return the share of the time since the last call that each executor spent computing."""
        busy_seconds = await self.hidden_states.busy_seconds()
        busy_seconds |= await self.replicas.run_on_all_by_name(
            lambda shard: shard.replica.graphs.busy.take_seconds()
        )
        now = time.monotonic()
        elapsed = now - self._busy_since
        self._busy_since = now
        return {name: round(min(1, seconds / elapsed), 3) for name, seconds in busy_seconds.items()}

    async def _send(self, groups: list[RowGroup], rings: list[Ring[_RowInFlight]]) -> None:
        """Deal the rows out to the replicas' rings. A row goes to a target once it has a buffer.

        As many groups as the targets can read at once take turns, so that all targets have work.
        """

        def start_writing(row: _RowTensors, fill: FillRow, buffer: Buffer) -> _RowInFlight:
            return _RowInFlight(row, fill(buffer))

        source = self.hidden_states
        next_rings = cycle(rings)
        tensors = await self.data.run(lambda: [self._to_tensors(group.rows) for group in groups])
        if isinstance(source, LocalHiddenStates) and source.reads_images:
            await self.data.run(source.expect_images, groups)
        for first in range(0, len(groups), source.in_flight):
            at_once = slice(first, first + source.in_flight)
            writes_by_group = []
            for group, rows in zip(groups[at_once], tensors[at_once], strict=True):
                if group.excerpted:
                    fill = source.read(group.excerpted, self.plan.row_length)
                else:
                    fill = partial(source.fill, rows[0].tokens)
                writes_by_group.append([partial(start_writing, row, fill) for row in rows])
            for write in filter(None, chain.from_iterable(zip_longest(*writes_by_group))):
                await next(next_rings).send(write)

    async def _train_on_next_row(self, replica_index: int) -> None:
        """Queue the forward and the backward pass of a replica's next row."""
        executor, shard = self.replicas.members[replica_index]
        async with self._rings[replica_index].receive() as (buffer, (row, wait_until_written)):
            await wait_until_written()
            for tokens, anchors, start in row.micro_batches:
                await executor.run(shard.replica.forward_backward, tokens, anchors, buffer, start)

    def _to_tensors(self, rows: list[PackedRow]) -> list[_RowTensors]:
        """Split rows into micro-batches, and turn their arrays into tensors: pinned, for a GPU."""

        def to_tensor(array: np.ndarray) -> Tensor:
            tensor = torch.from_numpy(array)
            return tensor.pin_memory() if self._pin_memory else tensor

        config = self.replicas.workers[0].replica.config
        converted = []
        for row in rows:
            micro_batches = [
                _MicroBatchTensors(to_tensor(tokens), to_tensor(anchors), start)
                for tokens, anchors, start in split_row(row, config, self.plan.micro_batches)
            ]
            converted.append(_RowTensors(to_tensor(row.tokens), micro_batches))
        return converted
