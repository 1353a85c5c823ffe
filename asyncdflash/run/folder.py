"""A run's folder: its lock, `metrics.jsonl` and the reports."""

import errno
import fcntl
import json
import math
import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from pydantic import TypeAdapter

from asyncdflash.errors import InputError, RunError
from asyncdflash.events import Checkpointed, Evaluated, Event, Notice
from asyncdflash.files import remove, write_errors, write_text
from asyncdflash.run.own_files import OwnFiles
from asyncdflash.runtime.executor import Executor

HELD_OUT = "held-out.jsonl"
METRICS = "metrics.jsonl"
REPORTS = ("report.html", "report.json")
# Marks a stored notice as quoting no record. Those of earlier releases may quote one.
_QUOTES_NOTHING = "quotes_nothing"
# Only a write fails with these.
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


@contextmanager
def explain_write_errors(folder: Path) -> Iterator[None]:
    """Around a whole command: name the folder in a failed write that no nearer code explained."""
    try:
        yield
    except OSError as error:
        file = Path(error.filename) if isinstance(error.filename, str | Path) else None
        is_inside = file is not None and file.absolute().is_relative_to(folder.absolute())
        if error.errno in _WRITE_ERRORS:
            raise RunError(f"cannot write in {file or folder}: {error.strerror}") from error
        if is_inside:
            raise RunError(f"cannot use {file}: {error.strerror}") from error
        raise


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
        self._path = folder / METRICS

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

    def read(self, *kinds: str) -> list[dict[str, Any]]:
        """Return the events of these kinds, or all."""
        if not self._path.exists():
            return []
        marks = [f'"event": "{kind}"'.encode() for kind in kinds]
        with self._path.open("rb") as file:
            lines = (line for line in file if not marks or any(mark in line for mark in marks))
            return [*filter(None, map(_event, lines))]

    def notices(self, with_quotes: bool) -> list[str]:
        """Return the stored notices: all, or only those that are known to quote no record."""
        events = self.read("notice")
        return [event["message"] for event in events if with_quotes or event.get(_QUOTES_NOTHING)]

    def ends_non_finite(self) -> bool:
        """Whether the last step was dropped."""
        steps = (event for event in self.read()[::-1] if event.get("event") == "stepped")
        return not next(steps, {}).get("applied", True)

    def append(self, event: Event) -> None:
        values = {name: _finite(value) for name, value in event.as_dict().items()}
        if isinstance(event, Notice):
            values[_QUOTES_NOTHING] = True
        with write_errors(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(values) + "\n")
            if isinstance(event, Checkpointed):  # Its steps will not be taken again.
                file.flush()
                os.fsync(file.fileno())


def write_report(folder: Path, result: Evaluated, page: str, asked: dict[str, Any]) -> None:
    """The JSON is last, as it marks a run finished."""
    report = {name: value for name, value in result.as_dict().items() if name != "event"}
    report |= {"steps": result.step, "eval": asked}
    for name, text in zip(REPORTS, (page, json.dumps(report, indent=2) + "\n"), strict=True):
        write_text(folder / name, text)
        OwnFiles(folder).note(folder / name)


def protect_report(folder: Path, warn: Callable[[str], None]) -> None:
    """Before a report is replaced, set aside what the user has edited or put in its place."""
    own = OwnFiles(folder, warn)
    is_report = has_report(folder)
    for name in REPORTS:
        if own.record_of(folder / name) or not is_report:  # Earlier releases kept no records.
            own.protect(folder / name)


def withdraw_report(folder: Path, warn: Callable[[str], None]) -> None:
    """Mark a run as unfinished, as it is about to train."""
    protect_report(folder, warn)
    is_of_eval = has_report(folder) and not reported_step(folder)
    for name in REPORTS:
        if is_of_eval and (folder / name).exists():
            OwnFiles(folder, warn).set_aside(folder / name, "is a result of asyncdflash eval")
        remove(folder / name)


def has_report(folder: Path) -> bool:
    """Whether its report.json is one of asyncdflash's."""
    return {"acceptance_length", "acceptance_by_position", "eval"} <= _raw_report(folder).keys()


def reported_step(folder: Path) -> int | None:
    """Return the step at which a run finished and was measured, if it has."""
    step = _raw_report(folder).get("steps")
    return step if isinstance(step, int) else None


def _raw_report(folder: Path) -> dict[str, Any]:
    with suppress(OSError, RecursionError):
        return _event((folder / "report.json").read_bytes()) or {}
    return {}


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
