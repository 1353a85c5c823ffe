"""What a caller may ask of a run that is under way. Free of torch."""

from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from asyncdflash.runtime.tasks import Notifier


class Control:
    """Cancelling `scope` ends the run at once. In training, `stop` lets it save first.

    `changed` is notified at each request, and at each checkpoint.
    """

    def __init__(self) -> None:
        self.scope = anyio.CancelScope()
        self.changed = Notifier()
        self.stopping = False
        self._training = False
        self._asking: list[anyio.Event] = []
        self._waiting: list[anyio.Event] = []

    def stop(self) -> None:
        self.stopping = True
        self.changed.notify()
        if not self._training:
            self.scope.cancel()

    async def checkpoint(self) -> None:
        if self._training:
            self._asking.append(saved := anyio.Event())
            self.changed.notify()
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
        self.changed.notify()

    @contextmanager
    def training(self) -> Iterator[None]:
        self._training = True
        try:
            yield
        finally:
            self._training = False
            self.saving()
            self.saved()
