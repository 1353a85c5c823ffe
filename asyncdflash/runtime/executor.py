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
    """Runs jobs one after another on its own thread and, on every GPU, on its own stream.

    Only `start_executor` makes one.
    """

    def __init__(self, name: str, device: torch.device, watchdog: Watchdog) -> None:
        self.name = name
        self.device = device
        self._watchdog, self._streams = watchdog, list[torch.cuda.Stream]()
        self._pool = ThreadPoolExecutor(max_workers=1, thread_name_prefix=name)

    def __str__(self) -> str:
        return f"{self.name} on {self.device}"

    def submit(
        self, job: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Callable[[], Awaitable[T]]:
        """Queue a job now. Call and await what this returns for the outcome, as of `run`."""
        future = self._pool.submit(job, *args, **kwargs)

        async def outcome() -> T:
            with anyio.move_on_after(self._watchdog.patience):
                try:
                    return await asyncio.wrap_future(future)
                except Exception as error:
                    error.add_note(f"in {self}")
                    raise
            raise self._watchdog.stalled(str(self))

        return outcome

    async def run(self, job: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Return the job's result, or raise its own error with a note that names this executor.

        Cancelling drops a job that has not begun. One that has begun runs to its end unobserved.
        """
        return await self.submit(job, *args, **kwargs)()

    async def drive(self, work: Iterator[T], each: Callable[[T], object]) -> None:
        """Draw each item in a job of its own, and hand it to `each` on the loop.

        So long work shows its progress, and can be cancelled between two items.
        """
        try:
            while drawn := await self.run(lambda: list(islice(work, 1))):
                each(drawn[0])
        finally:
            if isinstance(work, Generator):
                self._pool.submit(work.close)

    def _enter(self, others: Sequence[torch.device]) -> None:
        """Set up all that PyTorch keeps per thread."""
        init_graph_state()
        # Backward then runs here, on this thread's stream, and can be captured with the forward.
        torch.autograd.set_multithreading_enabled(False)
        torch.set_grad_enabled(False)
        self._streams = take_streams([*(x for x in others if x != self.device), self.device])

    def _leave(self) -> Path:
        """Returns what Linux shows for as long as this thread lives."""
        for stream in self._streams:
            stream.synchronize()
        release_graph_state()
        return Path(f"/proc/self/task/{threading.get_native_id()}")


@asynccontextmanager
async def start_executor(
    name: str,
    device: torch.device | str = "cpu",
    watchdog: Watchdog | None = None,
    others: Sequence[torch.device] = (),
) -> AsyncIterator[Executor]:
    """The factory. Leaving the block joins the thread, also when the caller is cancelled.

    `others` are the devices beside its own that it may compute on, or copy from or to.
    Only after a failure is a thread that does not end given up: it may be the cause.
    """
    if not has_graph_state():
        # We import torch off the loop, so the host's thread has missed the state that it expects.
        init_graph_state()
    watchdog = watchdog or Watchdog()
    executor = Executor(name, torch.device(device), watchdog)
    try:
        # A job, and not the pool's initializer, which would hide the cause of an error.
        await executor.run(executor._enter, others)
        yield executor
    except Exception:
        watchdog.failed()
        raise
    finally:
        left = executor._pool.submit(executor._leave)
        await watchdog.outlast(left)
        executor._pool.shutdown(wait=left.done())
        # Before Python 3.13 a join returns while C++ still frees the thread's state. That needs the
        # interpreter, and aborts the process if it has begun to exit.
        with anyio.CancelScope(shield=True):
            while left.done() and not left.exception() and left.result().exists():  # noqa: ASYNC110
                await anyio.sleep(0.001)


class ExecutorStack(AsyncExitStack):
    """Executors that live until its block ends, and may touch any of the run's `devices`."""

    def __init__(self, watchdog: Watchdog, devices: Sequence[torch.device] = ()) -> None:
        super().__init__()
        self._watchdog, self._devices = watchdog, devices

    def nested(self) -> "ExecutorStack":
        """For executors that end sooner."""
        return ExecutorStack(self._watchdog, self._devices)

    async def start(
        self, role: str, devices: Sequence[torch.device], confined: bool = False
    ) -> list[Executor]:
        """One that is `confined` to its device takes no other's streams, of which each has 32."""
        common = (self._watchdog, () if confined else self._devices)
        return [
            await self.enter_async_context(start_executor(f"{role}-{i}", device, *common))
            for i, device in enumerate(devices)
        ]
