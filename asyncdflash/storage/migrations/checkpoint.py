"""Reading `checkpoint.json` in each format that a release has written."""

from collections.abc import Callable
from typing import Any

from asyncdflash.target.identity import PARTS

Stored = dict[str, Any]

FORMAT = 2


def _from_format_1(stored: Stored) -> Stored:
    """Format 2 has the target's identity apart from the settings, and every setting of its time."""
    added_settings = {
        "continue_from": None,
        "drafter.kv_heads": None,
        "drafter.intermediate_size": None,
        "train.curriculum": None,
        "train.distill": False,
        "train.exact_gradient": False,
        "train.weight_decay": None,
    }
    settings = added_settings | stored["settings"]
    target = {name: settings.pop(name) for name in PARTS if name in settings}
    return stored | {"settings": settings, "target": target}


_TO_NEXT_FORMAT: dict[int, Callable[[Stored], Stored]] = {1: _from_format_1}


def migrate(stored: Stored, version: int) -> Stored:
    """Bring the contents of a checkpoint of this format up to `FORMAT`."""
    for older in range(version, FORMAT):
        stored = _TO_NEXT_FORMAT[older](stored)
    return stored
