"""A run's folder: its lock, and `metrics.jsonl`."""

import fcntl
import json
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import IO, Any

from asyncdflash.errors import InputError
from asyncdflash.events import Event
from asyncdflash.files import write_text
from asyncdflash.runtime.executor import Executor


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


class Metrics:
    """One event a line."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "metrics.jsonl"

    def rewind(self, step: int) -> None:
        """Drop the steps after this one, which a resumed run takes again, and a torn last line."""
        if self._path.exists():
            lines = self._path.read_text(encoding="utf-8").split("\n")[:-1]
            kept = [f"{line}\n" for line in lines if json.loads(line).get("step", 0) <= step]
            write_text(self._path, "".join(kept))

    def append(self, event: Event) -> None:
        fields = {name: _finite(value) for name, value in event.as_dict().items()}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(fields) + "\n")


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
