"""Executors: long-lived threads that each own one role on one device, and their one factory."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import islice
from pathlib import Path
from typing import ParamSpec, TypeVar

import anyio
import torch

from asyncdflash.runtime.streams import take_streams
from asyncdflash.runtime.torch_private import has_graph_state, init_graph_state, release_graph_state
from asyncdflash.runtime.watchdog import Watchdog

P = ParamSpec("P")
T = TypeVar("T")


class Executor:
    """A thread that runs jobs one after another, with a CUDA stream of its own on each GPU.

    Only `start_executor` makes one.
    """

    def __init__(self, name: str, device: torch.device, watchdog: Watchdog) -> None:
        self.name = name
        self.device = device
        self._watchdog = watchdog
        self._streams: list[torch.cuda.Stream] = []
        self._pool = ThreadPoolExecutor(max_workers=1, thread_name_prefix=name)

    def __str__(self) -> str:
        return f"{self.name} on {self.device}"

    def submit(
        self, job: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Callable[[], Awaitable[T]]:
        """Queue a job on this thread now, and return an async function that gives its result."""
        future = self._pool.submit(job, *args, **kwargs)

        async def outcome() -> T:
            """Wait for the job. Raise its own error, or a RunError if it outlasts the watchdog."""
            with self._watchdog.job_time_limit():
                try:
                    return await asyncio.wrap_future(future)
                except Exception as error:
                    error.add_note(f"in {self}")
                    raise
            raise self._watchdog.stall_error(str(self))

        return outcome

    async def run(self, job: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a job on this thread. Return its result, or raise its error with our name as a note.

        Cancelling drops a job that has not begun. One that has begun runs to its end unobserved.
        """
        return await self.submit(job, *args, **kwargs)()

    async def iterate(self, work: Iterator[T], on_item: Callable[[T], object]) -> None:
        """Advance the iterator `work` on this thread, and call `on_item` on the event loop.

        Each item is a job of its own, so long work shows its progress and can be cancelled between
        two items. A generator is closed on this thread too.
        """

        def next_or_nothing() -> list[T]:
            return list(islice(work, 1))

        try:
            while items := await self.run(next_or_nothing):
                on_item(items[0])
        finally:
            if isinstance(work, Generator):
                self._pool.submit(work.close)

    def _enter(self, other_devices: Sequence[torch.device]) -> None:
        """Set up all that PyTorch keeps per thread. This is the executor's first job.

        The thread gets a stream on its own GPU, and on each of `other_devices`.
        """
        init_graph_state()
        # Backward then runs here, on this thread's stream, and can be captured with the forward.
        torch.autograd.set_multithreading_enabled(False)
        torch.set_grad_enabled(False)
        others = [device for device in other_devices if device != self.device]
        self._streams = take_streams([*others, self.device])  # The last becomes current.

    def _leave(self) -> Path:
        """Wait for this thread's streams, and free its CUDA graphs. This is its last job.

        Returns the path in /proc that Linux shows for as long as the thread lives.
        """
        for stream in self._streams:
            stream.synchronize()
        release_graph_state()
        return Path(f"/proc/self/task/{threading.get_native_id()}")

    async def _shut_down(self) -> None:
        """Run the last job, and wait until the thread is gone, even if the caller is cancelled."""
        last_job = self._pool.submit(self._leave)
        await self._watchdog.wait_for_last_job(last_job)
        self._pool.shutdown(wait=last_job.done())
        if not last_job.done() or last_job.exception():
            return
        # Before Python 3.13 a join returns while C++ still frees the thread's state. That needs the
        # interpreter, and aborts the process if it has begun to exit.
        thread_entry = last_job.result()
        with anyio.CancelScope(shield=True):
            while thread_entry.exists():  # noqa: ASYNC110
                await anyio.sleep(0.001)


@asynccontextmanager
async def start_executor(
    name: str,
    device: torch.device | str = "cpu",
    watchdog: Watchdog | None = None,
    others: Sequence[torch.device] = (),
) -> AsyncIterator[Executor]:
    """Start an executor's thread, set up for PyTorch on `device`, and yield the executor.

    `others` are the devices beside its own that it may compute on, or copy from or to. Leaving the
    block joins the thread, also when the caller is cancelled. After a failure, a thread that does
    not end within a grace period is abandoned, as it may be the cause.
    """
    if not has_graph_state():
        # Torch was imported on another thread, so the caller's lacks CUDAGraph Trees' state.
        init_graph_state()
    watchdog = watchdog or Watchdog()
    executor = Executor(name, torch.device(device), watchdog)
    try:
        # A job, and not the pool's initializer, which would hide the cause of an error.
        await executor.run(executor._enter, others)
        yield executor
    except Exception:
        watchdog.start_grace_period()
        raise
    finally:
        await executor._shut_down()


class ExecutorStack(AsyncExitStack):
    """A scope whose executors live until it ends, and may touch any of the run's `devices`."""

    def __init__(self, watchdog: Watchdog, devices: Sequence[torch.device] = ()) -> None:
        super().__init__()
        self._watchdog = watchdog
        self._devices = devices

    def nested(self) -> "ExecutorStack":
        """Return a new scope with the same watchdog and devices, for executors that end sooner."""
        return ExecutorStack(self._watchdog, self._devices)

    async def start(
        self, role: str, devices: Sequence[torch.device], own_device_only: bool = False
    ) -> list[Executor]:
        """Start an executor on each device, named by `role` and a number, such as "drafter-0".

        By default each takes a CUDA stream on every GPU of the run, so that it can copy between
        them. Set `own_device_only` for executors that touch no GPU but their own: they take no
        other streams, of which PyTorch has only 32 for each GPU.
        """
        others = () if own_device_only else self._devices
        executors = []
        for index, device in enumerate(devices):
            context = start_executor(f"{role}-{index}", device, self._watchdog, others)
            executors.append(await self.enter_async_context(context))
        return executors
