"""`report.to`: the metrics in TensorBoard and in Weights & Biases, as one run across resumes."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec

from asyncdflash.config.settings import Settings
from asyncdflash.errors import InputError
from asyncdflash.events import Event
from asyncdflash.storage.files import write_text

Log = Callable[[int, dict[str, float]], object]

# By kind of event: the section, and the fields that go in it. None of them holds users' text.
_FIELDS = {
    "stepped": ("train", ("loss", "acceptance", "lr", "grad_norm", "tokens", "seconds")),
    "estimated": ("held_out", ("loss", "acceptance")),
    "evaluated": ("eval", ("acceptance_length", "local_speedup")),
}


def check_trackers(settings: Settings) -> None:
    for name in settings.report.to:
        if find_spec(name) is None:
            raise InputError(
                f"{name} is missing; run pip install 'asyncdflash[{name}]'", setting="report.to"
            )


class Trackers(ExitStack):
    """Used on the data executor alone. It sends only between `open` and `close`."""

    def __init__(self) -> None:
        super().__init__()
        self._logs: list[Log] = []

    def open(self, settings: Settings, step: int) -> None:
        """Go on after this step."""
        if "tensorboard" in settings.report.to:
            self._logs.append(self._tensorboard(settings, step))
        if "wandb" in settings.report.to:
            self._logs.append(self._wandb(settings))

    def send(self, event: Event) -> None:
        section, names = _FIELDS.get(type(event).__name__.lower(), ("", ()))
        values = {name: getattr(event, name) for name in names} | getattr(event, "metrics", {})
        for row in getattr(event, "by_concurrency", ()):
            values[f"speedup_at_{row.concurrency}"] = row.speedup
        if metrics := {
            f"{section}/{name}": value for name, value in values.items() if value is not None
        }:
            for log in self._logs:
                log(getattr(event, "step", 0), metrics)

    def _tensorboard(self, settings: Settings, start: int) -> Log:
        from torch.utils.tensorboard import SummaryWriter

        # Readers then hide the steps that an interrupted run took after its checkpoint.
        writer = SummaryWriter(str(settings.output / "tensorboard"), purge_step=start + 1)
        self.callback(writer.close)

        def log(step: int, metrics: dict[str, float]) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)

        return log

    def _wandb(self, settings: Settings) -> Log:
        import wandb

        if not (name := settings.output / "wandb" / "id").exists():
            write_text(name, secrets.token_hex(6))
        try:
            run = wandb.init(
                id=name.read_text(),
                dir=settings.output,
                config=settings.model_dump(mode="json", include={"drafter", "train", "eval"}),
                resume="allow",
                reinit="create_new",
                # Its metadata would hold the command line, and so perhaps a key.
                settings=wandb.Settings(console="off", silent=True, x_disable_meta=True),
            )
        except wandb.Error as error:
            raise InputError(f"wandb cannot start: {error}", setting="report.to") from error
        self.callback(run.finish)
        # Its own count of steps cannot go back to a checkpoint.
        run.define_metric("*", step_metric="step")
        return lambda step, metrics: run.log({"step": step, **metrics})
