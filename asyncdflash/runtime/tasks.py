"""Starting tasks and waking them. Free of torch."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

T = TypeVar("T")


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """A task group that raises its first error alone: the later ones follow from it."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
        raise first from first.__cause__


class Background:
    """Work that begins at once, as an executor's does. Whoever awaits it gets its error."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def submit(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task

    async def cancel(self) -> None:
        """Returns once all has ended, even if the caller is cancelled."""
        with anyio.CancelScope(shield=True):
            while tasks := list(self._tasks):
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)


class Notifier:
    """Wakes the tasks that wait for something to change. Unlike a Condition, it has no lock."""

    def __init__(self) -> None:
        self._next: anyio.Event | None = None

    @property
    def next(self) -> anyio.Event:
        """Is set by the first `notify` from now on."""
        self._next = self._next or anyio.Event()
        return self._next

    def notify(self) -> None:
        self.next.set()
        self._next = None

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.next.wait()
