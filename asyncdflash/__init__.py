"""Train a DFlash drafter for a language model, in one process."""

from asyncdflash.errors import InputError, RunError
from asyncdflash.events import (
    Acceptance,
    Busy,
    Checked,
    Checkpointed,
    Cost,
    Estimated,
    Evaluated,
    Event,
    Exported,
    Finding,
    Generated,
    Notice,
    Planned,
    Progress,
    Received,
    Stepped,
)
from asyncdflash.run.coordinator import Coordinator, check, doctor, evaluate, generate
from asyncdflash.sample import Sample
from asyncdflash.settings import Settings

__all__ = [
    "Acceptance",
    "Busy",
    "Checked",
    "Checkpointed",
    "Coordinator",
    "Cost",
    "Estimated",
    "Evaluated",
    "Event",
    "Exported",
    "Finding",
    "Generated",
    "InputError",
    "Notice",
    "Planned",
    "Progress",
    "Received",
    "RunError",
    "Sample",
    "Settings",
    "Stepped",
    "check",
    "doctor",
    "evaluate",
    "generate",
]
