"""Telling the files that asyncdflash wrote in a folder from those that the user put or edited.

`.written/` has a record of each file that may be replaced later. A file that does not match its
record is never overwritten or deleted: it is moved to `set-aside/`.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from asyncdflash.storage.files import remove, write_errors, write_text
from asyncdflash.storage.run_dir import RunDir


class OwnFiles:
    """The hashes of the files that we wrote in an output folder, by which user edits are spared.

    `warn` is told of each file that is set aside.
    """

    def __init__(self, folder: Path, warn: Callable[[str], None] = lambda message: None) -> None:
        self.folder = folder
        self.warn = warn
        self._run_dir = RunDir(folder)

    def record_of(self, path: Path) -> dict[str, Any]:
        """Return what was noted when `path` was last written, or an empty dict."""
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(self._record_path(path).read_bytes()))
        return {}

    def write_record(self, path: Path, **facts: Any) -> None:
        """Store `facts` about the file at `path`, in place of any earlier record."""
        write_text(self._record_path(path), json.dumps(facts))

    def record_as_written(self, path: Path, **facts: Any) -> None:
        """Record that the file, as it is now, was written by asyncdflash."""
        self.write_record(path, digest=_digest(path), **facts)

    def is_unchanged(self, path: Path) -> bool:
        """Return whether the file is still as asyncdflash wrote it."""
        recorded = self.record_of(path).get("digest")
        return recorded is not None and path.is_file() and recorded == _digest(path)

    def was_written_as(self, path: Path, text: str) -> bool:
        """Return whether this text was the last written there, whatever the file holds now."""
        return self.record_of(path).get("digest") == hashlib.sha256(text.encode()).hexdigest()

    def protect(self, path: Path) -> None:
        """Before a file is replaced, move it to set-aside/ unless it is as asyncdflash wrote it."""
        if os.path.lexists(path) and not self.is_unchanged(path):
            self.set_aside(path, "is not as asyncdflash is known to have written it")

    def set_aside(self, path: Path, reason: str) -> None:
        """Move the file to set-aside/N/, with the first N that is free, and warn the user.

        `reason` follows the file's name in the warning, as in "is not UTF-8 text".
        """
        relative = path.relative_to(self.folder)
        places = (self._run_dir.set_aside / str(number) / relative for number in count(1))
        place = next(place for place in places if not os.path.lexists(place))
        with write_errors(place):
            place.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, place)
        self.warn(f"{path} {reason}, so it was moved to {place}")

    def write_text(self, path: Path, text: str) -> None:
        """Write and record the file. A version that the user has edited is set aside first."""
        if not (path.is_file() and path.read_bytes() == text.encode()):
            self.protect(path)
            write_text(path, text)
        self.record_as_written(path)

    def forget(self, folder: Path) -> None:
        """Drop the records of a subfolder that has been removed."""
        remove(self._run_dir.write_records / folder.relative_to(self.folder))

    def _record_path(self, path: Path) -> Path:
        return self._run_dir.write_records / f"{path.relative_to(self.folder)}.json"


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
