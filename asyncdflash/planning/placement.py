"""Which devices the target and the drafter get, and advice if another choice would be faster."""

from enum import Enum, auto
from itertools import chain
from typing import NamedTuple

import torch

from asyncdflash.config.settings import Settings
from asyncdflash.errors import InputError
from asyncdflash.planning.balance import drafter_gpu_count, drafter_time_share, relative_step_time
from asyncdflash.planning.server_placement import (
    gpu_names,
    occupied_gpus,
    server_gpu_count,
)
from asyncdflash.runtime.devices import check_processes, find_devices, visible_devices
from asyncdflash.target.spec import TargetSpec

# Another division of the GPUs is advised only if it shortens a step by at least this share.
_MIN_GAIN_TO_ADVISE = 0.1
# Drafters that are busy for at most this share of the time are taken to wait for their server.
_STARVED_BUSY_SHARE = 0.7


class PlacementFault(Enum):
    """Why the devices are refused."""

    UNEVEN_SPLIT = auto()


class Placement(NamedTuple):
    """The devices of each copy of the target, and one device for each replica of the drafter.

    With `target.server`, the one copy is only the target's embedding and LM head.
    """

    targets: list[list[torch.device]]
    drafters: list[torch.device]

    @property
    def target_device(self) -> torch.device:
        """The first device of the target's first copy."""
        return self.targets[0][0]

    @property
    def devices(self) -> list[torch.device]:
        """Every device in use, each once."""
        return list(dict.fromkeys(chain(*self.targets, self.drafters)))


def check_devices(settings: Settings) -> None:
    """Refuse a device that the settings name and the machine lacks, before any model is read."""
    if not (settings.target.devices or settings.drafter.devices):
        check_processes()
    find_devices("target.devices", settings.target.devices or [])
    find_devices("drafter.devices", settings.drafter.devices or [])


def place(
    settings: Settings, spec: TargetSpec, trains: bool, planned_gpus: int = 0, gpu_gib: float = 80
) -> Placement:
    """Assign devices to the target and the drafter.

    If the settings name devices for only one of them, the other takes the first of those. If they
    name none, all GPUs are divided by the work that each has, or go to the target if nothing
    `trains`. With `planned_gpus`, the placement is for a machine with that many GPUs of `gpu_gib`
    each, whatever this one has.
    """
    split = settings.target.split
    target_names = settings.target.devices or []
    drafter_names = settings.drafter.devices or []
    gpus = gpu_names(planned_gpus)
    available = gpus or ["cpu"] * split

    if settings.target.server and not drafter_names:
        if planned_gpus:
            of_servers = gpus[: server_gpu_count(settings, spec, planned_gpus, gpu_gib)]
        else:
            of_servers = occupied_gpus(gpus)
        drafter_names = [name for name in available if name not in of_servers] or available[-1:]
    elif not (target_names or drafter_names):
        for_drafters = 0
        if trains and len(available) > split:
            for_drafters = drafter_gpu_count(
                len(available), split, drafter_time_share(settings, spec)
            )
        target_copies = max(1, (len(available) - for_drafters) // split)
        target_names = available[: target_copies * split]
        drafter_names = available[len(target_names) :] or available[-1:]
    target_names = target_names or drafter_names[:split]
    drafter_names = drafter_names or target_names[:1]

    if len(target_names) % split:
        raise InputError(
            f"one copy of the target takes {split} devices, but the target has "
            f"{len(target_names)}; give target.devices a multiple of {split}",
            setting="target.split",
            cause=PlacementFault.UNEVEN_SPLIT,
        )
    devices = find_devices("target.devices", target_names, planned_gpus)
    return Placement(
        targets=[devices[first : first + split] for first in range(0, len(devices), split)],
        drafters=find_devices("drafter.devices", drafter_names, planned_gpus),
    )


def advise_gpu_split(
    settings: Settings, placement: Placement, busy: dict[str, float]
) -> str | None:
    """Advise another division of the GPUs if the target or the drafter mostly waits for the other.

    `busy` maps an executor's name, such as "drafter-0", to the share of the time that it computed.
    Return None if there is nothing to advise.
    """
    targets_busy = [share for name, share in busy.items() if name.startswith("target")]
    drafters_busy = [share for name, share in busy.items() if name.startswith("drafter")]
    if not settings.target.server:
        return _advise_moving_gpus(placement, targets_busy, drafters_busy)

    mean_busy = sum(drafters_busy) / len(drafters_busy)
    if mean_busy > _STARVED_BUSY_SHARE or placement.target_device.type != "cuda":
        return None
    factor = 1 / max(mean_busy, 0.01)
    return (
        f"the drafters are at work for only {mean_busy:.0%} of the time; if target.server is what "
        f"they wait for, give it {factor:.1f} times its GPUs, or name more servers"
    )


def _advise_moving_gpus(
    placement: Placement, targets_busy: list[float], drafters_busy: list[float]
) -> str | None:
    """Suggest the device flags that would clearly shorten a step, or return None.

    The lists hold the share of the time that each copy of the target, or of the drafter, computed.
    """
    drafter_gpus = len(drafters_busy)
    devices = [*chain(*placement.targets), *placement.drafters[:drafter_gpus]]
    shares_a_device = len(set(devices)) < len(devices)
    uses_cpu = any(device.type != "cuda" for device in devices)
    if shares_a_device or uses_cpu or not sum(drafters_busy):
        return None

    split = len(placement.targets[0])
    drafter_share = sum(drafters_busy) / (sum(drafters_busy) + split * sum(targets_busy))
    best_count = drafter_gpu_count(len(devices), split, drafter_share)
    best_time = relative_step_time(len(devices), best_count, drafter_share)
    gain = 1 - best_time / relative_step_time(len(devices), drafter_gpus, drafter_share)
    if gain < _MIN_GAIN_TO_ADVISE:
        return None

    targets_wait = best_count > drafter_gpus
    waiting_role = "targets" if targets_wait else "drafters"
    waiting_busy = targets_busy if targets_wait else drafters_busy
    names = _names_in_settings(devices)
    return (
        f"the {waiting_role} are at work for only {sum(waiting_busy) / len(waiting_busy):.0%} of "
        f"the time; a step should be {gain:.0%} shorter with "
        f"--target.devices {','.join(names[:-best_count])} "
        f"--drafter.devices {','.join(names[-best_count:])}, "
        f"if its rows divide among {best_count} drafters"
    )


def _names_in_settings(devices: list[torch.device]) -> list[str]:
    """Name the devices as settings do, which under torchrun count from this process's first GPU."""
    all_names = visible_devices()
    name_by_device = dict(zip(find_devices("", all_names), all_names, strict=True))
    return [name_by_device[device] for device in devices]
