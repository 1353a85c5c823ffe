"""A run while it goes on: a log line for each event that matters, and a progress bar."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from rich import progress
from rich.console import Console
from structlog.typing import FilteringBoundLogger

from asyncdflash.cli.log import duration
from asyncdflash.events import Checked, Cost, Evaluated, Event, Notice, Progress, Stepped

_SECONDS_BETWEEN_LINES = 15
# The rest of a step's fields are in metrics.jsonl.
_OF_A_STEP = ("event", "step", "steps", "loss", "acceptance", "lr", "grad_norm")
_LONG_STAGES = (("generate", "replies"), ("train", "steps"))


@dataclass
class _Stage:
    """The stage in hand. Its rate counts from `first`, so work from before a resume does not."""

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
        self._log, self._now = log, now
        self._stage: _Stage | None = None
        self._trained = 0  # tokens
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
                self._trained += event.tokens
                at = Progress(
                    stage="train",
                    done=event.step,
                    total=event.steps,
                    unit="steps",
                    tokens=self._trained,
                )
                metrics = f"loss {event.loss:.3f}", f"acceptance {event.acceptance:.2f}"
                logged = {name: fields[name] for name in (*_OF_A_STEP, *event.metrics)}
                self._advance(at, logged, *metrics)
            case Notice():
                self._log.warning(**fields)
            case Checked():  # Without the example: users' text stays out of logs.
                self._cost = event.cost
                skipped = fields["census"].pop("skipped")
                self._log.info(fields["event"], **fields["census"])
                for cause in skipped:
                    self._log.warning("skipped", **cause)
            case Evaluated():
                self._log.info(fields["event"], acceptance_length=event.acceptance_length)
            case _:
                self._log.info(**fields)

    def _advance(self, at: Progress, fields: dict[str, Any], *metrics: str) -> None:
        now = self._now()
        stage = self._stage = self._enter(at, now)
        left, rate = stage.seconds_left(now, at), stage.tokens_per_second(now, at)
        whole = self._job_left(at, now - stage.started, left)
        ended = at.done == at.total != stage.logged_done
        if ended or now - stage.logged_at >= _SECONDS_BETWEEN_LINES:
            stage.logged_at, stage.logged_done = now, at.done
            pace = {"seconds_left": left, "job_seconds_left": whole, "tokens_per_second": rate}
            fields |= {name: round(x) for name, x in pace.items() if x}
            self._log.info(**fields)
        count = f"{at.done:,}" if at.total is None else f"{at.done:,}/{at.total:,}"
        status = [f"{count} {at.unit}"] if at.unit else []
        if left:
            job = f" (job: {duration(whole)})" if whole else ""
            status.append(f"{duration(left)} left{job}")
        status += [*metrics, f"{rate:,} tokens/s"] if rate else metrics
        self._bar.update(stage.task, completed=at.done, total=at.total, status="  ".join(status))

    def _job_left(self, at: Progress, spent: float, left: float | None) -> float | None:
        """This stage at its pace, and the later ones by the estimate, or in proportion to it."""
        if not (left and self._cost and (at.stage, at.unit) in _LONG_STAGES):
            return None
        stages = self._cost.seconds or self._cost.proportions
        if at.stage not in stages:
            return None
        scale = 1 if self._cost.seconds else (spent + left) / stages[at.stage]
        return left + scale * sum([*stages.values()][[*stages].index(at.stage) + 1 :])

    def _enter(self, at: Progress, now: float) -> _Stage:
        """The stage that `at` is in. It starts anew when it counts something else."""
        if stage := self._stage:
            if (stage.first.stage, stage.first.unit) == (at.stage, at.unit):
                return stage
            self._bar.remove_task(stage.task)
        return _Stage(at, now, self._bar.add_task(at.stage, total=at.total, status=""))
