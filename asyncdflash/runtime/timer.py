"""The stage that a run is in, and the time that each stage has taken."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from asyncdflash.events import Emit, Progress
from asyncdflash.runtime.watchdog import Watchdog


class StageTimer:
    """The clock of a run's stages, which also sets the watchdog's time limit for each.

    `job_timeout_by_stage` has the seconds that one job may take. Other stages have no limit.
    """

    def __init__(
        self, emit: Emit, watchdog: Watchdog, job_timeout_by_stage: Mapping[str, float]
    ) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._emit = emit
        self._watchdog = watchdog
        self._patience_by_stage = job_timeout_by_stage
        self._current_stage = ""
        self._last_switch_time = 0.0

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Announce a stage, and time it without the stages that are nested in it."""
        self._emit(Progress(stage=name))
        outer_stage = self._current_stage
        self._switch_to(name)
        try:
            yield
        finally:
            self._switch_to(outer_stage)

    @contextmanager
    def time_limit_of(self, stage: str) -> Iterator[None]:
        """Apply the job time limit of `stage`, while the time still counts for the current one."""
        self._watchdog.job_timeout = self._patience_by_stage.get(stage)
        try:
            yield
        finally:
            self._switch_to(self._current_stage)

    def seconds_by_stage(self) -> dict[str, float]:
        """Return the seconds that each stage has taken up to now, the current one included."""
        self._switch_to(self._current_stage)
        return dict(self.seconds)

    def _switch_to(self, stage: str) -> None:
        """Charge the time since the last switch to the current stage, and enter `stage`."""
        now = time.monotonic()
        if self._current_stage:
            self.seconds[self._current_stage] += now - self._last_switch_time
        self._current_stage = stage
        self._last_switch_time = now
        self._watchdog.job_timeout = self._patience_by_stage.get(stage)
