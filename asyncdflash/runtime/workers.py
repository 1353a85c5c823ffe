"""The executors of one role, each with the object that does its work."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.streams import StreamEvent, wait_for_device

W = TypeVar("W")
T = TypeVar("T")


class Workers(Generic[W]):
    """Objects that are each bound to an executor: a worker's methods run on no other thread.

    `members` has each executor with its worker.
    """

    def __init__(self, executors: Sequence[Executor], workers: Sequence[W]) -> None:
        self.executors = executors
        self.workers = workers
        self.members = list(zip(executors, workers, strict=True))

    async def run_on_all(
        self, work: Callable[[W], T], after: Sequence[StreamEvent] = ()
    ) -> list[T]:
        """Call `work` on every worker concurrently, each on its executor, and return the results.

        Each executor's stream first waits for the events `after`. The host does not.
        """

        def wait_then_work(executor: Executor, worker: W) -> T:
            for event in after:
                event.wait(executor.device)
            return work(worker)

        outcomes = [
            executor.submit(wait_then_work, executor, worker) for executor, worker in self.members
        ]
        return [await outcome() for outcome in outcomes]

    async def run_on_all_by_name(self, work: Callable[[W], T]) -> dict[str, T]:
        """Call `work` on every worker, and return the results by the name of its executor."""
        names = [executor.name for executor in self.executors]
        return dict(zip(names, await self.run_on_all(work), strict=True))

    async def run_after_barrier(
        self, work: Callable[[W], T], after: Sequence[StreamEvent] = ()
    ) -> list[T]:
        """Call `work` on every worker, behind a barrier among their streams.

        So the work may read whatever any worker has queued a write to. Each stream also waits for
        the events `after`. The host waits for no device.
        """
        barrier = await self._record_events() if len(self.members) > 1 else []
        return await self.run_on_all(work, [*after, *barrier])

    async def synchronize(self) -> None:
        """Wait until the devices have done all that these executors have queued."""
        outcomes = [
            executor.submit(wait_for_device, executor.device) for executor in self.executors
        ]
        for outcome in outcomes:
            await outcome()

    async def _record_events(self) -> list[StreamEvent]:
        """Record an event on each executor's stream, behind the jobs that are queued so far."""
        outcomes = [executor.submit(StreamEvent, executor.device) for executor in self.executors]
        return [await outcome() for outcome in outcomes]
