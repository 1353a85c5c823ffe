"""Starting async tasks and waking them. Free of torch."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

T = TypeVar("T")


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """Open a task group that raises its first error alone, as the later ones follow from it."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
        raise first from first.__cause__


class BackgroundTasks:
    """A set of tasks that start at once, and whose errors reach only those who await them."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def submit(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Start `work` as a task, and keep a reference to it until it ends."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def cancel(self) -> None:
        """Cancel every task and wait for all to end, even if the caller is cancelled."""
        with anyio.CancelScope(shield=True):
            while tasks := list(self._tasks):
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    def _forget(self, task: "asyncio.Task[Any]") -> None:
        """Drop a finished task. Fetching its error keeps asyncio from logging it as unretrieved."""
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()


class Notifier:
    """A signal that wakes the tasks waiting for a change. Unlike a Condition, it has no lock."""

    def __init__(self) -> None:
        self._next_event: anyio.Event | None = None

    @property
    def next(self) -> anyio.Event:
        """The event that the next call of `notify` will set."""
        if self._next_event is None:
            self._next_event = anyio.Event()
        return self._next_event

    def notify(self) -> None:
        """Wake all tasks that are waiting now. Later ones wait for the next call."""
        self.next.set()
        self._next_event = None

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition` holds, testing it now and after each `notify`."""
        while not condition():
            await self.next.wait()
