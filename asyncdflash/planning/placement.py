"""Which devices each role gets."""

import math
import os
from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import torch

from asyncdflash.config.settings import Settings
from asyncdflash.errors import InputError
from asyncdflash.remote.server import ServerGpus, is_local
from asyncdflash.runtime.devices import (
    capacity,
    check_processes,
    find_devices,
    free_share,
    visible_devices,
)
from asyncdflash.target.spec import TargetSpec
from asyncdflash.train.distillation import Distillation

# The time of the same arithmetic, against dense bf16's. Each is from docs/figures.md, but for
# weights that are unpacked at every use, which is assumed.
_FP8_TARGET, _FP8_DRAFTER, _EXPERTS, _QUANTISED = 0.66, 0.72, 1.6, 1.5
# The loss takes as long for a logit as a product with so many more weights.
_LOGIT_WEIGHTS = 3000
# A server's GPUs hold so many times its weights. One that is this full has a server on it.
_SERVER_ROOM, _TAKEN = 1.2, 0.5
# On a GPU that it shares with a drafter it gets so many GiB more, and not its usual share.
_SERVER_CACHE, _VLLMS_SHARE = 10, 0.9
# Another split is worth a notice if it would take off so much of a step.
_WORTH_MOVING = 0.1
_MOSTLY_WAITING = 0.7


class Placement(NamedTuple):
    """The devices of each copy of the target, and one device for each drafter executor.

    With `target.server`, the one copy is the target's embedding and head.
    """

    targets: list[list[torch.device]]
    drafters: list[torch.device]

    @property
    def devices(self) -> list[torch.device]:
        return list(dict.fromkeys(chain(*self.targets, self.drafters)))


def check_devices(settings: Settings) -> None:
    """Refuse a named device that is not there, which needs nothing from the Hub."""
    if not (settings.target.devices or settings.drafter.devices):
        check_processes()
    for role in ("target", "drafter"):
        find_devices(f"{role}.devices", getattr(settings, role).devices or [])


