"""A run while it goes on: a log line for each event that matters, and a progress bar."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Self

from rich import progress
from rich.console import Console
from structlog.typing import FilteringBoundLogger

from asyncdflash.cli.log import duration
from asyncdflash.events import Census, Checked, Cost, Evaluated, Event, Notice, Progress, Stepped

_SECONDS_BETWEEN_LINES = 15
# The rest of a step's fields are in metrics.jsonl.
_LOGGED_STEP_FIELDS = ("event", "step", "steps", "loss", "acceptance", "lr", "grad_norm")
# The stages, with their units, during which the whole job's time left is shown.
_LONG_STAGES = (("generate", "replies"), ("train", "steps"))


@dataclass
class _Stage:
    """The current stage. Its rate is measured from `first`, to leave out work before a resume."""

    first: Progress
    started: float
    task: progress.TaskID
    logged_at: float = float("-inf")
    logged_done: int | None = None

    def tokens_per_second(self, now: float, at: Progress) -> int:
        spent = now - self.started
        return round((at.tokens - self.first.tokens) / spent) if spent else 0

    def seconds_left(self, now: float, at: Progress) -> float | None:
        if at.total is None or at.done <= self.first.done:
            return None
        return (now - self.started) * max(at.total - at.done, 0) / (at.done - self.first.done)


class Reporter:
    """Call it with each event. On a terminal it keeps the latest stage's bar under the log."""

    def __init__(
        self, log: FilteringBoundLogger, console: Console, now: Callable[[], float] = time.monotonic
    ) -> None:
        self._log = log
        self._now = now
        self._stage: _Stage | None = None
        self._trained_tokens = 0
        self._cost: Cost | None = None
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
                self._advance(event, {name: value for name, value in fields.items() if value})
            case Stepped():
                self._step(event, fields)
            case Notice():
                self._log.warning(**fields)
            case Checked():
                self._cost = event.cost
                self._log_census(event.census)
            case Evaluated():
                self._log.info(fields["event"], acceptance_length=event.acceptance_length)
            case _:
                self._log.info(**fields)

    def _step(self, event: Stepped, fields: dict[str, Any]) -> None:
        self._trained_tokens += event.tokens
        at = Progress(
            stage="train",
            done=event.step,
            total=event.steps,
            unit="steps",
            tokens=self._trained_tokens,
        )
        logged = {name: fields[name] for name in (*_LOGGED_STEP_FIELDS, *event.metrics)}
        self._advance(at, logged, f"loss {event.loss:.3f}", f"acceptance {event.acceptance:.2f}")

    def _log_census(self, census: Census) -> None:
        """Users' text stays out of logs, so a skip is logged without the details of its cause."""
        counts = asdict(census)
        del counts["skipped"]
        self._log.info("checked", **counts)
        for each in census.skipped:
            self._log.warning("skipped", cause=each.reason, count=each.count, places=each.places)

    def _advance(self, at: Progress, fields: dict[str, Any], *metrics: str) -> None:
        """Log the `fields` if a line is due, and move the bar, which also shows the `metrics`."""
        now = self._now()
        stage = self._stage = self._enter(at, now)
        stage_left = stage.seconds_left(now, at)
        job_left = self._job_seconds_left(at, now - stage.started, stage_left)
        rate = stage.tokens_per_second(now, at)

        has_just_ended = at.done == at.total and at.done != stage.logged_done
        if has_just_ended or now - stage.logged_at >= _SECONDS_BETWEEN_LINES:
            stage.logged_at = now
            stage.logged_done = at.done
            pace = {
                "seconds_left": stage_left,
                "job_seconds_left": job_left,
                "tokens_per_second": rate,
            }
            fields |= {name: round(value) for name, value in pace.items() if value}
            self._log.info(**fields)

        status = []
        if at.unit:
            count = f"{at.done:,}" if at.total is None else f"{at.done:,}/{at.total:,}"
            status.append(f"{count} {at.unit}")
        if stage_left:
            job = f" (job: {duration(job_left)})" if job_left else ""
            status.append(f"{duration(stage_left)} left{job}")
        status += metrics
        if rate:
            status.append(f"{rate:,} tokens/s")
        self._bar.update(stage.task, completed=at.done, total=at.total, status="  ".join(status))

    def _job_seconds_left(self, at: Progress, spent: float, left: float | None) -> float | None:
        """The time `left` of this stage, plus the estimate of the later stages."""
        if not (left and self._cost and (at.stage, at.unit) in _LONG_STAGES):
            return None
        estimates = self._cost.seconds or self._cost.proportions
        if at.stage not in estimates:
            return None
        stages = list(estimates)
        later = sum(estimates[stage] for stage in stages[stages.index(at.stage) + 1 :])
        if self._cost.seconds:
            return left + later
        # Proportions become seconds by this stage's own length.
        return left + later * (spent + left) / estimates[at.stage]

    def _enter(self, at: Progress, now: float) -> _Stage:
        """The stage that `at` is in. A change of unit also starts a new one."""
        if stage := self._stage:
            if (stage.first.stage, stage.first.unit) == (at.stage, at.unit):
                return stage
            self._bar.remove_task(stage.task)
        return _Stage(at, now, self._bar.add_task(at.stage, total=at.total, status=""))
