"""`metrics.jsonl`: the events of a run, one JSON object a line."""

import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from asyncdflash.events import Checkpointed, Event, Notice
from asyncdflash.storage.files import write_errors, write_text
from asyncdflash.storage.run_dir import RunDir

# This key marks a stored notice as quoting no record. A notice without it may quote one.
_QUOTES_NOTHING = "quotes_nothing"


class MetricsFile:
    """The `metrics.jsonl` of the run in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._path = RunDir(folder).metrics

    def append(self, event: Event) -> None:
        """Add one line. After a checkpoint's event the file is synced to disk."""
        fields = {name: _nan_to_none(value) for name, value in event.as_dict().items()}
        if isinstance(event, Notice):
            fields[_QUOTES_NOTHING] = True
        with write_errors(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(fields) + "\n")
            # A resumed run does not repeat the steps before a checkpoint, so they must survive.
            if isinstance(event, Checkpointed):
                file.flush()
                os.fsync(file.fileno())

    def read(self, *kinds: str) -> list[dict[str, Any]]:
        """Return the events of these kinds, such as "stepped", or all. Skip damaged lines."""
        if not self._path.exists():
            return []
        # Searching the bytes first saves parsing the line of every step.
        markers = [f'"event": "{kind}"'.encode() for kind in kinds]
        events = []
        with self._path.open("rb") as file:
            for line in file:
                is_wanted = not markers or any(marker in line for marker in markers)
                if is_wanted and (event := _parse_line(line)):
                    events.append(event)
        return events

    def notices(self, with_quotes: bool) -> list[str]:
        """Return the stored notices: all, or only those that are known to quote no record."""
        events = self.read("notice")
        return [event["message"] for event in events if with_quotes or event.get(_QUOTES_NOTHING)]

    def last_step_was_dropped(self) -> bool:
        """Return whether the last step's update was skipped for a value that was not finite."""
        steps = self.read("stepped")
        return bool(steps) and not steps[-1].get("applied", True)

    def rewind(self, step: int) -> str | None:
        """Drop the events after `step`, which a resumed run repeats, and any damaged line.

        Returns a warning if a line was damaged. A torn last line, as a kill leaves, gives none.
        """
        if not self._path.exists():
            return None
        lines = self._path.read_bytes().split(b"\n")
        kept = []
        damaged_lines = []
        for number, line in enumerate(lines, start=1):
            event = _parse_line(line)
            if not event:
                if line.strip() and number < len(lines):
                    damaged_lines.append(number)
                continue
            is_later = (event.get("step") or 0) > step
            # A run that starts over gives its notices anew.
            is_stale_notice = step == 0 and event.get("event") == "notice"
            if not (is_later or is_stale_notice):
                kept.append(event)
        write_text(self._path, "".join(f"{json.dumps(event)}\n" for event in kept))
        if not damaged_lines:
            return None
        return (
            f"{self._path}:{damaged_lines[0]} is damaged, and is dropped; "
            f"in all, {len(damaged_lines)} are"
        )


def _parse_line(line: bytes) -> dict[str, Any] | None:
    """Return the JSON object on a line, or None if it has none."""
    with suppress(ValueError):
        event = json.loads(line)
        if isinstance(event, dict):
            return event
    return None


def _nan_to_none(value: Any) -> Any:
    """Replace NaN and infinity, which JSON cannot hold, by None."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
