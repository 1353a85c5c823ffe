"""What passes between the proxy and its trainer's process, beside the run's events."""

from typing import Any, NamedTuple

from asyncdflash.config.settings import Settings

# How long a trainer has to save and end, once it is told to stop or its proxy is gone.
SAVE_SECONDS = 120


class Start(NamedTuple):
    """To the trainer, first. With a `served_config`, every improved drafter must have its shape."""

    settings: Settings
    served_config: dict[str, Any] | None


class Exchange(NamedTuple):
    """To the trainer: the bodies of a request and of its response."""

    request: bytes
    response: bytes


class Stop(NamedTuple):
    """To the trainer: save a checkpoint, and end."""


class Heartbeat(NamedTuple):
    """From the trainer's event loop, which goes on while a GPU or a file holds up the work.

    Attributes:
        lost: The exchanges that gave no sample since the last heartbeat, by their outcome.
        longest_wait_seconds: How long the oldest unfinished piece of training has been waited for.
        waits_for_target: Whether nothing is trained until the target gets new weights.
    """

    lost: dict[str, int]
    longest_wait_seconds: float = 0
    waits_for_target: bool = False


class Failure(NamedTuple):
    """From the trainer, last. If it `is_final`, starting again would fail in the same way."""

    message: str
    is_final: bool
