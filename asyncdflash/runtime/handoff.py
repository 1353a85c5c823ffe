"""How tensors pass between executors: marks on streams, and a ring of buffers."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from itertools import cycle
from typing import Generic, TypeVar

import anyio
import torch
from torch import Tensor

T = TypeVar("T")


class Mark:
    """The point that the calling executor's stream has reached. On a CPU it is already past.

    Waiting on an event that is not yet recorded returns at once. A mark is recorded as it is
    made, so one that can be waited on is always real.
    """

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event(blocking=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()

    def wait(self, device: torch.device) -> None:
        """Hold back the caller's later work on `device`. On a GPU the host does not wait."""
        if self._event is None:
            return
        if device.type == "cuda":
            self._event.wait()
        else:
            self._event.synchronize()


class Readback:
    """A small tensor on its way to the host, to be read once its values are needed."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True, copy=True)
        self._copied = Mark(tensor.device)

    def read(self) -> list[float]:
        self._copied.wait(self._copy.device)
        return self._copy.tolist()


class Buffer:
    """A tensor on its reader's device, which one writer and the reader take turns with."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        # In turn "free" and "ready": where the last user's stream was when it let go.
        self._released = Mark(tensor.device)

    @contextmanager
    def turn(self, device: torch.device) -> Iterator[Tensor]:
        """Use the tensor from the executor on `device`, after the other side's work on it."""
        self._released.wait(device)
        yield self._tensor
        self._released = Mark(device)

    def fill(self, values: Tensor) -> None:
        with self.turn(values.device) as tensor:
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
