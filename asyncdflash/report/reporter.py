"""A run while it goes on: a log line for each event that matters, and a progress bar."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from rich import progress
from rich.console import Console
from structlog.typing import FilteringBoundLogger

from asyncdflash.events import Checked, Evaluated, Event, Notice, Progress, Stepped
from asyncdflash.report.lines import clock

_SECONDS_BETWEEN_LINES = 15


@dataclass
class _Pace:
    """A stage's rate since its first event, so work from before a resume does not count."""

    started: float
    first_done: int
    logged: float = float("-inf")

    def seconds_left(self, now: float, at: Progress) -> float | None:
        if at.total is None or at.done <= self.first_done:
            return None
        return (now - self.started) * max(at.total - at.done, 0) / (at.done - self.first_done)


class Reporter:
    """Call it with each event. On a terminal it keeps the latest stage's bar under the log."""

    def __init__(
        self, log: FilteringBoundLogger, console: Console, now: Callable[[], float] = time.monotonic
    ) -> None:
        self._log, self._now = log, now
        self._paces: dict[str, _Pace] = {}
        self._stage = ""
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", style="bold", markup=False),
            progress.BarColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.fields[status]}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=4,  # Drawing holds the GIL, which the executors need.
            redirect_stdout=False,
            disable=not console.is_interactive,
        )

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Take the bar away."""
        self._bar.stop()

    def __call__(self, event: Event) -> None:
        fields = event.as_dict()
        match event:
            case Progress():
                self._advance(event, fields)
            case Stepped():
                at = Progress(stage="train", done=event.step, total=event.steps, unit="steps")
                figures = f"loss {event.loss:.3f}", f"acceptance {event.acceptance:.2f}"
                self._advance(at, fields, *figures)
            case Notice():
                self._log.warning(**fields)
            case Checked():  # Without the example: users' text stays out of logs.
                skipped = fields["census"].pop("skipped")
                self._log.info(fields["event"], **fields["census"])
                for cause in skipped:
                    self._log.warning("skipped", **cause)
            case Evaluated():
                self._log.info(fields["event"], acceptance_length=event.acceptance_length)
            case _:
                self._log.info(**fields)

    def _advance(self, at: Progress, fields: dict[str, Any], *figures: str) -> None:
        now = self._now()
        pace = self._paces.setdefault(at.stage, _Pace(now, at.done))
        left = pace.seconds_left(now, at)
        if at.done == at.total or now - pace.logged >= _SECONDS_BETWEEN_LINES:
            pace.logged = now
            fields["seconds_left"] = left if left is None else round(left)
            self._log.info(**{name: v for name, v in fields.items() if v not in (None, "")})
        count = f"{at.done:,}" if at.total is None else f"{at.done:,}/{at.total:,}"
        status = [f"{count} {at.unit}".rstrip()] if at.done or at.total else []
        status += [*figures] if left is None else [f"{clock(left)} left", *figures]
        self._draw(at, "  ".join(status))

    def _draw(self, at: Progress, status: str) -> None:
        if at.stage != self._stage:
            self._stage = at.stage
            for task in self._bar.task_ids:
                self._bar.remove_task(task)
            self._bar.add_task(at.stage, total=at.total, completed=at.done, status=status)
        self._bar.update(self._bar.task_ids[0], total=at.total, completed=at.done, status=status)
