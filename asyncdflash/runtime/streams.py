"""Ordering and timing work on CUDA streams. On a CPU, work is done when its call returns."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor


def take_streams(devices: Iterable[torch.device]) -> list[torch.cuda.Stream]:
    """Give the calling thread a stream of its own on each GPU. The last becomes its device.

    A copy between two GPUs holds up, and waits for, the caller's current stream on both. If that
    were the default stream, which all threads share, all their copies would take turns.
    """
    streams = _new_streams(devices)
    for stream in streams:
        torch.cuda.set_device(stream.device)
        torch.cuda.set_stream(stream)
    return streams


def _new_streams(devices: Iterable[torch.device]) -> list[torch.cuda.Stream]:
    """Create one stream on each distinct GPU among `devices`."""
    return [torch.cuda.Stream(device) for device in dict.fromkeys(devices) if device.type == "cuda"]


class StreamEvent:
    """A CUDA event on the calling thread's stream on `device`. On a CPU it does nothing.

    Waiting on an event that is not yet recorded returns at once, so this one is recorded as it is
    made. If it is `external`, a CUDA graph may capture its `record`, and repeats it at each replay.
    """

    def __init__(self, device: torch.device, external: bool = False) -> None:
        self._device = device
        is_gpu = device.type == "cuda"
        self._event = torch.cuda.Event(blocking=True, external=external) if is_gpu else None
        self.record()

    def record(self) -> None:
        """Move the event to the end of what the caller's current stream has queued."""
        if self._event is not None:
            self._event.record(torch.cuda.current_stream(self._device))

    def wait(self, device: torch.device) -> None:
        """Hold the caller's later work on `device` back until the event has passed.

        For a GPU only its stream waits. For the CPU the calling thread blocks.
        """
        if self._event is None:
            return
        if device.type == "cuda":
            self._event.wait(torch.cuda.current_stream(device))
        else:
            self._event.synchronize()


def wait_for_device(device: torch.device) -> None:
    """Block until `device` has done what the calling thread has queued, ignoring other streams."""
    StreamEvent(device).wait(torch.device("cpu"))


class SideStream:
    """An extra stream on each of some GPUs, for copies that overlap with an executor's kernels."""

    def __init__(self, *devices: torch.device) -> None:
        self._streams = _new_streams(devices)

    @contextmanager
    def using(self, *tensors: Tensor) -> Iterator[None]:
        """Make the side streams current. Their work has no order with the executor's own.

        The allocator will not reuse the memory of `tensors` until that work is done.
        """
        with ExitStack() as stack:
            for stream in self._streams:
                stack.enter_context(torch.cuda.stream(stream))
            for tensor in tensors:
                if tensor.is_cuda:
                    tensor.record_stream(torch.cuda.current_stream(tensor.device))
            yield


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to `device`, without waiting for the work that its stream has queued."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Readback:
    """A small tensor's asynchronous copy to the host, to be read once its values are needed."""

    def __init__(self, tensor: Tensor) -> None:
        self._host_copy = tensor.to("cpu", non_blocking=True, copy=True)
        self._copied = StreamEvent(tensor.device)

    def read(self) -> Tensor:
        """Block until the copy has arrived on the host, and return it."""
        self._copied.wait(self._host_copy.device)
        return self._host_copy


class DeviceTimer:
    """A total of the time that a device spends on some work, taken without ever waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self._is_gpu = device.type == "cuda"
        # The start and the end of each stretch of work that is not yet in `_seconds`.
        self._intervals: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()
        self._seconds = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        """Time the work that the block queues: by CUDA events on a GPU, or else by the clock."""
        if not self._is_gpu:
            began = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - began
            return
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        start.record()
        yield
        end.record()
        self._intervals.append((start, end))
        self._add_finished_intervals()

    def take_seconds(self) -> float:
        """Return the seconds of the timed work that has ended since the last call."""
        self._add_finished_intervals()
        seconds = self._seconds
        self._seconds = 0.0
        return seconds

    def _add_finished_intervals(self) -> None:
        """Add to the total each timed interval whose end the GPU has reached."""
        while self._intervals:
            start, end = self._intervals[0]
            if not end.query():
                break
            self._intervals.popleft()
            self._seconds += start.elapsed_time(end) / 1000  # From milliseconds.
