"""Which devices each role gets."""

from typing import NamedTuple

import torch

from asyncdflash.errors import InputError
from asyncdflash.runtime.devices import find_devices, visible_devices
from asyncdflash.settings import Settings
from asyncdflash.target.spec import TargetSpec


class Placement(NamedTuple):
    """The devices of each copy of the target, and one device for each drafter executor."""

    targets: list[list[torch.device]]
    drafters: list[torch.device]


def check_devices(settings: Settings) -> None:
    """Refuse a named device that is not there, which needs nothing from the Hub."""
    for role in ("target", "drafter"):
        find_devices(f"{role}.devices", getattr(settings, role).devices or [])


def place(settings: Settings, spec: TargetSpec, trains: bool, planned: int = 0) -> Placement:
    """A role without devices goes where the other begins. With none named, all GPUs are used.

    A plan is for a machine of so many `planned` GPUs, whatever is here.
    """
    targets, drafters = settings.target.devices, settings.drafter.devices
    split = settings.target.split
    if not (targets or drafters):
        *gpus, cpu = visible_devices()
        names = [f"cuda:{index}" for index in range(planned)] or gpus or [cpu] * split
        count = _drafter_count(len(names), split, _drafter_share(settings, spec)) * trains
        targets = names[: max(split, (len(names) - count) // split * split)]
        drafters = names[len(targets) :] or names[-1:]
    targets = targets or (drafters or [])[:split]
    if len(targets) % split:
        raise InputError(
            f"target.split: {split} devices hold one copy of the target, and it has {len(targets)}"
        )
    found = find_devices("target.devices", targets, planned)
    return Placement(
        [found[first : first + split] for first in range(0, len(found), split)],
        find_devices("drafter.devices", drafters or targets[:1], planned),
    )


def _drafter_share(settings: Settings, spec: TargetSpec) -> float:
    """The drafter's share of a step's arithmetic, counted in passes of a token through a layer."""
    drafter = settings.drafter
    # A layer has about 12 width² weights. It takes three products, and the head one.
    head = spec.vocab_size / (12 * spec.value("hidden_size"))
    cost = (drafter.block_size or 16) / 6 * (3 * (drafter.layers or 5) + head)
    return float(cost / (cost + spec.depth - 2))


def _drafter_count(gpus: int, split: int, share: float) -> int:
    """The drafters' own GPUs at which the slower role is fastest; 0 if the target needs all."""

    def step_time(count: int) -> float:
        return max(share / count, (1 - share) / (gpus - count))

    return min(range(gpus - split, 0, -split), key=step_time, default=0)
