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
        self._tensor = tensor
        self.device = tensor.device
        # Marks the end of the last user's work, whether that was the reader or the writer.
        self._released = StreamEvent(tensor.device)

    @contextmanager
    def turn(self, device: torch.device) -> Iterator[Tensor]:
        """Yield the tensor for work on the caller's stream on `device`.

        That work runs after the previous user's, and the next user's will run after it.
        """
        self._released.wait(device)
        yield self._tensor
        self._released = StreamEvent(device)

    def fill(self, values: Tensor, side_stream: SideStream) -> None:
        """Copy `values` into the buffer on a side stream, once the reader has finished with it.

        `values` has the buffer's shape. The writer's own stream goes on computing, and may
        overwrite `values` at once.
        """
        values = values.clone() if values.is_cuda else values
        computed = StreamEvent(values.device)
        with side_stream.using(values), self.turn(values.device) as tensor:
            computed.wait(values.device)
            # A copy from or to the host must block: the host has no stream that would order it.
            tensor.copy_(values, non_blocking=values.is_cuda and tensor.is_cuda)


class Ring(Generic[T]):
    """One reader's buffers, whose number bounds how far the writers can run ahead of it.

    Each buffer travels with a message. The reader gets them in the order in which they were sent.
    """

    def __init__(self, buffers: list[Buffer]) -> None:
        self._buffers = cycle(buffers)
        self._free_count = anyio.Semaphore(len(buffers))
        self._sent_count = anyio.Semaphore(0)
        self._sent: deque[tuple[Buffer, T]] = deque()

    async def send(self, start_writing: Callable[[Buffer], T]) -> None:
        """Wait for a free buffer, call `start_writing` on it, and queue it for the reader.

        What `start_writing` returns is the message that the reader gets with the buffer.
        """
        await self._free_count.acquire()
        buffer = next(self._buffers)
        message = start_writing(buffer)
        self._sent.append((buffer, message))
        self._sent_count.release()

    @asynccontextmanager
    async def receive(self) -> AsyncIterator[tuple[Buffer, T]]:
        """Wait for the next buffer, and yield it with its message. Leaving the block frees it.

        So leave only once the job that reads it has returned, and has recorded its event.
        """
        await self._sent_count.acquire()
        yield self._sent.popleft()
        self._free_count.release()
