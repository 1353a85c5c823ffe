"""What a caller may ask of a run that is under way. Free of torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio


class Bell:
    """Wakes the tasks that wait for something to change."""

    def __init__(self) -> None:
        self._next: anyio.Event | None = None

    @property
    def next(self) -> anyio.Event:
        """Is set by the first ring from now on."""
        self._next = self._next or anyio.Event()
        return self._next

    def ring(self) -> None:
        self.next.set()
        self._next = None

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.next.wait()


class Control:
    """Cancelling `scope` ends the run at once. In training, `stop` lets it save first.

    `bell` rings at each request, and at each checkpoint.
    """

    def __init__(self) -> None:
        self.scope = anyio.CancelScope()
        self.bell = Bell()
        self.stopping = False
        self._training = False
        self._asking: list[anyio.Event] = []
        self._waiting: list[anyio.Event] = []

    def stop(self) -> None:
        self.stopping = True
        self.bell.ring()
        if not self._training:
            self.scope.cancel()

    async def checkpoint(self) -> None:
        if self._training:
            self._asking.append(saved := anyio.Event())
            self.bell.ring()
            await saved.wait()

    @property
    def wants_checkpoint(self) -> bool:
        return self.stopping or bool(self._asking)

    def saving(self) -> None:
        """A checkpoint begins, for all who have asked so far."""
        self._waiting += self._asking
        self._asking.clear()

    def saved(self) -> None:
        while self._waiting:
            self._waiting.pop().set()
        self.bell.ring()

    @contextmanager
    def training(self) -> Iterator[None]:
        self._training = True
        try:
            yield
        finally:
            self._training = False
            self.saving()
            self.saved()
