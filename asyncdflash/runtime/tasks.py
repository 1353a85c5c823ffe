"""Starting tasks and waking them. Free of torch."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """A task group that raises its first error alone: the later ones follow from it."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
        raise first from first.__cause__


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
