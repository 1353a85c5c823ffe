"""A run's folder: its lock, `metrics.jsonl` and the reports."""

import fcntl
import json
import math
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO, Any

from pydantic import TypeAdapter

from asyncdflash.drafter.export import read_weights
from asyncdflash.errors import InputError
from asyncdflash.events import Checkpointed, Evaluated, Event
from asyncdflash.files import write_text
from asyncdflash.run.report import Example, render_page
from asyncdflash.runtime.executor import Executor
from asyncdflash.settings import Settings


@asynccontextmanager
async def locked(folder: Path, data: Executor) -> AsyncIterator[None]:
    """Make the folder, and keep other runs out of it. The lock dies with its process."""

    def lock() -> IO[str]:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = (folder / ".lock").open("a")
        except OSError as error:
            raise InputError(f"output: cannot write in {folder}: {error.strerror}") from error
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise InputError(f"output: another run is using {folder}") from None
        return file

    with await data.run(lock):
        yield


class MetricsFile:
    """One event a line."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "metrics.jsonl"

    def rewind(self, step: int) -> None:
        """Drop the steps after this one, which a resumed run takes again, and any torn line."""
        if self._path.exists():
            kept = (event for event in self.read() if event.get("step", 0) <= step)
            write_text(self._path, "".join(f"{json.dumps(event)}\n" for event in kept))

    def read(self) -> list[dict[str, Any]]:
        events = []
        for line in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with suppress(ValueError):
                events.append(json.loads(line))
        return events

    def ends_non_finite(self) -> bool:
        """Whether the last step was dropped."""
        steps = (event for event in self.read()[::-1] if event.get("event") == "stepped")
        return not next(steps, {}).get("applied", True)

    def append(self, event: Event) -> None:
        values = {name: _finite(value) for name, value in event.as_dict().items()}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(values) + "\n")
            if isinstance(event, Checkpointed):  # Its steps will not be taken again.
                file.flush()
                os.fsync(file.fileno())


def write_report(
    settings: Settings,
    measured: dict[str, Any],
    evaluated: Evaluated,
    steps: int,
    seconds: dict[str, float],
    examples: Sequence[Example],
) -> None:
    """The JSON is last, as it marks the run finished."""
    page = render_page(evaluated, MetricsFile(settings.output).read(), seconds, examples)
    write_text(settings.output / "report.html", page)
    report = {
        **{name: value for name, value in evaluated.as_dict().items() if name != "event"},
        "steps": steps,
        "seconds": {stage: round(spent, 2) for stage, spent in seconds.items()},
        "eval": measured,
    }
    write_text(settings.output / "report.json", json.dumps(report, indent=2) + "\n")


def read_report(settings: Settings, drafter: Path, asked: dict[str, Any]) -> Evaluated | None:
    """The finished run's result, if its drafter is still whole and was measured as is asked now."""
    with suppress(OSError, ValueError, KeyError):
        report = json.loads((settings.output / "report.json").read_bytes())
        if report["eval"] == asked:
            read_weights(str(drafter))
            return TypeAdapter(Evaluated).validate_python(report | {"drafter": drafter})
    return None


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
