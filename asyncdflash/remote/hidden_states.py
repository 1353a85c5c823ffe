"""Hidden states for training, from `target.server`.

Each sample of a row is one request, whose file is copied straight into the row's buffer. A long
or branched sample takes one request for each path, of whose file only the excerpts are read.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, cycle, pairwise

import anyio
import numpy as np
import torch
from torch import Tensor, nn

from asyncdflash.data.excerpts import Excerpt, ExcerptedSample
from asyncdflash.remote.faults import Fault, FaultCause
from asyncdflash.remote.states_file import StatesFile
from asyncdflash.remote.target import RemoteTarget
from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.ring import Buffer
from asyncdflash.runtime.streams import Readback
from asyncdflash.runtime.tasks import BackgroundTasks, task_group
from asyncdflash.train.hidden_states import FillRow

# Fetching a row takes about as long as a drafter takes to train on three.
_ROWS_IN_FLIGHT_PER_DRAFTER = 4
_ROWS_IN_FLIGHT_PER_SERVER = 2
# Reader threads for each drafter, by device type. One thread copies from a RAM disk only a little
# faster than a drafter on a GPU trains.
READERS_PER_DRAFTER = {"cuda": 3, "cpu": 1}
# Each open request holds a socket or a file, and a process may usually have 1,024 of those.
MAX_REQUESTS_PER_SERVER = 64
_MAX_REQUESTS = 384
# The file of a path that is longer than a row can take gigabytes of the RAM disk.
_LONG_REQUESTS_PER_SERVER = 2
# An excerpt goes to the GPU in pieces of this many tokens, which keeps the temporaries small.
_TOKENS_PER_COPY = 256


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
        self._long_request_slots = anyio.Semaphore(_LONG_REQUESTS_PER_SERVER * server_count)
        self._any_reader = cycle(readers)
        readers_by_device = defaultdict(list)
        for reader in readers:
            readers_by_device[reader.device].append(reader)
        self._reader_rotations = {
            device: cycle(device_readers) for device, device_readers in readers_by_device.items()
        }

    async def warm_up(self, tokens: Tensor | None) -> None:
        """Do nothing, since a remote target has nothing to compile here."""

    async def try_memory(self, row_length: int) -> None:
        """Do nothing, since a long sample takes no more of a GPU here than a short one."""

    def fill(self, tokens: Tensor, buffer: Buffer) -> Callable[[], Awaitable[None]]:
        """Start filling `buffer` with a row's hidden states, and return a function to await that.

        `tokens` [2, row length] has the row's token ids and their positions, on the CPU.
        """
        task = self.requests.submit(self._fill(tokens.numpy(), buffer))
        return lambda: task

    def read(self, excerpted: ExcerptedSample, row_length: int) -> FillRow:
        """Begin a long or branched sample, and return the function that fills its rows in turn.

        A path is requested when the first row that needs it is started. Its excerpts then wait in
        the host's memory for their rows.
        """
        rows = iter(excerpted.excerpts_by_row)
        fetches: dict[int, asyncio.Task[dict[Excerpt, Tensor]]] = {}

        async def fill(excerpts: list[Excerpt], buffer: Buffer) -> None:
            states = [(await fetches[excerpt.segment]).pop(excerpt) for excerpt in excerpts]
            reader = next(self._reader_rotations[buffer.device])
            final_norm = self._final_norms.get(reader)
            await reader.run(_copy_excerpts, buffer, excerpts, states, final_norm)

        def start_row(buffer: Buffer) -> Callable[[], Awaitable[None]]:
            excerpts = next(rows)
            for excerpt in excerpts:
                if excerpt.segment not in fetches:
                    fetch = self._fetch_path(excerpted, excerpt.segment, row_length)
                    fetches[excerpt.segment] = self.requests.submit(fetch)
            task = self.requests.submit(fill(excerpts, buffer))
            return lambda: task

        return start_row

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

    async def _fetch_path(
        self, excerpted: ExcerptedSample, segment: int, row_length: int
    ) -> dict[Excerpt, Tensor]:
        """Return the hidden states [tokens, taps + 1, hidden] of a segment's excerpts, on the CPU.

        The path's last token is only a label, and is left out. So a sample that fills the server's
        context still leaves room for the one token that the server must write.
        """
        excerpts = chain.from_iterable(excerpted.excerpts_by_row)
        own_excerpts = [excerpt for excerpt in excerpts if excerpt.segment == segment]

        def read_excerpts(file: StatesFile) -> dict[Excerpt, Tensor]:
            return {excerpt: file.read(excerpt.start, excerpt.stop) for excerpt in own_excerpts}

        is_long = own_excerpts[-1].stop > row_length
        async with self._long_request_slots if is_long else self._request_slots:
            token_ids = excerpted.path_ids(segment)[:-1].tolist()
            return await self._target.read(token_ids, read_excerpts, next(self._any_reader))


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
        _store_chunks(sample_states, file.chunks(row.device), final_norm)
        all_finite = Readback(torch.stack(sample_states.aminmax()).isfinite().all())
    if not all_finite.read():
        raise Fault(FaultCause.NOT_FINITE)


def _copy_excerpts(
    buffer: Buffer, excerpts: list[Excerpt], states: list[Tensor], final_norm: nn.Module | None
) -> None:
    """Copy the excerpts' `states` [tokens, taps + 1, hidden] into a row's buffer, end to end."""
    with buffer.turn(buffer.device) as row:
        start = 0
        for excerpt, own_states in zip(excerpts, states, strict=True):
            chunks = (chunk.to(row.device) for chunk in own_states.split(_TOKENS_PER_COPY))
            _store_chunks(row[start:], chunks, final_norm)
            start += excerpt.length


def _store_chunks(row: Tensor, chunks: Iterable[Tensor], final_norm: nn.Module | None) -> None:
    """Write a server's `chunks` [some tokens, taps + 1, hidden] to the start of `row`."""
    tokens_copied = 0
    for chunk in chunks:
        destination = row[tokens_copied : tokens_copied + len(chunk)]
        taps_size = chunk[0, :-1].numel()
        destination[:, :taps_size] = chunk[:, :-1].flatten(1)
        if final_norm is not None:
            destination[:, taps_size:] = final_norm(chunk[:, -1].float())
        tokens_copied += len(chunk)
