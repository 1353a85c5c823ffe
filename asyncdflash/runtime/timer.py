"""The stage that a run is in, and the time that each has taken."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from asyncdflash.events import Emit, Progress
from asyncdflash.runtime.watchdog import Watchdog


class StageTimer:
    """`patience` has the watchdog's, by stage. In any other stage a job may take any time."""

    def __init__(self, emit: Emit, watchdog: Watchdog, patience: Mapping[str, float]) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._emit, self._watchdog, self._patience = emit, watchdog, patience
        self._stage, self._since = "", 0.0

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Announce a stage, and time it without the stages inside it."""
        self._emit(Progress(stage=name))
        outer = self._switch(name)
        try:
            yield
        finally:
            self._switch(outer)

    @contextmanager
    def watching(self, stage: str) -> Iterator[None]:
        """Around work that is like that of another stage, and so has its patience."""
        self._watchdog.patience = self._patience.get(stage)
        try:
            yield
        finally:
            self._switch(self._stage)

    def spent(self) -> dict[str, float]:
        """The seconds of each stage up to now."""
        self._switch(self._stage)
        return dict(self.seconds)

    def _switch(self, stage: str) -> str:
        """Charge the time since the last switch to the stage in hand, and return that."""
        before, now = self._stage, time.monotonic()
        if before:
            self.seconds[before] += now - self._since
        self._stage, self._since = stage, now
        self._watchdog.patience = self._patience.get(stage)
        return before
