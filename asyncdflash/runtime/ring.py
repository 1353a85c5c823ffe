"""How tensors pass between executors: a ring of buffers, ordered by CUDA events."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from itertools import cycle
from typing import Generic, TypeVar

import anyio
import torch
from torch import Tensor

from asyncdflash.runtime.streams import SideStream, StreamEvent

T = TypeVar("T")


class Buffer:
    """A tensor on its reader's device, which one writer and the reader take turns with."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self.device = tensor, tensor.device
        # In turn "free" and "ready": where the last user's stream was when it let go.
        self._released = StreamEvent(tensor.device)

    @contextmanager
    def turn(self, device: torch.device) -> Iterator[Tensor]:
        """Use the tensor from the executor on `device`, after the other side's work on it."""
        self._released.wait(device)
        yield self._tensor
        self._released = StreamEvent(device)

    def fill(self, values: Tensor, side: SideStream) -> None:
        """Copy beside the writer's stream, which is free to overwrite `values` at once."""
        values = values.clone() if values.is_cuda else values
        computed = StreamEvent(values.device)
        with side.using(values), self.turn(values.device) as tensor:
            computed.wait(values.device)
            # A copy from or to the host has no stream on that side to order it.
            tensor.copy_(values, non_blocking=values.is_cuda and tensor.is_cuda)


class Ring(Generic[T]):
    """One reader's buffers, handed out as credits: they bound how far the writers run ahead.

    Each travels with a note for the reader, who gets them in the order in which they were sent.
    """

    def __init__(self, buffers: list[Buffer]) -> None:
        self._buffers = cycle(buffers)
        self._free = anyio.Semaphore(len(buffers))
        self._sent = anyio.Semaphore(0)
        self._parcels: deque[tuple[Buffer, T]] = deque()

    async def send(self, write: Callable[[Buffer], T]) -> None:
        """Wait for a credit, and have `write` start on the buffer and return the note."""
        await self._free.acquire()
        buffer = next(self._buffers)
        self._parcels.append((buffer, write(buffer)))
        self._sent.release()

    @asynccontextmanager
    async def receive(self) -> AsyncIterator[tuple[Buffer, T]]:
        """The next buffer and its note. Leave the block only once the reader's job has returned."""
        await self._sent.acquire()
        yield self._parcels.popleft()
        self._free.release()
