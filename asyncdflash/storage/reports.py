"""Writing and reading `report.json` and `report.html`."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from asyncdflash.errors import InputError
from asyncdflash.events import Evaluated
from asyncdflash.storage.files import remove, write_text
from asyncdflash.storage.own_files import OwnFiles

REPORTS = ("report.html", "report.json")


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
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return dict(json.loads((folder / "report.json").read_bytes()))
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
