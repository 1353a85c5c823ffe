"""What a run refuses before it loads the target's weights."""

import math
from collections.abc import AsyncIterable
from pathlib import Path

from asyncdflash.errors import InputError
from asyncdflash.settings import Settings
from asyncdflash.train.plan import check_replicas


def check_unused(output: Path) -> None:
    for folder in (output / "drafter", output / "drafters"):
        if folder.exists():
            raise InputError(
                f"output: {folder} is there already, with no checkpoint to go on from, and a new "
                "run would replace it; move it, or choose another output"
            )


def check_step(settings: Settings, processes: int) -> None:
    """Refuse a step that its drafter executors cannot share."""
    tokens, length = settings.train.batch_tokens, settings.data.max_length
    if tokens and length:  # Otherwise a step's rows follow from the replies.
        check_replicas(tokens // length, length, len(settings.drafter.devices or [0]) * processes)


def check_live(settings: Settings, processes: int, samples: object) -> None:
    if processes > 1:
        raise InputError("samples: a live run has one process, and torchrun has started several")
    if settings.train.minutes:
        raise InputError(
            "train.minutes: a stream has no pace to go by; set train.steps, or neither"
        )
    if not isinstance(samples, AsyncIterable):
        raise InputError("samples should be an async iterable, such as an async generator")
    if (settings.train.batch_tokens or math.inf) < settings.data.longest_sample:
        raise InputError(
            f"train.batch_tokens: a stream's rows have {settings.data.longest_sample} tokens, and "
            "a step holds whole rows; raise it, or lower data.max_length"
        )
