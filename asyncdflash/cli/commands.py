"""Each command: a call of the public API, whose events are logged and whose result is printed."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType

import asyncdflash
from asyncdflash.cli import summary
from asyncdflash.cli.bench_summary import render_benchmark
from asyncdflash.cli.check_summary import render_check
from asyncdflash.cli.log import ErrorIgnoringStream, make_logger
from asyncdflash.cli.progress import Reporter
from asyncdflash.cli.sentences import describe
from asyncdflash.cli.text import printable, safe_text
from asyncdflash.config.causes import BadSettings
from asyncdflash.config.parsing import parse_list
from asyncdflash.config.settings import Settings
from asyncdflash.config.value_types import validate_device
from asyncdflash.errors import InputError
from asyncdflash.events import Checkpointed, Evaluated, Notice, Planned, Progress
from asyncdflash.storage.run_dir import RunDir


class CommandRunner:
    """The runner of one command. Results go to standard output, and the log to standard error."""

    def __init__(self, on_started: Callable[[], None] | None = None) -> None:
        """`on_started` is called once the command has imported its libraries."""
        self._stdout = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._stderr = Console(
            file=ErrorIgnoringStream(sys.stderr), markup=False, highlight=False, emoji=False
        )
        self.reporter = Reporter(make_logger(self._stderr), self._stderr, on_started=on_started)
        self._stop_coordinator: Callable[[], None] | None = None
        self._was_stopped = False
        self._resume_hint = ""

    async def run(
        self, command: str, devices: str | None = None, dump: str | None = None, **given: Any
    ) -> int:
        """Run a command, print its result, and return the exit status.

        `devices` is `doctor --devices` and `dump` is `check --dump`. `given` has the other flags:
        `recipe`, and settings by dotted name.
        """
        on_event = self.reporter
        if command == "doctor":
            findings = await asyncdflash.doctor(_parse_devices(devices), on_event=on_event)
            self._print_result(summary.render_findings(findings))
            return 0 if all(finding.works for finding in findings) else 1

        settings = _load_settings(command, given)
        on_event(Progress(stage="start"))  # Importing torch takes seconds, so show signs of life.
        match command:
            case "run":
                await self._train(settings)
            case "check":
                dump_file = None if dump is None else Path(dump)
                checked = await asyncdflash.check(settings, dump=dump_file, on_event=on_event)
                self._print_result(render_check(checked))
                if checked.problems:
                    raise InputError("; ".join(checked.problems))
            case "generate":
                self._resume_hint = summary.resume_hint(settings.output, checkpoint_step=0)
                generated = await asyncdflash.generate(settings, on_event=on_event)
                self._print_result(summary.render_generation(generated))
            case "export":
                exported = await asyncdflash.export(settings, on_event=on_event)
                self._print_result(summary.render_export(exported))
            case "bench":
                benched = await asyncdflash.bench(settings, on_event=on_event)
                self._print_result(render_benchmark(benched))
            case "push":
                self._print_result(safe_text(describe(await asyncdflash.push(settings))))
            case "proxy":
                await asyncdflash.proxy(settings, on_event=on_event)
            case "eval":
                evaluated = await asyncdflash.evaluate(settings, on_event=on_event)
                self._print_result(summary.render_evaluation(evaluated))
        return 0

    @property
    def is_training(self) -> bool:
        """Whether a coordinator has started, so that `stop_training` can end the command."""
        return self._stop_coordinator is not None

    def stop_training(self) -> None:
        """Ask the coordinator to finish its current step, save a checkpoint, and stop."""
        assert self._stop_coordinator
        self._was_stopped = True
        self._stop_coordinator()

    def say_how_to_resume(self) -> None:
        """Print how to resume a stopped command. If the log is JSON, it gets the hint too."""
        if not self._resume_hint:
            return
        if not self._stderr.is_terminal:
            self.reporter(Notice(message=self._resume_hint))
        print(printable(self._resume_hint), file=ErrorIgnoringStream(sys.stdout), flush=True)

    async def _train(self, settings: Settings) -> None:
        """Run the whole job, log its events, and print its last evaluation unless stopped."""
        last_evaluation = None
        checkpoint_step = 0
        async with asyncdflash.Coordinator(settings) as coordinator:
            self._stop_coordinator = coordinator.stop
            async for event in coordinator:
                self.reporter(event)
                match event:
                    case Evaluated():
                        last_evaluation = event
                    case Planned():
                        checkpoint_step = event.first_step
                    case Checkpointed():
                        checkpoint_step = event.step
                # Under torchrun only rank 0 gets events, so only it will print the hint.
                self._resume_hint = summary.resume_hint(settings.output, checkpoint_step)
        if last_evaluation and not self._was_stopped:
            self._print_result(summary.render_evaluation(last_evaluation))

    def _print_result(self, result: RenderableType) -> None:
        self.reporter.close()
        self._stdout.print(result)


def _load_settings(command: str, given: dict[str, Any]) -> Settings:
    """Build the settings from the `given` flags, over those of a saved run where that applies.

    `export` always works on the run in --output. `bench` does if --output is a run's folder and no
    recipe is given.
    """
    if command == "push":  # It reads nothing of the target, so that need not be given.
        given = {"target.model": "unused"} | given
    uses_saved_run = command == "export"
    if command == "bench" and "output" in given and "recipe" not in given:
        uses_saved_run = RunDir(Path(given["output"]).expanduser()).settings.is_file()
    return Settings.of_run(**given) if uses_saved_run else Settings(**given)


def _parse_devices(text: str | None) -> list[str] | None:
    """Split and validate the comma-separated text of doctor's --devices, if it was given."""
    if text is None:
        return None
    try:
        return [validate_device(name) for name in parse_list(text)]
    except ValueError as error:
        raise InputError(
            f"each of --devices {error}; got {text!r}", cause=BadSettings.INVALID_VALUE
        ) from None
