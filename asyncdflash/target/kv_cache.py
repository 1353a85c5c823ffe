"""The paged KV cache, and how much of an engine fits the memory that is free."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from asyncdflash.errors import InputError
from asyncdflash.ops.paged_attention import LayerPages
from asyncdflash.runtime.devices import free_bytes

# Tokens in a chunk of a prompt. A page holds whole ones.
PREFILL_WIDTH = 16
_PAGE_SIZE = {"cuda": 64, "cpu": 16}
# More sequences than these make each step slower, and the whole no faster.
_MOST_SEQUENCES = {"cuda": 2048, "cpu": 256}
# In one pass: tokens times the target's width, and logits. Then the bytes that each may take.
_ACTIVATIONS, _LOGITS = {"cuda": 2**24, "cpu": 2**20}, {"cuda": 2**26, "cpu": 2**23}
_ACTIVATION_BYTES, _LOGIT_BYTES = 40, 12
_CPU_CACHE_BYTES = 4 * 2**30


class NoRoom(InputError):
    """A device's free memory does not hold one sequence."""


class LayerShape(NamedTuple):
    kv_heads: int
    key_dim: int
    value_dim: int
    device: torch.device


class Demand(NamedTuple):
    """So many `sequences` of at most `length` tokens. `spared` bytes of a GPU are left alone."""

    sequences: int
    length: int
    spared: int = 0


class EngineShape(NamedTuple):
    """`tokens` go through the layers at a time, and `logits` of them through the head."""

    sequences: int
    length: int
    pages: int
    page_size: int
    tokens: int
    logits: int


def fit_engine(
    layers: Sequence[LayerShape],
    dtype: torch.dtype,
    hidden_size: int,
    vocab_size: int,
    demand: Demand,
    width: int,
) -> EngineShape:
    """For steps of `width` tokens a sequence. The cache is no larger than the demand can fill."""
    kind, per_token = layers[-1].device.type, Counter[torch.device]()
    for kv_heads, key_dim, value_dim, device in layers:
        per_token[device] += kv_heads * (key_dim + value_dim) * dtype.itemsize
    page_size, free = _PAGE_SIZE[kind], {x: free_bytes(x) - demand.spared for x in per_token}
    # A pass may write a chunk past a sequence's end.
    each = -(-(demand.length + max(width, PREFILL_WIDTH) + 1) // page_size)
    # The graphs' memory and prefill's are apart. Short of room, passes get smaller.
    workspace = 2 * _ACTIVATIONS[kind] * _ACTIVATION_BYTES + 2 * _LOGITS[kind] * _LOGIT_BYTES
    scale = max(1 / 32, min(1, min(free.values()) / (4 * workspace)))
    tokens = max(2 * max(width, PREFILL_WIDTH), int(scale * _ACTIVATIONS[kind]) // hidden_size)
    sequences = min(demand.sequences, _MOST_SEQUENCES[kind], tokens // width)
    pages = sequences * each
    # The sampler keeps every sequence's tokens.
    reserved = int(scale * workspace) + 8 * pages * page_size
    for device, size in per_token.items():
        page = size * page_size
        room = max(_CPU_CACHE_BYTES, (each + 1) * page)
        room = room if device.type == "cpu" else free[device] - reserved
        if (pages := min(pages, room // max(page, 1) - 1)) < each:
            raise NoRoom(
                f"{device} has {free[device] / 2**30:.1f} GiB free beside the weights, too little "
                f"to decode one sequence of {demand.length:,} tokens: free some memory, raise "
                "target.split, or lower generate.max_new_tokens or eval.max_new_tokens"
            )
    logits = max(width, int(scale * _LOGITS[kind]) // vocab_size)
    return EngineShape(min(sequences, pages), each * page_size, pages, page_size, tokens, logits)


def make_cache(
    layers: Sequence[LayerShape], shape: EngineShape, dtype: torch.dtype
) -> list[LayerPages]:
    """Zeroed: attention gives what it does not see no weight, which a NaN would survive."""

    def zeros(heads: int, dim: int, device: torch.device) -> torch.Tensor:
        size = (heads, 1 + shape.pages, shape.page_size)
        if device.type == "cpu":  # NumPy's take memory only as they are written.
            return torch.from_numpy(np.zeros((*size, dim * dtype.itemsize), np.uint8)).view(dtype)
        return torch.zeros(*size, dim, dtype=dtype, device=device)

    return [LayerPages(*(zeros(heads, x, device) for x in dims)) for heads, *dims, device in layers]
