"""What a caller may ask of a run that is under way: to stop, save or pause. Free of torch."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING

import anyio

from asyncdflash.runtime.tasks import Notifier

if TYPE_CHECKING:
    from asyncdflash.train.trainer import Trainer


class Control:
    """The requests that pass from a run's caller to its step loop.

    Attributes:
        scope: The cancel scope around the run. Cancelling it ends the run at once.
        changed: Notified at each request, and at each finished checkpoint.
        stopping: Whether the run has been asked to stop.
        wants_pause: Whether a caller of `paused` waits, or is inside its block.
    """

    def __init__(self) -> None:
        self.scope = anyio.CancelScope()
        self.changed = Notifier()
        self.stopping = False
        self.wants_pause = False
        self._paused_trainer: Trainer | None = None
        self._is_training = False
        # An event for each caller of `checkpoint`, by the checkpoint that will answer it.
        self._awaiting_next_checkpoint: list[anyio.Event] = []
        self._awaiting_current_checkpoint: list[anyio.Event] = []

    def stop(self) -> None:
        """Ask the run to stop. In training it saves first, and in any other stage it ends now."""
        self.stopping = True
        self.changed.notify()
        if not self._is_training:
            self.scope.cancel()

    async def checkpoint(self) -> None:
        """Ask for a checkpoint, and wait until it is on disk. Outside training, do nothing."""
        if self._is_training:
            saved = anyio.Event()
            self._awaiting_next_checkpoint.append(saved)
            self.changed.notify()
            await saved.wait()

    @asynccontextmanager
    async def paused(self) -> AsyncIterator["Trainer"]:
        """Hold a live run's step loop between two steps, and yield it. One caller at a time.

        No row is in flight meanwhile, though the devices may not have finished the last step.
        A pause that is asked for before training comes before the first step.
        """
        self.wants_pause = True
        self.changed.notify()
        try:
            await self.changed.until(lambda: self._paused_trainer)
            assert self._paused_trainer
            yield self._paused_trainer
        finally:
            self.wants_pause = False
            self.changed.notify()

    async def grant_pause(self, trainer: "Trainer") -> None:
        """Wait out a pause, if one is wanted. The step loop calls this with no row in flight."""
        if self.wants_pause:
            self._paused_trainer = trainer
            self.changed.notify()
            await self.changed.until(lambda: not self.wants_pause)
            self._paused_trainer = None

    @property
    def wants_checkpoint(self) -> bool:
        """Whether a caller waits for a checkpoint that has not begun, or has asked to stop."""
        return self.stopping or bool(self._awaiting_next_checkpoint)

    def checkpoint_started(self) -> None:
        """Assign all requests so far to the checkpoint that begins. Later ones need another."""
        self._awaiting_current_checkpoint += self._awaiting_next_checkpoint
        self._awaiting_next_checkpoint.clear()

    def checkpoint_finished(self) -> None:
        """Wake the callers whose requests the finished checkpoint answers."""
        while self._awaiting_current_checkpoint:
            self._awaiting_current_checkpoint.pop().set()
        self.changed.notify()

    @contextmanager
    def training(self) -> Iterator[None]:
        """Mark the step loop as running. At its end, wake all who still wait for a checkpoint."""
        self._is_training = True
        try:
            yield
        finally:
            self._is_training = False
            self.checkpoint_started()
            self.checkpoint_finished()
