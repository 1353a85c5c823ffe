"""Running one command: the event loop, signals, and the exit status."""

import io
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any

import anyio
from rich.console import Console

import asyncdflash
from asyncdflash.cli import bench, flags, log, progress, summary
from asyncdflash.config.settings import Settings, read_devices
from asyncdflash.config.sources import SAVED
from asyncdflash.errors import InputError, RunError
from asyncdflash.events import Checkpointed, Evaluated, Notice, Planned, Progress

# The libraries read these when they are imported. A user's own values win.
_QUIET = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "DATASETS_VERBOSITY": "error",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    if not sys.warnoptions:  # The libraries' warnings are for us, and would break the JSON lines.
        warnings.simplefilter("ignore")
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' text may not fit the locale's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        given = flags.parse(argv)
        return anyio.run(_Command().supervise, given, backend_options={"use_uvloop": True})
    except InputError as error:
        return _fail(error)
    except KeyboardInterrupt:  # Before the loop took the signals over.
        return 130


def script() -> None:
    """`main` as a process, which does not wait for a thread that a failed run has given up."""
    status = main()
    if any(not thread.daemon for thread in threading.enumerate()[1:]):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


class _Command:
    """One command, and the signals that may end it."""

    def __init__(self) -> None:
        self._results = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._logs = logs = Console(
            file=log.Tolerant(sys.stderr), markup=False, highlight=False, emoji=False
        )
        self._reporter = progress.Reporter(log.make_logger(logs), logs)
        self._stop: Callable[[], None] | None = None
        self._signals: list[int] = []
        self._resume = ""

    async def supervise(self, given: dict[str, Any]) -> int:
        status = 0
        ending = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
        ending += [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)  # nohup
        with anyio.open_signal_receiver(*ending) as signals:
            async with anyio.create_task_group() as group:
                group.start_soon(self._watch, signals, group.cancel_scope)
                try:
                    with self._reporter:
                        status = await self._dispatch(**given)
                except Exception as error:  # Here, or the group would wrap it.
                    status = _fail(error)
                group.cancel_scope.cancel()
        if self._signals and not status:
            self._say_how_to_resume()
            return 130 if self._signals[0] == signal.SIGINT else 143
        return status

    async def _watch(self, signals: AsyncIterator[int], scope: anyio.CancelScope) -> None:
        async for number in signals:
            self._signals.append(number)
            if self._stop is None or self._signals.count(signal.SIGINT) > 1:
                # Cancelling waits for the threads' jobs in hand; one more Ctrl-C does not.
                signal.signal(signal.SIGINT, signal.SIG_DFL)
                scope.cancel()
            else:
                self._stop()
                self._reporter(Notice(message="stopping; a second Ctrl-C stops without saving"))

    async def _dispatch(
        self, command: str, devices: str | None = None, dump: str | None = None, **given: Any
    ) -> int:
        emit = self._reporter
        if command == "doctor":
            findings = await asyncdflash.doctor(read_devices(devices), on_event=emit)
            self._show(summary.findings(findings))
            return 0 if all(finding.works for finding in findings) else 1
        # A run has its own settings, so its folder is enough.
        is_own = command == "export" or (command == "bench" and _names_a_run(given))
        settings = Settings.of_run(**given) if is_own else Settings(**given)
        emit(Progress(stage="start"))  # Importing torch takes seconds.
        if command == "check":
            file = None if dump is None else Path(dump)
            checked = await asyncdflash.check(settings, dump=file, on_event=emit)
            self._show(summary.checked(checked))
            if checked.problems:
                raise InputError("; ".join(checked.problems))
        elif command == "generate":
            self._resume = summary.stopped(settings.output, step=0)
            self._show(summary.generated(await asyncdflash.generate(settings, on_event=emit)))
        elif command == "export":
            self._show(summary.exported(await asyncdflash.export(settings, on_event=emit)))
        elif command == "bench":
            self._show(bench.benched(await asyncdflash.bench(settings, on_event=emit)))
        elif command == "eval":
            self._show(summary.evaluated(await asyncdflash.evaluate(settings, on_event=emit)))
        elif (evaluated := await self._run(settings)) and not self._signals:
            self._show(summary.evaluated(evaluated))
        return 0

    async def _run(self, settings: Settings) -> Evaluated | None:
        evaluated, step = None, 0
        async with asyncdflash.Coordinator(settings) as run:
            self._stop = run.stop
            async for event in run:
                self._reporter(event)
                evaluated = event if isinstance(event, Evaluated) else evaluated
                step = event.first_step if isinstance(event, Planned) else step
                step = event.step if isinstance(event, Checkpointed) else step
                self._resume = summary.stopped(settings.output, step)  # Only a leader has events.
        return evaluated

    def _say_how_to_resume(self) -> None:
        """A log that a program reads gets it too."""
        if self._resume:
            if not self._logs.is_terminal:
                self._reporter(Notice(message=self._resume))
            print(log.printable(self._resume), file=log.Tolerant(sys.stdout), flush=True)

    def _show(self, result: Any) -> None:
        self._reporter.close()
        self._results.print(result)


def _names_a_run(given: dict[str, Any]) -> bool:
    output = given.get("output") if "recipe" not in given else None
    return output is not None and (Path(output).expanduser() / SAVED).is_file()


def _fail(error: Exception) -> int:
    """Tell the user, with a traceback only for an error that we did not foresee."""
    if isinstance(error, InputError | RunError):
        where = getattr(error, "__notes__", [])[:1] * isinstance(error, RunError)
        text = f"asyncdflash: {error}{''.join(f' ({note})' for note in where)}\n"
    else:
        text = "".join(traceback.format_exception(error))
    sys.stderr.write(log.printable(text))
    return 2 if isinstance(error, InputError) else 1
