"""Sizing an engine: how many sequences, pages and batched tokens fit in the free memory."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch

from asyncdflash.errors import InputError
from asyncdflash.runtime.devices import free_bytes
from asyncdflash.target.survey import Shapes

# Tokens in one chunk of a prompt.
PREFILL_CHUNK_LEN = 16
PAGE_SIZE = {"cuda": 64, "cpu": 16}
# More sequences than these make each step slower, and add no throughput.
_MAX_NUM_SEQS = {"cuda": 4096, "cpu": 256}
# An expert gets only a small share of a batch, so a MoE still gains from a larger one.
_MAX_NUM_SEQS_FOR_MOE = {"cuda": 8192, "cpu": 256}
# The most elements in one forward pass: tokens * hidden size, and tokens * vocabulary size.
_MAX_ACTIVATIONS = {"cuda": 2**24, "cpu": 2**20}
_MAX_LOGITS = {"cuda": 2**26, "cpu": 2**23}
# A matmul's rows are computed in tiles of about this many, so a part of a tile costs a whole one.
_MATMUL_TILE_ROWS = 128
# Peak bytes for each of those elements, temporaries included.
_BYTES_PER_ACTIVATION = 40
_BYTES_PER_LOGIT = 12
# Forward passes shrink until their workspace is this share of the free memory, but no further
# than to `_MIN_WORKSPACE_SCALE` of their full size.
_MAX_WORKSPACE_SHARE = 1 / 4
_MIN_WORKSPACE_SCALE = 1 / 32
_CPU_CACHE_BYTES = 4 * 2**30
# Memory is divided among recurrent states, windows and whole contexts by the mean context's length.
# Unless that is known, it is taken to be this share of the maximum length.
MEAN_CONTEXT_SHARE = 1 / 4


class NotEnoughMemory(InputError):
    """A device has too little free memory to decode even one sequence."""


class Demand(NamedTuple):
    """The workload that an engine is asked to hold. It may get fewer sequences, but not shorter."""

    max_num_seqs: int
    max_model_len: int
    reserved_bytes: int = 0  # Memory on each GPU that the engine must leave free.
    mean_len: int = 0  # The mean tokens of a running sequence, or 0 if that is not known.
    min_prefill_tokens: int = 0  # The tokens of one sequence that a pass must be able to take.


class EngineShape(NamedTuple):
    """The sizes of an engine's batches and of its KV cache."""

    max_num_seqs: int  # The most sequences that run at once.
    max_model_len: int  # In whole pages, with room for a chunk past the longest sequence's end.
    num_pages: int  # In each full-attention layer, without page 0.
    page_size: int
    max_num_batched_tokens: int  # The most tokens in one pass through the layers.
    max_logit_tokens: int  # The tokens of a full pass through the LM head.
    max_prefill_tokens_per_seq: int  # The most tokens of one sequence in one pass.
    ring_pages: int  # The pages of one sequence that a sliding-window layer reuses in turn.
    num_window_pages: int  # In each sliding-window layer, without page 0.


@dataclass
class _UnitBytes:
    """The bytes that one unit of each kind of cache takes on one device, over all its layers."""

    full_page: int = 0  # A page of the full-attention layers.
    window_page: int = 0  # A page of the sliding-window layers.
    seq_state: int = 0  # One sequence's convolution and recurrent states.

    def mean_page(self, window_share: float) -> float:
        """Return a page's mean bytes, if `window_share` of pages exist in sliding-window layers."""
        return self.full_page + window_share * self.window_page


