"""The record of the proxy's trials, by which a restart of it or of its server loses no verdict."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from asyncdflash.errors import InputError
from asyncdflash.storage.files import write_text
from asyncdflash.storage.run_dir import RunDir


class Trial(BaseModel):
    """A drafter that may be in the server without having won, and the one that it displaced."""

    drafter: Path
    displaced: Path
    displaced_ticket: str


class Verdicts(BaseModel):
    """What the trials of a run's drafters have found. Folders are absolute.

    Attributes:
        winner: The last drafter that passed its trial.
        started_with: The drafter on the server's command line at that time.
        last_judged: The last drafter whose trial ended, either way.
        open_trial: The trial that has begun and not ended, if any.
    """

    format: Literal[1] = 1
    winner: Path | None = None
    started_with: Path | None = None
    last_judged: Path | None = None
    open_trial: Trial | None = None

    @classmethod
    def load(cls, run_dir: RunDir) -> Self:
        """Return the run's record, which is empty before the first trial."""
        try:
            return cls.model_validate_json(run_dir.verdicts.read_bytes())
        except FileNotFoundError:
            return cls()
        except (OSError, ValidationError) as error:
            raise InputError(
                f"{run_dir.verdicts} is unreadable, or of a newer asyncdflash; delete it to forget "
                "which drafters have won",
                setting="output",
            ) from error

    def save(self, run_dir: RunDir) -> None:
        write_text(run_dir.verdicts, self.model_dump_json())

    @property
    def folders_in_use(self) -> list[Path]:
        """The drafters that the server may have to read again."""
        trial = self.open_trial
        folders = [self.winner, self.started_with]
        folders += [trial.drafter, trial.displaced] if trial else []
        return [folder for folder in folders if folder]
