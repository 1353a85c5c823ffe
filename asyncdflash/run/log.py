"""Where a command's events go: to the caller, to `metrics.jsonl` and to the trackers."""

from collections.abc import Callable
from typing import TypeVar

from asyncdflash.events import Checkpointed, Emit, Event, Notice, Received
from asyncdflash.report.trackers import Trackers
from asyncdflash.runtime.distributed import World
from asyncdflash.runtime.executor import Executor
from asyncdflash.storage.metrics import MetricsFile

# Takes a warning for the user.
Warn = Callable[[str], None]
T = TypeVar("T")

_MAX_KEPT_NOTICES = 50


class EventLog:
    """The events of one command. Of torchrun's processes, only the leader reports any."""

    def __init__(self, emit: Emit, metrics: MetricsFile, data: Executor, world: World) -> None:
        self.metrics = metrics
        self.trackers = Trackers()
        # The messages of the first notices, for the report.
        self.notices: list[str] = []
        self._emit = emit
        self._data = data
        self._world = world
        self._num_stored_notices = 0
        self._last_received: Received | None = None

    def emit(self, event: Event) -> None:
        """Hand the event to the caller. Call this only on the event loop."""
        if isinstance(event, Notice) and len(self.notices) < _MAX_KEPT_NOTICES:
            self.notices.append(event.message)
        if isinstance(event, Received):
            self._last_received = event
        if self._world.is_leader:
            self._emit(event)

    def notice(self, message: str) -> None:
        self.emit(Notice(message=message))

    async def record(self, event: Event) -> None:
        """Append the event to `metrics.jsonl` and the trackers, and then emit it."""
        if self._world.is_leader:
            await self._data.run(self._store, event)
        self.emit(event)

    async def with_notices(self, work: Callable[[Warn], T]) -> T:
        """Run `work(warn)` on the data executor, and then emit each warning as a notice."""
        warnings: list[str] = []
        try:
            return await self._data.run(work, warnings.append)
        finally:
            for warning in warnings:
                self.notice(warning)

    def _store(self, event: Event) -> None:
        """Append an event to `metrics.jsonl`, and send it to the trackers.

        With each checkpoint go the notices and the stream's counts so far, since the report of a
        resumed run needs them.
        """
        if isinstance(event, Checkpointed):
            for message in self.notices[self._num_stored_notices :]:
                self.metrics.append(Notice(message=message))
                self._num_stored_notices += 1
            if self._last_received:
                self.metrics.append(self._last_received)
        self.metrics.append(event)
        self.trackers.send(event)
