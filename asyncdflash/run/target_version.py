"""The record of which weights a live run's target last had, from which a restart goes on."""

import json
from pathlib import Path
from typing import NamedTuple, Self

from asyncdflash.errors import InputError
from asyncdflash.storage.files import write_text
from asyncdflash.storage.run_dir import RunDir
from asyncdflash.target.digests import weights_digest
from asyncdflash.target.hub import INDEX_FILE, WEIGHTS_FILE

_FORMAT = 1


class TargetVersion(NamedTuple):
    """The weights of a run's `number`th update. Tensors leave no `folder` and no `digest`."""

    number: int
    folder: str | None = None
    digest: str | None = None

    @classmethod
    def of_folder(cls, number: int, folder: Path) -> Self:
        digest = weights_digest(folder, [WEIGHTS_FILE, INDEX_FILE])
        return cls(number, str(folder.absolute()), digest)

    @classmethod
    def load(cls, run_dir: RunDir) -> Self | None:
        """Return the run's record, or None if its target was never updated."""
        path = run_dir.target_version
        if not path.is_file():
            return None
        try:
            stored = json.loads(path.read_bytes())
            if stored.pop("format") == _FORMAT:
                return cls(**stored)
        except (ValueError, LookupError, TypeError, AttributeError):
            pass
        raise InputError(
            f"{path} is damaged, or of a newer asyncdflash; delete it to go on with target.model",
            setting="output",
        )

    def save(self, run_dir: RunDir) -> None:
        write_text(run_dir.target_version, json.dumps({"format": _FORMAT, **self._asdict()}))

    def is_on_disk(self) -> bool:
        """Return whether its folder still has these weights."""
        return self.folder is not None and self.of_folder(self.number, Path(self.folder)) == self
