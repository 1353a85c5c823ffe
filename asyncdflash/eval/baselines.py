"""The drafters that a result is compared with."""

from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from asyncdflash.data.split.history import History
from asyncdflash.errors import InputError


class Role(StrEnum):
    """Why a drafter is a baseline. The values are stored in reports, as `Comparison.role`."""

    # The user named it in eval.compare.
    COMPARED = "compared"
    # The run began with its weights.
    ORIGIN = "origin"
    # It came before the origin, in a chain of runs linked by continue_from.
    ANCESTOR = "ancestor"
    # It is the best of the drafters that a run exported while it trained.
    BEST_EXPORT = "best export"
    # It is the drafter that an earlier run exported at its end.
    FINAL_EXPORT = "final export"


class Baseline(NamedTuple):
    """A drafter to compare with."""

    # What the user called it.
    name: str
    # Where its files are: a folder, or a Hub id.
    folder: str
    role: Role
    # What it was trained on, as far as that is known.
    history: History = History()

    @classmethod
    def in_folder(cls, folder: Path, role: Role) -> "Baseline":
        return cls(name=str(folder), folder=str(folder), role=role)

    def explain(self, error: InputError) -> str:
        """Word an error from reading this drafter, blaming its role and not `drafter.model`."""
        if error.setting == "drafter.model":
            return f"its {self.role}: {error.problem}"
        return str(error)
