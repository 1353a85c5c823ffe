"""The memory that training needs, worked out from the shapes alone."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.errors import InputError
from asyncdflash.run.placement import Placement
from asyncdflash.runtime.devices import capacity
from asyncdflash.settings import Settings
from asyncdflash.target.pool import TargetPool
from asyncdflash.train.loss import CHUNK_LOGITS

_TARGET, _DRAFTER, _ROW = "target", "drafter and optimizer", "one row"
_ADVICE = (
    "give the roles more GPUs (target.devices, target.split, drafter.devices), use a quantised "
    "target, or lower drafter.layers"
)


def plan_memory(
    settings: Settings,
    targets: TargetPool,
    config: DrafterConfig,
    row: tuple[int, int],
    drafter_dtype: torch.dtype,
) -> dict[str, float]:
    """GiB by part, for one target and one drafter executor, and a row's tokens and anchors."""
    length, anchors = row
    parameters = sum(shape.numel() for shape in make_drafter(config).shapes().values())
    slots, width, size = anchors * config.block_size, config.hidden_size, drafter_dtype.itemsize
    # What a layer keeps for its backward pass, for each slot and for each key.
    for_slot = 3 * width + 3 * config.heads * config.head_dim + 3 * config.intermediate_size
    for_key = width + 3 * config.kv_heads * config.head_dim
    kept = config.layers * (slots * for_slot + (slots + length) * for_key)
    logits = 2 * min(CHUNK_LOGITS["cuda"], slots * config.vocab_size)
    taps = 5 * length * len(config.taps) * width
    moments = 1 if settings.train.optimizer == "muon" else 2
    # FP8 keeps quantised copies of frozen matrices beside the plain ones.
    layers = targets.spec.parameters * (settings.target.precision == "fp8")
    heads = config.vocab_size * width * (settings.drafter.precision == "fp8")
    parts = {
        _TARGET: targets.spec.loaded_bytes(targets.dtype) + layers,
        _DRAFTER: parameters * (size + 4 * (2 + moments)) + heads,
        _ROW: (kept + logits + taps + parameters // 2) * size,
    }
    return {part: round(count / 2**30, 2) for part, count in parts.items()}


def check_memory(
    plan: dict[str, float],
    placement: Placement,
    processes: int,
    row: tuple[int, int] | None = None,
) -> None:
    """Refuse what cannot fit with even the shortest row or, given its shape, with the plan's.

    Sizes are in GiB.
    """
    needed: dict[torch.device, float] = defaultdict(float)
    for copy in placement.targets:
        for device in copy:
            needed[device] += plan[_TARGET] / len(copy)
    for device in placement.drafters:
        # Weights and gradients are a third of it at least, and the replicas share the rest.
        needed[device] += plan[_DRAFTER] * (1 + 2 / (len(placement.drafters) * processes)) / 3
    for device, size in needed.items():
        if size > capacity(device):
            raise InputError(
                f"{device} has {capacity(device):.1f} GiB, and the weights and the optimizer alone "
                f"need {size:.1f}: {_ADVICE}"
            )
        if row and device in placement.drafters and size + plan[_ROW] > capacity(device):
            raise InputError(
                f"{device} has {capacity(device):.1f} GiB, and training on rows of {row[0]:,} "
                f"tokens with {row[1]:,} anchors needs over {size + plan[_ROW]:.1f}: lower "
                f"train.anchors or data.max_length, {_ADVICE}"
            )


def replica_bytes(plan: dict[str, float]) -> int:
    """What two replicas take in processes of their own, apart from the target."""
    return int(2**30 * (2 * (plan[_DRAFTER] + plan[_ROW] + 1.5)))


@contextmanager
def fitting() -> Iterator[None]:
    """Around start-up, which runs the only shape: what fits then will always fit."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        where = "".join(f" {note}" for note in getattr(error, "__notes__", [])[:1])
        raise InputError(
            f"out of memory at start-up{where}: lower train.anchors or data.max_length, {_ADVICE}"
        ) from error
