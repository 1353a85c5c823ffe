"""The paged KV cache, a hybrid's states, and how much of an engine fits the memory that is free."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from asyncdflash.errors import InputError
from asyncdflash.ops.paged_attention import LayerPages
from asyncdflash.ops.recurrent_state import States
from asyncdflash.runtime.devices import free_bytes
from asyncdflash.target.survey import LayerShape, Shapes

# Tokens in a chunk of a prompt. A page holds whole ones.
PREFILL_WIDTH = 16
_PAGE_SIZE = {"cuda": 64, "cpu": 16}
# More sequences than these make each step slower, and the whole no faster.
_MOST_SEQUENCES = {"cuda": 4096, "cpu": 256}
# In one pass: tokens times the target's width, and logits. Then the bytes that each may take.
_ACTIVATIONS, _LOGITS = {"cuda": 2**24, "cpu": 2**20}, {"cuda": 2**26, "cpu": 2**23}
_ACTIVATION_BYTES, _LOGIT_BYTES = 40, 12
_CPU_CACHE_BYTES = 4 * 2**30
# Memory is shared out among states, windows and whole contexts as if these were, on average, this
# share of the longest.
_TYPICAL = 1 / 4


class NoRoom(InputError):
    """A device's free memory does not hold one sequence."""


class Demand(NamedTuple):
    """So many `sequences` of at most `length` tokens. `spared` bytes of a GPU are left alone."""

    sequences: int
    length: int
    spared: int = 0


class EngineShape(NamedTuple):
    """`tokens` go through the layers at a time, `span` of one sequence, and `logits` the head.

    A sliding layer has only the first `window_pages`, and goes round a `ring` of them in each
    sequence. The other pages hold what only the full layers keep.
    """

    sequences: int
    length: int
    pages: int
    page_size: int
    tokens: int
    logits: int
    span: int
    ring: int
    window_pages: int


class _Bytes(NamedTuple):
    """On each device: a page of the full layers and of the sliding ones, and a row's states."""

    full: Counter[torch.device]
    sliding: Counter[torch.device]
    row: Counter[torch.device]


def _sizes(shapes: Shapes, dtype: torch.dtype, page_size: int, width: int) -> _Bytes:
    full, sliding, row = sizes = _Bytes(Counter(), Counter(), Counter())
    for heads, key_dim, value_dim, device, window in shapes.attention:
        page = page_size * heads * (key_dim + value_dim) * dtype.itemsize
        (sliding if window else full)[device] += page
    for channels, kernel, device in shapes.convolutions:
        row[device] += (kernel - 1 + width) * channels * dtype.itemsize
    for heads, key_dim, value_dim, device in shapes.recurrences:
        tentative = (width > 1) * width * (key_dim + value_dim) * dtype.itemsize
        row[device] += heads * (4 * key_dim * value_dim + tentative)
    return sizes


def fit_engine(
    shapes: Shapes,
    dtype: torch.dtype,
    hidden_size: int,
    vocab_size: int,
    demand: Demand,
    width: int,
) -> EngineShape:
    """For steps of `width` tokens a sequence. The cache is no larger than the demand can fill."""
    kind = shapes.attention[-1].device.type
    sizes = _sizes(shapes, dtype, page_size := _PAGE_SIZE[kind], width)
    free = {device: free_bytes(device) - demand.spared for each in sizes for device in each}
    # A pass may write a chunk past a sequence's end.
    chunk = max(width, PREFILL_WIDTH)
    each = -(-(demand.length + chunk + 1) // page_size)
    # The graphs' memory and prefill's are apart. Short of room, passes get smaller.
    workspace = 2 * _ACTIVATIONS[kind] * _ACTIVATION_BYTES + 2 * _LOGITS[kind] * _LOGIT_BYTES
    scale = max(1 / 32, min(1, min(free.values()) / (4 * workspace)))
    tokens = max(2 * chunk, int(scale * _ACTIVATIONS[kind]) // hidden_size)
    sequences = min(demand.sequences, _MOST_SEQUENCES[kind], tokens // width)

    # A pass writes all its keys before it reads any, so a ring holds a span beside the window.
    window = max(layer.window or 0 for layer in shapes.attention)
    span = -(-max(chunk, window // 4) // page_size) * page_size
    ring = -(-(window + span) // page_size)
    if not window or ring >= each:
        span, ring = tokens, each
    # The share of pages that lie in a ring, if contexts are distributed exponentially.
    share = 1 - math.exp(-ring / (_TYPICAL * each)) if ring < each else 1

    # What one sequence of full length needs, with row 0 and page 0; then how many typical ones fit.
    # The sampler keeps every sequence's tokens.
    reserved, typical = int(scale * workspace) + 8 * sequences * each * page_size, _TYPICAL * each
    spare: dict[torch.device, int] = {}
    for device in free:
        full, sliding, row = (size[device] for size in sizes)
        least = (each + 1) * full + (ring + 1) * sliding + 2 * row
        room = max(_CPU_CACHE_BYTES, least) if device.type == "cpu" else free[device] - reserved
        if room < least:
            raise NoRoom(
                f"{device} has {free[device] / 2**30:.1f} GiB free beside the weights, too little "
                f"to decode one sequence of {demand.length:,} tokens: free some memory, raise "
                "target.split, or lower generate.max_new_tokens or eval.max_new_tokens"
            )
        spare[device] = room - least
        if row:
            typical_bytes = row + typical * (full + share * sliding)
            sequences = min(sequences, 1 + int(spare[device] / typical_bytes))
    more = (sequences - 1) * each
    for device, room in spare.items():
        full, sliding, row = (size[device] for size in sizes)
        if full or sliding:
            more = min(more, int((room - (sequences - 1) * row) // (full + share * sliding)))
    pages, logits = each + more, max(width, int(scale * _LOGITS[kind]) // vocab_size)
    window_pages = min(ring + int(share * more), sequences * ring)
    return EngineShape(
        min(sequences, window_pages), each * page_size, pages, page_size, tokens, logits,
        span, ring, window_pages,
    )  # fmt: skip


def make_cache(
    layers: Sequence[LayerShape], shape: EngineShape, dtype: torch.dtype
) -> list[LayerPages]:
    """Zeroed: attention gives what it does not see no weight, which a NaN would survive."""
    cache = []
    for heads, key_dim, value_dim, device, window in layers:
        size = (heads, 1 + (shape.window_pages if window else shape.pages), shape.page_size)
        keys, values = (_zeros((*size, dim), dtype, device) for dim in (key_dim, value_dim))
        cache.append(LayerPages(keys, values, shape.ring if window else 0))
    return cache


def make_states(shapes: Shapes, rows: int, width: int, dtype: torch.dtype) -> States:
    """A convolution keeps a step's inputs too, any of which may be rejected."""
    return States(
        [
            _zeros((rows, x.kernel - 1 + width, x.channels), dtype, x.device)
            for x in shapes.convolutions
        ],
        [_zeros((rows, *x[:3]), torch.float32, x.device) for x in shapes.recurrences],
    )


def _zeros(size: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":  # NumPy's take memory only as they are written.
        empty = np.zeros((*size[:-1], size[-1] * dtype.itemsize), np.uint8)
        return torch.from_numpy(empty).view(dtype)
    return torch.zeros(size, dtype=dtype, device=device)
