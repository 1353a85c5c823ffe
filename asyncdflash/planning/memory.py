"""The memory that training needs, worked out from the models' shapes alone.

A memory plan maps each part of that memory, such as the target's weights, to its size in GiB.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from itertools import chain
from typing import cast

import torch

from asyncdflash.config.settings import Settings
from asyncdflash.drafter.config import DrafterConfig
from asyncdflash.drafter.defaults import target_mlp_size
from asyncdflash.drafter.dflash import DFlash
from asyncdflash.drafter.layers import Layer
from asyncdflash.drafter.variants import make_drafter
from asyncdflash.errors import InputError
from asyncdflash.planning.machine import Machine
from asyncdflash.planning.placement import Placement
from asyncdflash.planning.precision import Fp8Roles
from asyncdflash.planning.sizes import GIB, drafter_parameters, kv_cache_bytes, sequence_cache_bytes
from asyncdflash.runtime.devices import free_bytes, total_memory_gib
from asyncdflash.target.modes import reads_paths_whole
from asyncdflash.target.spec import TargetSpec
from asyncdflash.target.vision.tower import TowerShape, image_cache_bytes
from asyncdflash.train.distillation import Distillation
from asyncdflash.train.loss import CHUNK_LOGITS
from asyncdflash.train.micro_batches import micro_batch_length
from asyncdflash.train.plan import count_micro_batches
from asyncdflash.train.prefill import CHUNK_TOKENS, cache_tokens

# The parts of a memory plan. `Checked.memory` shows them to the user under these keys.
_TARGET_WEIGHTS = "target"
_TARGET_ACTIVATIONS = "the target's pass"
_TARGET_CACHE = "the target's KV cache"
_IMAGES = "images"
_DRAFTER_STATE = "drafter and optimizer"
_DRAFTER_ACTIVATIONS = "one row"

# Memory outside our tensors: CUDA's context and libraries, the decoding engine's workspace, and
# all that a further process needs.
_CUDA_CONTEXT_GIB = 0.8
_ENGINE_WORKSPACE_GIB = 2.75
_HELPER_PROCESS_GIB = 1.5
_MIN_KV_CACHE_BYTES = GIB // 4
# The rows of hidden states that are held at once, and the further ones when a server sends them.
_BUFFERED_ROWS = 2
_EXTRA_ROWS_FROM_SERVER = 3
# While a long sample is read, the hidden states of this many rows or chunks wait for their turn.
_ROWS_KEPT_IN_PREFILL = 3
# A live run allocates its KV cache before any long sample comes, in at most this share of the
# memory that training leaves free. Evaluation needs the rest.
_LIVE_CACHE_SHARE = 1 / 2

_ADVICE = (
    "give the roles more GPUs (target.devices, target.split, drafter.devices), use a quantised "
    "target, set target.precision and drafter.precision to bf16, or lower drafter.layers"
)


class MemoryFault(Enum):
    """Why a job is refused for lack of memory."""

    WEIGHTS_TOO_LARGE = auto()
    ROW_TOO_LARGE = auto()
    CONTEXT_TOO_LONG = auto()
    OUT_OF_MEMORY = auto()


def plan_memory(
    settings: Settings,
    spec: TargetSpec,
    config: DrafterConfig,
    row: tuple[int, int],
    target_dtype: torch.dtype,
    drafter_dtype: torch.dtype,
    fp8: Fp8Roles,
    context_length: int = 0,
    has_packed_rows: bool = True,
    averages_weights: bool = False,
) -> dict[str, float]:
    """Estimate the GiB that one copy of the target and one replica of the drafter need, by part.

    `row` is the shape of a packed training row: its number of tokens, and of anchors.
    `context_length` is the longest path of the samples that the target reads in chunks, if any.
    `averages_weights` says whether the optimizer keeps a moving average of the weights.
    """
    row_length, anchors = row
    drafter = make_drafter(config)
    distills = Distillation.from_settings(settings, spec) is not None
    # Distillation needs the final layer's hidden states beside those of the tapped layers.
    layers_kept = len(config.taps) + 1 if distills else len(config.taps)
    row_hidden_states = row_length * layers_kept * config.hidden_size

    micro_batches = count_micro_batches(settings, anchors)
    context_tokens = micro_batch_length(config, row_length, micro_batches)
    drafter_elements = _drafter_activations(drafter, anchors // micro_batches, context_tokens)
    drafter_elements += _BUFFERED_ROWS * row_hidden_states
    drafter_elements += row_hidden_states * context_tokens // row_length

    cache_bytes = 0
    if settings.target.server:
        # Only the embedding and the LM head are loaded here.
        target_bytes = spec.embedding_parameters * target_dtype.itemsize
        target_elements = 0
        drafter_elements += _EXTRA_ROWS_FROM_SERVER * row_hidden_states
    else:
        target_bytes = spec.loaded_bytes(target_dtype)
        if fp8.target:
            # A copy of one byte for each weight is kept beside the plain weights.
            target_bytes += spec.num_parameters
        # This is a rough count of the temporaries in one of the target's layers.
        mlp_size = target_mlp_size(spec)
        per_token = 16 * config.hidden_size + 6 * mlp_size
        target_elements = 0
        if has_packed_rows:
            target_elements = _BUFFERED_ROWS * row_hidden_states + row_length * per_token
        if context_length and reads_paths_whole(spec):
            target_elements += context_length * (per_token + layers_kept * config.hidden_size)
        elif context_length:
            # This memory is apart from that of the packed row, which a CUDA graph holds on to.
            capacity = cache_tokens(context_length)
            chunk_tokens = min(CHUNK_TOKENS, capacity)
            kept_tokens = _ROWS_KEPT_IN_PREFILL * max(row_length, chunk_tokens)
            target_elements += kept_tokens * layers_kept * config.hidden_size
            target_elements += chunk_tokens * per_token
            layers_run = spec.num_layers if distills else config.taps[-1] + 1
            cache_bytes = sequence_cache_bytes(spec, target_dtype, capacity, chunk_tokens)
            cache_bytes = cache_bytes * layers_run // spec.num_layers

    drafter_bytes = _drafter_state_bytes(settings, drafter, drafter_dtype, averages_weights)
    if fp8.drafter:
        # A copy of the LM head, of one byte for each weight, is kept beside the plain one.
        drafter_bytes += config.vocab_size * config.hidden_size

    bytes_by_part = {
        _TARGET_WEIGHTS: target_bytes,
        _DRAFTER_STATE: drafter_bytes,
        _DRAFTER_ACTIVATIONS: drafter_elements * drafter_dtype.itemsize,
        _TARGET_ACTIVATIONS: target_elements * target_dtype.itemsize,
    }
    if cache_bytes:
        bytes_by_part[_TARGET_CACHE] = cache_bytes
    if spec.images is not None:
        tower = TowerShape.from_config(spec.config)
        # A pass's features are put together, and then copied into a CUDA graph's input.
        pass_tokens = 2 * row_length + min(CHUNK_TOKENS, context_length)
        features = pass_tokens * tower.feature_sets * config.hidden_size * target_dtype.itemsize
        workspace = tower.workspace_bytes(spec.images.largest_tokens, target_dtype)
        bytes_by_part[_IMAGES] = features + workspace
    return {part: round(size / GIB, 2) for part, size in bytes_by_part.items()}


def _drafter_state_bytes(
    settings: Settings, drafter: DFlash, dtype: torch.dtype, averages_weights: bool
) -> int:
    """Return the size of the drafter's weights, gradients and optimizer state."""
    specs = drafter.parameter_specs()
    total = 0
    for name, shape in drafter.parameter_shapes().items():
        uses_muon = settings.train.optimizer == "muon" and specs[name].muon
        # In fp32 there are a gradient, a master weight and a moment; AdamW has a second moment.
        fp32_copies = (3 if uses_muon else 4) + int(averages_weights)
        total += shape.numel() * (dtype.itemsize + fp32_copies * torch.float32.itemsize)
    return total


