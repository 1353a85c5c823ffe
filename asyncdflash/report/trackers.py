"""`report.to`: the metrics in TensorBoard and in Weights & Biases, as one run across resumes."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec

from asyncdflash.config.settings import Settings
from asyncdflash.errors import InputError
from asyncdflash.events import Estimated, Evaluated, Event, Stepped
from asyncdflash.storage.files import write_text
from asyncdflash.storage.run_dir import RunDir

# A function that sends a step's metrics, by name, to one tracker.
_LogMetrics = Callable[[int, dict[str, float]], None]

_STEP_FIELDS = ("loss", "acceptance", "lr", "grad_norm", "tokens", "seconds")


def check_trackers(settings: Settings) -> None:
    """Refuse a tracker in `report.to` whose package is not installed."""
    for package in settings.report.to:
        if find_spec(package) is None:
            raise InputError(
                f"{package} is not installed; run pip install 'asyncdflash[{package}]'",
                setting="report.to",
            )


class Trackers(ExitStack):
    """A run's connections to its experiment trackers. Only the data executor's thread uses them."""

    def __init__(self) -> None:
        super().__init__()
        self._loggers: list[_LogMetrics] = []

    def open(self, settings: Settings, step: int) -> None:
        """Connect to the trackers in `report.to`, for a run that goes on after this step."""
        run_dir = RunDir(settings.output)
        if "tensorboard" in settings.report.to:
            self._loggers.append(self._open_tensorboard(run_dir, step))
        if "wandb" in settings.report.to:
            self._loggers.append(self._open_wandb(run_dir, settings))

    def send(self, event: Event) -> None:
        """Log an event's metrics, if it has any, to every tracker that has been opened."""
        if isinstance(event, Stepped | Estimated | Evaluated):
            metrics = _metrics_of(event)
            for log_metrics in self._loggers:
                log_metrics(event.step or 0, metrics)

    def _open_tensorboard(self, run_dir: RunDir, last_step: int) -> _LogMetrics:
        """Open a TensorBoard log that goes on after `last_step`, and return a function to log."""
        from torch.utils.tensorboard import SummaryWriter

        # With purge_step, TensorBoard hides the steps that a killed run took past its checkpoint.
        writer = SummaryWriter(str(run_dir.tensorboard), purge_step=last_step + 1)
        self.callback(writer.close)

        def log_metrics(step: int, metrics: dict[str, float]) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)

        return log_metrics

    def _open_wandb(self, run_dir: RunDir, settings: Settings) -> _LogMetrics:
        """Start or resume this folder's Weights & Biases run, and return a function to log."""
        import wandb

        if not run_dir.wandb_id.exists():
            write_text(run_dir.wandb_id, secrets.token_hex(6))
        try:
            wandb_run = wandb.init(
                id=run_dir.wandb_id.read_text(),
                dir=run_dir.root,
                config=settings.model_dump(mode="json", include={"drafter", "train", "eval"}),
                resume="allow",
                reinit="create_new",
                # wandb's metadata would hold the command line, and so perhaps an API key.
                settings=wandb.Settings(console="off", silent=True, x_disable_meta=True),
            )
        except wandb.Error as error:
            raise InputError(f"wandb cannot start: {error}", setting="report.to") from error
        self.callback(wandb_run.finish)
        # wandb's own step counter cannot go back to a checkpoint, so ours is logged as a metric.
        wandb_run.define_metric("*", step_metric="step")

        def log_metrics(step: int, metrics: dict[str, float]) -> None:
            wandb_run.log({"step": step, **metrics})

        return log_metrics


def _metrics_of(event: Stepped | Estimated | Evaluated) -> dict[str, float]:
    """Pick the numbers to track from an event, under names such as "train/loss"."""
    values: dict[str, float | None]
    if isinstance(event, Stepped):
        section = "train"
        values = {name: getattr(event, name) for name in _STEP_FIELDS} | event.metrics
    elif isinstance(event, Estimated):
        section = "held_out"
        values = {"loss": event.loss, "acceptance": event.acceptance, **event.metrics}
    else:
        section = "eval"
        values = {
            "acceptance_length": event.acceptance_length,
            "local_speedup": event.local_speedup,
        }
        for row in event.by_concurrency:
            values[f"speedup_at_{row.concurrency}"] = row.speedup
    return {f"{section}/{name}": value for name, value in values.items() if value is not None}
