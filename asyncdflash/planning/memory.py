"""The memory that training needs, worked out from the shapes alone."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch

from asyncdflash.config.settings import Settings
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.layers import Layer
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.errors import InputError
from asyncdflash.planning.hardware import Machine
from asyncdflash.planning.placement import Placement
from asyncdflash.runtime.devices import capacity
from asyncdflash.target.spec import TargetSpec
from asyncdflash.train.distillation import Distillation
from asyncdflash.train.loss import CHUNK_LOGITS
from asyncdflash.train.micro_batches import pass_length
from asyncdflash.train.plan import count_passes

_TARGET, _DRAFTER, _ROW = "target", "drafter and optimizer", "one row"
_PASS = "the target's pass"
# In GiB: CUDA's context and libraries, and the decoding engine's workspace.
_CONTEXT, _ENGINE = 0.8, 2.75
# Of a GPU's free memory, the most that `replica_bytes` may be for compiling ahead.
HELPERS_SHARE = 0.15
# A recurrent state's heads, key size and value size, by the names that the families give them.
_STATE_SIDES = (
    ("linear_num_value_heads", "mamba_num_heads", "mamba_n_heads", "n_mamba_heads"),
    ("linear_key_head_dim", "ssm_state_size", "mamba_d_state"),
    ("linear_value_head_dim", "mamba_head_dim", "mamba_d_head", "mamba_headdim"),
)
_ADVICE = (
    "give the roles more GPUs (target.devices, target.split, drafter.devices), use a quantised "
    "target, or lower drafter.layers"
)


def plan_memory(
    settings: Settings,
    spec: TargetSpec,
    config: DrafterConfig,
    row: tuple[int, int],
    target_dtype: torch.dtype,
    drafter_dtype: torch.dtype,
) -> dict[str, float]:
    """GiB by part, for one target and one drafter executor, and a row's tokens and anchors."""
    length, passes = row[0], count_passes(settings, row[1])
    anchors, keys = row[1] // passes, pass_length(config, length, passes)
    drafter = make_drafter(config)
    specs, sizes = drafter.parameter_specs(), {x: y.numel() for x, y in drafter.shapes().items()}
    parameters, muon = sum(sizes.values()), settings.train.optimizer == "muon"
    # A gradient, a master and a moment for each, and a second moment for those that AdamW takes.
    state = 3 * parameters + sum(sizes[x] for x in sizes if not (muon and specs[x].muon))
    slots, width, size = anchors * config.block_size, config.hidden_size, drafter_dtype.itemsize
    # What a layer keeps for its backward pass, for each slot and for each key.
    for_slot = 3 * config.heads * config.head_dim + 3 * config.intermediate_size
    for_slot += width * cast(Layer, drafter.layers[0]).kept_states
    for_key = width + 3 * config.kv_heads * config.head_dim
    kept = config.layers * (slots * for_slot + (slots + keys) * for_key)
    kept += slots * (own := drafter.slot_cost()).kept
    logits = (1 + own.buffers) * min(CHUNK_LOGITS["cuda"], slots * config.vocab_size)
    taps = length * (len(config.taps) + bool(Distillation.of(settings, spec))) * width
    # FP8 keeps quantised copies of frozen matrices beside the plain ones.
    layers = spec.parameters * (settings.target.precision == "fp8")
    heads = config.vocab_size * width * (settings.drafter.precision == "fp8")
    passing = 2 * taps + length * (16 * width + 6 * config.intermediate_size)
    parts = {
        _TARGET: spec.loaded_bytes(target_dtype) + layers,
        _DRAFTER: parameters * size + 4 * state + heads,
        _ROW: (kept + logits + 2 * taps + taps * keys // length + parameters // 4) * size,
        _PASS: passing * target_dtype.itemsize,
    }
    if settings.target.server:  # Only the embedding and the head are here, and more rows' taps.
        parts[_TARGET], parts[_PASS] = spec.embedding_parameters * target_dtype.itemsize, 0
        parts[_ROW] += 3 * taps * size
    return {part: round(count / 2**30, 2) for part, count in parts.items()}


def by_device(
    plan: dict[str, float], spec: TargetSpec, machine: Machine, processes: int
) -> dict[torch.device, float]:
    """The peak of training in GiB, as the driver would show it."""
    (targets, drafters), needed = machine.placement, defaultdict[torch.device, float](float)
    shared = spec.embedding_parameters / 2**30
    on_first = min(plan[_TARGET], shared * machine.target_dtype.itemsize)
    for copy in targets:
        needed[copy[0]] += on_first
        for device in copy:
            needed[device] += (plan[_TARGET] - on_first) / len(copy) + plan[_PASS]
    for device in drafters:
        needed[device] += _own_share(plan, len(drafters) * processes) + plan[_ROW]
        if machine.drafter_dtype != machine.target_dtype or all(x[0] != device for x in targets):
            needed[device] += shared * machine.drafter_dtype.itemsize
    return {x: needed[x] + _CONTEXT * (x.type == "cuda") for x in sorted(needed, key=_in_order)}


def cache_bytes(spec: TargetSpec, dtype: torch.dtype) -> int:
    """The target's KV cache for one token."""
    if not (heads := spec.value("num_attention_heads")):
        return 0
    key = spec.value("qk_head_dim", "head_dim", default=spec.value("hidden_size") // heads)
    dims = key + spec.value("v_head_dim", default=key)
    layers = max(1, spec.attention_layers)
    return int(layers * spec.value("num_key_value_heads", default=heads) * dims * dtype.itemsize)


def state_bytes(spec: TargetSpec) -> int:
    """A hybrid's recurrent states for one sequence, which are in fp32."""
    sides = (spec.value(*names, default=0) for names in _STATE_SIDES)
    return int(4 * spec.recurrent_layers * math.prod(sides))


def cache_room(memory: float, weights: int) -> float:
    """The bytes that regeneration has for the cache and the states, of so many GiB."""
    return max(2**28, 2**30 * (memory - _CONTEXT - _ENGINE) - weights)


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
        needed[device] += _own_share(plan, len(placement.drafters) * processes)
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


def _own_share(plan: dict[str, float], replicas: int) -> float:
    """Weights and gradients are a third of it at least, and the replicas share the rest."""
    return plan[_DRAFTER] * (1 + 2 / replicas) / 3


def _in_order(device: torch.device) -> tuple[str, int]:
    return device.type, device.index or 0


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
