"""Executors: long-lived threads that each own one role on one device, and their one factory."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import islice
from pathlib import Path
from typing import ParamSpec, TypeVar

import anyio
import torch

from asyncdflash.runtime.torch_private import has_graph_state, init_graph_state, release_graph_state
from asyncdflash.runtime.watchdog import Watchdog

P = ParamSpec("P")
T = TypeVar("T")


class Executor:
    """Runs jobs one after another on its own thread and, on a GPU, on its own stream.

    Only `start_executor` makes one.
    """

    def __init__(self, name: str, device: torch.device, watchdog: Watchdog) -> None:
        self.name = name
        self.device = device
        self._watchdog = watchdog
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

    def _enter(self) -> None:
        """Set up all that PyTorch keeps per thread."""
        init_graph_state()
        # Backward then runs here, on this thread's stream, and can be captured with the forward.
        torch.autograd.set_multithreading_enabled(False)
        torch.set_grad_enabled(False)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.cuda.set_stream(torch.cuda.Stream())

    def _leave(self) -> Path:
        """Returns what Linux shows for as long as this thread lives."""
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        release_graph_state()
        return Path(f"/proc/self/task/{threading.get_native_id()}")


@asynccontextmanager
async def start_executor(
    name: str, device: torch.device | str = "cpu", watchdog: Watchdog | None = None
) -> AsyncIterator[Executor]:
    """The factory. Leaving the block joins the thread, also when the caller is cancelled.

    Only after a failure is a thread that does not end given up: it may be the cause.
    """
    if not has_graph_state():
        # We import torch off the loop, so the host's thread has missed the state that it expects.
        init_graph_state()
    watchdog = watchdog or Watchdog()
    executor = Executor(name, torch.device(device), watchdog)
    try:
        # A job, and not the pool's initializer, which would hide the cause of an error.
        await executor.run(executor._enter)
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
    """Executors that live until its block ends."""

    def __init__(self, watchdog: Watchdog) -> None:
        super().__init__()
        self._watchdog = watchdog

    def nested(self) -> "ExecutorStack":
        """For executors that end sooner."""
        return ExecutorStack(self._watchdog)

    async def start(self, role: str, devices: list[torch.device]) -> list[Executor]:
        return [
            await self.enter_async_context(start_executor(f"{role}-{i}", device, self._watchdog))
            for i, device in enumerate(devices)
        ]
