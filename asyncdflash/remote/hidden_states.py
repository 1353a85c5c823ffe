"""Hidden states for training, from `target.server`.

Each sample of a row is one request, whose file is copied straight into the row's buffer.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from itertools import cycle, pairwise

import anyio
import numpy as np
import torch
from torch import Tensor, nn

from asyncdflash.remote.faults import Fault, FaultCause
from asyncdflash.remote.states_file import StatesFile
from asyncdflash.remote.target import RemoteTarget
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.ring import Buffer
from asyncdflash.runtime.streams import Readback
from asyncdflash.runtime.tasks import BackgroundTasks, task_group

# Fetching a row takes about as long as a drafter takes to train on three.
_ROWS_IN_FLIGHT_PER_DRAFTER = 4
_ROWS_IN_FLIGHT_PER_SERVER = 2
# Reader threads for each drafter, by device type. One thread copies from a RAM disk only a little
# faster than a drafter on a GPU trains.
READERS_PER_DRAFTER = {"cuda": 3, "cpu": 1}
# Each open request holds a socket or a file, and a process may usually have 1,024 of those.
MAX_REQUESTS_PER_SERVER = 64
_MAX_REQUESTS = 384


class RemoteHiddenStates:
    """The source of training's hidden states when the target runs on servers.

    Attributes:
        in_flight: How many rows to fetch ahead of training.
        requests: The running tasks, which the owner cancels at the end.
    """

    def __init__(
        self,
        target: RemoteTarget,
        readers: Sequence[Executor],
        drafters: int,
        norms: Mapping[Executor, nn.Module],
    ) -> None:
        """Prepare to feed this number of `drafters`.

        `readers` are executors on the drafters' devices, which copy files into buffers. A reader
        that has a copy of the target's final norm in `norms` also stores the LM head's input.
        """
        server_count = len(target.servers)
        self.in_flight = max(
            _ROWS_IN_FLIGHT_PER_DRAFTER * drafters, _ROWS_IN_FLIGHT_PER_SERVER * server_count
        )
        self.requests = BackgroundTasks()
        self._target = target
        self._final_norms = norms
        max_requests = min(MAX_REQUESTS_PER_SERVER * server_count, _MAX_REQUESTS)
        self._request_slots = anyio.Semaphore(max_requests)
        readers_by_device = defaultdict(list)
        for reader in readers:
            readers_by_device[reader.device].append(reader)
        self._reader_rotations = {
            device: cycle(device_readers) for device, device_readers in readers_by_device.items()
        }

    async def warm_up(self, tokens: Tensor) -> None:
        """Do nothing, since a remote target has nothing to compile here."""

    def fill(self, tokens: Tensor, buffer: Buffer) -> Callable[[], Awaitable[None]]:
        """Start filling `buffer` with a row's hidden states, and return a function to await that.

        `tokens` [2, row length] has the row's token ids and their positions, on the CPU.
        """
        task = self.requests.submit(self._fill(tokens.numpy(), buffer))
        return lambda: task

    async def confirm(self) -> None:
        """Raise WeightsSwapped unless all hidden states so far came from the target's weights."""
        await self._target.confirm_weights()

    async def busy_seconds(self) -> dict[str, float]:
        """Return no timings, since no executor of this process runs the target."""
        return {}

    async def _fill(self, tokens: np.ndarray, buffer: Buffer) -> None:
        """Fetch the hidden states of all samples of a packed row at once, into its `buffer`.

        `tokens` [2, row length] has the token ids and their positions. Padding keeps the hidden
        states of an earlier row, which are finite and have no weight in the loss.
        """
        token_ids, positions = tokens
        # One reader takes the whole row, so that its samples write to the buffer one at a time.
        reader = next(self._reader_rotations[buffer.device])

        async def fetch_sample(start: int, stop: int) -> None:
            # The semaphore is first come, first served, so the row that is needed next goes first.
            async with self._request_slots:
                copy = partial(copy_into_row, buffer, start, self._final_norms.get(reader))
                await self._target.read(token_ids[start:stop].tolist(), copy, reader)

        sample_starts = np.flatnonzero(positions == 0).tolist()
        async with task_group() as tasks:
            for start, stop in pairwise([*sample_starts, len(token_ids)]):
                if stop - start > 1:  # Each token of padding looks like a sample of length 1.
                    tasks.start_soon(fetch_sample, start, stop)


def copy_into_row(
    buffer: Buffer, start: int, final_norm: nn.Module | None, file: StatesFile
) -> None:
    """Copy one sample's hidden states from `file` into a row's buffer, from the token `start` on.

    The file has [tokens, taps + 1, hidden]. The buffer is [row length, taps * hidden] or, with
    `final_norm`, has the normed last layer after the taps. This runs on a reader's CUDA stream,
    beside the drafter's, and waits for the copy so that it can raise a Fault for a NaN or an inf.
    """
    with buffer.turn(buffer.device) as row:
        sample_states = row[start : start + file.shape[0]]
        tokens_copied = 0
        for chunk in file.chunks(row.device):
            destination = sample_states[tokens_copied : tokens_copied + len(chunk)]
            taps_size = chunk[0, :-1].numel()
            destination[:, :taps_size] = chunk[:, :-1].flatten(1)
            if final_norm is not None:
                destination[:, taps_size:] = final_norm(chunk[:, -1].float())
            tokens_copied += len(chunk)
        all_finite = Readback(torch.stack(sample_states.aminmax()).isfinite().all())
    if not all_finite.read():
        raise Fault(FaultCause.NOT_FINITE)