def fit_engine(
    shapes: Shapes,
    dtype: torch.dtype,
    hidden_size: int,
    vocab_size: int,
    demand: Demand,
    query_len: int,
    is_moe: bool = False,
) -> EngineShape:
    """Choose the largest batches and KV cache that fit in the free memory of every device.

    `shapes` describes the layers that keep a cache, and a decode step has `query_len` tokens for
    each sequence. The cache is no larger than the demand can fill. Raises `NotEnoughMemory`
    if not even one sequence of the maximum length fits.
    """
    device_type = shapes.attention[-1].device.type
    page_size = PAGE_SIZE[device_type]
    unit_bytes = _unit_bytes_by_device(shapes, dtype, page_size, query_len)
    available = {device: free_bytes(device) - demand.reserved_bytes for device in unit_bytes}
    max_chunk_len = max(query_len, PREFILL_CHUNK_LEN)
    # A forward pass may write a whole chunk past a sequence's end.
    pages_per_seq = math.ceil((demand.max_model_len + max_chunk_len + 1) / page_size)

    # Size the forward passes.
    scale, workspace_bytes = _fit_workspace(device_type, min(available.values()))
    max_activations = int(scale * _MAX_ACTIVATIONS[device_type])
    min_prefill = math.ceil(demand.min_prefill_tokens / page_size) * page_size
    max_num_batched_tokens = max(2 * max_chunk_len, max_activations // hidden_size, min_prefill)
    max_logit_tokens = max(query_len, int(scale * _MAX_LOGITS[device_type]) // vocab_size)
    if max_logit_tokens > 2 * _MATMUL_TILE_ROWS:  # With fewer, reading the LM head sets the time.
        max_logit_tokens -= max_logit_tokens % _MATMUL_TILE_ROWS
    useful_seqs = (_MAX_NUM_SEQS_FOR_MOE if is_moe else _MAX_NUM_SEQS)[device_type]
    num_seqs = min(demand.max_num_seqs, useful_seqs, max_num_batched_tokens // query_len)
    token_buffer_bytes = num_seqs * pages_per_seq * page_size * torch.long.itemsize

    # Size the sliding-window layers' ring buffer. A forward pass writes all its keys before it
    # reads any, so the ring holds that pass's tokens beside the window.
    window = max(layer.window or 0 for layer in shapes.attention)
    max_prefill_tokens_per_seq = math.ceil(max(max_chunk_len, window // 4) / page_size) * page_size
    max_prefill_tokens_per_seq = max(max_prefill_tokens_per_seq, min_prefill)
    ring_pages = math.ceil((window + max_prefill_tokens_per_seq) / page_size)
    mean_pages_per_seq = demand.mean_len / page_size or MEAN_CONTEXT_SHARE * pages_per_seq
    if window and ring_pages < pages_per_seq:
        # The share of all pages that lie in a ring, for exponentially distributed context lengths.
        window_share = 1 - math.exp(-ring_pages / mean_pages_per_seq)
    else:  # A ring would save nothing.
        max_prefill_tokens_per_seq = max_num_batched_tokens
        ring_pages = pages_per_seq
        window_share = 1

    # Set aside one sequence of the maximum length, with the padding's page and state.
    spare_bytes: dict[torch.device, int] = {}
    for device, unit in unit_bytes.items():
        minimum = (
            (pages_per_seq + 1) * unit.full_page
            + (ring_pages + 1) * unit.window_page
            + 2 * unit.seq_state
        )
        if device.type == "cpu":
            budget = max(_CPU_CACHE_BYTES, minimum)
        else:
            budget = available[device] - workspace_bytes - token_buffer_bytes
        if budget < minimum:
            raise NotEnoughMemory(
                f"{device} has {available[device] / 2**30:.1f} GiB free beside the weights, too "
                f"little to decode one sequence of {demand.max_model_len:,} tokens: free some "
                "memory, raise target.split, or lower data.max_length, generate.max_new_tokens "
                "or eval.max_new_tokens"
            )
        spare_bytes[device] = budget - minimum

    # Recurrent states are allocated for all sequences up front, so leave room for their pages too.
    for device, unit in unit_bytes.items():
        if unit.seq_state:
            mean_seq_bytes = unit.seq_state + mean_pages_per_seq * unit.mean_page(window_share)
            num_seqs = min(num_seqs, 1 + int(spare_bytes[device] / mean_seq_bytes))

    # Spend the rest on pages.
    extra_pages = (num_seqs - 1) * pages_per_seq
    for device, unit in unit_bytes.items():
        if unit.full_page or unit.window_page:
            bytes_for_pages = spare_bytes[device] - (num_seqs - 1) * unit.seq_state
            extra_pages = min(extra_pages, int(bytes_for_pages // unit.mean_page(window_share)))
    num_window_pages = min(ring_pages + int(window_share * extra_pages), num_seqs * ring_pages)

    return EngineShape(
        max_num_seqs=min(num_seqs, num_window_pages),
        max_model_len=pages_per_seq * page_size,
        num_pages=pages_per_seq + extra_pages,
        page_size=page_size,
        max_num_batched_tokens=max_num_batched_tokens,
        max_logit_tokens=max_logit_tokens,
        max_prefill_tokens_per_seq=max_prefill_tokens_per_seq,
        ring_pages=ring_pages,
        num_window_pages=num_window_pages,
    )


def _fit_workspace(device_type: str, available_bytes: int) -> tuple[float, int]:
    """Shrink the forward passes' temporary memory to suit the memory that is available.

    Returns the factor, at most 1, by which to scale a pass, and the bytes that passes then need.
    """
    pass_bytes = (
        _MAX_ACTIVATIONS[device_type] * _BYTES_PER_ACTIVATION
        + _MAX_LOGITS[device_type] * _BYTES_PER_LOGIT
    )
    full_bytes = 2 * pass_bytes  # The CUDA graphs and prefill do not share their memory.
    scale = _MAX_WORKSPACE_SHARE * available_bytes / full_bytes
    scale = max(_MIN_WORKSPACE_SCALE, min(1, scale))
    return scale, int(scale * full_bytes)


def _unit_bytes_by_device(
    shapes: Shapes, dtype: torch.dtype, page_size: int, query_len: int
) -> dict[torch.device, _UnitBytes]:
    """Add up, over each device's layers, the bytes of one page and of one sequence's states."""
    units: dict[torch.device, _UnitBytes] = defaultdict(_UnitBytes)
    for kv_heads, key_dim, value_dim, device, window in shapes.attention:
        page_bytes = page_size * kv_heads * (key_dim + value_dim) * dtype.itemsize
        if window:
            units[device].window_page += page_bytes
        else:
            units[device].full_page += page_bytes
    for channels, kernel_size, device in shapes.convolutions:
        units[device].seq_state += (kernel_size - 1 + query_len) * channels * dtype.itemsize
    for heads, key_dim, value_dim, device in shapes.recurrences:
        units[device].seq_state += heads * key_dim * value_dim * torch.float32.itemsize
        if query_len > 1:  # Draft tokens' keys and values are kept until they are verified.
            units[device].seq_state += heads * query_len * (key_dim + value_dim) * dtype.itemsize
    return units
