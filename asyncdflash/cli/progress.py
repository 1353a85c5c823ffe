"""A command while it runs: a log line for each event that matters, and a progress bar."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import rich.progress
from rich.console import Console
from structlog.typing import FilteringBoundLogger

from asyncdflash.cli.sentences import describe, describe_progress, describe_skipped, describe_step
from asyncdflash.cli.text import format_duration
from asyncdflash.events import Checked, Cost, Evaluated, Event, Notice, Progress, Stepped

_SECONDS_BETWEEN_LINES = 15
# The rest of a step's fields are in metrics.jsonl.
_LOGGED_STEP_FIELDS = ("event", "step", "steps", "loss", "acceptance", "lr", "grad_norm")
# The stages, with their units, during which the whole job's time left is shown.
_LONG_STAGES = (("generate", "replies"), ("train", "steps"))


class _Pace(NamedTuple):
    """A stage's speed and time left, and the whole job's. An unknown figure is None or 0.

    The fields' names are keys of the JSON log.
    """

    seconds_left: float | None
    job_seconds_left: float | None
    tokens_per_second: int

    def log_fields(self) -> dict[str, Any]:
        """Return the known figures, rounded to whole numbers."""
        return {name: round(value) for name, value in self._asdict().items() if value}

    def time_left_phrases(self) -> list[str]:
        """Return a phrase such as "0:01:30 left (job: 0:09:00)" in a list, which may be empty."""
        if not self.seconds_left:
            return []
        phrase = f"{format_duration(self.seconds_left)} left"
        if self.job_seconds_left:
            phrase += f" (job: {format_duration(self.job_seconds_left)})"
        return [phrase]


@dataclass
class _Stage:
    """The current stage. Its pace counts from its first event, so a resume does not skew it."""

    first_event: Progress
    started_at: float
    bar_task: rich.progress.TaskID
    last_logged_at: float = float("-inf")
    last_logged_done: int | None = None

    def tokens_per_second(self, progress: Progress, now: float) -> int:
        """Return the mean throughput since the stage's first event."""
        elapsed = now - self.started_at
        return round((progress.tokens - self.first_event.tokens) / elapsed) if elapsed else 0

    def seconds_left(self, progress: Progress, now: float) -> float | None:
        """Extrapolate the stage's pace so far. Return None without a total or any progress."""
        units_done = progress.done - self.first_event.done
        if progress.total is None or units_done <= 0:
            return None
        units_left = max(progress.total - progress.done, 0)
        return (now - self.started_at) * units_left / units_done

    def claim_log_line(self, progress: Progress, now: float) -> bool:
        """Return whether to log this progress, and if so record that it was logged.

        A line is due at the stage's start, at its end, and at a fixed interval in between.
        """
        has_just_ended = progress.done == progress.total and progress.done != self.last_logged_done
        if not has_just_ended and now - self.last_logged_at < _SECONDS_BETWEEN_LINES:
            return False
        self.last_logged_at = now
        self.last_logged_done = progress.done
        return True


