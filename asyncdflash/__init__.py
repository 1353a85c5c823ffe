"""Train a DFlash drafter for a language model, in one process."""

from asyncdflash.errors import InputError, RunError
from asyncdflash.events import (
    Acceptance,
    Busy,
    Checked,
    Checkpointed,
    Comparison,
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
    PromptResult,
    Received,
    Stepped,
)
from asyncdflash.run.coordinator import Coordinator, check, doctor, evaluate, export, generate
from asyncdflash.sample import Sample
from asyncdflash.settings import Settings

__all__ = [
    "Acceptance",
    "Busy",
    "Checked",
    "Checkpointed",
    "Comparison",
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
    "PromptResult",
    "Received",
    "RunError",
    "Sample",
    "Settings",
    "Stepped",
    "check",
    "doctor",
    "evaluate",
    "export",
    "generate",
]
