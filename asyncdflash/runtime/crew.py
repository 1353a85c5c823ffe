"""A crew: the executors of one role, each with the object that does its work."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from asyncdflash.runtime.executor import Executor
from asyncdflash.runtime.handoff import Mark

W = TypeVar("W")
T = TypeVar("T")


class Crew(Generic[W]):
    """A worker's methods run on its own executor, and on no other thread."""

    def __init__(self, executors: Sequence[Executor], workers: Sequence[W]) -> None:
        self.executors = executors
        self.workers = workers
        self.members = list(zip(executors, workers, strict=True))

    async def together(self, work: Callable[[W], T]) -> list[T]:
        """Run this on every worker. It may read whatever the others wrote before.

        Each stream first waits for all that the other streams hold so far; the host does not.
        """

        def job(executor: Executor, worker: W) -> T:
            for mark in marks:
                mark.wait(executor.device)
            return work(worker)

        several = self.executors if len(self.executors) > 1 else ()
        marks = [
            await outcome() for outcome in [each.submit(Mark, each.device) for each in several]
        ]
        outcomes = [each.submit(job, each, worker) for each, worker in self.members]
        return [await outcome() for outcome in outcomes]