class Reporter:
    """An event callback that logs events, and on a terminal keeps a progress bar under the log.

    The bar is shown while the reporter is entered as a context manager.
    """

    def __init__(
        self,
        log: FilteringBoundLogger,
        console: Console,
        clock: Callable[[], float] = time.monotonic,
        on_started: Callable[[], None] | None = None,
    ) -> None:
        """`on_started` is called when the stage "start" gives way to the next."""
        self._log = log
        self._on_started = on_started
        self._clock = clock
        self._stage: _Stage | None = None
        self._trained_tokens = 0
        self._cost: Cost | None = None  # The job's estimates, for the time of its later stages.
        self._bar = rich.progress.Progress(
            rich.progress.SpinnerColumn(),
            rich.progress.TextColumn("{task.description}", style="bold", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TextColumn("{task.fields[status]}", markup=False),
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
        """Remove the progress bar from the screen."""
        self._bar.stop()

    def __call__(self, event: Event) -> None:
        """Log one event. Steps and other progress also move the bar, and only some are logged."""
        match event:
            case Progress():
                self._report_progress(event)
            case Stepped():
                self._report_step(event)
            case Notice():
                self._log.warning(**event.as_dict(), sentence=describe(event))
            case Checked():
                self._cost = event.cost
                self._log_census(event)
            case Evaluated():  # The rest of its fields are in the report.
                self._log.info(
                    "evaluated", acceptance_length=event.acceptance_length, sentence=describe(event)
                )
            case _:
                self._log.info(**event.as_dict(), sentence=describe(event))

    def _report_progress(self, progress: Progress) -> None:
        """Move the bar, and log the stage's progress if a line is due."""
        # A stage sends an event without counts, and then its first count. A terminal would show
        # two lines in a row, so the second gets no sentence.
        announcement = Progress(stage=progress.stage)
        was_just_announced = self._stage is not None and self._stage.first_event == announcement
        pace, is_due = self._advance(progress)
        if is_due:
            fields = {name: value for name, value in progress.as_dict().items() if value}
            details = pace.time_left_phrases()
            sentence = None if was_just_announced else describe_progress(progress, *details)
            self._log.info(**fields, **pace.log_fields(), sentence=sentence)

    def _report_step(self, step: Stepped) -> None:
        """Move the bar by a training step, and log the step if a line is due."""
        self._trained_tokens += step.tokens
        progress = Progress(
            stage="train",
            done=step.step,
            total=step.steps,
            unit="steps",
            tokens=self._trained_tokens,
        )
        metrics = (f"loss {step.loss:.3f}", f"acceptance {step.acceptance:.2f}")
        pace, is_due = self._advance(progress, metrics)
        if is_due:
            all_fields = step.as_dict()
            fields = {name: all_fields[name] for name in (*_LOGGED_STEP_FIELDS, *step.metrics)}
            sentence = describe_step(step, *metrics, *pace.time_left_phrases())
            self._log.info(**fields, **pace.log_fields(), sentence=sentence)

    def _log_census(self, checked: Checked) -> None:
        """Log the data's counts, and a warning for each cause of skipped records.

        Users' text stays out of logs, so a skip is logged without the details of its cause.
        """
        counts = asdict(checked.census)
        del counts["skipped"]
        self._log.info("checked", **counts, sentence=describe(checked))
        for skipped in checked.census.skipped:
            self._log.warning(
                "skipped",
                cause=skipped.reason,
                count=skipped.count,
                places=skipped.places,
                sentence=describe_skipped(skipped),
            )

    def _advance(self, progress: Progress, metrics: tuple[str, ...] = ()) -> tuple[_Pace, bool]:
        """Update the bar, and return the stage's pace and whether a log line is due.

        `metrics` are phrases such as "loss 2.500", which the bar shows too.
        """
        now = self._clock()
        stage = self._enter_stage(progress, now)
        seconds_left = stage.seconds_left(progress, now)
        job_seconds_left = None
        if seconds_left and self._cost and (progress.stage, progress.unit) in _LONG_STAGES:
            stage_seconds = now - stage.started_at + seconds_left
            later_seconds = _seconds_of_later_stages(self._cost, progress.stage, stage_seconds)
            if later_seconds is not None:
                job_seconds_left = seconds_left + later_seconds
        pace = _Pace(seconds_left, job_seconds_left, stage.tokens_per_second(progress, now))

        self._bar.update(
            stage.bar_task,
            completed=progress.done,
            total=progress.total,
            status=_bar_status(progress, pace, metrics),
        )
        return pace, stage.claim_log_line(progress, now)

    def _enter_stage(self, progress: Progress, now: float) -> _Stage:
        """Return the current stage, after starting a new one if the name or the unit changed."""
        if self._stage:
            first = self._stage.first_event
            if first.stage == progress.stage and first.unit == progress.unit:
                return self._stage
            if first.stage == "start" and self._on_started:
                self._on_started()
            self._bar.remove_task(self._stage.bar_task)
        bar_task = self._bar.add_task(progress.stage, total=progress.total, status="")
        self._stage = _Stage(progress, now, bar_task)
        return self._stage


def _seconds_of_later_stages(cost: Cost, stage: str, stage_seconds: float) -> float | None:
    """Estimate the time of the stages after `stage`, or return None if `cost` lacks that stage.

    On a device of unknown speed, `cost` has only the stages' proportions. These are then scaled by
    `stage_seconds`, the projected length of the current stage.
    """
    estimates = cost.seconds or cost.proportions
    if stage not in estimates:
        return None
    stages = list(estimates)
    later = sum(estimates[name] for name in stages[stages.index(stage) + 1 :])
    return later if cost.seconds else later * stage_seconds / estimates[stage]


def _bar_status(progress: Progress, pace: _Pace, metrics: tuple[str, ...]) -> str:
    """Return the text beside the progress bar: the count, the time left, metrics and throughput."""
    parts = []
    if progress.unit:
        total = "" if progress.total is None else f"/{progress.total:,}"
        parts.append(f"{progress.done:,}{total} {progress.unit}")
    parts += pace.time_left_phrases()
    parts += metrics
    if pace.tokens_per_second:
        parts.append(f"{pace.tokens_per_second:,} tokens/s")
    return "  ".join(parts)
