"""A crew: the executors of one role, each with the object that does its work."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.streams import Mark

W = TypeVar("W")
T = TypeVar("T")


class Crew(Generic[W]):
    """A worker's methods run on its own executor, and on no other thread."""

    def __init__(self, executors: Sequence[Executor], workers: Sequence[W]) -> None:
        self.executors = executors
        self.workers = workers
        self.members = list(zip(executors, workers, strict=True))

    async def marks(self) -> list[Mark]:
        """Where each executor's stream is, after the jobs queued so far."""
        outcomes = [each.submit(Mark, each.device) for each in self.executors]
        return [await outcome() for outcome in outcomes]

    async def each(self, work: Callable[[W], T], after: Sequence[Mark] = ()) -> list[T]:
        """Run this on every worker. Each stream first waits for the marks; the host does not."""

        def job(executor: Executor, worker: W) -> T:
            for mark in after:
                mark.wait(executor.device)
            return work(worker)

        outcomes = [each.submit(job, each, worker) for each, worker in self.members]
        return [await outcome() for outcome in outcomes]

    async def together(self, work: Callable[[W], T], after: Sequence[Mark] = ()) -> list[T]:
        """As `each`, and the work may read whatever the other workers wrote before."""
        others = await self.marks() if len(self.members) > 1 else []
        return await self.each(work, [*after, *others])
