"""Triton kernels that write and read a paged KV cache [kv heads, pages, page size, dim].

Torch 2.11's FlashAttention takes no block table, and FlexAttention compiles anew for each shape.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

# As in Flash-Decoding, a sequence's keys are split until there are about this many programs, or
# fewer for a larger tile of queries. Otherwise the longest sequence would set the time.
_WANTED_PROGRAMS = 4096
_MAX_SPLITS = 16
# `tl.dot` takes no side that is shorter than this.
_MIN_DOT_SIZE = 16
_LARGE_BLOCK_M = 64
# Heads of more bytes than this always get the smallest tile of queries.
_MAX_HEAD_BYTES_FOR_LARGE_BLOCK_M = 512
_KV_TILE_BYTES = 16384
# An output tile of up to this many elements gets two warps, and a larger one four.
_MAX_TILE_FOR_TWO_WARPS = 2048
_NUM_STAGES = 3
# The output elements of one program that merges splits. It holds all of their splits in registers.
_MERGE_TILE = 512

_LOG2_E = tl.constexpr(math.log2(math.e))


def write_kv_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> None:
    """Copy each token's key and value to its slot in the caches [kv heads, pages, page size, dim].

    `key` and `value` are [tokens, kv heads, dim] and contiguous, and `slot_mapping` is [tokens].
    """
    num_kv_heads, num_pages, page_size, key_dim = key_cache.shape
    value_dim = value_cache.shape[3]
    _write_kv_cache_kernel[(len(key),)](
        key,
        value,
        key_cache,
        value_cache,
        slot_mapping,
        num_pages,
        PAGE_SIZE=page_size,
        NUM_KV_HEADS=num_kv_heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        NUM_KV_HEADS_PADDED=triton.next_power_of_2(num_kv_heads),
        KEY_DIM_PADDED=triton.next_power_of_2(key_dim),
        VALUE_DIM_PADDED=triton.next_power_of_2(value_dim),
    )


def attend(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    start: Tensor,
    stop: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Compute paged attention by Flash-Decoding: attend to splits of the keys, and merge them.

    Args:
        query: [chunks * chunk length, heads, key dim], contiguous.
        key_cache, value_cache: [kv heads, pages, page size, dim].
        block_table: [chunks, pages], the pages of each chunk's sequence.
        start, stop: [chunks, chunk length], contiguous. A token sees the positions [start, stop).
        sinks: [heads], the attention sinks: scores that join the softmax and have no value.

    Returns:
        [chunks * chunk length, heads, value dim].
    """
    num_tokens, num_heads, key_dim = query.shape
    num_chunks, chunk_length = start.shape
    num_kv_heads, num_pages, page_size, value_dim = value_cache.shape
    key_dim_padded = max(_MIN_DOT_SIZE, triton.next_power_of_2(key_dim))
    value_dim_padded = max(_MIN_DOT_SIZE, triton.next_power_of_2(value_dim))
    head_bytes = max(key_dim_padded, value_dim_padded) * query.itemsize
    block_n = max(_MIN_DOT_SIZE, min(page_size, _KV_TILE_BYTES // head_bytes))

    # The heads that share a KV head are rows of one matmul, so the cache is read once.
    rows_per_kv_head = chunk_length * num_heads // num_kv_heads
    if rows_per_kv_head <= _MIN_DOT_SIZE or head_bytes > _MAX_HEAD_BYTES_FOR_LARGE_BLOCK_M:
        block_m = _MIN_DOT_SIZE
    else:
        block_m = _LARGE_BLOCK_M
    num_m_blocks = triton.cdiv(rows_per_kv_head, block_m)
    programs_per_split = num_chunks * num_m_blocks * num_kv_heads
    wanted_programs = _WANTED_PROGRAMS * _MIN_DOT_SIZE // block_m
    num_splits = min(triton.cdiv(wanted_programs, programs_per_split), _MAX_SPLITS)

    num_rows = num_tokens * num_heads
    split_outputs = query.new_empty(num_splits, num_rows, value_dim)
    split_lse = query.new_empty(num_splits, num_rows, dtype=torch.float32)
    _split_attention_kernel[(programs_per_split * num_splits,)](
        query,
        key_cache,
        value_cache,
        block_table,
        start,
        stop,
        split_outputs,
        split_lse,
        scale,
        softcap or 1.0,  # Unused without a soft cap.
        num_tokens,
        chunk_length,
        num_m_blocks,
        num_splits,
        num_pages,
        block_table_stride=block_table.stride(0),
        NUM_HEADS=num_heads,
        NUM_KV_HEADS=num_kv_heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        KEY_DIM_PADDED=key_dim_padded,
        VALUE_DIM_PADDED=value_dim_padded,
        PAGE_SIZE=page_size,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        USE_SOFTCAP=bool(softcap),
        num_warps=2 if block_m * value_dim_padded <= _MAX_TILE_FOR_TWO_WARPS else 4,
        num_stages=_NUM_STAGES,
    )
    if num_splits == 1 and sinks is None:
        return split_outputs.view(num_tokens, num_heads, value_dim)
    output = query.new_empty(num_tokens, num_heads, value_dim)
    merge_block_m = triton.cdiv(_MERGE_TILE, value_dim_padded)
    _merge_splits_kernel[(triton.cdiv(num_rows, merge_block_m),)](
        split_outputs,
        split_lse,
        sinks,
        output,
        num_rows,
        num_splits,
        NUM_HEADS=num_heads,
        VALUE_DIM=value_dim,
        VALUE_DIM_PADDED=value_dim_padded,
        MAX_SPLITS=_MAX_SPLITS,
        BLOCK_M=merge_block_m,
    )
    return output


@triton.jit
def _copy_token_to_cache(
    source_ptr,  # [tokens, NUM_HEADS, DIM]
    cache_ptr,  # [NUM_HEADS, num_slots, DIM]
    slot,
    num_slots,
    NUM_HEADS,
    DIM,
    NUM_HEADS_PADDED: tl.constexpr,
    DIM_PADDED: tl.constexpr,
):
    """Copy all heads of this program's token to one slot of a key or value cache."""
    heads = tl.arange(0, NUM_HEADS_PADDED)[:, None].to(tl.int64)
    offs_d = tl.arange(0, DIM_PADDED)[None, :]
    mask = (heads < NUM_HEADS) & (offs_d < DIM)
    token = tl.program_id(0)
    tile = tl.load(source_ptr + (token * NUM_HEADS + heads) * DIM + offs_d, mask=mask)
    tl.store(cache_ptr + (heads * num_slots + slot) * DIM + offs_d, tile, mask=mask)


@triton.jit(do_not_specialize=["num_pages"])
def _write_kv_cache_kernel(
    key_ptr,  # [tokens, NUM_KV_HEADS, KEY_DIM]
    value_ptr,  # [tokens, NUM_KV_HEADS, VALUE_DIM]
    key_cache_ptr,  # [NUM_KV_HEADS, num_pages, PAGE_SIZE, KEY_DIM]
    value_cache_ptr,  # [NUM_KV_HEADS, num_pages, PAGE_SIZE, VALUE_DIM]
    slot_mapping_ptr,  # [tokens]
    num_pages,
    PAGE_SIZE: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    NUM_KV_HEADS_PADDED: tl.constexpr,
    KEY_DIM_PADDED: tl.constexpr,
    VALUE_DIM_PADDED: tl.constexpr,
):
    """Write one token's key and value to its slot of the paged KV cache."""
    slot = tl.load(slot_mapping_ptr + tl.program_id(0))
    num_slots = num_pages * PAGE_SIZE
    _copy_token_to_cache(
        key_ptr, key_cache_ptr, slot, num_slots,
        NUM_KV_HEADS, KEY_DIM, NUM_KV_HEADS_PADDED, KEY_DIM_PADDED,
    )  # fmt: skip
    _copy_token_to_cache(
        value_ptr, value_cache_ptr, slot, num_slots,
        NUM_KV_HEADS, VALUE_DIM, NUM_KV_HEADS_PADDED, VALUE_DIM_PADDED,
    )  # fmt: skip


@triton.jit
def _load_cache_tile(
    cache_ptr,
    first_row,
    num_rows,
    BLOCK_N: tl.constexpr,
    DIM: tl.constexpr,
    DIM_PADDED: tl.constexpr,
):
    """Load up to `num_rows` consecutive rows of a cache [rows, DIM], as [BLOCK_N, DIM_PADDED].

    Rows past those repeat the last, which costs no memory traffic; a masked load is slower.
    Columns past DIM are zeros.
    """
    offs_n = tl.minimum(tl.arange(0, BLOCK_N), num_rows - 1)[:, None]
    offs_d = tl.arange(0, DIM_PADDED)[None, :]
    ptrs = cache_ptr + first_row * DIM + (offs_n * DIM + offs_d)
    return tl.load(ptrs) if DIM == DIM_PADDED else tl.load(ptrs, mask=offs_d < DIM, other=0)


@triton.jit(
    do_not_specialize=[
        "num_tokens",
        "chunk_length",
        "num_m_blocks",
        "num_splits",
        "num_pages",
        "block_table_stride",
    ]
)
def _split_attention_kernel(
    query_ptr,  # [num_tokens, NUM_HEADS, KEY_DIM]
    key_cache_ptr,  # [NUM_KV_HEADS, num_pages, PAGE_SIZE, KEY_DIM]
    value_cache_ptr,  # [NUM_KV_HEADS, num_pages, PAGE_SIZE, VALUE_DIM]
    block_table_ptr,  # [chunks, pages]
    start_ptr,  # [num_tokens], the first position that each token sees
    stop_ptr,  # [num_tokens], the position after the last
    split_outputs_ptr,  # [num_splits, num_tokens * NUM_HEADS, VALUE_DIM]
    split_lse_ptr,  # [num_splits, num_tokens * NUM_HEADS], to base 2
    scale,
    softcap,
    num_tokens,
    chunk_length,
    num_m_blocks,
    num_splits,
    num_pages,
    block_table_stride,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_DIM_PADDED: tl.constexpr,
    VALUE_DIM_PADDED: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_SOFTCAP: tl.constexpr,
):
    """Attend to one split of a sequence's keys by online softmax, and store its output and lse.

    A program handles one KV head, and BLOCK_M pairs of a token and a query head from one chunk.
    """
    QUERIES_PER_KV: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    # The program id is a flat index into [chunks, num_m_blocks, num_splits, NUM_KV_HEADS].
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    outer_index = tl.program_id(0) // NUM_KV_HEADS
    split = outer_index % num_splits
    chunk = outer_index // num_splits // num_m_blocks
    m_block = outer_index // num_splits % num_m_blocks

    offs_m = m_block * BLOCK_M + tl.arange(0, BLOCK_M)
    mask_m = offs_m < chunk_length * QUERIES_PER_KV
    tokens = chunk * chunk_length + tl.minimum(offs_m // QUERIES_PER_KV, chunk_length - 1)
    query_rows = tokens * NUM_HEADS + kv_head * QUERIES_PER_KV + offs_m % QUERIES_PER_KV

    # Divide the tiles of keys that any of these queries sees among the splits.
    start = tl.load(start_ptr + tokens).to(tl.int32)
    stop = tl.load(stop_ptr + tokens).to(tl.int32)
    first_tile = tl.min(start, 0) // BLOCK_N
    end_position = tl.max(stop, 0)
    end_tile = tl.cdiv(end_position, BLOCK_N)
    tiles_per_split = tl.maximum(tl.cdiv(end_tile - first_tile, num_splits), 2)
    first_tile += split * tiles_per_split
    end_tile = tl.minimum(end_tile, first_tile + tiles_per_split)

    offs_k = tl.arange(0, KEY_DIM_PADDED)[None, :]
    q_ptrs = query_ptr + query_rows[:, None] * KEY_DIM + offs_k
    q = tl.load(q_ptrs, mask=offs_k < KEY_DIM, other=0)
    # The running maximum starts finite, so that a row that sees no key gives no NaN.
    row_max = tl.full([BLOCK_M], -1e30, tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, VALUE_DIM_PADDED], tl.float32)
    for tile in range(first_tile, end_tile):
        page = tl.load(block_table_ptr + chunk * block_table_stride + tile * BLOCK_N // PAGE_SIZE)
        page_start = (kv_head * num_pages + page).to(tl.int64) * PAGE_SIZE
        cache_row = page_start + tile * BLOCK_N % PAGE_SIZE
        num_keys = end_position - tile * BLOCK_N
        k = _load_cache_tile(key_cache_ptr, cache_row, num_keys, BLOCK_N, KEY_DIM, KEY_DIM_PADDED)
        scores = tl.dot(q, k.T, input_precision="ieee") * scale
        if USE_SOFTCAP:  # tanh(x) = 2 * sigmoid(2x) - 1
            scores = (2 * tl.sigmoid(2 * scores / softcap) - 1) * softcap
        key_positions = (tile * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
        visible = (key_positions >= start[:, None]) & (key_positions < stop[:, None])
        scores = tl.where(visible, scores * _LOG2_E, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        p = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(p, 1)
        v = _load_cache_tile(
            value_cache_ptr, cache_row, num_keys, BLOCK_N, VALUE_DIM, VALUE_DIM_PADDED
        )
        acc = tl.dot(p.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")

    # A row that saw no key in this split stores an lse of minus infinity, and no output.
    # A single split is not merged, so it stores every row, even one that has overflowed.
    output_rows = query_rows + split * num_tokens * NUM_HEADS
    tl.store(split_lse_ptr + output_rows, row_max + tl.log2(row_sum), mask=mask_m)
    offs_v = tl.arange(0, VALUE_DIM_PADDED)[None, :]
    has_output = (row_sum > 0) | (num_splits == 1)
    output_mask = (mask_m & has_output)[:, None] & (offs_v < VALUE_DIM)
    output_ptrs = split_outputs_ptr + output_rows[:, None].to(tl.int64) * VALUE_DIM + offs_v
    tl.store(output_ptrs, acc / row_sum[:, None], mask=output_mask)


@triton.jit(do_not_specialize=["num_rows", "num_splits"])
def _merge_splits_kernel(
    split_outputs_ptr,  # [num_splits, num_rows, VALUE_DIM]
    split_lse_ptr,  # [num_splits, num_rows], to base 2
    sinks_ptr,  # [NUM_HEADS], or None
    output_ptr,  # [num_rows, VALUE_DIM]
    num_rows,  # tokens * NUM_HEADS
    num_splits,
    NUM_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_DIM_PADDED: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
):
    """Merge the attention outputs of the splits of the keys, weighing each by its logsumexp.

    All splits are loaded at once: a loop over them would wait for memory in each turn.
    """
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    splits = tl.arange(0, MAX_SPLITS)[None, :]
    split_rows = splits * num_rows + rows[:, None]  # [BLOCK_M, MAX_SPLITS]
    exists = (rows < num_rows)[:, None] & (splits < num_splits)
    lse = tl.load(split_lse_ptr + split_rows, mask=exists, other=float("-inf"))
    # An attention sink counts as one more split, whose output is zero.
    sink = tl.full([BLOCK_M], float("-inf"), tl.float32)
    if sinks_ptr is not None:
        sink = tl.load(sinks_ptr + rows % NUM_HEADS).to(tl.float32) * _LOG2_E
    row_max = tl.maximum(tl.max(lse, 1), sink)
    weights = tl.exp2(lse - row_max[:, None])
    weights /= (tl.sum(weights, 1) + tl.exp2(sink - row_max))[:, None]

    offs_v = tl.arange(0, VALUE_DIM_PADDED)[None, :]
    was_written = (lse > float("-inf"))[:, :, None] & (offs_v < VALUE_DIM)[:, None, :]
    split_offsets = split_rows[:, :, None].to(tl.int64) * VALUE_DIM + offs_v[:, None, :]
    split_outputs = tl.load(split_outputs_ptr + split_offsets, mask=was_written, other=0)
    output = tl.sum(split_outputs * weights[:, :, None], 1)
    mask = (rows < num_rows)[:, None] & (offs_v < VALUE_DIM)
    tl.store(output_ptr + rows[:, None] * VALUE_DIM + offs_v, output, mask=mask)