def _drafter_activations(drafter: DFlash, anchors: int, context_tokens: int) -> int:
    """Count the tensor elements at the peak of one micro-batch's forward and backward pass.

    The drafter predicts a block of slots after each of the `anchors`. The slots attend to one
    another, and to the keys and values of `context_tokens` of the row.
    """
    config = drafter.config
    variant_extras = drafter.slot_cost()
    slots = anchors * config.block_size

    # Each layer saves these for its backward pass.
    saved_per_slot = 3 * config.heads * config.head_dim + 3 * config.intermediate_size
    saved_per_slot += config.hidden_size * cast(Layer, drafter.layers[0]).saved_vectors_per_slot
    saved_per_key = config.hidden_size + 3 * config.kv_heads * config.head_dim
    saved = config.layers * (slots * saved_per_slot + (slots + context_tokens) * saved_per_key)
    saved += slots * variant_extras.saved_activations

    # The loss works on one chunk of the logits at a time.
    logits_chunk = min(CHUNK_LOGITS["cuda"], slots * config.vocab_size)
    logits = (1 + variant_extras.logit_buffers) * logits_chunk
    # This allows for gradients that have not been added to the fp32 sum yet.
    gradients_in_flight = drafter_parameters(drafter) // 4
    return saved + logits + gradients_in_flight


