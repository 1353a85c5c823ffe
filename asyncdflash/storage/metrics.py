"""`metrics.jsonl`: the events of a run, one JSON object a line."""

import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from asyncdflash.events import Checkpointed, Event, Notice
from asyncdflash.storage.files import write_errors, write_text

METRICS = "metrics.jsonl"
# Marks a stored notice as quoting no record. Those of earlier releases may quote one.
_QUOTES_NOTHING = "quotes_nothing"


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


def _event(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        if isinstance(event := json.loads(line), dict):
            return event
    return None


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