def place(
    settings: Settings, spec: TargetSpec, trains: bool, planned: int = 0, gib: float = 80
) -> Placement:
    """A role without devices goes where the other begins. With none named, all GPUs are used.

    A plan is for a machine of so many `planned` GPUs of `gib` each, whatever is here.
    """
    targets, drafters = settings.target.devices, settings.drafter.devices
    split, (*gpus, cpu) = settings.target.split, visible_devices()
    names = [f"cuda:{index}" for index in range(planned)] or gpus or [cpu] * split
    if settings.target.server and not drafters:
        taken = names[: _server_count(settings, spec, planned, gib)] if planned else _taken(gpus)
        drafters = [name for name in names if name not in taken] or names[-1:]
    elif not (targets or drafters):
        count = drafter_count(len(names), split, _drafter_share(settings, spec)) * trains
        targets = names[: max(split, (len(names) - count) // split * split)]
        drafters = names[len(targets) :] or names[-1:]
    targets = targets or (drafters or [])[:split]
    if len(targets) % split:
        raise InputError(
            f"{split} devices hold one copy of the target, and it has {len(targets)}",
            setting="target.split",
        )
    found = find_devices("target.devices", targets, planned)
    return Placement(
        [found[first : first + split] for first in range(0, len(found), split)],
        find_devices("drafter.devices", drafters or targets[:1], planned),
    )


def server_gpus(
    settings: Settings, spec: TargetSpec, planned: int = 0, gib: float = 80
) -> ServerGpus:
    """Those to start this machine's servers on, or those of a planned one, as in `place`."""
    (*names, _), servers = visible_devices(), settings.target.server
    if not ((names or planned) and servers and all(map(is_local, servers))):
        return ServerGpus()
    gpus = find_devices("", [f"cuda:{index}" for index in range(planned)] or names, planned)
    gib = gib if planned else capacity(gpus[0])
    if own := find_devices("drafter.devices", settings.drafter.devices or [], planned):
        left = [x for x in gpus if x not in own] or gpus
        chosen = left[: _whole_servers(len(left), len(servers), math.floor)]
    else:
        taken = [] if planned else find_devices("", _taken(names))
        chosen = taken or gpus[: _server_count(settings, spec, len(gpus), gib)]
        own = [x for x in gpus if x not in chosen] or gpus[-1:]
    each = _server_gib(settings, spec) / max(len(chosen) // len(servers), 1)
    shared = any(x in own for x in chosen)
    share = math.ceil(20 * (each + _SERVER_CACHE) / gib) / 20 if shared else None
    visible = not planned and os.environ.get("CUDA_VISIBLE_DEVICES")
    return ServerGpus(
        [visible.split(",")[x.index] if visible else str(x.index) for x in chosen],
        share and min(share, _VLLMS_SHARE),
        fits=share < _VLLMS_SHARE if share else each <= gib,
    )


def drafter_count(gpus: int, split: int, share: float) -> int:
    """The drafters' own GPUs at which the slower role is fastest; 0 if the target needs all."""
    counts = range(gpus - split, 0, -split)
    return min(counts, key=lambda count: _step_time(gpus, count, share), default=0)


def better_split(settings: Settings, placement: Placement, busy: dict[str, float]) -> str | None:
    """A notice, if the executors' shares of time at work call for other GPUs for the roles."""
    targets, drafters = ([busy[x] for x in busy if x.startswith(y)] for y in ("target", "drafter"))
    used = [*chain(*placement.targets), *placement.drafters[: len(drafters)]]
    if settings.target.server:
        if (mean := sum(drafters) / len(drafters)) > _MOSTLY_WAITING or used[0].type != "cuda":
            return None
        return (
            f"the drafters are at work for only {mean:.0%} of the time; if target.server is what "
            f"they wait for, give it {1 / max(mean, 0.01):.1f} times its GPUs, or name more servers"
        )
    if len(set(used)) < len(used) or any(x.type != "cuda" for x in used) or not sum(drafters):
        return None
    split, gpus = len(placement.targets[0]), len(used)
    share = sum(drafters) / (sum(drafters) + split * sum(targets))
    count = drafter_count(gpus, split, share)
    gain = 1 - _step_time(gpus, count, share) / _step_time(gpus, len(drafters), share)
    if gain < _WORTH_MOVING:
        return None
    waiting, shares = ("targets", targets) if count > len(drafters) else ("drafters", drafters)
    here = dict(zip(find_devices("", names := visible_devices()), names, strict=True))
    names = [here[device] for device in used]
    return (
        f"the {waiting} are at work for only {sum(shares) / len(shares):.0%} of the time; a step "
        f"should be {gain:.0%} shorter with --target.devices {','.join(names[:-count])} "
        f"--drafter.devices {','.join(names[-count:])}, if its rows divide among {count} drafters"
    )


def _step_time(gpus: int, drafters: int, share: float) -> float:
    return max(share / drafters, (1 - share) / (gpus - drafters))


def _drafter_share(settings: Settings, spec: TargetSpec) -> float:
    """The drafter's share of a step's time, from the weights that a token is multiplied with."""
    drafter, width = settings.drafter, spec.value("hidden_size")
    head = spec.vocab_size * width
    # A layer has about 12 width² weights. It takes three products, and the head one.
    slots = (drafter.block_size or 16) / 6
    own = slots * (3 * (drafter.layers or 5) * 12 * width**2 + head)
    own += slots * spec.vocab_size * _LOGIT_WEIGHTS
    distills = Distillation.of(settings, spec) is not None
    own += distills * (head + spec.vocab_size * _LOGIT_WEIGHTS)
    own *= _FP8_DRAFTER if drafter.precision == "fp8" else 1
    layers = spec.active_parameters - spec.embedding_parameters
    depth = spec.depth if distills else 1 + (drafter.taps or [max(spec.depth - 3, 0)])[-1]
    target = max(layers, 1) * depth / spec.depth
    target *= _EXPERTS if spec.active_parameters < spec.parameters else 1
    if spec.quantised:
        target *= 1 if settings.target.server else _QUANTISED
    elif settings.target.precision == "fp8":
        target *= _FP8_TARGET
    return float(own / (own + target))


def _server_count(settings: Settings, spec: TargetSpec, gpus: int, gib: float) -> int:
    """How many of a machine's GPUs its servers need: for their weights, and to keep up."""
    if not all(map(is_local, servers := settings.target.server)):
        return 0
    least = _whole_servers(
        len(servers) * _server_gib(settings, spec) / gib, len(servers), math.ceil
    )
    share = _drafter_share(settings, spec)
    counts = [least << doublings for doublings in range(8) if least << doublings < gpus]
    return min(counts, key=lambda count: _step_time(gpus, gpus - count, share), default=gpus)


def _server_gib(settings: Settings, spec: TargetSpec) -> float:
    dtypes = {"fp8": torch.float8_e4m3fn, "fp32": torch.float32}
    weights = spec.loaded_bytes(dtypes.get(settings.target.precision, torch.bfloat16))
    return _SERVER_ROOM * weights / 2**30


def _whole_servers(gpus: float, servers: int, rounded: Callable[[float], int]) -> int:
    """Tensor parallelism takes a power of two for each."""
    return servers << rounded(math.log2(max(gpus / servers, 1)))


def _taken(gpus: list[str]) -> list[str]:
    found = zip(gpus, find_devices("", gpus), strict=True)
    return [name for name, device in found if free_share(device) < _TAKEN]