def peak_memory_by_device(
    memory_plan: dict[str, float], spec: TargetSpec, machine: Machine, processes: int
) -> dict[torch.device, float]:
    """Estimate each device's peak memory in training, in GiB, as the driver would show it.

    `processes` is the number of torchrun's processes, over which the optimizer is sharded.
    """
    placement = machine.placement
    needed: dict[torch.device, float] = defaultdict(float)

    # A split target has its embedding and LM head on its first device, and shares its layers out.
    embedding_gib = spec.embedding_parameters * machine.target_dtype.itemsize / GIB
    embedding_gib = min(embedding_gib, memory_plan[_TARGET_WEIGHTS])
    layers_gib = memory_plan[_TARGET_WEIGHTS] - embedding_gib + memory_plan.get(_TARGET_CACHE, 0)
    for copy in placement.targets:
        needed[copy[0]] += embedding_gib
        if _IMAGES in memory_plan:
            device_gib = machine.gpu.memory_gib if machine.gpu else math.inf
            needed[copy[0]] += memory_plan[_IMAGES] + image_cache_bytes(device_gib) / GIB
        for device in copy:
            needed[device] += layers_gib / len(copy) + memory_plan[_TARGET_ACTIVATIONS]

    state_gib = _state_gib_per_replica(memory_plan, len(placement.drafters) * processes)
    has_embedding = {copy[0] for copy in placement.targets}
    for device in placement.drafters:
        needed[device] += state_gib + memory_plan[_DRAFTER_ACTIVATIONS]
        # A drafter that cannot borrow the target's embedding and LM head needs a copy of them.
        if machine.drafter_dtype != machine.target_dtype or device not in has_embedding:
            needed[device] += spec.embedding_parameters * machine.drafter_dtype.itemsize / GIB

    for device in needed:
        if device.type == "cuda":
            needed[device] += _CUDA_CONTEXT_GIB
    in_order = sorted(needed, key=lambda device: (device.type, device.index or 0))
    return {device: needed[device] for device in in_order}


