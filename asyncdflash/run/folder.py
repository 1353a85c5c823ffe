"""A run's folder: its lock, `metrics.jsonl` and the reports."""

import fcntl
import json
import math
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from pydantic import TypeAdapter

from asyncdflash.errors import InputError
from asyncdflash.events import Checkpointed, Evaluated, Event
from asyncdflash.files import write_text
from asyncdflash.runtime.executor import Executor


def make_folder(folder: Path) -> None:
    with _writing_in(folder):
        TemporaryFile(dir=folder).close()


@contextmanager
def _writing_in(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(f"output: cannot write in {folder}: {error.strerror}") from error


@asynccontextmanager
async def locked(folder: Path, data: Executor) -> AsyncIterator[None]:
    """Make the folder, and keep other runs out of it. The lock dies with its process."""

    def lock() -> IO[str]:
        with _writing_in(folder):
            file = (folder / ".lock").open("a")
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

    def rewind(self, step: int) -> str | None:
        """Drop the steps after this one, which a resumed run takes again, and any torn line.

        Returns a warning if a line is damaged otherwise than by a kill, which tears only the last.
        """
        if not self._path.exists():
            return None
        lines = self._path.read_bytes().split(b"\n")
        events = [*map(_event, lines)]
        damaged = [n + 1 for n, line in enumerate(lines[:-1]) if line.strip() and not events[n]]
        kept = [event for event in events if event and (event.get("step") or 0) <= step]
        kept = [event for event in kept if step or event.get("event") != "notice"]
        write_text(self._path, "".join(f"{json.dumps(event)}\n" for event in kept))
        if not damaged:
            return None
        return f"{self._path}:{damaged[0]} is damaged, and is dropped; in all, {len(damaged)} are"

    def read(self) -> list[dict[str, Any]]:
        lines = self._path.read_bytes().splitlines() if self._path.exists() else []
        return [*filter(None, map(_event, lines))]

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


def write_report(folder: Path, result: Evaluated, page: str, asked: dict[str, Any]) -> None:
    """The JSON is last, as it marks a run finished."""
    write_text(folder / "report.html", page)
    report = {name: value for name, value in result.as_dict().items() if name != "event"}
    report |= {"steps": result.step, "eval": asked}
    write_text(folder / "report.json", json.dumps(report, indent=2) + "\n")


def read_report(folder: Path, step: int, asked: dict[str, Any] | None = None) -> Evaluated | None:
    """A finished run's result, if it is of this step, and was measured as is `asked` now.

    Raises InputError if the file is there, and cannot be read.
    """
    file = folder / "report.json"
    try:
        report = json.loads(file.read_bytes())
        if report["steps"] == step and asked in (None, report["eval"]):
            paths = {"drafter": folder / "drafter", "report": folder / "report.html"}
            return TypeAdapter(Evaluated).validate_python(report | paths)
    except FileNotFoundError:
        pass
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{file} is damaged, or cannot be read") from error
    return None


def _event(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        if isinstance(event := json.loads(line), dict):
            return event
    return None


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
