"""Taps from servers: each sample is a request, whose file goes straight into the row's buffer."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from itertools import cycle, pairwise

import anyio
import numpy as np
import torch
from torch import Tensor, nn

from asyncdflash.remote.states_file import StatesFile, require_finite
from asyncdflash.remote.target import RemoteTarget
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.ring import Buffer
from asyncdflash.runtime.streams import Readback
from asyncdflash.runtime.tasks import Background, task_group

# For each drafter. From its request to its buffer a row takes about three of a drafter's rows.
ROWS_IN_FLIGHT = 4
# One thread copies from a RAM disk little faster than a drafter on a GPU trains.
READERS = {"cuda": 3, "cpu": 1}
# Requests for each server, and in all. Each holds a socket or a file, of a process's usual 1,024.
MOST_OPEN, _MOST_IN_ALL = 64, 384


class RemoteTaps:
    """The `TapSource` of `target.server`. The `readers` are executors on the drafters' devices.

    One reader takes all of a row's samples, so they have their turns at its buffer one by one.
    One that has the target's final norm, in `norms`, puts the final states after the taps.
    """

    def __init__(
        self,
        target: RemoteTarget,
        readers: Sequence[Executor],
        drafters: int,
        norms: Mapping[Executor, nn.Module],
    ) -> None:
        self._norms = norms
        self.in_flight = max(ROWS_IN_FLIGHT * drafters, 2 * len(target.servers))
        self.requests, self._target, by_device = Background(), target, defaultdict(list)
        self._places = anyio.Semaphore(min(MOST_OPEN * len(target.servers), _MOST_IN_ALL))
        for reader in readers:
            by_device[reader.device].append(reader)
        self._readers = {device: cycle(each) for device, each in by_device.items()}

    async def warm_up(self, tokens: Tensor) -> None:
        pass

    def fill(self, tokens: Tensor, buffer: Buffer) -> Callable[[], Awaitable[None]]:
        task = self.requests.submit(self._fill(tokens.numpy(), buffer))
        return lambda: task

    async def confirm(self) -> None:
        await self._target.confirm()

    async def busy_seconds(self) -> dict[str, float]:
        return {}

    async def _fill(self, tokens: np.ndarray, buffer: Buffer) -> None:
        """Padding keeps the taps of an earlier row, which are finite and weigh nothing."""
        (ids, positions), reader = tokens, next(self._readers[buffer.device])

        async def read(start: int, stop: int) -> None:
            async with self._places:  # They are given in order, so the next row is the first.
                copy = partial(copy_taps, buffer, start, self._norms.get(reader))
                await self._target.read(ids[start:stop].tolist(), copy, reader)

        async with task_group() as tasks:
            for start, stop in pairwise([*np.flatnonzero(positions == 0).tolist(), len(ids)]):
                if stop - start > 1:
                    tasks.start_soon(read, start, stop)


def copy_taps(buffer: Buffer, start: int, norm: nn.Module | None, file: StatesFile) -> None:
    """On a reader's stream, beside the drafter's. It waits to learn that they are finite."""
    with buffer.turn(buffer.device) as row:
        taps, at = row[start : start + file.shape[0]], 0
        for chunk in file.chunks(row.device):
            part, width = taps[at : at + len(chunk)], chunk[0, :-1].numel()
            part[:, :width] = chunk[:, :-1].flatten(1)
            if norm is not None:
                part[:, width:] = norm(chunk[:, -1].float())
            at += len(chunk)
        finite = Readback(torch.stack(taps.aminmax()).isfinite().all())
    require_finite(finite.read())
