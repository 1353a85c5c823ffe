"""The executors of one role, each with the object that does its work."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.streams import StreamEvent, wait_for_device

W = TypeVar("W")
T = TypeVar("T")


class Workers(Generic[W]):
    """A worker's methods run on its own executor, and on no other thread."""

    def __init__(self, executors: Sequence[Executor], workers: Sequence[W]) -> None:
        self.executors = executors
        self.workers = workers
        self.members = list(zip(executors, workers, strict=True))

    async def events(self) -> list[StreamEvent]:
        """Where each executor's stream is, after the jobs queued so far."""
        outcomes = [each.submit(StreamEvent, each.device) for each in self.executors]
        return [await outcome() for outcome in outcomes]

    async def each(self, work: Callable[[W], T], after: Sequence[StreamEvent] = ()) -> list[T]:
        """Run this on every worker. Each stream first waits for the events; the host does not."""

        def job(executor: Executor, worker: W) -> T:
            for event in after:
                event.wait(executor.device)
            return work(worker)

        outcomes = [each.submit(job, each, worker) for each, worker in self.members]
        return [await outcome() for outcome in outcomes]

    async def synchronize(self) -> None:
        """Return once the devices have done all that is queued."""
        outcomes = [x.submit(wait_for_device, x.device) for x in self.executors]
        for outcome in outcomes:
            await outcome()

    async def by_name(self, work: Callable[[W], T]) -> dict[str, T]:
        """As `each`, by the executor's name."""
        return dict(zip((x.name for x in self.executors), await self.each(work), strict=True))

    async def together(self, work: Callable[[W], T], after: Sequence[StreamEvent] = ()) -> list[T]:
        """As `each`, and the work may read whatever the other workers wrote before."""
        others = await self.events() if len(self.members) > 1 else []
        return await self.each(work, [*after, *others])
