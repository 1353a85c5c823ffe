"""Order and time on a device's streams. On a CPU work is done when its call returns."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor


def take_streams(devices: Iterable[torch.device]) -> list[torch.cuda.Stream]:
    """Give the calling thread a stream of its own on each GPU. The last becomes its device.

    A copy between two GPUs holds up, and waits for, the caller's current stream on both. Left at
    the default one, that is shared by every thread, and all their copies would take turns.
    """
    streams = [torch.cuda.Stream(x) for x in dict.fromkeys(devices) if x.type == "cuda"]
    for stream in streams:
        torch.cuda.set_device(stream.device)
        torch.cuda.set_stream(stream)
    return streams


class StreamEvent:
    """A CUDA event on the calling thread's stream on `device`.

    Waiting on an event that is not yet recorded returns at once, so this one is recorded as it is
    made. If it is `external`, a graph may hold its `record`, and then records it at each replay.
    """

    def __init__(self, device: torch.device, external: bool = False) -> None:
        self._device = device
        gpu = device.type == "cuda"
        self._event = torch.cuda.Event(blocking=True, external=external) if gpu else None
        self.record()

    def record(self) -> None:
        if self._event is not None:
            self._event.record(torch.cuda.current_stream(self._device))

    def wait(self, device: torch.device) -> None:
        """Hold back the caller's later work on `device`. On a GPU the host does not wait."""
        if self._event is None:
            return
        if device.type == "cuda":
            self._event.wait(torch.cuda.current_stream(device))
        else:
            self._event.synchronize()


def wait_for_device(device: torch.device) -> None:
    """Until it has done what the calling thread has queued, and no longer."""
    StreamEvent(device).wait(torch.device("cpu"))


class SideStream:
    """For copies that run beside an executor's computing, on each of the GPUs where it computes."""

    def __init__(self, *devices: torch.device) -> None:
        self._streams = [torch.cuda.Stream(x) for x in dict.fromkeys(devices) if x.type == "cuda"]

    @contextmanager
    def using(self, *tensors: Tensor) -> Iterator[None]:
        """Queue work here, in no order with the executor's own. `tensors` outlive that work."""
        with ExitStack() as entered:
            for stream in self._streams:
                entered.enter_context(torch.cuda.stream(stream))
            for tensor in tensors:
                if tensor.is_cuda:
                    tensor.record_stream(torch.cuda.current_stream(tensor.device))
            yield


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device, without waiting for the work that its stream has queued."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Readback:
    """A small tensor on its way to the host, to be read once its values are needed."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True, copy=True)
        self._copied = StreamEvent(tensor.device)

    def read(self) -> Tensor:
        self._copied.wait(self._copy.device)
        return self._copy


class DeviceTimer:
    """Adds up the time that a device spends on some work, without ever waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self._gpu = device.type == "cuda"
        self._queued: deque[list[torch.cuda.Event]] = deque()
        self._seconds = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        if not self._gpu:
            began = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - began
            return
        ends = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        ends[0].record()
        yield
        ends[1].record()
        self._queued.append(ends)
        self._collect()

    def take(self) -> float:
        """The seconds of the work that has ended since the last call."""
        self._collect()
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def _collect(self) -> None:
        while self._queued and self._queued[0][1].query():
            start, end = self._queued.popleft()
            self._seconds += start.elapsed_time(end) / 1000
