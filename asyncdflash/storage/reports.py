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
from asyncdflash.storage.run_dir import RunDir

# Every release's report.json has these keys, and a user's own file is unlikely to.
_TELLTALE_KEYS = {"acceptance_length", "acceptance_by_position", "eval"}


def write_report(folder: Path, result: Evaluated, page: str, conditions: dict[str, Any]) -> None:
    """Write the HTML `page`, and the result with the `conditions` that it was measured under."""
    run_dir = RunDir(folder)
    report = result.as_dict() | {"steps": result.step, "eval": conditions}
    del report["event"]
    own_files = OwnFiles(folder)
    write_text(run_dir.report_html, page)
    own_files.record_as_written(run_dir.report_html)
    # The JSON comes last, since it marks a run as finished.
    write_text(run_dir.report_json, json.dumps(report, indent=2) + "\n")
    own_files.record_as_written(run_dir.report_json)


def read_report(
    folder: Path, step: int, conditions: dict[str, Any] | None = None
) -> Evaluated | None:
    """Return a finished run's result, if it is of `step` and was measured under `conditions`.

    With no `conditions`, any will do. Raises InputError if the file is there and cannot be read.
    """
    run_dir = RunDir(folder)
    try:
        report = json.loads(run_dir.report_json.read_bytes())
        if report["steps"] == step and conditions in (None, report["eval"]):
            # The folder may have been moved since the report was written.
            paths = {"drafter": run_dir.drafter, "report": run_dir.report_html}
            return TypeAdapter(Evaluated).validate_python(report | paths)
    except FileNotFoundError:
        pass
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{run_dir.report_json} is damaged, or cannot be read") from error
    return None


def has_report(folder: Path) -> bool:
    """Return whether the folder has a report.json that asyncdflash wrote."""
    return _read_json(folder).keys() >= _TELLTALE_KEYS


def reported_step(folder: Path) -> int | None:
    """Return the step at which a run finished and was measured, or None if it has not."""
    step = _read_json(folder).get("steps")
    return step if isinstance(step, int) else None


def protect_report(folder: Path, warn: Callable[[str], None]) -> None:
    """Before a report is replaced, set aside what the user has edited or put in its place."""
    own_files = OwnFiles(folder, warn)
    is_our_report = has_report(folder)
    for path in RunDir(folder).report_files:
        # A report of ours with no write record is an earlier release's, and is simply replaced.
        if own_files.record_of(path) or not is_our_report:
            own_files.protect(path)


def withdraw_report(folder: Path, warn: Callable[[str], None]) -> None:
    """Mark a run as unfinished, by removing its report.

    A report that the user edited, or that `asyncdflash eval` wrote, is moved to set-aside/ instead.
    """
    protect_report(folder, warn)
    is_of_eval = has_report(folder) and not reported_step(folder)
    for path in RunDir(folder).report_files:
        if is_of_eval and path.exists():
            OwnFiles(folder, warn).set_aside(path, "is a result of asyncdflash eval")
        remove(path)


def _read_json(folder: Path) -> dict[str, Any]:
    """Return the contents of report.json, or an empty dict if it is missing or unreadable."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return dict(json.loads(RunDir(folder).report_json.read_bytes()))
    return {}
