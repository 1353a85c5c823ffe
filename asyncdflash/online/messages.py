"""What passes between the proxy and its trainer's process, beside the run's events."""

from typing import Any, NamedTuple

from asyncdflash.config.settings import Settings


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
    """From the trainer. `lost` counts the exchanges that gave no sample, by their outcome."""

    lost: dict[str, int]


class Failure(NamedTuple):
    """From the trainer, last. If it `is_final`, starting again would fail in the same way."""

    message: str
    is_final: bool