def check_memory(
    memory_plan: dict[str, float],
    placement: Placement,
    processes: int,
    row: tuple[int, int] | None = None,
) -> None:
    """Refuse a job whose weights and optimizer state cannot fit on its devices.

    Given the `row` of (tokens, anchors) that the plan was made for, count its activations too.
    `processes` is the number of torchrun's processes, over which the optimizer is sharded.
    """
    weights_gib: dict[torch.device, float] = defaultdict(float)
    for copy in placement.targets:
        for device in copy:
            weights_gib[device] += memory_plan[_TARGET_WEIGHTS] / len(copy)
    replicas = len(placement.drafters) * processes
    for device in placement.drafters:
        weights_gib[device] += _state_gib_per_replica(memory_plan, replicas)

    for device, needed in weights_gib.items():
        available = total_memory_gib(device)
        if needed > available:
            raise InputError(
                f"{device} has {available:.1f} GiB, and the weights and the optimizer alone need "
                f"{needed:.1f}: {_ADVICE}",
                cause=MemoryFault.WEIGHTS_TOO_LARGE,
            )
        needed_with_row = needed + memory_plan[_DRAFTER_ACTIVATIONS]
        if row and device in placement.drafters and needed_with_row > available:
            row_length, anchors = row
            raise InputError(
                f"{device} has {available:.1f} GiB, and training on rows of {row_length:,} tokens "
                f"with {anchors:,} anchors needs over {needed_with_row:.1f}: lower train.anchors "
                f"or data.max_length, {_ADVICE}",
                cause=MemoryFault.ROW_TOO_LARGE,
            )


def affordable_context(
    tokens: int, spec: TargetSpec, machine: Machine, memory_plan: dict[str, float]
) -> int:
    """Return how many of the wanted `tokens` a live run's KV cache may hold.

    `memory_plan` has all else that training needs. Other processes may have taken some memory.
    """
    needed = peak_memory_by_device(memory_plan, spec, machine, processes=1)
    copies = machine.placement.targets
    for device, count in Counter(chain.from_iterable(copies)).items():
        if device.type == "cuda":
            cache_bytes = _LIVE_CACHE_SHARE * (free_bytes(device) - GIB * needed[device])
            token_bytes = kv_cache_bytes(spec, machine.target_dtype) * count / len(copies[0])
            tokens = min(tokens, int(cache_bytes / token_bytes))
    return max(0, tokens)


def _state_gib_per_replica(memory_plan: dict[str, float], replicas: int) -> float:
    """Return one replica's part of the drafter's state, when the optimizer is sharded as in ZeRO-1.

    Every replica has the weights and the gradients, which are at least a third of the state.
    """
    return memory_plan[_DRAFTER_STATE] * (1 + 2 / replicas) / 3


def regeneration_cache_bytes(device_gib: float, weight_bytes: int) -> float:
    """Return the bytes that are left for the KV cache and recurrent states beside the target."""
    usable_bytes = GIB * (device_gib - _CUDA_CONTEXT_GIB - _ENGINE_WORKSPACE_GIB)
    return max(_MIN_KV_CACHE_BYTES, usable_bytes - weight_bytes)


def precompile_memory_bytes(memory_plan: dict[str, float]) -> int:
    """Return the GPU memory of one helper process that compiles the training step ahead.

    It holds a replica of the drafter, but not the target.
    """
    replica_gib = memory_plan[_DRAFTER_STATE] + memory_plan[_DRAFTER_ACTIVATIONS]
    return int(GIB * (replica_gib + _HELPER_PROCESS_GIB))


@contextmanager
def explain_oom() -> Iterator[None]:
    """Turn running out of GPU memory at start-up into an error that says which settings to lower.

    Start-up runs every shape that training will use, so what fits then will always fit.
    """
    try:
        yield
    except torch.OutOfMemoryError as error:
        # An executor adds its name and device to an error, as the first note.
        notes = getattr(error, "__notes__", [])
        where = f" {notes[0]}" if notes else ""
        raise InputError(
            f"out of memory at start-up{where}: lower train.anchors or data.max_length, {_ADVICE}",
            cause=MemoryFault.OUT_OF_MEMORY,
        ) from error
